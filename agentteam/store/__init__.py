"""The store: one SQLite database, and a folder for each run. Only the process that carries out a run writes to it."""

import logging
import os
import random
import secrets
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Self

from agentteam.core import paths
from agentteam.core.errors import UsageError
from agentteam.core.text import well_formed
from agentteam.store import catalog, locking
from agentteam.store.migrations import MIGRATIONS, migrate, version
from agentteam.store.reader import RunReader

__all__ = ["RunReader", "Store"]

BUSY_SECONDS = 60
UPGRADE_NOTICE = (
    "Waiting to upgrade the store: another process, such as a run of an older agentteam, is still using it. "
    "Let that end, or set AGENTTEAM_HOME to another folder."
)
_TRIES_BEFORE_NOTICE = 5
_PRINTING_SECONDS = 3
_LATEST_FIRST = "SELECT id FROM runs ORDER BY created_at DESC"


class Store:
    """A connection to the store. Each thread must open its own."""

    def __init__(self, folder: Path | None = None, *, only_reading: bool = False) -> None:
        """Open the store. One in an older format is upgraded, once no other process uses it.

        With `only_reading`, a temporary copy is upgraded instead of waiting for that.
        """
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
                f"Can't open the store {path}: {error}. Fix that, or set AGENTTEAM_HOME to another folder."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.database.close()
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if type(error) in (sqlite3.DatabaseError, sqlite3.OperationalError):  # any other subclass means a bug
            fix = "If it is damaged, restore it from a backup, or set AGENTTEAM_HOME to another folder."
            raise UsageError(f"Can't use the store {self._path}: {error}. {fix}") from None

    def runs(self) -> Iterator[RunReader]:
        """Yield all runs, the latest first."""
        return (self._open(id) for (id,) in self.database.execute(_LATEST_FIRST).fetchall())

    def listing(self, *, search: str | None = None, since: float = 0, most: int | None = None) -> catalog.Listing:
        """List the runs with their totals. If the store is read-only or busy, a copy of it takes the new entries."""
        self.database.execute(f"PRAGMA busy_timeout = {locking.PATIENCE_MILLISECONDS}")
        try:
            catalog.catch_up(self.database, self.folder)
        except sqlite3.OperationalError:
            with closing(_temporary_copy(self.database)) as copy:
                copy.row_factory = sqlite3.Row
                catalog.catch_up(copy, self.folder)
                return catalog.listing(copy, self.folder, search, since, most)
        return catalog.listing(self.database, self.folder, search, since, most)

    def size_bytes(self) -> int:
        """The space that the database and all runs take."""
        return self.listing(most=1).size_bytes + self._path.stat().st_size

    def delivered_to(self, path: str) -> Iterator[RunReader]:
        """Yield the runs of `ask` whose output went to this file, the latest first."""
        query = "SELECT id FROM runs WHERE command = 'ask' AND json_extract(delivery, '$.output') = ?"
        found = self.database.execute(f"{query} ORDER BY created_at DESC", (well_formed(path),)).fetchall()
        return (self._open(id) for (id,) in found)

    def starting_with(self, prefix: str) -> list[RunReader]:
        """Return a few of the runs whose id starts with `prefix`."""
        query = "SELECT id FROM runs WHERE id >= ?1 AND id < ?1 || char(1114111) LIMIT 5"
        return [self._open(id) for (id,) in self.database.execute(query, (well_formed(prefix),)).fetchall()]

    def find(self, prefix: str | None = None) -> RunReader:
        """Return the run whose id starts with `prefix`, or the latest if there is no prefix."""
        if prefix:
            found = self.starting_with(prefix)
        else:
            found = [self._open(id) for (id,) in self.database.execute(f"{_LATEST_FIRST} LIMIT 1").fetchall()]
        if not found:
            cause = f"No run's id starts with '{prefix}'" if prefix else f"There are no runs in {self.folder} yet"
            raise UsageError(f"{cause}. `agentteam runs` lists them, and `agentteam run` starts one.")
        if len(found) > 1:
            raise UsageError(f"'{prefix}' fits {', '.join(run.id for run in found)}. Give more of the id.")
        return found[0]

    def reserve(self, run_id: str | None = None) -> RunReader:
        """Make the folder of a new run. The run is listed only once its writer has registered it."""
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
            database.execute("PRAGMA synchronous = NORMAL")
            database.execute("PRAGMA secure_delete = ON")  # so that the text of a deleted run doesn't stay in the file
            migrate(database, path)
            return database
        database.close()
        if _is_writable(path) and _try_upgrade(path):
            continue
        if not (wait and _is_writable(path)):
            return _upgraded_copy(path)
        if (tries := tries + 1) == _TRIES_BEFORE_NOTICE:
            logging.getLogger("agentteam").warning(UPGRADE_NOTICE)
        time.sleep(random.uniform(0.05, 0.15))  # at random, so that two waiting processes don't keep colliding


def _try_upgrade(path: Path) -> bool:
    """Upgrade the store unless another process has it open, since that may be an older release that still needs it."""
    with closing(_connect(path, 0)) as database:
        try:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            # An older release that has just ended a run opens the store once more, to print the result.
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
    """Return a temporary, upgraded copy of an older store that must stay as it is."""
    with closing(_connect(path, BUSY_SECONDS)) as database:
        copy = _temporary_copy(database)
    migrate(copy, path)
    copy.execute("PRAGMA query_only = ON")
    return copy


def _temporary_copy(database: sqlite3.Connection) -> sqlite3.Connection:
    """Closing the copy deletes it."""
    copy = sqlite3.connect("", check_same_thread=False)
    database.backup(copy)
    return copy


def _is_writable(path: Path) -> bool:
    return os.access(path.parent, os.W_OK) and os.access(path, os.W_OK)


def _connect(path: Path, timeout: float) -> sqlite3.Connection:
    """Connect, even to a read-only store. SQLite must then be told not to create a write-ahead log beside it."""
    address = path.absolute().as_uri()
    if not _is_writable(path):
        address += "?mode=ro" if Path(f"{path}-wal").exists() else "?immutable=1"
    return sqlite3.connect(address, timeout=timeout, check_same_thread=False, uri=True)


def _use_write_ahead_log(database: sqlite3.Connection) -> None:
    # SQLite's busy timeout doesn't cover this statement, and two first runs may reach it at the same time.
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            database.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if not locking.is_busy(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
