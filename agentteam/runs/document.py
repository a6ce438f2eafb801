"""A run as `--json` and the Python API give it. Paths are absolute."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from agentteam import inputs
from agentteam.core.errors import UsageError
from agentteam.core.model import FailureKind, Frozen, Tokens
from agentteam.experiments import analysis
from agentteam.language.phases.sandboxed import SandboxedPhase
from agentteam.store import RunReader
from agentteam.store.records import RunStatus, ScoreValue, Stage, StepRecord, TrialRecord


class RunStep(Frozen):
    id: str
    stage: Stage
    phase: str
    round: int
    agent: str | None
    model: str | None
    served_model: str | None
    persona: str | None
    status: str
    error: str | None
    error_kind: FailureKind | None
    attempts: int
    inbox: dict[str, str]
    item: Any
    files: dict[str, Path]
    fields: dict[str, Any]
    changed: bool | None
    score: ScoreValue
    tokens: Tokens | None
    cost_usd: float | None
    estimated_cost_usd: float
    seconds: float
    refused_hosts: tuple[str, ...]
    searched: bool
    folder: Path | None


class RunResult(Frozen):
    files: dict[str, Path]
    fields: dict[str, Any]


class RunTrial(Frozen):
    row: str
    arm: str
    repetition: int
    status: str
    error: str | None
    score: ScoreValue
    notes: tuple[str, ...]
    inputs: dict[str, str | Path]
    result: RunResult
    steps: tuple[RunStep, ...]


class Run(Frozen):
    run: str
    workflow: str
    status: RunStatus
    reason: str | None
    seed: int
    rehearsal: bool
    sandbox: str
    versions: dict[str, str]
    folder: Path
    calls: int
    cost_usd: float | None
    known_cost_usd: float
    estimated_cost_usd: float
    arms: dict[str, dict[str, Any]]
    comparisons: tuple[dict[str, Any], ...]
    trials: tuple[RunTrial, ...] = ()


def build(run: RunReader) -> Run:
    return _head(run).model_copy(update={"trials": tuple(_trials(run))})


def stream(run: RunReader, only_row: str | None = None) -> Iterator[str]:
    """Yield the JSON text a trial at a time, so that a large run is never in memory as a whole."""
    yield json.dumps(_head(run).model_dump(mode="json", exclude={"trials"})).removesuffix("}") + ', "trials": ['
    for index, trial in enumerate(_trials(run, only_row)):
        yield ("," if index else "") + "\n" + json.dumps(trial.model_dump(mode="json"))
    yield "\n]}\n"


def _head(run: RunReader) -> Run:
    record = run.record()
    analysed = analysis.to_json(analysis.analyse(run))
    return Run(
        run=run.id,
        workflow=record.workflow,
        status=record.status,
        reason=record.reason or None,
        seed=record.seed,
        rehearsal=record.rehearsal,
        sandbox=record.sandbox,
        versions=record.versions,
        folder=run.folder,
        calls=record.calls,
        cost_usd=record.cost_usd,
        known_cost_usd=record.known_cost_usd,
        estimated_cost_usd=record.estimated_cost_usd,
        arms=analysed["arms"],
        comparisons=analysed["comparisons"],
    )


def _trials(run: RunReader, only_row: str | None = None) -> Iterator[RunTrial]:
    live = run.record().status == "running"
    rows, row, given = _inputs(run), "", dict[str, str | Path]()
    for trial in run.trials(only_row):
        if trial.row != row:  # trials and rows are stored in the same order
            row, given = next((each for each in rows if each[0] == trial.row), (trial.row, {}))
        steps = run.steps(trial)
        yield RunTrial(
            row=trial.row,
            arm=trial.arm,
            repetition=trial.repetition,
            status=_status(trial.status, live),
            error=trial.error,
            score=trial.score,
            notes=trial.notes,
            inputs=given,
            result=RunResult(files=_absolute(run, trial.files), fields=trial.fields),
            steps=tuple(_step(run, trial, step, item_of(run, step, steps), live) for step in steps),
        )


def _inputs(run: RunReader) -> Iterator[tuple[str, dict[str, str | Path]]]:
    with suppress(UsageError):  # the rest of a damaged run can still be read
        for row in run.rows():
            given = row.inputs.items()
            yield row.id, {name: run.folder / it.path if it.folder else it.text or "" for name, it in given}


def item_of(run: RunReader, step: StepRecord, steps: Sequence[StepRecord]) -> Any:
    """Return the record of a list that a `for_each` step had, or None. `steps` are those of its trial."""
    if step.is_decision:  # a tally of one record's steps has the record of its winner
        winner = next((each for each in steps if each.id == step.fields.get("winner")), None)
        return winner and item_of(run, winner, steps)
    for place, source_id in step.inbox.items():
        listing, _, number = place.rpartition("/")
        source = next((each for each in steps if each.id == source_id), None) if number.isdigit() else None
        if source and (field := _listed_field(run, step)):
            # The records of all the members who made a list are numbered as one list.
            makers = (each for each in steps if (each.phase, each.round, each.status) == (listing, source.round, "ok"))
            records = [record for maker in makers for record in maker.fields.get(field, ())]
            return next(iter(records[int(number) - 1 :]), None)
    return None


def _listed_field(run: RunReader, step: StepRecord) -> str | None:
    arm = run.workflow.arms.get(step.arm)
    pipeline = run.workflow.prepare if arm is None else arm.judge if step.stage == "judge" else arm.method
    phase = pipeline.phase(step.phase)
    return phase.for_each.field if isinstance(phase, SandboxedPhase) and phase.for_each else None


def _step(run: RunReader, trial: TrialRecord, step: StepRecord, item: Any, live: bool) -> RunStep:
    return RunStep(
        id=step.id,
        stage=step.stage,
        phase=step.phase,
        round=step.round,
        agent=step.agent,
        model=step.model,
        served_model=step.served_model,
        persona=step.persona,
        status=_status(step.status, live),
        error=step.failure.message if step.failure else None,
        error_kind=step.failure.kind if step.failure else None,
        attempts=step.attempts,
        inbox=step.inbox,
        item=item,
        files=_absolute(run, stored_files(step)),
        fields=step.fields,
        changed=step.changed,
        score=trial.also_scores.get(step.id),
        tokens=step.tokens,
        cost_usd=step.cost_usd,
        estimated_cost_usd=step.estimated_cost_usd,
        seconds=round(step.seconds, 3),
        refused_hosts=step.refused_hosts,
        searched=step.searched,
        folder=run.folder / step.folder if step.folder else None,
    )


def _status(stored: str, live: bool) -> str:
    """A step or a trial that was at work when its process died is pending again."""
    return ("running" if live else "pending") if stored in ("running", "waiting") else stored


def stored_files(step: StepRecord) -> dict[str, str]:
    """Return what the step wrote and what it edited, by name, as paths relative to the run's folder."""
    return step.files | (inputs.delivered(step.version) if step.version else {})


def _absolute(run: RunReader, files: Mapping[str, str]) -> dict[str, Path]:
    return {name: run.folder / path for name, path in files.items()}
