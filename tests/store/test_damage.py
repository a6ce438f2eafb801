"""Runs and files that were deleted or cut short, and a store that is damaged or read-only."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from agentteam import cli
from agentteam.core import paths
from tests.support.project import AGENTTEAM
from tests.support.scripted import done
from tests.support.tools import require

WORKFLOW = """
inputs: {question: text}
phases:
  - {name: a, ask: mine, prompt: $question, writes: [out.md]}
  - {name: b, ask: mine, reads: [a], prompt: x, writes: [out.md], returns: {good: boolean}}
experiment: {score: b.good}
"""
READERS = (["show"], ["show", "--json"], ["show", "--row", "1"], ["report"], ["report", "--html", "r.html"], ["runs"])


def stored(project, scripted, *flags, code=0):
    scripted.agent("mine", lambda call: done(0, good=True, long="x" * 9000))
    project.write("w.yaml", WORKFLOW)
    project.rows([{"question": f"q{n}"} for n in range(3)])
    return scripted.json("run", "w.yaml", "--dataset", "rows.jsonl", "--jobs", 1, *flags, code=code)


@pytest.fixture
def ending(scripted, monkeypatch, capsys):
    """A command's exit code and what it said. A traceback would fail the test."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["agentteam", *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, capsys.readouterr().err

    return run


def keep_lines(path, count):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:count]))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: shutil.rmtree(folder / "steps"), "out.md is missing"),
        (lambda folder: (folder / "rows.jsonl").unlink(), "rows.jsonl is missing"),
        (lambda folder: os.truncate(folder / "rows.jsonl", 200), "cut short"),
        (lambda folder: keep_lines(folder / "rows.jsonl", 0), "cut short"),
        (lambda folder: keep_lines(folder / "rows.jsonl", 1), "cut short"),
        (shutil.rmtree, "/runs/"),
    ],
)
def test_a_damaged_run_names_the_cause_and_pays_for_nothing(project, scripted, ending, damage, cause):
    sound = stored(project, scripted)
    paused = stored(project, scripted, "--max-calls", 3, code=4)
    damage(Path(paused["folder"]))
    for arguments in READERS:
        ending(*arguments)
    for code, said in (ending("show"), ending("resume", "--max-calls", "9")):
        assert code in (0, 2) and cause in said and "To go on" not in said
    assert code == 2 and len(scripted.calls) == 9
    assert scripted.json("show", sound["run"]) == sound
    scripted.cli("runs", "--delete", paused["run"], "--yes")


def test_a_result_that_is_gone_is_no_success(project, scripted):
    scripted.agent("mine")
    project.write("w.yaml", "phases: [{name: a, ask: mine, prompt: x, writes: [out.md]}]")
    shutil.rmtree(Path(scripted.json("run", "w.yaml")["folder"], "steps"))
    assert "out.md is missing" in scripted.cli("resume", code=2).err


def test_any_zeroed_page_of_the_store_gives_a_message(project, scripted, ending):
    stored(project, scripted, "--max-calls", 3, code=4)
    path = Path(os.environ["AGENTTEAM_HOME"], "agentteam.db")
    whole, said = path.read_bytes(), ""
    for start in range(0, len(whole), 4096):
        for arguments in (["show"], ["runs"], ["resume"]):
            path.write_bytes(whole[:start] + bytes(4096) + whole[start + 4096 :])
            said += ending(*arguments)[1]
    assert "malformed" in said and "restore it from a backup" in said


def test_a_read_only_store_can_be_read(project, scripted):
    stored(project, scripted, "--max-calls", 3, code=4)
    home = os.environ["AGENTTEAM_HOME"]
    read_only = [require("bwrap"), "--dev-bind", "/", "/", "--ro-bind", home, home, *AGENTTEAM]
    shown, resumed = (subprocess.run([*read_only, word], capture_output=True, text=True) for word in ("show", "resume"))
    assert shown.returncode == 0 and "paused" in shown.stderr, shown.stderr
    assert resumed.returncode == 2 and "Read-only file system" in resumed.stderr, resumed.stderr


def test_a_deleted_run_leaves_none_of_its_words_in_the_database(scripted):
    scripted.agent("mine", lambda call: done(answer="No."))
    run = scripted.json("ask", "Is zebraquartz77 a good password?", "--method", "solo", "-m", "mine")
    scripted.cli("runs", "--delete", run["run"], "--yes")
    assert not any(b"zebraquartz77" in file.read_bytes() for file in paths.data_folder().glob("agentteam.db*"))
