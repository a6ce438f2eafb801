"""The answers that members gave alone in an experiment with `also_score`. Other teams are worked out from these."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from agentteam.core.answers import equality
from agentteam.engine.retries import TRANSIENT
from agentteam.experiments.analysis import FINISHED, key_of
from agentteam.language.resolved import Arm, ResolvedWorkflow
from agentteam.language.schema import Match
from agentteam.language.values import Reference, options_in
from agentteam.store import first_round
from agentteam.store.reader import RunReader
from agentteam.store.records import TrialRecord

Method = Literal["solo", "cascade", "in-turn"]


class FirstAnswer(NamedTuple):
    vote: int | None  # the same for a trial's answers that a tally pools; None for a blank answer or a failed step
    score: float
    calls: int
    cost_usd: float | None


@dataclass(frozen=True)
class FirstAnswers:
    arm: str
    team_method: Method | None  # how several of these answers can be made into one
    rows: list[str]  # the row of each trial
    tries: dict[str, list[list[FirstAnswer]]]  # by member, then by try (`codex:3` has three), then by trial
    left_out: int = 0  # finished trials in which some member has no score

    def split_rows(self, *, by_vote: bool) -> set[str]:
        """The rows on which the members' scores differ or, `by_vote`, their answers."""
        by_trial = zip(*(column for columns in self.tries.values() for column in columns), strict=True)
        outcomes = ({(it.score, it.vote if by_vote else None) for it in answers} for answers in by_trial)
        return {row for row, distinct in zip(self.rows, outcomes, strict=True) if len(distinct) > 1}


def load(run: RunReader) -> FirstAnswers | None:
    """None unless some trial has a score for every member, since teams are compared on the same rows."""
    if not (source := _source(run.workflow)):
        return None
    arm, field = source
    steps = first_round.steps(run, arm, field.phase)
    inputs = run.workflow.inputs
    has_options = any(kind.is_options for kind in inputs.values())
    options = {row.id: options_in(inputs, row.inputs) for row in run.rows()} if has_options else {}
    trials = [
        (
            trial.row,
            _answers(steps.get(key_of(trial), ()), field.field, trial, run.workflow, options.get(trial.row, ())),
        )
        for trial in run.trials()
        if trial.arm == arm and trial.status in FINISHED
    ]
    columns: dict[str, list[FirstAnswer]] = {seat: [] for _, answers in trials for seat in answers}
    rows = []
    for row, answers in trials:
        scored = {seat: answer for seat, answer in answers.items() if answer}
        if len(scored) == len(columns) > 0:
            rows.append(row)
            for seat, answer in scored.items():
                columns[seat].append(answer)
    tries = defaultdict(list)
    for seat, column in columns.items():
        tries[seat.rpartition("#")[0]].append(column)
    method = _team_method(run.workflow, run.workflow.arms[arm])
    return FirstAnswers(arm, method, rows, dict(tries), len(trials) - len(rows)) if rows else None


def _source(workflow: ResolvedWorkflow) -> tuple[str, Reference] | None:
    """The arm with the largest scored first phase. Members of a later phase may have seen each other's work."""
    scored = {reference.phase: reference for reference in workflow.also_score}
    sizes = {}
    for name, arm in workflow.arms.items():
        first = next((phase for phase in arm.method.active_phases() if phase.members), None)
        if first and first.name in scored:
            sizes[name, scored[first.name]] = len(first.members)
    return max(sizes, key=sizes.__getitem__, default=None)


def _answers(
    steps: Sequence[first_round.BriefStep],
    field: str,
    trial: TrialRecord,
    workflow: ResolvedWorkflow,
    options: Sequence[str],
) -> dict[str, FirstAnswer | None]:
    """By seat, and None where there is no score. As with a trial, a failure is wrong, but an outage is not."""
    votes = equality.pool([step.fields.get(field) for step in steps], options=options)

    def answer(step: first_round.BriefStep, vote: int | None) -> FirstAnswer | None:
        score = trial.also_scores.get(step.id)
        if step.failure_kind not in (None, *TRANSIENT) and workflow.score_kind == "boolean":
            score = False
        if score is None:
            return None
        return FirstAnswer(vote, float(score), step.calls, step.cost_usd)

    return {step.seat: answer(step, vote) for step, vote in zip(steps, votes, strict=True)}


def _team_method(workflow: ResolvedWorkflow, arm: Arm) -> Method | None:
    """Work that is scored by tests, or by a field of its own, has no answer to vote on."""
    if isinstance(workflow.score, Match):
        return "cascade"
    judge = arm.judge.phase(workflow.score.phase) if isinstance(workflow.score, Reference) else None
    if judge and judge.members:
        return "cascade"
    return "in-turn" if workflow.score_kind == "boolean" else None
