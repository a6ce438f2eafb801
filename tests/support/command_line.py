"""Parse a command as the command line would, without running it."""

import itertools
import shlex

import typer

from agentteam.cli import app

ROOT = typer.main.get_command(app)


def parse(line):
    """Raises for an unknown command or flag, or a bad value. The rest of a pipeline is ignored."""
    words = shlex.split(line.replace("\\\n", " "), comments=True)
    words = words[words.index("agentteam") + 1 :]
    words = list(itertools.takewhile(lambda word: word not in (">", "<", "|", "&&"), words))
    command, context = ROOT, None
    while hasattr(command, "commands") and words and words[0] in command.commands:
        context, command = typer.Context(command, context), command.commands[words.pop(0)]
    given = [word for word in words if word not in ("--help", "--version", "--install-completion")]  # these act at once
    assert not hasattr(command, "commands") or not given or given[0].startswith("-"), f"No such command: {line}"
    if given or command is not ROOT:
        command.make_context(command.name, given, context)
