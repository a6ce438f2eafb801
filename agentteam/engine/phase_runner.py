"""Walking a list of phases. Resume is replay: the same walk meets the same steps, and finds them recorded."""

import asyncio
from collections.abc import Coroutine, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from agentteam import inputs
from agentteam.draws import digest, shuffled
from agentteam.engine import broker, inbox, tally
from agentteam.engine.assignment import Assignment, assign
from agentteam.engine.inbox import TrialState
from agentteam.engine.limits import Paused
from agentteam.engine.step_runner import StepRunner, step_folder
from agentteam.errors import Rejected
from agentteam.model import Address, Contract, Failure, Member, Step, WorkingCopy
from agentteam.store.records import Stage, StepRecord
from agentteam.text import one_line, plural
from agentteam.workflow import template
from agentteam.workflow.resolved import STANDINGS_FILE, Pipeline
from agentteam.workflow.schema import Phase, Repeat, TeamRequest, flatten
from agentteam.workflow.values import Condition

T = TypeVar("T")


class PhaseFailed(Exception):
    """A phase fell short, and the trial can't go on."""


class PhaseRunner:
    def __init__(
        self, step_runner: StepRunner, pipeline: Pipeline, state: TrialState, at: Address, stage: Stage
    ) -> None:
        self.state = state
        self.steps: list[StepRecord] = []
        self.notes: dict[object, str] = {}
        self.unmet = False
        self._step_runner, self._pipeline, self._at, self._stage = step_runner, pipeline, at, stage
        self._writer, self._seed = step_runner.writer, step_runner.writer.record.seed
        self._earlier: dict[str, tuple[str, ...]] = {}  # the fingerprints that each edited input has had
        self._polls: dict[str, list[tally.VotingRound]] = {}
        self._absent: dict[str, int] = {}

    async def run(self) -> None:
        """Raises Failed or Paused. The state holds the latest values either way."""
        for block in self._pipeline.phases:
            await (self._repeat(block) if isinstance(block, Repeat) else self._phase(block, 1))

    async def _repeat(self, block: Repeat) -> None:
        for number in range(1, block.repeat.max + 1):
            ran = {phase.name for phase in block.phases if await self._phase(phase, number)}
            open_conditions = [each for each in block.until if each.phase in ran and not self._holds(each)]
            if block.until and not open_conditions and number >= block.repeat.min:
                return
            if open_conditions and number == block.repeat.max:
                self.unmet = True
                missed = " and ".join(map(str, open_conditions))
                self.notes[id(block)] = f"Stopped at the limit of {plural(number, 'round')}: {missed} did not hold."

    def _holds(self, condition: Condition) -> bool:
        values = [output.fields.get(condition.field) for output in self.state.outputs.get(condition.phase, ())]
        least = condition.at_least
        return bool(values) and all(
            value is not None and (value if least is None else value >= least) for value in values
        )

    async def _phase(self, phase: Phase, number: int) -> bool:
        """Says whether the phase ran, or was skipped."""
        at = self._at.model_copy(update={"phase": phase.name, "round": number})
        if self._pipeline.skips(phase) or (phase.verb == "run" and not self._command(phase).strip()):
            return False
        if phase.tally:
            steps = [self._tally(phase, at)]
        else:
            planned = [self._plan(phase, at, assignment) for assignment in self._assignments(phase, at)]
            steps = await together(self._step_runner.run(*each, phase) for each in planned if each)
        self.steps += steps
        self._take(phase, number, steps)
        return True

    def _take(self, phase: Phase, number: int, steps: Sequence[StepRecord]) -> None:
        good = [step for step in steps if step.status == "ok"]
        if len(good) < len(steps):
            where = phase.name + (f", round {number}" if number > 1 else "")
            count = f"{len(good)} of {len(steps)} members succeeded. " if len(steps) > 1 else ""
            causes = (
                f"{step.member_name or 'It'} failed: {one_line(step.failure.message, 400)}"
                for step in steps
                if step.failure
            )
            account = f"{where}: {count}{' '.join(dict.fromkeys(causes))}"
            if len(good) < min(phase.need or len(steps), len(steps)):
                raise PhaseFailed(account)
            self.notes[phase.name, number] = account
        self.state.outputs[phase.name], self._absent[phase.name] = good, len(steps) - len(good)
        for version in (step.version for step in good if step.version):
            before = self.state.inputs[version.name]
            self._earlier[version.name] = (*self._earlier.get(version.name, ()), before.fingerprint)
            self.state.inputs[version.name] = version

    def _assignments(self, phase: Phase, at: Address) -> list[Assignment]:
        if phase.verb == "run":
            return [Assignment()]
        team, bound = self._chosen_team(phase, phase.ask) if isinstance(phase.ask, TeamRequest) else (phase.ask, ())
        return assign(phase, team, self._seed, at, bound)

    def _chosen_team(self, phase: Phase, request: TeamRequest) -> tuple[Sequence[Member], Sequence[str]]:
        """Phases that make the same request share one team."""
        calls, deck = calls_and_personas(self._pipeline, request)
        key = digest(self._at.key(), self._stage, request.key())
        database, config = self._writer.run.database, self._step_runner.config
        try:
            chosen_team = self._writer.chosen_team(
                key, lambda: broker.choose(database, config, request, calls=calls, personas=deck)
            )
        except Rejected as error:
            raise PhaseFailed(f"{phase.name}: {error}") from None
        self.notes[key] = chosen_team.explanation
        return chosen_team.members, chosen_team.personas if phase.personas == deck else ()

    def _values(self) -> dict[str, Any]:
        texts = {name: version.text for name, version in self.state.inputs.items()}
        return {**self.state.columns, **self._pipeline.settings, **dict.fromkeys(self._pipeline.inputs), **texts}

    def _command(self, phase: Phase) -> str:
        return template.render(phase.run, self._values()) if template.whole_name(phase.run) else phase.run

    def _plan(self, phase: Phase, at: Address, assignment: Assignment) -> tuple[StepRecord, Step] | None:
        at = at.model_copy(update={"member": assignment.index})
        reading = inbox.fill(phase, self._pipeline, self.state, self._seed, at, assignment.seat)
        votes, outputs = "ballot" in phase.returns.values(), self.state.outputs
        unopposed = phase.hide_own and next((len(outputs[it]) for it in phase.reads if it in outputs), 0) == 1
        if votes and (unopposed or not reading.candidates):
            return None  # nobody else's work to vote on, or a lone proposal, which wins whoever else fails
        values = self._values()
        parts = (
            self._pipeline.personas.get(assignment.persona or "", ""),
            template.render(phase.system, values).strip(),
        )
        version = self.state.inputs.get(phase.edits or phase.works_in or "")
        earlier = self._earlier.get(phase.edits or "", ())
        step = Step(
            member=assignment.member,
            prompt=template.render(phase.prompt, values) if assignment.member else self._command(phase),
            system="\n\n".join(filter(None, parts)),
            inputs=tuple(reading.inputs),
            items=tuple(reading.items),
            works_on=version
            and WorkingCopy(version=version, keep=bool(phase.edits), must_change=phase.must_change, earlier=earlier),
            contract=Contract(writes=phase.writes, returns=phase.returns, labels=(votes and reading.candidates) or ()),
            **{name: getattr(phase, name) for name in ("tools", "effort", "timeout", "silence")},
        )
        content = [each.fingerprint for each in (*reading.inputs, version) if each]
        record = self._record(phase, at, [assignment.seat, step.prompt, step.system, content, reading.authors])
        model = self._step_runner.config.agent(assignment.member).model if assignment.member else None
        who = {
            "agent": assignment.member and assignment.member.agent,
            "seat": assignment.seat,
            "persona": assignment.persona,
            "model": model,
        }
        return record.model_copy(update=who | {"inbox": reading.authors}), step

    def _record(self, phase: Phase, at: Address, sees: object) -> StepRecord:
        """A step's id is its address and what it sees, so a step that would see something new runs anew."""
        grading = self._writer.record.gradings if self._stage == "judge" else 0
        step_id = digest(at.key(), grading, sees)[:16]
        return StepRecord(id=step_id, **dict(at), stage=self._stage, sequence=len(self.steps), verb=phase.verb)

    def _tally(self, phase: Phase, at: Address) -> StepRecord:
        counted, among = phase.tally, self._pipeline.candidates(phase)
        assert counted and among, "the checker lets no other tally through"
        candidates, voters = (tuple(self.state.outputs.get(name, ())) for name in (among.name, counted.phase))
        poll = tally.VotingRound(candidates, voters, self._absent.get(counted.phase, 0), None)
        polls = self._polls.setdefault(phase.name, [])
        sees = [[step.id for step in (*each.candidates, *each.voters)] for each in (*polls, poll)]
        planned, root = self._record(phase, at, sees), self._writer.run.folder
        order = shuffled(
            [step.id for step in candidates], self._seed, "ties", at.row, at.repetition, at.phase, at.round
        )
        try:
            if not candidates:
                raise Rejected(f"'{among.name}' has yielded nothing to choose from.")
            count = tally.count(phase, [*polls, poll], lambda path: (root / path).read_text("utf-8", "replace"), order)
        except Rejected as error:
            outcome: dict[str, Any] = {"status": "failed", "failure": Failure(kind="contract", message=str(error))}
        else:
            standings = f"{step_folder(planned)}/{STANDINGS_FILE}"
            inputs.remove(root / standings)
            inputs.place(count.standings, root / standings)
            files, fields = count.winner.files | {STANDINGS_FILE: standings}, count.winner.fields | count.fields
            outcome = {"status": "ok", "files": files, "fields": fields, "folder": step_folder(planned)}
            self.notes[phase.name] = count.note
        record = planned.model_copy(update=outcome)
        self._writer.save_step(record, planned)
        polls.append(replace(poll, result=record))
        return record


def calls_and_personas(pipeline: Pipeline, request: TeamRequest) -> tuple[int, tuple[str, ...]]:
    """The most calls that one member of the requested team makes, and the personas to bind to the team."""
    phases = [(phase, rounds) for phase, rounds in flatten(pipeline.phases) if phase.ask == request]
    return sum(rounds for _, rounds in phases), next((phase.personas for phase, _ in phases if phase.personas), ())


async def together(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like gather, but a pause lets the other jobs finish, and any other exception ends them first."""

    async def patient(job: Coroutine[Any, Any, T]) -> list[T]:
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
