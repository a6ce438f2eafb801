"""A full disk, a stopped process or a busy store costs no call, blames no agent and lowers no score."""

import itertools
import json
import os
import shlex
import signal
import sqlite3
import subprocess
import time
from types import SimpleNamespace

import pytest

from agentteam.inputs.git import checkouts
from agentteam.rehearsal import StandIn
from agentteam.store import Store
from tests.support.project import AGENTTEAM, eventually, steps
from tests.support.tools import require


def on_a_small_disk(project, free, *arguments, disk="AGENTTEAM_HOME"):
    """The run with `free` bytes left, which must pause, and the same run after `resume` with room to spare."""
    home, command = os.environ[disk], shlex.join(AGENTTEAM)
    script = f"""
        head -c {60_000_000 - free} /dev/zero > {home}/ballast
        {command} {shlex.join(arguments)} --sandbox none --json > paused.json; test $? = 4 || exit 9
        rm {home}/ballast; {command} resume --json
    """
    small_disk = [require("bwrap"), "--dev-bind", "/", "/", "--size", "60000000", "--tmpfs", home, "sh", "-c", script]
    done = subprocess.run(small_disk, cwd=project.folder, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    paused = json.loads((project.folder / "paused.json").read_text())
    assert "Free some space" in paused["reason"] and home in paused["reason"]
    assert {step["error_kind"] for step in steps(paused)} <= {None, "interrupted"}
    return paused, json.loads(done.stdout)


def test_a_judge_without_room_for_its_temporary_file_marks_nothing_wrong(project):
    project.agent("mine", "echo done > out.md", cost_per_call=1)
    project.write(
        "w.yaml",
        """
        inputs: {question: text}
        phases: [{name: a, ask: mine, prompt: $question, writes: [out.md]}]
        experiment:
          judge: [{name: j, run: 'head -c 9000000 /dev/zero > big || ! rm big'}]
          score: j.passed
        """,
    )
    project.rows([{"question": "one"}, {"question": "two"}])
    paused, run = on_a_small_disk(project, 6_000_000, "run", "w.yaml", "--dataset", "rows.jsonl")
    assert [trial["score"] for trial in paused["trials"]] == [None, None]
    assert [trial["score"] for trial in run["trials"]] == [True, True] and run["calls"] == 2


def edits(project, kind, script, size=10):
    (project.folder / "repo").mkdir()
    (project.folder / "repo/data").write_bytes(os.urandom(size))
    git = "git init -q && git add . && git -c user.name=a -c user.email=a@localhost commit -qm a"
    subprocess.run(git, shell=True, cwd=project.folder / "repo", check=True)
    project.agent("mine", script, cost_per_call=1)
    project.write("w.yaml", f"{{inputs: {{repo: {kind}}}, phases: [{{name: a, ask: mine, prompt: x, edits: repo}}]}}")
    return "run", "w.yaml", "--set", "repo=repo"


@pytest.mark.parametrize("free", [7_000_000, 11_500_000])  # too little for the copy, and for git's own
def test_an_edit_that_there_is_no_room_to_store_is_not_paid_for_again(project, free):
    paused, run = on_a_small_disk(project, free, *edits(project, "git", "head -c 4000000 /dev/urandom > repo/new"))
    assert (paused["calls"], run["calls"], run["cost_usd"], steps(run)[0]["changed"]) == (1, 1, 1, True)


def test_nor_is_one_when_the_disk_for_temporary_files_fills(project, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("temporary")))
    arguments = edits(project, "git", "head -c 4000000 /dev/urandom > repo/new")  # the patch goes there first
    paused, run = on_a_small_disk(project, 2_000_000, *arguments, disk="TMPDIR")
    assert (paused["calls"], run["calls"], run["status"]) == (1, 1, "done")


def test_inputs_that_there_is_no_room_to_stage_cost_nothing(project):
    paused, run = on_a_small_disk(project, 7_000_000, *edits(project, "folder", "date > repo/new", 4_000_000))
    assert (paused["calls"], paused["cost_usd"], run["calls"], run["status"]) == (0, 0, 1, "done")


def test_time_limits_stand_still_while_agentteam_is_stopped(project):
    arrived, go_on = [], project.folder / "go-on"

    def slow(request):
        arrived.append(request)
        eventually(go_on.exists)

    with StandIn(faults=slow) as stand_in:
        project.agent("model", kind="api", model="m", base_url=f"{stand_in.url}/v1")
        project.agent("program", f"until test -e {go_on}; do sleep 0.05; done; seq 50000; echo ok > out.md")
        phase = "{name: a, ask: [model, program], prompt: x, writes: [out.md], timeout: 6s, silence: 6s}"
        project.write("w.yaml", f"phases: [{phase}]")
        process = project.spawn("run", "w.yaml", "--json", "--sandbox", "none")
        eventually(lambda: arrived)
        process.send_signal(signal.SIGSTOP)
        go_on.touch()
        time.sleep(6.5)
        process.send_signal(signal.SIGCONT)
        run = json.loads(process.communicate(timeout=60)[0])
    assert (run["status"], run["calls"]) == ("done", 2)


def test_a_stop_while_git_reads_the_ignore_rules_is_not_blamed_on_them(project, command, monkeypatch):
    leaps = itertools.count(0, 1000)
    monkeypatch.setattr(checkouts, "time", SimpleNamespace(monotonic=lambda: next(leaps)))
    run = json.loads(command(*edits(project, "git", "cd repo; touch a b c"), "--json").out)
    assert (run["calls"], steps(run)[0]["changed"]) == (1, True)


@pytest.mark.parametrize(("interrupt", "status"), [(False, "done"), (True, "interrupted")])
def test_a_run_waits_for_a_busy_store_and_says_why(project, interrupt, status):
    go_on = project.folder / "go-on"
    project.agent("mine", f"until test -e {go_on}; do sleep 0.05; done; echo ok")
    project.write("w.yaml", "phases: [{name: a, ask: mine, prompt: x}]")
    process = project.spawn("run", "w.yaml", "--json", "--sandbox", "none")
    with Store() as store:
        eventually(eventually(lambda: next(store.runs(), None)).live_steps)
        store.database.execute("BEGIN IMMEDIATE")
        go_on.touch()
        assert any("Waiting for the store" in line for line in process.stderr)
        if interrupt:
            process.send_signal(signal.SIGINT)
        else:
            store.database.rollback()
        printed, said = process.communicate(timeout=60)
    assert (json.loads(printed)["status"], json.loads(printed)["calls"]) == (status, 1) and "Traceback" not in said


def test_a_new_run_waits_for_a_busy_store_too(project):
    project.write("w.yaml", "phases: [{name: a, run: 'true'}]")
    with Store() as store, sqlite3.connect(store.folder / "agentteam.db") as other:
        other.execute("BEGIN IMMEDIATE")
        process = project.spawn("run", "w.yaml")
        assert any("Waiting for the store" in line for line in process.stderr)
    process.communicate(timeout=60)
    assert process.returncode == 0
