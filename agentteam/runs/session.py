"""A run in this process's hands: first planned, which spends nothing, then carried out."""

import contextlib
import secrets
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from agentteam import config as configuration
from agentteam import inputs
from agentteam.config import Config
from agentteam.engine.runner import Runner
from agentteam.engine.step_runner import StepRunner
from agentteam.errors import UsageError
from agentteam.executors.executor import Executor, open_executor
from agentteam.executors.local import Preflight
from agentteam.runs import disk, regrading
from agentteam.runs.plan import Plan, check_program, check_requests, preflight
from agentteam.runs.request import RunRequest, freeze_files, frozen_rows, interpret
from agentteam.store import RunReader, Store
from agentteam.store.reader import ROWS_FILE, SCRATCH
from agentteam.store.records import Options, Row, RunRecord, RunStatus, TrialRecord
from agentteam.store.writer import RunWriter
from agentteam.text import one_line
from agentteam.workflow import calls
from agentteam.workflow.resolved import ResolvedWorkflow

MAX_TRIALS = 1_000_000


@dataclass(frozen=True)
class Session:
    plan: Plan
    writer: RunWriter
    executor: Executor
    commit: Callable[[], None]  # writes the plan into the store

    def begin(self) -> None:
        """From here on the run is listed as running."""
        with disk.explained(self.writer.run.folder):
            self.commit()
            inputs.remove(self.writer.run.folder / SCRATCH)  # what a killed coordinator left
            (self.writer.run.folder / SCRATCH).mkdir()
            self.writer.begin(options=self.plan.record.options, sandbox=self.plan.record.sandbox)

    async def carry_out(self) -> None:
        """Cancelling it ends every agent, and leaves the run `interrupted`."""
        step_runner = StepRunner(self.writer, self.executor, self.plan.config)
        try:
            await Runner(step_runner).run()
        except ExceptionGroup as group:
            if (fault := disk.fault(group)) is None:
                raise
            step_runner.limits.pause(f"Can't write to {self.writer.run.folder}: {fault}. Free some space.")
        finally:
            # If even this can't be written, the freed lock tells readers that the run was interrupted.
            with contextlib.suppress(OSError, sqlite3.OperationalError):
                inputs.remove(self.writer.run.folder / SCRATCH)
                self.writer.release_unfinished()
                status = _status(self.writer.run, paused=bool(step_runner.limits.reason))
                reason = step_runner.limits.reason if status == "paused" else ""
                self.writer.update(status=status, reason=reason, ended_at=time.time())


@asynccontextmanager
async def start(request: RunRequest) -> AsyncIterator[Session]:
    """A new run. If it is never begun, nothing of it stays."""
    config = configuration.load()
    workflow, source = interpret(request, config)
    async with _executor(config, request.options, request.rehearse, workflow) as executor:
        found = await preflight(executor, workflow)
        with Store() as store, _reserved(store) as writer:
            check_requests(store, config, workflow)
            seed = secrets.randbelow(2**31) if request.seed is None else request.seed
            with disk.explained(writer.run.folder):
                workflow = freeze_files(workflow, writer.run.folder)
                ids, title = _write_rows(
                    frozen_rows(request, workflow, source, seed, writer.run.folder), writer.run.folder
                )
            if len(ids) * workflow.repeats * len(workflow.arms) > MAX_TRIALS:
                raise UsageError(f"A run holds at most {MAX_TRIALS:,} trials. Lower --sample or --repeats.")
            # Workers differ, and get no work until the user has agreed to the plan.
            if request.program and not request.options.scheduler:
                await check_program(executor, writer.run, request.program)
            record = RunRecord(
                id=writer.run.id,
                workflow=workflow.name,
                title=Path(source.location).name if source else title,
                seed=seed,
                rehearsal=request.rehearse,
                command=request.command,
                delivery=dict(request.delivery),
                options=request.options,
                sandbox=found.sandbox,
                versions={name: ready.version for name, ready in found.ready.items() if ready.version},
                logins=tuple(dict.fromkeys(it.agent for it in workflow.members() if found.ready[str(it)].login)),
                created_at=time.time(),
                resumed_at=time.time(),
            )
            worst, paid = (calls.per_row(workflow, free) * len(ids) for free in ((), found.free))
            plan = Plan(record, workflow, len(ids), worst, paid.first, found, config)
            yield Session(plan, writer, executor, lambda: writer.register(record, workflow, _trials(workflow, ids)))


@asynccontextmanager
async def resume(prefix: str | None, changes: Mapping[str, Any], *, retry_failed: bool) -> AsyncIterator[Session]:
    """A stored run. `changes` are to its options."""
    async with _reopened(prefix, changes) as (writer, record, config, executor):
        found = await preflight(executor, writer.run.workflow)
        plan = Plan(_on(record, found), writer.run.workflow, len(_row_ids(writer.run)), None, 0, found, config)
        yield Session(plan, writer, executor, writer.release_failures if retry_failed else lambda: None)


@asynccontextmanager
async def regrade(
    prefix: str | None, changes: Mapping[str, Any], request: regrading.RegradeRequest
) -> AsyncIterator[Session]:
    """A finished run, with every trial to be walked again under other judges."""
    async with _reopened(prefix, changes) as (writer, record, config, executor):
        workflow, ids = regrading.revise(writer.run, request, config), _row_ids(writer.run)
        judges = regrading.judges_only(workflow)
        found = await preflight(executor, judges)
        record = _on(record, found).model_copy(update={"gradings": record.gradings + 1})
        worst, paid = (calls.grading_per_row(workflow, free) * len(ids) for free in ((), found.free))
        plan = Plan(record, judges, len(ids), worst, paid.first, found, config)
        yield Session(plan, writer, executor, lambda: writer.register(record, workflow, _trials(workflow, ids)))


@asynccontextmanager
async def _reopened(
    prefix: str | None, changes: Mapping[str, Any]
) -> AsyncIterator[tuple[RunWriter, RunRecord, Config, Executor]]:
    """Agents are configured as they are now, which is how a bad key gets mended."""
    with Store() as store, RunWriter(store.find(prefix)) as writer:
        record = writer.record.model_copy(update={"options": writer.record.options.model_copy(update=changes)})
        config = configuration.load().kept_on_logins(record.logins)
        async with _executor(config, record.options, record.rehearsal, writer.run.workflow) as executor:
            yield writer, record, config, executor


def _on(record: RunRecord, executor: Preflight) -> RunRecord:
    return record if record.sandbox == "none" else record.model_copy(update={"sandbox": executor.sandbox})


def _row_ids(run: RunReader) -> list[str]:
    return list(dict.fromkeys(trial.row for trial in run.trials()))


def delete(run: RunReader) -> None:
    """Raises UsageError if the run is live."""
    run.folder.mkdir(exist_ok=True)  # someone may have removed it by hand
    with RunWriter(run) as writer:
        writer.erase()
        inputs.remove(run.folder)


def _executor(
    config: Config, options: Options, rehearsal: bool, workflow: ResolvedWorkflow
) -> AbstractAsyncContextManager[Executor]:
    source = workflow.dataset.source
    return open_executor(
        config, options, rehearsal=rehearsal, hidden=[Path(source)] if source and "://" not in source else []
    )


@contextlib.contextmanager
def _reserved(store: Store) -> Iterator[RunWriter]:
    with disk.explained(store.folder):
        run = store.reserve()
    with RunWriter(run) as writer:
        try:
            yield writer
        finally:
            if not writer.registered:
                inputs.remove(run.folder)


def _write_rows(rows: Iterator[Row], root: Path) -> tuple[list[str], str]:
    """Gives their ids, and a title from the last one's text."""
    ids, title = [], ""
    with (root / ROWS_FILE).open("w", encoding="utf-8") as file:
        for row in rows:
            file.write(row.model_dump_json(exclude_defaults=True) + "\n")
            ids.append(row.id)
            title = next((version.text for version in row.inputs.values() if version.text), "")
    return ids, one_line(title, 100)


def _trials(workflow: ResolvedWorkflow, ids: list[str]) -> Iterator[TrialRecord]:
    for position, (row, repetition, arm) in enumerate(product(ids, range(1, workflow.repeats + 1), workflow.arms)):
        yield TrialRecord(row=row, arm=arm, repetition=repetition, position=position)


def _status(run: RunReader, *, paused: bool) -> RunStatus:
    trials = run.trials()
    if any(trial.status == "pending" for trial in trials):
        return "paused" if paused else "interrupted"
    if any(trial.error for trial in trials):
        return "failed"
    return "unmet" if not run.workflow.experiment and any(trial.status == "unmet" for trial in trials) else "done"
