"""What keeps a run from starting more calls: its limits, a refusal by a vendor, a full disk."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Iterator

from agentteam.core import full_disk
from agentteam.core.model import AttemptResult, Failure
from agentteam.core.text import dollars, plural
from agentteam.engine.pool import Pool
from agentteam.engine.retries import REFUSALS, TRANSIENT
from agentteam.store.writer import RunWriter

QUOTA_PROBE_SECONDS = 900  # how long `--wait` sleeps when the vendor names no time


class Paused(Exception):
    """The step is still to do; `resume` goes on."""


class RunLimits:
    """Once paused, nothing new starts. Attempts in flight are paid for already, so they finish."""

    def __init__(self, writer: RunWriter, pool: Pool | None = None) -> None:
        self.reason = ""
        self.pool = pool or Pool()
        self.pool.join(writer)
        self._writer = writer
        self._paused = asyncio.Event()
        self.disk_filled = False
        self._held_until: dict[str, float] = {}  # by agent
        self._unpriced = ""  # an agent that finished at an unknown cost
        self._cut_short = ""  # one that failed at an unknown cost, which is reckoned from the known ones

    def pause(self, reason: str) -> None:
        self.reason = self.reason or reason
        self._paused.set()

    def check(self, price: float | None, *, call: bool, on_login: bool) -> None:
        """Raise Paused unless another attempt may start. `price` is its cost, if that is known beforehand."""
        run = self._writer.record
        budget, max_calls = run.options.budget, run.options.max_calls
        if call and (self.pool.calls_left < 1 or _passes(self.pool.usd_left, 0, price)):
            self.pause(self.pool.notice)
        if call and max_calls is not None and run.calls >= max_calls:
            self.pause(f"The limit of {plural(max_calls, 'call')} is reached. Resume with a higher --max-calls.")
        if call and budget is not None and not run.options.budget_is_default:
            self._check_budget(budget, price)
        elif call and budget is not None and not on_login and _passes(budget, run.budgeted_usd, price):
            self.pause_for_budget()
        self.check_disk()
        if self.reason:
            raise Paused

    def _check_budget(self, budget: float, price: float | None) -> None:
        run = self._writer.record
        # Attempts in flight or cut short have no cost on record, but they aren't free.
        reckoned = run.open_calls * run.known_cost_usd / max(run.calls - run.open_calls, 1)
        if _passes(budget, run.known_cost_usd + reckoned, price):
            more = f", and about {dollars(reckoned)} for calls without a count" if reckoned else ""
            self.pause_for_budget(more)
        unpriced = self._unpriced or ("" if run.known_cost_usd else self._cut_short)
        if unpriced and run.options.max_calls is None:
            self.pause(
                f"The cost of '{unpriced}' is unknown, so the budget can't be kept. "
                "Resume with --max-calls, give its model a price under `prices`, "
                "or give a command or api agent a cost_per_call."
            )

    def pause_for_budget(self, more: str = "") -> None:
        if _passes(self.pool.usd_left, 0, None):
            self.pause(self.pool.notice)
        run = self._writer.record
        budget, spent = dollars(run.options.budget or 0), f"{dollars(run.budgeted_usd)} spent{more}"
        which = "default budget" if run.options.budget_is_default else "budget"
        self.pause(f"The {which} of {budget} is reached, with {spent}. Resume with a higher --budget.")

    def note(self, agent: str, result: AttemptResult) -> None:
        if result.cost_usd is not None:
            return
        if result.failure is None or result.failure.kind == "contract":
            self._unpriced = agent
        elif result.failure.kind not in (*TRANSIENT, *REFUSALS, "stopped"):
            self._cut_short = agent

    def check_disk(self) -> None:
        if full_disk.is_full(self._writer.run.folder):
            self._pause_for_space()

    @contextlib.contextmanager
    def pausing_on_full_disk(self) -> Iterator[None]:
        """Any other exception would end the attempts in flight."""
        try:
            yield
        except (OSError, sqlite3.OperationalError, ExceptionGroup) as error:
            if not full_disk.fault(error):
                raise
            self._pause_for_space()
            raise Paused from None

    def _pause_for_space(self) -> None:
        self.disk_filled = True
        self._writer.free_reserve()
        self.pause(full_disk.notice(self._writer.run.folder))

    def refused(self, agent: str, failure: Failure) -> None:
        """No retry mends a bad key, an unknown model or a spent quota."""
        resets = f" It resets at {_clock(failure.resets_at)}." if failure.resets_at else ""
        if failure.kind != "quota":
            self.pause(f"{agent}: {failure.message}")
        elif not self._writer.record.options.wait:
            self.pause(f"{agent} is out of quota: {failure.message}{resets} With --wait, a run sleeps until then.")
        else:
            lifts = max(failure.resets_at or time.time() + QUOTA_PROBE_SECONDS, time.time()) + 1
            self.hold(agent, lifts, f"{agent} is out of quota. Waiting until")

    def hold(self, agent: str, until: float, why: str) -> None:
        """Start no attempt of this agent before then. `why` is shown, followed by the time."""
        self._held_until[agent] = max(until, self._held_until.get(agent, 0))
        self._writer.update(reason=f"{why} {_clock(self._held_until[agent])}.")

    def release(self, agent: str) -> None:
        if self._held_until.pop(agent, None):
            self._writer.update(reason="")

    def is_held(self, agent: str) -> bool:
        return agent in self._held_until

    async def wait_while_held(self, agent: str) -> None:
        while agent in self._held_until and not self.reason:
            # Short naps, because the loop's clock stands still while a laptop sleeps.
            if (left := self._held_until[agent] - time.time()) > 0:
                await self.sleep(min(left, 30))
            else:
                self.release(agent)

    async def sleep(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._paused.wait(), seconds)


def _passes(budget: float, spent: float, price: float | None) -> bool:
    """Whether one more call would pass the budget. A call of unknown price needs some money to be left."""
    return spent + (1e-8 if price is None else price) > budget + 1e-9


def _clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(moment))
