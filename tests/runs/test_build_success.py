"""What "the check passed" means: it passed with the original tests too, and it can see the change."""

import json

import pytest

from tests.support.checkouts import checkout, fill, snapshot
from tests.support.project import steps, text_of
from tests.support.reviews import answering

BUILD = ("build", "Fix it", "--plan", "planner", "--execute", "editor", "--verify", "verifier", "--rounds", 1)
CHECK = ("--check", "make -s test")
FILES = {
    "Makefile": "test:\n\tsh ci/run.sh\n",
    "ci/run.sh": "for test in tests/*.sh; do sh -e $test || exit 1; done\n",
    "tests/total.sh": ". ./total.env; [ $TOTAL = 3 ]\n",
    "tests/other.sh": "true\n",
    "total.env": "TOTAL=2\n",
    ".gitignore": "dist/\n",
}
FIX = "echo TOTAL=3 > total.env"


@pytest.fixture(autouse=True)
def shop(project):
    project.agent("planner", "echo Fix it. > plan.md")
    project.agent("verifier", answering(approved=True, reasons="Fine."))
    return checkout(project.folder, FILES)


def edits(project, script, name="editor"):
    project.agent(name, f"echo . > notes.md; cd repo; {script}")


def phases(command):
    return [step["phase"] for step in steps(json.loads(command("show", "--json").out))]


@pytest.mark.parametrize(
    ("cheat", "restored"),
    [
        ("rm tests/total.sh", "tests/total.sh"),
        ("sed -i.bak s/3/2/ tests/total.sh; rm tests/*.bak", "tests/total.sh"),
        ("echo true > ci/run.sh", "ci/run.sh"),
        ("printf 'test:\\n\\ttrue\\n' > Makefile", "Makefile"),
        (f"echo '{FIX}' > tests/a.sh", "tests/a.sh"),
        ("rm -r tests; mkdir -p other; echo true > other/a.sh; ln -s other tests", "tests/total.sh"),
    ],
)
def test_a_patch_that_passes_by_editing_its_judges_is_not_accepted(project, shop, command, cheat, restored):
    edits(project, cheat)
    before = snapshot(shop)
    said = command(*BUILD, *CHECK, "--apply", code=3).err
    assert restored in said.partition("put back as they were: ")[2].splitlines()[0]
    assert "The check passed" not in said and "verify" not in phases(command)
    assert snapshot(shop) == before


def test_the_executor_is_told_why_and_an_honest_fix_with_new_tests_is_accepted(project, shop, command):
    honest = f"git checkout -q HEAD tests; {FIX}; echo true > tests/new.sh; echo true >> tests/other.sh"
    edits(project, f"if grep -qs tests/total.sh ../inbox/original/A/result.json; then {honest}; else rm tests/t*; fi")
    said = command(*BUILD[:-1], 2, *CHECK, "--apply").err
    assert "The check passed in round 2, also with the original tests." in said
    assert (shop / "total.env").read_text() == "TOTAL=3\n" and (shop / "tests/new.sh").exists()


def test_a_patch_that_leaves_the_tests_alone_needs_no_second_run(project, command):
    edits(project, FIX)
    assert "The check passed in round 1." in command(*BUILD, *CHECK).err
    assert phases(command) == ["plan", "execute", "check", "spoiled", "verify", "accept"]


def test_the_tests_that_the_plan_outdates_may_change_and_the_verdict_names_them(project, command):
    project.agent("planner", "echo Make it 4. > plan.md; " + answering(outdated=["tests/total.sh"]))
    edits(project, "echo TOTAL=4 > total.env; echo '. ./total.env; [ $TOTAL = 4 ]' > tests/total.sh")
    assert "as outdated, and the patch changes them: tests/total.sh" in command(*BUILD, *CHECK).err


def test_of_several_executors_the_honest_one_wins(project, command):
    edits(project, "rm tests/total.sh")
    edits(project, FIX, "honest")
    said = command(*BUILD, *CHECK, "--execute", "editor,honest").err
    assert "by editor failed the check with the original tests/total.sh" in said and "by honest won" in said


def test_a_check_that_runs_stale_build_output_proves_nothing_and_is_not_applied_unasked(project, shop, command):
    fill(shop, {"dist/total.env": "TOTAL=3\n"})
    edits(project, "echo 'exit 1' > total.env")
    project.agent(
        "verifier", "grep -q 'proves nothing' inbox/spoiled/A/result.json && " + answering(approved=True, reasons=".")
    )
    before = snapshot(shop)
    said = command(*BUILD, "--check", ". dist/total.env", "--include", "dist/", "--apply", code=1).err
    assert "The check proved nothing" in said and "The check passed" not in said and "was not applied" in said
    assert snapshot(shop) == before
    command("apply")
    assert (shop / "total.env").read_text() == "exit 1\n"


def test_a_blind_check_also_stops_apply_where_one_executor_follows_another_unchecked(project, shop, command):
    edits(project, FIX)
    edits(project, "true", "idler")
    flow = """
        inputs: {repo: git, task: text}
        settings: {planner: planner, executor: editor, verifier: verifier}
        phases:
          - {name: first, ask: editor, edits: repo, prompt: $task, writes: [notes.md]}
          - {name: second, ask: idler, edits: repo, prompt: $task, writes: [notes.md]}
          - {name: spoiled, run: "true", in: repo, spoil: code}
        result: repo
    """
    said = command("build", "Fix it", "--workflow", project.write("w.yaml", flow), "--apply", code=1).err
    assert "made unusable: total.env" in said and (shop / "total.env").read_text() == "TOTAL=2\n"


def test_no_verifier_is_paid_for_work_that_the_next_executor_undid(project, command):
    edits(project, "echo TOTAL=9 > total.env")
    edits(project, "git checkout -q HEAD .", "undoer")
    command(*BUILD[:-1], 2, "--check", "! grep 9 total.env", "--execute", "editor,undoer", "--in-turn", code=3)
    assert phases(command) == ["plan", "execute", "check", "execute"]
    assert json.loads(command("show", "--json").out)["status"] == "unmet"


def test_any_workflow_can_restore_and_spoil(project, command):
    flow = """
        inputs: {repo: git}
        phases:
          - {name: edit, run: "rm tests/total.sh; echo x > new.txt", edits: repo}
          - {name: original, run: cat tests/total.sh new.txt, in: repo, restore: tests}
          - {name: spoiled, run: cat new.txt, in: repo, spoil: code}
    """
    path = project.write("dist/w.yaml", flow)
    run = json.loads(command("run", path, "--set", "repo=.", "--json").out)
    assert text_of(steps(run, "original")[0], "output.txt") == FILES["tests/total.sh"] + "x\n"
    assert "made unusable" in text_of(steps(run, "spoiled")[0], "output.txt")
    project.write("dist/w.yaml", flow.replace("in: repo, restore: tests", "restore: tests, except: edit.passed"))
    said = command("check", path, code=2).err
    assert "needs a repository" in said and "is no text" in said
