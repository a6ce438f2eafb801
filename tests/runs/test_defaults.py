"""`.agentteam.yaml`, a user's own workflow, and a machine with one CLI."""

import json

import pytest

from tests.support.checkouts import checkout, commit, fill
from tests.support.project import AGENTTEAM, steps
from tests.support.reviews import ECHO, TEAM
from tests.support.terminal import Terminal
from tests.support.tools import require

SETTINGS = "exclude: [assets/]\nreview: {focus: Whole cents., team: [ann, ann], verify: ann}\n"


@pytest.fixture
def shop(project):
    project.agent("ann", ECHO)
    files = {"app.py": "one\n", "assets/a.svg": "a\n", ".gitignore": "*.env\n", ".agentteam.yaml": SETTINGS}
    return fill(checkout(project.folder, files), {"app.py": "two\n", "assets/a.svg": "b\n", "live.env": "key"})


def test_the_plan_shows_what_the_file_set_and_flags_override_it(shop, command):
    printed = command("review")
    assert "2 of 2 reviewers" in printed.out and "Whole cents." in printed.out and "a.svg" not in printed.out
    assert ".agentteam.yaml sets focus: Whole cents." in printed.err and "sets exclude: assets/" in printed.err
    printed = command("review", "--focus", "", "--team", "ann", "--exclude", "app.py")
    assert "1 of 1 reviewer" in printed.out and "cents" not in printed.out + printed.err and "+b" in printed.out


@pytest.mark.parametrize("committed", [False, True])
def test_a_change_to_the_file_is_reviewed_under_the_bases_version(shop, command, committed):
    (commit if committed else fill)(shop, {".agentteam.yaml": "exclude: [app.py, .agentteam.yaml]\n"})
    printed = command("review", *["HEAD"] * committed, "--path", "app.py")
    assert "+two" in printed.out and "the base's version applies" in printed.err


def test_it_has_no_other_keys(shop, command):
    commit(shop, {".agentteam.yaml": "build: {sandbox: none}\n"})
    assert ".agentteam.yaml:1" in command("build", "Fix it", code=2).err


def test_its_include_counts_only_once_a_person_has_confirmed_that_list(shop, command, project):
    commit(shop, {".agentteam.yaml": "include: ['*.env']\n"})
    with Terminal([*AGENTTEAM, "review", "--allow-empty", "--yes"], shop) as terminal:
        assert terminal.exit_code() == 0 and "Allow" not in terminal.text
    fill(shop, {"app.py": "three\n"})
    printed = command("review", *TEAM, "--yes")
    assert "live.env" not in printed.out and "NOT done" in printed.err
    with Terminal([*AGENTTEAM, "review", "--staged", "--allow-empty"], shop) as terminal:
        terminal.see("live.env", "Allow this list")
        terminal.send("y\n")
        assert terminal.exit_code() == 0
    assert "repo/live.env" in command("review", *TEAM).out
    commit(shop, {".agentteam.yaml": "include: ['*.env', '*.pem']\n"})
    fill(shop, {"app.py": "four\n"})
    assert "live.env" not in command("review", *TEAM).out


def test_a_users_copy_of_the_workflow_keeps_what_the_command_does(shop, command, tmp_path_factory):
    copy = tmp_path_factory.mktemp("own") / "review.yaml"
    command("init", "review", copy.parent)
    copy.write_text(copy.read_text().replace("<focus>", "<focus>Our rule. "))
    printed = command("review", "--workflow", copy, "--format", "github")
    assert printed.out.startswith("::notice title=Review::No findings") and "Our rule. Whole cents." in printed.out


@pytest.mark.parametrize(("arguments", "calls"), [(("review",), 2), (("build", "Fix it", "--rounds", 1), 3)])
def test_with_one_cli_ready_it_takes_every_role(project, scripted, monkeypatch, arguments, calls):
    require("claude")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up")
    fill(checkout(project.folder, {"app.py": "one\n"}), {"app.py": "two\n"})
    printed = scripted.cli(*arguments, "--max-calls", 0, "--json", code=4)
    assert "not ready: codex, gemini" in printed.err and f"at most {calls} calls" in printed.err
    assert "  claude: " in printed.err and "  codex: " not in printed.err and "  gemini: " not in printed.err
    assert not [step for step in steps(json.loads(printed.out)) if step["attempts"]]


def test_ask_hints_at_the_checkout_and_then_gets_the_copy_that_review_gets(shop, command, project):
    project.agent("bob", """find . -type f > answer.md; echo '{"answer": "x"}' > result.json""")
    asking = ("ask", "Where is it?", "-m", "bob", "--method", "solo")
    assert "add: -f ." in command(*asking).err
    printed = command(*asking, "-f", ".")
    assert "app.py" in printed.out and "-f ." not in printed.err
    assert not any(name in printed.out for name in ("live.env", "a.svg", ".git/"))
