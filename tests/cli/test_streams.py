"""Closed, full and impatient streams, and a locale without Unicode."""

import json
import shlex
import subprocess

import pytest

from tests.support.project import AGENTTEAM
from tests.support.recorded import published
from tests.support.tools import linux_only

COMMAND = shlex.join(AGENTTEAM)


def shell(project, line):
    command = ["bash", "-o", "pipefail", "-c", line.replace("agentteam", COMMAND)]
    done = subprocess.run(command, cwd=project.folder, capture_output=True, encoding="utf-8", timeout=120)
    assert "Traceback" not in done.stderr and "Exception" not in done.stderr, done.stderr
    return done


@pytest.mark.parametrize(
    ("redirection", "code", "printed", "said"),
    [
        ("2>&-", 0, "hello", ""),
        (">&- <&-", 0, "", "done"),
        pytest.param("2>/dev/full", 0, "hello", "", marks=linux_only),
        pytest.param(">/dev/full", 1, "", "No space left on device. `agentteam show`", marks=linux_only),
    ],
)
def test_a_run_ends_well_whatever_its_streams(project, redirection, code, printed, said):
    project.write("w.yaml", "phases: [{name: a, run: echo hello}]")
    done = shell(project, f"agentteam run w.yaml {redirection}")
    assert done.returncode == code and printed in done.stdout and said in done.stderr and "Run " not in done.stdout
    assert project.json("show")["status"] == "done"


def test_a_reader_that_stops_early_keeps_nothing_from_being_delivered(project):
    git = "git init -q && echo a > a && git add a && git -c user.name=a -c user.email=a@localhost commit -qm a"
    project.agent("writer", "seq 60000 > repo/long; echo Done. | tee notes.md")
    project.agent("planner", "echo Count. | tee plan.md")
    project.agent("judge", """echo '{"approved": true, "reasons": "Fine."}' | tee result.json verdict.md""")
    flags = "--plan planner --execute writer --verify judge --apply --copy-to ../got"
    done = shell(project, f"mkdir repo && cd repo && {git} && agentteam build Count. {flags} | head -5")
    assert done.returncode == 0 and "Applied" in done.stderr and "Copied" in done.stderr, done.stderr
    assert (project.folder / "repo/long").exists() and (project.folder / "got/changes.patch").exists()


def test_a_report_to_a_reader_that_stops_early_is_no_error(project):
    published()
    assert shell(project, "agentteam report --csv - | true").returncode == 0


def test_an_ascii_locale_carries_any_text(project):
    project.write(
        "é.yaml", "{inputs: {word: text}, phases: [{name: a, run: cat inbox/* > é.md, reads: word, writes: é.md}]}"
    )
    done = shell(project, "LC_ALL=C PYTHONUTF8=0 agentteam run é.yaml --set word=café --json")
    with open(json.loads(done.stdout)["trials"][0]["result"]["files"]["é.md"], encoding="utf-8") as file:
        assert file.read().strip() == "café"


@linux_only
def test_arguments_that_are_not_unicode(project, scripted):
    scripted.agent("mine")
    project.write("w.yaml", "phases: [{name: a, ask: mine, prompt: x, writes: [out.md]}]")
    scripted.cli("run", "w.yaml", "--copy-to", "caf\udce9")
    assert (project.folder / "caf\udce9/out.md").exists()
    assert "has no row" in scripted.cli("show", "--row", "caf\udce9", code=2).err
