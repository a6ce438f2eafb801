"""The coordinator's side of a cluster: it sends each attempt's files to a worker, and fetches the results."""

import asyncio
import contextlib
import importlib.metadata
import logging
import os
import secrets
import time
import warnings
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from agentteam import inputs
from agentteam.config import Config
from agentteam.core import paths
from agentteam.core.errors import Rejected, UsageError
from agentteam.core.model import AttemptResult, Failure, Member
from agentteam.core.paths import is_loopback
from agentteam.core.text import one_line
from agentteam.execution import unfinished
from agentteam.execution.attempt import Assignment, off_loop
from agentteam.execution.cluster import transfer
from agentteam.execution.cluster.transfer import MeterLink
from agentteam.execution.cluster.worker import LOGS, JobUpdate, WorkerConfig
from agentteam.execution.cluster.worker_pool import (
    ClusterUnavailable,
    WorkerClient,
    WorkerLost,
    WorkerPool,
    check_version,
)
from agentteam.execution.local import Preflight
from agentteam.store.records import Options

STOPPING_SECONDS = 15.0
CONNECT_SECONDS = 10.0
ELSEWHERE = "This file is on a worker. It can be read when the step has handed it back.\n"


class RemoteAttempt:
    """One attempt on one worker, which knows it by a random ticket."""

    def __init__(self, worker: WorkerClient, assignment: Assignment) -> None:
        self._worker, self._step, self._on_activity = worker, assignment.step, assignment.on_activity
        self._root, self._stored = assignment.root, assignment.stored
        self._scratch, self._ticket = assignment.root / assignment.scratch, secrets.token_hex(8)
        self._unfinished = self._scratch / unfinished.ARCHIVE
        self._outcome: asyncio.Future[AttemptResult | Exception] = asyncio.get_running_loop().create_future()
        self._seat: Any = None  # the Dask future that holds one of the worker's slots
        self._meter = MeterLink(assignment.meter, self._answer)

    async def run(self) -> AttemptResult:
        """Carry out the attempt. WorkerLost is raised only if it is certain that nothing has started."""
        await off_loop(self._clear_up)
        (self._scratch / "work").mkdir(parents=True)
        (self._root / self._stored).mkdir(parents=True, exist_ok=True)
        try:
            await self._send()
            self._worker.listeners[self._ticket] = self._hear
            self._seat = self._worker.seat(self._ticket)
            return await self._follow()
        finally:
            self._worker.listeners.pop(self._ticket, None)
            self._meter.close()
            if self._seat:
                self._seat.release()
            with contextlib.suppress(WorkerLost):
                await self._worker.call("forget", self._ticket, timeout=4 * STOPPING_SECONDS)
            await off_loop(self._clear_up)

    def _clear_up(self) -> None:
        """Remove the scratch folder, except for a worker's archive of unfinished work, which is never unpacked here."""
        for path in list(self._scratch.glob("*")) if self._unfinished.exists() else [self._scratch]:
            if path != self._unfinished:
                inputs.remove(path)

    async def _send(self) -> None:
        await self._worker.call("accept", self._ticket, self._step, self._stored)
        needed = transfer.needed(self._step)
        if self._unfinished.exists():
            needed.append(str(self._unfinished.relative_to(self._root)))
        if needed:
            archive = self._scratch / "out.tar"
            await off_loop(transfer.pack, self._root, needed, archive)
            with archive.open("rb") as file:
                while chunk := file.read(transfer.CHUNK_BYTES):
                    await self._worker.call("receive", self._ticket, chunk)
            archive.unlink()

    async def _follow(self) -> AttemptResult:
        started, result = time.monotonic(), AttemptResult()
        try:
            result = await self._result()
            await self._fetch(result)
            return result
        except WorkerLost as error:
            failure = Failure(kind="dropped", message=f"The worker at {self._worker.address} was lost: {error}.")
        except Rejected as error:
            failure = Failure(kind="crash", message=f"What came from {self._worker.address} is refused: {error}.")
        # These are known only if the attempt had ended.
        kept = result.model_dump(include={"prompt", "model", "tokens", "cost_usd", "unmetered"})
        return AttemptResult(**kept, failure=failure, seconds=time.monotonic() - started)

    async def _result(self) -> AttemptResult:
        ends: list[asyncio.Future[Any]] = [self._outcome, self._worker.lost]
        try:
            await asyncio.wait(ends, return_when="FIRST_COMPLETED")
        except asyncio.CancelledError:
            self._outcome.cancel()
            # Fetch its last charges, the rest of its transcript and its unfinished work.
            with contextlib.suppress(WorkerLost, Rejected, OSError):
                self._meter.hear(await self._worker.call("stop", self._ticket, timeout=STOPPING_SECONDS))
                await self._fetch(AttemptResult(), STOPPING_SECONDS)
            raise
        if not self._outcome.done():
            raise WorkerLost(self._worker.lost.result())
        if isinstance(outcome := self._outcome.result(), Exception):
            raise self._worker.failed(outcome) if isinstance(outcome, OSError) else outcome
        return outcome

    async def _answer(self, number: int, granted: bool) -> None:
        with contextlib.suppress(WorkerLost):
            await self._worker.call("answer", self._ticket, number, granted)

    def _hear(self, updates: JobUpdate) -> None:
        self._meter.hear(updates.requests)
        if self._outcome.done():
            return
        if updates.outcome is not None:
            self._outcome.set_result(updates.outcome)
        elif self._seat.status in ("error", "cancelled"):
            self._outcome.set_result(AttemptResult(failure=Failure(kind="dropped", message="Dask gave up its task.")))
        if updates.activity:
            self._on_activity(updates.activity)
        # These files are only for the live screen. The final ones are fetched later.
        with contextlib.suppress(OSError, ValueError):
            for name in updates.logs.keys() & LOGS:
                with (self._root / self._stored / name).open("ab") as file:
                    file.write(updates.logs[name])
            for name in updates.written:
                (self._scratch / "work" / os.path.basename(name)).write_text(ELSEWHERE)

    async def _fetch(self, result: AttemptResult, timeout: float | None = None) -> None:
        archive, more = self._scratch / "in.tar", True
        with archive.open("wb") as file:
            while more:
                if file.tell() > 2 * transfer.MAX_BYTES:
                    raise Rejected("it is too large")
                chunk = await self._worker.call("send", self._ticket, file.tell(), timeout=timeout)
                more = file.write(chunk) == transfer.CHUNK_BYTES
        await off_loop(self._store, archive, result)

    def _store(self, archive: Path, result: AttemptResult) -> None:
        unpacked, edited = self._scratch / "back", self._step.works_on
        tree = f"version/{edited.version.entry}/" if edited and inputs.type_of(edited.version).is_tree else None
        transfer.unpack(archive, unpacked, links_under=tree)
        transfer.check_result(result, self._step, self._stored, unpacked)
        if (unpacked / unfinished.ARCHIVE).is_file():  # Otherwise the earlier one stays, until the step has ended.
            os.replace(unpacked / unfinished.ARCHIVE, self._unfinished)
        for name in os.listdir(unpacked):
            os.replace(unpacked / name, self._root / self._stored / name)


class ClusterExecutor:
    def __init__(self, pool: WorkerPool, worker_config: WorkerConfig, warning: str | None) -> None:
        self._pool, self._worker_config, self._warning = pool, worker_config, warning

    async def preflight(self, members: Sequence[Member], *, images: bool) -> Preflight:
        preflight = await self._pool.preflight(replace(self._worker_config, members=tuple(members), images=images))
        return replace(preflight, lacks=(*preflight.lacks, self._warning)) if self._warning else preflight

    async def attempt(self, assignment: Assignment) -> AttemptResult:
        try:
            while True:
                async with self._pool.slot(assignment.on_activity) as worker:
                    with contextlib.suppress(WorkerLost):  # nothing has started, so another worker can have it
                        return await RemoteAttempt(worker, assignment).run()
        except ClusterUnavailable as error:
            return AttemptResult(failure=Failure(kind="interrupted", message=str(error)), cost_usd=0)


@contextlib.asynccontextmanager
async def open_cluster(
    config: Config, options: Options, *, rehearsal: bool, hidden: Sequence[Path]
) -> AsyncIterator[ClusterExecutor]:
    address = _address(options.scheduler or "")
    # These are hidden in case a worker can see the coordinator's disk.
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
    """A warning for the plan, if the connection is neither encrypted nor local."""
    parts = urlsplit(address)
    if parts.scheme in ("tls", "wss") or is_loopback(parts.hostname):
        return None
    return f"{address} has no TLS, so whoever can reach it can read your files and the workers' keys."


@contextlib.asynccontextmanager
async def _connect(address: str) -> AsyncIterator[Any]:
    try:
        import distributed
    except ImportError:
        raise UsageError("--scheduler needs Dask. In agentteam's clone, run `pip install '.[dask]'`.") from None
    dask: Any = distributed
    with _quiet():
        async with contextlib.AsyncExitStack() as stack:
            try:
                client = dask.Client(address, asynchronous=True, set_as_default=False, timeout=CONNECT_SECONDS)
                stack.push_async_callback(client.close, timeout=CONNECT_SECONDS)
                await client
            except Exception as error:  # Dask raises many kinds of exception for this
                cause = one_line(str(error.__cause__ or error)).rpartition(">: ")[2].rstrip(".")
                raise UsageError(
                    f"Can't reach a Dask scheduler at {address}: {cause}. Check that `dask scheduler` runs there, "
                    "and for tls:// the certificates in Dask's configuration."
                ) from None
            await _check_scheduler(client, address)
            yield client


async def _check_scheduler(client: Any, address: str) -> None:
    """Check the scheduler's version of agentteam. It unpickles each task, so it needs the package too."""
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
    """Silence Dask, which would log tracebacks over the screen for problems that the run reports itself."""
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
