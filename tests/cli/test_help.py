"""Every command's help shows examples that the command accepts, and loads nothing heavy."""

import subprocess
import sys

import pytest

from agentteam.cli.flags import examples
from tests.support.command_line import ROOT, parse

pytestmark = pytest.mark.quick


def commands(command, path):
    yield path, command
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, f"{path} {name}")


@pytest.mark.parametrize(("path", "command"), dict(commands(ROOT, "agentteam")).items(), ids=lambda it: str(it)[:30])
def test_each_command_has_examples_that_parse(path, command):
    assert examples(command.help), f"Add a line to the docstring: $ {path} ..."
    for example in examples(command.help):
        assert f"{path} " in f"{example} "
        parse(example)


def test_help_groups_flags_without_loading_the_library():
    command = [sys.executable, "-X", "importtime", "-m", "agentteam", "ask", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    sections = {part.split(":")[0]: part for part in done.stdout.split("\n\n")}
    assert "\n  agentteam ask " in sections["Examples"]
    assert "--arbiter" in sections["Team"]
    assert "--budget" in sections["Spending"]
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "rich" not in loaded
    assert {name.split(".")[1] for name in loaded if name.startswith("agentteam.")} == {"cli", "core"}
