"""Make docs/screen.svg: rehearse hle.yaml on the real CLIs in a real terminal, and keep the busiest frame."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from html import escape
from itertools import groupby
from pathlib import Path

import pexpect
import pyte
from pyte.screens import Char

COLUMNS, ROWS = 132, 32
COMMAND = ["run", "hle.yaml", "--rehearse", "--repeats", "2", "--budget", "2", "--seed", "3"]
WIDTH, HEIGHT, MARGIN = 8.4, 19, 14  # of a cell, and around the picture
PAPER, INK = "#15181e", "#d9dee7"
COLOURS = {"default": INK, "red": "#f2777a", "green": "#8fd18a", "brown": "#ecc674", "blue": "#7db2f5"}
COLOURS |= {"magenta": "#d29bf0", "cyan": "#62d0dc"}
Frame = list[list[Char]]


def frames(home: str) -> Iterator[Frame]:
    screen = pyte.Screen(COLUMNS, ROWS)
    stream = pyte.ByteStream(screen)
    env = {"PATH": os.environ["PATH"], "HOME": home, "LANG": "C.UTF-8", "TERM": "xterm-256color"}
    child = pexpect.spawn(sys.executable, ["-m", "agentteam", *COMMAND], cwd=home, env=env, dimensions=(ROWS, COLUMNS))
    while True:
        output = b""
        try:
            with contextlib.suppress(pexpect.TIMEOUT):
                while True:  # until a pause, so that no frame is caught half drawn
                    output += child.read_nonblocking(100_000, timeout=0.1)
        except pexpect.EOF:
            return
        # pyte doesn't know faint text, so it is carried as blinking text.
        stream.feed(re.sub(rb"(\x1b\[(?:1;)?)2((?:;\d+)*m)", rb"\g<1>5\2", output))
        yield [[screen.buffer[y][x] for x in range(COLUMNS)] for y in range(ROWS)]


def text_of(frame: Frame) -> str:
    return "\n".join("".join(char.data for char in line) for line in frame)


def interest(frame: Frame) -> tuple[bool, int]:
    """Scores, all three vendors, agents that are doing something, and a transcript."""
    text = text_of(frame)
    at_work = [line for line in text.splitlines() if re.match(r"...[⠀-⣿]", line)]
    vendors = sum(any(name in line for line in at_work) for name in ("claude", "codex", "gemini"))
    busy = sum("starting" not in line for line in at_work)
    transcript = len(re.findall(r"(?m)^ +[→●│] ", text))
    return "% of" in text, 4 * vendors + 2 * busy + 2 * text.count("% of") + 2 * transcript


def svg(frame: Frame) -> str:
    shapes = []
    for y, line in enumerate(frame):
        x = 0
        # A symbol may come from another font with another width, so each is placed on its own.
        for _, group in groupby(line, lambda char: (char[1:], char.data.isascii() or char.data)):
            chars = list(group)
            shapes += _shapes("".join(char.data for char in chars), chars[0], MARGIN + x * WIDTH, MARGIN + y * HEIGHT)
            x += len(chars)
    width, height = round(2 * MARGIN + len(frame[0]) * WIDTH), 2 * MARGIN + len(frame) * HEIGHT
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" font-size="14" '
        'font-family="ui-monospace, Menlo, Consolas, DejaVu Sans Mono, monospace">\n'
        "<title>agentteam's screen during a rehearsal</title>\n"
        f'<rect width="100%" height="100%" rx="10" fill="{PAPER}"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def _shapes(text: str, look: Char, x: float, y: float) -> Iterator[str]:
    colour, faint = COLOURS.get(look.fg, f"#{look.fg}"), ' opacity=".55"' * look.blink

    def box(top: float, height: float) -> str:
        return f'<rect x="{x:.1f}" y="{top}" width="{len(text) * WIDTH:.1f}" height="{height}" fill="{colour}"{faint}/>'

    if thickness := {"─": 1, "━": 4}.get(text[0]):
        yield box(y + (HEIGHT - thickness) / 2, thickness)
        return
    if look.reverse:
        yield box(y, HEIGHT)
    font = ' font-weight="bold"' * look.bold + ' font-style="italic"' * look.italics
    for words in re.finditer(r"\S+( \S+)*", text):
        yield (
            f'<text x="{x + words.start() * WIDTH:.1f}" y="{y + 14}" textLength="{len(words[0]) * WIDTH:.1f}" '
            f'fill="{PAPER if look.reverse else colour}"{font}{faint}>{escape(words[0])}</text>'
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        best = max((frame for frame in frames(folder) if folder not in text_of(frame)), key=interest)
    if not interest(best)[0]:
        sys.exit(f"The rehearsal never showed a score. Are the three CLIs installed?\n{text_of(best).strip()}")
    Path(__file__).with_name("screen.svg").write_text(svg(best), encoding="utf-8")
    print(text_of(best))
