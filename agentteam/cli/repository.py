"""The commands that work on a git repository: `review`, `build`, `apply` and `shell`."""

import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from agentteam.cli.flags import EXECUTION, OUTPUT, TEAM, Effort, GrantFlags, RunFlags, not_empty, with_flags
from agentteam.core.errors import UsageError, did_you_mean

Install = Annotated[
    str | None,
    typer.Option(
        metavar="COMMAND", help="Installs the dependencies at the start of each step.", rich_help_panel=EXECUTION
    ),
]


@dataclass(eq=False, repr=False)
class CopyFlags(GrantFlags):
    """The flags that say what a step finds in and around its copy of the repository."""

    include: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Ignored files that the copy needs. May be repeated.")
    ] = None
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Leave these out of the copy and the change. May be repeated."),
    ] = None
    no_history: Annotated[bool, typer.Option("--no-history", help="Give the copy no earlier commits.")] = False

    def copy_options(self) -> dict[str, Any]:
        """Return these flags as fields of `RepositoryOptions`."""
        return {
            "folder": Path.cwd(),
            "grants": self.grants(),
            "include": tuple(self.include or ()),
            "exclude": tuple(self.exclude or ()),
            "no_history": self.no_history or None,
        }


@dataclass(eq=False, repr=False)
class RepositoryFlags(CopyFlags):
    """The flags that `review` and `build` share."""

    effort: Effort = None
    workflow: Annotated[
        str | None, typer.Option(metavar="FILE", help="Your changed copy of the built-in workflow.")
    ] = None

    def options(self, flags: RunFlags) -> dict[str, Any]:
        """Return all the fields of `RepositoryOptions`."""
        of_the_run = {"rehearsal": flags.rehearse, "on_cluster": bool(flags.scheduler)}
        return self.copy_options() | of_the_run | {"effort": self.effort, "workflow": self.workflow}


def _confirmation(*, yes: bool = False) -> Callable[[str], bool] | None:
    """Return a function that asks the user yes or no, or None if nobody can be asked.

    These questions are about trust, not money. So with `--yes` they are not asked, and the answer is no.
    """
    from agentteam.views.terminal import confirm, user_can_type

    return confirm if not yes and user_can_type() and sys.stderr.isatty() else None


@with_flags
def review(
    shared: RepositoryFlags,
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
    from agentteam.runs.review import NothingToReview, ReviewOptions, ReviewResult, request
    from agentteam.views.review import FORMATS
    from agentteam.views.terminal import emit, say

    options = ReviewOptions(
        **shared.options(flags),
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
        wanted = request(options, _confirmation(yes=flags.yes))
    except NothingToReview as nothing:
        if not allow_empty:
            raise
        say(str(nothing))
        # A program that reads stdout still gets a valid document.
        emit("null" if flags.json else FORMATS[options.format](ReviewResult()))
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


@with_flags
def build(
    shared: RepositoryFlags,
    flags: RunFlags,
    task: Annotated[str, typer.Argument(metavar="TASK", help="What to change, in your own words, or - for stdin.")],
    files: Annotated[
        list[Path] | None, typer.Option("--file", "-f", metavar="PATH", help="Attach a file, folder or image.")
    ] = None,
    follow_up: Annotated[
        bool, typer.Option("--continue", "-c", help="TASK is feedback on this repository's last build.")
    ] = False,
    from_run: Annotated[
        str | None, typer.Option("--from", metavar="RUN", help="TASK is feedback on this earlier build.")
    ] = None,
    plan: Annotated[
        str | None, typer.Option(metavar="AGENT", help="Who plans; by default claude.", rich_help_panel=TEAM)
    ] = None,
    execute: Annotated[
        str | None,
        typer.Option(metavar="TEAM", help="Who edits; by default codex. Several compete.", rich_help_panel=TEAM),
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
    install: Install = None,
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
    from agentteam.runs.ask import refuse_run_id
    from agentteam.runs.build import BuildOptions, request

    if follow_up:
        refuse_run_id(task)
    options = BuildOptions(
        **shared.options(flags),
        task=_from_stdin() if task == "-" else task,
        files=tuple(files or ()),
        check=check,
        install=install,
        typed=True,
        plan=plan,
        execute=execute,
        verify=verify,
        rounds=rounds,
        in_turn=in_turn or None,
        approve_plan=approve_plan,
        precheck=not no_precheck,
        follow_up=follow_up,
        from_run=from_run,
        apply=apply,
    )
    with request(options, _confirmation(yes=flags.yes)) as wanted:
        run_command.start(wanted, flags)


def _from_stdin() -> str:
    from agentteam.cli.run_command import read_stdin
    from agentteam.views.terminal import say, user_can_type

    if user_can_type():
        say("Type the task, and end it with Ctrl-D.")
    return read_stdin()


def apply(
    run_id: Annotated[
        str | None,
        typer.Argument(
            metavar="[RUN]",
            callback=not_empty,
            help="A run's id or its start; by default this repository's latest build.",
        ),
    ] = None,
) -> None:
    """Merge a build's accepted patch into your working tree: all of it, or none.

    $ agentteam apply
    """
    from agentteam.runs.build import BuildResult, to_apply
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
        except UsageError as error:  # exit with 1, as `build --apply` does, and not with 2 for bad usage
            say(str(error), "red")
            if "applied" in result.record.delivery:
                say("This patch has been applied here before.")
            raise typer.Exit(1) from None


@with_flags
def shell(
    copy: CopyFlags,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[COMMAND]", help="A line for the shell, or a program, which gets all that follows it."),
    ] = None,
    install: Install = None,
    sandbox: Annotated[
        str, typer.Option(metavar="NAME", help="auto, bubblewrap, landlock, seatbelt or none.")
    ] = "auto",
    profile: Annotated[
        str | None, typer.Option(metavar="NAME", help="The sandbox profile: default, open or your own.")
    ] = None,
) -> None:
    """Run a command, or a shell, as a check would run. Spends nothing.

    $ agentteam shell "pytest -q"
    $ agentteam shell --env DATABASE_URL pytest -q
    $ agentteam shell
    """
    from agentteam.cli import run_command
    from agentteam.runs import shell
    from agentteam.runs.repository import RepositoryOptions
    from agentteam.store.records import Options
    from agentteam.views.terminal import say, user_can_type

    command = None
    if words:
        command = shlex.join(words) if words[1:] else words[0]
        if flag := next((it for it in words[1:] if it in ("--env", "--mount", "--install", "--sandbox")), None):
            say(f"{flag} goes to {words[0]}. If it is meant for agentteam, put it before {words[0]}.", "yellow")
    elif not user_can_type():
        command = run_command.read_stdin("Save it as a script, and run that.")
    if command is not None and not command.strip():
        raise UsageError('There is no command, and no terminal to type one in. Give it, as in: agentteam shell "ls"')
    wanted, options = RepositoryOptions(**copy.copy_options()), Options(sandbox=sandbox, profile=profile)
    job = shell.run(command, wanted, install, options, _confirmation(), say)
    sys.exit(run_command.run_until_signal(job))
