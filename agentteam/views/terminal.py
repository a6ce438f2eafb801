"""Printing and asking. The result goes to stdout, and the rest to stderr. No text can send commands to a terminal."""

import contextlib
import json
import os
import re
import sys
import textwrap
from pathlib import Path
from typing import IO
from weakref import WeakSet

from rich.console import Console
from rich.segment import SegmentLines
from rich.text import Text

from agentteam.core.text import decode, printable

REHEARSAL = "Rehearsal: a mock server answered in place of the models, so results, scores and costs mean nothing."
MAX_PRINTED_BYTES = 1_000_000
_CI_COMMAND = re.compile(r"^[^\S\n]*(?=::)|##(?:vso)?(?=\[)", re.MULTILINE)
_UNBROKEN = re.compile(r"`[^`]*`|(?<=: )agentteam .*|(?<= )/(?:(?![,.] ).)*$")  # a command, or a path that ends a line
_RULER = re.compile(r"([=_!])\1{9,}")  # as test runners print around a heading
_labelled: WeakSet[IO[str]] = WeakSet()


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(message: str, style: str = "") -> None:
    """Print prose on stderr. A terminal would break a long line in mid-word, so break it between words first."""
    say_as_is(wrapped(message, sys.stderr), style)


def say_as_is(message: str, style: str = "") -> None:
    """Print text on stderr with its own line breaks."""
    message = without_commands(printable(message))
    if style and sys.stderr.isatty():
        console(stderr=True).print(Text(message, style), soft_wrap=True)
    else:
        print(message, file=sys.stderr, flush=True)


def wrapped(text: str, stream: IO[str], hang: int = 2) -> str:
    """Wrap each line with a hanging indent, if the stream is a terminal. Paths and commands stay whole, for copying."""
    if not stream.isatty():
        return text
    wrapper = textwrap.TextWrapper(console().width, break_long_words=False, break_on_hyphens=False)
    lines = []
    for line in printable(text).split("\n"):
        if len(line) > wrapper.width:
            line = _RULER.sub(r"\1\1\1", line)
        wrapper.subsequent_indent = " " * min(len(line) - len(line.lstrip()) + hang, 20)
        lines.append(wrapper.fill(_UNBROKEN.sub(lambda found: found[0].replace(" ", "\0"), line)))
    return "\n".join(lines).replace("\0", " ")


def without_commands(text: str) -> str:
    """Defuse what CI runners would obey: `::` at the start of a line, and `##[` or `##vso[` anywhere in one."""
    return _CI_COMMAND.sub(r"\g<0>\\", text)


def label_rehearsal(stream: IO[str]) -> None:
    """Print the rehearsal notice, unless that terminal, pipe or file has received it already."""
    if any(_same_place(stream, other) for other in _labelled):
        return
    _labelled.add(stream)
    if stream is sys.stderr:
        say(REHEARSAL, "yellow")
    else:
        print(wrapped(REHEARSAL, stream), file=stream, flush=True)


def _same_place(first: IO[str], second: IO[str]) -> bool:
    with contextlib.suppress(OSError, ValueError):  # it is closed, or in memory
        return os.path.sameopenfile(first.fileno(), second.fileno())
    return first is second


def emit(text: str) -> None:
    """Print part of the result on stdout."""
    print(printable(text).rstrip("\n"), flush=True)


def emit_json(document: object) -> None:
    print(json.dumps(document, indent=1))


def emit_markdown(text: str) -> None:
    """Print part of the result on stdout: laid out at a terminal, and otherwise as it is."""
    if not print_markdown(text, stderr=False):
        emit(text)


def print_markdown(text: str, *, stderr: bool) -> bool:
    """Lay the text out, if the stream is a terminal. Return whether it was printed."""
    if not (sys.stderr if stderr else sys.stdout).isatty():
        return False
    from agentteam.views import markdown

    if len(text) > markdown.MAX_CHARACTERS:
        return False
    out = console(stderr=stderr)
    out.print(SegmentLines(markdown.to_lines(text, out.width), new_lines=True), end="", crop=False)
    return True


def is_markdown(name: str) -> bool:
    return name.lower().endswith((".md", ".markdown"))


def text_of(path: Path) -> str | None:
    """Return the file's text, or None if it is not text or is too long to print."""
    if not path.is_file() or path.stat().st_size > MAX_PRINTED_BYTES:
        return None
    try:
        text = decode(path.read_bytes())
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text


def user_can_type() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def read_line(prompt: str) -> str:
    """Show the prompt on stderr, and return what the user types. Raises EOFError at the end of input."""
    print(printable(prompt), end="", file=sys.stderr, flush=True)
    if not (line := sys.stdin.buffer.readline()):
        raise EOFError
    return os.fsdecode(line).strip()


def confirm(question: str) -> bool:
    """Ask a question to which anything but a yes means no."""
    with contextlib.suppress(EOFError):
        return read_line(f"{question} [y/N] ").lower() in ("y", "yes")
    return False
