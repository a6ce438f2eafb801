"""The commands that look at stored runs: `runs`, `show`, `report` and `watch`."""

import io
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import date, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from agentteam.cli.flags import Json, RunId
from agentteam.core.errors import UsageError, did_you_mean

if TYPE_CHECKING:
    from agentteam.store import RunReader, Store
    from agentteam.store.catalog import ListedRun
    from agentteam.store.records import StepRecord

MOST_LISTED = 50
_DAY = 86400
_UNITS = {"s": 1, "min": 60, "h": 3600, "d": _DAY, "w": 7 * _DAY, "mo": 30 * _DAY, "y": 365 * _DAY}
_AGES = "an age such as 12h, 30d, 2w, 6mo or 1y"


def runs(
    search: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Only runs with these words in the question or the answer.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Only runs since then: 7d, yesterday, 2026-03 or 2026-03-15.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help=f"List more than the latest {MOST_LISTED}.")] = False,
    prune: Annotated[
        str | None, typer.Option(metavar="AGE", help="Delete the files of finished runs older than this, such as 30d.")
    ] = None,
    delete: Annotated[list[str] | None, typer.Option(metavar="RUN", help="Delete this run. May be repeated.")] = None,
    older_than: Annotated[
        float | None, typer.Option("--delete-older-than", min=0, metavar="DAYS", help="Delete every older run.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Prune or delete without asking.")] = False,
    as_json: Json = False,
) -> None:
    """List or search the stored runs, with their total cost and size. Or prune or delete some.

    $ agentteam runs --search "dns timeout" --since 2w
    $ agentteam runs --prune 30d
    """
    from agentteam.store import Store
    from agentteam.views import listing
    from agentteam.views.terminal import emit_json, say

    deleting, narrowed = bool(delete) or older_than is not None, search is not None or since is not None
    if deleting + (prune is not None) + narrowed > 1:
        raise UsageError("Searching, pruning and deleting can't be combined. Do one at a time.")
    with Store(only_reading=not deleting and prune is None) as store:
        if prune is not None:
            return _prune(store, prune, yes)
        if deleting:
            return _delete(store, delete or [], older_than, yes)
        most = None if every or as_json else MOST_LISTED
        found = store.listing(search=search, since=0 if since is None else _moment(since), most=most)
    if as_json:
        return emit_json(list(map(_as_json, found.runs)))
    if found.runs:
        listing.runs(found.runs)
    elif narrowed:
        say("No run fits.")
    else:
        say('There are no runs yet. Try: agentteam ask "Why is the sky blue?" --rehearse')
    if found.runs or found.deleted:
        listing.totals(found)
    return None


def _age(written: str) -> float | None:
    """Return the seconds in an age like `30d`. `3m` is no age, since it may mean minutes or months."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([a-z]+)", written.strip().lower())
    words = {"hour": "h", "day": "d", "week": "w", "month": "mo", "year": "y"}
    unit = found and _UNITS.get(words.get(found[2].removesuffix("s"), found[2]))
    return float(found[1]) * unit if found and unit else None


def _moment(written: str) -> float:
    """Read `--since`. A day or a month begins at local midnight."""
    if (age := _age(written)) is not None:
        return time.time() - age
    days = {"today": date.today(), "yesterday": date.today() - timedelta(1)}
    text = str(days.get(written.strip().lower(), written)).strip()
    try:
        return datetime.fromisoformat(f"{text}-01" if re.fullmatch(r"\d{4}-\d\d", text) else text).timestamp()
    except (ValueError, OverflowError):
        dates = "today, yesterday, a month such as 2026-03, or a day such as 2026-03-15"
        raise UsageError(f"--since can't read '{written[:60]}'. Give {_AGES}; or {dates}.") from None


def _as_json(run: "ListedRun") -> dict[str, object]:
    from agentteam.runs.delivery import unquoted

    return {
        "run": run.id,
        "workflow": run.workflow,
        "title": run.title,
        "status": run.status,
        "rehearsal": bool(run.rehearsal),
        "created_at": run.created_at,
        "cost_usd": None if run.open_calls else run.known_cost_usd,
        "repository": run.repository and str(unquoted(run.repository)),
        "branch": run.branch,
        "size_bytes": run.size_bytes,
        "pruned": bool(run.pruned),
    }


def _prune(store: "Store", written: str, yes: bool) -> None:
    from agentteam.core.text import plural
    from agentteam.views import listing
    from agentteam.views.terminal import say

    if (age := _age(written)) is None:
        raise UsageError(f"--prune can't read '{written[:60]}'. Give {_AGES}.")
    old = [
        it
        for it in _older_than(store, age)
        if it.status in ("done", "unmet", "failed") and store.find(it.id).folder.exists()
    ]
    question = f"Delete the files of {plural(len(old), 'run')}, with their patches and images?"
    freed = listing.size(_remove(store, old, None if yes else question, keep_records=True))
    say(f"Pruned {plural(len(old), 'run')}, which freed {freed}." if old else "No finished run that old has files.")


def _delete(store: "Store", prefixes: list[str], days: float | None, yes: bool) -> None:
    from agentteam.core.text import plural
    from agentteam.views.terminal import say

    if "" in prefixes:
        raise UsageError("--delete needs a run's id. `agentteam runs` lists them.")
    ids = {run.id for run in map(store.find, prefixes)}
    ids |= {it.id for it in (() if days is None else _older_than(store, days * _DAY))}
    doomed = [it for it in store.listing().runs if it.id in ids]
    if live := next((it for it in doomed if it.status == "running"), None):
        raise UsageError(f"Run {live.id} is still going, so nothing was deleted. Wait for it, or leave it out.")
    question = f"Delete {plural(len(doomed), 'run')}, with all files and records?"
    _remove(store, doomed, None if yes else question, keep_records=False)
    say(f"Deleted {plural(len(doomed), 'run')}.")


def _older_than(store: "Store", seconds: float) -> Iterator["ListedRun"]:
    """Yield the runs on which no work has been done for that long."""
    limit = time.time() - seconds
    for listed in store.listing().runs:
        if listed.created_at < limit and listed.status != "running":
            record = store.find(listed.id).record()
            if (record.ended_at or record.resumed_at) < limit:
                yield listed


def _remove(store: "Store", chosen: list["ListedRun"], question: str | None, *, keep_records: bool) -> int:
    """Ask the question if there is one, and delete the runs' folders. Return the number of bytes that this freed."""
    from agentteam import inputs
    from agentteam.inputs.git.history import forget_unused_packs
    from agentteam.store import catalog
    from agentteam.store.writer import RunWriter
    from agentteam.views import listing
    from agentteam.views.terminal import confirm, user_can_type

    if chosen and question:
        listing.runs(chosen)
        if not (user_can_type() and confirm(question)):
            raise UsageError("Nothing was deleted. To delete without being asked, add --yes.")
    freed, removed = 0, list[str]()
    try:
        for run in (store.find(it.id) for it in chosen):
            run.folder.mkdir(exist_ok=True)  # it holds the lock, but may have been pruned or removed by hand
            with RunWriter(run) as writer:  # this refuses a run that was resumed in the meantime
                if keep_records:
                    writer.prune()
                else:
                    writer.erase()
                freed += catalog.own_size(run.folder)
                inputs.remove(run.folder)
            removed.append(run.id)
    except UsageError as error:
        done = f"{'Pruned' if keep_records else 'Deleted'} before that: {', '.join(removed) or 'none'}."
        raise UsageError(f"{error}\n{done}") from None
    finally:
        forget_unused_packs()
        catalog.tidy(store.database, store.folder, set(removed))
    return freed


def show(
    run_id: RunId = None,
    row: Annotated[
        str | None, typer.Option(metavar="ID", help="In an experiment, this row's question, answers and steps.")
    ] = None,
    step: Annotated[str | None, typer.Option(metavar="ID", help="This step's prompt and reply.")] = None,
    as_json: Json = False,
) -> None:
    """Show what a run was asked, its steps or trials, and its result.

    $ agentteam show
    $ agentteam show --row 17
    $ agentteam show --step 3fa9c1
    """
    from agentteam.runs import document
    from agentteam.store import Store
    from agentteam.views import listing, outcome
    from agentteam.views.report import print_influence
    from agentteam.views.terminal import console, say

    if step is not None and as_json:
        raise UsageError("--step prints text. Leave out --json, or leave out --step to get every step as JSON.")
    with Store(only_reading=True) as store:
        run = store.find(run_id)
        if step is not None:
            listing.step_in_full(run, _step(run, step))
            return
        if row is not None and not run.trials(row):
            some = [trial.row for trial in run.trials()[:60]]
            raise UsageError(f"Run {run.id} has no row '{row}'. {did_you_mean(row, some)}")
        if as_json:
            sys.stdout.writelines(document.stream(run, row))
            return
        listing.heading(run)
        if run.workflow.experiment and row is None:
            listing.trials(run)
        else:
            with suppress(UsageError):  # the verdict says that the run is damaged
                for asked in (each for each in run.rows() if row in (None, each.id)):
                    listing.task(run, asked)
            for trial in run.trials(row):
                listing.steps(run, trial)
            say(f"For a step's prompt and reply: agentteam show {run.id} --step STEP\n", "dim")
        if row is None:
            print_influence(run, console())
            _show_result(run)
        outcome.verdict(run)


def _step(run: "RunReader", prefix: str) -> "StepRecord":
    found = run.steps_starting_with(prefix)
    if len(found) > 1:
        raise UsageError(f"'{prefix}' fits {', '.join(step.id for step in found)}. Give more of the id.")
    if not found:
        command = f"agentteam show {run.id}" + " --row ROW" * run.workflow.experiment
        raise UsageError(f"Run {run.id} has no step '{prefix[:60]}'. `{command}` lists the ids of its steps.")
    return found[0]


def _show_result(run: "RunReader") -> None:
    from agentteam.runs.build import BuildResult
    from agentteam.runs.delivery import Delivery
    from agentteam.runs.review import ReviewResult
    from agentteam.views import answer, build, outcome, review
    from agentteam.views.terminal import emit, emit_markdown, wrapped

    command = run.record().command
    if command == "ask":
        answer.present(run, Delivery(), quiet=False)
    elif command == "review" and not run.damage_notice() and (result := ReviewResult.of(run)):
        review.print_findings(result)
    elif command == "build" and not run.damage_notice():
        built = BuildResult.of(run)
        if built.plan:
            emit_markdown(built.plan)
            emit("")
        for line, _ in build.account(built):
            emit(wrapped(line, sys.stdout))
    else:
        outcome.result(run)


def report(
    run_id: RunId = None,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Give the scores by a column of the dataset.")
    ] = None,
    csv: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", help="Write one line per trial. '-' is standard output.")
    ] = None,
    html: Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Write one self-contained page.")] = None,
    as_json: Json = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Overwrite a file that is no earlier report.")] = False,
) -> None:
    """Show a run's scores, costs and verdicts, or export them.

    $ agentteam report --by topic
    $ agentteam report --html report.html --csv trials.csv
    """
    from agentteam.experiments.analysis import by_column
    from agentteam.store import Store
    from agentteam.views import sections, terminal
    from agentteam.views.html import SIGNATURE, write
    from agentteam.views.report import CSV_SIGNATURE, print_report, print_with_warnings, report_json, write_csv

    targets = [str(it) if str(it) == "-" else os.path.realpath(it) for it in (csv, html) if it] + ["-"] * as_json
    if len(set(targets)) < len(targets):
        raise UsageError("Two of --csv, --html and --json would go to the same place. Give each a file of its own.")
    with Store(only_reading=True) as store:
        stored = store.find(run_id)
        store.database.execute("BEGIN")  # read one consistent state, even if the run is still going
        groups = None if by is None else by_column(stored, by)
        grouped = None if groups is None else sections.by_column(stored, by or "", groups)
        formats: list[tuple[Path | None, str, Callable[[RunReader, TextIO], None], str]] = [
            (csv, CSV_SIGNATURE, write_csv, "utf-8-sig"),  # without a byte order mark, Excel assumes a code page
            (html, SIGNATURE, partial(write, grouped=grouped), "utf-8"),
        ]
        exports = [(path, signature, writer, encoding) for path, signature, writer, encoding in formats if path]
        for path, signature, *_ in exports:
            _check_replaceable(path, signature, yes)
        for path, _, writer, encoding in exports:
            done = "Replaced" if os.path.isfile(path) else "Wrote"
            with _whole_file(path, encoding) as stream:
                writer(stored, stream)
            if str(path) != "-":
                terminal.say(f"{done} {path}")
        if as_json:
            terminal.emit_json(report_json(stored, groups))
        elif grouped and not html and "-" not in targets:
            print_with_warnings(stored, grouped, terminal.console())
        elif not exports:
            print_report(stored, terminal.console(), in_full=True)


def _check_replaceable(path: Path, signature: str, overwrite: bool) -> None:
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
    """Open a file that is replaced only once it is complete, or stdout if the path is `-`."""
    from agentteam.inputs.files import writing

    is_stdout = str(path) == "-"
    try:
        with nullcontext(sys.stdout.buffer) if is_stdout else writing.replacing(path) as file:
            stream = io.TextIOWrapper(file, "utf-8" if is_stdout else encoding, newline="")
            try:
                yield stream
            finally:
                stream.detach()  # Otherwise it would close the file.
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
