"""The code that runs on a cluster's worker, on its event loop.

Dask repeats a task whose worker died, and even a finished one whose result was lost. That could pay for a step twice.
So the task, `seat`, doesn't carry the step. It only holds one of the worker's slots for a job that the coordinator has
sent there. If it runs on another worker or a second time, it finds nothing to start.
"""

import asyncio
import contextlib
import fcntl
import logging
import os
import secrets
import subprocess
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from agentteam import inputs
from agentteam.config import Config
from agentteam.core import paths
from agentteam.core.errors import Rejected, UsageError
from agentteam.core.model import AttemptResult, Failure, Member, Step
from agentteam.execution import unfinished
from agentteam.execution.attempt import PROMPT_FILE, STDERR_FILE, SYSTEM_FILE, TRANSCRIPT_FILE, Assignment, off_loop
from agentteam.execution.cluster import transfer
from agentteam.execution.cluster.transfer import MeterMessage, WorkerMeter
from agentteam.execution.local import LocalExecutor, Preflight, absent_grants, open_local
from agentteam.inputs.files import trees
from agentteam.store.reader import SCRATCH
from agentteam.store.records import Options

# This script waits for its input to close, which happens however the worker ends. It tries several times, because dying
# agents may still be writing.
_JANITOR = 'read -r _; for _ in 1 2 3 4 5; do chmod -R u+rwx "$1"; rm -rf "$1" && break; sleep 1; done'
_NEWBORN_SECONDS = 60  # a younger folder may be just about to get its lock
LOGS = (SYSTEM_FILE, PROMPT_FILE, TRANSCRIPT_FILE, STDERR_FILE)
_LOG_BYTES = 200_000  # the most of each log in one update
_LISTED = 50  # the most files of a step that are named to the live screen
_SCRATCH = "step"
LEASE_SECONDS = 60  # each side considers the other lost after this long without a message
TICK_SECONDS = 0.4

_services: dict[str, "WorkerService"] = {}  # by token, one for each run that this worker serves


@contextlib.contextmanager
def open_worker_dir() -> Iterator[Path]:
    """Make a run's folder on this worker, inside the data folder, which no sandbox shows.

    The steps' homes in it hold copies of logins, so a janitor process removes it if the worker dies.
    """
    parent = paths.data_folder() / "cluster"
    parent.mkdir(parents=True, exist_ok=True)
    _sweep(parent)
    folder = parent / secrets.token_hex(8)
    folder.mkdir(0o700)
    with (folder / "lock").open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, "janitor", folder],
            env={"PATH": "/usr/bin:/bin"},
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
        try:
            yield folder
        finally:
            with contextlib.suppress(OSError):
                inputs.remove(folder)
            janitor.communicate()


def _sweep(parent: Path) -> None:
    """Remove what is left when a janitor dies with its worker, as in a power cut."""
    for folder in parent.iterdir():
        with contextlib.suppress(OSError), (folder / "lock").open("r+b") as lock:
            if time.time() - (folder / "lock").stat().st_mtime > _NEWBORN_SECONDS:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                inputs.remove(folder)


@dataclass(frozen=True)
class JobUpdate:
    """What has happened in a job since it was last asked."""

    activity: str
    logs: dict[str, bytes]  # what each has grown by
    written: tuple[str, ...]  # only names, because a file is not masked until it is collected
    outcome: AttemptResult | Exception | None
    requests: tuple[MeterMessage, ...] = ()


class WorkerJob:
    """One attempt on this worker, in a folder of its own."""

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
        """Start the attempt, unless it has already started."""
        self._task = self._task or asyncio.create_task(self._run())
        return self._task

    async def stop(self) -> None:
        """End the step, and wait until none of its processes is left. A stopped job can't start any more."""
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
            cancelled = Failure(kind="dropped", message="Its Dask task was cancelled.")
            return JobUpdate("", {}, (), AttemptResult(failure=cancelled))
        return JobUpdate("", {}, (), self._task.result())

    def send(self, offset: int) -> bytes:
        """Return the chunk at `offset` of an archive of the attempt's folder."""
        if offset == 0:
            stored = self._root / self._stored
            self._pack_unfinished()
            transfer.pack(stored, sorted(os.listdir(stored)) if stored.exists() else (), self._outgoing)
        with self._outgoing.open("rb") as file:
            file.seek(offset)
            return file.read(transfer.CHUNK_BYTES)

    def remove(self) -> None:
        inputs.remove(self._folder)

    async def _run(self) -> AttemptResult | Exception:
        try:
            if self._incoming.exists():
                await off_loop(lambda: transfer.unpack(self._incoming, self._root, links_under="", limited=False))
                self._incoming.unlink()
                await off_loop(self._unpack_unfinished)
            assignment = Assignment(self._step, self._root, self._stored, _SCRATCH, self._note, self.meter)
            return await self._executor.attempt(assignment)
        except (OSError, UsageError) as error:
            return error
        except Exception:
            return RuntimeError(f"On a worker:\n{traceback.format_exc()}")

    def _pack_unfinished(self) -> None:
        """Put the work of an interrupted attempt among the files that go back, unless it is too large."""
        scratch, archive = self._root / _SCRATCH, self._root / self._stored / unfinished.ARCHIVE
        try:
            if unfinished.exists(scratch):
                transfer.pack(scratch, sorted(os.listdir(scratch)), archive)
                if archive.stat().st_size > trees.TREE_BYTES:
                    archive.unlink()
        except (OSError, RecursionError):
            archive.unlink(missing_ok=True)

    def _unpack_unfinished(self) -> None:
        """Unpack the work of an interrupted attempt, if the coordinator sent any."""
        for archive in list(self._root.glob(f"{SCRATCH}/*/{unfinished.ARCHIVE}")):
            try:
                transfer.unpack(archive, self._root / _SCRATCH, links_under="work/")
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


@dataclass(frozen=True)
class WorkerConfig:
    """All that a worker is told of a run. It holds no key and no login."""

    config: Config
    options: Options
    rehearsal: bool
    hidden: tuple[Path, ...]
    members: tuple[Member, ...] = ()
    images: bool = False


class WorkerService:
    """Serves one run. The coordinator calls its methods through `answer_agentteam`."""

    def __init__(self, token: str, worker: Any) -> None:
        self._token, self._worker = token, worker
        self._jobs: dict[str, WorkerJob] = {}
        self._resources = contextlib.ExitStack()
        self._news = asyncio.Event()  # set for an update that can't wait for the next tick
        self._closing = asyncio.Event()
        self.heard_at = time.monotonic()

    async def open(self, run: WorkerConfig) -> Preflight:
        def prepare() -> None:
            if absent := absent_grants(run.options):
                raise UsageError(f"{absent[0]} Provide it there, and restart the worker.")
            executor = open_local(run.config, run.options, rehearsal=run.rehearsal, hidden=run.hidden)
            self._executor = self._resources.enter_context(executor)
            self._folder = self._resources.enter_context(open_worker_dir())
            self._executor.lock_folder = self._folder.parent  # One machine's workers all share its ports.

        try:
            await off_loop(prepare)
            return await self._executor.preflight(run.members, images=run.images)
        finally:
            self.heard_at = time.monotonic()
            self._life = asyncio.create_task(self._live())

    async def close(self) -> None:
        self._closing.set()
        await asyncio.wait([self._life])

    async def accept(self, ticket: str, step: Step, stored: str) -> None:
        self._jobs[ticket] = WorkerJob(self._executor, self._folder / ticket, step, stored, self._news.set)

    async def receive(self, ticket: str, chunk: bytes) -> None:
        await off_loop(self._jobs[ticket].receive, chunk)

    async def updates(self) -> dict[str, JobUpdate]:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._news.wait(), TICK_SECONDS)
        self._news.clear()
        return {ticket: job.updates() for ticket, job in self._jobs.items()}

    async def answer(self, ticket: str, number: int, granted: bool) -> None:
        if job := self._jobs.get(ticket):
            job.meter.answer(number, granted)

    async def stop(self, ticket: str) -> tuple[MeterMessage, ...]:
        """Stop a job, and return the charges that the coordinator hasn't fetched yet."""
        await self._jobs[ticket].stop()
        return self._jobs[ticket].meter.messages()

    async def send(self, ticket: str, offset: int) -> bytes:
        return await off_loop(self._jobs[ticket].send, offset)

    async def forget(self, ticket: str) -> None:
        if job := self._jobs.get(ticket):
            await job.stop()
            self._jobs.pop(ticket, None)
            await off_loop(job.remove)

    async def seat(self, ticket: str) -> None:
        if not (job := self._jobs.get(ticket)):
            return
        task = job.start()
        try:
            while not task.done() and self._is_wanted(ticket):
                await asyncio.wait([task], timeout=TICK_SECONDS)
        finally:
            await job.stop()
            self._news.set()

    def _is_wanted(self, ticket: str) -> bool:
        """Whether the coordinator is still there. The scheduler cancels a client's tasks as soon as it is gone."""
        task = self._worker.state.tasks.get(task_key(ticket))
        return task is not None and task.state == "executing"

    async def _live(self) -> None:
        """Wait until the run closes this service or falls silent, and then clear up."""
        try:
            while not self._closing.is_set() and time.monotonic() < self.heard_at + LEASE_SECONDS:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._closing.wait(), 1)
        finally:
            del _services[self._token]
            await asyncio.gather(*(job.stop() for job in self._jobs.values()))
            await off_loop(self._resources.close)


def task_key(ticket: str) -> str:
    return f"agentteam-{ticket}"


async def seat(token: str, ticket: str) -> None:
    """The Dask task, which holds one of the worker's slots while the job runs."""
    if service := _services.get(token):
        await service.seat(ticket)


async def answer_agentteam(token: str, method: str, *arguments: Any, dask_worker: Any) -> Any:
    """Call a method of the service. An exception is returned, because Dask would log it with the step's prompt."""
    if method == "open":
        logging.getLogger("distributed.worker").addFilter(_is_worth_logging)
        _services[token] = WorkerService(token, dask_worker)
    if not (service := _services.get(token)):
        return ConnectionError("it had given the run up")
    service.heard_at = time.monotonic()
    try:
        return await getattr(service, method)(*arguments)
    except Exception as error:
        return error


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Filter out Dask's log lines about the coordinator's calls, of which there are several a second."""
    return record.levelno > logging.INFO or record.args != (answer_agentteam.__name__,)
