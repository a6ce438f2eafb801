"""A run as one web page that needs no other file and no network. The page is written a row at a time, so that a run of
any size fits in memory.
"""

import base64
import hashlib
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from typing import Any, TextIO

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from agentteam.core.text import printable
from agentteam.experiments import team_scores
from agentteam.experiments.analysis import Analysis, analyse, key_of, member_answers, reference_cells
from agentteam.experiments.team_scores import analyse_teams
from agentteam.language.schema import Match
from agentteam.runs.ask import COMMAND, Answer, Question
from agentteam.store import totals
from agentteam.store.reader import RunReader
from agentteam.store.records import StepRecord, TrialRecord
from agentteam.views import markdown, outcome, sections, team_table
from agentteam.views.answer import dissent, warning
from agentteam.views.html import charts
from agentteam.views.html.trials import Files, TrialView, grid_row
from agentteam.views.terminal import REHEARSAL

SIGNATURE = '<meta name="generator" content="agentteam">'
_PACK_ABOVE = 2000  # in a run with more steps, rows are compressed until they are opened


def write(run: RunReader, stream: TextIO, grouped: sections.Table | None = None) -> None:
    """Write the page. `grouped` is the table of `report --by`."""
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    analysis, workflow = analyse(run), run.workflow
    trials: dict[str, list[TrialRecord]] = defaultdict(list)
    for trial in run.trials():
        trials[trial.row].append(trial)
    steps, pictures = totals.sizes(run)
    lines, split = [], _split_rows(run)
    answers = member_answers(run) if len(workflow.arms) == 1 else {}
    seats = list(dict.fromkeys(seat for each in answers.values() for seat in each))
    for row in run.rows():
        given = [answers.get(key_of(trial), {}) for trial in trials[row.id]]
        members = [[each[seat] for each in given if seat in each] for seat in seats]
        lines.append(grid_row(row, trials[row.id], workflow, members, members_differ=row.id in split))
        pictures += sum(version.kind == "image" for version in row.inputs.values())
    files = Files(run.folder, steps + len(lines), pictures)
    script, record = _asset("report.js"), analysis.record
    is_packed = steps > _PACK_ABOVE and analysis.is_experiment
    page = templates.get_template("page.html").generate(
        signature=Markup(SIGNATURE),
        style=_asset("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        record=record,
        started=time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(record.created_at)),
        cost=sections.cost(totals.Usage(open_calls=record.open_calls, known_cost_usd=record.known_cost_usd)),
        rehearsal=REHEARSAL,
        analysis=analysis,
        verdicts=sections.verdicts(analysis),
        warnings=sections.warnings(analysis, workflow),
        charts=charts.draw(analysis),
        asked=_asked(run) if record.command == COMMAND else None,
        tables=[
            *filter(None, [grouped]),
            *sections.tables(run, analysis, in_full=True),
            *_influence(run, record.rehearsal),
        ],
        teams=_teams(run, analysis),
        lines=lines,
        seats=seats,
        is_packed=is_packed,
        rows=map(_packed if is_packed else Markup, _rows(run, trials, files, templates, is_packed)),
    )
    stream.writelines(page)


def _asked(run: RunReader) -> dict[str, Any]:
    """What the top of an `ask` page shows. It is for sending on, so it has no path and no attachment's content."""
    question, answer = Question.of(run), Answer(run)
    earlier = [(markdown.with_formulas(asked), markdown.to_html(told)) for asked, told in question.exchanges()]
    verdict = [] if answer.text is None else dissent(answer, with_commands=False)
    heard = (step for step in run.steps(answer.trial) if step.agent and step.status == "ok")
    return {
        "question": Markup(markdown.with_formulas(question.prompt)),
        "attachments": question.attachment_names(run),
        "earlier": [tuple(map(Markup, pair)) for pair in earlier],
        "answer": Markup(markdown.to_html((answer.text or "")[: markdown.MAX_CHARACTERS])),
        "is_cut": len(answer.text or "") > markdown.MAX_CHARACTERS,
        "error": answer.trial.error,
        "verdict": [(line.startswith(" "), Markup(markdown.with_formulas(line))) for line in verdict],
        "warning": warning(answer) if verdict else None,
        "notes": outcome.remarks(run, answer.trial),
        "models": list(dict.fromkeys(map(_model, heard))),
    }


def _model(step: StepRecord) -> str:
    model = step.served_model or step.model or ""
    return step.member_name if model in step.member_name else f"{model} ({step.member_name})"


def _split_rows(run: RunReader) -> set[str]:
    """Return the rows on which members disagree. This matters only with a single arm, as in `compare`."""
    found = team_scores.load(run) if len(run.workflow.arms) == 1 else None
    return found.split_rows(by_vote=isinstance(run.workflow.score, Match)) if found else set()


def _rows(
    run: RunReader, trials: Mapping[str, Sequence[TrialRecord]], files: Files, templates: Environment, is_large: bool
) -> Iterator[str]:
    template, workflow, is_ask = templates.get_template("row.html"), run.workflow, run.record().command == COMMAND
    for row in run.rows():
        references = reference_cells(row).items()
        views = [TrialView(run, row, each, trials[row.id], files) for each in trials[row.id]]
        rewritten = {name: file for name, file in workflow.prepared.items() if name not in workflow.generated}
        yield template.render(
            only_steps=is_ask,
            is_large=is_large,
            inputs=list(views[0].task(rewritten)),
            changes=views[0].given_changes(),
            columns=[files.text(name, text[:5000] + "…" * (len(text) > 5000)) for name, text in references],
            trials=views,
            colours={arm: index for index, arm in enumerate(workflow.arms)},
            is_experiment=workflow.experiment,
            repeats=workflow.repeats,
        )


def _teams(run: RunReader, analysis: Analysis) -> dict[str, Any] | None:
    if not (found := analyse_teams(run)):
        return None
    return {
        "advice": team_table.advice(run, found, analysis),
        "chart": charts.teams_by_cost(found, analysis),
        "table": team_table.table(found, analysis),
    }


def _influence(run: RunReader, is_rehearsal: bool) -> Iterator[sections.Table]:
    note = "Mean votes, from -1 to 1. A row is what a member gave, a column what a member got."
    for (arm, _), votes in team_table.influences(run).items():
        title = f"Influence in {arm}" if run.workflow.experiment else "Influence"
        rows = [
            [voter, *(sections.vote(votes.mean(voter, author)) for author in votes.seats), str(votes.wins[voter])]
            for voter in votes.seats
        ]
        yield sections.Table(sections.titled(title, is_rehearsal), ["Member", *votes.seats, "Wins"], rows, note)


def _packed(html: str) -> Markup:
    return Markup(base64.b64encode(zlib.compress(html.encode(), 4)).decode())


def _as_text(value: Any) -> Any:
    return printable(value) if type(value) is str else value


def _asset(name: str) -> Markup:
    return Markup((resources.files(__package__) / "templates" / name).read_text("utf-8"))
