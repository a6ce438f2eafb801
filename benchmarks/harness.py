"""What the overhead benchmarks share: a scratch home, and the real command line with its time and memory."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

AGENTTEAM = str(Path(sys.executable).with_name("agentteam"))
_INHERITED = ("PATH", "PYTHONPATH")


@dataclass(frozen=True)
class Usage:
    wall: float
    cpu: float  # of the process and the children that it waited for
    megabytes: float  # the peak of the largest of them


@dataclass(frozen=True)
class Home:
    """It has none of the user's variables, keys, logins or runs."""

    folder: Path
    working_in: Path | None = None  # where commands start, if not in `folder`

    def configure(self, **agents: dict[str, Any]) -> None:
        (self.folder / "config.yaml").write_text(json.dumps({"agents": agents}))

    def questions(self, count: int, length: int = 0) -> str:
        rows = (
            {"id": f"q{n}", "question": f"What is {n} squared?".ljust(length, "?"), "answer": n * n}
            for n in range(count)
        )
        (self.folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return "rows.jsonl"

    def agentteam(self, *arguments: object, tolerated: Sequence[int] = ()) -> Usage:
        return self.measure([AGENTTEAM, *map(str, arguments)], tolerated)

    def measure(self, argv: Sequence[str], tolerated: Sequence[int] = ()) -> Usage:
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | {
            "HOME": str(self.folder),
            "LANG": "C.UTF-8",
            "AGENTTEAM_HOME": str(self.data),
            "AGENTTEAM_CONFIG": str(self.folder / "config.yaml"),
            "MADE_UP_KEY": "made-up-key-for-a-benchmark",
        }
        with (self.folder / "output.txt").open("w") as log:
            started = time.perf_counter()
            cwd = self.working_in or self.folder
            child = subprocess.Popen(argv, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            _, status, used = os.wait4(child.pid, 0)
            wall = time.perf_counter() - started
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode not in (0, *tolerated):
            sys.exit(f"{argv[0]} exited with {child.returncode}:\n{(self.folder / 'output.txt').read_text()[-3000:]}")
        return Usage(wall, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6)

    def in_this_process(self) -> contextlib.AbstractContextManager[object]:
        """Make the library use this home's store and configuration too."""
        return mock.patch.dict(
            os.environ, AGENTTEAM_HOME=str(self.data), AGENTTEAM_CONFIG=str(self.folder / "config.yaml")
        )

    @property
    def data(self) -> Path:
        return self.folder / "data"


@contextlib.contextmanager
def scratch_home() -> Iterator[Home]:
    with tempfile.TemporaryDirectory() as folder:
        yield Home(Path(folder))


def shell_agent(script: str) -> dict[str, Any]:
    return {"kind": "command", "command": ["sh", "-c", script], "cost_per_call": 0}


def find_the_clis() -> None:
    """A scratch home has no CLIs from `agentteam setup`, so put the user's on PATH."""
    from agentteam.agents.cli import bin_folder

    os.environ["PATH"] = f"{bin_folder()}{os.pathsep}{os.environ['PATH']}"


def argument(default: int) -> int:
    return int(sys.argv[1]) if sys.argv[1:] else default


def verdict(name: str, figure: float, limit: float) -> bool:
    """Print the figure beside its target, and say whether it is a miss."""
    missed = figure > limit
    print(f"{name}: {figure:.2f} (target: at most {limit:g}{'; MISSED' if missed else ''})")
    return missed
