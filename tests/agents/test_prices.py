import pytest

from agentteam.agents.prices import Price, PriceList
from agentteam.core.model import Tokens

pytestmark = pytest.mark.quick

cost = PriceList().cost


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


def test_a_configured_price_comes_before_the_table_and_covers_dated_names():
    prices = PriceList(
        {"GPT-5.4": Price(input=1, cached=0.1, cache_write=2, output=10), "new": Price(input=3, output=4)}
    )
    tokens = Tokens(input=1000, cached=400, output=50)
    for name in ("gpt-5.4", "openai/gpt-5.4-2026-03-05"):
        assert prices.cost(name, tokens, cache_write_tokens=100) == pytest.approx((500 + 40 + 200 + 500) / 1e6)
    assert prices.cost("new", tokens, cache_write_tokens=100) == pytest.approx((3000 + 200) / 1e6)
    assert prices.cost("gpt-5.4-mini", tokens) == cost("gpt-5.4-mini", tokens)


@pytest.mark.parametrize(
    ("model", "provider", "dearest_input", "output"),
    [
        ("claude-opus-5-6", "anthropic", 8, 20),
        ("gpt-6.3-astra", "openai", 10, 40),
        ("gemini-3.1-pro-preview", "google", 2, 12),
    ],
)
def test_the_worst_case_takes_the_dearest_kind_of_input(model, provider, dearest_input, output):
    worst = PriceList().worst(model, Tokens(input=1000, output=100), provider=provider)
    assert worst == pytest.approx((1000 * dearest_input + 100 * output) / 1e6)
