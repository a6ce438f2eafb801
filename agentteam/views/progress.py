"""Progress as plain lines on stderr, for logs and pipes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from agentteam.core.text import dollars, duration, one_line
from agentteam.runs.handle import POLL_SECONDS, AttemptEnded, EventReader, RunEvent
from agentteam.store import RunReader, Store
from agentteam.views.terminal import say

SUMMARY_SECONDS = 30
_BEGINNINGS = {None: "", True: "went on where it had stopped, ", False: "could not go on and started over, "}


class Progress:
    """Prints what has happened in a run since `tell` was last called."""

    def __init__(self, run: RunReader, serial: int) -> None:
        self._run, self._events = run, EventReader(run, serial)
        self._mark = "[rehearsal] " if run.record().rehearsal else ""
        self._summed_at = time.monotonic()

    def tell(self) -> None:
        for event in self._events.new_events():
            line = describe(event, experiment=self._run.workflow.experiment)
            say(self._mark + line, "" if isinstance(event, AttemptEnded) else "yellow")
        record = self._run.record()
        if record.status == "running" and time.monotonic() - self._summed_at > SUMMARY_SECONDS:
            self._summed_at, arms = time.monotonic(), self._run.progress().values()
            done = f"{sum(arm.finished for arm in arms):,} of {sum(arm.trials for arm in arms):,} trials finished"
            say(f"{self._mark}{done}, {len(self._run.live_steps())} at work, {dollars(record.known_cost_usd)} so far")


def describe(event: RunEvent, *, experiment: bool) -> str:
    if not isinstance(event, AttemptEnded):
        return event.reason
    step, attempt = event.step, event.attempt
    trial = f"row {one_line(step.row, 40)}, {step.arm or 'shared'}, " if experiment else ""
    where = f"{trial}{step.phase}{f' round {step.round}' if step.round > 1 else ''}"
    if step.reused_from:
        return f"{where} ({step.who}): reused from run {step.reused_from}"
    amount = dollars(attempt.cost_usd or 0, complete=attempt.cost_usd is not None, estimated=attempt.estimated_cost_usd)
    cost = f", cost {amount}" if step.agent else ""
    if attempt.failure and attempt.failure.kind == "interrupted":
        outcome = f"attempt {attempt.number} was interrupted ({one_line(attempt.failure.message, 300)})"
    elif attempt.failure:
        outcome = f"attempt {attempt.number} failed ({attempt.failure.kind}: {one_line(attempt.failure.message, 300)})"
    else:
        outcome = step.outcome[1] or "ok"
    return f"{where} ({step.who}): {_BEGINNINGS[attempt.continued]}{outcome}, {duration(attempt.seconds)}{cost}"


@contextmanager
def follow(run_id: str) -> Iterator[None]:
    """Report from a thread of its own, so that a slow reader of stderr can't hold up the run."""
    over = threading.Event()

    def keep_telling() -> None:
        while not over.wait(POLL_SECONDS):
            progress.tell()
        progress.tell()

    with Store() as store:
        run = store.find(run_id)
        progress = Progress(run, run.latest_serial())
        thread = threading.Thread(target=keep_telling, daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()
