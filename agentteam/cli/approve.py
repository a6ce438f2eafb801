"""`approve`, and the same question at a terminal."""

import os
import sys
import termios
from typing import Annotated

import typer

from agentteam.cli.flags import ResumeFlags, RunId, with_flags


@with_flags
def approve(
    flags: ResumeFlags,
    run_id: RunId = None,
    reject: Annotated[bool, typer.Option("--reject", help="Say no instead.")] = False,
    comment: Annotated[str, typer.Option(metavar="TEXT", help="For the agents to read.", show_default=False)] = "",
) -> None:
    """Answer the question that a paused run shows, and go on with the run.

    $ agentteam approve
    $ agentteam approve --reject --comment "Leave the schema as it is."
    """
    from agentteam.cli import run_command
    from agentteam.runs import approvals, startup
    from agentteam.store import Store
    from agentteam.views.terminal import say

    changes = flags.given()
    with Store() as store:
        run = store.find(run_id)
        step = approvals.answer(run, approved=not reject, comment=comment)
    say(f"{'Rejected' if reject else 'Approved'} '{step.phase}' in run {run.id}.")
    run_command.start(startup.resumed(run.id, changes, retry_failed=False), flags)


def ask_at_terminal(run_id: str) -> bool:
    """Says whether any question was answered, so that the run can go on."""
    from agentteam.runs import approvals
    from agentteam.store import Store
    from agentteam.views import approval

    answered = False
    with Store() as store:
        run = store.find(run_id)
        for step in approvals.waiting(run) if run.record().status == "paused" and _at_terminal() else ():
            approval.show(run, step)
            if (reply := _reply()) is None:
                break
            approvals.answer(run, step, approved=reply[0], comment=reply[1])
            answered = True
    return answered


def _at_terminal() -> bool:
    try:
        return os.isatty(2) and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def _reply() -> tuple[bool, str] | None:
    """Yes or no, and a comment. None leaves the question open."""
    termios.tcflush(0, termios.TCIFLUSH)  # what was typed ahead answers nothing
    try:
        while (word := _line("Approve? [y]es, [n]o (and say what to change) or [l]ater: ").lower()) not in (
            "l",
            "later",
        ):
            if word in ("y", "yes"):
                return True, ""
            if word in ("n", "no"):
                return False, _line("What should change? Leave it empty for a plain no: ")
    except (EOFError, KeyboardInterrupt):
        print(file=sys.stderr)
    return None


def _line(prompt: str) -> str:
    print(prompt, end="", file=sys.stderr, flush=True)
    if not (line := sys.stdin.buffer.readline()):
        raise EOFError
    return os.fsdecode(line).strip()
