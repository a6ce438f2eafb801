"""Where a run's steps are carried out: on this machine, or on a cluster."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Protocol

from agentteam.config import Config
from agentteam.core.model import AttemptResult, Member
from agentteam.execution.attempt import Assignment
from agentteam.execution.local import Preflight, open_local
from agentteam.store.records import Options


class Executor(Protocol):
    async def preflight(self, members: Sequence[Member], *, images: bool) -> Preflight:
        """Find out whether these members can work here, without spending anything."""

    async def attempt(self, assignment: Assignment) -> AttemptResult:
        """Leave the attempt's files in the run's folder. Cancelling it ends the step's processes."""


@asynccontextmanager
async def open_executor(
    config: Config, options: Options, *, rehearsal: bool, hidden: Sequence[Path]
) -> AsyncIterator[Executor]:
    if options.scheduler:
        from agentteam.execution.cluster.executor import open_cluster

        async with open_cluster(config, options, rehearsal=rehearsal, hidden=hidden) as cluster:
            yield cluster
        return
    with open_local(config, options, rehearsal=rehearsal, hidden=hidden) as executor:
        yield executor
