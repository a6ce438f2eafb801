"""The broker's two exact searches. They work on whole numbers, so no rounding decides a choice."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

MAX_STATES = 50_000  # that the assignment of personas may visit


class Pick(NamedTuple):
    """Ordered so that the best comes first: more value, then less cost, then earlier items."""

    loss: int  # the value, negated
    cost: int
    items: tuple[int, ...]


def best(values: Sequence[int], costs: Sequence[int], budget: float, sizes: range) -> tuple[int, ...] | None:
    """The indices of the most valuable subset within the budget and of an allowed size, if there is one."""
    # For each size, only the subsets that no other of that size beats in both value and cost.
    fronts = [[Pick(0, 0, ())]] + [[] for _ in range(min(len(values), sizes.stop - 1))]
    for index, (value, cost) in enumerate(zip(values, costs, strict=True)):
        for size in range(len(fronts) - 1, 0, -1):
            grown = [
                Pick(pick.loss - value, pick.cost + cost, (*pick.items, index))
                for pick in fronts[size - 1]
                if pick.cost + cost <= budget
            ]
            fronts[size] = _unbeaten(fronts[size] + grown)
    winners = [front[0] for size, front in enumerate(fronts) if front and size in sizes]
    return min(winners).items if winners else None


def _unbeaten(picks: list[Pick]) -> list[Pick]:
    kept: list[Pick] = []
    for pick in sorted(picks):
        if not kept or pick.cost < kept[-1].cost:
            kept.append(pick)
    return kept


def assign(fits: Sequence[Sequence[int]], copies: Sequence[int]) -> tuple[int, ...] | None:
    """A column for each row, with the highest total fit. None if there are too many ways to look at."""
    if math.prod(count + 1 for count in copies) > MAX_STATES:
        return None

    @cache
    def deal(row: int, left: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
        if row == len(fits):
            return 0, ()
        options = []
        for column in (column for column, count in enumerate(left) if count):
            loss, rest = deal(row + 1, (*left[:column], left[column] - 1, *left[column + 1 :]))
            options.append((loss - fits[row][column], (column, *rest)))
        return min(options)

    return deal(0, tuple(copies))[1]
