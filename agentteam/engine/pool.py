"""Money and calls that several runs draw on together, as an MCP server's runs do. A lone run's pool has no limits."""

import asyncio
import math

from agentteam.core.text import dollars, plural
from agentteam.store.records import RunRecord
from agentteam.store.writer import RunWriter


class Pool:
    def __init__(self, budget: float = math.inf, max_calls: float = math.inf) -> None:
        self.budget, self.max_calls = budget, max_calls
        self._writers: list[RunWriter] = []
        self.reserved: dict[object, float] = {}  # the worst case of each request in flight, in any of the runs
        self.queue = asyncio.Lock()  # first come, first served
        self.released = asyncio.Event()

    def join(self, writer: RunWriter) -> None:
        """What the run spends counts from now on, also after it has ended."""
        self._writers.append(writer)

    @property
    def usd_left(self) -> float:
        return self.budget - sum(_spent(writer.record) for writer in self._writers)

    @property
    def calls_left(self) -> float:
        return self.max_calls - sum(writer.record.calls for writer in self._writers)

    @property
    def notice(self) -> str:
        return f"The limit of {dollars(self.budget)} or {plural(int(self.max_calls), 'call')} for all runs is reached."


def _spent(record: RunRecord) -> float:
    """A call whose cost isn't known counts as a usual one."""
    return record.known_cost_usd * (1 + record.open_calls / max(record.calls - record.open_calls, 1))
