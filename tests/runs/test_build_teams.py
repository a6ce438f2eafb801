"""Several executors, at once or in turn, and a plan that a person reads first."""

import json
import signal
from pathlib import Path

import pytest

from agentteam.rehearsal import Script, StandIn
from agentteam.store import Store
from tests.support.checkouts import checkout, snapshot
from tests.support.clis import KEYS, KINDS
from tests.support.project import eventually, steps, text_of
from tests.support.reviews import answering
from tests.support.tools import require

BUILD = ("build", "Fix it", "--plan", "planner", "--verify", "judge", "--check", "grep -q good app.txt")
# It tries each patch as the prompt says, and approves only of one that says "better".
JUDGE = """
    prompt=$(cat); grep -rlw -e ann -e bob -e cyd inbox && exit 1
    how=$(echo "$prompt" | grep '^cd repo &&'); approved=false best=A
    for letter in $(ls inbox/execute); do
        [ -d inbox/execute/B ] && { (eval "$(echo "$how" | sed "s,/A/,/$letter/,")") || exit 1; }
        grep -q better repo/app.txt && approved=true best=$letter
    done
    echo "{\\"approved\\": $approved, \\"reasons\\": \\"It must be better.\\", \\"best\\": \\"$best\\"}" > result.json
"""


@pytest.fixture(autouse=True)
def shop(project):
    project.agent("planner", "{ echo Plan; cat inbox/approval/A/result.json; true; } > plan.md")
    for name, word in {"ann": "bad", "bob": "good", "cyd": "good-better"}.items():
        project.agent(name, f"echo {word} >> repo/app.txt; echo Done. > notes.md")
    project.agent("idle", "echo It works already. > notes.md")
    project.agent("judge", JUDGE)
    return checkout(project.folder, {"app.txt": "start\n"})


@pytest.fixture
def shown(command):
    return lambda: json.loads(command("show", "--json").out)


def test_the_verifier_picks_among_those_that_passed_and_the_others_are_kept(shop, command, shown):
    printed = command(*BUILD, "--execute", "ann,bob,idle,cyd", "--apply")
    assert (shop / "app.txt").read_text() == "start\ngood-better\n" and printed.out.endswith("+good-better\n")
    lines = {line.split()[3]: line for line in printed.err.splitlines() if line.startswith("The patch by")}
    assert "won in round 1: it passed the check and judge chose it" in lines["cyd"]
    for name, fate, word in (("ann", "failed the check", "bad"), ("bob", "was not chosen", "good")):
        assert fate in lines[name] and Path(lines[name].split("kept: ")[1]).read_text().endswith(f"+{word}\n")
    assert "idle changed nothing:\n    It works already." in printed.err
    run = shown()
    assert run["calls"] == 6 and len(steps(run, "check")) == 3
    seen = [f"{phase}/{letter}" for phase in ("check", "execute", "spoiled") for letter in "AB"]
    assert sorted(steps(run, "verify")[0]["inbox"]) == sorted([*seen, "plan/A"])


def test_each_goes_on_from_its_own_edit_and_refused_work_is_never_applied(shop, command, shown):
    before = snapshot(shop)
    printed = command(*BUILD, "--execute", "ann,bob", "--rounds", 2, "--apply", code=3)
    assert printed.out == "" and "No patch was accepted" in printed.err and "bob was refused in round 2" in printed.err
    patches = [text_of(step, "changes.patch") for step in steps(shown(), "execute")[2:]]
    assert [patch.split("start\n")[1] for patch in patches] == ["+bad\n+bad\n", "+good\n+good\n"]
    assert "not accepted" in command("apply", code=2).err
    printed = command("build", "--continue", "Better", "--execute", "ann,cyd")
    assert "from the patch by bob" in printed.err and printed.out.endswith(" start\n+good\n+good\n+good-better\n")
    assert snapshot(shop) == before


@pytest.mark.parametrize("team", ["ann", "ann:2"])
def test_no_verifier_is_paid_for_work_that_failed_its_check(command, shown, team):
    printed = command(*BUILD, "--execute", team, "--rounds", 2, code=3)
    assert printed.out.endswith("+bad\n+bad\n") == (team == "ann")
    assert not steps(shown(), "verify")


def test_without_a_check_all_are_verified_and_a_lost_executor_is_no_loss(project, command):
    project.agent("ann", "exit 1")
    printed = command(*BUILD[:-2], "--execute", "ann,bob,cyd")
    assert "won in round 1: judge chose it" in printed.err and "ann failed" in printed.err


def test_in_turn_the_next_takes_over_only_from_refused_work(command, shown):
    printed = command(*BUILD, "--execute", "ann,idle,bob,cyd,ann", "--in-turn")
    assert printed.out.endswith("+bad\n+good\n+good-better\n")
    assert [step["agent"] for step in steps(shown(), "execute")] == ["ann", "idle", "bob", "cyd"]
    assert [step["round"] for step in steps(shown(), "verify")] == [3, 4]
    for words in ("ann failed the check in round 1", "bob was refused in round 3", "cyd won in round 4"):
        assert words in printed.err


def test_the_executors_may_stand_in_a_users_copy_of_the_workflow(command, tmp_path_factory):
    copy = tmp_path_factory.mktemp("own") / "build.yaml"
    command("init", "build", copy.parent)
    copy.write_text(copy.read_text().replace("executor: codex", "executor: [idle:3, cyd]"))
    assert "cyd won in round 4" in command(*BUILD, "--workflow", copy, "--in-turn").err


@pytest.mark.parametrize(("team", "calls"), [("idle", 2), ("idle:2", 3)])
def test_when_nothing_needs_changing_the_reason_is_bought_once(command, shown, team, calls):
    printed = command(*BUILD, "--execute", team, "--apply", code=3)
    assert printed.out == "" and printed.err.count("It works already.") == calls - 1
    assert (shown()["status"], shown()["calls"]) == ("unmet", calls)


def test_an_executor_that_stands_by_its_work_ends_the_build_with_that_patch(project, command, shown):
    project.agent("bob", "echo good > repo/app.txt; echo It is good enough. > notes.md")
    printed = command(*BUILD, "--execute", "bob", code=3)
    assert printed.out.endswith("+good\n") and shown()["calls"] == 4
    assert "It must be better." in printed.err and "bob changed nothing more:\n    It is good enough." in printed.err


def test_one_executor_needs_the_approval_of_all_its_verifiers(project, command):
    project.agent("kind", answering(approved=True, reasons="Fine."))
    command(*BUILD, "--execute", "cyd", "--verify", "kind,judge")
    command(*BUILD, "--execute", "bob", "--verify", "kind,judge", "--rounds", 1, code=3)
    assert "take one verifier" in command(*BUILD, "--execute", "bob,cyd", "--verify", "kind,judge", code=2).err
    assert "--rounds 2" in command(*BUILD, "--execute", "bob,cyd", "--in-turn", "--rounds", 1, code=2).err


def test_a_plan_is_made_again_until_it_is_approved(shop, project, command, shown):
    project.agent("cyd", "grep -o good-better inbox/approval/A/result.json > repo/app.txt; echo . > notes.md")
    assert "Carry out this plan?" in command(*BUILD, "--execute", "cyd", "--approve-plan", "--apply", "-y", code=4).err
    assert '"comment": "Shorter."' in command("approve", "--reject", "--comment", "Shorter.", code=4).err
    assert not steps(shown(), "execute")
    command("approve", "--comment", "Say good-better.")
    assert (shop / "app.txt").read_text() == "good-better\n" and shown()["calls"] == 4


def test_a_plain_no_ends_the_build(command, shown):
    command(*BUILD, "--execute", "cyd", "--approve-plan", code=4)
    assert command("approve", "--reject", code=3).out == ""
    assert (shown()["status"], shown()["calls"]) == ("unmet", 1)


def test_of_three_real_clis_the_one_that_passes_wins_however_often_the_run_is_killed(project, monkeypatch):
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)
    project.agent("judge", "sleep 0.3; " + answering(approved=True, reasons="Fine."))
    bad, good = (StandIn(script=Script(commands=(f"echo {word} > repo/app.txt",))) for word in ("bad", "good"))
    with bad, good, Store() as store:
        for kind in KINDS:
            require(kind)
            project.agent(kind, base_url=(good if kind == "codex" else bad).url + "/v1" * (kind == "codex"))
        process = project.spawn(*BUILD, "--execute", ",".join(KINDS), "--jobs", 1)
        run, paid = eventually(lambda: next(store.runs(), None)), {}

        def finished():
            return {step.id: step for step in run.steps(run.trials()[0]) if step.status == "ok"}

        for count in (1, 2, 4, 5, 7):  # after the plan, an edit, all edits, a check and all checks
            eventually(lambda count=count: len(finished()) >= count, seconds=200)
            process.send_signal(signal.SIGKILL)
            process.communicate()
            paid = finished() | paid
            process = project.spawn("resume")
        patch, said = process.communicate(timeout=200)
        assert process.returncode == 0 and "The patch by codex won" in said, said
        assert "-start\n+good\n" in patch and paid.items() <= finished().items()
    assert [step["fields"]["passed"] for step in steps(project.json("show"), "check")] == [False, True, False]
