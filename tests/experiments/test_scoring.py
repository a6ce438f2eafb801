"""Scores by match, from a dataset's own layout to the report."""

import json
import re
import signal
import time

import openpyxl
import pytest

from agentteam.core import paths
from agentteam.core.answers import choices, equality, mathematics
from tests.support.project import eventually, steps
from tests.support.scripted import done

pytestmark = pytest.mark.quick

QUIZ = """
    inputs: {{question: text{inputs}}}
    experiment:
      dataset: {{source: {source}, columns: {columns}}}
      arms: {{solo: {{workflow: solo, solver: ann}}}}
      score: {{field: result.answer, {score}}}
"""
POLL = """
    inputs: {{question: text}}
    phases:
      - {{name: solve, ask: "ann:{size}", prompt: $question, writes: [answer.md], returns: {{answer: text}}}}
      - {{name: elect, tally: solve.answer, rule: majority{keys}}}
      - {{name: polish, ask: ann, prompt: Polish., reads: [elect], returns: {{answer: text}}}}
    result: elect
"""
BOMB = "9^{9^{9^9}}"


def quiz(project, score, columns="{}", inputs="", source="rows.jsonl"):
    return project.write("quiz.yaml", QUIZ.format(score=score, columns=columns, inputs=inputs, source=source))


def repeats_the_question(call):
    return done(0, answer=re.search(r"<question>\n(.*)\n</question>", call.prompt, re.DOTALL)[1])


def picks_paris(call):
    return done(0, answer=re.search(r"^[A-Z]\) Paris$", call.prompt, re.MULTILINE)[0])


def scores(document):
    return [trial["score"] for trial in document["trials"]]


@pytest.mark.parametrize(
    ("row", "columns", "score"),
    [
        ({"choices": ["Rome", "Oslo", "Paris"], "answer": 2}, "{options: choices}", "equals: answer, numbered_from: 0"),
        ({"options": ["Rome", "Paris"], "answer": "2"}, "{}", "equals: answer, numbered_from: 1"),
        ({"options": ["Rome", "Paris"], "answer": "B"}, "{}", "equals: answer"),
        ({"options": ["A)Rome", "B)Paris"], "correct": "B"}, "{}", "equals: correct"),
        ({"options": "['Rome' 'Paris']", "answer": "Paris"}, "{}", "equals: answer"),
        ({"options": {"text": ["Paris", "Rome"], "label": ["A", "B"]}, "answer": "A"}, "{}", "equals: answer"),
        ({"a": "Rome", "b": "Paris", "answer": "b"}, "{options: [A, B]}", "equals: answer"),
        ({"options": ["Rome", "Paris"], "answer": ["A", "B"]}, "{}", "any_of: answer"),
    ],
)
def test_options_are_lettered_and_the_reference_is_found_among_them(project, scripted, row, columns, score):
    scripted.agent("ann", picks_paris)
    project.rows([{"question": "Where?", **row}])
    workflow = quiz(project, f"as: choice, {score}", columns, ", options: options")
    assert scores(scripted.json("run", workflow)) == [True]


def test_options_that_begin_with_the_right_one_are_shuffled(project, scripted):
    scripted.agent("ann", picks_paris)
    project.write("rows.csv", "Question,Correct Answer,Wrong 1,Wrong 2\n" + "Where?,Paris,Rome,Oslo\n" * 20)
    columns = "{answer: Correct Answer, options: [Correct Answer, Wrong 1, Wrong 2]}"
    workflow = quiz(project, "as: choice, equals: answer", columns, ", options: options", "rows.csv")
    document = scripted.json("run", workflow, "--seed", 1)
    assert scores(document) == [True] * 20
    assert {step["fields"]["answer"][0] for step in steps(document)} == set("ABC")


@pytest.mark.parametrize(
    ("row", "score", "message"),
    [
        ({"answer": r"\sqrt{2}"}, "equals: answer, as: number", "'as: math'"),
        ({"answer": 2, "options": ["2", "4", "6"]}, "equals: answer, as: choice", "numbered_from"),
        ({"answer": 0, "options": ["x", "y"]}, "equals: answer, as: choice, numbered_from: 1", "from 1 to 2"),
        ({"answer": "C", "options": ["x", "y"]}, "equals: answer, as: choice", "the last is B"),
        ({"answer": "A", "options": "x or y"}, "equals: answer, as: choice", "must list 2 to 26 options"),
        ({"answer": []}, "any_of: answer", "lists no answer"),
        ({"answer": "A"}, "equals: answer, any_of: answer", "'any_of' if it lists several"),
        ({"answer": "A"}, "equals: answer, as: text, numbered_from: 0", "Add 'as: choice'"),
        ({"answer": "#DIV/0!"}, "equals: answer", "Fix its formula"),
        ({"answer": "(500)"}, "equals: answer", "may be negative"),
        ({"answer": "(1,200.50)"}, "equals: answer, as: number", "may be negative"),
        ({"answer": 2, "options": ["2", "4", "6"]}, "equals: answer", "numbered_from"),
    ],
)
def test_a_reference_that_nothing_could_match_is_refused_before_any_call(project, scripted, row, score, message):
    scripted.agent("ann")
    project.rows([{"question": "Which?", **row}])
    assert message in scripted.cli("run", quiz(project, score, inputs=", options: optional options"), code=2).err
    assert not scripted.calls


def test_a_data_uri_is_read_whole_or_refused(project, scripted):
    scripted.agent("ann", lambda call: done(0, answer="1"))
    workflow = quiz(project, "equals: answer", inputs=", sheet: file")
    project.write("rows.jsonl", '{"question": "?", "answer": 1, "sheet": "data:text/plain,hello"}')
    assert "rows.jsonl:1: A data URI is broken" in scripted.cli("run", workflow, code=2).err
    project.write("rows.jsonl", '{"question": "?", "answer": 1, "sheet": "data:text/plain;base64,Pz8_Pj4-"}')
    scripted.cli("run", workflow)
    assert [file.read_text() for file in paths.data_folder().glob("runs/*/inputs/1/sheet/*")] == ["???>>>"]


def test_options_that_an_arm_would_not_see_are_refused(project, scripted):
    scripted.agent("ann")
    workflow = quiz(project, "equals: answer, as: choice", inputs=", choices: options")
    assert "would never see 'choices'" in scripted.cli("check", workflow, code=2).err


@pytest.mark.parametrize(
    ("row", "score", "inputs", "advice"),
    [
        ({"answer": r"\dfrac{1}{7}"}, "equals: answer, as: text", "", "'as: math'"),
        ({"answer": ["Niger", "Republic of Niger"]}, "equals: answer, as: text", "", "'any_of: answer'"),
        ({"answer": "A", "options": ["x", "y"]}, "equals: answer, as: text", ", options: options", "'as: choice'"),
    ],
)
def test_the_plan_suggests_the_key_that_suits_the_rows(project, scripted, row, score, inputs, advice):
    scripted.agent("ann", repeats_the_question)
    project.rows([{"question": "A", **row}] * 2)
    warnings = re.findall("warning: .*", scripted.cli("run", quiz(project, score, inputs=inputs)).err)
    assert [advice in warning for warning in warnings] == [True]


def test_options_that_would_reach_the_agents_without_letters_are_refused(project, scripted):
    scripted.agent("ann")
    project.rows([{"question": "Which?", "answer": "A", "options": ["x", "y"]}])
    assert (
        "options: options" in scripted.cli("run", quiz(project, "equals: answer", inputs=", options: text"), code=2).err
    )


def test_what_a_cell_shows_and_what_it_holds_are_both_right(project, scripted):
    scripted.agent("ann", repeats_the_question)
    workbook = openpyxl.Workbook()
    workbook.active.append(["question", "answer"])
    for number, answer in enumerate(["12.3", "12.345", "12.35"], 2):
        workbook.active.append([answer, 12.345])
        workbook.active[f"B{number}"].number_format = "0.0"
    workbook.save(project.folder / "rows.xlsx")
    assert scores(scripted.json("run", quiz(project, "equals: answer", source="rows.xlsx"))) == [True, True, False]


def test_any_accepted_answer_is_right(project, scripted):
    scripted.agent("ann", repeats_the_question)
    accepted = ["Niger", "Republic of Niger"]
    rows = [("Niger", accepted), ("republic of niger.", str(accepted)), ("Nigeria", accepted), ("Niger", "Niger")]
    project.rows([{"question": answer, "answer": reference} for answer, reference in rows])
    assert scores(scripted.json("run", quiz(project, "any_of: answer"))) == [True, True, False, True]


@pytest.mark.parametrize("cell", ["Paris", "42", "[1, 2)", "['a', b]", '{"x": 1}', "[" * 100_000, r"['\N{no}']"])
def test_what_is_no_list(cell):
    assert choices.read_lists(cell) is None


def test_the_report_lists_unreadable_answers_apart_from_wrong_ones(project, scripted):
    scripted.agent("ann", repeats_the_question)
    project.rows([{"question": answer, "answer": "4"} for answer in ("4", "5", "<b>2 + 2</b>")])
    printed = scripted.cli("run", quiz(project, "equals: answer, as: number")).out
    assert "3 solo: result <b>2 + 2</b>" in " ".join(printed.split())
    report = scripted.json("report", "--html", "report.html")
    assert report["unreadable"] == [
        {"row": "3", "arm": "solo", "repetition": 1, "member": None, "answer": "<b>2 + 2</b>"}
    ]
    assert '<td class="text">&lt;b&gt;2 + 2&lt;/b&gt;</td>' in (project.folder / "report.html").read_text()


def test_regrading_under_a_mode_that_cannot_read_the_references_changes_nothing(project, scripted):
    scripted.agent("ann", repeats_the_question)
    project.rows([{"question": "Paris", "answer": "Paris"}])
    scripted.cli("run", quiz(project, "equals: answer"))
    quiz(project, "equals: answer, as: number")
    assert "can't be read as a number" in scripted.cli("regrade", code=2).err
    assert scores(scripted.json("show")) == [True]


def test_a_comparison_that_is_cut_off_is_ungraded_and_the_next_one_works(project, scripted, monkeypatch):
    monkeypatch.setattr(mathematics, "CPU_SECONDS", 1)
    scripted.agent("ann", repeats_the_question)
    project.rows([{"question": answer, "answer": r"\sqrt{8}"} for answer in (BOMB, r"2\sqrt2", r"3\sqrt2")])
    document = scripted.json("run", quiz(project, "equals: answer, as: math"), code=1)
    assert scores(document) == [None, True, False]
    assert "cut off" in document["trials"][0]["error"]


def test_a_signal_ends_the_run_in_the_middle_of_a_comparison(project):
    project.agent("ann", f"""echo . > answer.md; echo '{{"answer": "{BOMB}"}}' > result.json""")
    project.rows([{"question": "?", "answer": [f"x + {number}" for number in range(100)]}])
    with project.spawn("run", quiz(project, "any_of: answer, as: math")) as run:
        eventually(lambda: any(paths.data_folder().rglob("files/answer.md")))
        time.sleep(0.5)
        run.send_signal(signal.SIGTERM)
        assert "Traceback" not in run.communicate(timeout=60)[1]  # the comparisons would take 500 s
    assert project.json("show")["status"] == "interrupted"


@pytest.mark.parametrize(
    ("answers", "keys"),
    [
        (["0.5", "1/2", r"\frac{1}{2}", "7", "7"], ""),
        ([r"\sqrt{8}", "2√2", "2^{3/2}", "7", "7"], ", as: math"),
        (["A, C", "C and A", "AC", "B", "B"], ", as: choice"),
        (["5 apples", "5 pears", "five", "many", "many"], ", as: number"),
    ],
)
def test_a_tally_pools_what_a_score_takes_for_equal(project, scripted, answers, keys):
    scripted.agent("ann", lambda call: done(0, answer=answers[call.number % 5]))
    document = scripted.json("run", project.write("poll.yaml", POLL.format(size=5, keys=keys)), "--set", "question=?")
    elected = document["trials"][0]["result"]["fields"]
    assert (elected["answer"] in answers[:3], elected["support"]) == (True, 0.6)


def test_a_resumed_run_keeps_the_count_that_later_steps_were_paid_for(project, scripted, monkeypatch):
    answers = ["0.5", "1/2", r"\frac{1}{2}", "7", "7"]
    scripted.agent("ann", lambda call: done(0, answer=answers[call.number % 5]))
    workflow = project.write("poll.yaml", POLL.format(size=5, keys=""))
    with monkeypatch.context() as earlier_version:
        earlier_version.setattr(equality, "pool", lambda given, **_: list(map(given.index, given)))
        paused = scripted.json("run", workflow, "--set", "question=?", "--max-calls", 5, code=4)
    resumed = scripted.json("resume", "--max-calls", 6)
    assert steps(resumed, "elect")[0]["fields"] == steps(paused, "elect")[0]["fields"]
    assert resumed["trials"][0]["result"]["fields"]["answer"] == "7"


def test_latex_with_single_backslashes_is_read_as_meant(project):
    project.agent("ann", "echo . > answer.md; sed -n '/<question>/{n;p}' > result.json")
    written = [r"\frac{1}{2}", r"\tfrac{1}{2}", r"x \neq 1", r"a \to \beta", r"\sqrt{2} \times \nu"]
    project.rows([{"question": f'{{"answer": "{each}"}}', "answer": each} for each in written])
    document = project.json("run", quiz(project, "equals: answer"))
    assert (scores(document), document["calls"]) == ([True] * 5, 5)


@pytest.mark.parametrize("size", [1e300, 1e302, 1e-320])
def test_scores_of_any_size_give_a_report(project, scripted, size):
    scripted.agent("ann", lambda call: done(0, merit=[size, -size, size, size / 3, size][call.number % 5]))
    project.rows([{"question": "?"}] * 6)
    workflow = """
        inputs: {question: text}
        phases: [{name: solve, ask: ann, prompt: $question, returns: {merit: number}}]
        experiment: {dataset: rows.jsonl, arms: {one: {}, two: {}}, score: solve.merit, also_score: solve.merit}
    """
    assert len(max(scripted.cli("run", project.write("merit.yaml", workflow)).out.splitlines(), key=len)) < 200
    scripted.cli("report")
    printed = scripted.cli("report", "--json", "--html", "report.html", "--csv", "trials.csv").out
    json.loads(printed, parse_constant=pytest.fail)
    scripted.cli("show")
