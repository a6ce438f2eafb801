"""Opening the store, and finding runs in it."""

import logging
import os
import random
import secrets
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from typing import Self

from agentteam.core import paths
from agentteam.core.errors import UsageError
from agentteam.store import locking
from agentteam.store.migrations import MIGRATIONS, migrate, version
from agentteam.store.reader import RunReader

BUSY_SECONDS = 60
UPGRADE_NOTICE = (
    "Waiting to upgrade the store: another process, such as a run of an older agentteam, is still using it. "
    "Let that end, or set AGENTTEAM_HOME to another folder."
)
_TRIES_BEFORE_NOTICE = 5
_PRINTING_SECONDS = 3


class Store:
    """One connection. A thread that reads beside the coordinator opens its own."""

    def __init__(self, folder: Path | None = None, *, only_reading: bool = False) -> None:
        """An older store is upgraded, once no other process uses it. With `only_reading`, this doesn't wait."""
        self.folder = folder or paths.data_folder()
        self._path = path = self.folder / "agentteam.db"
        try:
            (self.folder / "runs").mkdir(mode=0o700, parents=True, exist_ok=True)
            if not path.exists():
                path.touch(mode=0o600)
            self.database = _open_database(path, wait=not only_reading)
            self.database.row_factory = sqlite3.Row
        except (OSError, sqlite3.DatabaseError) as error:
            raise UsageError(
                f"Can't open the store {path}: {error}. Mend that, or set AGENTTEAM_HOME to another folder."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.database.close()
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if type(error) in (sqlite3.DatabaseError, sqlite3.OperationalError):  # its other classes mean a bug
            fix = "If it is damaged, restore it from a backup, or set AGENTTEAM_HOME to another folder."
            raise UsageError(f"Can't use the store {self._path}: {error}. {fix}") from None

    def runs(self) -> list[RunReader]:
        """The latest first."""
        return [self._open(row["id"]) for row in self.database.execute("SELECT id FROM runs ORDER BY created_at DESC")]

    def find(self, prefix: str | None = None) -> RunReader:
        """The run whose id starts with `prefix`, or else the latest."""
        found = [run for run in self.runs() if run.id.startswith(prefix or "")]
        if not found:
            cause = f"No run's id starts with '{prefix}'" if prefix else f"There are no runs in {self.folder} yet"
            raise UsageError(f"{cause}. `agentteam runs` lists them, and `agentteam run` starts one.")
        if prefix and len(found) > 1:
            raise UsageError(f"'{prefix}' fits {', '.join(run.id for run in found[:5])}. Give more of the id.")
        return found[0]

    def reserve(self, run_id: str | None = None) -> RunReader:
        """A new run's empty folder. The run is listed only once its writer registers it."""
        run = self._open(run_id or new_run_id())
        run.folder.mkdir()
        return run

    def _open(self, run_id: str) -> RunReader:
        return RunReader(self.database, run_id, self.folder / "runs" / run_id)


def new_run_id() -> str:
    return secrets.token_hex(4)


def _open_database(path: Path, *, wait: bool) -> sqlite3.Connection:
    tries = 0
    while True:
        database = _connect(path, BUSY_SECONDS)
        if version(database, path) in (0, len(MIGRATIONS)):  # new, or up to date
            _use_write_ahead_log(database)
            migrate(database, path)
            return database
        database.close()
        if _is_writable(path) and _try_upgrade(path):
            continue
        if not (wait and _is_writable(path)):
            return _upgraded_copy(path)
        if (tries := tries + 1) == _TRIES_BEFORE_NOTICE:
            logging.getLogger("agentteam").warning(UPGRADE_NOTICE)
        time.sleep(random.uniform(0.05, 0.15))  # two that wait must not keep meeting each other


def _try_upgrade(path: Path) -> bool:
    """An older release can't open an upgraded store, so this fails while any other process has the store open."""
    with closing(_connect(path, 0)) as database:
        try:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            # The release that has just ended a run opens the store once more, to print the result.
            (last_end,) = database.execute("SELECT coalesce(max(ended_at), 0) FROM runs").fetchone()
            if 0 <= time.time() - last_end < _PRINTING_SECONDS:
                return False
            migrate(database, path)
        except sqlite3.OperationalError as error:
            if not locking.is_busy(error):
                raise
            return False
    return True


def _upgraded_copy(path: Path) -> sqlite3.Connection:
    """For reading an older store that has to stay as it is. SQLite deletes the copy when it is closed."""
    copy = sqlite3.connect("", check_same_thread=False)
    with closing(_connect(path, BUSY_SECONDS)) as database:
        database.backup(copy)
    migrate(copy, path)
    copy.execute("PRAGMA query_only = ON")
    return copy


def _is_writable(path: Path) -> bool:
    return os.access(path.parent, os.W_OK) and os.access(path, os.W_OK)


def _connect(path: Path, timeout: float) -> sqlite3.Connection:
    """A read-only store still opens. Without a log beside it, SQLite must be told not to make one."""
    address = path.absolute().as_uri()
    if not _is_writable(path):
        address += "?mode=ro" if Path(f"{path}-wal").exists() else "?immutable=1"
    return sqlite3.connect(address, timeout=timeout, check_same_thread=False, uri=True)


def _use_write_ahead_log(database: sqlite3.Connection) -> None:
    # SQLite doesn't wait for this lock by itself, and two first runs may meet here.
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            database.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
    database.execute("PRAGMA synchronous = NORMAL")
