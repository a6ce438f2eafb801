"""What a build's agents are given beside the task, and what its verdict says."""

import pytest

from tests.support.checkouts import checkout, commit, fill, git
from tests.support.project import steps, text_of
from tests.support.reviews import answering

ROLES = ("--plan", "planner", "--execute", "editor", "--verify", "verifier")


@pytest.fixture
def shop(project):
    project.agent("planner", "{ echo Planned.; cat inbox/*.txt; git -C repo log --format=%s; } > plan.md")
    project.agent(
        "editor",
        """echo more >> repo/app.txt
        { echo Note-$(wc -l < repo/app.txt); cat inbox/*.txt inbox/execute/A/notes.md; } > notes.md
        echo '{"undone": "The manual is not updated."}' > result.json""",
    )
    project.agent(
        "verifier", f"grep -q Use-tabs inbox/notes.txt || exit 1; {answering(approved=True, reasons='Fine.')}"
    )
    checkout(project.folder, {"app.txt": "start\n", "AGENTS.md": "Use-spaces", "lib/CLAUDE.md": "Keep-it-pure"})
    fill(project.folder, {"AGENTS.md": "Use-tabs", ".gitignore": "GEMINI.md\n", "GEMINI.md": "Private-words"})
    return project


def test_agents_get_the_notes_and_the_verdict_says_what_is_undone(shop, command):
    check = 'echo Lines-$(wc -l < app.txt); test "$(grep -c more app.txt)" = 2'
    said = command("build", "Add two", *ROLES, "--check", check).err
    document = shop.json("show")
    plan, second = text_of(steps(document, "plan")[0], "plan.md"), text_of(steps(document, "execute")[1], "notes.md")
    for text in (plan, second):
        assert "Use-tabs" in text and "Keep-it-pure" in text and "Lines-1" in text and "Private-words" not in text
    assert second.startswith("Note-3\n") and "Note-2" in second
    assert "  app.txt | +2 -0\n  1 file changed, +2 -0 lines\n" in said
    assert "editor's notes:\n    Note-3\n" in said and "left this undone:\n    The manual is not updated." in said


def test_long_notes_are_cut_and_the_command_that_is_named_has_the_rest(shop, command):
    shop.agent("editor", "echo more >> repo/app.txt; seq -f Note-%g 30 > notes.md")
    said = command("build", "Add more", *ROLES).err
    named = said.partition("In full: agentteam ")[2].splitlines()[0]
    assert "Note-30" not in said and "Note-30" in command(*named.split()).out


def test_a_follow_up_from_an_earlier_run_gets_its_plan_and_notices_the_branch(shop, command):
    first = command("build", "First", *ROLES, "--effort", "low", "--no-history").err.split()[1].rstrip(":")
    command("build", "Unrelated", *ROLES)
    assert "Change" in text_of(steps(shop.json("show"), "plan")[0], "plan.md")
    git(shop.folder, "switch", "-qc", "other")
    commit(shop.folder, {"new.txt": "x"})
    said = command("build", "--from", first[:6], "Second")
    assert f"continues run {first}" in said.err and "made on main, and you are on other" in said.err
    assert said.out.endswith("+more\n+more\n")
    plan = text_of(steps(shop.json("show"), "plan")[0], "plan.md")
    assert "===== The plan =====\nPlanned." in plan and "Note-2" in plan and "manual is not updated" in plan
    assert "Change" not in plan  # --no-history is inherited
    assert "is no rehearsal" in command("build", "--from", first, "More", "--rehearse", code=2).err


@pytest.mark.parametrize("arguments", [("build", "Fix it", *ROLES), ("review", "--team", "planner")])
def test_an_unknown_effort_is_refused(shop, command, arguments):
    assert "Did you mean 'high'?" in command(*arguments, "--effort", "hihg", code=2).err
