"""Finding out that files of a run have been deleted or cut short since it stored them."""

import os
from collections.abc import Iterator

from agentteam.errors import UsageError
from agentteam.store.reader import ROWS_FILE, RunReader
from agentteam.store.records import TrialRecord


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
    for trial in trials:
        for path in _files(run, trial) if trial.row in wanted else ():
            _need(run, path)


def notice(run: RunReader) -> str:
    """Empty for a sound run. An experiment's figures need no files, so those of its finished rows may go."""
    try:
        check(run, finished_rows=not run.workflow.experiment or not (run.folder / "steps").exists())
    except UsageError as error:
        return str(error)
    return ""


def _files(run: RunReader, trial: TrialRecord) -> Iterator[str | None]:
    for step in run.steps(trial):
        if step.status == "ok" and not step.is_decision:  # a decision's files are written anew
            yield from step.files.values()
            yield step.version and step.version.folder and step.version.path


def _need(run: RunReader, path: str | None) -> None:
    if path and not os.path.lexists(run.folder / path):
        raise run.damaged(f"{run.folder / path} is missing")
