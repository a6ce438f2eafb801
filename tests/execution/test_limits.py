import asyncio
import json
import re
import shlex
import shutil

import psutil
import pytest

from agentteam import config
from agentteam.agents.settings import StepLimits
from agentteam.core.errors import UsageError
from agentteam.execution import limits
from agentteam.execution.limits import DefaultLimits
from agentteam.execution.local import LocalExecutor
from agentteam.inputs.installation import python, python_access
from tests.support.clis import KINDS
from tests.support.project import steps
from tests.support.sandboxes import ALL, SETSID, marked, run, start
from tests.support.tools import require

MARKER = "987.654"  # seconds to sleep
PYTHON = f"{shlex.quote(str(python()))} -I -S -c"
HOLD = f"""{PYTHON} 'import time; held = b"x" * %d; time.sleep({MARKER})'"""
WRITE = "dd if=/dev/zero bs=1000000 count=8 2>/dev/null"
LIMITS = StepLimits(memory="100M", processes=12, disk="20M")


@pytest.mark.parametrize("sandbox", ALL)
def test_a_step_past_a_limit_is_ended_and_its_neighbour_is_not(sandbox):
    """No single process or file is past a limit, and the processes detach themselves."""
    scripts = {
        "of memory, past its limit of 100.0 MB": f"for i in 1 2 3; do ({SETSID} {HOLD % 40_000_000} &); done",
        "processes at once, past its limit of 12": f"for i in $(seq 13); do ({SETSID} sleep {MARKER} &); done",
        "of disk, past its limit of 20.0 MB": f"{WRITE} > a; {WRITE} > ~/b; {WRITE} > $TMPDIR/c",
    }
    options = {"limits": LIMITS, "access": python_access()}

    async def side_by_side():
        neighbour = asyncio.create_task(start(sandbox, f"{WRITE} > a; ln a b; ln a c; sleep 1; echo done", **options))
        others = (start(sandbox, f"{script}; sleep {MARKER}", **options) for script in scripts.values())
        return await asyncio.gather(*others), await neighbour

    greedy, neighbour = asyncio.run(side_by_side())
    for words, ran in zip(scripts, greedy, strict=True):
        assert (ran.exit.ended, ran.exit.code) == ("limit", None)
        assert ran.exit.excess.endswith(words)
    assert (neighbour.exit.code, neighbour.stdout) == (0, "done\n")
    assert not marked(MARKER)


@pytest.mark.parametrize("sandbox", ALL)
def test_a_quick_writer_is_caught_and_one_file_stops_at_twice_the_limit(sandbox):
    ran = run(sandbox, "dd if=/dev/zero of=big bs=1000000 count=50; true", limits=StepLimits(disk="2M"))
    assert ran.exit.ended == "limit"
    assert (ran.dirs.work / "big").stat().st_size <= 4_000_000 * (1 if sandbox != "seatbelt" else 2)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (f"exec 3> a 4> b 5> c; rm a b c; {WRITE} >&3; {WRITE} >&4; {WRITE} >&5", "disk"),
        (f"for i in $(seq 13); do {WRITE} > /dev/shm/$i; done", "memory"),
    ],
)
def test_files_outside_the_steps_folders_count(script, words):
    assert words in run("bubblewrap", f"{script}; sleep 50", limits=LIMITS).exit.excess


def test_memory_that_processes_share_counts_once():
    script = f"""{PYTHON} 'import os, time; held = b"x" * 40_000_000; os.fork(); os.fork(); time.sleep(1)'"""
    assert run("bubblewrap", script, limits=LIMITS, access=python_access()).exit.code == 0


def test_the_next_attempt_is_told_and_an_agents_own_limit_comes_first(project):
    script = f"grep -q 'past its limit of 3' || {{ for i in 1 2 3 4; do sleep {MARKER} & done; wait; }}; echo 4"
    project.configure(sandbox={"limits": {"processes": 100, "memory": "1G"}})
    project.agent("greedy", script, limits={"processes": 3})
    project.write("one.yaml", "phases: [{name: answer, ask: greedy, prompt: Go.}]")
    done = project.cli("run", "one.yaml", "--json")
    assert steps(json.loads(done.stdout))[0]["attempts"] == 2
    assert "processes at once, past its limit of 3" in done.stderr
    assert re.search(
        r"each step: at most 1.0 GB of memory, 100 processes, .* of disk, 3 processes for greedy", done.stderr
    )


def test_limits_that_are_not_set_follow_the_machine_and_null_lifts_one(tmp_path):
    usual = DefaultLimits.beside(StepLimits(), tmp_path / "not" / "yet").limits
    assert (usual.memory, usual.processes) == (psutil.virtual_memory().total // 2, 4096)
    assert usual.disk == pytest.approx(shutil.disk_usage(tmp_path).free / 2, rel=0.1)
    left = DefaultLimits.beside(StepLimits(memory=None, disk="1G"), tmp_path).limits
    assert left == StepLimits(processes=4096)


def test_a_runaway_step_is_ended_with_no_configuration_and_a_quick_one_is_never_measured(command, project, monkeypatch):
    monkeypatch.setattr(limits, "DEFAULT_PROCESSES", 5)
    project.write("w.yaml", f"phases: [{{name: a, run: 'for i in $(seq 9); do sleep {MARKER} & done; wait'}}]")
    assert "processes at once, past its limit of 5" in command("run", "w.yaml", code=1).err
    monkeypatch.setattr(limits, "DEFAULT_POLL_SECONDS", 600)
    monkeypatch.setattr(limits, "statuses", None)
    monkeypatch.setattr(psutil.Process, "children", None)
    project.write("w.yaml", "phases: [{name: a, run: 'true'}]")
    assert "passed: true" in command("run", "w.yaml").out


def test_an_agent_can_lift_a_limit(project):
    project.configure(sandbox={"limits": {"disk": "1 GiB", "memory": "8g"}})
    project.agent("claude", limits={"memory": None})
    loaded = config.load()
    assert LocalExecutor(loaded, {}, None, None).limits(loaded.agents["claude"]) == StepLimits(disk=2**30)


@pytest.mark.parametrize("size", [8, "lots", "-1G", "0", True, [1], "1e999G"])
def test_a_size_needs_a_unit(project, size):
    project.configure(sandbox={"limits": {"memory": size}})
    with pytest.raises(UsageError, match=r"config\.yaml:\d+: .*like 500M or 8G"):
        config.load()


def test_the_real_clis_work_under_limits(project):
    project.configure(sandbox={"limits": {"memory": "2G", "processes": 64, "disk": "500M"}})
    for kind in KINDS:
        require(kind)
    project.write("one.yaml", f"phases: [{{name: draw, ask: [{', '.join(KINDS)}], prompt: Go., writes: [a.png]}}]")
    assert [step["attempts"] for step in steps(project.json("run", "one.yaml", "--rehearse"))] == [1, 1, 1]
