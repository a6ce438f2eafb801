"""50 rows of hle.yaml on the real CLIs, with one request in five failing at the mock server. No trial may be lost.

The answers are the mock server's, so the scores mean nothing. Usage: python benchmarks/faults.py [ROWS]
"""

import sys
from collections import Counter

from harness import argument, find_the_clis, scratch_home, verdict

from agentteam.rehearsal import StandIn, faults
from agentteam.store import Store

SHARE, SEED = 0.2, 1


def main(rows: int) -> bool:
    find_the_clis()
    draw, served = faults.transient(SHARE, SEED), []

    def fault(request):
        served.append(chosen := draw(request))
        return chosen

    with scratch_home() as home, StandIn(faults=fault) as stand_in:
        urls = {"claude": stand_in.url, "codex": f"{stand_in.url}/v1", "gemini": stand_in.url}
        home.configure(**{name: {"base_url": url, "key_env": "MADE_UP_KEY"} for name, url in urls.items()})
        dataset = ["--dataset", home.questions(rows), "--sample", rows]
        used = home.agentteam("run", "hle.yaml", *dataset, "--seed", SEED, "--yes", tolerated=(1, 4))
        with Store(home.data) as store:
            run = store.find()
            trials, attempts = run.trials(), [attempt for _, attempt in run.attempts_after(0)]
    print(f"{len(served):,} requests, failed on purpose: {dict(Counter(filter(None, served)))}")
    retried = Counter(attempt.failure.kind for attempt in attempts if attempt.failure)
    print(f"{len(attempts):,} attempts at {len({each.step for each in attempts}):,} steps, failed: {dict(retried)}")
    lost = [trial for trial in trials if trial.status != "done" or trial.score is None]
    for trial in lost:
        print(f"lost: row {trial.row}, {trial.arm}: {trial.error or trial.status}")
    print(f"{len(trials)} trials in {used.wall:.0f} s")
    return verdict("trials lost", len(lost), 0)


if __name__ == "__main__":
    sys.exit(main(argument(50)))
