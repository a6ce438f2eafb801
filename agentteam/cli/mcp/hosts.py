"""Registering the server in a host agent. The host's settings get the names of variables, never their values."""

import contextlib
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import ClassVar

import tomlkit

from agentteam.agents import CLIS
from agentteam.agents.base import NotReady
from agentteam.agents.cli_settings import user_path
from agentteam.agents.providers import CLOUD_VARIABLES
from agentteam.config import Config
from agentteam.core.errors import UsageError
from agentteam.core.text import one_line
from agentteam.execution.network.hosts import CERTIFICATES
from agentteam.inputs import toolchains
from agentteam.inputs.files.writing import write_whole

NAME = "agentteam"
TIMEOUT_SECONDS = 1800  # well above the server's --wait
_GRACE = "mcp_optional_startup_grace_ms"
_SKILL = Path(__file__).with_name("skill.md")
# The variables that a run reads, besides those for keys, certificates and toolchains.
_SETTINGS = """
    AGENTTEAM_HOME AGENTTEAM_CONFIG XDG_CONFIG_HOME XDG_DATA_HOME XDG_CACHE_HOME CLAUDE_CONFIG_DIR CODEX_HOME
    GEMINI_CLI_HOME GOOGLE_CLOUD_PROJECT GOOGLE_CLOUD_PROJECT_ID HTTPS_PROXY HTTP_PROXY ALL_PROXY NO_PROXY https_proxy
    http_proxy all_proxy no_proxy GIT_CONFIG_GLOBAL GIT_CONFIG_SYSTEM LD_LIBRARY_PATH
""".split()  # noqa: SIM905


class Host(ABC):
    name: ClassVar[str]  # the same as the kind of agent

    def __init__(self) -> None:
        """Raises UsageError if the host isn't installed."""
        try:
            self._program = CLIS[self.name].path(os.environ)
        except NotReady as error:
            raise UsageError(str(error)) from None

    @property
    @abstractmethod
    def folder(self) -> Path:
        """Return the folder in which the host keeps the user's settings."""

    @abstractmethod
    def _register(self, command: Sequence[str], keys: Sequence[str]) -> None: ...

    @abstractmethod
    def _unregister(self) -> None:
        """Does nothing if there is no registration."""

    def install(self, flags: Sequence[str], config: Config) -> Iterator[str]:
        """Register the server and its skill. Return lines that tell the user what was done."""
        # With -P, no file in the user's project can be imported in place of a module.
        self._register([sys.executable, "-P", "-m", "agentteam", "mcp", *flags], _key_variables(config))
        yield f"{CLIS[self.name].title} has the server '{NAME}'."
        if self._skill.exists() and self._skill.read_bytes() != _SKILL.read_bytes():
            yield f"{self._skill} differs from this version's, and was left alone. Delete it to get the new one."
        else:
            self._skill.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self._skill, _SKILL.read_bytes())

    def uninstall(self) -> Iterator[str]:
        self._unregister()
        yield f"{CLIS[self.name].title} has no server '{NAME}' now."
        if self._skill.exists() and self._skill.read_bytes() != _SKILL.read_bytes():
            yield f"{self._skill} differs from this version's, and was left alone."
            return
        with contextlib.suppress(OSError):  # it is gone already, or the folder holds more
            self._skill.unlink()
            self._skill.parent.rmdir()

    @property
    def _skill(self) -> Path:
        return self.folder / "skills" / NAME / "SKILL.md"

    def _mcp(self, *arguments: str, fine: str | None = None, cwd: str | None = None, **variables: str) -> None:
        """Run the host's own `mcp` command. A failure whose message contains `fine` counts as success."""
        command, env = [str(self._program), "mcp", *arguments], os.environ | variables
        done = subprocess.run(
            command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
        said = re.sub(r"\x1b\[[\d;]*m", "", done.stderr + done.stdout)
        if done.returncode and not (fine and fine in said):
            raise UsageError(f"`{self.name} mcp {arguments[0]}` failed: {one_line(said, 600)}")


class ClaudeHost(Host):
    """Claude Code passes all variables to a server, and waits for hours as long as it reports progress."""

    name = "claude"

    @property
    def folder(self) -> Path:
        return user_path(os.environ, "CLAUDE_CONFIG_DIR", ".claude") or Path.home()

    def _register(self, command: Sequence[str], keys: Sequence[str]) -> None:
        self._unregister()  # Claude Code refuses to add a name that it already has
        self._mcp("add", "--scope", "user", NAME, "--", *command)

    def _unregister(self) -> None:
        self._mcp("remove", "--scope", "user", NAME, fine="No MCP server")


class CodexHost(Host):
    """Codex passes only a few variables to a server, and `codex mcp add` can set neither their names nor a timeout."""

    name = "codex"

    @property
    def folder(self) -> Path:
        return user_path(os.environ, "CODEX_HOME", ".codex") or Path.home()

    def _register(self, command: Sequence[str], keys: Sequence[str]) -> None:
        _writable(self.folder / "config.toml").parent.mkdir(parents=True, exist_ok=True)
        self._mcp("add", NAME, "--", *command)
        names = list(dict.fromkeys([*keys, *_SETTINGS, *CERTIFICATES, *toolchains.variable_names()]))
        ours = {"env_vars": names, "startup_timeout_sec": 60, "tool_timeout_sec": TIMEOUT_SECONDS}
        with self._settings() as settings:
            settings["mcp_servers"][NAME].update(ours)
            # By default Codex goes on without a server that takes over a second to start. `required` would fix
            # that too, but then Codex wouldn't start at all once agentteam is gone.
            settings.setdefault(_GRACE, tomlkit.integer(20_000).comment(f"set by {NAME}"))

    def _unregister(self) -> None:
        if not _writable(self.folder / "config.toml").exists():
            return
        self._mcp("remove", NAME)
        with self._settings() as settings:
            if _GRACE in settings and NAME in tomlkit.item(settings[_GRACE]).trivia.comment:
                del settings[_GRACE]

    @contextlib.contextmanager
    def _settings(self) -> Iterator[tomlkit.TOMLDocument]:
        file = (self.folder / "config.toml").resolve()
        settings = tomlkit.parse(file.read_bytes())
        yield settings
        write_whole(file, settings.as_string().encode(), 0o600)


class GeminiHost(Host):
    """Gemini CLI withholds variables that look like secrets from a server, unless they are named.

    The server is registered as an extension. If it were in settings.json, the user's next `gemini mcp add` would save
    it again with the values of the keys in place of their names.
    """

    name = "gemini"

    @property
    def folder(self) -> Path:
        return Path(os.environ.get("GEMINI_CLI_HOME") or Path.home(), ".gemini")

    @property
    def _manifest(self) -> Path:
        return self.folder / "extensions" / NAME / "gemini-extension.json"

    def _register(self, command: Sequence[str], keys: Sequence[str]) -> None:
        self._remove_from_settings()
        env = {name: f"${{{name}}}" for name in keys}
        server = {"command": command[0], "args": command[1:], "env": env, "timeout": TIMEOUT_SECONDS * 1000}
        manifest = {"name": NAME, "version": version(NAME), "mcpServers": {NAME: server}}
        self._manifest.parent.mkdir(parents=True, exist_ok=True)
        write_whole(self._manifest, json.dumps(manifest, indent=2).encode())

    def _unregister(self) -> None:
        self._remove_from_settings()
        self._manifest.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it is gone already, or holds more
            self._manifest.parent.rmdir()

    def _remove_from_settings(self) -> None:
        """Remove any server of our name from settings.json, since it would hide the extension's.

        `gemini mcp remove` fills in every server's variables, replaces a link with a file that all may read, and
        reports success when it couldn't write. So it works on a copy, in which each `$` is masked.
        """
        file, mask = self.folder / "settings.json", secrets.token_hex(8).encode()
        if not file.exists() or f'"{NAME}"'.encode() not in (before := file.read_bytes()):
            return
        _writable(file)
        with tempfile.TemporaryDirectory(prefix="agentteam-") as home:
            copy = Path(home, ".gemini", "settings.json")
            copy.parent.mkdir()
            copy.write_bytes(re.sub(rb'\$(?!schema")', mask, before))
            try:
                self._mcp("remove", "--scope=user", NAME, cwd=home, GEMINI_CLI_HOME=home, GEMINI_CLI_NO_RELAUNCH="true")
            except UsageError as error:
                raise UsageError(str(error).replace(str(copy), str(file))) from None
            after = copy.read_bytes().replace(mask, b"$")
        if after != before:
            write_whole(file, after)


def _writable(settings: Path) -> Path:
    """Return the file's real path, or raise if it is read-only, since the host would replace it all the same."""
    if (file := settings.resolve()).exists() and not os.access(file, os.W_OK):
        raise UsageError(f"{file} is read-only. Make it writable, and try again.")
    return file


HOSTS: dict[str, type[Host]] = {host.name: host for host in (ClaudeHost, CodexHost, GeminiHost)}


def _key_variables(config: Config) -> list[str]:
    """List the variables that choose an agent's account. Without one of them, a run could bill another account."""
    usual = [name for cli in CLIS.values() for name in (*cli.accounts.key_variables, *cli.accounts.other_variables)]
    own = [name for agent in config.agents.values() for name in (agent.key_env, *agent.env)]
    others = [config.image_tool.key_env, *config.sandbox.env, *CLOUD_VARIABLES]
    return list(dict.fromkeys(filter(None, [*usual, *own, *others])))
