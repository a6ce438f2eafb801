"""The screen's share of a core: the CPU time of a coordinator and its screen, less that of the same run without one.

Both run side by side, each in a terminal of its own and under `ulimit -n 1024`. Reads /proc, so it is for Linux.
"""

import contextlib
import json
import os
import sqlite3
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pexpect

AGENTS = 200
TRIALS = 7500
SECONDS = 20
LIMIT = 0.10
COLUMNS, ROWS = 160, 50
# It says something and changes a file every two seconds.
AGENT = """
    while :; do echo "still thinking at $SECONDS"; echo $SECONDS >> notes.md; sleep 2; done
"""
WORKFLOW = {
    "inputs": {"question": "text"},
    "phases": [{"name": "solve", "ask": ["worker"], "prompt": "$question", "writes": ["answer.md"]}],
    "experiment": {"dataset": "rows.jsonl"},
}


class Coordinator:
    def __init__(self, folder: Path, term: str, rows: int) -> None:
        self.folder, self.term = folder, term
        folder.mkdir()
        config = {"agents": {"worker": {"kind": "command", "command": ["bash", "-c", AGENT]}}}
        (folder / "config.yaml").write_text(json.dumps(config))
        (folder / "flow.yaml").write_text(json.dumps(WORKFLOW))
        (folder / "rows.jsonl").write_text("".join(f'{{"question": "question {n}"}}\n' for n in range(rows)))
        env = {"PATH": os.environ["PATH"], "HOME": str(folder), "LANG": "C.UTF-8", "TERM": term}
        env |= {"AGENTTEAM_HOME": str(folder / "data"), "AGENTTEAM_CONFIG": str(folder / "config.yaml")}
        line = f'ulimit -n 1024; exec "$0" -m agentteam run flow.yaml --yes --jobs {AGENTS}'
        self.child = pexpect.spawn("sh", ["-c", line, sys.executable], cwd=folder, env=env, dimensions=(ROWS, COLUMNS))
        self.output = b""

    def drain(self) -> None:
        with contextlib.suppress(pexpect.TIMEOUT):
            while True:
                self.output += self.child.read_nonblocking(1_000_000, timeout=0.02)

    def at_work(self) -> int:
        return len(list(self.folder.glob("data/runs/*/scratch/*/work/notes.md")))

    def cpu_seconds(self) -> float:
        """Of the coordinator, and of the screen's process if there is one."""
        listings = Path(f"/proc/{self.child.pid}/task").glob("*/children")
        children = [pid for listing in listings for pid in listing.read_text().split()]
        screens = [pid for pid in children if b"agentteam.views.tui" in Path(f"/proc/{pid}/cmdline").read_bytes()]
        if len(screens) != (self.term != "dumb"):
            sys.exit(f"With TERM={self.term}, {len(screens)} processes show a screen.")
        stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in (self.child.pid, *screens)]
        return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")

    def add_history(self) -> None:
        """Store four finished steps for each of the last trials, which would otherwise take minutes to come about."""
        with contextlib.closing(sqlite3.connect(self.folder / "data/agentteam.db", timeout=60)) as store, store:
            store.execute("UPDATE trials SET status = 'done' WHERE position >= ?", (AGENTS,))
            store.execute("CREATE TEMP TABLE model AS SELECT * FROM steps LIMIT 1")
            store.execute("UPDATE model SET status = 'ok', scratch = '', open_calls = 0")
            for number in range(4 * (TRIALS - AGENTS)):
                store.execute("UPDATE model SET id = ?", (f"{number:016}",))
                store.execute("INSERT INTO steps SELECT * FROM model")


@contextlib.contextmanager
def coordinators(rows: int) -> Iterator[list[Coordinator]]:
    with tempfile.TemporaryDirectory() as folder:
        both = [Coordinator(Path(folder, term), term, rows) for term in ("xterm-256color", "dumb")]
        try:
            yield both
        finally:
            for each in both:
                each.child.sendintr()
                each.child.expect(pexpect.EOF, timeout=300)


def wait(both: list[Coordinator], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for each in both:
            each.drain()


def measure(rows: int) -> float:
    with coordinators(rows) as both:
        deadline = time.monotonic() + 300
        while any(each.at_work() < AGENTS for each in both):
            if time.monotonic() > deadline:
                sys.exit(f"Only {[each.at_work() for each in both]} of {AGENTS} agents started.")
            wait(both, 1)
        for each in both if rows > AGENTS else ():
            each.add_history()
        wait(both, 5)
        started, before, drawn = time.monotonic(), [each.cpu_seconds() for each in both], len(both[0].output)
        wait(both, SECONDS)
        shown, plain = (
            (each.cpu_seconds() - was) / (time.monotonic() - started) for each, was in zip(both, before, strict=True)
        )
        frames = both[0].output[drawn:].count("▌".encode())
        if not frames or f"{AGENTS} at work".encode() not in both[0].output:
            sys.exit("The screen didn't show the agents.")
    print(
        f"{AGENTS} agents, {rows:,} trials: {shown:.1%} of a core with the screen, {plain:.1%} without; "
        f"the screen takes {shown - plain:.1%} (at most {LIMIT:.0%}) at {frames / SECONDS:.1f} frames a second"
    )
    return shown - plain


if __name__ == "__main__":
    sys.exit(max(measure(AGENTS), measure(TRIALS)) > LIMIT)
