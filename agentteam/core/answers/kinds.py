"""What kind of answer a reference is, which is how `as: auto` chooses a mode."""

import re
from functools import lru_cache
from typing import Literal

from agentteam.core.answers import markup, numbers

Mode = Literal["text", "number", "choice", "math"]

MAX_SHORT = 1000  # characters of a number or a choice, with the words around it
_LETTERS = re.compile(r"[A-Za-z]\)?|\([A-Za-z]\)|\(?[A-J]\) .+|[A-J](?:(?:, ?| and )[A-J])+")
_LATEX = re.compile(
    r"\\(?:[dtc]?frac|sqrt|binom|pi|infty|cdot|times|div|pm|circ|left|begin|overline|mathbb|[lg]eq?|neq?|in|cup|cap"
    r"|log|ln|exp|(?:arc)?(?:sin|cos|tan)|sec|csc|cot|sum|int|alpha|beta|gamma|theta|lambda|phi|omega)(?![A-Za-z])"
    r"|^\\\{.*\\\}$"
)
_DELIMITED = re.compile(r"\$\$?[^$]+\$\$?|\\[(\[].+\\[)\]]")
_FUNCTION = re.compile(r"(?<![A-Za-z])(?:sqrt|log|ln|exp|sin|cos|tan|pi)(?![A-Za-z])")
_SYMBOLS_ONLY = re.compile(r"(?:[-+*/^=<>≤≥±√π∞²³·\u00d7\d\s.,_()\[\]{}]|[A-Za-z]{1,2}(?![A-Za-z]))+")
# A dash or a slash alone is not enough, because dates, ranges and part numbers have them too.
_OPERATION = re.compile(
    r"[√π∞±]|[\w)}] ?[+*^=<>≤≥·\u00d7] ?[-\w({]|[a-z)][²³]|\b\d*[a-z] - \d|\b\d+[a-z]-\d+$|\d ?- ?\d*i$"
    r"|^[(\[][-\d./ ]+,[-\d./ ]+[)\]]$|^\([-\d./ ]+(?:,[-\d./ ]+)+\)$"
)


@lru_cache(maxsize=4096)
def mode_of(reference: str) -> Mode:
    final = markup.bare(markup.finals(markup.sole_box(reference))[-1])
    if len(final) > MAX_SHORT:
        return "text"
    if _LETTERS.fullmatch(final):
        return "choice"
    if _LATEX.search(final) or "\\boxed" in reference or _DELIMITED.fullmatch(reference):
        return "math"
    if _is_number(final):
        return "number"
    return "math" if is_formula(final) else "text"


def is_formula(text: str) -> bool:
    """Whether it is mathematics without words, in LaTeX or as it is typed."""
    if len(text) > MAX_SHORT:
        return False
    symbols = _FUNCTION.sub("√", text)
    is_typed = _SYMBOLS_ONLY.fullmatch(symbols) and _OPERATION.search(symbols) and symbols != "√"
    return bool(is_typed or _LATEX.search(text))


def _is_number(text: str) -> bool:
    """`18 apples` is one. `Apollo 11`, `12 Angry Men`, `x = 5` and the list `[5]` are not."""
    found = numbers.read(text)
    if not found or not re.match(r"[-+($€£¥₹\\ .]*[\d¼-¾⅐-⅞]", text) or re.search(r"=|,\)$", text):
        return False
    return found.words == found.words.lower()
