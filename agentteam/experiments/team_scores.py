"""Working out what other teams would have scored, from the answers that a run's members gave alone."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, combinations_with_replacement
from statistics import fmean
from typing import Literal, NamedTuple

from agentteam.core.answers import equality
from agentteam.core.seeds import shuffled
from agentteam.experiments.analysis import FINISHED, Comparison, ScoreKind, compare, first_score, key_of, score_of
from agentteam.language.resolved import Arm, ResolvedWorkflow
from agentteam.language.schema import Match
from agentteam.language.values import Reference, options_in
from agentteam.store import totals
from agentteam.store.reader import RunReader

MAX_MEMBERS = 8  # only this many of the best are tried in teams, because the number of teams grows as its cube
FOLDS = 5
FEWEST_TASKS = 10  # With fewer tasks in a repository, members are not ranked.

Names = tuple[str, ...]  # best first; a name that comes twice is two tries
Method = Literal["solo", "cascade", "in-turn"]


class FirstAnswer(NamedTuple):
    vote: int | None  # the same for a trial's answers that a tally pools; None for a blank answer or a failed step
    score: float
    calls: int
    cost_usd: float | None


_BySeat = dict[str, FirstAnswer | None]  # None if the seat has no score


@dataclass(frozen=True)
class FirstAnswers:
    arm: str
    team_method: Method | None  # how several of these answers can be made into one
    rows: list[str]  # the row of each trial
    tries: dict[str, list[list[FirstAnswer]]]  # by member, then by try (`ann:3` has three), then by trial
    left_out: int = 0  # finished trials in which some member has no score

    def split_rows(self, *, by_vote: bool) -> set[str]:
        """Return the rows on which the members' scores differ. With `by_vote`, different answers count too."""
        by_trial = zip(*(column for columns in self.tries.values() for column in columns), strict=True)
        outcomes = ({(it.score, it.vote if by_vote else None) for it in answers} for answers in by_trial)
        return {row for row, distinct in zip(self.rows, outcomes, strict=True) if len(distinct) > 1}


def load(run: RunReader) -> FirstAnswers | None:
    """Load the trials in which every member has a score, so that all teams are compared on the same rows."""
    if not (source := _source(run.workflow)):
        return _from_own_arms(run)
    arm, field = source
    steps = run.first_round(arm, field.phase)
    inputs = run.workflow.inputs
    has_options = any(kind.is_options for kind in inputs.values())
    options = {row.id: options_in(inputs, row.inputs) for row in run.rows()} if has_options else {}
    trials = []
    for trial in (it for it in run.trials() if it.arm == arm and it.status in FINISHED):
        own = steps.get(key_of(trial), ())
        votes = equality.pool([step.fields.get(field.field) for step in own], options=options.get(trial.row, ()))
        scores = (first_score(step, trial, run.workflow.score_kind) for step in own)
        answers = {
            step.seat: None if score is None else FirstAnswer(vote, score, step.calls, step.cost_usd)
            for step, vote, score in zip(own, votes, scores, strict=True)
        }
        trials.append((trial.row, answers))
    return _complete(arm, _team_method(run.workflow, run.workflow.arms[arm]), trials)


def _complete(arm: str, method: Method | None, trials: Sequence[tuple[str, _BySeat]]) -> FirstAnswers | None:
    """Keep the trials in which every seat has a score. Each is given with its row."""
    seats = dict.fromkeys(seat for _, answers in trials for seat in answers)
    whole = [(row, answers) for row, answers in trials if seats and all(map(answers.get, seats))]
    tries = defaultdict(list)
    for seat in seats:
        tries[seat.rpartition("#")[0]].append([it for _, answers in whole if (it := answers[seat])])
    rows = [row for row, _ in whole]
    return FirstAnswers(arm, method, rows, dict(tries), len(trials) - len(rows)) if rows else None


def _from_own_arms(run: RunReader) -> FirstAnswers | None:
    """The results of members who each have an arm of their own, as under `each_of`."""
    workflow, kind = run.workflow, run.workflow.score_kind
    arms = {name: arm for name, arm in workflow.arms.items() if arm.member}
    if not arms:
        return None
    spent = {key: usage for purpose, key, usage in totals.usage(run) if purpose == "solve"}
    by_trial: dict[tuple[str, int], _BySeat] = defaultdict(lambda: {f"{name}#1": None for name in arms})
    for trial in (it for it in run.trials() if it.arm in arms and it.status in FINISHED and not it.left_out):
        answers, usage = by_trial[trial.row, trial.repetition], spent.get(key_of(trial), totals.Usage())
        if (score := score_of(trial, kind)) is not None:
            answers[f"{trial.arm}#1"] = FirstAnswer(None, score, usage.calls, usage.cost_usd)
    method = _team_method(workflow, next(iter(arms.values())))
    return _complete("", method if method == "in-turn" else None, [(row, it) for (row, _), it in by_trial.items()])


def _source(workflow: ResolvedWorkflow) -> tuple[str, Reference] | None:
    """Choose the arm with the largest scored first phase. In later phases, members may have seen each other's work."""
    scored = {reference.phase: reference for reference in workflow.also_score}
    sizes = {}
    for name, arm in workflow.arms.items():
        if (first := arm.method.first_to_ask()) and first.name in scored:
            sizes[name, scored[first.name]] = len(first.members)
    return max(sizes, key=sizes.__getitem__, default=None)


def _team_method(workflow: ResolvedWorkflow, arm: Arm) -> Method | None:
    """Choose how to combine the answers. Work that is scored by tests or by its own field can't be voted on."""
    if isinstance(workflow.score, Match):
        return "cascade"
    judge = arm.judge.phase(workflow.score.phase) if isinstance(workflow.score, Reference) else None
    if judge and judge.members:
        return "cascade"
    return "in-turn" if workflow.score_kind == "boolean" else None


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
class Shortlist:
    """Whom to use for changes to a repository. So few tasks can expose a weak member, but can't rank strong ones."""

    gaps: Sequence[Comparison]  # the member who looks best, against each other one
    executors: Names  # the members who aren't significantly behind, by their cost for a solved task


@dataclass(frozen=True)
class TeamAnalysis:
    answers: FirstAnswers
    teams: Sequence[TeamScore]  # best first, unless there are too few tasks to rank them
    advice: Advice
    edits_repository: bool = False
    shortlist: Shortlist | None = None

    @property
    def is_ranked(self) -> bool:
        """False if every score is zero, and for too few tasks in a repository."""
        return any(team.mean for team in self.teams) and (not self.edits_repository or self.shortlist is not None)


def analyse_teams(run: RunReader) -> TeamAnalysis | None:
    """Return None if no member has scores of its own. Ranks don't count, as they only order the arms that were run."""
    workflow, kind, seed = run.workflow, run.workflow.score_kind, run.record().seed
    if kind is None or kind == "rank" or not (answers := load(run)):
        return None
    found = evaluate(answers, kind, seed)
    results = {name for arm in workflow.arms.values() if arm.member for name in arm.method.result}
    if kind != "boolean" or not any(name in results and it.type.is_repository for name, it in workflow.inputs.items()):
        return found
    replay, order = _Replay(answers, seed), list(answers.tries)
    if len(set(answers.rows)) < FEWEST_TASKS:
        as_given = sorted(found.teams, key=lambda team: (len(team.members), sorted(map(order.index, team.members))))
        return replace(found, teams=as_given, edits_repository=True)
    return replace(found, edits_repository=True, shortlist=_shortlist(replay, found.teams))


def _shortlist(replay: "_Replay", teams: Sequence[TeamScore]) -> Shortlist:
    alone = {team.members[0]: team for team in teams if team.method == "solo"}
    scores = {name: replay.row_scores("solo", (name,)) for name in alone}
    # The best was chosen after seeing the scores, so the correction covers every pair.
    gaps = compare(list(combinations(alone, 2)), scores, "boolean")[: len(alone) - 1]
    behind = {gap.arms[1] for gap in gaps if gap.is_significant}

    def cost_per_solved(name: str) -> float:
        team = alone[name]
        return team.cost_usd / team.mean if team.mean and team.cost_usd is not None else math.inf

    return Shortlist(gaps, tuple(sorted((name for name in alone if name not in behind), key=cost_per_solved)))


def evaluate(answers: FirstAnswers, kind: ScoreKind, seed: int) -> TeamAnalysis:
    replay = _Replay(answers, seed)
    teams = [replay.summary("solo", (name,)) for name in replay.ranking()]
    if answers.team_method:
        teams += [replay.summary(answers.team_method, each) for each in replay.teams(answers.team_method)]
    teams.sort(key=lambda team: (-team.mean, team.cost_usd or 0, team.calls))
    return TeamAnalysis(answers, teams, _advise(replay, teams, kind))


def _advise(replay: "_Replay", teams: Sequence[TeamScore], kind: ScoreKind) -> Advice:
    """Advise a cascade only if it beats a lone member significantly.

    The best of many teams looks better than it is. So the rows are split into folds, and each fold is scored with the
    team that is best on the other folds.
    """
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


def _ask(method: Method, answers: Sequence[FirstAnswer]) -> tuple[FirstAnswer, int]:
    """Return the team's answer, and how many members were asked. Outside a cascade, the first success ends it."""
    if method == "cascade":
        return _cascade(answers)
    return next(((each, asked) for asked, each in enumerate(answers, 1) if each.score), (answers[-1], len(answers)))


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
        trials = len(self._answers.rows) * self._rotations(team)
        asked = [each for _, answers in self._trials(team) for each in answers[: _ask(method, answers)[1]]]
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
        rotations, sums = self._rotations(team), dict.fromkeys(self._repetitions, 0.0)
        for row, answers in self._trials(team):
            sums[row] += _ask(method, answers)[0].score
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
