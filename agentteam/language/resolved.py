"""What a run freezes of its workflow: everything but the rows, and nothing that needs a file outside the run."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from agentteam.core.model import FieldType, Frozen, Member
from agentteam.language.phases import AskPhase, Phase, SandboxedPhase, TeamRequest
from agentteam.language.phases.pick import PickPhase
from agentteam.language.schema import Blocks, Dataset, Match, Repeat, Score, flatten
from agentteam.language.values import Condition, FieldName, InputType, Many, Members, Reference

RESULT = "result"  # a judge's name for whatever the arm delivers
ONLY_ARM = "default"


class Pipeline(Frozen):
    """A list of phases, with the settings, personas and files that they use."""

    phases: Blocks = ()
    result: Annotated[tuple[str, ...], Many] = ()  # the first of these that ran
    inputs: dict[str, InputType] = {}
    settings: dict[str, Any] = {}
    personas: dict[str, str] = {}  # name -> text
    files: dict[str, str] = {}  # `./name` -> its source; in a stored run, its frozen copy
    tallies_each_item: bool = False  # False in runs stored by 0.2.0 or earlier, which count all of a `for_each` as one

    def phase(self, name: str) -> Phase | None:
        return next((phase for phase, _ in flatten(self.phases) if phase.name == name), None)

    def before(self, phase: Phase, name: str) -> Phase | None:
        """The phase of that name, if it stands before this one. Following these never leads in a circle."""
        earlier = takewhile(lambda each: each.name != phase.name, (each for each, _ in flatten(self.phases)))
        return next((each for each in earlier if each.name == name), None)

    def can_fail(self, conditions: Iterable[Condition]) -> bool:
        """Whether any of the conditions is left, once those on phases that are off have dropped out."""
        return any(not (phase := self.phase(each.phase)) or not self.is_off(phase) for each in conditions)

    def rounds(self, block: Repeat) -> tuple[int, int]:
        """The fewest and the most."""
        most = block.repeat.max
        least = min(max(block.repeat.min, 1), most) if block.until else most
        most = most if self.can_fail(block.until) else least
        return min(least, 1) if self.can_fail(block.stop_if) else least, most

    def phase_rounds(self) -> Iterator[tuple[Phase, int, int]]:
        """Each phase, with the fewest and the most rounds in which it runs."""
        for block in self.phases:
            least, most = self.rounds(block) if isinstance(block, Repeat) else (1, 1)
            for phase, _ in flatten((block,)):
                yield phase, 0 if self.can_fail((*block.when, *phase.when)) else least, most

    def fewest_outputs(self, reader: Phase, name: str) -> int:
        """How many steps' work of that phase the reader is sure to find, if nothing fails."""
        source = self.before(reader, name)
        sure = any(phase is source and least for phase, least, _ in self.phase_rounds())
        return source.fewest_steps(self) if source and sure and not self.is_off(source) else 0

    def longest_lists(self, phase: Phase) -> dict[str, int]:
        """For each of its lists that a `for_each` goes through, how many records it may hold."""
        limits: dict[str, int] = {}
        for each, _ in flatten(self.phases):
            if not isinstance(each, SandboxedPhase) or not each.for_each or self.is_off(each):
                continue
            if each.for_each.phase == phase.name and each.max and (field := each.for_each.field):
                limits[field] = min(each.max, limits.get(field, each.max))
        return limits

    def uses_candidates_of(self, phase: Phase) -> bool:
        """Whether one of its edits is picked, or all of them are delivered."""
        picks = (each for each, _ in flatten(self.phases) if isinstance(each, PickPhase))
        return phase.name in self.result or any(each.pick == phase.name for each in picks)

    def is_off(self, phase: Phase) -> bool:
        """Whether the settings leave the phase nothing to do, such as by an empty team or command."""
        return phase.is_off(self, self.settings)

    def active_phases(self) -> list[Phase]:
        return [phase for phase, rounds in flatten(self.phases) if rounds and not self.is_off(phase)]

    def calls_and_personas(self, request: TeamRequest) -> tuple[int, tuple[str, ...]]:
        """The most calls that one member of the requested team makes, and the personas to bind to the team."""
        asking = [(it, rounds) for it, rounds in flatten(self.phases) if isinstance(it, AskPhase) and it.ask == request]
        return sum(rounds for _, rounds in asking), next((it.personas for it, _ in asking if it.personas), ())


class Arm(Frozen):
    method: Pipeline
    judge: Pipeline = Pipeline()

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
        """None unless every phase that it can stand for has the field, with one type."""
        kinds = [phase.fields(owner).get(reference.field) for phase, owner in self.phases(reference.phase)]
        return kinds[0] if kinds and kinds.count(kinds[0]) == len(kinds) else None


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
        written = (name for phase in self._preparing() for name in phase.writes)
        return {PurePosixPath(name).stem: name for name in written if PurePosixPath(name).stem in self.inputs}

    @property
    def generated(self) -> set[str]:
        """Those among them that no task has to supply, because `prepare` makes them from nothing."""
        return self.prepared.keys() - {name for phase in self._preparing() for name in phase.uses}

    def _preparing(self) -> list[SandboxedPhase]:
        return [phase for phase in self.prepare.active_phases() if isinstance(phase, SandboxedPhase)]

    def pipelines(self) -> list[Pipeline]:
        return [self.prepare, *(pipeline for arm in self.arms.values() for pipeline in (arm.method, arm.judge))]

    def active_phases(self) -> list[Phase]:
        return [phase for pipeline in self.pipelines() for phase in pipeline.active_phases()]

    def tools(self) -> list[tuple[str, str]]:
        """Each tool that may be used, with the name of the phase that has it."""
        asking = (phase for phase in self.active_phases() if isinstance(phase, AskPhase))
        return list(dict.fromkeys((tool, phase.name) for phase in asking for tool in phase.tools))

    def members(self) -> list[Member]:
        """Everyone who may be called."""
        teams = [phase.members for phase in self.active_phases()]
        return list(dict.fromkeys(member for team in [*teams, self.ranker] for member in team))
