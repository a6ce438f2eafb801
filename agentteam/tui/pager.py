"""Scrolling through text that may be long and growing. Only what is in view is ever wrapped."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from rich.cells import cell_len, chop_cells

from agentteam.text import printable
from agentteam.tui.lines import Line, part

MAX_PARAGRAPHS = 20_000
MAX_CHARACTERS = 4000  # in one paragraph; a longer line becomes several
Place = tuple[int, int]  # a paragraph, and a line of it


class Paragraph(NamedTuple):
    text: str
    style: str = ""
    lead: str = ""  # in the margin of its first line
    lead_style: str = ""
    margin: str = ""  # in the margin of the others


def split(text: str) -> Iterator[str]:
    for line in text.replace("\r\n", "\n").split("\n"):
        for start in range(0, len(line) or 1, MAX_CHARACTERS):
            yield line[start : start + MAX_CHARACTERS]


def wrap(paragraph: Paragraph, width: int) -> list[Line]:
    room = max(width - len(paragraph.lead), 2)
    rows, row, used = [], "", 0
    for word in re.findall(r"[^ ]+ *| +", printable(paragraph.text).expandtabs(4)):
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


class Pager:
    def __init__(self, *, following: bool = False) -> None:
        self.paragraphs: list[Paragraph] = []
        self.following = following
        self.cut = False  # its start has been let go
        self._top: Place = (0, 0)
        self._width, self._height = 80, 1

    def update(self) -> None:
        """Catch up with the source."""

    def extend(self, paragraphs: Iterable[Paragraph]) -> None:
        self.paragraphs += paragraphs
        if (excess := len(self.paragraphs) - MAX_PARAGRAPHS) > 0:
            del self.paragraphs[:excess]
            self._top, self.cut = max((self._top[0] - excess, self._top[1]), (0, 0)), True

    def page(self, width: int, height: int) -> list[Line]:
        self._width, self._height = width, max(height, 1)
        self._top = self._last_top() if self.following else min(self._top, self._last_top())
        return [line for _, line in islice(self._from(self._top), max(height, 0))]

    def position(self) -> str:
        if self._top >= self._last_top():
            return "end" if self._top > (0, 0) else ""
        return f"{self._top[0] / len(self.paragraphs):.0%}" if self._top > (0, 0) else "top"

    def move(self, key: str) -> None:
        """Reaching the end follows it."""
        leap, last = max(self._height - 1, 1), self._last_top()
        top = last if self.following else self._top
        if key in ("home", "end"):
            top = last if key == "end" else (0, 0)
        elif key in ("up", "pageup"):
            top = self._back(top, 1 if key == "up" else leap)
        elif key in ("down", "pagedown"):
            top = next((place for place, _ in islice(self._from(top), 1 if key == "down" else leap, None)), last)
        self._top, self.following = min(top, last), top >= last

    def _from(self, top: Place) -> Iterator[tuple[Place, Line]]:
        for index in range(top[0], len(self.paragraphs)):
            for number, line in enumerate(wrap(self.paragraphs[index], self._width)):
                if (index, number) >= top:
                    yield (index, number), line

    def _back(self, place: Place, lines: int) -> Place:
        index, number = place[0], place[1] - lines
        while number < 0 < index:
            index -= 1
            number += len(wrap(self.paragraphs[index], self._width))
        return index, max(number, 0)

    def _last_top(self) -> Place:
        return self._back((len(self.paragraphs), 0), self._height)
