import pytest
from scipy import stats

from agentteam.experiments.analysis import analyse, to_json, verdict
from agentteam.experiments.statistics import paired_interval
from tests.support.recorded import published, recording

pytestmark = pytest.mark.quick


def test_eight_wins_and_three_losses_in_fifty_rows_are_inconclusive():
    analysis = analyse(published())
    document = to_json(analysis)
    assert document["arms"]["mixture"] == {
        "trials": 50,
        "graded": 50,
        "mean": 0.52,
        "interval": pytest.approx([0.385, 0.652], abs=5e-4),
    }
    assert document["arms"]["solo"]["mean"] == 0.42
    assert document["comparisons"] == [
        {
            "arms": ["mixture", "solo"],
            "wins": 8,
            "losses": 3,
            "difference": 0.1,
            "interval": list(paired_interval(8, 3, 50)),
            "p": pytest.approx(0.227, abs=5e-4),
        }
    ]
    assert verdict(analysis.comparisons[0], "boolean") == "mixture +10 points over solo, inconclusive at 50 rows"


def test_judges_and_replaced_steps_are_kept_out_of_an_arms_spending():
    with recording() as it:
        it.trial("a", "solo", True)
        it.trial("b", "solo", None)
        it.step("a", "solo", attempts=2)
        it.step("b", "solo", known_cost_usd=0, open_calls=1, tokens=None)
        it.step("a", "solo", "test", agent=None, verb="run", seconds=500, known_cost_usd=0, tokens=None)
        it.step("a", "solo", "grade", stage="judge", known_cost_usd=3)
        it.step("a", "solo", superseded=True, known_cost_usd=7)
    analysis = analyse(it.run)
    solo = analysis.arms[0]
    assert (solo.usage.calls, solo.usage.seconds, solo.usage.cost_usd, solo.usage.tokens) == (3, 20, None, None)
    assert (solo.graded_usage.cost_usd, solo.graded_usage.tokens) == (0.25, 1000)
    assert {purpose: usage.cost_usd for purpose, usage in analysis.overhead.items()} == {"judge": 3, "replaced": 7}


def test_failed_is_wrong_while_ungraded_and_unfinished_are_left_out():
    with recording() as it:
        for row in "abcd":
            it.trial(row, "solo", True)
        it.trial("a", "team", True, status="unmet")
        it.trial("b", "team", None, status="failed")
        it.trial("c", "team", None, error="the judge failed")
        it.trial("d", "team", None, status="pending")
    analysis = analyse(it.run)
    team = analysis.arms[1]
    assert (team.trials, team.graded, team.failed, team.ungraded, team.unfinished) == (4, 2, 1, 1, 1)
    assert (team.mean, team.mean_without_failed) == (0.5, 1)
    assert [(each.rows, each.losses) for each in analysis.comparisons] == [(2, 1)]
    assert [(each.rows, each.losses) for each in analysis.comparisons_without_failed] == [(1, 0)]


def test_repeating_three_rows_does_not_make_them_thirty():
    with recording(repeats=10) as it:
        for row, right in zip("abc", (10, 9, 7), strict=True):
            for repetition in range(1, 11):
                it.trial(row, "solo", False, repetition=repetition)
                it.trial(row, "team", repetition <= right, repetition=repetition)
    (comparison,) = analyse(it.run).comparisons
    assert (comparison.rows, comparison.wins, comparison.p) == (3, 3, 0.25)
    assert comparison.interval[1] == 1
    assert "inconclusive at 3 rows" in verdict(comparison, "boolean")


def test_the_verdict_goes_by_the_corrected_p_value():
    with recording(("solo", "team", "twin")) as it:
        for row in "abcdef":
            for arm in ("solo", "team", "twin"):
                it.trial(row, arm, arm == "team")
    team, twin = analyse(it.run).comparisons
    assert (team.p, team.corrected_p) == (1 / 32, 1 / 16)
    assert verdict(team, "boolean") == "team +100 points over solo, inconclusive at 6 rows"
    assert verdict(twin, "boolean") == "twin level with solo, inconclusive at 6 rows"


def test_the_lower_rank_wins():
    with recording(kind="rank") as it:
        for number in range(12):
            it.trial(str(number), "solo", 2.0 if number else 1.0)
            it.trial(str(number), "team", 1.0 if number else 2.0)
    analysis = analyse(it.run)
    (comparison,) = analysis.comparisons
    assert (comparison.wins, comparison.losses) == (11, 1)
    assert comparison.p == pytest.approx(stats.binomtest(11, 12).pvalue)
    assert analysis.arms[1].interval[0] == 1
    assert verdict(comparison, "rank") == "team 0.833 places ahead of solo, significant at 12 rows"


def test_a_failed_trial_gets_no_made_up_number():
    with recording(kind="number") as it:
        it.trial("a", "solo", 7.5)
        it.trial("a", "team", None, status="failed")
    analysis = analyse(it.run)
    assert to_json(analysis)["arms"]["team"] == {"trials": 1, "graded": 0, "mean": None, "interval": None}
    assert verdict(analysis.comparisons[0], "number") == "team and solo have no graded row in common"


def test_calibration_comes_from_the_results_confidence():
    assert analyse(published()).arms[1].calibration_error == pytest.approx(0.8 - 0.52)


def test_a_solver_that_copies_label_a_is_found_out():
    with recording(("team",)) as it:
        for number in range(60):
            row = str(number)
            explorers = [it.step(row, "team", "explore", agent=agent) for agent in ("claude", "codex", "gemini")]
            labels = ("ABC" * 2)[number % 3 :]
            it.step(row, "team", inbox={f"explore/{labels[n]}": step.id for n, step in enumerate(explorers)})
            scores = {step.id: step.agent == "claude" for step in explorers}
            it.trial(row, "team", labels[0] == "A", also_scores=scores)
    found = analyse(it.run).arms[0].findings
    assert {name: sum(each) for name, each in found.members.items()} == {"claude": 60, "codex": 0, "gemini": 0}
    assert {name: (sum(each), len(each)) for name, each in found.by_support.items()} == {"minority": (20, 60)}
    assert {label: sum(each) for label, each in found.by_label.items()} == {"A": 20, "B": 0, "C": 0}
    assert found.label_p < 0.001


def test_a_trial_that_settles_early_keeps_its_score_in_later_rounds():
    with recording(("team",)) as it:
        for row, history in {"easy": [(True, True)], "hard": [(False, None), (True, False)]}.items():
            scores = {
                it.step(row, "team", "explore", round=round).id: score
                for round, members in enumerate(history, 1)
                for score in members
            }
            it.trial(row, "team", True, also_scores=scores)
    assert analyse(it.run).arms[0].findings.rounds == {"explore": [[1, 0], [1, 0.5]]}


def test_whatever_changes_the_meaning_of_an_arm_is_flagged():
    with recording(record={"sandbox": "none"}) as it:
        it.trial("a", "team", True)
        it.step("a", "team", model="large", served_model="small", searched=True)
        it.step("a", "team", status="failed")
    assert analyse(it.run).warnings == (
        "team: small answered in place of large in 1 step.",
        "team: 1 step used the web.",
        "team: 1 trial went on without a member that failed.",
        "Steps ran without a sandbox, so agents could have read each other's work or the references.",
    )
