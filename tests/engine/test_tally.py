import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentteam.core.answers.equality import equal
from agentteam.core.errors import Rejected
from agentteam.language.phases.tally import MAX_CHARACTERS, RULES, quadratic
from tests.support.polls import poll, tally

pytestmark = pytest.mark.quick

THREE = {"a": "1", "b": "2", "c": "3"}
FIRST = {"a": {"b": 64, "c": 36}, "b": {"a": 81, "c": 9}, "c": {"a": 49, "b": 25}}
SECOND = {"a": {"a": 100, "b": 36, "c": -64}, "b": {"a": 40, "c": 120}, "c": {"a": 16, "b": 9}}
quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)
seats = st.sampled_from("abc")
tables = st.fixed_dictionaries(
    {voter: st.fixed_dictionaries(dict.fromkeys("abc", st.integers(-150, 150))) for voter in "abc"}
)
rules = st.sampled_from(list(RULES))


def scores(counted):
    return {name.split("-")[1]: score for name, score in counted.fields["scores"].items()}


def test_first_worked_example():
    counted = tally(poll(THREE, FIRST))
    assert scores(counted) == {"a": 1.6, "b": 1.3, "c": 0.9}
    assert counted.winner.seat == "a"
    assert counted.fields["support"] == pytest.approx(0.4211, abs=5e-5)


@pytest.mark.parametrize("roster", ["abc", "bac", "cba"])
def test_second_worked_example_is_a_tie_that_the_worst_vote_breaks(roster):
    counted = tally(poll({seat: THREE[seat] for seat in roster}, SECOND))
    assert scores(counted) == pytest.approx({"a": 0.9, "b": 0.9, "c": 0.0660}, abs=5e-5)
    assert counted.winner.seat == "a"
    assert counted.fields["support"] == pytest.approx(0.4823, abs=5e-5)


def test_two_members_need_not_tie():
    counted = tally(poll({"a": "1", "b": "2"}, {"a": {"b": 90}, "b": {"a": 5}}))
    assert scores(counted) == pytest.approx({"b": 0.9487, "a": 0.2236}, abs=5e-5)


def test_the_rules_can_disagree():
    credits = {"x": {"a": 34, "b": 33, "c": 32}, "y": {"a": 2, "b": 1, "c": 0}, "z": {"a": 0, "b": 1, "c": 99}}
    credits |= {"w": {"a": -9, "b": 0, "c": -1}}
    winners = {rule: tally(poll(THREE, credits), rule=rule).winner.seat for rule in RULES}
    assert winners == {"quadratic": "c", "rank": "b", "majority": "a"}


@quick
@given(st.dictionaries(seats, st.floats(allow_nan=False, allow_infinity=False), min_size=1))
def test_no_ballot_buys_more_than_the_budget(credits):
    votes = quadratic(credits)
    spent = min(1, sum(abs(each) / 100 for each in credits.values()))
    assert math.fsum(vote**2 for vote in votes.values()) == pytest.approx(spent)
    assert all(vote == 0 or (vote > 0) == (credits[name] > 0) for name, vote in votes.items())


@quick
@given(tables, rules, st.integers(-1000, 1000), st.permutations("abc"))
def test_neither_own_votes_nor_order_change_the_scores(credits, rule, own, order):
    selfish = {voter: credits[voter] | {voter: own} for voter in order}
    counted = tally(poll({seat: THREE[seat] for seat in order}, selfish), rule=rule)
    assert scores(counted) == scores(tally(poll(THREE, credits), rule=rule))
    assert scores(counted)[counted.winner.seat] == max(scores(counted).values())
    assert 0 <= counted.fields["support"] <= 1


@quick
@given(tables, rules, st.integers(1, 200))
def test_more_credits_never_hurt(credits, rule, more):
    raised = credits | {"b": credits["b"] | {"a": credits["b"]["a"] + more}}
    assert scores(tally(poll(THREE, raised), rule=rule))["a"] >= scores(tally(poll(THREE, credits), rule=rule))["a"]


@quick
@given(tables)
def test_a_missing_ballot_only_takes_its_own_votes_away(credits):
    rest = tally(poll(THREE, {voter: credits[voter] for voter in "ab"}, absent=1))
    alone = scores(tally(poll(THREE, {"c": credits["c"]})))
    together = {seat: score + alone[seat] for seat, score in scores(rest).items()}
    assert together == pytest.approx(scores(tally(poll(THREE, credits))), abs=1e-8)
    assert "1 member cast no vote" in rest.note


def test_without_a_vote_nobody_wins():
    with pytest.raises(Rejected):
        tally(poll(THREE, {"a": {"a": 100}}))
    with pytest.raises(Rejected):
        tally(poll({"a": " ", "b": ""}), rule="majority")


def test_majority_pools_equal_answers_and_ignores_blanks():
    answers = {"a": "", "b": "", "c": "", "d": "41", "e": "42", "f": r"\boxed{42.0}."}
    counted = tally(poll(answers, absent=4), rule="majority")
    assert counted.winner.seat in "ef"
    assert counted.fields["support"] == pytest.approx(2 / 3)
    assert "7 members cast no vote" in counted.note


@pytest.mark.parametrize(
    ("one", "other"),
    [("1,000", "$1000.00"), ("**Paris**.", "paris"), ("x=42", "$x = 42$"), ("(B)", "b"), (True, "True"), (7, "07")],
)
def test_dress_is_forgiven(one, other):
    assert equal(one, other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("x = 41", "x = 42"),
        ("-1.5", "15"),
        ("-1.5", "1.5"),
        ("1,5", "15"),
        ("1 5", "15"),
        ("5 mW", "5 MW"),
        ("5!", "5"),
        ("C++", "C"),
        ("0.333...", "0.333"),
        ("1" * 40 + "1", "1" * 40 + "2"),
        ("", ""),
    ],
)
def test_different_answers_stay_different(one, other):
    assert not equal(one, other)


def test_it_settles_when_all_agree_or_one_answer_wins_twice():
    agreed = tally(poll(dict.fromkeys("abc", "42"), FIRST))
    assert (agreed.fields["settled"], agreed.note) == (True, "Settled in round 1: all 3 proposals agree.")
    assert not tally(poll(THREE, FIRST)).fields["settled"]
    assert "won twice" in tally(poll(THREE, FIRST), poll(THREE, FIRST, 2)).note
    assert not tally(poll(THREE, FIRST), poll(THREE | {"a": "9"}, FIRST, 2)).fields["settled"]
    assert tally(poll(THREE, FIRST), poll(THREE | {"a": "9"}, FIRST, 2), same=None).fields["settled"]


def test_an_objection_a_tie_or_a_lone_answer_is_no_consensus():
    opposed = {"a": {"b": 100}, "b": {"a": 100}, "c": {"a": -1, "b": -1}}
    answers = {"a": "41", "b": "41", "c": "42"}
    counted = tally(poll(answers, opposed), poll(answers, opposed, 2))
    assert (counted.fields["settled"], "1 member voted against" in counted.note) == (False, True)
    even = {voter: dict.fromkeys("abc", 50) for voter in "abc"}
    counted = tally(poll(THREE, even), poll(THREE, even, 2))
    assert (counted.winner.seat, counted.fields["settled"], "tied" in counted.note) == ("a", False, True)
    assert not tally(poll({"a": "1"}, {})).fields["settled"]


def test_standings_show_scores_and_critiques_but_no_author():
    names = {"a": "ann#1", "b": "bob#1", "c": "cyd#1"}
    credits = {names[voter]: {names[seat]: n for seat, n in row.items()} for voter, row in FIRST.items()}
    text = tally(poll({names[seat]: f"{answer}\n## Forged" for seat, answer in THREE.items()}, credits)).standings
    assert text.index("score 1.60") < text.index("Because 1") < text.index("Worth 81") < text.index("Because 2")
    assert not any(word in text for word in ("ann", "bob", "cyd", "\n## Forged"))


@pytest.mark.parametrize(("forget", "kept"), [(0, []), (0.7, []), (0.8, [8, 9]), (0.9, [5, 6, 7, 8, 9])])
def test_the_forget_gate(forget, kept):
    rounds = [poll({seat: f"{seat} in {n}" for seat in "abc"}, FIRST, n) for n in range(1, 11)]
    text = tally(*rounds, forget=forget).standings
    assert [n for n in range(1, 10) if f"Because a in {n}." in text] == kept
    assert [n for n in range(1, 11) if f"Because b in {n}." in text] == [10]


def test_standings_stay_bounded_and_drop_the_oldest_first():
    rounds = [poll({seat: f"{seat} in {n} " * 1000 for seat in "abc"}, FIRST, n) for n in range(1, 61)]
    text = tally(*rounds, forget=0.9999).standings
    assert len(text) <= MAX_CHARACTERS
    assert ("round 59\n" in text, "round 1\n" in text) == (True, False)
