"""The runs of one server. They outlast the calls that start them, and share the server's limits."""

import asyncio
import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

from mcp.server.mcpserver.exceptions import ToolError

from agentteam.errors import UsageError
from agentteam.runs import startup
from agentteam.runs.handle import RunHandle
from agentteam.runs.request import RunRequest
from agentteam.store.records import RunRecord
from agentteam.text import dollars, one_line, plural
from agentteam.views import progress

MAX_RUNS = 4  # at a time, since each can pass its share of the budget by what it has in flight
Prepare = Callable[[], AbstractContextManager[RunRequest]]  # may be slow, as when it reads a repository


class ServedRun:
    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.handle: RunHandle | None = None  # from its start on
        self.news = "Preparing"

    def stop(self) -> None:
        if self.handle:
            self.handle.cancel()
        elif not self.task.cancelling():
            self.task.cancel()

    async def cancel(self) -> None:
        """Returns when its agents are gone."""
        self.stop()
        await asyncio.wait([self.task])


class ServedRuns:
    def __init__(self, budget: float, max_calls: int) -> None:
        self._budget, self._max_calls = budget, max_calls
        self._all: list[ServedRun] = []
        self._live: list[RunHandle] = []

    def start(self, prepare: Prepare) -> ServedRun:
        if len(busy := [run for run in self._all if not run.task.done()]) >= MAX_RUNS:
            started = ", ".join(run.handle.id for run in busy if run.handle) or "none has begun yet"
            raise ToolError(f"{MAX_RUNS} runs are at work already ({started}). Wait for one, or cancel it.")
        self._all.append(run := ServedRun())
        run.task = asyncio.create_task(self._carry_out(run, prepare))
        return run

    def find(self, run_id: str) -> ServedRun:
        if run := next((each for each in self._all if each.handle and each.handle.id == run_id), None):
            return run
        raise UsageError(f"This server started no run '{one_line(run_id, 40)}'. `agentteam runs` lists them all.")

    async def close(self) -> None:
        await asyncio.gather(*(run.cancel() for run in self._all))

    async def _carry_out(self, run: ServedRun, prepare: Prepare) -> None:
        budget, calls = self._left()
        if budget <= 0 or calls <= 0:
            raise UsageError(
                f"This server has reached its limit of {dollars(self._budget)} or {plural(self._max_calls, 'call')}. "
                "Only the user can go on, by restarting it, or with `agentteam mcp install --budget USD --max-calls N`."
            )
        with contextlib.ExitStack() as stack:
            request = await asyncio.to_thread(lambda: stack.enter_context(prepare()))
            async with startup.new(request.with_flags(budget=budget, max_calls=calls)) as handle:
                await handle.start()
                run.handle, run.news = handle, f"Run {handle.id} has started"
                self._live.append(handle)
                self._share()
                try:
                    async for event in handle.events():
                        run.news = progress.describe(event, experiment=False)
                    await handle.wait()
                finally:
                    self._live.remove(handle)
                    self._share()

    def _left(self) -> tuple[float, int]:
        records = [run.handle.record for run in self._all if run.handle]
        return self._budget - sum(map(_spent, records)), self._max_calls - sum(record.calls for record in records)

    def _share(self) -> None:
        """Each live run may spend an equal part of what is left."""
        budget, calls = (max(left, 0) for left in self._left())
        for handle in self._live:
            record, count = handle.record, len(self._live)
            handle.limit(budget=_spent(record) + budget / count, max_calls=record.calls + int(calls // count))


def _spent(record: RunRecord) -> float:
    """A call whose cost isn't known counts as a usual one."""
    return record.known_cost_usd * (1 + record.open_calls / max(record.calls - record.open_calls, 1))
