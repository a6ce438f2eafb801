"""What a run freezes of its workflow: everything but the rows, and nothing that needs a file outside the run."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, Literal

from agentteam.model import FieldType, Frozen, Member
from agentteam.workflow.schema import Blocks, Dataset, Match, Phase, Score, flatten
from agentteam.workflow.template import names, whole_name
from agentteam.workflow.values import FieldName, InputType, Members, Reference

RESULT = "result"  # a judge's name for whatever the arm delivers
ONLY_ARM = "default"
STANDINGS_FILE = "standings.md"
_OWN_FIELDS: dict[str, dict[str, FieldType]] = {
    "ask": {},
    "run": {"passed": "boolean"},
    "tally": {"winner": "text", "scores": "scores", "support": "fraction", "settled": "boolean"},
}


class Pipeline(Frozen):
    """Phases that are ready to walk."""

    phases: Blocks = ()
    result: str | None = None
    inputs: dict[str, InputType] = {}
    settings: dict[str, Any] = {}
    personas: dict[str, str] = {}  # name -> text
    files: dict[str, str] = {}  # `./name` -> its source; in a stored run, its frozen copy

    def phase(self, name: str) -> Phase | None:
        return next((phase for phase, _ in flatten(self.phases) if phase.name == name), None)

    def skips(self, phase: Phase) -> bool:
        """Whether the phase has an empty team or command, or tallies one that has."""
        if phase.tally:
            counted = self.phase(phase.tally.phase)
            return counted is not None and counted.verb != "tally" and self.skips(counted)
        if name := whole_name(phase.run):
            return name in self.settings and self.settings[name] in (None, "")
        return not (phase.ask or phase.run.strip())

    def active_phases(self) -> list[Phase]:
        return [phase for phase, rounds in flatten(self.phases) if rounds and not self.skips(phase)]

    def candidates(self, phase: Phase) -> Phase | None:
        """The phase whose work a tally chooses from."""
        counted = self.phase(phase.tally.phase) if phase.tally else None
        if counted and phase.tally and counted.returns.get(phase.tally.field) == "ballot":
            return next(filter(None, map(self.phase, counted.reads)), None)
        return counted

    def fields(self, phase: Phase) -> dict[str, FieldType]:
        """The fields that a phase yields. A tally passes on the winner's."""
        source = self.candidates(phase) if phase.tally else phase
        return {**(source.returns if source else {}), **_OWN_FIELDS[phase.verb]}


class Arm(Frozen):
    method: Pipeline
    judge: Pipeline = Pipeline()

    def phase(self, name: str) -> Phase | None:
        name = (self.method.result or "") if name == RESULT else name
        return self.judge.phase(name) or self.method.phase(name)

    def blind(self, files: Mapping[str, str], fields: Mapping[str, Any]) -> dict[str, Any]:
        """A result's files and fields without what a tally adds, which would tell a grader the arm."""
        tallied = (phase := self.phase(RESULT)) and phase.tally
        return {
            "files": {name: it for name, it in files.items() if not (tallied and name == STANDINGS_FILE)},
            "fields": {name: it for name, it in fields.items() if not (tallied and name in _OWN_FIELDS["tally"])},
        }

    def field_type(self, reference: Reference) -> FieldType | None:
        phase = self.phase(reference.phase)
        owner = self.judge if self.judge.phase(reference.phase) else self.method
        return owner.fields(phase).get(reference.field) if phase else None


class ResolvedWorkflow(Frozen):
    name: str
    source: str = ""  # the workflow's path, or a built-in's name
    overrides: dict[str, Any] = {}  # the settings that the user gave
    experiment: bool = False
    dataset: Dataset = Dataset()
    columns: tuple[str, ...] = ()  # those that judges and scores need
    inputs: dict[str, InputType] = {}
    arms: dict[str, Arm]
    prepare: Pipeline = Pipeline()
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
        written = (name for phase in self.prepare.active_phases() for name in phase.writes)
        return {PurePosixPath(name).stem: name for name in written if PurePosixPath(name).stem in self.inputs}

    @property
    def generated(self) -> set[str]:
        """Those among them that no task has to supply, because `prepare` makes them from nothing."""
        return self.prepared.keys() - {name for phase in self.prepare.active_phases() for name in _uses(phase)}

    def pipelines(self) -> list[Pipeline]:
        return [self.prepare, *(pipeline for arm in self.arms.values() for pipeline in (arm.method, arm.judge))]

    def active_phases(self) -> list[Phase]:
        return [phase for pipeline in self.pipelines() for phase in pipeline.active_phases()]

    def members(self) -> list[Member]:
        """Everyone who may be called."""
        teams = [phase.members for phase in self.active_phases()]
        return list(dict.fromkeys(member for team in [*teams, self.ranker] for member in team))


def _uses(phase: Phase) -> list[str | None]:
    texts = [*names(phase.prompt), *names(phase.system), whole_name(phase.run)]
    return [*texts, *phase.reads, phase.edits, phase.works_in]
