"""The prompt for an agent without tools, with its inbox inlined, and the reading of its reply as files and fields."""

import base64
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from agentteam.agents.contract import BALLOT_RULE, RESULT_FILE, escape_backslashes, parse, restore_latex, result_schema
from agentteam.core.errors import Rejected, UsageError
from agentteam.core.model import STANDARD, Contract, FieldType, Step, is_image
from agentteam.core.text import guess_encoding, well_formed
from agentteam.inputs.files import images

MAX_FILES = 2_000
MAX_TEXT_BYTES = 1_000_000
MAX_PICTURES = 20  # images and PDFs
MAX_PICTURE_BYTES = 20_000_000  # together
_SMALLER = "Attach less, or use an agent with tools, which opens only what it needs."
_MAX_OBJECTS = 100  # places at which a JSON object is looked for
_PROSE = (".md", ".txt")
_THINKING = re.compile(r"<think(?:ing)?>", re.IGNORECASE)
_THINKING_ENDS = re.compile(r"</think(?:ing)?>", re.IGNORECASE)
_STRING_OR_LAST_COMMA = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")|,(?=\s*[}\]])', re.DOTALL)
_DECODER = json.JSONDecoder(strict=False, parse_float=str)  # a text field given as 2.50 stays 2.50

Part = dict[str, Any]  # one piece of a chat message


class NeedsTools(Exception):
    """The step needs an agent with tools, or its inbox is too large to put in the prompt."""


@dataclass(frozen=True)
class Prompt:
    parts: tuple[Part, ...]
    files: tuple[str, ...]  # that the reply must fill
    schema: dict[str, Any] | None  # None if the reply is plain text

    @property
    def text(self) -> str:
        return "".join(part.get("text", "(attached)") for part in self.parts)

    @property
    def content(self) -> str | list[Part]:
        """A plain string if there is only text, because not every server takes parts."""
        return self.text if len(self.parts) == 1 else list(self.parts)


def build(step: Step, work: Path) -> Prompt:
    """Build the prompt, with the text and pictures of the step's inbox in it. Raises NeedsTools."""
    edited = [step.works_on.version.entry] if step.works_on and step.works_on.keep else []
    files = (*edited, *step.contract.writes)
    for name in files:
        path = work / name
        if is_media(name) or path.is_dir() or (path.is_file() and _text(path) is None):
            raise NeedsTools(f"An API agent writes only text, and {name} is none. Ask a CLI agent.")
    wanted: dict[str, FieldType] = {**dict.fromkeys(files, "text"), **step.contract.returns}
    plain = len(files) <= 1 and not step.contract.returns
    schema = None if plain else result_schema(step.contract.model_copy(update={"returns": wanted}))
    pieces: list[str | Part] = [step.prompt.rstrip("\n")]
    if shown := list(_inlined(step, work)):
        pieces += ["\n\n## Your inbox\nEvery file is shown here, under its path.", *shown]
        if any("/A/" in item.path for item in step.items):
            pieces.append("\n\nThe letters are assigned at random, and say nothing about author or quality.")
    pieces.append("\n\n" + "\n".join(["## Your reply", *_duties(step, files, schema)]))
    if step.retry_feedback:
        pieces.append(f"\n\nAn earlier reply to this task was discarded, for this reason: {step.retry_feedback}")
    return Prompt(_merged(pieces), files, schema)


def _duties(step: Step, files: Sequence[str], schema: dict[str, Any] | None) -> Iterator[str]:
    yield "You have no tools, and can neither open nor write files. Only your reply is kept."
    if step.works_on and step.works_on.keep:
        yield f"Give the whole new text of `{step.works_on.version.entry}`, and not just the changes."
    if schema is None:
        yield from (f"Reply with the text of `{name}`, and nothing else." for name in files)
        return
    yield f"Reply with one JSON object that fits this schema: {json.dumps(schema, ensure_ascii=False)}"
    yield from (f'"{name}" is not a path: it holds all that you would write in that file.' for name in files)
    if step.contract.labels:
        yield BALLOT_RULE


def _merged(pieces: Sequence[str | Part]) -> tuple[Part, ...]:
    """Join each run of texts into one part of the message."""
    parts: list[Part] = []
    for piece in pieces:
        if not isinstance(piece, str):
            parts.append(piece)
        elif parts and parts[-1]["type"] == "text":
            parts[-1]["text"] += well_formed(piece)
        else:
            parts.append({"type": "text", "text": well_formed(piece)})
    return tuple(parts)


def _inlined(step: Step, work: Path) -> Iterator[str | Part]:
    roots = [work / "inbox", *([work / step.works_on.version.entry] if step.works_on else [])]
    text_bytes = pictures = picture_bytes = 0
    for count, path in enumerate((path for root in roots for path in _files(root)), 1):
        yield f"\n\n### {path.relative_to(work).as_posix()}\n"
        if count > MAX_FILES:
            raise NeedsTools(f"The inbox holds over {MAX_FILES:,} files, too many to inline. {_SMALLER}")
        if path.is_symlink() or not path.is_file():  # this runs outside the sandbox, so no link is followed
            yield "(a link or a special file, not shown)"
        elif is_media(path.name):
            pictures, picture_bytes = pictures + 1, picture_bytes + path.stat().st_size
            if pictures > MAX_PICTURES or picture_bytes > MAX_PICTURE_BYTES:
                limit = f"{MAX_PICTURES} images and PDFs, or {MAX_PICTURE_BYTES:,} bytes of them"
                raise NeedsTools(f"The inbox holds over {limit}, too much to inline. {_SMALLER}")
            yield _picture(path)
        elif (text := _text(path)) is None:
            yield "(not text, so not shown)"
        else:
            text_bytes += path.stat().st_size
            if text_bytes > MAX_TEXT_BYTES:
                limit = f"{MAX_TEXT_BYTES:,} bytes of text"
                raise NeedsTools(f"The inbox holds over {limit}, too much to inline. {_SMALLER}")
            yield _fenced(text)


def is_media(name: str) -> bool:
    """Whether it names a picture or a PDF. An agent without tools can be shown one, but can't write one."""
    return is_image(name) or name.lower().endswith(".pdf")


def _files(path: Path) -> Iterator[Path]:
    if path.is_dir() and not path.is_symlink():
        for child in sorted(path.iterdir(), key=_label_order):
            if child.name != ".git":
                yield from _files(child)
    elif os.path.lexists(path):
        yield path


def _label_order(path: Path) -> tuple[int, str]:
    """Sort labels as A to Z and then AA, and other names alphabetically."""
    return (len(path.name) if re.fullmatch("[A-Z]{1,3}", path.name) else 0, path.name)


def _text(path: Path) -> str | None:
    """Read a text file, or as much of it as shows that it is past the limit. Return None for a binary file."""
    with path.open("rb") as file:
        encoding = guess_encoding(file.read(MAX_TEXT_BYTES))
    try:
        with path.open(encoding=encoding) as file:
            text = file.read(MAX_TEXT_BYTES)
    except UnicodeError:
        return None
    return None if re.search("[\x00-\x06]", text) else text


def _fenced(text: str) -> str:
    """Use a longer code fence than any in the text, so that one member's file can't pose as another's."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return "\n".join([fence, text.rstrip("\n"), fence])


def _picture(path: Path) -> str | Part:
    data = path.read_bytes()
    if data.startswith(b"%PDF"):
        return {"type": "file", "file": {"filename": path.name, "file_data": _url("application/pdf", data)}}
    try:
        data, suffix = images.normalise(data, "it")
    except UsageError as error:
        return f"(not shown: {str(error).partition('. ')[0]})"
    return {"type": "image_url", "image_url": {"url": _url(f"image/{STANDARD[suffix].lower()}", data)}}


def _url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def unpack(reply: str, files: Sequence[str], contract: Contract) -> dict[str, str]:
    """Return the text of each file, `result.json` included. No missing value is made up. Raises Rejected."""
    text = _without_thinking(reply.lstrip()).strip()
    if not text:
        raise Rejected("Your reply was empty.")
    if len(files) <= 1 and not contract.returns:
        return {name: _unfenced(text, name) + "\n" for name in files}
    names = [*files, *contract.returns]
    found, prose = _from_json(text, names, contract)
    found = _from_prose(prose, names) | found
    if len(files) == 1 and files[0] not in found and prose:
        found[files[0]] = prose
    written = {name: _file(name, found.get(name)) for name in files}
    if contract.returns:
        written[RESULT_FILE] = _result(found, contract)
    return written


def _without_thinking(reply: str) -> str:
    """Some servers leave a model's reasoning in the reply, with drafts of the answer in it.

    A chat template may have opened it already, so that the reply only closes it.
    """
    before, *after = _THINKING_ENDS.split(reply, maxsplit=1)
    if not after and _THINKING.match(reply):
        raise Rejected("Your reply ended before its reasoning did.")
    is_mentioned = _THINKING.search(before) and not _THINKING.match(before)  # as in an answer about such tags
    return after[0] if after and not is_mentioned else reply


def _unfenced(text: str, name: str) -> str:
    """Remove a code fence around a whole file. A prose file keeps its fence, unless that is marked as Markdown."""
    match = re.fullmatch(r"(`{3,})(\w*)\n(.*)\n\1", text, re.DOTALL)
    if not match or f"\n{match[1]}" in match[3]:
        return text
    return match[3] if match[2] in ("markdown", "md") or not name.endswith(_PROSE) else text


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def _from_json(text: str, names: Sequence[str], contract: Contract) -> tuple[dict[str, Any], str]:
    """Return the values in the JSON object that has most of them (the last, in a tie), and the prose around it."""
    best: dict[str, Any] = {}
    prose = "" if re.match(r'(```\w*\s*)?\{\s*"', text) else text  # broken JSON must not be taken as prose
    for record, start, end in _objects(text):
        values = _values(record, names, contract)
        if values and len(values) >= len(best):
            before = re.sub(r"```\w*$", "", text[:start].rstrip())
            after = text[end:].lstrip().removeprefix("```")
            best, prose = values, f"{before.strip()}\n\n{after.strip()}".strip()
    return best, prose


def _objects(text: str) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Yield each JSON object in the text with its start and end. A comma after the last item is forgiven."""
    end = 0
    for _ in range(_MAX_OBJECTS):
        opening = re.compile(r'\{\s*"').search(text, end)
        if not opening:
            return
        start = opening.start()
        end = _closing(text, start)
        repaired = _STRING_OR_LAST_COMMA.sub(lambda match: match[1] or "", text[start:end])
        try:
            yield _DECODER.decode(escape_backslashes(repaired)), start, end
        except (ValueError, RecursionError):
            continue


def _closing(text: str, start: int) -> int:
    """Return the position after the brace that closes the one at `start`, or else the end of the text."""
    depth = 0
    for token in re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[{}]', re.DOTALL).finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return token.end()
    return len(text)


def _values(record: dict[str, Any], names: Sequence[str], contract: Contract) -> dict[str, Any]:
    """Pick the wanted names out of an object, whatever their case and punctuation."""
    given = {_key(key): value for key, value in record.items()}
    if isinstance(inner := given.get(_key(RESULT_FILE)), dict):
        given = {_key(key): value for key, value in inner.items()} | given
    values = {name: record.get(name, given.get(_key(name))) for name in names}
    if any(label in record for label in contract.labels):  # a ballot without its field name
        bare = [name for name, kind in contract.returns.items() if kind == "ballot" and values[name] is None]
        values |= dict.fromkeys(bare, record)
    return {name: value for name, value in values.items() if value is not None}


def _from_prose(text: str, names: Sequence[str]) -> dict[str, Any]:
    """Values given as `<name>value</name>`, or on a line of their own as `Name: value`. The last counts."""
    found = {}
    for name in names:
        word = re.escape(name).replace("_", "[_ ]")
        tagged = re.findall(rf"<{word}>((?:(?!<{word}>).)*?)</{word}>", text, re.DOTALL | re.IGNORECASE)
        label = rf"^[ \t>#*-]{{0,12}}(?:final )?{word}\**:(?:\*\*(?= ))?(.+)$"
        lines = [] if PurePosixPath(name).suffix else re.findall(label, text, re.MULTILINE | re.IGNORECASE)
        if values := [each.strip().strip("*`").strip() for each in tagged or lines]:
            found[name] = values[-1]
    return found


def _file(name: str, value: Any) -> str:
    if isinstance(value, dict | list) and name.endswith(".json"):
        value = json.dumps(value, indent=2)
    if not isinstance(value, str | int):
        raise Rejected(f'Your reply must be one JSON object, with the text of "{name}" in it.')
    if not str(value).strip():
        raise Rejected(f'"{name}" in your reply is empty. Write its whole text there.')
    return well_formed(restore_latex(str(value))).rstrip("\n") + "\n"


def _result(found: dict[str, Any], contract: Contract) -> str:
    try:
        checked = parse(json.dumps({name: found.get(name) for name in contract.returns}), contract)
    except Rejected as error:
        message = str(error).replace(RESULT_FILE, "your reply")
        raise Rejected(message[0].upper() + message[1:]) from None
    return json.dumps(checked, ensure_ascii=False, indent=2) + "\n"
