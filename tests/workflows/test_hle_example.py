"""The reference answers of the example questions, worked out by computation."""

import itertools
import json
from fractions import Fraction

import numpy as np
import pytest

from agentteam.core import paths
from agentteam.inputs.files import images

pytestmark = pytest.mark.quick

# The circuit in the picture: nine junctions, numbered row by row from A (0) to B (8).
RESISTORS = {
    (0, 1): 1, (1, 2): 2, (3, 4): 3, (4, 5): 1, (6, 7): 2, (7, 8): 4,
    (0, 3): 2, (3, 6): 1, (1, 4): 4, (4, 7): 2, (2, 5): 3, (5, 8): 1, (2, 4): 6,
}  # fmt: skip


def row(name):
    lines = (paths.shipped("workflows") / "hle-example.jsonl").read_text().splitlines()
    return next(each for each in map(json.loads, lines) if each["id"] == name)


def solve(equations):
    """Exact Gauss-Jordan elimination. Each equation ends in its right-hand side."""
    rows = [[Fraction(value) for value in equation] for equation in equations]
    for n in range(len(rows)):
        rows[n:] = sorted(rows[n:], key=lambda each: each[n] == 0)
        pivot = [value / rows[n][n] for value in rows[n]]
        rows = [[a - each[n] * b for a, b in zip(each, pivot, strict=True)] for each in rows]
        rows[n] = pivot
    return [each[-1] for each in rows]


def expected_rolls():
    pairs = list(itertools.product(range(1, 7), repeat=2))
    equations = [[6 * (pair == other) for other in pairs] + [6] for pair in pairs]
    for equation, (a, b) in zip(equations, pairs, strict=True):
        for c in range(1, 7):
            if not c - b == b - a != 0:
                equation[pairs.index((b, c))] -= 1
    return 2 + sum(solve(equations)) / 36


def own_cubes(modulus):
    every = np.indices([modulus] * 9, dtype=np.int16).reshape(9, -1).T.reshape(-1, 3, 3)
    return int((every @ every @ every % modulus == every).all(axis=(1, 2)).sum())


def resistance():
    """The voltage at A when one ampere enters there and B is earthed."""
    equations = [[0] * 9 + [node == 0] for node in range(9)]
    for ends, ohms in RESISTORS.items():
        for one, other in itertools.permutations(ends):
            equations[one][one] += Fraction(1, ohms)
            equations[one][other] -= Fraction(1, ohms)
    equations[8] = [0] * 8 + [1, 0]
    return solve(equations)[0]


def test_dice():
    assert row("dice")["answer"] == str(expected_rolls())


def test_matrices():
    assert row("matrices")["answer"] == str(own_cubes(3) * own_cubes(4))  # Chinese remainder theorem


def test_circuit():
    circuit = row("circuit")
    assert circuit["answer"] == str(resistance())
    picture = (paths.shipped("workflows") / circuit["image"]).read_bytes()
    assert images.normalise(picture, "the circuit") == (picture, ".png")
