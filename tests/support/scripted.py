"""Runs without sandboxes or processes, for the logic of retries, budgets and loops.

An agent is a function from a `Call` to the result of an attempt. Engine, store and command line are the real ones.
"""

import asyncio
import inspect
import json
import signal
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest

from agentteam import cli, inputs
from agentteam.agents.base import Readiness
from agentteam.core.model import AttemptResult, Failure, Step
from agentteam.engine import step_runner
from agentteam.execution.local import Preflight
from agentteam.runs import startup


@dataclass
class Call:
    agent: str  # `run` for a command
    step: Step
    number: int  # among this agent's calls, from 1

    @property
    def prompt(self):
        return self.step.prompt


def done(cost=None, **fields):
    return AttemptResult(fields=fields, cost_usd=cost)


def fails(kind, cost=None, **more):
    return AttemptResult(failure=Failure(kind=kind, message=f"A scripted {kind}."), cost_usd=cost, **more)


class ScriptedExecutor:
    """A successful attempt gets each file that it owes, with its prompt as the text."""

    def __init__(self, project, command):
        self.calls = []
        self._project, self._command = project, command
        self._scripts = {"run": lambda call: done(0, passed=True)}

    def agent(self, name, script=lambda call: done(), **keys):
        """The script may be async. The name `run` scripts the commands of `run` phases."""
        self._scripts[name] = script
        if name != "run":
            self._project.agent(name, "never started", **keys)

    def cli(self, *arguments, code=0):
        return self._command(*arguments, code=code)

    def json(self, *arguments, code=0):
        return json.loads(self.cli(*arguments, "--json", code=code).out)

    @asynccontextmanager
    async def open(self, config, options, **_):
        self._config = config
        yield self

    async def preflight(self, members, *, images):
        free = {str(member): self._config.agent(member).cost_per_call == 0 for member in members}
        ready = {name: Readiness(model=None, pays="nobody", free=it) for name, it in free.items()}
        return Preflight("scripted", (), ready, {})

    async def attempt(self, assignment):
        step, root, stored = assignment.step, assignment.root, assignment.stored
        agent = step.member.agent if step.member else "run"
        self.calls.append(call := Call(agent, step, 1 + sum(each.agent == agent for each in self.calls)))
        await asyncio.sleep(0)
        result = self._scripts[agent](call)
        result = await result if inspect.isawaitable(result) else result
        files = {} if result.failure else {name: f"{stored}/files/{name}" for name in step.contract.writes}
        for path in files.values():
            inputs.place(step.prompt, root / path)
        return result.model_copy(update={"files": files, "prompt": step.prompt})


@pytest.fixture
def command(project, monkeypatch, capsys):
    """The command line in this process."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(sys, "stdin", None)

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["agentteam", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        printed = capsys.readouterr()
        assert code in (None, ended.value.code), printed.err
        return printed

    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def scripted(project, command, monkeypatch):
    """Every run in this process, by any front end, goes to the scripted executor."""
    executor = ScriptedExecutor(project, command)
    monkeypatch.setattr(step_runner, "FIRST_BACKOFF", 0.001)
    monkeypatch.setattr(startup, "open_executor", executor.open)
    return executor
