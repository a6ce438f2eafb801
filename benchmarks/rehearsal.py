"""Wall time of `agentteam run hle.yaml --rehearse` against the same CLI commands started directly.

The floor replays the run's steps in their order and at its parallelism, with no sandbox, proxy or records. Its folders
and its mock server are ready before its clock starts. With REPEATS, each of the three questions is put that many times.
Usage: python benchmarks/rehearsal.py [REPEATS]
"""

import asyncio
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

from harness import Home, argument, find_the_clis, scratch_home, verdict

from agentteam.agents import CLIS
from agentteam.agents.cli import CliRequest
from agentteam.config import AgentConfig, Config
from agentteam.core.model import StepDirs
from agentteam.rehearsal import StandIn, redirect
from agentteam.store import Store
from agentteam.store.records import StepRecord

JOBS, PAIRS, LIMIT = 8, 7, 1.15
Start = Callable[[], None]


def prepared(step: StepRecord, stored: Path, folder: Path, url: str) -> Start:
    config, environ = redirect(Config(agents={kind: AgentConfig(kind=kind) for kind in CLIS}), url)
    agent, dirs = config.agents[step.agent], StepDirs(folder / "work", folder / "home")
    system = (stored / "system.md").read_text() if (stored / "system.md").exists() else ""
    request = CliRequest((stored / "prompt.md").read_text(), system, "medium", False, dirs)
    cli = CLIS[agent.kind](agent)
    command = cli.command(request, cli.account(environ), environ)
    for path in (dirs.work / "inbox", dirs.home, folder / "tmp"):
        path.mkdir(parents=True)
    for name, content in command.home_files.items():
        (dirs.home / name).parent.mkdir(parents=True, exist_ok=True)
        (dirs.home / name).write_bytes(content)
    path = os.pathsep.join([*map(str, command.access.path), "/usr/local/bin", os.defpath])
    env = {"HOME": str(dirs.home), "TMPDIR": str(folder / "tmp"), "LANG": "C.UTF-8", "TERM": "dumb"}
    env |= {**command.access.env, "PATH": path}

    def start() -> None:
        alike = {"start_new_session": True}  # as in a run, because Linux shares the CPU out by session
        subprocess.run(
            command.argv, input=command.stdin, env=env, cwd=dirs.work, capture_output=True, check=True, **alike
        )
        assert all((dirs.work / name).exists() for name in step.files or ["result.json"])

    return start


async def replay(trials: list[list[list[Start]]]) -> None:
    loop, under_way = asyncio.get_running_loop(), asyncio.Semaphore(JOBS)

    async def walk(phases: list[list[Start]]) -> None:
        async with under_way:
            for phase in phases:
                await asyncio.gather(*(loop.run_in_executor(pool, start) for start in phase))

    with ThreadPoolExecutor(JOBS) as pool:
        await asyncio.gather(*map(walk, trials))


def direct(home: Home) -> float:
    with Store(home.data) as store, StandIn() as stand_in:
        run = store.find()
        trials = [
            [
                [prepared(step, run.folder / step.folder, home.folder / step.id, stand_in.url) for step in steps]
                for _, steps in groupby(run.steps(trial), lambda step: step.phase)
            ]
            for trial in run.trials()
        ]
        started = time.perf_counter()
        asyncio.run(replay(trials))
        return time.perf_counter() - started


if __name__ == "__main__":
    # The floor's CLIs have no sandbox, so both sides run in a network that has only loopback.
    if "ON_LOOPBACK" not in os.environ:
        apart = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent", "--setenv", "ON_LOOPBACK", "1"]
        os.execvp("bwrap", [*apart, sys.executable, *sys.argv])
    find_the_clis()
    ratios = []
    for _ in range(PAIRS):
        with scratch_home() as home:
            ours = home.agentteam("run", "hle.yaml", "--rehearse", "--jobs", JOBS, "--repeats", argument(1)).wall
            floor = direct(home)
        print(f"started directly: {floor:.1f} s; agentteam: {ours:.1f} s", flush=True)
        ratios.append(ours / floor)
    sys.exit(verdict("median ratio", statistics.median(ratios), LIMIT))
