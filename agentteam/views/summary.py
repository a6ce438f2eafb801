"""The closing table of an experiment, and the longer report in the terminal."""

import textwrap

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from agentteam.core.text import one_line, printable
from agentteam.experiments.analysis import analyse
from agentteam.experiments.team_scores import analyse_teams
from agentteam.store.reader import RunReader
from agentteam.views import sections, team_table
from agentteam.views.terminal import label_rehearsal, wrapped


def show(run: RunReader, console: Console, *, in_full: bool = False) -> None:
    analysis = analyse(run)
    if in_full:
        record = analysis.record
        console.print(Text(one_line(f"Run {record.id}, {record.status}: {record.workflow}, {record.title}")))
    if analysis.record.rehearsal:
        label_rehearsal(console.file)
    if in_full or analysis.record.rehearsal:
        console.print()
    for table in sections.tables(run, analysis, in_full=in_full):
        _print(table, console)
    for warning in sections.warnings(analysis, run.workflow):
        console.print(Text(one_line(warning, 400), style="yellow"))
    for verdict in sections.verdicts(analysis):
        _print_verdict(verdict, console)
    if not in_full and any(arm.findings for arm in analysis.arms):
        console.print(Text(f"Who was right, and in which round: agentteam report {run.id}", style="dim"))
    if in_full:
        team_table.show_influence(run, console)
    # With one arm, or one for each member, the teams are what the experiment was run for.
    is_about_members = len(analysis.arms) == 1 or any(arm.member for arm in run.workflow.arms.values())
    if (in_full or is_about_members) and (found := analyse_teams(run)):
        console.print()
        _print(team_table.table(found, analysis), console)
        if advice := team_table.advice(run, found, analysis):
            _print_verdict(advice, console)


def show_table(run: RunReader, table: sections.Table, console: Console) -> None:
    """Print one table, with the warnings that bear on its figures."""
    analysis = analyse(run)
    if analysis.record.rehearsal:
        label_rehearsal(console.file)
    _print(table, console)
    for warning in sections.warnings(analysis, run.workflow):
        console.print(Text(one_line(warning, 400), style="yellow"))


def _print_verdict(verdict: sections.Verdict, console: Console) -> None:
    console.print(Text(one_line(verdict.headline, 400), style="bold"), soft_wrap=True)
    for line in verdict.evidence:
        console.print(Text(wrapped(f"  {line}", console.file)), soft_wrap=True)
    if verdict.command:
        console.print(Text(textwrap.indent(printable(verdict.command), "  "), style="bold"), soft_wrap=True)


def _print(table: sections.Table, console: Console) -> None:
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
    console.print(Text(table.title, style="bold"))
    console.print(grid)
    if table.note:
        console.print(Text(printable(table.note), style="dim"))
    console.print()
