"""Flags in, library call, print out. Modules here import the library inside their commands, to keep `--help` quick."""

import gc
import importlib
import sys
from typing import Annotated

import typer

from agentteam.errors import UsageError

# command -> its module, in the order of the help
COMMANDS = {
    "run": "run",
    "refine": "refine",
    "ask": "ask",
    "review": "review",
    "build": "build",
    "resume": "run",
    "regrade": "run",
    "watch": "watch",
    "runs": "stored",
    "show": "stored",
    "report": "report",
    "rank": "rank",
    "check": "workflows",
    "workflows": "workflows",
    "init": "workflows",
    "teams": "teams",
    "agents": "agents",
    "doctor": "doctor",
    "setup": "setup",
}

app = typer.Typer(rich_markup_mode=None, pretty_exceptions_enable=False, no_args_is_help=True)
for _name, _module in COMMANDS.items():
    _command = getattr(importlib.import_module(f"agentteam.cli.{_module}"), _name)
    if isinstance(_command, typer.Typer):
        app.add_typer(_command, name=_name)
    else:
        app.command(_name)(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"agentteam {version('agentteam')}")
        raise typer.Exit


@app.callback()
def _agentteam(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Make Claude Code, Codex CLI and Gemini CLI work as one sandboxed team."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")  # an agent's text needn't fit the terminal's encoding
    try:
        app(prog_name="agentteam")
    except UsageError as error:
        from agentteam.views.terminal import say

        say(str(error), "red")
        sys.exit(2)
    finally:
        gc.freeze()  # or Python walks every loaded schema and price on its way out
