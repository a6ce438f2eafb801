"""The layout of `--help`, as plain text, because Rich is slow to import.

A flag is listed under the heading that its `rich_help_panel` names, or else under "Options".
A line of a command's docstring that starts with `$ ` is an example.
"""

import inspect
from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperGroup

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
    """The description, the examples, and then flags and commands by heading. Typer doesn't export Click's types."""

    help: str | None

    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        lines = inspect.cleandoc(self.help or "").splitlines()
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_text("\n".join(line for line in lines if not line.startswith("$ ")))
        if shown := examples(self.help):
            with formatter.section("Examples"):
                formatter.write("".join(f"  {example}\n" for example in shown))  # unwrapped, to be pasted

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
        for name, command in getattr(self, "commands", {}).items():
            yield command.rich_help_panel or "Commands", (name, command.get_short_help_str(limit=80))


class Subcommand(_Layout, TyperCommand):
    pass


class CommandGroup(_Layout, TyperGroup):
    pass
