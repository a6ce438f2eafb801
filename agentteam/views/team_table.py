"""The table of teams and its advice, as plain text and as JSON."""

import shlex
from collections.abc import Iterator
from typing import Any

from agentteam.core.text import dollars, plural
from agentteam.experiments.analysis import Analysis
from agentteam.experiments.comparison import ScoreKind
from agentteam.experiments.team_scores import FOLDS, MAX_MEMBERS, TeamAnalysis, TeamScore
from agentteam.language.values import parse_team
from agentteam.runs.ask.teams import spell
from agentteam.views import figures, sections

MAX_LISTED = 10  # of the teams that mix members; the JSON has them all
_METHODS = {
    "cascade": "In a cascade the third member is asked only if the first two disagree.",
    "in-turn": "In turn, the next member is asked only after a failed test, so the score is the share that any passes. "
    "It takes such tests to reach it.",
}


def name(team: TeamScore) -> str:
    return ", ".join(_written(team))


def table(found: TeamAnalysis, analysis: Analysis) -> sections.Table:
    """Several tries of one member are always listed, since they are the fair control for a mixed team."""
    unlisted = [team for team in found.teams if len(set(team.members)) > 1][MAX_LISTED:]
    rows = [
        [
            name(team),
            team.method,
            figures.score(team.mean, analysis.kind),
            f"{team.calls:.2f}",
            figures.UNKNOWN if team.cost_usd is None else dollars(team.cost_usd),
        ]
        for team in found.teams
        if team not in unlisted or team == found.advice.team
    ]
    headers = ["Team", "Method", sections.mean_name(analysis.kind), "Calls per row", "Cost per row"]
    note = " ".join(_notes(found, analysis, len(found.teams) - len(rows)))
    return sections.Table(sections.titled("Teams", analysis.record.rehearsal), headers, rows, note, text_columns=2)


def _notes(found: TeamAnalysis, analysis: Analysis, unlisted: int) -> Iterator[str]:
    answers = found.answers
    arm = f" in the arm {answers.arm}" if len(analysis.arms) > 1 else ""
    yield f"Worked out from each member's first answer to {plural(len(set(answers.rows)), 'row')}{arm}."
    if answers.left_out:
        yield f"That leaves out {plural(answers.left_out, 'trial')} without a score for every member."
    yield from (text for method, text in _METHODS.items() if any(team.method == method for team in found.teams))
    if answers.team_method and len(answers.tries) > MAX_MEMBERS:
        yield f"Only the best {MAX_MEMBERS} of the {len(answers.tries):,} members are put into teams."
    if unlisted:
        yield f"`agentteam report --json` has {plural(unlisted, 'more team')}."
    if analysis.record.rehearsal:
        yield "A real run ends with advice on which to use."


def advice(found: TeamAnalysis, analysis: Analysis) -> sections.Verdict | None:
    if analysis.record.rehearsal:
        return None
    team = found.advice.team
    headline = f"Advice: {name(team)} alone" if team.method == "solo" else f"Advice: a cascade of {name(team)}"
    members = [word for member in _written(team) for word in ("-m", member)]
    command = shlex.join(["agentteam", "ask", "--method", team.method, *members]) + ' "QUESTION"'
    return sections.Verdict(headline, list(_evidence(found, analysis.kind)), team.method != "solo", command)


def _evidence(found: TeamAnalysis, kind: ScoreKind | None) -> Iterator[str]:
    gap, mean = found.advice.cascade_over_solo, figures.score(found.advice.mean, kind)
    yield f"Expect about {mean} on rows like these, by {FOLDS}-fold cross-validation."
    lead = found.advice.best_over_next
    if found.advice.team.method == "solo" and lead and lead.p is not None and not lead.is_significant:
        yield f"{lead.arms[1]} may be as good ({figures.p_value(lead.p)})."
    if gap is None or gap.p is None or gap.difference is None:
        if found.answers.team_method == "cascade":
            yield "A cascade needs three members, or three tries of one."
        return
    size = figures.difference(gap.difference, kind) + (" points" if kind == "boolean" else "")
    yield f"The best cascade against the best member: {size}."
    yield f"It is ahead in {plural(gap.wins, 'row')}, behind in {gap.losses:,}: {figures.p_value(gap.p)} ({gap.test})."
    if gap.difference > 0 and not gap.is_significant and (gap.rows_for_power or 0) > gap.rows:
        yield f"If the gap is real, about {gap.rows_for_power:,} rows would show it with 80% power."


def to_json(found: TeamAnalysis | None, *, rehearsal: bool) -> dict[str, Any]:
    """Teams that work in turn stand apart, since their score takes tests that `ask` doesn't have."""
    teams = found.teams if found else []
    return {
        "teams": [_team(each) for each in teams if each.method != "in-turn"],
        "in_turn": [_team(each) for each in teams if each.method == "in-turn"],
        "advice": _advice(found) if found and not rehearsal else None,
    }


def _team(team: TeamScore) -> dict[str, Any]:
    return vars(team) | {"members": list(team.members)}


def _advice(found: TeamAnalysis) -> dict[str, Any]:
    team = found.advice.team
    gap = found.advice.cascade_over_solo if team.method == "cascade" else None
    return {
        "method": team.method,
        "members": list(team.members),
        "mean": round(found.advice.mean, 10),
        "gain": gap.difference if gap else 0.0,
        "p": gap.p if gap else 1.0,
    }


def _written(team: TeamScore) -> list[str]:
    return spell(parse_team([f"{member}:1" for member in team.members]))  # a model's name may end like a count
