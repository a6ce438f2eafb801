"""A run's lock. The kernel frees it when its holder dies, so it also tells a live run from a dead one.

It is a POSIX record lock, which no child inherits. A `flock` would outlive a killed holder for as long as a child
that it had just forked took to start its program. But a process never conflicts with its own record locks, and loses
them when it closes any descriptor of the file, so this module keeps a list of the ones that this process holds.
"""

import fcntl
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO
from weakref import WeakValueDictionary

from agentteam.core.errors import UsageError

_FILE = "holder"
_FLOCK_FILE = "lock"  # what the releases of formats 1 and 2 hold, which may still be at work on an older store

_ours: WeakValueDictionary[tuple[int, Path], BinaryIO] = WeakValueDictionary()
_one_thread = threading.Lock()


def acquire(folder: Path) -> BinaryIO:
    """Close the result to let go."""
    for _ in range(20):  # a reader holds it for an instant in `is_held`
        with _one_thread:
            if not _is_ours(folder):
                try:
                    file = (folder / _FILE).open("ab")
                except OSError as error:
                    raise UsageError(f"Can't use the run's folder {folder}: {error.strerror}.") from None
                if _try(fcntl.lockf, file, fcntl.LOCK_EX):
                    _ours[os.getpid(), folder.resolve()] = file
                    return file
                file.close()
        time.sleep(0.025)
    raise UsageError(
        f"Run {folder.name} is already going in another process. See it with `agentteam watch {folder.name}`."
    )


def is_held(folder: Path) -> bool:
    with _one_thread:
        return (
            _is_ours(folder) or _is_locked(fcntl.lockf, folder / _FILE) or _is_locked(fcntl.flock, folder / _FLOCK_FILE)
        )


def _is_ours(folder: Path) -> bool:
    file = _ours.get((os.getpid(), folder.resolve()))
    return file is not None and not file.closed


def _is_locked(kind: Callable[[BinaryIO, int], object], path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return not _try(kind, file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try(kind: Callable[[BinaryIO, int], object], file: BinaryIO, mode: int) -> bool:
    try:
        kind(file, mode | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):  # POSIX allows either
        return False
    return True
