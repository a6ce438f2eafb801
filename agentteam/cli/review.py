"""`agentteam review`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from agentteam.cli.flags import RunFlags, with_flags
from agentteam.cli.help import OUTPUT, TEAM
from agentteam.cli.repository_flags import Exclude, Include, OwnWorkflow, common, confirmation
from agentteam.core.errors import UsageError, did_you_mean

if TYPE_CHECKING:
    from agentteam.runs.delivery import Delivery
    from agentteam.store import RunReader

FOUND_SOMETHING = 5


@with_flags
def review(
    flags: RunFlags,
    revision: Annotated[
        str | None,
        typer.Argument(metavar="REV | A..B", help="A commit, or a range; by default what isn't committed yet."),
    ] = None,
    base: Annotated[
        str | None, typer.Option(metavar="REF", help="Review all that has changed since the checkout left REF.")
    ] = None,
    staged: Annotated[bool, typer.Option("--staged", help="Review what is staged for the next commit.")] = False,
    paths: Annotated[
        list[str] | None, typer.Option("--path", metavar="PATH", help="Only this file or folder. May be repeated.")
    ] = None,
    focus: Annotated[str | None, typer.Option(metavar="TEXT", help="What to give particular care.")] = None,
    allow_empty: Annotated[bool, typer.Option("--allow-empty", help="Exit 0 if there is nothing to review.")] = False,
    include: Include = None,
    exclude: Exclude = None,
    workflow: OwnWorkflow = None,
    team: Annotated[
        str | None,
        typer.Option(
            "--team", metavar="TEAM", help="The reviewers; by default claude,codex,gemini.", rich_help_panel=TEAM
        ),
    ] = None,
    verify: Annotated[
        str | None,
        typer.Option(metavar="AGENT", help="Who checks their findings; by default claude.", rich_help_panel=TEAM),
    ] = None,
    fail_on: Annotated[
        str | None,
        typer.Option(
            metavar="SEVERITY", help="Exit 5 at this or worse: low, medium, high or critical.", rich_help_panel=OUTPUT
        ),
    ] = None,
    output_format: Annotated[
        str | None,
        typer.Option("--format", metavar="NAME", help="text, markdown, sarif or github.", rich_help_panel=OUTPUT),
    ] = None,
) -> None:
    """Review a change in this git repository.

    $ agentteam review
    $ agentteam review --staged --focus "Money is in whole cents."
    $ agentteam review main..HEAD --fail-on high --format github --budget 2
    """
    from agentteam.cli import run_command
    from agentteam.runs.review import NothingToReview, ReviewOptions, request
    from agentteam.views.terminal import say

    options = ReviewOptions(
        **common(flags, include, exclude, workflow),
        revision=revision,
        base=base,
        staged=staged,
        paths=tuple(paths or ()),
        focus=focus,
        team=team,
        verify=verify,
        fail_on=fail_on,
        format=_checked_format(output_format, flags),
    )
    try:
        wanted = request(options, confirmation(flags))
    except NothingToReview as nothing:
        if not allow_empty:
            raise
        say(str(nothing))
        _present_nothing(options.format, flags)
    else:
        run_command.start(wanted, flags)


def _checked_format(name: str | None, flags: RunFlags) -> str:
    from agentteam.views.review import FORMATS

    if name is None:
        return "text"
    if flags.json:
        raise UsageError("--format and --json each say what goes to stdout. Give one of them.")
    if name.lower() not in FORMATS:
        raise UsageError(f"--format: '{name[:40]}' is no format. {did_you_mean(name, FORMATS)}")
    return name.lower()


def _present_nothing(output_format: str, flags: RunFlags) -> None:
    """Whatever reads stdout still gets a whole document. Without a run, that is `null` in JSON."""
    from agentteam.runs.findings import ReviewResult
    from agentteam.views.review import FORMATS
    from agentteam.views.terminal import emit

    emit("null" if flags.json else FORMATS[output_format](ReviewResult()))


def present(run: "RunReader", delivery: "Delivery", quiet: bool) -> int | None:
    from agentteam.runs.findings import ReviewResult
    from agentteam.views.review import FORMATS
    from agentteam.views.terminal import emit, label_rehearsal, say

    if (result := ReviewResult.of(run)) is None:
        say("There is no verdict: the review was not finished.", "red")
        return None
    if not quiet:
        if (name := run.record().delivery.get("format", "text")) == "text" and result.rehearsal:
            label_rehearsal(sys.stdout)  # the other formats hold the notice themselves
        emit(FORMATS[name](result))
    return FOUND_SOMETHING if result.fails else None
