"""A step's output contract: how a prompt states it, and how the typed fields of `result.json` are checked."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agentteam.core.errors import Rejected, did_you_mean
from agentteam.core.model import Contract, FieldType, Step
from agentteam.core.text import one_line, well_formed
from agentteam.inputs import listed_name

RESULT_FILE = "result.json"
OPTIONAL_TEXT = "optional text"  # is empty if the agent leaves it out
_SCHEMAS: dict[str, dict[str, Any]] = {
    "boolean": {"type": "boolean"},
    "number": {"type": "number"},
    "fraction": {"type": "number", "minimum": 0, "maximum": 1},
    "text": {"type": "string"},
    OPTIONAL_TEXT: {"type": "string"},
}
_OTHER_NAMES = {"string": "text", "str": "text", "integer": "number", "int": "number", "float": "number"}
_LARGEST = 1e302  # a million such numbers can be added without overflow
_ON_LABELS = ("ballot", "letter")  # these types refer to the lettered work in the inbox
_VOTE: dict[str, FieldType] = {"credits": "number", "comment": "text"}
BALLOT_RULE = (
    "On a ballot you have 100 credits to share among the candidates. Negative credits count against a "
    "candidate, and use up the budget too. Say in each comment what is right or wrong with that candidate."
)
_INBOX = "## Your inbox"
_CONTRACT = "## What to hand back"
_IMAGE_TOOL = '`edit-image [--from FILE] --to FILE "instruction"`'

# Models write LaTeX in JSON with single backslashes. `\sqrt` is then invalid, and `\frac` starts with a form feed.
_NO_ESCAPE = re.compile(r'(\\\\)|\\(?=[^"/bfnrtu]|u(?![0-9a-fA-F]{4}))')
_LETTERS = {"\a": "a", "\b": "b", "\f": "f", "\v": "v", "\r": "r", "\t": "t", "\n": "n"}
# Real text has line breaks and tabs too, so those count only before the rest of a known command.
_MEANT_AS_LATEX = re.compile(
    r"[\a\b\f\v](?=[a-z]{2})|\r(?=(?:ight\w*|ho|floor|ceil|angle|m|vert|brace)(?![a-z]))"
    r"|\t(?=ext(?:bf|it|rm|tt)?\{|(?:frac|binom|imes|heta|herefore|riangle|ilde)(?![a-z]))"
    r"|(?<![\n\t])\t(?=(?:o|anh?|au|op)(?![A-Za-z]))"
    r"|\n(?=(?:eq|abla|otin|mid|leq|geq)(?![A-Za-z])|e ?[-\d\\]|ot ?[\\=]|eg [A-Z(\\])"
    r"|(?:^|(?<=[$({=]))\n(?=[eu](?![A-Za-z.]))|(?<=\w )\n(?=[eu](?: |\Z))"
)


def escape_backslashes(json_text: str) -> str:
    """Double every backslash that doesn't start a JSON escape."""
    return _NO_ESCAPE.sub(lambda match: match[1] or "\\\\", json_text)


def restore_latex(text: str) -> str:
    """Put the backslash back where JSON decoding has turned the start of a LaTeX command into a control character."""
    return _MEANT_AS_LATEX.sub(lambda match: "\\" + _LETTERS[match[0]], text)


def check_type(written: Any) -> FieldType:
    """Raise ValueError unless `written` is a type that `returns` allows."""
    if written in (["text"], ["number"]):
        return list(written)
    if isinstance(written, list) and len(written) == 1 and isinstance(written[0], dict) and written[0]:
        if "letter" in written[0].values():
            raise ValueError("a letter can't stand in a list. Make it a field of its own.")
        return [{name: check_type(inner) for name, inner in written[0].items()}]
    if isinstance(written, str) and (written in (*_SCHEMAS, *_ON_LABELS) or len(choices_of(written)) > 1):
        return written
    name = str(written[0] if isinstance(written, list) and len(written) == 1 else written)
    hint = did_you_mean(_OTHER_NAMES.get(name.lower(), name), [*_SCHEMAS, *_ON_LABELS])
    raise ValueError(
        f"'{one_line(str(written), 40)}' is no field type. {hint} "
        "A choice is written 'low | high', and a list '[text]', '[number]' or '[{name: text}]'."
    )


def json_schema(returns: Mapping[str, FieldType], labels: Sequence[str] = ()) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {name: _schema(kind, labels) for name, kind in returns.items()},
        "required": list(returns),
        "additionalProperties": False,
    }


def parse(text: str, contract: Contract) -> dict[str, Any]:
    """Return the contract's fields and no others. Raises Rejected, naming what is wrong."""
    fenced = re.fullmatch(r"```(?:json)?(.*)```", text.strip(), re.DOTALL)
    try:
        # Decimals are kept as written, so that a text field given as 2.50 doesn't turn into 2.5.
        record = json.loads(escape_backslashes(fenced[1] if fenced else text), strict=False, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise Rejected(f"{RESULT_FILE} is not valid JSON: {error}.") from None
    found = _record(record, contract.returns, contract.labels, RESULT_FILE)
    for name, most in contract.longest.items():
        if len(found[name]) > most:
            raise Rejected(f"'{name}' in {RESULT_FILE} has {len(found[name]):,} entries, and may have at most {most}.")
    return found


def result_schema(contract: Contract) -> dict[str, Any]:
    """Return the JSON schema of the whole `result.json`."""
    schema = json_schema(contract.returns, contract.labels)
    for name, most in contract.longest.items():
        schema["properties"][name]["maxItems"] = most
    return schema


def choices_of(kind: str) -> list[str]:
    return [choice.strip() for choice in kind.split("|") if choice.strip()]


def _schema(kind: FieldType, labels: Sequence[str]) -> dict[str, Any]:
    if isinstance(kind, list):
        (item,) = kind
        return {"type": "array", "items": _schema(item, labels) if isinstance(item, str) else json_schema(item, labels)}
    if kind == "ballot":
        return {
            **json_schema(dict.fromkeys(labels, "text")),
            "properties": dict.fromkeys(labels, json_schema(_VOTE)),
        }
    return _SCHEMAS.get(kind) or {"type": "string", "enum": choices_of(kind)}


def _record(value: Any, returns: Mapping[str, FieldType], labels: Sequence[str], where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Rejected(f"{where} must be a JSON object.")
    value = value | {name: "" for name, kind in returns.items() if kind == OPTIONAL_TEXT and value.get(name) is None}
    if missing := [name for name in returns if value.get(name) is None]:
        raise Rejected(f"{where} lacks {', '.join(repr(name) for name in missing)}.")
    return {name: _value(value[name], kind, labels, f"'{name}' in {where}") for name, kind in returns.items()}


def _value(value: Any, kind: FieldType, labels: Sequence[str], where: str) -> Any:
    if isinstance(kind, list):
        if not isinstance(value, list):
            raise Rejected(f"{where} must be a list.")
        (item,), entries = kind, ((each, f"entry {number} of {where}") for number, each in enumerate(value, 1))
        if isinstance(item, str):
            return [_value(each, item, labels, place) for each, place in entries]
        return [_record(each, item, labels, place) for each, place in entries]
    if kind == "ballot":
        return _ballot(value, labels, where)
    read, wanted = _READERS.get(kind, (None, f"one of {', '.join(choices_of(kind))}"))
    if read:
        found = read(value)
    else:
        found = next((each for each in choices_of(kind) if each.lower() == str(value).strip().lower()), None)
    if found is None:
        raise Rejected(f"{where} must be {wanted}, not {one_line(json.dumps(value), 60)}.")
    return found


def _ballot(value: Any, labels: Sequence[str], where: str) -> dict[str, Any]:
    votes = {label.strip().upper(): vote for label, vote in value.items()} if isinstance(value, dict) else {}
    ballot = {}
    for label in (label for label in labels if label in votes):
        vote = votes[label] if isinstance(votes[label], dict) else {"credits": votes[label]}
        ballot[label] = _record(vote | {"comment": vote.get("comment") or ""}, _VOTE, (), f"{label} of {where}")
    if labels and not ballot:
        raise Rejected(f"{where} must give credits to the candidates {', '.join(labels)}.")
    return ballot


def _boolean(value: Any) -> bool | None:
    return {"true": True, "yes": True, "false": False, "no": False}.get(str(value).strip().lower())


def _number(value: Any) -> float | None:
    try:
        number = float(str(value))
    except ValueError:
        return None
    if not abs(number) <= _LARGEST:
        return None
    return int(value) if re.fullmatch(r"-?\d{1,400}", str(value)) else number


def _fraction(value: Any) -> float | None:
    """0.85, 85 and "85%" are the same. A bare 1.5 could mean either scale, so it is refused."""
    percent = isinstance(value, str) and value.strip().endswith("%")
    number = _number(value.strip().removesuffix("%") if percent else value)
    if number is None or not 0 <= number <= 100 or (1 < number < 2 and not percent):
        return None
    return number / 100 if percent or number > 1 else float(number)


def _text(value: Any) -> str | None:
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        value = "\n".join(value)
    if isinstance(value, list | dict):
        return None
    return well_formed(restore_latex(value)) if isinstance(value, str) else json.dumps(value)


_READERS: dict[str, tuple[Any, str]] = {
    "boolean": (_boolean, "true or false"),
    "number": (_number, "a number"),
    "fraction": (_fraction, "a number from 0 to 1"),
    "text": (_text, "text"),
    OPTIONAL_TEXT: (_text, "text"),
}


def brief(step: Step, inbox: Sequence[str]) -> str:
    """Build the prompt for an agent with a working directory. `inbox` lists paths; a folder's ends in a slash."""
    listing = [f"- `{path}`" for path in inbox] or ["It is empty."]
    if any("/B/" in item.path for item in step.items):
        listing.append("\nThe letters are assigned at random, and say nothing about author or quality.")
    sections = [
        step.prompt.rstrip("\n"),
        "\n".join([_INBOX, *listing]),
        "\n".join([_CONTRACT, *_duties(step)]),
    ]
    if step.retry_feedback:
        sections.append(f"An earlier attempt at this task was discarded, for this reason: {step.retry_feedback}")
    return "\n\n".join(sections) + "\n"


def _duties(step: Step) -> list[str]:
    lines = ["Paths are relative to your working directory. Only what is listed here is kept."]
    if copy := step.works_on:
        entry = listed_name(copy.version)
        if copy.keep:
            freedom = "It must change." if copy.must_change else "You may also leave it as it is."
            lines.append(f"- Edit `{entry}` in place. {freedom}")
        else:
            lines.append(f"- Use `{entry}` freely: it is your own copy, and is thrown away.")
    lines += [f"- Write `{name}`. It must not be empty." for name in step.contract.writes]
    if step.contract.returns:
        schema = json.dumps(result_schema(step.contract), ensure_ascii=False)
        lines.append(f"- Write `{RESULT_FILE}`, one JSON object that fits this schema: {schema}")
    if len(lines) == 1 + bool(copy and not copy.keep):
        lines.append("- Give your answer as your last message.")
    if step.contract.labels:
        lines.append(BALLOT_RULE)
    if "image" in step.tools:
        lines.append(
            f"The shell command {_IMAGE_TOOL} has an image model edit a picture, or without --from draw a new "
            "one. It can take a minute or two. Calls are few, so make each instruction complete."
        )
    return lines


@dataclass(frozen=True)
class Briefing:
    """What a prompt asks for, parsed from its text. The rehearsal's mock model acts on this."""

    inbox: tuple[str, ...]
    edits: str | None
    works_in: str | None
    writes: tuple[str, ...]
    schema: dict[str, Any] | None
    image_tool: bool


def recognise(prompt: str) -> Briefing | None:
    """The inverse of `brief`. The last headings count, so a task that quotes them does no harm."""
    before, found, duties = prompt.rpartition(f"\n{_CONTRACT}\n")
    if not found:
        return None

    def first(pattern: str) -> str | None:
        match = re.search(pattern, duties, re.MULTILINE)
        return match[1] if match else None

    schema = first(r"^- Write `[^`]+`, one JSON object that fits this schema: (.*)$")
    return Briefing(
        inbox=tuple(re.findall(r"^- `(.+)`$", before.rpartition(f"\n{_INBOX}\n")[2], re.MULTILINE)),
        edits=first(r"^- Edit `(.+)` in place\."),
        works_in=first(r"^- Use `(.+)` freely"),
        writes=tuple(re.findall(r"^- Write `(.+)`\. It must", duties, re.MULTILINE)),
        schema=json.loads(schema) if schema else None,
        image_tool=_IMAGE_TOOL in duties,
    )
