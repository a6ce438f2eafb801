"""Who wins a round, and whether the matter is settled."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from agentteam.core.answers import equality
from agentteam.core.errors import Rejected
from agentteam.core.model import StepOutput
from agentteam.core.text import plural
from agentteam.language.phases.tally import standings, voting

if TYPE_CHECKING:
    from agentteam.language.phases.tally import TallyPhase

Pool = Callable[[Sequence[Any]], list[int | None]]


@dataclass(frozen=True)
class VotingRound:
    """One round. Where the tallied field is no ballot, the candidates are their own voters."""

    candidates: tuple[StepOutput, ...]  # in the order of the team
    voters: tuple[StepOutput, ...]
    absent: int  # voters that failed
    winner: StepOutput | None = None  # once it is counted
    item: Hashable = None  # under `for_each`, what the votes are about

    @property
    def by_ballot(self) -> bool:
        return not self.voters or self.voters[0].phase != self.candidates[0].phase


@dataclass(frozen=True)
class TallyResult:
    winner: StepOutput
    fields: dict[str, Any]
    standings: str
    note: str  # why it is settled, or isn't


@dataclass(frozen=True)
class _Vote:
    scores: dict[str, float]
    leaders: list[str]  # the winner, then those that only the last tie-break put behind it
    total: float
    ballots: Sequence[voting.Ballot] = ()
    abstentions: int = 0


def count(
    phase: "TallyPhase",
    rounds: Sequence[VotingRound],
    read: Callable[[str], str],
    tiebreak: Sequence[str],
    options: Sequence[str] = (),
) -> TallyResult:
    """Count the last of `rounds`. Raises Rejected if nobody wins."""
    assert phase.rule
    current, field = rounds[-1], phase.field
    pool = partial(equality.pool, mode=phase.mode or "auto", options=options)
    ties = [candidate.id for candidate in current.candidates] if phase.ties == "first" else tiebreak
    vote = _by_ballot(current, field, phase.rule) if current.by_ballot else _by_answer(current, field, ties, pool)
    by_id = {candidate.id: candidate for candidate in current.candidates}
    winner = by_id[vote.leaders[0]]
    # Never in the order of the team, which would tell the next round's readers who wrote what.
    order = sorted(tiebreak, key=lambda name: (name != winner.id, -round(vote.scores[name], 9)))
    entries = [standings.Standing(by_id[name], vote.scores[name], _critiques(vote, name)) for name in order]
    earlier = [each.winner for each in rounds[:-1] if each.winner]
    same = phase.same.field if phase.same else None if current.by_ballot else field
    settled, reason = _settled(current, vote, rounds[-2].winner if len(rounds) > 1 else None, same, pool)
    support = max(0.0, vote.scores[winner.id]) / vote.total if vote.total else float(len(by_id) == 1)
    abstained = f" {plural(vote.abstentions, 'member')} cast no vote." if vote.abstentions else ""
    return TallyResult(
        winner,
        {
            "winner": winner.id,
            "scores": {name: round(vote.scores[name], 9) + 0.0 for name in order},
            "support": round(support, 9),
            "settled": settled,
        },
        standings.write(entries, earlier, phase.forget, read),
        f"{'Settled' if settled else 'Not settled'} in round {len(rounds)}: {reason}.{abstained}",
    )


def _by_ballot(current: VotingRound, field: str, rule: str) -> _Vote:
    ballots = voting.ballots(current.voters, field, current.candidates)
    if not ballots and len(current.candidates) > 1:
        raise Rejected("No ballot rates another member's proposal, so there is no winner.")
    cast = [ballot.credits for ballot in ballots]
    scores = voting.scores(rule, cast, [candidate.id for candidate in current.candidates])
    empty = len(current.voters) - len(ballots) if len(current.candidates) > 1 else 0
    total = math.fsum(map(abs, scores.values()))
    return _Vote(scores, voting.leaders(scores, cast), total, ballots, current.absent + empty)


def _by_answer(current: VotingRound, field: str, tiebreak: Sequence[str], pool: Pool) -> _Vote:
    answers = _groups(current.candidates, field, pool)
    votes = Counter(answer for answer in answers.values() if answer is not None)
    if not votes:
        raise Rejected(f"Every member left '{field}' blank, so there is no winner.")
    scores = {name: 0.0 if answer is None else float(votes[answer]) for name, answer in answers.items()}
    leaders = [name for name in tiebreak if scores[name] == max(votes.values())]
    return _Vote(scores, leaders, votes.total(), (), current.absent + len(answers) - votes.total())


def _groups(steps: Sequence[StepOutput], field: str, pool: Pool) -> dict[str, int | None]:
    """By step id. Equal answers have the same number, and a blank one has none."""
    return dict(zip((step.id for step in steps), pool([step.fields.get(field) for step in steps]), strict=True))


def _critiques(vote: _Vote, candidate: str) -> tuple[tuple[float, str], ...]:
    rated = [ballot for ballot in vote.ballots if candidate in ballot.credits]
    return tuple((ballot.credits[candidate], ballot.comments[candidate]) for ballot in rated)


def _settled(
    current: VotingRound, vote: _Vote, before: StepOutput | None, same: str | None, pool: Pool
) -> tuple[bool, str]:
    groups = _groups([*current.candidates, *filter(None, [before])], same, pool) if same else {}

    def position(step: StepOutput) -> Hashable:
        """With no field to compare, a member's proposals count as one position."""
        if same is None:
            return step.seat
        return step.id if groups[step.id] is None else groups[step.id]

    positions = {candidate.id: position(candidate) for candidate in current.candidates}
    winning, size = positions[vote.leaders[0]], len(positions)
    agreeing = list(positions.values()).count(winning)
    if agreeing == size > 1:
        return True, f"all {size} proposals agree"
    if len({positions[name] for name in vote.leaders}) > 1:
        return False, "different proposals are tied"
    if against := sum(ballot.credits.get(vote.leaders[0], 0) < 0 for ballot in vote.ballots):
        return False, f"{plural(against, 'member')} voted against the winner"
    standing = "it is the only proposal" if size == 1 else f"{agreeing} of {size} proposals give it"
    if before and position(before) == winning:
        return True, f"the same answer won twice running, and {standing}"
    return False, f"the winning answer {'has changed' if before else 'has won once'}, and {standing}"
