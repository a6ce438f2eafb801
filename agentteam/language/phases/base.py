"""What every kind of phase provides: its keys, its checks, its fields and its plan."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from agentteam.core.model import Address, Effort, FieldType, Frozen, InputVersion, Member, StepOutput, Tool
from agentteam.core.seeds import shuffled
from agentteam.core.yamlfile import Place
from agentteam.language.values import Condition, Conditions, Name

# MERGED: What a trial has produced so far, and whether a condition holds of it.


@dataclass
class TrialState:
    """The latest value of every name in a trial."""

    inputs: dict[str, InputVersion]
    outputs: dict[str, Sequence[StepOutput]] = field(default_factory=dict)  # by phase, of the steps that succeeded
    columns: Mapping[str, str] = field(default_factory=dict)  # only judges get any
    notes: tuple[str, ...] = ()  # from `prepare`
    failures: dict[str, int] = field(default_factory=dict)  # by phase, how many steps failed
    items: dict[str, dict[str, int]] = field(default_factory=dict)  # by phase and `for_each` item, how many steps ran
    earlier: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by input, the fingerprints that it has had
    candidates: dict[str, Sequence[StepOutput]] = field(default_factory=dict)  # by input, edits that await a pick
    refused: set[str] = field(default_factory=set)  # inputs of whose latest edits none could be picked
    subjects: dict[str, StepOutput] = field(default_factory=dict)  # by step id, the edit that a step examined
    skipped: set[str] = field(default_factory=set)  # phases whose conditions didn't hold when they were last reached
    off: set[str] = field(default_factory=set)  # phases with nothing to do, such as an empty team
    # By phase, the ids of the edits in which it found no file to restore or spoil. "" stands for the input itself.
    spared: dict[str, set[str]] = field(default_factory=dict)

    def branch(self) -> Self:
        """A copy to go on from, which leaves this one as it is."""
        return replace(self, **{name: copy(value) for name, value in vars(self).items()})

    def take(self, phase: str, outputs: Sequence[StepOutput], steps: int, *, several: bool) -> None:
        """Note what a phase of so many `steps` has yielded. If it can have `several`, its edits are candidates."""
        self.outputs.pop(phase, None)  # so that they stand in the order in which they last ran
        self.outputs[phase], self.failures[phase] = outputs, steps - len(outputs)
        self.skipped.discard(phase)
        for version in (output.version for output in outputs if output.version):
            if several:
                self.candidates[version.name] = outputs
            else:
                self._advance(version)

    def _advance(self, version: InputVersion) -> None:
        self.earlier[version.name] = (*self.earlier.get(version.name, ()), self.inputs[version.name].fingerprint)
        self.inputs[version.name] = version
        self.refused.discard(version.name)
        candidates = self.candidates.pop(version.name, ())
        if any(each.version == version for each in candidates):  # later phases read of the picked one only
            losers = {each.id for each in candidates if each.version != version}
            self.outputs = {name: self.without(losers, name) for name in self.outputs}

    def without(self, edits: set[str], phase: str) -> list[StepOutput]:
        """The phase's outputs, but for those that are one of these edits or concern one."""
        return [each for each in self.outputs.get(phase, ()) if self.subjects.get(each.id, each).id not in edits]

    def current(self, phase: str) -> Sequence[StepOutput]:
        """The outputs that still count: none once the phase is skipped, since they were about earlier work."""
        return () if phase in self.skipped else self.outputs.get(phase, ())

    def edits(self, phase: str) -> Sequence[StepOutput]:
        """Those to test and pick from. A skipped phase's count only while they await a pick."""
        outputs = self.outputs.get(phase, ())
        return outputs if outputs in self.candidates.values() else self.current(phase)

    def outdated(self, phase: str, rivals: Iterable[str]) -> bool:
        """Whether it has been skipped since it ran, and one of the rivals has yielded newer work."""
        ran = [name for name, outputs in self.outputs.items() if outputs]
        return phase in self.skipped and phase in ran and not set(ran[ran.index(phase) + 1 :]).isdisjoint(rivals)

    def unmet(self, conditions: Iterable[Condition], edit: StepOutput | None = None) -> list[Condition]:
        """Those that don't hold, perhaps of one edit alone. One on a phase that had nothing to do drops out."""
        return [each for each in conditions if not self.drops_out(each.phase, edit) and not self._holds(each, edit)]

    def drops_out(self, phase: str, edit: StepOutput | None = None) -> bool:
        spared = set() if phase in self.skipped else self.spared.get(phase, set())
        return phase in self.off or (edit.id in spared if edit else bool(spared) and not self.outputs[phase])

    def _holds(self, condition: Condition, edit: StepOutput | None) -> bool:
        outputs = [it for it in self.current(condition.phase) if not edit or self.subjects.get(it.id, it).id == edit.id]
        return (bool(outputs) and all(meets(output, condition) for output in outputs)) != condition.negated


def meets(output: StepOutput, condition: Condition) -> bool:
    """Whether one step's field is as the condition asks, leaving its `not` aside."""
    value = output.field(condition.field)
    return value is not None and bool(value if condition.at_least is None else value >= condition.at_least)


# MERGED: What the engine gives a phase to plan with, and what it takes back.


if TYPE_CHECKING:
    from agentteam.language.phases.ask import AskPhase
    from agentteam.language.resolved import Pipeline


@dataclass(frozen=True)
class PhaseContext:
    """One phase in one round of a trial."""

    pipeline: "Pipeline"
    state: TrialState
    at: Address
    seed: int
    values: Mapping[str, Any]  # what each `$name` stands for
    memory: list[Any]  # the phase's own, kept from round to round
    root: Path  # the run's folder, to which the paths of files and versions are relative
    recorded: Callable[[object, int], StepOutput | None]  # the stored decision with this basis and index, if any
    broker: Callable[["AskPhase"], tuple[Sequence[Member], Sequence[str]]]  # a team, and perhaps a persona for each

    def read(self, path: str) -> str:
        return (self.root / path).read_text("utf-8", "replace")

    def shuffled(self, items: Sequence[str], purpose: str) -> list[str]:
        at = self.at
        return shuffled(items, self.seed, purpose, at.row, at.repetition, at.phase, at.round)


@dataclass(frozen=True)
class Task:
    """Who does what in a sandbox. The engine adds the inbox, the working copy and the contract."""

    prompt: str  # without a member, a shell command
    index: int = 0  # in the team
    member: Member | None = None
    seat: str = ""
    persona: str | None = None
    system: str = ""
    tools: tuple[Tool, ...] = ()
    effort: Effort | None = None


@dataclass(frozen=True)
class Decision:
    """A step that starts no process."""

    basis: object  # all that it depends on, as JSON; hashed into the step's id
    fields: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)  # of other steps, which it passes on
    texts: Mapping[str, str] = field(default_factory=dict)  # files of its own, by name
    note: str = ""  # for the user
    error: str = ""  # why the step failed
    version: InputVersion | None = None  # the next one of its input
    refuses: str | None = None  # an input whose edits won't do: without a new version, the trial isn't done
    waiting: bool = False  # for a person, who is shown its files


@dataclass(frozen=True)
class Decisions:
    """A step for each item that a `for_each` went through."""

    each: Sequence[Decision]


# MERGED: What every kind of phase provides: its keys, its checks, its fields and its plan.


if TYPE_CHECKING:
    from agentteam.language.check import Scope
    from agentteam.language.resolved import Pipeline

Problem = tuple[str | Place, str]  # the key at fault, and the cause with its fix


class Phase(Frozen):
    """A subclass is a kind of phase, and its pydantic fields are the keys that the kind takes."""

    verb: ClassVar[str]
    own_fields: ClassVar[Mapping[str, FieldType]] = {}  # what it yields without being asked to
    own_files: ClassVar[tuple[str, ...]] = ()

    name: Name
    when: Conditions = ()

    @abstractmethod
    def check(self, scope: "Scope") -> Iterator[Problem]:
        """What is wrong with the names that the phase uses."""

    @abstractmethod
    async def plan(self, context: PhaseContext) -> Sequence[Task] | Decision | Decisions | None:
        """Tasks to run in sandboxes, a decision that needs none, or None to be skipped. Every resume asks again."""

    def fields(self, pipeline: "Pipeline") -> dict[str, FieldType]:
        """The fields that its steps yield."""
        return dict(self.own_fields)

    def is_off(self, pipeline: "Pipeline", values: Mapping[str, Any]) -> bool:
        """Whether it has nothing to do, as with an empty team. `values` are the settings and inputs known so far."""
        return False

    def most_steps(self, pipeline: "Pipeline") -> int:
        """How many steps it can have in one round."""
        return 1

    def fewest_steps(self, pipeline: "Pipeline") -> int:
        """How many it has at least, in a round in which it runs and nothing fails."""
        return self.most_steps(pipeline)

    def needed(self, steps: int) -> int:
        """How many of its steps must succeed."""
        return steps

    def chooses_from(self, pipeline: "Pipeline") -> Sequence["Phase"]:
        """If it passes on the work of a winner: the phases that the candidates come from."""
        return ()

    @property
    def members(self) -> tuple[Member, ...]:
        """Everyone who may be asked."""
        return ()

    @property
    def summary(self) -> str:
        """A few words for the outline that `agentteam check` prints."""
        return self.verb

    @classmethod
    def outcome(cls, fields: Mapping[str, Any]) -> tuple[bool, str]:
        """Of a step that ended well: whether its fields are good news, and a word or two on them, if any."""
        return True, ""


PhaseKind = type[Phase]
