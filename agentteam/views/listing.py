"""What the store holds, as tables for the terminal: the runs, one run's trials and steps, and the agents' records."""

import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from agentteam.config import Config
from agentteam.core.model import Member
from agentteam.core.text import dollars, duration, one_line, printable
from agentteam.runs.repository import Origin
from agentteam.store import RunReader, Store, agent_stats
from agentteam.store.records import RunRecord, StepRecord, TrialRecord
from agentteam.views import outcome
from agentteam.views.terminal import console, emit, label_rehearsal

_FLEXIBLE = ("task", "detail", "description")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table. In a terminal only the column of free text wraps, and in a pipe nothing does."""
    out, grid = console(), Table(box=None, pad_edge=False, header_style="bold")
    if not out.is_terminal:
        out.width = 1000
    for name in header:
        grid.add_column(name, no_wrap=name not in _FLEXIBLE)
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    out.print(grid)


def runs(records: Sequence[RunRecord]) -> None:
    def row(record: RunRecord) -> list[str]:
        cost = "rehearsal" if record.rehearsal else record.cost_text
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(record.created_at))
        origin = Origin.of(record)
        where = f"{one_line(origin.top.name, 24)} ({one_line(origin.branch, 24)}): " if origin else ""
        task = where + one_line(record.title, 40)
        return [record.id, started, one_line(record.workflow, 24), record.status, cost, task]

    table(["run", "started", "workflow", "status", "cost", "task"], map(row, records))


def trials(run: RunReader) -> None:
    def row(trial: TrialRecord) -> list[str]:
        score = "" if trial.score is None else {"True": "yes", "False": "no"}.get(str(trial.score), f"{trial.score:g}")
        arm = trial.arm + (f" #{trial.repetition}" if run.workflow.repeats > 1 else "")
        return [one_line(trial.row, 30), arm, trial.status, score, one_line(trial.error or " ".join(trial.notes), 300)]

    table(["row", "arm", "status", "score", "detail"], map(row, run.trials()))
    emit(f"\nFor a row's steps: agentteam show {run.id} --row ROW\n")


def steps(run: RunReader, trial: TrialRecord) -> None:
    def row(step: StepRecord) -> list[str]:
        cost = step.cost_text if step.agent else ""
        return [step.phase, str(step.round), step.who, step.status, duration(step.seconds), cost, _detail(step)]

    if run.workflow.experiment or len(run.workflow.arms) > 1:
        emit(f"Row {one_line(trial.row)}, arm {trial.arm}: {trial.status}")
    found = run.steps(trial)
    table(["phase", "round", "who", "status", "time", "cost", "detail"], map(row, found))
    models = (f"{step.member_name} ran {step.model}" for step in found if (step.model or "") not in step.member_name)
    if legend := ", ".join(dict.fromkeys(models)):
        emit(f"Models: {one_line(legend, 1000)}")
    for remark in outcome.remarks(run, trial) if run.workflow.experiment else ():
        emit(remark)
    emit("")


def heading(run: RunReader) -> None:
    record = run.record()
    emit(f"Run {run.id}: {record.workflow}, {record.status}, seed {record.seed}, sandbox {record.sandbox}")
    if record.rehearsal:
        label_rehearsal(sys.stdout)
    emit("")


def _detail(step: StepRecord) -> str:
    parts = [
        step.attempts > 1 and f"{step.attempts} attempts",
        step.changed is not None and ("edited" if step.changed else "unchanged"),
        step.outcome[1],
        step.refused_hosts and f"refused hosts: {', '.join(step.refused_hosts)}",
        step.failure and one_line(step.failure.message),
    ]
    return "; ".join(str(part) for part in parts if part)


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


def agents(found: list[dict[str, Any]], console: Console) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column("Agent", overflow="fold")
    for header in ("Steps", "Failed", "Rated", "Quality", "Success", "Time", "Cost"):
        table.add_column(header, justify="right", no_wrap=True)
    for each in found:
        cost = dollars(each["cost_usd"]) if each["cost_usd"] is not None else "unknown" if each["steps"] else "-"
        table.add_row(
            Text(one_line(each["agent"])),
            *(str(each[key]) for key in ("steps", "failed", "rated")),
            *(f"{each[key]:.2f}" for key in ("quality", "success")),
            "-" if each["seconds"] is None else duration(each["seconds"]),
            cost,
        )
    console.print(table)
    for each in found:
        if until := each["out_of_quota_until"]:
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(until))
            console.print(Text(f"{one_line(each['agent'])} is out of quota until {when}.", style="yellow"))
    console.print(Text(_NOTE, style="dim"))
