"""Choosing between a login and a key, and saying who pays."""

import shlex
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from agentteam.agents import vendors
from agentteam.agents.adapter import Environ, NotReady, Readiness
from agentteam.agents.vendors import Cli
from agentteam.config import AgentConfig
from agentteam.model import Failure
from agentteam.text import duration

_A_NIGHT = 12 * 3600
_MARGIN = 60  # seconds; a login with less left would not see a step through its first request


@dataclass(frozen=True, repr=False)
class Key:
    value: str
    source: str  # a variable or a file, by name


@dataclass(frozen=True, repr=False)
class Login:
    """A subscription login, without whatever a step could use up."""

    token: str
    file: bytes = b""  # for a CLI that reads its login from its home
    other_secrets: tuple[str, ...] = ()
    expires_at: float | None = None  # in Unix time

    @property
    def secrets(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.token, *self.other_secrets)))


class Unreadable(Exception):
    """There is a login, but it can't be used. The argument says where it is."""


Stored = Callable[[Environ], Login | Key | None]  # reads what a CLI's own sign-in has saved
# Where a login has been used, so that logging out halfway through a run doesn't switch the run to a key.
_logged_in: set[tuple[str, int]] = set()


def choose(cli: Cli, agent: AgentConfig, environ: Environ, stored: Stored) -> Login | Key:
    """A login before a key. A broken login never falls back on a key, which would be a surprise bill."""
    wants_key = agent.auth == "key" or (agent.auth is None and agent.key_env is not None)
    exported = _exported(cli, agent, environ)
    if wants_key and (exported or agent.key_env):
        return exported or _refuse(_nothing(cli, agent, environ, login=False))
    try:
        saved = stored(environ)
    except Unreadable as error:
        if not wants_key:
            _refuse(f"The {cli.title} login in {error} can't be used. {_ways_on(cli, environ)}")
        saved = None
    place = (cli.name, hash(frozenset(environ.items())))
    if isinstance(saved, Login) and not wants_key:
        _logged_in.add(place)
        if saved.expires_at is not None and saved.expires_at < time.time() + _MARGIN:
            _refuse(f"Your {cli.title} login has expired. {_renewal(cli, environ)}")
        return saved
    if place in _logged_in and not wants_key:
        _refuse(f"You have been logged out of {cli.title}. {_ways_on(cli, environ)}")
    key = exported or (saved if isinstance(saved, Key) else None)
    if key and agent.auth != "login":
        return key
    return _refuse(_nothing(cli, agent, environ, login=not wants_key))


def readiness(cli: Cli, agent: AgentConfig, credential: Login | Key, file: Path, environ: Environ) -> Readiness:
    version = vendors.version(file)
    warnings = []
    if version and version != cli.tested:
        warnings.append(
            f"{cli.title} is version {version}, and agentteam is tested with {cli.tested}. "
            "If it fails, `agentteam setup` installs that one."
        )
    if isinstance(credential, Login):
        pays = f"your {cli.subscription} (login)"
        if credential.expires_at and (left := credential.expires_at - time.time()) < _A_NIGHT:
            warnings.append(
                f"Your {cli.title} login expires in {duration(left)}, and a run that is still going then "
                f"pauses. {_renewal(cli, environ)}"
            )
    else:
        account = f"account at {vendors.host(agent.base_url)}" if agent.base_url else f"{cli.api} API account"
        pays = f"your {account}, by the token (key in {credential.source})"
    return Readiness(agent.model or cli.model, pays, version, tuple(warnings), isinstance(credential, Login))


def _renewal(cli: Cli, environ: Environ) -> str:
    advice = f"An expired login is renewed when you next use `{_typed(cli, cli.name, environ)}` yourself."
    if cli is vendors.CLAUDE:
        advice += " For long runs, export the token from `claude setup-token` as CLAUDE_CODE_OAUTH_TOKEN."
    return f"{advice} To pay by the token instead, set `auth: key` for this agent."


def _exported(cli: Cli, agent: AgentConfig, environ: Environ) -> Key | None:
    for name in (agent.key_env,) if agent.key_env else cli.key_variables:
        if value := environ.get(name, "").strip():
            return Key(value, name)
    return None


def _nothing(cli: Cli, agent: AgentConfig, environ: Environ, login: bool) -> str:
    variable = agent.key_env or cli.key_variables[-1]
    if not login:
        return f"{cli.title} is set to use a key, but {variable} is not set. Export it."
    log_in = _typed(cli, cli.log_in, environ)
    if agent.auth == "login":
        return f"{cli.title} is to use a login, but you are not logged in. Run `{log_in}`, or set `auth: key`."
    return f"{cli.title} has no login and no key. Log in with `{log_in}`, or export {variable}."


def _ways_on(cli: Cli, environ: Environ) -> str:
    return f"Log in again with `{_typed(cli, cli.log_in, environ)}`, or set `auth: key` for this agent."


def _typed(cli: Cli, command: str, environ: Environ) -> str:
    """A command as the user has to type it: a CLI from `agentteam setup` is not on their PATH."""
    if shutil.which(cli.name, path=environ.get("PATH", "")):
        return command
    return shlex.quote(str(vendors.bin_folder() / cli.name)) + command.removeprefix(cli.name)


def _refuse(message: str) -> NoReturn:
    raise NotReady(Failure(kind="auth", message=message))
