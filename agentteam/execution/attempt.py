"""One attempt at a step, on this machine."""

import asyncio
import contextlib
import functools
import importlib
import time
from collections import deque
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
from agentteam.agents.command import PROGRAM, Shell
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
from agentteam.execution.environment import Environment
from agentteam.execution.launcher import Exit, launch
from agentteam.execution.limits import DefaultLimits
from agentteam.execution.network import hosts
from agentteam.execution.process import OnOutput
from agentteam.execution.view import Profile
from agentteam.execution.workdir import HEAD_BYTES, Transcript

T = TypeVar("T")
PROMPT_FILE, SYSTEM_FILE, TRANSCRIPT_FILE, STDERR_FILE = "prompt.md", "system.md", "transcript.txt", "stderr.txt"
OUTPUT_FILE = "output.txt"  # a `run` phase's transcript, as later phases know it
OUTPUT_BYTES = 800_000  # how much of its start is kept, besides its end
INSTALL_LINES = 200


@dataclass(frozen=True)
class Assignment:
    """What an executor is asked to do: one attempt at a step."""

    step: Step
    root: Path  # the run's folder
    stored: str = "stored"  # where the attempt's records go, relative to `root`
    scratch: str = "scratch"  # where it works, relative to `root`
    on_activity: Callable[[str], None] = lambda _: None
    meter: Meter = NO_BUDGET  # asked before each paid request
    # Whether the caller deletes `scratch` after an agent's success. It can store the result first, whereas Ctrl-C
    # during a long deletion here would lose it.
    deletes_scratch: bool = False


@dataclass(frozen=True)
class Probe:
    """Turns a command into an experiment on what it needs. It gets no network, and what it tries to reach is noted."""

    more: Access  # what it gets beyond the usual; the install command doesn't get it
    ports: Sequence[int]  # the local ports to watch


@dataclass(frozen=True)
class Setup:
    """What this machine and the user's settings give to one step."""

    config: Config
    environ: Environ
    agent: AgentConfig | None
    sandbox: Sandbox
    profile: Profile
    common: Access  # what the user grants to every step
    own: Access  # and to this step's agent
    limits: StepLimits
    hidden: Sequence[Path]  # kept out of the sandbox, even where a mount holds them
    probe: Probe | None = None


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
        self._root, self._stored = assignment.root, assignment.stored
        self._scratch, self._caller_deletes = self._root / assignment.scratch, assignment.deletes_scratch
        self.environ, self._settings = setup.environ, setup.agent
        self.dirs = StepDirs(self._scratch / "work", self._scratch / "home")
        self.sandbox_dirs = setup.sandbox.sandbox_dirs(self.dirs)
        self._prices, self.spending = setup.config.price_list, Spending(assignment.meter)
        self.conversation: Conversation | None = None
        self._images = None
        if "image" in self._step.tools:
            self._images = image_tool.ImageService(setup.config.image_tool, self.environ, self._prices, self.spending)
        self._activity = Activity()
        self.environment: Environment | None = None  # for a step with a copy of a repository
        self.install_failure: str | None = None  # the end of the output of an install command that failed
        self._secrets: tuple[str, ...] = ()
        self._exposed: list[str] = []  # the secrets that the sandbox gets, and that stay valid after the attempt
        self._placeholder = ""  # what the sandbox gets instead of a key; only this attempt's gateway accepts it
        self._unmountable: list[str] = []  # folders of the checkout that are copied, because mounting them went wrong
        self._may_repeat = True
        self._exit = Exit(None, "exit")  # An agent that starts no process leaves this as it is.
        self._prompt = ""
        self._last_output = ""
        self._lost_output = False  # whether some output could not be written to the transcript

    async def run(self, shell: Shell | None = None) -> AttemptResult:
        started = time.monotonic()
        self._may_repeat = shell is None  # A person who watches a command would see its output twice.
        agent = self._settings.create(self._prices) if self._settings else shell or Shell()
        cut_short = True  # Then the work so far is kept for the next attempt.
        left_to_caller = False
        try:
            result = await self._run_agent(agent)
            reply = self._mask(result.reply)
            failure = self._own_failure() or result.failure
            outputs = _Outputs(failure=failure) if failure else await off_loop(self._collect_or_keep, reply)
            # A command may have failed only because the disk was full, and running it again costs nothing.
            in_doubt = outputs.failure or not self._step.member
            if in_doubt and (self._lost_output or errors.is_full(self._root, self._last_output)):
                outputs = _Outputs(failure=self._no_room())
            cut_short = bool(result.failure and outputs.failure and outputs.failure.kind in unfinished.KINDS)
            # A folder that may hold a secret is never left behind, because the caller could fail before deleting it.
            left_to_caller = bool(self._caller_deletes and self._step.member and not (outputs.failure or self._exposed))
        finally:
            if not left_to_caller:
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
        """Run the agent. Start over once if its conversation can't be continued, or a mount disturbed a command."""
        try:
            await self._prepare()
            with contextlib.suppress(CannotContinue):
                result = await self._run_if_installed(agent)
                if self._step.member or not await self._is_disturbed():
                    return result
                (self._root / self._stored / TRANSCRIPT_FILE).unlink(missing_ok=True)
            await off_loop(inputs.remove, self._scratch)
            await self._prepare()
            return await self._run_if_installed(agent)
        except NotReady as error:
            return AgentResult(failure=error.failure, model=agent.settings.model, cost_usd=0)
        except OSError as error:
            if not errors.fault(error):
                raise
            return AgentResult(failure=self._no_room(), cost_usd=None if self._prompt else 0)

    async def _prepare(self) -> None:
        if self._step.items or any(it.folder for it in self._step.versions) or self._scratch.exists():
            await off_loop(self._stage)
        else:
            self._stage()  # Writing a prompt takes less time than handing that to a thread.
        await self._install()
        if self.install_failure is not None and await self._is_disturbed():
            await off_loop(self._set_up_environment)
            await self._install()

    async def _install(self) -> None:
        if not (self.environment and self.environment.found.install):
            return
        self._on_activity("installing dependencies")
        command = Command((PROGRAM, "-c", self.environment.install_script()))
        lines = deque[bytes](maxlen=INSTALL_LINES)

        def on_output(_: str, line: bytes) -> bool:
            lines.append(inputs.mask(line, self._secrets)[:2000])  # Part of a secret could not be masked later.
            return False

        await self._launch(command, on_output, None)
        self._last_output = self._mask(b"".join(lines).decode(errors="replace"))
        self.install_failure = None if self._exit.code == 0 else self._last_output

    async def _run_if_installed(self, agent: Agent) -> AgentResult:
        """After a failed install a command has failed too, but an agent may be able to fix the cause."""
        if self.install_failure is None:
            return await agent.run(self._step, self)
        if refused := self._exit.refused_hosts:
            flags = " ".join(f"--host {host}" for host in refused)
            message = f"The install command was refused {', '.join(refused)}. To allow that, add {flags}."
            message += self.environment.password_hint(self._setup.common) if self.environment else ""
            return AgentResult(failure=Failure(kind="interrupted", message=message), cost_usd=0)
        if self._step.member and self._exit.ended == "exit":
            return await agent.run(self._step, self)
        told = f"{self.install_failure}\nThe install command failed, so nothing else was run.\n"
        inputs.place(told, self._root / self._stored / TRANSCRIPT_FILE)
        return AgentResult(cost_usd=0)

    async def _is_disturbed(self) -> bool:
        """Whether the last command must run again with copies of some mounted folders. Those are noted."""
        if not (self.environment and self._may_repeat) or self._unmountable or self._exit.ended != "exit":
            return False
        self._unmountable = await off_loop(self.environment.disturbed, self._exit.code != 0)
        return bool(self._unmountable)

    def briefing(self) -> str:
        step = self._step
        if self.environment:
            reachable = self._grants().hosts if self._is_closed() else None
            section = self.environment.briefing(reachable, self.install_failure and self.install_failure[-3000:])
            step = step.model_copy(update={"prompt": f"{step.prompt.rstrip()}\n\n{section}"})
        return brief(step, workdir.listing(step))

    def record_prompt(self, prompt: str) -> None:
        (self._root / self._stored / PROMPT_FILE).write_bytes(well_formed(prompt).encode())
        self._prompt = well_formed(prompt)

    def record_reply(self, reply: str, secret: str) -> None:
        self._secrets += (secret,)
        with Transcript(self._root / self._stored / TRANSCRIPT_FILE, self._secrets) as transcript:
            transcript.write(reply.encode(errors="replace"))

    def record_conversation(self, conversation: Conversation) -> None:
        state = unfinished.UnfinishedWork(conversation=conversation, work=self.sandbox_dirs.work)
        unfinished.record(self._scratch, state)

    @contextlib.asynccontextmanager
    async def gateway(self, route: Route) -> AsyncIterator[GatewayAddress]:
        for slow in ("agentteam.execution.network.gateway", "genai_prices.data"):  # Importing would block other steps.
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
        stored = self._root / self._stored
        if self._images:
            command = image_tool.equip(command, self.sandbox_dirs)
            self._secrets += self._images.secrets
        self._secrets += (*self._grants().secrets, *command.access.secrets)
        with (
            Transcript(stored / TRANSCRIPT_FILE, self._secrets, HEAD_BYTES if self._settings else OUTPUT_BYTES) as out,
            Transcript(stored / STDERR_FILE, self._secrets) as stderr,
        ):

            def on_output(stream: str, line: bytes) -> bool:
                (out if stream == "stdout" else stderr).write(line)
                return stream == "stdout" and on_line(inputs.mask(line, self._secrets).decode(errors="replace"))

            await self._launch(command, on_output, self._setup.probe)
        self._last_output, self._lost_output = out.tail() + stderr.tail(), out.has_gaps
        return ProcessEnd(self._exit.code, stderr.tail())

    def _grants(self) -> Access:
        common = self._setup.common
        return (self.environment.allowed(common) if self.environment else common) | self._setup.own

    def _is_closed(self) -> bool:
        return self._setup.profile.network == "closed" and self._setup.sandbox.confines

    async def _launch(self, command: Command, on_output: OnOutput, probe: Probe | None) -> None:
        setup, access = self._setup, self._grants() | (probe.more if probe else Access())
        if self.environment:
            needed = command.access | hosts.certificates(setup.environ)
            access = await off_loop(self.environment.access, access, needed)
            if setup.profile.network == "closed" and not (probe or access.hosts):
                access = Access(self.environment.found.offline) | access
        access = (replace(access, hosts=()) if probe else access) | command.access
        self._secrets += tuple(it for it in access.secrets if it not in self._secrets)
        self._exposed = [it for it in access.secrets if it != self._placeholder]
        if probe:
            watched: Sequence[int] | None = probe.ports
        else:  # With an install command, refused hosts are noted so that the user can be told which to allow.
            watched = () if self.environment and self.environment.found.install else None
        with unfinished.janitor(self._scratch, self._exposed) if self._exposed else contextlib.nullcontext():
            self._exit = await launch(
                setup.sandbox,
                setup.profile.model_copy(update={"network": "closed"}) if probe else setup.profile,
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
                default_limits=functools.cache(lambda: DefaultLimits.beside(setup.limits, self._root)),
                watched=watched,
            )

    def _stage(self) -> None:
        stored = self._root / self._stored
        stored.mkdir(parents=True, exist_ok=True)
        if self._step.system and not (stored / SYSTEM_FILE).exists():
            inputs.place(self._step.system, stored / SYSTEM_FILE)
        kind = self._settings.kind if self._settings else None
        earlier = unfinished.restore(self._scratch, self.sandbox_dirs.work, kind)
        self.conversation = earlier.conversation if earlier else None
        if not earlier:
            workdir.stage(self._step, self._root, self.dirs)
        self.environment = None
        if any(inputs.type_of(version).is_repository for version in self._step.versions):
            self._set_up_environment()

    def _set_up_environment(self) -> None:
        if self.environment:
            self.environment.remove()
        self.environment = Environment(self._step, self._root, self.dirs, self._setup.sandbox, self._unmountable)
        if self.environment.overlays:
            self.sandbox_dirs = replace(self.sandbox_dirs, start=self.environment.folder)

    def _clear_up(self, cut_short: bool) -> None:
        if cut_short:
            if self.environment:
                self.environment.remove()
            unfinished.keep(self._scratch, self._exposed)
        else:
            inputs.remove(self._scratch)

    def _own_failure(self) -> Failure | None:
        """A failure that agentteam saw, such as a timeout. It takes precedence over what the agent reports."""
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
        """Collect the outputs. If the disk is too full for that, keep an agent's work for `resume` to collect."""
        try:
            if self.environment:
                self.environment.remove()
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
            files, fields, version = {}, {}, None  # A command that failed needn't hand anything back.
        if outage and step.works_on and version and version.fingerprint == step.works_on.version.fingerprint:
            return _Outputs(failure=outage)  # The image is unchanged because of the outage, and not by choice.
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
