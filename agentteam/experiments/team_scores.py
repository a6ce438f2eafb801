"""What other teams would have scored with the answers that a run has stored, and which one to use."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from statistics import fmean

from agentteam.core.seeds import shuffled
from agentteam.experiments import first_answers
from agentteam.experiments.comparison import Comparison, ScoreKind, compare
from agentteam.experiments.first_answers import FirstAnswer, FirstAnswers, Method
from agentteam.store.reader import RunReader

MAX_MEMBERS = 8  # only the best so many are put into teams, whose number grows with the cube
FOLDS = 5

Names = tuple[str, ...]  # best first; a name that comes twice is two tries


@dataclass(frozen=True)
class TeamScore:
    method: Method
    members: Names
    mean: float
    calls: float  # per row, as is the cost
    cost_usd: float | None


@dataclass(frozen=True)
class Advice:
    team: TeamScore
    mean: float  # cross-validated, as is the comparison
    cascade_over_solo: Comparison | None  # None where there is no cascade
    best_over_next: Comparison | None  # of the single members, if there are two


@dataclass(frozen=True)
class TeamAnalysis:
    answers: FirstAnswers
    teams: Sequence[TeamScore]  # best first
    advice: Advice


def analyse_teams(run: RunReader) -> TeamAnalysis | None:
    answers, kind = first_answers.load(run), run.workflow.score_kind
    return evaluate(answers, kind, run.record().seed) if answers and kind else None


def evaluate(answers: FirstAnswers, kind: ScoreKind, seed: int) -> TeamAnalysis:
    replay = _Replay(answers, seed)
    teams = [replay.summary("solo", (name,)) for name in replay.ranking()]
    if answers.team_method:
        teams += [replay.summary(answers.team_method, each) for each in replay.teams(answers.team_method)]
    teams.sort(key=lambda team: (-team.mean, team.cost_usd or 0, team.calls))
    return TeamAnalysis(answers, teams, _advise(replay, teams, kind))


def _advise(replay: "_Replay", teams: Sequence[TeamScore], kind: ScoreKind) -> Advice:
    """The best of many teams looks better than it is, so each fold is scored by the choice that the others make."""
    solo, *others = [team for team in teams if team.method == "solo"]
    singles = {team.members[0]: replay.row_scores("solo", team.members) for team in [solo, *others[:1]]}
    lead = compare([(solo.members[0], others[0].members[0])], singles, kind)[0] if others else None
    cascade = next((team for team in teams if team.method == "cascade"), None)
    alone = replay.cross_validated("solo")
    if cascade is None:
        return Advice(solo, fmean(alone.values()), None, lead)
    together = replay.cross_validated("cascade")
    (gap,) = compare([("cascade", "solo")], {"cascade": together, "solo": alone}, kind)
    if gap.is_significant and (gap.difference or 0) > 0 and cascade.mean > solo.mean:
        return Advice(cascade, fmean(together.values()), gap, lead)
    return Advice(solo, fmean(alone.values()), gap, lead)


def _solo(answers: Sequence[FirstAnswer]) -> tuple[FirstAnswer, int]:
    return answers[0], 1


def _cascade(answers: Sequence[FirstAnswer]) -> tuple[FirstAnswer, int]:
    """As in cascade.yaml: the third is asked unless two agree, a tie goes to the first, and a blank doesn't vote."""
    first, second, third = answers
    if _agree(first, second):
        return first, 2
    if _agree(second, third) and not _agree(first, third):
        return second, 3
    return next((each for each in (first, second) if each.vote is not None), third), 3


def _agree(one: FirstAnswer, other: FirstAnswer) -> bool:
    return one.vote is not None and one.vote == other.vote


def _in_turn(answers: Sequence[FirstAnswer]) -> tuple[FirstAnswer, int]:
    return next(((each, asked) for asked, each in enumerate(answers, 1) if each.score), (answers[-1], len(answers)))


# Each gives the team's answer, and how many members were asked for it.
_RULES: dict[Method, Callable[[Sequence[FirstAnswer]], tuple[FirstAnswer, int]]] = {
    "solo": _solo,
    "cascade": _cascade,
    "in-turn": _in_turn,
}


class _Replay:
    """Scores any team on the stored answers. The unit is the row, whose repetitions are averaged."""

    def __init__(self, answers: FirstAnswers, seed: int) -> None:
        self._answers = answers
        self._repetitions = Counter(answers.rows)
        order = shuffled(sorted(self._repetitions), seed, "folds")
        self._folds = [order[start::FOLDS] for start in range(FOLDS)]
        self._fold_totals: dict[tuple[Method, Names], list[float]] = {}

    def ranking(self, without_fold: int | None = None) -> list[str]:
        return sorted(self._answers.tries, key=lambda name: -self._total("solo", (name,), without_fold))

    def teams(self, method: Method, without_fold: int | None = None) -> Iterator[Names]:
        best = self.ranking(without_fold)[:MAX_MEMBERS]
        tries = Counter({name: len(self._answers.tries[name]) for name in best})
        for size in {"solo": [1], "cascade": [3], "in-turn": [2, 3]}[method]:
            yield from (team for team in combinations_with_replacement(best, size) if Counter(team) <= tries)
        if method == "in-turn" and len(best) > 3:
            yield tuple(best)

    def summary(self, method: Method, team: Names) -> TeamScore:
        rule, trials = _RULES[method], len(self._answers.rows) * self._rotations(team)
        asked = [each for _, answers in self._trials(team) for each in answers[: rule(answers)[1]]]
        costs = [each.cost_usd for each in asked if each.cost_usd is not None]
        return TeamScore(
            method,
            team,
            mean=round(self._total(method, team) / len(self._repetitions), 10),
            calls=sum(each.calls for each in asked) / trials,
            cost_usd=round(math.fsum(costs) / trials, 10) if len(costs) == len(asked) else None,
        )

    def cross_validated(self, method: Method) -> dict[str, float]:
        """Each row's score under the team that is best on the other folds."""
        scores: dict[str, float] = {}
        for fold, rows in enumerate(self._folds):
            totals = {team: self._total(method, team, fold) for team in self.teams(method, fold)}
            chosen = self.row_scores(method, max(totals, key=totals.__getitem__))
            scores |= {row: chosen[row] for row in rows}
        return scores

    def _total(self, method: Method, team: Names, without_fold: int | None = None) -> float:
        if (method, team) not in self._fold_totals:
            scores = self.row_scores(method, team)
            self._fold_totals[method, team] = [math.fsum(scores[row] for row in rows) for rows in self._folds]
        totals = enumerate(self._fold_totals[method, team])
        return round(math.fsum(total for fold, total in totals if fold != without_fold), 9)

    def row_scores(self, method: Method, team: Names) -> dict[str, float]:
        rule, rotations, sums = _RULES[method], self._rotations(team), dict.fromkeys(self._repetitions, 0.0)
        for row, answers in self._trials(team):
            sums[row] += rule(answers)[0].score
        return {row: total / (self._repetitions[row] * rotations) for row, total in sums.items()}

    def _trials(self, team: Names) -> Iterator[tuple[str, tuple[FirstAnswer, ...]]]:
        """A member's tries take its places in rotation, so that a lucky try is never picked out."""
        for shift in range(self._rotations(team)):
            columns = []
            for place, name in enumerate(team):
                tries = self._answers.tries[name]
                columns.append(tries[(shift + place) % len(tries)])
            yield from zip(self._answers.rows, zip(*columns, strict=True), strict=True)

    def _rotations(self, team: Names) -> int:
        return max(len(self._answers.tries[name]) for name in team)
