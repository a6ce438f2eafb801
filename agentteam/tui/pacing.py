"""Keeping the screen cheap, however large the run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Pace:
    """For work that is repeated: every `seconds`, or as much less often as keeps it to `share` of a core."""

    def __init__(self, seconds: float, share: float) -> None:
        self._seconds, self._share = seconds, share
        self._next = self._cost = 0.0

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    @contextmanager
    def spending(self) -> Iterator[None]:
        started, used = time.monotonic(), time.thread_time()
        yield
        before, self._cost = self._cost, time.thread_time() - used
        cost = min(before, self._cost)  # one dear turn, such as the first, is no reason to slow down
        self._next = started + min(max(self._seconds, cost / self._share), 20 * self._seconds)
