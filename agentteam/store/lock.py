"""A run's lock. The kernel frees it when its holder dies, so it also tells a live run from a dead one."""

import fcntl
import time
from pathlib import Path
from typing import BinaryIO

from agentteam.errors import UsageError


def acquire(folder: Path) -> BinaryIO:
    """Close the result to let go."""
    try:
        file = (folder / "lock").open("ab")
    except OSError as error:
        raise UsageError(f"Can't use the run's folder {folder}: {error.strerror}.") from None
    for _ in range(20):  # a reader holds it for an instant in `is_held`
        if _try(file, fcntl.LOCK_EX):
            return file
        time.sleep(0.025)
    file.close()
    raise UsageError(
        f"Run {folder.name} is already going in another process. See it with `agentteam watch {folder.name}`."
    )


def is_held(folder: Path) -> bool:
    try:
        with (folder / "lock").open("rb") as file:
            return not _try(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try(file: BinaryIO, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
