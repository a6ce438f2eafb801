"""A run's steps in brief, for a reader that must keep up with tens of thousands of them."""

import sys
from typing import NamedTuple

from agentteam.store.reader import RunReader


class StepSummary(NamedTuple):
    position: int  # grows with every save, in whichever run
    id: str
    row: str
    arm: str
    phase: str
    round: int
    agent: str
    persona: str
    status: str
    open_calls: int
    started_at: float


_COLUMNS = """rowid, id, "row", arm, phase, round, coalesce(agent, ''), coalesce(persona, ''), status, open_calls,
    coalesce(started_at, 0)"""


def latest(run: RunReader) -> int:
    return int(run.database.execute("SELECT coalesce(max(rowid), 0) FROM steps").fetchone()[0])


def saved_after(run: RunReader, position: int) -> list[StepSummary]:
    """In the order of saving. Saving a step replaces its row, which gives it the highest rowid."""
    source = "steps NOT INDEXED" if position else "steps"
    query = f"SELECT {_COLUMNS} FROM {source} WHERE run = ? AND rowid > ? AND NOT superseded"
    found = run.database.execute(query, (run.id, position))
    return sorted(StepSummary._make(sys.intern(it) if isinstance(it, str) else it for it in row) for row in found)
