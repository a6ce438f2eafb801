"""Reading a YAML file with its line numbers, so that each error can say where the mistake is."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from agentteam.core.errors import UsageError, did_you_mean
from agentteam.core.text import one_line, read_text

MAX_BYTES = 1_000_000
MAX_VALUES = 50_000  # aliases can expand a small file enormously

Place = tuple[str | int, ...]
M = TypeVar("M", bound=BaseModel)


@dataclass(frozen=True)
class Tree:
    """The values of one YAML document, and the line of each."""

    data: Any
    lines: dict[Place, int]


@dataclass(frozen=True)
class Document:
    """A parsed file that can turn a place in its data, such as `("phases", 0, "ask")`, into a line for an error."""

    path: Path
    data: Any
    lines: dict[Place, int] = field(default_factory=dict)
    notes: dict[Place, str] = field(default_factory=dict)  # added to any error at or below that place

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
            # Pydantic also calls a list too short if all its items are wrong, which would only confuse.
            errors = [each for each in error.errors() if not (each["type"] == "too_short" and each["input"])]
            problems = [self.point(at + _place(each, data), _explain(each, data, model)) for each in errors]
            raise UsageError("\n".join(dict.fromkeys(problems))) from None


def load(path: Path) -> Document:
    return parse(read_text(path, MAX_BYTES), path)


def parse(text: str, path: Path) -> Document:
    first, *others = trees(text, str(path), _scalar, MAX_VALUES) or [Tree(None, {})]
    if others:
        raise UsageError(f"{path}:{others[0].lines[()]}: a second document starts here. Keep one per file.")
    return Document(path, first.data, first.lines)


def trees(text: str, name: str, unquoted: Callable[[str], Any], max_values: int) -> list[Tree]:
    """Parse each document in the file `name`. `unquoted` converts a scalar that has no quotes."""
    builder = _Builder(name, unquoted, max_values)
    try:
        return [builder.tree(node) for node in yaml.compose_all(text, yaml.BaseLoader) if node.value]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{name}:{line}: {error.problem}. {_hint(text)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{name}:{line}: YAML allows no control characters. Remove the one in this line.") from None
    except (ValueError, OverflowError):
        raise UsageError(f"{name}:1: a \\U escape names no character. Put such text in single quotes.") from None
    except RecursionError:
        raise UsageError(f"{name}:1: the file nests too deeply. Simplify it.") from None


def _hint(text: str) -> str:
    if re.search("^```", text, re.MULTILINE):
        return "Remove the lines that start with ```."
    if "\xa0" in text:
        return "The file holds no-break spaces, as text from a web page does. Replace them with plain ones."
    return "Check the indentation (spaces, not tabs), and quote text that holds ': '."


@dataclass
class _Builder:
    name: str
    unquoted: Callable[[str], Any]
    max_values: int
    values: int = 0

    def tree(self, node: yaml.Node) -> Tree:
        lines: dict[Place, int] = {}
        return Tree(self._value(node, (), lines), lines)

    def _value(self, node: yaml.Node, place: Place, lines: dict[Place, int]) -> Any:
        lines.setdefault(place, node.start_mark.line + 1)
        self.values += 1
        if self.values > self.max_values or len(place) > 50:
            raise self._error(node, f"the file nests too deeply or holds over {self.max_values:,} values. Simplify it.")
        if isinstance(node, yaml.SequenceNode):
            return [self._value(child, (*place, index), lines) for index, child in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place, lines)
        assert isinstance(node, yaml.ScalarNode)
        if node.style:
            return _paired(node.value)
        return None if node.value in ("", "~", "null") else self.unquoted(node.value)

    def _mapping(self, node: yaml.Node, place: Place, lines: dict[Place, int]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, child in node.value:
            if not isinstance(key.value, str):
                raise self._error(key, "a key must be plain text. Quote text that holds braces.")
            if key.value in mapping:
                problem = f"duplicate key '{one_line(key.value, 40)}', first used on line {lines[(*place, key.value)]}"
                in_list = bool(place) and isinstance(place[-1], int)
                fix = "Remove one, or start a new entry with '- '" if in_list else "Remove one"
                raise self._error(key, f"{problem}. {fix}.")
            lines[(*place, key.value)] = key.start_mark.line + 1
            mapping[key.value] = self._value(child, (*place, key.value), lines)
        merged = mapping.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise self._error(node, "'<<' merges mappings only.")
            mapping = defaults | mapping
        return mapping

    def _error(self, node: yaml.Node, problem: str) -> UsageError:
        return UsageError(f"{self.name}:{node.start_mark.line + 1}: {problem}")


def _paired(text: str) -> str:
    """Join surrogate pairs. JSON escapes an emoji as two surrogates, and PyYAML leaves them apart."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _scalar(text: str) -> Any:
    """Convert only unmistakable numbers and booleans. Unlike in YAML 1.1, `no`, `007` and `3.10` stay text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?[0-9]+\.[0-9]+", text) and repr(float(text)) == text else text


def _place(error: ErrorDetails, data: Any) -> Place:
    """The parts of pydantic's location that are in the file. The others name a union's type or a missing key."""
    place = []
    for part in error["loc"]:
        if part in (data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()):
            place.append(part)
            data = data[part]
    return tuple(place)


def _explain(error: ErrorDetails, data: Any, model: type[BaseModel]) -> str:
    key = next((part for part in reversed(_place(error, data)) if isinstance(part, str)), "this")
    value = one_line(repr(error["input"]), 60)
    match error["type"]:
        case "extra_forbidden":
            return f"unknown key '{key}'. {did_you_mean(key, _keys_beside(model, error['loc']))}"
        case "missing" if isinstance(error["loc"][-1], int):
            return f"'{key}' can't be {value}: an item is missing."
        case "missing":
            return f"'{error['loc'][-1]}' is missing. Add it."
        case "value_error":
            return str(error["ctx"]["error"])
        case "literal_error":
            choices = re.split(", | or ", error["ctx"]["expected"].replace("'", ""))
            return f"'{key}' can't be {value}. {did_you_mean(str(error['input']), choices)}"
        case "model_type" | "dict_type":
            return f"expected keys with values, as in 'name: value', but found {value}."
    expected = re.sub(r"^\w+ should", "it should", error["msg"]).replace(" after validation", "")
    return f"'{key}' can't be {value}: {expected.replace('tuple', 'list')}."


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
