"""The budget, request by request."""

import asyncio
import random
import threading
import time
from dataclasses import replace

import pytest

from agentteam.agents.spending import OverBudget, Spending
from agentteam.countdown import Countdown
from agentteam.model import AttemptResult, Charge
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

    async def endless(step, root, stored, scratch, on_activity, meter):
        spending = Spending(meter)
        try:
            while True:
                worst = draw.uniform(0.1, 1)
                charge = Charge(cost_usd=draw.choice([worst, draw.uniform(0, worst)]))
                async with spending.request(worst, lambda charge=charge: charge):
                    sent.append(charge.cost_usd)
                    live.add(scratch)
                    peak.append(len(live))
                    await asyncio.sleep(draw.uniform(0, 0.004))
                    live.remove(scratch)
        except OverBudget:
            return fails("interrupted")

    scripted.agent("mine")
    scripted.preflight, scripted.attempt = preflight, endless
    paused = scripted.json(*RUN, "--budget", 20, code=4)
    assert sum(sent[:-1]) < 20 <= sum(sent) == pytest.approx(paused["cost_usd"])
    assert max(peak) == 8
    assert paused["reason"].startswith("The budget of $20.00 is reached")


def test_an_agent_with_a_fixed_price_waits_for_requests_in_flight(project, scripted):
    async def attempt(step, root, stored, scratch, on_activity, meter):
        if step.member.agent == "mine":
            async with Spending(meter).request(0.9, lambda: Charge(cost_usd=0.9)):
                await asyncio.sleep(0.2)
        return AttemptResult(cost_usd=0.9 if step.member.agent == "mine" else None)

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
