"""`--reuse` pays only for what is new, and never takes a step that could have ended differently."""

import pytest

from agentteam.agents.base import Readiness
from tests.support.scripted import done

pytestmark = pytest.mark.quick

COMPARE = ("run", "compare", "--dataset", "rows.jsonl")


@pytest.fixture
def team(project, scripted):
    project.rows([{"id": number, "question": f"What is {number}?", "answer": number} for number in range(6)])
    for name in ("a", "b", "c"):
        scripted.agent(name, lambda call: done(0.5, answer="3"))
    return scripted


def calls_of(team, *arguments, code=0):
    team.calls.clear()
    document = team.json(*arguments, code=code)
    return document, sorted(call.agent for call in team.calls)


def test_a_further_member_and_a_larger_sample_cost_only_what_is_new(team):
    first, _ = calls_of(team, *COMPARE, "--set", "members=a,c", "--sample", 4)
    second, calls = calls_of(team, *COMPARE, "--set", "members=a,b,c", "--sample", 5, "--reuse", first["run"])
    assert calls == ["a", *"bbbbb", "c"]
    assert (second["seed"], second["calls"], second["cost_usd"]) == (first["seed"], 7, 3.5)
    team.cli("runs", "--delete", first["run"], "--yes")
    report = team.json("report")
    assert [each["cost_usd"] for each in report["teams"] if each["method"] == "solo"] == [0.5] * 3
    assert f"8 calls that run {first['run']} made" in team.cli("report").out
    assert calls_of(team, *COMPARE, "--set", "members=a,b,c", "--sample", 5, "--reuse", second["run"])[1] == []


def test_a_paused_run_still_reuses_after_the_earlier_one_is_deleted(team):
    first, _ = calls_of(team, *COMPARE, "--set", "members=a")
    calls_of(team, *COMPARE, "--set", "members=a,b", "--reuse", first["run"], "--max-calls", 1, "--jobs", 1, code=4)
    team.cli("runs", "--delete", first["run"], "--yes")
    assert calls_of(team, "resume", "--max-calls", 100)[1] == ["b"] * 5


@pytest.mark.parametrize("change", ["model", "effort", "prompt", "question", "file"])
def test_a_step_that_differs_is_paid_for_again(project, team, change):
    flow = "inputs: {question: text}\nphases: [{name: solve, ask: a, reads: ./hint.txt, writes: a, prompt: $question}]"
    project.write("flow.yaml", flow)
    project.write("hint.txt", "One")
    first, _ = calls_of(team, "run", "flow.yaml", "--set", "question=Why")
    again = (
        "run",
        "flow.yaml",
        "--set",
        f"question={'How' if change == 'question' else 'Why'}",
        "--reuse",
        first["run"],
    )
    if change != "question":
        assert calls_of(team, *again)[1] == []
    project.write("flow.yaml", flow.replace("$question}", "Say $question}") if change == "prompt" else flow)
    project.write("hint.txt", "Two" if change == "file" else "One")
    team.agent("a", **{"model": {"model": "other"}, "effort": {"effort": "low"}}.get(change, {}))
    assert calls_of(team, *again)[1] == ["a"]


def test_wider_access_or_a_newer_cli_behind_an_alias_is_paid_for_again(team, monkeypatch):
    def install(version):
        monkeypatch.setattr("tests.support.scripted.Readiness", lambda **_: Readiness("opus", "nobody", version))

    run = (*COMPARE, "--set", "members=a", "--sample", 1)
    install("1.0")
    again = (*run, "--reuse", calls_of(team, *run)[0]["run"])
    assert calls_of(team, *again)[1] == []
    assert calls_of(team, *again, "--profile", "open")[1] == ["a"]
    install("2.0")
    assert calls_of(team, *again)[1] == ["a"]


def test_a_rehearsal_and_another_seed_are_refused(team):
    rehearsal, _ = calls_of(team, *COMPARE, "--set", "members=a", "--rehearse", "--seed", 1)
    again = (*COMPARE, "--set", "members=a", "--reuse", rehearsal["run"])
    assert "is a rehearsal, and this run is live" in team.cli(*again, code=2).err
    assert "Leave out --seed" in team.cli(*again, "--rehearse", "--seed", 2, code=2).err
