"""A task from stdin, feedback, applying later, and the notice on edited tests."""

import io
import sys

import pytest

from tests.support.checkouts import checkout, commit, fill, git, snapshot
from tests.support.reviews import answering

ROLES = ("--plan", "planner", "--execute", "editor", "--verify", "verifier")


@pytest.fixture
def shop(project):
    project.agent("planner", "{ cat; cat inbox/attachments/*; true; } > plan.md")
    project.agent("editor", "grep -oh 'word-[a-z]*' inbox/plan/A/plan.md | xargs >> repo/app.txt; echo . > notes.md")
    project.agent("verifier", answering(approved=True, reasons="Fine."))
    return checkout(project.folder, {"app.txt": "start\n", "lib/a.txt": "a\n", "tests/test_app.py": "assert 1\n"})


def test_the_task_comes_from_stdin_with_files_attached(shop, command, monkeypatch, tmp_path_factory):
    attached = fill(tmp_path_factory.mktemp("mail"), {"bug.txt": "word-attached"}) / "bug.txt"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Add word-piped\r\n".encode("utf-16"))))
    assert "+word-piped word-attached\n" in command("build", "-", "-f", attached, *ROLES).out
    assert "(main): Add word-piped" in command("runs").out
    attached.unlink()
    assert "+word-piped word-more word-attached\n" in command("build", "--continue", "word-more").out


def test_feedback_keeps_the_flags_and_the_new_patch_holds_the_whole_work(shop, command, monkeypatch):
    assert "no earlier build" in command("build", "--continue", "More", code=2).err
    before = snapshot(shop)
    command("build", "word-one", *ROLES, "--check", "grep -q two app.txt", "--rounds", 1, code=3)
    assert "was not accepted" in command("apply", code=2).err
    printed = command("build", "--continue", "word-two")
    assert printed.out.endswith(" start\n+word-one\n+word-one word-two\n") and "The check passed" in printed.err
    assert "settings" not in printed.err  # the check only looks at that file
    assert snapshot(shop) == before
    monkeypatch.chdir(shop / "lib")
    assert "Applied" in command("apply").err
    assert "already" in command("apply").err
    assert (shop / "app.txt").read_text() == "start\nword-one\nword-one word-two\n"
    assert snapshot(shop / ".git") == {name[5:]: it for name, it in before.items() if name.startswith(".git/")}
    printed = command("build", "--continue", "word-three", "--apply")
    assert "goes on top" in printed.err and (shop / "app.txt").read_text().count("\n") == 4


def test_a_patch_that_no_longer_fits_is_neither_applied_nor_continued(shop, command):
    command("build", "word-one", *ROLES)
    before = snapshot(fill(shop, {"app.txt": "mine\n"}))
    assert "was not applied" in command("apply", code=1).err
    assert "no longer fits" in command("build", "--continue", "More", code=2).err
    assert snapshot(shop) == before


def test_apply_takes_only_this_repositorys_builds(shop, command, monkeypatch, tmp_path_factory):
    run = command("build", "word-one", *ROLES).err.split()[1].rstrip(":")
    other = tmp_path_factory.mktemp("other")
    git(shop, "clone", "-q", ".", str(other))
    monkeypatch.chdir(other)
    assert "no build to apply" in command("apply", code=2).err
    assert f"was made in {shop}" in command("apply", run, code=2).err


def test_the_repositorys_defaults_and_a_patch_that_edits_the_tests(shop, command, project):
    settings = "build: {check: sh check.sh, plan: planner, execute: editor, verify: verifier}\n"
    commit(shop, {".agentteam.yaml": settings, "check.sh": "true\n"})
    project.agent("editor", "echo . > notes.md; cd repo; echo : > check.sh; git mv tests/test_app.py tests/old.py")
    for said in (command("build", "Fix it").err, command("apply").err):
        assert "also edits these tests and check files: check.sh, tests/test_app.py" in said


def test_a_follow_up_needs_approval_like_the_build_that_it_continues(shop, command):
    command("build", "word-one", *ROLES, "--approve-plan", code=4)
    assert "Carry out this plan?" in command("build", "--continue", "word-two", code=4).err
    assert "+word-one word-two word-three" in command("build", "-c", "word-three", "--no-approve-plan").out


def test_a_follow_up_spends_nothing_if_an_inherited_folder_or_variable_is_gone(
    shop, command, monkeypatch, tmp_path_factory
):
    folder = tmp_path_factory.mktemp("data")
    monkeypatch.setenv("SHOP_MODE", "test")
    command("build", "word-one", *ROLES, "--mount", folder, "--env", "SHOP_MODE", "--max-calls", 0, code=4)
    folder.rmdir()
    assert "no such file or folder" in command("build", "-c", "More", code=2).err
    monkeypatch.delenv("SHOP_MODE")
    said = command("build", "-c", "More", code=2).err
    assert "SHOP_MODE: that variable is not set" in said and "comes from run" in said
    said = command("resume", code=4).err
    assert "warning: --env SHOP_MODE" in said and f"warning: --mount {folder}" in said
    assert said.count("warning: --env") == said.count("warning: --mount") == 1
