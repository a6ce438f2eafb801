import itertools

import pytest
from scipy.stats import rankdata

from agentteam.engine.scoring import parse_order, ranks

pytestmark = pytest.mark.quick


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
