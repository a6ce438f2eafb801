"""When `until` never holds, the run says who stood in the way."""

import pytest

from tests.support.scripted import done

pytestmark = pytest.mark.quick

LOOP = """
phases:
  - repeat: 2
    until: {until}
    phases: [{{name: w, ask: yes-man, prompt: x, returns: {{big: boolean}}}}, {phase}]
"""


@pytest.mark.parametrize(
    ("until", "keys", "told"),
    [
        ("c.approved", "", ["critic in c gave approved: false. reasons: Flaw 2."]),
        ("c.score >= 5", "", ["critic in c gave score: 3. reasons: Flaw 2."]),
        ("not c.score >= 1", "", ["critic in c gave score: 3. reasons: Flaw 2.", "yes-man in c gave score: 9."]),
        ("c.approved", "when: w.big", ["c was skipped."]),
    ],
)
def test_who_objected_and_why(project, scripted, until, keys, told):
    scripted.agent("yes-man", lambda call: done(approved=True, score=9, reasons="", big=False))
    scripted.agent("critic", lambda call: done(approved=False, score=3, reasons=f"Flaw {call.number}."))
    returns = "{approved: boolean, score: number, reasons: text}"
    phase = f"{{name: c, ask: [critic, yes-man], prompt: x, returns: {returns}, {keys}}}"
    project.write("w.yaml", LOOP.format(until=until, phase=phase))
    lines = scripted.cli("run", "w.yaml", code=3).err.splitlines()
    start = next(number for number, line in enumerate(lines) if line.endswith("did not hold.")) + 1
    assert [line.strip() for line in lines[start:] if line.startswith("  ")] == told


def test_reasons_may_stand_in_a_file_or_in_a_commands_output(project):
    project.agent("critic", "echo 'Too long.' > why.md; echo '{\"approved\": false}' > result.json")
    critic = "{name: c, ask: critic, prompt: x, writes: [why.md], returns: {approved: boolean}}"
    check = "{name: t, run: 'seq 900; echo 2 failed; false'}"
    project.write("w.yaml", f"phases: [{{repeat: 1, until: [c.approved, t.passed], phases: [{critic}, {check}]}}]")
    said = project.cli("run", "w.yaml", code=3).stderr
    assert "critic in c gave approved: false. why.md: Too long." in said
    assert "t gave passed: false. output.txt: " in said and "900 2 failed" in said
