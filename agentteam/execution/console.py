"""Terminals for steps: starting a process in one, and connecting it to the user's terminal.

A step never gets the user's own terminal, because it could type commands into it. Its prompt comes from a file, because
a terminal cuts long lines and acts on control characters.
"""

import asyncio
import os
import signal
import termios
import tty
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import pexpect

from agentteam.execution.backends import Wrapped

SIZE = (50, 200)  # rows and columns
KEYS, SCREEN = 0, 1  # the descriptors of the user's terminal


class _Spawn(pexpect.spawn):  # type: ignore[type-arg]
    """A `pexpect.spawn` whose process inherits the `attached` descriptors."""

    def __init__(self, argv: Sequence[str], attached: Sequence[int], **options: Any) -> None:
        self._attached = attached
        super().__init__(argv[0], list(argv[1:]), **options)

    def _spawnpty(self, args: Any, **options: Any) -> Any:
        process = super()._spawnpty(args, pass_fds=self._attached, **options)  # type: ignore[misc]
        process.delayafterclose = 0  # The usual pause would block the event loop.
        return process


class Terminal:
    """A process whose stdout is a new terminal."""

    def __init__(self, wrapped: Wrapped, stdin: int, stderr: int, attached: Sequence[int]) -> None:
        def prepare() -> None:
            modes = termios.tcgetattr(1)
            modes[1] &= ~termios.OPOST  # Otherwise each LF would arrive as CRLF.
            termios.tcsetattr(1, termios.TCSANOW, modes)
            for source, target in ((stdin, 0), (stderr, 2)):
                os.dup2(source, target)
                os.close(source)
            for descriptor in attached:
                os.set_inheritable(descriptor, True)

        kept = [stdin, stderr, *attached]
        self._spawn = _Spawn(
            wrapped.argv, kept, env=dict(wrapped.env), cwd="/", dimensions=SIZE, echo=False, preexec_fn=prepare
        )
        assert self._spawn.pid
        self.pid: int = self._spawn.pid
        self.output = os.dup(self._spawn.child_fd)  # the reader closes this one
        self._code: int | None = None

    def poll(self) -> int | None:
        if self._code is None and not self._spawn.isalive():
            status = self._spawn.status
            assert status is not None
            self._code = os.waitstatus_to_exitcode(status)
            self._spawn.close()
        return self._code


@contextmanager
def joined() -> Iterator[Callable[[int], None]]:
    """Yield a function that connects a step's terminal to the user's. The user's modes are restored afterwards."""
    loop, typed = asyncio.get_running_loop(), bytearray()

    def show(terminal: int) -> bool:
        """Copy some of the step's output to the screen, and return whether there was any."""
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
