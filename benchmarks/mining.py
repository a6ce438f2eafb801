"""How long `mine` takes, against the same test runs in a plain clone.

    mining.py REPOSITORY CHECK [TASKS]

The check also runs outside the sandbox here, so use a repository that you trust. It must find the project's code by a
relative path, as in `PYTHONPATH=src pytest -q {tests}`, and its programs must be on PATH.
"""

import asyncio
import subprocess
import sys
import time
from pathlib import Path

from harness import scratch_home, verdict

from agentteam.core.model import WorkingCopy
from agentteam.runs import mining
from agentteam.store.records import Options


def compare(repository: Path, check: str, tasks: int, scratch: Path) -> tuple[float, float, int]:
    """Returns the seconds of mining, the seconds of the plain runs, and their number. The two take turns."""
    clone, plain, sandboxed = scratch / "clone", [], mining._Miner._failure
    subprocess.run(["git", "clone", "-q", repository, clone], check=True)

    async def both(miner: mining._Miner, command: str, copy: WorkingCopy) -> str:
        commit, started = (copy.version.folder or "").partition("/")[0], time.perf_counter()
        subprocess.run(["git", "checkout", "-qf", f"{commit}^" if copy.restore_from else commit], cwd=clone, check=True)
        for path in copy.restore:
            subprocess.run(["git", "checkout", "-q", commit, "--", path], cwd=clone, capture_output=True)
        subprocess.run(command, shell=True, cwd=clone, capture_output=True)
        plain.append(time.perf_counter() - started)
        return await sandboxed(miner, command, copy)

    mining._Miner._failure = both
    started, progress = time.perf_counter(), mining.Progress(tasks)
    asyncio.run(mining.mine(repository, check, scratch / "tasks.jsonl", Options(jobs=1), progress, lambda: None))
    print(f"{progress.found} tasks from {progress.examined} commits")
    return time.perf_counter() - started - sum(plain), sum(plain), len(plain)


if __name__ == "__main__":
    repository, check, *more = sys.argv[1:]
    with scratch_home() as home, home.in_this_process():
        ours, plain, runs = compare(Path(repository).resolve(), check, int(more[0]) if more else 20, home.folder)
    print(f"{runs} test runs: {ours:.1f} s for mine, {plain:.1f} s in a plain clone")
    sys.exit(verdict("ratio", ours / plain, 1.5))
