"""Telling an agent's outage from a row that it can't get through. Neither may become a wrong answer.

A step that has used up its retries through no fault of the agent's is set aside, and other rows go on. If they fail
too, the agent is down. If they succeed, the step is tried again after them, and only then given up.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from agentteam.engine.limits import RunLimits
from agentteam.engine.retries import Retries, backoff
from agentteam.store import totals
from agentteam.store.records import StepRecord
from agentteam.store.writer import RunWriter


@dataclass
class _SetAside:
    record: StepRecord
    retries: Retries
    recovered: bool = False  # its agent has succeeded since


class Outages:
    def __init__(self, writer: RunWriter, limits: RunLimits) -> None:
        self._writer, self._limits = writer, limits
        self._steps: defaultdict[str, list[_SetAside]] = defaultdict(list)  # by member
        self._failing_rows: defaultdict[str, set[str]] = defaultdict(set)  # likewise, since its last success

    def succeeded(self, record: StepRecord) -> None:
        self._failing_rows.pop(record.member_name, None)
        for step in self._steps.get(record.member_name, ()):
            step.recovered = True

    def set_aside(self, record: StepRecord, retries: Retries) -> None:
        self._steps[record.member_name].append(_SetAside(record, retries))
        if self._writer.record.options.wait and not retries.capped:
            until = time.time() + backoff(record, record.attempts)
            self._limits.hold(record.agent or "", until, f"{_account(record)} Trying again at")
        # Rows that were set aside before a resume don't count again, or two bad ones would block all after them.
        elif retries.series == 2 and not totals.succeeded_elsewhere(self._writer.run, record, loosely=False):
            rows = self._failing_rows[record.member_name]
            rows.add(record.row)
            if len(rows) > 1:
                self._pause(record, retries)

    def review(self) -> bool:
        """When all else is done: give up on bad rows, or pause. Says whether to go through the rows again."""
        groups, self._steps = list(self._steps.values()), defaultdict(list)
        if self._limits.reason or not groups:
            return False
        again, wait = False, self._writer.record.options.wait
        for steps in groups:
            if self._are_bad_rows(steps):
                for step in steps:
                    self._writer.save_step(step.record.model_copy(update={"status": "failed"}), step.record)
                self._limits.release(steps[0].record.agent or "")
                again = True
            else:
                again |= any((wait or step.recovered) and not step.retries.capped for step in steps)
        if not again:
            self._pause(groups[0][0].record, groups[0][0].retries, lone=_in_one_row(groups[0]))
        return again

    def _are_bad_rows(self, steps: Sequence[_SetAside]) -> bool:
        # Where no other row fails, less is enough to show that the agent is up.
        return all(totals.succeeded_elsewhere(self._writer.run, it.record, loosely=_in_one_row(steps)) for it in steps)

    def _pause(self, record: StepRecord, retries: Retries, *, lone: bool = False) -> None:
        billed = "Those attempts were billed, or may have been, so it doesn't go on by itself."
        advice = billed if retries.capped else "With --wait, a run keeps trying."
        if lone:
            proof = f"agentteam ask Hello --method solo -m {record.member_name}"
            advice += f" Only one row is affected: if `{proof}` works and it fails again, it is left ungraded."
        self._limits.pause(f"{_account(record)} No trial is scored on that. {advice}")


def _in_one_row(steps: Sequence[_SetAside]) -> bool:
    return len({step.record.row for step in steps}) == 1


def _account(record: StepRecord) -> str:
    cause = record.failure.message if record.failure else ""
    return f"{record.member_name or record.phase} keeps failing: {cause}{'' if cause.endswith(('.', '?')) else '.'}"
