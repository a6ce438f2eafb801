"""What a trial has produced so far, whether a condition holds on it, and the plans that a phase can return."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Self

from agentteam.core.model import Effort, InputVersion, Member, StepOutput, Tool
from agentteam.language.values import Condition


@dataclass
class TrialState:
    """The latest value of every name in a trial."""

    inputs: dict[str, InputVersion]
    outputs: dict[str, Sequence[StepOutput]] = field(default_factory=dict)  # for each phase, its steps that succeeded
    columns: Mapping[str, str] = field(default_factory=dict)  # The row's other columns are given only to judges.
    notes: tuple[str, ...] = ()  # from `prepare`
    failures: dict[str, int] = field(default_factory=dict)  # by phase, how many steps failed
    items: dict[str, dict[str, int]] = field(default_factory=dict)  # by phase and `for_each` item, how many steps ran
    earlier: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by input, the fingerprints that it has had
    candidates: dict[str, Sequence[StepOutput]] = field(default_factory=dict)  # by input, edits that await a pick
    refused: set[str] = field(default_factory=set)  # The inputs whose latest edits were all unfit to be picked.
    subjects: dict[str, StepOutput] = field(default_factory=dict)  # by step id, the edit that a step examined
    skipped: set[str] = field(default_factory=set)  # phases whose conditions didn't hold when they were last reached
    off: set[str] = field(default_factory=set)  # phases with nothing to do, such as an empty team
    # For each phase, the ids of the edits in which it found no file to restore or spoil. The empty string stands for
    # the unedited input.
    spared: dict[str, set[str]] = field(default_factory=dict)

    def branch(self) -> Self:
        """A copy that can be changed without affecting this state."""
        return replace(self, **{name: copy(value) for name, value in vars(self).items()})

    def take(self, phase: str, outputs: Sequence[StepOutput], steps: int, *, several: bool) -> None:
        """Record a phase's outputs. If it can have `several` steps, its edits are only candidates until a pick."""
        self.outputs.pop(phase, None)  # This keeps the phases in the order in which they last ran.
        self.outputs[phase], self.failures[phase] = outputs, steps - len(outputs)
        self.skipped.discard(phase)
        for version in (output.version for output in outputs if output.version):
            if several:
                self.candidates[version.name] = outputs
            else:
                self._advance(version)

    def _advance(self, version: InputVersion) -> None:
        """Make this version the input's current one."""
        self.earlier[version.name] = (*self.earlier.get(version.name, ()), self.inputs[version.name].fingerprint)
        self.inputs[version.name] = version
        self.refused.discard(version.name)
        candidates = self.candidates.pop(version.name, ())
        # Later phases read only about the edit that was picked.
        if any(each.version == version for each in candidates):
            losers = {each.id for each in candidates if each.version != version}
            self.outputs = {name: self.without(losers, name) for name in self.outputs}

    def without(self, edits: set[str], phase: str) -> list[StepOutput]:
        """The phase's outputs, leaving out these edits and the steps that examined them."""
        return [each for each in self.outputs.get(phase, ()) if self.subjects.get(each.id, each).id not in edits]

    def current(self, phase: str) -> Sequence[StepOutput]:
        """The phase's outputs, or none if it was skipped this time, because its old outputs were about earlier work."""
        return () if phase in self.skipped else self.outputs.get(phase, ())

    def edits(self, phase: str) -> Sequence[StepOutput]:
        """The phase's edits that can be tested and picked. A skipped phase has only those that still await a pick."""
        outputs = self.outputs.get(phase, ())
        return outputs if outputs in self.candidates.values() else self.current(phase)

    def outdated(self, phase: str, rivals: Iterable[str]) -> bool:
        """Whether the phase was skipped after it last ran, and one of the `rivals` has produced newer work."""
        ran = [name for name, outputs in self.outputs.items() if outputs]
        return phase in self.skipped and phase in ran and not set(ran[ran.index(phase) + 1 :]).isdisjoint(rivals)

    def unmet(self, conditions: Iterable[Condition], edit: StepOutput | None = None) -> list[Condition]:
        """The conditions that are false, overall or for one edit. Those on a phase that `drops_out` are ignored."""
        return [each for each in conditions if not self.drops_out(each.phase, edit) and not self._holds(each, edit)]

    def drops_out(self, phase: str, edit: StepOutput | None = None) -> bool:
        """Whether the phase has nothing to do: it is switched off, or it found no file to restore or spoil."""
        spared = set() if phase in self.skipped else self.spared.get(phase, set())
        return phase in self.off or (edit.id in spared if edit else bool(spared) and not self.outputs[phase])

    def _holds(self, condition: Condition, edit: StepOutput | None) -> bool:
        outputs = [it for it in self.current(condition.phase) if not edit or self.subjects.get(it.id, it).id == edit.id]
        return (bool(outputs) and all(meets(output, condition) for output in outputs)) != condition.negated


def meets(output: StepOutput, condition: Condition) -> bool:
    """Whether one step's field has the value that the condition tests for. A `not` in the condition is not applied."""
    value = output.field(condition.field)
    if condition.equals is not None:
        return isinstance(value, str) and value.strip().casefold() == condition.equals.casefold()
    return value is not None and bool(value if condition.at_least is None else value >= condition.at_least)


@dataclass(frozen=True)
class Task:
    """Who does what in a sandbox. The engine adds the inbox, the working copy and the contract."""

    prompt: str  # If there is no member, this is a shell command.
    index: int = 0  # the member's position in the team
    member: Member | None = None
    seat: str = ""
    persona: str | None = None
    system: str = ""
    tools: tuple[Tool, ...] = ()
    effort: Effort | None = None


@dataclass(frozen=True)
class Decision:
    """A step that starts no process."""

    basis: object  # Everything that the decision depends on, as JSON. It is hashed into the step's id.
    fields: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)  # the files of other steps that it passes on
    texts: Mapping[str, str] = field(default_factory=dict)  # files of its own, by name
    note: str = ""  # for the user
    error: str = ""  # why the step failed
    version: InputVersion | None = None  # the input's next version, if it picks an edit
    refuses: str | None = None  # An input none of whose edits was fit. The trial isn't done until it has a new version.
    waiting: bool = False  # The decision is a person's, who is shown the files and hasn't answered yet.


@dataclass(frozen=True)
class Decisions:
    """A step for each item that a `for_each` went through."""

    each: Sequence[Decision]
