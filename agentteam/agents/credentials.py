"""Keys and logins, and reading the files in which CLIs save them."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentteam.agents.base import Environ


@dataclass(frozen=True, repr=False)
class Key:
    value: str
    source: str  # a variable or a file, by name
    bearer: bool = False  # it is sent as a bearer token, whatever header the vendor itself takes


@dataclass(frozen=True, repr=False)
class Login:
    """A subscription login. Its refresh token never enters a sandbox."""

    token: str
    file: bytes = b""  # for a CLI that reads its login from its home
    other_secrets: tuple[str, ...] = ()
    expires_at: float | None = None  # in Unix time
    refresh_token: str = ""  # only one that can be used again and again: using any other would log the user out

    @property
    def secrets(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.token, *self.other_secrets)))


Credential = Key | Login


class Unreadable(Exception):
    """There is a login, but it can't be used."""

    def __init__(self, place: Path | str, fix: str = "") -> None:
        super().__init__(place)
        self.fix = fix  # where logging in again wouldn't help


def folder(environ: Environ, variable: str, usual: str) -> Path | None:
    """The one that the variable names, else the usual one in the user's home."""
    if environ.get(variable):
        return Path(environ[variable])
    return Path(environ["HOME"], usual) if environ.get("HOME") else None


def load(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}


@contextlib.contextmanager
def reading(place: Path | str) -> Iterator[None]:
    """Whatever goes wrong inside is Unreadable."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise Unreadable(place) from None


def token(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("no token")
    return value.strip()
