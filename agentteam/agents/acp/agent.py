"""`kind: acp`. It is found and sandboxed like a command agent, and works in its folder with its own tools."""

import asyncio
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from agentteam.agents.acp import updates
from agentteam.agents.base import Context
from agentteam.agents.command import CommandAgent
from agentteam.agents.events import Event, Record, json_record
from agentteam.core.model import AgentResult, Step

_STDIN = ".agentteam-acp"  # a named pipe in the step's home, which every sandbox shows


class AcpAgent(CommandAgent):
    name = "acp"
    own_keys = ("cost_per_call",)
    required_keys: ClassVar[Mapping[str, str]] = {"command": "[opencode, acp]"}

    @classmethod
    def parse(cls, record: Record) -> list[Event] | None:
        return updates.events(record)

    async def run(self, step: Step, context: Context) -> AgentResult:
        from agentteam.agents.acp.session import Session  # the library is slow to import

        settings, command, turn = self.settings, self._command(step, context), updates.Turn()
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
