"""Starting and ending the screen's process, and restoring the terminal if that process could not."""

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
from agentteam.views.terminal import say

END_SECONDS = 2  # for the screen to end by itself, which it can't while the terminal takes no output
USAGE_ERROR = 2  # the screen's exit status, with the message on its stderr
# Plain style, no bracketed paste, no focus reports, wrapping, a cursor, and the ordinary screen.
_RESET = b"\x1b[0m\x1b[?2004l\x1b[?1004l\x1b[?2048l\x1b[?7h\x1b[?25h\x1b[?1049l"
# These two reach the whole job and are the command's to act on; the others stop a job that isn't in the foreground.
_BLOCKED = {signal.SIGINT, signal.SIGHUP, signal.SIGTTIN, signal.SIGTTOU}


class ScreenExit(NamedTuple):
    status: int
    errors: str = ""

    @property
    def failed(self) -> bool:
        """SIGTERM is fatal to the screen only while it leaves the terminal alone."""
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
    """Returns when the screen has ended, by itself or because `over` was set."""
    # Opened anew, since stdin and stdout may be redirected.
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
    # Ctrl-C stays a signal, which reaches the run even if the screen hangs. A size given here would never change.
    env |= {"TEXTUAL_ALLOW_SIGNALS": "1", "TEXTUAL_DISABLE_KITTY_KEY": "1", "COLUMNS": "", "LINES": ""}
    # With -P, no file in the user's folder can stand in for a module.
    command = [sys.executable, "-P", "-m", "agentteam.views.tui", mode, run_id, str(os.getpid())]
    with _blocking_signals():  # which the child inherits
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
        if unsent:  # nobody is reading: drop the frames that wait, to make room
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
    """A warning from any library would spoil the picture and vanish with it, so it waits until the screen is gone."""
    held = io.StringIO()
    try:
        with contextlib.redirect_stderr(held):
            yield held
    finally:
        if held.getvalue() and os.isatty(2):  # a terminal that has hung up is none
            say(held.getvalue().rstrip("\n"))
