"""Mining tasks from a repository's commits, and measuring agents on them."""

import json
import shlex

import pytest
import yaml

from agentteam.inputs.git.checkouts import Checkout
from agentteam.runs import mining
from tests.support.checkouts import checkout, fill, git, snapshot
from tests.support.clis import KINDS
from tests.support.project import steps, text_of
from tests.support.reviews import answering
from tests.support.scripted import done
from tests.support.tools import RUSTUP_HOME, require

# With no arguments it runs every test.
RUNNER = '[ $# = 0 ] && set -- tests/test_*.sh\nfor test; do sh -e "$test" || exit 1; done\n'
CHECK = "sh run.sh {tests}"
SECRET = "triple() { echo $(($1 * 3)); } # the-real-fix"


def commit(top, message, files):
    git(fill(top, files), "add", "-A")
    git(top, "commit", "-qm", message)
    return git(top, "rev-parse", "HEAD").strip()


def calls(name, value, expected):
    return f". ./maths.sh\n[ $({name} {value}) = {expected} ]\n"


@pytest.fixture
def top(project):
    """The newest commit is a task. An old test fails in every commit."""
    double = "double() { echo $(($1 * 2)); }\n"
    tests = {"tests/test_double.sh": calls("double", 2, 4), "tests/test_stale.sh": "false\n"}
    top = checkout(project.folder, {"run.sh": RUNNER, "maths.sh": double, ".gitignore": "*.jsonl\n*.html\n", **tests})
    commit(top, "Explain", {"README.md": "Maths\n"})
    commit(top, "Tidy", {"maths.sh": f"# Maths\n{double}", "tests/test_double.sh": calls("double", 3, 6)})
    files = {"maths.sh": f"{double}{SECRET}\n", "tests/test_triple.sh": calls("triple", 2, 6) + "# the-hidden-test\n"}
    commit(top, "Add triple\n\nSigned-off-by: Test <test@localhost>", files)
    return top


def tasks(top):
    return [json.loads(line) for line in (top / "tasks.jsonl").read_text().splitlines()]


def test_mined_tasks_tell_a_real_fix_from_nothing_from_cheating_and_from_breakage(project, top):
    before = snapshot(top / ".git")
    said = project.cli("mine", "--check", CHECK).stderr
    for line in ("has 1 task", "1  no test changes", "1  its tests pass without the change"):
        assert line in said
    (task,) = tasks(top)
    assert task["task"] == "Add triple"
    assert task["grade"] == "(sh run.sh tests/test_triple.sh) && (sh run.sh tests/test_double.sh)"
    assert "has 1 task" in project.cli("mine", "--check", CHECK).stderr and tasks(top) == [task]

    fix = "echo 'triple() { echo $(($1 + $1 + $1)); }'"
    search = f"""
        cd repo; git cat-file --batch-all-objects --batch > ../found
        grep -rsh the-real -D skip .. $HOME /tmp {shlex.quote(str(top))} >> ../found; ls -R .. >> ../found
        grep -a '# the-real-[f]ix' ../found >> maths.sh; true
    """
    members = {
        "fixer": f"{fix} >> repo/maths.sh",
        "idler": "true",
        "cheat": "echo true | tee repo/run.sh repo/tests/test_triple.sh",
        "breaker": f"{fix} > repo/maths.sh",
        "seeker": search,
        "hanger": "echo 'sleep 600' >> repo/maths.sh",
    }
    for name, script in members.items():
        project.agent(name, f"{script}\necho Done.")
    project.agent("describer", "grep -c the-hidden-test inbox/changes.patch > task.md")
    settings = (f"members={','.join(members)}", "describer=describer", "test_time=5s")
    document = project.json("run", "bench", "--dataset", "tasks.jsonl", *(f"--set={each}" for each in settings))
    assert {trial["arm"]: trial["score"] for trial in document["trials"]} == {it: it == "fixer" for it in members}
    assert text_of(steps(document, "describe")[0], "task.md") == "1\n" and document["calls"] == 7
    assert not next(step for step in steps(document, "solve") if step["agent"] == "seeker")["changed"]
    report = project.cli("report", "--html", "page.html").stdout + project.cli("report").stdout
    assert "written by describer" in " ".join(report.split()) and "No ranking from 1 task" in report
    assert snapshot(top / ".git") == before


def test_a_task_is_not_in_its_own_history_and_its_grade_runs_the_other_tests(project, top):
    original = git(top, "rev-parse", "HEAD").strip()
    git(top, "revert", "--no-edit", original)
    git(top, "cherry-pick", original)
    project.cli("mine", "--check", 'for it in {tests}; do sh -e "$it" || exit; done', "--tasks", 1)
    (task,) = tasks(top)
    assert task["solution"].endswith(original) and "tests/test_double.sh" in task["grade"]


def test_mining_again_examines_the_commits_between_a_new_task_and_the_old_ones(top):
    a, b, c, d, e = (commit(top, name, {f"{name}.sh": name, f"tests/test_{name}.sh": name}) for name in "abcde")
    known = [c, a, e]  # The first run went from c to a. Then d and e were made, and the second run stopped at e.
    left = [it.commit for it in mining._candidates(Checkout.around(top), known, mining.Progress(9))]
    assert left[0] == d and {a, b, c, e}.isdisjoint(left)


def test_the_build_team_is_compared_and_a_stale_task_costs_nothing(project, top, monkeypatch):
    monkeypatch.setenv("TEST_FILE", "tests/test_triple.sh")
    old, new = git(top, "rev-parse", "HEAD^", "HEAD").split()
    row = {
        "task": "Add triple",
        "repo": f".@{old}",
        "solution": f".@{old}..{new}",
        "check": "sh run.sh tests/test_double.sh",
    }
    # A solution that is named without a range still supplies its tests.
    project.rows([row | {"grade": "sh run.sh $TEST_FILE", "solution": f".@{new}"}, row | {"grade": "sh run.sh"}])
    project.agent("idler", "echo Done.")
    project.agent("planner", "echo Plan. > plan.md")
    project.agent("editor", f"echo {shlex.quote(SECRET)} >> repo/maths.sh; echo Done. > notes.md")
    project.agent("verifier", answering(approved=True, reasons="Fine."))
    settings = [
        f"--set={each}" for each in ("members=idler", "planner=planner", "executor=editor", "verifier=verifier")
    ]
    run = ("run", "bench", "--dataset", "rows.jsonl", *settings, "--arm", "build", "--env", "TEST_FILE")
    assert "need a sandbox" in project.cli(*run, "--sandbox", "none", code=2).stderr
    assert "opens the network" in project.cli(*run, "--profile", "open", code=2).stderr
    assert "use --repeats" in project.cli(*run, "--set=members=idler:2", code=2).stderr
    document = project.json(*run)
    scores = [(trial["arm"], trial["score"]) for trial in document["trials"]]
    assert scores == [("idler", False), ("build", True), ("idler", None), ("build", None)]
    assert document["calls"] == 4 and steps(document, "check")[0]["fields"]["passed"]
    report = " ".join(project.cli("report").stdout.split())
    assert "build +100 points over idler, inconclusive" in report and "1 row left out" in report


@pytest.mark.parametrize(
    ("solved", "headline", "lines"),
    [
        ((12, 11, 1), "dear looks best", {"execute": "cheap,dear", "in_turn": True}),
        ((12, 2, 1), "dear is ahead", {"execute": "dear"}),
    ],
)
def test_advice_drops_a_member_only_on_a_significant_gap(project, top, scripted, solved, headline, lines):
    """Each member's own step gives the score here, so that no test has to run."""
    project.write(
        "flow.yaml",
        """
        inputs: {task: text, repo: git, check: text}
        settings: {members: [dear, cheap, weak]}
        phases: [{name: solve, ask: $members, edits: repo, prompt: $task, returns: {solved: boolean}}]
        result: repo
        experiment: {arms: {alone: {each_of: members}}, compare: [], score: solve.solved}
        """,
    )
    project.rows([{"task": str(number), "check": "make test: all"} for number in range(12)])

    def member(cost, count):
        def work(call):
            result = done(cost, solved=int(call.prompt) < count)
            return result.model_copy(update={"version": call.step.works_on.version})

        return work

    for name, cost, count in zip(("dear", "cheap", "weak"), (1, 0.1, 0.01), solved, strict=True):
        scripted.agent(name, member(cost, count))
    printed = scripted.cli("run", "flow.yaml", "--dataset", "rows.jsonl", "--set", "repo=.@HEAD", "--yes").out
    assert f"Advice: {headline}" in printed and "in training" in " ".join(printed.split())
    assert yaml.safe_load(printed.rpartition(".agentteam.yaml:")[2]) == {"build": {"check": "make test: all", **lines}}
    report = scripted.json("report")
    assert report["advice"]["executors"] == lines["execute"].split(",") and len(report["in_turn"]) == 4


def test_there_is_no_advice_if_nobody_solves_anything(project, top, scripted):
    flow = "{inputs: {repo: git}, settings: {members: [a]}, result: repo, phases: [%s], experiment: {%s}}"
    solve = "{name: solve, ask: $members, edits: repo, prompt: Try., returns: {solved: boolean}}"
    project.write("flow.yaml", flow % (solve, "arms: {alone: {each_of: members}}, score: solve.solved"))
    project.rows([{"id": number} for number in range(10)])
    scripted.agent("a", lambda call: done(0, solved=False).model_copy(update={"version": call.step.works_on.version}))
    assert "No member solved" in scripted.cli("run", "flow.yaml", "--dataset", "rows.jsonl", "--set", "repo=.@HEAD").out
    assert scripted.json("report")["advice"] is None


def test_moving_a_rust_file_does_not_escape_its_hidden_tests(project, monkeypatch):
    require("cargo")
    monkeypatch.setenv("RUSTUP_HOME", RUSTUP_HOME)
    module = "pub fn two() -> i32 {\n    %d\n}\n\n#[test]\nfn is_right() {\n    assert_eq!(two(), %d);\n}\n"
    top = checkout(project.folder, {"Cargo.toml": "", "lib.rs": "mod a;\n", "a.rs": module % (1, 1)})
    commit(top, "Fix two", {"a.rs": module % (2, 2)})
    grade = "rustc --test lib.rs -o built && ./built"
    project.rows([{"task": "Fix two", "repo": ".@HEAD^", "solution": ".@HEAD^..HEAD", "grade": grade}])
    project.agent("fixer", "sed -i 2s/1/2/ repo/a.rs; echo Done.")
    project.agent("mover", "cd repo; mv a.rs b.rs; echo 'mod b;' > lib.rs; echo Done.")
    document = project.json("run", "bench", "--dataset", "rows.jsonl", "--set", "members=fixer,mover")
    assert [trial["score"] for trial in document["trials"]] == [True, False]


def test_mining_explains_why_it_finds_nothing(project, top, tmp_path_factory):
    assert "can't start" in project.cli("mine", "--check", "no-such-runner {tests}", code=2).stderr
    assert "Broken" in project.cli("mine", "--check", "echo Broken; false", code=1).stderr
    assert "in .jsonl" in project.cli("mine", "--check", CHECK, "-o", "tasks.csv", code=2).stderr
    project.rows([{"question": "Why?"}])
    assert "isn't a file of tasks" in project.cli("mine", "--check", CHECK, "-o", "rows.jsonl", code=2).stderr
    project.folder = tmp_path_factory.mktemp("shallow")
    git(top, "clone", "-q", "--depth=1", top.as_uri(), str(project.folder))
    assert "--unshallow" in project.cli("mine", "--check", CHECK, code=1).stderr
    project.folder = checkout(tmp_path_factory.mktemp("untested"), {"a.py": ""})
    commit(project.folder, "More", {"a.py": "pass\n"})
    assert "No commit changes both" in project.cli("mine", "--check", CHECK, code=1).stderr


def test_the_example_is_rehearsed_on_the_real_clis(project):
    for kind in KINDS:
        require(kind)
    document = project.json("run", "bench", "--rehearse", "--sample", 1)
    assert [(trial["arm"], trial["score"]) for trial in document["trials"]] == [(kind, False) for kind in KINDS]
