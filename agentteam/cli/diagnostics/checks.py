"""The checks that cost nothing."""

import asyncio
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from agentteam.agents import CLIS, image_model
from agentteam.agents.base import NotReady
from agentteam.agents.cli import bin_folder, version
from agentteam.cli.diagnostics.findings import Finding
from agentteam.config import BUILT_IN, AgentConfig, Config
from agentteam.core.errors import UsageError
from agentteam.core.model import AttemptResult, Contract, Failure, Member, Step
from agentteam.execution.backends import Sandbox, none, selftest
from agentteam.execution.local import LocalExecutor
from agentteam.rehearsal import StandIn, redirect


class Examination:
    """Once `findings` has been gone through, `sandbox` and `ready` say what a live call can use."""

    def __init__(self, config: Config, back_end: str) -> None:
        self.sandbox: Sandbox | None = None
        self.ready: list[str] = []
        self._config, self._back_end = config, back_end

    def findings(self) -> Iterator[Finding]:
        yield from (replace(finding, subject="Sandbox") for finding in self._sandbox())
        for name, agent in self._config.agents.items():
            if agent.kind not in CLIS and name in BUILT_IN and agent == AgentConfig(**BUILT_IN[name]):
                continue  # most people don't have that server, and nothing about it can be checked unasked
            sound = True
            for finding in _agent(self._config, name, self.sandbox):
                sound &= finding.verdict != "fault"
                yield replace(finding, subject=f"Agent {name}")
            if sound and (agent.model or agent.create().capabilities.tools):  # else only a team names its model
                self.ready.append(name)
        try:
            ready = image_model.ready(self._config.image_tool, os.environ)
        except NotReady as error:
            yield Finding("note", str(error), "Image tool")
        else:
            yield Finding("ok", f"{ready.model}, paid by {ready.pays}", "Image tool")

    def _sandbox(self) -> Iterator[Finding]:
        try:
            self.sandbox = sandbox = selftest.choose(self._back_end)
        except UsageError as error:
            yield Finding("fault", str(error))
            return
        yield Finding("ok", f"{sandbox.name} passes its check") if sandbox.confines else Finding("note", sandbox.name)
        yield from (Finding("note", lack) for lack in sandbox.lacks)


def _agent(config: Config, name: str, sandbox: Sandbox | None) -> Iterator[Finding]:
    agent = config.agents[name]
    if cli := CLIS.get(agent.kind):
        try:
            cli.program(os.environ)
        except NotReady as error:
            yield Finding("fault", str(error))
            return
        path = cli.path(os.environ)
        found = version(path.resolve()) or "of unknown version"
        verdict: Literal["ok", "note"] = "ok" if found == cli.tested else "note"
        yield Finding(verdict, f"{cli.title} {found} (tested: {cli.tested}) at {path}")
    yield from _paying(agent)
    if cli and sandbox:
        yield _rehearse(config, name, sandbox)


def _paying(agent: AgentConfig) -> Iterator[Finding]:
    with_model = agent.model_copy(update={"model": agent.model or "any"})  # a team may name it
    try:
        ready = with_model.create().preflight(os.environ)
    except NotReady as error:
        yield Finding("fault", str(error))
    else:
        yield Finding("ok", f"paid by {ready.pays}")
        yield from (Finding("note", warning) for warning in ready.warnings)
    if unset := [variable for variable in agent.env if variable not in os.environ]:
        yield Finding("fault", f"Its `env` lists {', '.join(unset)}, which is not set. Export it.")
    if absent := [mount for mount in agent.mounts if not os.path.exists(mount)]:
        yield Finding("fault", f"Its `mounts` lists {', '.join(absent)}, which doesn't exist. Correct the path.")


def _rehearse(config: Config, name: str, sandbox: Sandbox) -> Finding:
    """A whole step against the stand-in, since a CLI that answers --version may still be unable to work."""
    # The stand-in has an image written through the shell, and text through the CLI's own tool.
    step = Step(
        member=Member(agent=name),
        prompt="This is a check-up.",
        contract=Contract(writes=("check.md", "check.png")),
        timeout=90,
    )
    with StandIn() as stand_in:
        executor = LocalExecutor(*redirect(config, stand_in.url), sandbox, None)
        if not (failure := try_step(executor, step).failure):
            return Finding("ok", f"starts in the sandbox ({sandbox.name}), and completes a rehearsed step")
        # Safe without a sandbox: no model is behind this step, and the stand-in only has two files written.
        if sandbox.confines and not try_step(replace(executor, sandbox=none.find()), step).failure:
            cause = f"It works outside the sandbox ({sandbox.name}), and fails inside it. {failure.message}"
            fix = "Add what it lacks to its `mounts`, try another --sandbox, or report it with `doctor --json`."
            return Finding("fault", f"{cause} {fix}", cause="sandbox")
    fix = f"Run `agentteam setup`, and put {bin_folder()} first on PATH to use the tested version."
    return Finding("fault", f"It fails a rehearsed step. {failure.message} {fix}", cause="other")


def try_step(executor: LocalExecutor, step: Step) -> AttemptResult:
    """One attempt, of which nothing is stored."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            return asyncio.run(executor.attempt(step, Path(folder).resolve(), "stored", "scratch", lambda _: None))
        except UsageError as error:
            return AttemptResult(failure=Failure(kind="startup", message=str(error)), cost_usd=0)
