"""List prices, from the table that ships with genai-prices. Nothing is fetched."""

from agentteam.model import Tokens


def cost(
    model: str,
    tokens: Tokens,
    *,
    provider: str | None = None,
    url: str | None = None,
    requests: int = 1,
    **parts: int,
) -> float | None:
    """US dollars, or None if the price is unknown.

    `provider` (such as "google") or the API's `url` says whose price applies; with neither, the model's name
    does. `parts` are further counts under genai-prices' names, such as `output_image_tokens`.
    """
    from genai_prices import Usage, calc_price

    counts = {
        "input_tokens": tokens.input,
        "cache_read_tokens": tokens.cached,
        "output_tokens": tokens.output,
    }
    # Vendors charge more for one long request, not for many short ones, so the average request is priced.
    # Rounding down keeps the parts from adding up to more than their whole.
    usage = Usage(**{name: count * 1024 // requests / 1024 for name, count in (counts | parts).items() if count})
    try:
        if url:
            price = calc_price(usage, model, provider_api_url=url)
        else:
            price = calc_price(usage, model, provider_id=provider)
    except (LookupError, ValueError):  # ValueError: counts that contradict each other
        return None
    return float(price.total_price) * requests
