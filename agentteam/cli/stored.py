"""The commands that look at stored runs: `runs`, `show`, `report` and `watch`."""

import io
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from agentteam.cli.flags import Json, RunId
from agentteam.cli.streams import print_json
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
        print_json(listed)
    elif records:
        listing.runs(records)
    else:
        say("There are no runs yet. Try: agentteam run hle.yaml --rehearse")


def _origin(record: "RunRecord") -> dict[str, str | None]:
    from agentteam.runs.repository import Origin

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
    from agentteam.views import listing, outcome, team_table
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
            team_table.show_influence(run, console())
            outcome.result(run)
        outcome.verdict(run)


def report(
    run_id: RunId = None,
    csv: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", help="Write one line per trial. '-' is standard output.")
    ] = None,
    html: Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Write one self-contained page.")] = None,
    as_json: Json = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Overwrite a file that is no earlier report.")] = False,
) -> None:
    """Show a run's scores, costs and verdicts, or export them.

    $ agentteam report
    $ agentteam report --html report.html --csv trials.csv
    """
    from agentteam.store import Store
    from agentteam.views import summary, terminal
    from agentteam.views.exports import CSV_SIGNATURE, report_json, write_csv
    from agentteam.views.html import SIGNATURE, write

    # Without a byte order mark, Excel reads UTF-8 as the local code page.
    formats = [(csv, CSV_SIGNATURE, write_csv, "utf-8-sig"), (html, SIGNATURE, write, "utf-8")]
    exports = [(path, signature, writer, encoding) for path, signature, writer, encoding in formats if path]
    targets = [str(path) if str(path) == "-" else os.path.realpath(path) for path, *_ in exports] + ["-"] * as_json
    if len(set(targets)) < len(targets):
        raise UsageError("Two of --csv, --html and --json would go to the same place. Give each a file of its own.")
    with Store(only_reading=True) as store:
        stored = store.find(run_id)
        store.database.execute("BEGIN")  # read one consistent state, even if the run is still going
        for path, signature, *_ in exports:
            _check(path, signature, yes)
        for path, _, writer, encoding in exports:
            if str(path) == "-":
                with open(sys.stdout.fileno(), "w", encoding="utf-8", newline="", closefd=False) as stream:
                    writer(stored, stream)
                continue
            done = "Replaced" if os.path.isfile(path) else "Wrote"
            with _whole_file(path, encoding) as stream:
                writer(stored, stream)
            terminal.say(f"{done} {path}")
        if as_json:
            print_json(report_json(stored))
        elif not exports:
            summary.show(stored, terminal.console(), in_full=True)


def _check(path: Path, signature: str, overwrite: bool) -> None:
    try:
        if str(path) == "-" or overwrite or not path.is_file():
            return
        with path.open("rb") as file:
            head = file.read(200)
    except OSError as error:
        raise _unwritable(path, error) from None
    if head and signature.encode() not in head:
        raise UsageError(
            f"{path} exists, and is no earlier report. Choose another name, or pass --yes to overwrite it."
        )


@contextmanager
def _whole_file(path: Path, encoding: str) -> Iterator[TextIO]:
    from agentteam.inputs.files import writing

    try:
        with writing.replacing(path) as file:
            stream = io.TextIOWrapper(file, encoding, newline="")
            yield stream
            stream.detach()
    except OSError as error:
        raise _unwritable(path, error) from None


def _unwritable(path: Path, error: OSError) -> UsageError:
    return UsageError(f"Can't write {path}: {error.strerror}. Name a file in a folder that you can write to.")


def watch(run_id: RunId = None) -> None:
    """Show the screen of a live, dead or finished run.

    $ agentteam watch
    """
    from agentteam.runs.handle import POLL_SECONDS
    from agentteam.store import Store
    from agentteam.views import outcome, progress, tui
    from agentteam.views.terminal import say

    for number in (signal.SIGTERM, signal.SIGHUP):  # exit through an exception, so that the terminal is restored
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with Store() as store:
        run = store.find(run_id)
        if tui.available():
            tui.watch(run.id)
        else:
            lines = progress.Progress(run, 0)
            while run.record().status == "running":
                lines.tell()
                time.sleep(POLL_SECONDS)
            lines.tell()
        if run.record().status == "running":
            say(f"Run {run.id} goes on. To see it again: agentteam watch {run.id}")
        else:
            outcome.verdict(run)
