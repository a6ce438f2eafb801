"""The command line. Each command imports the library only when it is called, which keeps `--help` quick."""

import gc
import importlib
import sys
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from agentteam.cli import streams
from agentteam.cli.flags import CommandGroup, Subcommand
from agentteam.core.errors import UsageError

# For each heading of the help, its commands in order, and the module that defines each.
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
        "approve": "run",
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
        "teams": "ask:teams_app",
        "mcp": "mcp",
    },
}

_PLACES = {name: (heading, module) for heading, modules in COMMANDS.items() for name, module in modules.items()}


def _definition(name: str) -> Any:
    """Import the command's function or, if it has commands of its own, its Typer app."""
    module, _, attribute = _PLACES[name][1].partition(":")
    return getattr(importlib.import_module(f"agentteam.cli.{module}"), attribute or name)


class _Commands(Mapping[str, Any]):
    """Builds a command only when it is used, since building them all takes as long as starting Python."""

    def __getitem__(self, name: str) -> Any:
        holder = typer.Typer(rich_markup_mode=None, add_completion=False)
        if isinstance(definition := _definition(name), typer.Typer):
            holder.add_typer(definition, name=name)
        else:
            settings = {"ignore_unknown_options": name == "shell"}  # they belong to the command that it runs
            holder.command(name, cls=Subcommand, context_settings=settings)(definition)
        return typer.main.get_group(holder).commands[name]

    def __iter__(self) -> Iterator[str]:
        return iter(_PLACES)

    def __len__(self) -> int:
        return len(_PLACES)


class _Root(CommandGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _Commands()  # type: ignore[assignment]

    def list_commands(self, ctx: Any) -> list[str]:
        return list(_PLACES)

    def command_rows(self) -> Iterator[tuple[str, tuple[str, str]]]:
        for name, (heading, _) in _PLACES.items():
            definition = _definition(name)
            function = definition.registered_callback.callback if hasattr(definition, "add_typer") else definition
            yield heading, (name, function.__doc__.partition(".")[0] + ".")


app = typer.Typer(cls=_Root, rich_markup_mode=None, pretty_exceptions_enable=False, no_args_is_help=True)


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
    gc.set_threshold(20_000)  # with the usual 700, a long run spends its time scanning loaded schemas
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
        gc.freeze()  # otherwise Python scans every loaded schema and price before it exits
    if cause := streams.lost_result():
        code = _complain(f"Can't write to stdout: {cause}. `agentteam show` prints a run's result again.", code or 1)
    sys.exit(code)


def _explain(error: Exception) -> tuple[str, int] | None:
    """Return a message and an exit code for the error, or None if it is a bug."""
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
