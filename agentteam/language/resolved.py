"""A workflow as a run stores it: with all settings filled in, and needing no file outside the run's folder."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, Literal

from agentteam.core.model import FieldType, Frozen, Member
from agentteam.language.pipeline import RESULT, Phase, Pipeline
from agentteam.language.schema import Blocks, Dataset, Match, Score
from agentteam.language.values import Conditions, DeclaredInput, FieldName, Members, Reference

ONLY_ARM = "default"


class StoredPipeline(Pipeline):
    """A `Pipeline` that can be written to the store and read back, because it knows the kinds of phase."""

    phases: Blocks = ()


class Arm(Frozen):
    method: StoredPipeline
    judge: StoredPipeline = StoredPipeline()
    member: str = ""  # Under `each_of`, the member who works alone in this arm.

    def phases(self, name: str) -> list[tuple[Phase, Pipeline]]:
        """The phases that a name can stand for, each with its pipeline. Only `result` can stand for several."""
        owner = self.judge if self.judge.phase(name) else self.method
        found = map(owner.phase, self.method.result if name == RESULT else [name])
        return [(phase, owner) for phase in found if phase]

    def blind(self, files: Mapping[str, str], fields: Mapping[str, Any]) -> dict[str, Any]:
        """A result's files and fields without what choosing a winner adds, which would tell a grader the arm."""
        choosing = [phase for phase, owner in self.phases(RESULT) if phase.chooses_from(owner)]
        added = {name for phase in choosing for name in (*phase.own_files, *phase.own_fields)}
        return {
            "files": {name: it for name, it in files.items() if name not in added},
            "fields": {name: it for name, it in fields.items() if name not in added},
        }

    def field_type(self, reference: Reference) -> FieldType | None:
        """The field's type, or None unless every phase that the reference can stand for has it with the same type."""
        kinds = [phase.fields(owner).get(reference.field) for phase, owner in self.phases(reference.phase)]
        return kinds[0] if kinds and kinds.count(kinds[0]) == len(kinds) else None


class ResolvedWorkflow(Frozen):
    name: str
    source: str = ""  # the workflow's path, or a built-in's name
    overrides: dict[str, Any] = {}  # the settings that the user gave
    experiment: bool = False
    dataset: Dataset = Dataset()
    columns: tuple[str, ...] = ()  # the dataset's columns that judges and scores need
    inputs: dict[str, DeclaredInput] = {}
    arms: dict[str, Arm]
    prepare: StoredPipeline = StoredPipeline()
    only_if: Conditions = ()
    score: Score | None = None
    also_score: tuple[FieldName, ...] = ()
    ranker: Members = ()
    compare: tuple[tuple[str, str], ...] = ()
    repeats: int = 1

    @property
    def score_kind(self) -> Literal["boolean", "number", "rank"] | None:
        if self.score is None or self.score == "rank":
            return self.score
        if isinstance(self.score, Match):
            return "boolean"
        return "boolean" if next(iter(self.arms.values())).field_type(self.score) == "boolean" else "number"

    @property
    def prepared(self) -> dict[str, str]:
        """The inputs that `prepare` fills, each with the file that fills it."""
        written = (name for phase in self.prepare.active_phases() for name in phase.written_files)
        return {PurePosixPath(name).stem: name for name in written if PurePosixPath(name).stem in self.inputs}

    @property
    def generated(self) -> set[str]:
        """The prepared inputs that a task needn't supply, because `prepare` doesn't read them."""
        return self.prepared.keys() - {name for phase in self.prepare.active_phases() for name in phase.uses}

    def pipelines(self) -> list[Pipeline]:
        return [self.prepare, *(pipeline for arm in self.arms.values() for pipeline in (arm.method, arm.judge))]

    def active_phases(self) -> list[Phase]:
        return [phase for pipeline in self.pipelines() for phase in pipeline.active_phases()]

    def tools(self) -> list[tuple[str, str]]:
        """Each tool that may be used, with the name of the phase that has it."""
        return list(dict.fromkeys((tool, phase.name) for phase in self.active_phases() for tool in phase.tool_names))

    def members(self) -> list[Member]:
        """Everyone who may be called."""
        teams = [phase.members for phase in self.active_phases()]
        return list(dict.fromkeys(member for team in [*teams, self.ranker] for member in team))
