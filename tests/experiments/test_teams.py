"""The table of teams and its advice, from stored answers."""

import io
import random

import pytest
from rich.console import Console

from agentteam.core.answers import equality
from agentteam.core.model import Failure
from agentteam.experiments.team_scores import FirstAnswer, FirstAnswers, analyse_teams, evaluate
from agentteam.views.report import print_report
from tests.support.recorded import METHOD, compared, published, recording

pytestmark = pytest.mark.quick

READINGS = {answer: equality.read(answer) for answer in ("42", "41", "40", "39")}


def table(run):
    return {(team.method, " ".join(team.members)): team for team in analyse_teams(run).teams}


def shown(run):
    console = Console(file=io.StringIO(), width=80)
    print_report(run, console)
    return console.file.getvalue()


def failed(kind):
    return {"status": "failed", "failure": Failure(kind=kind, message="")}


def advice(answers, seed):
    tries = {
        name: [[FirstAnswer(READINGS[each], float(each == "42"), 1, 0.1) for each in given]]
        for name, given in answers.items()
    }
    rows = list(map(str, range(len(answers["a"]))))
    return evaluate(FirstAnswers("majority", "cascade", rows, tries), "boolean", seed).advice


def test_a_cascade_stops_when_two_agree_and_gives_ties_to_the_best():
    answers = {  # by row: agreement, a tie, a right majority, a wrong one, and two blanks
        "worst": ["41", "40", "42", "41", "41", "41", "41"],
        "best": ["42", "42", "41", "42", "", "42", "42"],
        "next": ["42", "41", "42", "41.0", "", "42", "42"],
    }
    teams = table(compared(answers, costs={"best": 1, "next": 2, "worst": 4}))
    assert [teams["solo", name].mean for name in ("best", "next", "worst")] == pytest.approx([5 / 7, 4 / 7, 1 / 7])
    cascade = teams["cascade", "best next worst"]
    assert (cascade.mean, cascade.calls, cascade.cost_usd) == pytest.approx((5 / 7, 18 / 7, 3 + 4 * 4 / 7))


def test_tries_of_one_agent_are_a_team_and_no_lucky_try_is_picked_out():
    teams = table(compared({"a": ["42", "42"], "a#2": ["42", "41"], "a#3": ["40", "41"], "b": ["39", "39"]}))
    assert set(teams) == {("solo", "a"), ("solo", "b"), ("cascade", "a a a"), ("cascade", "a a b")}
    assert teams["solo", "a"].mean == teams["cascade", "a a a"].mean == 0.5


def test_a_members_own_failure_is_wrong_and_an_outage_leaves_the_row_out():
    found = analyse_teams(compared({"a": ["42", failed("timeout"), failed("overload")], "b": ["41", "41", "42"]}))
    assert [(team.members, team.mean) for team in found.teams] == [(("a",), 0.5), (("b",), 0)]
    assert found.answers.left_out == 1


def test_an_unknown_cost_is_not_free():
    teams = table(compared({"a": ["42", {"open_calls": 1, "fields": {"answer": "41"}}], "b": ["41", "41"]}))
    assert (teams["solo", "a"].cost_usd, teams["solo", "b"].cost_usd) == (None, 0.25)


def test_only_the_best_eight_are_put_into_teams():
    teams = table(compared({f"m{n}": ["42"] * n + ["41"] * (9 - n) for n in range(10)}))
    assert {name for (method, _), team in teams.items() if method == "cascade" for name in team.members} == {
        f"m{n}" for n in range(2, 10)
    }
    assert len(teams) == 10 + 56


def test_without_also_score_there_is_no_table():
    assert analyse_teams(published()) is None


def test_the_member_with_the_worst_rank_is_not_advised():
    with recording(("good", "bad"), "rank") as it:
        it.workflow["arms"] = {name: {"method": METHOD, "member": name} for name in ("good", "bad")}
        for row in "123":
            it.trial(row, "good", 1.0)
            it.trial(row, "bad", 2.0)
    assert "Advice: bad" not in shown(it.run)
    assert analyse_teams(it.run) is None


def test_nobody_is_advised_if_nobody_was_ever_right():
    text = shown(compared({"a": ["41"] * 3, "b": ["40"] * 3}))
    assert "no member got any row right" in text and "Advice:" not in text


def test_the_advice_admits_a_lead_that_may_be_chance():
    text = shown(compared({"a": ["42", "42", "42"], "b": ["42", "42", "41"]}))
    assert "Advice: a alone" in text
    assert "b may be as good" in text
    assert "may be as good" not in shown(compared({"a": ["42"] * 9, "b": ["41"] * 9}))


def test_a_rehearsal_gives_no_advice():
    text = shown(compared({"a": ["42"], "b": ["41"]}, record={"rehearsal": True}))
    assert "Teams: meaningless in a rehearsal" in text
    assert "agentteam ask" not in text


def test_members_that_err_apart_are_advised_as_a_team():
    draw = random.Random(1)
    found = advice({name: draw.choices(list(READINGS), [12, 1, 1, 1], k=400) for name in "abc"}, seed=1)
    assert found.team.method == "cascade"
    assert found.cascade_over_solo.difference == pytest.approx(0.12, abs=0.05)


def test_worse_copies_of_one_member_are_hardly_ever_advised_as_a_team():
    advised = 0
    for seed in range(200):
        draw = random.Random(seed)
        original = draw.choices(list(READINGS), [9, 1, 1, 1], k=draw.choice([30, 100, 300]))
        rate = draw.choice([0.01, 0.05, 0.2])
        copies = {
            name: [draw.choice(["41", "40", "39"]) if draw.random() < rate else each for each in original]
            for name in "bcde"[: draw.randint(2, 4)]
        }
        advised += advice(copies | {"a": original}, seed).team.method != "solo"
    assert advised <= 10


def test_the_best_of_many_equal_members_is_not_credited_with_its_luck():
    seen, expected = [], []
    for seed in range(20):
        draw = random.Random(seed)
        answers = {name: draw.choices(["42", "41"], k=50) for name in "abcdef"}
        seen.append(max(given.count("42") for given in answers.values()) / 50)
        expected.append(advice(answers, seed).mean)
    assert sum(expected) / 20 < 0.54 < sum(seen) / 20
