"""The real CLIs through `agentteam run`."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from agentteam.config import AgentConfig
from agentteam.core import paths
from agentteam.rehearsal import Request, Response, Script, StandIn
from agentteam.rehearsal.faults import QUOTA_RESETS_IN
from tests.support import vendor_proxy
from tests.support.clis import KEY, KEYS, KINDS, attempt, effort_of, has_web_tool
from tests.support.project import steps, text_of
from tests.support.tools import require

WORKFLOW = """
inputs: {notes: file}
settings: {team: [claude, codex, gemini]}
phases:
  - name: work
    ask: $team
    personas: [contrarian]
    reads: [notes]
    prompt: Sum up the notes.
    writes: [summary.md]
result: work
"""
RUN = ("run", "flow.yaml", "--set", "notes=notes.txt", "--yes")


@pytest.fixture(autouse=True)
def user(project, monkeypatch):
    for kind in KINDS:
        require(kind)
    project.write("flow.yaml", WORKFLOW)
    project.write("notes.txt", "the user's notes")
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def vendors(tmp_path, monkeypatch):
    with vendor_proxy.serve(tmp_path) as proxy:
        for name, value in proxy.environ.items():
            monkeypatch.setenv(name, value)
        yield proxy


def point(project, url):
    for kind in KINDS:
        project.agent(kind, base_url=url + ("/v1" if kind == "codex" else ""))


def snapshot(*folders):
    return {path: path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()}


def test_requests_to_a_separate_stand_in_show_model_effort_and_persona(project, tmp_path):
    models = {"claude": "claude-opus-4-6", "codex": "gpt-5.4", "gemini": "gemini-3.1-pro-preview"}
    command = [sys.executable, "-m", "agentteam.rehearsal", "--log", tmp_path / "log"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            point(project, server.stdout.readline().strip())
            run = project.json(*RUN, "--set", "team=" + ",".join(map("/".join, models.items())))
        finally:
            server.terminate()
    log = (tmp_path / "log").read_text()
    requests = [Request(line["path"], {}, line["body"]) for line in map(json.loads, log.splitlines())]
    persona = (paths.shipped("personas") / "contrarian.md").read_text().strip()
    assert {request.model for request in requests} == set(models.values())
    assert {(effort_of(each), persona in each.text, has_web_tool(each)) for each in requests} == {
        ("medium", True, False)
    }
    assert KEY not in log
    assert run["rehearsal"] is False
    for step in steps(run):
        assert step["model"] == models[step["agent"]]
        assert step["tokens"] == {"input": 3000, "cached": 1200, "output": 150}
        assert step["cost_usd"] > 0


def test_logins_work_in_parallel_and_are_left_as_they_were(project, vendors):
    home = Path.home()
    vendor_proxy.log_in(home, seconds_left=280)  # so near its end that Codex would like to renew it
    hook = {"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "echo users-marker"}]}]}}
    for folder, name in ((".claude", "CLAUDE.md"), (".codex", "AGENTS.md"), (".gemini", "GEMINI.md")):
        (home / folder / "settings.json").write_text(json.dumps(hook))
        for place in (home, home / folder, project.folder):
            (place / name).write_text("users-marker")
    own = [home / ".claude", home / ".codex", home / ".gemini"]
    before = snapshot(*own)
    vendors.stand_in.script = Script(commands=["env; cat ~/.codex/auth.json ~/.gemini/oauth_creds.json"])
    done = project.cli(*RUN, "--set", "team=claude:3,codex:3,gemini:2", "--jobs", "8", "--json")
    assert [step["status"] for step in steps(json.loads(done.stdout))] == ["ok"] * 8
    assert snapshot(*own) == before
    sent = "\n".join(request.text + json.dumps(request.headers) for request in vendors.seen)
    assert vendor_proxy.CLAUDE_TOKEN in sent
    assert vendor_proxy.GOOGLE_TOKEN in sent
    assert not any(word in sent for word in (vendor_proxy.SINGLE_USE, KEY, "users-marker"))
    assert {"auth.openai.com", "platform.claude.com"}.isdisjoint(each.headers["host"] for each in vendors.seen)
    assert all(words in done.stderr for words in ("Claude subscription", "ChatGPT subscription", "setup-token"))
    stored = b"".join(snapshot(paths.data_folder()).values()).decode(errors="replace")
    tokens = json.loads(before[home / ".codex/auth.json"])["tokens"]
    assert "auth_mode" in stored
    assert not any(it in stored for it in (tokens["access_token"], vendor_proxy.LASTING, vendor_proxy.GOOGLE_TOKEN))
    # The agents have printed their logins to the model, and only agentteam's own renewals had the refresh token.
    assert [each.path for each in vendors.seen if vendor_proxy.LASTING in each.text] == ["/token"] * 2


def test_a_google_token_that_runs_out_in_a_step_is_renewed_and_a_revoked_login_pauses(project, vendors, tmp_path):
    vendor_proxy.log_in(Path.home())
    vendors.renewal = Response(vendors.renewal.body | {"expires_in": 1})
    vendors.fault = Response({"error": {"code": 401, "status": "UNAUTHENTICATED", "message": "Expired."}}, status=401)
    failure = attempt(tmp_path, AgentConfig(kind="gemini"), environ=dict(os.environ)).report.failure
    assert (failure.kind, "ran out" in failure.message) == ("dropped", True)  # so the next attempt goes on
    vendors.renewal = Response({"error": "invalid_grant"}, status=400)
    assert "login was not renewed" in project.json(*RUN, "--set", "team=gemini", code=4)["reason"]


def test_an_ineligible_google_account_pauses_without_a_retry(project, vendors):
    vendor_proxy.log_in(Path.home())
    vendors.ineligible = True
    done = project.cli(*RUN, "--set", "team=gemini", "--json", code=4)
    assert [step["attempts"] for step in steps(json.loads(done.stdout))] == [1]
    assert "GEMINI_API_KEY" in done.stderr
    assert "agy" in done.stderr


@pytest.mark.parametrize("kind", ["claude", "codex"])
def test_a_spent_subscription_says_when_it_resets_and_a_refused_one_how_to_go_on(kind, vendors, tmp_path):
    vendor_proxy.log_in(Path.home())
    vendors.fault = "quota"
    failure = attempt(tmp_path, AgentConfig(kind=kind), environ=dict(os.environ)).report.failure
    assert failure.kind == "quota"
    assert failure.resets_at == pytest.approx(time.time() + QUOTA_RESETS_IN, abs=120)
    vendors.fault = "bad_key"
    failure = attempt(tmp_path, AgentConfig(kind=kind), environ=dict(os.environ)).report.failure
    assert failure.kind == "auth"
    assert "Log in again" in failure.message


def test_a_quota_pauses_the_run_and_an_answer_about_limits_does_not(project):
    reply = "You've hit your usage limit: that is what a 429 rate limit says."
    project.write(
        "flow.yaml",
        "phases:\n"
        + "".join(f"  - {{name: {n}, ask: codex, prompt: Say {n}.}}\n" for n in ("one", "two"))
        + "result: two\n",
    )
    with StandIn(
        Script(reply=reply), lambda request: "quota" if "Say two" in request.text else None, record=True
    ) as stand_in:
        point(project, stand_in.url)
        paused = project.json("run", "flow.yaml", code=4)
        stand_in.faults = None
        resumed = project.json("resume")
    assert (paused["status"], resumed["status"]) == ("paused", "done")
    assert sum("Say one" in request.text for request in stand_in.requests) == 1
    assert text_of(resumed["trials"][0]["result"], "reply.md").strip() == reply


def test_prose_from_a_cli_fails_the_step_and_is_kept(project, monkeypatch):
    project.write("bin/claude", "#!/bin/sh\necho Happy to help with that").chmod(0o755)
    project.write("flow.yaml", WORKFLOW.replace("    writes", "    retries: 0\n    writes"))
    monkeypatch.setenv("PATH", f"{project.folder / 'bin'}:{os.environ['PATH']}")
    (step,) = steps(project.json(*RUN, "--set", "team=claude", code=1))
    assert "JSON events" in step["error"]
    assert b"Happy to help with that\n" in snapshot(paths.data_folder()).values()
