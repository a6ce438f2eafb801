"""Checking the budget before each of an attempt's requests, and recording its cost afterwards."""

import itertools
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Protocol

from agentteam.core.model import Charge

BYTES_PER_TOKEN = 4  # for estimates
LONGEST_INPUT, LONGEST_OUTPUT = 1_050_000, 128_000  # tokens, for a request that doesn't state its own limit


class OverBudget(Exception):
    def __init__(self) -> None:
        super().__init__("The run's budget is spent.")


class Meter(Protocol):
    """The run's budget, as one attempt sees it. The attempt numbers its requests."""

    @property
    def exhausted(self) -> bool:
        """Whether the budget is spent."""

    async def reserve(self, number: int, worst_usd: float | None, estimate: Charge) -> bool:
        """Wait until the budget allows a request, or return False. `estimate` is charged if it is never settled."""

    def revise(self, number: int, estimate: Charge) -> None:
        """Replace a request's estimate with a better one."""

    def settle(self, number: int, charge: Charge | None) -> None:
        """Record a request's cost, with or without a reservation. None means that it was rejected or never sent."""


class NoBudget:
    """The meter for an attempt outside any run."""

    exhausted = False

    async def reserve(self, number: int, worst_usd: float | None, estimate: Charge) -> bool:
        return True

    def revise(self, number: int, estimate: Charge) -> None:
        pass

    def settle(self, number: int, charge: Charge | None) -> None:
        pass


NO_BUDGET = NoBudget()


class Spending:
    def __init__(self, meter: Meter = NO_BUDGET) -> None:
        self.refused = False  # the budget has cut the attempt short
        self._meter, self._numbers = meter, itertools.count(1)
        self._waiting, self._waited, self._since = 0, 0.0, 0.0

    @asynccontextmanager
    async def request(
        self, worst_usd: float | None, charge: Callable[[], Charge | None]
    ) -> AsyncIterator[Callable[[], None]]:
        """Send one request inside this block. Raises OverBudget instead, if it may not go.

        `charge` returns the request's cost as far as it is known, and is called before and after the block.
        The block gets a function that stores the latest cost, in case this process is killed.
        """
        number, sent = next(self._numbers), False
        try:
            self._note_waiting(1)
            try:
                sent = await self._meter.reserve(number, worst_usd, charge() or Charge())
            finally:
                self._note_waiting(-1)
            self._stop_unless(sent)
            yield lambda: self._meter.revise(number, charge() or Charge())
        finally:
            self._meter.settle(number, charge() if sent else None)

    def report(self, charge: Charge) -> None:
        """Charge what a CLI outside the gateway reports that it has spent."""
        self._meter.settle(next(self._numbers), charge)

    def check(self) -> None:
        """Raises OverBudget if the budget is spent."""
        self._stop_unless(not self._meter.exhausted)

    def seconds_waited(self) -> float:
        """Return how long requests have waited for the budget. That doesn't count towards a step's time limits."""
        return self._waited + (time.monotonic() - self._since if self._waiting else 0)

    def _note_waiting(self, change: int) -> None:
        self._waited, self._since = self.seconds_waited(), time.monotonic()
        self._waiting += change

    def _stop_unless(self, allowed: bool) -> None:
        if not allowed:
            self.refused = True
            raise OverBudget
