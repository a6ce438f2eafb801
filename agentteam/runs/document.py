"""A run as `--json` and the Python API give it. Paths are absolute."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from agentteam import inputs
from agentteam.core.model import FailureKind, Frozen, Tokens
from agentteam.experiments import analysis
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


def stream(run: RunReader) -> Iterator[str]:
    """The JSON text, a trial at a time, so that a large run never stands in memory whole."""
    yield json.dumps(_head(run).model_dump(mode="json", exclude={"trials"})).removesuffix("}") + ', "trials": ['
    for index, trial in enumerate(_trials(run)):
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


def _trials(run: RunReader) -> Iterator[RunTrial]:
    live = run.record().status == "running"
    for trial in run.trials():
        yield RunTrial(
            row=trial.row,
            arm=trial.arm,
            repetition=trial.repetition,
            status=_status(trial.status, live),
            error=trial.error,
            score=trial.score,
            notes=trial.notes,
            result=RunResult(files=_absolute(run, trial.files), fields=trial.fields),
            steps=tuple(_step(run, trial, step, live) for step in run.steps(trial)),
        )


def _step(run: RunReader, trial: TrialRecord, step: StepRecord, live: bool) -> RunStep:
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
    return ("running" if live else "pending") if stored in ("running", "waiting") else stored


def stored_files(step: StepRecord) -> dict[str, str]:
    """What the step wrote and what it edited: names, and paths relative to the run's folder."""
    return step.files | (inputs.delivered(step.version) if step.version else {})


def _absolute(run: RunReader, files: Mapping[str, str]) -> dict[str, Path]:
    return {name: run.folder / path for name, path in files.items()}
