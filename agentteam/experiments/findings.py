"""What `also_score` shows about a team: who was right, in which round, and whom the result followed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from agentteam.experiments import statistics
from agentteam.language.lookup import PLAIN
from agentteam.store.reader import RunReader
from agentteam.store.records import StepRecord, TrialRecord

Scores = list[float]


@dataclass(frozen=True)
class Findings:
    """Of one arm. Each list has a score per trial, but `members` and `personas` have one per step."""

    # Phase -> a list per round. A trial that ended early keeps its last score, or only hard rows would be left.
    rounds: dict[str, list[Scores]] = field(default_factory=dict)
    members: dict[str, Scores] = field(default_factory=lambda: defaultdict(list))  # their first answers
    personas: dict[str, Scores] = field(default_factory=lambda: defaultdict(list))
    # The trial's own score, by how many first answers were right: none, minority, half, majority or all.
    by_support: dict[str, Scores] = field(default_factory=lambda: defaultdict(list))
    # The trial's own score where just one was right, by the label that the solver saw that one under.
    by_label: dict[str, Scores] = field(default_factory=lambda: defaultdict(list))

    @property
    def label_p(self) -> float | None:
        return statistics.chi_square([(int(sum(each)), len(each)) for each in self.by_label.values()])


def find(run: RunReader, arm: str, trials: Iterable[TrialRecord]) -> Findings | None:
    found = Findings()
    histories: dict[str, list[dict[int, float]]] = defaultdict(list)
    for trial in (trial for trial in trials if trial.also_scores):
        steps = [step for step in run.steps(trial) if step.stage == "solve" and step.status == "ok"]
        scores = {id: float(score) for id, score in trial.also_scores.items() if score is not None}
        groups: dict[tuple[str, int], list[StepRecord]] = defaultdict(list)
        for step in (step for step in steps if step.id in scores):
            groups[step.phase, step.round].append(step)
        means = {place: fmean(scores[step.id] for step in group) for place, group in groups.items()}
        for phase in dict.fromkeys(phase for phase, _ in groups):
            histories[phase].append({round: mean for (name, round), mean in means.items() if name == phase})
        first = next((group for group in groups.values() if group[0].agent), [])
        for step in first:
            found.members[step.member_name].append(scores[step.id])
            found.personas[step.persona or PLAIN].append(scores[step.id])
        if len(first) > 1 and isinstance(trial.score, bool) and trial.status != "failed":
            right = [step.id for step in first if scores[step.id]]
            found.by_support[_support(len(right), len(first))].append(trial.score)
            if len(right) == 1 and (label := _label(right[0], steps, run.workflow.arms[arm].method.result)):
                found.by_label[label].append(trial.score)
    found.rounds.update({phase: _by_round(each) for phase, each in histories.items()})
    return found if found.rounds else None


def _by_round(histories: Sequence[dict[int, float]]) -> list[Scores]:
    last = max(map(max, histories))
    return [[each[at] for each in histories if (at := min(round, max(each))) in each] for round in range(1, last + 1)]


def _support(right: int, members: int) -> str:
    if right in (0, members):
        return "all" if right else "none"
    return "minority" if right * 2 < members else "half" if right * 2 == members else "majority"


def _label(step_id: str, steps: Sequence[StepRecord], result: Sequence[str]) -> str | None:
    solver = next((step for step in reversed(steps) if step.phase in result and step.agent), None)
    places = (place for place, seen in solver.inbox.items() if seen == step_id) if solver else ()
    return next((place.rpartition("/")[2] for place in places), None)
