"""The plan that a run shows before it starts, and the outline that `check` prints."""

import sys
from collections.abc import Iterator

from agentteam.agents.settings import StepLimits
from agentteam.core.paths import data_folder
from agentteam.core.text import dollars, plural
from agentteam.execution.limits import DefaultLimits, size
from agentteam.language import calls
from agentteam.language.pipeline import Phase, Pipeline, Repeat
from agentteam.language.resolved import ResolvedWorkflow
from agentteam.runs.plan import Plan, estimate
from agentteam.store import Store
from agentteam.views.terminal import label_rehearsal, say


def show_plan(plan: Plan) -> None:
    record, workflow = plan.record, plan.workflow
    drawn = "a sample of " if plan.rows == workflow.dataset.sample else ""
    rows = f", {drawn}{plural(plan.rows, 'row')} x {plural(len(workflow.arms), 'arm')}" if workflow.experiment else ""
    repeats = f" x {workflow.repeats} repeats" if workflow.repeats > 1 else ""
    say(f"Run {record.id}: {record.workflow}{rows}{repeats}, seed {record.seed}", "bold")
    if record.rehearsal:
        label_rehearsal(sys.stderr)
    for line in (*_agents(plan), *plan.remarks, *_surroundings(plan), *_spending(plan)):
        say(f"  {line}")
    for warning in (*plan.preflight.lacks, *plan.warnings):
        say(f"  warning: {warning}", "yellow")


def _agents(plan: Plan) -> Iterator[str]:
    """Say which model each agent uses, who pays for it, and how closely the budget is kept."""
    options, is_live = plan.record.options, not plan.record.rehearsal
    has_own_budget = options.budget is not None and not options.budget_is_default
    for name, ready in plan.preflight.ready.items():
        yield f"{name}: {ready.model or 'its own choice of model'}, paid by {ready.pays if is_live else 'nobody'}"
        if is_live and (ready.guarantee or (has_own_budget and not ready.free)):
            yield f"  {ready.guarantee or 'the budget is checked before each attempt'}"
    if is_live and any(ready.by_gateway for ready in plan.preflight.ready.values()):
        yield "gateway: agentteam relays the requests on keys; `gateway: false` on an agent turns it off"


def _surroundings(plan: Plan) -> Iterator[str]:
    if scheduler := plan.record.options.scheduler:
        yield f"cluster: {scheduler}, with its workers' own keys and logins"
    yield f"sandbox: {plan.preflight.sandbox}, {_profiles(plan)}"
    if step_limits := _step_limits(plan):
        yield f"each step: at most {step_limits}"
    if tools := _tools(plan.workflow):
        yield f"tools: {tools}"


def _spending(plan: Plan) -> Iterator[str]:
    record, options = plan.record, plan.record.options
    if plan.calls:
        yield f"calls: {_worst_case(plan.calls)}"
    if plan.paid_calls and not record.rehearsal and (plan.workflow.experiment or plan.needs_consent):
        yield f"estimate: {_estimate(plan)}"
    if left := plan.remaining:
        yield f"so far: {plural(record.calls, 'call')}, cost {record.cost_text}"
        price = f", about {dollars(left.cost_usd)} at the mean of the finished steps" if left.cost_usd else ""
        yield f"still to do: at most {plural(left.calls, 'call')}{price}"
    default = " on keys, by default (--budget changes it)" if options.budget_is_default else ""
    limits = [] if options.budget is None else [dollars(options.budget) + default]
    limits += [] if options.max_calls is None else [plural(options.max_calls, "call")]
    if limits or plan.needs_consent:
        yield f"limits: {' and '.join(limits) or 'none; --budget and --max-calls set them'}"


def _estimate(plan: Plan) -> str:
    with Store() as store:
        found, new = (estimate(plan, store.database, reusing=it) for it in (False, True))
    unpriced = ", ".join(found.unpriced)
    if not found.bases:
        return f"none, since there is neither a known price nor a record for {unpriced}"
    amounts, if_reused = (" to ".join(dict.fromkeys(map(dollars, (it.low, it.high)))) for it in (found, new))
    amounts = amounts if if_reused == amounts else f"{if_reused} if the earlier calls fit ({amounts} if none does)"
    bases = " and ".join(f"{basis} ({', '.join(members)})" for basis, members in found.bases.items())
    without = [f"{unpriced}, whose price is unknown"] * bool(unpriced)
    without += ["the image tool"] * any(tool == "image" for tool, _ in plan.workflow.tools())
    logins = "; calls on a login aren't billed" * any(ready.login for ready in plan.preflight.ready.values())
    return f"{amounts}, from {bases}{''.join(f', plus {each}' for each in without)}{logins}"


def _worst_case(count: calls.Calls) -> str:
    retried = f" ({count.with_retries:,} if every retry were used)" if count.with_retries > count.first else ""
    return f"at most {plural(count.first, 'call')}{retried}"


def outline(workflow: ResolvedWorkflow) -> Iterator[str]:
    if workflow.prepare.phases:
        yield f"prepare: {_pipeline(workflow.prepare)}"
    for name, arm in workflow.arms.items():
        judge = f", judged by {_pipeline(arm.judge)}" if arm.judge.phases else ""
        yield f"{name + ': ' if workflow.experiment else ''}{_pipeline(arm.method)}{judge}"
        if len(workflow.arms) > 1:
            yield f"  at most {plural(calls.per_trial(workflow, arm).first, 'call')} per trial"
    if tools := _tools(workflow):
        yield f"Tools: {tools}"
    yield f"Best case{' per row' if workflow.experiment else ''}: {plural(calls.fewest_per_row(workflow), 'call')}"
    yield f"Worst case{' per row' if workflow.experiment else ''}: {_worst_case(calls.per_row(workflow))}"
    if sample := workflow.dataset.sample:
        yield f"Worst case for {plural(sample, 'row')}: {_worst_case(calls.per_row(workflow) * sample)}"


def _pipeline(pipeline: Pipeline) -> str:
    def phases(block: Phase | Repeat) -> str:
        when = f" if {' and '.join(map(str, block.when))}" if pipeline.can_fail(block.when) else ""
        if isinstance(block, Phase):
            each = f" for each of {block.goes_through[0]}" if block.goes_through else ""
            return "" if pipeline.is_off(block) else f"{block.name} ({block.summary}{each}){when}"
        inner, (least, most) = " > ".join(filter(None, map(phases, block.phases))), pipeline.rounds(block)
        return f"{'up to ' * (least < most)}{plural(most, 'round')} of [{inner}]{when}"

    return " > ".join(filter(None, map(phases, pipeline.phases)))


def _tools(workflow: ResolvedWorkflow) -> str:
    return ", ".join(f"{tool} in {phase}" for tool, phase in workflow.tools())


def _step_limits(plan: Plan) -> str:
    own = {f" for {it.agent}": plan.config.agent(it).limits for it in plan.workflow.members()}
    common, found = plan.config.sandbox.limits, []
    usual = StepLimits() if plan.record.options.scheduler else DefaultLimits.beside(common, data_folder()).limits
    common = usual.model_copy(update=common.model_dump(exclude_unset=True))
    for whose, limits in {"": common, **own}.items():
        found += [f"{size(limits.memory)} of memory{whose}"] if limits.memory else []
        found += [f"{limits.processes:,} processes{whose}"] if limits.processes else []
        found += [f"{size(limits.disk)} of disk{whose}"] if limits.disk else []
    return ", ".join(found)


def _profiles(plan: Plan) -> str:
    if plan.record.rehearsal:
        return "profile default"
    config, chosen = plan.config, plan.record.options.profile
    usual = chosen or config.sandbox.profile or "default"
    own = {member.agent: config.agent(member).profile for member in plan.workflow.members() if not chosen}
    return ", ".join([f"profile {usual}", *(f"{it} for {name}" for name, it in own.items() if it not in (None, usual))])
