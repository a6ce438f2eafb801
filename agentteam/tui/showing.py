"""The screen's loop. It has a thread and a connection to the store of its own."""

import contextlib
import io
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator

from agentteam.store import Store
from agentteam.tui.app import App
from agentteam.tui.folders import Scout
from agentteam.tui.pacing import Pace
from agentteam.tui.roster import FRAME_SECONDS
from agentteam.tui.tty import HungUp, Tty, unstoppable
from agentteam.views import progress
from agentteam.views.terminal import say

_TICK_SECONDS = 0.05


@contextlib.contextmanager
def follow(run_id: str) -> Iterator[None]:
    """Show a run that this process carries out. If the screen breaks, plain lines take over."""

    def show(tty: Tty, over: threading.Event) -> None:
        try:
            _loop(run_id, tty, over, lambda: os.kill(os.getpid(), signal.SIGINT))
        except Exception:
            say(f"{traceback.format_exc()}The screen has a bug. The run goes on without it.", "yellow")
            with progress.follow(run_id):
                over.wait()

    with _beside(show):
        yield


def watch(run_id: str) -> None:
    """Show any run, until the user leaves."""
    errors = []

    def show(tty: Tty, over: threading.Event) -> None:
        try:
            _loop(run_id, tty, over, None)
        except Exception as error:
            errors.append(error)

    with _beside(show) as thread:
        while thread.is_alive():
            thread.join(0.2)  # a signal that another thread took is only handled in between
    if errors:
        raise errors[0]


@contextlib.contextmanager
def _beside(show: Callable[[Tty, threading.Event], None]) -> Iterator[threading.Thread]:
    tty, over = Tty(), threading.Event()
    thread = threading.Thread(target=show, args=(tty, over), name="screen", daemon=True)
    try:
        with tty.job_control():
            thread.start()
            yield thread
    finally:
        over.set()
        thread.join(5)
        if not thread.is_alive():
            tty.close()


def _loop(run_id: str, tty: Tty, over: threading.Event, interrupt: Callable[[], None] | None) -> None:
    with unstoppable(), _holding_stderr(tty), contextlib.suppress(HungUp), Store() as store, Scout() as scout:
        app = App(store.find(run_id), scout, interrupt=interrupt, colourful=tty.colourful)
        frames, keys, drawn = Pace(FRAME_SECONDS, 0.03), list[str](), (0, 0)
        while not (over.is_set() or app.left):
            if tty.ready() and (keys or frames.due or tty.size() != drawn):
                app.glance.look()
                with contextlib.nullcontext() if keys else frames.spending():
                    drawn = tty.size()
                    tty.show(app.frame(*drawn), drawn)
            keys = tty.keys(_TICK_SECONDS)
            if "\f" in keys:
                tty.refresh()
            app.press(keys)


@contextlib.contextmanager
def _holding_stderr(tty: Tty) -> Iterator[None]:
    """A warning from any library would spoil the picture and vanish with it, so it waits until the screen is gone."""
    held = io.StringIO()
    try:
        with contextlib.redirect_stderr(held):
            yield
    finally:
        tty.release()
        if held.getvalue():
            say(held.getvalue().rstrip("\n"))
