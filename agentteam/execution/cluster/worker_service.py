"""A run's presence on one worker. All of this runs there, on the worker's event loop.

Dask repeats a task whose worker died, and even a finished one whose result was lost. So the task, `seat`, carries no
step: it only holds one of the worker's slots for a job that the coordinator has put there. Run anywhere else, or a
second time, it finds nothing to start.
"""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentteam.config import Config
from agentteam.core.model import Member, Step
from agentteam.execution.attempt import off_loop
from agentteam.execution.cluster.remote_meter import MeterMessage
from agentteam.execution.cluster.worker_dir import open_worker_dir
from agentteam.execution.cluster.worker_job import JobUpdate, WorkerJob
from agentteam.execution.local import Preflight, open_local
from agentteam.store.records import Options

LEASE_SECONDS = 60  # either side gives the other up after this long without a word
TICK_SECONDS = 0.4

_services: dict[str, "WorkerService"] = {}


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
    def __init__(self, token: str, worker: Any) -> None:
        self._token, self._worker = token, worker
        self._jobs: dict[str, WorkerJob] = {}
        self._resources = contextlib.ExitStack()
        self._news = asyncio.Event()  # that can't wait for the next tick
        self._closing = asyncio.Event()
        self.heard_at = time.monotonic()

    async def open(self, worker_config: WorkerConfig) -> Preflight:
        def prepare() -> None:
            executor = open_local(
                worker_config.config,
                worker_config.options,
                rehearsal=worker_config.rehearsal,
                hidden=worker_config.hidden,
            )
            self._executor = self._resources.enter_context(executor)
            self._folder = self._resources.enter_context(open_worker_dir())

        try:
            await off_loop(prepare)
            return await self._executor.preflight(worker_config.members, images=worker_config.images)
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
        """Gives what is still to be charged."""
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
        """The scheduler cancels a client's tasks the moment that it is gone."""
        task = self._worker.state.tasks.get(task_key(ticket))
        return task is not None and task.state == "executing"

    async def _live(self) -> None:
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
    """Dask notes each of the coordinator's calls, of which there are several a second."""
    return record.levelno > logging.INFO or record.args != (answer_agentteam.__name__,)
