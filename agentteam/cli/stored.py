"""`runs` and `show`."""

import json
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from agentteam.cli.flags import Json, RunId
from agentteam.core.errors import UsageError, did_you_mean

if TYPE_CHECKING:
    from agentteam.store import Store
    from agentteam.store.records import RunRecord


def runs(
    delete: Annotated[list[str] | None, typer.Option(metavar="RUN", help="Delete this run. May be repeated.")] = None,
    older_than: Annotated[
        float | None, typer.Option("--delete-older-than", min=0, metavar="DAYS", help="Delete every older run.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")] = False,
    as_json: Json = False,
) -> None:
    """List the stored runs, or delete some.

    $ agentteam runs
    $ agentteam runs --delete-older-than 30
    """
    from agentteam.store import Store
    from agentteam.views import listing
    from agentteam.views.terminal import say

    with Store(only_reading=not delete and older_than is None) as store:
        if delete or older_than is not None:
            _delete(store, delete or [], older_than, yes)
            return
        records = [run.record() for run in store.runs()]
    if as_json:
        keys = ("workflow", "title", "status", "rehearsal", "created_at", "cost_usd")
        listed = [{"run": each.id} | {key: getattr(each, key) for key in keys} | _origin(each) for each in records]
        print(json.dumps(listed, indent=1))
    elif records:
        listing.runs(records)
    else:
        say("There are no runs yet. Try: agentteam run hle.yaml --rehearse")


def _origin(record: "RunRecord") -> dict[str, str | None]:
    from agentteam.runs.origin import Origin

    origin = Origin.of(record)
    return {"repository": str(origin.top) if origin else None, "branch": origin.branch if origin else None}


def _delete(store: "Store", prefixes: list[str], days: float | None, yes: bool) -> None:
    from agentteam import inputs
    from agentteam.core.text import plural
    from agentteam.store.writer import RunWriter
    from agentteam.views import listing
    from agentteam.views.terminal import say

    if "" in prefixes:
        raise UsageError("--delete needs a run's id. `agentteam runs` lists them.")
    doomed = {run.id: run for run in map(store.find, prefixes)}
    for run in store.runs() if days is not None else ():
        record = run.record()
        if record.status != "running" and (record.ended_at or record.resumed_at) < time.time() - (days or 0) * 86400:
            doomed[run.id] = run
    if doomed and not yes:
        listing.runs([run.record() for run in doomed.values()])
        if not sys.stdin.isatty() or not typer.confirm("Delete these, with all their files?", err=True):
            raise UsageError("Nothing was deleted. To delete without being asked, add --yes.")
    for run in doomed.values():
        run.folder.mkdir(exist_ok=True)  # someone may have removed it by hand
        with RunWriter(run) as writer:  # which refuses a live run
            writer.erase()
        inputs.remove(run.folder)
    say(f"Deleted {plural(len(doomed), 'run')}.")


def show(
    run_id: RunId = None,
    row: Annotated[str | None, typer.Option(metavar="ID", help="In an experiment, this row's steps.")] = None,
    as_json: Json = False,
) -> None:
    """Show a run: its steps or trials, and its result.

    $ agentteam show
    $ agentteam show --row 17
    """
    from agentteam.runs import document
    from agentteam.store import Store
    from agentteam.views import influence, listing, outcome
    from agentteam.views.terminal import console

    with Store(only_reading=True) as store:
        run = store.find(run_id)
        if as_json:
            sys.stdout.writelines(document.stream(run))
            return
        if row is not None and not run.trials(row):
            some = [trial.row for trial in run.trials()[:60]]
            raise UsageError(f"Run {run.id} has no row '{row}'. {did_you_mean(row, some)}")
        listing.heading(run)
        if run.workflow.experiment and row is None:
            listing.trials(run)
        else:
            for trial in run.trials(row):
                listing.steps(run, trial)
        if row is None:
            influence.show(run, console())
            outcome.result(run)
        outcome.verdict(run)
