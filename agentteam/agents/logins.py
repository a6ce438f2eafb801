"""Reading the logins that the CLIs have saved. Nothing here writes, and nothing renews a token.

Claude's and ChatGPT's refresh tokens work once: a copy that used one would log the user out. So they never
leave this module.
"""

import base64
import contextlib
import hashlib
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from agentteam.agents.adapter import Environ
from agentteam.agents.credentials import Key, Login, Unreadable


def claude(environ: Environ) -> Login | None:
    if token := environ.get("CLAUDE_CODE_OAUTH_TOKEN", "").strip():
        return Login(token)
    folder = _folder(environ, "CLAUDE_CONFIG_DIR", ".claude")
    if not folder:
        return None
    file = folder / ".credentials.json"
    kept = _keychain(environ) if sys.platform == "darwin" else None
    with _reading("the Keychain" if kept else file):
        login = (json.loads(kept) if kept else _load(file)).get("claudeAiOauth")
        if login is None:
            return None
        expires_at = login["expiresAt"] / 1000 if login.get("expiresAt") else None
        return Login(_token(login["accessToken"]), expires_at=expires_at)


def codex(environ: Environ) -> Login | Key | None:
    folder = _folder(environ, "CODEX_HOME", ".codex")
    if not folder:
        return None
    file = folder / "auth.json"
    with _reading(file):
        saved = _load(file)
        if not saved.get("tokens") or saved.get("auth_mode") == "apikey":
            return Key(_token(saved["OPENAI_API_KEY"]), str(file)) if saved.get("OPENAI_API_KEY") else None
        tokens = {name: saved["tokens"].get(name) for name in ("id_token", "access_token", "account_id")}
        copy = {
            "auth_mode": "chatgpt",
            "tokens": tokens | {"refresh_token": ""},
            "last_refresh": datetime.now(UTC).isoformat(),  # or Codex would try to renew an old login
        }
        token = _token(tokens["access_token"])
        return Login(token, json.dumps(copy).encode(), (tokens["id_token"],), _expiry(token))


def gemini(environ: Environ) -> Login | None:
    """Google's refresh token can be used again and again, and its access token lasts an hour, so both go."""
    home = environ.get("GEMINI_CLI_HOME") or environ.get("HOME")
    file = Path(home or "", ".gemini", "oauth_creds.json")
    with _reading(file):
        saved = _load(file) if home else None
        if not saved:
            return None
        renews = saved.get("refresh_token")
        expires_at = saved["expiry_date"] / 1000 if saved.get("expiry_date") and not renews else None
        others = (saved.get("access_token") or "", saved.get("id_token") or "")
        return Login(_token(renews or others[0]), json.dumps(saved).encode(), others, expires_at)


def _folder(environ: Environ, variable: str, usual: str) -> Path | None:
    if environ.get(variable):
        return Path(environ[variable])
    return Path(environ["HOME"], usual) if environ.get("HOME") else None


def _load(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}


@contextlib.contextmanager
def _reading(place: Path | str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise Unreadable(place) from None


def _token(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("no token")
    return value.strip()


def _expiry(jwt: str) -> float | None:
    try:
        return float(json.loads(base64.urlsafe_b64decode(jwt.split(".")[1] + "=="))["exp"])
    except (ValueError, LookupError, TypeError):
        return None


def _keychain(environ: Environ) -> str | None:
    security = shutil.which("security", path=environ.get("PATH", ""))
    if not security:
        return None
    service = "Claude Code-credentials"
    if folder := environ.get("CLAUDE_CONFIG_DIR"):
        service += "-" + hashlib.sha256(folder.encode()).hexdigest()[:8]
    with _reading("the Keychain"), contextlib.suppress(subprocess.TimeoutExpired):
        answer = subprocess.run(
            [security, "find-generic-password", "-w", "-s", service],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
        if answer.returncode in (0, 44):  # 44: no such item
            return answer.stdout.strip() or None
    raise Unreadable("the Keychain, which is locked or refused access,")
