import json
import os
import re
import sqlite3
from pathlib import Path

import pytest
from PIL import Image

from tests.support.checkouts import checkout
from tests.support.panel import REFUSAL, panel
from tests.support.project import steps
from tests.support.scripted import done
from tests.support.tools import require

TRIO = ("-m", "m/ann", "-m", "m/bob", "-m", "m/cyd")
CONSORTIUM = ("--arbiter", "m/judge")
DELIBERATE = ("--method", "deliberate")


def two_against_one(call):
    """The majority is wrong and approves of everything. Cyd is right, and approves of nothing."""
    if "votes" in call.fields:
        return call.ballot(lambda answer: -5 if call.model == "cyd" else 90 if answer == "x = 41" else 1)
    if "dissent" in call.fields:
        answers = call.answers("respond") | call.answers("explore")
        [label] = [label for label, answer in answers.items() if answer == "x = 42"]
        return call.reply("x = 41", confidence=0.5, dissent=f"[{label}] carries the one.", gaps="Check the carry.")
    return call.reply("x = 42" if call.model == "cyd" else "x = 41")


def test_a_file_s_name_may_start_with_a_tilde(project, command):
    project.write("~draft.txt", "The draft.")
    with panel(project, two_against_one) as calls:
        command("ask", "What is x?", *TRIO, "--file", "~draft.txt", "--output", "~rounds.json")
    assert "The draft." in calls[0].prompt
    assert (project.folder / "~rounds.json").exists()


def test_by_default_members_explore_and_the_first_solves(project, command):
    with panel(project, two_against_one) as calls:
        printed = command("ask", "What is $x?", *TRIO, "--system", "Be: brief")
    assert printed.out == "Reasons for x = 41.\n"
    assert re.search(r"m/cyd( \(\w+\))? answered otherwise: x = 42\n  Why: Reasons for x = 42\.", printed.err)
    assert "Dissent, according to m/ann: m/cyd carries the one." in printed.err
    assert [call.model for call in calls[3:]] == ["ann"]
    assert all("What is $x?" in call.prompt and call.system.endswith("Be: brief") for call in calls)
    assert not re.search(r"\b(ann|bob|cyd)\b", calls[-1].prompt)


@pytest.mark.parametrize(
    ("method", "calls_made", "reason"),
    [(CONSORTIUM, 8, "m/cyd carries the one."), (DELIBERATE, 12, "m/cyd gave the winner -5 credits: cyd gives -5.")],
)
def test_a_standing_objection_is_no_consensus(project, command, method, calls_made, reason):
    with panel(project, two_against_one) as calls:
        printed = command("ask", "x?", *TRIO, *method, "--max-iterations", 2, code=3)
    assert (printed.out, len(calls)) == ("Reasons for x = 41.\n", calls_made)
    for words in ("No consensus after 2 rounds", "m/cyd answered otherwise: x = 42", reason):
        assert words in printed.err


def test_the_verdict_goes_back_until_the_arbiter_is_confident(project, command):
    def script(call):
        if call.model != "judge":
            return call.reply()
        return call.reply(f"draft {call.number}", confidence=[0.9, 0.84, 0.85][call.number - 1], gaps="Units.\nSigns.")

    with panel(project, script) as calls:
        flags = ("--confidence-threshold", 85, "--min-iterations", 2, "--max-iterations", 5, "--output", "all.json")
        printed = command("ask", "x?", "-m", "m/ann:2", *CONSORTIUM, *flags, "--raw")
    assert len(calls) == 9
    assert ("Units." in calls[0].prompt, "Units." in calls[3].prompt, "draft 1" in calls[6].prompt) == (
        False,
        True,
        False,
    )
    assert all(words in printed.out for words in ("draft 3", '"confidence": 0.85', "--- m/ann#2\nReasons for 42."))
    saved = json.loads(Path("all.json").read_text())
    assert (saved["original_prompt"], saved["synthesis"]["synthesis"]) == ("x?", "Reasons for draft 3.")
    assert saved["synthesis"]["refinement_areas"] == ["Units.", "Signs."]
    assert [each["synthesis"]["needs_iteration"] for each in saved["iterations"]] == [True, True, False]
    Path("all.json").write_text("Mine now.")
    command("resume")
    assert Path("all.json").read_text() == "Mine now."
    with sqlite3.connect(Path(os.environ["AGENTTEAM_HOME"], "agentteam.db")) as database:
        stored = database.execute("SELECT prompt FROM attempts WHERE reply LIKE '%Reasons%'").fetchall()
    assert sorted(prompt for (prompt,) in stored) == sorted(call.prompt for call in calls)


@pytest.mark.parametrize(("given", "attempts"), [(85, 1), ("85%", 1), (0.85, 1), (150, 2), (None, 2)])
def test_an_unreadable_confidence_is_asked_for_again(project, command, given, attempts):
    def script(call):
        return call.reply(confidence=given if (call.model, call.number) == ("judge", 1) else 0.85)

    with panel(project, script) as calls:
        [verdict] = steps(json.loads(command("ask", "x?", "-m", "m/ann", *CONSORTIUM, "--json").out), "arbitrate")
    assert (verdict["fields"]["confidence"], verdict["attempts"]) == (0.85, attempts)
    assert ("was discarded" in calls[-1].prompt) == (attempts == 2)


@pytest.mark.parametrize("method", [(), CONSORTIUM, DELIBERATE])
def test_failures_do_not_vote(project, command, method):
    with panel(project, lambda call: REFUSAL if call.model in ("bob", "cyd") else call.reply("-1.5")):
        printed = command("ask", "x?", *TRIO, *method)
    assert printed.out == "Reasons for -1.5.\n"
    assert "Only 1 of 3 members answered" in printed.err


def test_when_all_fail_there_is_no_answer(project, command):
    with panel(project, lambda call: REFUSAL) as calls:
        printed = command("ask", "x?", *TRIO, *CONSORTIUM, code=1)
    assert printed.out == ""
    assert "judge" not in {call.model for call in calls}


def test_a_deliberation_is_blind_settles_and_shows_its_influence(project, command):
    answers = {"ann": "1", "bob": "2", "cyd": "3"}
    credits = {"ann": {"2": 64, "3": 36}, "bob": {"1": 81, "3": 9}, "cyd": {"1": 49, "2": 25}}

    def script(call):
        if "votes" not in call.fields:
            return call.reply(answers[call.model])
        return REFUSAL if (call.model, call.number) == ("cyd", 2) else call.ballot(credits[call.model].get)

    with panel(project, script) as calls:
        printed = command("ask", "x?", *TRIO, *DELIBERATE)
    assert printed.out == "Reasons for 1.\n"
    assert "Settled in round 2: the same answer won twice" in printed.err
    assert "1 member cast no vote" in printed.err
    assert all(answers[call.model] not in call.answers("propose").values() for call in calls)
    assert "score 1.60" in calls[6].prompt
    shown = command("show").out
    assert re.search(r"1 m/ann#1 +- +0.80 +0.60 +0.70 +0.80 +2\n", shown)
    records = {each["agent"]: each for each in json.loads(command("agents", "--json").out)}
    assert (records["m/ann"]["quality"], records["m/cyd"]["failed"]) == ((1 + 0.75 + 1) / 4, 1)  # a win and a tie
    assert re.search(r"m/ann +4 +0 +2 +0.69 +0.83 .* unknown", command("agents").out)


def test_a_follow_up_keeps_team_attachments_and_conversation(project, command):
    project.write("facts.txt", "The sky is green.")
    with panel(project, lambda call: call.reply(f"take {call.number}")) as calls:
        command("ask", "First?", "-m", "m/ann", *CONSORTIUM, "--file", "facts.txt")
        Path("facts.txt").unlink()
        command("ask", "A rehearsal.", "-m", "m/bob", "--rehearse")
        command("ask", "--continue", "Second?")
        command("ask", "-c", "Third?")
    assert [call.model for call in calls] == ["ann", "judge"] * 3
    said = re.findall(r"First\?|Second\?|Third\?|Reasons for take \d|green|A rehearsal", calls[-2].prompt)
    assert said == ["Third?", "First?", "Reasons for take 1", "Second?", "Reasons for take 2", "green"]


def test_a_follow_up_may_name_its_run_and_is_titled_by_its_own_words(project, command):
    with panel(project) as calls:
        first = json.loads(command("ask", "First?", "-m", "m/ann", "--json").out)["run"]
        command("ask", "Other?", "-m", "m/bob")
        made_up = json.loads(command("ask", "Mock?", "-m", "m/bob", "--rehearse", "--json").out)["run"]
        assert "is a rehearsal" in command("ask", "--from", made_up, "And then?", code=2).err
        command("ask", "--from", first[:4], "And then?")
    assert (calls[-1].model, "First?" in calls[-1].prompt, "Other?" in calls[-1].prompt) == ("ann", True, False)
    assert json.loads(command("runs", "--json").out)[0]["title"] == "And then?"
    assert f"question: And then?\nfollows up on: {first}\n" in command("show").out


@pytest.mark.parametrize("method", ["explore", "consortium", "deliberate", "cascade", "solo"])
def test_web_and_effort_reach_every_step_and_a_follow_up(scripted, method):
    def reply(call):
        votes = {label: {"credits": 1, "comment": ""} for label in call.step.contract.labels}
        return done(votes=votes) if votes else done(answer=str(call.number), confidence=1)

    def given(*arguments):
        scripted.calls.clear()
        scripted.cli("ask", *arguments, code=None)
        return {(call.step.tools, call.step.effort) for call in scripted.calls}

    scripted.agent("ann", reply)
    team = ("-m", "ann" if method == "solo" else "ann:3", "--method", method)
    assert given("x?", *team) == {((), None)}
    assert given("x?", *team, "--web", "--effort", "high") == given("-c", "y?") == {(("web",), "high")}
    assert given("-c", "z?", "--no-web") == {((), "high")}


def test_files_folders_and_images_are_attached(project, command):
    repo = checkout(project.folder / "repo", {".gitignore": ".env\n", "src/a.py": "print(1)\n"})
    (repo / "src/.env").write_text("KEY=private")
    for name in ("one", "two"):
        project.write(f"{name}/notes.txt", f"Note {name}.")
    Image.new("RGB", (8, 8)).save("shot.png", "JPEG")
    files = ("repo/src", "one/notes.txt", "two/notes.txt", "one/notes.txt", "shot.png", "two")
    with panel(project) as calls:
        command("ask", "x?", "-m", "m/ann", *(word for name in files for word in ("--file", name)))
    attached = re.findall(r"### inbox/attachments/(.*)", calls[0].prompt)
    assert attached == ["notes-2.txt", "notes.txt", "shot.jpg", "src/a.py", "two/notes.txt"]
    assert "<picture>" in calls[0].prompt


def test_a_saved_team(project, command):
    with panel(project) as calls:
        command("teams", "save", "duo", "-m", "m/q:8b:2", "-m", "m/r:7:1", *CONSORTIUM, "--system", "no: [1]")
        listed = command("teams", "list").out
        assert listed == "duo: -m m/q:8b:2 -m m/r:7:1 --method consortium --arbiter m/judge --system 'no: [1]'\n"
        command("ask", "x?", "--team", "duo", "--arbiter", "m/other")
    assert sorted(call.model for call in calls) == ["other", "q:8b", "q:8b", "r:7"]
    assert {call.system for call in calls} == {"no: [1]"}
    command("teams", "remove", "duo")
    assert command("teams").out == ""


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["ask", "x?", "-m", "m/a:0"], "count"),
        (["ask", "x?", "-m", "clade"], "Did you mean 'claude'?"),
        (["ask", "x?", "-m", ""], "--model is empty"),
        (["ask", "x?", "-m", "m"], "needs a model"),
        (["ask", " ", "-m", "m/a"], "no question"),
        (["ask", "x?", "--team", "nobody"], "neither a saved team nor an agent"),
        (["ask", "x?", "-m", "m/a", "--method", "vote"], "'deliberate'"),
        (["ask", "x?", "-m", "m/a", *DELIBERATE], "m/a:3"),
        (["ask", "x?", *TRIO, *DELIBERATE, *CONSORTIUM], "no arbiter"),
        (["ask", "x?", *TRIO, "--arbiter", "m/a:2"], "one arbiter"),
        (["ask", "x?", *TRIO, "--max-iterations", 2], "Add --arbiter or --method"),
        (["ask", "x?", *TRIO, *CONSORTIUM, "--confidence-threshold", 150], "no confidence"),
        (["ask", "x?", *TRIO, *CONSORTIUM, "--confidence-threshold", "nan"], "no confidence"),
        (["ask", "x?", *TRIO, *CONSORTIUM, "--min-iterations", 3, "--max-iterations", 2], "can't fit"),
        (["ask", "x?", *TRIO, *CONSORTIUM, "--max-iterations", 0], "--max-iterations"),
        (["ask", "x?", *TRIO, "--file", "missing.txt"], "missing.txt"),
        (["ask", "x?", *TRIO, "--file", "https://example.com/a.pdf"], "https://example.com/a.pdf: that is a URL"),
        (["ask", "x?", *TRIO, "--web"], "can't search"),
        (["ask", "x?", *TRIO, "--effort", "huge"], "--effort"),
        (["ask", "x?", *TRIO, "--from", "abcd"], "No run's id"),
        (["ask", "x?", *TRIO, "--output", "no/such.json"], "--output"),
        (["ask", "x?", *TRIO, "--output", "a.json", "--file", "./a.json"], "would replace"),
        (["ask", "x?", *TRIO, "--continue"], "no earlier answer"),
        (["ask", "x?", "-m", "m/a:30"], "--yes"),
        (["ask", "x?"], "No CLI is ready"),
        (["teams", "save", "../up", *TRIO], "can't name a team"),
        (["teams", "save", "claude", *TRIO], "name of an agent"),
        (["teams", "save", "empty"], "needs members"),
        (["teams", "remove", "../../config"], "no saved team"),
    ],
)
def test_bad_usage_spends_nothing(project, command, arguments, words):
    with panel(project) as calls:
        assert words in command(*arguments, code=2).err
    assert calls == []


def test_without_members_the_ready_clis_are_asked(project, command):
    project.agent(
        "codex", 'echo So. | tee analysis.md > answer.md; echo \'{"answer": 1, "dissent": ""}\' > result.json'
    )
    printed = command("ask", "x?")
    assert "Asking the CLIs that are ready: codex. Not ready: claude, gemini" in printed.err
    assert (printed.out, "Nobody dissented." in printed.err) == ("So.\n", True)


def test_piped_text_joins_the_question_and_an_answer_stays_text(project):
    with panel(project, lambda call: call.reply("\x1b[2J[red]")) as calls:
        ended = project.cli("ask", "Sum these.", "-m", "m/ann", stdin="\ufeff1\r\n2\r\n")
        project.cli("ask", "Sum these.", "-m", "m/ann", "--no-stdin", "--max-calls", 1, stdin="3", code=4)
    assert "<question>\nSum these.\n\n1\n2\n</question>" in calls[0].prompt
    assert "<question>\nSum these.\n</question>" in calls[2].prompt
    assert ended.stdout == "Reasons for \\x1b[2J[red].\n"
    assert "\x1b" not in ended.stderr


def test_a_resumed_run_keeps_the_team_that_the_broker_chose(project, command):
    request = "members={choose_from: [m/ann, m/bob, m/cyd], budget: 1.3, at_least: 2}"
    run = ("run", "deliberate", "--set", "question=x?", "--set", request)
    with panel(project, cost_per_call=0.1):
        paused = json.loads(command(*run, "--max-calls", 2, "--json", code=4).out)["run"]
    with panel(project, lambda call: REFUSAL, cost_per_call=0.1):
        command("ask", "x?", "-m", "m/ann:8", code=1)
    with panel(project, cost_per_call=0.1) as calls:
        assert "The broker chose m/ann" in command("resume", paused, "--max-calls", 9).err
        assert sorted(call.model for call in calls) == ["ann", "bob"]
        command(*run)
    assert {call.model for call in calls[2:]} == {"bob", "cyd"}


@pytest.mark.parametrize(
    ("method", "team"), [("explore", "claude,codex"), ("consortium", "codex,ollama/x"), ("deliberate", "gemini,claude")]
)
def test_each_method_rehearses_on_the_real_clis(project, command, method, team):
    for program in ("claude", "codex", "gemini"):
        require(program)
    document = json.loads(command("ask", "x?", "--team", team, "--method", method, "--rehearse", "--json").out)
    assert (document["status"], document["rehearsal"]) == ("done", True)
    assert document["cost_usd"] is not None  # a local model is as free as in a real run
    assert {step["status"] for step in steps(document)} == {"ok"}
    assert "rehearsal" in Path(document["trials"][0]["result"]["files"]["answer.md"]).read_text()


@pytest.mark.parametrize(
    ("answers", "asked", "answer", "words"),
    [
        ("1 1 2", "ann bob", "1", "2 of 2 members gave the same"),
        ("1 2 2", "ann bob cyd", "2", "2 of 3 members gave the same"),
        ("1 2 3", "ann bob cyd", "1", "Warning: no two members agreed"),
        ("- 2 2", "ann bob cyd", "2", "Only 2 of 3 members answered"),
        ("- - 3", "ann bob cyd", "3", "Warning: no two members agreed"),
    ],
)
def test_a_cascade_asks_the_rest_only_if_the_first_two_differ(project, command, answers, asked, answer, words):
    given = dict(zip(("ann", "bob", "cyd"), answers.split(), strict=True))
    with panel(project, lambda call: REFUSAL if given[call.model] == "-" else call.reply(given[call.model])) as calls:
        printed = command("ask", "x?", *TRIO, "--method", "cascade")
    assert sorted(call.model for call in calls) == asked.split()
    assert printed.out == f"Reasons for {answer}.\n" and words in printed.err
    assert ("Warning" in printed.err) == ("Warning" in words)


def test_solo_asks_one_member_once(project, command):
    with panel(project) as calls:
        assert "takes one member" in command("ask", "x?", *TRIO, "--method", "solo", code=2).err
        printed = command("ask", "x?", "-m", "m/bob", "--method", "solo")
    assert (printed.out, len(calls)) == ("Reasons for 42.\n", 1)
    assert "Written by m/bob, alone." in printed.err and "dissented" not in printed.err


def test_a_runs_id_is_not_paid_for_as_a_follow_up(project, command):
    with panel(project, two_against_one) as calls:
        run = json.loads(command("ask", "What is x?", *TRIO, "--json").out)["run"]
        paid = len(calls)
        for arguments in (("ask", "-c", run), ("ask", "-c", run[:4]), ("build", "-c", f"{run} Keep the name")):
            assert "is a run's id" in command(*arguments, code=2).err
        assert len(calls) == paid
        command("ask", "-c", "2024")


@pytest.mark.parametrize("text", ['{"metadata": {"run": 3}}', "[" * 100_000], ids=["similar", "deep"])
def test_the_users_own_json_is_not_taken_for_an_earlier_answer(project, command, text):
    assert "no earlier answer" in command("ask", "x?", "-m", "claude", "-o", project.write("a.json", text), code=2).err


def test_an_output_that_the_user_wrote_during_a_pause_is_kept(project, command):
    with panel(project):
        command("ask", "x?", *TRIO, "-o", "answer.md", "--max-calls", 0, code=4)
        mine = project.write("answer.md", "Mine.")
        printed = command("resume", "--max-calls", 9, code=1)
    assert "was not replaced" in printed.err and "Reasons" in printed.out and mine.read_text() == "Mine."


def test_the_output_of_a_paused_run_is_replaced_by_its_later_round(project, command):
    with panel(project, lambda call: call.reply(f"try {call.number}")):
        flags = ("-m", "m/a", "--arbiter", "m/b", "--min-iterations", 2, "-o", "answer.md")
        command("ask", "x?", *flags, "--max-calls", 2, code=4)
        assert Path("answer.md").read_text() == "Reasons for try 1.\n"
        command("resume", "--max-calls", 9)
    assert Path("answer.md").read_text() == "Reasons for try 2.\n"


def test_the_output_replaces_an_earlier_answer_but_another_file_only_with_yes(project, command):
    mine = project.write("notes.json", '{"mine": true}')
    with panel(project, two_against_one) as calls:
        assert "no earlier answer" in command("ask", "x?", *TRIO, "-o", mine, code=2).err
        assert not calls and mine.read_text() == '{"mine": true}'
        command("ask", "First?", *TRIO, "-o", mine, "--yes")
        command("ask", "Second?", *TRIO, "-o", mine)
        for _ in range(2):
            command("ask", "x?", *TRIO, "-o", "answer.md")
            assert Path("answer.md").read_text() == "Reasons for x = 41.\n"
        Path("answer.md").write_text("Reasons for x = 41.\nMy own note.\n")
        assert "no earlier answer" in command("ask", "x?", *TRIO, "-o", "answer.md", code=2).err
    assert json.loads(mine.read_text())["original_prompt"] == "Second?"


@pytest.mark.parametrize("in_git", [False, True])
def test_an_attached_folder_leaves_out_its_credentials_and_a_named_one_is_sent(project, in_git):
    project.agent("ann", """grep -rh . inbox/attachments | sort > answer.md; echo '{"answer": "1"}' > result.json""")
    if in_git:
        checkout(project.folder / "app", {".env.test": "tracked\n"})
    for name, text in {"app/main.py": "code", "app/.env": "secret", ".env.local": "named"}.items():
        project.write(name, f"{text}\n")
    ended = project.cli("ask", "Why?", "-m", "ann", "--method", "solo", "-f", "app", "-f", ".env.local")
    assert ended.stdout.split() == ["code", "named", *["tracked"] * in_git]
    assert "as untracked credentials: .env." in ended.stderr
