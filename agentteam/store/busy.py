"""Waiting for the store while another process holds it, as one does that was stopped inside a write."""

import signal
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

NOTICE = (
    "Waiting for the store: another process is writing to it. If that one is stopped, as by Ctrl-Z, continue or end it."
)
PATIENCE_MILLISECONDS = 2000  # of one try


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
    """False if the user ended the wait."""
    with _ending_signals() as caught:
        while not caught:
            if try_begin(database):
                return True
    return False


@contextmanager
def _ending_signals() -> Iterator[list[int]]:
    """Lists them as they come. The event loop is held up, so its own handlers only run afterwards."""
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
