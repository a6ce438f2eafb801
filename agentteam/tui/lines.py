"""Lines of Rich segments. Laying them out by hand costs a fraction of a Table, and never reads markup."""

from collections.abc import Iterable

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style

from agentteam.text import printable

Line = list[Segment]

# Only the terminal's own sixteen colours, so that they suit a light theme as well as a dark one.
ACCENT, GOOD, BAD, WARN, FAINT = "cyan", "green", "red", "yellow", "dim"


def part(text: str, style: str = "") -> Segment:
    """All text comes through here, so none of it can act on the terminal."""
    if not text.isprintable():
        text = printable(text).replace("\n", " ").replace("\t", " ")
    return Segment(text, Style.parse(style) if style else None)


def length(line: Line) -> int:
    return sum(cell_len(segment.text) for segment in line)


def fit(line: Line, width: int) -> Line:
    """Exactly this wide: padded, or cut with an ellipsis."""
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
    """One at each edge. The left one gives way."""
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
    """The two halves differ in shape as well, for a terminal without colour."""
    full = int(min(max(share, 0), 1) * width)
    return [part("━" * full, style), part("─" * (width - full), FAINT)]
