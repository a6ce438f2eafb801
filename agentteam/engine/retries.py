"""Counting a step's failed attempts against what its phase allows."""

import time
from dataclasses import dataclass
from typing import Literal

from agentteam.core.model import Failure
from agentteam.core.seeds import digest
from agentteam.language.phases import SandboxedPhase
from agentteam.store.records import StepRecord

TRANSIENT = ("startup", "overload", "dropped")  # not the agent's work
REFUSALS = ("auth", "model", "quota")
FINAL = ("refused", "stopped")
MENDABLE = ("contract", "timeout", "silence", "limit")  # the next attempt is told of these
FIRST_BACKOFF, LONGEST_BACKOFF = 1.0, 300  # seconds


@dataclass
class Retries:
    """A series is the most attempts that the phase allows. Only an outage leads to a second one."""

    phase: SandboxedPhase
    own: int = 0  # failures of the agent's work, in all series
    in_series: int = 0
    series: int = 1
    billed: int = 0  # failures that cost something, or may have, since the run was last started
    feedback: str = ""

    def count(self, failure: Failure) -> Literal["retry", "give up", "outage"]:
        self.in_series += 1
        self.own += failure.kind not in TRANSIENT
        self.feedback = failure.message if failure.kind in MENDABLE else self.feedback
        if failure.kind in FINAL or self.own > self.phase.most_retries(transient=False):
            return "give up"
        if self.in_series <= self.phase.most_retries(transient=True) and not self.capped:
            return "retry"
        self.in_series, self.series = 0, self.series + 1
        return "outage"

    @property
    def capped(self) -> bool:
        """However long an outage lasts, a step is not billed for more attempts than the plan said."""
        return self.billed > self.phase.most_retries(transient=True)


def backoff(record: StepRecord, count: int) -> float:
    """Doubles each time, spread out so that steps that failed together don't return together."""
    spread = 0.75 + int(digest(record.id, count)[:2], 16) / 512
    named = (record.failure and record.failure.resets_at) or 0
    return min(max(FIRST_BACKOFF * 2 ** min(count - 1, 30) * spread, named - time.time()), LONGEST_BACKOFF)
