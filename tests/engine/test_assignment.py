from collections import Counter

import pytest

from agentteam.core.model import Address, StepOutput
from agentteam.language.phases.ask import AskPhase, assign
from agentteam.language.phases.sandboxed import fill_inbox, label
from agentteam.language.pipeline import Pipeline
from agentteam.language.state import TrialState
from agentteam.language.values import parse_team

pytestmark = pytest.mark.quick

TEAM = parse_team("x,y,z")


def phase(**keys):
    return AskPhase.model_validate({"name": "p", "ask": "x", "prompt": "?", **keys})


def assignments(dealt, team=TEAM, seed=1, **where):
    at = Address(**{"row": "1", "arm": "a", "phase": "p", **where})
    return [(assignment.member.agent, assignment.persona) for assignment in assign(dealt, team, seed, at)]


def test_personas_are_dealt_fairly_and_the_same_in_every_arm():
    dealt = phase(personas=["a", "b", "c"])
    counts = Counter(pair for row in range(300) for pair in assignments(dealt, row=str(row)))
    assert len(counts) == 9 and all(70 < count < 130 for count in counts.values())
    assert all(
        assignments(dealt, row=str(row), arm="one") == assignments(dealt, row=str(row), arm="two") for row in range(20)
    )


def test_the_deck_is_repeated_whole():
    personas = Counter(persona for _, persona in assignments(phase(personas=["a", "b", "c"]), parse_team("x:7")))
    assert sorted(personas.values()) == [2, 2, 3]


def test_turns_keep_the_personas_order_and_wrap_round():
    dealt = phase(personas=["a", "b"], take_turns=True)
    turns = [assignments(dealt, round=number)[0] for number in range(1, 7)]
    assert [persona for _, persona in turns] == list("ababab")
    members = [member for member, _ in turns]
    assert sorted(members[:3]) == ["x", "y", "z"] and members[3:] == members[:3]
    assert {assignments(dealt, seed=seed)[0][0] for seed in range(30)} == {"x", "y", "z"}


def test_labels_are_shuffled_anew_for_each_reader_and_round():
    state = TrialState({}, {"earlier": [StepOutput(id=name) for name in "xyz"]})

    def first(**where):
        at = Address(row="1", arm="a", phase="p", **where)
        return fill_inbox(["earlier"], Pipeline(), state, 1, at, None).authors["earlier/A"]

    assert {first(member=n) for n in range(30)} == {first(round=n) for n in range(30)} == set("xyz")


def test_labels_go_on_after_z():
    assert [label(index) for index in (0, 25, 26, 27, 702)] == ["A", "Z", "AA", "AB", "AAA"]
