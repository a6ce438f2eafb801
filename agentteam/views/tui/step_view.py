"""One step on the screen, with a tab for its transcript, for each of its files, and for its prompt."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from rich.color import Color
from rich.segment import Segment
from rich.style import Style
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from agentteam import agents, inputs
from agentteam.agents.contract import RESULT_FILE
from agentteam.agents.events import Event
from agentteam.core.errors import Rejected
from agentteam.core.model import is_image
from agentteam.core.text import decode, one_line
from agentteam.execution.attempt import PROMPT_FILE, STDERR_FILE, SYSTEM_FILE, TRANSCRIPT_FILE
from agentteam.execution.local import SECRET_NAME
from agentteam.inputs.files import images
from agentteam.inputs.files.trees import fetch
from agentteam.runs.document import stored_files
from agentteam.store.records import StepRecord
from agentteam.views import markdown
from agentteam.views.terminal import is_markdown
from agentteam.views.tui.lines import (
    ACCENT,
    BAD,
    FAINT,
    GOOD,
    WARN,
    Line,
    Paragraph,
    fit,
    length,
    part,
    rule,
    split,
    spread,
    wrap,
)
from agentteam.views.tui.overview import StepTable
from agentteam.views.tui.snapshot import RunSnapshot, Throttle, work_folder

MAX_BYTES = 4_000_000  # the most that is read of a text file, or of a transcript's end
BRIEF_BYTES, BRIEF_LINES = 100_000, 500  # for a preview
MAX_PARAGRAPHS = 20_000
MAX_MARKDOWN = 50_000  # characters; laying out more would make the screen stall
_LOOKS = {
    "text": Paragraph(""),
    "message": Paragraph("", "", "● ", "", "  "),
    "reasoning": Paragraph("", f"italic {FAINT}", "○ ", FAINT, "  "),
    "tool_call": Paragraph("", ACCENT, "→ ", ACCENT, "  "),
    "tool_output": Paragraph("", FAINT, "  │ ", FAINT, "  │ "),
    "tool_error": Paragraph("", BAD, "  │ ", BAD, "  │ "),
    "error": Paragraph("", BAD, "  │ ", BAD, "  │ "),
}
_PATCH_STYLES = {"+": GOOD, "-": BAD, "@": ACCENT, "d": "bold"}


class ScreenDocument:
    """Paragraphs that may grow in number, and their lines at some width. Each is wrapped only once."""

    def __init__(self, *, following: bool = False) -> None:
        self.paragraphs: list[Paragraph] = []
        self.following = following  # whether the view stays at the end as the text grows
        self.cut = False  # whether its start has been dropped
        self.dropped_lines = 0
        self._wrapped: dict[Paragraph, list[Line]] = {}
        self._lines: list[Line] = []
        self._source: tuple[int, list[Paragraph]] = (0, [])

    def update(self) -> None:
        """Catch up with the source."""

    def extend(self, paragraphs: Iterable[Paragraph]) -> None:
        self.paragraphs += paragraphs
        if (excess := len(self.paragraphs) - MAX_PARAGRAPHS) > 0:
            self.dropped_lines += sum(len(self._wrapped.get(each, ())) for each in self.paragraphs[:excess])
            del self.paragraphs[:excess]
            self.cut = True

    def lines(self, width: int, height: int) -> list[Line]:
        """Return all lines at this width. Only a picture is also fitted to the height."""
        if self._source != (width, self.paragraphs):
            known = self._wrapped if width == self._source[0] else {}
            self._wrapped = {each: known.get(each) or wrap(each, width) for each in self.paragraphs}
            self._lines = [line for each in self.paragraphs for line in self._wrapped[each]]
            self._source = width, self.paragraphs.copy()
        return self._lines

    def tail(self, width: int, height: int) -> list[Line]:
        """The last lines, without the cost of wrapping the others."""
        return [line for each in self.paragraphs[-height:] for line in wrap(each, width)][-height:] if height else []


class Note(ScreenDocument):
    def __init__(self, text: str) -> None:
        super().__init__()
        self.extend(map(Paragraph, islice(split(text), MAX_PARAGRAPHS)))


class Output(ScreenDocument):
    """A transcript that may still be growing. Its secrets were masked when it was written."""

    def __init__(self, path: Path, *, narrated: bool, brief: bool = False) -> None:
        super().__init__(following=True)
        self._path, self._narrated, self._brief = path, narrated, brief
        self._reach, self._most_lines = (BRIEF_BYTES, BRIEF_LINES) if brief else (MAX_BYTES, MAX_PARAGRAPHS)
        self._read, self._rest = 0, b""
        self._shown_rest, self._last = False, Event("text", "")
        self._throttle = Throttle(0.2, 0.02)

    def update(self) -> None:
        with contextlib.suppress(OSError):  # it appears with the first output
            if self._throttle.due and (size := self._path.stat().st_size) > self._read:
                with self._throttle.measure(), self._path.open("rb") as file:
                    start = file.seek(max(self._read, size - self._reach))
                    self._take(file.read(size - start), skipped=start > self._read)
                    self._read = size

    def _take(self, data: bytes, *, skipped: bool) -> None:
        if self._shown_rest:
            self.paragraphs.pop()
        *lines, rest = (data if skipped else self._rest + data).rsplit(b"\n", self._most_lines + 1)
        if skipped or len(lines) > self._most_lines:
            del lines[:1]
            self.extend([Paragraph("… (some is left out here)", FAINT)])
            self.cut = True
        for line in lines:
            text = line.decode(errors="replace").removesuffix("\r")
            for event in agents.parse(text) if self._narrated else [Event("text", text)]:
                self._tell(event)
        # An unfinished line is shown for now, unless it may be the first half of a JSON event.
        self._rest = rest[-self._reach :]
        self._shown_rest = bool(rest) and not (self._narrated and rest.startswith(b'{"type"'))
        if self._shown_rest:
            self.extend([Paragraph(rest[-20_000:].decode(errors="replace"))])

    def _tell(self, event: Event) -> None:
        look, text = _LOOKS[event.kind], event.text
        lead, before, self._last = look.lead, self._last, event
        if event.kind == "tool_call" and event == before:  # an update on a call that is already shown
            return
        if event.partial and before.partial and event.kind == before.kind:
            last = self.paragraphs.pop()
            text, lead = last.text + text, last.lead
        elif event.kind in ("message", "reasoning", "tool_call") and self.paragraphs and not self._brief:
            self.extend([Paragraph("")])
        for line in split(text if event.partial else text.rstrip("\n")):
            self.extend([look._replace(text=line, lead=lead)])
            lead = look.margin


class File(ScreenDocument):
    """A file in `folder`. Links that lead outside it, pipes and devices are refused, as when results are collected."""

    def __init__(self, folder: Path, name: str, *, live: bool, colourful: bool, as_written: bool = False) -> None:
        super().__init__()
        self._is_markdown = is_markdown(name) and not as_written
        self._markdown = ""  # its text, if that is to be laid out
        self._folder, self._name, self._live, self._colourful = folder, name, live, colourful
        self._is_image = is_image(name)
        self._data: bytes | None = None
        self._drawn: tuple[tuple[int, int], list[Line]] | None = None  # the size that was asked for, and the lines
        self._throttle = Throttle(1, 0.02)

    def update(self) -> None:
        if not self._throttle.due or (self.paragraphs and not self._live):
            return
        with self._throttle.measure():
            try:
                data = fetch(self._folder, self._name, images.MAX_BYTES if self._is_image else MAX_BYTES)
            except Rejected as error:
                self._data, self._markdown = None, ""
                self.paragraphs = [Paragraph(str(error).partition(". ")[0].rstrip(".") + ".", WARN)]
                return
            if data != self._data:
                self._data, self._drawn, self._markdown = data, None, ""
                self.paragraphs = list(self._paragraphs(data))

    def lines(self, width: int, height: int) -> list[Line]:
        picture = self._data if self._is_image and self._colourful and height > 1 else None
        if not (picture or self._markdown):
            return super().lines(width, height)
        if self._drawn is None or self._drawn[0] != (width, height):
            lines = _draw(picture, width, height) if picture else markdown.to_lines(self._markdown, width)
            self._drawn = (width, height), lines
        return self._drawn[1]

    def _paragraphs(self, data: bytes) -> Iterator[Paragraph]:
        # Unlike what is stored, a live file hasn't had its secrets masked.
        secrets = [value for name, value in os.environ.items() if self._live and SECRET_NAME.search(name)]
        try:
            text = "\0" if self._is_image else decode(inputs.mask(data, secrets))
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            yield Paragraph(f"{len(data):,} bytes that aren't text, in {self._folder / self._name}", FAINT)
            return
        if self._is_markdown and len(text) <= MAX_MARKDOWN:
            self._markdown = text
        lines, is_patch = split(text.rstrip("\n")), self._name.endswith((".patch", ".diff"))
        for line in islice(lines, MAX_PARAGRAPHS):
            yield Paragraph(line, _PATCH_STYLES.get(line[:1], "") if is_patch else "")
        if next(lines, None) is not None:
            yield Paragraph(f"… (the rest is in {self._folder / self._name})", FAINT)


def _draw(data: bytes, width: int, height: int) -> list[Line]:
    """Draw the image with coloured half blocks, two pixels to a cell."""
    try:
        small = images.decode(data)
    except images.Unusable:
        return [[part("This is no image that can be shown.", WARN)]]
    caption = [part(f"{small.width} x {small.height} pixels", FAINT)]
    small.thumbnail((width, 2 * (height - 1)))
    pixels = images.flatten(small).tobytes()

    def colour(x: int, y: int) -> Color | None:
        start = 3 * (y * small.width + x)
        return Color.from_rgb(*pixels[start : start + 3]) if y < small.height else None

    rows = [
        [Segment("▀", Style.from_color(colour(x, y), colour(x, y + 1))) for x in range(small.width)]
        for y in range(0, small.height, 2)
    ]
    return [*rows, caption]


Tab = tuple[bool, str]  # whether it is one of the step's files, which may have any name, and its name
TRANSCRIPT: Tab = (False, "transcript")
_REMOTE = "This file is on a worker of the cluster. What the step hands back can be read when it has ended."
_NOTHING = [[part("Nothing so far.", FAINT)]]


class Pager(ScrollView, can_focus=False):
    """Scrolls through a document. Reaching the end follows it."""

    def __init__(self) -> None:
        super().__init__()
        self._document = ScreenDocument()
        self._lines: Sequence[Line] = ()
        self._dropped_lines = 0

    def show(self, document: ScreenDocument, width: int, height: int) -> None:
        top = self.scroll_y - (document.dropped_lines - self._dropped_lines) if document is self._document else 0
        self._document, self._dropped_lines = document, document.dropped_lines
        lines = document.lines(width, height) or _NOTHING
        if lines is not self._lines:
            self._lines = lines
            self.refresh()
        self.virtual_size = Size(width, len(lines))
        self.scroll_to(y=self.max_scroll_y if document.following else top, animate=False, immediate=True, force=True)

    def press(self, key: str) -> None:
        page, everything = max(self.size.height - 1, 1), len(self._lines)
        if lines := distance(key, page, everything):
            self.scroll_relative(y=lines, animate=False, immediate=True, force=True)
            self._document.following = self.is_vertical_scroll_end

    @property
    def position(self) -> str:
        if not self.max_scroll_y:
            return ""
        if self.is_vertical_scroll_end:
            return "end"
        return f"{self.scroll_y / len(self._lines):.0%}" if self.scroll_y else "top"

    def render_line(self, y: int) -> Strip:
        index = self.scroll_offset.y + y
        return Strip(fit(self._lines[index] if index < len(self._lines) else [], self.size.width))


def distance(key: str, page: int, everything: int) -> int:
    """How many lines down a key moves."""
    return {"down": 1, "pagedown": page, "end": everything, "up": -1, "pageup": -page, "home": -everything}.get(key, 0)


class StepView:
    """Chooses what the pager shows, and draws the heading above it."""

    def __init__(self, snapshot: RunSnapshot, table: StepTable, pager: Pager, step_id: str, *, colourful: bool) -> None:
        self.step_id = step_id
        self._snapshot, self._table, self._colourful = snapshot, table, colourful
        self._pager, self._tab = pager, TRANSCRIPT
        self._opened: tuple[object, ScreenDocument] | None = None

    @property
    def step(self) -> StepRecord:
        return self._snapshot.step(self.step_id)

    def press(self, key: str) -> None:
        tabs = list(self._tabs())
        place = tabs.index(self._tab) if self._tab in tabs else 0
        if key in ("right", "tab", "left", "shift+tab"):
            self._tab = tabs[(place + (1 if key in ("right", "tab") else -1)) % len(tabs)]
        elif key == "f":
            self._tab = next((tab for tab in [*tabs[place + 1 :], *tabs] if tab[0]), self._tab)
        else:
            self._pager.press(key)

    def show(self, width: int, height: int) -> list[Line]:
        """Bring the pager up to date, and return the heading. The two share `height`."""
        step, table, tabs = self.step, self._table, self._tabs()
        if self._tab not in tabs:
            self._tab = next(iter(tabs))
        source = (self._tab, step.folder, self._tab[0] and step.scratch)
        if self._opened is None or self._opened[0] != source:
            self._opened = source, tabs[self._tab]()
        document = self._opened[1]
        document.update()
        top = [spread([*table.sign(step), part(" "), *table.caption(step)], table.time_and_cost(step), width)]
        if step.failure and step.status != "running":
            top += wrap(Paragraph(one_line(step.failure.message, 2000), BAD, "  ", "", "  "), width)[: height // 5]
        else:
            top.append([part("  "), *table.doing(step)])
        top = top[: height // 3]
        self._pager.show(document, width, height - len(top) - 1)
        where = "following" if document.following and step.status == "running" else self._pager.position
        if where == "top" and document.cut and len(top) > 1:
            folder = self._snapshot.run.folder / step.folder
            top[-1] = [part(f"  Some is left out. All of it is in {folder}", FAINT)]
        return [*top, rule(self._strip(list(tabs), width - 20), width, [part(where, FAINT)] if where else [])]

    def _tabs(self) -> dict[Tab, Callable[[], ScreenDocument]]:
        step, root = self.step, self._snapshot.run.folder
        remote = self._snapshot.record.options.scheduler
        folder, file = root / step.folder, partial(File, colourful=self._colourful)
        tabs: dict[Tab, Callable[[], ScreenDocument]] = {}
        if not step.is_decision:
            tabs[TRANSCRIPT] = partial(Output, folder / TRANSCRIPT_FILE, narrated=bool(step.agent))
        if work := work_folder(root, step):
            # Keep the tab that is open, even if the agent deletes its file or the listing overflows.
            names = {*self._table.written(step).names, *([self._tab[1]] if self._tab[0] else [])}
            for name in sorted(names):
                tabs[True, name] = partial(Note, _REMOTE) if remote else partial(file, work, name, live=True)
        for name, path in stored_files(step).items():
            tabs[True, name] = partial(file, (root / path).parent, (root / path).name, live=False)
        if step.fields:
            tabs.setdefault((True, RESULT_FILE), lambda: Note(json.dumps(step.fields, indent=2, ensure_ascii=False)))
        for label, name in (("prompt", PROMPT_FILE), ("system", SYSTEM_FILE)):
            if step.folder and os.path.exists(folder / name):
                tabs[False, label] = partial(file, folder, name, live=False, as_written=True)
        for label, name in (("stderr", STDERR_FILE), ("raw", TRANSCRIPT_FILE)):
            if step.agent and os.path.exists(folder / name):
                tabs[False, label] = partial(Output, folder / name, narrated=False)
        return tabs or {TRANSCRIPT: partial(Note, "This step left nothing to read.")}

    def _strip(self, tabs: list[Tab], width: int) -> Line:
        """Draw the row of tabs, starting as far to the left as keeps the open tab in view."""
        place = tabs.index(self._tab)
        labels = [
            part(f" {name[-40:]} ", f"bold reverse {ACCENT}" if index == place else "" if is_file else FAINT)
            for index, (is_file, name) in enumerate(tabs)
        ]
        start = place
        while start and length(labels[start - 1 : place + 1]) < width:
            start -= 1
        return [part("…", FAINT)] * bool(start) + labels[start : place + 30]
