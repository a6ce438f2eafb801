"""The two locks of the store: the database's, which another process may hold for long, and each run's own.

The kernel frees a run's lock when its holder dies, so the lock also tells a live run from a dead one. It is a POSIX
record lock, because a child inherits a `flock`, which could then outlive a killed holder. A process never conflicts
with its own record locks, and loses them when it closes any descriptor of the file, so we keep a list of ours.
"""

import fcntl
import os
import signal
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import BinaryIO
from weakref import WeakValueDictionary

from agentteam.core.errors import UsageError

NOTICE = (
    "Waiting for the store: another process is writing to it. If that one is stopped, as by Ctrl-Z, continue or end it."
)
PATIENCE_MILLISECONDS = 2000  # how long each try to lock the database waits


def is_busy(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_busy, error.exceptions))
    return isinstance(error, sqlite3.OperationalError) and error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY


def try_begin(database: sqlite3.Connection) -> bool:
    try:
        database.execute("BEGIN IMMEDIATE")
    except sqlite3.OperationalError as error:
        if not is_busy(error):
            raise
        return False
    return True


def wait_to_begin(database: sqlite3.Connection) -> bool:
    """Wait until a write transaction can begin. Return False if the user interrupts the wait."""
    with _ending_signals() as caught:
        while not caught:
            if try_begin(database):
                return True
    return False


@contextmanager
def _ending_signals() -> Iterator[list[int]]:
    """Collect interrupting signals in a list. The event loop is blocked, so its own handlers would run too late."""
    caught: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if in_main else ()
    handlers = {int(number): handler for number in numbers if callable(handler := signal.getsignal(number))}

    def note(number: int, frame: FrameType | None) -> None:
        caught.append(number)
        handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, note)
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


_FILE = "holder"
_FLOCK_FILE = "lock"  # the lock of store formats 1 and 2, whose releases may still be running

_ours: WeakValueDictionary[tuple[int, Path], BinaryIO] = WeakValueDictionary()
_one_thread = threading.Lock()


def acquire(folder: Path) -> BinaryIO:
    """Take the run's lock. Closing the returned file releases it."""
    for _ in range(20):  # `is_held` in another process may hold the lock for an instant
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
    except (BlockingIOError, PermissionError):  # POSIX allows either error
        return False
    return True
