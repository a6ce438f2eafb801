"""One attempt at a step, on this machine."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from agentteam import agents, inputs
from agentteam.agents import api
from agentteam.agents.adapter import AgentRequest, NotReady, Reader
from agentteam.agents.failures import timed_out
from agentteam.config import AgentConfig
from agentteam.contract.briefing import brief
from agentteam.errors import Rejected
from agentteam.executors import image_tool, shell, workdir
from agentteam.executors.transcript import HEAD_BYTES, Transcript
from agentteam.model import Access, AgentResult, AttemptResult, Command, Failure, Step, StepDirs
from agentteam.sandboxes.launcher import Exit, launch
from agentteam.text import duration, well_formed

if TYPE_CHECKING:
    from agentteam.executors.local import LocalExecutor

T = TypeVar("T")
PROMPT_FILE, SYSTEM_FILE, TRANSCRIPT_FILE, STDERR_FILE = "prompt.md", "system.md", "transcript.txt", "stderr.txt"


class Attempt:
    """`stored` is where its records go and `scratch` where it works, both relative to `root`."""

    def __init__(
        self,
        executor: "LocalExecutor",
        step: Step,
        root: Path,
        stored: str,
        scratch: str,
        on_activity: Callable[[str], None],
    ) -> None:
        self._executor, self._step, self._root, self._stored, self._on_activity = (
            executor,
            step,
            root,
            stored,
            on_activity,
        )
        self._scratch = root / scratch
        self._dirs = StepDirs(self._scratch / "work", self._scratch / "home")
        self._sandbox_dirs = executor.sandbox.sandbox_dirs(self._dirs)
        self._agent = executor.config.agent(step.member) if step.member else None
        self._secrets: tuple[str, ...] = ()
        self._exit: Exit | None = None
        self._prompt = ""
        self._outage: Failure | None = None  # of the image model

    async def run(self) -> AttemptResult:
        started = time.monotonic()
        try:
            access = await off_loop(self._stage)
            try:
                report = await self._perform(access)
            except NotReady as error:
                report = AgentResult(failure=error.failure, cost_usd=0)
            handed_back = await off_loop(self._collect, self._masked(report))
        finally:
            await off_loop(inputs.remove, self._scratch)
        refused = self._exit.refused_hosts if self._exit else ()
        return AttemptResult(
            **handed_back, prompt=self._prompt, refused_hosts=refused, seconds=time.monotonic() - started
        )

    def _stage(self) -> Access:
        (self._root / self._stored).mkdir(parents=True, exist_ok=True)
        if self._step.system:
            inputs.place(self._step.system, self._root / self._stored / SYSTEM_FILE)
        return workdir.stage(self._step, self._root, self._dirs, self._sandbox_dirs)

    async def _perform(self, access: Access) -> AgentResult:
        step, agent = self._step, self._agent
        if agent is None:
            self._record_prompt(step.prompt)
            return await self._launch(shell.command(step, self._sandbox_dirs), access, shell.ShellReader())
        if agent.kind == "api":
            return await self._call(agent)
        prompt = brief(step, workdir.listing(step))
        self._record_prompt(prompt)
        request = AgentRequest(
            prompt, step.system, step.effort or agent.effort or "medium", "web" in step.tools, self._sandbox_dirs
        )
        adapter = agents.adapter_for(agent)
        command = adapter.command(agent, request, self._executor.environ)
        if "image" not in step.tools:
            return await self._launch(command, access, adapter.reader(agent))
        images = image_tool.ImageService(self._executor.config.image_tool, self._executor.environ)
        access |= Access(secrets=images.secrets)
        report = await self._launch(
            image_tool.equip(command, self._sandbox_dirs), access, adapter.reader(agent), images
        )
        self._outage = None if images.edits else images.outage
        cost = None if report.cost_usd is None or images.cost_usd is None else report.cost_usd + images.cost_usd
        return report.model_copy(update={"cost_usd": cost, "failure": images.failure or report.failure})

    async def _launch(
        self, command: Command, access: Access, reader: Reader, service: image_tool.ImageService | None = None
    ) -> AgentResult:
        executor, step, stored = self._executor, self._step, self._root / self._stored
        access = executor.grants(self._agent) | access | command.access
        self._secrets = access.secrets
        head = HEAD_BYTES if self._agent else shell.OUTPUT_BYTES
        with (
            Transcript(stored / TRANSCRIPT_FILE, self._secrets, head) as stdout,
            Transcript(stored / STDERR_FILE, self._secrets) as stderr,
        ):

            def on_output(stream: str, line: bytes) -> bool:
                (stdout if stream == "stdout" else stderr).write(line)
                if stream == "stdout" and (activity := reader.feed(self._mask(line))):
                    self._on_activity(activity)
                return reader.finished

            self._exit = await launch(
                executor.sandbox,
                executor.profile(self._agent),
                self._dirs,
                replace(command, access=access),
                timeout=step.timeout,
                silence=step.silence,
                on_output=on_output,
                service=service,
                environ=executor.environ,
                hidden=executor.hidden,
            )
        report = reader.report(self._exit.code, stderr.tail())
        if self._exit.ended == "timeout":
            return report.model_copy(update={"failure": timed_out(step.timeout)})
        if self._exit.ended == "silence":
            message = f"It timed out after {duration(step.silence)} without any output, and was ended."
            return report.model_copy(update={"failure": Failure(kind="silence", message=message)})
        return report

    async def _call(self, agent: AgentConfig) -> AgentResult:
        step, environ = self._step, self._executor.environ
        self._secrets = (environ.get(agent.key_env or "", "").strip(),)
        prompt, report = await api.answer(
            agent, step, self._dirs.work, environ, effort=step.effort or agent.effort, on_activity=self._on_activity
        )
        self._record_prompt(prompt)
        with Transcript(self._root / self._stored / TRANSCRIPT_FILE, self._secrets) as transcript:
            transcript.write(well_formed(report.reply).encode())
        return report

    def _collect(self, report: AgentResult) -> dict[str, Any]:
        step, root, stored = self._step, self._root, self._stored
        found = dict(report)
        if report.failure:
            return found
        passed = self._exit is not None and self._exit.code == 0
        try:
            files, fields, version = workdir.collect(step, self._dirs.work, root, stored, self._secrets)
            if self._agent and not (files or fields or version):
                files = workdir.keep_reply(report.reply, root, stored)
        except Rejected as error:
            if self._agent or passed:
                return found | {"failure": self._outage or Failure(kind="contract", message=str(error))}
            files, fields, version = {}, {}, None  # a command that failed owes nothing more
        if self._outage and step.works_on and version and version.fingerprint == step.works_on.version.fingerprint:
            return found | {"failure": self._outage}  # not to be taken for a choice to leave it alone
        if self._agent is None:
            (root / stored / TRANSCRIPT_FILE).touch()
            files, fields = files | {shell.OUTPUT_FILE: f"{stored}/{TRANSCRIPT_FILE}"}, fields | {"passed": passed}
        return found | {"files": files, "fields": fields, "version": version}

    def _record_prompt(self, prompt: str) -> None:
        self._prompt = well_formed(prompt)
        (self._root / self._stored / PROMPT_FILE).write_bytes(self._prompt.encode())

    def _mask(self, data: bytes) -> str:
        return inputs.mask(data, self._secrets).decode(errors="replace")

    def _masked(self, report: AgentResult) -> AgentResult:
        def clean(text: str) -> str:
            return self._mask(text.encode(errors="replace"))

        failure = report.failure and report.failure.model_copy(update={"message": clean(report.failure.message)})
        return report.model_copy(update={"reply": clean(report.reply), "failure": failure})


async def off_loop(work: Callable[..., T], *arguments: Any) -> T:
    """Do file work in a thread. A thread can't be cancelled, so a cancelled caller waits for it all the same."""
    future = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.wait([future])
        future.exception()
        raise
