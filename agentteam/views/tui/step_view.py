"""One step up close, with a tab for its transcript, each of its files, and its prompt."""

import json
import os
from collections.abc import Callable, Sequence
from functools import partial

from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from agentteam.agents.contract.fields import RESULT_FILE
from agentteam.core.text import one_line
from agentteam.execution.attempt import PROMPT_FILE, STDERR_FILE, SYSTEM_FILE, TRANSCRIPT_FILE
from agentteam.runs.document import stored_files
from agentteam.store.records import StepRecord
from agentteam.views.tui.documents import File, Note, Output, ScreenDocument
from agentteam.views.tui.lines import ACCENT, BAD, FAINT, Line, Paragraph, fit, length, part, rule, spread, wrap
from agentteam.views.tui.overview import StepTable
from agentteam.views.tui.snapshot import RunSnapshot
from agentteam.views.tui.watcher import work_folder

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
        """Brings the pager up to date, and returns the heading. The two share `height`."""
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
            # The one being read stays, even if the agent deletes it or the listing overflows.
            names = {*self._table.written(step).names, *([self._tab[1]] if self._tab[0] else [])}
            for name in sorted(names):
                tabs[True, name] = partial(Note, _REMOTE) if remote else partial(file, work, name, live=True)
        for name, path in stored_files(step).items():
            tabs[True, name] = partial(file, (root / path).parent, (root / path).name, live=False)
        if step.fields:
            tabs.setdefault((True, RESULT_FILE), lambda: Note(json.dumps(step.fields, indent=2, ensure_ascii=False)))
        for label, name in (("prompt", PROMPT_FILE), ("system", SYSTEM_FILE)):
            if step.folder and os.path.exists(folder / name):
                tabs[False, label] = partial(file, folder, name, live=False)
        for label, name in (("stderr", STDERR_FILE), ("raw", TRANSCRIPT_FILE)):
            if step.agent and os.path.exists(folder / name):
                tabs[False, label] = partial(Output, folder / name, narrated=False)
        return tabs or {TRANSCRIPT: partial(Note, "This step left nothing to read.")}

    def _strip(self, tabs: list[Tab], width: int) -> Line:
        """It starts as far to the left as leaves the open tab in view."""
        place = tabs.index(self._tab)
        labels = [
            part(f" {name[-40:]} ", f"bold reverse {ACCENT}" if index == place else "" if is_file else FAINT)
            for index, (is_file, name) in enumerate(tabs)
        ]
        start = place
        while start and length(labels[start - 1 : place + 1]) < width:
            start -= 1
        return [part("…", FAINT)] * bool(start) + labels[start : place + 30]
