"""What a repository costs: a step's copy against `cp -a`, and the time and disk space of a further one-line build.

`repository_copy.py [MEGABYTES]` makes a repository of that size, by default 50, and writes about eight times as much
under TMPDIR.
"""

import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness import Home, argument, scratch_home, shell_agent, verdict

from agentteam import inputs

FILES_PER_MEGABYTE = 100
REPEATS = 3
GIT = ["git", "-c", "user.name=Benchmark", "-c", "user.email=benchmark@localhost", "-c", "gc.auto=0"]


def make_repository(folder: Path, megabytes: int) -> None:
    generator = random.Random(0)
    for number in range(megabytes * FILES_PER_MEGABYTE):
        path = folder / f"files/package{number % 40}/module{number % 500}/file{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"value_{line} = {generator.random()}\n" for line in range(generator.randrange(650))))
    for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Start"], ["gc", "-q"]):
        subprocess.run([*GIT, *command], cwd=folder, check=True)


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def megabytes_in(folder: Path) -> float:
    """Files that are hard links to each other count once."""
    return sum({(it := path.lstat()).st_ino: it.st_blocks * 512 for path in folder.rglob("*")}.values()) / 1e6


def time_copies(home: Home, project: Path) -> tuple[float, float]:
    """The seconds for `cp -a` of the files without `.git`, and the ratio of a step's copy to that."""
    root, work = home.folder / "run", home.folder / "work"
    version, pairs = inputs.freeze("repo", "git", project, root, "first"), []
    for _ in range(REPEATS):
        work.mkdir()
        plain = seconds(partial(subprocess.run, ["cp", "-a", project / "files", work / "plain"], check=True))
        pairs.append((plain, seconds(partial(inputs.stage, version, root, work / "repo", work / "inbox"))))
        inputs.remove(work)
    return statistics.median(plain for plain, _ in pairs), statistics.median(ours / plain for plain, ours in pairs)


def build(home: Home, project: Path, line: int) -> tuple[float, float]:
    """Build a one-line change on top of an edit of the user's. Returns the seconds, and the store's growth in MB."""
    (project / "edited.txt").write_text(f"{line}\n")
    before = megabytes_in(home.data)
    roles = ("--plan", "planner", "--execute", "editor", "--verify", "verifier")
    used = replace(home, working_in=project).agentteam("build", "Add a line", *roles)
    return used.wall, megabytes_in(home.data) - before


if __name__ == "__main__":
    with scratch_home() as home, home.in_this_process():
        home.configure(
            planner=shell_agent("echo Plan > plan.md"),
            editor=shell_agent("echo more >> repo/edited.txt; echo Done > notes.md"),
            verifier=shell_agent("""echo '{"approved": true, "reasons": "Fine"}' > result.json"""),
        )
        make_repository(project := home.folder / "project", size := argument(50))
        first, further = build(home, project, 1), build(home, project, 2)
        plain, ratio = time_copies(home, project)
    print(f"{size} MB in {size * FILES_PER_MEGABYTE:,} files; cp -a takes {plain:.2f} s")
    for name, (wall, growth) in (("first", first), ("further", further)):
        print(f"the {name} build: {wall:.1f} s, or {wall / plain:.1f} times cp -a; the store grows by {growth:.2f} MB")
    print(f"a step's copy, against cp -a: {ratio:.2f}")
    sys.exit(verdict("MB for a further build", further[1], 1))
