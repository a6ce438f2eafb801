"""Finding out that files of a run have been deleted or cut short since it stored them."""

import os

from agentteam.core.errors import UsageError
from agentteam.store.reader import ROWS_FILE, RunReader


def check(run: RunReader, *, finished_rows: bool) -> None:
    """Raises UsageError. Unless `finished_rows`, only the rows that have trials to go are looked at."""
    trials, seen = run.trials(), 0
    wanted = {trial.row for trial in trials if finished_rows or trial.status in ("pending", "running")}
    for row in run.rows():
        seen += 1
        for version in row.inputs.values() if row.id in wanted else ():
            _need(run, version.folder and version.path)
    if seen < len({trial.row for trial in trials}):
        raise run.damaged(f"{run.folder / ROWS_FILE} is cut short")
    for step in run.finished_steps(every_row=finished_rows):
        if not step.is_decision:  # whose files are written anew
            for path in (*step.files.values(), step.version.folder if step.version else None):
                _need(run, path)


def notice(run: RunReader) -> str:
    """Empty for a sound run. An experiment's figures need no files, so those of its finished rows may go."""
    try:
        check(run, finished_rows=not run.workflow.experiment or not (run.folder / "steps").exists())
    except UsageError as error:
        return str(error)
    return ""


def _need(run: RunReader, path: str | None) -> None:
    if path and not os.path.lexists(run.folder / path):
        raise run.damaged(f"{run.folder / path} is missing")
