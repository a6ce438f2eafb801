"""The repository and branch that a run was started in, which it keeps among its delivery notes."""

from pathlib import Path
from typing import NamedTuple

from agentteam.core.text import well_formed
from agentteam.runs.delivery import quoted, unquoted
from agentteam.store.records import RunRecord


class Origin(NamedTuple):
    top: Path
    branch: str

    @classmethod
    def of(cls, record: RunRecord) -> "Origin | None":
        notes = record.delivery
        return cls(unquoted(notes["repository"]), notes["branch"]) if "repository" in notes else None

    def as_notes(self) -> dict[str, str]:
        return {"repository": quoted(self.top), "branch": well_formed(self.branch)}
