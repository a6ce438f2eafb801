"""One attempt of a CLI: through the gateway or straight to the vendor, afresh or going on from an earlier one."""

import contextlib
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from agentteam.agents.base import CannotContinue, Context, Conversation, Environ, ProcessEnd
from agentteam.agents.credentials import Key
from agentteam.agents.reader import MISSHAPEN
from agentteam.agents.spending import OverBudget
from agentteam.model import AgentResult, Charge, Effort, Step, StepDirs, Tokens

if TYPE_CHECKING:
    from agentteam.agents.cli import Cli

GO_ON = (
    "You were interrupted. Go on with the task from where you stopped, and hand back what it asks for. "
    "Your working directory is as you left it. Programs that you had started have ended, and other files are gone."
)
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
        if not (self._api and isinstance(self._credential, Key)):
            return (await self._run(cli, context.environ)).model_copy(update={"unmetered": True})
        async with context.gateway(self._api, cli.settings.base_url, self._credential.value) as gateway:
            settings = cli.settings.model_copy(update={"base_url": gateway.url, "auth": "key", "key_env": _PLACEHOLDER})
            return await self._run(type(cli)(settings), {**context.environ, _PLACEHOLDER: gateway.placeholder})

    async def _run(self, cli: "Cli", environ: Environ) -> AgentResult:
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
            found = Conversation(
                id=name, kind=cli.name, files=cli.conversation_files, login_file=cli.renews_login_in, metered=metered
            )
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
