"""Where a run's steps are carried out: on this machine, or on a cluster."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Protocol

from agentteam.config import Config
from agentteam.model import Member, Result, Step
from agentteam.steps.attempt import Attempt
from agentteam.steps.site import Site, Survey, open_site
from agentteam.store.records import Options


class Workshop(Protocol):
    async def survey(self, members: Sequence[Member], *, images: bool) -> Survey:
        """Spends nothing."""

    async def attempt(
        self, step: Step, root: Path, stored: str, scratch: str, on_activity: Callable[[str], None]
    ) -> Result:
        """Leaves the attempt's files in `root/stored`. Cancelling it ends the step's processes."""


class LocalWorkshop:
    def __init__(self, site: Site) -> None:
        self._site = site

    async def survey(self, members: Sequence[Member], *, images: bool) -> Survey:
        return self._site.survey(members, images=images)

    async def attempt(
        self, step: Step, root: Path, stored: str, scratch: str, on_activity: Callable[[str], None]
    ) -> Result:
        return await Attempt(self._site, step, root, stored, scratch, on_activity).run()


@asynccontextmanager
async def open_workshop(
    config: Config, options: Options, *, rehearsal: bool, hidden: Sequence[Path]
) -> AsyncIterator[Workshop]:
    if options.scheduler:
        from agentteam.steps.cluster.workshop import open_cluster

        async with open_cluster(config, options, rehearsal=rehearsal, hidden=hidden) as cluster:
            yield cluster
        return
    with open_site(config, options, rehearsal=rehearsal, hidden=hidden) as site:
        yield LocalWorkshop(site)
