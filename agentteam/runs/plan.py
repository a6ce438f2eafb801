"""What a run is about to do, who pays and what it is likely to cost, worked out before anything is spent."""

import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from agentteam import inputs
from agentteam.config import Config
from agentteam.core import paths
from agentteam.core.errors import Rejected, UsageError
from agentteam.core.model import Member, Tokens
from agentteam.engine import broker
from agentteam.execution import view
from agentteam.execution.executor import Executor
from agentteam.execution.local import Preflight
from agentteam.inputs.git import repositories
from agentteam.language import calls
from agentteam.language.calls import Calls
from agentteam.language.pipeline import flatten
from agentteam.language.resolved import ResolvedWorkflow
from agentteam.store import RunReader, Store, agent_stats
from agentteam.store.records import Options, RunRecord
from agentteam.store.totals import Remaining

FREE_CALLS = 25  # The user must confirm a run with more paid calls than this.
# A short call and a long one, for a model with no record. A CLI adds its own prompt, and sends it again in each turn.
_WITH_TOOLS = Tokens(input=30_000, cached=15_000, output=1000), Tokens(input=300_000, cached=250_000, output=15_000)
_WITHOUT_TOOLS = Tokens(input=500, output=300), Tokens(input=10_000, output=10_000)
_SPREAD = 2  # a call may cost this many times more, or less, than the agent's recent mean


@dataclass(frozen=True)
class Plan:
    record: RunRecord
    workflow: ResolvedWorkflow  # For `regrade`, this holds only the judges.
    row_ids: Sequence[str]
    preflight: Preflight
    config: Config
    calls: Calls | None = None  # None for a resumed run
    paid_calls: int = 0  # the most, without retries
    new_workflow: ResolvedWorkflow | None = None  # If set, it is stored, and every trial starts again.
    retry_failed: bool = False
    remaining: Remaining | None = None  # only for a resumed run
    remarks: Sequence[str] = ()  # further lines, such as what the copy of a repository holds
    dataset_warnings: Sequence[str] = ()
    reusable: Mapping[str, int] = field(default_factory=dict)  # each member's finished calls in the run to be reused

    @property
    def rows(self) -> int:
        return len(self.row_ids)

    @property
    def needs_consent(self) -> bool:
        limit, paid = self.record.options.max_calls, self.remaining.paid_calls if self.remaining else self.paid_calls
        return (
            not self.record.rehearsal
            and paid > FREE_CALLS
            and (limit is None or limit > self.record.calls + FREE_CALLS)
        )

    @property
    def warnings(self) -> list[str]:
        found = [warning for ready in self.preflight.ready.values() for warning in ready.warnings]
        found += self.dataset_warnings
        if os.environ.get("AGENTTEAM_CONFIG") and not paths.config_file().exists():
            found.append(f"AGENTTEAM_CONFIG names {paths.config_file()}, which doesn't exist. The defaults apply.")
        for name, version in self.record.versions.items():
            if (now := self.preflight.ready.get(name)) and now.version and now.version != version:
                found.append(f"{name} began this run at version {version}, and is now at {now.version}.")
        return list(dict.fromkeys(found))


async def preflight(executor: Executor, workflow: ResolvedWorkflow) -> Preflight:
    """Raises UsageError with everything that is missing."""
    images = any(tool == "image" for tool, _ in workflow.tools())
    found = await executor.preflight(workflow.members(), images=images)
    if found.missing:
        raise UsageError("\n".join(f"{name}: {problem}" for name, problem in found.missing.items()))
    return found


def check_requests(store: Store, config: Config, workflow: ResolvedWorkflow) -> None:
    """Raise UsageError, before any call, if the broker can't put one of the workflow's teams together."""
    for pipeline in workflow.pipelines():
        for phase, _ in flatten(pipeline.phases):
            if request := phase.team_request:
                calls, personas = pipeline.calls_and_personas(request)
                try:
                    broker.choose(store.database, config, request, calls=calls, personas=personas)
                except Rejected as error:
                    raise UsageError(f"No team for the phase '{phase.name}': {error}") from None


def check_sealed(run: RunReader, workflow: ResolvedWorkflow, sandbox: str, config: Config, options: Options) -> None:
    """Refuse to run a task from a repository's past where a step could find out how the repository went on."""
    if not any(kind.type.is_repository for kind in workflow.inputs.values()):
        return
    versions = (each for row in run.rows() for each in row.inputs.values() if inputs.type_of(each).is_repository)
    if any(repositories.is_sealed(run.folder / each.path) for each in versions):
        own = [config.agent(member).profile for member in workflow.members()]
        require_sealing(sandbox, {options.profile or it or config.sandbox.profile or "default" for it in own})


def require_sealing(sandbox: str, profiles: Iterable[str] = ()) -> None:
    if sandbox == "none":
        raise UsageError(
            "Tasks from a repository's history need a sandbox, because the solution is in your checkout for any step "
            "to find. Leave out --sandbox none."
        )
    if opened := next((name for name in profiles if view.load(name).network == "open"), None):
        raise UsageError(
            f"The sandbox profile '{opened}' opens the network, where an agent could find a task's solution. "
            "Add --profile default."
        )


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


def estimate(plan: Plan, database: sqlite3.Connection, *, reusing: bool = False) -> Estimate:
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
