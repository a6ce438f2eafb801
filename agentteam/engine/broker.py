"""Chooses a team from the agents' past records, within limits on cost, time and size."""

import math
import sqlite3
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice
from typing import NamedTuple

from agentteam.agents.base import Agent
from agentteam.config import Config
from agentteam.core.errors import Rejected
from agentteam.core.model import Member, Tokens
from agentteam.core.text import plural
from agentteam.language.pipeline import TeamRequest
from agentteam.store import agent_stats
from agentteam.store.records import ChosenTeam

MAX_STATES = 50_000  # the most states that the search for an assignment of personas may visit
MAX_CHOICES = 64
TYPICAL_CALL = Tokens(input=4000, output=1500)  # assumed for a model with a known price and no record
PRIOR_COST = 0.05  # US dollars per call, assumed for an agent with neither a record nor a known price
PRIOR_SECONDS = 30.0  # per call, assumed for an agent with no record
_MICRO = 1_000_000


class Pick(NamedTuple):
    """A subset of the candidates. Sorting puts the best first: more value, then less cost, then earlier candidates."""

    loss: int  # the value, negated
    cost: int
    items: tuple[int, ...]


def best(values: Sequence[int], costs: Sequence[int], budget: float, sizes: range) -> tuple[int, ...] | None:
    """Solve the knapsack problem exactly: the indices of the most valuable subset that fits the budget and the size."""
    # For each size, keep only the subsets that no other subset of that size beats in both value and cost.
    fronts = [[Pick(0, 0, ())]] + [[] for _ in range(min(len(values), sizes.stop - 1))]
    for index, (value, cost) in enumerate(zip(values, costs, strict=True)):
        for size in range(len(fronts) - 1, 0, -1):
            grown = [
                Pick(pick.loss - value, pick.cost + cost, (*pick.items, index))
                for pick in fronts[size - 1]
                if pick.cost + cost <= budget
            ]
            fronts[size] = _unbeaten(fronts[size] + grown)
    winners = [front[0] for size, front in enumerate(fronts) if front and size in sizes]
    return min(winners).items if winners else None


def _unbeaten(picks: list[Pick]) -> list[Pick]:
    kept: list[Pick] = []
    for pick in sorted(picks):
        if not kept or pick.cost < kept[-1].cost:
            kept.append(pick)
    return kept


def assign(fits: Sequence[Sequence[int]], copies: Sequence[int]) -> tuple[int, ...] | None:
    """Assign a column to each row so that the total fit is highest. Returns None if the search would take too long."""
    if math.prod(count + 1 for count in copies) > MAX_STATES:
        return None

    @cache
    def deal(row: int, left: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
        if row == len(fits):
            return 0, ()
        options = []
        for column in (column for column, count in enumerate(left) if count):
            loss, rest = deal(row + 1, (*left[:column], left[column] - 1, *left[column + 1 :]))
            options.append((loss - fits[row][column], (column, *rest)))
        return min(options)

    return deal(0, tuple(copies))[1]


@dataclass(frozen=True)
class Estimate:
    """The expected value, cost and time of one member in one trial."""

    member: Member
    stats: agent_stats.AgentStats
    cost: int  # millionths of a dollar
    basis: str  # where the cost comes from
    seconds: float

    @property
    def value(self) -> int:
        return max(1, round(1000 * self.stats.quality() * self.stats.success))

    def __str__(self) -> str:
        record = plural(self.stats.steps, "step") if self.stats.steps else "new"
        return (
            f"{self.member} (quality {self.stats.quality():.2f}, success {self.stats.success:.2f}, {record}, "
            f"{_dollars(self.cost)} {self.basis})"
        )


def choose(
    store_database: sqlite3.Connection,
    config: Config,
    request: TeamRequest,
    *,
    calls: int,
    personas: Sequence[str],
) -> ChosenTeam:
    """Choose a team whose members each make up to `calls` calls. If none fits, raises Rejected naming the limit."""
    if len(request.choose_from) > MAX_CHOICES:
        raise Rejected(f"The broker chooses from at most {MAX_CHOICES} members. Shorten 'choose_from'.")
    estimates = {member: _estimate(store_database, config, member, calls) for member in request.choose_from}
    barred = {member: why for member, estimate in estimates.items() if (why := _barred(estimate, request))}
    pool = [estimates[member] for member in request.choose_from if member not in barred]
    passed = [f"{member} is passed over: {why}." for member, why in barred.items()]
    budget = math.inf if request.budget is None else round(min(request.budget, 1e12) * _MICRO)
    sizes = range(request.at_least, (request.at_most or len(pool)) + 1)
    chosen = best([estimate.value for estimate in pool], [estimate.cost for estimate in pool], budget, sizes)
    if chosen is None:
        raise Rejected(" ".join([_obstacle(request, pool), *passed]))
    team = [pool[index] for index in chosen]
    bound, roles = _bind(team, personas)
    limit = "" if request.budget is None else f" of a budget of {_dollars(budget)}"
    sentences = [
        f"The broker chose {', '.join(map(str, team))}: the best expected quality within the limits, for about "
        f"{_dollars(sum(estimate.cost for estimate in team))}{limit} at {plural(calls, 'call')} each."
    ]
    if left := [str(estimate) for index, estimate in enumerate(pool) if index not in chosen]:
        reason = f"by 'at_most: {request.at_most}'" if len(team) == request.at_most else "by the budget"
        sentences.append(f"Left out {reason}: {', '.join(dict.fromkeys(left))}.")
    return ChosenTeam(
        members=tuple(estimate.member for estimate in team),
        personas=bound,
        explanation=" ".join(filter(None, [*sentences, *passed, roles])),
    )


def _estimate(database: sqlite3.Connection, config: Config, member: Member, calls: int) -> Estimate:
    agent = config.agent(member)
    stats = agent_stats.read(database, member.agent, agent.model)
    cost, basis = _cost_per_call(agent.create(config.price_list), stats)
    seconds = PRIOR_SECONDS if stats.seconds is None else stats.seconds
    return Estimate(member, stats, round(cost * calls * _MICRO), basis, seconds * calls)


def _cost_per_call(agent: Agent, stats: agent_stats.AgentStats) -> tuple[float, str]:
    if agent.settings.cost_per_call is not None:
        return agent.settings.cost_per_call, "as configured"
    if stats.cost_usd is not None:
        return stats.cost_usd, "by its record"
    if agent.is_free:
        return 0, "on this machine"
    listed = agent.list_price(TYPICAL_CALL)
    return (PRIOR_COST, "assumed") if listed is None else (listed, "by list price")


def _barred(estimate: Estimate, request: TeamRequest) -> str | None:
    if until := estimate.stats.out_until:
        return f"it is out of quota until {time.strftime('%Y-%m-%d %H:%M', time.localtime(until))}"
    if request.time is not None and estimate.seconds > request.time:
        return f"it takes about {estimate.seconds:.0f} s, and 'time' allows {request.time:g} s"
    return None


def _obstacle(request: TeamRequest, pool: Sequence[Estimate]) -> str:
    wanted = f"'at_least: {request.at_least}'"
    if request.at_most and request.at_most < request.at_least:
        return f"No team fits both {wanted} and 'at_most: {request.at_most}'. Change one of them."
    if len(pool) < request.at_least:
        return f"No team fits {wanted}: the broker has {len(pool)} to choose from. Lower it, or offer more."
    cheapest = sorted(pool, key=lambda estimate: estimate.cost)[: request.at_least]
    return (
        f"No team fits 'budget: {request.budget:g}': the cheapest of {request.at_least} is expected to cost "
        f"{_dollars(sum(estimate.cost for estimate in cheapest))}, with {', '.join(map(str, cheapest))}. "
        f"Raise the budget, or lower {wanted}."
    )


def _bind(team: Sequence[Estimate], personas: Sequence[str]) -> tuple[tuple[str, ...], str]:
    """Choose each member's persona from past records, and explain the choice. Without records, none is assigned."""
    if not personas:
        return (), ""
    places = Counter(islice(cycle(personas), max(len(team), len(personas))))
    fits = [[round(1000 * estimate.stats.quality(persona)) for persona in places] for estimate in team]
    telling = any(len(set(row)) > 1 for row in fits)
    columns = assign(fits, list(places.values())) if telling else None
    if columns is None:
        reason = "there are too many to match" if telling else "the records favour no pairing"
        return (), f"Personas are assigned at random, because {reason}."
    bound = tuple(list(places)[column] for column in columns)
    pairs = [f"{estimate.member} as {persona}" for estimate, persona in zip(team, bound, strict=True)]
    return bound, f"Personas, by their records: {', '.join(pairs)}."


def _dollars(millionths: float) -> str:
    return f"${millionths / _MICRO:,.{4 if 0 < millionths < 10_000 else 2}f}"
