"""What a stored run shows: each arm's score and spending, and how the arms compare. The unit is the row."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from agentteam.core.text import plural
from agentteam.experiments import statistics
from agentteam.experiments.comparison import Comparison, RowScores, ScoreKind, compare
from agentteam.experiments.findings import Findings, find
from agentteam.experiments.statistics import Interval
from agentteam.store import totals
from agentteam.store.reader import RunReader
from agentteam.store.records import RunRecord, TrialRecord
from agentteam.store.totals import Purpose, TrialKey, Usage

FINISHED = ("done", "unmet", "failed")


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
    usage: Usage  # of solving; judges are counted apart
    graded_usage: Usage  # what the correct answers are set against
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
    for purpose, key, usage in totals.usage(run):
        if purpose == "solve":
            solving[key] = usage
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
    """A failed trial is wrong. On a scale of numbers or ranks there is no such value, so it has none."""
    if trial.status == "failed":
        return 0.0 if kind == "boolean" else None
    return float(trial.score) if trial.score is not None and trial.status in FINISHED else None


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
        return sum((solving[key] for key in map(key_of, of) if key in solving), Usage())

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
    if record.sandbox == "none" and run.workflow.experiment:
        yield "Steps ran without a sandbox, so agents could have read each other's work or the references."
