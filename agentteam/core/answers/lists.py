"""A cell that holds a list, such as options or accepted answers, however it was exported."""

import ast
import json
import re
import warnings
from typing import Any

from agentteam.core.answers.choices import LETTERS

_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""


def read(cell: str) -> list[str] | None:
    """None if it is no list."""
    try:
        found = _items(json.loads(cell, parse_int=str, parse_float=str, strict=False))
    except (ValueError, RecursionError):
        found = _from_python(cell)
    return None if found is None else [(it if isinstance(it, str) else json.dumps(it)).strip() for it in found]


def _items(value: Any) -> list[Any] | None:
    if isinstance(value, dict) and "".join(value).upper() == LETTERS[: len(value)]:
        value = list(value.values())
    elif isinstance(value, dict):  # ARC's options and SQuAD's answers, and TriviaQA's
        value = value.get("text", value.get("aliases"))
    return [each for each in value if each is not None] if isinstance(value, list) else None


def _from_python(cell: str) -> list[str] | None:
    """As pandas writes a list into CSV. One that came from an array has no commas."""
    if not re.fullmatch(rf"\[\s*(?:(?:{_QUOTED})[\s,]*)+\]", cell.strip()):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(each) for each in re.findall(_QUOTED, cell)]
    except (SyntaxError, ValueError):
        return None
