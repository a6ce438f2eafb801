import json

import pytest

from agentteam.agents import contract
from agentteam.core.errors import Rejected
from agentteam.core.model import Contract, Step

pytestmark = pytest.mark.quick


def read(kind, written, labels=()):
    return contract.parse(f'{{"x": {written}, "extra": 1}}', Contract(returns={"x": kind}, labels=labels))


@pytest.mark.parametrize(
    ("kind", "written", "value"),
    [
        ("fraction", "85", 0.85),
        ("fraction", '"85%"', 0.85),
        ("fraction", "0.85", 0.85),
        ("fraction", "1", 1.0),
        ("boolean", '"No"', False),
        ("number", "-1.5", -1.5),
        ("text", "2.50", "2.50"),
        ("low | high", '"HIGH"', "high"),
        ([{"line": "number"}], '[{"line": "3", "more": 0}]', [{"line": 3}]),
    ],
)
def test_a_field_is_read_and_nothing_else_is_handed_on(kind, written, value):
    assert read(kind, written) == {"x": value}


@pytest.mark.parametrize(
    ("kind", "written"),
    [
        ("fraction", "150"),
        ("fraction", "1.5"),
        ("fraction", "null"),
        ("fraction", "true"),
        ("number", "NaN"),
        ("number", "1e308"),
        pytest.param("number", "9" * 5000, id="5000 digits"),
        pytest.param("number", f'"{"9" * 5000}"', id="5000 digits as text"),
        ("boolean", '"maybe"'),
        ("text", "{}"),
        ("low | high", '"medium"'),
        ("ballot", '{"Z": 5}'),
        ("text", '"unclosed'),
    ],
)
def test_a_doubtful_value_is_never_guessed(kind, written):
    with pytest.raises(Rejected):
        read(kind, written, labels=("A",))


@pytest.mark.parametrize(
    "text", ["x = 1\ne = 2", "one\nequal\nnot\nu", "if a:\n\top = 1\n\text = 2", "a\r\nb\tc", r"\frac{1}{2} \\ \neq"]
)
def test_real_line_breaks_and_tabs_are_not_taken_for_latex(text):
    assert read("text", json.dumps(text))["x"] == text


def test_a_ballot_keeps_only_its_candidates():
    ballot = read("ballot", '{"a": {"credits": 64, "comment": "good"}, "B": 9, "Z": 50}', ("A", "B"))["x"]
    assert ballot == {"A": {"credits": 64, "comment": "good"}, "B": {"credits": 9, "comment": ""}}


def test_a_task_that_quotes_a_briefing_does_not_confuse_its_reader():
    inner = contract.brief(Step(member=None, prompt="x", contract=Contract(writes=("decoy.md",))), ["inbox/decoy"])
    outer = contract.brief(Step(member=None, prompt=inner, contract=Contract(writes=("real.md",))), ["inbox/real"])
    found = contract.recognise(outer)
    assert (found.inbox, found.writes) == (("inbox/real",), ("real.md",))
