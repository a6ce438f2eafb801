"""The workers that a run may use. They come and go, and each is checked before it gets a step."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from agentteam.agents.adapter import Readiness
from agentteam.errors import UsageError
from agentteam.steps.cluster.link import Link, Lost
from agentteam.steps.cluster.outpost import Charter
from agentteam.steps.site import Survey
from agentteam.text import duration

ROLL_CALL_SECONDS = 1.0
FIRST_WORKER_SECONDS = 5.0  # for a cluster that was started a moment ago
NO_WORKER_SECONDS = 600.0  # in mid-run, before the run pauses
CLOSING_SECONDS = 15.0


class Stranded(Exception):
    """No step can run until the user has seen to the cluster."""


class Roster:
    def __init__(self, client: Any, charter: Charter) -> None:
        self._client, self._charter, self._scheduler = client, charter, charter.options.scheduler
        self._links: dict[str, Link] = {}  # checked, or being checked
        self._fit: list[Link] = []
        self._terms: set[tuple[str, str]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._manned_at = time.monotonic()
        self._stranded = ""
        self._bug: BaseException | None = None
        self._watching = False

    async def survey(self, charter: Charter) -> Survey:
        """Raises UsageError unless every worker can carry out every step."""
        self._charter = charter
        deadline = time.monotonic() + FIRST_WORKER_SECONDS
        while not (links := await self._newcomers()):
            if self._stranded or time.monotonic() > deadline:
                raise UsageError(
                    self._stranded
                    or f"The scheduler at {self._scheduler} has no workers. "
                    f"Start one with `dask worker {self._scheduler}`."
                )
            await asyncio.sleep(0.2)
        surveys = [survey for survey in await asyncio.gather(*map(self._check, links)) if survey]
        if faults := _by_fault(links):
            raise UsageError(faults)
        self._fit, self._terms = links, {term for survey in surveys for term in _terms(survey)}
        return _merged(surveys)

    @contextlib.asynccontextmanager
    async def slot(self, on_wait: Callable[[str], None]) -> AsyncIterator[Link]:
        """The least busy worker, once one has room. Raises Stranded."""
        if not self._watching:  # only now, because the loop stands still while the user reads the plan
            self._watching, self._manned_at = True, time.monotonic()
            for work in (self._watch(), *(link.listen() for link in self._fit)):
                self._start(work)
        while not (free := [link for link in self._usable() if link.busy < link.slots]):
            if self._bug:
                raise self._bug
            if self._stranded:
                raise Stranded(self._stranded)
            on_wait("waiting for a free worker" if self._usable() else "waiting for a worker to join the cluster")
            self._changed.clear()
            await self._changed.wait()
        link = min(free, key=lambda link: (link.busy + 1) / link.slots)
        link.busy += 1
        try:
            yield link
        finally:
            link.busy -= 1
            self._changed.set()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        closing = (link.close(CLOSING_SECONDS) for link in self._links.values())
        await asyncio.gather(*self._tasks, *closing, return_exceptions=True)

    def _usable(self) -> list[Link]:
        return [link for link in self._fit if not (link.fault or link.lost.done())]

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        def ended(task: "asyncio.Task[None]") -> None:
            self._tasks.discard(task)
            if not task.cancelled() and task.exception():
                self._bug = task.exception()
                for link in self._fit:
                    link.lose("of an error in agentteam")
            self._changed.set()

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(ended)

    async def _watch(self) -> None:
        while not self._stranded:
            await asyncio.sleep(ROLL_CALL_SECONDS)
            for link in await self._newcomers():
                self._start(self._admit(link))
            if self._usable():
                self._manned_at = time.monotonic()
            elif not self._stranded and time.monotonic() > self._manned_at + NO_WORKER_SECONDS:
                self._stranded = (
                    f"The cluster at {self._scheduler} has had no usable worker for {duration(NO_WORKER_SECONDS)}. "
                    f"{_by_fault(self._links.values()) or 'Start one.'}"
                )

    async def _newcomers(self) -> list[Link]:
        """Call the roll. A worker that was lost but is still there counts as new, unless it has a fault."""
        present = await self._present()
        for address, link in list(self._links.items()):
            if address not in present:
                link.lose("it left the cluster")
            if address not in present or (link.lost.done() and not link.fault):
                del self._links[address]
        self._fit = [link for link in self._fit if not link.lost.done()]
        new = {at: Link(self._client, at, slots) for at, slots in present.items() if at not in self._links}
        self._links |= new
        return list(new.values())

    async def _present(self) -> Mapping[str, int]:
        """Each worker's address, and how many steps it takes at once."""
        with contextlib.suppress(Exception):  # Dask has many ways to say that it can't connect
            if self._client.status == "running":
                return dict(await self._client.nthreads())
        self._stranded = f"The scheduler at {self._scheduler} is out of reach. See that it runs."
        return {}

    async def _check(self, link: Link) -> Survey | None:
        try:
            survey = await link.open(self._charter)
        except UsageError as error:
            link.fault = str(error)
        except Lost as error:
            link.fault = f"It can't be used: {error}. Mend or remove it."
        else:
            link.fault = "\n".join(f"{name}: {problem}" for name, problem in survey.missing.items())
            return survey
        return None

    async def _admit(self, link: Link) -> None:
        survey = await self._check(link)
        if survey and (unplanned := _terms(survey) - self._terms):
            link.fault = link.fault or "The plan did not show this. {}: {}.".format(*min(unplanned))
        if link.fault:
            await link.close(CLOSING_SECONDS)
            return
        self._fit.append(link)
        self._changed.set()
        await link.listen()


def _terms(survey: Survey) -> set[tuple[str, str]]:
    """What the user agrees to in the plan. A worker that joins later may not bill another account."""
    return {("sandbox", survey.sandbox), *((name, f"paid by {ready.pays}") for name, ready in survey.ready.items())}


def _by_fault(links: Iterable[Link]) -> str:
    addresses = defaultdict(list)
    for link in links:
        if link.fault:
            addresses[link.fault].append(link.address)
    return "\n".join(
        f"On the worker at {first}{f' and {len(more)} more' if more else ''}: {fault}"
        for fault, (first, *more) in addresses.items()
    )


def _merged(surveys: Sequence[Survey]) -> Survey:
    def either(values: Iterable[str | None]) -> str:
        return " or ".join(sorted(set(filter(None, values))))

    def ready(all_of: Sequence[Readiness]) -> Readiness:
        return replace(
            all_of[0],
            pays=either(each.pays for each in all_of),
            version=either(each.version for each in all_of) or None,
            warnings=tuple(dict.fromkeys(f"On a worker: {text}" for each in all_of for text in each.warnings)),
        )

    return Survey(
        sandbox=either(survey.sandbox for survey in surveys),
        lacks=tuple(dict.fromkeys(lack for survey in surveys for lack in survey.lacks)),
        ready={name: ready([survey.ready[name] for survey in surveys]) for name in surveys[0].ready},
        missing={},
    )
