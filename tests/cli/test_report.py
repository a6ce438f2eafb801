import json

import pytest

from tests.support.recorded import published
from tests.support.tools import require


def test_fifty_rows_from_a_dataset_to_the_verdict(project):
    require("bwrap")
    right = ["solo team"] * 18 + ["team"] * 8 + ["solo"] * 3 + ["neither"] * 21
    project.write("rows.csv", "Question;Answer\n" + "".join(f"{who};#### 1,200\n" for who in right))
    for name in ("solo", "team"):
        script = f"""grep -q {name} inbox/question.txt && n=1200 || n=7; echo "{{\\"answer\\": $n}}" > result.json"""
        project.agent(name, script, cost_per_call=0.01)
    project.write(
        "quiz.yaml",
        """
        inputs: {question: text}
        settings: {solver: solo}
        phases: [{name: solve, ask: $solver, reads: [question], prompt: Answer., returns: {answer: text}}]
        experiment:
          dataset: rows.csv
          arms: {solo: {}, mixture: {solver: team}}
          score: {field: solve.answer, equals: answer, as: number}
        """,
    )
    closing = project.cli("run", "quiz.yaml", "--yes").stdout
    for text in ("52%", "42%", "p = 0.227", "mixture +10 points over solo, inconclusive at 50 rows"):
        assert text in closing
    document = project.json("report")
    assert (document["arms"]["mixture"]["cost_usd"], document["arms"]["mixture"]["tokens"]) == (0.5, None)
    assert document["comparisons"][0]["p"] == pytest.approx(0.227, abs=5e-4)


def test_only_an_earlier_report_is_replaced_unasked(project):
    run = published()
    notes = project.write("notes.csv", "mine\n")
    refused = project.cli("report", "--html", "page.html", "--csv", "notes.csv", code=2)
    assert "notes.csv exists" in refused.stderr
    assert [path.name for path in project.folder.iterdir()] == ["notes.csv"]
    assert notes.read_text() == "mine\n"

    first = project.cli("report", run.id[:4], "--html", "page.html", "--csv", "notes.csv", "--yes", "--json")
    assert json.loads(first.stdout)["run"] == run.id
    assert first.stderr == "Replaced notes.csv\nWrote page.html\n"
    assert notes.read_bytes().startswith(b"\xef\xbb\xbfrun,")
    again = project.cli("report", "--html", "page.html", "--csv", "notes.csv")
    assert again.stderr == "Replaced notes.csv\nReplaced page.html\n"


def test_csv_on_standard_output(project):
    published()
    assert len(project.cli("report", "--csv", "-").stdout.splitlines()) == 101


def test_a_missing_folder_is_named(project):
    published()
    assert "Can't write gone/page.html" in project.cli("report", "--html", "gone/page.html", code=2).stderr
