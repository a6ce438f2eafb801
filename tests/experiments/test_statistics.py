import math
import random

import numpy as np
import pytest
from scipy import optimize, stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.power import TTestPower
from statsmodels.stats.proportion import proportion_confint

from agentteam.experiments import statistics

pytestmark = pytest.mark.quick

PAIRED = [(8, 3, 50), (0, 0, 10), (5, 0, 5), (0, 7, 9), (4, 4, 8), (1, 0, 1), (310, 255, 2500)]


@pytest.mark.parametrize(("right", "total"), [(26, 50), (0, 3), (3, 3), (1, 1), (700, 2500)])
def test_wilson(right, total):
    assert statistics.wilson(right, total) == pytest.approx(proportion_confint(right, total, method="wilson"))


def test_repetitions_that_always_agree_do_not_narrow_the_interval():
    assert statistics.accuracy_interval([1, 0] * 10, trials=100) == pytest.approx(statistics.wilson(10, 20))


def test_the_interval_over_repeated_rows_covers_the_truth():
    draw = np.random.default_rng(1)
    samples = [list(draw.binomial(4, draw.beta(0.6, 0.9, 30)) / 4) for _ in range(600)]
    intervals = [statistics.accuracy_interval(rows, trials=120) for rows in samples]
    assert 0.93 < np.mean([low <= 0.4 <= high for low, high in intervals]) < 0.98


@pytest.mark.parametrize("count", [2, 3, 4, 9, 50, 201, 202, 2500])
def test_mean_interval(count):
    values = list(np.random.default_rng(count).normal(size=count))
    assert statistics.mean_interval(values) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


@pytest.mark.parametrize(("wins", "losses", "rows"), PAIRED)
def test_mcnemar(wins, losses, rows):
    expected = mcnemar([[rows - wins - losses, wins], [losses, 0]], exact=True).pvalue
    assert statistics.mcnemar(wins, losses) == pytest.approx(expected)


@pytest.mark.parametrize(("wins", "losses", "rows"), PAIRED)
def test_the_paired_interval_ends_where_the_score_test_rejects(wins, losses, rows):
    def score(difference):
        def misfit(lose):
            chances = np.clip([lose + difference, lose, 1 - 2 * lose - difference], 1e-300, 1)
            return -np.dot([wins, losses, rows - wins - losses], np.log(chances))

        bounds = (max(0, -difference), (1 - difference) / 2)
        lose = optimize.minimize_scalar(misfit, bounds=bounds, options={"xatol": 1e-12}).x
        return (wins - losses - rows * difference) / math.sqrt(rows * (2 * lose + difference - difference**2))

    low, high = statistics.paired_interval(wins, losses, rows)
    assert low == -1 if losses == rows else score(low) == pytest.approx(1.96, abs=1e-3)
    assert high == 1 if wins == rows else score(high) == pytest.approx(-1.96, abs=1e-3)


@pytest.mark.parametrize(
    "differences",
    [[1, 2, -1, 0, 2, 1, 1, -2], [0.1, 0.2, -0.3, 0.7, 0.4], [1 / 3, 2 / 3, -1 / 3, 1, 1 / 3], [1, 1, -1]],
)
def test_a_small_permutation_test_is_exact(differences):
    expected = stats.permutation_test((differences,), np.mean, permutation_type="samples").pvalue
    assert statistics.permutation(differences) == pytest.approx(expected)


def test_a_large_permutation_test_is_close_and_repeatable():
    differences = list(np.random.default_rng(3).normal(0.05, 1, 203))
    expected = stats.permutation_test((differences,), np.mean, permutation_type="samples", rng=1).pvalue
    assert 0.05 < expected < 0.95
    assert statistics.permutation(differences) == pytest.approx(expected, abs=0.03)
    assert statistics.permutation(differences) == statistics.permutation(differences[::-1])


def test_no_difference_is_no_evidence():
    assert statistics.permutation([0, 0]) == 1
    assert statistics.rows_for_power([1, -1, 0]) is None


def test_holm():
    p_values = [0.04, 0.001, 0.03, 0.6, 0.03, 0.9]
    assert statistics.holm(p_values) == pytest.approx(multipletests(p_values, method="holm")[1])


@pytest.mark.parametrize(("wins", "losses", "rows"), [(8, 3, 50), (10, 1, 30), (30, 20, 100)])
def test_the_rows_asked_for_give_the_exact_test_its_power(wins, losses, rows):
    needed = statistics.rows_for_power([1] * wins + [-1] * losses + [0] * (rows - wins - losses))
    split = np.arange(needed + 1)
    most_losses = stats.binom.ppf(0.025, split, 0.5) - 1
    rejects = stats.binom.cdf(most_losses, split, losses / (wins + losses))
    assert np.dot(stats.binom.pmf(split, needed, (wins + losses) / rows), rejects) == pytest.approx(0.8, abs=0.025)


def test_rows_for_power_with_numbers():
    differences = [0.5, -1, 2, 0.25, 1, -0.5, 0]
    expected = TTestPower().solve_power(np.mean(differences) / np.std(differences, ddof=1), alpha=0.05, power=0.8)
    assert statistics.rows_for_power(differences) == pytest.approx(expected, abs=1)


def test_calibration_with_and_without_the_last_bin():
    answers = [(0.2, n < 30) for n in range(100)] + [(0.9, n < 75) for n in range(150)]
    random.Random(1).shuffle(answers)
    assert statistics.calibration_error(answers) == pytest.approx(math.sqrt(0.4 * 0.1**2 + 0.6 * 0.4**2))
    assert statistics.calibration_error(answers, last_bin=False) == pytest.approx(math.sqrt(0.4 * 0.1**2))
    assert statistics.calibration_error([(1, True), (0.8, False)]) == pytest.approx(0.4)
    assert statistics.calibration_error(answers[:199], last_bin=False) is None
    assert statistics.calibration_error([]) is None


@pytest.mark.parametrize("groups", [2, 3, 4, 5, 6])
def test_chi_square(groups):
    table = [(20, 40), (12, 35), (25, 41), (18, 30), (9, 28), (15, 33)][:groups]
    expected = stats.chi2_contingency([(hits, total - hits) for hits, total in table], correction=False).pvalue
    assert statistics.chi_square(table) == pytest.approx(expected)
    assert statistics.chi_square([(1, 3), (2, 3)]) is None
