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
from agentteam.errors import Rejected
from agentteam.model import Failure, Result, Step
from agentteam.steps.attempt import off_loop
from agentteam.steps.cluster import parcel
from agentteam.steps.cluster.job import LOGS, News
from agentteam.steps.cluster.link import Link, Lost

STOPPING_SECONDS = 15.0
ELSEWHERE = "This file is on a worker. It can be read when the step has handed it back.\n"


class Trip:
    def __init__(
        self, link: Link, step: Step, root: Path, stored: str, scratch: str, on_activity: Callable[[str], None]
    ) -> None:
        self._link, self._step, self._root, self._stored, self._on_activity = link, step, root, stored, on_activity
        self._scratch, self._ticket = root / scratch, secrets.token_hex(8)
        self._outcome: asyncio.Future[Result | Exception] = asyncio.get_running_loop().create_future()
        self._seat: Any = None  # the Dask future

    async def run(self) -> Result:
        """Raises Lost only while it is certain that nothing has started."""
        (self._scratch / "work").mkdir(parents=True)
        (self._root / self._stored).mkdir(parents=True, exist_ok=True)
        try:
            await self._send()
            self._link.listeners[self._ticket] = self._hear
            self._seat = self._link.seat(self._ticket)
            return await self._follow()
        finally:
            self._link.listeners.pop(self._ticket, None)
            if self._seat:
                self._seat.release()
            with contextlib.suppress(Lost):
                await self._link.call("forget", self._ticket, patience=4 * STOPPING_SECONDS)
            await off_loop(inputs.remove, self._scratch)

    async def _send(self) -> None:
        await self._link.call("accept", self._ticket, self._step, self._stored)
        if paths := parcel.needed(self._step):
            archive = self._scratch / "out.tar"
            await off_loop(parcel.pack, self._root, paths, archive)
            with archive.open("rb") as file:
                while chunk := file.read(parcel.CHUNK_BYTES):
                    await self._link.call("receive", self._ticket, chunk)
            archive.unlink()

    async def _follow(self) -> Result:
        started, result = time.monotonic(), Result()
        try:
            result = await self._result()
            await self._fetch(result)
            return result
        except Lost as error:
            failure = Failure(kind="dropped", message=f"The worker at {self._link.address} was lost: {error}.")
        except Rejected as error:
            failure = Failure(kind="crash", message=f"What came from {self._link.address} is refused: {error}.")
        kept = result.model_dump(include={"prompt", "model", "tokens", "cost_usd"})  # known only if it had ended
        return Result(**kept, failure=failure, seconds=time.monotonic() - started)

    async def _result(self) -> Result:
        ends: list[asyncio.Future[Any]] = [self._outcome, self._link.lost]
        try:
            await asyncio.wait(ends, return_when="FIRST_COMPLETED")
        except asyncio.CancelledError:
            del self._link.listeners[self._ticket]
            with contextlib.suppress(Lost, Rejected, OSError):  # for the rest of its transcript
                await self._link.call("stop", self._ticket, patience=STOPPING_SECONDS)
                await self._fetch(Result(), STOPPING_SECONDS)
            raise
        if not self._outcome.done():
            raise Lost(self._link.lost.result())
        if isinstance(outcome := self._outcome.result(), Exception):
            raise self._link.failed(outcome) if isinstance(outcome, OSError) else outcome
        return outcome

    def _hear(self, news: News) -> None:
        if self._outcome.done():
            return
        if news.outcome is not None:
            self._outcome.set_result(news.outcome)
        elif self._seat.status in ("error", "cancelled"):
            self._outcome.set_result(Result(failure=Failure(kind="dropped", message="Dask gave up its task.")))
        if news.activity:
            self._on_activity(news.activity)
        with contextlib.suppress(OSError, ValueError):  # these are for watchers; the folder that counts comes later
            for name in news.logs.keys() & LOGS:
                with (self._root / self._stored / name).open("ab") as file:
                    file.write(news.logs[name])
            for name in news.written:
                (self._scratch / "work" / os.path.basename(name)).write_text(ELSEWHERE)

    async def _fetch(self, result: Result, patience: float | None = None) -> None:
        archive, more = self._scratch / "in.tar", True
        with archive.open("wb") as file:
            while more:
                if file.tell() > 2 * parcel.MAX_BYTES:
                    raise Rejected("it is too large")
                chunk = await self._link.call("send", self._ticket, file.tell(), patience=patience)
                more = file.write(chunk) == parcel.CHUNK_BYTES
        await off_loop(self._store, archive, result)

    def _store(self, archive: Path, result: Result) -> None:
        unpacked, edited = self._scratch / "back", self._step.works_on
        tree = f"version/{edited.version.entry}/" if edited and edited.version.is_tree else None
        parcel.unpack(archive, unpacked, links_under=tree)
        parcel.check_result(result, self._step, self._stored, unpacked)
        for name in os.listdir(unpacked):
            os.replace(unpacked / name, self._root / self._stored / name)
