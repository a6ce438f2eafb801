"""Each agent's recent quality, reliability, speed and cost. Only live runs count, not rehearsals."""

import json
import sqlite3
import time
from dataclasses import dataclass
from statistics import fmean

from agentteam.store.records import StepRecord

WINDOW = 64  # how many of an agent's latest steps count
QUOTA_WAIT = 3600  # seconds for which a quota counts as spent, if the vendor gave no time
_NOT_ITS_FAULT = ("stopped", "interrupted", "quota", "auth")
_LIVE_STEPS = (
    "FROM steps CROSS JOIN runs ON runs.id = steps.run WHERE NOT rehearsal AND reused_from = '' AND steps.agent"
)


@dataclass(frozen=True)
class Mark:
    """How good one step's work was, from 0 to 1."""

    persona: str | None
    value: float


@dataclass(frozen=True)
class AgentStats:
    steps: int = 0
    failed: int = 0
    marks: tuple[Mark, ...] = ()
    seconds: float | None = None  # this and the cost are means per step, retries included
    cost_usd: float | None = None
    out_until: float | None = None  # the Unix time at which its used-up quota is reset

    @property
    def success(self) -> float:
        return _estimate(self.steps - self.failed, self.steps)

    def quality(self, persona: str | None = None) -> float:
        values = [mark.value for mark in self.marks if persona in (None, mark.persona)]
        return _estimate(sum(values), len(values))


def _estimate(hits: float, trials: int) -> float:
    """Apply Laplace's rule of succession, so that a new agent starts at one half and no single result decides."""
    return (hits + 1) / (trials + 2)


def read(database: sqlite3.Connection, agent: str, model: str | None) -> AgentStats:
    """Read one model's record. If `model` is None, read the steps in which the agent chose its own model."""
    rows = database.execute(
        f"""SELECT steps.* {_LIVE_STEPS} = ?1 AND steps.status IN ('ok', 'failed') AND attempts
            AND (model = ?2 OR (?2 IS NULL AND NOT instr(seat, '/'))) ORDER BY started_at DESC LIMIT ?3""",
        (agent, model, WINDOW),
    )
    found = [(row["run"], StepRecord.load(row)) for row in rows.fetchall()]
    steps = [step for _, step in found if not (step.failure and step.failure.kind in _NOT_ITS_FAULT)]
    done = [step for step in steps if step.status == "ok"]
    costs = [step.cost_usd for step in done if step.cost_usd is not None]
    marks = [(step.persona, _mark(database, run, step)) for run, step in found if step.status == "ok"]
    return AgentStats(
        steps=len(steps),
        failed=len(steps) - len(done),
        marks=tuple(Mark(persona, value) for persona, value in marks if value is not None),
        seconds=fmean(step.seconds for step in done) if done else None,
        cost_usd=fmean(costs) if costs else None,
        out_until=_out_until(database, agent),
    )


def models(database: sqlite3.Connection, agent: str) -> list[str]:
    """Return the models that teams have asked this agent for, as in `agent/model`."""
    query = f"SELECT DISTINCT model {_LIVE_STEPS} = ? AND instr(seat, '/') AND model IS NOT NULL ORDER BY 1"
    return [model for (model,) in database.execute(query, (agent,))]


def _mark(database: sqlite3.Connection, run: str, step: StepRecord) -> float | None:
    """Return the step's yes-or-no grade if it has one, or else the share of rivals that it outscored in a tally."""
    trial = 'WHERE run = ? AND "row" = ? AND arm = ? AND repetition = ?'
    where = (run, step.row, step.arm, step.repetition)
    for row in database.execute(f"SELECT score, files, also_scores FROM trials {trial}", where):
        delivered = step.files and json.loads(row["files"]) == step.files
        score = json.loads(row["score"] or "null") if delivered else None
        grade = json.loads(row["also_scores"]).get(step.id, score)
        if isinstance(grade, bool):
            return float(grade)
    tallies = f"SELECT fields FROM steps INDEXED BY steps_by_row {trial} AND verb = 'tally' AND instr(fields, ?)"
    for (fields,) in database.execute(tallies, (*where, step.id)).fetchall():
        scores = json.loads(fields).get("scores", {})
        if step.id in scores and len(scores) > 1:
            own = scores.pop(step.id)
            return fmean((own > other) + (own == other) / 2 for other in scores.values())
    return None


def _out_until(database: sqlite3.Connection, agent: str) -> float | None:
    row = database.execute(
        f"""SELECT steps.* {_LIVE_STEPS} = ? AND (steps.status = 'ok' OR json_extract(failure, '$.kind') = 'quota')
            ORDER BY started_at DESC LIMIT 1""",
        (agent,),
    ).fetchone()
    latest = StepRecord.load(row) if row else None
    if not (latest and latest.failure) or latest.status == "ok":
        return None
    until = latest.failure.resets_at or (latest.started_at or 0) + QUOTA_WAIT
    return until if until > time.time() else None
