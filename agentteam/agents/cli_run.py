"""One attempt of a CLI: through the gateway or straight to the vendor, afresh or going on from an earlier one."""

import asyncio
import contextlib
import re
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from agentteam.agents.base import CannotContinue, Context, Conversation, Environ, NotReady, ProcessEnd, Route
from agentteam.agents.credentials import Key, Login, token
from agentteam.agents.events import loads
from agentteam.agents.reader import MISSHAPEN
from agentteam.agents.spending import OverBudget
from agentteam.core.model import AgentResult, Charge, Effort, Failure, FailureKind, Step, StepDirs, Tokens

if TYPE_CHECKING:
    from agentteam.agents.cli import Cli
    from agentteam.agents.model_request import ModelRequest

GO_ON = (
    "You were interrupted. Go on with the task from where you stopped, and hand back what it asks for. "
    "Your working directory is as you left it. Programs that you had started have ended, and other files are gone."
)
_CLOCKS_DIFFER = 60  # seconds
_PLACEHOLDER = "AGENTTEAM_PLACEHOLDER"


@dataclass(frozen=True)
class CliRequest:
    prompt: str
    system: str
    effort: Effort
    web: bool
    dirs: StepDirs  # as the process will see them
    conversation: str = ""  # the id of the one to continue
    by_gateway: bool = False  # so a request may be held back for long, and the vendor's host is out of reach
    login: Login | None = None  # one that was renewed for this attempt


class CliRun:
    def __init__(self, cli: "Cli", step: Step, context: Context) -> None:
        self._cli, self._step, self._context = cli, step, context
        self._credential = cli.credential(context.environ)
        self._api = cli.gateway_api(self._credential)
        self._reader = cli.reader(cli, context.environ)
        self._earlier = context.conversation
        self._recorded = False
        self._reported: tuple[Tokens, float] = (Tokens(), 0)

    async def result(self) -> AgentResult:
        cli, context, earlier = self._cli, self._context, self._earlier
        if earlier and earlier.metered and cli.recounts and not self._api:
            raise CannotContinue  # or what the gateway has counted would be counted again
        if earlier:
            await asyncio.to_thread(cli.prepare_to_continue, context.dirs.home)
        if self._api and isinstance(self._credential, Key):
            return await self._by_gateway(self._api, self._credential)
        return (await self._directly()).model_copy(update={"unmetered": True})

    async def _by_gateway(self, api: "type[ModelRequest]", key: Key) -> AgentResult:
        cli, environ = self._cli, self._context.environ
        route = Route(api, cli.url(key, environ), key, cli.model, web="web" in self._step.tools)
        async with self._context.gateway(route) as gateway:
            settings = cli.settings.model_copy(update={"base_url": gateway.url, "auth": "key", "key_env": _PLACEHOLDER})
            result = await self._run(type(cli)(settings), {**environ, _PLACEHOLDER: gateway.placeholder})
        # What was refused to the agent's shell is no reason for the CLI's own end.
        for what in gateway.refusals:
            if result.failure and what in result.failure.message:
                return result.model_copy(update={"failure": cli.explain_refusal(what, environ)})
        return result

    async def _directly(self) -> AgentResult:
        cli, environ = self._cli, self._context.environ
        if not (isinstance(self._credential, Login) and self._credential.refresh_token):
            return await self._run(cli, environ)
        login = await self._renewed(self._credential)
        result = await self._run(cli, environ, login)
        ran_out = login.expires_at is not None and login.expires_at < time.time() + _CLOCKS_DIFFER
        if ran_out and result.failure and result.failure.kind == "auth":  # the next attempt goes on with a new token
            failure = Failure(kind="dropped", message=f"{cli.title}: its access token ran out during the step.")
            return result.model_copy(update={"failure": failure})
        return result

    async def _renewed(self, login: Login) -> Login:
        """A fresh access token for this attempt. The user's own login stays as it is. Raises NotReady."""
        cli, environ = self._cli, self._context.environ
        url, form = await asyncio.to_thread(cli.refresh_request, login, environ)
        try:
            status, body = await self._context.post_form(url, form)
        except ConnectionError as error:
            raise NotReady(self._reader.explain("dropped", f"its login can't be renewed: {error}")) from None
        with contextlib.suppress(*MISSHAPEN):
            granted = loads(body)
            return Login(token(granted["access_token"]), expires_at=time.time() + granted["expires_in"])
        kind: FailureKind = "auth" if status in (400, 401, 403) else "overload"
        raise NotReady(self._reader.explain(kind, f"its login was not renewed (status {status})"))

    async def _run(self, cli: "Cli", environ: Environ, login: Login | None = None) -> AgentResult:
        step, context, earlier = self._step, self._context, self._earlier
        prompt = GO_ON if earlier else context.briefing()
        context.record_prompt(prompt)
        request = CliRequest(
            prompt,
            step.system,
            effort=step.effort or cli.settings.effort or "medium",
            web="web" in step.tools,
            dirs=context.sandbox_dirs,
            conversation=earlier.id if earlier else "",
            by_gateway=self._api is not None,
            login=login,
        )
        try:
            end = await context.spawn(cli.command(request, environ), self._on_line)
        except OverBudget:
            end = ProcessEnd(None)
        result = self._reader.result(end)
        at_once = not (self._reader.answered or context.spending.refused or end.code is None)
        if earlier and at_once and result.failure and result.failure.kind in ("startup", "crash", "refused"):
            raise CannotContinue
        return result

    def _on_line(self, line: str) -> bool:
        reader = self._reader
        for event in reader.feed(line):
            self._context.emit(event)
        if reader.answered and not self._recorded:
            self._record_conversation()
        if reader.counted and not self._api:
            with contextlib.suppress(*MISSHAPEN):
                self._report()
        if reader.asking and not self._api:
            self._context.spending.check()
        return reader.finished

    def _record_conversation(self) -> None:
        cli, name, self._recorded = self._cli, self._reader.conversation, True
        if cli.conversation_files and re.fullmatch(r"\w[\w-]{0,99}", name):  # it will be an argument
            metered = bool(self._api or (self._earlier and self._earlier.metered))
            found = Conversation(id=name, kind=cli.name, files=cli.conversation_files, metered=metered)
            self._context.record_conversation(found)

    def _report(self) -> None:
        """Charge what the CLI has used since the last time."""
        (tokens, cost), (tokens_before, cost_before) = self._reader.usage(), self._reported
        if tokens and tokens != tokens_before:
            more = None if cost is None else cost - cost_before
            self._context.spending.report(
                Charge(
                    model=self._reader.model,
                    tokens=tokens - tokens_before,
                    cost_usd=more,
                )
            )
            self._reported = tokens, cost or cost_before
