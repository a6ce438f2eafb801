"""The language, through the command line, with shell scripts as agents in real sandboxes."""

import json
from collections import Counter

from agentteam.core import paths
from tests.support.project import steps, text_of

ECHO = "cat > out.md"


def test_a_prompt_is_filled_once_and_the_persona_comes_first(project):
    project.agent("echo", ECHO)
    project.write("personas/pirate.md", "Speak of $gold.")
    project.write(
        "w.yaml",
        """
        inputs: {question: text, hint: optional text}
        settings: {tone: dry}
        phases:
          - {name: a, ask: echo, personas: pirate, system: Be $tone., prompt: "$$5 [$hint] $question", writes: out.md}
        """,
    )
    run = project.json("run", "w.yaml", "--set", "question=$tone $$ = x", "--set", "tone=1.50")
    seen = text_of(run["trials"][0]["result"], "out.md")
    assert seen.startswith("Speak of $gold.\n\nBe 1.50.")
    assert "$5 [] $tone $$ = x" in seen
    assert run["cost_usd"] is None and run["sandbox"] != "none"


def test_the_inbox_holds_what_was_promised_and_tells_no_author(project):
    project.agent(
        "secretname", 'echo idea > notes.md; echo junk > scratch.txt; echo \'{"n": 1, "me": 2}\' > result.json'
    )
    project.agent(
        "reader", "{ find inbox -printf '%p %T@\\n' | sort; cat inbox/first/A/result.json; env; pwd; } > out.md"
    )
    project.write("guide.txt", "guide")
    project.write(
        "w.yaml",
        """
        inputs: {question: text}
        phases:
          - {name: first, ask: "secretname:2", prompt: x, writes: [notes.md], returns: {n: number}}
          - {name: second, ask: reader, reads: [question, first, ./guide.txt, third], prompt: x, writes: [out.md]}
          - {name: third, run: "true"}
        result: second
        """,
    )
    run = project.json("run", "w.yaml", "--set", "question=q")
    seen = text_of(run["trials"][0]["result"], "out.md")
    listed = dict(line.split() for line in seen.splitlines() if line.startswith("inbox"))
    members = {f"inbox/first/{label}/{name}" for label in "AB" for name in ("notes.md", "result.json")}
    assert {path for path in listed if "." in path} == {"inbox/question.txt", "inbox/guide.txt", *members}
    assert len(set(listed.values())) == 1
    assert "secretname" not in seen and '"me"' not in seen
    assert set(steps(run, "second")[0]["inbox"].values()) == {step["id"] for step in steps(run, "first")}


EXPERIMENT = """
inputs: {question: text}
settings: {explorers: [x, y, z]}
phases:
  - {name: explore, ask: $explorers, personas: [plain, contrarian, professor], prompt: $question, writes: [out.md]}
  - {name: solve, ask: snoop, reads: [explore], prompt: $question, writes: [out.md]}
experiment:
  judge:
    - {name: grade, run: "grep -q REFERENCE inbox/answer.txt && test -s inbox/result/A/out.md", reads: [result, answer]}
  score: grade.passed
"""


def experiment(project, rows, snoop=ECHO):
    for name in "xyz":
        project.agent(name, ECHO, cost_per_call=0)
    project.agent("snoop", snoop, cost_per_call=0)
    project.write("w.yaml", EXPERIMENT)
    project.rows([{"question": f"q{n}", "answer": f"REFERENCE{n}"} for n in range(rows)])


def draws(run):
    authors = {step["id"]: (step["agent"], step["persona"]) for step in steps(run)}
    return {
        trial["row"]: [authors[trial["steps"][3]["inbox"][f"explore/{label}"]] for label in "ABC"]
        for trial in run["trials"]
    }


def test_over_300_rows_each_explorer_is_a_as_often_and_the_seed_repeats_it(project, scripted):
    experiment(project, 300)
    for name in ("x", "y", "z", "snoop"):
        scripted.agent(name, cost_per_call=0)
    whole = draws(scripted.json("run", "w.yaml", "--dataset", "rows.jsonl", "--seed", 7))
    firsts = Counter(order[0][0] for order in whole.values())
    assert all(75 <= firsts[name] <= 125 for name in "xyz")
    again = draws(scripted.json("run", "w.yaml", "--dataset", "rows.jsonl", "--seed", 7, "--sample", 12, "--jobs", 1))
    other = draws(scripted.json("run", "w.yaml", "--dataset", "rows.jsonl", "--seed", 8, "--sample", 12))
    assert again == {row: whole[row] for row in again}
    assert other != {row: whole[row] for row in other}


def test_only_the_judge_can_find_the_reference(project):
    places = f". .. ~ {project.folder} {paths.data_folder()}"
    search = f'found=$(cat; env; grep -rs "REFERENC[E]" {places}); echo "$found" > out.md'
    experiment(project, 2, search)
    run = project.json("run", "w.yaml", "--dataset", "rows.jsonl")
    assert [trial["score"] for trial in run["trials"]] == [True, True]
    assert not any("REFERENCE" in text_of(step, "out.md") for step in steps(run) if step["stage"] == "solve")
    exposed = project.json("run", "w.yaml", "--dataset", "rows.jsonl", "--sample", 1, "--sandbox", "none")
    assert "REFERENCE" in text_of(exposed["trials"][0]["result"], "out.md") and exposed["sandbox"] == "none"


LOOP = """
inputs: {draft: text}
settings: {rounds: 5, least: 1, goal: 3, check: ""}
phases:
  - repeat: {min: $least, max: $rounds}
    until: [grow.size >= $goal, test.passed]
    phases:
      - {name: grow, ask: grower, edits: draft, must_change: true, prompt: "Now: $draft", returns: {size: number}}
      - {name: test, run: $check, reads: [draft]}
result: draft
"""
GROW = 'printf x >> draft.txt; echo "{\\"size\\": $(wc -c < draft.txt)}" > result.json'


def loop(project, *settings, code=0):
    project.write("w.yaml", LOOP)
    run = project.json("run", "w.yaml", "--set", "draft=x", *(f"--set={each}" for each in settings), code=code)
    return run, text_of(run["trials"][0]["result"], "draft.txt")


def test_rounds_end_when_until_holds_but_not_before_the_minimum(project):
    project.agent("grower", GROW)
    assert loop(project)[1] == "xxx"
    assert loop(project, "least=4")[1] == "xxxxx"
    assert loop(project, "least=0", "rounds=0")[1] == "x"


def test_a_failing_command_is_a_good_step_and_the_result_comes_unmet(project):
    project.agent("grower", GROW)
    run, draft = loop(project, "rounds=3", "check=echo [ $HOME ]: no >&2; exit 9", code=3)
    assert (run["status"], draft) == ("unmet", "xxxx")
    check = steps(run, "test")[-1]
    assert (check["status"], check["fields"]) == ("ok", {"passed": False})
    assert text_of(check, "output.txt").endswith("]: no\n")


def test_a_failed_trial_still_delivers_its_latest_value(project):
    project.agent("grower", f"grep -q xx draft.txt || {{ {GROW}; }}; echo '{{\"size\": 0}}' > result.json")
    run, draft = loop(project, code=1)
    assert (run["status"], draft) == ("failed", "xx")
    assert "unchanged" in run["trials"][0]["error"]


def test_a_team_that_lost_a_member_says_so(project):
    project.agent("good", ECHO)
    project.agent("bad", "exit 3")
    project.write(
        "w.yaml",
        "{settings: {need: 1}, phases: [{name: a, ask: [good:2, bad], need: $need, prompt: x, writes: out.md}]}",
    )
    assert "2 of 3" in project.cli("run", "w.yaml").stderr
    failed = project.json("run", "w.yaml", "--set", "need=3", code=1)
    assert [step["status"] for step in steps(failed)] == ["ok", "ok", "failed"]


def test_an_unreadable_verdict_is_ungraded_and_a_failed_trial_is_wrong(project):
    project.agent("solver", "grep -q fail && exit 1; echo a > out.md")
    project.agent("judge", """grep -q garble && v='"perhaps"' || v=true; echo "{\\"correct\\": $v}" > result.json""")
    project.agent("harsh", """echo '{"correct": false}' > result.json""")
    project.rows([{"id": word, "question": word, "answer": word} for word in ("fine", "fail", "garble")])
    project.write(
        "w.yaml",
        """
        inputs: {question: text}
        settings: {judge: judge}
        phases: [{name: solve, ask: solver, prompt: $question, writes: [out.md], retries: 0}]
        experiment:
          dataset: rows.jsonl
          judge: [{name: grade, ask: $judge, reads: [solve], prompt: $answer, returns: {correct: boolean}, retries: 0}]
          score: grade.correct
        """,
    )
    run = project.json("run", "w.yaml", code=1)
    assert {trial["row"]: trial["score"] for trial in run["trials"]} == {"fine": True, "fail": False, "garble": None}
    assert (run["arms"]["default"]["graded"], run["arms"]["default"]["mean"]) == (2, 0.5)

    regraded = project.json("regrade", "--set", "judge=harsh", code=1)
    assert [trial["score"] for trial in regraded["trials"]] == [False, False, False]
    assert steps(regraded, "solve") == steps(run, "solve")
    assert [step["agent"] for step in steps(regraded, "grade")] == ["harsh", "harsh"]
    assert regraded["calls"] == run["calls"] + 2


def test_prepare_runs_once_per_row_and_also_score_grades_each_member(project):
    project.agent("maker", "od -An -N8 -tx8 /dev/urandom > seed.txt")
    for name in "12":
        project.agent(f"says{name}", f"cp inbox/seed.txt out.md; echo '{json.dumps({'answer': name})}' > result.json")
    project.rows([{"answer": "2"}])
    project.write(
        "w.yaml",
        """
        inputs: {seed: text}
        settings: {team: [says1, says2, says2]}
        phases:
          - {name: solve, ask: $team, reads: [seed], prompt: x, writes: [out.md], returns: {answer: text}}
          - {name: elect, tally: solve.answer, rule: majority}
        experiment:
          dataset: rows.jsonl
          prepare: [{name: make, ask: maker, prompt: x, writes: [seed.txt]}]
          arms: {one: {team: says1}, three: {}}
          score: {field: result.answer, equals: answer, as: number}
          also_score: [solve.answer]
        """,
    )
    run = project.json("run", "w.yaml", "--repeats", 2)
    assert [trial["score"] for trial in run["trials"]] == [False, True] * 2
    assert len({text_of(step, "out.md") for step in steps(run, "solve")}) == 1
    assert [step["score"] for step in run["trials"][1]["steps"] if step["phase"] == "solve"] == [False, True, True]
    assert run["calls"] == 1 + 2 * 4


def test_prepare_can_rewrite_an_input(project):
    project.agent("shout", "head -1 | tr a-z A-Z > question.txt")
    project.rows([{"question": "why"}])
    project.write(
        "w.yaml",
        """
        inputs: {question: text}
        settings: {rewriter: shout}
        phases: [{name: solve, run: cat inbox/question.txt, reads: [question]}]
        experiment:
          dataset: rows.jsonl
          prepare: [{name: rewrite, ask: $rewriter, prompt: $question, writes: [question.txt]}]
        """,
    )
    for more, question in (((), "WHY\n"), (("--set", "rewriter="), "why")):
        assert text_of(project.json("run", "w.yaml", *more)["trials"][0]["result"], "output.txt") == question


def test_a_commands_syntax_error_is_in_its_output(project):
    project.write("w.yaml", "phases: [{name: a, run: 'echo )'}]")
    result = project.json("run", "w.yaml")["trials"][0]["result"]
    assert result["fields"] == {"passed": False} and "syntax error" in text_of(result, "output.txt").lower()


def test_a_judge_cannot_tell_that_a_result_was_voted_on(project):
    project.agent("says", """echo x > out.md; echo '{"answer": "1"}' > result.json""")
    project.rows([{"id": "q"}])
    project.write(
        "w.yaml",
        """
        settings: {last: solve}
        phases:
          - {name: solve, ask: says, prompt: x, writes: [out.md], returns: {answer: text}}
          - {name: elect, tally: solve.answer, rule: majority}
        result: $last
        experiment:
          dataset: rows.jsonl
          arms: {alone: {}, voted: {last: elect}}
          judge: [{name: grade, run: "tail -v inbox/result/A/*", reads: [result]}]
          score: grade.passed
        """,
    )
    run = project.json("run", "w.yaml")
    alone, voted = (text_of(step, "output.txt") for step in steps(run, "grade"))
    assert alone == voted and '"answer"' in voted
    assert "standings.md" in run["trials"][1]["result"]["files"]


def test_also_score_without_a_judge_gives_each_round_its_own_value(project):
    project.rows([{"text": "x"}])
    flow = """
    inputs: {text: text}
    phases:
      - repeat: 2
        phases:
          - {name: grow, run: "printf x >> text.txt", edits: text}
          - {name: test, run: "grep xxx inbox/text.txt", reads: [text]}
    result: text
    experiment: {dataset: rows.jsonl, score: test.passed, also_score: [test.passed]}
    """
    project.write("w.yaml", flow)
    assert [step["score"] for step in steps(project.json("run", "w.yaml"), "test")] == [False, True]
    project.write("w.yaml", flow.replace(" score: test.passed", " judge: [{name: j, run: ls}], score: j.passed"))
    assert "never see 'test'" in project.cli("check", "w.yaml", code=2).stderr


def test_no_rounds_deliver_the_input_in_a_file_of_the_trials_own(project):
    project.rows([{"text": "x"}])
    rounds = "{repeat: 0, phases: [{name: a, run: ls, edits: text}]}"
    project.write("w.yaml", f"{{inputs: {{text: text}}, phases: [{rounds}], result: text}}")
    first, second = (
        it["result"] for it in project.json("run", "w.yaml", "--dataset", "rows.jsonl", "--repeats", 2)["trials"]
    )
    assert text_of(first, "text.txt") == text_of(second, "text.txt") == "x" and first != second


def test_a_member_lost_in_prepare_is_noted(project):
    project.agent("good", "echo hi")
    project.agent("bad", "exit 1")
    project.rows([{"id": "q"}])
    prepare = "{name: p, ask: [good, bad], need: 1, retries: 0, prompt: x}"
    project.write("w.yaml", f"{{phases: [{{name: a, run: ls}}], experiment: {{prepare: [{prepare}]}}}}")
    assert "1 of 2" in project.json("run", "w.yaml", "--dataset", "rows.jsonl")["trials"][0]["notes"][0]
