"""A loop that gives up early."""

import pytest

from tests.support.scripted import done

pytestmark = pytest.mark.quick

LOOP = """
settings: {critic: ann}
phases:
  - repeat: 4
    until: work.solved
    stop_if: judge.hopeless
    phases:
      - {name: work, ask: ann, prompt: Try., returns: {solved: boolean}}
      - {name: judge, ask: $critic, prompt: Judge., returns: {hopeless: boolean}}
result: work
"""


@pytest.mark.parametrize(
    ("critic", "calls", "note"), [("ann", 4, "after round 2: judge.hopeless held"), ("", 4, "limit")]
)
def test_it_ends_the_rounds_unmet_unless_its_phase_is_off(project, scripted, critic, calls, note):
    project.write("w.yaml", LOOP)
    scripted.agent("ann", lambda call: done(solved=False, hopeless=call.number > 2))
    run = scripted.json("run", "w.yaml", "--set", f"critic={critic}", code=3)
    assert run["calls"] == calls and note in run["trials"][0]["notes"][0]


def test_only_a_phase_that_edits_can_be_unchanged(project, command):
    project.write("w.yaml", LOOP.replace("judge.hopeless", "work.unchanged").replace("ann", "claude"))
    assert "'work' returns no field 'unchanged'" in command("check", "w.yaml", code=2).err
