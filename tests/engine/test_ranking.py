import itertools

import pytest
from scipy.stats import rankdata

from agentteam.engine.scoring import contests, parse_order, ranks
from agentteam.store import Store
from agentteam.store.writer import RunWriter
from tests.support.scripted import done, fails

pytestmark = pytest.mark.quick

RANKED = """
inputs: {question: text}
settings: {team: ann, ranker: []}
phases: [{name: solve, ask: $team, need: 1, prompt: $question, writes: answer.md}]
experiment:
  prepare: [{name: fit, run: $question}]
  only_if: fit.passed
  arms: {one: {}, two: {team: [ann, bob]}}
  score: rank
  ranker: $ranker
"""
RUN = ("run", "w.yaml", "--dataset", "rows.jsonl")


def test_ranks_agree_with_scipy():
    for places in itertools.product(range(1, 5), repeat=4):
        assert list(ranks(dict(enumerate(places))).values()) == list(rankdata(places))


@pytest.mark.parametrize("typed", ["B C A", "bca", "b,c,a", " B > C > A "])
def test_an_order_as_people_type_it(typed):
    assert parse_order(typed, "ABC") == {"B": 1, "C": 2, "A": 3}


def test_a_tie_shares_its_ranks():
    assert parse_order("C = A > B", "ABC") == {"A": 1.5, "C": 1.5, "B": 3}


@pytest.mark.parametrize("typed", ["A B", "A B B", "A B C D", "1 2 3", "A < B < C", "A3 B1 C2"])
def test_anything_else_is_not_guessed_at(typed):
    with pytest.raises(ValueError, match="once each"):
        parse_order(typed, "ABC")


@pytest.fixture
def team(project, scripted):
    project.write("w.yaml", RANKED)
    project.rows([{"question": "fit"}, {"question": "unfit"}])
    scripted.agent("run", lambda call: done(0, passed="unfit" not in call.prompt))
    scripted.agent("ann")
    scripted.agent("bob")
    scripted.agent("judge", lambda call: done(1, reasons="", A="1", B="2"))
    return scripted


def test_nobody_is_asked_to_rank_a_row_that_was_left_out(team):
    run = team.json(*RUN, "--set", "ranker=judge")
    assert [call.agent for call in team.calls].count("judge") == 1
    assert [(trial["score"], trial["error"]) for trial in run["trials"][2:]] == [(None, None)] * 2
    with Store() as store:
        assert [contest.row.id for contest in contests(store.find())] == ["1"]


def test_a_retry_keeps_the_ranks_that_a_person_gave_in_another_repetition(team):
    team.agent("bob", lambda call: fails("refused") if call.number == 2 else done())
    team.cli(*RUN, "--repeats", 2, "--jobs", 1)
    with Store() as store, RunWriter(store.find()) as writer:
        for trial in writer.run.trials("1"):
            writer.save_trial(trial.model_copy(update={"score": 1.5}))
    run = team.json("resume", "--retry-failed")
    assert [trial["score"] for trial in run["trials"][:4]] == [1.5, 1.5, 1.5, None]
