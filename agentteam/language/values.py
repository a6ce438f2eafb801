"""The small notations in a workflow file: `$name`, teams, conditions, durations and input types.

Each is serialised in the form in which it is read, so that a stored workflow can be loaded like a written one.
"""

import json
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PlainSerializer, WithJsonSchema

from agentteam.agents import contract
from agentteam.config import AGENT_NAME
from agentteam.core.answers import choices
from agentteam.core.errors import did_you_mean
from agentteam.core.model import FieldType, Frozen, InputVersion, Member
from agentteam.core.text import one_line
from agentteam.inputs import TYPES, InputType

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"  # after a dollar sign, where a hyphen ends the name
_MENTION = re.compile(rf"\$(?:\$|({_NAME})(\.{_NAME})?)")
ITEM = "item"  # Under `for_each`, `$item` is the list's entry, and `$item.FIELD` one of its fields.


def names(template: str) -> list[str]:
    return [name for name, _ in _MENTION.findall(template) if name]


def item_fields(template: str) -> list[str]:
    return [field[1:] for name, field in _MENTION.findall(template) if name == ITEM and field]


def braced_names(template: str) -> list[str]:
    """The names written as `${name}`. That is a shell's notation, and is never filled in."""
    return re.findall(rf"\$\{{({_NAME})\}}", template.replace("$$", ""))


def whole_name(value: Any) -> str | None:
    """The name, if the value is one `$name` and nothing else."""
    match = re.fullmatch(rf"\$({_NAME})", value.strip()) if isinstance(value, str) else None
    return match[1] if match else None


def render(template: str, values: Mapping[str, Any]) -> str:
    def fill(match: re.Match[str]) -> str:
        if not match[1]:
            return "$"
        whole = match[0][1:]
        return _as_text(values[whole]) if whole in values else _as_text(values[match[1]]) + (match[2] or "")

    return _MENTION.sub(fill, template)


def of_item(item: object) -> dict[str, Any]:
    """The values of `$item` and `$item.FIELD` for one entry of a list."""
    fields = item if isinstance(item, dict) else {}
    return {ITEM: item} | {f"{ITEM}.{name}": value for name, value in fields.items()}


def is_blank(template: str, values: Mapping[str, Any]) -> bool:
    """Whether the template is empty, or is a single `$name` whose value is empty."""
    name = whole_name(template)
    return not (_as_text(values[name]) if name and name in values else template).strip()


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_as_text, value))
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


MAX_TEAM = 1000
OPTIONS = "options"
NAME = r"[A-Za-z_][A-Za-z0-9_-]{0,63}"
_TEXT = WithJsonSchema({"type": "string"})
_SECONDS = {"s": 1, "m": 60, "h": 3600}
_FOREVER = 1e9  # seconds


class Input(Frozen):
    kind: str
    optional: bool = False
    is_options: bool = False  # text that is made from a list, as lettered lines

    @property
    def type(self) -> InputType:
        return TYPES[self.kind]

    def __str__(self) -> str:
        return "optional " * self.optional + (OPTIONS if self.is_options else self.kind)


def options_in(inputs: Mapping[str, Input], versions: Mapping[str, InputVersion]) -> list[str]:
    """The texts of a task's options, if it has any."""
    texts = (versions[name].text for name, kind in inputs.items() if kind.is_options and name in versions)
    return choices.unlettered(next(texts, None) or "")


class Reference(Frozen):
    phase: str
    field: str

    def __str__(self) -> str:
        return f"{self.phase}.{self.field}"


class Condition(Reference):
    """Without `at_least` or `equals`, the field must be true."""

    at_least: float | None = None
    equals: str | None = None
    negated: bool = False

    def __str__(self) -> str:
        compared = "" if self.at_least is None else f" >= {self.at_least}"
        if self.equals is not None:  # Without quotes, an empty text or the spaces around one would be lost.
            is_plain = self.equals and self.equals == self.equals.strip()
            compared += f" == {self.equals}" if is_plain else f' == "{self.equals}"'
        return f"{'not ' * self.negated}{super().__str__()}{compared}"


class Collection(Frozen):
    """What `for_each` goes through: the records of a list or, without a field, a phase's edits."""

    phase: str
    field: str | None = None

    def __str__(self) -> str:
        return f"{self.phase}.{self.field}" if self.field else self.phase


def parse_team(written: Any) -> tuple[Member, ...]:
    """Parse members written as `name[/model][:count]`, in a list or separated by commas."""
    if isinstance(written, Member):
        return (written,)
    if isinstance(written, list | tuple):
        team = tuple(member for each in written for member in parse_team(each))
    elif written is None or isinstance(written, str):
        team = tuple(member for each in (written or "").split(",") if each.strip() for member in _seats(each))
    else:
        raise ValueError(f"{one_line(str(written), 60)} is no team. Write it like [claude, codex:2].")
    if len(team) > MAX_TEAM:
        raise ValueError(f"a team has at most {MAX_TEAM:,} members. Use fewer.")
    return team


def _seats(written: str) -> list[Member]:
    match = re.fullmatch(rf"({AGENT_NAME})(?:/([^\s-]\S*?))?(?::([0-9]+))?", written.strip())
    if not match:
        raise ValueError(f"'{one_line(written, 60)}' is no member. Write name[/model][:count], like codex:2.")
    count = int(match[3] or 1)
    if not 1 <= count <= MAX_TEAM:
        raise ValueError(f"the count in '{written.strip()}' must be from 1 to {MAX_TEAM:,}.")
    return [Member(agent=match[1], model=match[2])] * count


def _input(written: Any) -> Input:
    *before, kind = str(written).split() or [""]
    kinds = (*TYPES, OPTIONS)
    if before not in ([], ["optional"]) or kind not in kinds:
        raise ValueError(
            f"'{one_line(str(written), 60)}' is no input type, such as 'text' or 'optional image'. "
            + did_you_mean(kind, kinds)
        )
    if kind == OPTIONS:
        return Input(kind="text", optional=bool(before), is_options=True)
    return Input.model_validate({"kind": kind, "optional": bool(before)})


def _reference(written: Any) -> Reference:
    match = re.fullmatch(rf"({NAME})\.({NAME})", str(written))
    if not match:
        raise ValueError(f"'{one_line(str(written), 60)}' must be written phase.field, like solve.answer.")
    return Reference(phase=match[1], field=match[2])


def _condition(written: Any) -> Condition:
    comparison = r"\s*(?:>=\s*(-?\d*\.?\d+(?:e[+-]?\d+)?)|==\s*(\S.*))?"
    match = re.fullmatch(rf"(not\s+)?({NAME})\.({NAME}){comparison}", str(written).strip())
    if not match:
        raise ValueError(
            f"'{one_line(str(written), 60)}' must be 'phase.field', 'phase.field >= number' or "
            "'phase.field == word', perhaps after 'not'."
        )
    least, word = float(match[4]) if match[4] else None, match[5] and match[5].strip("'\"")
    return Condition(phase=match[2], field=match[3], at_least=least, equals=word, negated=bool(match[1]))


def _collection(written: Any) -> Collection:
    match = re.fullmatch(rf"({NAME})(?:\.({NAME}))?", str(written))
    if not match:
        raise ValueError(f"'{one_line(str(written), 60)}' must be a list, as phase.field, or a phase that edits.")
    return Collection(phase=match[1], field=match[2])


def _duration(written: Any) -> float:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*([smh]?)", str(written))
    if not match or float(match[1]) < 0.001:
        raise ValueError(f"'{one_line(str(written), 60)}' is no length of time. Write it like 90s, 30m or 2h.")
    return min(float(match[1]) * _SECONDS[match[2] or "s"], _FOREVER)


def _name(written: str) -> str:
    if not re.fullmatch(NAME, written):
        raise ValueError(f"'{one_line(written, 70)}' can't be a name. Use up to 64 letters, digits, _ and -.")
    return written


def _output(written: str) -> str:
    path = PurePosixPath(written)
    if path.is_absolute() or ".." in path.parts or not path.parts or not written.isprintable():
        raise ValueError(f"'{one_line(written)}' must be a path inside the working directory, like answer.md.")
    if path.parts[0] in ("inbox", contract.RESULT_FILE):
        raise ValueError(f"'{path.parts[0]}' is reserved. Choose another name; fields go under 'returns'.")
    return str(path)


def listed(written: Any) -> Any:
    """One value may stand for a list of one, and nothing for an empty list."""
    return written if isinstance(written, list | tuple) else [] if written in (None, "") else [written]


def empty_if_null(empty: Any) -> BeforeValidator:
    return BeforeValidator(lambda written: empty if written is None else written)


Many = BeforeValidator(listed)
Name = Annotated[str, AfterValidator(_name)]
Output = Annotated[str, AfterValidator(_output)]
Duration = Annotated[float, BeforeValidator(_duration), WithJsonSchema({"type": ["string", "number"]})]
DeclaredInput = Annotated[Input, BeforeValidator(_input), PlainSerializer(str), _TEXT]
FieldName = Annotated[Reference, BeforeValidator(_reference), PlainSerializer(str), _TEXT]
Conditions = Annotated[tuple[Annotated[Condition, BeforeValidator(_condition), PlainSerializer(str), _TEXT], ...], Many]
ForEach = Annotated[Collection, BeforeValidator(_collection), PlainSerializer(str), _TEXT]
Returned = Annotated[FieldType, BeforeValidator(contract.check_type)]
Members = Annotated[
    tuple[Member, ...],
    BeforeValidator(parse_team),
    PlainSerializer(lambda team: [f"{member}:1" for member in team]),
    WithJsonSchema({"type": ["string", "array", "null"]}),
]
