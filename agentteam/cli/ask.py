"""The commands `ask` and `teams`, and the flags with which both describe a team."""

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from agentteam.cli.flags import OUTPUT, TEAM, CommandGroup, Effort, Json, RunFlags, Subcommand, with_flags
from agentteam.core.errors import UsageError

if TYPE_CHECKING:
    from agentteam.runs.ask import Question


@dataclass(eq=False, repr=False)
class TeamFlags:
    """The flags that describe a team. Their names here are those of the fields of `Team`."""

    members: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            "-m",
            metavar="AGENT[:N]",
            help="A member, such as codex:2 or ollama/qwen3:8b. Repeat it.",
            rich_help_panel=TEAM,
        ),
    ] = None
    method: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="explore (default), cascade, consortium, deliberate or solo.", rich_help_panel=TEAM
        ),
    ] = None
    arbiter: Annotated[
        str | None,
        typer.Option(
            metavar="AGENT",
            help="Who writes the answer; by default the first member. Without --method, this makes a consortium.",
            rich_help_panel=TEAM,
        ),
    ] = None
    confidence_threshold: Annotated[
        float | None,
        typer.Option(
            metavar="X", help="The arbiter's confidence that ends a consortium; by default 0.8.", rich_help_panel=TEAM
        ),
    ] = None
    min_iterations: Annotated[
        int | None, typer.Option(metavar="N", help="At least this many rounds; by default 1.", rich_help_panel=TEAM)
    ] = None
    max_iterations: Annotated[
        int | None, typer.Option(metavar="N", help="At most this many rounds; by default 3.", rich_help_panel=TEAM)
    ] = None
    system: Annotated[str | None, typer.Option("--system", "-s", metavar="TEXT", help="Instructions for everyone.")] = (
        None
    )
    web: Annotated[
        bool | None, typer.Option("--web/--no-web", help="Let everyone search the web.", show_default=False)
    ] = None
    effort: Effort = None


Name = Annotated[str, typer.Argument(metavar="NAME")]


@with_flags
def ask(
    changes: TeamFlags,
    flags: RunFlags,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", show_default=False, help="The question.")] = "",
    team: Annotated[
        str | None, typer.Option(metavar="NAME", help="A saved team, or members with commas.", rich_help_panel=TEAM)
    ] = None,
    files: Annotated[
        list[Path] | None, typer.Option("--file", "-f", metavar="PATH", help="Attach a file, folder or image.")
    ] = None,
    follow_up: Annotated[bool, typer.Option("--continue", "-c", help="Follow up on the last answer.")] = False,
    from_run: Annotated[str | None, typer.Option("--from", metavar="RUN", help="Follow up on that run.")] = None,
    stdin: Annotated[bool, typer.Option(help="Add text that is piped in to the question.")] = True,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Save the answer; in a .json file, all rounds.",
            rich_help_panel=OUTPUT,
        ),
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Also print the verdict's fields and each response.", rich_help_panel=OUTPUT)
    ] = False,
) -> None:
    """Ask a team one question. Prints the answer, then who dissented and why.

    $ agentteam ask "Is a 0.1 s timeout safe for DNS lookups?"
    $ agentteam ask "Where does this leak?" -f pool.c -m claude -m codex:2
    $ agentteam ask --continue "And on macOS?"
    """
    from agentteam.cli import run_command
    from agentteam.runs.ask import choose_team, refuse_run_id
    from agentteam.views.terminal import say

    if follow_up and from_run is None:
        refuse_run_id(prompt)
    earlier = _earlier(follow_up, from_run, flags.rehearse)
    chosen, remarks = choose_team(earlier.team, team, vars(changes), rehearsal=flags.rehearse)
    target = output and _writable(output, files or [], overwrite=flags.yes)
    piped = _piped(expected=not prompt) if stdin else ""
    text = "\n\n".join(filter(None, [prompt, piped]))
    question = replace(earlier, prompt=text, team=chosen, files=[*earlier.files, *(files or ())])
    if prompt and not (piped or question.files or question.follows):
        _hint_at_checkout()
    is_text = output is not None and output.suffix.lower() != ".json"
    with question.request(output=target, output_is_text=is_text, raw=raw) as request:
        for remark in remarks:
            say(remark)
        run_command.start(request, flags)


def _earlier(latest: bool, run_id: str | None, rehearsal: bool) -> "Question":
    from agentteam.runs.ask import Question, follow_up
    from agentteam.runs.teams import Team
    from agentteam.store import Store
    from agentteam.views.terminal import say

    if not latest and run_id is None:
        return Question("", Team())
    with Store() as store:
        earlier = follow_up(store, run_id, rehearsal=rehearsal)
    say(f"Following up on run {earlier.follows}.")
    return earlier


def _hint_at_checkout() -> None:
    """Users of the vendors' CLIs expect an agent to see the repository, so tell them that this team can't."""
    from agentteam.views.terminal import say

    if any(os.path.exists(folder / ".git") for folder in (Path.cwd(), *Path.cwd().parents)):
        say("The team can't see this repository. For a question about its code, add: -f .")


def _piped(*, expected: bool) -> str:
    import select

    from agentteam.cli.run_command import read_stdin
    from agentteam.views.terminal import say

    if sys.stdin is None or sys.stdin.isatty():
        return ""
    if not expected and not select.select([sys.stdin], [], [], 2)[0]:  # a parent may never close its pipe
        say("Waiting for text on stdin. Use --no-stdin if none will come.")
    return read_stdin()


def _writable(output: Path, attached: list[Path], *, overwrite: bool) -> str:
    from agentteam.core import paths
    from agentteam.runs.ask import may_replace

    path = paths.expand(output).absolute()
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"--output can't write to {path}. Name a file in a folder that you can write to.")
    if path.resolve() in (paths.expand(file).resolve() for file in attached):
        raise UsageError(f"--output would replace the attachment {path}. Name another file.")
    if not (overwrite or may_replace(path)):
        raise UsageError(f"{path} exists, and is no earlier answer. Choose another name, or add --yes to replace it.")
    return str(path)


teams_app = typer.Typer(cls=CommandGroup, rich_markup_mode=None, invoke_without_command=True)


@teams_app.callback()
def _list_by_default(context: typer.Context) -> None:
    """Save, list and remove teams.

    $ agentteam teams
    $ agentteam teams save trio -m claude -m codex -m gemini
    """
    if not context.invoked_subcommand:
        list_teams()


@teams_app.command(cls=Subcommand)
@with_flags
def save(described: TeamFlags, name: Name) -> None:
    """Save a team, for `ask --team NAME` and `llm -m NAME`.

    $ agentteam teams save trio -m claude -m codex -m gemini
    """
    from agentteam import config
    from agentteam.runs import teams
    from agentteam.views.terminal import say

    team = teams.Team().but(**vars(described))
    verb = "Replaced" if name in teams.names() else "Saved"
    teams.save(name, team, config.load())
    for flag in team.unused:
        say(f"The method {team.effective_method} has no use for {flag}.", "yellow")
    say(f"{verb} the team '{name}': {team}")


@teams_app.command("list", cls=Subcommand)
def list_teams(as_json: Json = False) -> None:
    """List the saved teams.

    $ agentteam teams list --json
    """
    from agentteam.runs import teams
    from agentteam.views.terminal import emit, emit_json, say

    found = {}
    for name in teams.names():
        try:
            found[name] = teams.load(name)
        except UsageError as error:  # one broken file must not hide the other teams
            say(str(error), "red")
    if as_json:
        emit_json({name: team.given() | {"method": team.effective_method} for name, team in found.items()})
        return
    for name, team in found.items():
        emit(f"{name}: {team}")
    if not found:
        say("There are no saved teams. Try: agentteam teams save trio -m claude -m codex -m gemini")


@teams_app.command(cls=Subcommand)
def remove(name: Name) -> None:
    """Remove a saved team. Its runs stay.

    $ agentteam teams remove trio
    """
    from agentteam.runs import teams
    from agentteam.views.terminal import say

    teams.remove(name)
    say(f"Removed the team '{name}'.")
