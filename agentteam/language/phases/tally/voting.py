"""Ballots, and the rules that turn credits into votes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from agentteam.core.model import StepOutput

BUDGET = 100
TIE = 1e-9  # scores this close are equal; rounding alone must not pick a winner

Credits = Mapping[str, float]  # by candidate


@dataclass(frozen=True)
class Ballot:
    voter: StepOutput
    credits: dict[str, float]  # by step id, for each candidate that the voter was shown, except its own
    comments: dict[str, str]


def ballots(voters: Sequence[StepOutput], field: str, candidates: Sequence[StepOutput]) -> list[Ballot]:
    by_id = {candidate.id: candidate for candidate in candidates}
    cast = []
    for voter in voters:
        entries = voter.fields.get(field, {})
        marks = {
            step_id: entries.get(place.rpartition("/")[2], {})
            for place, step_id in voter.inbox.items()
            if step_id in by_id and not (voter.seat and by_id[step_id].seat == voter.seat)
        }
        if any(marks.values()):
            credits = {step_id: float(mark.get("credits", 0)) for step_id, mark in marks.items()}
            comments = {step_id: mark.get("comment", "") for step_id, mark in marks.items()}
            cast.append(Ballot(voter, credits, comments))
    return cast


def quadratic(credits: Credits) -> dict[str, float]:
    """A vote is the root of the share of the budget. Only a ballot that overspends is scaled."""
    unit = max([BUDGET, *map(abs, credits.values())])  # keeps the sum finite, however large the credits
    spent = max(BUDGET / unit, math.fsum(abs(each) / unit for each in credits.values()))
    return {name: math.copysign(math.sqrt(abs(each) / unit / spent), each) for name, each in credits.items()}


def rank(credits: Credits) -> dict[str, float]:
    """Borda: a point for each candidate with fewer credits, and half for each other with as many."""
    given = list(credits.values())
    return {name: sum(other < each for other in given) + (given.count(each) - 1) / 2 for name, each in credits.items()}


def majority(credits: Credits) -> dict[str, float]:
    """One vote, shared among the favourites. A ballot that backs nobody gives none."""
    most = max(credits.values(), default=0)
    favourites = [name for name, each in credits.items() if each == most > 0]
    return {name: 1 / len(favourites) if name in favourites else 0.0 for name in credits}


RULES: dict[str, Callable[[Credits], dict[str, float]]] = {
    "quadratic": quadratic,
    "rank": rank,
    "majority": majority,
}


def scores(rule: str, cast: Sequence[Credits], candidates: Sequence[str]) -> dict[str, float]:
    votes = [RULES[rule](credits) for credits in cast]
    return {name: math.fsum(each.get(name, 0) for each in votes) for name in candidates}


def leaders(totals: Mapping[str, float], cast: Sequence[Credits]) -> list[str]:
    """Those with the top score and, among them, the best worst quadratic vote. In the order given."""
    votes = [quadratic(credits) for credits in cast]
    worst = {name: min((each[name] for each in votes if name in each), default=0) for name in _best(totals)}
    return _best(worst)


def _best(values: Mapping[str, float]) -> list[str]:
    top = max(values.values())
    return [name for name, value in values.items() if value >= top - TIE]
