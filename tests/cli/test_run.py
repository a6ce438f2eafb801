import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.project import steps
from tests.support.tools import require

ONE = "{inputs: {question: text}, phases: [{name: a, ask: mine, reads: [question], prompt: x, writes: [out.md]}]}"


@pytest.fixture
def one(project):
    project.agent("mine", "cat inbox/question.txt | tee out.md")
    project.write("w.yaml", ONE)
    return lambda question, *more, **keys: project.cli("run", "w.yaml", "--set", f"question={question}", *more, **keys)


def test_the_main_job_rehearses_on_the_real_clis(project):
    for name in ("claude", "codex", "gemini"):
        require(name)
    done = project.cli("run", "hle.yaml", "--rehearse", "--sample", 1)
    assert "meaningless" in done.stdout and "rehearsal" in done.stderr
    run = project.json("show")
    assert run["rehearsal"] and [trial["arm"] for trial in run["trials"]] == ["solo", "single-model", "mixture"]
    assert [step["agent"] for step in run["trials"][2]["steps"]] == ["claude", "codex", "gemini", "claude", "claude"]
    assert all(step["attempts"] == 1 and step["tokens"]["output"] for step in steps(run))
    for command in ("runs", "show", "report"):
        assert "rehearsal" in project.cli(command).stdout.lower()


def test_missing_credentials_and_clis_are_named_before_anything_is_stored(project, monkeypatch):
    require("claude")
    said = project.cli("run", "hle.yaml", "--set", "question=x", code=2).stderr
    assert all(key in said for key in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"))
    monkeypatch.setenv("PATH", str(project.folder))
    assert "agentteam setup" in project.cli("run", "hle.yaml", "--rehearse", "--sandbox", "none", code=2).stderr
    assert project.json("runs") == []


def test_the_result_goes_to_stdout_and_stays_text(one, project):
    done = one("[bold]a\x1b[2Jb")
    assert done.stdout == "[bold]a\\x1b[2Jb\n" and "done" in done.stderr
    assert all("\x1b" not in project.cli(command).stdout for command in ("show", "runs"))


def test_run_resume_and_show_give_one_document(one, project):
    document = one("x", "--json").stdout
    assert project.cli("resume", "--json").stdout == project.cli("show", "--json").stdout == document


def test_copy_to_replaces_no_file(one, project):
    mine = project.write("out/out.md", "mine")
    assert "out-2.md" in one("theirs", "--copy-to", "out").stderr
    assert (mine.read_text(), (project.folder / "out/out-2.md").read_text()) == ("mine", "theirs")
    assert "no folder" in one("x", "--copy-to", "w.yaml/sub", code=2).stderr


def test_runs_are_deleted_only_when_asked_twice(one, project):
    one("first")
    one("second")
    newer, older = (project.json("show", each["run"]) for each in project.json("runs"))
    project.cli("runs", "--delete", older["run"], code=2)
    project.cli("runs", "--delete-older-than", 1, "--yes")
    assert len(project.json("runs")) == 2
    project.cli("runs", "--delete", older["run"], "--yes")
    assert [each["run"] for each in project.json("runs")] == [newer["run"]]
    assert (Path(older["folder"]).exists(), Path(newer["folder"]).exists()) == (False, True)


def test_a_workflows_own_dataset_cannot_name_files_outside_its_folder(project):
    project.agent("mine", "cat inbox/* > out.md")
    project.write("private.txt", "private")
    project.rows([{"question": "../private.txt"}], "flow/rows.jsonl")
    project.write("flow/w.yaml", ONE.replace("text}", "file}, experiment: {dataset: rows.jsonl}"))
    assert "rows.jsonl:1" in project.cli("run", "flow/w.yaml", code=2).stderr
    project.cli("run", "flow/w.yaml", "--dataset", "flow/rows.jsonl")


def test_help_imports_nothing_heavy():
    code = "import sys, agentteam.cli; print(*{'pydantic', 'yaml', 'asyncio', 'PIL', 'sqlite3'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def test_an_empty_input_does_not_start_the_whole_experiment(one, project):
    project.rows([{"question": "q"}])
    project.write("w.yaml", ONE[:-1] + ", experiment: {dataset: rows.jsonl}}")
    assert "'question' is missing or empty" in one("", "--yes", code=2).stderr


def test_odd_paths_are_no_crash(project):
    project.write("~draft.txt", "words")
    project.write("w.yaml", "{inputs: {doc: file}, phases: [{name: a, run: cat inbox/doc.txt, reads: [doc]}]}")
    project.cli("run", "w.yaml", "--set", "doc=~draft.txt", "--copy-to", "~results")
    assert (project.folder / "~results/output.txt").read_text() == "words"
    assert "neither a file nor" in project.cli("run", "What is this? " * 30, code=2).stderr


def test_copy_to_keeps_rows_with_odd_ids_apart(one, project):
    ids = ["甲", "乙", "1.1", "1/1", "1 1", ".."]
    project.rows([{"id": each, "question": each} for each in ids])
    project.cli("run", "w.yaml", "--dataset", "rows.jsonl", "--copy-to", "out")
    found = {path.read_text(): path.parts[-3] for path in project.folder.glob("out/*/default/out.md")}
    assert sorted(found) == sorted(ids) and (found["甲"], found["1.1"]) == ("甲", "1.1")


def test_a_configuration_that_is_named_but_absent_is_pointed_out(project):
    project.write("w.yaml", "phases: [{name: a, run: 'true'}]")
    assert "which doesn't exist" in project.cli("run", "w.yaml").stderr
