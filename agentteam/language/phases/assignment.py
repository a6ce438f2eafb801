"""Who takes part in a phase, as whom. The arm is left out of every draw, so arms meet the same conditions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from agentteam.core.model import Address, Member
from agentteam.core.seeds import shuffled
from agentteam.language.lookup import PLAIN

if TYPE_CHECKING:
    from agentteam.language.phases.ask import AskPhase


@dataclass(frozen=True)
class Assignment:
    index: int  # in the team
    member: Member
    seat: str
    persona: str


def assign(
    phase: "AskPhase", team: Sequence[Member], seed: int, at: Address, bound: Sequence[str] = ()
) -> list[Assignment]:
    """`bound` are personas that the broker has already given out, one per member."""
    names = phase.personas or (PLAIN,)
    if phase.take_turns:
        order = shuffled(range(len(team)), seed, "turns", at.row, at.repetition, at.phase)
        order = sorted(order) if phase.take_turns == "in_order" else order
        turn = at.round - 1
        personas = {order[turn % len(team)]: names[turn % len(names)]}
    else:
        personas = dict(enumerate(bound or _shuffled_personas(names, len(team), seed, at)))
    seats = _seats(team)
    return [Assignment(index, team[index], seats[index], persona) for index, persona in personas.items()]


def _shuffled_personas(names: Sequence[str], count: int, seed: int, at: Address) -> list[str]:
    """Whole sets first, so that no persona comes twice while another is missing."""
    where = (at.row, at.repetition, at.phase, at.round)
    whole, rest = divmod(count, len(names))
    return shuffled([*names] * whole + shuffled(names, seed, "deck", *where)[:rest], seed, "personas", *where)


def _seats(team: Sequence[Member]) -> list[str]:
    seen: Counter[Member] = Counter()
    seats = []
    for member in team:
        seen[member] += 1
        seats.append(f"{member}#{seen[member]}")
    return seats
