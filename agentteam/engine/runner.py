"""Runs all the trials of a run, and scores them. Rows are loaded only as fast as steps can be started."""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from agentteam import inputs
from agentteam.core.answers.mathematics import Undecided
from agentteam.core.errors import UsageError
from agentteam.core.model import Address, InputVersion, StepOutput
from agentteam.core.seeds import digest
from agentteam.core.text import decode
from agentteam.engine import scoring
from agentteam.engine.limits import Paused
from agentteam.engine.phase_runner import PhaseFailed, PhaseLost, PhaseRunner, together
from agentteam.engine.step_runner import StepRunner
from agentteam.language.phases.sandboxed import label
from agentteam.language.pipeline import RESULT, Pipeline
from agentteam.language.schema import Match
from agentteam.language.state import TrialState
from agentteam.language.values import Reference
from agentteam.store.records import LEFT_OUT, Row, ScoreValue, StepRecord, TrialRecord

_RAN_AWAY = ("timeout", "silence", "limit")  # the failures of a command that hung, or used up the machine


class RowLeftOut(PhaseFailed):
    """The experiment's `only_if` doesn't hold, so no arm runs on this row."""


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
        """Run the phases that the row's trials share. A failure is returned, since each trial must record it."""
        state, prepared = TrialState(dict(row.inputs)), self._workflow.prepared
        # If the user supplied an input that `prepare` would generate, use theirs.
        given = self._workflow.generated & row.inputs.keys()
        fills = {name: file for name, file in prepared.items() if name not in given}
        if not self._workflow.prepare.phases or (prepared and not (fills or self._workflow.only_if)):
            return state
        runner = PhaseRunner(self._step_runner, self._workflow.prepare, state, Address(row=row.id, arm=""), "prepare")
        try:
            await runner.run()
            if unmet := state.unmet(self._workflow.only_if):
                raise RowLeftOut(f"{' and '.join(map(repr, map(str, unmet)))} did not hold.")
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
        if inputs.TYPES[kind].is_text:
            try:
                return inputs.text(name, decode((root / step.files[file]).read_bytes()))
            except UnicodeDecodeError:
                raise PhaseFailed(f"prepare wrote {file}, which is no text.") from None
        inputs.remove(root / folder)  # An earlier resume may have left this folder.
        return inputs.freeze(name, kind, root / step.files[file], root, folder)

    async def _rank(self, row: Row, trials: Sequence[TrialRecord]) -> None:
        """Have the ranker score the trials of one row and repetition, and save them."""
        at = Address(row=row.id, arm="", repetition=trials[0].repetition)

        async def ask(pipeline: Pipeline, outputs: Mapping[str, Sequence[StepOutput]]) -> StepRecord | None:
            runner = PhaseRunner(
                self._step_runner, pipeline, TrialState(dict(row.inputs), dict(outputs), row.columns), at, "judge"
            )
            with contextlib.suppress(PhaseFailed):
                await runner.run()
            self._writer.supersede(at, ("judge",), {step.id for step in runner.steps})
            return next((step for step in runner.steps if step.status == "ok"), None)

        rivals = [scoring.blinded(trial, self._workflow) for trial in trials if scoring.competes(trial)]
        ranks = await scoring.rank(row, rivals, ask, self._workflow) if len(rivals) > 1 else {}
        for trial in trials:
            score = ranks.get(trial.position)
            is_unranked = score is None and scoring.competes(trial)
            error = "Ungraded. The row could not be ranked." if is_unranked else trial.error
            self._writer.save_trial(trial.model_copy(update={"score": score, "error": error}))


class TrialRunner:
    """Runs one arm on one row. `shared` is the state after the row's `prepare` phases, or why they failed."""

    def __init__(
        self, step_runner: StepRunner, row: Row, record: TrialRecord, shared: TrialState | PhaseFailed
    ) -> None:
        self._step_runner, self._row, self._record, self._shared = step_runner, row, record, shared
        self._writer = step_runner.writer
        self._workflow = self._writer.run.workflow
        self._arm = self._workflow.arms[record.arm]
        self._at = Address(row=record.row, arm=record.arm, repetition=record.repetition)
        self._runners: list[PhaseRunner] = []
        self._unreadable: list[str] = []  # a note for each answer that the score's mode couldn't read

    async def run(self) -> TrialRecord:
        """Returns the trial's finished record, which the caller saves. Raises Paused if the run pauses first."""
        if isinstance(self._shared, RowLeftOut):
            return self._ended(status="done", error=None, score=None, notes=(f"{LEFT_OUT}{self._shared}",))
        if isinstance(self._shared, PhaseFailed):
            # No arm is to blame for a failure of `prepare`, so in an experiment it doesn't count as a wrong answer.
            return self._broken_off(None, PhaseLost(self._shared) if self._workflow.score else self._shared)
        state = self._shared.branch()
        runner = PhaseRunner(self._step_runner, self._arm.method, state, self._at, "solve")
        self._runners.append(runner)
        names = " or ".join(f"'{name}'" for name in self._arm.method.result)
        try:
            await runner.run()
            if not self._result_name(state) and state.off.issuperset(self._arm.method.result):
                raise PhaseFailed(f"{names} never ran, so there is no result.")
        except PhaseFailed as error:
            return self._broken_off(state, error)
        if not (name := self._result_name(state)):
            runner.notes[RESULT] = f"There is no result, because no work on {names} was done or picked."
            also_scores = await self._also_score(runner, None)
            return self._ended(state, status="unmet", score=self._score_of_failure(), also_scores=also_scores)
        score, why_not = await self._grade(state, self._result(state), self._at)
        also_scores = await self._also_score(runner, score)
        status = "unmet" if runner.out_of_rounds or state.refused or name in state.candidates else "done"
        return self._ended(state, status=status, score=score, error=why_not, also_scores=also_scores)

    def _broken_off(self, state: TrialState | None, error: PhaseFailed) -> TrialRecord:
        if isinstance(error, PhaseLost):
            return self._ended(status="done", error=f"Ungraded. {error}", score=None)
        return self._ended(state, status="failed", error=str(error), score=self._score_of_failure())

    @property
    def _is_yes_or_no(self) -> bool:
        return self._workflow.score_kind == "boolean"

    def _score_of_failure(self) -> ScoreValue:
        return False if self._is_yes_or_no else None

    def _ended(self, state: TrialState | None = None, **outcome: Any) -> TrialRecord:
        visited = {step.id for runner in self._runners for step in runner.steps}
        self._writer.supersede(self._at, ("solve", "judge"), visited)
        files, fields = _merged(self._result(state) if state else [])
        notes = tuple(
            note for runner in self._runners for note in (*runner.state.notes, *runner.notes.values()) if note
        )
        notes += tuple(sorted(self._unreadable))
        blank = {"also_scores": {}, "files": files, "fields": fields, "notes": notes, "ended_at": time.time()}
        return self._record.model_copy(update=blank | outcome)

    def _result_name(self, state: TrialState) -> str:
        """The name of the first of the workflow's results that was produced, or "" if none was.

        An input counts as produced, unless all its edits were skipped or not picked.
        """
        method = self._arm.method

        def ran(name: str) -> bool:
            if name not in state.inputs:
                phase = method.phase(name)
                return any(not phase or phase.has_result(output.fields) for output in state.outputs.get(name, ()))
            editing = [it.name for it in method.active_phases() if it.edited_input == name]
            return name in state.earlier or not any(it in state.skipped or it in state.outputs for it in editing)

        names = list(filter(ran, method.result))
        return next((name for name in names if not state.outdated(name, names)), "")

    def _result(self, state: TrialState) -> Sequence[StepOutput]:
        name = self._result_name(state)
        if version := state.inputs.get(name):
            return [StepOutput(id=digest(version.fingerprint)[:16], files=self._files(version))]
        return [
            output.model_copy(update={"files": output.files | self._files(output.version)})
            if output.version
            else output
            for output in state.outputs.get(name, ())
        ]

    def _files(self, version: InputVersion) -> dict[str, str]:
        if version.folder is not None:
            return inputs.delivered(version)
        path = f"inputs/text/{self._record.position}/{version.entry}"
        inputs.remove(self._writer.run.folder / path)
        inputs.place(version.text or "", self._writer.run.folder / path)
        return {version.entry: path}

    async def _grade(
        self, state: TrialState, result: Sequence[StepOutput], at: Address
    ) -> tuple[ScoreValue, str | None]:
        """Returns the score, or the reason why there is none. Only judges see the row's reference columns."""
        score = self._workflow.score
        if score is None or score == "rank":
            return None, None
        graded = dict.fromkeys(self._arm.method.result, result) if at.subject else {}
        blinded = [output.model_copy(update=self._arm.blind(output.files, output.fields)) for output in result]
        judging = replace(state.branch(), columns=self._row.columns, notes=(), earlier={})
        judging.outputs |= {**graded, RESULT: blinded}
        self._runners.append(judge := PhaseRunner(self._step_runner, self._arm.judge, judging, at, "judge"))
        try:
            await judge.run()
        except PhaseFailed as error:
            return None, f"Ungraded. {error}"
        reference = score.field if isinstance(score, Match) else score
        if (value := _field(judging.outputs | {RESULT: result}, reference)) is None:
            commands = (step for step in judge.steps if step.phase == reference.phase and not step.agent)
            if any(step.failure and step.failure.kind in _RAN_AWAY for step in commands) and self._is_yes_or_no:
                return False, None  # The work made its tests hang, or use up the machine.
            return None, f"Ungraded. Nothing returned {reference}."
        return await self._match(score, value, at) if isinstance(score, Match) else (value, None)

    async def _match(self, match: Match, value: object, at: Address) -> tuple[bool | None, str | None]:
        try:
            grade = await scoring.grade(value, match, self._workflow, self._row)
        except Undecided as error:
            return None, f"Ungraded. {error}"
        if grade == "unreadable" and not at.subject:
            self._unreadable.append(scoring.note(value))
        elif grade == "unreadable" and (step := self._writer.run.step(at.subject)) and step.agent:
            self._unreadable.append(scoring.note(value, step.member_name))
        return grade == "right", None

    async def _also_score(self, runner: PhaseRunner, own_score: ScoreValue) -> dict[str, ScoreValue]:
        """Score the single steps that `also_score` names. `own_score` is that of the trial's result."""
        score, delivered = self._workflow.score, {output.id for output in self._result(runner.state)}

        async def grade(step: StepRecord, field: str) -> tuple[str, ScoreValue]:
            at = self._at.model_copy(update={"subject": step.id})
            if not self._arm.judge.phases:
                value = step.fields.get(field)
                return step.id, (await self._match(score, value, at))[0] if isinstance(score, Match) else value
            if step.id in delivered and len(delivered) == 1:
                return step.id, own_score
            judged, _ = await self._grade(runner.state, [step], at)
            return step.id, judged

        fields = {reference.phase: reference.field for reference in self._workflow.also_score}
        steps = [step for step in runner.steps if step.phase in fields and step.status == "ok"]
        return dict(await together(grade(step, fields[step.phase]) for step in steps))


def _field(outputs: Mapping[str, Sequence[StepOutput]], reference: Reference) -> Any:
    return next((output.fields.get(reference.field) for output in outputs.get(reference.phase, ())), None)


def _merged(outputs: Sequence[StepOutput]) -> tuple[dict[str, str], dict[str, Any]]:
    """The files and fields to deliver. If there are several members, each one's work goes under its own letter."""
    if len(outputs) == 1:
        return outputs[0].files, outputs[0].fields
    labelled = {label(index): output for index, output in enumerate(outputs)}
    files = {f"{label}/{name}": path for label, output in labelled.items() for name, path in output.files.items()}
    return files, {label: output.fields for label, output in labelled.items() if output.fields}
