"""The few columns of many steps that the table of teams needs. Whole records would take several times as long."""

import json
from typing import Any, NamedTuple

from agentteam.core.model import FailureKind
from agentteam.store.reader import RunReader
from agentteam.store.totals import TrialKey


class BriefStep(NamedTuple):
    id: str
    seat: str
    fields: dict[str, Any]
    failure_kind: FailureKind | None  # if the step failed
    calls: int
    cost_usd: float | None


def steps(run: RunReader, arm: str, phase: str) -> dict[TrialKey, list[BriefStep]]:
    """Each trial's steps in the first round of a phase, in the order of the team."""
    found = run.database.execute(
        """SELECT "row", repetition, id, seat, fields,
                  CASE status WHEN 'failed' THEN json_extract(failure, '$.kind') END,
                  attempts, CASE open_calls WHEN 0 THEN known_cost_usd END
           FROM steps WHERE run = ? AND arm = ? AND phase = ? AND stage = 'solve' AND round = 1 AND NOT superseded
           ORDER BY member""",
        (run.id, arm, phase),
    )
    by_trial: dict[TrialKey, list[BriefStep]] = {}
    for row, repetition, id, seat, fields, *rest in found:
        by_trial.setdefault((row, arm, repetition), []).append(BriefStep(id, seat, json.loads(fields), *rest))
    return by_trial
