"""Several members edit one input, each edit is tested in its own version, and one is picked."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from agentteam import inputs
from agentteam.core.model import AttemptResult
from agentteam.language import starter
from tests.support.cluster import Cluster
from tests.support.project import steps, text_of
from tests.support.scripted import done

BEST_OF = """
inputs: {site: folder}
settings: {editors: [], judge: ""}
phases:
  - {name: edit, ask: $editors, need: 1, edits: site, prompt: Improve it., writes: [notes.md]}
  - {name: test, for_each: edit, run: grep -q good page.txt, in: site}
  - {name: judge, ask: $judge, where: test.passed, reads: [edit, test], prompt: Choose., returns: {best: letter}}
  - {name: keep, pick: edit, where: test.passed, by: judge.best}
result: site
"""
# The judge copies its inbox's layout to stderr, and names the letter of the longer good page.
JUDGE = """
    find inbox -type f | sort >&2
    echo "{\\"best\\": \\"$(grep -l better inbox/edit/*/site/page.txt | cut -d/ -f3)\\"}" > result.json
"""
RUN = ("run", "w.yaml", "--set", "site=site")


@pytest.fixture(autouse=True)
def site(project):
    project.write("site/page.txt", "draft\n")
    project.write("w.yaml", BEST_OF)
    for name, text in {"ann": "bad", "bob": "good", "cyd": "good, better"}.items():
        project.agent(name, f"echo '{text}' > site/page.txt; echo done > notes.md")
    project.agent("judge", JUDGE)


def page(run):
    return (Path(run["trials"][0]["result"]["files"]["site"]) / "page.txt").read_text()


def test_the_judge_sees_only_what_passed_and_its_letter_is_picked(project):
    run = project.json(*RUN, "--set", "editors=ann,bob,cyd", "--set", "judge=judge")
    assert page(run) == "good, better\n"
    assert [step["fields"]["passed"] for step in steps(run, "test")] == [False, True, True]
    [judge] = steps(run, "judge")
    assert sorted(judge["inbox"]) == ["edit/A", "edit/B", "test/A", "test/B"]
    tested = {test["id"]: edit["id"] for test, edit in zip(steps(run, "test"), steps(run, "edit"), strict=True)}
    assert all(tested[judge["inbox"][f"test/{letter}"]] == judge["inbox"][f"edit/{letter}"] for letter in "AB")
    listing = (Path(judge["folder"]) / "stderr.txt").read_text()
    assert "inbox/edit/B/site/page.txt" in listing and not any(name in listing for name in ("ann", "bob", "cyd"))
    assert "The edit by cyd was picked" in run["trials"][0]["notes"][0]
    project.cli("report", "--html", "report.html")
    assert "The edit by cyd was picked" in (project.folder / "report.html").read_text()


def test_without_a_judge_the_first_that_passes_is_picked(project):
    assert page(project.json(*RUN, "--set", "editors=ann,bob,cyd")) == "good\n"


def test_when_no_edit_passes_no_judge_is_paid_and_the_run_is_not_done(project):
    run = project.json(*RUN, "--set", "editors=ann:2", "--set", "judge=judge", code=3)
    assert (run["calls"], steps(run, "keep")[0]["fields"]) == (2, {"picked": False})


def test_several_edits_need_a_pick(project, command):
    project.write("w.yaml", "\n".join(line for line in BEST_OF.splitlines() if "pick:" not in line))
    assert "Add a phase with 'pick: edit'" in command("check", "w.yaml", "--set", "editors=ann,bob", code=2).err


EVERY_KEY = """
inputs: {site: folder}
phases:
  - {name: split, ask: claude, prompt: List., returns: {parts: [{title: text}], hard: boolean}}
  - {name: note, for_each: split.parts, max: 2, run: cat inbox/item.json}
  - {name: never, when: not split.hard, ask: claude, prompt: No.}
  - {name: go, approve: Go on with this, reads: [note]}
  - {name: edit, when: go.approved, ask: [claude, codex], edits: site, prompt: Improve it.}
  - {name: test, for_each: edit, run: "true", in: site}
  - {name: judge, ask: codex, where: test.passed, reads: [edit], prompt: Choose., returns: {best: letter}}
  - {name: keep, pick: edit, where: test.passed, by: judge.best}
result: [never, site]
"""


def test_every_key_is_in_the_editors_schema_and_works_in_a_rehearsal(project):
    jsonschema.validate(yaml.safe_load(EVERY_KEY), starter.editor_schema())
    project.write("w.yaml", EVERY_KEY)
    project.cli(*RUN, "--rehearse", code=4)
    run = project.json("approve")
    assert (run["calls"], steps(run, "keep")[0]["fields"]["picked"]) == (4, True)
    assert json.loads(text_of(steps(run, "note")[0], "output.txt")) == {"title": "rehearsal"}


def test_edits_are_tested_and_picked_on_a_cluster(project, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), project.folder) as cluster:
        cluster.add("worker")
        team = ("--set", "editors=ann,bob,cyd", "--set", "judge=judge")
        assert page(project.json(*RUN, *team, "--scheduler", cluster.address)) == "good, better\n"


def appending(call):
    text = f"{call.step.works_on.version.text} {call.prompt}"
    return AttemptResult(fields={"ok": False, "answer": "1"}, version=inputs.text("draft", text))


@pytest.mark.parametrize(("rounds", "first", "text"), [(2, "not ", "0 edit polish polish"), (1, "", "0 polish")])
def test_a_skipped_edit_is_neither_tested_nor_picked(project, scripted, rounds, first, text):
    scripted.agent("worker", appending)
    scripted.agent("run", lambda call: done(passed=True))
    project.write(
        "w.yaml",
        f"""
        inputs: {{draft: text}}
        phases:
          - repeat: {rounds}
            phases:
              - {{name: edit, when: {first}seen.passed, ask: "worker:2", edits: draft, prompt: edit}}
              - {{name: test, for_each: edit, run: "true"}}
              - {{name: keep, pick: edit}}
              - {{name: polish, ask: worker, edits: draft, prompt: polish}}
              - {{name: seen, run: "true"}}
        result: draft
        """,
    )
    run = scripted.json("run", "w.yaml", "--set", "draft=0")
    assert text_of(run["trials"][0]["result"], "draft.txt") == text
    assert len(steps(run, "test")) == 2 * bool(first)


def test_in_an_experiment_picking_nothing_is_a_wrong_answer(project, scripted):
    scripted.agent("worker", appending)
    project.rows([{"draft": "0", "right": "1"}])
    project.write(
        "w.yaml",
        """
        inputs: {draft: text}
        phases:
          - {name: edit, ask: "worker:2", edits: draft, prompt: edit, returns: {ok: boolean, answer: text}}
          - {name: keep, pick: edit, where: edit.ok}
        experiment: {dataset: rows.jsonl, score: {field: result.answer, equals: right}}
        """,
    )
    [trial] = scripted.json("run", "w.yaml")["trials"]
    assert (trial["status"], trial["score"]) == ("unmet", False)
