"""`agentteam report`: what a run shows, in the terminal, as JSON, as CSV or as a web page."""

import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TextIO

import typer

from agentteam.cli.flags import Json, RunId
from agentteam.core.errors import UsageError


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
    from agentteam.views import csv_export, report_json, summary, terminal
    from agentteam.views import html as page

    exports = [(path, view) for path, view in ((csv, csv_export), (html, page)) if path]
    targets = [str(path) if str(path) == "-" else os.path.realpath(path) for path, _ in exports] + ["-"] * as_json
    if len(set(targets)) < len(targets):
        raise UsageError("Two of --csv, --html and --json would go to the same place. Give each a file of its own.")
    with Store(only_reading=True) as store:
        stored = store.find(run_id)
        store.database.execute("BEGIN")  # one view of a run that may still be going on
        for path, view in exports:
            _check(path, view.SIGNATURE, yes)
        for path, view in exports:
            if str(path) == "-":
                with open(sys.stdout.fileno(), "w", encoding="utf-8", newline="", closefd=False) as stream:
                    view.write(stored, stream)
                continue
            done = "Replaced" if os.path.isfile(path) else "Wrote"
            # Without its mark, Excel reads UTF-8 as the local code page.
            with _whole_file(path, "utf-8-sig" if view is csv_export else "utf-8") as stream:
                view.write(stored, stream)
            terminal.say(f"{done} {path}")
        if as_json:
            print(json.dumps(report_json.document(stored), indent=2))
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
