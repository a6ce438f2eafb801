"""What every format's reader is given, and what it gives back."""

import json
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentteam.errors import UsageError
from agentteam.text import well_formed

MAX_ROW_CHARACTERS = 250_000_000  # LiveCodeBench keeps all of a problem's tests in one line


@dataclass(frozen=True)
class DatasetFile:
    path: Path
    name: str  # as the user wrote it
    wanted: frozenset[str]  # the keys of the columns that will be used

    def error(self, line: int, message: str) -> UsageError:
        return UsageError(f"{self.name}:{line}: {message}")


@dataclass(frozen=True)
class FileRecord:
    """A row as its file has it."""

    where: str
    cells: Mapping[str, Any]  # by the file's own column names
    header: str = ""  # where those names stand, if not in the row itself


class Bare(str):
    """A number or boolean, spelled as in its file."""


def key(column: str) -> str:
    """`Expected Answer` and `expected_answer` are one column."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", column).strip("\ufeff").strip().casefold())


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip(" \t\r\n\xa0\0")) or cell == b""


def value_of(cell: Any) -> str | bytes:
    if isinstance(cell, bytes):
        return cell
    if not isinstance(cell, str):
        return well_formed(_json(cell))
    text = str(cell)
    if not text.isascii():
        text = unicodedata.normalize("NFC", well_formed(text)).replace("\xa0", " ")
    text = text.rstrip(" \t\r\n\0")
    is_indented_block = "\n" in text and text.startswith(("  ", "\t"))
    return text if is_indented_block else text.lstrip()


def _json(cell: Any) -> str:
    if isinstance(cell, Bare):
        return str(cell)
    if isinstance(cell, dict):
        return "{" + ", ".join(f"{_json(str(name))}: {_json(each)}" for name, each in cell.items()) + "}"
    if isinstance(cell, list | tuple):
        return "[" + ", ".join(map(_json, cell)) + "]"
    return json.dumps(cell, ensure_ascii=False, default=str)
