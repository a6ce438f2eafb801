"""Time per step and memory of hle.yaml at its full size, 30,000 steps, against a tenth of it.

The agents are shell one-liners, in the real sandbox. The small run is made before and after the large one, so that a
machine that drifts shows it. Usage: python benchmarks/scale.py [ROWS]
"""

import json
import statistics
import sys

from harness import Usage, argument, scratch_home, shell_agent, verdict

STEPS_PER_ROW = 12  # over the three arms, with their judges
LIMIT, MEGABYTES = 1.2, 300
ANSWER = json.dumps({"answer": "42", "confidence": 0.5})
QUESTION_BYTES = 2000


def per_step(rows: int) -> Usage:
    with scratch_home() as home:
        home.configure(
            solver=shell_agent(f"echo x | tee analysis.md > answer.md; echo '{ANSWER}' > result.json"),
            judge=shell_agent("""echo '{"correct": true}' > result.json"""),
        )
        teams = ["--set", "explorers=solver:3", "--set", "solver=solver", "--set", "judge=judge"]
        dataset = ["--dataset", home.questions(rows, QUESTION_BYTES), "--sample", rows]
        used = home.agentteam("run", "hle.yaml", *dataset, *teams, "--json")
        steps = len(list(home.data.glob("runs/*/steps/*/*/*")))
    assert steps == rows * STEPS_PER_ROW, steps
    wall, cpu = 1000 * used.wall / steps, 1000 * used.cpu / steps
    print(f"{steps:,} steps: {wall:.2f} ms each (CPU {cpu:.2f}), peak {used.megabytes:.0f} MB", flush=True)
    return Usage(wall, cpu, used.megabytes)


if __name__ == "__main__":
    rows = argument(2500)
    before, large, after = map(per_step, (rows // 10, rows, rows // 10))
    slower = verdict("time per step, ratio", large.wall / statistics.mean((before.wall, after.wall)), LIMIT)
    sys.exit(verdict("coordinator, MB", large.megabytes, MEGABYTES) or slower)
