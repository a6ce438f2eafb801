"""A run's report: as tables in the terminal, as one JSON document, or as a CSV file with a line for each trial."""

import csv
import json
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, TextIO

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from agentteam.core.text import one_line, printable
from agentteam.experiments.analysis import (
    ArmSummary,
    Group,
    analyse,
    dataset_cells,
    key_of,
    member_answers,
    score_of,
    to_json,
    verdict,
)
from agentteam.experiments.team_scores import analyse_teams
from agentteam.store import totals
from agentteam.store.reader import RunReader
from agentteam.store.totals import Usage
from agentteam.views import sections, team_table
from agentteam.views.terminal import label_rehearsal, wrapped

_VOTE_WIDTH = 7  # the columns that one mean vote takes in the table of influence


def print_report(run: RunReader, console: Console, *, in_full: bool = False) -> None:
    """Print the tables and verdicts that end an experiment. `in_full` adds what only the command `report` shows."""
    analysis = analyse(run)
    if in_full:
        record = analysis.record
        console.print(Text(one_line(f"Run {record.id}, {record.status}: {record.workflow}, {record.title}")))
    if analysis.record.rehearsal:
        label_rehearsal(console.file)
    if in_full or analysis.record.rehearsal:
        console.print()
    for table in sections.tables(run, analysis, in_full=in_full):
        print_table(table, console)
    for warning in sections.warnings(analysis, run.workflow):
        console.print(Text(one_line(warning, 400), style="yellow"))
    for each in sections.verdicts(analysis):
        _print_verdict(each, console)
    if not in_full and any(arm.findings for arm in analysis.arms):
        console.print(Text(f"Who was right, and in which round: agentteam report {run.id}", style="dim"))
    if in_full:
        print_influence(run, console)
    # With one arm, or one for each member, the teams are what the experiment was run for.
    is_about_members = len(analysis.arms) == 1 or any(arm.member for arm in run.workflow.arms.values())
    if (in_full or is_about_members) and (found := analyse_teams(run)):
        console.print()
        print_table(team_table.table(found, analysis), console)
        if advice := team_table.advice(run, found, analysis):
            _print_verdict(advice, console)


def print_with_warnings(run: RunReader, table: sections.Table, console: Console) -> None:
    """Print one table, with the warnings that bear on its figures."""
    analysis = analyse(run)
    if analysis.record.rehearsal:
        label_rehearsal(console.file)
    print_table(table, console)
    for warning in sections.warnings(analysis, run.workflow):
        console.print(Text(one_line(warning, 400), style="yellow"))


def print_influence(run: RunReader, console: Console) -> None:
    """Print who voted for whom, if the run has any ballots."""
    note = "Mean votes, from -1 to 1. A row is what a member gave, a numbered column what that member got."
    for (arm, phase), influence in team_table.influences(run).items():
        seats, rows = list(influence.seats), []
        # If a column for each member doesn't fit, only the means are shown.
        authors = seats if (len(seats) + 3) * _VOTE_WIDTH + 20 <= console.width else []
        for number, seat in enumerate(seats, 1):
            means = [*(influence.mean(seat, it) for it in authors), influence.mean(seat), influence.mean(author=seat)]
            rows.append([f"{number} {one_line(seat, 60)}", *map(sections.vote, means), str(influence.wins[seat])])
        where = f"{arm}, {phase}" if len(run.workflow.arms) > 1 else phase
        title = sections.titled(f"Influence ({one_line(where)})", run.record().rehearsal)
        headers = ["Member", *(str(number) for number, _ in enumerate(authors, 1)), "Gave", "Got", "Wins"]
        console.print()
        print_table(sections.Table(title, headers, rows, note), console)


def _print_verdict(verdict: sections.Verdict, console: Console) -> None:
    console.print(Text(one_line(verdict.headline, 400), style="bold"), soft_wrap=True)
    for line in verdict.evidence:
        console.print(Text(wrapped(f"  {line}", console.file)), soft_wrap=True)
    if verdict.command:
        console.print(Text(textwrap.indent(printable(verdict.command), "  "), style="bold"), soft_wrap=True)


def print_table(table: sections.Table, console: Console) -> None:
    headers = [one_line(header, 40) for header in table.headers]
    rows = [[one_line(cell, 200) for cell in row] for row in table.rows]

    def fits() -> bool:
        widths = (max(map(cell_len, "\n".join(column).split("\n"))) for column in zip(headers, *rows, strict=True))
        return sum(width + 2 for width in widths) <= console.width

    # To fit the table, first wrap the headers, then narrow the gaps, and only then wrap the figures.
    if not fits():
        headers = ["\n".join(header.rsplit(" ", 1)) for header in headers]
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, int(fits()), 0, 0))
    for index, header in enumerate(headers):
        grid.add_column(Text(header), justify="left" if index < table.text_columns else "right", overflow="fold")
    for row in rows:
        grid.add_row(*map(Text, row))
    if table.title:
        console.print(Text(printable(table.title), style="bold"))
    console.print(grid)
    if table.note:
        console.print(Text(printable(table.note), style="dim"))
    console.print()


def report_json(run: RunReader, groups: Sequence[Group] | None = None) -> dict[str, Any]:
    analysis = analyse(run)
    record, basics = analysis.record, to_json(analysis)
    comparisons = [
        basic
        | {
            "rows": each.rows,
            "corrected_p": each.corrected_p,
            "rows_for_power": each.rows_for_power,
            "verdict": verdict(each, analysis.kind, unfailed) if analysis.kind and not record.rehearsal else None,
        }
        for basic, each, unfailed in zip(
            basics["comparisons"], analysis.comparisons, analysis.comparisons_without_failed, strict=True
        )
    ]
    return {
        "run": record.id,
        "status": record.status,
        "seed": record.seed,
        "rehearsal": record.rehearsal,
        "cost_usd": record.cost_usd,
        "arms": {arm.name: basics["arms"][arm.name] | _arm(arm) for arm in analysis.arms if analysis.is_experiment},
        "comparisons": comparisons,
        **team_table.to_json(analyse_teams(run), rehearsal=record.rehearsal),
        "unreadable": sections.unreadable_answers(run),
        "judges": _usage(analysis.overhead.get("judge", Usage())),
        "warnings": sections.warnings(analysis, run.workflow),
        **({} if groups is None else {"by": list(map(_group, groups))}),
    }


def _group(group: Group) -> dict[str, Any]:
    def means(scores: Mapping[str, list[float]]) -> dict[str, Any]:
        return {name: {"graded": len(each), "mean": fmean(each)} for name, each in scores.items()}

    return {"value": group.value, "rows": group.rows, "arms": means(group.arms), "members": means(group.members)}


def _arm(arm: ArmSummary) -> dict[str, Any]:
    rounds = arm.findings.rounds if arm.findings else {}
    return {
        "failed": arm.failed,
        "refused": arm.refused,
        "ungraded": arm.ungraded,
        "mean_without_failed": arm.mean_without_failed,
        **_usage(arm.usage),
        "calibration_error": arm.calibration_error,
        "by_round": {phase: [fmean(each) if each else None for each in history] for phase, history in rounds.items()},
    }


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "calls": usage.calls,
        "cost_usd": usage.cost_usd,
        "tokens": usage.tokens,
        "seconds": round(usage.seconds, 3),
    }


_COLUMNS = (
    *("run", "rehearsal", "row", "arm", "repetition", "status", "score", "error"),
    *("calls", "cost_usd", "input_tokens", "output_tokens", "agent_seconds", "judge_cost_usd"),
)
CSV_SIGNATURE = ",".join(_COLUMNS[:8])
_MAX_CELL = 30_000  # Excel holds 32,767 characters
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?(e[-+]?\d+)?")
# This finds text that a spreadsheet would run. Where the comma is the decimal mark, a spreadsheet also starts a new
# cell after each semicolon and line break.
_FORMULA = re.compile(r"""(^|[;\t\n])(?=[ "]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")


def write_csv(run: RunReader, stream: TextIO) -> None:
    """Write each trial with its result, its members' answers and its row of the dataset, so that no join is needed."""
    trials, kind, rehearsal = run.trials(), run.workflow.score_kind, run.record().rehearsal
    spent, answers = {(purpose, key): usage for purpose, key, usage in totals.usage(run)}, member_answers(run)
    fields = _all_names(trial.fields for trial in trials)
    seats = _all_names(answers.values())
    columns = _all_names(dataset_cells(run, row) for row in run.rows())
    header = [*_COLUMNS, *(f"result.{name}" for name in fields)]
    header += [f"{seat}.{what}" for seat in seats for what in ("answer", "score")]
    header += [f"dataset.{name}" if name in header else name for name in columns]
    writer = csv.writer(stream)
    writer.writerow(map(_cell, header))
    rows, row = run.rows(), None
    for trial in trials:
        if row is None or row.id != trial.row:  # trials and rows are stored in the same order
            row = next((each for each in rows if each.id == trial.row), None)
        usage, judging = (spent.get((purpose, key_of(trial)), Usage()) for purpose in ("solve", "judge"))
        tokens = (None, None) if usage.tokens is None else (usage.input_tokens, usage.output_tokens)
        cells = [run.id, rehearsal, trial.row, trial.arm, trial.repetition, trial.status]
        cells += [_score(score_of(trial, kind)), trial.error]
        cells += [usage.calls, usage.cost_usd, *tokens, round(usage.seconds, 3), judging.cost_usd]
        cells += map(trial.fields.get, fields)
        for member in map(answers.get(key_of(trial), {}).get, seats):
            cells += [member.answer, _score(member.score)] if member else [None, None]
        cells += map((dataset_cells(run, row) if row else {}).get, columns)
        writer.writerow(map(_cell, cells))


def _all_names(records: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record))


def _score(score: float | None) -> float | None:
    return int(score) if score is not None and score.is_integer() else score


def _cell(value: Any) -> str:
    """An unknown value is empty. An apostrophe keeps a spreadsheet from running text as a formula."""
    if value is None:
        return ""
    text = printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    if not _NUMBER.fullmatch(text):
        text = _FORMULA.sub(r"\1'", text)
    return text if len(text) <= _MAX_CELL else f"{text[:_MAX_CELL]}…"
