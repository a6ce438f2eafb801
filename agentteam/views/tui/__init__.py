"""The live screen. It is a Textual program in a process of its own, so that no fault in it can harm the run.

This module starts and ends that process, and restores the terminal if the process could not. The process is `app`,
which lays out `overview` and `step_view` from what `snapshot` has read.
"""

import contextlib
import io
import os
import select
import signal
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from agentteam.core.errors import UsageError
from agentteam.views import progress
from agentteam.views.terminal import say, say_as_is

END_SECONDS = 2  # how long the screen gets to end itself, which it can't while the terminal is stalled
USAGE_ERROR = 2  # the screen's exit status, with the message on its stderr
# Plain style, no bracketed paste, no focus reports, wrapping, a cursor, and the ordinary screen.
_RESET = b"\x1b[0m\x1b[?2004l\x1b[?1004l\x1b[?2048l\x1b[?7h\x1b[?25h\x1b[?1049l"
# SIGINT and SIGHUP reach the whole job, and the command handles them. The other two would stop a background job.
_BLOCKED = {signal.SIGINT, signal.SIGHUP, signal.SIGTTIN, signal.SIGTTOU}


class ScreenExit(NamedTuple):
    status: int
    errors: str = ""

    @property
    def failed(self) -> bool:
        """SIGTERM can kill the screen only while it isn't using the terminal, so that is no failure."""
        return self.status not in (0, -signal.SIGTERM)

    def __str__(self) -> str:
        return self.errors + ("The screen was killed." if self.status < 0 else "The screen has failed.")


def available() -> bool:
    """Whether stderr is a terminal that can show the screen, and that this job may touch."""
    try:
        os.close(os.open("/dev/tty", os.O_RDWR))
        return in_foreground(sys.stderr.fileno()) and os.environ.get("TERM", "") not in ("", "dumb", "unknown")
    except (OSError, ValueError, AttributeError):
        return False


@contextlib.contextmanager
def follow(run_id: str) -> Iterator[None]:
    """Show a run that this process carries out. If the screen ends first, plain lines take over."""
    over = threading.Event()

    def show() -> None:
        try:
            ended = _show(run_id, "run", over)
        except (OSError, termios.error) as error:
            ended = ScreenExit(1, f"{error}\n")
        if over.is_set() or not os.isatty(2):
            return
        if ended.failed:
            say(f"{ended} The run goes on without it.", "yellow")
        with progress.follow(run_id):
            over.wait()

    thread = threading.Thread(target=show, name="screen", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join(END_SECONDS + 3)


def watch(run_id: str) -> None:
    """Show any run, until the user leaves."""
    ended = _show(run_id, "watch", threading.Event())
    if ended.status == USAGE_ERROR:
        raise UsageError(ended.errors.strip())
    if ended.failed:
        say(str(ended), "red")
        sys.exit(1)


def in_foreground(terminal: int) -> bool:
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(terminal) == os.getpgrp()
    return False


def _show(run_id: str, mode: str, over: threading.Event) -> ScreenExit:
    """Show the screen until it ends by itself or `over` is set."""
    # The terminal is opened again, since stdin and stdout may be redirected.
    with _holding_stderr() as held, open("/dev/tty", "r+b", buffering=0) as terminal:
        modes, child = termios.tcgetattr(terminal), _spawn(run_id, mode, terminal.fileno())
        try:
            while child.returncode is None and not over.is_set():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.communicate(timeout=0.1)
        finally:
            ended = _end(child)
            if ended.failed:
                _restore(terminal.fileno(), modes, killed=ended.status < 0)
            else:
                held.write(ended.errors)
    return ended


def _spawn(run_id: str, mode: str, terminal: int) -> subprocess.Popen[str]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("TEXTUAL")}
    # Ctrl-C stays a signal, so it reaches the run even if the screen hangs. COLUMNS and LINES would fix the size.
    env |= {"TEXTUAL_ALLOW_SIGNALS": "1", "TEXTUAL_DISABLE_KITTY_KEY": "1", "COLUMNS": "", "LINES": ""}
    # With -P, no file in the user's folder can be imported in place of a module.
    command = [sys.executable, "-P", "-m", "agentteam.views.tui.app", mode, run_id, str(os.getpid())]
    with _blocking_signals():  # the child inherits the mask
        return subprocess.Popen(
            command, stdin=terminal, stdout=terminal, stderr=subprocess.PIPE, env=env, errors="replace"
        )


def _end(child: subprocess.Popen[str]) -> ScreenExit:
    child.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.communicate(timeout=END_SECONDS)
    child.kill()
    errors = child.communicate()[1]
    return ScreenExit(child.returncode, errors)


def _restore(terminal: int, modes: list[Any], *, killed: bool) -> None:
    with contextlib.suppress(OSError, termios.error), _blocking_signals():
        if not in_foreground(terminal) or (termios.tcgetattr(terminal) == modes and not killed):
            return
        termios.tcflush(terminal, termios.TCIFLUSH)
        termios.tcsetattr(terminal, termios.TCSANOW, modes)
        os.set_blocking(terminal, False)
        unsent, deadline = _RESET, time.monotonic() + 1
        while unsent and (left := deadline - time.monotonic()) > 0:
            select.select([], [terminal], [], left)
            with contextlib.suppress(BlockingIOError):
                unsent = unsent[os.write(terminal, unsent) :]
        if unsent:  # the terminal isn't reading, so drop the queued frames to make room
            termios.tcflush(terminal, termios.TCOFLUSH)
            termios.tcflow(terminal, termios.TCOON)
            os.write(terminal, _RESET)


@contextlib.contextmanager
def _blocking_signals() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _holding_stderr() -> Iterator[io.StringIO]:
    """Hold back stderr until the screen is gone. A library's warning would spoil the picture, and vanish with it."""
    held = io.StringIO()
    try:
        with contextlib.redirect_stderr(held):
            yield held
    finally:
        if held.getvalue() and os.isatty(2):  # false once the terminal has hung up
            say_as_is(held.getvalue().rstrip("\n"))
