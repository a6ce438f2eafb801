"""The screen as a whole: what each key does, and what goes where."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from agentteam.executors.attempt import TRANSCRIPT_FILE
from agentteam.store import RunReader
from agentteam.store.records import StepRecord
from agentteam.tui import header
from agentteam.tui.documents import Output
from agentteam.tui.folders import Scout, work_folder
from agentteam.tui.glance import Glance
from agentteam.tui.lines import ACCENT, BAD, FAINT, WARN, Line, fit, joined, length, part, rule
from agentteam.tui.pager import Paragraph, wrap
from agentteam.tui.reading import Reading
from agentteam.tui.roster import Roster

_ALIASES = {"k": "up", "j": "down", "h": "left", "l": "right", "g": "home", "G": "end", " ": "pagedown", "b": "pageup"}


@dataclass(frozen=True)
class Confirmation:
    text: str
    on_yes: Callable[[], None]


class App:
    """`interrupt` is given in the process that carries the run out, which can't leave the screen and go on."""

    def __init__(
        self, run: RunReader, scout: Scout, *, interrupt: Callable[[], None] | None, colourful: bool = False
    ) -> None:
        self.left = False
        self.glance = Glance(run)
        self._scout, self._interrupt, self._colourful = scout, interrupt, colourful
        self._roster = Roster(self.glance, scout)
        self._chosen: str | None = None  # until a key picks one, the first row
        self._shown_as_chosen: str | None = None
        self._first, self._rows = 0, 1
        self._search, self._typing = "", False
        self._reading: Reading | None = None
        self._preview: tuple[str, Output] | None = None
        self._question: Confirmation | None = None
        self._notice = ""

    def press(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._notice = ""
            if question := self._question:
                self._question = None
                if key in ("y", "Y"):
                    question.on_yes()
            elif self._typing:
                self._type(key)
            else:
                self._command(_ALIASES.get(key, key))
            if self._question:
                return  # a question must be seen to be answered, and pasted text may well hold "sy"

    def _type(self, key: str) -> None:
        self._typing = key not in ("enter", "escape", "up", "down")
        if key == "escape":
            self._search = ""
        elif key == "backspace":
            self._search = self._search[:-1]
        elif len(key) == 1 and key.isprintable():
            self._search = (self._search + key)[:60]
        self._chosen = self._shown_as_chosen = None

    def _command(self, key: str) -> None:
        if key == "q":
            self._quit()
        elif key == "s":
            self._ask_to_stop()
        elif self._reading and key in ("escape", "backspace"):
            self._reading = None
        elif self._reading and key in ("n", "p"):
            self._move("down" if key == "n" else "up")
            self._read()
        elif self._reading:
            self._reading.press(key)
        elif key in ("enter", "right", "f"):
            self._read()
            if self._reading and key == "f":
                self._reading.press(key)
        elif key in ("/", "escape"):
            self._search, self._typing, self._chosen = "", key == "/", None
        else:
            self._move(key)

    def _move(self, key: str) -> None:
        ids = self.glance.listing(self._search)
        moves = {"up": 1, "pageup": self._rows, "home": len(ids), "down": -1, "pagedown": -self._rows, "end": -len(ids)}
        if ids and key in moves:
            self._chosen = self._shown_as_chosen = ids[min(max(self._place(ids) - moves[key], 0), len(ids) - 1)]

    def _place(self, ids: Sequence[str]) -> int:
        return ids.index(self._chosen) if self._chosen and self._chosen in ids else 0

    def _read(self) -> None:
        if step_id := self._shown_as_chosen:
            self._chosen = step_id
            self._reading = Reading(self.glance, self._roster, step_id, colourful=self._colourful)

    def _quit(self) -> None:
        def interrupt() -> None:
            self._notice = "Interrupting: ending the agents…"
            if self._interrupt:
                self._interrupt()

        if self._interrupt:
            text = "Interrupt the run, as Ctrl-C does? Steps at work are lost; finished ones are kept for `resume`."
            self._question = Confirmation(text, interrupt)
        else:
            self.left = True

    def _ask_to_stop(self) -> None:
        step_id = self._reading.step_id if self._reading else self._shown_as_chosen
        if not step_id or (step := self.glance.step(step_id)).status != "running":
            self._notice = "Only a step that is running can be stopped."
            return

        def stop() -> None:
            if self.glance.step(step.id).status != "running":
                self._notice = "It has ended by itself."
                return
            try:
                self.glance.run.request_stop(step.id)
            except OSError as error:
                self._notice = f"Can't ask the run to stop it: {error.strerror}."

        self._chosen = step.id
        text = f"Stop {step.who} in {step.phase}? The step fails, and its work so far is lost but still paid for."
        self._question = Confirmation(text, stop)

    def frame(self, width: int, height: int) -> list[Line]:
        """Exactly `height` lines, none wider than `width`."""
        margin = [part(" ")] * (width >= 60)
        inner = width - 2 * len(margin)
        bottom = self._footer(inner)[-height:] if height > 2 or self._question else []
        room = height - len(bottom)
        lines = [header.title(self.glance, inner)]
        if self._reading:
            self._want([self._reading.step])
            lines += [[]] * (room > 15)
            lines += self._reading.lines(inner, room - len(lines))
        else:
            lines += self._overview(inner, room - 1)
        lines = [*lines, *[[]] * room][:room] + bottom
        return [margin + (line if length(line) <= inner else fit(line, inner)) for line in lines]

    def _overview(self, width: int, height: int) -> list[Line]:
        airy: list[Line] = [[]] * (height >= 26)
        lines = [*airy, *header.summary(self.glance, width)][: max(height // 2, 1)]
        lines += [[]] * (height >= 18) + header.arms(self.glance, width, height // 4) + airy
        room = height - len(lines) - len(airy)
        ids = self.glance.listing(self._search)
        # The preview takes a third, and whatever the table has no use for.
        preview = max(room // 3, room - len(ids) - 2 - len(airy)) if room >= 9 and ids else 0
        table = self._table(ids, width, room - preview - len(airy))
        lines += [*table, *[[]] * room][: room - preview]
        if preview and self._shown_as_chosen:
            lines += self._peek(self.glance.step(self._shown_as_chosen), width, preview)
        return lines

    def _table(self, ids: Sequence[str], width: int, height: int) -> list[Line]:
        self._rows, place = max(height - 2, 1), self._place(ids)
        self._first = max(min(self._first, place, len(ids) - self._rows), place - self._rows + 1, 0)
        self._shown_as_chosen = ids[place] if ids else None
        steps = [self.glance.step(each) for each in ids[self._first : self._first + self._rows]]
        self._want(steps)
        hidden = len(ids) > len(steps)
        window = [part(f"{self._first + 1:,}-{self._first + len(steps):,} of {len(ids):,}", FAINT)] if hidden else []
        top = rule(self._totals(), width, window)
        if not steps:
            return [top, [part("No step fits." if self._search else "No step has started yet.", FAINT)]]
        heading, *rows = self._roster.table(steps, self._shown_as_chosen, width)
        return [top, heading][: max(height - 1, 0)] + rows

    def _totals(self) -> Line:
        kinds = {"running": ("at work", f"bold {ACCENT}"), "waiting": ("to retry", WARN), "ok": ("done", "")}
        kinds |= {"failed": ("failed", BAD), "pending": ("cut short", WARN)}
        counts = ((self.glance.total(status), *look) for status, look in kinds.items())
        search = [part(f"/{self._search}", f"bold {WARN}")] if self._search else []
        return joined([search, *([part(f"{count:,} {words}", style)] for count, words, style in counts if count)])

    def _peek(self, step: StepRecord, width: int, height: int) -> list[Line]:
        if self._preview is None or self._preview[0] != step.folder:
            path = self.glance.run.folder / step.folder / TRANSCRIPT_FILE
            self._preview = step.folder, Output(path, narrated=step.verb == "ask", brief=True)
        output = self._preview[1]
        output.update()
        notes = []
        if step.failure and step.status != "running":
            notes = wrap(Paragraph(step.failure.message[:1000].replace("\n", " "), BAD), width)[: height - 1]
        elif names := self._roster.written(step).names:
            notes = [[part("files  ", FAINT), part("  ".join(names[:30]))]]
        top = rule(self._roster.caption(step), width, self._roster.outlay(step) if width > 90 else [])
        page = output.page(width, height - 1 - len(notes))
        return [top, *page, *notes] if page or notes else [top, [part("No output so far.", FAINT)]]

    def _want(self, steps: Sequence[StepRecord]) -> None:
        self._scout.want(filter(None, (work_folder(self.glance.run.folder, step) for step in steps)))

    def _footer(self, width: int) -> list[Line]:
        if self._question:
            return wrap(Paragraph(f"{self._question.text} [y/N]", f"bold {WARN}"), width)
        if self._notice:
            return [[part(self._notice, WARN)]]
        if self._typing:
            hint = "  row, arm, phase, agent, persona, or a state such as failed"
            return [[part(f"/{self._search}", "bold"), part(" ", "reverse"), part(hint, FAINT)]]
        if self._reading:
            keys = {"esc": "back", "←→": "tabs", "↑↓": "scroll", "n/p": "next/previous"}
        else:
            keys = {"↑↓": "pick", "enter": "read", "f": "files"} | ({"esc": "all"} if self._search else {"/": "find"})
        keys |= {"s": "stop step"} if self.glance.going else {}
        keys |= {"q": "interrupt" if self._interrupt else "leave"}
        hints = [[part(key, f"bold {ACCENT}"), part(f" {what}", FAINT)] for key, what in keys.items()]
        while len(hints) > 1 and length(joined(hints, "  ")) > width:
            del hints[-2]
        return [joined(hints, "   " if length(joined(hints, "   ")) <= width else "  ")]
