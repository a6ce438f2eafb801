"""What `resume` says that it will cost, and when it asks."""

import io
import sys

import pytest

from tests.support.scripted import done, fails

pytestmark = pytest.mark.quick

FLOW = """
inputs: {question: text}
phases:
  - {name: a, ask: [mine, free], prompt: $question, writes: [out.md], retries: 0}
  - {name: b, ask: mine, reads: [a], prompt: $question, writes: [out.md]}
result: b
"""
RUN = ("run", "w.yaml", "--dataset", "rows.jsonl", "--jobs", 1, "--yes")


class Keyboard(io.TextIOWrapper):
    def isatty(self):
        return True


def prepare(project, scripted, rows, script=lambda call: done()):
    scripted.agent("mine", script, cost_per_call=0.75)
    scripted.agent("free", cost_per_call=0)
    project.write("w.yaml", FLOW)
    project.rows([{"question": f"question-{n}."} for n in range(rows)])


def test_it_shows_what_is_left_and_asks_only_at_a_terminal(project, scripted, monkeypatch):
    prepare(project, scripted, rows=20)
    scripted.cli(*RUN, "--max-calls", 5, code=4)
    monkeypatch.setattr(sys, "stdin", Keyboard(io.BytesIO(b"n\n")))
    scripted.cli("resume", "--max-calls", 8, code=4)  # too few to ask about
    said = scripted.cli("resume", "--max-calls", 100, code=2).err
    assert "so far: 8 calls, cost $3.75" in said and "Go ahead?" in said
    assert "still to do: at most 52 calls, about $24.38" in said
    assert len(scripted.calls) == 8
    monkeypatch.setattr(sys, "stdin", None)
    assert scripted.json("resume", "--max-calls", 100)["calls"] == 60


def test_a_row_whose_failure_is_retried_counts_whole(project, scripted):
    prepare(project, scripted, rows=4, script=lambda call: fails("refused") if call.number == 2 else done())
    scripted.cli(*RUN, code=1)
    assert "still to do: at most 3 calls" in scripted.cli("resume", "--retry-failed").err
