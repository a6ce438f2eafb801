"""The whole run: its state, progress and spending, each arm's score and pipeline, and the table of steps."""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from agentteam.core.text import dollars, duration, one_line, plural
from agentteam.execution.attempt import TRANSCRIPT_FILE
from agentteam.language.lookup import PLAIN
from agentteam.language.pipeline import Pipeline, Repeat, flatten
from agentteam.runs.document import stored_files
from agentteam.store.records import StepRecord
from agentteam.store.totals import Usage
from agentteam.views import sections
from agentteam.views.tui.lines import (
    ACCENT,
    BAD,
    FAINT,
    GOOD,
    WARN,
    Line,
    Paragraph,
    bar,
    cell,
    fit,
    joined,
    length,
    part,
    spread,
    wrap,
)
from agentteam.views.tui.snapshot import FileList, FileWatcher, RunSnapshot, work_folder

_STATUS_STYLES = {"running": ACCENT, "done": GOOD, "failed": BAD}
_COUNTS = (("ok", "✓", GOOD), ("failed", "✗", BAD), ("running", "●", ACCENT), ("waiting", "↻", WARN))
QUIET_SECONDS = 60
FRAME_SECONDS = 0.25
_SPINNER = "⠋⠙⠸⠴⠦⠇"
_SIGNS = {"ok": ("✓", GOOD), "failed": ("✗", BAD), "waiting": ("↻", WARN), "pending": ("■", WARN)}
_AGENT_STYLES = ("magenta", "green", "blue", "yellow", "cyan")
_WIDEST = {"row": 18, "arm": 14, "phase": 14, "who": 28, "model": 24, "persona": 22}
# How a narrow table makes room, in order. In each entry, if the column `doing` has less room than the first number, the
# named column narrows, but not below the last number. If that is 0, the column is dropped.
_NARROWING = (
    *((36, "model", 0), (24, "who", 20), (24, "row", 8), (20, "phase", 10), (20, "files", 0), (14, "who", 12)),
    *((12, "row", 0), (8, "persona", 10), (8, "arm", 8), (8, "persona", 0), (8, "who", 6)),
    *((6, "arm", 0), (6, "who", 0)),
)
_TIME_WIDTH = 6


def title(snapshot: RunSnapshot, width: int) -> Line:
    record = snapshot.record
    end = time.time() if snapshot.going else record.ended_at
    status = [part(record.status, f"bold {_STATUS_STYLES.get(record.status, WARN)}")]
    status += [part(f" {clock(end - record.resumed_at)}")] if end else []
    badges = [("REHEARSAL", WARN)] * record.rehearsal + [("NO SANDBOX", BAD)] * (record.sandbox == "none")
    left = joined([[part(f" {text} ", f"bold reverse {style}")] for text, style in badges], " ")
    name = joined([[part(one_line(record.workflow), "bold")], [part(record.title)] if record.title else []])
    return spread(joined([left, name], " "), joined([[part(record.id, FAINT)] * (width > 60), status], "  "), width)


def clock(seconds: float) -> str:
    return duration(int(max(seconds, 0)))


def summary(snapshot: RunSnapshot, width: int) -> list[Line]:
    """Return the lines about the whole run, the most important first, since a small terminal shows only a few."""
    bar_width = max(min(width // 3 - 12, 40), 4)
    lines = [_progress(snapshot, bar_width), _spending(snapshot, bar_width, width)]
    record = snapshot.record
    if record.reason:
        lines += wrap(Paragraph(one_line(record.reason, 1000), WARN), width)[:3]
    if record.status in ("paused", "interrupted"):
        lines.append([part(f"To go on: agentteam resume {record.id}", WARN)])
    return lines


def _progress(snapshot: RunSnapshot, bar_width: int) -> Line:
    arms, left = snapshot.arms.values(), snapshot.seconds_left
    trials, failed = sum(arm.trials for arm in arms), sum(arm.failed for arm in arms)
    if trials > 1:
        done = f"{sum(arm.finished for arm in arms):,} of {trials:,} trials"
    else:
        done = f"{plural(snapshot.total('ok'), 'step')} done"
    facts = [[part(f"{int(snapshot.share * 100)}%", "bold")], [part(done)]]
    facts.append([part(f"{failed:,} failed", BAD)] * bool(failed and trials > 1))
    if left is not None:
        facts.append([part("under a minute left" if left < 50 else f"about {_roughly(left)} left")])
    style = _STATUS_STYLES.get(snapshot.record.status, WARN)
    return [*bar(snapshot.share, bar_width, style), part(" "), *joined(facts)]


def _roughly(seconds: float) -> str:
    minutes = max(round(seconds / 60), 1)
    return f"{minutes}m" if minutes < 60 else duration(minutes * 60)


def _spending(snapshot: RunSnapshot, bar_width: int, width: int) -> Line:
    record, in_flight = snapshot.record, snapshot.calls_in_flight
    known, budget, limit = record.known_cost_usd, record.options.budget, record.options.max_calls
    unknown = record.open_calls > in_flight
    if known or unknown or not in_flight:
        label = "mock cost " if record.rehearsal else "cost " if unknown and not known else ""
        cost = [part(label), part(dollars(known, complete=not unknown, estimated=record.estimated_cost_usd), "bold")]
        cost += [part(f" + {in_flight:,} in flight", FAINT)] * bool(in_flight)
    else:
        cost = [part("cost not known yet")]
    tokens = Usage(input_tokens=record.tokens.input, output_tokens=record.tokens.output)
    facts = joined(
        [
            cost,
            [part(f"budget {dollars(budget)}")] if budget is not None else [],
            [part(plural(record.calls, "call") if limit is None else f"{record.calls:,} of {limit:,} calls")],
            [part(f"{sections.tokens(tokens)} tokens")] if tokens.tokens else [],
        ]
    )
    if not budget or length(facts) + bar_width >= width:
        return facts
    share = record.budgeted_usd / budget
    return [*bar(share, bar_width, GOOD if share < 0.8 else WARN), part(" "), *facts]


def arms(snapshot: RunSnapshot, width: int, height: int) -> list[Line]:
    workflow = snapshot.run.workflow
    if not workflow.experiment and len(workflow.arms) == 1:
        return [_pipeline(snapshot, name, [arm.method], width) for name, arm in workflow.arms.items()][:height]
    shared = [""] * any(arm == "" for arm, _ in snapshot.counts)
    heads = {name: _standing(snapshot, name) for name in (*workflow.arms, *shared)}
    label = {"rank": "mean rank"}.get(workflow.score_kind or "", "score") if workflow.score else ""
    label = "mock score" if label and snapshot.record.rehearsal else label
    name_width = min(max(6, *map(len, heads)), max(width // 5, 6)) + 2
    trials_width = max(6, *(length(trials) for trials, _ in heads.values())) + 2
    score_width = max(len(label), *(length(score) for _, score in heads.values())) + 2 * bool(label)
    lines = [[part(f"{'arm':{name_width}}{'trials':{trials_width}}{label:{score_width}}phases", FAINT)]]
    for name, (trials, score) in list(heads.items())[:height]:
        pipelines = [workflow.arms[name].method, workflow.arms[name].judge] if name else [workflow.prepare]
        line = [cell(name or "shared", name_width - 2, "bold" if name else FAINT), part("  ")]
        line += [*fit(trials, trials_width), *fit(score, score_width)]
        lines.append([*line, *_pipeline(snapshot, name, pipelines, width - length(line))])
    if len(heads) >= height:
        lines = lines[1:]
    if len(heads) > height > 1:
        lines[-1] = [part(f"… and {len(heads) - height + 1} more", FAINT)]
    return lines[:height]


def _standing(snapshot: RunSnapshot, name: str) -> tuple[Line, Line]:
    if (arm := snapshot.arms.get(name)) is None:
        return [], []
    trials = [part(f"{arm.finished:,}"), part(f"/{arm.trials:,}", FAINT)]
    trials += [part(f" ✗{arm.failed:,}", BAD)] * bool(arm.failed)
    if (kind := snapshot.run.workflow.score_kind) is None or not arm.graded:
        return trials, [part(sections.NOTHING, FAINT)] * bool(kind)
    score = part(sections.score(arm.total_score / arm.graded, kind), FAINT if snapshot.record.rehearsal else "bold")
    return trials, [score, part(f" of {arm.graded:,}", FAINT)]


def _pipeline(snapshot: RunSnapshot, arm: str, pipelines: Sequence[Pipeline], width: int) -> Line:
    """Draw an arm's phases in one line. If it is too long, drop phases before the first one that is at work."""
    stages = [stage for pipeline in pipelines for stage in _stages(snapshot, arm, pipeline)]
    if not arm:  # a ranker's phase is in no workflow
        named = {phase.name for pipeline in pipelines for phase, _ in flatten(pipeline.phases)}
        stages += [
            _phase(snapshot, arm, name) for owner, name in list(snapshot.counts) if not owner and name not in named
        ]
    first_busy = next((index for index, (_, busy) in enumerate(stages) if busy), 0)
    for start in range(first_busy + 1):
        line = joined([[part("…", FAINT)] * bool(start), *(stage for stage, _ in stages[start:])], " → ")
        if length(line) <= width:
            break
    return line


def _stages(snapshot: RunSnapshot, arm: str, pipeline: Pipeline) -> Iterator[tuple[Line, bool]]:
    for block in pipeline.phases:
        names = [phase.name for phase, rounds in flatten((block,)) if rounds and not pipeline.is_off(phase)]
        stages = [_phase(snapshot, arm, name) for name in names]
        if isinstance(block, Repeat) and block.repeat.max > 1 and stages:
            number = max(snapshot.rounds.get((arm, name), 0) for name in names)
            alone = number and all(each.trials == 1 for each in snapshot.arms.values())
            rounds = f"round {number} of {block.repeat.max}" if alone else f"↻{block.repeat.max}"
            stages[0][0].insert(0, part("[", FAINT))
            stages[-1][0].extend([part("] ", FAINT), part(rounds, "" if alone else FAINT)])
        yield from stages


def _phase(snapshot: RunSnapshot, arm: str, name: str) -> tuple[Line, bool]:
    counts = snapshot.counts.get((arm, name))
    if not counts:
        return [part(name, FAINT)], False
    busy = bool(counts["running"] or counts["waiting"])
    tallies = [part(f" {sign}{counts[status]:,}", style) for status, sign, style in _COUNTS if counts[status]]
    return [part(name, f"bold {ACCENT}" if busy else ""), *tallies], busy


class StepTable:
    """A row for each step: who it is, what it is doing, and what it has written."""

    def __init__(self, snapshot: RunSnapshot, watcher: FileWatcher) -> None:
        self._snapshot, self._watcher = snapshot, watcher
        self._needs: dict[str, int] = {}  # columns only ever grow, so that they don't jitter
        names = dict.fromkeys(member.agent for member in snapshot.run.workflow.members())
        self._styles = {name: _AGENT_STYLES[index % len(_AGENT_STYLES)] for index, name in enumerate(names)}

    def table(self, steps: Sequence[StepRecord], chosen: str | None, width: int) -> list[Line]:
        """Return a heading and a line for each step."""
        facts = [self._facts(step) for step in steps]
        for each in facts:
            for name, text in each.items():
                self._needs[name] = max(self._needs.get(name, 0), max(cell_len(text), len(name)) if text else 0)
        files_width, gap = (5, " ") if width < 110 else (min(width // 8, 36), "  ")
        widths, doing_width = self._widths(width - 4 - _TIME_WIDTH - 2, files_width + 2 - len(gap), len(gap))
        has_files = bool(widths.pop("files", 0))
        names = "".join(f"{name:{size}.{size}}{gap}" for name, size in widths.items())
        lines = [[part(f"    {names}{'time':>{_TIME_WIDTH}}  {'doing':{doing_width}}{'  files' * has_files}", FAINT)]]
        for step, each in zip(steps, facts, strict=True):
            weight = "bold" if step.id == chosen else ""
            line = [part("▌ " if step.id == chosen else "  ", ACCENT), *self.sign(step), part(" ")]
            for name, size in widths.items():
                tint = self._styles.get(step.agent or "", "") if name == "who" else ""
                line += [cell(each[name], size, f"{weight} {tint}".strip()), part(gap)]
            line += [part(f"{self.elapsed(step):>{_TIME_WIDTH}}  ", "" if step.status == "running" else FAINT)]
            line += fit(self.doing(step), doing_width)
            line += [part("  "), *self._files(step, files_width)] if has_files else []
            lines.append(line)
        return lines

    def _widths(self, room: int, files: int, gap: int) -> tuple[dict[str, int], int]:
        """Columns narrow, and then go, until there is space to read what the agents are doing."""
        widths = {name: min(self._needs[name], most) for name, most in _WIDEST.items() if self._needs.get(name)}
        widths["files"] = files

        def left() -> int:
            return room - sum(widths.values()) - gap * len(widths)

        for wanted, name, least in _NARROWING:
            if name not in widths or left() >= wanted:
                continue
            if least:
                widths[name] = max(min(widths[name], least), widths[name] - (wanted - left()))
            else:
                del widths[name]
        return widths, max(left(), 1)

    def _facts(self, step: StepRecord) -> dict[str, str]:
        workflow = self._snapshot.run.workflow
        model = self._snapshot.model(step)
        row = one_line(step.row, 60) + (f" #{step.repetition}" if workflow.repeats > 1 else "")
        return {
            "row": row if workflow.experiment else "",
            "arm": (step.arm or "shared") if len(workflow.arms) > 1 else "",
            "phase": step.phase + (f" {step.round}" if step.round > 1 else ""),
            "who": step.member_name or step.verb,
            "model": "" if model in step.member_name else model,
            "persona": "" if step.persona in (None, PLAIN) else step.persona or "",
        }

    def caption(self, step: StepRecord) -> Line:
        """Describe the step in full, including whatever the table had no room for."""
        facts = self._facts(step)
        who = [part(step.who, f"bold {self._styles.get(step.agent or '', '')}".strip())]
        rest = [facts["model"], facts["row"], facts["arm"], step.phase, f"round {step.round}" * (step.round > 1)]
        rest.append(f"attempt {step.attempts}" * (step.attempts > 1))
        return joined([who, *([part(text)] for text in rest if text)])

    def time_and_cost(self, step: StepRecord) -> Line:
        running = step.status == "running"
        cost = f"{dollars(step.known_cost_usd)} so far" if running else step.cost_text
        shown = step.agent and (step.known_cost_usd or not running)
        texts = [self.elapsed(step), f"cost {cost}" if shown else ""]
        return joined([part(text, FAINT)] for text in texts if text)

    def sign(self, step: StepRecord) -> Line:
        if step.status == "running":
            return [part(_SPINNER[int(time.time() / FRAME_SECONDS) % len(_SPINNER)], ACCENT)]
        return [part(*_SIGNS["failed" if step.status == "ok" and not step.outcome[0] else step.status])]

    def elapsed(self, step: StepRecord) -> str:
        if step.status == "running" and step.started_at:
            return clock(time.time() - step.started_at)
        return clock(round(step.seconds)) if step.seconds else ""

    def doing(self, step: StepRecord) -> Line:
        """Say what the step is doing, or how it ended."""
        if step.status == "running":
            quiet = self._quiet_for(step)
            notes = [part(f"quiet {clock(quiet)}", WARN)] * (quiet >= QUIET_SECONDS)
            retry = [part(f"attempt {step.attempts}", WARN)] * (step.attempts > 1)
            return joined([notes, retry, [part(step.activity) if step.activity else part("starting", FAINT)]])
        if step.status == "pending":
            return [part("waits for a person" if step.is_decision else "cut short; still to do", WARN)]
        if step.failure and step.status != "ok":
            prefix, style = ("will retry; ", WARN) if step.status == "waiting" else ("", BAD)
            return [part(f"{prefix}{step.failure.kind}: {one_line(step.failure.message, 1000)}", style)]
        good, words = step.outcome
        if words:
            return [part(words, FAINT if good else BAD)]
        hidden = ("winner", "scores") if step.is_decision else ()  # these hold step ids, which mean nothing to a reader
        told = [f"{name}: {_brief(value)}" for name, value in step.fields.items() if name not in hidden]
        told += [] if step.changed is None else ["edited" if step.changed else "unchanged"]
        return [part(", ".join(told) or "done", FAINT)]

    def written(self, step: StepRecord) -> FileList:
        work = work_folder(self._snapshot.run.folder, step)
        return self._watcher.written(work) if work else FileList(tuple(stored_files(step)))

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
                return now - (self._snapshot.run.folder / step.folder / TRANSCRIPT_FILE).stat().st_mtime
        return age


def _brief(value: object) -> str:
    if isinstance(value, list | dict):
        return f"{len(value)} listed"
    return one_line(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), 80)
