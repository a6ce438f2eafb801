"""`agentteam shell`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from agentteam.cli.flags import RunFlags
from agentteam.cli.repository_flags import Exclude, Include, confirmation
from agentteam.core.errors import UsageError


def shell(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[COMMAND]", help="A line for the shell, or a program and its arguments."),
    ] = None,
    include: Include = None,
    exclude: Exclude = None,
    sandbox: Annotated[
        str, typer.Option(metavar="NAME", help="auto, bubblewrap, landlock, seatbelt or none.")
    ] = "auto",
    profile: Annotated[
        str | None, typer.Option(metavar="NAME", help="The sandbox profile: default, open or your own.")
    ] = None,
) -> None:
    """Run a command, or a shell, as a check would run. Spends nothing.

    $ agentteam shell "pytest -q"
    $ agentteam shell
    """
    from agentteam.cli import run_command
    from agentteam.core.text import decode
    from agentteam.runs import shell
    from agentteam.store.records import Options
    from agentteam.views.terminal import say

    command = None
    if words:
        command = shlex.join(words) if words[1:] else words[0]
    elif not (sys.stdin and sys.stdin.isatty()):
        command = decode(sys.stdin.buffer.read()) if sys.stdin else ""
    if command is not None and not command.strip():
        raise UsageError('There is no command, and no terminal to type one in. Give it, as in: agentteam shell "ls"')
    options, confirm = Options(sandbox=sandbox, profile=profile), confirmation(RunFlags())
    job = shell.run(command, Path.cwd(), include or (), exclude or (), options, confirm, say)
    sys.exit(run_command.run_until_signal(job))
