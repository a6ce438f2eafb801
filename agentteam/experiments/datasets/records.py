"""A row as every format's reader gives it, and how its column names and cells are read."""

import json
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from agentteam.core.text import well_formed


@dataclass(frozen=True)
class FileRecord:
    """A row as its file has it."""

    where: str
    cells: Mapping[str, Any]  # by the file's own column names
    header: str = ""  # where those names stand, if not in the row itself


class Bare(str):
    """A number or boolean, spelled as in its file."""


class Shown(str):
    """A cell as a spreadsheet shows it, which may be rounded, with the value that it holds."""

    stored: str

    def __new__(cls, shown: str, stored: str) -> Self:
        cell = super().__new__(cls, shown)
        cell.stored = stored
        return cell


@lru_cache(maxsize=1024)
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
