"""The end of a run at the terminal: its result, how it went, and any approval that it waits for."""

import json
import sys
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from agentteam.core.text import duration, one_line, plural
from agentteam.language.phases.approve import QUESTION_FILE
from agentteam.language.phases.sandboxed import ITEM_FILE
from agentteam.runs import document
from agentteam.runs.delivery import Delivery
from agentteam.runs.handle import open_approvals
from agentteam.store import RunReader
from agentteam.store.records import StepRecord, TrialRecord
from agentteam.views.report import print_report
from agentteam.views.terminal import (
    console,
    emit,
    emit_markdown,
    is_markdown,
    label_rehearsal,
    print_markdown,
    say,
    say_as_is,
    text_of,
    wrapped,
)

MAX_LINES = 300  # the most that is shown of each file before an approval
MAX_LISTED = 10
_LIMITS = {"--max-calls": "N", "--budget": "USD"}


def present(run: RunReader, delivery: Delivery, quiet: bool) -> None:
    if not quiet:
        result(run)


def result(run: RunReader) -> None:
    """Print an experiment's table, or a trial's first file and its fields, on stdout."""
    if run.workflow.experiment:
        print_report(run, console())
        return
    trials = [trial for trial in run.trials() if trial.files or trial.fields]
    if trials and run.record().rehearsal:
        label_rehearsal(sys.stdout)
    for trial in trials:
        if len(run.workflow.arms) > 1:
            emit(f"== {trial.arm} ==")
        print_result(run, trial)


class RecordResult(NamedTuple):
    record: str
    files: dict[str, str]
    fields: dict[str, Any]


def by_record(run: RunReader, trial: TrialRecord, steps: Sequence[StepRecord]) -> list[RecordResult]:
    """If the result comes from a `for_each` phase or its tally, return each record's part, in the list's order."""
    if not (trial.files or trial.fields):
        return []
    arm = run.workflow.arms[trial.arm]
    done = [step for step in steps if step.stage == "solve" and step.status == "ok"]
    phase = next((name for name in arm.method.result if any(step.phase == name for step in done)), None)
    final = [step for step in done if step.phase == phase]
    found = []
    for step in (step for step in final if step.round == final[-1].round):
        if (item := document.item_of(run, step, steps)) is not None:
            own = arm.blind(step.files, step.fields)  # without a tally's counts, of which only the support is shown
            files, fields = {name: path for name, path in own["files"].items() if name != ITEM_FILE}, own["fields"]
            if step.is_decision and "support" in step.fields:
                fields = fields | {"support": f"{step.fields['support']:.0%}"}
            found.append(RecordResult(describe_record(item), files, fields))
    return found


def describe_record(item: Any) -> str:
    return ", ".join(map(str, item.values())) if isinstance(item, dict) else str(item)


def print_result(run: RunReader, trial: TrialRecord) -> None:
    if not (parts := by_record(run, trial, run.steps(trial))):
        _print_work(run, trial)
    for number, part in enumerate(parts):
        console().print(
            "\n" * bool(number) + one_line(part.record, 2000), style="bold", soft_wrap=not sys.stdout.isatty()
        )
        _print_work(run, part)


def _print_work(run: RunReader, trial: TrialRecord | RecordResult) -> None:
    paths = [run.folder / path for path in trial.files.values()]
    kept = run.kept_answer if isinstance(trial, TrialRecord) else ""
    # A patch is given by its path, since printing it would alter control characters and line ends.
    if paths and paths[0].suffix != ".patch" and (text := kept or text_of(paths[0])) is not None:
        (emit_markdown if is_markdown(paths[0].name) else emit)(text)
        if not (run.is_pruned or run.workflow.experiment):
            say(f"The result is {paths[0]}")
        paths = paths[1:]
    for path in () if run.is_pruned else paths:
        emit(str(path))
    for name, value in trial.fields.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        emit(wrapped(f"{name}: {text}", sys.stdout))


def verdict(run: RunReader) -> None:
    """Print on stderr what went wrong, what the run cost, and how to go on."""
    record, trials, experiment = run.record(), run.trials(), run.workflow.experiment
    troubled = [trial for trial in trials if trial.error]
    for trial in troubled[:MAX_LISTED]:
        say(f"{one_line(trial.row, 40)} {trial.arm}: {trial.error}" if experiment else str(trial.error), "red")
    if len(troubled) > MAX_LISTED:
        say(f"... and {len(troubled) - MAX_LISTED:,} more, which `agentteam show {run.id}` lists.", "red")
    for remark in () if experiment else (remark for trial in trials for remark in remarks(run, trial)):
        say(remark, "yellow")
    questions = open_approvals(run) if record.status in ("paused", "interrupted") else []
    if questions:
        approval(run, questions[0])
    cost = record.cost_text
    took = f", {duration(record.ended_at - record.resumed_at)}" if record.ended_at else ""
    label = " (rehearsal: nothing was spent)" if record.rehearsal else ""
    style = {"done": "green", "failed": "red"}.get(record.status, "yellow")
    files = "Its files were pruned." if run.is_pruned else f"Files: {run.folder}"
    say(f"Run {run.id} {record.status}: {plural(record.calls, 'call')}, cost {cost}{label}{took}. {files}", style)
    if run.is_pruned:
        return
    if count := run.started_over(since=record.resumed_at):
        say(f"{plural(count, 'interrupted step')} could not be continued, and started over.", "yellow")
    if record.reason:
        say(record.reason, "yellow")
    if damaged := record.status != "running" and run.damage_notice():
        say(damaged, "red")
    elif questions:
        say(f"To say yes: agentteam approve {run.id}\nTo say no: agentteam approve {run.id} --reject --comment TEXT")
    elif record.status in ("paused", "interrupted"):
        # If the run paused at a limit, its reason names the flag to raise.
        higher = "".join(f" {flag} {value}" for flag, value in _LIMITS.items() if f"higher {flag}" in record.reason)
        say(f"Finished steps are kept. To go on: agentteam resume {run.id}{higher}")
    elif record.status == "failed" and troubled:
        say(f"To try the failures again: agentteam resume {run.id} --retry-failed")


def remarks(run: RunReader, trial: TrialRecord) -> list[str]:
    """Return what a reader of the result should know about how it came about."""
    found = list(trial.notes)
    for step in run.steps(trial):
        if step.served_model:
            found.append(f"{step.member_name} was asked for {step.model}, but {step.served_model} answered.")
        if step.searched:
            found.append(f"{step.member_name} used the web in {step.phase}.")
    return list(dict.fromkeys(found))


def approval(run: RunReader, step: StepRecord) -> None:
    """Print on stderr the files that a person is to approve, and then the question."""
    blind = step.stage == "judge"  # a grader must not learn the arm, which is part of every path
    for name, path in step.files.items():
        if name == QUESTION_FILE:
            continue
        lines = (text_of(run.folder / path) or "").splitlines()
        say(f"\n{name}" if blind and 0 < len(lines) <= MAX_LINES else f"\n{name} ({run.folder / path})", "bold")
        text = "\n".join(lines[:MAX_LINES])
        if not (text and is_markdown(name) and print_markdown(text, stderr=True)):
            say_as_is(textwrap.indent(text, "  ") or "  It can't be shown here. Open it.")
        if len(lines) > MAX_LINES:
            say(f"  ... and {plural(len(lines) - MAX_LINES, 'more line')}, in that file.", "yellow")
    arm = "" if blind else f", {step.arm or 'all arms'}"
    trial = f"Row {one_line(step.row, 40)}{arm}: " if run.workflow.experiment else ""
    say(f"\n{trial}{(text_of(run.folder / step.files[QUESTION_FILE]) or '').strip()}", "bold")
