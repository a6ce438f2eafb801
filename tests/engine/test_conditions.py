"""`when`, `not`, a list as `result`, and `for_each` over a list, on the scripted executor."""

import json

import pytest
import yaml

from tests.support.project import steps
from tests.support.scripted import done

pytestmark = pytest.mark.quick

TRIAGE = """
settings: {judges: judge}
phases:
  - {name: triage, ask: $judges, prompt: x, returns: {hard: boolean}}
  - {name: quick, when: not triage.hard, ask: worker, prompt: quick, writes: [out.md]}
  - {name: deep, when: triage.hard, ask: worker, prompt: deep, writes: [out.md]}
result: [deep, quick]
"""
LISTED = """
phases:
  - {name: split, ask: judge, prompt: x, returns: {parts: [{title: text}]}}
  - {name: work, for_each: split.parts, max: 3, ask: "worker:2", prompt: y, writes: [out.md]}
  - {name: join, ask: judge, reads: [work], prompt: z, writes: [out.md]}
"""


def phases(run):
    return [step["phase"] for step in steps(run)]


@pytest.mark.parametrize(("hard", "taken"), [(True, "deep"), (False, "quick")])
def test_one_branch_runs_and_gives_the_result(project, scripted, hard, taken):
    scripted.agent("judge", lambda call: done(hard=hard))
    scripted.agent("worker")
    project.write("w.yaml", TRIAGE)
    assert phases(scripted.json("run", "w.yaml")) == ["triage", taken]
    assert scripted.cli("resume").out == f"{taken}\n"


def test_a_condition_on_an_empty_team_drops_out_negated_or_not(project, scripted):
    scripted.agent("judge")
    scripted.agent("worker")
    project.write("w.yaml", TRIAGE)
    assert phases(scripted.json("run", "w.yaml", "--set", "judges=")) == ["quick", "deep"]


def test_a_run_whose_results_were_all_skipped_is_not_done(project, scripted):
    scripted.agent("judge", lambda call: done(hard=False))
    scripted.agent("worker")
    project.write("w.yaml", TRIAGE.replace("[deep, quick]", "deep"))
    run = scripted.json("run", "w.yaml", code=3)
    assert run["status"] == "unmet" and run["trials"][0]["result"] == {"files": {}, "fields": {}}


def test_an_earlier_approval_never_counts_for_new_work(project, scripted):
    scripted.agent("worker", lambda call: done(passed=call.number == 1))
    scripted.agent("judge", lambda call: done(approved=True))
    project.write(
        "w.yaml",
        """
        phases:
          - repeat: {min: 2, max: 3}
            until: verify.approved
            phases:
              - {name: work, ask: worker, reads: [verify], prompt: x, returns: {passed: boolean}}
              - {name: verify, when: work.passed, ask: judge, prompt: y, returns: {approved: boolean}}
        result: work
        """,
    )
    run = scripted.json("run", "w.yaml", code=3)
    assert phases(run) == ["work", "verify", "work", "work"]
    assert list(steps(run)[-1]["inbox"]) == ["verify/A"]  # it can still be read


def test_a_repeat_is_skipped_whole(project, scripted):
    scripted.agent("judge", lambda call: done(sure=0.9))
    project.write(
        "w.yaml",
        """
        phases:
          - {name: guess, ask: judge, prompt: x, returns: {sure: fraction}}
          - {repeat: 5, when: not guess.sure >= 0.8, phases: [{name: again, ask: judge, prompt: y}]}
        result: [again, guess]
        """,
    )
    assert phases(scripted.json("run", "w.yaml")) == ["guess"]
    assert "Best case: 1 call\nWorst case: at most 6 calls" in scripted.cli("check", "w.yaml").out


@pytest.mark.parametrize("titles", ["", "a", "abc"])
def test_each_member_gets_each_record_and_a_pause_repeats_nothing(project, scripted, titles):
    scripted.agent("judge", lambda call: done(parts=[{"title": title} for title in titles]))
    scripted.agent("worker")
    project.write("w.yaml", LISTED)
    assert "Best case: 2 calls\nWorst case: at most 8 calls" in scripted.cli("check", "w.yaml").out
    total = 2 + 2 * len(titles)
    scripted.cli("run", "w.yaml", "--max-calls", 1, code=4)
    for limit in range(2, total):
        scripted.cli("resume", "--max-calls", limit, code=4)
    run = scripted.json("resume", "--max-calls", total)
    items = [json.loads(call.step.items[-1].text)["title"] for call in scripted.calls if call.agent == "worker"]
    assert (sorted(items), len(scripted.calls)) == (sorted(2 * titles), total)
    assert len(steps(run, "join")[0]["inbox"]) == 2 * len(titles)


def test_a_list_that_is_too_long_fails_the_phase_that_returned_it(project):
    project.agent("judge", f"echo '{json.dumps({'parts': [{'title': 'a'}] * 4})}' > result.json")
    project.agent("worker", "cat inbox/item.json > out.md")
    project.write("w.yaml", LISTED)
    [step] = steps(project.json("run", "w.yaml", code=1))
    assert (step["phase"], step["error_kind"]) == ("split", "contract") and "at most 3" in step["error"]


@pytest.mark.parametrize(
    ("workflow", "old", "new", "said"),
    [
        (TRIAGE, "when: triage.hard", "when: triage.herd", "Did you mean 'hard'"),
        (TRIAGE, "when: not triage.hard", "when: deep.hard", "'deep' is no phase that runs before this"),
        (TRIAGE, "when: triage.hard", "when: triage.hard or x", "perhaps after 'not'"),
        (TRIAGE, "[deep, quick]", "[deep, quack]", "'quack' is no phase"),
        (LISTED, "max: 3, ", "", "Add 'max: N'"),
        (LISTED, "[{title: text}]", "text", "is no list"),
        (LISTED, "for_each: split.parts", "for_each: work.parts", "'work' is no earlier"),
        (LISTED, "for_each: split.parts, max: 3", "for_each: split", "no earlier phase that edits"),
        (LISTED, "for_each: split.parts, ", "", "'max' limits a list"),
    ],
)
def test_check_names_the_mistake(project, scripted, workflow, old, new, said):
    scripted.agent("judge")
    scripted.agent("worker")
    project.write("w.yaml", workflow.replace(old, new))
    assert said in scripted.cli("check", "w.yaml", code=2).err


def test_a_result_of_an_earlier_round_gives_way_to_the_work_that_passed(project, scripted):
    scripted.agent("judge", lambda call: done(hard=call.number == 1))
    scripted.agent("worker")
    workflow = yaml.safe_load(TRIAGE)
    rounds = {"repeat": 3, "until": "not triage.hard", "phases": workflow["phases"]}
    project.write("w.yaml", yaml.safe_dump(workflow | {"phases": [rounds]}))
    assert scripted.cli("run", "w.yaml").out == "quick\n"


def test_a_skipped_result_stays_if_nothing_newer_was_made(project, scripted):
    scripted.agent("judge", lambda call: done(fine=call.number == 2))
    scripted.agent("worker")
    project.write(
        "w.yaml",
        """
        phases:
          - {name: draft, ask: worker, prompt: draft, writes: [out.md]}
          - repeat: 3
            until: read.fine
            phases:
              - {name: read, ask: judge, prompt: x, returns: {fine: boolean}}
              - {name: fix, when: not read.fine, ask: worker, prompt: fixed, writes: [out.md]}
        result: [fix, draft]
        """,
    )
    assert scripted.cli("run", "w.yaml").out == "fixed\n"
