"""The command line. Each command imports the library only when it is called, which keeps `--help` quick."""

# ruff: noqa: E402
import gc
import importlib
import io
import os
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, TextIO

# With the usual 700, start-up and long runs spend much of their time scanning loaded modules and schemas.
gc.set_threshold(20_000)

import typer

from agentteam.cli.flags import CommandGroup, Subcommand, Wrapper
from agentteam.core.errors import UsageError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

# The commands under each heading of the help, with the module that defines each and its line in the help.
COMMANDS = {
    "Start a run": {
        "ask": ("ask", "Ask a team one question."),
        "review": ("repository", "Review a change in this git repository."),
        "build": ("repository", "Plan, make and verify a change, and print it as a patch."),
        "refine": ("run", "Improve an image over rounds, each through another lens."),
        "run": ("run", "Run a workflow, on one task or as an experiment."),
    },
    "Work with a run": {
        "watch": ("stored", "Show the screen of a live, dead or finished run."),
        "resume": ("run", "Go on with a run, without paying for its finished steps."),
        "approve": ("run", "Answer the question that a paused run waits on."),
        "apply": ("repository", "Merge a build's patch into your working tree."),
        "show": ("stored", "Show what a run was asked, its steps and its result."),
        "report": ("stored", "Show a run's scores, costs and verdicts, or export them."),
        "rank": ("rank", "Rank each row's results, blind and shuffled."),
        "regrade": ("run", "Grade a finished experiment anew, without solving again."),
        "runs": ("stored", "List, search, prune or delete the stored runs."),
    },
    "Write a workflow or a dataset": {
        "mine": ("workflows", "Find tasks in this repository's commits, for `run bench`."),
        "workflows": ("workflows", "List the built-in workflows."),
        "init": ("workflows", "Copy a built-in workflow and its files, to edit them."),
        "check": ("workflows", "Find the mistakes in a workflow, and count its calls."),
    },
    "Set up": {
        "setup": ("setup", "Install the tested versions of the three CLIs."),
        "doctor": ("setup", "Check the sandbox and the agents, and name each fix."),
        "shell": ("repository", "Run a command, or a shell, as a check would run."),
        "agents": ("setup", "List the agents, with their past scores and costs."),
        "teams": ("ask:teams_app", "Save, list and remove teams."),
        "mcp": ("mcp", "Serve ask, review and build to a coding agent."),
    },
}
_MODULES = {name: module for commands in COMMANDS.values() for name, (module, _) in commands.items()}


class _Commands(Mapping[str, Any]):
    """Imports and builds a command only when it is used. Doing so for all takes twice as long as starting Python."""

    def __getitem__(self, name: str) -> Any:
        module, _, attribute = _MODULES[name].partition(":")
        definition = getattr(importlib.import_module(f"agentteam.cli.{module}"), attribute or name)
        holder = typer.Typer(rich_markup_mode=None, add_completion=False)
        if isinstance(definition, typer.Typer):
            holder.add_typer(definition, name=name)
        else:
            holder.command(name, cls=Wrapper if name == "shell" else Subcommand)(definition)
        return typer.main.get_group(holder).commands[name]

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULES)

    def __len__(self) -> int:
        return len(_MODULES)


class _Root(CommandGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _Commands()  # type: ignore[assignment]

    def list_commands(self, ctx: Any) -> list[str]:
        return list(_MODULES)

    def command_rows(self) -> Iterator[tuple[str, tuple[str, str]]]:
        for heading, commands in COMMANDS.items():
            yield from ((heading, (name, summary)) for name, (_, summary) in commands.items())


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
    _prepare_streams()
    code: int | str | None = 0
    try:
        if sys.argv[1:] and (name := sys.argv[1]) in _MODULES:  # going through `app` would load pydantic for its help
            _Commands()[name].main(sys.argv[2:], prog_name=f"agentteam {name}")
        app(prog_name="agentteam")
    except SystemExit as ended:
        code = ended.code
    except Exception as error:
        if (explained := _explain(error)) is None:
            raise
        code = _complain(*explained)
    finally:
        gc.freeze()  # otherwise Python scans every loaded schema and price before it exits
    if cause := _lost_result():
        code = _complain(f"Can't write to stdout: {cause}. `agentteam show` prints a run's result again.", code or 1)
    sys.exit(code)


def _explain(error: Exception) -> tuple[str, int] | None:
    """Return a message and an exit code for the error, or None if it is a bug."""
    from agentteam.execution import selftest

    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if (notice := selftest.explain(error)) or isinstance(error, UsageError):
        return notice or str(error), 2
    if isinstance(error, OSError):
        where = f"Can't use {error.filename}" if error.filename else "The system reports an error"
        return f"{where}: {error.strerror or error}.", 1
    return None


def _complain(message: str, code: int | str) -> int | str:
    from agentteam.views.terminal import say_as_is, wrapped

    # An indented line may be a command or a setting to copy, so it isn't wrapped.
    lines = (it if it.startswith(" ") else wrapped(it, sys.stderr) for it in message.split("\n"))
    say_as_is("\n".join(lines), "red")
    return code


class _Output(io.FileIO):
    """Drops what can't be written, and remembers why."""

    error: OSError | None = None

    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.error = self.error or error
            return memoryview(data).nbytes


def _prepare_streams() -> None:
    """Make stdout and stderr safe to write to, since a paid run must not end because one is closed or full."""
    if sys.getfilesystemencoding() == "ascii":  # as under LC_ALL=C, where Python can't open a file named `é`
        os.execve(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
    # Fill any closed standard descriptor, or the next file to be opened would get it, and that might be the store.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if sys.stdout is sys.__stdout__:
        sys.stdout = _safe_stream(1, sys.stdout)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _safe_stream(2, sys.stderr)


def _lost_result() -> str | None:
    """Return why some output didn't reach stdout, or None. A reader that stops early, like `head`, is no error."""
    sys.stdout.flush()
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    error = raw.error if isinstance(raw, _Output) else None
    return None if error is None or isinstance(error, BrokenPipeError) else error.strerror


def _safe_stream(descriptor: int, old: TextIO | None) -> TextIO:
    output = io.BufferedWriter(_Output(descriptor, "w", closefd=False))
    by_line = descriptor == 2 or output.isatty() or getattr(old, "write_through", False)
    # An agent's text may hold characters that the terminal's encoding lacks.
    return io.TextIOWrapper(output, old.encoding if old else "utf-8", "replace", line_buffering=by_line)
