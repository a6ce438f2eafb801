"""Telling a full disk from a bug."""

import errno
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agentteam.errors import UsageError

_SQLITE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
_SYSTEM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def fault(error: BaseException) -> str | None:
    """What is wrong with the disk, if that is the error's cause."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(fault, error.exceptions)), None)
    if isinstance(error, sqlite3.OperationalError) and error.sqlite_errorcode & 0xFF in _SQLITE:
        return str(error)
    return error.strerror if isinstance(error, OSError) and error.errno in _SYSTEM else None


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    """Before anything is spent, a full disk is the user's to mend."""
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        if (cause := fault(error)) is None:
            raise
        raise UsageError(f"Can't write to {folder}: {cause}. Free some space, or set AGENTTEAM_HOME.") from None
