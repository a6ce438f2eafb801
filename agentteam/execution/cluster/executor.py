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

from agentteam.agents.spending import NO_BUDGET, Meter
from agentteam.config import Config
from agentteam.core import paths
from agentteam.core.errors import UsageError
from agentteam.core.loopback import is_loopback
from agentteam.core.model import AttemptResult, Failure, Member, Step
from agentteam.core.text import one_line
from agentteam.execution.cluster.remote_attempt import RemoteAttempt
from agentteam.execution.cluster.worker_client import WorkerLost, check_version
from agentteam.execution.cluster.worker_pool import ClusterUnavailable, WorkerPool
from agentteam.execution.cluster.worker_service import WorkerConfig
from agentteam.execution.local import Preflight
from agentteam.store.records import Options

CONNECT_SECONDS = 10.0


class ClusterExecutor:
    def __init__(self, pool: WorkerPool, worker_config: WorkerConfig, warning: str | None) -> None:
        self._pool, self._worker_config, self._warning = pool, worker_config, warning

    async def preflight(self, members: Sequence[Member], *, images: bool) -> Preflight:
        preflight = await self._pool.preflight(replace(self._worker_config, members=tuple(members), images=images))
        return replace(preflight, lacks=(*preflight.lacks, self._warning)) if self._warning else preflight

    async def attempt(
        self,
        step: Step,
        root: Path,
        stored: str,
        scratch: str,
        on_activity: Callable[[str], None],
        meter: Meter = NO_BUDGET,
    ) -> AttemptResult:
        try:
            while True:
                async with self._pool.slot(on_activity) as worker:
                    with contextlib.suppress(WorkerLost):  # nothing has started, so another worker can have it
                        return await RemoteAttempt(worker, step, root, stored, scratch, on_activity, meter).run()
        except ClusterUnavailable as error:
            return AttemptResult(failure=Failure(kind="interrupted", message=str(error)), cost_usd=0)


@contextlib.asynccontextmanager
async def open_cluster(
    config: Config, options: Options, *, rehearsal: bool, hidden: Sequence[Path]
) -> AsyncIterator[ClusterExecutor]:
    address = _address(options.scheduler or "")
    # A worker may see the coordinator's disk after all.
    private = (*hidden, paths.data_folder(), paths.config_file())
    worker_config = WorkerConfig(config, options.model_copy(update={"scheduler": address}), rehearsal, private)
    async with _connect(address) as client:
        pool = WorkerPool(client, worker_config)
        try:
            yield ClusterExecutor(pool, worker_config, _exposure(client.scheduler.address))
        finally:
            await pool.close()


def _address(written: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(written if "://" in written else f"//{written}")
        if parts.hostname and parts.port:
            return written
    raise UsageError(f"'{one_line(written)}' is no scheduler's address. Write it like tls://HOST:8786.")


def _exposure(address: str) -> str | None:
    parts = urlsplit(address)
    if parts.scheme in ("tls", "wss") or is_loopback(parts.hostname):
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
    except (UsageError, WorkerLost) as error:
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
