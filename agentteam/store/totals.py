"""A run's totals: what it has used, and what it still has to pay for. SQLite adds them up, so no step is loaded."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from agentteam.core.model import STANDARD
from agentteam.language import calls
from agentteam.store.reader import RunReader
from agentteam.store.records import TRANSIENT, StepRecord, TrialKey

Purpose = Literal["prepare", "solve", "judge", "replaced"]
_SUMS = """sum(attempts), sum(open_calls), total(known_cost_usd), sum(attempts * (tokens IS NULL)),
    coalesce(sum(json_extract(tokens, '$.input')), 0), coalesce(sum(json_extract(tokens, '$.output')), 0),
    total(seconds)"""
_MEMBER_NAME = "rtrim(rtrim(seat, '0123456789'), '#')"  # the same as StepRecord.member_name


@dataclass(frozen=True)
class Usage:
    calls: int = 0
    open_calls: int = 0  # the calls whose cost is unknown
    known_cost_usd: float = 0
    uncounted_calls: int = 0  # the calls whose tokens are unknown
    input_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0  # summed over agents, even when they work at the same time

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def cost_usd(self) -> float | None:
        return None if self.open_calls else round(self.known_cost_usd, 10)

    @property
    def tokens(self) -> int | None:
        return None if self.uncounted_calls else self.input_tokens + self.output_tokens


def usage(run: RunReader) -> Iterator[tuple[Purpose, TrialKey, Usage]]:
    found = run.database.execute(
        f"""SELECT CASE WHEN superseded THEN 'replaced' ELSE stage END AS purpose, "row", arm, repetition, {_SUMS}
            FROM steps WHERE run = ? AND agent IS NOT NULL GROUP BY purpose, "row", arm, repetition""",
        (run.id,),
    )
    for purpose, row, arm, repetition, *sums in found:
        yield purpose, (row, arm, repetition), Usage(*sums)


def reused_calls(run: RunReader) -> list[tuple[str, int]]:
    """For each run that this one took steps from, how many calls those steps stand for."""
    query = """SELECT reused_from, sum(attempts) FROM steps WHERE run = ? AND reused_from != '' AND agent IS NOT NULL
               GROUP BY reused_from"""
    return [(source, calls) for source, calls in run.database.execute(query, (run.id,))]


def usage_by_member(run: RunReader) -> Iterator[tuple[str, str, Usage]]:
    """Yield the usage of each phase and member, including steps that a rerun replaced."""
    found = run.database.execute(
        f"""SELECT phase, {_MEMBER_NAME} AS name, {_SUMS} FROM steps WHERE run = ? AND agent IS NOT NULL
            GROUP BY phase, name ORDER BY min(sequence)""",
        (run.id,),
    )
    return ((phase, name, Usage(*sums)) for phase, name, *sums in found)


@dataclass(frozen=True)
class Anomalies:
    """The ways in which an arm ran differently from what its workflow says."""

    substitutes: Counter[tuple[str, str, str]]  # by arm, the model asked for and the model served
    searches: Counter[str]  # by arm
    failures: set[TrialKey]  # the trials in which a member failed
    refusals: set[TrialKey]  # those among them in which a vendor refused a member's request


def anomalies(run: RunReader) -> Anomalies:
    odd = Anomalies(Counter(), Counter(), set(), set())
    found = run.database.execute(
        """SELECT "row", arm, repetition, stage, status, coalesce(model, agent) AS model, served_model, searched,
           json_extract(failure, '$.kind') AS kind
           FROM steps WHERE run = ? AND NOT superseded
           AND (served_model IS NOT NULL OR searched OR status = 'failed')""",
        (run.id,),
    )
    for step in found:
        owner = step["arm"] if step["stage"] == "solve" else step["stage"]
        if step["served_model"]:
            odd.substitutes[owner, step["model"], step["served_model"]] += 1
        if step["searched"]:
            odd.searches[owner] += 1
        if step["status"] == "failed" and step["stage"] == "solve":
            key = step["row"], step["arm"], step["repetition"]
            odd.failures.add(key)
            if step["kind"] == "refused":
                odd.refusals.add(key)
    return odd


def succeeded_elsewhere(run: RunReader, step: StepRecord, *, loosely: bool) -> bool:
    """Whether the step's member succeeded in another row between the step's first transient failure and its latest.

    `loosely` also counts an attempt that was under way at that first failure, and one in another run.
    """
    strictly = "" if loosely else "AND steps.run = ?1 AND other.ended_at - other.seconds > first.ended"
    found = run.database.execute(
        f"""WITH first AS (
                SELECT min(ended_at - seconds) AS began, min(ended_at) AS ended FROM attempts
                WHERE run = ?1 AND step = ?2 AND json_extract(failure, '$.kind') IN {TRANSIENT})
            SELECT 1 FROM first, steps JOIN runs ON runs.id = steps.run
            JOIN attempts AS other ON other.run = steps.run AND other.step = steps.id
            WHERE {_MEMBER_NAME} = ?3 AND (steps.run = ?1 AND "row" != ?4 OR steps.run != ?1 AND NOT rehearsal)
            AND other.failure IS NULL AND other.ended_at BETWEEN first.began AND ?5 {strictly} LIMIT 1""",
        (run.id, step.id, step.member_name, step.row, step.started_at),
    )
    return found.fetchone() is not None


def sizes(run: RunReader) -> tuple[int, int]:
    """Return how many steps the run has, and roughly how many of them made an image."""
    names_an_image = " OR ".join("files LIKE ?" for _ in STANDARD)
    found = run.database.execute(
        f"""SELECT count(*), total({names_an_image} OR json_extract(version, '$.kind') = 'image')
            FROM steps WHERE run = ? AND NOT superseded""",
        (*(f'%{suffix}"%' for suffix in STANDARD), run.id),
    ).fetchone()
    return found[0], int(found[1])


# This finds the rows with work left, and the next query counts each member's finished steps in them. Two kinds of step
# don't count as finished: judges after `regrade`, and any step of a failed row after `--retry-failed`.
_ROWS = """
    WITH retried AS (
        SELECT "row" FROM trials WHERE run = :run AND :retry AND error IS NOT NULL
        UNION SELECT "row" FROM steps WHERE run = :run AND :retry AND status = 'failed' AND NOT superseded),
    unfinished AS (
        SELECT "row" FROM trials WHERE run = :run AND status IN ('pending', 'running') UNION SELECT "row" FROM retried)
"""
_SETTLED = """
    SELECT seat, count(*) FROM steps WHERE run = :run AND agent IS NOT NULL AND status IN ('ok', 'failed')
    AND NOT superseded AND NOT (:regraded AND stage = 'judge') AND "row" IN unfinished AND "row" NOT IN retried
    GROUP BY seat
"""
_MEAN = """
    SELECT avg(known_cost_usd) FROM steps WHERE run = :run AND agent IS NOT NULL AND status = 'ok' AND NOT open_calls
"""


@dataclass(frozen=True)
class Remaining:
    calls: int  # at most, if no attempt fails
    paid_calls: int
    cost_usd: float | None  # for all those calls, at the mean cost of the finished steps


def remaining(run: RunReader, free: Collection[str], *, retry_failed: bool) -> Remaining:
    values = {"run": run.id, "retry": retry_failed, "regraded": run.record().gradings > 1}
    (rows,) = run.database.execute(f"{_ROWS} SELECT count(*) FROM unfinished", values).fetchone()
    left, paid = (calls.per_row(run.workflow, left_out).first * rows for left_out in ((), free))
    for seat, settled in run.database.execute(_ROWS + _SETTLED, values):
        left -= settled
        paid -= 0 if seat.rpartition("#")[0] in free else settled
    (mean,) = run.database.execute(_MEAN, values).fetchone()
    return Remaining(max(left, 0), max(paid, 0), mean and mean * max(left, 0))
