"""Wall time of `agentteam --help` against `python -c pass`.

Usage: python benchmarks/startup.py [PAIRS]
"""

import statistics
import sys

from harness import argument, scratch_home, verdict

LIMIT = 6

if __name__ == "__main__":
    with scratch_home() as home:
        home.agentteam("--help")  # writes the bytecode
        pairs = [(home.measure([sys.executable, "-c", "pass"]), home.agentteam("--help")) for _ in range(argument(30))]
    for name, side in zip(("python -c pass", "agentteam --help"), zip(*pairs, strict=True), strict=True):
        wall, cpu = (1000 * statistics.median(getattr(each, kind) for each in side) for kind in ("wall", "cpu"))
        print(f"{name}: {wall:.1f} ms (CPU {cpu:.1f})")
    sys.exit(verdict("median ratio", statistics.median(ours.wall / floor.wall for floor, ours in pairs), LIMIT))
