"""`watch`."""

import signal
import sys
import time

from agentteam.cli.flags import RunId


def watch(run_id: RunId = None) -> None:
    """Show the screen of a live, dead or finished run.

    $ agentteam watch
    """
    from agentteam.runs.events import POLL_SECONDS
    from agentteam.store import Store
    from agentteam.views import outcome, progress, tui
    from agentteam.views.terminal import say

    for number in (signal.SIGTERM, signal.SIGHUP):  # by way of an exception, so that the terminal is restored
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with Store() as store:
        run = store.find(run_id)
        if tui.available():
            tui.watch(run.id)
        else:
            lines = progress.Progress(run, 0)
            while run.record().status == "running":
                lines.tell()
                time.sleep(POLL_SECONDS)
            lines.tell()
        if run.record().status == "running":
            say(f"Run {run.id} goes on. To see it again: agentteam watch {run.id}")
        else:
            outcome.verdict(run)
