"""`agentteam teams`, and the flags that describe a team."""

import json
from typing import Annotated

import typer

from agentteam.cli.flags import Json
from agentteam.cli.help import TEAM, CommandGroup, Subcommand

Models = Annotated[
    list[str] | None,
    typer.Option(
        "--model",
        "-m",
        metavar="AGENT[:N]",
        help="A member, such as codex:2 or ollama/qwen3:8b. Repeat it.",
        rich_help_panel=TEAM,
    ),
]
Method = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="explore (default), cascade, consortium, deliberate or solo.", rich_help_panel=TEAM
    ),
]
Arbiter = Annotated[
    str | None,
    typer.Option(
        metavar="AGENT",
        help="Who writes the answer; by default the first member. Alone: a consortium.",
        rich_help_panel=TEAM,
    ),
]
Threshold = Annotated[
    float | None,
    typer.Option(
        metavar="X", help="The arbiter's confidence that ends a consortium; by default 0.8.", rich_help_panel=TEAM
    ),
]
Least = Annotated[
    int | None, typer.Option(metavar="N", help="At least this many rounds; by default 1.", rich_help_panel=TEAM)
]
Most = Annotated[
    int | None, typer.Option(metavar="N", help="At most this many rounds; by default 3.", rich_help_panel=TEAM)
]
System = Annotated[str | None, typer.Option("--system", "-s", metavar="TEXT", help="Instructions for everyone.")]
Name = Annotated[str, typer.Argument(metavar="NAME")]

teams = typer.Typer(cls=CommandGroup, rich_markup_mode=None, invoke_without_command=True)


@teams.callback()
def _list_by_default(context: typer.Context) -> None:
    """Save, list and remove teams.

    $ agentteam teams
    $ agentteam teams save trio -m claude -m codex -m gemini
    """
    if not context.invoked_subcommand:
        list_teams()


@teams.command(cls=Subcommand)
def save(
    name: Name,
    model: Models = None,
    method: Method = None,
    arbiter: Arbiter = None,
    confidence_threshold: Threshold = None,
    min_iterations: Least = None,
    max_iterations: Most = None,
    system: System = None,
) -> None:
    """Save a team, for `ask --team NAME` and `llm -m NAME`.

    $ agentteam teams save trio -m claude -m codex -m gemini
    """
    from agentteam import config
    from agentteam.runs.ask import teams as saved
    from agentteam.views.terminal import say

    team = saved.Team().but(
        members=model,
        method=method,
        arbiter=arbiter,
        confidence_threshold=confidence_threshold,
        min_iterations=min_iterations,
        max_iterations=max_iterations,
        system=system,
    )
    verb = "Replaced" if name in saved.names() else "Saved"
    saved.save(name, team, config.load())
    for flag in team.unused:
        say(f"The method {team.effective_method} has no use for {flag}.", "yellow")
    say(f"{verb} the team '{name}': {team}")


@teams.command("list", cls=Subcommand)
def list_teams(as_json: Json = False) -> None:
    """List the saved teams.

    $ agentteam teams list --json
    """
    from agentteam.core.errors import UsageError
    from agentteam.runs.ask import teams as saved
    from agentteam.views.terminal import emit, say

    found = {}
    for name in saved.names():
        try:
            found[name] = saved.load(name)
        except UsageError as error:  # one spoilt file mustn't hide the others
            say(str(error), "red")
    if as_json:
        print(
            json.dumps(
                {name: team.given() | {"method": team.effective_method} for name, team in found.items()}, indent=1
            )
        )
        return
    for name, team in found.items():
        emit(f"{name}: {team}")
    if not found:
        say("There are no saved teams. Try: agentteam teams save trio -m claude -m codex -m gemini")


@teams.command(cls=Subcommand)
def remove(name: Name) -> None:
    """Remove a saved team. Its runs stay.

    $ agentteam teams remove trio
    """
    from agentteam.runs.ask import teams as saved
    from agentteam.views.terminal import say

    saved.remove(name)
    say(f"Removed the team '{name}'.")
