"""What `agentteam doctor` finds out about this machine."""

import asyncio
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from agentteam.agents import CLIS, image_model
from agentteam.agents.base import NotReady
from agentteam.agents.cli import bin_folder, version
from agentteam.config import BUILT_IN, AgentConfig, Config
from agentteam.errors import UsageError
from agentteam.executors.attempt import Attempt
from agentteam.executors.local import LocalExecutor
from agentteam.model import Contract, Member, Step
from agentteam.rehearsal import StandIn, redirect
from agentteam.sandboxes import Sandbox, selftest


@dataclass(frozen=True)
class Finding:
    verdict: Literal["ok", "note", "fault"]
    text: str  # of a fault, with its fix
    heading: str = ""  # on the first finding about each subject


def examine(config: Config, back_end: str) -> Iterator[Finding]:
    sandbox = None
    try:
        sandbox = selftest.choose(back_end)
    except UsageError as error:
        yield Finding("fault", str(error), "Sandbox")
    else:
        passed = Finding("ok", f"{sandbox.name} passes its check")
        yield replace(passed if sandbox.confines else Finding("note", sandbox.name), heading="Sandbox")
        yield from (Finding("note", lack) for lack in sandbox.lacks)
    for name, agent in config.agents.items():
        if agent.kind not in CLIS and name in BUILT_IN and agent == AgentConfig(**BUILT_IN[name]):
            continue  # most people don't have that server, and nothing about it can be checked unasked
        for place, finding in enumerate(_agent(config, name, sandbox)):
            yield replace(finding, heading="" if place else f"Agent {name}")
    try:
        ready = image_model.ready(config.image_tool, os.environ)
    except NotReady as error:
        yield Finding("note", str(error), "Image tool")
    else:
        yield Finding("ok", f"{ready.model}, paid by {ready.pays}", "Image tool")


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
    with StandIn() as stand_in, tempfile.TemporaryDirectory() as folder:
        executor = LocalExecutor(*redirect(config, stand_in.url), sandbox, None)
        attempt = Attempt(executor, step, Path(folder).resolve(), "stored", "scratch", lambda activity: None)
        try:
            failure = asyncio.run(attempt.run()).failure
        except UsageError as error:
            return Finding("fault", str(error))
    if not failure:
        return Finding("ok", f"starts in the sandbox ({sandbox.name}), and completes a rehearsed step")
    fix = f"Run `agentteam setup`, and put {bin_folder()} first on PATH to use the tested version."
    return Finding("fault", f"It fails a rehearsed step in the sandbox. {failure.message} {fix}")
