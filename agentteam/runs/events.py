"""What happens in a run. Events are read from the store, so a slow reader never holds the run up."""

from collections.abc import Iterator
from dataclasses import dataclass

from agentteam.store import RunReader
from agentteam.store.records import AttemptRecord, StepRecord

POLL_SECONDS = 0.5


@dataclass(frozen=True)
class AttemptEnded:
    step: StepRecord
    attempt: AttemptRecord


@dataclass(frozen=True)
class Waiting:
    """The run is held up, and will go on by itself."""

    reason: str


RunEvent = AttemptEnded | Waiting


class EventReader:
    """Begins after the attempt with the given serial number."""

    def __init__(self, run: RunReader, serial: int) -> None:
        self._run, self._serial, self._reason = run, serial, ""

    def new_events(self) -> Iterator[RunEvent]:
        for serial, attempt in self._run.attempts_after(self._serial):
            self._serial = serial
            if step := self._run.step(attempt.step):
                yield AttemptEnded(step, attempt)
        record = self._run.record()
        told, self._reason = self._reason, record.reason
        if record.status == "running" and record.reason not in ("", told):
            yield Waiting(record.reason)
