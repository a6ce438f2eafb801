"""Flags in, library call, print out. Modules here import the library inside their commands, to keep `--help` quick."""

import gc
import importlib
import sys
from typing import Annotated

import typer

from agentteam.cli import streams
from agentteam.cli.flags import CommandGroup, Subcommand
from agentteam.core.errors import UsageError

# heading -> command -> its module, in the order of the help
COMMANDS = {
    "Start a run": {
        "ask": "ask",
        "review": "repository",
        "build": "repository",
        "refine": "refine",
        "run": "run",
    },
    "Work with a run": {
        "watch": "stored",
        "resume": "run",
        "approve": "stored",
        "apply": "repository",
        "show": "stored",
        "report": "stored",
        "rank": "rank",
        "regrade": "run",
        "runs": "stored",
    },
    "Write a workflow": {
        "workflows": "workflows",
        "init": "workflows",
        "check": "workflows",
    },
    "Set up": {
        "setup": "setup",
        "doctor": "setup",
        "shell": "repository",
        "agents": "setup",
        "teams": "ask",
        "mcp": "mcp.commands",
    },
}

app = typer.Typer(cls=CommandGroup, rich_markup_mode=None, pretty_exceptions_enable=False, no_args_is_help=True)
for _heading, _modules in COMMANDS.items():
    for _name, _module in _modules.items():
        _command = getattr(importlib.import_module(f"agentteam.cli.{_module}"), _name)
        if isinstance(_command, typer.Typer):
            app.add_typer(_command, name=_name, rich_help_panel=_heading)
        else:
            _settings = {"ignore_unknown_options": _name == "shell"}  # they are its COMMAND's
            app.command(_name, cls=Subcommand, rich_help_panel=_heading, context_settings=_settings)(_command)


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
    """Make Claude Code, Codex CLI and Gemini CLI work as one sandboxed team.

    $ agentteam ask "Why is the sky blue?" --rehearse
    $ agentteam ask --help
    """


def main() -> None:
    streams.prepare()
    gc.set_threshold(20_000)  # at the usual 700, a long run keeps searching its loaded schemas for garbage
    code: int | str | None = 0
    try:
        app(prog_name="agentteam")
    except SystemExit as ended:
        code = ended.code
    except Exception as error:
        if (explained := _explain(error)) is None:
            raise
        code = _complain(*explained)
    finally:
        gc.freeze()  # or Python walks every loaded schema and price on its way out
    if cause := streams.lost_result():
        code = _complain(f"Can't write to stdout: {cause}. `agentteam show` prints a run's result again.", code or 1)
    sys.exit(code)


def _explain(error: Exception) -> tuple[str, int] | None:
    """A message and an exit code, unless the error is a bug."""
    from agentteam.execution.backends import selftest

    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if (notice := selftest.explain(error)) or isinstance(error, UsageError):
        return notice or str(error), 2
    if isinstance(error, OSError):
        where = f"Can't use {error.filename}" if error.filename else "The system reports an error"
        return f"{where}: {error.strerror or error}.", 1
    return None


def _complain(message: str, code: int | str) -> int | str:
    from agentteam.views.terminal import say

    say(message, "red")
    return code
