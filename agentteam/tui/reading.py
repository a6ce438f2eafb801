"""One step up close, with a tab for its transcript, each of its files, and its prompt."""

import json
import os
from collections.abc import Callable
from functools import partial

from agentteam.contract.fields import RESULT_FILE
from agentteam.executors.attempt import PROMPT_FILE, STDERR_FILE, SYSTEM_FILE, TRANSCRIPT_FILE
from agentteam.runs.document import stored_files
from agentteam.store.records import StepRecord
from agentteam.text import one_line
from agentteam.tui.documents import File, Note, Output
from agentteam.tui.folders import work_folder
from agentteam.tui.glance import Glance
from agentteam.tui.lines import ACCENT, BAD, FAINT, Line, length, part, rule, spread
from agentteam.tui.pager import Pager, Paragraph, wrap
from agentteam.tui.roster import Roster

Tab = tuple[bool, str]  # whether it is one of the step's files, which may have any name, and its name
TRANSCRIPT: Tab = (False, "transcript")
_REMOTE = "This file is on a worker of the cluster. What the step hands back can be read when it has ended."


class Reading:
    def __init__(self, glance: Glance, roster: Roster, step_id: str, *, colourful: bool) -> None:
        self.step_id = step_id
        self._glance, self._roster, self._colourful = glance, roster, colourful
        self._tab = TRANSCRIPT
        self._opened: tuple[object, Pager] | None = None

    @property
    def step(self) -> StepRecord:
        return self._glance.step(self.step_id)

    def press(self, key: str) -> None:
        tabs = list(self._tabs())
        place = tabs.index(self._tab) if self._tab in tabs else 0
        if key in ("right", "tab", "left", "backtab"):
            self._tab = tabs[(place + (1 if key in ("right", "tab") else -1)) % len(tabs)]
        elif key == "f":
            self._tab = next((tab for tab in [*tabs[place + 1 :], *tabs] if tab[0]), self._tab)
        elif self._opened:
            self._opened[1].move(key)

    def lines(self, width: int, height: int) -> list[Line]:
        step, roster, tabs = self.step, self._roster, self._tabs()
        if self._tab not in tabs:
            self._tab = next(iter(tabs))
        source = (self._tab, step.folder, self._tab[0] and step.scratch)
        if self._opened is None or self._opened[0] != source:
            self._opened = source, tabs[self._tab]()
        pager = self._opened[1]
        pager.update()
        top = [spread([*roster.sign(step), part(" "), *roster.caption(step)], roster.outlay(step), width)]
        if step.failure and step.status != "running":
            top += wrap(Paragraph(one_line(step.failure.message, 2000), BAD, "  ", "", "  "), width)[: height // 5]
        else:
            top.append([part("  "), *roster.doing(step)])
        top = top[: height // 3]
        page = pager.page(width, height - len(top) - 1) or [[part("Nothing so far.", FAINT)]]
        where = "following" if pager.following and step.status == "running" else pager.position()
        if where == "top" and pager.cut:
            page[0] = [part(f"… (all of it is in {self._glance.run.folder / step.folder})", FAINT)]
        return [*top, rule(self._strip(list(tabs), width - 20), width, [part(where, FAINT)] if where else []), *page]

    def _tabs(self) -> dict[Tab, Callable[[], Pager]]:
        step, root = self.step, self._glance.run.folder
        remote = self._glance.record.options.scheduler
        folder, file = root / step.folder, partial(File, colourful=self._colourful)
        tabs: dict[Tab, Callable[[], Pager]] = {}
        if step.verb != "tally":
            tabs[TRANSCRIPT] = partial(Output, folder / TRANSCRIPT_FILE, narrated=step.verb == "ask")
        if work := work_folder(root, step):
            # The one being read stays, even if the agent deletes it or the listing overflows.
            names = {*self._roster.written(step).names, *([self._tab[1]] if self._tab[0] else [])}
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
            if step.verb == "ask" and os.path.exists(folder / name):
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
