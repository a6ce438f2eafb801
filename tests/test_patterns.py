"""Python 3.11.2, which Debian 12 ships, gets possessive quantifiers and atomic groups wrong, so none may be used."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
ESCAPE_OR_CLASS = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]")
POSSESSIVE_OR_ATOMIC = re.compile(r"[.)_][*+?]\+|\{\d*,?\d*\}\+|\w[*?]\+|\(\?>")


def is_unsafe(pattern):
    return bool(POSSESSIVE_OR_ATOMIC.search(ESCAPE_OR_CLASS.sub("_", pattern)))


def test_they_are_told_from_other_patterns():
    assert all(map(is_unsafe, [r"\s*+x", "(?:a|b)++", "[a-z]{3,}+", "(?>a)", "a?+"]))
    assert not any(map(is_unsafe, [r"[*+?]+", r"\++", r"\*+", "(?:a+)+", "C++"]))


def test_no_pattern_has_a_possessive_quantifier_or_an_atomic_group():
    found = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for folder in ("agentteam", "sandbox", "workflows")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and is_unsafe(node.value)
    ]
    assert not found
