"""`kind: acp`: a command agent that speaks the Agent Client Protocol, and the events and usage that it reports."""

import asyncio
import contextlib
import math
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from agentteam.agents.base import Context
from agentteam.agents.command import CommandAgent
from agentteam.agents.events import MISSHAPEN, Event, Record, json_record, tool_output
from agentteam.core.model import AgentResult, Step, Tokens

_STDIN = ".agentteam-acp"  # a named pipe in the step's home, which every sandbox shows
_KEPT = 1_000_000  # characters of its final message


class AcpAgent(CommandAgent):
    name = "acp"
    own_keys = ("cost_per_call",)
    required_keys: ClassVar[Mapping[str, str]] = {"command": "[opencode, acp]"}

    @classmethod
    def parse(cls, record: Record) -> list[Event] | None:
        return _events(record)

    async def run(self, step: Step, context: Context) -> AgentResult:
        from agentteam.agents.acp_session import Session  # the library is slow to import

        settings, command, turn = self.settings, self._command(step, context), _Turn()
        program = Path(settings.command[0]).name
        script = f'exec "$@" < {shlex.quote(str(context.sandbox_dirs.home / _STDIN))}'

        def on_line(line: str) -> bool:
            record = json_record(line) or {}
            for event in turn.take(record):
                context.emit(event)
            return session.receive(record)

        async with Session(program, context.dirs.home / _STDIN) as session:
            prompt, folder = command.stdin.decode(), context.sandbox_dirs.work
            talk = asyncio.create_task(session.prompt(prompt, folder, settings.model))
            try:
                piped = replace(command, argv=("/bin/sh", "-c", script, "sh", *command.argv), stdin=b"")
                end = await context.spawn(piped, on_line)
                session.end_of_output()
                failure = await talk
            except ConnectionError:
                failure = self._failure(end, "It gave no answer in the Agent Client Protocol")
            finally:
                talk.cancel()
        return AgentResult(
            failure=failure,
            reply=turn.reply.strip(),
            model=settings.model,
            tokens=turn.tokens,
            cost_usd=turn.cost_usd if settings.cost_per_call is None else settings.cost_per_call,
        )


def _events(record: Record) -> list[Event] | None:
    """Return None for a line that isn't JSON-RPC."""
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


class _Turn:
    def __init__(self) -> None:
        self.reply = ""
        self.tokens: Tokens | None = None
        self.cost_usd: float | None = None

    def take(self, record: Record) -> list[Event]:
        found = _events(record) or []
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
    """Some agents include cached tokens in their input count, and some don't. The total shows which."""
    names = ("total", "input", "cachedRead", "cachedWrite", "output", "thought")
    total, sent, read, written, output, thought = (max(int(usage.get(f"{name}Tokens") or 0), 0) for name in names)
    if sent + read + written + output + thought <= total:
        sent += read + written
    return Tokens(input=sent, cached=read, output=max(output, total - sent))
