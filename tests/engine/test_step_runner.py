"""Retries, limits and pauses."""

import json
import time
from pathlib import Path

import pytest

from agentteam.rehearsal import StandIn, faults
from agentteam.rehearsal.script import Response
from agentteam.store import Store
from tests.support.project import eventually, steps, text_of
from tests.support.tools import require

ONE_STEP = "{{phases: [{{name: a, ask: {team}, prompt: x, writes: [out.md], {keys}}}]}}"
PER_ROW = "{inputs: {question: text}, phases: [{name: a, ask: mine, prompt: $question, writes: [out.md]}]}"
ROWS = ("run", "w.yaml", "--dataset", "rows.jsonl")


def one_step(project, script, keys="", team="mine", **agent):
    project.agent("mine", script, **agent)
    project.write("w.yaml", ONE_STEP.format(team=team, keys=keys))


def ten_rows(project, script=None, rows=10, **agent):
    project.agent("mine", script, **agent)
    project.write("w.yaml", PER_ROW)
    project.rows([{"question": f"question-{n}."} for n in range(1, rows + 1)])


def test_exit_0_without_the_file_fails_and_the_retry_is_told(project):
    one_step(project, "grep 'earlier attempt' > told || exit 0; mv told out.md", cost_per_call=0.25)
    run = project.json("run", "w.yaml")
    (step,) = steps(run)
    assert "`out.md` is missing" in text_of(step, "out.md")
    assert (step["attempts"], step["cost_usd"], run["cost_usd"]) == (2, 0.5, 0.5)


def test_an_agent_that_says_nothing_has_failed(project):
    project.agent("mute", "true")
    project.agent("talker", "echo hello")
    project.write("w.yaml", "{settings: {who: mute}, phases: [{name: a, ask: $who, prompt: x, retries: 1}]}")
    assert steps(project.json("run", "w.yaml", code=1))[0]["attempts"] == 2
    assert project.cli("run", "w.yaml", "--set", "who=talker").stdout == "hello\n"


@pytest.mark.parametrize(
    ("script", "keys", "kind"),
    [
        ("while :; do echo busy; sleep 0.05; done", "timeout: 0.5s", "timeout"),
        ("echo hi; sleep 99", "silence: 0.5s", "silence"),
    ],
)
def test_every_step_has_a_deadline_and_a_limit_on_silence(project, script, keys, kind):
    one_step(project, script, f"{keys}, retries: 0")
    assert steps(project.json("run", "w.yaml", code=1))[0]["error_kind"] == kind


def test_a_flood_of_output_is_capped_and_says_so(project):
    one_step(project, "head -c 30000000 /dev/zero | tr '\\0' x; echo; echo the end; echo ok > out.md")
    transcript = (Path(steps(project.json("run", "w.yaml"))[0]["folder"]) / "transcript.txt").read_bytes()
    assert len(transcript) < 21_000_000 and b"transcript is capped" in transcript and transcript.endswith(b"the end\n")


def test_a_key_is_masked_everywhere_and_never_reaches_a_command(project, monkeypatch):
    monkeypatch.setenv("MY_KEY", "made-up-key-12345")
    project.agent("mine", 'echo "is $MY_KEY" | tee out.md >&2; echo "$MY_KEY"', env=["MY_KEY"])
    project.configure(sandbox={"env": ["MY_KEY"]})
    project.write(
        "w.yaml", "phases: [{name: a, ask: mine, prompt: x, writes: [out.md]}, {name: b, run: 'test -z $MY_KEY'}]"
    )
    run = project.json("run", "w.yaml")
    assert text_of(steps(run)[0], "out.md") == "is [masked]\n" and steps(run)[1]["fields"]["passed"]
    stored = [path for path in Path(run["folder"]).parent.parent.rglob("*") if path.is_file()]
    assert not any(b"made-up-key" in path.read_bytes() for path in stored)


def test_max_parallel_holds_one_agent_back(project):
    one_step(project, "date +%s.%N > out.md; sleep 0.1; date +%s.%N >> out.md", team="mine:4", max_parallel=1)
    spans = sorted(tuple(map(float, text_of(step, "out.md").split())) for step in steps(project.json("run", "w.yaml")))
    assert all(spans[n][1] <= spans[n + 1][0] for n in range(3))


def test_one_stuck_step_can_be_stopped(project):
    project.agent("quick", "cat > out.md")
    one_step(project, "echo stuck; sleep 99", "need: 1", team="[mine, quick]")
    process = project.spawn("run", "w.yaml", "--json")
    with Store() as store:
        run = eventually(lambda: next(store.runs(), None))
        stuck = eventually(lambda: [step for step in run.live_steps() if step.activity == "stuck"])
        run.request_stop(stuck[0].id)
    document = json.loads(process.communicate(timeout=60)[0])
    assert [(step["error_kind"], step["attempts"]) for step in steps(document)] == [("stopped", 1), (None, 1)]


def claude_rows(project, monkeypatch, stand_in, rows):
    require("claude")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-key")
    ten_rows(project, rows=rows, kind="claude", base_url=stand_in.url)


def test_a_spent_quota_pauses_and_resume_redoes_nothing(project, monkeypatch):
    spent = [True]
    with StandIn(faults=lambda it: "quota" if spent and "question-3." in it.text else None, record=True) as stand_in:
        claude_rows(project, monkeypatch, stand_in, 4)
        paused = project.json(*ROWS, "--jobs", 1, code=4)
        assert [trial["status"] for trial in paused["trials"]] == ["done", "done", "pending", "pending"]
        assert "quota" in paused["reason"]
        spent.clear()
        stand_in.requests.clear()
        assert project.json("resume")["status"] == "done"
        assert not any("question-1." in it.text or "question-2." in it.text for it in stand_in.requests)


@pytest.mark.parametrize(("fault", "fix"), [("bad_key", "ANTHROPIC_API_KEY"), ("unknown_model", "model")])
def test_a_bad_key_or_model_pauses_at_once_with_the_fix(project, monkeypatch, fault, fix):
    with StandIn(faults=lambda _: fault) as stand_in:
        claude_rows(project, monkeypatch, stand_in, 5)
        paused = project.json(*ROWS, "--jobs", 1, code=4)
    assert paused["calls"] == 1 and fix in paused["reason"]


def test_overload_is_retried_without_using_up_the_agents_retries(project):
    with StandIn(faults=faults.in_order("overload", "cut")) as stand_in:
        one_step(project, None, kind="api", model="m", base_url=f"{stand_in.url}/v1")
        assert steps(project.json("run", "w.yaml"))[0]["attempts"] == 3


def test_wait_sleeps_until_the_quota_resets(project):
    times = []

    def quota_once(_):
        times.append(time.time())
        error = {"error": {"message": "You exceeded your current quota", "code": "insufficient_quota"}}
        return Response(error, status=429, headers={"retry-after": "1"}) if len(times) == 1 else None

    with StandIn(faults=quota_once) as stand_in:
        one_step(project, None, "retries: 0", kind="api", model="m", base_url=f"{stand_in.url}/v1")
        assert steps(project.json("run", "w.yaml", "--wait"))[0]["attempts"] == 2
    assert times[1] >= times[0] + 1


def test_resume_does_not_slip_from_a_login_to_a_key(project, monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_OAUTH_TOKEN", "made-up-login")
    with StandIn(record=True) as stand_in:
        claude_rows(project, monkeypatch, stand_in, 1)
        project.cli(*ROWS, "--max-calls", 0, code=4)
        monkeypatch.delenv("CLAUDE_CODE_OAUTH_TOKEN")
        assert "not logged in" in project.cli("resume", "--max-calls", 9, code=2).stderr
        assert not stand_in.requests
        project.agent("mine", kind="claude", base_url=stand_in.url, auth="key")
        project.cli("resume", "--max-calls", 9)
