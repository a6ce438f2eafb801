"""`kind: acp`: a command agent that speaks the Agent Client Protocol, the events that it reports, and our side of it.

The `acp` library loads slowly, so each function that needs it imports it.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import math
import os
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, cast

from pydantic import ValidationError

from agentteam.agents import failures
from agentteam.agents.base import Context
from agentteam.agents.command import CommandAgent
from agentteam.agents.events import MISSHAPEN, Event, Record, json_record, tool_output
from agentteam.core.errors import did_you_mean
from agentteam.core.model import AgentResult, Failure, FailureKind, Step, Tokens

if TYPE_CHECKING:
    from acp import schema

_STDIN = ".agentteam-acp"  # a named pipe in the step's home, which every sandbox shows
_KEPT = 1_000_000  # characters of its final message
_FIXES: dict[FailureKind, str] = {
    "auth": "Give it a key: list the variable under `env` in its configuration.",
    "model": "Name a model that it knows.",
    "quota": failures.WAIT_OR_PAY,
}
_STOPS: dict[str, FailureKind] = {"refusal": "refused", "max_tokens": "crash", "max_turn_requests": "crash"}

# Without a handler, the library prints a traceback for each message that is new to it.
logging.getLogger("acp").addHandler(logging.NullHandler())


class AcpAgent(CommandAgent):
    name = "acp"
    own_keys = ("cost_per_call",)
    required_keys: ClassVar[Mapping[str, str]] = {"command": "[opencode, acp]"}

    @classmethod
    def parse(cls, record: Record) -> list[Event] | None:
        return _events(record)

    async def run(self, step: Step, context: Context) -> AgentResult:
        settings, command, turn = self.settings, self._command(step, context), _Turn()
        program = Path(settings.command[0]).name
        script = f'exec "$@" < {shlex.quote(str(context.sandbox_dirs.home / _STDIN))}'

        def on_line(line: str) -> bool:
            record = json_record(line) or {}
            for event in turn.take(record):
                context.emit(event)
            return session.receive(record)

        async with _Session(program, context.dirs.home / _STDIN) as session:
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
    """Gathers the reply, the tokens and the cost. The reply is what the agent says after its last tool call."""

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


class _Permissions:
    """The requests that this client answers. The library refuses the others, such as reading and writing files."""

    async def create_terminal(self, **_: Any) -> NoReturn:
        import acp

        raise acp.RequestError.method_not_found("terminal/create")  # by itself, the library would answer null

    async def request_permission(
        self, options: list[schema.PermissionOption], **_: Any
    ) -> schema.RequestPermissionResponse:
        """Grant every permission, because the sandbox limits what the agent can do."""
        from acp import schema

        allowing = sorted((it for it in options if it.kind.startswith("allow")), key=lambda it: it.kind, reverse=True)
        if not allowing:
            return schema.RequestPermissionResponse(outcome=schema.DeniedOutcome(outcome="cancelled"))
        chosen = schema.AllowedOutcome(outcome="selected", option_id=allowing[0].option_id)
        return schema.RequestPermissionResponse(outcome=chosen)

    async def session_update(self, **_: Any) -> None:
        """Do nothing: `_Turn` reads the updates from the agent's output."""


class _Transport:
    """Writes to the agent's stdin. What it prints comes through the launcher, which masks and stores it."""

    def __init__(self, stdin: asyncio.WriteTransport) -> None:
        self.incoming: asyncio.Queue[Record | None] = asyncio.Queue()
        self._stdin = stdin

    async def send(self, message: Record) -> None:
        self._stdin.write(json.dumps(message).encode() + b"\n")

    async def receive(self) -> Record | None:
        return await self.incoming.get()

    async def close(self) -> None:
        if not self._stdin.is_closing():
            self._stdin.abort()


class _Session:
    """A session with one prompt. It writes to the agent through a named pipe, and is given what the agent prints."""

    def __init__(self, program: str, pipe: Path) -> None:
        self._program, self._pipe = program, pipe
        self._models: Any = None  # the list of an agent that offers `session/set_model`, which the library drops

    async def __aenter__(self) -> Self:
        import acp

        self._pipe.unlink(missing_ok=True)
        os.mkfifo(self._pipe, 0o600)
        self._reader = os.open(self._pipe, os.O_RDONLY | os.O_NONBLOCK)  # without one, a pipe can't be written to
        stdin, _ = await asyncio.get_running_loop().connect_write_pipe(asyncio.Protocol, self._pipe.open("wb", 0))
        self._transport = _Transport(stdin)
        self._agent = acp.connect_to_agent(cast(acp.Client, _Permissions()), self._transport)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._agent.close()
        os.close(self._reader)

    def receive(self, record: Record) -> bool:
        """Take a line that the agent printed. Return True for an error or a stop reason, which end the session."""
        if "jsonrpc" not in record:
            return False
        self._transport.incoming.put_nowait(record)
        result = record.get("result")
        if isinstance(result, dict) and "sessionId" in result:
            self._models = result.get("models")
        return record.get("error") is not None or (isinstance(result, dict) and "stopReason" in result)

    def end_of_output(self) -> None:
        self._transport.incoming.put_nowait(None)

    async def prompt(self, text: str, folder: Path, model: str | None) -> Failure | None:
        """Raises ConnectionError if the agent's output ends first."""
        import acp
        from acp import schema

        try:
            greeting = await self._agent.initialize(acp.PROTOCOL_VERSION)
            if greeting.protocol_version != acp.PROTOCOL_VERSION:
                return self._failure("refused", f"it speaks version {greeting.protocol_version} of the protocol")
            session = await self._agent.new_session(cwd=str(folder))
            if model and (failure := await self._choose(model, session)):
                return failure
            block = schema.TextContentBlock(type="text", text=text)
            stop = (await self._agent.prompt(session.session_id, [block])).stop_reason
            return None if stop == "end_turn" else self._failure(_STOPS.get(stop, "crash"), f"it stopped: {stop}")
        except acp.RequestError as error:
            message = f"{error} {json.dumps(error.data, ensure_ascii=False) if error.data else ''}"
            # JSON-RPC calls every failure "Internal error", which the classifier would take for a vendor's outage.
            cause = failures.classify(message.removeprefix("Internal error"))
            needs_a_key = error.code == acp.RequestError.auth_required().code
            return self._failure("auth" if needs_a_key else cause.kind if cause else "crash", message)
        except ValidationError:
            return self._failure("crash", "its answer doesn't follow the Agent Client Protocol")
        finally:
            await self._transport.close()  # at the end of its input, an agent exits

    async def _choose(self, model: str, session: schema.NewSessionResponse) -> Failure | None:
        """Set the model by a session option or the older `session/set_model`. Never fall back on the default model."""
        from acp import schema

        option = next((it for it in session.config_options or () if it.category == "model"), None)
        choices = _choices(option) if isinstance(option, schema.SessionConfigOptionSelect) else {}
        listed = _listed(self._models)
        if option and model in choices:
            await self._agent.set_config_option(option.id, session.session_id, choices[model])
        elif model in listed:
            chosen = {"sessionId": session.session_id, "modelId": listed[model]}
            await self._agent._conn.send_request("session/set_model", chosen)
        elif choices or listed:
            return self._failure("model", f"it has no model '{model}'", did_you_mean(model, choices | listed))
        else:
            fix = "Name no model for this agent, and choose one in its `command` or its own settings."
            return self._failure("model", f"it offers no choice of model, so it can't be set to '{model}'", fix)
        return None

    def _failure(self, kind: FailureKind, message: str, fix: str = "") -> Failure:
        return failures.explain(kind, self._program, message, fix or _FIXES.get(kind, ""))


def _choices(option: schema.SessionConfigOptionSelect) -> dict[str, str]:
    """Map each choice's name and value to its value. The choices may come in groups."""
    flat: list[Any] = [each for entry in option.options for each in getattr(entry, "options", [entry])]
    return {each.name: each.value for each in flat} | {each.value: each.value for each in flat}


def _listed(models: Any) -> dict[str, str]:
    """Map each model's name and id to its id."""
    try:
        return {str(each[key]): each["modelId"] for key in ("name", "modelId") for each in models["availableModels"]}
    except MISSHAPEN:
        return {}
