"""What an agent says during its turn: events, its last words, and its usage."""

import contextlib
import math

from agentteam.agents.events import Event, Record, tool_output
from agentteam.agents.reader import MISSHAPEN
from agentteam.core.model import Tokens

_KEPT = 1_000_000  # characters of its last words


def events(record: Record) -> list[Event] | None:
    """None for a line of another protocol."""
    if "jsonrpc" not in record:
        return None
    try:
        if record.get("error"):
            return [Event("error", record["error"]["message"])]
        return _of_update(record["params"]["update"]) if record.get("method") == "session/update" else []
    except MISSHAPEN:
        return []


def _of_update(update: Record) -> list[Event]:
    match update["sessionUpdate"]:
        case "agent_message_chunk" if text := update["content"].get("text"):
            return [Event("message", text, partial=True)]
        case "agent_thought_chunk" if text := update["content"].get("text"):
            return [Event("reasoning", text, partial=True)]
        case "tool_call" | "tool_call_update" if update.get("status") in ("completed", "failed"):
            parts = (each.get("content", {}).get("text") for each in update.get("content") or ())
            text = "\n".join(filter(None, parts))
            return [tool_output(text, failed=update["status"] == "failed")] if text.strip() else []
        case "tool_call" | "tool_call_update" if update.get("title"):
            return [Event("tool_call", update["title"], tool=update.get("kind") or "")]
    return []


class Turn:
    def __init__(self) -> None:
        self.reply = ""
        self.tokens: Tokens | None = None
        self.cost_usd: float | None = None

    def take(self, record: Record) -> list[Event]:
        found = events(record) or []
        for event in found:
            if event.kind in ("message", "tool_call"):
                self.reply = (self.reply + event.text)[-_KEPT:] if event.kind == "message" else ""
        with contextlib.suppress(*MISSHAPEN, OverflowError):
            self._count(record)
        return found

    def _count(self, record: Record) -> None:
        if usage := record.get("result", {}).get("usage"):
            self.tokens = _tokens(usage)
        update = record["params"]["update"]
        if usage := update.get("_meta", {}).get("usage"):  # Qwen Code's, for each request
            self.tokens = (self.tokens or Tokens()) + _tokens(usage)
        cost = update["cost"]
        if cost["currency"] == "USD" and 0 < cost["amount"] < math.inf:  # OpenCode gives 0 if it knows no price
            self.cost_usd = float(cost["amount"])


def _tokens(usage: Record) -> Tokens:
    """Some agents count cached tokens as input, and some beside it. The total tells which."""
    names = ("total", "input", "cachedRead", "cachedWrite", "output", "thought")
    total, sent, read, written, output, thought = (max(int(usage.get(f"{name}Tokens") or 0), 0) for name in names)
    if sent + read + written + output + thought <= total:
        sent += read + written
    return Tokens(input=sent, cached=read, output=max(output, total - sent))
