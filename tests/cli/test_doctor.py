import json
import os
from pathlib import Path

import pytest

from agentteam.rehearsal import Response, StandIn
from tests.support.clis import KEY, KEYS, KINDS
from tests.support.tools import require
from tests.support.vendor_proxy import log_in, serve


def test_a_healthy_machine(project, monkeypatch, tmp_path):
    for kind in KINDS:
        require(kind)
    log_in(Path.home())
    project.agent("codex", auth="key")
    with serve(tmp_path) as vendors:
        for name, value in (KEYS | vendors.environ).items():
            monkeypatch.setenv(name, value)
        report = project.cli("doctor").stdout
    assert vendors.seen == []
    assert report.count("completes a rehearsed step") == 3
    assert all(words in report for words in ("(tested: ", "Claude subscription", "OPENAI_API_KEY", "No faults"))
    assert KEY not in report


def test_each_fault_comes_with_its_fix(project, monkeypatch):
    project.write("bin/claude", "#!/bin/sh\necho 'unknown option' >&2; exit 1").chmod(0o755)
    others = [folder for folder in os.get_exec_path() if not any(Path(folder, kind).exists() for kind in KINDS)]
    monkeypatch.setenv("PATH", os.pathsep.join([str(project.folder / "bin"), *others]))
    project.agent("mine", kind="command", command=["no-such-agent"], env=["MY_KEY"])
    report = project.cli("doctor", code=2).stdout
    faults = [line for line in report.splitlines() if line.startswith("  fault")]
    fixes = ["claude auth login", "unknown option", "agentteam setup", "agentteam setup", "Install it", "MY_KEY"]
    assert [fix in fault for fix, fault in zip(fixes, faults, strict=True)] == [True] * 6


def only(monkeypatch, project, *programs):
    """A PATH without the CLIs, but for these."""
    (project.folder / "bin").mkdir(exist_ok=True)
    for program in programs:
        (project.folder / "bin" / program).symlink_to(require(program))
    others = [folder for folder in os.get_exec_path() if not any(Path(folder, kind).exists() for kind in KINDS)]
    monkeypatch.setenv("PATH", os.pathsep.join([str(project.folder / "bin"), *others]))


def live_causes(report):
    calls = [each for each in report["findings"] if each["subject"].startswith("Live call")]
    return {each["subject"].split()[-1]: each["cause"] or each["verdict"] for each in calls}


def test_live_makes_one_request_for_each_ready_agent_after_naming_the_cost(project, monkeypatch):
    only(monkeypatch, project, "claude")
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    with StandIn(record=True) as stand_in:
        project.agent("claude", base_url=stand_in.url, model="claude-opus-4-6")
        project.agent("unready", kind="api", model="m", base_url=stand_in.url, key_env="UNSET")
        report = project.cli("doctor", "--live", code=2).stdout
    assert len(stand_in.requests) == 1 and "Live call to unready" not in report
    assert report.index("claude: up to about $0.1") < report.index("claude-opus-4-6 answers in")
    assert "1 call, cost $0.00" in report


def test_live_tells_the_causes_apart(project, monkeypatch):
    only(monkeypatch, project, "codex")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with StandIn() as gone:
        project.agent("codex", base_url=f"{gone.url}/v1")
        project.agent("unplugged", kind="api", model="m", base_url=f"{gone.url}/v1")
    with StandIn(faults=lambda request: None if request.model == "good" else request.model) as stand_in:
        for name in ("good", "bad_key", "unknown_model", "quota", "overload", "cut"):
            project.agent(name, kind="api", model=name, base_url=f"{stand_in.url}/v1")
        project.agent("walled", f'{require("curl")} -sSf --noproxy "" -x "$HTTPS_PROXY" {stand_in.url}')
        project.agent("half-walled", project.config["agents"]["walled"]["command"][2], hosts=[gone.url[7:]])
        done = project.cli("doctor", "--live", "--json", code=2)
    assert "Making one call" in done.stderr
    assert live_causes(json.loads(done.stdout)) == {
        "codex": "network",
        "unplugged": "network",
        "good": "ok",
        "bad_key": "auth",
        "unknown_model": "model",
        "quota": "quota",
        "overload": "outage",
        "cut": "outage",
        "walled": "sandbox",
        "half-walled": "sandbox",
    }


def test_a_cli_that_only_the_sandbox_stops_is_not_to_be_reinstalled(project, monkeypatch):
    only(monkeypatch, project)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    needed = project.write("elsewhere/settings", "x")
    project.write("bin/claude", f'#!/bin/sh\ncat {needed} >&2 && exec {require("claude")} "$@"').chmod(0o755)
    report = project.json("doctor", "--live", code=2)
    (fault,) = [each for each in report["findings"] if each["cause"]]
    assert fault["cause"] == "sandbox" and "works outside" in fault["text"] and "setup" not in fault["text"]
    assert report["calls"] == 0


@pytest.mark.parametrize("broken", [False, True])
def test_the_bug_report_holds_no_secret(project, monkeypatch, broken):
    only(monkeypatch, project)
    monkeypatch.setenv("MINE", KEY)
    monkeypatch.setenv("OTHER_TOKEN", "made-up-token-77")
    echo = Response(
        {"error": {"message": f"{KEY} and made-up-token-77 are invalid, see /help?key=made-up-3"}}, status=401
    )
    with StandIn(faults=lambda _: echo) as stand_in:
        url = stand_in.url.replace("//", "//me:made-up-password@")
        project.agent("echo", kind="api", model="m", base_url=url, key_env="MINE")
        project.agent("local", "true", mounts=[f"{Path.home()}/gone"])
        project.agent("pasted", kind="api", model="m", base_url=url, key_env="sk-made-up-key" if broken else "UNSET")
        printed = project.cli("doctor", "--live", "--json", code=2).stdout
    assert "made-up" not in printed and str(Path.home()) not in printed
    assert json.loads(printed)["faults"] and json.loads(printed)["version"]
    assert broken or ("[masked] are invalid" in printed and "~/gone" in printed)
