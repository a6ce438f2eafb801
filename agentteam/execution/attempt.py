"""One attempt at a step, on this machine."""

import asyncio
import contextlib
import importlib
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from agentteam import inputs
from agentteam.agents import failures
from agentteam.agents.base import (
    Agent,
    CannotContinue,
    Conversation,
    Environ,
    GatewayAddress,
    NotReady,
    ProcessEnd,
    Route,
)
from agentteam.agents.command import Shell
from agentteam.agents.contract import brief
from agentteam.agents.events import Activity, Event
from agentteam.agents.settings import StepLimits
from agentteam.agents.spending import NO_BUDGET, Meter, OverBudget, Spending
from agentteam.config import AgentConfig, Config
from agentteam.core import errors
from agentteam.core.errors import Rejected
from agentteam.core.model import (
    Access,
    AgentResult,
    AttemptResult,
    Command,
    Failure,
    InputVersion,
    Step,
    StepDirs,
    WorkingCopy,
)
from agentteam.core.text import well_formed
from agentteam.execution import image_tool, unfinished, workdir
from agentteam.execution.backends import Sandbox
from agentteam.execution.launcher import Exit, launch
from agentteam.execution.limits import DefaultLimits
from agentteam.execution.view import Profile
from agentteam.execution.workdir import HEAD_BYTES, Transcript

T = TypeVar("T")
PROMPT_FILE, SYSTEM_FILE, TRANSCRIPT_FILE, STDERR_FILE = "prompt.md", "system.md", "transcript.txt", "stderr.txt"
OUTPUT_FILE = "output.txt"  # a `run` phase's transcript, as later phases know it
OUTPUT_BYTES = 800_000  # of its start; agents read it, and the transcript adds the end


@dataclass(frozen=True)
class Assignment:
    """What an executor is asked to do: one attempt at a step."""

    step: Step
    root: Path  # the run's folder
    stored: str = "stored"  # where the attempt's records go, relative to `root`
    scratch: str = "scratch"  # where it works, relative to `root`
    on_activity: Callable[[str], None] = lambda _: None
    meter: Meter = NO_BUDGET  # asked before each paid request


@dataclass(frozen=True)
class Setup:
    """What this machine and the user's settings give to one step."""

    config: Config
    environ: Environ
    agent: AgentConfig | None
    sandbox: Sandbox
    profile: Profile
    grants: Access
    limits: StepLimits
    hidden: Sequence[Path]  # kept out of the sandbox, even where a mount holds them


@dataclass(frozen=True)
class _Outputs:
    files: dict[str, str] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)
    version: InputVersion | None = None
    failure: Failure | None = None


class Attempt:
    """Fills a step's folder, runs its agent and collects the outputs. It is that agent's `Context`.

    If an earlier attempt has left unfinished work in the scratch folder, this one goes on from there.
    """

    def __init__(self, setup: Setup, assignment: Assignment) -> None:
        self._setup, self._step, self._on_activity = setup, assignment.step, assignment.on_activity
        self._root, self._stored, self._scratch = (
            assignment.root,
            assignment.stored,
            assignment.root / assignment.scratch,
        )
        self.environ, self._settings = setup.environ, setup.agent
        self.dirs = StepDirs(self._scratch / "work", self._scratch / "home")
        self.sandbox_dirs = setup.sandbox.sandbox_dirs(self.dirs)
        self._prices, self.spending = setup.config.price_list, Spending(assignment.meter)
        self.conversation: Conversation | None = None
        self._images = None
        if "image" in self._step.tools:
            self._images = image_tool.ImageService(setup.config.image_tool, self.environ, self._prices, self.spending)
        self._activity = Activity()
        self._access = Access()  # that the inputs need
        self._secrets: tuple[str, ...] = ()
        self._exposed: list[str] = []  # those that the sandbox holds, and that outlast the attempt
        self._placeholder = ""
        self._exit = Exit(None, "exit")  # stays so for an agent that spawns nothing
        self._prompt = ""
        self._last_output = ""
        self._lost_output = False

    async def run(self, shell: Shell | None = None) -> AttemptResult:
        started = time.monotonic()
        agent = self._settings.create(self._prices) if self._settings else shell or Shell()
        cut_short = True
        try:
            result = await self._run_agent(agent)
            reply = self._mask(result.reply)
            failure = self._own_failure() or result.failure
            outputs = _Outputs(failure=failure) if failure else await off_loop(self._collect_or_keep, reply)
            # A command's result is free to get again, and says nothing if it had no room to write.
            in_doubt = outputs.failure or not self._step.member
            if in_doubt and (self._lost_output or errors.is_full(self._root, self._last_output)):
                outputs = _Outputs(failure=self._no_room())
            cut_short = bool(result.failure and outputs.failure and outputs.failure.kind in unfinished.KINDS)
        finally:
            await off_loop(self._clear_up, cut_short)
        failure, image_cost = outputs.failure, self._images.cost_usd if self._images else 0
        return AttemptResult(
            failure=failure and failure.model_copy(update={"message": self._mask(failure.message)}),
            reply=reply,
            model=result.model,
            served_model=result.served_model,
            tokens=result.tokens,
            cost_usd=None if result.cost_usd is None or image_cost is None else result.cost_usd + image_cost,
            searched=result.searched,
            unmetered=result.unmetered,
            continued=self.conversation is not None,
            prompt=self._prompt,
            files=outputs.files,
            fields=outputs.fields,
            version=outputs.version,
            refused_hosts=self._exit.refused_hosts,
            exit_code=self._exit.code,
            seconds=time.monotonic() - started,
        )

    async def _run_agent(self, agent: Agent) -> AgentResult:
        try:
            if self._step.items or any(it.folder for it in self._step.versions) or self._scratch.exists():
                await off_loop(self._stage)
            else:
                self._stage()  # writing a prompt takes less time than handing that to a thread
            with contextlib.suppress(CannotContinue):
                return await agent.run(self._step, self)
            await off_loop(inputs.remove, self._scratch)
            await off_loop(self._stage)
            return await agent.run(self._step, self)
        except NotReady as error:
            return AgentResult(failure=error.failure, model=agent.settings.model, cost_usd=0)
        except OSError as error:
            if not errors.fault(error):
                raise
            return AgentResult(failure=self._no_room(), cost_usd=None if self._prompt else 0)

    def briefing(self) -> str:
        return brief(self._step, workdir.listing(self._step))

    def record_prompt(self, prompt: str) -> None:
        (self._root / self._stored / PROMPT_FILE).write_bytes(well_formed(prompt).encode())
        self._prompt = well_formed(prompt)

    def record_reply(self, reply: str, secret: str) -> None:
        self._secrets += (secret,)
        with Transcript(self._root / self._stored / TRANSCRIPT_FILE, self._secrets) as transcript:
            transcript.write(reply.encode(errors="replace"))

    def record_conversation(self, conversation: Conversation) -> None:
        state = unfinished.UnfinishedWork(conversation=conversation, work=self.sandbox_dirs.work, access=self._access)
        unfinished.record(self._scratch, state)

    @contextlib.asynccontextmanager
    async def gateway(self, route: Route) -> AsyncIterator[GatewayAddress]:
        for slow in ("agentteam.execution.network.gateway", "genai_prices.data"):  # other steps are running
            await asyncio.to_thread(importlib.import_module, slow)
        from agentteam.execution.network.gateway import serve

        self._secrets += tuple(route.secrets)
        async with serve(route, self.environ, self._prices, self.spending) as address:
            self._placeholder = address.placeholder
            yield address

    async def post_form(self, url: str, form: Mapping[str, str]) -> tuple[int, bytes]:
        await asyncio.to_thread(importlib.import_module, "agentteam.execution.network.gateway")
        from agentteam.execution.network.gateway import post_form

        return await post_form(url, form, self.environ)

    def emit(self, event: Event) -> None:
        if activity := self._activity.after(event):
            self._on_activity(activity)

    async def spawn(self, command: Command, on_line: Callable[[str], bool]) -> ProcessEnd:
        setup, stored = self._setup, self._root / self._stored
        access = setup.grants | self._access
        self._exposed = [it for it in (*access.secrets, *command.access.secrets) if it != self._placeholder]
        if self._images:
            command = image_tool.equip(command, self.sandbox_dirs)
            access |= Access(secrets=self._images.secrets)
        access |= command.access
        if setup.profile.network == "closed" and not setup.grants.hosts:
            access = Access(access.offline_env) | access
        self._secrets += access.secrets
        with (
            unfinished.janitor(self._scratch, self._exposed) if self._exposed else contextlib.nullcontext(),
            Transcript(stored / TRANSCRIPT_FILE, self._secrets, HEAD_BYTES if self._settings else OUTPUT_BYTES) as out,
            Transcript(stored / STDERR_FILE, self._secrets) as stderr,
        ):

            def on_output(stream: str, line: bytes) -> bool:
                (out if stream == "stdout" else stderr).write(line)
                return stream == "stdout" and on_line(inputs.mask(line, self._secrets).decode(errors="replace"))

            self._exit = await launch(
                setup.sandbox,
                setup.profile,
                self.dirs,
                replace(command, access=access),
                timeout=self._step.timeout,
                silence=self._step.silence,
                excused=self.spending.seconds_waited,
                on_output=on_output,
                service=self._images,
                environ=setup.environ,
                hidden=setup.hidden,
                limits=setup.limits,
                default_limits=DefaultLimits.beside(setup.limits, self._root),
            )
        self._last_output, self._lost_output = out.tail() + stderr.tail(), out.has_gaps
        return ProcessEnd(self._exit.code, stderr.tail())

    def _stage(self) -> None:
        stored = self._root / self._stored
        stored.mkdir(parents=True, exist_ok=True)
        if self._step.system and not (stored / SYSTEM_FILE).exists():
            inputs.place(self._step.system, stored / SYSTEM_FILE)
        kind = self._settings.kind if self._settings else None
        earlier = unfinished.restore(self._scratch, self.sandbox_dirs.work, kind)
        self.conversation = earlier.conversation if earlier else None
        self._access = (
            earlier.access if earlier else workdir.stage(self._step, self._root, self.dirs, self.sandbox_dirs)
        )

    def _clear_up(self, cut_short: bool) -> None:
        if cut_short:
            unfinished.keep(self._scratch, self._exposed)
        else:
            inputs.remove(self._scratch)

    def _own_failure(self) -> Failure | None:
        """What went wrong around the agent. It comes before the agent's account."""
        if self.spending.refused:
            return Failure(kind="interrupted", message=str(OverBudget()))
        if self._images and self._images.failure:
            return self._images.failure
        if self._exit.excess:
            return Failure(kind="limit", message=f"{self._exit.excess}, and was ended.")
        if self._exit.ended == "timeout":
            return failures.timed_out(self._step.timeout)
        return failures.fell_silent(self._step.silence) if self._exit.ended == "silence" else None

    def _no_room(self) -> Failure:
        return Failure(kind="interrupted", message=errors.notice(self._root))

    def _collect_or_keep(self, reply: str) -> _Outputs:
        try:
            return self._collect(reply)
        except OSError as error:
            if not errors.fault(error):
                raise
        inputs.remove(self.dirs.home)
        if self._step.member:
            workdir.keep(self.dirs.work, self._root / self._stored, reply, self._secrets)
        return _Outputs(failure=self._no_room())

    def _collect(self, reply: str) -> _Outputs:
        step, root, stored = self._step, self._root, self._stored
        outage = self._images.outage if self._images and not self._images.edits else None
        passed = self._exit.code == 0
        try:
            files, fields, version = workdir.collect(step, self.dirs.work, root, stored, self._secrets, reply)
        except Rejected as error:
            if step.member or passed:
                return _Outputs(failure=outage or Failure(kind="contract", message=str(error)))
            files, fields, version = {}, {}, None  # a command that failed owes nothing more
        if outage and step.works_on and version and version.fingerprint == step.works_on.version.fingerprint:
            return _Outputs(failure=outage)  # not to be taken for a choice to leave it alone
        if step.member is None:
            (root / stored / TRANSCRIPT_FILE).touch()
            files, fields = files | {OUTPUT_FILE: f"{stored}/{TRANSCRIPT_FILE}"}, fields | {"passed": passed}
            fields |= _alterations(step.works_on, passed) if step.works_on else {}
        return _Outputs(files, fields, version)

    def _mask(self, text: str) -> str:
        return inputs.mask(text.encode(errors="replace"), self._secrets).decode(errors="replace")


def _alterations(copy: WorkingCopy, passed: bool) -> dict[str, str]:
    """Fields that tell a reader what was done to the copy before the command ran, and what its result then means."""
    if copy.restore:
        meaning = f"With the restored files put back as they were, the command {'passes' if passed else 'fails'}."
        return {"restored": "\n".join(copy.restore), "meaning": meaning}
    if copy.spoil:
        seen = "still passes, so it can't see the change and proves nothing" if passed else "fails, as it should"
        return {"spoiled": "\n".join(copy.spoil), "meaning": f"With these files made unusable, the command {seen}."}
    return {}


async def off_loop(work: Callable[..., T], *arguments: Any) -> T:
    """Do file work in a thread. A thread can't be cancelled, so a cancelled caller waits for it all the same."""
    future = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.wait([future])
        future.exception()
        raise
