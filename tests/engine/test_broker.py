import itertools
import math
import time
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentteam.config import AgentConfig, Config
from agentteam.core.errors import Rejected
from agentteam.core.model import Failure
from agentteam.engine import broker
from agentteam.language.pipeline import TeamRequest
from agentteam.store import Store, agent_stats
from agentteam.store.records import TrialRecord
from tests.support.agent_stats import record
from tests.support.polls import step

pytestmark = pytest.mark.quick

quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)
CONFIG = Config(agents={name: AgentConfig(kind="command", command="true") for name in "abcd"})
CRASH = {"status": "failed", "failure": Failure(kind="crash", message="It fell over.")}


@pytest.fixture
def store():
    with Store() as opened:
        yield opened


def choose(store, calls=1, personas=(), config=CONFIG, **request):
    request = TeamRequest.model_validate({"choose_from": list("abcd")} | request)
    return broker.choose(store.database, config, request, calls=calls, personas=personas)


def team(store, **request):
    return "".join(map(str, choose(store, **request).members))


def graded(store, member, score, **more):
    work = record(store, member, **more)
    with store.database:
        trial = TrialRecord(row=work.row, arm=work.arm, position=int(work.row), score=score, files=work.files)
        trial.save(store.database, run="live")


@quick
@given(
    st.lists(st.tuples(st.integers(1, 6), st.integers(0, 9)), max_size=9),
    st.integers(0, 30) | st.just(math.inf),
    st.integers(1, 5),
    st.integers(1, 9),
)
def test_the_knapsack_agrees_with_brute_force(items, budget, least, most):
    values, costs = [value for value, _ in items], [cost for _, cost in items]
    sizes = range(least, most + 1)
    subsets = [each for size in sizes for each in itertools.combinations(range(len(items)), size)]
    ranked = [(-sum(values[i] for i in each), sum(costs[i] for i in each), each) for each in subsets]
    allowed = [entry for entry in ranked if entry[1] <= budget]
    assert broker.best(values, costs, budget, sizes) == (min(allowed)[2] if allowed else None)


@quick
@given(st.lists(st.lists(st.integers(0, 9), min_size=3, max_size=3), min_size=1, max_size=5))
def test_assignment_agrees_with_brute_force(fits):
    def total(columns):
        return sum(row[column] for row, column in zip(fits, columns, strict=True))

    deck = [0, 0, 1, 1, 2]
    found = broker.assign(fits, [2, 2, 1])
    assert Counter(found) <= Counter(deck)
    assert total(found) == max(map(total, itertools.permutations(deck, len(fits))))


def test_the_broker_agrees_with_brute_force_on_its_records(store):
    facts = {"a": (9, 0, 60), "b": (2, 0, 45), "c": (2, 1, 45), "d": (1, 6, 5)}  # successes, failures, cents
    for name, (good, bad, cents) in facts.items():
        record(store, name, good, known_cost_usd=cents / 100)
        if bad:
            record(store, name, bad, **CRASH)
    teams = ["".join(each) for size in (2, 3) for each in itertools.combinations("abcd", size)]
    for budget in range(100, 340, 10):
        affordable = [each for each in teams if 2 * sum(facts[name][2] for name in each) <= budget]
        wanted = max(affordable, key=lambda each: sum((facts[n][0] + 1) / (sum(facts[n][:2]) + 2) for n in each))
        assert team(store, calls=2, budget=budget / 100, at_least=2, at_most=3) == wanted


def test_rehearsals_and_other_models_do_not_count(store):
    record(store, "a", 9, rehearsal=True, **CRASH)
    record(store, "a/other", 9, **CRASH)
    assert agent_stats.read(store.database, "a", None) == agent_stats.AgentStats()
    assert team(store, choose_from=["a/other", "a"], at_most=1) == "a"


def test_a_newcomer_stands_between_the_good_and_the_bad(store):
    for _ in range(4):
        graded(store, "a", False)
        graded(store, "c", True)
    graded(store, "c", None)
    assert agent_stats.read(store.database, "c", None).quality() == 5 / 6
    lineup = choose(store, at_most=2)
    assert [str(member) for member in lineup.members] == ["b", "c"]
    assert "b (quality 0.50, success 0.50, new, $0.05 assumed)" in lineup.explanation


def test_peer_votes_count_where_there_is_no_grade(store):
    work = record(store, "a")
    scores = {work.id: 1.3, "above": 1.6, "below": 0.9, "level": 1.3, "last": -1}
    step("elect", "", row=work.row, verb="tally", fields={"scores": scores}).save(store.database, run="live")
    assert [mark.value for mark in agent_stats.read(store.database, "a", None).marks] == [2.5 / 4]


def test_only_the_latest_steps_count(store):
    record(store, "a", 5, **CRASH)
    record(store, "a", agent_stats.WINDOW)
    assert agent_stats.read(store.database, "a", None).failed == 0


def test_an_agent_out_of_quota_is_passed_over_until_it_lifts(store):
    def spend(name, seconds):
        record(
            store, name, status="pending", failure=Failure(kind="quota", message="", resets_at=time.time() + seconds)
        )

    spend("a", 600)
    spend("b", -1)
    spend("c", 600)
    record(store, "c")
    assert team(store) == "bcd"
    assert "a is passed over: it is out of quota until" in choose(store).explanation


def test_an_unknown_cost_is_not_free_and_a_budget_may_be_met_exactly(store):
    record(store, "a", open_calls=1)
    with pytest.raises(Rejected, match=r"'budget: 0\.01'.*\$0\.05"):
        choose(store, choose_from=["a"], budget=0.01)
    priced = Config(agents={"a": AgentConfig(kind="command", command="true", cost_per_call=0.1)})
    assert team(store, config=priced, choose_from=["a:5"], budget=0.3) == "aaa"


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"at_least": 5}, "'at_least: 5'"),
        ({"at_least": 3, "at_most": 2}, "'at_most: 2'"),
        ({"at_least": 4, "time": "5m", "calls": 2}, "a is passed over: it takes about 400 s"),
        ({"choose_from": ["a:65"]}, "at most 64"),
    ],
)
def test_an_impossible_request_names_its_limit(store, request_, words):
    record(store, "a", seconds=200)
    with pytest.raises(Rejected, match=words):
        choose(store, **request_)


def test_members_get_the_personas_they_did_best_with(store):
    request = {"choose_from": ["a", "b"], "personas": ["plain", "contrarian", "professor"]}
    assert choose(store, **request).personas == ()
    for member, persona in (("a", "professor"), ("a", "contrarian"), ("b", "contrarian")):
        graded(store, member, True, persona=persona)
    assert choose(store, **request).personas == ("professor", "contrarian")
