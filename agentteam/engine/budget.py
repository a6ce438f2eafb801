"""The run's budget, request by request: who may go now, and what each has cost.

A request reserves its worst case. The next may go only while the budget holds all that is spent or reserved, so only
the last one to be let through can take the run past it.
"""

import contextlib
import math
from collections.abc import Callable

from agentteam.core.model import AttemptResult, Charge, Tokens
from agentteam.core.text import one_line
from agentteam.engine.limits import Paused, RunLimits
from agentteam.store.records import RequestRecord, StepRecord
from agentteam.store.writer import RunWriter

_ROUNDING = 1e-9


class Budget:
    def __init__(self, writer: RunWriter, limits: RunLimits) -> None:
        self.writer, self.limits = writer, limits
        self._pool = limits.pool

    @property
    def _left(self) -> float:
        run = self.writer.record
        own = math.inf if run.options.budget is None else run.options.budget - run.budgeted_usd
        return min(own, self._pool.usd_left)

    def fits(self, usd: float = 0) -> bool:
        """Whether there is more than nothing left, and at least `usd`."""
        left = self._left - sum(self._pool.reserved.values())
        return left > _ROUNDING and left > usd - _ROUNDING

    @property
    def exhausted(self) -> bool:
        return self._left <= _ROUNDING

    async def wait_for_room(self, usd: float = 0) -> None:
        """Until `usd` fits, or no request is left whose end could make it fit."""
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
    """Books an attempt's requests on its step, whose latest record is `step`."""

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
            budget.writer.open_request(request)  # so that it counts even if this process is killed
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
        # A request that asked first is on a key even if the agent isn't, as the image tool's requests are.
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
        """Charge the requests of which nothing more will be heard, as when a worker is lost."""
        for number, request in list(self._open.items()):
            self.settle(number, request.charge)

    def counted(self, result: AttemptResult) -> AttemptResult:
        """The result of an attempt whose every request came here, with the sums of those."""
        costs = [charge.cost_usd for charge in self._charges]
        # A CLI may know the price of a model that is newer than the table.
        cost = result.cost_usd if None in costs else round(sum(filter(None, costs), 0.0), 10)
        tokens = sum((charge.tokens for charge in self._charges), Tokens())
        return result.model_copy(update={"tokens": tokens if tokens.input else result.tokens, "cost_usd": cost})

    def _record(self, number: int, charge: Charge) -> RequestRecord:
        return RequestRecord(step=self.step.id, attempt=self.step.attempts, number=number, charge=charge)
