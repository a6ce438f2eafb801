"""The three kinds of credential: a fixed key, a command that prints one, and a subscription's login."""

import json
import os
import subprocess
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar

from agentteam.agents import failures
from agentteam.core.model import FailureKind

BEARER = ("authorization",)
HELPER_SECONDS = 60
_RENEW_EARLY = 300  # seconds before a token expires
_RETRY_AFTER = 3  # seconds for which a helper's failure is reused, so that waiting requests don't each run it again


@dataclass(frozen=True, repr=False)
class Key:
    """An API key or a fixed token. It is empty for a server that needs none."""

    value: str
    source: str  # the name of the variable or file that holds it
    headers: tuple[str, ...] = ()  # the headers that carry it, if not the provider's usual one

    def fetch(self) -> dict[str, Any]:
        return {"Token": self.value}

    @property
    def secrets(self) -> tuple[str, ...]:
        return (self.value,) if self.value else ()

    @property
    def description(self) -> str:
        return f"key in {self.source}" if self.value else "no key is sent"

    @property
    def fix(self) -> str:
        return f"Check the key in {self.source}." if self.value else "No key was sent. Give this agent a `key_env`."


NO_KEY = Key("", "")


class HelperFailed(Exception):
    def __init__(self, problem: str, fix: str, kind: FailureKind = "auth") -> None:
        super().__init__(problem)
        self.problem, self.fix, self.kind = problem, fix, kind


@dataclass(frozen=True, repr=False)
class Helper:
    """A command that prints a short-lived credential: a key helper of the user's, or a cloud's sign-in.

    It runs outside any sandbox, in the user's home folder. All attempts share its output until that expires.
    """

    argv: tuple[str, ...]
    environ: frozenset[tuple[str, str]]
    source: str
    fix: str  # what the user does when the command fails, or when its credential is refused
    headers: tuple[str, ...] = BEARER
    lifetime: float = 300  # seconds, for output that has no `Expiration`
    folder: str = ""  # where it runs, if not in the home folder
    secrets: ClassVar[tuple[str, ...]] = ()  # what it prints stays in the gateway

    @property
    def description(self) -> str:
        return f"credentials from {self.source}"

    def fetch(self) -> dict[str, Any]:
        """Return the JSON object that the command prints, or its plain output as `Token`. Raises HelperFailed."""
        with _locks[self]:
            output, renew_at = _outputs.get(self, ({}, 0.0))
            if time.time() >= renew_at:
                try:
                    output, renew_at = self._run()
                except HelperFailed as error:
                    output, renew_at = error, time.time() + _RETRY_AFTER
                _outputs[self] = output, renew_at
        if isinstance(output, HelperFailed):
            raise output
        return output

    def forget(self) -> None:
        """Make the next `fetch` run the command again."""
        _outputs.pop(self, None)

    def failure(self, problem: str) -> HelperFailed:
        return HelperFailed(f"there are no credentials from {self.source}: {problem}", self.fix)

    def _run(self) -> tuple[dict[str, Any], float]:
        environ = os.environ | dict(self.environ)
        home = environ.get("HOME", "")
        try:
            done = subprocess.run(
                self.argv,
                env=environ,
                cwd=os.path.join(home if os.path.isdir(home) else "/", self.folder),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=HELPER_SECONDS,
                start_new_session=True,  # so that it can't prompt on the terminal
            )
        except subprocess.TimeoutExpired:
            raise self.failure(f"it gave no answer in {HELPER_SECONDS} seconds") from None
        except (OSError, ValueError) as error:
            raise self.failure(f"it can't be started ({error})") from None
        complaint = failures.last_words(done.stderr.decode(errors="replace"))
        if done.returncode == os.EX_TEMPFAIL:
            raise HelperFailed(f"{self.source} can't be renewed just now: {complaint}", "", "dropped")
        if done.returncode:
            raise self.failure(complaint or f"it exited with status {done.returncode}")
        try:
            return self._read(done.stdout.decode().strip())
        except (ValueError, TypeError):  # the error's own text could quote the credential
            raise self.failure("it printed neither a key on one line nor a JSON object") from None

    def _read(self, printed: str) -> tuple[dict[str, Any], float]:
        """Return the output, and the time at which to run the command again."""
        if not printed.startswith("{") and not (printed and printed.isprintable()):
            raise ValueError("no key")
        output = json.loads(printed) if printed.startswith("{") else {"Token": printed}
        output, now = dict(output.get("Credentials", output)), time.time()  # as `aws sts assume-role` nests them
        if not output.get("Expiration"):
            return output, now + self.lifetime
        left = datetime.fromisoformat(output["Expiration"]).timestamp() - now
        return output, now + max(left - _RENEW_EARLY, left / 2)


_outputs: dict[Helper, tuple[dict[str, Any] | HelperFailed, float]] = {}
_locks: defaultdict[Helper, threading.Lock] = defaultdict(threading.Lock)


@dataclass(frozen=True, repr=False)
class Login:
    """A subscription's login. Its refresh token never enters a sandbox."""

    token: str
    file: bytes = b""  # for a CLI that reads its login from its home folder
    other_secrets: tuple[str, ...] = ()
    expires_at: float | None = None  # in Unix time
    refresh_token: str = ""  # set only if it can be used many times; using a single-use one would log the user out

    @property
    def secrets(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.token, *self.other_secrets)))


Credential = Key | Helper | Login


def token(value: Any) -> str:
    """Check a token that was read from a file or a reply. Raises ValueError."""
    if not isinstance(value, str) or not value.strip():
        raise ValueError("no token")
    return value.strip()
