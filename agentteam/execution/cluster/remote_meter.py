"""The run has one budget, on the coordinator. An attempt on a worker asks it before each request."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

from agentteam.agents.spending import Meter
from agentteam.core.model import Charge


@dataclass(frozen=True)
class Reservation:
    number: int
    worst_usd: float | None
    estimate: Charge


@dataclass(frozen=True)
class Revision:
    number: int
    estimate: Charge


@dataclass(frozen=True)
class Settlement:
    number: int
    charge: Charge | None


MeterMessage = Reservation | Revision | Settlement


class WorkerMeter:
    """The worker's end. Its messages wait for the coordinator to fetch them, and `on_message` says that one does."""

    def __init__(self, on_message: Callable[[], None]) -> None:
        self.exhausted = False
        self._on_message = on_message
        self._messages: list[MeterMessage] = []
        self._answers: dict[int, asyncio.Future[bool]] = {}

    async def reserve(self, number: int, worst_usd: float | None, estimate: Charge) -> bool:
        self._answers[number] = asyncio.get_running_loop().create_future()
        self._send(Reservation(number, worst_usd, estimate))
        try:
            return await self._answers[number]
        finally:
            del self._answers[number]

    def revise(self, number: int, estimate: Charge) -> None:
        self._send(Revision(number, estimate))

    def settle(self, number: int, charge: Charge | None) -> None:
        self._send(Settlement(number, charge))

    def answer(self, number: int, granted: bool) -> None:
        self.exhausted |= not granted
        if (answer := self._answers.get(number)) and not answer.done():
            answer.set_result(granted)

    def messages(self) -> tuple[MeterMessage, ...]:
        """Each is given out once."""
        messages, self._messages = tuple(self._messages), []
        return messages

    def _send(self, message: MeterMessage) -> None:
        self._messages.append(message)
        self._on_message()


class MeterLink:
    """The coordinator's end, which passes a worker's messages to the attempt's meter."""

    def __init__(self, meter: Meter, answer: Callable[[int, bool], Awaitable[None]]) -> None:
        self._meter, self._answer = meter, answer
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def hear(self, messages: Iterable[MeterMessage]) -> None:
        for message in messages:
            if isinstance(message, Reservation):
                self._start(message.number, self._reserve(message))
                continue
            if isinstance(message, Revision):
                self._meter.revise(message.number, message.estimate)
                continue
            # The answer may still be on its way back, or the CLI has given up waiting for it.
            if task := self._tasks.pop(message.number, None):
                task.cancel()
            self._meter.settle(message.number, message.charge)
            if self._meter.exhausted:  # a CLI on a login never asks
                self._start(message.number, self._answer(message.number, False))

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def _start(self, number: int, work: Awaitable[None]) -> None:
        self._tasks[number] = asyncio.ensure_future(work)

    async def _reserve(self, wanted: Reservation) -> None:
        await self._answer(wanted.number, await self._meter.reserve(wanted.number, wanted.worst_usd, wanted.estimate))
