"""One attempt on a worker, from the arrival of its files until they are fetched."""

import asyncio
import contextlib
import os
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from agentteam import inputs
from agentteam.core.errors import Rejected, UsageError
from agentteam.core.model import AttemptResult, Failure, Step
from agentteam.execution import unfinished
from agentteam.execution.attempt import PROMPT_FILE, STDERR_FILE, SYSTEM_FILE, TRANSCRIPT_FILE, off_loop
from agentteam.execution.cluster import archives
from agentteam.execution.cluster.remote_meter import MeterMessage, WorkerMeter
from agentteam.execution.local import LocalExecutor
from agentteam.inputs.files import limits
from agentteam.store.reader import SCRATCH

LOGS = (SYSTEM_FILE, PROMPT_FILE, TRANSCRIPT_FILE, STDERR_FILE)
_LOG_BYTES = 200_000  # of each, in one piece of news
_LISTED = 50
_SCRATCH = "step"


@dataclass(frozen=True)
class JobUpdate:
    """What has happened in a job since it was last asked."""

    activity: str
    logs: dict[str, bytes]  # what each has grown by
    written: tuple[str, ...]  # only names, because a file is not masked until it is collected
    outcome: AttemptResult | Exception | None
    requests: tuple[MeterMessage, ...] = ()


class WorkerJob:
    def __init__(
        self, executor: LocalExecutor, folder: Path, step: Step, stored: str, on_news: Callable[[], None]
    ) -> None:
        self.meter = WorkerMeter(on_news)
        self._executor, self._folder, self._step, self._stored = executor, folder, step, stored
        self._root, self._incoming, self._outgoing = folder / "run", folder / "in.tar", folder / "out.tar"
        self._activity = ""
        self._sent = dict.fromkeys(LOGS, 0)
        self._listed = {step.works_on.version.entry} if step.works_on else set()
        self._task: asyncio.Task[AttemptResult | Exception] | None = None
        folder.mkdir()

    def receive(self, chunk: bytes) -> None:
        with self._incoming.open("ab") as file:
            file.write(chunk)

    def start(self) -> "asyncio.Task[AttemptResult | Exception]":
        """However often it is called, there is one attempt."""
        self._task = self._task or asyncio.create_task(self._run())
        return self._task

    async def stop(self) -> None:
        """Returns when no process of the step is left. A job that is stopped can't start any more."""
        task = self.start()
        if not task.cancelling():
            task.cancel()
        await asyncio.wait([task])

    def updates(self) -> JobUpdate:
        return replace(self._progress(), requests=self.meter.messages())

    def _progress(self) -> JobUpdate:
        activity, self._activity = self._activity, ""
        if not (self._task and self._task.done()):
            return JobUpdate(activity, self._growth(), self._written(), None)
        if self._task.cancelled():
            return JobUpdate(
                "", {}, (), AttemptResult(failure=Failure(kind="dropped", message="Its Dask task was cancelled."))
            )
        return JobUpdate("", {}, (), self._task.result())

    def send(self, offset: int) -> bytes:
        """A chunk of the attempt's folder."""
        if offset == 0:
            stored = self._root / self._stored
            self._pack_unfinished()
            archives.pack(stored, sorted(os.listdir(stored)) if stored.exists() else (), self._outgoing)
        with self._outgoing.open("rb") as file:
            file.seek(offset)
            return file.read(archives.CHUNK_BYTES)

    def remove(self) -> None:
        inputs.remove(self._folder)

    async def _run(self) -> AttemptResult | Exception:
        try:
            if self._incoming.exists():
                await off_loop(lambda: archives.unpack(self._incoming, self._root, links_under="", limited=False))
                self._incoming.unlink()
                await off_loop(self._unpack_unfinished)
            return await self._executor.attempt(self._step, self._root, self._stored, _SCRATCH, self._note, self.meter)
        except (OSError, UsageError) as error:
            return error
        except Exception:
            return RuntimeError(f"On a worker:\n{traceback.format_exc()}")

    def _pack_unfinished(self) -> None:
        scratch, archive = self._root / _SCRATCH, self._root / self._stored / unfinished.ARCHIVE
        try:
            if unfinished.exists(scratch):
                archives.pack(scratch, sorted(os.listdir(scratch)), archive)
                if archive.stat().st_size > limits.TREE_BYTES:
                    archive.unlink()
        except (OSError, RecursionError):
            archive.unlink(missing_ok=True)

    def _unpack_unfinished(self) -> None:
        """It lies where the coordinator's scratch folder for the step would be."""
        for archive in list(self._root.glob(f"{SCRATCH}/*/{unfinished.ARCHIVE}")):
            try:
                archives.unpack(archive, self._root / _SCRATCH, links_under="work/")
            except Rejected:
                inputs.remove(self._root / _SCRATCH)
            archive.unlink()

    def _note(self, activity: str) -> None:
        self._activity = activity

    def _growth(self) -> dict[str, bytes]:
        grown = {}
        for name in LOGS:
            with contextlib.suppress(OSError), (self._root / self._stored / name).open("rb") as file:
                file.seek(self._sent[name])
                if data := file.read(_LOG_BYTES):
                    grown[name] = data
                    self._sent[name] += len(data)
        return grown

    def _written(self) -> tuple[str, ...]:
        new: list[str] = []
        with contextlib.suppress(OSError), os.scandir(self._root / _SCRATCH / "work") as entries:
            files = (entry.name for entry in islice(entries, _LISTED) if entry.is_file(follow_symlinks=False))
            new += (name for name in files if name not in self._listed)
        new = new[: max(0, _LISTED - len(self._listed))]
        self._listed.update(new)
        return tuple(new)
