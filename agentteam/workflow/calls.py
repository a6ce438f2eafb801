"""The most calls that a resolved workflow can make, known before any is made. A call is one attempt by one agent."""

from collections.abc import Collection
from dataclasses import dataclass

from agentteam.workflow.check import steps_per_round
from agentteam.workflow.resolved import Arm, Pipeline, ResolvedWorkflow
from agentteam.workflow.schema import Phase, flatten

RETRIES = 2
PATIENT_RETRIES = 5  # when the vendor is at fault


def retries(phase: Phase, *, transient: bool) -> int:
    if phase.retries is not None:
        return phase.retries
    return 0 if phase.verb == "run" and not transient else PATIENT_RETRIES if transient else RETRIES


@dataclass(frozen=True)
class Calls:
    first: int = 0  # if no attempt fails
    with_retries: int = 0

    def __add__(self, other: "Calls") -> "Calls":
        return Calls(self.first + other.first, self.with_retries + other.with_retries)

    def __mul__(self, times: int) -> "Calls":
        return Calls(self.first * times, self.with_retries * times)


def per_trial(workflow: ResolvedWorkflow, arm: Arm) -> Calls:
    return _of(arm.method, ()) + _grading(workflow, arm, ())


def per_row(workflow: ResolvedWorkflow, free: Collection[str] = ()) -> Calls:
    """Calls of the `free` members are left out."""
    solving = sum((_of(arm.method, free) for arm in workflow.arms.values()), Calls())
    return _of(workflow.prepare, free) + solving * workflow.repeats + grading_per_row(workflow, free)


def grading_per_row(workflow: ResolvedWorkflow, free: Collection[str] = ()) -> Calls:
    ranker = Calls(1, 1 + PATIENT_RETRIES) * sum(str(member) not in free for member in workflow.ranker)
    return sum((_grading(workflow, arm, free) for arm in workflow.arms.values()), ranker) * workflow.repeats


def _grading(workflow: ResolvedWorkflow, arm: Arm, free: Collection[str]) -> Calls:
    also = {reference.phase for reference in workflow.also_score}
    sides = sum(steps_per_round(phase) * rounds for phase, rounds in flatten(arm.method.phases) if phase.name in also)
    return _of(arm.judge, free) * (1 + sides)


def _of(pipeline: Pipeline, free: Collection[str]) -> Calls:
    asked = [(phase, rounds) for phase, rounds in flatten(pipeline.phases) if phase.verb == "ask"]
    each = (Calls(1, 1 + retries(phase, transient=True)) * (_paid(phase, free) * rounds) for phase, rounds in asked)
    return sum(each, Calls())


def _paid(phase: Phase, free: Collection[str]) -> int:
    paid = sum("image" in phase.tools or str(member) not in free for member in phase.members)
    return min(steps_per_round(phase), paid)
