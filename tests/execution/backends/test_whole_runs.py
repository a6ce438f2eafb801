"""The guards as a user meets them, through the command line."""

import os
import uuid

import pytest

from tests.support.checkouts import checkout, snapshot
from tests.support.project import steps, text_of
from tests.support.sandboxes import CONFINING, SETSID, marked, sandbox

WORKFLOW = "phases: [{name: work, ask: mine, prompt: %s, retries: 0, %s}]\nresult: work\n"


def test_a_bubblewrap_that_cannot_start_gives_way_to_landlock_and_the_plan_says_so(project, monkeypatch):
    sandbox("landlock")
    project.write("bin/bwrap", "#!/bin/sh\necho 'bwrap: loopback: Failed RTM_NEWADDR' >&2; exit 1").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.folder}/bin:{os.environ['PATH']}")
    project.agent("mine", "[ -t 1 ] && cat >out.md", tty=True)
    workflow = project.write("flow.yaml", WORKFLOW % ("x" * 300_000, "writes: [out.md]"))
    done = project.cli("run", workflow)
    assert "sandbox: landlock" in done.stderr
    assert "RTM_NEWADDR" in done.stderr
    assert "x" * 300_000 in text_of(steps(project.json("show"))[0], "out.md")
    assert "AppArmor" in project.cli("run", workflow, "--sandbox", "bubblewrap", code=2).stderr


def test_an_agent_that_goes_silent_fails_and_its_grandchild_is_gone(project):
    marker = uuid.uuid4().hex
    project.agent("mine", f"({SETSID} sh -c 'sleep 60; :' {marker} &); echo halfway; sleep 60")
    workflow = project.write("flow.yaml", WORKFLOW % ("Go.", "silence: 1s"))
    (step,) = steps(project.json("run", workflow, "--sandbox", "none", code=1))
    assert step["status"] != "ok"
    assert step["seconds"] < 50
    assert marked(marker) == []


@pytest.mark.parametrize("name", CONFINING)
def test_editing_by_the_checkouts_path_changes_the_copy_or_is_no_success(project, name):
    sandbox(name)
    repository = project.folder / "repository"
    checkout(repository, {"main.py": "original\n"})
    before = snapshot(repository)
    project.agent("mine", f"echo changed >{repository}/main.py; echo All done.")
    text = "inputs: {repo: git}\n" + WORKFLOW % ("Go.", "edits: repo, must_change: true")
    arguments = ["--set", f"repo={repository}", "--sandbox", name]
    has_overlays = name == "bubblewrap"
    (step,) = steps(
        done := project.json("run", project.write("flow.yaml", text), *arguments, code=int(not has_overlays))
    )
    assert (
        "+changed" in text_of(done["trials"][0]["result"], "changes.patch")
        if has_overlays
        else "change" in step["error"]
    )
    assert snapshot(repository) == before
