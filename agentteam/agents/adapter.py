"""What an adapter is. It builds a command and reads events; it never starts anything."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from agentteam.config import AgentConfig
from agentteam.model import AgentResult, Command, Effort, Failure, StepDirs

Environ = Mapping[str, str]  # the user's variables, or made-up ones in a rehearsal


class NotReady(Exception):
    """The agent can't start: it isn't installed, or has no usable key or login."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


@dataclass(frozen=True)
class Readiness:
    """What the plan says about an agent that can start."""

    model: str | None  # the one that will be asked for
    pays: str  # who pays, such as "your Claude subscription (login)"
    version: str | None = None
    warnings: tuple[str, ...] = ()
    login: bool = False  # it runs on a subscription
    free: bool = False  # its calls are known to cost nothing


@dataclass(frozen=True)
class AgentRequest:
    prompt: str
    system: str
    effort: Effort
    web: bool
    dirs: StepDirs  # as the process will see them


class Reader(Protocol):
    """Follows one attempt's stdout."""

    finished: bool  # the final event has come, so there is no need to wait for the exit

    def feed(self, line: str) -> str | None:
        """Take one line; return what the agent is doing now, if the line tells."""

    def report(self, exit_code: int | None, stderr: str) -> AgentResult:
        """`exit_code` is None if the launcher ended the process. `stderr` is its last few kilobytes."""


class Adapter(Protocol):
    def ready(self, agent: AgentConfig, environ: Environ) -> Readiness:
        """Raises NotReady. Spends nothing and changes nothing."""

    def command(self, agent: AgentConfig, request: AgentRequest, environ: Environ) -> Command:
        """Raises NotReady."""

    def reader(self, agent: AgentConfig) -> Reader: ...
