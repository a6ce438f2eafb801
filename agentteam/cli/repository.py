"""The commands that work on a git repository: `review`, `build`, `apply` and `shell`."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from agentteam.cli.flags import EXECUTION, OUTPUT, TEAM, Effort, Env, Host, Mount, RunFlags, not_empty, with_flags
from agentteam.core.errors import UsageError, did_you_mean

Include = Annotated[
    list[str] | None, typer.Option(metavar="GLOB", help="Ignored files that the copy needs. May be repeated.")
]
Exclude = Annotated[
    list[str] | None, typer.Option(metavar="GLOB", help="Leave these out of the copy and the change. May be repeated.")
]
NoHistory = Annotated[bool, typer.Option("--no-history", help="Give the copy no earlier commits.")]
Install = Annotated[
    str | None,
    typer.Option(
        metavar="COMMAND", help="Installs the dependencies at the start of each step.", rich_help_panel=EXECUTION
    ),
]
OwnWorkflow = Annotated[str | None, typer.Option(metavar="FILE", help="Your changed copy of the built-in workflow.")]


def common(
    flags: RunFlags, include: Include, exclude: Exclude, workflow: OwnWorkflow, env: Env, mount: Mount, host: Host
) -> dict[str, Any]:
    """Return the fields of `RepositoryOptions`, which `review`, `build` and `shell` share."""
    from agentteam.runs.repository import checked_grants

    return {
        "grants": checked_grants(env or (), mount or (), host or ()),
        "folder": Path.cwd(),
        "include": tuple(include or ()),
        "exclude": tuple(exclude or ()),
        "workflow": workflow,
        "rehearsal": flags.rehearse,
        "on_cluster": bool(flags.scheduler),
    }


def confirmation(flags: RunFlags) -> Callable[[str], bool] | None:
    """Return a function that asks the user yes or no, or None if nobody is there. `--yes` does not count as a yes."""
    from agentteam.views.terminal import say

    def confirm(question: str) -> bool:
        say(f"{question} [y/N]", "yellow")
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    return confirm if not flags.yes and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty() else None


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
    env: Env = None,
    mount: Mount = None,
    host: Host = None,
    no_history: NoHistory = False,
    effort: Effort = None,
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
        **common(flags, include, exclude, workflow, env, mount, host),
        no_history=no_history or None,
        effort=effort,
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
    """Print an empty review, so that a program that reads stdout still gets a valid document."""
    from agentteam.runs.review import ReviewResult
    from agentteam.views.review import FORMATS
    from agentteam.views.terminal import emit

    emit("null" if flags.json else FORMATS[output_format](ReviewResult()))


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
    from_run: Annotated[
        str | None, typer.Option("--from", metavar="RUN", help="TASK is feedback on this earlier build.")
    ] = None,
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
    include: Include = None,
    exclude: Exclude = None,
    env: Env = None,
    mount: Mount = None,
    host: Host = None,
    no_history: NoHistory = False,
    effort: Effort = None,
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
    from agentteam.runs.ask import refuse_run_id
    from agentteam.runs.build import BuildOptions, request

    if follow_up:
        refuse_run_id(task)
    options = BuildOptions(
        **common(flags, include, exclude, workflow, env, mount, host),
        no_history=no_history or None,
        effort=effort,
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
    with request(options, confirmation(flags)) as wanted:
        run_command.start(wanted, flags)


def _from_stdin() -> str:
    from agentteam.cli.run_command import read_stdin
    from agentteam.views.terminal import say

    if sys.stdin and sys.stdin.isatty():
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


def shell(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[COMMAND]", help="A line for the shell, or a program and its arguments."),
    ] = None,
    include: Include = None,
    exclude: Exclude = None,
    env: Env = None,
    mount: Mount = None,
    host: Host = None,
    install: Install = None,
    no_history: NoHistory = False,
    sandbox: Annotated[
        str, typer.Option(metavar="NAME", help="auto, bubblewrap, landlock, seatbelt or none.")
    ] = "auto",
    profile: Annotated[
        str | None, typer.Option(metavar="NAME", help="The sandbox profile: default, open or your own.")
    ] = None,
) -> None:
    """Run a command, or a shell, as a check would run. Spends nothing.

    $ agentteam shell "pytest -q"
    $ agentteam shell
    """
    from agentteam.cli import run_command
    from agentteam.runs import shell
    from agentteam.runs.repository import RepositoryOptions
    from agentteam.store.records import Options
    from agentteam.views.terminal import say

    command = None
    if words:
        command = shlex.join(words) if words[1:] else words[0]
    elif not (sys.stdin and sys.stdin.isatty()):
        command = run_command.read_stdin("Save it as a script, and run that.")
    if command is not None and not command.strip():
        raise UsageError('There is no command, and no terminal to type one in. Give it, as in: agentteam shell "ls"')
    options, confirm = Options(sandbox=sandbox, profile=profile), confirmation(RunFlags())
    wanted = RepositoryOptions(**common(RunFlags(), include, exclude, None, env, mount, host), no_history=no_history)
    job = shell.run(command, wanted, install, options, confirm, say)
    sys.exit(run_command.run_until_signal(job))
