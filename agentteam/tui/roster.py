"""A row for each step: who it is, what it is doing, and what it has written."""

import contextlib
import json
import time
from collections.abc import Sequence

from rich.cells import cell_len

from agentteam.executors.attempt import TRANSCRIPT_FILE
from agentteam.runs.document import stored_files
from agentteam.store.records import StepRecord
from agentteam.text import dollars, one_line
from agentteam.tui.folders import Scout, Written, work_folder
from agentteam.tui.glance import Glance
from agentteam.tui.header import clock
from agentteam.tui.lines import ACCENT, BAD, FAINT, GOOD, WARN, Line, cell, fit, joined, part
from agentteam.workflow.lookup import PLAIN

QUIET_SECONDS = 60
FRAME_SECONDS = 0.25
_SPINNER = "⠋⠙⠸⠴⠦⠇"
_SIGNS = {"ok": ("✓", GOOD), "failed": ("✗", BAD), "waiting": ("↻", WARN), "pending": ("■", WARN)}
_AGENT_STYLES = ("magenta", "green", "blue", "yellow", "cyan")
_WIDEST = {"row": 18, "arm": 14, "phase": 14, "agent": 12, "model": 24, "persona": 22}
# While `doing` has less room than the first number, the column narrows, at most to the last.
_SACRIFICES = (
    *((36, "agent", 0), (30, "model", 16), (30, "persona", 10), (24, "row", 10), (24, "arm", 8), (24, "phase", 10)),
    *((22, "arm", 0), (22, "row", 0), (12, "persona", 0), (12, "model", 6), (6, "model", 0)),
)
_TIME_WIDTH = 6


class Roster:
    def __init__(self, glance: Glance, scout: Scout) -> None:
        self._glance, self._scout = glance, scout
        self._needs: dict[str, int] = {}  # columns only ever grow, so that they don't jitter
        names = dict.fromkeys(member.agent for member in glance.run.workflow.members())
        self._styles = {name: _AGENT_STYLES[index % len(_AGENT_STYLES)] for index, name in enumerate(names)}

    def table(self, steps: Sequence[StepRecord], chosen: str | None, width: int) -> list[Line]:
        """A heading, and a line for each."""
        facts = [self._facts(step) for step in steps]
        for each in facts:
            for name, text in each.items():
                self._needs[name] = max(self._needs.get(name, 0), max(cell_len(text), len(name)) if text else 0)
        files_width, gap = (5, " ") if width < 110 else (min(width // 8, 36), "  ")
        widths, doing_width = self._widths(width - 4 - _TIME_WIDTH - 2 - files_width - 2, len(gap))
        names = "".join(f"{name:{size}.{size}}{gap}" for name, size in widths.items())
        lines = [[part(f"    {names}{'time':>{_TIME_WIDTH}}  {'doing':{doing_width}}  files", FAINT)]]
        for step, each in zip(steps, facts, strict=True):
            weight = "bold" if step.id == chosen else ""
            line = [part("▌ " if step.id == chosen else "  ", ACCENT), *self.sign(step), part(" ")]
            each = each if "agent" in widths else each | {"model": each["model"] or each["agent"]}
            for name, size in widths.items():
                tint = self._styles.get(step.agent or "", "") if name in ("agent", "model") else ""
                line += [cell(each[name], size, f"{weight} {tint}".strip()), part(gap)]
            line += [part(f"{self.elapsed(step):>{_TIME_WIDTH}}  ", "" if step.status == "running" else FAINT)]
            line += [*fit(self.doing(step), doing_width), part("  "), *self._files(step, files_width)]
            lines.append(line)
        return lines

    def _widths(self, room: int, gap: int) -> tuple[dict[str, int], int]:
        """Columns narrow, and then go, until there is space to read what the agents are doing."""
        widths = {name: min(self._needs[name], most) for name, most in _WIDEST.items() if self._needs.get(name)}

        def left() -> int:
            return room - sum(widths.values()) - gap * len(widths)

        for wanted, name, least in _SACRIFICES:
            if name not in widths or left() >= wanted or (name == "agent" and "model" not in widths):
                continue
            if least:
                widths[name] = max(min(widths[name], least), widths[name] - (wanted - left()))
            else:
                del widths[name]
        return widths, max(left(), 1)

    def _facts(self, step: StepRecord) -> dict[str, str]:
        workflow = self._glance.run.workflow
        row = one_line(step.row, 60) + (f" #{step.repetition}" if workflow.repeats > 1 else "")
        return {
            "row": row if workflow.experiment else "",
            "arm": (step.arm or "shared") if len(workflow.arms) > 1 else "",
            "phase": step.phase + (f" {step.round}" if step.round > 1 else ""),
            "agent": step.agent or step.verb,
            "model": self._glance.model(step),
            "persona": "" if step.persona in (None, PLAIN) else step.persona or "",
        }

    def caption(self, step: StepRecord) -> Line:
        """All that the table may have had to leave out."""
        facts = self._facts(step)
        who = [part(step.who, f"bold {self._styles.get(step.agent or '', '')}".strip())]
        rest = [facts["model"], facts["row"], facts["arm"], step.phase, f"round {step.round}" * (step.round > 1)]
        rest.append(f"attempt {step.attempts}" * (step.attempts > 1))
        return joined([who, *([part(text)] for text in rest if text)])

    def outlay(self, step: StepRecord) -> Line:
        cost = dollars(step.known_cost_usd, complete=not step.open_calls)
        shown = step.agent and step.status != "running"
        texts = [self.elapsed(step), f"cost {cost}" if shown else ""]
        return joined([part(text, FAINT)] for text in texts if text)

    def sign(self, step: StepRecord) -> Line:
        if step.status == "running":
            return [part(_SPINNER[int(time.time() / FRAME_SECONDS) % len(_SPINNER)], ACCENT)]
        return [part(*_SIGNS["failed" if _did_not_pass(step) else step.status])]

    def elapsed(self, step: StepRecord) -> str:
        if step.status == "running" and step.started_at:
            return clock(time.time() - step.started_at)
        return clock(round(step.seconds)) if step.seconds else ""

    def doing(self, step: StepRecord) -> Line:
        """Or how it ended."""
        if step.status == "running":
            quiet = self._quiet_for(step)
            notes = [part(f"quiet {clock(quiet)}", WARN)] * (quiet >= QUIET_SECONDS)
            retry = [part(f"attempt {step.attempts}", WARN)] * (step.attempts > 1)
            return joined([notes, retry, [part(step.activity) if step.activity else part("starting", FAINT)]])
        if step.status == "pending":
            return [part("cut short; still to do", WARN)]
        if step.failure and step.status != "ok":
            prefix, style = ("will retry; ", WARN) if step.status == "waiting" else ("", BAD)
            return [part(f"{prefix}{step.failure.kind}: {one_line(step.failure.message, 1000)}", style)]
        if step.verb == "run":
            return [part("did not pass", BAD) if _did_not_pass(step) else part("passed", FAINT)]
        hidden = ("winner", "scores") if step.verb == "tally" else ()  # they are in terms of ids
        told = [f"{name}: {_brief(value)}" for name, value in step.fields.items() if name not in hidden]
        told += [] if step.changed is None else ["edited" if step.changed else "unchanged"]
        return [part(", ".join(told) or "done", FAINT)]

    def written(self, step: StepRecord) -> Written:
        work = work_folder(self._glance.run.folder, step)
        return self._scout.written(work) if work else Written(tuple(stored_files(step)))

    def _files(self, step: StepRecord, width: int) -> Line:
        written = self.written(step)
        if not written.names:
            return []
        count, more = len(written.names), "" if written.complete else "+"
        style = "" if step.status == "running" else FAINT
        if width <= 5:
            return [part(f"{count}{more}".rjust(width), style)]
        names = ", ".join(written.names[:10])
        if cell_len(names) <= width and count <= 10 and written.complete:
            return [part(names, style)]
        others = f" +{count - 1}{more}" if count > 1 else ""
        first = written.names[0].rpartition("/")[2]
        return [cell(first, min(width - len(others), cell_len(part(first).text)), style), part(others, FAINT)]

    def _quiet_for(self, step: StepRecord) -> float:
        now = time.time()
        if (age := now - (step.started_at or now)) >= QUIET_SECONDS:
            with contextlib.suppress(OSError):
                return now - (self._glance.run.folder / step.folder / TRANSCRIPT_FILE).stat().st_mtime
        return age


def _did_not_pass(step: StepRecord) -> bool:
    return step.verb == "run" and step.status == "ok" and not step.fields.get("passed")


def _brief(value: object) -> str:
    if isinstance(value, list | dict):
        return f"{len(value)} listed"
    return one_line(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), 80)
