"""All the trials of a run. Only as many rows are in memory as can keep the steps busy."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

from agentteam import inputs
from agentteam.core.errors import UsageError
from agentteam.core.model import Address, InputVersion, StepOutput
from agentteam.core.text import decode
from agentteam.engine import ranking
from agentteam.engine.limits import Paused
from agentteam.engine.phase_runner import PhaseFailed, PhaseRunner, together
from agentteam.engine.step_runner import StepRunner
from agentteam.engine.trial import TrialRunner
from agentteam.language.phases.state import TrialState
from agentteam.language.resolved import Pipeline
from agentteam.store.records import Row, StepRecord, TrialRecord


class Runner:
    def __init__(self, step_runner: StepRunner) -> None:
        self._step_runner, self._writer = step_runner, step_runner.writer
        self._workflow = self._writer.run.workflow
        self._rows = asyncio.Semaphore(self._writer.record.options.jobs)
        self._trials = asyncio.Semaphore(self._writer.record.options.jobs)

    async def run(self) -> None:
        """Returns when every trial has ended, or the run is paused and the attempts in flight are in."""
        async with asyncio.TaskGroup() as background:
            polling = background.create_task(self._step_runner.poll())
            await self._all_rows()
            while self._step_runner.outages.review():
                self._writer.release_unfinished()
                await self._all_rows()
            polling.cancel()

    async def _all_rows(self) -> None:
        async with asyncio.TaskGroup() as group:
            for row in self._writer.run.rows():
                await self._rows.acquire()
                if self._step_runner.limits.reason:
                    break
                group.create_task(self._row(row)).add_done_callback(lambda _: self._rows.release())

    async def _row(self, row: Row) -> None:
        trials = self._writer.run.trials(row.id)
        if not (pending := [trial for trial in trials if trial.status == "pending"]):
            return
        with contextlib.suppress(Paused), self._step_runner.limits.pausing_on_full_disk():
            shared = await self._prepare(row)
            # A ranking needs the whole row, and replaying its finished trials costs nothing.
            ended = await together(
                self._trial(row, trial, shared) for trial in (trials if self._workflow.ranker else pending)
            )
            for repetition in range(1, self._workflow.repeats + 1) if self._workflow.ranker else ():
                await self._rank(row, [trial for trial in ended if trial.repetition == repetition])

    async def _trial(self, row: Row, record: TrialRecord, shared: TrialState | PhaseFailed) -> TrialRecord:
        with self._step_runner.limits.pausing_on_full_disk():
            async with self._trials:
                ended = await TrialRunner(self._step_runner, row, record, shared).run()
            if not self._workflow.ranker:
                self._writer.save_trial(ended)
        return ended

    async def _prepare(self, row: Row) -> TrialState | PhaseFailed:
        state, prepared = TrialState(dict(row.inputs)), self._workflow.prepared
        given = self._workflow.generated & row.inputs.keys()  # the user's own stand in for what would be made
        fills = {name: file for name, file in prepared.items() if name not in given}
        if not self._workflow.prepare.phases or (prepared and not fills):
            return state
        runner = PhaseRunner(self._step_runner, self._workflow.prepare, state, Address(row=row.id, arm=""), "prepare")
        try:
            await runner.run()
            for step in runner.steps:
                wanted = {name: file for name, file in fills.items() if file in step.files}
                state.inputs |= {name: self._fill(name, step, file) for name, file in wanted.items()}
            if absent := fills.keys() - state.inputs.keys():
                raise PhaseFailed(f"prepare wrote nothing for the input '{min(absent)}'.")
        except PhaseFailed as error:
            return error
        except UsageError as error:
            return PhaseFailed(str(error))
        self._writer.supersede(Address(row=row.id, arm=""), ("prepare",), {step.id for step in runner.steps})
        state.notes = tuple(runner.notes.values())
        return state

    def _fill(self, name: str, step: StepRecord, file: str) -> InputVersion:
        root, folder, kind = self._writer.run.folder, f"{step.folder}/inputs/{name}", self._workflow.inputs[name].kind
        if kind == "text":
            try:
                return inputs.text(name, decode((root / step.files[file]).read_bytes()))
            except UnicodeDecodeError:
                raise PhaseFailed(f"prepare wrote {file}, which is no text.") from None
        inputs.remove(root / folder)  # left by an earlier replay
        return inputs.freeze(name, kind, root / step.files[file], root, folder)

    async def _rank(self, row: Row, trials: Sequence[TrialRecord]) -> None:
        at = Address(row=row.id, arm="", repetition=trials[0].repetition)

        async def ask(pipeline: Pipeline, outputs: Mapping[str, Sequence[StepOutput]]) -> StepRecord | None:
            runner = PhaseRunner(
                self._step_runner, pipeline, TrialState(dict(row.inputs), dict(outputs), row.columns), at, "judge"
            )
            with contextlib.suppress(PhaseFailed):
                await runner.run()
            self._writer.supersede(at, ("judge",), {step.id for step in runner.steps})
            return next((step for step in runner.steps if step.status == "ok"), None)

        rivals = [ranking.blinded(trial, self._workflow) for trial in trials if not trial.error]
        ranks = (
            await ranking.rank(row, rivals, ask, self._workflow.ranker[0], self._workflow) if len(rivals) > 1 else None
        )
        for trial in trials:
            score = ranks.get(trial.position) if ranks else None
            error = trial.error or ("Ungraded. The row could not be ranked." if score is None else None)
            self._writer.save_trial(trial.model_copy(update={"score": score, "error": error}))
