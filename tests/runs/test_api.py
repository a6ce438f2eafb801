import asyncio

import pytest

import agentteam


@pytest.fixture
def workflow(project):
    project.agent("mine", "cp inbox/question.txt out.md")
    text = "{inputs: {question: text}, phases: [{name: a, ask: mine, reads: [question], prompt: x, writes: [out.md]}]}"
    return project.write("w.yaml", text)


def test_a_run_is_typed_and_loads_again(workflow, capfd):
    run = agentteam.run(workflow, {"question": "why?"}, seed=3)
    assert (run.status, run.seed, run.trials[0].result.files["out.md"].read_text()) == ("done", 3, "why?")
    assert agentteam.load(run.run[:4]) == run
    assert capfd.readouterr() == ("", "")


def test_both_forms_work_inside_a_running_loop(workflow):
    async def notebook():
        pair = await asyncio.gather(*(agentteam.arun(workflow, {"question": text}) for text in "ab"))
        return [*pair, agentteam.run(workflow, {"question": "c"})]

    assert [run.trials[0].result.files["out.md"].read_text() for run in asyncio.run(notebook())] == list("abc")


def test_bad_usage_raises(workflow):
    with pytest.raises(agentteam.UsageError, match="'question' is missing"):
        agentteam.run(workflow)
    with pytest.raises(agentteam.UsageError, match="jobs"):
        agentteam.run(workflow, {"question": "x"}, jobs=0)


@pytest.mark.parametrize("flags", [{"sample": 0}, {"repeats": 0}, {"seed": 2**64}])
def test_a_number_out_of_range_starts_nothing(flags):
    with pytest.raises(agentteam.UsageError, match="whole number"):
        agentteam.run("hle", **flags)
