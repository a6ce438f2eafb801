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
from agentteam.engine.dispatch import Dispatcher
from agentteam.errors import UsageError
from agentteam.experiment.runner import Runner
from agentteam.runs import disk, regrading
from agentteam.runs.order import Order, freeze_files, frozen_rows, interpret
from agentteam.runs.plan import Plan, check_program, check_requests, survey
from agentteam.steps.site import Survey
from agentteam.steps.workshop import Workshop, open_workshop
from agentteam.store import Store, StoredRun
from agentteam.store.ledger import Ledger
from agentteam.store.records import Options, Row, RunRecord, RunStatus, TrialRecord
from agentteam.store.stored_run import ROWS_FILE, SCRATCH
from agentteam.text import one_line
from agentteam.workflow import calls
from agentteam.workflow.recipe import Recipe

MAX_TRIALS = 1_000_000


@dataclass(frozen=True)
class Session:
    plan: Plan
    ledger: Ledger
    workshop: Workshop
    commit: Callable[[], None]  # writes the plan into the store

    def begin(self) -> None:
        """From here on the run is listed as running."""
        with disk.explained(self.ledger.run.folder):
            self.commit()
            inputs.remove(self.ledger.run.folder / SCRATCH)  # what a killed coordinator left
            (self.ledger.run.folder / SCRATCH).mkdir()
            self.ledger.begin(options=self.plan.record.options, sandbox=self.plan.record.sandbox)

    async def carry_out(self) -> None:
        """Cancelling it ends every agent, and leaves the run `interrupted`."""
        dispatcher = Dispatcher(self.ledger, self.workshop, self.plan.config)
        try:
            await Runner(dispatcher).run()
        except ExceptionGroup as group:
            if (fault := disk.fault(group)) is None:
                raise
            dispatcher.brake.pull(f"Can't write to {self.ledger.run.folder}: {fault}. Free some space.")
        finally:
            # If even this can't be written, the freed lock tells readers that the run was interrupted.
            with contextlib.suppress(OSError, sqlite3.OperationalError):
                inputs.remove(self.ledger.run.folder / SCRATCH)
                self.ledger.release_unfinished()
                status = _status(self.ledger.run, paused=bool(dispatcher.brake.reason))
                reason = dispatcher.brake.reason if status == "paused" else ""
                self.ledger.update(status=status, reason=reason, ended_at=time.time())


@asynccontextmanager
async def start(order: Order) -> AsyncIterator[Session]:
    """A new run. If it is never begun, nothing of it stays."""
    config = configuration.load()
    recipe, source = interpret(order, config)
    async with _workshop(config, order.options, order.rehearse, recipe) as workshop:
        found = await survey(workshop, recipe)
        with Store() as store, _reserved(store) as ledger:
            check_requests(store, config, recipe)
            seed = secrets.randbelow(2**31) if order.seed is None else order.seed
            with disk.explained(ledger.run.folder):
                recipe = freeze_files(recipe, ledger.run.folder)
                ids, title = _write_rows(frozen_rows(order, recipe, source, seed, ledger.run.folder), ledger.run.folder)
            if len(ids) * recipe.repeats * len(recipe.arms) > MAX_TRIALS:
                raise UsageError(f"A run holds at most {MAX_TRIALS:,} trials. Lower --sample or --repeats.")
            # Workers differ, and get no work until the user has agreed to the plan.
            if order.program and not order.options.scheduler:
                await check_program(workshop, ledger.run, order.program)
            record = RunRecord(
                id=ledger.run.id,
                workflow=recipe.name,
                title=Path(source.location).name if source else title,
                seed=seed,
                rehearsal=order.rehearse,
                command=order.command,
                delivery=dict(order.delivery),
                options=order.options,
                sandbox=found.sandbox,
                versions={name: ready.version for name, ready in found.ready.items() if ready.version},
                logins=tuple(dict.fromkeys(it.agent for it in recipe.members() if found.ready[str(it)].login)),
                created_at=time.time(),
                resumed_at=time.time(),
            )
            worst, paid = (calls.per_row(recipe, free) * len(ids) for free in ((), found.free))
            plan = Plan(record, recipe, len(ids), worst, paid.first, found, config)
            yield Session(plan, ledger, workshop, lambda: ledger.register(record, recipe, _trials(recipe, ids)))


@asynccontextmanager
async def resume(prefix: str | None, changes: Mapping[str, Any], *, retry_failed: bool) -> AsyncIterator[Session]:
    """A stored run. `changes` are to its options."""
    async with _reopened(prefix, changes) as (ledger, record, config, workshop):
        found = await survey(workshop, ledger.run.recipe)
        plan = Plan(_on(record, found), ledger.run.recipe, len(_row_ids(ledger.run)), None, 0, found, config)
        yield Session(plan, ledger, workshop, ledger.release_failures if retry_failed else lambda: None)


@asynccontextmanager
async def regrade(prefix: str | None, changes: Mapping[str, Any], wish: regrading.Wish) -> AsyncIterator[Session]:
    """A finished run, with every trial to be walked again under other judges."""
    async with _reopened(prefix, changes) as (ledger, record, config, workshop):
        recipe, ids = regrading.revise(ledger.run, wish, config), _row_ids(ledger.run)
        judges = regrading.judges_only(recipe)
        found = await survey(workshop, judges)
        record = _on(record, found).model_copy(update={"gradings": record.gradings + 1})
        worst, paid = (calls.grading_per_row(recipe, free) * len(ids) for free in ((), found.free))
        plan = Plan(record, judges, len(ids), worst, paid.first, found, config)
        yield Session(plan, ledger, workshop, lambda: ledger.register(record, recipe, _trials(recipe, ids)))


@asynccontextmanager
async def _reopened(
    prefix: str | None, changes: Mapping[str, Any]
) -> AsyncIterator[tuple[Ledger, RunRecord, Config, Workshop]]:
    """Agents are configured as they are now, which is how a bad key gets mended."""
    with Store() as store, Ledger(store.find(prefix)) as ledger:
        record = ledger.record.model_copy(update={"options": ledger.record.options.model_copy(update=changes)})
        config = configuration.load().kept_on_logins(record.logins)
        async with _workshop(config, record.options, record.rehearsal, ledger.run.recipe) as workshop:
            yield ledger, record, config, workshop


def _on(record: RunRecord, site: Survey) -> RunRecord:
    return record if record.sandbox == "none" else record.model_copy(update={"sandbox": site.sandbox})


def _row_ids(run: StoredRun) -> list[str]:
    return list(dict.fromkeys(trial.row for trial in run.trials()))


def delete(run: StoredRun) -> None:
    """Raises UsageError if the run is live."""
    run.folder.mkdir(exist_ok=True)  # someone may have removed it by hand
    with Ledger(run) as ledger:
        ledger.erase()
        inputs.remove(run.folder)


def _workshop(
    config: Config, options: Options, rehearsal: bool, recipe: Recipe
) -> AbstractAsyncContextManager[Workshop]:
    source = recipe.dataset.source
    return open_workshop(
        config, options, rehearsal=rehearsal, hidden=[Path(source)] if source and "://" not in source else []
    )


@contextlib.contextmanager
def _reserved(store: Store) -> Iterator[Ledger]:
    with disk.explained(store.folder):
        run = store.reserve()
    with Ledger(run) as ledger:
        try:
            yield ledger
        finally:
            if not ledger.registered:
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


def _trials(recipe: Recipe, ids: list[str]) -> Iterator[TrialRecord]:
    for position, (row, repetition, arm) in enumerate(product(ids, range(1, recipe.repeats + 1), recipe.arms)):
        yield TrialRecord(row=row, arm=arm, repetition=repetition, position=position)


def _status(run: StoredRun, *, paused: bool) -> RunStatus:
    trials = run.trials()
    if any(trial.status == "pending" for trial in trials):
        return "paused" if paused else "interrupted"
    if any(trial.error for trial in trials):
        return "failed"
    return "unmet" if not run.recipe.experiment and any(trial.status == "unmet" for trial in trials) else "done"
