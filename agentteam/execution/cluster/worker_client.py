"""The coordinator's line to one worker. Every message goes by way of the scheduler."""

import asyncio
import contextlib
import importlib.metadata
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from agentteam.core.errors import UsageError
from agentteam.core.text import one_line
from agentteam.execution.cluster import worker_service
from agentteam.execution.cluster.worker_job import JobUpdate
from agentteam.execution.cluster.worker_service import LEASE_SECONDS, WorkerConfig
from agentteam.execution.local import Preflight


class WorkerLost(Exception):
    """The worker is dead, out of reach or out of order. The argument says how that showed."""


class WorkerClient:
    def __init__(self, client: Any, address: str, slots: int) -> None:
        self.address, self.slots = address, slots
        self.busy = 0
        self.listeners: dict[str, Callable[[JobUpdate], None]] = {}  # by ticket
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.fault = ""  # why it should get no more steps, though it answers
        self._client, self._token = client, secrets.token_hex(8)

    async def open(self, worker_config: WorkerConfig) -> Preflight:
        """Raises UsageError if the worker is not set up for any run."""
        asked = self._client.run(importlib.metadata.version, "agentteam", workers=[self.address], on_error="return")
        check_version((await self._reply(asked, LEASE_SECONDS))[self.address])
        preflight: Preflight = await self.call("open", worker_config, timeout=2 * LEASE_SECONDS)
        return preflight

    async def close(self, timeout: float) -> None:
        with contextlib.suppress(WorkerLost):
            await self.call("close", timeout=timeout)
        self.lose("the run had left it")

    async def listen(self) -> None:
        """Pass news on, which also renews the lease, until the worker is lost."""
        try:
            while True:
                for ticket, updates in (await self.call("updates", timeout=LEASE_SECONDS)).items():
                    if listener := self.listeners.get(ticket):
                        listener(updates)
        except WorkerLost as error:
            self.lose(str(error))

    def seat(self, ticket: str) -> Any:
        """Have Dask start the job when the worker has a free slot. Releasing the future ends the job."""
        if self._client.status != "running":
            raise WorkerLost("the scheduler is out of reach")
        key = worker_service.task_key(ticket)
        return self._client.submit(worker_service.seat, self._token, ticket, key=key, workers=[self.address])

    async def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        asked = self._client.run(
            worker_service.answer_agentteam, self._token, method, *arguments, workers=[self.address]
        )
        answer = (await self._reply(asked, timeout))[self.address]
        if isinstance(answer, OSError):
            raise self.failed(answer)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def failed(self, error: OSError) -> WorkerLost:
        """The worker's own trouble, such as a full disk, which must not be taken for the coordinator's."""
        if isinstance(error, ConnectionError):
            return self.lose(str(error))
        self.fault = one_line(str(error))
        return WorkerLost(self.fault)

    def lose(self, reason: str) -> WorkerLost:
        if not self.lost.done():
            self.lost.set_result(reason)
        return WorkerLost(self.lost.result())

    async def _reply(self, request: Awaitable[Any], timeout: float | None) -> Any:
        asked = asyncio.ensure_future(request)
        try:
            await asyncio.wait([asked, self.lost], timeout=timeout, return_when="FIRST_COMPLETED")
        finally:
            asked.add_done_callback(lambda _: asked.cancelled() or asked.exception())
            unanswered = asked.cancel()
        if unanswered:
            raise self.lose("it stopped answering")
        if asked.cancelled() or asked.exception():  # Dask has many ways to say it
            raise self.lose("the connection broke")
        return asked.result()


def check_version(theirs: object) -> None:
    """`theirs` is what another machine answered when asked for its version of agentteam."""
    ours = importlib.metadata.version("agentteam")
    if isinstance(theirs, OSError):
        raise WorkerLost("the connection broke")
    if theirs != ours:
        problem = f"has agentteam {theirs}, and this machine {ours}" if isinstance(theirs, str) else "lacks agentteam"
        raise UsageError(f"It {problem}. Install 'agentteam[dask]=={ours}' there, and restart it.")
