"""Opening the store, and finding runs in it."""

import os
import secrets
import sqlite3
import time
from pathlib import Path
from typing import Self

from agentteam import paths
from agentteam.errors import UsageError
from agentteam.store.migrations import migrate
from agentteam.store.reader import RunReader

BUSY_SECONDS = 60


class Store:
    """One connection. A thread that reads beside the coordinator opens its own."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or paths.data_folder()
        self._path = path = self.folder / "agentteam.db"
        try:
            (self.folder / "runs").mkdir(mode=0o700, parents=True, exist_ok=True)
            if not path.exists():
                path.touch(mode=0o600)
            self.database = sqlite3.connect(_address(path), timeout=BUSY_SECONDS, check_same_thread=False, uri=True)
            self.database.row_factory = sqlite3.Row
            _use_write_ahead_log(self.database)
            migrate(self.database, path)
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

    def reserve(self) -> RunReader:
        """A new run's empty folder. The run is listed only once its writer registers it."""
        run = self._open(secrets.token_hex(4))
        run.folder.mkdir()
        return run

    def _open(self, run_id: str) -> RunReader:
        return RunReader(self.database, run_id, self.folder / "runs" / run_id)


def _address(path: Path) -> str:
    """A read-only store still opens. Without a log beside it, SQLite must be told not to make one."""
    if os.access(path.parent, os.W_OK) and os.access(path, os.W_OK):
        return path.absolute().as_uri()
    return path.absolute().as_uri() + ("?mode=ro" if Path(f"{path}-wal").exists() else "?immutable=1")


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
