"""The arithmetic behind a verdict. Intervals are 95%, and tests are two-sided."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import getitem
from statistics import NormalDist, fmean, stdev, variance

Interval = tuple[float, float]

ALPHA = 0.05
POWER = 0.8
CALIBRATION_BIN = 100
_Z = NormalDist().inv_cdf(1 - ALPHA / 2)
_Z_POWER = NormalDist().inv_cdf(POWER)
_EXACT_WORK = 300_000  # partial sums to visit before a permutation test turns to sampling
_RESAMPLES = 9_999


def wilson(successes: float, total: float) -> Interval:
    share, spread = successes / total, _Z**2 / total
    centre = (share + spread / 2) / (1 + spread)
    reach = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return 0.0 if share == 0 else centre - reach, 1.0 if share == 1 else centre + reach


def accuracy_interval(row_means: Sequence[float], trials: int) -> Interval:
    """Wilson's interval. Repetitions of a row count for more than one only as far as they vary."""
    rows, share = len(row_means), fmean(row_means)
    effective = float(rows)
    if trials > rows > 1 and 0 < share < 1:
        spread = variance(row_means) / rows
        effective = min(trials, max(rows, share * (1 - share) / spread)) if spread else trials
    return wilson(share * effective, effective)


def mean_interval(values: Sequence[float]) -> Interval | None:
    """Student's t interval, or None for fewer than two values."""
    if len(values) < 2:
        return None
    reach = _t_critical(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - reach, fmean(values) + reach


def paired_interval(wins: int, losses: int, rows: int) -> Interval:
    """Tango's score interval for the difference of two accuracies on the same rows."""

    def score(difference: float) -> float:
        b = -wins - losses + (2 * rows - wins + losses) * difference
        root = math.sqrt(max(0, b * b + 8 * rows * losses * difference * (1 - difference)))
        spread = rows * ((root - b) / (2 * rows) + difference * (1 - difference))
        return (wins - losses - rows * difference) / math.sqrt(max(spread, 1e-300))

    seen = (wins - losses) / rows
    return _bisect(lambda d: score(d) > _Z, -1, seen), _bisect(lambda d: score(d) > -_Z, seen, 1)


def mcnemar(wins: int, losses: int) -> float:
    """The exact p-value. Rows on which the arms agree say nothing about which is better."""
    total, ways, tail = wins + losses, 1, 0
    for count in range(min(wins, losses) + 1):
        tail += ways
        ways = ways * (total - count) // (count + 1)
    return min(1.0, 2 * tail / (1 << total))


def permutation(differences: Sequence[float]) -> float:
    """The p-value of flipping the signs of paired differences: exact if that is quick, else sampled."""
    largest = max(map(abs, differences), default=0)
    if not largest:
        return 1.0
    # Whole numbers, so that sums that are equal compare as equal. The unit divides by every small count.
    steps = sorted(step for each in differences if (step := round(each / largest * 720_720_000_000)))
    if len(set(map(abs, steps))) == 1:
        return mcnemar(sum(step > 0 for step in steps), sum(step < 0 for step in steps))
    seen = abs(sum(steps)) - len(steps)  # less a margin for the rounding above
    chances, work = {0: 1.0}, 0
    for step in steps:
        if (work := work + len(chances)) > _EXACT_WORK:
            return _sampled(steps, seen)
        spread: dict[int, float] = defaultdict(float)
        for total, chance in chances.items():
            spread[total + step] += chance / 2
            spread[total - step] += chance / 2
        chances = spread
    return min(1.0, sum(chance for total, chance in chances.items() if abs(total) >= seen))


def _sampled(steps: Sequence[int], seen: int) -> float:
    tables = []  # the sums of eight steps under each of their 256 signings, so one random byte signs eight
    for start in range(0, len(steps), 8):
        sums = [0]
        for step in [*steps[start : start + 8], *[0] * 7][:8]:
            sums = [total + signed for total in sums for signed in (step, -step)]
        tables.append(sums)
    draw = random.Random(0).randbytes
    as_far = sum(abs(sum(map(getitem, tables, draw(len(tables))))) >= seen for _ in range(_RESAMPLES))
    return (as_far + 1) / (_RESAMPLES + 1)


def holm(p_values: Sequence[float]) -> list[float]:
    """Correct p-values for multiple comparisons, by Holm's method."""
    corrected, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[index]))
        corrected[index] = highest
    return corrected


def rows_for_power(differences: Sequence[float], alpha: float = ALPHA) -> int | None:
    """Estimate how many rows would detect a difference of this size with 80% power. None if there is no difference."""
    if len(differences) < 2 or math.isclose(gap := abs(fmean(differences)), 0, abs_tol=1e-12):
        return None
    z = NormalDist().inv_cdf(1 - alpha / 2)
    if set(differences) <= {-1, 0, 1}:  # Connor's formula, corrected for continuity because the test is exact
        split = fmean(map(abs, differences))
        rows = (z * math.sqrt(split) + _Z_POWER * math.sqrt(max(0, split - gap**2))) ** 2 / gap**2 + 1 / gap
    else:  # Guenther's formula for the paired t test, which the permutation test follows closely
        rows = (z + _Z_POWER) ** 2 * (stdev(differences) / gap) ** 2 + z**2 / 2
    return math.ceil(max(rows, math.log2(2 / alpha)))  # with fewer, not even a clean sweep is significant


def calibration_error(answers: Sequence[tuple[float, bool]], *, last_bin: bool = True) -> float | None:
    """HLE's root mean square gap between confidence and accuracy, in bins of 100 answers.

    HLE's own script leaves out the most confident bin: that is `last_bin=False`, which needs two bins.
    """
    ordered = sorted(answers, key=lambda answer: answer[0])
    count = max(1, len(ordered) // CALIBRATION_BIN)
    bins = [ordered[index * CALIBRATION_BIN : (index + 1) * CALIBRATION_BIN] for index in range(count - 1)]
    if last_bin:
        bins.append(ordered[(count - 1) * CALIBRATION_BIN :])
    if not ordered or not bins:
        return None
    squares = (len(each) * fmean(confidence - right for confidence, right in each) ** 2 for each in bins)
    return math.sqrt(sum(squares) / len(ordered))


def chi_square(table: Sequence[tuple[int, int]]) -> float | None:
    """Pearson's p-value for groups of (successes, total) sharing one rate. None if they are too small."""
    rate = sum(hits for hits, _ in table) / max(1, sum(total for _, total in table))
    if len(table) < 2 or min(total for _, total in table) * min(rate, 1 - rate) < 5:
        return None
    half = sum((hits - total * rate) ** 2 / (total * rate * (1 - rate)) for hits, total in table) / 2
    freedom = len(table) - 1
    powers = [index + freedom % 2 / 2 for index in range(freedom // 2)]
    tail = math.erfc(math.sqrt(half)) if freedom % 2 else 0
    return min(1.0, tail + sum(math.exp(-half) * half**power / math.gamma(power + 1) for power in powers))


def _t_critical(freedom: int) -> float:
    if freedom > 200:  # Fisher's expansion is good to seven digits from here on
        return _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)
    return _bisect(lambda t: _t_within(t, freedom) < 1 - ALPHA, 0, 13)


def _t_within(t: float, freedom: int) -> float:
    """The chance that Student's t lies within ±t (Abramowitz and Stegun, 26.7.3 and 26.7.4)."""
    angle, odd = math.atan(t / math.sqrt(freedom)), freedom % 2
    term, total = math.cos(angle) if odd else 1.0, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if odd else math.sin(angle) * total


def _bisect(is_below: Callable[[float], bool], low: float, high: float) -> float:
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if is_below(middle) else (low, middle)
    return (low + high) / 2
