"""What an attempt makes of an install command that fails."""

import asyncio
from types import SimpleNamespace

import pytest

from agentteam.config import Config
from agentteam.core.model import Step, WorkingCopy
from agentteam.execution.attempt import TRANSCRIPT_FILE, Assignment
from agentteam.execution.local import open_local
from agentteam.inputs import Selection, freeze
from agentteam.store.records import Options
from tests.support.checkouts import checkout


@pytest.fixture
def check_after(tmp_path):
    def attempt(install, **options):
        source = Selection(checkout(tmp_path / "project", {"app.py": ""}), install=install)
        copy = WorkingCopy(version=freeze("repo", "git", source, tmp_path / "run", "first"), keep=False)
        step = Step(member=None, prompt="true", works_on=copy)
        with open_local(Config(), Options(sandbox="none", **options), rehearsal=False) as executor:
            return asyncio.run(executor.attempt(Assignment(step, tmp_path / "run")))

    return attempt


def test_an_install_that_ran_out_of_space_is_no_failed_check(check_after, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=300_000_000, total=10**11))
    result = check_after("echo No space left on device; false")
    assert result.failure and result.failure.kind == "interrupted" and "is full" in result.failure.message


def test_a_secret_is_masked_before_a_long_line_is_cut(check_after, monkeypatch, tmp_path):
    monkeypatch.setenv("INDEX_TOKEN", "made-up-" * 300)
    check_after('echo "$INDEX_TOKEN"; false', env=("INDEX_TOKEN",))
    assert (tmp_path / "run/stored" / TRANSCRIPT_FILE).read_text().startswith("[masked]\n")
