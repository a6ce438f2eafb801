"""The standard streams. They are made safe to write to, since a paid run must not end because one is closed or full."""

import io
import os
import sys
from typing import TYPE_CHECKING, TextIO

from agentteam.core.errors import UsageError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class _Output(io.FileIO):
    """Drops what can't be written, and remembers why."""

    error: OSError | None = None

    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.error = self.error or error
            return memoryview(data).nbytes


def prepare() -> None:
    if sys.getfilesystemencoding() == "ascii":  # as under LC_ALL=C, where Python can't open a file named `é`
        os.execve(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
    # Fill any closed standard descriptor, or the next file to be opened would get it, and that might be the store.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if sys.stdout is sys.__stdout__:
        sys.stdout = _wrapped(1, sys.stdout)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _wrapped(2, sys.stderr)


def lost_result() -> str | None:
    """Return why some output didn't reach stdout, or None. A reader that stops early, like `head`, is no error."""
    sys.stdout.flush()
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    error = raw.error if isinstance(raw, _Output) else None
    return None if error is None or isinstance(error, BrokenPipeError) else error.strerror


def _wrapped(descriptor: int, old: TextIO | None) -> TextIO:
    output = io.BufferedWriter(_Output(descriptor, "w", closefd=False))
    by_line = descriptor == 2 or output.isatty() or getattr(old, "write_through", False)
    # An agent's text may hold characters that the terminal's encoding lacks.
    return io.TextIOWrapper(output, old.encoding if old else "utf-8", "replace", line_buffering=by_line)


def print_json(document: object) -> None:
    import json

    print(json.dumps(document, indent=1))


def read_text(fix: str = "Attach it with --file.") -> str:
    """Read all of stdin. `fix` tells the user what to do if that is too long, or is not text."""
    from agentteam.core.text import decode
    from agentteam.runs.ask.question import MAX_PROMPT

    data = sys.stdin.buffer.read(4 * MAX_PROMPT + 1) if sys.stdin else b""
    if len(data) > 4 * MAX_PROMPT:
        raise UsageError(f"The text on stdin is over {MAX_PROMPT:,} characters long. {fix}")
    try:
        if "\0" not in (text := decode(data)):
            return text.strip("\n")
    except UnicodeDecodeError:
        pass
    raise UsageError(f"What came on stdin is not text. {fix}")
