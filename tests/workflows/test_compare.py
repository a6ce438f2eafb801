"""`compare` with command agents in real sandboxes: its table, and the command that it ends with."""

import shlex

import pytest

# The question names each member's answer, as in `ann=7`.
SAYS = """
    answer=$(grep -o "$AGENTTEAM_MODEL=[^ ]*" | cut -d= -f2)
    echo "It is $answer." > answer.md
    echo "{\\"answer\\": \\"$answer\\"}" > result.json
"""
SCORED = """
    inputs: {question: text}
    experiment:
      dataset: rows.jsonl
      arms: {cascade: {workflow: cascade, first: "says/ann,says/bob", then: says/cy}}
      score: {field: result.answer, equals: answer, as: number}
"""
MEMBERS = "members=says/cy,says/bob,says/ann"


def write_rows(project, given):
    project.agent("says", SAYS, cost_per_call=0.5)
    project.rows([{"question": "ann={} bob={} cy={}".format(*each), "answer": "1/2"} for each in given])


def test_the_table_predicts_what_the_cascade_then_scores(project):
    right, half = "0.5", "1/2"
    write_rows(
        project,
        [
            (right, half, 7),
            (right, 8, 9),
            (7, right, half),
            (right, 7, 7),
            ("", right, 9),
            (right, right, ""),
            (right, 1, 2),
        ],
    )
    project.cli("run", "compare", "--dataset", "rows.jsonl", "--set", MEMBERS, "--set", "as=number")
    predicted = next(team for team in project.json("report")["teams"] if team["method"] == "cascade")
    project.cli("run", project.write("scored.yaml", SCORED))
    ran = project.json("report")["arms"]["cascade"]
    assert predicted["members"] == ["says/ann", "says/bob", "says/cy"]
    assert ran["mean"] == pytest.approx(6 / 7)
    assert [predicted[key] for key in ("mean", "calls", "cost_usd")] == pytest.approx(
        [ran["mean"], ran["calls"] / 7, ran["cost_usd"] / 7]
    )


def test_it_ends_with_a_command_that_works_and_regrades_for_nothing(project):
    write_rows(project, [("0.5", "0.5", 9), ("0.5", 8, "0.5"), ("0.5", 7, 7)])
    project.cli("run", "compare", "--dataset", "rows.jsonl", "--set", MEMBERS, "--set", "as=text")
    assert {team["mean"] for team in project.json("report")["teams"]} == {0}

    printed = project.cli("regrade", "--set", "as=number").stdout
    report = project.json("report", "--html", "report.html")
    assert report["cost_usd"] == 4.5
    assert report["advice"] == {"method": "solo", "members": ["says/ann"], "mean": 1, "gain": 0, "p": 1}
    assert "Teams: accuracy against cost" in (project.folder / "report.html").read_text()
    _, *arguments, _ = shlex.split(printed.splitlines()[-1])
    assert project.cli(*arguments, "ann=3").stdout == "It is 3.\n"


def test_ask_sees_no_dissent_in_another_spelling_of_a_number(project):
    project.agent("says", SAYS, cost_per_call=0)
    members = ("-m", "says/ann", "-m", "says/bob", "-m", "says/cy")
    printed = project.cli("ask", "--method", "cascade", *members, "ann=0.5 bob=1/2 cy=7").stderr
    assert "2 of 2 members gave the same short answer" in printed


def test_work_that_tests_score_is_taken_in_turn(project):
    write_rows(project, [(1, 1, 0), (1, 0, 0), (0, 1, 0), (0, 0, 0), (1, 0, 1)])
    tested = """
        inputs: {question: text}
        experiment:
          dataset: rows.jsonl
          arms: {team: {workflow: majority, members: "says/ann,says/bob,says/cy"}}
          judge: [{name: test, run: "grep -q 1 inbox/result/A/answer.md", reads: [result]}]
          score: test.passed
          also_score: [solve.answer]
    """
    printed = project.cli("run", project.write("tested.yaml", tested)).stdout
    report = project.json("report")
    assert {team["method"] for team in report["teams"]} == {"solo"}
    everyone = next(team for team in report["in_turn"] if len(team["members"]) == 3)
    assert (everyone["mean"], everyone["calls"]) == (0.8, 1.6)
    assert "says/ann, says/bob, says/cy in-turn 80% 1.60 $0.80" in " ".join(printed.split())


def test_with_no_flags_the_references_decide_and_the_page_counts_where_members_differ(project):
    project.agent("says", SAYS, cost_per_call=0)
    given = {"1200": ("1,200", "1200.0", 7), "B": ("B)Paris", "b", "B"), r"\frac{3}{4}": ("0.75", "3/4", "0.75")}
    given["Oslo"] = ("Rome", "Bern", "Riga")
    project.rows([{"question": "ann={} bob={} cy={}".format(*it), "answer": answer} for answer, it in given.items()])
    plan = project.cli("run", "compare", "--dataset", "rows.jsonl", "--set", MEMBERS).stderr
    assert "1 row as numbers, 1 row as choices, 1 row as mathematics, 1 row as text" in plan
    report = project.json("report", "--html", "report.html")
    assert report["arms"]["majority"]["mean"] == 0.75
    assert {it["members"][0]: it["mean"] for it in report["teams"] if it["method"] == "solo"} == {
        "says/ann": 0.75,
        "says/bob": 0.75,
        "says/cy": 0.5,
    }
    assert "Disagreements <b>2</b>" in (project.folder / "report.html").read_text()


@pytest.mark.parametrize(("answer", "flags"), [("B", ()), (1, ("--set", "numbered_from=0"))])
def test_an_options_text_and_its_letter_win_the_vote_together(project, answer, flags):
    project.agent("says", SAYS, cost_per_call=0)
    project.rows([{"question": "ann=Paris bob=B cy=A", "choices": ["Rome", "Paris"], "answer": answer}])
    (trial,) = project.json("run", "compare", "--dataset", "rows.jsonl", "--set", MEMBERS, *flags)["trials"]
    assert (trial["score"], trial["result"]["fields"]["support"]) == (True, pytest.approx(2 / 3))


def test_options_that_are_objects_reach_the_agents_as_lettered_text(project, command):
    project.agent("says", SAYS, cost_per_call=0)
    choices = [{"text": "Rome", "label": "A"}, {"text": "Paris", "label": "B"}]
    project.rows([{"question": {"stem": "Where?", "choices": choices}, "answer": "B"}])
    flags = ("--column", "question=question.stem", "--column", "options=question.choices", "--max-calls", 0)
    command("run", "compare", "--dataset", "rows.jsonl", "--set", MEMBERS, *flags, code=4)
    assert "A) Rome\n  B) Paris\n" in command("show", "--row", 1).out


def test_the_plan_warns_of_letters_without_options(project, command):
    project.agent("says", SAYS, cost_per_call=0)
    project.write("rows.csv", "question,A,B,answer\nWhere?,Rome,Paris,B\n")
    compare = ("run", "compare", "--dataset", "rows.csv", "--set", MEMBERS, "--max-calls", 0)
    assert "get no options" in command(*compare, code=4).err
    assert "get no options" not in command(*compare, "--column", "options=A,B", code=4).err


def test_the_plan_warns_that_sentences_need_a_judge(project, command):
    project.agent("says", SAYS, cost_per_call=0)
    project.rows([{"question": "What if I eat the seeds?", "answer": "They pass through your digestive system"}])
    compare = ("run", "compare", "--dataset", "rows.jsonl", "--set", MEMBERS, "--max-calls", 0)
    assert "references are sentences" in command(*compare, code=4).err
    assert "references are sentences" not in command(*compare, "--set", "judge=says", code=4).err


def test_lists_that_may_be_accepted_answers_stop_the_run_before_any_call(project):
    project.agent("says", SAYS, cost_per_call=0)
    project.rows([{"question": "Where?", "answer": ["Niger", "Republic of Niger"]}])
    refusal = project.cli("run", "compare", "--dataset", "rows.jsonl", "--set", MEMBERS, code=2).stderr
    assert "any_of: answer" in refusal


def test_a_thousands_separator_among_decimal_commas_stops_the_run(project):
    project.agent("says", SAYS, cost_per_call=0)
    project.write("rows.csv", "question;answer\nHalf of 5?;2,5\nEighths?;1,125\n")
    assert "two ways" in project.cli("run", "compare", "--dataset", "rows.csv", "--set", MEMBERS, code=2).stderr
