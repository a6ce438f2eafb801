import json
import re

import pandas
import pytest

from tests.support.panel import REFUSAL, panel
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


SHEET = {
    "Prompt": ["1+1?", "2+2?", "Capital of Peru?", "Capital of Chad?"],
    "Gold": ["2", "4", "Lima", "N'Djamena"],
    "Sub Topic": ["sums", "sums", "maps", "maps"],
    "score": [1, 2, 3, 4],
}
COMPARE = ("run", "compare", "--set", "members=m/ann,m/bob")
MAPPED = ("--column", "question=Prompt", "--column", "answer=gold")


def ann_adds_and_bob_knows_lima(call):
    if call.model == "bob":
        return REFUSAL if "Chad" in call.prompt else call.reply("Lima")
    return call.reply("2" if "1+1" in call.prompt else "4")


@pytest.mark.parametrize("writer", ["csv", "excel", "parquet"])
def test_a_sheet_with_its_own_column_names_is_scored_by_topic_and_exported_whole(project, command, writer):
    name = f"sheet.{writer.replace('excel', 'xlsx')}"
    getattr(pandas.DataFrame(SHEET), f"to_{writer}")(name, index=False)
    with panel(project, ann_adds_and_bob_knows_lima) as calls:
        command(*COMPARE, "--dataset", name, *MAPPED)
    assert not any("sums" in call.prompt or "maps" in call.prompt for call in calls)

    table = command("report", "--by", "sub_topic").out
    assert re.search(r"m/ann +m/bob +majority\n.*\nmaps +0% of 2 +50% of 2 .*\nsums +100% of 2 +0% of 2", table)
    maps, _ = json.loads(command("report", "--by", "Sub Topic", "--json").out)["by"]
    assert (maps["value"], maps["rows"], maps["members"]["m/bob"]) == ("maps", 2, {"graded": 2, "mean": 0.5})
    assert "Lima" in command("report", "--by", "Gold").out
    assert "Did you mean 'Sub Topic'" in command("report", "--by", "sub topics", code=2).err

    command("report", "--csv", "trials.csv")
    frame = pandas.read_csv("trials.csv")
    assert frame.groupby("Sub Topic")["m/bob.score"].mean().to_dict() == {"maps": 0.5, "sums": 0}
    assert list(frame["question"]) == SHEET["Prompt"] and list(frame["answer"]) == SHEET["Gold"]
    assert (list(frame["dataset.score"]), list(frame["m/ann.answer"])) == (SHEET["score"], [2, 4, 4, 4])

    row = command("show", "--row", "3").out
    assert all(text in row for text in ("question: Capital of Peru?", "(answer): Lima", "answer: Lima; score yes"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((), "--column question=NAME"),
        (("--column", "Prompt=question"), "--column 'question=Prompt'"),
        (("--column", "question"), "OURS=THEIRS"),
        ((*MAPPED, "--column", "options=Choises"), "no column 'Choises'"),
        (("--column", "question=Prompt", "--column", "answer=Gould"), "Did you mean 'Gold'"),
    ],
)
def test_a_wrong_column_costs_nothing(project, command, flags, words):
    project.write("sheet.csv", "Prompt,Gold,answer\n1+1?,2,an earlier model's\n")
    with panel(project) as calls:
        assert words in command(*COMPARE, "--dataset", "sheet.csv", *flags, code=2).err
    assert not calls


def test_the_plan_estimates_the_cost_and_says_from_what(project, command):
    def estimate(members, *flags, code=2):
        plan = command("run", "compare", "--dataset", "rows.jsonl", "--set", f"members={members}", *flags, code=code)
        return re.search("estimate: (.*)", plan.err)[1]

    project.rows([{"question": f"{n}?", "answer": n} for n in range(100)])
    project.configure(prices={"ann": {"input": 100, "output": 100}})
    project.agent("flat", "never started", cost_per_call=0.25)
    project.agent("mystery", "never started")
    with panel(project):
        assert estimate("flat:2") == "$50.00, from the configured cost_per_call (flat)"
        assert estimate("m/ann,mystery").startswith("$8.00 to $200.00, from list prices (m/ann), plus mystery, whose")
        command("ask", "x?", "-m", "m/ann", "--method", "solo")  # 100 tokens, which cost a cent
        assert estimate("m/ann") == "$0.50 to $2.00, from past runs (m/ann)"
        assert estimate("mystery").startswith("none")
        estimate("m/ann", "--sample", 10, code=0)
        earlier = json.loads(command("runs", "--json").out)[0]["run"]
        assert estimate("m/ann", "--reuse", earlier).startswith("$0.45 to $1.80 if the earlier calls fit ($0.50 to")
