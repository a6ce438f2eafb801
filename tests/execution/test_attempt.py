"""What an attempt makes of an install command that fails, and of Ctrl-C at its very end."""

import asyncio
import os
import signal
import time
from types import SimpleNamespace

import pytest

from agentteam import inputs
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


def test_ctrl_c_while_a_finished_steps_folder_is_deleted_keeps_its_result(project, command, monkeypatch):
    project.agent("paid", "echo Done.", cost_per_call=1)
    project.write("flow.yaml", "phases: [{name: work, ask: paid, prompt: Go.}]")
    remove = inputs.remove

    def interrupted(path):
        if (path / "work").is_dir():
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.1)
        remove(path)

    monkeypatch.setattr(inputs, "remove", interrupted)
    assert "interrupted" in command("run", "flow.yaml", "--sandbox", "none", code=None).err
    assert "done: 1 call," in command("resume").err
