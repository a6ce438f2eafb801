"""Analysing a stored run: each arm's score and spending, how the arms compare, and the results by row and by column.

The statistics count rows, so a row's repetitions are averaged first.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Literal, NamedTuple

from agentteam.core.errors import UsageError, did_you_mean
from agentteam.core.text import one_line, plural
from agentteam.engine.scoring import STORED
from agentteam.experiments import statistics
from agentteam.experiments.datasets.files import key
from agentteam.experiments.statistics import Interval
from agentteam.language.lookup import PLAIN
from agentteam.store import totals
from agentteam.store.reader import BriefStep, RunReader
from agentteam.store.records import TRANSIENT, Row, RunRecord, StepRecord, TrialKey, TrialRecord
from agentteam.store.totals import Purpose, Usage

FINISHED = ("done", "unmet", "failed")

Scores = list[float]
ScoreKind = Literal["boolean", "number", "rank"]
RowScores = Mapping[str, float]  # a row's mean over its repetitions


@dataclass(frozen=True)
class Comparison:
    arms: tuple[str, str]
    rows: int = 0
    wins: int = 0  # rows in which the first arm has the higher score, or the better rank
    losses: int = 0
    difference: float | None = None  # the first arm's mean less the second's
    interval: Interval | None = None
    test: str = ""
    p: float | None = None
    corrected_p: float | None = None  # by Holm's method, for all the run's comparisons
    rows_for_power: int | None = None

    @property
    def is_significant(self) -> bool:
        return self.corrected_p is not None and self.corrected_p < statistics.ALPHA


def compare(
    pairs: Sequence[tuple[str, str]], scores: Mapping[str, RowScores], kind: ScoreKind
) -> tuple[Comparison, ...]:
    found = [_compare(pair, scores[pair[0]], scores[pair[1]], kind, len(pairs)) for pair in pairs]
    corrected = iter(statistics.holm([each.p for each in found if each.p is not None]))
    return tuple(each if each.p is None else replace(each, corrected_p=next(corrected)) for each in found)


def _compare(arms: tuple[str, str], first: RowScores, second: RowScores, kind: ScoreKind, family: int) -> Comparison:
    # Rounded, so that means of the same numbers in another order are a tie.
    differences = [float(f"{first[row]:.14g}") - float(f"{second[row]:.14g}") for row in first if row in second]
    if not differences:
        return Comparison(arms)
    higher, lower = sum(each > 0 for each in differences), sum(each < 0 for each in differences)
    interval: Interval | None
    if kind == "boolean" and set(differences) <= {-1, 0, 1}:
        test, p = "exact McNemar", statistics.mcnemar(higher, lower)
        interval = statistics.paired_interval(higher, lower, len(differences))
    else:
        test, p = "paired permutation", statistics.permutation(differences)
        interval = statistics.mean_interval(differences)
        if interval and kind == "boolean":
            interval = max(-1, interval[0]), min(1, interval[1])
    wins, losses = (lower, higher) if kind == "rank" else (higher, lower)
    needed = statistics.rows_for_power(differences, statistics.ALPHA / family)
    difference = round(fmean(differences), 12)
    return Comparison(arms, len(differences), wins, losses, difference, interval, test, p, rows_for_power=needed)


def verdict(comparison: Comparison, kind: ScoreKind, without_failed: Comparison | None = None) -> str:
    """Put a comparison into words, and add what it would be without failed trials if that is another outcome."""
    if without_failed is None or not differ(comparison, without_failed):
        return _finding(comparison, kind)
    return f"{_finding(comparison, kind)}; but without failed or refused trials, {_finding(without_failed, kind)}"


def differ(first: Comparison, second: Comparison) -> bool:
    """Say whether two comparisons disagree on which arm is ahead, or on whether that is significant."""

    def outcome(comparison: Comparison) -> tuple[bool, bool, bool]:
        gap = comparison.difference or 0
        return gap > 0, gap < 0, comparison.is_significant

    return outcome(first) != outcome(second)


def _finding(comparison: Comparison, kind: ScoreKind) -> str:
    (first, second), difference = comparison.arms, comparison.difference
    if difference is None:
        return f"{first} and {second} have no graded row in common"
    if difference == 0:
        gap = "level with"
    elif kind == "rank":
        gap = f"{abs(difference):.3g} places {'ahead of' if difference < 0 else 'behind'}"
    else:
        size = points(abs(difference)) if kind == "boolean" else f"{abs(difference):.3g}"
        unit = "" if kind == "number" else " point" if size == "1" else " points"
        gap = f"+{size}{unit} over" if difference > 0 else f"{size}{unit} below"
    outcome = "significant" if comparison.is_significant else "inconclusive"
    return f"{first} {gap} {second}, {outcome} at {plural(comparison.rows, 'row')}"


def points(share: float) -> str:
    """Format a share as percentage points, without a trailing ".0"."""
    hundredths = share * 100 * (1 + 1e-12)  # so that halves round up
    return f"{hundredths:.1g}" if abs(hundredths) < 0.1 else f"{hundredths:.1f}".removesuffix(".0")


@dataclass(frozen=True)
class Findings:
    """What `also_score` shows about one arm. `members` and `personas` have a score per step, the rest per trial."""

    # By phase, then by round. A trial that ended early keeps its last score, or later rounds would have only hard rows.
    rounds: dict[str, list[Scores]] = field(default_factory=dict)
    members: dict[str, Scores] = field(default_factory=lambda: defaultdict(list))  # their first answers
    personas: dict[str, Scores] = field(default_factory=lambda: defaultdict(list))
    # The trial's own score, by how many first answers were right: none, minority, half, majority or all.
    by_support: dict[str, Scores] = field(default_factory=lambda: defaultdict(list))
    # The trial's own score where just one was right, by the label that the solver saw that one under.
    by_label: dict[str, Scores] = field(default_factory=lambda: defaultdict(list))

    @property
    def label_p(self) -> float | None:
        return statistics.chi_square([(int(sum(each)), len(each)) for each in self.by_label.values()])


def find(run: RunReader, arm: str, trials: Iterable[TrialRecord]) -> Findings | None:
    """Gather an arm's findings. Return None if none of its steps has a score of its own."""
    found = Findings()
    histories: dict[str, list[dict[int, float]]] = defaultdict(list)
    for trial in (trial for trial in trials if trial.also_scores):
        steps = [step for step in run.steps(trial) if step.stage == "solve" and step.status == "ok"]
        scores = {id: float(score) for id, score in trial.also_scores.items() if score is not None}
        groups: dict[tuple[str, int], list[StepRecord]] = defaultdict(list)
        for step in (step for step in steps if step.id in scores):
            groups[step.phase, step.round].append(step)
        means = {place: fmean(scores[step.id] for step in group) for place, group in groups.items()}
        for phase in dict.fromkeys(phase for phase, _ in groups):
            histories[phase].append({round: mean for (name, round), mean in means.items() if name == phase})
        first = next((group for group in groups.values() if group[0].agent), [])
        for step in first:
            found.members[step.member_name].append(scores[step.id])
            found.personas[step.persona or PLAIN].append(scores[step.id])
        if len(first) > 1 and isinstance(trial.score, bool) and trial.status != "failed":
            right = [step.id for step in first if scores[step.id]]
            found.by_support[_support(len(right), len(first))].append(trial.score)
            if len(right) == 1 and (label := _label(right[0], steps, run.workflow.arms[arm].method.result)):
                found.by_label[label].append(trial.score)
    found.rounds.update({phase: _by_round(each) for phase, each in histories.items()})
    return found if found.rounds else None


def _by_round(histories: Sequence[dict[int, float]]) -> list[Scores]:
    last = max(map(max, histories))
    return [[each[at] for each in histories if (at := min(round, max(each))) in each] for round in range(1, last + 1)]


def _support(right: int, members: int) -> str:
    if right in (0, members):
        return "all" if right else "none"
    return "minority" if right * 2 < members else "half" if right * 2 == members else "majority"


def _label(step_id: str, steps: Sequence[StepRecord], result: Sequence[str]) -> str | None:
    """The letter under which the step that gave the result saw this earlier step."""
    solver = next((step for step in reversed(steps) if step.phase in result and step.agent), None)
    places = (place for place, seen in solver.inbox.items() if seen == step_id) if solver else ()
    return next((place.rpartition("/")[2] for place in places), None)


@dataclass(frozen=True)
class ArmSummary:
    name: str
    trials: int
    graded: int  # with a yes-or-no score, failed trials are among them, as wrong
    failed: int
    refused: int  # a vendor refused a member's request, whether or not the trial then failed
    ungraded: int  # ended well, but have no score
    unfinished: int
    correct: int | None
    mean: float | None
    interval: Interval | None
    mean_without_failed: float | None
    usage: Usage  # without the judges, which are counted separately
    graded_usage: Usage  # of the graded trials alone, for the cost of a correct answer
    calibration_error: float | None
    hle_calibration_error: float | None  # as HLE's script has it
    findings: Findings | None


@dataclass(frozen=True)
class Analysis:
    record: RunRecord
    is_experiment: bool
    kind: ScoreKind | None
    arms: tuple[ArmSummary, ...]
    comparisons: tuple[Comparison, ...]
    comparisons_without_failed: tuple[Comparison, ...]  # in the same order, and without refused trials too
    overhead: Mapping[Purpose, Usage]  # what belongs to no arm
    warnings: tuple[str, ...]


def analyse(run: RunReader) -> Analysis:
    record, workflow, kind = run.record(), run.workflow, run.workflow.score_kind
    trials: dict[str, list[TrialRecord]] = {arm: [] for arm in workflow.arms}
    for trial in run.trials():
        trials[trial.arm].append(trial)
    solving: dict[TrialKey, Usage] = {}
    overhead: dict[Purpose, Usage] = {}
    for purpose, trial_key, usage in totals.usage(run):
        if purpose == "solve":
            solving[trial_key] = usage
        else:
            overhead[purpose] = overhead.get(purpose, Usage()) + usage

    def comparisons(chosen: Mapping[str, Iterable[TrialRecord]]) -> tuple[Comparison, ...]:
        scores = {arm: _row_scores(each, kind) for arm, each in chosen.items()}
        return compare(workflow.compare, scores, kind) if kind else ()

    odd = totals.anomalies(run)
    arms = tuple(_summarise(run, arm, each, solving, odd.refusals) for arm, each in trials.items())
    paired = comparisons(trials)
    if any(arm.failed or arm.refused for arm in arms):
        unfailed = comparisons(
            {arm: [it for it in _unfailed(each) if key_of(it) not in odd.refusals] for arm, each in trials.items()}
        )
    else:
        unfailed = paired
    warnings = tuple(_warnings(run, record, trials, odd))
    return Analysis(record, workflow.experiment, kind, arms, paired, unfailed, overhead, warnings)


def to_json(analysis: Analysis) -> dict[str, Any]:
    arms = {
        arm.name: {"trials": arm.trials, "graded": arm.graded, "mean": arm.mean, "interval": _list(arm.interval)}
        for arm in analysis.arms
    }
    comparisons = [
        {
            "arms": list(each.arms),
            "wins": each.wins,
            "losses": each.losses,
            "difference": each.difference,
            "interval": _list(each.interval),
            "p": each.p,
        }
        for each in analysis.comparisons
    ]
    return {"arms": arms if analysis.is_experiment else {}, "comparisons": comparisons}


def score_of(trial: TrialRecord, kind: ScoreKind | None) -> float | None:
    """With a yes-or-no score, a failed trial counts as wrong. With numbers or ranks, it has no score."""
    if trial.status == "failed":
        return 0.0 if kind == "boolean" else None
    return float(trial.score) if trial.score is not None and trial.status in FINISHED else None


def first_score(step: BriefStep, trial: TrialRecord, kind: ScoreKind | None) -> float | None:
    """The score of a member's first answer. A failed step is wrong, unless an outage caused it."""
    if kind == "boolean" and step.failure_kind not in (None, *TRANSIENT):
        return 0.0
    return None if (score := trial.also_scores.get(step.id)) is None else float(score)


def key_of(trial: TrialRecord) -> TrialKey:
    return trial.row, trial.arm, trial.repetition


def _list(interval: Interval | None) -> list[float] | None:
    return list(interval) if interval else None


def _unfailed(trials: Iterable[TrialRecord]) -> list[TrialRecord]:
    return [trial for trial in trials if trial.status != "failed"]


def _row_scores(trials: Iterable[TrialRecord], kind: ScoreKind | None) -> RowScores:
    scores = defaultdict(list)
    for trial in trials:
        if (score := score_of(trial, kind)) is not None:
            scores[trial.row].append(score)
    return {row: fmean(each) for row, each in scores.items()}


def _summarise(
    run: RunReader, arm: str, trials: Sequence[TrialRecord], solving: Mapping[TrialKey, Usage], refusals: set[TrialKey]
) -> ArmSummary:
    kind = run.workflow.score_kind
    graded = [trial for trial in trials if score_of(trial, kind) is not None]
    rows = list(_row_scores(graded, kind).values())
    unfailed_rows = _row_scores(_unfailed(graded), kind).values()
    confidences = [
        (confidence, trial.score is True)
        for trial in _unfailed(graded)
        if kind == "boolean" and type(confidence := trial.fields.get("confidence")) in (int, float)
        if confidence is not None and 0 <= confidence <= 1
    ]

    def usage(of: Sequence[TrialRecord]) -> Usage:
        return sum((solving[each] for each in map(key_of, of) if each in solving), Usage())

    return ArmSummary(
        name=arm,
        trials=len(trials),
        graded=len(graded),
        failed=sum(trial.status == "failed" for trial in trials),
        refused=sum(key_of(trial) in refusals for trial in trials),
        ungraded=sum(each.status in FINISHED and each.score is None for each in _unfailed(trials)) if kind else 0,
        unfinished=sum(trial.status not in FINISHED for trial in trials),
        correct=sum(score_of(trial, kind) == 1 for trial in graded) if kind == "boolean" else None,
        mean=fmean(rows) if rows else None,
        interval=_interval(rows, len(graded), run) if rows else None,
        mean_without_failed=fmean(unfailed_rows) if unfailed_rows else None,
        usage=usage(trials),
        graded_usage=usage(graded),
        calibration_error=statistics.calibration_error(confidences),
        hle_calibration_error=statistics.calibration_error(confidences, last_bin=False),
        findings=find(run, arm, trials),
    )


def _interval(rows: Sequence[float], trials: int, run: RunReader) -> Interval | None:
    if run.workflow.score_kind == "boolean":
        return statistics.accuracy_interval(rows, trials)
    interval = statistics.mean_interval(rows)
    if interval and run.workflow.score_kind == "rank":
        return max(1, interval[0]), min(len(run.workflow.arms), interval[1])
    return interval


def _warnings(
    run: RunReader, record: RunRecord, trials: Mapping[str, Sequence[TrialRecord]], odd: totals.Anomalies
) -> Iterator[str]:
    for (owner, asked, served), count in odd.substitutes.items():
        yield f"{owner}: {served} answered in place of {asked} in {plural(count, 'step')}."
    for owner, count in odd.searches.items():
        yield f"{owner}: {plural(count, 'step')} used the web."
    for arm, each in trials.items():
        if count := sum(it.status in FINISHED and key_of(it) in odd.failures for it in _unfailed(each)):
            yield f"{arm}: {plural(count, 'trial')} went on without a member that failed."
    for source, count in totals.reused_calls(run):
        yield f"The figures include {plural(count, 'call')} that run {source} made and paid for."
    for reason, count in Counter(filter(None, (it.left_out for it in next(iter(trials.values()))))).items():
        left_out = f"{plural(count // run.workflow.repeats, 'row')} left out, before any call"
        yield f"{left_out}: {reason} `agentteam show --row ID` has the steps."
    if record.sandbox == "none" and run.workflow.experiment:
        yield "Steps ran without a sandbox, so agents could have read each other's work or the references."


def reference_cells(row: Row) -> dict[str, str]:
    """The columns that only the grading sees."""
    return {name: text for name, text in row.columns.items() if not name.endswith(STORED)}


def dataset_cells(run: RunReader, row: Row) -> dict[str, str]:
    """The row as the dataset had it, under the workflow's names. A file is given by the path of the run's copy."""
    cells = {name: str(run.folder / it.path) if it.folder else it.text or "" for name, it in row.inputs.items()}
    cells |= reference_cells(row)
    return cells | {f"dataset.{name}" if name in cells else name: text for name, text in row.other_columns.items()}


class MemberAnswer(NamedTuple):
    member: str
    answer: Any  # None if its step failed
    score: float | None


def member_answers(run: RunReader) -> dict[TrialKey, dict[str, MemberAnswer]]:
    """What each member answered before it saw any other's work, by trial and seat, such as `ann` or `ann#2`."""
    workflow, trials = run.workflow, {key_of(trial): trial for trial in run.trials()}
    scored = {reference.phase: reference.field for reference in workflow.also_score}
    found: dict[TrialKey, dict[str, MemberAnswer]] = defaultdict(dict)
    for name, arm in workflow.arms.items():
        first = arm.method.first_to_ask()
        if not first or not (first.name in scored or (len(first.members) > 1 and "answer" in first.fields(arm.method))):
            continue
        kind = workflow.score_kind if first.name in scored else None
        for trial_key, steps in run.first_round(name, first.name).items():
            for step in steps:
                member, answer = step.seat.rpartition("#")[0], step.fields.get(scored.get(first.name, "answer"))
                score = first_score(step, trials[trial_key], kind)
                found[trial_key][step.seat.removesuffix("#1")] = MemberAnswer(member, answer, score)
    return dict(found)


@dataclass
class Group:
    """The rows that have one value in a column. Each list holds a score for each row that has one."""

    value: str
    rows: int = 0
    arms: dict[str, list[float]] = field(default_factory=dict)
    members: dict[str, list[float]] = field(default_factory=dict)  # their first answers, in any arm


def by_column(run: RunReader, column: str) -> list[Group]:
    """Group the scores by a column of the dataset. A row's repetitions, and a member's tries, are averaged first."""
    kind = run.workflow.score_kind
    if not (run.workflow.experiment and kind):
        raise UsageError(f"Run {run.id} is no experiment with a score, so there is nothing to group. Leave out --by.")
    values, answers = dict(_values(run, column)), member_answers(run)
    arms: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    members: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for trial in run.trials():
        if (score := score_of(trial, kind)) is not None:
            arms[trial.row][trial.arm].append(score)
        for each in answers.get(key_of(trial), {}).values():
            if each.score is not None:
                members[trial.row][each.member].append(each.score)
    groups = {value: Group(value) for value in sorted(set(values.values()), key=_natural_order)}
    for row, value in values.items():
        group = groups[value]
        group.rows += 1
        for into, scores in ((group.arms, arms[row]), (group.members, members[row])):
            for name, each_try in scores.items():
                into.setdefault(name, []).append(fmean(each_try))
    return list(groups.values())


def _values(run: RunReader, column: str) -> Iterator[tuple[str, str]]:
    """Yield each row's id with its value. The column may go by the dataset's name for it or by the workflow's."""
    ours = {key(theirs): name for name, theirs in run.workflow.dataset.columns.items() if isinstance(theirs, str)}
    wanted, known = {key(column), key(ours.get(key(column), column))}, set[str]()
    for row in run.rows():
        cells = dataset_cells(run, row)
        known |= cells.keys()
        yield row.id, next((one_line(text, 200) for name, text in cells.items() if key(name) in wanted), "")
    if wanted.isdisjoint(map(key, known)):
        raise UsageError(
            f"The dataset of run {run.id} has no column '{one_line(column, 60)}'. {did_you_mean(column, known)}"
        )


def _natural_order(value: str) -> tuple[int, float, str]:
    """Numbers come first and by size, then text, and the empty value last."""
    try:
        return 0, float(value), value
    except ValueError:
        return 1 if value else 2, 0, value.casefold() + value
