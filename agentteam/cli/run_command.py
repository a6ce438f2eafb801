"""What every command that starts or resumes a run does: plan, ask, follow, deliver, exit."""

import asyncio
import contextlib
import importlib
import signal
import sys
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from agentteam.cli.flags import ResumeFlags, RunFlags
from agentteam.errors import UsageError
from agentteam.runs import copying, document, session
from agentteam.runs.plan import FREE_CALLS, Plan
from agentteam.runs.request import RunRequest
from agentteam.store import RunReader, Store
from agentteam.store.records import Options
from agentteam.views import outcome, progress
from agentteam.views import plan as plan_view
from agentteam.views.terminal import say

EXIT_CODES = {"done": 0, "failed": 1, "unmet": 3, "paused": 4, "interrupted": 130, "running": 130}


def start(request: RunRequest, flags: RunFlags) -> NoReturn:
    """`order.command` names the module here whose `deliver` presents the result, also after a resume."""
    request = replace(request, seed=flags.seed, rehearse=flags.rehearse, options=Options(**flags.options()))
    drive(session.start(request), flags)


def drive(planned: AbstractAsyncContextManager[session.Session], flags: ResumeFlags) -> NoReturn:
    # Handlers of our own keep asyncio from deferring Ctrl-C, which must work at once while nothing runs.
    for number in _ending_signals():
        signal.signal(number, _interrupt)
    run_id = asyncio.run(_carry_out(planned, flags))
    with Store() as store:
        finish(store.find(run_id), flags)


def finish(run: RunReader, flags: ResumeFlags) -> NoReturn:
    record, code = run.record(), None
    try:
        code = importlib.import_module(f"agentteam.cli.{record.command}").deliver(run, quiet=flags.json)
        if target := flags.options().get("copy_to") or record.options.copy_to:
            say(copying.copy_results(run, Path(target)))
    except UsageError as error:  # money is spent by now, so this is no mere bad usage
        say(str(error), "red")
        code = 1
    if flags.json:
        sys.stdout.writelines(document.stream(run))
    outcome.verdict(run)
    sys.exit(code or EXIT_CODES[record.status])


async def _carry_out(planned: AbstractAsyncContextManager[session.Session], flags: ResumeFlags) -> str:
    async with planned as begun:
        if target := begun.plan.record.options.copy_to:
            copying.check_target(Path(target))
        plan_view.show(begun.plan)
        _get_consent(begun.plan, flags)
        begun.begin()
        work, loop = asyncio.create_task(begun.carry_out()), asyncio.get_running_loop()
        for number in _ending_signals():
            # Only the first one cancels: a second would cut short the ending of the agents.
            loop.add_signal_handler(number, lambda: work.cancelling() or work.cancel())
        with _follow(begun.writer.run.id), contextlib.suppress(asyncio.CancelledError):
            await work
        return begun.writer.run.id


def _follow(run_id: str) -> AbstractContextManager[None]:
    if not sys.stderr.isatty():  # the screen isn't even imported then
        return progress.follow(run_id)
    from agentteam import tui

    return tui.follow(run_id) if tui.available() else progress.follow(run_id)


def _get_consent(plan: Plan, flags: ResumeFlags) -> None:
    if flags.yes or not plan.needs_consent:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        raise UsageError(
            f"This may make more than {FREE_CALLS} paid calls, and there is no terminal to ask in. Add --yes."
        )
    print("Go ahead? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UsageError("Not started. Nothing was spent.")


def _ending_signals() -> list[signal.Signals]:
    """A hang-up that `nohup` has set aside stays ignored."""
    hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


def _interrupt(*_: object) -> NoReturn:
    raise KeyboardInterrupt
