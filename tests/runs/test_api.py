import asyncio

import pandas
import pytest
from PIL import Image

import agentteam
from tests.support.panel import panel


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


ROWS = [{"id": "a", "Prompt": "6 x 7?", "answer": 42, "level": 1}, {"id": "b", "Prompt": "One?", "answer": 1}]


@pytest.mark.parametrize("dataset", [ROWS, iter(ROWS), pandas.DataFrame(ROWS).set_index("id")], ids=type)
def test_rows_may_be_in_memory(project, dataset):
    with panel(project):
        run = agentteam.run("compare", {"members": ["m/ann"]}, dataset=dataset, columns={"question": "Prompt"})
    assert [(it.row, it.inputs["question"], it.score) for it in run.trials] == [
        ("a", "6 x 7?", True),
        ("b", "One?", False),
    ]


def test_a_row_in_memory_may_hold_a_picture_or_a_path_from_here(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    (picture := Image.new("RGB", (4, 4))).save("a.png")
    project.write(
        "w.yaml", "{inputs: {image: image}, phases: [{name: a, ask: m/ann, reads: [image], returns: {answer: text}}]}"
    )
    with panel(project) as calls:
        agentteam.run("w.yaml", dataset=[{"image": picture}, {"image": "a.png"}])
        agentteam.run("w.yaml", {"image": picture})
    assert ["<picture>" in call.prompt for call in calls] == [True, True, True]


def test_the_options_may_be_a_list_of_columns(project):
    rows, columns = [{"question": "Where?", "x": "Rome", "y": "Paris", "answer": "B"}], {"options": ["x", "y"]}
    with panel(project):
        run = agentteam.run("compare", {"members": "m/ann"}, dataset=rows, columns=columns, max_calls=0)
    assert run.trials[0].inputs["options"] == "A) Rome\nB) Paris"


def test_attachments_may_be_a_file_a_list_or_a_folder(project):
    one, two = project.write("in/one.txt", "Alpha."), project.write("two.txt", "Beta.")
    with panel(project) as calls:
        for attachments in (one, [str(one), two], one.parent):
            agentteam.run("solo", {"question": "x?", "solver": "m/ann", "attachments": attachments})
    assert [("Alpha." in it.prompt, "Beta." in it.prompt) for it in calls] == [
        (True, False),
        (True, True),
        (True, False),
    ]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: agentteam.run(None), "workflow can't be None"),
        (lambda: agentteam.run("solo", "Why?"), "a dictionary"),
        (lambda: agentteam.run("solo", {"question": ["a", "b"]}), "Give text"),
        (lambda: agentteam.run("solo", {"question": "x", "solver": object()}), "solver can't be"),
        (lambda: agentteam.run("solo", {"question": "x", "attachments": 3}), "list of paths"),
        (lambda: agentteam.run("solo", {"question": "x"}, rehearse="no"), "True or False"),
        (lambda: agentteam.run("compare", dataset={"question": "x"}), "a data frame"),
        (lambda: agentteam.run("compare", dataset=["x"]), "Row 1 of the dataset"),
        (
            lambda: agentteam.run(
                "compare", {"members": "m/a"}, dataset=[ROWS[0], {"id": 1}], columns={"question": "Prompt"}
            ),
            "dataset, row 2",
        ),
        (lambda: agentteam.run("compare", sample="3"), "whole number"),
        (lambda: agentteam.load(5), "run's id"),
        (lambda: agentteam.create_consortium(5), "models can't be"),
        (lambda: agentteam.create_consortium(["m/a"]).orchestrate(None), "prompt can't be"),
    ],
)
def test_a_wrong_type_is_bad_usage(project, call, words):
    with panel(project) as calls, pytest.raises(agentteam.UsageError, match=words):
        call()
    assert not calls


def test_dir_shows_the_public_names():
    assert dir(agentteam) == ["Run", "UsageError", "arun", "create_consortium", "load", "run"]
