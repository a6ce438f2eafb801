"""The logic of budgets, retries and loops, on the scripted executor."""

import time

import pytest

from agentteam.engine.limits import RunLimits
from agentteam.store import Store
from agentteam.store.writer import RunWriter
from tests.support.project import steps
from tests.support.scripted import done, fails

pytestmark = pytest.mark.quick

PER_ROW = "{inputs: {question: text}, phases: [{name: a, ask: mine, prompt: $question, writes: [out.md]}]}"
ROWS = ("run", "w.yaml", "--dataset", "rows.jsonl")


def dataset(project, scripted, script=lambda call: done(), rows=10, **agent):
    scripted.agent("mine", script, **agent)
    project.write("w.yaml", PER_ROW)
    project.rows([{"question": f"question-{n}."} for n in range(1, rows + 1)])


def test_a_budget_pauses_and_a_higher_one_goes_on(project, scripted):
    dataset(project, scripted, cost_per_call=0.3)
    paused = scripted.json(*ROWS, "--budget", 1, code=4)
    assert (paused["status"], paused["calls"], paused["cost_usd"]) == ("paused", 3, 0.9)
    assert scripted.json("resume", code=4)["calls"] == 3
    assert scripted.json("resume", "--budget", 3)["cost_usd"] == 3


def test_a_budget_does_not_run_blind_on_an_unknown_price(project, scripted):
    dataset(project, scripted)
    paused = scripted.json(*ROWS, "--budget", 100, "--jobs", 1, code=4)
    assert (paused["calls"], paused["cost_usd"]) == (1, None) and "unknown" in paused["reason"]
    assert scripted.json("resume", "--max-calls", 4, "--jobs", 8, code=4)["calls"] == 4


def test_more_than_25_paid_calls_need_a_yes(project, scripted):
    dataset(project, scripted, rows=26)
    assert "--yes" in scripted.cli(*ROWS, code=2).err
    assert scripted.json("runs") == []
    assert scripted.json(*ROWS, "--yes")["calls"] == 26


def test_a_budget_reckons_with_attempts_whose_cost_was_lost(project, scripted):
    scripted.agent("priced", cost_per_call=1)
    scripted.agent("lost", lambda call: fails("crash"))
    phases = "{name: a, ask: priced, prompt: x, writes: [out.md]}, {name: b, ask: lost, prompt: x, retries: 50}"
    project.write("w.yaml", f"phases: [{phases}]")
    paused = scripted.json("run", "w.yaml", "--budget", 3, code=4)
    assert (paused["calls"], paused["known_cost_usd"], paused["cost_usd"]) == (3, 1, None)


def test_a_resume_gives_no_new_retries_unless_asked(project, scripted):
    scripted.agent("broken", lambda call: fails("crash"))
    project.write("w.yaml", "phases: [{name: a, ask: broken, prompt: x}]")
    scripted.cli("run", "w.yaml", "--max-calls", 2, code=4)
    assert scripted.json("resume", "--max-calls", 99, code=1)["calls"] == 3
    assert scripted.json("resume", "--retry-failed", code=1)["calls"] == 6


def test_free_calls_do_not_count_towards_the_25(project, scripted):
    scripted.agent("local", cost_per_call=0)
    scripted.agent("dear", cost_per_call=1)
    project.write("w.yaml", "{settings: {team: []}, phases: [{name: a, ask: $team, prompt: x}]}")
    scripted.cli("run", "w.yaml", "--set", "team=local:30,dear:25", "--budget", 0, code=4)
    assert "--yes" in scripted.cli("run", "w.yaml", "--set", "team=local,dear:26", code=2).err


@pytest.mark.parametrize(
    ("kinds", "keys", "attempts", "code"),
    [
        ("crash contract", "", 3, 0),
        ("crash contract timeout", "", 3, 1),
        ("overload dropped startup crash crash", "", 6, 0),
        ("overload " * 6, "", 6, 1),
        ("overload crash", "retries: 1", 2, 1),
        ("refused", "retries: 9", 1, 1),
        ("crash auth", "", 2, 4),
    ],
)
def test_each_kind_of_failure_has_its_share_of_retries(project, scripted, kinds, keys, attempts, code):
    results = iter([*map(fails, kinds.split()), done()])
    scripted.agent("mine", lambda call: next(results))
    project.write("w.yaml", f"phases: [{{name: a, ask: mine, prompt: x, {keys}}}]")
    assert scripted.json("run", "w.yaml", code=code)["calls"] == len(scripted.calls) == attempts


def test_a_retry_is_told_only_what_it_can_mend(project, scripted):
    results = iter([fails("overload"), fails("contract"), done()])
    scripted.agent("mine", lambda call: next(results))
    project.write("w.yaml", "phases: [{name: a, ask: mine, prompt: x}]")
    scripted.cli("run", "w.yaml")
    assert [call.step.retry_feedback for call in scripted.calls] == ["", "", "A scripted contract."]


@pytest.mark.parametrize(("approves_in", "least", "rounds", "code"), [(2, 1, 2, 0), (1, 3, 3, 0), (9, 1, 4, 3)])
def test_a_loop_paused_after_every_call_makes_the_same_calls(project, scripted, approves_in, least, rounds, code):
    scripted.agent("writer")
    scripted.agent("critic", lambda call: done(approved=call.number >= approves_in))
    project.write(
        "w.yaml",
        f"""
        phases:
          - repeat: {{min: {least}, max: 4}}
            until: c.approved
            phases:
              - {{name: w, ask: writer, reads: [c], prompt: x, writes: [out.md]}}
              - {{name: c, ask: critic, reads: [w], prompt: x, returns: {{approved: boolean}}}}
        """,
    )
    scripted.cli("run", "w.yaml", "--max-calls", 0, code=4)
    for calls in range(1, 2 * rounds):
        assert scripted.json("resume", "--max-calls", calls, code=4)["calls"] == calls
    run = scripted.json("resume", "--max-calls", 99, code=code)
    assert [step["agent"] for step in steps(run)] == ["writer", "critic"] * rounds
    assert len(scripted.calls) == 2 * rounds


def test_a_run_says_why_it_waits_for_as_long_as_any_agent_is_held(project, scripted):
    dataset(project, scripted, rows=1)
    scripted.cli(*ROWS)
    with Store() as store, RunWriter(store.find()) as writer:
        limits = RunLimits(writer)
        limits.hold("slow", time.time() + 9000, "slow is out of quota. Waiting until")
        limits.hold("flaky", time.time() + 1, "flaky keeps failing. Trying again at")
        limits.release("flaky")
        assert "slow is out of quota" in writer.record.reason
        limits.release("slow")
        assert writer.record.reason == ""
