"""The terminal: taken over while this is the foreground job, and always handed back. No call here waits for long."""

import contextlib
import copy
import io
import os
import re
import select
import signal
import sys
import termios
import threading
import time
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.segment import Segments

from agentteam.tui.lines import Line

_ENTER = b"\x1b[?1049h\x1b[?25l\x1b[?7l"  # the alternate screen, no cursor, no wrapping
_LEAVE = b"\x1b[0m\x1b[?7h\x1b[?25h\x1b[?1049l"
_LEAVE_SECONDS = 1
_CTRL_Z = b"\x1a"
_KEY = re.compile(r"\x1b\[[0-9;]*[@-~]|\x1bO.|.", re.DOTALL)
_NAMES = {"\x1b": "escape", "\r": "enter", "\n": "enter", "\t": "tab", "\x7f": "backspace", "\b": "backspace"}
_FINALS = {"A": "up", "B": "down", "C": "right", "D": "left", "H": "home", "F": "end", "Z": "backtab"}
_TILDES = {"1~": "home", "7~": "home", "4~": "end", "8~": "end", "5~": "pageup", "6~": "pagedown"}
_ASCII = str.maketrans("─━│▌·…→←↑↓✓✗●○■↻≥⠋⠙⠸⠴⠦⠇", "-=|>-~><^v+x*o#@>|/-\\|/")


def available() -> bool:
    """Whether stderr is a terminal that can show the screen, and that this job may touch."""
    try:
        ours = os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
        Tty().close()
    except (OSError, termios.error, ValueError, AttributeError):
        return False
    return ours and os.environ.get("TERM", "") not in ("", "dumb", "unknown")


def parse_keys(typed: str) -> list[str]:
    return [
        _NAMES.get(key, key) if len(key) == 1 else (_FINALS | _TILDES).get(key[2:], "unknown")
        for key in _KEY.findall(typed)
    ]


class HungUp(Exception):
    """The terminal is gone."""


class Tty:
    def __init__(self) -> None:
        # Opened anew, since stdin may be a pipe, and since O_NONBLOCK on stderr would reach the shell too.
        self._fd = os.open("/dev/tty", os.O_RDWR | os.O_NONBLOCK)
        self._modes = termios.tcgetattr(self._fd)
        self._encoding = sys.stderr.encoding
        self._console = Console(file=io.StringIO(), force_terminal=True, width=10_000, height=1)
        self._lock = threading.RLock()
        self._own_modes = self._modes
        self._taken = self._disturbed = self._suspending = self._closed = False
        self._shown: Sequence[Line] = ()
        self._size = (0, 0)
        self._unsent = b""

    @property
    def colourful(self) -> bool:
        return self._console.color_system in ("256", "truecolor") and not self._console.no_color

    def size(self) -> tuple[int, int]:
        with _hang_ups():
            columns, rows = os.get_terminal_size(self._fd)
        return columns or 80, rows or 24

    def ready(self) -> bool:
        """Whether a frame is wanted: not in the background, nor while a slow terminal is still taking the last."""
        with self._lock, _hang_ups():
            if self._closed or self._suspending or not self._in_front():
                return False
            if self._disturbed or not self._taken:
                self._take()
            self._send()
            return not self._unsent

    def show(self, frame: Sequence[Line], size: tuple[int, int]) -> None:
        """Writes only the lines that have changed."""
        with self._lock, _hang_ups():
            if not self._taken:
                return
            before = self._shown if size == self._size else ()
            changed = (row for row, line in enumerate(frame) if row >= len(before) or line != before[row])
            text = "".join(f"\x1b[{row + 1};1H\x1b[2K{self._render(frame[row])}" for row in changed)
            if not self._encoding.lower().startswith("utf"):
                text = text.translate(_ASCII)
            self._shown, self._size = frame, size
            self._unsent += text.encode(self._encoding, "replace")
            self._send()

    def keys(self, seconds: float) -> list[str]:
        """Waits at most that long for some."""
        with _hang_ups():
            if not (self._taken and self._in_front()):
                time.sleep(seconds)
            elif select.select([self._fd], [self._fd] if self._unsent else [], [], seconds)[0]:
                with contextlib.suppress(BlockingIOError):  # another reader of the terminal was quicker
                    if not (typed := os.read(self._fd, 4096)):
                        raise HungUp
                    if _CTRL_Z in typed:
                        return self._suspend_job()
                    return parse_keys(typed.decode(self._encoding, "ignore"))
        return []

    def refresh(self, *_: object) -> None:
        """Set the modes and draw everything again, as another program may have had the terminal."""
        self._disturbed = True

    @contextlib.contextmanager
    def job_control(self) -> Iterator[None]:
        """The terminal is handed back before the process stops, and at the end. For the main thread."""

        def suspend(*_: object) -> None:
            with self._lock:
                self._hand_back()
                signal.signal(signal.SIGTSTP, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTSTP)
                signal.signal(signal.SIGTSTP, suspend)
                self._suspending = False

        handlers = {signal.SIGTSTP: suspend, signal.SIGCONT: self.refresh}
        before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        try:
            yield
        finally:
            self.release()
            for number, handler in before.items():
                signal.signal(number, handler)

    def release(self) -> None:
        """Hand the terminal back for good."""
        with self._lock:
            self._closed = True
            self._hand_back()

    def close(self) -> None:
        os.close(self._fd)

    def _suspend_job(self) -> list[str]:
        """Left to the kernel, Ctrl-Z would stop a wrapper such as `uv run` at once, and the shell be back too soon."""
        with self._lock:
            self._suspending = True
            self._hand_back()
        os.killpg(os.getpgrp(), signal.SIGTSTP)
        return []

    def _in_front(self) -> bool:
        return os.tcgetpgrp(self._fd) == os.getpgrp()

    def _take(self) -> None:
        modes = copy.deepcopy(self._modes)
        modes[0] &= ~termios.IXON  # a stray Ctrl-S would freeze the picture
        modes[3] &= ~(termios.ECHO | termios.ICANON | termios.IEXTEN)
        modes[6][termios.VMIN], modes[6][termios.VTIME] = 1, 0
        # Ctrl-\ would leave no time to clean up, and Ctrl-Z is read as a key.
        modes[6][termios.VQUIT] = modes[6][termios.VSUSP] = os.fpathconf(self._fd, "PC_VDISABLE")
        termios.tcsetattr(self._fd, termios.TCSANOW, modes)
        self._own_modes = termios.tcgetattr(self._fd)
        termios.tcflush(self._fd, termios.TCIFLUSH)  # what was typed ahead wasn't meant for the screen
        self._taken, self._disturbed, self._shown, self._unsent = True, False, (), _ENTER

    def _hand_back(self) -> None:
        if not self._taken:
            return
        self._taken = False
        with contextlib.suppress(OSError, termios.error), unstoppable():
            # If a wrapper around this process has died, the shell is in front already, perhaps with modes of its own.
            if self._in_front() or termios.tcgetattr(self._fd) == self._own_modes:
                termios.tcflush(self._fd, termios.TCIFLUSH)
                termios.tcsetattr(self._fd, termios.TCSANOW, self._modes)
            self._unsent += _LEAVE
            deadline = time.monotonic() + _LEAVE_SECONDS
            while self._unsent and (left := deadline - time.monotonic()) > 0:
                select.select([], [self._fd], [], left)
                self._send()
            if self._unsent:  # nobody is reading: drop the frames that wait, to make room
                termios.tcflush(self._fd, termios.TCOFLUSH)
                termios.tcflow(self._fd, termios.TCOON)
                os.write(self._fd, _LEAVE)

    def _send(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._unsent:
                self._unsent = self._unsent[os.write(self._fd, self._unsent) :]

    def _render(self, line: Line) -> str:
        with self._console.capture() as capture:
            self._console.print(Segments(line), end="", crop=False)
        return capture.get()


@contextlib.contextmanager
def _hang_ups() -> Iterator[None]:
    try:
        yield
    except (OSError, termios.error) as error:
        raise HungUp from error


@contextlib.contextmanager
def unstoppable() -> Iterator[None]:
    """Touching the terminal from the background would stop the whole process. In here, this thread may."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTIN, signal.SIGTTOU})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
