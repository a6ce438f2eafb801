"""The CLIs' JSON events, told for people. A line of any other shape is shown as it is."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from agentteam.agents.codex import describe_command
from agentteam.agents.events import Event, describe

Voice = Literal["plain", "says", "thinks", "does", "output", "trouble"]
MAX_OUTPUT_LINES = 12
_SILENT = ("system", "init", "rate_limit_event", "thread.started", "turn.started", "turn.completed", "item.updated")


@dataclass(frozen=True)
class Passage:
    voice: Voice
    text: str
    piece: bool = False  # it goes on from the piece before


def narrate(line: str) -> list[Passage]:
    if line.startswith('{"type":"stream_event"'):  # most of a transcript, and all of it is repeated in whole blocks
        return []
    if line.startswith("{"):
        try:
            return [passage for passage in _passages(json.loads(line)) if passage.text.strip() or passage.piece]
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
            pass
    return [Passage("plain", line)]


def _passages(event: Event) -> Iterator[Passage]:
    match event:
        case {"type": "assistant" | "user", "message": {"content": list(blocks)}}:
            yield from (passage for block in blocks for passage in _block(block))
        case {"type": "item.started" | "item.completed" as kind, "item": item}:
            yield from _item(item, completed=kind == "item.completed")
        case {"type": "message", "role": role, "content": str(text)}:
            yield from [Passage("says", text, piece=True)] if role == "assistant" else []
        case {"type": "tool_use", "tool_name": name, "parameters": arguments}:
            yield Passage("does", describe(name, arguments))
        case {"type": "tool_result", "status": status}:
            yield _output(event.get("output") or (event.get("error") or {}).get("message", ""), status != "success")
        case {"type": "system", "subtype": "api_retry"}:
            yield Passage("trouble", f"Retrying after {event.get('error_status') or 'a broken connection'}")
        case {"type": "error", "message": text} | {"type": "turn.failed" | "result", "error": {"message": text}}:
            yield Passage("trouble", str(text))
        case {"type": "result", "is_error": _} | {"type": "result", "stats": _}:
            pass  # its text has been said already
        case _ if event["type"] not in _SILENT:
            raise LookupError


def _block(block: Event) -> Iterator[Passage]:
    match block["type"]:
        case "text":
            yield Passage("says", block["text"])
        case "thinking":
            yield Passage("thinks", block["thinking"])
        case "tool_use" | "server_tool_use":
            yield Passage("does", describe(block["name"], block["input"]))
        case "tool_result":
            content = block.get("content") or ""
            pieces = [content] if isinstance(content, str) else [it.get("text", f"({it['type']})") for it in content]
            yield _output("\n".join(pieces), block.get("is_error"))


def _item(item: Event, *, completed: bool) -> Iterator[Passage]:
    match item["type"], completed:
        case "command_execution", False:
            yield Passage("does", describe_command(item))
        case "command_execution", True:
            status = f"(exit status {item['exit_code']})" if item.get("exit_code") else ""
            yield _output(f"{item['aggregated_output'].rstrip()}\n{status}", status)
        case "agent_message", True:
            yield Passage("says", item["text"])
        case "reasoning", True:
            yield Passage("thinks", item["text"])
        case "file_change", True:
            yield Passage("does", "edit " + ", ".join(change["path"] for change in item["changes"]))
        case "error", True:
            yield Passage("trouble", item["message"])
        case kind, True:
            yield Passage("does", describe(kind, item))


def _output(text: str, failed: Any) -> Passage:
    lines, half = text.strip("\n").split("\n"), MAX_OUTPUT_LINES // 2
    if len(lines) > MAX_OUTPUT_LINES + 1:
        lines[half:-half] = [f"… {len(lines) - 2 * half:,} more lines"]
    return Passage("trouble" if failed else "output", "\n".join(lines))
