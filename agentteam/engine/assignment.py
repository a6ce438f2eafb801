"""Who takes part in a phase, as whom. The arm is left out of every draw, so arms meet the same conditions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from agentteam.draws import shuffled
from agentteam.model import Address, Member
from agentteam.workflow.lookup import PLAIN
from agentteam.workflow.schema import Phase


@dataclass(frozen=True)
class Assignment:
    index: int = 0  # in the team
    member: Member | None = None  # None in a phase that asks no one
    seat: str = ""
    persona: str | None = None


def assign(phase: Phase, team: Sequence[Member], seed: int, at: Address, bound: Sequence[str] = ()) -> list[Assignment]:
    """`bound` are personas that the broker has already given out, one per member."""
    deck = phase.personas or (PLAIN,)
    if phase.take_turns:
        order = shuffled(range(len(team)), seed, "turns", at.row, at.repetition, at.phase)
        turn = at.round - 1
        personas = {order[turn % len(team)]: deck[turn % len(deck)]}
    else:
        personas = dict(enumerate(bound or _shuffled_personas(deck, len(team), seed, at)))
    seats = _seats(team)
    return [Assignment(index, team[index], seats[index], persona) for index, persona in personas.items()]


def _shuffled_personas(deck: Sequence[str], count: int, seed: int, at: Address) -> list[str]:
    """Whole decks first, so that no persona comes twice while another is missing."""
    where = (at.row, at.repetition, at.phase, at.round)
    whole, rest = divmod(count, len(deck))
    return shuffled([*deck] * whole + shuffled(deck, seed, "deck", *where)[:rest], seed, "personas", *where)


def _seats(team: Sequence[Member]) -> list[str]:
    seen: Counter[Member] = Counter()
    seats = []
    for member in team:
        seen[member] += 1
        seats.append(f"{member}#{seen[member]}")
    return seats
