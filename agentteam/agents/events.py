"""What an agent does during an attempt, in the same terms for every vendor. The engine and the screen share these."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from agentteam.core.text import one_line

EventKind = Literal[
    "text",  # a line of output that has no structure
    "message",
    "reasoning",
    "tool_call",
    "tool_output",
    "tool_error",
    "error",  # the attempt may yet end well
    "status",  # only of interest while it lasts
]
Record = dict[str, Any]  # one line of a CLI's JSON output, or a part of one, in its vendor's shape
# The errors from reading a record that has another shape than expected, as one from another version of a CLI may.
MISSHAPEN = (LookupError, TypeError, AttributeError, ValueError, RecursionError, OverflowError)
MAX_OUTPUT_LINES = 12
_SUBJECTS = ("command", "file_path", "pattern", "dir_path", "query", "url", "prompt")


@dataclass(frozen=True)
class Event:
    kind: EventKind
    text: str
    partial: bool = False  # it continues the event before, if that was partial too
    tool: str = ""  # of a `tool_call`

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not isinstance(self.tool, str):  # both come from a vendor's JSON
            raise TypeError("an event holds text")


def tool_call(tool: str, arguments: Mapping[str, Any]) -> Event:
    subject = next((arguments[name] for name in _SUBJECTS if arguments.get(name)), "")
    return Event("tool_call", f"{tool} {subject}", tool=tool)


def tool_output(text: str, *, failed: bool) -> Event:
    """Make an event of a tool's output, leaving out the middle of a long one."""
    lines, half = text.strip("\n").split("\n"), MAX_OUTPUT_LINES // 2
    if len(lines) > MAX_OUTPUT_LINES + 1:
        lines[half:-half] = [f"… {len(lines) - 2 * half:,} more lines"]
    return Event("tool_error" if failed else "tool_output", "\n".join(lines))


def _number(written: str) -> int | float | None:
    """Parse a JSON number. Return None if it is too large for a count, cost or time, and could overflow later."""
    if not abs(value := float(written)) < 1e12:
        return None
    return int(written) if written.lstrip("-").isdecimal() else value


def loads(text: str | bytes, to_object: Callable[[list[tuple[str, Any]]], Any] | None = None) -> Any:
    """Parse JSON from a vendor or an agent."""
    return json.loads(text, parse_int=_number, parse_float=_number, parse_constant=_number, object_pairs_hook=to_object)


def json_record(line: str) -> Record | None:
    """Parse a line that is a JSON object with a `type`, or a JSON-RPC message. Return None for any other line."""
    try:
        record = loads(line) if line.lstrip().startswith("{") else {}
    except (ValueError, RecursionError):
        return None
    return record if "type" in record or "jsonrpc" in record else None


class Activity:
    """Turns a stream of events into the one line that says what an agent is doing."""

    def __init__(self) -> None:
        self._pieces = ""

    def after(self, event: Event) -> str:
        """Return the new line, or an empty string if the event doesn't change it."""
        self._pieces = (self._pieces + event.text)[-200:] if event.partial else ""
        if event.partial:
            return one_line(self._pieces.strip().rpartition("\n")[2])
        if event.kind == "reasoning":
            return one_line(f"thinking: {event.text.replace('**', '')}")
        return "" if event.kind in ("tool_output", "tool_error") else one_line(event.text)
