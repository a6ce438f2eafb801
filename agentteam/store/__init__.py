"""One SQLite database, and a folder per run. Only a run's coordinator writes; everything else reads."""

from agentteam.store.database import Store
from agentteam.store.stored_run import StoredRun

__all__ = ["Store", "StoredRun"]
