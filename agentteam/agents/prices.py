"""Prices: the user's own, else list prices from the table that ships with genai-prices. Nothing is fetched."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from agentteam.core.model import Frozen, Tokens

Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_US_ONLY = 1.1  # Anthropic's surcharge for a request that is kept in the US, which the table lacks
# The names that a CLI replaces with a model of its choice.
_ALIAS = r"default|best|opus|opusplan|sonnet|haiku|fable|mythos|pro|flash|flash-lite|auto.*"

Terms = Mapping[str, str]  # how a request was served, where that changes its price


def terms_of(record: Mapping[str, object]) -> dict[str, str]:
    """Read from a reply or its usage how it was served. The vendors and the table use the same names."""
    names = ("service_tier", "speed", "inference_geo")
    return {name: value.lower() for name in names if isinstance(value := record.get(name), str)}


class Price(Frozen):
    """Dollars for a million tokens. Cache reads and writes without a rate of their own cost as much as other input."""

    input: Rate
    cached: Rate | None = None
    cache_write: Rate | None = None
    output: Rate

    def of(self, tokens: Tokens, cache_writes: int) -> float:
        fresh = max(tokens.input - tokens.cached - cache_writes, 0)
        parts = (
            (fresh, self.input),
            (tokens.cached, self.cached),
            (cache_writes, self.cache_write),
            (tokens.output, self.output),
        )
        return sum(count * (self.input if rate is None else rate) for count, rate in parts) / 1e6


@dataclass(frozen=True)
class Listing:
    """A model's entry in the price table."""

    model: str
    seller: str | None = None  # the table's name for a provider, such as "aws"; None means the model's maker
    markup: float = 1  # what the provider charges for tokens, as a multiple of the listed price


@dataclass(frozen=True)
class PriceList:
    configured: Mapping[str, Price] = field(default_factory=dict)  # by model
    listing: Callable[[str], Listing | None] | None = None  # set for a cloud, which has its own names and prices

    def own(self, model: str) -> Price | None:
        """Return the configured price for this exact name, or else for the name without its date or provider."""
        alike = (price for name, price in self.configured.items() if name.lower() == plain_name(model))
        return self.configured.get(model) or next(alike, None)

    def cost(
        self,
        model: str,
        tokens: Tokens,
        *,
        provider: str | None = None,
        url: str | None = None,
        requests: int = 1,
        terms: Terms | None = None,
        **parts: int,
    ) -> float | None:
        """Return the cost in US dollars, or None if the price is unknown.

        `provider` (such as "google") or the API's `url` says whose list price applies; with neither, the model's name
        does. `parts` are further counts under genai-prices' names, such as `output_image_tokens`.
        """
        if price := self.own(model):
            return price.of(tokens, parts.get("cache_write_tokens", 0))
        counts = {"input_tokens": tokens.input, "cache_read_tokens": tokens.cached, "output_tokens": tokens.output}
        listing = self.listing(model) if self.listing else Listing(model, provider)
        return _listed(listing, counts | parts, url, requests, terms or {}) if listing else None

    def worst(self, model: str, tokens: Tokens, **where: Any) -> float | None:
        """Return the most that one request with these counts can cost, given that cache writes may cost extra."""
        plain = self.cost(model, tokens, **where)
        written = self.cost(model, tokens, cache_write_tokens=tokens.input, cache_write_1h_tokens=tokens.input, **where)
        return None if plain is None else max(plain, written or 0)


def is_alias(model: str) -> bool:
    return bool(re.fullmatch(_ALIAS, plain_name(model)))


def plain_name(model: str) -> str:
    """Strip a model's name of its provider, date and variant."""
    name = re.sub(r"^([a-z-]+\.)?(anthropic|openai)\.|-v\d(:0)?(?=$|\[)", "", model.lower().rpartition("/")[2])
    return re.sub(r"(-0)?(\[\w+\]|[-@]\d{8}|-\d{4}-\d\d-\d\d|-\d\d-\d{4}|-00\d|-latest|-customtools)*$", "", name)


def _listed(listing: Listing, counts: Mapping[str, int], url: str | None, requests: int, terms: Terms) -> float | None:
    from genai_prices import Usage, calc_price

    try:
        # Vendors charge more for one long request, not for many short ones, so the average request is priced.
        # Rounding down keeps the parts from adding up to more than their whole.
        usage = Usage(**{name: count * 1024 // requests / 1024 for name, count in counts.items() if count})
        if url:
            price = calc_price(usage, listing.model, provider_api_url=url, price_context=terms)
        else:
            price = calc_price(usage, listing.model, provider_id=listing.seller, price_context=terms)
    except (LookupError, ValueError, OverflowError):  # ValueError: counts that contradict each other
        return None
    markup = _US_ONLY if terms.get("inference_geo") == "us" else listing.markup
    surcharge = float(price.input_price + price.output_price) * (markup - 1)
    return (float(price.total_price) + surcharge) * requests
