"""A process whose stdout is a terminal.

Its prompt still comes from a file: typed into a terminal, a long line is cut and control characters act.
"""

import os
import termios
from collections.abc import Sequence
from typing import Any

import pexpect

from agentteam.execution.backends.base import Wrapped

SIZE = (50, 200)  # rows and columns


class _Spawn(pexpect.spawn):  # type: ignore[type-arg]
    def __init__(self, argv: Sequence[str], attached: Sequence[int], **options: Any) -> None:
        self._attached = attached
        super().__init__(argv[0], list(argv[1:]), **options)

    def _spawnpty(self, args: Any, **options: Any) -> Any:
        process = super()._spawnpty(args, pass_fds=self._attached, **options)  # type: ignore[misc]
        process.delayafterclose = 0  # it would block the loop
        return process


class Terminal:
    def __init__(self, wrapped: Wrapped, stdin: int, stderr: int, attached: Sequence[int]) -> None:
        def prepare() -> None:
            modes = termios.tcgetattr(1)
            modes[1] &= ~termios.OPOST  # or each LF would arrive as CRLF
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
