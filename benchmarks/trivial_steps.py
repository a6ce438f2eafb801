"""Wall time of 1,000 trivial steps, start-up included, against the same commands under bare bubblewrap.

The floor is `xargs` and the least bubblewrap that can run a shell: it makes no folders and keeps no records.
Usage: python benchmarks/trivial_steps.py [PAIRS]
"""

import os
import statistics
import sys

from harness import Home, Usage, argument, scratch_home, shell_agent, verdict

STEPS, JOBS, LIMIT = 1000, 8, 2.5
SCRIPT = "echo x > out.txt"
WORKFLOW = """
inputs: {question: text}
phases: [{name: work, ask: trivial, prompt: $question, writes: [out.txt]}]
result: work
"""


def bare(home: Home) -> Usage:
    argv = ["bwrap", "--unshare-all", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"]
    for path in filter(os.path.exists, ("/usr", "/bin", "/lib", "/lib64")):
        argv += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind", path, path]
    argv += ["--bind", "{}", "/work", "--chdir", "/work", "sh", "-c", SCRIPT]
    folders = [home.folder / f"bare/{number}" for number in range(STEPS)]
    for folder in folders:
        folder.mkdir(parents=True)
    (home.folder / "folders").write_text("".join(f"{folder}\n" for folder in folders))
    return home.measure(["xargs", "-a", "folders", "-P", str(JOBS), "-I", "{}", *argv])


def ours(home: Home) -> Usage:
    home.configure(trivial=shell_agent(SCRIPT))
    (home.folder / "trivial.yaml").write_text(WORKFLOW)
    usage = home.agentteam(
        "run", "trivial.yaml", "--dataset", home.questions(STEPS), "--jobs", JOBS, "--sandbox", "bubblewrap"
    )
    assert len(list(home.data.glob("runs/*/steps/**/out.txt"))) == STEPS
    return usage


if __name__ == "__main__":
    ratios = []
    for _ in range(argument(5)):
        with scratch_home() as home:
            floor, run = bare(home), ours(home)
        print(f"bare: {floor.wall:.2f} s (CPU {floor.cpu:.2f}); agentteam: {run.wall:.2f} s (CPU {run.cpu:.2f})")
        ratios.append(run.wall / floor.wall)
    sys.exit(verdict("median ratio", statistics.median(ratios), LIMIT))
