"""Reading a CLI's own settings files and variables. A repository's settings are never read."""

import contextlib
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from xml.parsers.expat import ExpatError

from agentteam.agents.credentials import Helper, Key
from agentteam.agents.events import MISSHAPEN
from agentteam.agents.settings import web_address


class CannotFollow(Exception):
    """The CLI is set up in a way that agentteam can't reproduce. The message follows the CLI's name in a sentence."""


@dataclass(frozen=True, repr=False)
class Layers:
    """Settings or variables from several places, of which the first that has a name decides."""

    layers: tuple[tuple[Path | None, Mapping[str, Any]], ...] = ()  # the environment has no file

    @classmethod
    def read(cls, files: Iterable[Path | None], parse: Callable[[bytes], Any]) -> Self:
        layers = []
        for file in files:
            with reading(file):
                if file and file.is_file():
                    layers.append((file, dict(parse(file.read_bytes().removeprefix(b"\xef\xbb\xbf")))))
        return cls(tuple(layers))

    @classmethod
    def of(cls, environ: Mapping[str, str]) -> Self:
        return cls(((None, environ),))

    def __add__(self, lower: Self) -> Self:
        return type(self)(self.layers + lower.layers)

    def section(self, *names: str) -> Self:
        layers = self.layers
        for name in names:
            layers = tuple((file, each[name]) for file, each in layers if isinstance(each.get(name), dict))
        return type(self)(layers)

    def merged(self) -> dict[str, Any]:
        return {name: value for _, each in reversed(self.layers) for name, value in each.items()}

    def value(self, name: str) -> Any:
        return next((each[name] for _, each in self.layers if name in each), None)

    def text(self, name: str) -> str:
        return str(self.value(name) or "").strip()

    def is_on(self, name: str) -> bool:
        return self.text(name).lower() in ("1", "true", "yes", "on")

    def first(self, *names: str) -> str:
        return next(filter(None, map(self.text, names)), "")

    def file(self, name: str) -> Path | None:
        return next((file for file, each in self.layers if name in each), None)

    def source(self, name: str) -> str:
        """Name the setting as the plan shows it."""
        return f"{name} in {file}" if (file := self.file(name)) else name

    def url(self, name: str) -> str:
        try:
            return self.text(name) and web_address(self.text(name))
        except ValueError:  # the error's own text could quote a password
            raise CannotFollow(f"has a value that is not a web address in {self.source(name)}") from None

    def key(self, name: str, headers: tuple[str, ...] = ()) -> Key | None:
        return Key(self.text(name), self.source(name), headers) if self.text(name) else None

    def environ(self) -> dict[str, str]:
        return {name: str(value) for name, value in self.merged().items() if value is not None}

    def helper(self, argv: tuple[str, ...], source: str, fix: str = "", **more: Any) -> Helper:
        """Return a command for credentials that runs with these variables."""
        fix = fix or "Run that command yourself, and sign in if it asks."
        return Helper(argv, frozenset(self.environ().items()), source, fix, **more)


def parse_json(data: bytes) -> Any:
    """Read JSON that may be empty or hold comments."""
    string_or_comment = rb"""(?s)("[^"\\]*(?:\\.[^"\\]*)*")|//[^\n]*|/\*.*?\*/"""
    with contextlib.suppress(ValueError):
        return json.loads(data)
    return json.loads(re.sub(string_or_comment, lambda found: found[1] or b"", data).strip() or "{}")


def parse_dotenv(data: bytes) -> Mapping[str, str | None]:
    from dotenv import dotenv_values

    return dotenv_values(stream=io.StringIO(data.decode(errors="replace")), interpolate=False)


def parse_headers(lines: Iterable[str]) -> dict[str, str]:
    pairs = (line.partition(":") for line in lines)
    return {name.strip(): value.strip() for name, colon, value in pairs if colon and name.strip()}


def user_path(environ: Mapping[str, str], variable: str, usual: str, name: str = "") -> Path | None:
    """Return the folder that the variable names, or else the usual one in the home, or the file `name` in it."""
    if environ.get(variable):
        return Path(environ[variable], name)
    return Path(environ["HOME"], usual, name) if environ.get("HOME") else None


def system_file(path: str) -> Path:
    """Locate an administrator's file. The tests set another root."""
    return Path(os.environ.get("AGENTTEAM_SYSTEM_ROOT", "/"), path.lstrip("/"))


def system_path(environ: Mapping[str, str], path: str) -> Path | None:
    """Like `system_file`, except in a rehearsal, which has no HOME and follows no such file."""
    return system_file(path) if environ.get("HOME") else None


@contextlib.contextmanager
def reading(file: Path | str | None) -> Iterator[None]:
    """Stop at settings that can't be read, because they may name another address."""
    try:
        yield
    except (OSError, ExpatError, *MISSHAPEN) as error:  # an administrator's profile on macOS is XML
        line = "".join(re.findall(r" line \d+", str(error))[:1])  # the rest of the error could quote a key
        raise CannotFollow(f"has settings in {file} that can't be read{line and f' at{line}'}") from None
