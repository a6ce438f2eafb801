"""A time limit that pauses while this process does, such as when it is suspended or waits for the store."""

import asyncio
from collections.abc import Callable
from types import TracebackType
from typing import Self

_TICK_SECONDS = 0.5
_STALL_SECONDS = 1.0  # if a tick comes later than this, the process was paused and not merely slow


class Countdown:
    """Use it like `asyncio.timeout`. `excused` returns the total seconds so far that don't count."""

    def __init__(self, seconds: float, excused: Callable[[], float] = lambda: 0.0) -> None:
        self._excused, self._excused_before = excused, excused()
        self._seconds, self._timeout, self._loop = seconds, asyncio.timeout(None), asyncio.get_running_loop()
        self.restart()

    def restart(self) -> None:
        self._deadline = self._loop.time() + self._seconds

    def expired(self) -> bool:
        return self._timeout.expired()

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self.restart()
        self._schedule()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(kind, error, trace)

    def _tick(self, due: float) -> None:
        now, excused = self._loop.time(), self._excused()
        self._deadline += excused - self._excused_before
        self._excused_before = excused
        if now - due > _STALL_SECONDS:
            self._deadline += now - due + _TICK_SECONDS  # one more tick, to read the output that came meanwhile
        if now >= self._deadline:
            self._timeout.reschedule(now)
        else:
            self._schedule()

    def _schedule(self) -> None:
        due = min(self._deadline, self._loop.time() + _TICK_SECONDS)
        self._timer = self._loop.call_at(due, self._tick, due)
