"""What the store holds, for the terminal: the runs, what one was asked, its trials and steps, and agents' records."""

import json
import sys
import textwrap
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.table import Table
from rich.text import Text

from agentteam.config import Config
from agentteam.core.errors import UsageError
from agentteam.core.model import Member
from agentteam.core.text import dollars, duration, one_line, plural, printable
from agentteam.execution.attempt import PROMPT_FILE, SYSTEM_FILE
from agentteam.experiments.analysis import dataset_cells, reference_cells
from agentteam.runs import document
from agentteam.runs.ask import COMMAND, Question
from agentteam.runs.delivery import unquoted
from agentteam.runs.repository import REPO, Origin
from agentteam.store import RunReader, Store, agent_stats
from agentteam.store.catalog import ListedRun, Listing
from agentteam.store.records import Row, ScoreValue, StepRecord, TrialRecord
from agentteam.views import outcome, sections
from agentteam.views.report import print_table
from agentteam.views.terminal import (
    MAX_PRINTED_BYTES,
    console,
    emit,
    emit_markdown,
    is_markdown,
    label_rehearsal,
    wrapped,
)

_FLEXIBLE = ("detail", "description")
_MOST_OF_AN_INPUT = 4000  # characters
_ROOM_FOR_SIZES = 100  # columns; a narrower terminal needs the room for the task


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table without its empty columns. In a terminal only free text wraps, and in a pipe nothing does."""
    out, grid, rows = console(), Table(box=None, pad_edge=False, header_style="bold"), list(rows)
    if not out.is_terminal:
        out.width = 1000
    filled = [index for index in range(len(header)) if any(row[index] for row in rows)]
    for name in (header[index] for index in filled):
        grid.add_column(name, no_wrap=name not in _FLEXIBLE, overflow="fold" if name in _FLEXIBLE else "ellipsis")
    for row in rows:
        grid.add_row(*(Text(printable(row[index])) for index in filled))
    with out.capture() as printed:
        out.print(grid)
    print("\n".join(line.rstrip() for line in printed.get().splitlines()), flush=True)


def runs(found: Sequence[ListedRun]) -> None:
    """Print a line for each run. A Rich table would take seconds for thousands of them."""
    width = console().width if sys.stdout.isatty() else None

    def cells(run: ListedRun) -> list[str]:
        cost = dollars(run.known_cost_usd, complete=not run.open_calls, estimated=run.estimated_cost_usd)
        where = ""
        if run.repository:
            where = f"{one_line(unquoted(run.repository).name, 24)} ({one_line(run.branch or '', 24)}): "
        facts = [run.id, _local_time(run.created_at), one_line(run.workflow, 24), run.status]
        facts.append("rehearsal" if run.rehearsal else cost)
        return [*facts, "pruned" if run.pruned else size(run.size_bytes), where + printable(run.title)]

    lines = [["run", "started", "workflow", "status", "cost", "size", "task"], *map(cells, found)]
    widths = [max(len(line[index]) for line in lines) for index in range(5 if width and width < _ROOM_FOR_SIZES else 6)]
    texts = ("  ".join([*map(str.ljust, line, widths), line[-1]]) for line in lines)
    emit("\n".join(set_cell_size(it, width - 1) + "…" if width and cell_len(it) > width else it for it in texts))


def totals(found: Listing) -> None:
    if (more := found.count - len(found.runs)) > 0:
        emit(f"... and {more:,} older. Narrow the list with --search or --since, or add --all.")
    parts = [f"{dollars(found.on_logins_usd)} on logins, which isn't billed"] * bool(found.on_logins_usd)
    parts += [plural(found.deleted, "deleted run")] * bool(found.deleted)
    including = f" (with {' and '.join(parts)})" if parts else ""
    line = f"{plural(found.count, 'run')}: cost {found.spent.cost_text}{including}, {size(found.size_bytes)} of files"
    emit(wrapped(line, sys.stdout))


def size(count: float) -> str:
    for unit, amount in (("GB", 1e9), ("MB", 1e6)):
        if count >= 0.9995 * amount:
            return f"{count / amount:,.1f} {unit}"
    return f"{count / 1e3:.0f} kB"


def heading(run: RunReader) -> None:
    record = run.record()
    subject = f" on {record.title}" if run.workflow.experiment else ""
    line = f"Run {run.id}: {record.workflow}{subject}, {record.status}, seed {record.seed}, sandbox {record.sandbox}"
    emit(wrapped(line, sys.stdout))
    if record.rehearsal:
        label_rehearsal(sys.stdout)
    emit("")


def task(run: RunReader, row: Row) -> None:
    """Print what was asked and, in an experiment, the reference."""
    record = run.record()
    if record.command == COMMAND:
        asked = Question.of(run)
        texts = {"question": asked.prompt, "follows up on": asked.follows}
        texts["attachments"] = ", ".join(asked.attachment_names(run))
    else:
        texts = dataset_cells(run, row.model_copy(update={"columns": {}}))
        if origin := Origin.of(record):
            # The user didn't write these inputs of `build` and `review`.
            texts = {name: text for name, text in texts.items() if name not in ("precheck", "notes", "earlier")}
            texts[REPO] = f"{origin.top} ({origin.branch})"
        if not any(version.text for version in row.inputs.values()) and not run.workflow.experiment:
            texts = {"subject": record.title} | texts
        texts |= {f"reference ({name})": text for name, text in reference_cells(row).items()}
    for name, text in texts.items():
        if len(text) > _MOST_OF_AN_INPUT:
            text = f"{text[:_MOST_OF_AN_INPUT]}… ({len(text) - _MOST_OF_AN_INPUT:,} more characters)"
        if text := text.strip("\n"):
            body = "\n" + textwrap.indent(text, "  ") if "\n" in text else f" {text}"
            emit(wrapped(f"{name}:{body}", sys.stdout))
    emit("")


def trials(run: RunReader) -> None:
    tasks = {}
    with suppress(UsageError):  # the verdict says that the run is damaged
        for each in run.rows():
            tasks[each.id] = one_line(next((it.text for it in each.inputs.values() if it.text), ""), 80)

    def row(trial: TrialRecord) -> list[str]:
        arm = trial.arm + (f" #{trial.repetition}" if run.workflow.repeats > 1 else "")
        detail = one_line(trial.error or trial.left_out or tasks.get(trial.row, ""), 300)
        answer = one_line(str(trial.fields.get("answer", "")), 20)
        return [one_line(trial.row, 30), arm, trial.status, _score(trial.score), answer, detail]

    table(["row", "arm", "status", "score", "answer", "detail"], map(row, run.trials()))
    emit(f"\nFor a row's question, answers and steps: agentteam show {run.id} --row ROW\n")


def _score(score: ScoreValue) -> str:
    if isinstance(score, bool):
        return "yes" if score else "no"
    return "" if score is None else f"{score:g}"


def steps(run: RunReader, trial: TrialRecord) -> None:
    """Print a trial's steps and, in an experiment, its result."""
    found, experiment = run.steps(trial), run.workflow.experiment
    in_rounds = {step.phase for step in found if step.round > 1}

    def row(step: StepRecord) -> list[str]:
        phase = f"{step.phase} {step.round}" if step.phase in in_rounds else step.phase
        detail = _detail(step, document.item_of(run, step, found), trial.also_scores.get(step.id))
        cost = step.cost_text if step.agent else ""
        return [step.id[:6], phase, step.who, step.status, duration(step.seconds), cost, detail]

    if experiment or len(run.workflow.arms) > 1:
        repetition = f", repetition {trial.repetition}" if run.workflow.repeats > 1 else ""
        score = "" if trial.score is None else f", score {_score(trial.score)}"
        emit(f"Row {one_line(trial.row)}, arm {trial.arm}{repetition}: {trial.status}{score}")
    table(["step", "phase", "who", "status", "time", "cost", "detail"], map(row, found))
    models = (f"{step.member_name} ran {step.model}" for step in found if (step.model or "") not in step.member_name)
    if legend := ", ".join(dict.fromkeys(models)):
        emit(wrapped(f"Models: {one_line(legend, 1000)}", sys.stdout))
    for remark in outcome.remarks(run, trial) if experiment else ():
        emit(remark)
    emit("")
    if experiment and (trial.files or trial.fields):
        without_counts = run.workflow.arms[trial.arm].blind(trial.files, trial.fields)
        outcome.print_result(run, trial.model_copy(update=without_counts))
        emit("")


def _detail(step: StepRecord, item: Any, score: ScoreValue) -> str:
    # Under `for_each` the first field is usually the verdict on the record.
    name = "answer" if item is None or "answer" in step.fields else next(iter(step.fields), "")
    answer = step.fields.get(name)
    parts = [
        item is not None and f"for {one_line(outcome.describe_record(item), 100)}",
        answer is not None and f"{name}: {one_line(str(answer), 60)}",
        score is not None and f"score {_score(score)}",
        step.attempts > 1 and f"{step.attempts} attempts",
        step.changed is not None and ("edited" if step.changed else "unchanged"),
        step.outcome[1],
        step.refused_hosts and f"refused hosts: {', '.join(step.refused_hosts)}",
        step.failure and one_line(step.failure.message),
    ]
    return "; ".join(str(part) for part in parts if part)


def step_in_full(run: RunReader, step: StepRecord) -> None:
    """Print what a step was told in its latest attempt, what it replied, and what it handed back."""
    attempt = run.last_attempt(step.id)
    where = f"row {one_line(step.row, 40)}, {step.arm or 'all arms'}, " if run.workflow.experiment else ""
    tries = f", attempt {step.attempts}" if step.attempts > 1 else ""
    emit(f"Step {step.id}: {where}{step.phase}, round {step.round}, {step.who}{tries}, {step.status}")
    if run.record().rehearsal:
        label_rehearsal(sys.stdout)

    def stored(path: str) -> str | None:
        return run.text(path, MAX_PRINTED_BYTES)

    parts = [
        ("system prompt", step.folder and stored(f"{step.folder}/{SYSTEM_FILE}")),
        ("prompt", (attempt and attempt.prompt) or (step.folder and stored(f"{step.folder}/{PROMPT_FILE}"))),
        ("reply", attempt and attempt.reply),
        ("failure", step.failure and step.failure.message),
        *((name, stored(path) or str(run.folder / path)) for name, path in step.files.items() if not run.is_pruned),
        ("fields", step.fields and json.dumps(step.fields, ensure_ascii=False, indent=2)),
    ]
    for name, text in parts:
        if isinstance(text, str) and text.strip():
            console().print(f"\n--- {printable(name)}", style="bold", soft_wrap=True)
            if is_markdown(name):
                emit_markdown(text)
            else:
                emit(wrapped(text, sys.stdout, hang=0))


_NOTE = (
    f"From each agent's last {agent_stats.WINDOW} steps in live runs; rehearsals don't count. Quality (from grades and "
    "peers' votes) and success start at 0.50. Time and cost are means per step."
)


def agent_records(store: Store, config: Config) -> list[dict[str, Any]]:
    """Return the record of every configured agent, and of each other model that it has been asked for."""
    found = []
    for name, agent in config.agents.items():
        others = [model for model in agent_stats.models(store.database, name) if model != agent.model]
        for member in (Member(agent=name, model=model) for model in (None, *others)):
            model = member.model or agent.model
            stats = agent_stats.read(store.database, name, model)
            found.append(
                {"agent": str(member), "kind": agent.kind, "model": model}
                | {"steps": stats.steps, "failed": stats.failed, "rated": len(stats.marks)}
                | {"quality": stats.quality(), "success": stats.success, "seconds": stats.seconds}
                | {"cost_usd": stats.cost_usd, "out_of_quota_until": stats.out_until}
            )
    return found


def agents(found: list[dict[str, Any]]) -> None:
    def row(each: dict[str, Any]) -> list[str]:
        seconds = sections.NOTHING if each["seconds"] is None else duration(each["seconds"])
        unknown = sections.UNKNOWN if each["steps"] else sections.NOTHING
        cost = unknown if each["cost_usd"] is None else dollars(each["cost_usd"])
        counts = (str(each[key]) for key in ("steps", "failed", "rated"))
        return [each["agent"], *counts, f"{each['quality']:.2f}", f"{each['success']:.2f}", seconds, cost]

    headers = ["Agent", "Steps", "Failed", "Rated", "Quality", "Success", "Time", "Cost"]
    print_table(sections.Table("", headers, list(map(row, found)), _NOTE), console())
    for each in found:
        if until := each["out_of_quota_until"]:
            console().print(f"{one_line(each['agent'])} is out of quota until {_local_time(until)}.", style="yellow")


def _local_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))
