"""What a trial has produced so far, and whether a condition holds of it."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Self

from agentteam.core.model import InputVersion, StepOutput
from agentteam.language.values import Condition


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
