"""The program that compares mathematics with math-verify. It answers each line of JSON with another.

Each request is worked on in a fork, which the kernel ends when its processor time is used up: sympy can spend for
ever inside one multiplication, where no Python handler runs. The end of stdin ends the program and its fork.
"""

import contextlib
import json
import logging
import os
import resource
import select
import signal
import sys
from decimal import Decimal
from itertools import product
from typing import Any

from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify
from sympy import Basic, Eq, Float, MatrixBase

MAX_MEMORY = 2 << 30
_TARGETS = [LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig()]


def compare(one: str, other: str) -> bool | None:
    """Whether the two are equal, or None if `one` holds no mathematics."""
    first, second = _parse(one), _parse(other)
    if any(_verify(a, b) and _verify(b, a) for a, b in product(first, second)):
        return True
    return False if any(isinstance(each, Basic | MatrixBase) for each in first) else None


def _parse(text: str) -> list[Any]:
    # If math-verify can't parse a formula, it picks some number out of it.
    is_formula = text.startswith("$") and text.endswith("$")
    found = parse(text, _TARGETS[:1] if is_formula else _TARGETS, parsing_timeout=None)
    # A sum that is written out, as in 2^5 = 32, stands for its result.
    return [each.rhs if isinstance(each, Eq) and not each.free_symbols else each for each in found]


def _verify(gold: Any, target: Any) -> bool:
    try:
        return bool(
            verify(
                gold,
                target,
                float_rounding=_decimals(gold, target),
                allow_set_relation_comp=True,
                timeout_seconds=None,
                raise_on_error=True,
            )
        )
    except MemoryError:
        raise
    except Exception:  # sympy can't relate the two
        return False


def _decimals(*expressions: Any) -> int:
    """How many decimals keep six significant digits. The default of six decimals would make small numbers equal."""
    floats = [each for it in expressions if not isinstance(it, str) for each in it.atoms(Float) if each]
    return max([6, *(5 - Decimal(str(each)).adjusted() for each in floats)])


def _in_a_fork(one: str, other: str, seconds: float) -> bytes:
    """The reply, which is empty if the fork was cut off."""
    reading, writing = os.pipe()
    if (fork := os.fork()) == 0:
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
                resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
            os.write(writing, json.dumps(compare(one, other)).encode())
        finally:
            os._exit(0)
    os.close(writing)
    try:
        if reading not in select.select([reading, sys.stdin], [], [])[0]:
            sys.exit()
        return os.read(reading, 100)
    finally:
        os.close(reading)
        os.kill(fork, signal.SIGKILL)
        os.waitpid(fork, 0)


def main() -> None:
    logging.disable()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    # warm up once, so that no fork has to load or compile anything
    compare(r"$\frac{\sqrt{2}}{2} + x^2$", r"$(1, 2\pi)$")
    compare("so 1", "$x + 1$")
    for line in sys.stdin.buffer:
        os.write(1, _in_a_fork(*json.loads(line)) + b"\n")


if __name__ == "__main__":
    main()
