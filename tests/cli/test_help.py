"""Every command's help shows examples that the command accepts, and loads nothing heavy."""

import shlex
import subprocess
import sys

import pytest
import typer

from agentteam.cli import app
from agentteam.cli.help import examples

ROOT = typer.main.get_command(app)


def commands(command, path):
    yield path, command
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, f"{path} {name}")


def parse(command, name, arguments, parent=None):
    """Raises whatever the command line would, and runs nothing."""
    inner = getattr(command, "commands", {})
    at = next((index for index, word in enumerate(arguments) if word in inner), len(arguments))
    assert not inner or all(word.startswith("-") for word in arguments[:at][:1]), f"No such command: {arguments}"
    if at == len(arguments):
        command.make_context(name, [word for word in arguments if word != "--help"], parent)
    else:
        parse(inner[arguments[at]], arguments[at], arguments[at + 1 :], typer.Context(command, parent))


@pytest.mark.parametrize(("path", "command"), dict(commands(ROOT, "agentteam")).items(), ids=lambda it: str(it)[:30])
def test_each_command_has_examples_that_parse(path, command):
    assert examples(command.help), f"Add a line to the docstring: $ {path} ..."
    for example in examples(command.help):
        assert f"{path} " in f"{example} "
        words = shlex.split(example)
        parse(ROOT, "agentteam", words[words.index("agentteam") + 1 :])


def test_help_groups_flags_without_loading_the_library():
    command = [sys.executable, "-X", "importtime", "-m", "agentteam", "ask", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    sections = {part.split(":")[0]: part for part in done.stdout.split("\n\n")}
    assert "\n  agentteam ask " in sections["Examples"]
    assert "--arbiter" in sections["Team"]
    assert "--budget" in sections["Spending"]
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "rich" not in loaded
    assert {name.split(".")[1] for name in loaded if name.startswith("agentteam.")} == {"cli", "errors"}
