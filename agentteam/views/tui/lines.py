"""Lines of Rich segments for the screen. Laying them out here is far cheaper than a Table, and reads no markup."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from agentteam.core.text import printable

Line = list[Segment]
MAX_CHARACTERS = 4000  # a longer line is split into several paragraphs

# Only the terminal's own sixteen colours, so that they suit a light theme as well as a dark one.
ACCENT, GOOD, BAD, WARN, FAINT = "cyan", "green", "red", "yellow", "dim"


class Paragraph(NamedTuple):
    text: str
    style: str = ""
    lead: str = ""  # printed before its first line
    lead_style: str = ""
    margin: str = ""  # printed before each of its other lines


def part(text: str, style: str = "") -> Segment:
    """Make a segment of text that can't act on the terminal. All text on the screen passes through here."""
    if not text.isprintable():
        text = printable(text).replace("\n", " ").replace("\t", " ")
    return Segment(text, Style.parse(style) if style else None)


def length(line: Line) -> int:
    return sum(cell_len(segment.text) for segment in line)


def fit(line: Line, width: int) -> Line:
    """Pad the line to exactly this width, or cut it with an ellipsis."""
    if (spare := width - length(line)) >= 0:
        return [*line, Segment(" " * spare)]
    if width < 1:
        return []
    kept = Segment.adjust_line_length(line, width - 1)
    return [*kept, Segment("…", kept[-1].style if kept else None)]


def cell(text: str, width: int, style: str = "") -> Segment:
    shown = part(text, style)
    cut = shown.text if cell_len(shown.text) <= width else set_cell_size(shown.text, width - 1) + "…"
    return Segment(set_cell_size(cut, width), shown.style)


def spread(left: Line, right: Line, width: int) -> Line:
    """Put one part at each edge. If they don't both fit, the left one is cut."""
    return [*fit(left, width - length(right) - 1), Segment(" "), *right] if right else left


def joined(pieces: Iterable[Line], gap: str = " · ") -> Line:
    line: Line = []
    for piece in filter(None, pieces):
        line += [part(gap, FAINT), *piece] if line else piece
    return line


def rule(title: Line, width: int, end: Line | None = None) -> Line:
    right = [part(" "), *end, part(" ──", FAINT)] if end else []
    left = [part("── ", FAINT), *title, part(" ")] if title else []
    spare = width - length(left) - length(right)
    return [*left, part("─" * spare, FAINT), *right] if spare >= 0 else [*fit(left, width - length(right)), *right]


def bar(share: float, width: int, style: str) -> Line:
    """Draw a progress bar whose two halves also differ in shape, for terminals without colour."""
    full = int(min(max(share, 0), 1) * width)
    return [part("━" * full, style), part("─" * (width - full), FAINT)]


def split(text: str) -> Iterator[str]:
    for line in text.replace("\r\n", "\n").split("\n"):
        for start in range(0, len(line) or 1, MAX_CHARACTERS):
            yield line[start : start + MAX_CHARACTERS]


def wrap(paragraph: Paragraph, width: int) -> list[Line]:
    room = max(width - len(paragraph.lead), 2)
    rows, row, used = [], "", 0
    text = printable(paragraph.text).expandtabs(4)
    for word in [text] if cell_len(text) <= room else re.findall(r"[^ ]+ *| +", text):
        if row and used + cell_len(word.rstrip(" ")) > room:
            rows.append(row)
            row, used = "", 0
        if not row and cell_len(word.rstrip(" ")) > room:
            *whole, word = chop_cells(word, room)
            rows += whole
        row, used = row + word, used + cell_len(word)
    return [
        [part(paragraph.margin if index else paragraph.lead, paragraph.lead_style), part(it.rstrip(), paragraph.style)]
        for index, it in enumerate([*rows, row])
    ]


class Lines(Widget):
    """A block of ready-made lines, as high as they are many. Only those that have changed are painted again."""

    _lines: Sequence[Line] = ()

    def show(self, lines: Sequence[Line]) -> None:
        before, self._lines = self._lines, lines
        if len(lines) != len(before):
            self.styles.height = len(lines)
        width = self.size.width
        for row, (old, new) in enumerate(zip_longest(before, lines)):
            if old != new:
                self.refresh(Region(0, row, width, 1))

    def render_line(self, y: int) -> Strip:
        return Strip(fit(self._lines[y] if y < len(self._lines) else [], self.size.width))
