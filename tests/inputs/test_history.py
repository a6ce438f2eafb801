"""A step's copy has the real history up to its base and nothing else, and runs share the objects that they store."""

import random
import shutil

import pytest

from agentteam.core.paths import data_folder
from agentteam.inputs import Selection
from agentteam.inputs.git import history
from agentteam.inputs.git.checkouts import FOUND
from tests.support.checkouts import checkout, commit, contents, fill, git


@pytest.fixture
def repository(tmp_path):
    top = checkout(tmp_path / "project", {"count": "0\n", "large": random.Random(1).randbytes(300_000)})
    for number in range(1, 6):
        commit(top, {"count": f"{number}\n"})
    return top


def objects(folder):
    return set(git(folder, "cat-file", "--batch-all-objects", "--batch-check=%(objectname)").split())


def needed(folder, revision):
    return set(git(folder, "rev-list", "--objects", "--no-object-names", revision).split())


def test_log_blame_and_bisect_work(bench, repository):
    copy = bench.stage(bench.freeze("git", repository))
    for command in (["log", "--stat"], ["blame", "count"]):
        assert git(copy, *command) == git(repository, *command)
    git(copy, "bisect", "start", "HEAD", "HEAD~5")
    found = git(copy, "bisect", "run", "sh", "-c", "test $(cat count) -lt 3")
    assert f"{git(repository, 'rev-parse', 'HEAD~2').strip()} is the first bad commit" in found


def test_no_later_commit_branch_or_stash_is_in_the_copy_even_if_an_earlier_run_stored_it(bench, repository):
    bench.freeze("git", repository)
    git(repository, "tag", "v2")
    git(fill(repository, {"count": "stashed"}), "stash")
    copy = bench.stage(bench.freeze("git", Selection(repository, revision="HEAD~1..HEAD~1")))
    own_commit = {git(copy, "rev-parse", FOUND).strip()}
    assert objects(copy) - own_commit == needed(repository, "HEAD~1")
    assert not git(copy, "tag")


@pytest.mark.parametrize("options", [{"history": False}, {"exclude": ("large",)}])
def test_without_history_only_the_present_files_are_there(bench, repository, options):
    bench.freeze("git", repository)
    copy = bench.stage(bench.freeze("git", Selection(repository, **options)))
    assert git(copy, "rev-list", "--count", "HEAD") == "1\n"
    shared = objects(copy) & objects(repository)
    assert shared <= needed(repository, "HEAD^{tree}")
    assert (git(repository, "rev-parse", "HEAD:large").strip() in shared) == ("history" in options)


def test_a_long_history_is_cut(bench, repository, monkeypatch):
    monkeypatch.setattr(history, "MOST_COMMITS", 3)
    copy = bench.stage(bench.freeze("git", repository))
    assert git(copy, "log", "--format=%H") == git(repository, "log", "--format=%H", "-3")
    git(copy, "fsck", "--strict")


def test_runs_share_their_objects_and_outlive_each_other_and_the_checkout(bench, repository):
    first = bench.freeze("git", repository)
    second = bench.freeze("git", fill(repository, {"count": "edited\n"}))
    expected = contents(repository)
    own = [path.stat() for path in (bench.root / second.folder).rglob("*") if path.is_file()]
    assert sum(each.st_size for each in own if each.st_nlink == 1) < 20_000
    assert (data_folder() / "packs").stat().st_mode & 0o077 == 0
    shutil.rmtree(repository)
    shutil.rmtree(bench.root / first.folder)
    history.forget_unused_packs()
    assert contents(bench.stage(second)) == expected
    shutil.rmtree(bench.root)
    history.forget_unused_packs()
    assert not list((data_folder() / "packs").glob("*/*"))


def test_tags_of_tags_and_odd_names_are_copied_and_a_broken_tag_is_passed_over(bench, repository):
    git(repository, "tag", "-am", "Candidate", "rc", "HEAD~2")
    git(repository, "tag", "-am", "Release", "v2", "rc")
    git(repository, "tag", "line\u2028break", "HEAD~3")
    git(repository, "tag", "of-a-file", "HEAD:count")
    fill(repository, {".git/refs/tags/broken": "1" * 40 + "\n"})
    copy = bench.stage(bench.freeze("git", repository))
    assert git(copy, "tag") == "line\u2028break\nrc\nv2\n"
    assert git(copy, "rev-parse", "v2", "v2^{commit}") == git(repository, "rev-parse", "v2", "HEAD~2")
