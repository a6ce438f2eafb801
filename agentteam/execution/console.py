"""Joining the user's terminal to a step's own. The step never holds the user's, into which it could type."""

import asyncio
import os
import signal
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

KEYS, SCREEN = 0, 1


@contextmanager
def joined() -> Iterator[Callable[[int], None]]:
    """Gives the function that takes the step's terminal. Afterwards the user's is as it was."""
    loop, typed = asyncio.get_running_loop(), bytearray()

    def show(terminal: int) -> bool:
        try:
            data = os.read(terminal, 65_536)
        except BlockingIOError:
            return False
        except OSError:  # how a terminal says that it has closed
            data = b""
        if not data:
            loop.remove_reader(terminal)
        with open(SCREEN, "wb", closefd=False) as screen:
            return bool(screen.write(data))

    def read_keys(terminal: int) -> None:
        if data := os.read(KEYS, 65_536):
            typed.extend(data)
            loop.add_writer(terminal, send_keys, terminal)
        else:
            loop.remove_reader(KEYS)

    def send_keys(terminal: int) -> None:
        with suppress(OSError):
            del typed[: os.write(terminal, typed)]
        if not typed:
            loop.remove_writer(terminal)

    def resize(terminal: int) -> None:
        termios.tcsetwinsize(terminal, termios.tcgetwinsize(KEYS))

    def leave(terminal: int, modes: list[Any]) -> None:
        while show(terminal):
            pass
        loop.remove_signal_handler(signal.SIGWINCH)
        loop.remove_reader(KEYS)
        loop.remove_reader(terminal)
        loop.remove_writer(terminal)
        os.close(terminal)
        with suppress(termios.error):  # the window may be gone
            termios.tcsetattr(KEYS, termios.TCSADRAIN, modes)

    def take(terminal: int) -> None:
        modes = termios.tcgetattr(KEYS)
        stack.callback(leave, terminal, modes)
        os.set_blocking(terminal, False)
        termios.tcsetattr(terminal, termios.TCSANOW, modes)
        resize(terminal)
        tty.setraw(KEYS, termios.TCSANOW)
        loop.add_signal_handler(signal.SIGWINCH, resize, terminal)
        loop.add_reader(terminal, show, terminal)
        loop.add_reader(KEYS, read_keys, terminal)

    with ExitStack() as stack:
        yield take
