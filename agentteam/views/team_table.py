"""How the members compare: the table of teams with its advice, and the influence that members had on each other."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import yaml

from agentteam.core.text import dollars, plural
from agentteam.experiments import statistics
from agentteam.experiments.analysis import Analysis, ScoreKind
from agentteam.experiments.team_scores import FEWEST_TASKS, FOLDS, MAX_MEMBERS, TeamAnalysis, TeamScore
from agentteam.language.phases.tally import quadratic, read_ballots
from agentteam.language.pipeline import Pipeline, flatten
from agentteam.language.values import Reference, parse_team
from agentteam.runs.teams import spell
from agentteam.store.reader import RunReader
from agentteam.store.records import StepRecord
from agentteam.views import sections

MAX_LISTED = 10  # the most teams of mixed members that are listed; the JSON has them all
_METHODS = {
    "cascade": "In a cascade the third member is asked only if the first two disagree.",
    "in-turn": "In turn, the next member is asked only after a failed test, so the score is the share that any passes. "
    "You reach it only with a check that is as strict as these tests.",
}


def name(team: TeamScore) -> str:
    return ", ".join(_spelled(team.members))


def listed(found: TeamAnalysis) -> list[TeamScore]:
    """The teams that are shown. Several tries of one member are always among them, as the control for mixed teams."""
    unlisted = [team for team in found.teams if len(set(team.members)) > 1][MAX_LISTED:]
    return [team for team in found.teams if team not in unlisted or team == found.advice.team]


def table(found: TeamAnalysis, analysis: Analysis) -> sections.Table:
    rows = [
        [
            name(team),
            team.method,
            sections.score(team.mean, analysis.kind),
            f"{team.calls:.2f}",
            sections.UNKNOWN if team.cost_usd is None else dollars(team.cost_usd),
        ]
        for team in listed(found)
    ]
    headers = ["Team", "Method", sections.mean_name(analysis.kind), "Calls per row", "Cost per row"]
    note = " ".join(_notes(found, analysis, len(found.teams) - len(rows)))
    return sections.Table(sections.titled("Teams", analysis.record.rehearsal), headers, rows, note, text_columns=2)


def _notes(found: TeamAnalysis, analysis: Analysis, unlisted: int) -> Iterator[str]:
    answers = found.answers
    arm = f" in the arm {answers.arm}" if len(analysis.arms) > 1 and answers.arm else ""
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


def advice(run: RunReader, found: TeamAnalysis, analysis: Analysis) -> sections.Verdict | None:
    if analysis.record.rehearsal:
        return None
    if found.edits_repository:
        return _advice_for_build(run, found)
    if not found.is_ranked:
        hint = f"See whether the answers or their matching are at fault: agentteam show {run.id}"
        return sections.Verdict("No advice, since no member got any row right", [hint], False)
    team = found.advice.team
    headline = f"Advice: {name(team)} alone" if team.method == "solo" else f"Advice: a cascade of {name(team)}"
    members = [word for member in _spelled(team.members) for word in ("-m", member)]
    command = shlex.join(["agentteam", "ask", "--method", team.method, *members]) + ' "QUESTION"'
    return sections.Verdict(headline, list(_evidence(found, analysis.kind)), team.method != "solo", command)


def _evidence(found: TeamAnalysis, kind: ScoreKind | None) -> Iterator[str]:
    gap, mean = found.advice.cascade_over_solo, sections.score(found.advice.mean, kind)
    yield f"Expect about {mean} on rows like these, by {FOLDS}-fold cross-validation."
    lead = found.advice.best_over_next
    if found.advice.team.method == "solo" and lead and lead.p is not None and not lead.is_significant:
        yield f"{lead.arms[1]} may be as good ({sections.p_value(lead.p)})."
    if gap is None or gap.p is None or gap.difference is None:
        if found.answers.team_method == "cascade":
            yield "A cascade needs three members, or three tries of one."
        return
    size = sections.difference(gap.difference, kind) + (" points" if kind == "boolean" else "")
    yield f"The best cascade against the best member: {size}."
    yield f"It is ahead in {plural(gap.wins, 'row')}, behind in {gap.losses:,}: {sections.p_value(gap.p)} ({gap.test})."
    if gap.difference > 0 and not gap.is_significant and (gap.rows_for_power or 0) > gap.rows:
        yield f"If the gap is real, about {gap.rows_for_power:,} rows would show it with 80% power."


def _advice_for_build(run: RunReader, found: TeamAnalysis) -> sections.Verdict:
    tasks = len(set(found.answers.rows))
    caveat = "If this code is public, a model may have seen the solutions in training."
    if not (shortlist := found.shortlist):
        more = f"With fewer than {FEWEST_TASKS} the order is mostly chance. `agentteam mine --tasks N` finds more."
        return sections.Verdict(f"No ranking from {plural(tasks, 'task')}", [more, caveat], False)
    best = found.advice.team
    if not best.mean:
        return sections.Verdict(
            f"No member solved any of {tasks:,} tasks", ["Read a few of the tasks and patches."], False
        )
    evidence = []
    for gap in shortlist.gaps:
        size, p = sections.difference(gap.difference or 0, "boolean"), sections.p_value(gap.corrected_p or 0)
        outcome = "significant, so that one is dropped" if gap.is_significant else "inconclusive"
        evidence.append(f"Against {gap.arms[1]}: {size} points, {outcome} ({p}, corrected for all pairs).")
    in_turn = len(shortlist.executors) > 1
    evidence += ["Those who remain take turns, the cheapest for a solved task first."] * in_turn
    lines = _build_settings(run, shortlist.executors)
    is_clear = bool(shortlist.gaps) and not in_turn
    standing = "is ahead" if is_clear else "looks best" if shortlist.gaps else "worked alone"
    interval = sections.interval(statistics.wilson(best.mean * tasks, tasks), "boolean")
    solved = f"{sections.score(best.mean, 'boolean')} of {tasks:,} tasks solved (95% interval {interval})"
    return sections.Verdict(
        f"Advice: {name(best)} {standing}, with {solved}", [*evidence, caveat, "For .agentteam.yaml:"], is_clear, lines
    )


def _build_settings(run: RunReader, executors: Sequence[str]) -> str:
    """Return the lines for `.agentteam.yaml`. They name the check if all tasks have the same one."""
    checks = {row.inputs["check"].text if "check" in row.inputs else None for row in run.rows()}
    keys: dict[str, Any] = {"check": checks.pop()} if len(checks) == 1 and any(checks) else {}
    keys["execute"] = ",".join(_spelled(executors))
    if len(executors) > 1:
        keys["in_turn"] = True
    return yaml.safe_dump({"build": keys}, sort_keys=False, width=10_000).rstrip()


def to_json(found: TeamAnalysis | None, *, rehearsal: bool) -> dict[str, Any]:
    """Teams that work in turn have their own list, since they need tests and so can't be used with `ask`."""
    teams = found.teams if found else []
    return {
        "teams": [_team(each) for each in teams if each.method != "in-turn"],
        "in_turn": [_team(each) for each in teams if each.method == "in-turn"],
        "advice": _advice(found) if found and found.is_ranked and not rehearsal else None,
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
    } | ({"executors": list(found.shortlist.executors)} if found.shortlist else {})


def _spelled(members: Sequence[str]) -> list[str]:
    """Write the members as a user would. The `:1` keeps the end of a name like `llama:7` from being a count."""
    return spell(parse_team([f"{member}:1" for member in members]))


@dataclass
class Influence:
    """Who convinces whom: the quadratic votes that each member gave each other member's proposals."""

    seats: dict[str, None] = field(default_factory=dict)  # in order of appearance
    votes: defaultdict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))
    wins: Counter[str] = field(default_factory=Counter)

    def add(self, tally: StepRecord, ballots: Sequence[Reference], steps: list[StepRecord]) -> None:
        candidates = {step.id: step for step in steps if step.id in tally.fields["scores"]}
        counted = {each.phase for each in ballots}
        cast = [step for step in steps[: steps.index(tally)] if step.phase in counted]
        voters = [step for step in cast if step.round == cast[-1].round and step.status == "ok"]
        self.seats |= dict.fromkeys(step.seat for step in (*candidates.values(), *voters))
        self.wins[candidates[tally.fields["winner"]].seat] += 1
        for ballot in read_ballots(voters, ballots[0].field, list(candidates.values())):
            for candidate, vote in quadratic(ballot.credits).items():
                self.votes[ballot.voter.seat, candidates[candidate].seat].append(vote)

    def mean(self, voter: str | None = None, author: str | None = None) -> float | None:
        """Return the mean vote from `voter` to `author`. Leaving one of them out averages over all members."""
        cells = [self.votes.get((giver, taker)) for giver in self._or_all(voter) for taker in self._or_all(author)]
        return fmean(map(fmean, filled)) if (filled := list(filter(None, cells))) else None

    def _or_all(self, seat: str | None) -> list[str]:
        return list(self.seats) if seat is None else [seat]


def influences(run: RunReader) -> dict[tuple[str, str], Influence]:
    """Return the influence for each arm and tally of ballots, over all rows and rounds."""
    tallies = {name: _ballot_tallies(arm.method) for name, arm in run.workflow.arms.items()}
    found: defaultdict[tuple[str, str], Influence] = defaultdict(Influence)
    for trial in run.trials() if any(tallies.values()) else ():
        phases = tallies[trial.arm]
        steps = run.steps(trial) if phases else []
        for step in steps:
            if step.phase in phases and step.status == "ok":
                found[trial.arm, step.phase].add(step, phases[step.phase], steps)
    return {key: influence for key, influence in found.items() if influence.votes}


def _ballot_tallies(pipeline: Pipeline) -> dict[str, Sequence[Reference]]:
    phases = [phase for phase, _ in flatten(pipeline.phases)]
    return {it.name: counted for it in phases if (counted := it.counted_ballots(pipeline))}
