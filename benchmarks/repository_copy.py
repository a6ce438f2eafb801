"""How long a step's copy of a 20,000-file repository takes, against `cp -a` of the same files.

The baseline leaves out the checkout's `.git`, whose loose objects would double its work.
It writes 2 GB under TMPDIR. Some disks take minutes to delete that again.
"""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from agentteam import inputs
from agentteam.core.model import WorkingCopy

FILES = 20_000
REPEATS = 5
LIMIT = 2.0


def make_files(folder: Path) -> None:
    draw = random.Random(0)
    for number in range(FILES):
        path = folder / f"package{number % 40}/module{number % 1000}/file{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"value_{line} = {draw.random()}\n" for line in range(draw.randrange(10, 250))))


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def measure(scratch: Path) -> float:
    files, project, root = scratch / "files", scratch / "project", scratch / "run"
    make_files(files)
    subprocess.run(["cp", "-a", files, project], check=True)
    git = ["git", "-c", "user.name=Benchmark", "-c", "user.email=benchmark@localhost", "-c", "gc.auto=0"]
    for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *command], cwd=project, check=True)

    started = time.perf_counter()
    version = inputs.freeze("repo", "git", project, root, "first")
    print(f"freezing, once per run: {time.perf_counter() - started:.2f} s")

    plain, staged = [], []
    for number in range(REPEATS):
        work = scratch / f"step{number}"
        plain.append(seconds(partial(subprocess.run, ["cp", "-a", files, scratch / f"cp{number}"], check=True)))
        staged.append(seconds(partial(inputs.stage, version, root, work / "repo", work / "inbox")))
    (work / "repo/new.py").write_text("edited = True\n")
    keeping = seconds(partial(inputs.keep, WorkingCopy(version=version, keep=True), work, root, "second", ()))
    print(f"keeping an edit: {keeping:.2f} s")
    print(f"cp -a: {statistics.median(plain):.2f} s; a step's copy: {statistics.median(staged):.2f} s")
    return statistics.median(ours / theirs for ours, theirs in zip(staged, plain, strict=True))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        ratio = measure(Path(folder))
        print(f"ratio: {ratio:.2f} (median of {REPEATS} pairs; at most {LIMIT})", flush=True)
    sys.exit(ratio > LIMIT)
