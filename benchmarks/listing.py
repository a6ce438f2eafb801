"""CPU time of `agentteam runs` and of a search, in a store of 20,000 runs against one of 200.

Both stores hold copies of one real run's record, each indexed with a question and an answer of 400 random words.

Usage: python benchmarks/listing.py [PAIRS]
"""

import random
import sqlite3
import statistics
import sys
from contextlib import closing

from harness import Home, argument, scratch_home, shell_agent, verdict

LIMIT = 1.25
DRAW = random.Random(1)
WORDS = ["".join(DRAW.choices("etaoinshrdlucmf", k=DRAW.randint(3, 9))) for _ in range(20_000)]


def fill(home: Home, count: int) -> None:
    home.configure(ann=shell_agent("""echo Stripes. > answer.md; echo '{"answer": "1"}' > result.json"""))
    home.agentteam("ask", "What has a zebra?", "-m", "ann", "--method", "solo")
    with closing(sqlite3.connect(home.data / "agentteam.db")) as database, database:
        database.execute("CREATE TEMP TABLE copy AS SELECT * FROM runs")
        for number in range(1, count):
            database.execute("UPDATE copy SET id = ?, created_at = created_at - 600", (f"{number:08x}",))
            database.execute("INSERT INTO runs SELECT * FROM copy")
            serial = database.execute("INSERT INTO catalog (run, size_bytes) SELECT id, 70000 FROM copy").lastrowid
            words = " ".join(["the", *DRAW.choices(WORDS, k=400)])
            database.execute("INSERT INTO search (rowid, words) VALUES (?, ?)", (serial, words))


if __name__ == "__main__":
    commands = {
        "list": ["runs"],
        "rare word": ["runs", "--search", "zebra"],
        "word in all": ["runs", "--search", "the"],
    }
    with scratch_home() as small, scratch_home() as large:
        fill(small, 200)
        fill(large, 20_000)
        missed = False
        for name, command in commands.items():
            pairs = [(small.agentteam(*command).cpu, large.agentteam(*command).cpu) for _ in range(argument(9))]
            print(f"{name} at 200 runs: {1000 * statistics.median(few for few, _ in pairs):.0f} ms")
            missed |= verdict("  median ratio", statistics.median(many / few for few, many in pairs), LIMIT)
    sys.exit(missed)
