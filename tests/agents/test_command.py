"""Agents of kind `command`."""

import os
from pathlib import Path

import pytest

from agentteam.agents.base import NotReady
from agentteam.config import AgentConfig
from tests.support.clis import attempt


def shell(line, **keys):
    return AgentConfig(kind="command", command=["sh", "-c", line], **keys)


def test_it_gets_persona_and_prompt_on_stdin(tmp_path):
    prompt = "-é\n" * 100_000
    agent = shell('cat > got; echo "as $AGENTTEAM_MODEL"', model="small", cost_per_call=0.25)
    done = attempt(tmp_path, agent, prompt, system="Be brief.")
    assert (done.work / "got").read_text() == f"Be brief.\n\n{prompt}"
    assert (done.report.failure, done.report.reply, done.report.cost_usd) == (None, "as small", 0.25)
    assert done.activity == ["as small"]


def test_files_among_its_arguments_come_along(tmp_path):
    home = Path.home()  # where the configuration is
    (home / "agent.sh").write_text('cat "${1#--notes=}" "$2"')
    (home / "notes.txt").write_text("one ")
    (tmp_path / "more.txt").write_text("two")
    agent = AgentConfig(kind="command", command=["sh", "agent.sh", "--notes=~/notes.txt", str(tmp_path / "more.txt")])
    report = attempt(tmp_path, agent).report
    assert (report.reply, report.cost_usd) == ("one two", None)


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("echo 'Your usage limit is a rate limit.'", None),
        ("echo 'KeyError: model not found' >&2; exit 3", "crash"),
        ("echo '429 Too Many Requests' >&2; exit 1", "overload"),
        ("echo 'You have hit your usage limit. Try again in 2 hours.'; exit 1", "quota"),
    ],
)
def test_only_a_bad_exit_is_a_failure(line, kind, tmp_path):
    failure = attempt(tmp_path, shell(line)).report.failure
    assert (failure and failure.kind) == kind
    assert bool(failure and failure.resets_at) == (kind == "quota")


def test_a_program_that_cannot_start_is_explained():
    (Path.home() / "plain.sh").write_text("#!/bin/sh\n")
    for name, fix in (("no-such-agent", "Install it"), ("~/plain.sh", "chmod")):
        agent = AgentConfig(kind="command", command=[name])
        with pytest.raises(NotReady, match=fix):
            agent.create().preflight(os.environ)
