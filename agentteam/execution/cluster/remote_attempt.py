"""One attempt, seen from the coordinator: its files go to a worker, news comes back, and then its folder."""

import asyncio
import contextlib
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agentteam import inputs
from agentteam.agents.spending import Meter
from agentteam.core.errors import Rejected
from agentteam.core.model import AttemptResult, Failure, Step
from agentteam.execution import unfinished
from agentteam.execution.attempt import off_loop
from agentteam.execution.cluster import archives
from agentteam.execution.cluster.remote_meter import MeterLink
from agentteam.execution.cluster.worker_client import WorkerClient, WorkerLost
from agentteam.execution.cluster.worker_job import LOGS, JobUpdate

STOPPING_SECONDS = 15.0
ELSEWHERE = "This file is on a worker. It can be read when the step has handed it back.\n"


class RemoteAttempt:
    def __init__(
        self,
        worker: WorkerClient,
        step: Step,
        root: Path,
        stored: str,
        scratch: str,
        on_activity: Callable[[str], None],
        meter: Meter,
    ) -> None:
        self._worker, self._step, self._root, self._stored, self._on_activity = worker, step, root, stored, on_activity
        self._scratch, self._ticket = root / scratch, secrets.token_hex(8)
        self._unfinished = self._scratch / unfinished.ARCHIVE
        self._outcome: asyncio.Future[AttemptResult | Exception] = asyncio.get_running_loop().create_future()
        self._seat: Any = None  # the Dask future
        self._meter = MeterLink(meter, self._answer)

    async def run(self) -> AttemptResult:
        """Raises Lost only while it is certain that nothing has started."""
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
        """Unfinished work stays as a worker packed it. It is never unpacked here."""
        for path in list(self._scratch.glob("*")) if self._unfinished.exists() else [self._scratch]:
            if path != self._unfinished:
                inputs.remove(path)

    async def _send(self) -> None:
        await self._worker.call("accept", self._ticket, self._step, self._stored)
        earlier = [str(self._unfinished.relative_to(self._root))] * self._unfinished.exists()
        if paths := archives.needed(self._step) + earlier:
            archive = self._scratch / "out.tar"
            await off_loop(archives.pack, self._root, paths, archive)
            with archive.open("rb") as file:
                while chunk := file.read(archives.CHUNK_BYTES):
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
        kept = result.model_dump(include={"prompt", "model", "tokens", "cost_usd"})  # known only if it had ended
        return AttemptResult(**kept, failure=failure, seconds=time.monotonic() - started)

    async def _result(self) -> AttemptResult:
        ends: list[asyncio.Future[Any]] = [self._outcome, self._worker.lost]
        try:
            await asyncio.wait(ends, return_when="FIRST_COMPLETED")
        except asyncio.CancelledError:
            self._outcome.cancel()
            with contextlib.suppress(WorkerLost, Rejected, OSError):  # for the rest of its transcript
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
        with contextlib.suppress(OSError, ValueError):  # these are for watchers; the folder that counts comes later
            for name in updates.logs.keys() & LOGS:
                with (self._root / self._stored / name).open("ab") as file:
                    file.write(updates.logs[name])
            for name in updates.written:
                (self._scratch / "work" / os.path.basename(name)).write_text(ELSEWHERE)

    async def _fetch(self, result: AttemptResult, timeout: float | None = None) -> None:
        archive, more = self._scratch / "in.tar", True
        with archive.open("wb") as file:
            while more:
                if file.tell() > 2 * archives.MAX_BYTES:
                    raise Rejected("it is too large")
                chunk = await self._worker.call("send", self._ticket, file.tell(), timeout=timeout)
                more = file.write(chunk) == archives.CHUNK_BYTES
        await off_loop(self._store, archive, result)

    def _store(self, archive: Path, result: AttemptResult) -> None:
        unpacked, edited = self._scratch / "back", self._step.works_on
        tree = f"version/{edited.version.entry}/" if edited and edited.version.is_tree else None
        archives.unpack(archive, unpacked, links_under=tree)
        archives.check_result(result, self._step, self._stored, unpacked)
        if (unpacked / unfinished.ARCHIVE).is_file():
            os.replace(unpacked / unfinished.ARCHIVE, self._unfinished)
        else:
            self._unfinished.unlink(missing_ok=True)
        for name in os.listdir(unpacked):
            os.replace(unpacked / name, self._root / self._stored / name)
