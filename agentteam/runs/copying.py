"""`--copy-to`: a run's results in a folder of the user's. No file there is ever replaced."""

import filecmp
import os
import shutil
from pathlib import Path

from agentteam import paths
from agentteam.errors import UsageError
from agentteam.store import RunReader
from agentteam.text import plural, slug


def check_target(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UsageError(f"Can't copy to {folder}: {existing} is no folder that you can write to. Choose another.")


def copy_results(run: RunReader, folder: Path) -> str:
    """Gives a line that says what was done."""
    workflow, copied, renamed = run.workflow, 0, []
    try:
        for trial in run.trials():
            parts = [trial.row] * workflow.experiment + [trial.arm] * (workflow.experiment or len(workflow.arms) > 1)
            place = folder.joinpath(*map(slug, parts + [str(trial.repetition)] * (workflow.repeats > 1)))
            for name, path in trial.files.items():
                copied += 1
                if (made := _copy(run.folder / path, place / name)) != place / name:
                    renamed.append(made)
    except OSError as error:
        raise UsageError(f"Can't copy to {folder}: {error.strerror}. The results are in {run.folder}.") from None
    taken = f" {plural(len(renamed), 'name')} existed already, so see {renamed[0]} instead." if renamed else ""
    return f"Copied {plural(copied, 'result')} to {folder}.{taken}"


def _copy(source: Path, wanted: Path) -> Path:
    wanted.parent.mkdir(parents=True, exist_ok=True)
    names = paths.numbered(wanted)
    target = next(path for path in names if not os.path.lexists(path) or filecmp.cmp(source, path, shallow=False))
    if source.is_dir():
        shutil.copytree(source, target, symlinks=True, copy_function=shutil.copy)
    elif not target.exists():
        shutil.copy(source, target)
    return target
