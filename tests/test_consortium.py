import asyncio
import re
from pathlib import Path

import pytest

import agentteam
from agentteam.consortium import Unfinished
from tests.support.panel import REFUSAL, panel


def test_it_answers_inside_a_running_loop_too(project):
    async def notebook():
        consortium = agentteam.create_consortium({"m/ann": 2, "m/q:8b": 1}, "m/judge", confidence_threshold=85)
        return consortium.orchestrate("x?"), await consortium.aorchestrate("y?", files=[project.write("a.txt", "A.")])

    with panel(project) as calls:
        first, second = asyncio.run(notebook())
    assert first["synthesis"]["synthesis"] == second["synthesis"]["synthesis"] == "Reasons for 42."
    assert first["metadata"]["models_used"] == {"m/ann": 2, "m/q:8b": 1}
    assert first["model_responses"][1] == {
        "model": "m/ann",
        "instance": 2,
        "response": "Reasons for 42.",
        "answer": "42",
        "confidence": 0.9,
    }
    assert agentteam.load(second["metadata"]["run"]).calls == 4
    assert "attachments/a.txt" in calls[-1].prompt


def test_no_consensus_is_a_result_and_a_failure_is_not(project):
    def script(call):
        return REFUSAL if (call.model, call.number) == ("judge", 3) else call.reply(confidence=0.1)

    with panel(project, script):
        unmet = agentteam.create_consortium(["m/ann"], "m/judge", max_iterations=1).orchestrate("x?")
        with pytest.raises(Unfinished, match="--retry-failed") as raised:
            agentteam.create_consortium(["m/ann"], "m/judge").orchestrate("x?")
    assert (unmet["metadata"]["status"], unmet["synthesis"]["needs_iteration"]) == ("unmet", True)
    assert raised.value.result["metadata"]["iteration_count"] == 1


def test_mistakes_show_at_once():
    with pytest.raises(agentteam.UsageError, match="no confidence"):
        agentteam.create_consortium(["claude"], confidence_threshold=150)
    with pytest.raises(TypeError, match="judging_method"):
        agentteam.create_consortium(["claude"], judging_method="rank")


def test_the_manuals_examples_run(capsys):
    page = (Path(__file__).parent.parent / "docs/python.md").read_text()
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, {})
    assert capsys.readouterr().out.count("This is a rehearsal") == 2
