"""Scores, costs and tokens, spelled the same in every report."""

from agentteam.core.text import dollars
from agentteam.experiments.comparison import ScoreKind, points
from agentteam.experiments.statistics import Interval
from agentteam.store.totals import Usage

NOTHING = "-"
UNKNOWN = "unknown"


def score(value: float | None, kind: ScoreKind | None) -> str:
    if value is None:
        return NOTHING
    return (
        f"{points(value)}%" if kind == "boolean" else f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
    )


def interval(bounds: Interval | None, kind: ScoreKind | None) -> str:
    if bounds is None:
        return NOTHING
    low, high = (score(bound, kind) for bound in bounds)
    return f"{low.removesuffix('%')} to {high}"


def difference(value: float, kind: ScoreKind | None) -> str:
    size = score(abs(value), kind).removesuffix("%")
    return size if size == "0" else f"{'-' if value < 0 else '+'}{size}"


def p_value(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def cost(usage: Usage, per: int = 1) -> str:
    if not usage.open_calls:
        return dollars(usage.known_cost_usd / per)
    return f"≥ {dollars(usage.known_cost_usd / per)}" if usage.known_cost_usd else UNKNOWN


def tokens(usage: Usage, per: int = 1) -> str:
    known = (usage.input_tokens + usage.output_tokens) / per
    text = f"{known / 1e6:,.1f}M" if known >= 999_950 else f"{known / 1e3:.1f}k" if known >= 1000 else f"{known:.0f}"
    return text if not usage.uncounted_calls else f"≥ {text}" if known else UNKNOWN
