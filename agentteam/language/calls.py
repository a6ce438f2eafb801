"""The most and the fewest calls that a workflow makes, known before any is made. A call is one attempt by one agent."""

from collections.abc import Collection
from dataclasses import dataclass

from agentteam.language.phases.sandboxed import TRANSIENT_RETRIES
from agentteam.language.pipeline import Pipeline, flatten
from agentteam.language.resolved import Arm, ResolvedWorkflow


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
    """The most calls for one row. Calls to the `free` members are not counted."""
    solving = sum((_of(arm.method, free) for arm in workflow.arms.values()), Calls())
    return _of(workflow.prepare, free) + solving * workflow.repeats + grading_per_row(workflow, free)


def grading_per_row(workflow: ResolvedWorkflow, free: Collection[str] = ()) -> Calls:
    ranker = Calls(1, 1 + TRANSIENT_RETRIES) * sum(str(member) not in free for member in workflow.ranker)
    return sum((_grading(workflow, arm, free) for arm in workflow.arms.values()), ranker) * workflow.repeats


def _grading(workflow: ResolvedWorkflow, arm: Arm, free: Collection[str]) -> Calls:
    """The judge grades the arm's result, and then each step that `also_score` names."""
    also = {reference.phase for reference in workflow.also_score}
    other_steps = sum(
        phase.most_steps(arm.method) * rounds for phase, rounds in flatten(arm.method.phases) if phase.name in also
    )
    return _of(arm.judge, free) * (1 + other_steps)


def fewest_per_row(workflow: ResolvedWorkflow) -> int:
    """The calls for one row if nothing fails, every loop ends early and every optional phase is skipped."""

    def fewest(pipeline: Pipeline) -> int:
        return sum(phase.fewest_calls(pipeline) * rounds for phase, rounds, _ in pipeline.phase_rounds())

    arms = sum(fewest(arm.method) + fewest(arm.judge) * _has_result(arm.method) for arm in workflow.arms.values())
    return fewest(workflow.prepare) + (arms + len(workflow.ranker)) * workflow.repeats


def _has_result(method: Pipeline) -> bool:
    """Whether the arm is certain to produce a result for its judge."""
    sure = [phase for phase, least, _ in method.phase_rounds() if least and phase.fewest_steps(method)]
    edited = [it.edited_input for it in sure if it.most_steps(method) == 1]
    return any(name in method.result for name in (*edited, *(it.name for it in sure if not it.picks_from)))


def _of(pipeline: Pipeline, free: Collection[str]) -> Calls:
    each_phase = (Calls(*phase.most_calls(pipeline, free)) * rounds for phase, _, rounds in pipeline.phase_rounds())
    return sum(each_phase, Calls())
