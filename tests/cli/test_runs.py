"""Finding, reading, pruning and deleting stored runs."""

import json
import os
import re
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from agentteam.core import paths
from agentteam.store import catalog
from agentteam.store.writer import RunWriter
from tests.support.panel import panel
from tests.support.recorded import recording
from tests.support.scripted import done

SOLO = ("-m", "m/ann", "--method", "solo")
DAY = 86400


def ask(command, question, *flags):
    return json.loads(command("ask", question, *SOLO, *flags, "--json").out)


def found(command, *flags):
    return [each["run"] for each in json.loads(command("runs", *flags, "--json").out)]


def make_older(run, days):
    with closing(sqlite3.connect(paths.data_folder() / "agentteam.db")) as database, database:
        times = ", ".join(f"{name} = {name} - :seconds" for name in ("created_at", "resumed_at", "ended_at"))
        database.execute(f"UPDATE runs SET {times} WHERE id = :run", {"seconds": days * DAY, "run": run})


def test_a_run_is_found_by_any_word_of_its_question_or_answer(project, command):
    with panel(project, lambda call: call.reply("Zürich" if "city" in call.prompt else "a tortoise")):
        city = ask(command, f"{'Some background. ' * 50}Which city has DNS-timeouts?")["run"]
        other = ask(command, "東京の人口は?")["run"]
    for words, runs in {
        "dns TIMEOUT": [city],
        "zurich city": [city],
        "人口": [other],
        "reasons": [other, city],
        "city tortoise": [],
        'city" OR (tortoise': [],
        "-city* ?": [city],
    }.items():
        assert found(command, f"--search={words}") == runs, words
    assert "No run fits" in command("runs", "--search", "zebra").err
    assert "needs a word" in command("runs", "--search", "?!", code=2).err


def test_the_total_is_of_the_period_and_outlives_a_deletion(project, command):
    with panel(project, cost_per_call=1.5):
        old, new, doomed = (ask(command, question)["run"] for question in ("Old?", "New?", "Secret?"))
        ask(command, "Made up?", "--rehearse")
    make_older(old, 40)
    assert re.search(r"4 runs: cost \$4.50, \d+ kB of files\n$", command("runs").out)
    command("runs", "--delete", doomed, "--yes")
    assert "3 runs: cost $4.50 (with 1 deleted run)" in command("runs").out
    assert "2 runs: cost $3.00 (with 1 deleted run)" in command("runs", "--since", "30d").out
    assert found(command, "--search", "secret") == []
    for since in ("yesterday", "2 weeks", time.strftime("%Y-%m-%d", time.localtime(time.time() - 2 * DAY))):
        assert found(command, "--since", since)[1:] == [new]
    assert len(found(command, "--since", "2001-03")) == 3


@pytest.mark.parametrize("flags", ["--since soon", "--prune 30", "--prune 3m", "--prune 1d --search x"])
def test_an_unclear_age_or_wish_deletes_nothing(command, flags):
    assert re.search("such as 12h|can't be combined", command("runs", *flags.split(), "--yes", code=2).err)


@pytest.mark.parametrize("words", ["apply", "approve", "resume", "regrade", "run hle --dataset"])
def test_a_scripts_unset_variable_does_not_stand_for_the_default(command, words):
    assert "is empty" in command(*words.split(), "", code=2).err


def test_pruning_deletes_old_finished_files_and_keeps_what_can_be_read(project, command):
    project.write("facts.txt", "The sky is green.")
    with panel(project, cost_per_call=1) as calls:
        plain, attached, new = ask(command, "Plain?"), ask(command, "Sky?", "-f", "facts.txt"), ask(command, "New?")
        paused = json.loads(command("ask", "Paused?", *SOLO, "--max-calls", 0, "--json", code=4).out)
        for each in (plain, attached, paused):
            make_older(each["run"], 31)
        unused = project.write(paths.data_folder() / "packs/family/pack-1.pack", "history")
        assert "Nothing was deleted" in command("runs", "--prune", "30d", code=2).err
        assert "Pruned 2 runs" in command("runs", "--prune", "30d", "--yes").err
        assert [Path(it["folder"]).exists() for it in (plain, attached, new, paused)] == [False, False, True, True]
        assert not unused.exists()
        assert "4 runs: cost $3.00" in command("runs").out
        assert found(command, "--search", "sky") == [attached["run"]]
        shown = command("show", attached["run"])
        assert all(text in shown.out for text in ("Sky?", "facts.txt", "Reasons for 42.")) and "pruned" in shown.err
        assert "Reasons for 42." in project.cli("report", plain["run"], "--html", "-").stdout
        assert "was pruned" in command("resume", plain["run"], code=2).err
        assert "facts.txt" in command("ask", "--from", attached["run"], "Why?", code=2).err
        command("ask", "--from", plain["run"], "Why?")
    assert "Plain?" in calls[-1].prompt and "Reasons for 42." in calls[-1].prompt
    command("runs", "--delete", plain["run"], "--yes")
    assert plain["run"] not in found(command)


def test_a_live_run_among_several_stops_the_deletion_and_what_is_gone_is_named(command):
    runs = []
    for number, status in enumerate(("running", "done", "done")):
        with recording(record={"status": status, "created_at": number}) as it:
            it.trial("a", "solo")
        runs.append(it.run)
    live, resumed, finished = runs
    with RunWriter(live), RunWriter(resumed):
        said = command("runs", "--delete", finished.id, "--delete", live.id, "--yes", code=2).err
        assert "nothing was deleted" in said and len(found(command)) == 3
        said = command("runs", "--delete", finished.id, "--delete", resumed.id, "--yes", code=2).err
    assert f"Deleted before that: {finished.id}." in said and len(found(command)) == 2


def test_the_json_of_a_row_has_only_its_trials(command):
    with recording() as it:
        for row in "ab":
            it.row(row, question=f"{row}?")
            it.trial(row, "solo")
    [trial] = json.loads(command("show", "--row", "b", "--json").out)["trials"]
    assert (trial["row"], trial["inputs"]) == ("b", {"question": "b?"})
    assert "has no row 'c'" in command("show", "--row", "c", "--json", code=2).err


def test_a_long_list_is_cut_but_its_total_is_not(command):
    for _ in range(52):
        with recording(record={"known_cost_usd": 1}) as it:
            it.trial("a", "solo")
    lines = command("runs").out.splitlines()
    assert len(lines) == 53 and "2 older" in lines[-2] and lines[-1].startswith("52 runs: cost $52.00")
    assert len(command("runs", "--all").out.splitlines()) == 54 and len(found(command)) == 52


def test_a_file_with_a_link_outside_the_run_frees_no_space(tmp_path):
    (run := tmp_path / "run").mkdir()
    for name in ("own", "shared"):
        (run / name).write_bytes(os.urandom(1_000_000))
    os.link(run / "own", run / "twin")
    os.link(run / "shared", tmp_path / "elsewhere")
    assert 1_000_000 <= catalog.own_size(run) < 1_100_000


def test_show_says_what_was_asked_and_prints_a_step(project, command):
    project.write("facts.txt", "The sky is green.")
    with panel(project):
        run = ask(command, "What colour\nis it?", "-f", "facts.txt", "-s", "Be brief.")
    [trial] = run["trials"]
    assert trial["inputs"]["question"] == "What colour\nis it?"
    assert os.listdir(trial["inputs"]["attachments"]) == ["facts.txt"]
    shown, step = command("show").out, trial["steps"][0]["id"][:6]
    assert "question:\n  What colour\n  is it?\nattachments: facts.txt\n" in shown and f"\n{step}  solve" in shown
    told = command("show", "--step", step).out
    assert re.search(r"--- system prompt\nBe brief.*--- prompt\n.*is green.*--- reply\n.*Reasons for 42", told, re.S)
    assert "has no step 'zz'" in command("show", "--step", "zz", code=2).err


def test_show_names_the_record_of_each_step(project, scripted):
    scripted.agent("lister", lambda call: done(claims=[{"claim": f"{call.number}{end}"} for end in "ab"]))
    scripted.agent("checker")
    project.write(
        "w.yaml",
        """
        phases:
          - {name: list, ask: "lister:2", prompt: x, returns: {claims: [{claim: text}]}}
          - {name: check, ask: checker, for_each: list.claims, max: 2, prompt: x, writes: [out.md]}
          - {name: sum, ask: checker, reads: [check], prompt: x, writes: [out.md]}
        """,
    )
    checks = [step for step in scripted.json("run", "w.yaml")["trials"][0]["steps"] if step["phase"] == "check"]
    given = [json.loads((Path(step["folder"]).parent / "item.json").read_text()) for step in checks]
    assert [step["item"] for step in checks] == given and len({each["claim"] for each in given}) == 4
    assert re.findall(r"check .* for (\w+)", scripted.cli("show").out) == [each["claim"] for each in given]


def test_reused_files_count_once_and_pass_to_the_run_that_is_left(project, command):
    def sizes():
        return [each["size_bytes"] // 1_000_000 for each in json.loads(command("runs", "--json").out)]

    project.rows([{"question": "x?", "answer": 42}])
    compare = ("run", "compare", "--dataset", "rows.jsonl", "--set", "members=m/ann")
    with panel(project, lambda call: call.reply(**{"answer.md": "word " * 110_000})):  # in the file and the transcript
        command(*compare)
        command(*compare, "--reuse", first := found(command)[0])
    assert sizes() == [0, 1]
    command("runs", "--delete", first, "--yes")
    assert sizes() == [1]


def test_a_claim_checker_prints_one_verdict_for_each_claim(project, scripted):
    scripted.agent("lister", lambda call: done(claims=["Ice is cold", "Ice is hot"]))
    scripted.agent("checker", lambda call: done(verdict="holds" if "cold" in call.prompt else "fails"))
    project.write(
        "w.yaml",
        """
        phases:
          - {name: list, ask: lister, prompt: x, returns: {claims: [text]}}
          - {name: check, ask: "checker:2", for_each: list.claims, max: 2, prompt: $item, returns: {verdict: text}}
          - {name: verdicts, tally: check.verdict}
        """,
    )
    printed = scripted.cli("run", "w.yaml").out
    assert printed == "Ice is cold\nverdict: holds\nsupport: 100%\n\nIce is hot\nverdict: fails\nsupport: 100%\n"
    scripted.cli("report", "--html", "page.html")
    assert "<h4>Ice is hot</h4><pre>verdict: fails\nsupport: 100%</pre>" in Path("page.html").read_text()
