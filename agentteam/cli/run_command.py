"""What every command that carries out a run does: show the plan, ask for consent, follow it and print the result."""

import asyncio
import importlib
import os
import signal
import sys
import termios
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from agentteam.cli.flags import ResumeFlags
from agentteam.core.errors import UsageError
from agentteam.core.text import decode
from agentteam.runs import document, startup
from agentteam.runs.ask import MAX_PROMPT
from agentteam.runs.delivery import Delivery, check_target
from agentteam.runs.handle import RunHandle, answer_approval, open_approvals
from agentteam.runs.plan import FREE_CALLS, Plan
from agentteam.runs.request import RunRequest
from agentteam.store import RunReader, Store
from agentteam.views import outcome, progress
from agentteam.views.plan import show_plan
from agentteam.views.terminal import confirm, read_line, say, user_can_type

T = TypeVar("T")
EXIT_CODES = {"done": 0, "failed": 1, "unmet": 3, "paused": 4, "interrupted": 130, "running": 130}

# For the command that started a run, the module of `views` whose `present` prints the result. That function is told
# whether stdout is reserved for JSON, and may return an exit code.
_PRESENTERS = {"run": "outcome", "ask": "answer", "build": "build", "refine": "contact_sheet", "review": "review"}


def start(wanted: RunRequest | AbstractAsyncContextManager[RunHandle], flags: ResumeFlags) -> NoReturn:
    """Carry out a new run, or a stored one that `startup` has reopened, and exit."""
    opening = startup.new(wanted.with_flags(**flags.given()), say) if isinstance(wanted, RunRequest) else wanted
    run_id, delivery = run_until_signal(_carry_out(opening, flags, announce=True))
    while _ask_at_terminal(run_id):
        run_id, delivery = run_until_signal(
            _carry_out(startup.resumed(run_id, {}, retry_failed=False), flags, announce=False)
        )
    with Store() as store:
        finish(store.find(run_id), delivery, flags)


def finish(run: RunReader, delivery: Delivery, flags: ResumeFlags) -> NoReturn:
    """Print the run's result and what became of it, and exit."""
    record, code = run.record(), None
    view = importlib.import_module(f"agentteam.views.{_PRESENTERS[record.command]}")
    try:
        code = view.present(run, delivery, flags.json)
    except UsageError as error:  # money has been spent, so this must not exit with 2 as bad usage does
        delivery.errors.append(str(error))
    for lines, style in ((delivery.done, "green"), (delivery.skipped, "yellow"), (delivery.errors, "red")):
        for line in lines:
            say(line, style)
    if flags.json:
        sys.stdout.writelines(document.stream(run))
    outcome.verdict(run)
    sys.exit(1 if delivery.errors else code or EXIT_CODES[record.status])


def run_until_signal(job: Coroutine[Any, Any, T]) -> T:
    # asyncio's own handler would delay Ctrl-C until the next await, but it must also work at a prompt.
    for number in _ending_signals():
        signal.signal(number, _interrupt)
    return asyncio.run(job)


async def _carry_out(
    opening: AbstractAsyncContextManager[RunHandle], flags: ResumeFlags, *, announce: bool
) -> tuple[str, Delivery]:
    async with opening as handle:
        if target := handle.plan.record.options.copy_to:
            check_target(Path(target))
        if announce:
            show_plan(handle.plan)
            _get_consent(handle.plan, flags)
        await handle.start()
        for number in _ending_signals():
            asyncio.get_running_loop().add_signal_handler(number, handle.cancel)
        with _follow(handle.id):
            await handle.wait()
        return handle.id, handle.deliver()


def _follow(run_id: str) -> AbstractContextManager[None]:
    if not sys.stderr.isatty():  # this avoids importing the screen
        return progress.follow(run_id)
    from agentteam.views import tui

    return tui.follow(run_id) if tui.available() else progress.follow(run_id)


def read_stdin(fix: str = "Attach it with --file.") -> str:
    """Read all of stdin. `fix` tells the user what to do if that is too long, or is not text."""
    data = sys.stdin.buffer.read(4 * MAX_PROMPT + 1) if sys.stdin else b""
    if len(data) > 4 * MAX_PROMPT:
        raise UsageError(f"The text on stdin is over {MAX_PROMPT:,} characters long. {fix}")
    try:
        if "\0" not in (text := decode(data)):
            return text.strip("\n")
    except UnicodeDecodeError:
        pass
    raise UsageError(f"What came on stdin is not text. {fix}")


def _get_consent(plan: Plan, flags: ResumeFlags) -> None:
    if flags.yes or not plan.needs_consent:
        return
    if not user_can_type():
        if plan.remaining:  # the user agreed when the run began, and scripts resume without --yes
            return
        raise UsageError(
            f"This may make more than {FREE_CALLS} paid calls, and there is no terminal to ask in. Add --yes."
        )
    if not confirm("Go ahead?"):
        raise UsageError("Not started. Nothing was spent.")


def _ask_at_terminal(run_id: str) -> bool:
    """Put a paused run's open approvals to the user. Return whether any was answered, so that the run can go on."""
    answered = False
    with Store() as store:
        run = store.find(run_id)
        for step in open_approvals(run) if run.record().status == "paused" and _at_terminal() else ():
            outcome.approval(run, step)
            if (reply := _reply()) is None:
                break
            answer_approval(run, step, approved=reply[0], comment=reply[1])
            answered = True
    return answered


def _at_terminal() -> bool:
    """Whether the user is at the terminal. A job in the background would be stopped if it read from there."""
    try:
        return os.isatty(2) and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def _reply() -> tuple[bool, str] | None:
    """Return the user's yes or no with a comment, or None if they leave the question for later."""
    termios.tcflush(0, termios.TCIFLUSH)  # discard what was typed before the question appeared
    question = "Approve? [y]es, [n]o (and say what to change) or [l]ater: "
    try:
        while (word := read_line(question).lower()) not in ("l", "later"):
            if word in ("y", "yes"):
                return True, ""
            if word in ("n", "no"):
                return False, read_line("What should change? Leave it empty for a plain no: ")
    except (EOFError, KeyboardInterrupt):
        print(file=sys.stderr)
    return None


def _ending_signals() -> list[signal.Signals]:
    """Return the signals that interrupt a run. SIGHUP is left out if `nohup` has had it ignored."""
    hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


def _interrupt(*_: object) -> NoReturn:
    raise KeyboardInterrupt
