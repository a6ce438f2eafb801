"""Counts a step's failed attempts, and decides whether its phase allows another."""

import time
from dataclasses import dataclass
from typing import Literal

from agentteam.core.model import Failure
from agentteam.core.seeds import digest
from agentteam.language.phases.sandboxed import SandboxedPhase
from agentteam.store.records import StepRecord

TRANSIENT = ("startup", "overload", "dropped")  # These failures are not the agent's fault.
REFUSALS = ("auth", "model", "quota")
FINAL = ("refused", "stopped")
# The next attempt is told about these failures, so that it can avoid them.
FIXABLE = ("contract", "timeout", "silence", "limit")
FIRST_BACKOFF, LONGEST_BACKOFF = 1.0, 300  # seconds


@dataclass
class Retries:
    """A step's failed attempts so far. A series is as many attempts as the phase allows, and a step gets a second
    series only after an outage.
    """

    phase: SandboxedPhase
    own: int = 0  # failures that were the agent's fault, in all series
    in_series: int = 0
    series: int = 1
    billed: int = 0  # failures that may have cost money, since the run was last started
    feedback: str = ""

    def count(self, failure: Failure) -> Literal["retry", "give up", "outage"]:
        self.in_series += 1
        self.own += failure.kind not in TRANSIENT
        self.feedback = failure.message if failure.kind in FIXABLE else self.feedback
        if failure.kind in FINAL or self.own > self.phase.most_retries(transient=False):
            return "give up"
        if self.in_series <= self.phase.most_retries(transient=True) and not self.capped:
            return "retry"
        self.in_series, self.series = 0, self.series + 1
        return "outage"

    @property
    def capped(self) -> bool:
        """Whether the step has had as many billed attempts as the plan announced. An outage doesn't
        raise that limit.
        """
        return self.billed > self.phase.most_retries(transient=True)


def backoff(record: StepRecord, count: int) -> float:
    """The wait before the next attempt. It doubles each time, with jitter so that steps don't all retry at once."""
    spread = 0.75 + int(digest(record.id, count)[:2], 16) / 512
    named = (record.failure and record.failure.resets_at) or 0
    return min(max(FIRST_BACKOFF * 2 ** min(count - 1, 30) * spread, named - time.time()), LONGEST_BACKOFF)
