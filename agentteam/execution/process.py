"""A running sandbox: reading its output by lines, enforcing its time limits, and ending it. No thread is used."""

import asyncio
import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from typing import Any, Literal, Protocol

from agentteam.core.countdown import Countdown
from agentteam.execution.backends import Job, Sandbox

Stream = Literal["stdout", "stderr"]
Ended = Literal["exit", "finished", "timeout", "silence", "limit"]
OnOutput = Callable[[Stream, bytes], bool]  # gets each line, and returns True at the final event

MAX_LINE = 8 * 2**20
READ_BYTES, READ_LINES = 65_536, 500  # no more at a time, so that other steps and Ctrl-C get their turn
GRACE_SECONDS = 1.0  # for a natural exit after the final event
CLEANUP_SECONDS = 10  # for a sandbox to end its processes


class Child(Protocol):
    pid: int

    def poll(self) -> int | None: ...


class Process:
    """Starts when it is made. Call `wait`, and then always `end`. `adopt` gets its listening sockets."""

    def __init__(self, sandbox: Sandbox, job: Job, on_output: OnOutput, adopt: Callable[[socket.socket], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_output, self._adopt = on_output, adopt
        self._output_error: Exception | None = None
        self._init: int | None = None  # the id that the sandbox's PID 1 has outside the sandbox
        self._reported = b""  # what a supervisor has written to the control socket
        self._namespaces = sandbox.namespaces
        self._pending: dict[int, bytearray] = {}
        self._read_size = READ_BYTES
        self._silence: Countdown | None = None
        self._closed = self._loop.create_future()  # done when both streams have ended
        self._finished = self._loop.create_future()  # done at the final event, or when `on_output` has raised
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._control, far = socket.socketpair()
            ours.enter_context(self._control)
            theirs.enter_context(far)
            if sys.platform == "linux":
                self._control.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            # Reserve a descriptor for each socket that the sandbox will send, so that other launches count them.
            expected = job.endpoints if sandbox.namespaces and job.endpoints else ()
            self._reserved = [ours.enter_context(socket.socket(socket.AF_UNIX)) for _ in expected]
            self._child, streams = _spawn(sandbox, job, far.fileno(), ours, theirs)
            ours.pop_all()
        for stream, descriptor in streams.items():
            os.set_blocking(descriptor, False)
            self._pending[descriptor] = bytearray()
            self._loop.add_reader(descriptor, self._read, descriptor, stream)
        if expected:
            self._loop.add_reader(self._control.fileno(), self._receive)

    @property
    def pid(self) -> int:
        return self._child.pid

    async def wait(
        self, timeout: float, silence: float, excused: Callable[[], float], watchers: Iterable[asyncio.Future[Any]]
    ) -> Ended:
        """Wait until the step exits, sends its final event or times out, or until one of the `watchers` is done."""
        limit, self._silence = Countdown(timeout, excused), Countdown(silence, excused)
        try:
            async with limit, self._silence:
                await asyncio.wait([self._closed, self._finished, *watchers], return_when="FIRST_COMPLETED")
        except TimeoutError:
            if not (self._closed.done() or self._finished.done()):
                return "timeout" if limit.expired() else "silence"
        if self._finished.done() and not (self._closed.done() or self._output_error):
            await asyncio.wait([self._closed], timeout=GRACE_SECONDS)
        return "exit" if self._closed.done() else "finished"

    def _receive(self) -> None:
        """Read one message of a sandbox with namespaces. Each listening socket is one, and a newline is the last."""
        if self._reserved:
            self._reserved.pop().close()
        data, extras, _, _ = self._control.recvmsg(1, 256, socket.MSG_CMSG_CLOEXEC)
        for _, kind, value in extras:
            number = struct.unpack_from("i", value)[0]
            if kind == socket.SCM_RIGHTS:
                self._adopt(socket.socket(fileno=number))
            elif data == b"\n":
                self._init = number
        if data != b"+":
            self._loop.remove_reader(self._control.fileno())
            self._control.close()

    def refused_ports(self) -> list[int]:
        """The local ports with a server that a supervisor has refused to the step so far."""
        with contextlib.suppress(OSError):
            self._reported += b"" if self._namespaces else self._control.recv(READ_BYTES, socket.MSG_DONTWAIT)
        return list(map(int, self._reported.split()))

    async def end(self) -> int:
        """End whatever is left, and return the exit code once nothing is. Raises what `on_output` raised."""
        self.refused_ports()
        with self._control, contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)  # A sandbox that is still starting now gives up.
            while self._namespaces and self._control.fileno() >= 0:
                self._receive()
        while self._reserved:
            self._reserved.pop().close()
        if not self._closed.done():
            if self._init and self._child.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._init, signal.SIGKILL)
            await asyncio.wait([self._closed], timeout=CLEANUP_SECONDS)
        for descriptor in list(self._pending):
            self._close(descriptor)
        deadline = self._loop.time() + 1
        while (code := self._child.poll()) is None:
            if self._loop.time() > deadline:
                with contextlib.suppress(OSError):
                    os.killpg(self._child.pid, signal.SIGKILL)
            await asyncio.sleep(0.001)
        if self._output_error:
            raise self._output_error
        return code if code >= 0 else 128 - code

    def _on_line(self, stream: Stream, line: bytes) -> None:
        try:
            final = self._output_error is None and self._on_output(stream, line)
        except Exception as error:
            self._output_error, final = error, True
        if final and not self._finished.done():
            self._finished.set_result(None)

    def _read(self, descriptor: int, stream: Stream) -> None:
        try:
            data = os.read(descriptor, self._read_size)
        except BlockingIOError:
            return
        except OSError:  # how a terminal says that it has closed
            data = b""
        if self._silence:
            self._silence.restart()
        pending = self._pending[descriptor]
        *lines, rest = data.split(b"\n")
        self._read_size = min(READ_BYTES, READ_LINES * (1 + len(data) // (1 + len(lines))))
        for line in lines:
            self._on_line(stream, b"".join((pending, line, b"\n")))
            pending.clear()
        pending += rest
        if len(pending) > MAX_LINE or (pending and not data):
            self._on_line(stream, bytes(pending))
            pending.clear()
        if not data:
            self._close(descriptor)

    def _close(self, descriptor: int) -> None:
        self._loop.remove_reader(descriptor)
        os.close(descriptor)
        del self._pending[descriptor]
        if not self._pending:
            self._closed.set_result(None)


def _spawn(
    sandbox: Sandbox, job: Job, control: int, ours: contextlib.ExitStack, theirs: contextlib.ExitStack
) -> tuple[Child, dict[Stream, int]]:
    attached: list[int] = []

    def attach(source: bytes | str) -> int:
        attached.append(_unnamed_file(source) if isinstance(source, bytes) else os.open(source, os.O_RDONLY))
        theirs.callback(os.close, attached[-1])
        return attached[-1]

    def pipe() -> tuple[int, int]:
        read, write = os.pipe()
        ours.callback(os.close, read)
        theirs.callback(os.close, write)
        return read, write

    wrapped = sandbox.wrap(job, attach)
    errors, stderr = pipe()
    child: Child
    if job.tty:
        from agentteam.execution.console import Terminal

        child = terminal = Terminal(wrapped, control, stderr, attached)
        output = terminal.output
        if job.on_terminal:
            job.on_terminal(output)
            return child, {"stderr": errors}
    else:
        output, stdout = pipe()
        child = subprocess.Popen(
            wrapped.argv,
            env=wrapped.env,
            stdin=control,
            stdout=stdout,
            stderr=stderr,
            pass_fds=attached,
            cwd="/",
            start_new_session=True,  # away from the user's terminal, and from its Ctrl-C
        )
    return child, {"stdout": output, "stderr": errors}


def _unnamed_file(data: bytes) -> int:
    """Put the data in a file. Unlike a pipe, a file is complete from the start, which some CLIs need."""
    with open(os.memfd_create("input"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        return os.dup(file.fileno())
