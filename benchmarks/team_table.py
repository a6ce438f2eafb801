"""The CPU time of the table of teams and its advice, for 8 members and 10,000 rows, against merely loading the steps.

Run from the repository: python -m benchmarks.team_table [ROWS]
The members are equally good, which is the worst case: each fold puts them in another order.
"""

import os
import random
import sys
import tempfile
import time

from agentteam.experiments.team_scores import analyse_teams
from benchmarks.harness import argument, verdict
from tests.support.recorded import compared


def main() -> None:
    rows, draw = argument(10_000), random.Random(1)
    answers = {f"m{member}": draw.choices(["42", "41", "40"], [6, 1, 1], k=rows) for member in range(8)}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AGENTTEAM_HOME"] = folder
        run = compared(answers)
        started = time.process_time()
        steps = sum(len(run.steps(trial)) for trial in run.trials())
        loaded = time.process_time()
        found = analyse_teams(run)
        floor, seconds = loaded - started, time.process_time() - loaded
    print(f"{len(found.teams)} teams from {steps:,} steps, in {seconds / floor:.1f} times the CPU of loading those")
    sys.exit(verdict("CPU seconds", seconds, 10))


if __name__ == "__main__":
    main()
