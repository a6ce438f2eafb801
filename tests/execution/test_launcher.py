import asyncio
import os
import resource
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import pytest

from agentteam.core.model import Access
from agentteam.execution import limits as descriptors
from agentteam.execution import process
from agentteam.execution.launcher import Exit
from tests.support.sandboxes import ALL, CONFINING, SETSID, marked, new_dirs, run, sandbox, start
from tests.support.tools import linux_only

PROMPT = b"-/@ \x03\x04\r\n" + "é".encode() * 150_000


def lingering():
    marker = uuid.uuid4().hex
    return marker, f"({SETSID} sh -c 'sleep 60; :' {marker} &);"


@linux_only
@pytest.mark.parametrize("name", ALL)
def test_a_step_gets_what_it_is_given_and_nothing_else(name, monkeypatch, tmp_path):
    monkeypatch.setenv("FOREIGN", "1")
    script = "cat >prompt; env; ls /proc/self/fd | xargs >&2; grep SigIgn /proc/self/status >&2; hello >&2; exit 3"
    files = {".cli/login": b"token", "bin/hello": b"#!/bin/sh\nprintf 'no newline'"}
    dirs = new_dirs()
    sandbox_dirs = sandbox(name).sandbox_dirs(dirs)
    access = Access(env={"KEY": "made-up"}, path=(sandbox_dirs.home / "bin",))
    with open(tmp_path / "dataset", "w") as leaked:
        os.set_inheritable(leaked.fileno(), True)
        ran = run(name, script, dirs=dirs, stdin=PROMPT, home_files=files, access=access, environ={"OTHER": "1"})
    env = dict(line.split("=", 1) for line in ran.stdout.splitlines() if not line.startswith("GIT_"))
    assert env.keys() - {"SHLVL", "TMPPREFIX", "_"} == {"HOME", "KEY", "LANG", "PATH", "PWD", "TERM", "TMPDIR"}
    assert (env["HOME"], env["PWD"], env["KEY"]) == (str(sandbox_dirs.home), str(sandbox_dirs.work), "made-up")
    assert (dirs.work / "prompt").read_bytes() == PROMPT
    assert (dirs.home / ".cli/login").stat().st_mode & 0o777 == 0o600
    opened, ignored, last = ran.stderr.splitlines()
    assert (opened, int(ignored.split()[1], 16) & 0x1000, last) == ("0 1 2 3", 0, "no newline")  # SIGPIPE
    assert ran.exit == Exit(3, "exit")


@pytest.mark.parametrize("name", ALL)
def test_a_secret_is_on_no_command_line(name):
    secret, found = uuid.uuid4().hex, []
    dirs = new_dirs()

    def look(*_):
        found.append(marked(secret))
        (dirs.work / "seen").touch()

    script = "echo started; until [ -e seen ]; do sleep 0.01; done"
    run(name, script, dirs=dirs, access=Access(env={"KEY": secret}), on_output=look)
    assert found == [[]]


@pytest.mark.parametrize("name", ALL)
def test_a_program_that_needs_a_terminal_gets_one_and_its_whole_prompt(name):
    script = "[ -t 1 ] || exit 1; cat >prompt; echo out; echo tty >/dev/tty; echo err >&2; stty size <&1; exit 4"
    assert run(name, script).exit.code == 1
    ran = run(name, script, stdin=PROMPT, tty=True)
    assert (ran.exit.code, ran.stdout, ran.stderr) == (4, "out\ntty\n50 200\n", "err\n")
    assert (ran.dirs.work / "prompt").read_bytes() == PROMPT


@pytest.mark.parametrize("tty", [False, True])
@pytest.mark.parametrize("name", CONFINING)
def test_each_way_to_end_leaves_no_process_and_no_descriptor(name, tty, monkeypatch):
    monkeypatch.setattr(process, "GRACE_SECONDS", 0.2)
    marker, linger = lingering()
    sandbox(name)
    before = len(os.listdir(descriptors.OPEN_FILES))

    async def all_ways():
        common = {"tty": tty, "access": Access(hosts=("a.test",))}
        return await asyncio.gather(
            start(name, f"{linger} echo bye", **common),
            start(name, f"{linger} kill -9 $$", **common),
            start(name, f"{linger} echo FINAL; sleep 60", **common),
            start(name, f"{linger} echo half; sleep 60", silence=0.5, **common),
            start(name, f"{linger} while :; do printf .; sleep 0.05; done", timeout=0.5, **common),
            start(name, f"{linger} sleep 60", timeout=0, **common),
        )

    ends = [(ran.exit.code, ran.exit.ended) for ran in asyncio.run(all_ways())]
    assert ends[:3] == [(0, "exit"), (137, "exit"), (None, "finished")]
    assert ends[3:] == [(None, "silence"), (None, "timeout"), (None, "timeout")]
    assert marked(marker) == []
    assert len(os.listdir(descriptors.OPEN_FILES)) <= before


def test_output_without_a_newline_is_not_silence_and_a_natural_exit_keeps_its_code(monkeypatch):
    monkeypatch.setattr(process, "GRACE_SECONDS", 30)
    ran = run("none", "for i in 1 2 3 4 5 6; do printf .; sleep 0.25; done; echo; echo FINAL; exit 5", silence=1.2)
    assert ran.exit == Exit(5, "exit")


@pytest.mark.parametrize("name", ALL)
def test_cancelling_again_and_again_still_ends_every_process_first(name):
    marker, linger = lingering()

    async def cancel():
        started = asyncio.Event()
        task = asyncio.create_task(start(name, f"{linger} echo; sleep 60", on_output=lambda *_: started.set()))
        await started.wait()
        assert marked(marker)
        while task.cancel():
            await asyncio.sleep(0)
        assert task.cancelled()
        assert marked(marker) == []

    asyncio.run(cancel())


def test_a_fault_while_taking_output_ends_the_step_and_is_raised():
    marker, linger = lingering()

    def disk_full(*_):
        raise OSError(28, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        run("bubblewrap", f"{linger} yes", on_output=disk_full)
    assert marked(marker) == []


def test_long_lines_are_whole_up_to_the_limit_and_then_come_in_pieces():
    sizes = []
    script = "head -c 2000000 /dev/zero; echo; head -c 40000000 /dev/zero"
    run("bubblewrap", script, on_output=lambda _, line: sizes.append(len(line)))
    assert (sizes[0], sum(sizes[1:])) == (2_000_001, 40_000_000)
    assert max(sizes) <= process.MAX_LINE + 65_536


@pytest.mark.parametrize("tty", [False, True])
@pytest.mark.parametrize("name", CONFINING)
@pytest.mark.parametrize(
    ("script", "code"), [("exec no-such", 127), ("echo \0", 126), ("#" * 3_000_000, 126)], ids=range(3)
)
def test_a_command_that_cannot_start_is_a_result(name, tty, script, code):
    ran = run(name, script, tty=tty)
    assert (ran.exit, bool(ran.stderr)) == (Exit(code, "exit"), True)


def test_a_step_without_hosts_starts_nothing_but_its_command():
    ran = run("bubblewrap", "echo $$; echo $http_proxy")
    assert ran.stdout == "2\n\n"


async def crowd(count, hard, stay, hosts=()):
    """Prints how many steps started, the most alive at once, the threads then, and the limit that they saw."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1024), hard))
    descriptors.raise_limit()
    sandbox("bubblewrap")
    limits, peaks = [], []

    def note(_, line):
        limits.append(int(line))
        peaks.append((len(limits) - sum(task.done() for task in tasks), threading.active_count()))
        if len(limits) == count:
            for task in tasks:
                task.cancel()

    options = {"on_output": note, "access": Access(hosts=hosts)}
    tasks = [asyncio.create_task(start("bubblewrap", f"ulimit -n; sleep {stay}", **options)) for _ in range(count)]
    await asyncio.wait(tasks)
    for task in tasks:
        if not task.cancelled():
            task.result()
    print(len(limits), *max(peaks), *set(limits))


def in_a_crowd(*arguments):
    """In a process of its own, since a hard limit can't be raised again."""
    sandbox("bubblewrap")
    program = f"from tests.execution.test_launcher import *; asyncio.run(crowd(*{arguments}))"
    output = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2], timeout=120)
    return tuple(map(int, output.split()))


def test_200_steps_live_at_once_on_one_thread_within_1024_descriptors():
    assert in_a_crowd(200, 1024, 60) == (200, 200, 1, 1024)


def test_steps_wait_their_turn_when_descriptors_run_short():
    started, at_once, _, _ = in_a_crowd(25, 100, 0.2, ("localhost:8001", "localhost:8002"))
    assert started == 25
    assert at_once < 25


def test_steps_keep_the_original_limit_when_agentteam_raises_its_own():
    assert in_a_crowd(1, 2048, 0)[-1] == 1024
