"""The flags that several commands share, and the layout of `--help`, which is plain text since Rich is slow to import.

A flag is listed under the heading that its `rich_help_panel` names, or else under "Options". A line of a command's
docstring that starts with `$ ` is an example.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from agentteam.core.errors import UsageError

# The headings of flags, in the order of the help.
TEAM = "Team"
EXPERIMENT = "Experiment"
OUTPUT = "Output"
SPENDING = "Spending"
EXECUTION = "Execution"
_HEADINGS = ("Arguments", "Options", TEAM, EXPERIMENT, OUTPUT, SPENDING, EXECUTION)


def examples(docstring: str | None) -> list[str]:
    lines = inspect.cleandoc(docstring or "").splitlines()
    return [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]


class _Layout:
    """Prints the description, the examples, and then the flags and commands under their headings. The arguments are
    typed as Any because Typer doesn't export Click's types.
    """

    help: str | None

    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        lines = inspect.cleandoc(self.help or "").splitlines()
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_text("\n".join(line for line in lines if not line.startswith("$ ")))
        if shown := examples(self.help):
            with formatter.section("Examples"):
                formatter.write("".join(f"  {example}\n" for example in shown))  # not wrapped, so they can be pasted

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in _HEADINGS}
        for heading, row in self._rows(ctx):
            sections.setdefault(heading, []).append(row)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)

    def _rows(self, ctx: Any) -> Iterable[tuple[str, tuple[str, str]]]:
        for parameter in ctx.command.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                yield getattr(parameter, "rich_help_panel", None) or usual, row
        yield from self.command_rows()

    def command_rows(self) -> Iterable[tuple[str, tuple[str, str]]]:
        for name, command in getattr(self, "commands", {}).items():
            yield "Commands", (name, command.get_short_help_str(limit=80))


class Subcommand(_Layout, TyperCommand):
    pass


class Wrapper(Subcommand):
    """A command whose `words` are a program to run. As with `env` or `nice`, all that follows the program is its own.

    A whole line in quotes holds its arguments already, so our flags may follow that.
    """

    ignore_unknown_options = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.allow_interspersed_args = False
        values, _, _ = self.make_parser(ctx).parse_args(list(args))
        first = next(iter(values.get("words") or ()), "")
        ctx.allow_interspersed_args = " " in first
        return super().parse_args(ctx, args)


class CommandGroup(_Layout, TyperGroup):
    pass


def not_empty(run_id: str | None) -> str | None:
    """An empty id is probably a script's unset variable, so it must not stand for the latest run."""
    if run_id == "":
        raise UsageError("The run's id is empty. Give one, or leave it out for the latest run.")
    return run_id


RunId = Annotated[
    str | None,
    typer.Argument(metavar="[RUN]", callback=not_empty, help="A run's id or its start; by default the latest."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead.")]
Effort = Annotated[
    str | None,
    typer.Option(metavar="LEVEL", help="How hard agents think: low, medium, high, xhigh or max.", rich_help_panel=TEAM),
]
Host = Annotated[
    list[str] | None,
    typer.Option(
        "--host", metavar="HOST", help="Let steps reach this host. May be repeated.", rich_help_panel=EXECUTION
    ),
]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="An input or a setting. May be repeated.")
]


@dataclass(eq=False, repr=False)  # each method that a dataclass generates slows down start-up
class GrantFlags:
    """What steps are given besides the usual."""

    env: Annotated[
        list[str] | None,
        typer.Option(
            "--env", metavar="NAME", help="Pass this variable to steps. May be repeated.", rich_help_panel=EXECUTION
        ),
    ] = None
    mount: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH", help="Show this file or folder to steps. May be repeated.", rich_help_panel=EXECUTION
        ),
    ] = None
    host: Host = None

    def grants(self) -> tuple[str, ...]:
        from agentteam.runs.repository import checked_grants

        return checked_grants(self.env or (), self.mount or (), self.host or ())


@dataclass(eq=False, repr=False)
class ResumeFlags:
    """The flags of every command that carries out a run."""

    jobs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Steps at once; by default 8.", rich_help_panel=EXECUTION)
    ] = None
    budget: Annotated[
        str | None,
        typer.Option(
            metavar="USD", help="Pause at this cost; by default $20 or more. `none` lifts it.", rich_help_panel=SPENDING
        ),
    ] = None
    max_calls: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Pause after this many calls in all.", rich_help_panel=SPENDING),
    ] = None
    wait: Annotated[
        bool,
        typer.Option("--wait", help="Wait out a spent quota or an outage.", rich_help_panel=SPENDING),
    ] = False
    sandbox: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="auto, bubblewrap, landlock, seatbelt or none.", rich_help_panel=EXECUTION),
    ] = None
    profile: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The sandbox profile: default, open or your own.", rich_help_panel=EXECUTION),
    ] = None
    scheduler: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Run the steps on this Dask cluster.", rich_help_panel=EXECUTION),
    ] = None
    copy_to: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also copy the result's files here.", rich_help_panel=OUTPUT)
    ] = None
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Don't ask before more than 25 paid calls.", rich_help_panel=SPENDING)
    ] = False
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead.", rich_help_panel=OUTPUT)] = False

    def given(self) -> dict[str, Any]:
        """Return the flags that the user gave, except --yes and --json, which don't affect the run."""
        from agentteam import config
        from agentteam.core import paths

        try:
            budget = config.parse_budget(self.budget)
        except ValueError as error:
            raise UsageError(f"--budget {error}") from None
        given = vars(self) | {"budget": budget, "copy_to": self.copy_to and str(paths.expand(self.copy_to).absolute())}
        del given["yes"], given["json"]
        return {name: value for name, value in given.items() if value is not None and value is not False}


@dataclass(eq=False, repr=False)
class RunFlags(ResumeFlags):
    """The flags of every command that starts a new run."""

    rehearse: Annotated[
        bool,
        typer.Option(
            "--rehearse", help="Use a mock server for the models: no account, no cost.", rich_help_panel=SPENDING
        ),
    ] = False
    seed: Annotated[
        int | None,
        typer.Option(
            min=0, max=2**53, metavar="N", help="Makes every random choice repeatable.", rich_help_panel=EXECUTION
        ),
    ] = None


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter whose type is a dataclass of flags, such as RunFlags, with one option for each field."""
    declared = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: each.annotation for name, each in declared.items() if is_dataclass(each.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def spread(**given: Any) -> None:
        grouped = {name: group(**{it: given.pop(it) for it in fields[name]}) for name, group in groups.items()}
        command(**grouped, **given)

    own = [each for name, each in declared.items() if name not in groups]
    shared = [each for group in fields.values() for each in group.values()]
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *shared)]
    spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spread.__annotations__ = {each.name: each.annotation for each in parameters}
    return spread


def assignments(written: list[str] | None, flag: str = "--set", form: str = "NAME=VALUE") -> dict[str, str]:
    values = {}
    for each in written or ():
        name, equals, value = each.partition("=")
        if not equals or not name.strip():
            raise UsageError(f"{flag} {each[:60]} lacks a name or a value. Write {flag} {form}.")
        values[name.strip()] = value
    return values
