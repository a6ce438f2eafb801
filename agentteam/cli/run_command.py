"""What every command that starts or resumes a run does: plan, ask, follow, deliver, exit."""

import asyncio
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from agentteam.cli import ask, refine, repository, stored
from agentteam.cli import run as plain
from agentteam.cli.flags import ResumeFlags
from agentteam.core.errors import UsageError
from agentteam.runs import document, startup
from agentteam.runs.delivery import Delivery, check_target
from agentteam.runs.handle import RunHandle
from agentteam.runs.plan import FREE_CALLS, Plan
from agentteam.runs.request import RunRequest
from agentteam.store import RunReader, Store
from agentteam.views import outcome, progress
from agentteam.views import plan as plan_view
from agentteam.views.terminal import say

T = TypeVar("T")
EXIT_CODES = {"done": 0, "failed": 1, "unmet": 3, "paused": 4, "interrupted": 130, "running": 130}

# By the command that started a run. The last argument says that stdout is for JSON. Each may give an exit code.
PRESENTERS: dict[str, Callable[[RunReader, Delivery, bool], int | None]] = {
    "run": plain.present,
    "ask": ask.present,
    "build": repository.present_build,
    "refine": refine.present,
    "review": repository.present,
}


def start(wanted: RunRequest | AbstractAsyncContextManager[RunHandle], flags: ResumeFlags) -> NoReturn:
    """Carry out a new run, or a stored one that `startup` reopens."""
    opening = startup.new(wanted.with_flags(**flags.given()), say) if isinstance(wanted, RunRequest) else wanted
    run_id, delivery = run_until_signal(_carry_out(opening, flags, announce=True))
    while stored.ask_at_terminal(run_id):
        run_id, delivery = run_until_signal(
            _carry_out(startup.resumed(run_id, {}, retry_failed=False), flags, announce=False)
        )
    with Store() as store:
        finish(store.find(run_id), delivery, flags)


def finish(run: RunReader, delivery: Delivery, flags: ResumeFlags) -> NoReturn:
    record, code = run.record(), None
    try:
        code = PRESENTERS[record.command](run, delivery, flags.json)
    except UsageError as error:  # money is spent by now, so this is no mere bad usage
        delivery.errors.append(str(error))
    for lines, style in ((delivery.done, "green"), (delivery.skipped, "yellow"), (delivery.errors, "red")):
        for line in lines:
            say(line, style)
    if flags.json:
        sys.stdout.writelines(document.stream(run))
    outcome.verdict(run)
    sys.exit(1 if delivery.errors else code or EXIT_CODES[record.status])


def run_until_signal(job: Coroutine[Any, Any, T]) -> T:
    # Handlers of our own keep asyncio from deferring Ctrl-C, which must work at once while nothing runs.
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
            plan_view.show(handle.plan)
            _get_consent(handle.plan, flags)
        await handle.start()
        for number in _ending_signals():
            asyncio.get_running_loop().add_signal_handler(number, handle.cancel)
        with _follow(handle.id):
            await handle.wait()
        return handle.id, handle.deliver()


def _follow(run_id: str) -> AbstractContextManager[None]:
    if not sys.stderr.isatty():  # the screen isn't even imported then
        return progress.follow(run_id)
    from agentteam.views import tui

    return tui.follow(run_id) if tui.available() else progress.follow(run_id)


def _get_consent(plan: Plan, flags: ResumeFlags) -> None:
    if flags.yes or not plan.needs_consent:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        if plan.remaining:  # it was agreed to once, and scripts resume without --yes
            return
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
