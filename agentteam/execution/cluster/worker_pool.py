"""The workers that a run may use. Each is checked before it gets a step, and is reached through the scheduler."""

import asyncio
import contextlib
import importlib.metadata
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any

from agentteam.agents.base import Readiness
from agentteam.core.errors import UsageError
from agentteam.core.text import duration, one_line
from agentteam.execution.cluster.worker import LEASE_SECONDS, JobUpdate, WorkerConfig, answer_agentteam, seat, task_key
from agentteam.execution.local import Preflight

ROLL_CALL_SECONDS = 1.0  # how often the scheduler is asked which workers it has
FIRST_WORKER_SECONDS = 5.0  # how long to wait for a cluster that was started a moment ago
NO_WORKER_SECONDS = 600.0  # how long a run waits without a usable worker, before it pauses
CLOSING_SECONDS = 15.0


class ClusterUnavailable(Exception):
    """No step can run until the user has fixed the cluster."""


class WorkerLost(Exception):
    """The worker is dead, out of reach or out of order. The argument says how that showed."""


class WorkerClient:
    """The coordinator's connection to one worker's `WorkerService`."""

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
        """Pass the worker's updates to the listeners until it is lost. Each request also renews the lease."""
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
        key = task_key(ticket)
        return self._client.submit(seat, self._token, ticket, key=key, workers=[self.address])

    async def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        asked = self._client.run(answer_agentteam, self._token, method, *arguments, workers=[self.address])
        answer = (await self._reply(asked, timeout))[self.address]
        if isinstance(answer, OSError):
            raise self.failed(answer)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def failed(self, error: OSError) -> WorkerLost:
        """Record a problem on the worker, such as a full disk, so that it isn't mistaken for the coordinator's."""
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
        if asked.cancelled() or asked.exception():  # Dask raises many kinds of exception for this
            raise self.lose("the connection broke")
        return asked.result()


def check_version(theirs: object) -> None:
    """Raise unless `theirs`, another machine's answer when asked for its version of agentteam, matches ours."""
    ours = importlib.metadata.version("agentteam")
    if isinstance(theirs, OSError):
        raise WorkerLost("the connection broke")
    if theirs != ours:
        problem = f"has agentteam {theirs}, and this machine {ours}" if isinstance(theirs, str) else "lacks agentteam"
        raise UsageError(f"It {problem}. Install agentteam {ours} with its extra 'dask' there, and restart it.")


class WorkerPool:
    def __init__(self, client: Any, worker_config: WorkerConfig) -> None:
        self._client, self._worker_config, self._scheduler = client, worker_config, worker_config.options.scheduler
        self._workers: dict[str, WorkerClient] = {}  # checked, or being checked
        self._fit: list[WorkerClient] = []  # those that have passed their check
        self._terms: set[tuple[str, str]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._usable_at = time.monotonic()  # when there last was a usable worker
        self._stranded = ""  # why no step can run any more
        self._bug: BaseException | None = None
        self._watching = False

    async def preflight(self, worker_config: WorkerConfig) -> Preflight:
        """Raises UsageError unless every worker can carry out every step."""
        self._worker_config = worker_config
        deadline = time.monotonic() + FIRST_WORKER_SECONDS
        while not (workers := await self._newcomers()):
            if self._stranded or time.monotonic() > deadline:
                raise UsageError(
                    self._stranded
                    or f"The scheduler at {self._scheduler} has no workers. "
                    f"Start one with `dask worker {self._scheduler}`."
                )
            await asyncio.sleep(0.2)
        preflights = [preflight for preflight in await asyncio.gather(*map(self._check, workers)) if preflight]
        if faults := _by_fault(workers):
            raise UsageError(faults)
        self._fit, self._terms = workers, {term for preflight in preflights for term in _terms(preflight)}
        return _merged(preflights)

    @contextlib.asynccontextmanager
    async def slot(self, on_wait: Callable[[str], None]) -> AsyncIterator[WorkerClient]:
        """Wait for a worker with a free slot, and yield the least busy one. Raises ClusterUnavailable."""
        if not self._watching:  # This starts only now, because the event loop is blocked while the user reads the plan.
            self._watching, self._usable_at = True, time.monotonic()
            for work in (self._watch(), *(worker.listen() for worker in self._fit)):
                self._start(work)
        while not (free := [worker for worker in self._usable() if worker.busy < worker.slots]):
            if self._bug:
                raise self._bug
            if self._stranded:
                raise ClusterUnavailable(self._stranded)
            on_wait("waiting for a free worker" if self._usable() else "waiting for a worker to join the cluster")
            self._changed.clear()
            await self._changed.wait()
        worker = min(free, key=lambda worker: (worker.busy + 1) / worker.slots)
        worker.busy += 1
        try:
            yield worker
        finally:
            worker.busy -= 1
            self._changed.set()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        closing = (worker.close(CLOSING_SECONDS) for worker in self._workers.values())
        await asyncio.gather(*self._tasks, *closing, return_exceptions=True)

    def _usable(self) -> list[WorkerClient]:
        return [worker for worker in self._fit if not (worker.fault or worker.lost.done())]

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        def ended(task: "asyncio.Task[None]") -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                self._bug = task.exception()
                for worker in self._fit:
                    worker.lose("of an error in agentteam")
            self._changed.set()

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(ended)

    async def _watch(self) -> None:
        """Admit the workers that join, until the scheduler is gone or none has been usable for too long."""
        while not self._stranded:
            await asyncio.sleep(ROLL_CALL_SECONDS)
            for worker in await self._newcomers():
                self._start(self._admit(worker))
            if self._usable():
                self._usable_at = time.monotonic()
            elif not self._stranded and time.monotonic() > self._usable_at + NO_WORKER_SECONDS:
                self._stranded = (
                    f"The cluster at {self._scheduler} has had no usable worker for {duration(NO_WORKER_SECONDS)}. "
                    f"{_by_fault(self._workers.values()) or 'Start one.'}"
                )

    async def _newcomers(self) -> list[WorkerClient]:
        """Find the new workers. One that was lost but is still there counts as new, unless it has a fault."""
        present = await self._present()
        for address, worker in list(self._workers.items()):
            if address not in present:
                worker.lose("it left the cluster")
            if address not in present or (worker.lost.done() and not worker.fault):
                del self._workers[address]
        self._fit = [worker for worker in self._fit if not worker.lost.done()]
        new = {at: WorkerClient(self._client, at, slots) for at, slots in present.items() if at not in self._workers}
        self._workers |= new
        return list(new.values())

    async def _present(self) -> Mapping[str, int]:
        """Each worker's address, and how many steps it takes at once."""
        with contextlib.suppress(Exception):  # Dask has many ways to say that it can't connect
            if self._client.status == "running":
                return dict(await self._client.nthreads())
        self._stranded = f"The scheduler at {self._scheduler} is out of reach. See that it runs."
        return {}

    async def _check(self, worker: WorkerClient) -> Preflight | None:
        try:
            preflight = await worker.open(self._worker_config)
        except UsageError as error:
            worker.fault = str(error)
        except WorkerLost as error:
            worker.fault = f"It can't be used: {error}. Fix or remove it."
        else:
            worker.fault = "\n".join(f"{name}: {problem}" for name, problem in preflight.missing.items())
            return preflight
        return None

    async def _admit(self, worker: WorkerClient) -> None:
        preflight = await self._check(worker)
        if preflight and (unplanned := _terms(preflight) - self._terms):
            worker.fault = worker.fault or "The plan did not show this. {}: {}.".format(*min(unplanned))
        if worker.fault:
            await worker.close(CLOSING_SECONDS)
            return
        self._fit.append(worker)
        self._changed.set()
        await worker.listen()


def _terms(preflight: Preflight) -> set[tuple[str, str]]:
    """The sandbox, accounts and models that the user agreed to in the plan. A later worker may use no others."""
    return {
        ("sandbox", preflight.sandbox),
        *((name, f"paid by {ready.pays}") for name, ready in preflight.ready.items()),
        *((name, f"the model {ready.model}") for name, ready in preflight.ready.items()),
    }


def _by_fault(workers: Iterable[WorkerClient]) -> str:
    """Describe each fault once, however many workers have it."""
    addresses = defaultdict(list)
    for worker in workers:
        if worker.fault:
            addresses[worker.fault].append(worker.address)
    return "\n".join(
        f"On the worker at {first}{f' and {len(more)} more' if more else ''}: {fault}"
        for fault, (first, *more) in addresses.items()
    )


def _merged(preflights: Sequence[Preflight]) -> Preflight:
    """One report that is true whichever worker gets a step. If any worker bills a key, the budget must count it."""

    def either(values: Iterable[str | None]) -> str:
        return " or ".join(sorted(set(filter(None, values))))

    def ready(all_of: Sequence[Readiness]) -> Readiness:
        return Readiness(
            model=either(each.model for each in all_of) or None,
            pays=either(each.pays for each in all_of),
            version=either(each.version for each in all_of) or None,
            warnings=tuple(dict.fromkeys(f"On a worker: {text}" for each in all_of for text in each.warnings)),
            login=all(each.login for each in all_of),
            free=all(each.free for each in all_of),
            metered=any(each.metered for each in all_of),
            guarantee="; or ".join(sorted({each.guarantee for each in all_of if each.guarantee})),
            by_gateway=any(each.by_gateway for each in all_of),
        )

    return Preflight(
        sandbox=either(preflight.sandbox for preflight in preflights),
        lacks=tuple(dict.fromkeys(lack for preflight in preflights for lack in preflight.lacks)),
        ready={name: ready([preflight.ready[name] for preflight in preflights]) for name in preflights[0].ready},
        missing={},
    )
