"""One SQLite database, and a folder per run. Only a run's coordinator writes; everything else reads."""

from agentteam.store.database import Store
from agentteam.store.reader import RunReader

__all__ = ["RunReader", "Store"]
