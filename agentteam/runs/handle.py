"""How a front end steers a run: it starts, follows and cancels it with a handle, and answers it when it pauses."""

import asyncio
import contextlib
import sqlite3
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Self

from agentteam import inputs
from agentteam.core import errors
from agentteam.core.errors import UsageError
from agentteam.core.text import plural
from agentteam.engine import reuse
from agentteam.engine.limits import Pool
from agentteam.engine.runner import Runner
from agentteam.engine.step_runner import StepRunner
from agentteam.execution import unfinished
from agentteam.execution.executor import Executor
from agentteam.language.phases.approve import ApprovePhase
from agentteam.runs.delivery import Delivery, deliver
from agentteam.runs.plan import Plan
from agentteam.store import RunReader, locking
from agentteam.store.reader import SCRATCH
from agentteam.store.records import AttemptRecord, RunStatus, StepRecord
from agentteam.store.writer import RunWriter

POLL_SECONDS = 0.5


@dataclass(frozen=True)
class AttemptEnded:
    step: StepRecord
    attempt: AttemptRecord


@dataclass(frozen=True)
class Waiting:
    """The run is waiting, such as for a quota, and will continue by itself."""

    reason: str


RunEvent = AttemptEnded | Waiting


class EventReader:
    """Reads the events after the attempt with the given serial number. They come from the store, so a slow reader never
    delays the run.
    """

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


class RunHandle:
    """Nothing is spent before `start`. Leaving its `async with` block cancels the run, and waits for its end."""

    def __init__(self, plan: Plan, writer: RunWriter, executor: Executor) -> None:
        self.id, self.plan, self.reader = writer.run.id, plan, writer.run
        self._writer, self._executor = writer, executor
        self._serial = writer.run.latest_serial()
        self._task: asyncio.Task[None] | None = None
        self._cancelled = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._task and not self._task.done():
            self.cancel()
            await self.wait()

    async def start(self, pool: Pool | None = None) -> None:
        """Start the run in the background.

        It keeps its own limits, and also those of `pool`, which it shares with other runs.
        """
        plan, writer = self.plan, self._writer
        if writer.registered:
            self.reader.check_files(finished_rows=plan.retry_failed or plan.new_workflow is not None)
        with errors.explained(self.reader.folder):
            if plan.new_workflow:
                writer.register(plan.record, plan.new_workflow, plan.row_ids)
            if plan.retry_failed:
                writer.release_failures()
            self._sweep()  # A process that was killed may have left scratch folders.
            (self.reader.folder / SCRATCH).mkdir(exist_ok=True)
            writer.begin(options=plan.record.options, sandbox=plan.record.sandbox)
        self._task = asyncio.create_task(self._run(pool))

    def cancel(self) -> None:
        """End every agent, and leave the run `interrupted`."""
        if self._task and not self._cancelled:  # Cancelling twice would interrupt the cleanup.
            self._cancelled = True
            self._task.get_loop().call_soon(self._task.cancel)  # The task must start first, to record its end.

    async def wait(self) -> RunStatus:
        """Returns how the run ended. Cancelling this wait, as a timeout does, doesn't stop the run."""
        assert self._task, "the run was never started"
        await asyncio.wait([self._task])
        if not self._task.cancelled():
            self._task.result()
        return self.reader.record().status

    async def events(self) -> AsyncIterator[RunEvent]:
        """Yield every event since `start`, until the run ends."""
        assert self._task, "the run was never started"
        reader, ended = EventReader(self.reader, self._serial), False
        while not ended:
            await asyncio.wait([self._task], timeout=POLL_SECONDS)
            ended = self._task.done()
            for event in reader.new_events():
                yield event

    def deliver(self) -> Delivery:
        """Put the result where the user asked for it. Call this after `wait`."""
        return deliver(self.reader)

    async def _run(self, pool: Pool | None) -> None:
        step_runner = StepRunner(self._writer, self._executor, self.plan.config, self.plan.preflight, pool)
        try:
            await Runner(step_runner).run()
            if count := len(open_approvals(self.reader)):
                step_runner.limits.pause(f"It waits for {plural(count, 'approval')}.")
        except ExceptionGroup as group:
            if not locking.is_busy(group):  # The store is busy if Ctrl-C ended a wait for its lock.
                if not errors.fault(group):
                    raise
                step_runner.limits.pause(errors.notice(self.reader.folder))
        finally:
            self._end(step_runner.limits.reason)

    def _sweep(self) -> None:
        unfinished.sweep(self.reader.folder / SCRATCH, self.reader.scratch_folders())

    def _end(self, pause_reason: str) -> None:
        # If even this can't be written, the freed lock tells readers that the run was interrupted.
        with self._writer, contextlib.suppress(OSError, sqlite3.OperationalError):
            self._sweep()
            self._writer.release_unfinished()
            status = _status(self.reader, paused=bool(pause_reason))
            if status not in ("paused", "interrupted"):
                inputs.remove(self.reader.folder / reuse.FOLDER)
            self._writer.end(status, pause_reason if status == "paused" else "")


def _status(run: RunReader, *, paused: bool) -> RunStatus:
    trials = run.trials()
    if any(trial.status == "pending" for trial in trials):
        return "paused" if paused else "interrupted"
    if any(trial.error for trial in trials) or all(trial.left_out for trial in trials):
        return "failed"
    return "unmet" if not run.workflow.experiment and any(trial.status == "unmet" for trial in trials) else "done"


def open_approvals(run: RunReader) -> list[StepRecord]:
    """The steps that wait for a person, always in the same order."""
    return run.pending_steps(ApprovePhase.verb)


def answer_approval(run: RunReader, step: StepRecord | None = None, *, approved: bool, comment: str) -> StepRecord:
    """Store a person's answer as the result of an `approve` step, where the next replay finds it.

    By default it is for the first step that waits, which is the one that a paused run shows.
    """
    with RunWriter(run) as writer:  # This fails if another process is running the run.
        open_steps = [each for each in open_approvals(run) if step is None or each.id == step.id]
        if not open_steps:
            raise UsageError(f"Run {run.id} waits for no approval. `agentteam runs` lists the paused runs.")
        fields = ApprovePhase.answer(approved=approved, comment=comment)
        writer.save_step(open_steps[0].model_copy(update={"status": "ok", "fields": fields}), open_steps[0])
    return open_steps[0]
