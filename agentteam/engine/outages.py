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
        elif retries.series == 2 and not self._succeeded_elsewhere(record):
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
            if self._are_bad_rows([step.record for step in steps]):
                for step in steps:
                    self._writer.save_step(step.record.model_copy(update={"status": "failed"}), step.record)
                self._limits.release(steps[0].record.agent or "")
                again = True
            else:
                again |= any((wait or step.recovered) and not step.retries.capped for step in steps)
        if not again:
            self._pause(groups[0][0].record, groups[0][0].retries)
        return again

    def _are_bad_rows(self, records: Sequence[StepRecord]) -> bool:
        # A success that was under way when the failures began proves little, unless no other row has failed.
        lone = len({record.row for record in records}) == 1
        return all(self._succeeded_elsewhere(record, under_way=lone) for record in records)

    def _succeeded_elsewhere(self, record: StepRecord, *, under_way: bool = False) -> bool:
        return totals.succeeded_elsewhere(self._writer.run, record, under_way=under_way)

    def _pause(self, record: StepRecord, retries: Retries) -> None:
        billed = "Those attempts were billed, or may have been, so it doesn't go on by itself."
        advice = billed if retries.capped else "With --wait, a run keeps trying."
        self._limits.pause(f"{_account(record)} No trial is scored on that. {advice}")


def _account(record: StepRecord) -> str:
    cause = record.failure.message if record.failure else ""
    return f"{record.member_name or record.phase} keeps failing: {cause}{'' if cause.endswith(('.', '?')) else '.'}"
