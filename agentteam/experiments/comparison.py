"""Two arms on the rows that both have a score for, and what that shows, in plain words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from agentteam.core.text import plural
from agentteam.experiments import statistics
from agentteam.experiments.statistics import Interval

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
    if without_failed is None or not differ(comparison, without_failed):
        return _finding(comparison, kind)
    return f"{_finding(comparison, kind)}; but without failed or refused trials, {_finding(without_failed, kind)}"


def differ(first: Comparison, second: Comparison) -> bool:
    """In which arm is ahead, or in whether that is significant."""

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
    """A share in hundredths, with a decimal only where there is one."""
    hundredths = share * 100 * (1 + 1e-12)  # so that halves round up
    return f"{hundredths:.1g}" if abs(hundredths) < 0.1 else f"{hundredths:.1f}".removesuffix(".0")
