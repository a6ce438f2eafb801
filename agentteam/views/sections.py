"""A run's analysis as tables and sentences of plain text, which the terminal and the web page both lay out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from statistics import fmean

from agentteam.core.text import dollars, duration, one_line, plural
from agentteam.engine import scoring
from agentteam.experiments.analysis import (
    Analysis,
    ArmSummary,
    Comparison,
    Group,
    ScoreKind,
    Scores,
    differ,
    points,
    verdict,
)
from agentteam.experiments.statistics import Interval
from agentteam.language.pipeline import flatten
from agentteam.language.resolved import ResolvedWorkflow
from agentteam.language.schema import Match
from agentteam.store import totals
from agentteam.store.reader import RunReader
from agentteam.store.totals import Usage

NOTHING = "-"
UNKNOWN = "unknown"


def score(value: float | None, kind: ScoreKind | None) -> str:
    if value is None:
        return NOTHING
    if kind == "boolean":
        return f"{points(value)}%"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def interval(bounds: Interval | None, kind: ScoreKind | None) -> str:
    if bounds is None:
        return NOTHING
    low, high = (score(bound, kind) for bound in bounds)
    return f"{low.removesuffix('%')} to {high}"


def difference(value: float, kind: ScoreKind | None) -> str:
    size = score(abs(value), kind).removesuffix("%")
    return size if size == "0" else f"{'-' if value < 0 else '+'}{size}"


def p_value(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def vote(mean: float | None) -> str:
    return NOTHING if mean is None else f"{mean:.2f}"


def cost(usage: Usage, per: int = 1) -> str:
    if not usage.open_calls:
        return dollars(usage.known_cost_usd / per)
    return f"≥ {dollars(usage.known_cost_usd / per)}" if usage.known_cost_usd else UNKNOWN


def tokens(usage: Usage, per: int = 1) -> str:
    known = (usage.input_tokens + usage.output_tokens) / per
    text = f"{known / 1e6:,.1f}M" if known >= 999_950 else f"{known / 1e3:.1f}k" if known >= 1000 else f"{known:.0f}"
    return text if not usage.uncounted_calls else f"≥ {text}" if known else UNKNOWN


_MEANS = {"boolean": "Accuracy", "number": "Mean score", "rank": "Mean rank"}
_USAGE = ("Calls", "Cost", "Tokens", "Agent time")
_OVERHEAD = {"prepare": "(prepare)", "judge": "(judges)", "replaced": "(replaced)"}
_SUPPORT = {
    "none": "No member",
    "minority": "A minority",
    "half": "Half",
    "majority": "A majority",
    "all": "All",
}


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    text_columns: int = 1  # this many columns hold text, and the rest figures


@dataclass(frozen=True)
class Verdict:
    headline: str
    evidence: Sequence[str]
    is_significant: bool
    command: str = ""  # a command that follows the advice


def mean_name(kind: ScoreKind | None) -> str:
    return _MEANS[kind or "number"]


def tables(run: RunReader, analysis: Analysis, *, in_full: bool) -> list[Table]:
    """Return the report's tables. `in_full` adds calibration and what `also_score` found."""
    if not analysis.is_experiment:
        return [_members(run, analysis)]
    first = filter(None, [_scores(analysis, run.workflow), _spending(analysis)])
    return [*first, *(_details(analysis) if in_full else ()), *_unreadable(run)]


def _scores(analysis: Analysis, workflow: ResolvedWorkflow) -> Table | None:
    kind, arms = analysis.kind, analysis.arms
    if kind is None:
        return None
    columns: dict[str, Callable[[ArmSummary], str]] = {"Arm": lambda arm: arm.name}
    if kind == "boolean":
        columns["Right"] = lambda arm: f"{arm.correct}/{arm.graded}"
    else:
        columns["Graded"] = lambda arm: f"{arm.graded:,}"
    columns[mean_name(kind)] = lambda arm: score(arm.mean, kind)
    columns["95% interval"] = lambda arm: interval(arm.interval, kind)
    note = ["1 is best."] if kind == "rank" else []
    if any(arm.failed for arm in arms):
        columns["Failed"] = lambda arm: f"{arm.failed:,}"
        note.append(f"Failed trials {'count as wrong' if kind == 'boolean' else 'have no score and are left out'}.")
        if kind == "boolean":
            columns["Without failed"] = lambda arm: score(arm.mean_without_failed, kind)
    if any(arm.refused for arm in arms):
        columns["Refused"] = lambda arm: f"{arm.refused:,}"
        note.append("Refused: a vendor turned a request down, so the trial failed or lacked a member.")
    if any(arm.ungraded for arm in arms):
        columns["Ungraded"] = lambda arm: f"{arm.ungraded:,}"
        note.append("Ungraded trials are left out.")
    note += _authors(workflow)
    if workflow.repeats > 1:
        note.append(f"A row's score is the mean of its {workflow.repeats} repetitions.")
    title = "Scores" if kind != "rank" else "Ranks, model-ranked" if workflow.ranker else "Ranks, by a person"
    rows = [[cell(arm) for cell in columns.values()] for arm in arms]
    return Table(titled(title, analysis.record.rehearsal), list(columns), rows, " ".join(note))


def _authors(workflow: ResolvedWorkflow) -> Iterator[str]:
    """Say who wrote each input that `prepare` can rewrite, since that shapes the scores."""
    for phase, _ in flatten(workflow.prepare.phases):
        for name in workflow.inputs.keys() & {PurePosixPath(file).stem for file in phase.written_files}:
            if phase.members:
                yield f"Each {name} was written by {', '.join(map(str, phase.members))}."
            elif workflow.prepare.is_off(phase):
                yield f"Each {name} is the dataset's own text."


def _spending(analysis: Analysis) -> Table:
    headers = ["Arm", *_USAGE]
    if analysis.kind == "boolean":
        headers += ["Cost per correct", "Tokens per correct", "Time per correct"]
    rows = []
    for arm in analysis.arms:
        spent, row = arm.graded_usage, [arm.name, *_usage(arm.usage)]
        if per := arm.correct:
            row += [cost(spent, per), tokens(spent, per), duration(spent.seconds / per)]
        rows.append(row + [NOTHING] * (len(headers) - len(row)))
    for purpose, usage in analysis.overhead.items():
        rows.append([_OVERHEAD[purpose], *_usage(usage), "", "", ""][: len(headers)])
    return _spending_table(analysis, headers, rows)


def _members(run: RunReader, analysis: Analysis) -> Table:
    rows = [[f"{phase}: {agent}", *_usage(usage)] for phase, agent, usage in totals.usage_by_member(run)]
    return _spending_table(analysis, ["Phase and agent", *_USAGE], rows)


def _usage(usage: Usage) -> list[str]:
    return [f"{usage.calls:,}", cost(usage), tokens(usage), duration(usage.seconds)]


def _spending_table(analysis: Analysis, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    note = "≥: the rest is unknown." if any("≥" in cell for row in rows for cell in row[1:]) else ""
    return Table("Spending: made up in a rehearsal" if analysis.record.rehearsal else "Spending", headers, rows, note)


def verdicts(analysis: Analysis) -> list[Verdict]:
    if analysis.record.rehearsal or analysis.kind is None or not any(arm.graded for arm in analysis.arms):
        return []
    pairs = zip(analysis.comparisons, analysis.comparisons_without_failed, strict=True)
    return [
        Verdict(
            verdict(each, analysis.kind, unfailed),
            list(_evidence(each, unfailed, analysis)),
            each.is_significant and not differ(each, unfailed),
        )
        for each, unfailed in pairs
    ]


def _evidence(each: Comparison, unfailed: Comparison, analysis: Analysis) -> Iterator[str]:
    kind = analysis.kind
    if each.p is None or each.corrected_p is None:
        return
    counts = f"Ahead in {plural(each.wins, 'row')}, behind in {each.losses:,}"
    yield f"{counts}: {p_value(each.p)} ({each.test})."
    if each.corrected_p != each.p:
        yield f"With Holm's correction for several comparisons, {p_value(each.corrected_p)}."
    if each.interval:
        low, high = (difference(bound, kind) for bound in each.interval)
        yield f"The gap's 95% interval is {low} to {high}{' points' if kind == 'boolean' else ''}."
        if (each.interval[0] > 0 or each.interval[1] < 0) != each.is_significant:
            yield "That interval is approximate and uncorrected, so the verdict goes by p."
    changes = (unfailed.rows, unfailed.difference) != (each.rows, each.difference)
    if changes and unfailed.p is not None and unfailed.difference is not None:
        gap = difference(unfailed.difference, kind)
        left_out = "failed or refused" if any(arm.refused for arm in analysis.arms) else "failed"
        yield f"Without {left_out} trials: {gap} at {plural(unfailed.rows, 'row')}, {p_value(unfailed.p)}."
    if not each.is_significant and each.rows_for_power and each.rows_for_power > each.rows:
        yield f"If the gap is real, about {each.rows_for_power:,} rows would show it with 80% power."


def warnings(analysis: Analysis, workflow: ResolvedWorkflow) -> list[str]:
    found = list(analysis.warnings)
    if unfinished := sum(arm.unfinished for arm in analysis.arms):
        found.insert(0, f"The run is {analysis.record.status}: these figures lack {plural(unfinished, 'trial')}.")
    if analysis.kind == "rank" and not workflow.ranker and any(arm.ungraded for arm in analysis.arms):
        found.append(f"Rank the results with `agentteam rank {analysis.record.id}`.")
    return found


def _details(analysis: Analysis) -> list[Table]:
    """The tables for which this run has anything to show."""
    kind = analysis.kind
    found = {arm.name: arm.findings for arm in analysis.arms if arm.findings}
    rounds = {
        f"{arm}: {phase}": {f"Round {number}": each for number, each in enumerate(history, 1)}
        for arm, findings in found.items()
        for phase, history in findings.rounds.items()
        if len(history) > 1
    }
    support = {
        arm: {name: findings.by_support[key] for key, name in _SUPPORT.items() if key in findings.by_support}
        for arm, findings in found.items()
    }
    labels = {arm: dict(sorted(findings.by_label.items())) for arm, findings in found.items()}
    personas = {arm: each.personas for arm, each in found.items() if len(each.personas) > 1}
    tables = [
        _calibration(analysis),
        _cross(f"{mean_name(kind)} by round", "Round", rounds, kind, "A trial that ends early keeps its last score."),
        _cross("First answers, by agent", "Agent", {arm: each.members for arm, each in found.items()}, kind),
        _cross("First answers, by persona", "Persona", personas, kind),
        _cross(
            "Right results, by how many first answers were right", "Right at first", support, kind, _minority(analysis)
        ),
        _cross("Right results, by the label of the only right answer", "Label", labels, kind, _position(analysis)),
    ]
    return [replace(it, title=titled(it.title, analysis.record.rehearsal)) for it in tables if it.rows]


def titled(title: str, is_rehearsal: bool) -> str:
    return f"{title}: meaningless in a rehearsal" if is_rehearsal else title


def _calibration(analysis: Analysis) -> Table:
    arms = [arm for arm in analysis.arms if arm.calibration_error is not None]
    headers = ["Arm", "All answers", "As in HLE's script"][: 3 if any(it.hle_calibration_error for it in arms) else 2]
    rows = [
        [arm.name, *(score(error, "boolean") for error in (arm.calibration_error, arm.hle_calibration_error))]
        for arm in arms
    ]
    note = "The gap between stated confidence and accuracy. Lower is better."
    return Table("Calibration error", headers, [row[: len(headers)] for row in rows], note)


def _cross(
    title: str, corner: str, columns: Mapping[str, Mapping[str, Scores]], kind: ScoreKind | None, note: str = ""
) -> Table:
    """Return a table of means. `columns` holds each column's scores by row, and `corner` is the first header."""
    columns = {name: column for name, column in columns.items() if column}
    order = list(_SUPPORT.values())  # These names have an order of their own, and so do rounds. Others are sorted.
    names = list(dict.fromkeys(name for column in columns.values() for name in column))
    names.sort(key=lambda name: (order.index(name), "") if name in order else (0, "" if corner == "Round" else name))
    rows = [
        [name.removeprefix(f"{corner} "), *(_mean_of(it.get(name), kind) for it in columns.values())] for name in names
    ]
    return Table(title, [corner, *columns], rows, note)


def _mean_of(values: Scores | None, kind: ScoreKind | None) -> str:
    return f"{score(fmean(values), kind)} of {len(values):,}" if values else NOTHING


def by_column(run: RunReader, column: str, groups: Sequence[Group]) -> Table:
    """Return the table of `report --by`, with a column for each arm and for each member whose answers are scored."""
    kind, arms = run.workflow.score_kind, list(run.workflow.arms)
    members = list(dict.fromkeys(name for group in groups for name in group.members))
    rows = [
        [
            one_line(group.value, 60) or "(empty)",
            *(_mean_of(group.members.get(name), kind) for name in members),
            *(_mean_of(group.arms.get(name), kind) for name in arms),
        ]
        for group in groups
    ]
    title = titled(f"{mean_name(kind)} by {one_line(column, 60)}", run.record().rehearsal)
    note = "Each figure is a mean over that many rows. With few rows, a gap may be chance."
    return Table(title, [column, *members, *arms], rows, note)


def _minority(analysis: Analysis) -> str:
    cases = {arm.name: arm.findings.by_support.get("minority") for arm in analysis.arms if arm.findings}
    return "\n".join(
        f"{arm} followed a correct minority in {int(sum(each))} of {plural(len(each), 'trial')}."
        for arm, each in cases.items()
        if each and not analysis.record.rehearsal
    )


def _position(analysis: Analysis) -> str:
    def finding(p: float | None) -> str:
        if p is None:
            return "too few such trials to tell whether the label matters"
        return f"{'the label matters' if p < 0.05 else 'no sign that the label matters'} ({p_value(p)})"

    return "\n".join(
        f"{arm.name}: {finding(arm.findings.label_p)}."
        for arm in analysis.arms
        if arm.findings and arm.findings.by_label and not analysis.record.rehearsal
    )


MAX_LISTED = 10


def unreadable_answers(run: RunReader) -> list[dict[str, str | int | None]]:
    """List the answers that the score couldn't read, and so counted as wrong. No member means a trial's result."""
    return [
        {"row": trial.row, "arm": trial.arm, "repetition": trial.repetition, "member": member or None, "answer": answer}
        for trial in run.trials()
        for member, answer in scoring.unreadable(trial.notes)
    ]


def _unreadable(run: RunReader) -> list[Table]:
    score = run.workflow.score
    if not isinstance(score, Match) or not (found := unreadable_answers(run)):
        return []
    found.sort(key=lambda each: each["member"] is not None)
    rows = [
        [str(each["row"]), f"{each['arm']}: {each['member'] or 'result'}", one_line(str(each["answer"]), 60)]
        for each in found[:MAX_LISTED]
    ]
    results = sum(each["member"] is None for each in found)
    counts = {"result": results, "answer": len(found) - results}
    by_members = " by members" * (len(found) > results)
    note = (
        f"`as: {score.mode}` couldn't read {' and '.join(plural(n, noun) for noun, n in counts.items() if n)}"
        f"{by_members}, counted as wrong. If any is right, change `as` and run `agentteam regrade`."
    )
    more = " `agentteam report --json` lists them all." * (len(found) > MAX_LISTED)
    title = titled("Unreadable answers", run.record().rehearsal)
    return [Table(title, ["Row", "From", "Answer"], rows, note + more, text_columns=3)]
