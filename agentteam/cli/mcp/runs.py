"""The runs of one server. They outlast the calls that start them, and share the server's limits."""

import asyncio
import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

from mcp.server.mcpserver.exceptions import ToolError

from agentteam.core.errors import UsageError
from agentteam.core.text import dollars, one_line, plural
from agentteam.engine.pool import Pool
from agentteam.runs import startup
from agentteam.runs.handle import RunHandle
from agentteam.runs.request import RunRequest
from agentteam.store.database import Store, new_run_id
from agentteam.views import progress

MAX_RUNS = 4  # at a time
_WAY_ON = "Only the user can go on, by restarting it, or with `agentteam mcp install --budget USD --max-calls N`."
Prepare = Callable[[], AbstractContextManager[RunRequest]]  # may be slow, as when it reads a repository


class ServedRun:
    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.id = new_run_id()  # so that it can be waited for before it has started
        self.handle: RunHandle | None = None  # from its start on
        self.news = "Preparing"

    def tell(self, news: str) -> None:
        self.news = news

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
        self._pool = Pool(budget, max_calls)
        self._limits = f"{dollars(budget)} or {plural(max_calls, 'call')}"
        self._all: list[ServedRun] = []

    def start(self, prepare: Prepare) -> ServedRun:
        if len(busy := [run for run in self._all if not run.task.done()]) >= MAX_RUNS:
            started = ", ".join(run.id for run in busy)
            raise ToolError(f"{MAX_RUNS} runs are at work already ({started}). Wait for one, or cancel it.")
        self._all.append(run := ServedRun())
        run.task = asyncio.create_task(self._carry_out(run, prepare))
        return run

    def find(self, run_id: str) -> ServedRun:
        if run := next((each for each in self._all if each.id == run_id), None):
            return run
        raise UsageError(f"This server started no run '{one_line(run_id, 40)}'. `agentteam runs` lists them all.")

    async def close(self) -> None:
        await asyncio.gather(*(run.cancel() for run in self._all))

    async def _carry_out(self, run: ServedRun, prepare: Prepare) -> None:
        budget, calls = self._pool.usd_left, int(self._pool.calls_left)
        if budget <= 0 or calls <= 0:
            raise UsageError(f"This server has reached its limit of {self._limits}. {_WAY_ON}")
        with contextlib.ExitStack() as stack:
            request = await asyncio.to_thread(lambda: stack.enter_context(_prepared(prepare)))
            # Its own limits are those that a later `agentteam resume` goes by.
            request = request.with_flags(budget=budget, max_calls=calls)
            async with startup.new(request, run.tell, run.id) as handle:
                await handle.start(self._pool)
                run.handle, run.news = handle, f"Run {handle.id} has started"
                async for event in handle.events():
                    run.tell(progress.describe(event, experiment=False))
                await handle.wait()


def _prepared(prepare: Prepare) -> AbstractContextManager[RunRequest]:
    with Store():  # an older store may have to be waited for, which must not hold up the server's replies
        return prepare()
