"""An attempt's paid requests: each gets leave from the run's budget, and is charged to it when it ends."""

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
    """One attempt's line to the budget. The attempt numbers its requests."""

    @property
    def exhausted(self) -> bool:
        """The budget is spent."""

    async def reserve(self, number: int, worst_usd: float | None, estimate: Charge) -> bool:
        """Wait for room. False if there is none. `estimate` is charged if nothing more is heard of the request."""

    def revise(self, number: int, estimate: Charge) -> None:
        """Put a better estimate in the place of the one that was reserved with."""

    def settle(self, number: int, charge: Charge | None) -> None:
        """None for a request that was turned away or never sent. A charge needs no reservation."""


class NoBudget:
    """For an attempt outside any run."""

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

        `charge` says what the request costs as far as is known: it is asked before the block and after it.
        The block gets a function that asks it again, and stores the answer in case this process is killed.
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
        """Charge what a CLI says that it has spent without asking."""
        self._meter.settle(next(self._numbers), charge)

    def check(self) -> None:
        """Raises OverBudget if the budget is spent."""
        self._stop_unless(not self._meter.exhausted)

    def seconds_waited(self) -> float:
        """For how long requests have been held back. A step's time limits leave that out."""
        return self._waited + (time.monotonic() - self._since if self._waiting else 0)

    def _note_waiting(self, change: int) -> None:
        self._waited, self._since = self.seconds_waited(), time.monotonic()
        self._waiting += change

    def _stop_unless(self, allowed: bool) -> None:
        if not allowed:
            self.refused = True
            raise OverBudget
