"""How often a mode credits a wrong answer, and how often it refuses a right one.

    python benchmarks/matching.py FILE MODE...

Each line of FILE is {"reference": "...", "answer": "...", "right": true or false}, perhaps with a list of "options".
Every disagreement is printed. Under `math` alone, Math-Verify with its defaults is measured beside it.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from agentteam.core.answers import equality, mathematics

Pair = dict[str, Any]


def by_agentteam(mode: equality.ModeOrAuto, pair: Pair) -> bool:
    try:
        return equality.grade(pair["answer"], [pair["reference"]], mode, pair.get("options", ())) == "right"
    except mathematics.Undecided:
        return False


def by_the_library(pair: Pair) -> bool:
    from math_verify import parse, verify

    return verify(parse(pair["reference"]), parse(pair["answer"]))


def measure(name: str, is_right: Callable[[Pair], bool], pairs: list[Pair]) -> None:
    mistaken = [pair for pair in pairs if is_right(pair) != pair["right"]]
    for pair in mistaken:
        print(
            f"  {'refused' if pair['right'] else 'credited'} {pair['answer'][-100:]!r} for {pair['reference'][-60:]!r}"
        )
    right, refused = (sum(pair["right"] for pair in each) for each in (pairs, mistaken))
    print(
        f"{name}: credited {len(mistaken) - refused} of {len(pairs) - right} wrong, "
        f"refused {refused} of {right} right, agrees with {1 - len(mistaken) / len(pairs):.2%} of the labels"
    )


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    pairs = [json.loads(line) for line in Path(sys.argv[1]).read_text("utf-8").splitlines()]
    for mode in sys.argv[2:]:
        measure(f"as: {mode}", partial(by_agentteam, mode), pairs)
    if sys.argv[2:] == ["math"]:
        measure("Math-Verify alone", by_the_library, pairs)


if __name__ == "__main__":
    main()
