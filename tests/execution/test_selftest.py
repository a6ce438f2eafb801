import asyncio

import pytest

from agentteam.core.errors import UsageError
from agentteam.execution.backends import supervised
from agentteam.execution.selftest import check, choose
from tests.support.sandboxes import sandbox
from tests.support.tools import LINUX

UBUNTU = "echo 'bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted' >&2; exit 1"


@pytest.fixture
def only_bwrap(tmp_path, monkeypatch):
    def install(script):
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bwrap").chmod(0o755)

    sandbox("landlock")
    sandbox("bubblewrap")  # found while PATH is whole
    monkeypatch.setenv("PATH", str(tmp_path))
    return install


def test_bubblewrap_comes_first_also_from_inside_a_loop():
    async def inside():
        return choose("auto")

    sandbox("bubblewrap")
    chosen = asyncio.run(inside())
    assert (chosen.name, chosen.lacks) == ("bubblewrap", ())


def test_without_bubblewrap_landlock_is_named_with_what_it_lacks(only_bwrap):
    chosen = choose("auto")
    assert chosen.name == "landlock"
    assert "bubblewrap was passed over: it is not installed" in chosen.lacks[0]
    assert set(supervised.LACKS) <= set(chosen.lacks)


def test_a_bubblewrap_that_cannot_start_is_passed_over_unless_it_was_asked_for(only_bwrap):
    only_bwrap(UBUNTU)
    chosen = choose("auto")
    assert chosen.name == "landlock"
    assert "RTM_NEWADDR" in chosen.lacks[0]
    with pytest.raises(UsageError, match=r"RTM_NEWADDR.*AppArmor"):
        choose("bubblewrap")


def test_with_no_back_end_the_run_is_refused(only_bwrap, monkeypatch):
    only_bwrap("exit 0")
    monkeypatch.setattr(supervised, "abi", lambda: -1)
    with pytest.raises(UsageError, match=r"(?s)bubblewrap.*did not start.*landlock.*5\.13.*--sandbox none"):
        choose("auto")


def test_a_bubblewrap_that_leaks_is_not_trusted(only_bwrap):
    real = sandbox("bubblewrap").program
    only_bwrap(
        f'for word; do shift; [ "$word" = --tmpfs ] && set -- "$@" --bind /tmp || set -- "$@" "$word"; done; '
        f'exec {real} "$@"'
    )
    with pytest.raises(UsageError, match=r"could read outside.*could write outside"):
        choose("bubblewrap")


def test_the_check_fails_without_a_sandbox():
    problem = check(supervised.unconfined())
    assert all(words in problem for words in ("read outside", "write outside", "port that was not allowed"))
    assert "There is no sandbox" in choose("none").lacks[0]


@pytest.mark.parametrize(
    ("name", "hint"), [("bubblewarp", "Did you mean 'bubblewrap'"), ("seatbelt" if LINUX else "landlock", "it needs")]
)
def test_a_back_end_that_is_not_here(name, hint):
    with pytest.raises(UsageError, match=hint):
        choose(name)
