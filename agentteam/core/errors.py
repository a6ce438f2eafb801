"""The errors that agentteam raises on purpose, and recognising a full disk. Any other exception is a bug."""

import difflib
import errno
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class UsageError(Exception):
    """A mistake in a command, a file or the set-up. The message gives the cause and the fix."""


class Rejected(Exception):
    """What an agent handed back can't be accepted. The message is shown to it on its next attempt."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known name, or lists them all if none is close."""
    names = sorted(set(known))
    if close := difflib.get_close_matches(word.lower(), names, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "None is defined."


_FULL_BYTES = 500_000  # a disk with less free space than this counts as full
_NEARLY_FULL_BYTES = 1_000_000_000
_NO_SPACE_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_COMPLAINT = re.compile(r"no space left on device|dis[ck] quota exceeded|out of diskspace|disk is full", re.IGNORECASE)


def is_full(folder: Path, output: str = "") -> bool:
    """Whether the disk that holds `folder`, or the one for temporary files, is full.

    A program that ran out of space may have deleted its file since. So a nearly full disk counts too, if the program's
    `output` complains of it.
    """
    return _fullest(folder)[0] < (_NEARLY_FULL_BYTES if _COMPLAINT.search(output) else _FULL_BYTES)


def _fullest(folder: Path) -> tuple[int, str]:
    """Among `folder` and the temporary folders, the free bytes and the path of the one with the least room."""
    temporary = [each for each in ("/tmp", os.environ.get("TMPDIR", "")) if os.access(each, os.W_OK)]
    return min(((shutil.disk_usage(each).free, each) for each in (str(folder), *temporary)), key=lambda it: it[0])


def check_disk_space(errors: str) -> None:
    """Raise OSError if this error output of git or cp, in the C locale, says that the disk is full."""
    if _COMPLAINT.search(errors):
        raise no_space()


def no_space() -> OSError:
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def fault(raised: BaseException) -> str | None:
    """Describe the problem with the disk that caused this exception. Return None if it has another cause."""
    import sqlite3  # here, because `--help` imports this module

    if isinstance(raised, BaseExceptionGroup):
        return next(filter(None, map(fault, raised.exceptions)), None)
    if isinstance(raised, sqlite3.OperationalError):
        return str(raised) if raised.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR) else None
    return raised.strerror if isinstance(raised, OSError) and raised.errno in _NO_SPACE_CODES else None


def notice(folder: Path) -> str:
    return f"The disk that holds {_fullest(folder)[1]} is full. Free some space."


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    """Turn a full disk into a UsageError that says how to fix it. This is for use before anything is spent."""
    try:
        yield
    except Exception as raised:
        if (cause := fault(raised)) is None:
            raise
        raise UsageError(f"Can't write to {folder}: {cause}. Free some space, or set AGENTTEAM_HOME.") from None
