"""No sandbox. A step still gets a clean environment and a private home, and leaves no process behind."""

from dataclasses import dataclass

from agentteam.execution.backends import supervisor
from agentteam.execution.backends.base import Attach, Job, Sandbox, Wrapped


@dataclass(frozen=True)
class Unconfined(Sandbox):
    name = "none"
    confines = False

    def wrap(self, job: Job, attach: Attach) -> Wrapped:
        return supervisor.wrap(job, attach)


def find() -> Unconfined:
    return Unconfined(lacks=("There is no sandbox: an agent can read and change all your files, and reach any host.",))
