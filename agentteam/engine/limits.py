"""Everything that stops a run from making more calls: its budget, its other limits, a vendor's refusal, a full disk."""

import asyncio
import contextlib
import math
import sqlite3
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from agentteam.core import errors
from agentteam.core.model import AttemptResult, Charge, Failure, Tokens
from agentteam.core.text import dollars, one_line, plural
from agentteam.store.records import REFUSALS, TRANSIENT, RequestRecord, StepRecord
from agentteam.store.writer import RunWriter

QUOTA_PROBE_SECONDS = 900  # how long `--wait` sleeps when the vendor names no time
_ROUNDING = 1e-9  # Amounts of dollars that differ by less than this are equal.


class Pool:
    """Limits that several runs share, such as all the runs of one MCP server. A lone run has a pool without limits."""

    def __init__(self, budget: float = math.inf, max_calls: float = math.inf) -> None:
        self.budget, self.max_calls = budget, max_calls
        self._writers: list[RunWriter] = []
        # The highest possible cost of each request that is in flight, in any of the runs.
        self.reserved: dict[object, float] = {}
        self.queue = asyncio.Lock()  # Requests wait for money in the order in which they came.
        self.released = asyncio.Event()

    def join(self, writer: RunWriter) -> None:
        """Count this run's spending against the pool from now on, even after the run has ended."""
        self._writers.append(writer)

    @property
    def usd_left(self) -> float:
        return self.budget - sum(writer.record.known_cost_usd + writer.record.guessed_usd for writer in self._writers)

    @property
    def calls_left(self) -> float:
        return self.max_calls - sum(writer.record.calls for writer in self._writers)

    @property
    def notice(self) -> str:
        return f"The limit of {dollars(self.budget)} or {plural(int(self.max_calls), 'call')} for all runs is reached."


class Paused(Exception):
    """The run has paused before this step finished. `agentteam resume` will run the step."""


class _Hold(NamedTuple):
    """An agent must not be called before this time."""

    until: float
    why: str


class RunLimits:
    """Decides whether another attempt may start. Those in flight at a pause still finish, as they are paid for."""

    def __init__(self, writer: RunWriter, pool: Pool | None = None) -> None:
        self.reason = ""
        self.pool = pool or Pool()
        self.pool.join(writer)
        self._writer = writer
        self._paused = asyncio.Event()
        self.disk_filled = False
        self._holds: dict[str, _Hold] = {}  # by agent
        self._unpriced = ""  # the name of an agent that finished a step at an unknown cost, if any
        # The name of an agent that failed at an unknown cost, if any. That cost is estimated from the known ones.
        self._cut_short = ""

    def pause(self, reason: str) -> None:
        self.reason = self.reason or reason
        self._paused.set()

    def check(self, price: float | None, *, call: bool, on_login: bool) -> None:
        """Raise Paused unless another attempt may start. `price` is its cost, if that is known beforehand.

        `call` is false for a shell command, which no limit on money or calls applies to.
        """
        if call:
            self._check_call(price, on_login)
        self.check_disk()
        if self.reason:
            raise Paused

    def _check_call(self, price: float | None, on_login: bool) -> None:
        run = self._writer.record
        budget, max_calls = run.options.budget, run.options.max_calls
        if self.pool.calls_left < 1 or _would_exceed(self.pool.usd_left, 0, price):
            self.pause(self.pool.notice)
        if max_calls is not None and run.calls >= max_calls:
            self.pause(f"The limit of {plural(max_calls, 'call')} is reached. Resume with a higher --max-calls.")
        if budget is None:
            return
        if not run.options.budget_is_default:
            self._check_budget(budget, price)
        elif not on_login and _would_exceed(budget, run.budgeted_usd, price):
            self.pause_for_budget()

    def _check_budget(self, budget: float, price: float | None) -> None:
        run = self._writer.record
        if _would_exceed(budget, run.known_cost_usd + run.guessed_usd, price):
            more = f", and about {dollars(run.guessed_usd)} for calls of unknown cost" if run.guessed_usd else ""
            self.pause_for_budget(more)
        unpriced = self._unpriced or ("" if run.known_cost_usd else self._cut_short)
        if unpriced and run.options.max_calls is None:
            self.pause(
                f"The cost of '{unpriced}' is unknown, so the budget can't be kept. "
                "Resume with --max-calls, give its model a price under `prices`, "
                "or give a command or api agent a cost_per_call."
            )

    def pause_for_budget(self, more: str = "") -> None:
        if _would_exceed(self.pool.usd_left, 0, None):
            self.pause(self.pool.notice)
        run = self._writer.record
        budget, spent = dollars(run.options.budget or 0), f"{dollars(run.budgeted_usd)} spent{more}"
        which = "default budget" if run.options.budget_is_default else "budget"
        self.pause(f"The {which} of {budget} is reached, with {spent}. Resume with a higher --budget.")

    def note(self, agent: str, result: AttemptResult) -> None:
        """Remember an attempt that may have cost money without saying how much."""
        if result.cost_usd is not None:
            return
        if result.failure is None or result.failure.kind == "contract":
            self._unpriced = agent
        elif result.failure.kind not in (*TRANSIENT, *REFUSALS, "stopped"):
            self._cut_short = agent

    def check_disk(self) -> None:
        if errors.is_full(self._writer.run.folder):
            self._pause_for_space()

    @contextlib.contextmanager
    def pausing_on_full_disk(self) -> Iterator[None]:
        """Turn a full disk into a pause. As an ordinary exception it would cancel the paid attempts in flight."""
        try:
            yield
        except (OSError, sqlite3.OperationalError, ExceptionGroup) as error:
            if not errors.fault(error):
                raise
            self._pause_for_space()
            raise Paused from None

    def _pause_for_space(self) -> None:
        self.disk_filled = True
        self._writer.free_reserve()
        self.pause(errors.notice(self._writer.run.folder))

    def refused(self, agent: str, failure: Failure) -> None:
        """Handle a failure that no retry can fix: a bad key, an unknown model or an exhausted quota."""
        resets = f" It resets at {_clock(failure.resets_at)}." if failure.resets_at else ""
        if failure.kind != "quota":
            self.pause(f"{agent}: {failure.message}")
        elif not self._writer.record.options.wait:
            self.pause(f"{agent} is out of quota: {failure.message}{resets} With --wait, a run sleeps until then.")
        else:
            lifts = max(failure.resets_at or time.time() + QUOTA_PROBE_SECONDS, time.time()) + 1
            self.hold(agent, lifts, f"{agent} is out of quota. Waiting until")

    def hold(self, agent: str, until: float, why: str) -> None:
        """Start no attempt of this agent before that time. The user is shown `why`, followed by the time."""
        hold = _Hold(until, why)
        self._holds[agent] = max(hold, self._holds.get(agent, hold))
        self._show_longest_hold()

    def release(self, agent: str) -> None:
        if self._holds.pop(agent, None):
            self._show_longest_hold()

    def _show_longest_hold(self) -> None:
        longest = max(self._holds.values(), default=None)
        self._writer.update(reason=f"{longest.why} {_clock(longest.until)}." if longest else "")

    def is_held(self, agent: str) -> bool:
        return agent in self._holds

    async def wait_while_held(self, agent: str) -> None:
        while self.is_held(agent) and not self.reason:
            # Sleep in short intervals, because the event loop's clock stops while a laptop is suspended.
            if (left := self._holds[agent].until - time.time()) > 0:
                await self.sleep(min(left, 30))
            else:
                self.release(agent)

    async def sleep(self, seconds: float) -> None:
        """Sleep for that long, or until the run pauses."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._paused.wait(), seconds)


def _would_exceed(budget: float, spent: float, price: float | None) -> bool:
    """Whether one more call would exceed the budget. A call of unknown price is allowed while any money is left."""
    return spent + (10 * _ROUNDING if price is None else price) > budget + _ROUNDING


def _clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(moment))


class Budget:
    """The money that is left for single requests, after setting aside the most that those in flight could cost."""

    def __init__(self, writer: RunWriter, limits: RunLimits) -> None:
        self.writer, self.limits = writer, limits
        self._pool = limits.pool

    @property
    def _left(self) -> float:
        run = self.writer.record
        own = math.inf if run.options.budget is None else run.options.budget - run.budgeted_usd
        return min(own, self._pool.usd_left)

    def fits(self, usd: float = 0) -> bool:
        """Whether some money is left, and at least `usd`."""
        left = self._left - sum(self._pool.reserved.values())
        return left > _ROUNDING and left > usd - _ROUNDING

    @property
    def exhausted(self) -> bool:
        return self._left <= _ROUNDING

    async def wait_for_room(self, usd: float = 0) -> None:
        """Wait until `usd` fits the budget, or until no request is in flight whose end could free enough."""
        async with self._pool.queue:
            while self._pool.reserved and not self.fits(usd):
                self._pool.released.clear()
                await self._pool.released.wait()

    def reserve(self, request: object, usd: float) -> None:
        self._pool.reserved[request] = usd

    def release(self, request: object) -> None:
        self._pool.reserved.pop(request, None)
        self._pool.released.set()


class AttemptMeter:
    """Checks the budget before each of an attempt's requests, and records its cost on the step afterwards."""

    def __init__(self, budget: Budget, step: StepRecord, on_activity: Callable[[str], None], on_login: bool) -> None:
        self.step, self._on_login = step, on_login
        self._budget, self._on_activity = budget, on_activity
        self._activity = ""
        self._open: dict[int, RequestRecord] = {}
        self._charges: list[Charge] = []

    @property
    def exhausted(self) -> bool:
        is_exempt = self._on_login and self._budget.writer.record.options.budget_is_default
        return self._budget.exhausted and not is_exempt

    def note(self, activity: str) -> None:
        self._activity = activity
        self._on_activity(activity)

    async def reserve(self, number: int, worst_usd: float | None, estimate: Charge) -> bool:
        """Set aside the most that a request could cost. Returns whether the request may be sent."""
        budget = self._budget
        if waits := not budget.fits():
            self._on_activity("waiting for room in the budget")
        await budget.wait_for_room()
        if budget.exhausted:
            budget.limits.pause_for_budget()
            return False
        if waits:
            self._on_activity(self._activity)
        request = self._record(number, estimate)
        with contextlib.suppress(Paused), budget.limits.pausing_on_full_disk():
            # Store the request first, so that it is counted even if this process is killed.
            budget.writer.open_request(request)
            budget.reserve((self, number), worst_usd or 0)
            self._open[number] = request
        return number in self._open

    def revise(self, number: int, estimate: Charge) -> None:
        """Store a better estimate for an open request, which is charged if this process is killed."""
        if request := self._open.get(number):
            self._open[number] = request = request.model_copy(update={"charge": estimate})
            with contextlib.suppress(Paused), self._budget.limits.pausing_on_full_disk():
                self._budget.writer.open_request(request)

    def settle(self, number: int, charge: Charge | None) -> None:
        """Add the cost of a request that has ended to the step, and free what was set aside for it."""
        # A request that reserved money was made on a key even if the agent uses a login, as the image tool's are.
        on_login = self._on_login and number not in self._open
        if not (request := self._open.pop(number, None) or (charge and self._record(number, charge))):
            return
        budget, charge = self._budget, charge or Charge(model=request.charge.model)
        budget.release((self, number))
        self._charges.append(charge)
        step = self.step.charged(charge).model_copy(update={"activity": one_line(self._activity)})
        with contextlib.suppress(Paused), budget.limits.pausing_on_full_disk():
            budget.writer.save_step(step, self.step, request.ended(charge), on_login=on_login)
            self.step = step

    def close(self) -> None:
        """Charge the estimated cost of requests that will never report back, for example because a worker was lost."""
        for number, request in list(self._open.items()):
            self.settle(number, request.charge)

    def counted(self, result: AttemptResult) -> AttemptResult:
        """Put the metered tokens and cost into the result of an attempt whose requests all went through this meter."""
        costs = [charge.cost_usd for charge in self._charges]
        # A CLI may know the price of a model that is newer than the table.
        cost = result.cost_usd if None in costs else round(sum(filter(None, costs), 0.0), 10)
        tokens = sum((charge.tokens for charge in self._charges), Tokens())
        return result.model_copy(update={"tokens": tokens if tokens.input else result.tokens, "cost_usd": cost})

    def _record(self, number: int, charge: Charge) -> RequestRecord:
        return RequestRecord(step=self.step.id, attempt=self.step.attempts, number=number, charge=charge)
