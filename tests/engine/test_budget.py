"""The budget, request by request."""

import asyncio
import random
import threading
import time
from dataclasses import replace

import pytest

from agentteam.agents.spending import OverBudget, Spending
from agentteam.core.countdown import Countdown
from agentteam.core.model import AttemptResult, Charge
from tests.support import chat_server
from tests.support.project import steps
from tests.support.scripted import fails

FLOW = "{inputs: {question: text}, phases: [{name: a, ask: mine, prompt: $question}]}"
RUN = ("run", "w.yaml", "--dataset", "rows.jsonl", "--jobs", 8, "--yes")


@pytest.fixture(autouse=True)
def rows(project):
    project.write("w.yaml", FLOW)
    project.rows([{"question": f"question-{n}."} for n in range(16)])


@pytest.mark.parametrize("seed", range(5))
def test_requests_go_together_while_their_worst_cases_fit_and_only_the_last_passes_the_budget(scripted, seed):
    draw, sent, live, peak = random.Random(seed), [], set(), []
    usual_preflight = scripted.preflight

    async def preflight(*arguments, **more):
        found = await usual_preflight(*arguments, **more)
        return replace(found, ready={name: replace(it, metered=True) for name, it in found.ready.items()})

    async def endless(assignment):
        spending = Spending(assignment.meter)
        try:
            while True:
                worst = draw.uniform(0.1, 1)
                charge = Charge(cost_usd=draw.choice([worst, draw.uniform(0, worst)]))
                async with spending.request(worst, lambda charge=charge: charge):
                    sent.append(charge.cost_usd)
                    live.add(assignment.scratch)
                    peak.append(len(live))
                    await asyncio.sleep(draw.uniform(0, 0.004))
                    live.remove(assignment.scratch)
        except OverBudget:
            return fails("interrupted")

    scripted.agent("mine")
    scripted.preflight, scripted.attempt = preflight, endless
    paused = scripted.json(*RUN, "--budget", 20, code=4)
    assert sum(sent[:-1]) < 20 <= sum(sent) == pytest.approx(paused["cost_usd"])
    assert max(peak) == 8
    assert paused["reason"].startswith("The budget of $20.00 is reached")


def test_an_agent_with_a_fixed_price_waits_for_requests_in_flight(project, scripted):
    async def attempt(assignment):
        if assignment.step.member.agent == "mine":
            async with Spending(assignment.meter).request(0.9, lambda: Charge(cost_usd=0.9)):
                await asyncio.sleep(0.2)
        return AttemptResult(cost_usd=0.9 if assignment.step.member.agent == "mine" else None)

    scripted.agent("mine")
    scripted.agent("fixed", cost_per_call=0.5)
    scripted.attempt = attempt
    project.write("w.yaml", "phases: [{name: a, ask: [mine, fixed], prompt: Work.}]")
    assert scripted.json("run", "w.yaml", "--budget", 1, code=4)["cost_usd"] == 0.9


def test_api_agents_share_the_account_at_a_configured_price(project):
    at_once, seen = threading.Lock(), []

    def answer(_):
        seen.append(alone := at_once.acquire(blocking=False))
        time.sleep(0.02)
        if alone:
            at_once.release()
        return "An answer." if len(seen) > 1 else chat_server.events(chat_server.delta("word " * 80))

    with chat_server.serve(answer) as server:
        project.agent("mine", kind="api", base_url=server.url, model="own-model")
        project.configure(prices={"own-model": {"input": 100, "cached": 0, "output": 500}})  # a cent for an answer
        said = project.cli(*RUN, "--budget", 0.1, code=4).stderr
    paused = project.json("show")
    assert "a budget is checked before each request" in said and "cost about $0.1" in said
    assert all(seen)
    assert 0.1 <= paused["cost_usd"] < 0.11
    assert paused["cost_usd"] - paused["estimated_cost_usd"] == pytest.approx(0.01 * (len(seen) - 1))
    assert max(step["estimated_cost_usd"] for step in steps(paused)) == pytest.approx(100 * 500 / 1e6, rel=0.3)


def test_time_spent_waiting_for_the_budget_does_not_count_towards_a_time_limit():
    class SlowMeter:
        async def reserve(self, *_):
            await asyncio.sleep(0.6)
            return True

        def settle(self, *_):
            pass

    async def held():
        spending, sent = Spending(SlowMeter()), False
        with pytest.raises(TimeoutError):
            async with Countdown(0.3, spending.seconds_waited), spending.request(1, Charge):
                sent = True
                await asyncio.sleep(30)
        return sent

    assert asyncio.run(held())


def spend_for_ever(scripted, *, login, usd=3.0, requests=50):
    """One step that keeps sending requests, on a key through the gateway, or on a login that reports them."""
    usual_preflight = scripted.preflight

    async def preflight(*arguments, **more):
        found = await usual_preflight(*arguments, **more)
        ready = {name: replace(it, metered=not login, login=login) for name, it in found.ready.items()}
        return replace(found, ready=ready)

    async def attempt(assignment):
        spending = Spending(assignment.meter)
        try:
            for _ in range(requests):
                if login:
                    spending.report(Charge(cost_usd=usd))
                    spending.check()
                else:
                    async with spending.request(usd, lambda: Charge(cost_usd=usd)):
                        pass
        except OverBudget:
            return fails("interrupted")
        return AttemptResult(cost_usd=usd * requests)

    scripted.agent("mine")
    scripted.preflight, scripted.attempt = preflight, attempt


ONE_TASK = ("run", "w.yaml", "--set", "question=Why?")


def test_a_step_that_loops_pauses_at_the_default_budget_until_that_is_lifted(scripted):
    spend_for_ever(scripted, login=False)
    said = scripted.cli(*ONE_TASK, code=4).err
    assert "limits: $20.00 on keys" in said and "default budget of $20.00 is reached, with $21.00 spent" in said
    assert scripted.json("resume", code=4)["cost_usd"] == 21
    assert scripted.json("resume", "--budget", "none")["cost_usd"] == 171


def test_the_default_budget_grows_with_the_plan_and_the_configuration_replaces_it(project, scripted):
    spend_for_ever(scripted, login=False)
    assert "default budget of $32.00" in scripted.json(*RUN, code=4)["reason"]
    project.configure(budget=5)
    assert scripted.json(*ONE_TASK, code=4)["cost_usd"] == 6
    project.configure(budget="none")
    assert scripted.json(*ONE_TASK)["cost_usd"] == 150
    project.configure(budget="lots")
    assert "or the word none" in scripted.cli(*ONE_TASK, code=2).err


def test_only_a_budget_that_the_user_gives_counts_a_login(project, scripted):
    spend_for_ever(scripted, login=True)
    assert scripted.json(*RUN)["cost_usd"] == 16 * 150
    assert scripted.json(*ONE_TASK, "--budget", 20, code=4)["known_cost_usd"] == 21


def test_an_unpriced_agent_does_not_pause_a_run_under_the_default_budget(scripted):
    scripted.agent("mine")
    assert scripted.json(*RUN)["calls"] == 16
    assert "is unknown" in scripted.json(*RUN, "--budget", 100, code=4)["reason"]
