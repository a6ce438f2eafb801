"""The prompt for an agent without tools: the inbox inlined, and the contract as the shape of one reply."""

import base64
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentteam.agents.contract.briefing import BALLOT_RULE
from agentteam.agents.contract.fields import result_schema
from agentteam.core.errors import UsageError
from agentteam.core.image_formats import STANDARD, is_image
from agentteam.core.model import FieldType, Step
from agentteam.core.text import decode, guess_encoding, well_formed
from agentteam.inputs.files import images

MAX_FILES = 2_000
MAX_TEXT_BYTES = 1_000_000
MAX_PICTURES = 20  # images and PDFs
MAX_PICTURE_BYTES = 20_000_000  # together
_SMALLER = "Attach less, or use an agent with tools, which opens only what it needs."

Part = dict[str, Any]  # one piece of a chat message


class NeedsTools(Exception):
    """The step takes tools, or its inbox is past what may be inlined."""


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
        """A plain string where that will do, because not every server takes parts."""
        return self.text if len(self.parts) == 1 else list(self.parts)


def build(step: Step, work: Path) -> Prompt:
    """Raises Unfit."""
    edited = [step.works_on.version.entry] if step.works_on and step.works_on.keep else []
    files = (*edited, *step.contract.writes)
    for name in files:
        path = work / name
        if _is_media(name) or path.is_dir() or (path.is_file() and _text(path) is None):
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
        elif _is_media(path.name):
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


def _is_media(name: str) -> bool:
    return is_image(name) or name.lower().endswith(".pdf")


def _files(path: Path) -> Iterator[Path]:
    if path.is_dir() and not path.is_symlink():
        for child in sorted(path.iterdir(), key=_label_order):
            if child.name != ".git":
                yield from _files(child)
    elif os.path.lexists(path):
        yield path


def _label_order(path: Path) -> tuple[int, str]:
    """AA comes after Z."""
    return (len(path.name) if re.fullmatch("[A-Z]{1,3}", path.name) else 0, path.name)


def _text(path: Path) -> str | None:
    with path.open("rb") as file:
        data = file.read(MAX_TEXT_BYTES)
    try:
        # A file past the limit is cut, perhaps within a character, and only its kind matters.
        text = decode(data) if len(data) < MAX_TEXT_BYTES else data.decode(guess_encoding(data), "ignore")
    except UnicodeDecodeError:
        return None
    return None if re.search("[\x00-\x06]", text) else text


def _fenced(text: str) -> str:
    """With a fence longer than any inside, so that one member's file can't pose as another's."""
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
