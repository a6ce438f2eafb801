"""The screen's own process: what each key does, what goes where, and how it shares the terminal with the shell. Its
stdin and stdout are the terminal. What it writes to stderr is shown after it has ended.
"""

import asyncio
import codecs
import contextlib
import locale
import os
import signal
import sys
import termios
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from textual import events
from textual.app import App, ComposeResult
from textual.drivers.linux_driver import LinuxDriver
from textual.geometry import Size

from agentteam.core.errors import UsageError
from agentteam.execution.attempt import TRANSCRIPT_FILE
from agentteam.store import RunReader, Store
from agentteam.store.records import StepRecord
from agentteam.views.tui import END_SECONDS, USAGE_ERROR, in_foreground, overview
from agentteam.views.tui.lines import ACCENT, BAD, FAINT, WARN, Line, Lines, Paragraph, joined, length, part, rule, wrap
from agentteam.views.tui.overview import FRAME_SECONDS, StepTable
from agentteam.views.tui.snapshot import FileWatcher, RunSnapshot, Throttle, work_folder
from agentteam.views.tui.step_view import Output, Pager, StepView, distance

_ALIASES = {"k": "up", "j": "down", "h": "left", "l": "right", "g": "home", "G": "end", " ": "pagedown", "b": "pageup"}
_READING_SECONDS = 0.05  # keys that come sooner can't be an answer: pasted text may contain "sy"
_SEARCH_LENGTH = 60


@dataclass(frozen=True)
class Confirmation:
    text: str
    on_yes: Callable[[], None]
    asked_at: float = field(default_factory=time.monotonic)


class RunApp(App[None], inherit_bindings=False):
    """The screen. `interrupt` is given when the parent process carries out the run, which quitting must then end."""

    ENABLE_COMMAND_PALETTE = False
    CSS = """
    Screen { overflow: hidden; }
    Screen.wide { padding: 0 1; }
    Lines { height: 0; }
    #footer { dock: bottom; }
    Pager { height: 1fr; overflow: hidden; }
    """

    def __init__(self, run: RunReader, watcher: FileWatcher, *, interrupt: Callable[[], None] | None) -> None:
        super().__init__(ansi_color=True)
        self.theme = "ansi-dark"  # the terminal's own colours, light or dark
        self.colourful = self.console.color_system in ("256", "truecolor") and not self.no_color
        self._main, self._pager, self._hints = Lines(), Pager(), Lines(id="footer")
        self._frames = Throttle(0.8 * FRAME_SECONDS, 0.03)
        self.snapshot = RunSnapshot(run)
        self._watcher, self._interrupt = watcher, interrupt
        self._drawn_for = Size(), Size()
        self._steps = StepTable(self.snapshot, watcher)
        self._chosen: str | None = None  # None means the first row
        self._shown_as_chosen: str | None = None
        self._first, self._rows = 0, 1
        self._search, self._typing = "", False
        self._step_view: StepView | None = None
        self._preview: tuple[str, Output] | None = None
        self._question: Confirmation | None = None
        self._notice = ""

    def compose(self) -> ComposeResult:
        yield from (self._main, self._pager, self._hints)

    def on_mount(self) -> None:
        self.set_interval(FRAME_SECONDS, self._draw_if_due)
        self.screen.screen_layout_refresh_signal.subscribe(self, lambda _: self._draw_if_resized())
        self.draw()

    def on_key(self, event: events.Key) -> None:
        key = event.character if event.is_printable and event.character else event.key
        self._notice = ""
        if key == "ctrl+l":
            self.refresh(layout=True)
        elif question := self._question:
            if event.time < question.asked_at + _READING_SECONDS:
                return
            self._question = None
            if key in ("y", "Y"):
                question.on_yes()
        elif self._typing:
            self._type(key)
        else:
            self._command(_ALIASES.get(key, key))
        self.draw()

    def on_paste(self, event: events.Paste) -> None:
        for char in event.text[:_SEARCH_LENGTH] if self._typing else "":
            self._type(char)

    def _type(self, key: str) -> None:
        self._typing = key not in ("enter", "escape", "up", "down")
        if key == "escape":
            self._search = ""
        elif key == "backspace":
            self._search = self._search[:-1]
        elif len(key) == 1 and key.isprintable():
            self._search = (self._search + key)[:_SEARCH_LENGTH]
        self._chosen = self._shown_as_chosen = None

    def _command(self, key: str) -> None:
        if key == "q":
            self._quit()
        elif key == "s":
            self._ask_to_stop()
        elif self._step_view and key in ("escape", "backspace"):
            self._step_view = None
        elif self._step_view and key in ("n", "p"):
            self._move("down" if key == "n" else "up")
            self._read()
        elif self._step_view:
            self._step_view.press(key)
        elif key in ("enter", "right", "f"):
            self._read()
            if self._step_view and key == "f":
                self._step_view.press(key)
        elif key in ("/", "escape"):
            self._search, self._typing, self._chosen = "", key == "/", None
        else:
            self._move(key)

    def _move(self, key: str) -> None:
        ids = self.snapshot.listing(self._search)
        if ids and (rows := distance(key, self._rows, len(ids))):
            self._chosen = self._shown_as_chosen = ids[min(max(self._place(ids) + rows, 0), len(ids) - 1)]

    def _place(self, ids: Sequence[str]) -> int:
        return ids.index(self._chosen) if self._chosen and self._chosen in ids else 0

    def _read(self) -> None:
        if step_id := self._shown_as_chosen:
            self._chosen = step_id
            self._step_view = StepView(self.snapshot, self._steps, self._pager, step_id, colourful=self.colourful)

    def _quit(self) -> None:
        def interrupt() -> None:
            self._notice = "Interrupting: ending the agents…"
            if self._interrupt:
                self._interrupt()

        if self._interrupt:
            text = "Interrupt the run, as Ctrl-C does? `agentteam resume` goes on from here."
            self._question = Confirmation(text, interrupt)
        else:
            self.exit()

    def _ask_to_stop(self) -> None:
        step_id = self._step_view.step_id if self._step_view else self._shown_as_chosen
        if not step_id or (step := self.snapshot.step(step_id)).status != "running":
            self._notice = "Only a step that is running can be stopped."
            return

        def stop() -> None:
            if self.snapshot.step(step.id).status != "running":
                self._notice = "It has ended by itself."
                return
            try:
                self.snapshot.run.request_stop(step.id)
            except OSError as error:
                self._notice = f"Can't ask the run to stop it: {error.strerror}."

        self._chosen = step.id
        text = f"Stop {step.who} in {step.phase}? The step fails, and its work so far is lost but still paid for."
        self._question = Confirmation(text, stop)

    def _draw_if_due(self) -> None:
        if self._frames.due:
            with self._frames.measure():
                self.draw()

    def _draw_if_resized(self) -> None:
        if self._drawn_for != (self.size, self._pager.size):
            self.draw()

    def draw(self) -> None:
        self.snapshot.update()
        self._drawn_for = self.size, self._pager.size
        width, height = self.size
        self.screen.set_class(wide := width >= 60, "wide")
        width -= 2 * wide
        bottom = self._footer(width)[-height:] if height > 2 or self._question else []
        room = height - len(bottom)
        lines = [overview.title(self.snapshot, width)]
        if self._step_view:
            self._want([self._step_view.step])
            lines += [[]] * (room > 15)
            lines += self._step_view.show(width, room - len(lines))
        else:
            lines += self._overview(width, room - 1)
        self._pager.display = self._step_view is not None
        self._main.show(lines[:room])
        self._hints.show(bottom)

    def _overview(self, width: int, height: int) -> list[Line]:
        airy: list[Line] = [[]] * (height >= 26)
        lines = [*airy, *overview.summary(self.snapshot, width)][: max(height // 2, 1)]
        lines += [[]] * (height >= 18) + overview.arms(self.snapshot, width, height // 4) + airy
        room = height - len(lines) - len(airy)
        ids = self.snapshot.listing(self._search)
        # The preview gets a third of the room, and any that the table doesn't need.
        preview = max(room // 3, room - len(ids) - 2 - len(airy)) if room >= 9 and ids else 0
        table = self._table(ids, width, room - preview - len(airy))
        lines += [*table, *[[]] * room][: room - preview]
        if preview and self._shown_as_chosen:
            lines += self._preview_lines(self.snapshot.step(self._shown_as_chosen), width, preview)
        return lines

    def _table(self, ids: Sequence[str], width: int, height: int) -> list[Line]:
        self._rows, place = max(height - 2, 1), self._place(ids)
        self._first = max(min(self._first, place, len(ids) - self._rows), place - self._rows + 1, 0)
        self._shown_as_chosen = ids[place] if ids else None
        steps = [self.snapshot.step(each) for each in ids[self._first : self._first + self._rows]]
        self._want(steps)
        hidden = len(ids) > len(steps)
        window = [part(f"{self._first + 1:,}-{self._first + len(steps):,} of {len(ids):,}", FAINT)] if hidden else []
        top = rule(self._totals(), width, window)
        if not steps:
            return [top, [part("No step fits." if self._search else "No step has started yet.", FAINT)]]
        heading, *rows = self._steps.table(steps, self._shown_as_chosen, width)
        return [top, heading][: max(height - 1, 0)] + rows

    def _totals(self) -> Line:
        kinds = {"running": ("at work", f"bold {ACCENT}"), "waiting": ("to retry", WARN), "ok": ("done", "")}
        kinds |= {"failed": ("failed", BAD), "pending": ("cut short", WARN)}
        counts = ((self.snapshot.total(status), *look) for status, look in kinds.items())
        search = [part(f"/{self._search}", f"bold {WARN}")] if self._search else []
        return joined([search, *([part(f"{count:,} {words}", style)] for count, words, style in counts if count)])

    def _preview_lines(self, step: StepRecord, width: int, height: int) -> list[Line]:
        if self._preview is None or self._preview[0] != step.folder:
            path = self.snapshot.run.folder / step.folder / TRANSCRIPT_FILE
            self._preview = step.folder, Output(path, narrated=bool(step.agent), brief=True)
        output = self._preview[1]
        output.update()
        notes = []
        if step.failure and step.status != "running":
            notes = wrap(Paragraph(step.failure.message[:1000].replace("\n", " "), BAD), width)[: height - 1]
        elif names := self._steps.written(step).names:
            notes = [[part("files  ", FAINT), part("  ".join(names[:30]))]]
        top = rule(self._steps.caption(step), width, self._steps.time_and_cost(step) if width > 90 else [])
        page = output.tail(width, height - 1 - len(notes))
        return [top, *page, *notes] if page or notes else [top, [part("No output so far.", FAINT)]]

    def _want(self, steps: Sequence[StepRecord]) -> None:
        self._watcher.want(filter(None, (work_folder(self.snapshot.run.folder, step) for step in steps)))

    def _footer(self, width: int) -> list[Line]:
        if self._question:
            return wrap(Paragraph(f"{self._question.text} [y/N]", f"bold {WARN}"), width)
        if self._notice:
            return [[part(self._notice, WARN)]]
        if self._typing:
            hint = "  row, arm, phase, agent, persona, or a state such as failed"
            return [[part(f"/{self._search}", "bold"), part(" ", "reverse"), part(hint, FAINT)]]
        if self._step_view:
            keys = {"esc": "back", "←→": "tabs", "↑↓": "scroll", "n/p": "next/previous"}
        else:
            keys = {"↑↓": "pick", "enter": "read", "f": "files"} | ({"esc": "all"} if self._search else {"/": "find"})
        keys |= {"s": "stop step"} if self.snapshot.going else {}
        keys |= {"q": "interrupt" if self._interrupt else "leave"}
        hints = [[part(key, f"bold {ACCENT}"), part(f" {what}", FAINT)] for key, what in keys.items()]
        while len(hints) > 1 and length(joined(hints, "  ")) > width:
            del hints[-2]
        return [joined(hints, "   " if length(joined(hints, "   ")) <= width else "  ")]


_TERMINAL, _ERRORS = 0, sys.stderr
_POLL_SECONDS = 0.2
_ASCII = dict(zip("─━│▌·…→←↑↓✓✗●○■↻≥⠋⠙⠸⠴⠦⠇", "-=|>-~><^v+x*o#@>|/-\\|/", strict=True))


class ForegroundDriver(LinuxDriver):
    """Waits for the foreground, where Textual's own driver would stop the process with the terminal taken."""

    _own_modes: list[Any] | None = None

    def start_application_mode(self) -> None:
        for number in (signal.SIGTSTP, signal.SIGCONT):
            signal.signal(number, signal.SIG_DFL)
        while not in_foreground(_TERMINAL):
            time.sleep(_POLL_SECONDS)
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._app.exit)
        # After a stop, the shell has used the terminal in the meantime.
        loop.add_signal_handler(signal.SIGCONT, _take_terminal_again, self._app)
        loop.add_signal_handler(signal.SIGTSTP, lambda: None)  # `key_ctrl_z` suspends, after restoring the terminal
        termios.tcflush(_TERMINAL, termios.TCIFLUSH)  # what was typed ahead wasn't meant for the screen
        super().start_application_mode()  # type: ignore[no-untyped-call]
        modes = termios.tcgetattr(_TERMINAL)
        # Switch off Ctrl-\, which would leave no time to clean up, and have Ctrl-Z arrive as a key.
        modes[6][termios.VQUIT] = modes[6][termios.VSUSP] = os.fpathconf(_TERMINAL, "PC_VDISABLE")
        termios.tcsetattr(_TERMINAL, termios.TCSANOW, modes)
        self._own_modes = termios.tcgetattr(_TERMINAL)

    def stop_application_mode(self) -> None:
        with contextlib.suppress(termios.error):
            if not in_foreground(_TERMINAL) and termios.tcgetattr(_TERMINAL) != self._own_modes:
                self.attrs_before = None  # the shell has taken the terminal back, so keep its modes
        super().stop_application_mode()

    def close(self) -> None:
        super().close()
        for number in (signal.SIGTERM, signal.SIGCONT, signal.SIGTSTP):
            asyncio.get_running_loop().remove_signal_handler(number)


class TerminalApp(RunApp):
    """The screen, with the job control that it needs when it runs under a shell."""

    def get_driver_class(self) -> type[ForegroundDriver]:
        return ForegroundDriver

    def on_mount(self) -> None:
        sys.stderr = _ERRORS  # Textual would drop what is printed there
        self.set_interval(_POLL_SECONDS, self._yield_to_shell)

    def _yield_to_shell(self) -> None:
        """Give the terminal back if the command, or a wrapper around it, was stopped or killed on its own."""
        if not in_foreground(_TERMINAL):
            _take_terminal_again(self)

    def key_ctrl_z(self) -> None:
        """Restore the terminal, then stop the job. The kernel would stop a wrapper like `uv run` before we could."""
        with self.suspend():
            os.killpg(os.getpgrp(), signal.SIGTSTP)

    def _fatal_error(self) -> None:
        """Report the error without Textual's list of local variables, which may hold keys."""
        error = sys.exception()
        _ERRORS.write(str(error) if isinstance(error, UsageError) else traceback.format_exc())
        self.exit(return_code=USAGE_ERROR if isinstance(error, UsageError) else 1)


def _take_terminal_again(app: App[Any]) -> None:
    with app.suspend():
        pass


def _end_with(parent: int) -> None:
    """End this process when the command that started it has gone, even by SIGKILL, or when the terminal has."""
    while os.getppid() == parent and os.isatty(_TERMINAL):
        time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(END_SECONDS)
    os._exit(0)


def _in_ascii(error: Any) -> tuple[str, int]:
    return "".join(_ASCII.get(char, "?") for char in error.object[error.start : error.end]), error.end


def main(mode: str, run_id: str, parent: int) -> int:
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    codecs.register_error("screen", _in_ascii)
    # Textual draws on this stream.
    sys.__stderr__ = open(1, "w", encoding=locale.getencoding(), errors="screen", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    interrupt = partial(os.kill, parent, signal.SIGINT) if mode == "run" else None
    with Store() as store, FileWatcher() as watcher:
        app = TerminalApp(store.find(run_id), watcher, interrupt=interrupt)
        app.run(mouse=False)  # so that the terminal still selects text
    return app.return_code or 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2], int(sys.argv[3])))
