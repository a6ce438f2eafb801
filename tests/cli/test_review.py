import json

import pytest

from tests.support.checkouts import checkout, commit, fill, git, snapshot
from tests.support.project import steps
from tests.support.reviews import answering, finding
from tests.support.tools import require

TEAM = ("--team", "ann,bob,cy", "--verify", "judge")


@pytest.fixture
def changed(project):
    checkout(project.folder, {"shop.py": "def total(prices):\n    return sum(prices)\n"})
    fill(project.folder, {"shop.py": "def total(prices):\n    return sum(prices[1:])\n"})
    sees_the_change = "grep -q '^+.*prices.1:' inbox/changes.patch && grep -q 'prices.1:' repo/shop.py"
    alone = '[ "$(ls inbox | grep -vx commits.txt)" = changes.patch ]'
    for name in ("ann", "bob", "cy"):
        found = [finding("low", "shop.py", 2, "Skips a price")]
        project.agent(name, f"{sees_the_change} && {alone} && rm repo/shop.py && {answering(findings=found)}")
    standing = [
        finding("low", "README", 0, "Out of date"),
        finding("high", "shop.py", 2, "Skips\nthe first price", "One.\n\x1b[2JTwo."),
    ]
    blind = "[ -s inbox/review/B/result.json ] && ! { cat; find inbox; } | grep -qwE 'ann|bob|cy'"
    project.agent("judge", f"{sees_the_change} && {blind} && {answering(summary='Not yet.', findings=standing)}")
    return project


def test_findings_are_checked_blind_and_printed_worst_first(changed):
    before = snapshot(changed.folder)
    assert changed.cli("review", *TEAM, "--fail-on", "critical").stdout == (
        "2 findings, from 3 of 3 reviewers.\n\n"
        "shop.py:2: high: Skips the first price\n    One.\n    \\x1b[2JTwo.\n\n"
        "README: low: Out of date\n    Why.\n\n"
        "Not yet.\n"
    )
    assert snapshot(changed.folder) == before


def test_a_branch_fails_ci_at_the_severity_given(changed):
    git(changed.folder, "checkout", "-qb", "feature")
    commit(changed.folder)
    assert "--base main" in changed.cli("review", *TEAM, code=2).stderr
    document = changed.json("review", *TEAM, "--base", "main", "--fail-on", "HIGH", code=5)
    assert document["status"] == "done"
    assert sorted(steps(document, "confirm")[0]["inbox"]) == ["review/A", "review/B", "review/C"]
    changed.cli("resume", code=5)


def test_a_lost_reviewer_is_counted_beside_the_verdict(changed):
    changed.agent("bob", "exit 0")
    changed.agent("judge", answering(summary="", findings=[]))
    done = changed.cli("review", *TEAM, "--fail-on", "low")
    assert done.stdout == "No findings, from 2 of 3 reviewers.\n"
    assert "bob failed" in done.stderr


def test_the_findings_are_copied_and_their_paths_are_from_the_top(changed, tmp_path_factory):
    places = ["repo/shop.py", "./shop.py", "b/shop.py", "/work/repo/shop.py", "../../shop.py"]
    changed.agent("judge", answering(summary="", findings=[finding("low", it, 2, "Skips") for it in places]))
    target = tmp_path_factory.mktemp("out")
    printed = changed.cli("review", *TEAM, "--format", "github", "--copy-to", target).stdout
    assert printed.count("::notice file=shop.py,line=2,") == len(places)
    assert len(json.loads((target / "result.json").read_text())["findings"]) == len(places)
    assert changed.cli("resume").stdout == printed


@pytest.mark.parametrize("failing", [("ann", "bob", "cy"), ("judge",)])
def test_a_review_that_failed_is_no_verdict(changed, failing):
    for name in failing:
        changed.agent(name, "exit 0")
    done = changed.cli("review", *TEAM, "--fail-on", "low", code=1)
    assert done.stdout == ""
    assert "no verdict" in done.stderr


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--fail-on", "hihg"), "Did you mean 'high'?"),
        (("--base", "nope"), "no branch, tag or commit"),
        (("--verify", "ann:2"), "--verify takes one agent"),
    ],
)
def test_bad_usage(changed, flags, said):
    assert said in changed.cli("review", *flags, code=2).stderr


def test_a_rehearsal_on_the_real_clis(changed):
    clis = ["claude", "codex", "gemini"]
    for name in clis:
        require(name)
    done = changed.cli("review", "--rehearse")
    assert done.stdout.startswith("Rehearsal:") and done.stdout.count("Rehearsal:") == 1
    assert "from 3 of 3 reviewers" in done.stdout
    assert sorted(step["agent"] for step in steps(changed.json("show"), "review")) == clis
