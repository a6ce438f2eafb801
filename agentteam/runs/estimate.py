"""What a run is likely to cost, as a range in dollars, worked out before any call."""

import sqlite3
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from agentteam.core.model import Member, Tokens
from agentteam.language import calls
from agentteam.runs.plan import Plan
from agentteam.store import agent_stats

# A short call and a long one, for a model with no record. A CLI adds its own prompt, and sends it again in each turn.
_WITH_TOOLS = Tokens(input=30_000, cached=15_000, output=1000), Tokens(input=300_000, cached=250_000, output=15_000)
_WITHOUT_TOOLS = Tokens(input=500, output=300), Tokens(input=10_000, output=10_000)
_SPREAD = 2  # a call may cost this many times more, or less, than the agent's recent mean


@dataclass(frozen=True)
class Estimate:
    low: float
    high: float
    bases: dict[str, list[str]]  # such as "list prices", with the members whose cost comes from there
    unpriced: list[str]  # the members that the range leaves out


class _CallCost(NamedTuple):
    low: float
    high: float
    basis: str


def of(plan: Plan, database: sqlite3.Connection, *, reusing: bool = False) -> Estimate:
    """The low end has every loop ending early, and the high end has every call made. Neither counts retries.

    `reusing` leaves out the calls that an earlier run offers. Whether they fit is known only once the run is going.
    """
    workflow, bases, unpriced = plan.workflow, defaultdict(list), []
    names = {str(member) for member in workflow.members()}
    most = {it: calls.per_row(workflow, names - {str(it)}).first for it in workflow.members()}
    paid = {member: count for member, count in most.items() if count and str(member) not in plan.preflight.free}
    low = high = 0.0
    for member, count in paid.items():
        if (cost := _call_cost(plan, member, database)) is None:
            unpriced.append(str(member))
            continue
        # Members who take turns can't all make their most calls, so each gets its share of the run's.
        share = plan.paid_calls * count / sum(paid.values())
        share = max(share - plan.reusable.get(str(member), 0), 0) if reusing else share
        low, high = low + share * cost.low, high + share * cost.high
        bases[cost.basis].append(str(member))
    certain = calls.fewest_per_row(workflow) / max(calls.per_row(workflow).first, 1)
    return Estimate(low * min(certain, 1), high, dict(bases), unpriced)


def _call_cost(plan: Plan, member: Member, database: sqlite3.Connection) -> _CallCost | None:
    settings = plan.config.agent(member)
    if settings.cost_per_call is not None:
        return _CallCost(settings.cost_per_call, settings.cost_per_call, "the configured cost_per_call")
    model = plan.preflight.ready[str(member)].model or settings.model
    if (mean := agent_stats.read(database, member.agent, settings.model).cost_usd) is not None:
        return _CallCost(mean / _SPREAD, mean * _SPREAD, "past runs")
    agent = settings.model_copy(update={"model": model}).create(plan.config.price_list)
    low, high = map(agent.list_price, _WITH_TOOLS if agent.capabilities.tools else _WITHOUT_TOOLS)
    return None if low is None or high is None else _CallCost(low, high, "list prices")
