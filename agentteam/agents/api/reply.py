"""From one reply to the promised files and fields, forgiving the form but never inventing a value."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

from agentteam.agents.contract import backslashes, fields
from agentteam.core.errors import Rejected
from agentteam.core.model import Contract
from agentteam.core.text import well_formed

_MAX_OBJECTS = 100  # places at which a JSON object is looked for
_PROSE = (".md", ".txt")
_THINKING = re.compile(r"<think(?:ing)?>", re.IGNORECASE)
_THINKING_ENDS = re.compile(r"</think(?:ing)?>", re.IGNORECASE)
_STRING_OR_LAST_COMMA = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")|,(?=\s*[}\]])', re.DOTALL)
_DECODER = json.JSONDecoder(strict=False, parse_float=str)  # a text field given as 2.50 stays 2.50


def unpack(reply: str, files: Sequence[str], contract: Contract) -> dict[str, str]:
    """The text of each file, `result.json` included. Raises Rejected."""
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
        written[fields.RESULT_FILE] = _result(found, contract)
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
    """Models fence a whole file. In prose, only a fence that says so is taken for a wrapper."""
    match = re.fullmatch(r"(`{3,})(\w*)\n(.*)\n\1", text, re.DOTALL)
    if not match or f"\n{match[1]}" in match[3]:
        return text
    return match[3] if match[2] in ("markdown", "md") or not name.endswith(_PROSE) else text


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


def _from_json(text: str, names: Sequence[str], contract: Contract) -> tuple[dict[str, Any], str]:
    """The values in the object that fits best (of equals the last), and the prose around it."""
    best: dict[str, Any] = {}
    prose = "" if re.match(r'(```\w*\s*)?\{\s*"', text) else text  # broken JSON is no prose
    for record, start, end in _objects(text):
        values = _values(record, names, contract)
        if values and len(values) >= len(best):
            before = re.sub(r"```\w*$", "", text[:start].rstrip())
            after = text[end:].lstrip().removeprefix("```")
            best, prose = values, f"{before.strip()}\n\n{after.strip()}".strip()
    return best, prose


def _objects(text: str) -> Iterator[tuple[dict[str, Any], int, int]]:
    end = 0
    for _ in range(_MAX_OBJECTS):
        opening = re.compile(r'\{\s*"').search(text, end)
        if not opening:
            return
        start = opening.start()
        end = _closing(text, start)
        mended = _STRING_OR_LAST_COMMA.sub(lambda match: match[1] or "", text[start:end])
        try:
            yield _DECODER.decode(backslashes.escaped(mended)), start, end
        except (ValueError, RecursionError):
            continue


def _closing(text: str, start: int) -> int:
    """Just past the brace that closes the one at `start`; the end of the text if there is none."""
    depth = 0
    for token in re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[{}]', re.DOTALL).finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return token.end()
    return len(text)


def _values(record: dict[str, Any], names: Sequence[str], contract: Contract) -> dict[str, Any]:
    given = {_key(key): value for key, value in record.items()}
    if isinstance(inner := given.get(_key(fields.RESULT_FILE)), dict):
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
    return well_formed(backslashes.restored(str(value))).rstrip("\n") + "\n"


def _result(found: dict[str, Any], contract: Contract) -> str:
    try:
        checked = fields.parse(json.dumps({name: found.get(name) for name in contract.returns}), contract)
    except Rejected as error:
        message = str(error).replace(fields.RESULT_FILE, "your reply")
        raise Rejected(message[0].upper() + message[1:]) from None
    return json.dumps(checked, ensure_ascii=False, indent=2) + "\n"
