"""Opens a new, a resumed or a regraded run, and gives its `RunHandle`. This makes every check and spends nothing."""

import os
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

from agentteam import config as configuration
from agentteam import inputs
from agentteam.config import Config
from agentteam.core import errors
from agentteam.core.errors import UsageError
from agentteam.core.text import one_line, plural
from agentteam.engine import reuse, scoring
from agentteam.execution.executor import Executor, open_executor
from agentteam.execution.local import LocalExecutor, Preflight
from agentteam.experiments.rows import choose_modes
from agentteam.language import calls
from agentteam.language.loading import Loader
from agentteam.language.resolved import ResolvedWorkflow, StoredPipeline
from agentteam.language.schema import Match
from agentteam.language.values import Reference
from agentteam.runs import precheck
from agentteam.runs.handle import RunHandle
from agentteam.runs.plan import Plan, check_requests, check_sealed, preflight
from agentteam.runs.request import RunRequest, freeze_files, frozen_rows, interpret
from agentteam.store import RunReader, Store, totals
from agentteam.store.reader import ROWS_FILE
from agentteam.store.records import Options, Row, RunRecord
from agentteam.store.writer import RunWriter

MAX_TRIALS = 1_000_000
LEAST_BUDGET, BUDGET_PER_CALL = 20.0, 2.0  # US dollars, for a run that is given no budget


@asynccontextmanager
async def new(
    request: RunRequest, say: Callable[[str], None] = lambda _: None, run_id: str | None = None
) -> AsyncIterator[RunHandle]:
    """Open a new run. If it is never started, its folder is deleted. `say` is told when something may take long."""
    config = configuration.load()
    workflow, source = interpret(request, config)
    async with _executor(config, request.options, request.rehearse, workflow) as executor:
        found = await preflight(executor, workflow)
        with Store() as store, _reserved(store, run_id) as writer:
            check_requests(store, config, workflow)
            seed, earlier = request.seed, None if request.reuse is None else store.find(request.reuse)
            if earlier:
                seed = reuse.check(earlier, rehearsal=request.rehearse, seed=seed)
            seed = secrets.randbelow(2**31) if seed is None else seed
            folder = writer.run.folder
            warnings: dict[str, None] = {}  # an ordered set, since many rows may give the same warning
            with errors.explained(folder):
                workflow = freeze_files(workflow, folder)
                rows: Iterable[Row] = frozen_rows(request, workflow, source, seed, folder, warnings.setdefault)
                verdict = None
                # A cluster's workers differ, and get no work until the user has agreed to the plan.
                if request.precheck and not source and isinstance(executor, LocalExecutor):
                    (row,) = rows
                    say(f"Running the check on the untouched code: {one_line(request.precheck)}")
                    verdict, row = await precheck.run(request.precheck, executor, folder, row, request.may_widen, say)
                    rows = [row]
                ids, title = _write_rows(rows, folder)
            check_sealed(writer.run, workflow, found.sandbox, config, request.options)
            if len(ids) * workflow.repeats * len(workflow.arms) > MAX_TRIALS:
                raise UsageError(f"A run holds at most {MAX_TRIALS:,} trials. Lower --sample or --repeats.")
            worst, paid = (calls.per_row(workflow, free) * len(ids) for free in ((), found.free))
            record = RunRecord(
                id=writer.run.id,
                workflow=workflow.name,
                title=_title(request, source.location if source else None, title),
                seed=seed,
                rehearsal=request.rehearse,
                command=request.command,
                delivery=dict(request.delivery),
                options=_with_default_budget(request.options, config, worst.first),
                sandbox=found.sandbox,
                versions={name: ready.version for name, ready in found.ready.items() if ready.version},
                logins=tuple(dict.fromkeys(it.agent for it in workflow.members() if found.ready[str(it)].login)),
                created_at=time.time(),
                resumed_at=time.time(),
            )
            remarks = [*request.remarks, *([] if source else _describe_inputs(writer.run))]
            remarks += filter(None, [verdict])
            reusable = Counter[str]()
            if earlier:
                with errors.explained(folder):
                    reusable = reuse.gather(earlier, set(ids), folder)
                remarks.append(
                    f"reuse: run {earlier.id} has {plural(reusable.total(), 'finished call')} for these rows. Each "
                    "one that this run would repeat exactly is free, and comes off the calls below."
                )
            remarks += choose_modes(workflow, writer.run.rows())
            plan = Plan(
                record,
                workflow,
                ids,
                found,
                config,
                calls=worst,
                paid_calls=paid.first,
                new_workflow=workflow,
                remarks=remarks,
                dataset_warnings=list(warnings),
                reusable=reusable,
            )
            async with RunHandle(plan, writer, executor) as handle:
                yield handle


@asynccontextmanager
async def resumed(prefix: str | None, changes: Mapping[str, Any], *, retry_failed: bool) -> AsyncIterator[RunHandle]:
    """Open a stored run to continue it, with these changes to its options."""
    async with _reopened(prefix, changes) as (writer, record, config, executor):
        workflow = writer.run.workflow
        found = await preflight(executor, workflow)
        check_sealed(writer.run, workflow, found.sandbox, config, record.options)
        record = _with_sandbox(record, found)
        left = totals.remaining(writer.run, found.free, retry_failed=retry_failed)
        plan = Plan(record, workflow, _row_ids(writer.run), found, config, retry_failed=retry_failed, remaining=left)
        async with RunHandle(plan, writer, executor) as handle:
            yield handle


@asynccontextmanager
async def regraded(
    prefix: str | None, changes: Mapping[str, Any], file: str | None, values: Mapping[str, Any]
) -> AsyncIterator[RunHandle]:
    """Open a finished run, to replay every trial with other judges.

    The judges and the score are read from `file`, by default the run's own workflow as it is now, with these settings.
    """
    async with _reopened(prefix, changes) as (writer, record, config, executor):
        workflow, ids = _revised(writer.run, file, values, config), _row_ids(writer.run)
        judges = _judges_only(workflow)
        found = await preflight(executor, judges)
        worst, paid = (calls.grading_per_row(workflow, free) * len(ids) for free in ((), found.free))
        options = _with_default_budget(record.options, config, worst.first, record.budgeted_usd)
        record = _with_sandbox(record, found).model_copy(update={"gradings": record.gradings + 1, "options": options})
        remarks = choose_modes(workflow, writer.run.rows())
        plan = Plan(record, judges, ids, found, config, worst, paid.first, new_workflow=workflow, remarks=remarks)
        async with RunHandle(plan, writer, executor) as handle:
            yield handle


@asynccontextmanager
async def _reopened(
    prefix: str | None, changes: Mapping[str, Any]
) -> AsyncIterator[tuple[RunWriter, RunRecord, Config, Executor]]:
    """The configuration is read again, so that the user can fix a bad key and resume."""
    with Store() as store, RunWriter(store.find(prefix)) as writer:
        record = writer.record.model_copy(update={"options": writer.record.options.changed(changes)})
        config = configuration.load().kept_on_logins(record.logins)
        async with _executor(config, record.options, record.rehearsal, writer.run.workflow) as executor:
            yield writer, record, config, executor


def _revised(run: RunReader, file: str | None, values: Mapping[str, Any], config: Config) -> ResolvedWorkflow:
    """The run's workflow with other judges and scores. Its solving steps are replayed, so only the judges are paid."""
    old = run.workflow
    if not old.experiment:
        raise UsageError(f"Run {run.id} is no experiment, so there is nothing to grade.")
    if any(trial.status in ("pending", "running") for trial in run.trials()):
        raise UsageError(f"Run {run.id} isn't finished. Finish it first with `agentteam resume {run.id}`.")
    workflow = file or old.source
    unchanged, new = (
        Loader(workflow, old.overrides | dict(more), config).resolve(list(old.arms)) for more in ({}, values)
    )
    if new.score is None or (new.score == "rank" and not new.ranker):
        raise UsageError(f"{workflow} has no score to work out. Add one, or rank by hand with `agentteam rank`.")
    if any(new.arms[name].method.phases != arm.method.phases for name, arm in unchanged.arms.items()):
        raise UsageError("That --set changes how the rows are solved, which regrading never repeats. Start a new run.")
    if lacking := set(new.columns) - set(old.columns):
        raise UsageError(f"Run {run.id} didn't keep the column '{min(lacking)}'. Start a new run.")
    if isinstance(new.score, Match):
        for row in run.rows():
            scoring.references(new.score, old, row)
    new = freeze_files(new, run.folder)
    arms = {name: arm.model_copy(update={"judge": new.arms[name].judge}) for name, arm in old.arms.items()}
    scored = new.score.field if isinstance(new.score, Match) else new.score
    if isinstance(scored, Reference) and any(arm.field_type(scored) is None for arm in arms.values()):
        raise UsageError(f"Run {run.id} has no '{scored}' to score. Start a new run.")
    changes = {"score": new.score, "also_score": new.also_score, "ranker": new.ranker, "compare": new.compare}
    return old.model_copy(update={"arms": arms, "overrides": new.overrides, "source": new.source, **changes})


def _judges_only(workflow: ResolvedWorkflow) -> ResolvedWorkflow:
    """The workflow without the phases that regrading replays. Only the remaining agents need to be ready."""
    arms = {name: arm.model_copy(update={"method": StoredPipeline()}) for name, arm in workflow.arms.items()}
    return workflow.model_copy(update={"arms": arms, "prepare": StoredPipeline()})


def _with_default_budget(options: Options, config: Config, most_calls: int, spent: float = 0) -> Options:
    """Unless the user gave a budget, allow the default amount on top of what is already spent."""
    if not options.budget_is_default:
        return options
    if config.budget == "none":
        return options.changed({"budget": config.budget})
    amount = max(LEAST_BUDGET, BUDGET_PER_CALL * most_calls) if config.budget is None else config.budget
    return options.model_copy(update={"budget": spent + amount})


def _describe_inputs(run: RunReader) -> list[str]:
    given = next(run.rows()).inputs.values()
    return [line for it in given if it.folder for line in inputs.type_of(it).describe(run.folder / it.path)]


def _title(request: RunRequest, dataset: str | None, text: str) -> str:
    """The command's own title, or else the dataset's name, the task's text, or the name of a file that it was given."""
    files = (Path(it).name for it in request.values.values() if isinstance(it, str | Path) and os.path.exists(it))
    return one_line(request.title or (Path(dataset).name if dataset else text or next(files, "")), 100)


def _with_sandbox(record: RunRecord, found: Preflight) -> RunRecord:
    """A run that once went without a sandbox stays marked as such."""
    return record if record.sandbox == "none" else record.model_copy(update={"sandbox": found.sandbox})


def _row_ids(run: RunReader) -> list[str]:
    return list(dict.fromkeys(trial.row for trial in run.trials()))


def _executor(
    config: Config, options: Options, rehearsal: bool, workflow: ResolvedWorkflow
) -> AbstractAsyncContextManager[Executor]:
    """Open the executor. It hides a local dataset from steps, since that holds the answers."""
    source = workflow.dataset.source
    hidden = [Path(source)] if source and "://" not in source else []
    return open_executor(config, options, rehearsal=rehearsal, hidden=hidden)


@contextmanager
def _reserved(store: Store, run_id: str | None) -> Iterator[RunWriter]:
    with errors.explained(store.folder):
        run = store.reserve(run_id)
    with RunWriter(run) as writer:
        try:
            yield writer
        finally:
            if not writer.registered:
                inputs.remove(run.folder)


def _write_rows(rows: Iterable[Row], root: Path) -> tuple[list[str], str]:
    """Returns the rows' ids, and the text of the last row, for a title."""
    ids, title = [], ""
    with (root / ROWS_FILE).open("w", encoding="utf-8") as file:
        for row in rows:
            file.write(row.model_dump_json(exclude_defaults=True) + "\n")
            ids.append(row.id)
            title = next((version.text for version in row.inputs.values() if version.text), "")
    return ids, title
