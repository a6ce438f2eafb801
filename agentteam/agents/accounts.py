"""Where the user's own CLI sends its requests, by its variables and by the settings in the user's home.

Each CLI's module finds its `Account` in that CLI's order of precedence. A repository's settings are never read.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agentteam.agents.base import Environ
from agentteam.agents.credentials import Key
from agentteam.agents.settings import web_address


class CannotFollow(Exception):
    """The CLI is set up in a way that agentteam can't reproduce. The argument completes "The CLI ..."."""


@dataclass(frozen=True, repr=False)
class Address:
    url: str
    source: str  # the setting that names it


@dataclass(frozen=True)
class Account:
    """An address that is None is the vendor's own."""

    key_address: Address | None = None
    login_address: Address | None = None
    key: Key | None = None  # the one that the CLI would send
    key_first: bool = False  # the address is meant for a key, so a saved login plays no part


@dataclass(frozen=True, repr=False)
class Variables:
    """A CLI's variables: the user's own, and those that one of its files sets."""

    environ: Environ
    saved: Mapping[str, Any] = field(default_factory=dict)
    file: Path | None = None
    file_first: bool = False

    def get(self, name: str) -> str:
        return str((self.saved if self._is_saved(name) else self.environ).get(name) or "").strip()

    def source(self, name: str) -> str:
        return f"{name} in {self.file}" if self._is_saved(name) else name

    def address(self, name: str) -> Address | None:
        return address(self.get(name), self.source(name))

    def key(self, name: str, *, bearer: bool = False) -> Key | None:
        return Key(self.get(name), self.source(name), bearer) if self.get(name) else None

    def _is_saved(self, name: str) -> bool:
        return name in self.saved and (self.file_first or name not in self.environ)


def address(url: str | None, source: str) -> Address | None:
    try:
        return Address(web_address(url), source) if url else None
    except ValueError:  # its text could quote a password
        raise CannotFollow(f"has something that is no web address in {source}") from None


def text(file: Path | None) -> str:
    """Empty if there is no such file."""
    return file.read_text("utf-8-sig") if file and file.is_file() else ""


def dotenv(file: Path | None) -> Mapping[str, str | None]:
    if not (file and file.is_file()):
        return {}
    from dotenv import dotenv_values

    with reading(file):
        return dotenv_values(file, interpolate=False, encoding="utf-8-sig")


@contextlib.contextmanager
def reading(file: Path | None) -> Iterator[None]:
    """Settings that can't be read may name another address, so they are never passed over."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise CannotFollow(f"has settings in {file} that can't be read") from None
