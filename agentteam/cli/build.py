"""`agentteam build` and `agentteam apply`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from agentteam.cli.flags import RunFlags, with_flags
from agentteam.cli.help import OUTPUT, TEAM
from agentteam.cli.repository_flags import Exclude, Include, OwnWorkflow, common, confirmation
from agentteam.cli.stdin import read_text
from agentteam.core.errors import UsageError

if TYPE_CHECKING:
    from agentteam.runs.delivery import Delivery
    from agentteam.store import RunReader

NOT_ACCEPTED = 3


@with_flags
def build(
    flags: RunFlags,
    task: Annotated[str, typer.Argument(metavar="TASK", help="What to change, in your own words, or - for stdin.")],
    files: Annotated[
        list[Path] | None, typer.Option("--file", "-f", metavar="PATH", help="Attach a file, folder or image.")
    ] = None,
    follow_up: Annotated[
        bool, typer.Option("--continue", "-c", help="TASK is feedback on this repository's last build.")
    ] = False,
    plan: Annotated[
        str | None, typer.Option(metavar="AGENT", help="Who plans; by default claude.", rich_help_panel=TEAM)
    ] = None,
    execute: Annotated[
        str | None,
        typer.Option(metavar="TEAM", help="Who edits; by default codex. Of several, one wins.", rich_help_panel=TEAM),
    ] = None,
    in_turn: Annotated[
        bool, typer.Option("--in-turn", help="One executor a round, in the order given.", rich_help_panel=TEAM)
    ] = False,
    verify: Annotated[
        str | None, typer.Option(metavar="AGENT", help="Who verifies; by default gemini.", rich_help_panel=TEAM)
    ] = None,
    check: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Must succeed at the top of the edited copy.")
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(min=1, max=1000, metavar="N", help="The most rounds of editing; by default 3.")
    ] = None,
    no_precheck: Annotated[
        bool, typer.Option("--no-precheck", help="Don't run the check on the untouched code first.")
    ] = False,
    approve_plan: Annotated[
        bool | None,
        typer.Option("--approve-plan/--no-approve-plan", help="Read the plan before any edit. A follow-up keeps this."),
    ] = None,
    include: Include = None,
    exclude: Exclude = None,
    workflow: OwnWorkflow = None,
    apply: Annotated[
        bool, typer.Option("--apply", help="Apply the patch, if it passed and was approved.", rich_help_panel=OUTPUT)
    ] = False,
) -> None:
    """Plan, make and verify a change, and print it as a patch.

    $ agentteam build "Fix the failing test" --check "pytest -q" --apply
    $ agentteam build --continue "Keep the old name as an alias"
    $ agentteam build "Speed up the parser" --check "pytest -q" --execute codex,claude --approve-plan
    """
    from agentteam.cli import run_command
    from agentteam.runs.ask.question import refuse_run_id
    from agentteam.runs.build import BuildOptions, request

    if follow_up:
        refuse_run_id(task)
    options = BuildOptions(
        **common(flags, include, exclude, workflow),
        task=_from_stdin() if task == "-" else task,
        files=tuple(files or ()),
        check=check,
        plan=plan,
        execute=execute,
        verify=verify,
        rounds=rounds,
        in_turn=in_turn,
        approve_plan=approve_plan,
        precheck=not no_precheck,
        follow_up=follow_up,
        apply=apply,
    )
    with request(options, confirmation(flags)) as wanted:
        run_command.start(wanted, flags)


def _from_stdin() -> str:
    from agentteam.views.terminal import say

    if sys.stdin and sys.stdin.isatty():
        say("Type the task, and end it with Ctrl-D.")
    return read_text()


def apply(
    run_id: Annotated[
        str | None,
        typer.Argument(metavar="[RUN]", help="A run's id or its start; by default this repository's latest build."),
    ] = None,
) -> None:
    """Merge a build's accepted patch into your working tree: all of it, or none.

    $ agentteam apply
    """
    from agentteam.runs.build_result import BuildResult, to_apply
    from agentteam.runs.delivery import apply_patch
    from agentteam.runs.repository import checkout_around
    from agentteam.store import Store
    from agentteam.views.terminal import say

    top = checkout_around(Path.cwd()).top
    with Store() as store:
        run, patch = to_apply(store, top, run_id)
        result = BuildResult.of(run)
        say(f"Run {run.id}: {result.record.title}")
        for warning in result.warnings:
            say(warning, "yellow")
        try:
            say(apply_patch(run, patch, top), "green")
        except UsageError as error:  # as with --apply, this is no mere bad usage
            say(str(error), "red")
            if "applied" in result.record.delivery:
                say("This patch has been applied here before.")
            raise typer.Exit(1) from None


def present(run: "RunReader", delivery: "Delivery", quiet: bool) -> int | None:
    """However the run ended, the user gets the latest patch."""
    from agentteam.runs.build_result import BuildResult
    from agentteam.views.build import account
    from agentteam.views.terminal import say

    result = BuildResult.of(run)
    if result.patch and not quiet:
        _print(result.patch, result.record.rehearsal)
    for line, style in account(result):
        say(line, style)
    return NOT_ACCEPTED if result.record.status == "done" and not result.patch else None


def _print(patch: Path, rehearsal: bool) -> None:
    """To a file or a pipe it goes byte for byte. `git apply` skips text before the first diff."""
    from agentteam.views.terminal import emit, label_rehearsal

    if rehearsal:
        label_rehearsal(sys.stdout)
    if sys.stdout.isatty():
        emit(patch.read_bytes().decode(errors="replace"))
    else:
        sys.stdout.buffer.write(patch.read_bytes())
        sys.stdout.buffer.flush()
