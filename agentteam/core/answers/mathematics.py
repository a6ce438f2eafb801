"""Compare two answers as mathematics, in a helper process, so that none can stall the run."""

import asyncio
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, lru_cache
from typing import TypeVar

from agentteam.core import answers, paths
from agentteam.core.answers import numbers

T = TypeVar("T")

CPU_SECONDS = 5.0  # for one comparison; processor time, so that a busy or sleeping machine changes no score
_WORKER = paths.shipped("sandbox") / "math_worker.py"
_TURN = threading.Lock()
_FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|sec|csc|cot)h?|log|ln|exp|pi|sqrt"
_UNIT_WORDS = re.compile(rf"(?<=[\d)}}π])(?: (?!(?:{_FUNCTIONS}|and|or)\b)[a-z]{{3,}}(?:\^?[23²³])?)+$")
# Unless it is in braces, math-verify takes the last letter of 2t, 3ab or x + c for a unit, and drops it.
_LAST_VARIABLE = re.compile(
    r"(?:(?<=[\d}])|(?<=[-+=] ))(?:ab|bc|[a-hj-z])(?= ?(?:[$}]|\\[)\]]))|(?<=\d )[cdot](?= ?[$}])"
)
_SYMBOLS = {"π": r"\pi ", "∞": r"\infty ", "\u00d7": r"\times ", "·": r"\cdot ", "÷": "/", "±": r"\pm ", "°": ""}
_SYMBOLS |= {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "\u222a": r"\cup ", "∈": r"\in ", "θ": r"\theta ", "²": "^2"}
_SYMBOLS |= {"³": "^3", "√": "sqrt", "∛": r"\sqrt[3]", "\u2212": "-", "\u2013": "-"}


class Undecided(Exception):
    """A comparison has no outcome. The message says why."""


def equal(one: str, other: str) -> bool | None:
    """None if `one` can't be read as mathematics. Raises Undecided."""
    first, second = _for_the_library(one), _for_the_library(other)
    if not first or not second:
        return False if first else None
    with _TURN:
        reply = _ask(first, second).strip()
    if not reply:
        raise Undecided(f"The comparison was cut off, at {CPU_SECONDS:g}s of processor time or out of memory.")
    outcome: bool | None = json.loads(reply)
    return outcome


async def in_background(comparisons: Callable[[], T]) -> T:
    """Run it in a thread. Unlike with `asyncio.to_thread`, Ctrl-C doesn't wait for the thread to end."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(comparisons())
        except BaseException as error:  # pass on every exception, or the caller would wait for ever
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(outcome)


@lru_cache(maxsize=1024)
def _ask(one: str, other: str) -> bytes:
    try:
        helper = _helper()
        assert helper.stdin and helper.stdout
        helper.stdin.write(json.dumps([one, other, CPU_SECONDS]).encode() + b"\n")
        if reply := helper.stdout.readline():
            return reply
        raise OSError("it ended without a reply")
    except OSError as error:
        _helper.cache_clear()
        raise Undecided(f"math-verify can't be run: {error}. Check that it is installed, then regrade.") from None


@cache
def _helper() -> subprocess.Popen[bytes]:
    """It parses what agents wrote, so it gets no keys. It ends when its stdin does, which is with this process."""
    environment = {name: os.environ[name] for name in ("PYTHONHOME", "LD_LIBRARY_PATH") if name in os.environ}
    environment |= {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path)), "PYTHONHASHSEED": "0"}
    return subprocess.Popen(
        (sys.executable, "-P", _WORKER),
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env=environment,
        start_new_session=True,  # so that Ctrl-C doesn't reach it and look like a fault of math-verify
    )


def _for_the_library(text: str) -> str | None:
    """Prepare an answer for math-verify, which looks for mathematics between delimiters.

    Return None for a hedge, because math-verify would pick one number out of it.
    """
    finals = answers.finals(text)
    if any(map(_is_hedged, finals)) or "-\\boxed" in text or ("####" in text and len(finals) > 1):
        return None
    if "\\boxed" not in text:
        text = finals[-1].strip()
        formula = re.sub(r"(?i)^(?:the )?(?:final )?answer(?: is:?|:)|\*\*(?=\D|$)|^\*\*|(?<!\.)\.$", "", text).strip()
        formula = _UNIT_WORDS.sub("", formula)
        if not _is_prose(formula) and not re.search(r"(?<!\\)\$|\\[(\[]", formula):
            text = f"$${_as_latex(formula)}$$"
    return _LAST_VARIABLE.sub(r"{\g<0>}", text)


def _is_hedged(text: str) -> bool:
    text = answers.unstyled(text)
    if stated := re.findall(r"(?i)final answer is \$[^$]+\$[^.]{0,100}", text):  # math-verify looks for these words
        text = stated[-1]
    if not _is_prose(text) and "\\boxed" not in text:
        # In a formula "or" lists solutions, and a set equals no single one of them. The k of 2k is a variable.
        text = re.sub(r"(?:,|and|or)(?= ?[-\d($\\])|(?<=\d)k\b", ";", text)
    return numbers.is_hedged(text)


def _is_prose(text: str) -> bool:
    words = re.sub(rf"\\(?:begin|end|text\w*|mbox)\{{[^{{}}]*\}}|\\[A-Za-z]+|{_FUNCTIONS}|and|inf\w*", " ", text)
    return bool(re.search(r"[A-Za-z]{3} | [A-Za-z]{4}", words))


def _as_latex(formula: str) -> str:
    """Models also write mathematics as code or in Unicode: 2*sqrt(3), x**2, 2√3, π/2."""
    formula = formula.translate(str.maketrans(_SYMBOLS)).replace("**", "^")
    formula = re.sub(r"(?<![\\A-Za-z])inf(?:inity|ty)?\b", r"\\infty ", formula)
    formula = re.sub(rf"(?<![\\A-Za-z])({_FUNCTIONS})(?![a-z])", r"\\\1", formula)
    for _ in range(3):  # from the inside out
        formula = re.sub(r"(\\sqrt(?:\[3\])?|\^) ?\(((?:[^()]|\([^()]*\))*)\)", r"\1{\2}", formula)
    return re.sub(r"(\\sqrt(?:\[3\])?|\^) ?(-?\d+(?:\.\d+)?)", r"\1{\2}", formula)
