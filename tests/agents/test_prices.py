import pytest

from agentteam.agents.prices import cost
from agentteam.model import Tokens


def test_cached_input_is_cheaper():
    price = cost("gpt-5.4", Tokens(input=1000, cached=400, output=50))
    assert price == pytest.approx((600 * 2.5 + 400 * 0.25 + 50 * 15) / 1e6)


def test_many_short_requests_do_not_pay_the_price_of_a_long_one():
    tokens = Tokens(input=1_000_000)
    assert cost("gpt-5.4", tokens) == pytest.approx(5)
    assert cost("gpt-5.4", tokens, requests=7) == pytest.approx(2.5)


def test_what_cannot_be_priced_is_unknown():
    assert cost("nameless-1", Tokens(input=1)) is None
    assert cost("gpt-5.4", Tokens(input=1), url="http://127.0.0.1:1/v1") is None
    assert cost("gpt-5.4", Tokens(input=1, cached=5)) is None
