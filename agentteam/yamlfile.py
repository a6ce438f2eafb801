"""A YAML file that remembers its line numbers, so that every mistake can be pointed at."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from agentteam.errors import UsageError, did_you_mean
from agentteam.text import one_line, read_text

MAX_BYTES = 1_000_000
MAX_NODES = 50_000  # aliases can blow a small file up

Place = tuple[str | int, ...]
M = TypeVar("M", bound=BaseModel)


@dataclass(frozen=True)
class Document:
    path: Path
    data: Any
    lines: dict[Place, int] = field(default_factory=dict)
    notes: dict[Place, str] = field(default_factory=dict)  # said with any error at or below a place

    def locate(self, place: Place) -> str:
        while place and place not in self.lines:
            place = place[:-1]
        return f"{self.path}:{self.lines.get(place, 1)}"

    def point(self, place: Place, message: str) -> str:
        notes = [f" ({note})" for at, note in self.notes.items() if place[: len(at)] == at]
        return f"{self.locate(place)}: {message}{''.join(notes)}"

    def error(self, place: Place, message: str) -> UsageError:
        return UsageError(self.point(place, message))

    def validate(self, model: type[M], data: Any, at: Place = ()) -> M:
        """Parse `data`, which stands at `at` in this file, and report all its mistakes at once."""
        try:
            return model.model_validate(data)
        except ValidationError as error:
            problems = [self.point(at + _place(each), _explain(each, model)) for each in error.errors()]
            raise UsageError("\n".join(dict.fromkeys(problems))) from None


def load(path: Path) -> Document:
    return parse(read_text(path, MAX_BYTES), path)


def parse(text: str, path: Path) -> Document:
    lines: dict[Place, int] = {}
    try:
        documents = [node for node in yaml.compose_all(text, yaml.BaseLoader) if node.value]
        if len(documents) > 1:
            raise _fault(documents[1], "a second document starts here. Keep one per file.")
        return Document(path, _build(documents[0], (), lines) if documents else None, lines)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}:{line}: {error.problem}{'' if error.note else '. ' + _hint(text)}") from None
    except (yaml.YAMLError, RecursionError):
        raise UsageError(f"{path}:1: this can't be read as YAML. Save it as plain UTF-8 text.") from None


def _hint(text: str) -> str:
    if re.search("^```", text, re.MULTILINE):
        return "Remove the lines that start with ```."
    if "\xa0" in text:
        return "The file holds no-break spaces, as text from a web page does. Replace them with plain ones."
    return "Check the indentation (spaces, not tabs), and quote text that holds ': '."


def _fault(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark, note="explained")


def _build(node: yaml.Node, place: Place, lines: dict[Place, int]) -> Any:
    lines.setdefault(place, node.start_mark.line + 1)
    if len(lines) > MAX_NODES or len(place) > 50:
        raise _fault(node, f"the file nests too deeply or holds over {MAX_NODES:,} values. Simplify it.")
    if isinstance(node, yaml.SequenceNode):
        return [_build(child, (*place, index), lines) for index, child in enumerate(node.value)]
    if isinstance(node, yaml.ScalarNode):
        return _paired(node.value) if node.style else _scalar(node.value)
    mapping: dict[str, Any] = {}
    for key, child in node.value:
        if not isinstance(key.value, str):
            raise _fault(key, "a key must be plain text. Quote text that holds braces.")
        if key.value in mapping:
            first = lines[(*place, key.value)]
            raise _fault(key, f"duplicate key '{key.value}', first used on line {first}. Remove one.")
        lines[(*place, key.value)] = key.start_mark.line + 1
        mapping[key.value] = _build(child, (*place, key.value), lines)
    merged = mapping.pop("<<", [])
    for defaults in merged if isinstance(merged, list) else [merged]:
        if not isinstance(defaults, dict):
            raise _fault(node, "'<<' merges mappings only.")
        mapping = {**defaults, **mapping}
    return mapping


def _paired(text: str) -> str:
    """JSON escapes an emoji as two surrogates, which PyYAML leaves apart."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _scalar(text: str) -> Any:
    """Only unmistakable numbers and booleans: `no`, `007`, `3.10` and `1:30` stay text, unlike in YAML 1.1."""
    if text in ("", "~", "null"):
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?[0-9]+\.[0-9]+", text) and repr(float(text)) == text else text


def _place(error: ErrorDetails) -> Place:
    """Pydantic's location without the tags of unions, which are written `(Model)`."""
    return tuple(part for part in error["loc"] if not str(part).startswith(("(", "[key]")))


def _explain(error: ErrorDetails, model: type[BaseModel]) -> str:
    key = next((part for part in reversed(_place(error)) if isinstance(part, str)), "this")
    if error["type"] == "extra_forbidden":
        return f"unknown key '{key}'. {did_you_mean(key, _keys_beside(model, error['loc']))}"
    if error["type"] == "missing":
        return f"'{key}' is missing. Add it."
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    value = one_line(repr(error["input"]), 60)
    if error["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", error["ctx"]["expected"])
        return f"'{key}' can't be {value}. {did_you_mean(str(error['input']), choices)}"
    if error["type"] in ("model_type", "dict_type"):
        return f"expected keys with values, as in 'name: value', but found {value}."
    expected = error["msg"].replace("Input should", "it should").replace("tuple", "list")
    return f"'{key}' can't be {value}: {expected}."


def _keys_beside(model: type[BaseModel], place: Place) -> Iterable[str]:
    """The keys that are allowed where the last part of `place` stands."""
    options = [model]
    for part in place[:-1]:
        if isinstance(part, str) and part in model.model_fields:
            options = list(_models(model.model_fields[part].annotation)) or options
            model = options[0]
        model = next((option for option in options if part == f"({option.__name__})"), model)
    return [info.alias or name for name, info in model.model_fields.items()]


def _models(annotation: Any) -> Iterator[type[BaseModel]]:
    for argument in getattr(annotation, "__args__", ()):
        yield from _models(argument)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
