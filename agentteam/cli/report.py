"""`agentteam report`: what a run shows, in the terminal, as JSON, as CSV or as a web page."""

import json
import os
import secrets
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, TextIO

import typer

from agentteam.errors import UsageError
from agentteam.text import printable


def report(
    run: Annotated[str | None, typer.Argument(help="A run's id, or its start. Left out, the latest run.")] = None,
    csv: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", help="Write one line per trial. '-' is standard output.")
    ] = None,
    html: Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Write one self-contained page.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Overwrite a file that is no earlier report.")] = False,
) -> None:
    """Show a run's scores, costs and verdicts, or export them."""
    from rich.console import Console

    from agentteam.store.database import Store
    from agentteam.views import csv_export, report_json, summary
    from agentteam.views import html as page

    exports = [(path, view) for path, view in ((csv, csv_export), (html, page)) if path]
    targets = [str(path) if str(path) == "-" else os.path.realpath(path) for path, _ in exports] + ["-"] * as_json
    if len(set(targets)) < len(targets):
        raise UsageError("Two of --csv, --html and --json would go to the same place. Give each a file of its own.")
    with Store() as store:
        stored = store.find(run)
        store.database.execute("BEGIN")  # one view of a run that may still be going on
        for path, view in exports:
            _check(path, view.SIGNATURE, yes)
        for path, view in exports:
            # Without its mark, Excel reads UTF-8 as the local code page.
            _save(path, "utf-8-sig" if view is csv_export else "utf-8", partial(view.write, stored))
        if as_json:
            print(json.dumps(report_json.document(stored), indent=2))
        elif not exports:
            summary.show(stored, Console(highlight=False), in_full=True)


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


def _save(path: Path, encoding: str, write: Callable[[TextIO], None]) -> None:
    """A file appears whole or not at all."""
    if str(path) == "-":
        with open(sys.stdout.fileno(), "w", encoding="utf-8", newline="", closefd=False) as stream:
            return write(stream)
    try:
        existed, target = path.is_file(), Path(os.path.realpath(path))
        is_device = path.exists() and not existed
        draft = path if is_device else target.with_name(f".agentteam-{secrets.token_hex(4)}.part")
        try:
            with draft.open("w", encoding=encoding, newline="") as stream:
                if existed:
                    shutil.copymode(target, draft)
                write(stream)
            if not is_device:
                draft.replace(target)
        finally:
            if not is_device:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from None
    print(printable(f"{'Replaced' if existed else 'Wrote'} {path}"), file=sys.stderr)
    return None


def _unwritable(path: Path, error: OSError) -> UsageError:
    return UsageError(f"Can't write {path}: {error.strerror}. Name a file in a folder that you can write to.")
