"""What a stored run still has to pay for."""

from collections.abc import Collection
from dataclasses import dataclass

from agentteam.language import calls
from agentteam.store.reader import RunReader

# The rows with work to do, and for each member how many of its steps there are settled. After `regrade` the judges
# on record may all be replaced, and after `--retry-failed` any step of a row with a failure.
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
    cost_usd: float | None  # of all those calls, at the mean of the finished steps


def count(run: RunReader, free: Collection[str], *, retry_failed: bool) -> Remaining:
    values = {"run": run.id, "retry": retry_failed, "regraded": run.record().gradings > 1}
    (rows,) = run.database.execute(f"{_ROWS} SELECT count(*) FROM unfinished", values).fetchone()
    left, paid = (calls.per_row(run.workflow, left_out).first * rows for left_out in ((), free))
    for seat, settled in run.database.execute(_ROWS + _SETTLED, values):
        left -= settled
        paid -= 0 if seat.rpartition("#")[0] in free else settled
    (mean,) = run.database.execute(_MEAN, values).fetchone()
    return Remaining(max(left, 0), max(paid, 0), mean and mean * max(left, 0))
