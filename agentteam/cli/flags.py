"""The flags that several commands share. Like every module here, it imports the library only when called."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from agentteam.cli.help import EXECUTION, OUTPUT, SPENDING
from agentteam.core.errors import UsageError

RunId = Annotated[str | None, typer.Argument(metavar="[RUN]", help="A run's id or its start; by default the latest.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead.")]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="An input or a setting. May be repeated.")
]


@dataclass(frozen=True)
class ResumeFlags:
    jobs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Steps at once; by default 8.", rich_help_panel=EXECUTION)
    ] = None
    budget: Annotated[
        str | None,
        typer.Option(
            metavar="USD", help="Pause at this cost; by default $20 or more. Or: none.", rich_help_panel=SPENDING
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
        """The flags that the user gave, without the two that concern only the terminal."""
        from agentteam import config
        from agentteam.core import paths

        try:
            budget = config.parse_budget(self.budget)
        except ValueError as error:
            raise UsageError(f"--budget {error}") from None
        given = vars(self) | {"budget": budget, "copy_to": self.copy_to and str(paths.expand(self.copy_to).absolute())}
        del given["yes"], given["json"]
        return {name: value for name, value in given.items() if value is not None and value is not False}


@dataclass(frozen=True)
class RunFlags(ResumeFlags):
    rehearse: Annotated[
        bool,
        typer.Option(
            "--rehearse", help="Use a stand-in for the models: no account, no cost.", rich_help_panel=SPENDING
        ),
    ] = False
    seed: Annotated[
        int | None,
        typer.Option(
            min=0, max=2**53, metavar="N", help="Makes every random draw repeatable.", rich_help_panel=EXECUTION
        ),
    ] = None


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Spread the command's `flags` parameter, which is one of the two classes above, into its options."""
    own = dict(inspect.signature(command).parameters)
    bundle = own.pop("flags").annotation
    shared = inspect.signature(bundle).parameters

    @functools.wraps(command)
    def spread(**given: Any) -> None:
        flags = bundle(**{name: given.pop(name) for name in shared})
        command(flags=flags, **given)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own.values(), *shared.values())]
    spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spread.__annotations__ = {each.name: each.annotation for each in parameters}
    return spread


def assignments(written: list[str] | None) -> dict[str, str]:
    values = {}
    for each in written or ():
        name, equals, value = each.partition("=")
        if not equals or not name.strip():
            raise UsageError(f"--set {each[:60]} lacks a name or a value. Write --set NAME=VALUE.")
        values[name.strip()] = value
    return values
