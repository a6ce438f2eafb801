"""The screen's own process. Its stdin and stdout are the terminal, and its stderr is shown when it has ended."""

import asyncio
import codecs
import contextlib
import locale
import os
import signal
import sys
import termios
import threading
import time
import traceback
from functools import partial
from typing import Any

from textual.app import App
from textual.drivers.linux_driver import LinuxDriver

from agentteam.core.errors import UsageError
from agentteam.store import Store
from agentteam.views.tui.app import RunApp
from agentteam.views.tui.process import END_SECONDS, USAGE_ERROR, in_foreground
from agentteam.views.tui.snapshot import FileWatcher

_TERMINAL, _ERRORS = 0, sys.stderr
_POLL_SECONDS = 0.2
_ASCII = dict(zip("─━│▌·…→←↑↓✓✗●○■↻≥⠋⠙⠸⠴⠦⠇", "-=|>-~><^v+x*o#@>|/-\\|/", strict=True))


class ForegroundDriver(LinuxDriver):
    """Waits for the foreground, where Textual's own driver would stop the process with the terminal taken."""

    _own_modes: list[Any] | None = None

    def start_application_mode(self) -> None:
        for number in (signal.SIGTSTP, signal.SIGCONT):
            signal.signal(number, signal.SIG_DFL)
        while not in_foreground(_TERMINAL):
            time.sleep(_POLL_SECONDS)
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._app.exit)
        loop.add_signal_handler(signal.SIGCONT, _take_terminal_again, self._app)  # the shell has had it meanwhile
        loop.add_signal_handler(signal.SIGTSTP, lambda: None)  # the terminal must be restored first
        termios.tcflush(_TERMINAL, termios.TCIFLUSH)  # what was typed ahead wasn't meant for the screen
        super().start_application_mode()  # type: ignore[no-untyped-call]
        modes = termios.tcgetattr(_TERMINAL)
        # Ctrl-\ would leave no time to clean up, and Ctrl-Z is read as a key.
        modes[6][termios.VQUIT] = modes[6][termios.VSUSP] = os.fpathconf(_TERMINAL, "PC_VDISABLE")
        termios.tcsetattr(_TERMINAL, termios.TCSANOW, modes)
        self._own_modes = termios.tcgetattr(_TERMINAL)

    def stop_application_mode(self) -> None:
        with contextlib.suppress(termios.error):
            if not in_foreground(_TERMINAL) and termios.tcgetattr(_TERMINAL) != self._own_modes:
                self.attrs_before = None  # the shell is back already, with modes of its own
        super().stop_application_mode()

    def close(self) -> None:
        super().close()
        for number in (signal.SIGTERM, signal.SIGCONT, signal.SIGTSTP):
            asyncio.get_running_loop().remove_signal_handler(number)


class TerminalApp(RunApp):
    """The screen as part of a shell's job."""

    def get_driver_class(self) -> type[ForegroundDriver]:
        return ForegroundDriver

    def on_mount(self) -> None:
        sys.stderr = _ERRORS  # Textual would drop what is printed there
        self.set_interval(_POLL_SECONDS, self._yield_to_shell)

    def _yield_to_shell(self) -> None:
        """The command, or a wrapper around it, may be stopped or killed without this process."""
        if not in_foreground(_TERMINAL):
            _take_terminal_again(self)

    def key_ctrl_z(self) -> None:
        """Left to the kernel, it would stop a wrapper such as `uv run` at once, and the shell be back too soon."""
        with self.suspend():
            os.killpg(os.getpgrp(), signal.SIGTSTP)

    def _fatal_error(self) -> None:
        """Textual would print local variables too, and those may hold keys."""
        error = sys.exception()
        _ERRORS.write(str(error) if isinstance(error, UsageError) else traceback.format_exc())
        self.exit(return_code=USAGE_ERROR if isinstance(error, UsageError) else 1)


def _take_terminal_again(app: App[Any]) -> None:
    with app.suspend():
        pass


def _end_with(parent: int) -> None:
    """Outlive neither the command, even if that is killed, nor the terminal."""
    while os.getppid() == parent and os.isatty(_TERMINAL):
        time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(END_SECONDS)
    os._exit(0)


def _in_ascii(error: Any) -> tuple[str, int]:
    return "".join(_ASCII.get(char, "?") for char in error.object[error.start : error.end]), error.end


def main(mode: str, run_id: str, parent: int) -> int:
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    codecs.register_error("screen", _in_ascii)
    # Textual draws on this stream.
    sys.__stderr__ = open(1, "w", encoding=locale.getencoding(), errors="screen", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    interrupt = partial(os.kill, parent, signal.SIGINT) if mode == "run" else None
    with Store() as store, FileWatcher() as watcher:
        app = TerminalApp(store.find(run_id), watcher, interrupt=interrupt)
        app.run(mouse=False)  # so that the terminal still selects text
    return app.return_code or 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2], int(sys.argv[3])))
