"""The most and the fewest calls that a workflow makes, known before any is made. A call is one attempt by one agent."""

from collections.abc import Collection
from dataclasses import dataclass

from agentteam.language.phases import AskPhase, SandboxedPhase
from agentteam.language.phases.pick import PickPhase
from agentteam.language.phases.sandboxed import TRANSIENT_RETRIES
from agentteam.language.resolved import Arm, Pipeline, ResolvedWorkflow
from agentteam.language.schema import flatten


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
    ranker = Calls(1, 1 + TRANSIENT_RETRIES) * sum(str(member) not in free for member in workflow.ranker)
    return sum((_grading(workflow, arm, free) for arm in workflow.arms.values()), ranker) * workflow.repeats


def _grading(workflow: ResolvedWorkflow, arm: Arm, free: Collection[str]) -> Calls:
    also = {reference.phase for reference in workflow.also_score}
    sides = sum(
        phase.most_steps(arm.method) * rounds for phase, rounds in flatten(arm.method.phases) if phase.name in also
    )
    return _of(arm.judge, free) * (1 + sides)


def fewest_per_row(workflow: ResolvedWorkflow) -> int:
    """If nothing fails, every loop ends early and every phase is skipped that can be."""

    def fewest(pipeline: Pipeline) -> int:
        asking = [(phase, least) for phase, least, _ in pipeline.phase_rounds() if isinstance(phase, AskPhase)]
        return sum(phase.fewest_steps(pipeline) * rounds for phase, rounds in asking)

    arms = sum(fewest(arm.method) + fewest(arm.judge) * _has_result(arm.method) for arm in workflow.arms.values())
    return fewest(workflow.prepare) + (arms + len(workflow.ranker)) * workflow.repeats


def _has_result(method: Pipeline) -> bool:
    """Whether there is sure to be one to judge."""
    sure = [phase for phase, least, _ in method.phase_rounds() if least and phase.fewest_steps(method)]
    edited = [it.edits for it in sure if isinstance(it, SandboxedPhase) and it.most_steps(method) == 1]
    return any(name in method.result for name in (*edited, *(it.name for it in sure if not isinstance(it, PickPhase))))


def _of(pipeline: Pipeline, free: Collection[str]) -> Calls:
    total = Calls()
    for phase, _, rounds in pipeline.phase_rounds():
        if isinstance(phase, AskPhase) and (team := phase.team_size[1]):
            paid = sum("image" in phase.tools or str(member) not in free for member in phase.members)
            steps = min(team, paid) * (phase.most_steps(pipeline) // team) * rounds
            total += Calls(1, 1 + phase.most_retries(transient=True)) * steps
    return total
