"""A vendor's outage is never an arm's result."""

import asyncio

import pytest

from agentteam.engine import step_runner
from agentteam.rehearsal import StandIn
from tests.support.project import steps
from tests.support.scripted import done, fails
from tests.support.tools import require

ARMS = """
inputs: {question: text}
settings: {team: [steady]}
phases:
  - {name: a, ask: $team, need: 1, prompt: $question, returns: {answer: text}}
  - {name: vote, tally: a.answer, rule: majority}
experiment:
  score: {field: vote.answer, equals: answer}
  arms: {steady: {}, flaky: {team: [flaky]}, mixed: {team: [steady, flaky]}}
"""
RUN = ("run", "w.yaml", "--dataset", "rows.jsonl", "--yes")
ONE_TASK = "phases: [{name: a, ask: flaky, prompt: x}]"


def experiment(project, scripted, flaky, rows=6):
    scripted.agent("steady", lambda call: done(0, answer="yes"))
    scripted.agent("flaky", flaky)
    project.write("w.yaml", ARMS)
    project.rows([{"question": f"q{n}.", "answer": "yes"} for n in range(1, rows + 1)])


def down_during(calls, kind="overload", cost=0):
    return lambda call: fails(kind, cost) if call.number in calls else done(0, answer="yes")


def fails_on(*questions, together=False):
    """`together`: the other rows are still at work when one of these first fails."""
    failed = asyncio.Event()

    async def script(call):
        if call.prompt in questions:
            failed.set()
            return fails("dropped", 0)
        if together:
            await failed.wait()
            await asyncio.sleep(0.05)
        return done(0, answer="yes")

    return script


def is_unbroken(run):
    return {trial["score"] for trial in run["trials"]} == {True} and {step["status"] for step in steps(run)} == {"ok"}


@pytest.mark.parametrize("jobs", [1, 8])
@pytest.mark.parametrize(("kind", "start"), [("overload", 1), ("dropped", 4), ("startup", 1)])
def test_an_outage_pauses_an_experiment_and_scores_nothing(project, scripted, jobs, kind, start):
    experiment(project, scripted, down_during(range(start, 10**6), kind))
    for paused in (scripted.json(*RUN, "--jobs", jobs, code=4), scripted.json("resume", code=4)):
        assert "flaky keeps failing" in paused["reason"] and "--wait" in paused["reason"]
        assert {trial["status"] for trial in paused["trials"]} <= {"done", "pending"}
        assert all(step["status"] != "failed" for step in steps(paused))
        assert not any(each["difference"] for each in paused["comparisons"])
    scripted.agent("flaky", down_during(()))
    assert is_unbroken(scripted.json("resume"))


def test_an_outage_does_not_work_through_the_whole_dataset(project, scripted):
    experiment(project, scripted, down_during(range(10**6)), rows=200)
    assert scripted.json(*RUN, "--jobs", 2, code=4)["calls"] < 50


def test_a_short_outage_needs_no_resume(project, scripted):
    experiment(project, scripted, down_during(range(1, 13)))
    assert is_unbroken(scripted.json(*RUN, "--jobs", 1))


def test_an_outage_does_not_use_up_the_agents_own_retries(project, scripted):
    results = iter([*[fails("overload", 0)] * 5, fails("contract", 0.1)])
    experiment(project, scripted, lambda call: next(results, done(0, answer="yes")))
    assert is_unbroken(scripted.json(*RUN, "--jobs", 1))


@pytest.mark.parametrize("more", [(), ("--wait",)])
@pytest.mark.parametrize(("jobs", "bad"), [(1, "q1."), (1, "q5."), (24, "q6.")])
def test_a_row_that_always_fails_is_ungraded_and_holds_nothing_up(project, scripted, monkeypatch, jobs, bad, more):
    monkeypatch.setattr(step_runner, "LONGEST_BACKOFF", 0.1)
    experiment(project, scripted, fails_on(bad, together=jobs > 1))
    run = scripted.json(*RUN, "--jobs", jobs, *more, code=1)
    lost = [trial for trial in run["trials"] if trial["score"] is not True]
    assert [(trial["row"], trial["arm"]) for trial in lost] == [(bad[1], "flaky"), (bad[1], "mixed")]
    assert all(trial["score"] is None and trial["error"].startswith("Ungraded.") for trial in lost)
    assert {arm["mean"] for arm in run["arms"].values()} == {1}
    scripted.agent("flaky", fails_on())
    assert is_unbroken(scripted.json("resume", "--retry-failed"))


def test_the_last_row_is_given_up_once_the_agent_answers_in_another_run(project, scripted):
    experiment(project, scripted, fails_on("q6."))
    paused = scripted.json(*RUN, "--jobs", 1, code=4)
    assert "`agentteam ask Hello --method solo -m flaky`" in paused["reason"]
    scripted.cli("ask", "Hello", "--method", "solo", "-m", "flaky", "--rehearse")
    scripted.cli("resume", paused["run"], code=4)
    scripted.cli("ask", "Hello", "--method", "solo", "-m", "flaky")
    assert [trial["score"] for trial in scripted.json("resume", paused["run"], code=1)["trials"]].count(None) == 2


def test_two_such_rows_together_do_not_block_the_rest(project, scripted):
    experiment(project, scripted, fails_on("q1.", "q2."))
    scripted.cli(*RUN, "--jobs", 1, code=4)
    scores = [trial["score"] for trial in scripted.json("resume", code=1)["trials"]]
    assert (scores.count(None), scores.count(True)) == (4, 14)


def test_wait_outlasts_an_outage(project, scripted, monkeypatch):
    monkeypatch.setattr(step_runner, "LONGEST_BACKOFF", 0.002)
    experiment(project, scripted, down_during(range(3, 200)))
    assert is_unbroken(scripted.json(*RUN, "--wait"))


@pytest.mark.parametrize("cost", [0.5, None])
def test_wait_is_not_billed_for_more_attempts_than_the_plan_said(project, scripted, cost):
    experiment(project, scripted, down_during(range(10**6), "dropped", cost), rows=50)
    paused = scripted.json(*RUN, "--wait", "--jobs", 2, code=4)
    assert max(step["attempts"] for step in steps(paused)) == 6 and paused["calls"] < 50
    assert "billed" in paused["reason"]


@pytest.mark.parametrize(
    ("more", "cost", "calls", "code"), [((), 0, 6, 1), (("--wait",), 0, 20, 0), (("--wait",), 1, 6, 1)]
)
def test_a_single_task_fails_unless_it_may_wait_for_free(project, scripted, monkeypatch, more, cost, calls, code):
    monkeypatch.setattr(step_runner, "LONGEST_BACKOFF", 0.002)
    scripted.agent("flaky", down_during(range(20), cost=cost))
    project.write("w.yaml", ONE_TASK)
    assert scripted.json("run", "w.yaml", *more, code=code)["calls"] == calls


def test_a_budget_does_not_run_blind_on_attempts_that_time_out(project, scripted):
    scripted.agent("flaky", lambda call: fails("timeout"))
    project.write("w.yaml", "{inputs: {question: text}, phases: [{name: a, ask: flaky, prompt: $question}]}")
    project.rows([{"question": f"q{n}"} for n in range(6)])
    paused = scripted.json(*RUN, "--budget", 0.01, "--jobs", 1, code=4)
    assert paused["calls"] == 1 and "unknown" in paused["reason"]


@pytest.mark.parametrize(("kind", "refused"), [("crash", 0), ("refused", 10)])
def test_a_verdict_that_rests_on_failures_says_so_in_its_first_line(project, scripted, kind, refused):
    results = {"q1.": done(0, answer="yes"), "q2.": done(0, answer="yes")}
    experiment(project, scripted, lambda call: results.get(call.prompt, fails(kind, 0)), rows=12)
    lines = scripted.cli(*RUN, code=1).out.splitlines()
    verdict = (
        "flaky 83.3 points below steady, significant at 12 rows; "
        "but without failed or refused trials, flaky level with steady, inconclusive at 2 rows"
    )
    assert verdict in lines and "mixed level with steady, inconclusive at 12 rows" in lines
    assert any("Refused" in line for line in lines) == bool(refused)
    report = scripted.json("report")
    assert report["comparisons"][0]["verdict"] == verdict
    assert [arm["refused"] for arm in report["arms"].values()] == [0, refused, refused]


def test_a_server_that_is_not_up_bills_nothing(project):
    with StandIn() as gone:
        project.agent("flaky", kind="api", model="m", base_url=f"{gone.url}/v1")
    project.write("w.yaml", ONE_TASK.replace("x}", "x, retries: 0}"))
    run = project.json("run", "w.yaml", code=1)
    assert (steps(run)[0]["error_kind"], run["cost_usd"]) == ("dropped", 0)


def test_a_real_cli_whose_vendor_is_down(project, monkeypatch):
    require("codex")
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    down = [True]
    with StandIn(faults=lambda request: "overload" if down else None) as stand_in:
        project.agent("flaky", kind="codex", base_url=f"{stand_in.url}/v1")
        phase = "{name: a, ask: flaky, prompt: $question, returns: {ok: boolean}, retries: 0}"
        project.write("w.yaml", f"{{inputs: {{question: text}}, phases: [{phase}], experiment: {{score: a.ok}}}}")
        project.rows([{"question": "one"}, {"question": "two"}])
        paused = project.json(*RUN, code=4)
        assert [(trial["status"], trial["score"]) for trial in paused["trials"]] == [("pending", None)] * 2
        assert "overloaded" in paused["reason"] and paused["cost_usd"] == 0
        down.clear()
        assert [trial["score"] for trial in project.json("resume")["trials"]] == [True, True]
