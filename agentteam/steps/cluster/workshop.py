"""A Dask cluster as the place where a run's steps are carried out."""

import contextlib
import importlib.metadata
import logging
import warnings
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from agentteam import paths
from agentteam.config import Config
from agentteam.errors import UsageError
from agentteam.model import Failure, Member, Result, Step
from agentteam.steps.cluster.link import Lost, check_version
from agentteam.steps.cluster.outpost import Charter
from agentteam.steps.cluster.roster import Roster, Stranded
from agentteam.steps.cluster.trip import Trip
from agentteam.steps.site import Survey
from agentteam.store.records import Options
from agentteam.text import one_line

CONNECT_SECONDS = 10.0


class ClusterWorkshop:
    def __init__(self, roster: Roster, charter: Charter, warning: str | None) -> None:
        self._roster, self._charter, self._warning = roster, charter, warning

    async def survey(self, members: Sequence[Member], *, images: bool) -> Survey:
        survey = await self._roster.survey(replace(self._charter, members=tuple(members), images=images))
        return replace(survey, lacks=(*survey.lacks, self._warning)) if self._warning else survey

    async def attempt(
        self, step: Step, root: Path, stored: str, scratch: str, on_activity: Callable[[str], None]
    ) -> Result:
        try:
            while True:
                async with self._roster.slot(on_activity) as link:
                    with contextlib.suppress(Lost):  # nothing has started, so another worker can have it
                        return await Trip(link, step, root, stored, scratch, on_activity).run()
        except Stranded as error:
            return Result(failure=Failure(kind="interrupted", message=str(error)), cost_usd=0)


@contextlib.asynccontextmanager
async def open_cluster(
    config: Config, options: Options, *, rehearsal: bool, hidden: Sequence[Path]
) -> AsyncIterator[ClusterWorkshop]:
    address = _address(options.scheduler or "")
    # A worker may see the coordinator's disk after all.
    private = (*hidden, paths.data_folder(), paths.config_file())
    charter = Charter(config, options.model_copy(update={"scheduler": address}), rehearsal, private)
    async with _connect(address) as client:
        roster = Roster(client, charter)
        try:
            yield ClusterWorkshop(roster, charter, _exposure(client.scheduler.address))
        finally:
            await roster.close()


def _address(written: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(written if "://" in written else f"//{written}")
        if parts.hostname and parts.port:
            return written
    raise UsageError(f"'{one_line(written)}' is no scheduler's address. Write it like tls://HOST:8786.")


def _exposure(address: str) -> str | None:
    parts = urlsplit(address)
    if parts.scheme in ("tls", "wss") or parts.hostname in ("127.0.0.1", "::1", "localhost"):
        return None
    return f"{address} has no TLS, so whoever can reach it can read your files and the workers' keys."


@contextlib.asynccontextmanager
async def _connect(address: str) -> AsyncIterator[Any]:
    try:
        import distributed
    except ImportError:
        raise UsageError("--scheduler needs Dask. Install it with `pip install 'agentteam[dask]'`.") from None
    dask: Any = distributed
    with _quiet():
        async with contextlib.AsyncExitStack() as stack:
            try:
                client = dask.Client(address, asynchronous=True, set_as_default=False, timeout=CONNECT_SECONDS)
                stack.push_async_callback(client.close, timeout=CONNECT_SECONDS)
                await client
            except Exception as error:  # Dask has many ways to say it
                cause = one_line(str(error.__cause__ or error)).rpartition(">: ")[2].rstrip(".")
                raise UsageError(
                    f"Can't reach a Dask scheduler at {address}: {cause}. Check that `dask scheduler` runs there, "
                    "and for tls:// the certificates in Dask's configuration."
                ) from None
            await _check_scheduler(client, address)
            yield client


async def _check_scheduler(client: Any, address: str) -> None:
    """It unpacks each task, so it needs the package too."""
    try:
        theirs = await client.run_on_scheduler(importlib.metadata.version, "agentteam")
    except Exception as error:
        theirs = error
    try:
        check_version(theirs)
    except (UsageError, Lost) as error:
        raise UsageError(f"On the scheduler at {address}: {error}") from None


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Dask logs tracebacks over the screen for what the run reports in its own words."""
    levels = {logger: logger.level for logger in map(logging.getLogger, ("distributed", "distributed.client"))}
    for logger in levels:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"distributed\.")
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
