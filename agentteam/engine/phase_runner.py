"""Runs a list of phases. A resumed run plans the same steps again from the top, and finds the finished ones stored."""

import asyncio
import json
from collections import Counter, defaultdict
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from agentteam import inputs
from agentteam.core.errors import Rejected
from agentteam.core.model import Address, Failure, Member, StepOutput
from agentteam.core.seeds import digest
from agentteam.core.text import one_line, plural
from agentteam.engine import broker, steps
from agentteam.engine.limits import Paused
from agentteam.engine.step_runner import StepRunner, step_folder
from agentteam.language.phases.sandboxed import ITEM_FILE, SandboxedPhase
from agentteam.language.pipeline import Phase, PhaseContext, Pipeline, Repeat, TeamRequest, flatten
from agentteam.language.state import Decision, Decisions, Task, TrialState, meets
from agentteam.language.values import Condition
from agentteam.store.records import TRANSIENT, Stage, StepRecord

T = TypeVar("T")


class PhaseFailed(Exception):
    """Too few of a phase's steps succeeded, and the trial can't go on."""


class PhaseLost(PhaseFailed):
    """A step in an experiment failed through no fault of its agent, so the trial gets no score."""


class PhaseRunner:
    def __init__(
        self, step_runner: StepRunner, pipeline: Pipeline, state: TrialState, at: Address, stage: Stage
    ) -> None:
        self.state = state
        self.steps: list[StepRecord] = []
        self.notes: dict[object, str] = {}  # by what each is about, so that a later note replaces an earlier one
        self.out_of_rounds = False
        self._step_runner, self._pipeline, self._at, self._stage = step_runner, pipeline, at, stage
        self._writer = step_runner.writer
        self._memory: defaultdict[str, list[Any]] = defaultdict(list)

    async def run(self) -> None:
        """Run every phase. Raises PhaseFailed or Paused, and leaves the latest values in `state` either way."""
        phases = [phase for phase, _ in flatten(self._pipeline.phases)]
        self.state.off |= {phase.name for phase in phases if phase.is_off(self._pipeline, self._values())}
        for block in self._pipeline.phases:
            await (self._repeat(block) if isinstance(block, Repeat) else self._phase(block, 1))

    async def _repeat(self, block: Repeat) -> None:
        if self.state.unmet(block.when):
            self.state.skipped |= {phase.name for phase in block.phases}
            return
        for number in range(1, block.repeat.max + 1):
            for phase in block.phases:
                await self._phase(phase, number)
            stops = [condition for condition in block.stop_if if condition.phase not in self.state.off]
            if stops and not self.state.unmet(stops):
                self.out_of_rounds = True
                self.notes[id(block)] = f"Stopped after round {number}: {' and '.join(map(str, stops))} held."
                return
            open_conditions = self.state.unmet(block.until)
            if block.until and not open_conditions and number >= block.repeat.min:
                return
            if open_conditions and number == block.repeat.max:
                self.out_of_rounds = True
                missed = " and ".join(map(str, open_conditions))
                stopped = f"Stopped at the limit of {plural(number, 'round')}: {missed} did not hold."
                why = _objections(open_conditions, self.state, self._writer.run.folder)
                self.notes[id(block)] = "\n  ".join((stopped, *why))

    async def _phase(self, phase: Phase, number: int) -> None:
        state, context = self.state, self._context(phase, number)
        if phase.is_off(self._pipeline, context.values):
            state.off.add(phase.name)
            return
        state.off.discard(phase.name)  # An edit may have filled the input that holds the phase's command.
        plan = None if state.unmet(phase.when) else await phase.plan(context)
        if isinstance(plan, Decision | Decisions):
            records: list[StepRecord] | None = self._take_decisions(phase, context, plan)
        else:
            records = None if plan is None else await self._run_tasks(phase, context, plan)
        if records is None:
            state.skipped.add(phase.name)
            return
        self.steps += records
        self._check_enough(phase, number, records)
        good = [record for record in records if record.status == "ok"]
        state.take(phase.name, good, len(records), several=phase.most_steps(self._pipeline) > 1)

    def _take_decisions(self, phase: Phase, context: PhaseContext, plan: Decision | Decisions) -> list[StepRecord]:
        decisions = plan.each if isinstance(plan, Decisions) else [plan]
        places = (context.at.model_copy(update={"member": index}) for index in range(len(decisions)))
        records = list(map(partial(self._decide, phase), places, decisions))
        self.notes[phase.name] = "\n  ".join(filter(None, (decision.note for decision in decisions)))
        return records

    async def _run_tasks(self, phase: Phase, context: PhaseContext, tasks: Sequence[Task]) -> list[StepRecord] | None:
        """Returns None if the phase's `where` leaves no edit to work on."""
        assert isinstance(phase, SandboxedPhase), "only its keys say what a task reads and hands back"
        if (about := steps.focuses(phase, context)) is None:
            return None
        planned = list(steps.build(phase, context, tasks, about))
        self.state.items[phase.name] = Counter(it.focus.source[0] for it in planned if it.focus.source)
        ended = await together(self._step_runner.run(self._pending(phase, it), it.step, phase) for it in planned)
        self.state.spared[phase.name] = steps.spared(about, planned) if phase.alters_copy else set()
        return [self._with_focus(phase, record, it.focus) for record, it in zip(ended, planned, strict=True)]

    def _values(self) -> dict[str, Any]:
        texts = {name: version.text for name, version in self.state.inputs.items()}
        return {**self.state.columns, **self._pipeline.settings, **dict.fromkeys(self._pipeline.inputs), **texts}

    def _context(self, phase: Phase, number: int) -> PhaseContext:
        pipeline, state, root = self._pipeline, self.state, self._writer.run.folder
        at = self._at.model_copy(update={"phase": phase.name, "round": number})
        return PhaseContext(
            pipeline,
            state,
            at,
            self._writer.record.seed,
            values=self._values(),
            memory=self._memory[phase.name],
            root=root,
            recorded=partial(self._recorded, at),
            broker=partial(self._brokered_team, phase.name),
        )

    def _pending(self, phase: Phase, planned: steps.PlannedStep) -> StepRecord:
        task = planned.task
        return self._record(
            phase,
            planned.at,
            planned.basis,
            agent=task.member and task.member.agent,
            model=task.member and self._step_runner.config.agent(task.member).model,
            seat=task.seat,
            persona=task.persona,
            inbox=planned.authors,
        )

    def _with_focus(self, phase: SandboxedPhase, record: StepRecord, focus: steps.Focus) -> StepRecord:
        """Note which edit or record a `for_each` step was about, so that later readers of its work can tell."""
        if phase.for_each and focus.edits and not phase.edits:
            self.state.subjects[record.id] = focus.edits[0]
        if not focus.item:
            return record
        return record.model_copy(update={"files": record.files | self._write(record, {ITEM_FILE: focus.item})})

    def _decide(self, phase: Phase, at: Address, decision: Decision) -> StepRecord:
        planned = self._record(phase, at, decision.basis)
        if decision.error:
            outcome: dict[str, Any] = {"status": "failed", "failure": Failure(kind="contract", message=decision.error)}
        else:
            outcome = {
                "status": "pending" if decision.waiting else "ok",
                "files": {**decision.files, **self._write(planned, decision.texts)},
                "fields": dict(decision.fields),
                "version": decision.version,
                "folder": step_folder(planned) if decision.texts else "",
            }
        record = planned.model_copy(update=outcome)
        self._writer.save_step(record, planned)
        if decision.waiting:
            # Withdraw the trial's earlier questions. Under `also_score`, several questions may be open at once.
            if not at.subject:
                self._writer.supersede(at, (self._stage,), {step.id for step in (*self.steps, record)})
            raise Paused
        if decision.refuses:
            self.state.refused.add(decision.refuses)
        return record

    def _write(self, record: StepRecord, texts: Mapping[str, str]) -> dict[str, str]:
        paths = {name: f"{step_folder(record)}/{name}" for name in texts}
        for name, path in paths.items():
            inputs.remove(self._writer.run.folder / path)
            inputs.place(texts[name], self._writer.run.folder / path)
        return paths

    def _record(self, phase: Phase, at: Address, basis: object, **more: Any) -> StepRecord:
        step_id, sequence = self._step_id(at, basis), len(self.steps)
        return StepRecord(id=step_id, **dict(at), stage=self._stage, sequence=sequence, verb=phase.verb, **more)

    def _step_id(self, at: Address, basis: object) -> str:
        """A hash of the step's address and of what it sees, so that a step whose input has changed runs again."""
        return digest(at.key(), self._writer.record.gradings if self._stage == "judge" else 0, basis)[:16]

    def _recorded(self, at: Address, basis: object, index: int) -> StepRecord | None:
        record = self._writer.run.step(self._step_id(at.model_copy(update={"member": index}), basis))
        return record if record and record.status == "ok" else None

    def _check_enough(self, phase: Phase, number: int, records: Sequence[StepRecord]) -> None:
        """Raise PhaseFailed if the trial can't do without the steps that failed. Otherwise just note them."""
        good = sum(record.status == "ok" for record in records)
        if good == len(records):
            return
        where = phase.name + (f", round {number}" if number > 1 else "")
        count = f"{good} of {len(records)} members succeeded. " if len(records) > 1 else ""
        causes = (
            f"{record.member_name or 'It'} failed: {one_line(record.failure.message, 400)}"
            for record in records
            if record.failure
        )
        account = f"{where}: {count}{' '.join(dict.fromkeys(causes))}"
        lost = any(record.failure and record.failure.kind in TRANSIENT for record in records)
        if lost and self._writer.run.workflow.experiment:
            raise PhaseLost(account)
        if good < phase.needed(len(records)):
            raise PhaseFailed(account)
        self.notes[phase.name, number] = account

    def _brokered_team(
        self, name: str, request: TeamRequest, wanted: tuple[str, ...]
    ) -> tuple[Sequence[Member], Sequence[str]]:
        """Ask the broker for a team. Phases that make the same request share one team."""
        calls, personas = self._pipeline.calls_and_personas(request)
        key = digest(self._at.key(), self._stage, request.key())
        database, config = self._writer.run.database, self._step_runner.config
        try:
            team = self._writer.chosen_team(
                key, lambda: broker.choose(database, config, request, calls=calls, personas=personas)
            )
        except Rejected as error:
            raise PhaseFailed(f"{name}: {error}") from None
        self.notes[key] = team.explanation
        return team.members, team.personas if wanted == personas else ()


async def together(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but a pause lets the other jobs finish first, and any other exception cancels them."""

    async def patient(job: Coroutine[Any, Any, T]) -> list[T]:
        """The job's result in a list, which is empty if the job was paused."""
        try:
            return [await job]
        except Paused:
            return []

    if len(waiting := list(jobs)) == 1:
        return [await waiting[0]]
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(patient(job)) for job in waiting]
    if not all(task.result() for task in tasks):
        raise Paused
    return [task.result()[0] for task in tasks]


_MOST_NAMED = 5
_WIDTH = 400  # the most characters that are shown of one step's reasons
_READ_BYTES = 20_000


def _objections(unmet: Sequence[Condition], state: TrialState, root: Path) -> Iterator[str]:
    """Explain why a loop's `until` didn't hold, with a line for each step that gave the wrong value."""
    for condition in unmet:
        if not (outputs := state.current(condition.phase)):
            yield f"{condition.phase} {'was skipped' if condition.phase in state.skipped else 'gave no result'}."
        against = [output for output in outputs if meets(output, condition) == condition.negated]
        for output in against[:_MOST_NAMED]:
            who = f"{output.member_name} in {condition.phase}" if output.member_name else condition.phase
            said = f"{who} gave {condition.field}: {json.dumps(output.field(condition.field))}."
            yield f"{said} {_reasons(output, root)}".strip()
        if len(against) > _MOST_NAMED:
            yield f"So did {len(against) - _MOST_NAMED:,} more."


def _reasons(output: StepOutput, root: Path) -> str:
    """A step's reasons: its text and list fields, or else the start of its first text file. For a command, the end."""
    told = {name: value for name, value in output.fields.items() if value and isinstance(value, str | list)}
    if told:
        texts = (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in told.values())
        return one_line("; ".join(f"{name}: {text}" for name, text in zip(told, texts, strict=True)), _WIDTH)
    for name, path in output.files.items():
        if name.endswith((".md", ".txt")):
            with (root / path).open("rb") as file:
                file.seek(0 if output.member_name else max(0, (root / path).stat().st_size - _WIDTH + 1))
                if text := one_line(file.read(_READ_BYTES).decode(errors="replace"), _WIDTH):
                    return f"{name}: {text}"
    return ""
