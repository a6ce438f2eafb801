"""A program in a real terminal, and what a person would see there."""

import contextlib
import os
import termios
import time

import pexpect
import pyte

ENTER, LEAVE = b"\x1b[?1049h", b"\x1b[?1049l"
DOWN, HOME, END = "\x1b[B", "\x1b[H", "\x1b[F"


class Terminal:
    def __init__(self, argv, cwd, size=(80, 24), **env):
        self.screen, self.raw = pyte.Screen(*size), b""
        self._stream = pyte.ByteStream(self.screen)
        env = {**os.environ, "TERM": "xterm-256color", **env}
        self.child = pexpect.spawn(argv[0], argv[1:], cwd=cwd, env=env, dimensions=size[::-1], use_poll=True)
        self.child.delaybeforesend = None
        self.send = self.child.send
        self._usual_modes = termios.tcgetattr(self.child.child_fd)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.close(force=True)

    @property
    def text(self):
        return "\n".join(self.screen.display)

    @property
    def has_usual_modes(self):
        return termios.tcgetattr(self.child.child_fd) == self._usual_modes

    @property
    def restored(self):
        """The modes are as they were, the cursor shows, and the alternate screen has been left."""
        return self.has_usual_modes and not self.screen.cursor.hidden and self.raw.rfind(LEAVE) > self.raw.rfind(ENTER)

    @property
    def afterwards(self):
        """What was printed once the screen had gone."""
        return self.raw.rpartition(LEAVE)[2].decode()

    def read(self):
        """Until a pause. Says whether there may be more."""
        with contextlib.suppress(pexpect.TIMEOUT):
            for _ in range(100):
                try:
                    data = self.child.read_nonblocking(100_000, timeout=0.05)
                except pexpect.EOF:
                    return False
                self.raw += data
                self._stream.feed(data)
        return True

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            alive = self.read()
            assert (alive and time.monotonic() < deadline) or condition(), f"it never happened:\n{self.text}"

    def see(self, *texts):
        self.until(lambda: all(text in self.text for text in texts))

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        self.child.setwinsize(rows, columns)

    def exit_code(self):
        self.until(lambda: not self.read())
        return self.child.wait()
