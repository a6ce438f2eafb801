import json
import os
import random
import shutil
import signal
import subprocess
import time
import uuid

import pytest

from agentteam.store import Store
from tests.support.project import AGENTTEAM, eventually, steps, text_of
from tests.support.sandboxes import SETSID, marked
from tests.support.tools import require

WORKFLOW = """
inputs: {question: text}
phases:
  - repeat: 2
    phases:
      - {name: explore, ask: [x, y, z], personas: [plain, contrarian, professor], reads: [solve],
         prompt: $question, writes: [out.md]}
      - {name: solve, ask: x, reads: [explore], prompt: $question, writes: [out.md]}
"""
RUN = ("run", "w.yaml", "--dataset", "rows.jsonl", "--seed", 5, "--jobs", 3)


def set_up(project, rows, pause=0):
    for name in "xyz":
        script = f"sleep {pause}; {{ echo {name}; cat - inbox/*/*/out.md; }} 2>/dev/null | cksum > out.md"
        project.agent(name, script, cost_per_call=0)
    project.write("w.yaml", WORKFLOW)
    project.rows([{"question": f"q{n}"} for n in range(rows)])


def normalise_answer(run):
    keys = ("id", "phase", "round", "agent", "persona", "inbox", "status")
    return [([step[key] for key in keys], text_of(step, "out.md")) for step in steps(run)]


def finished(run):
    return {step.id: step for trial in run.trials() for step in run.steps(trial) if step.status == "ok"}


def test_a_run_killed_again_and_again_ends_as_an_unbroken_one(project):
    set_up(project, rows=8, pause=0.03)
    unbroken = project.json(*RUN)
    chance, seen, kills = random.Random(1), {}, 0
    with Store() as store:
        process = project.spawn(*RUN)
        run = eventually(lambda: [each for each in store.runs() if each.id != unbroken["run"]])[0]
        project.write("w.yaml", "a run has frozen its workflow")
        project.write("rows.jsonl", "and its rows")
        while kills < 8:
            calls = run.record().calls + chance.randrange(10)
            eventually(lambda calls=calls, process=process: run.record().calls > calls or process.poll() is not None)
            time.sleep(chance.uniform(0, 0.06))
            process.send_signal(chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGTERM]))
            assert "Traceback" not in process.communicate()[1]
            if run.record().status == "done":
                break
            assert run.record().status == "interrupted"
            seen, kills = finished(run) | seen, kills + 1
            process = project.spawn("resume", run.id)
        process.communicate()
        assert kills >= 3 and seen and seen.items() <= finished(run).items()
    assert normalise_answer(project.json("show")) == normalise_answer(unbroken)
    assert not (run.folder / "scratch").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_agent_outlives_agentteam(project, number):
    marker = f"marker-{uuid.uuid4()}"
    project.agent(
        "mine", f"{SETSID} sh -c 'trap \"\" TERM INT HUP; echo up; while :; do sleep 1; done' {marker} & sleep 99"
    )
    project.write("w.yaml", "phases: [{name: a, ask: mine, prompt: x}]")
    process = project.spawn("run", "w.yaml", "--json")
    with Store() as store:
        run = eventually(lambda: next(store.runs(), None))
        eventually(lambda: [step for step in run.live_steps() if step.activity == "up"])
    assert marked(marker)
    assert "already going" in project.cli("resume", code=2).stderr
    process.send_signal(number)
    printed = process.communicate(timeout=60)[0]
    if number == signal.SIGKILL:
        eventually(lambda: not marked(marker))
    else:
        assert not marked(marker)
        assert (process.returncode, json.loads(printed)["status"]) == (130, "interrupted")


def test_retry_failed_reruns_failures_and_what_depends_on_them(project):
    set_up(project, rows=1)
    project.agent("z", "exit 1", cost_per_call=0)
    project.write(
        "w.yaml",
        WORKFLOW.replace("ask: [x, y, z],", "ask: [x, y, z], need: 2, retries: 0,").replace("repeat: 2", "repeat: 1"),
    )
    first = project.json(*RUN)
    project.agent("z", "cat > out.md", cost_per_call=0)
    assert project.json("resume") == first
    second = project.json("resume", "--retry-failed")
    assert steps(second)[:2] == steps(first)[:2]
    assert [len(step["inbox"]) for run in (first, second) for step in steps(run, "solve")] == [2, 3]
    assert (second["calls"], second["trials"][0]["notes"]) == (first["calls"] + 2, [])


def test_two_runs_share_a_new_store(project):
    set_up(project, rows=3)
    both = [project.spawn(*RUN, "--json") for _ in range(2)]
    one, two = (json.loads(process.communicate(timeout=120)[0]) for process in both)
    assert one["run"] != two["run"] and one["status"] == "done" and normalise_answer(one) == normalise_answer(two)


def test_a_full_disk_pauses_the_run_and_loses_nothing(project):
    set_up(project, rows=4)
    expected = [entry for entry, _ in normalise_answer(project.json(*RUN))]
    shutil.rmtree(home := os.environ["AGENTTEAM_HOME"])
    command = " ".join(AGENTTEAM)
    script = f"""
        head -c 6000000 /dev/zero > {home}/ballast
        {command} {" ".join(map(str, RUN))} --sandbox none >&2; test $? = 4 || exit 9
        rm {home}/ballast; {command} resume --json
    """
    small_disk = [require("bwrap"), "--dev-bind", "/", "/", "--size", "8000000", "--tmpfs", home, "sh", "-c", script]
    done = subprocess.run(small_disk, cwd=project.folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "Free some space" in done.stderr, done.stderr
    keys = ("id", "phase", "round", "agent", "persona", "inbox", "status")
    assert [[step[key] for key in keys] for step in steps(json.loads(done.stdout))] == expected
