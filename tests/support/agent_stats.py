"""Filling a store with what agents did."""

import itertools
import time

from agentteam.store.records import RunRecord
from tests.support.polls import step

_numbers = itertools.count()


def record(store, member, times=1, *, rehearsal=False, **more):
    """Save finished steps of `member`, each in a row of its own, and return the last."""
    run = "rehearsed" if rehearsal else "live"
    agent, _, model = member.partition("/")
    with store.database:
        RunRecord(id=run, workflow="w", title="", seed=1, rehearsal=rehearsal, created_at=0, resumed_at=0).save(
            store.database
        )
        for number in itertools.islice(_numbers, times):
            usual = {"agent": agent, "model": model or None, "row": str(number), "started_at": time.time()}
            saved = step("propose", f"{member}#1", number, **usual | {"files": {"a": str(number)}} | more)
            saved.save(store.database, run=run)
    return saved
