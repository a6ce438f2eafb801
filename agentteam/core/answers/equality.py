"""Deciding whether two answers are equal, for scores and tallies. Spelling may differ, but a hedge never matches."""

import json
import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

from agentteam.core import answers
from agentteam.core.answers import choices, mathematics, numbers
from agentteam.core.answers.mathematics import Undecided

_DECIMAL_COMMA = re.compile(r"(-?(?:\d+|[1-9]\d{0,2}(?:[. ]\d{3})+)),(\d+)( ?[%€])?")
_TRAILING_MINUS = re.compile(r"(\d[\d.,]*)-")
_DATE_ORDERS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y")
_DATE = re.compile(
    r"\d{1,4}([-/.])\d\d?\1\d{1,4}|\d\d?\w{0,2}[-. ]+[A-Za-z]+[-., ]+\d{4}|[A-Za-z]+\.? \d\d?\w{0,2},? \d{4}"
)


def usual_spelling(text: str) -> str | None:
    """Respell a date or number from another region's spreadsheet, or return None for any other text.

    For example, `1.200,5` becomes 1200.5, `500-` becomes -500, and `1 March 2024` becomes 2024-03-01.
    """
    if found := _TRAILING_MINUS.fullmatch(text):
        return "-" + (usual_spelling(found[1]) or found[1])
    if has_decimal_comma(text):
        return text.replace(".", "").replace(" ", "").replace(",", ".")
    return _iso_date(text) if _DATE.fullmatch(text) else None


def has_decimal_comma(text: str) -> bool:
    return bool(_DECIMAL_COMMA.fullmatch(text)) and not depends_on_region(text)


def depends_on_region(text: str) -> bool:
    """Whether a number is like `1,200` or `1.200`, which mean 1200 in some regions and 1.2 in others."""
    return bool(re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", text))


def _iso_date(text: str) -> str | None:
    """None for 01/02/2024, which may be either of two days. With dots, the day always comes first."""
    parts = " ".join(re.findall(r"\d+|[A-Za-z]{3,}", text))
    dates = set()
    for order in _DATE_ORDERS:
        with suppress(ValueError):
            if order != "%m %d %Y" or "." not in text:
                dates.add(datetime.strptime(parts, order).date().isoformat())
    return dates.pop() if len(dates) == 1 else None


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
    """The mode that suits a reference answer, going by what it looks like."""
    final = answers.bare(answers.finals(answers.sole_box(reference))[-1])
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
    """Whether the text is a number. `18 apples` is, but `Apollo 11`, `12 Angry Men`, `x = 5` and `[5]` aren't."""
    found = numbers.read(text)
    if not found or not re.match(r"[-+($€£¥₹\\ .]*[\d¼-¾⅐-⅞]", text) or re.search(r"=|,\)$", text):
        return False
    return found.words == found.words.lower()


ModeOrAuto = Literal["auto", Mode]
Grade = Literal["right", "wrong", "unreadable"]


class Reading(NamedTuple):
    """What an answer says. The label, such as a unit, counts only if both answers have one."""

    value: Hashable
    label: str = ""

    def equals(self, other: "Reading") -> bool:
        if {self.label, other.label} == {"%", ""}:
            percent, plain = (self.value, other.value) if self.label else (other.value, self.value)
            return isinstance(percent, Fraction) and isinstance(plain, Fraction) and _is_percentage(plain, percent)
        return self.value == other.value and (self.label == other.label or not (self.label and other.label))


def read(answer: Any, mode: Mode | None = None, options: Sequence[str] = ()) -> Reading | None:
    """Read an answer, or return None if it is blank or unreadable. Without a mode, its form decides.

    Mathematics is read here without math-verify, either as a plain number or as text.
    """
    text = as_text(answer)
    finals = [answers.bare(final) for final in answers.finals(text)]
    if mode == "text":
        return _common(map(_text, finals))
    if mode in ("math", None):
        whole = finals[0] if len(set(finals)) == 1 else answers.bare(text)
        if mode == "math":
            return _common(map(_plain_number, finals)) or _formula(whole)
        return _common(map(_any_number, finals)) or _common(map(_any_choice, finals)) or _any_text(whole)
    reader = _number if mode == "number" else partial(_choice, options=options)
    found = _common(map(reader, finals))
    if found and "\\boxed" in text:
        return found
    concluded = [reader(answers.bare(part)) for part in answers.conclusions(text)]
    return _common(filter(None, concluded)) if concluded and concluded[-1] else found


def equal(answer: Any, other: Any, mode: Mode | None = None, options: Sequence[str] = ()) -> bool | None:
    """Compare two answers, or return None if `answer` is unreadable. `math` can be slow, and raise Undecided."""
    first, second = read(answer, mode, options), read(other, mode, options)
    if first is None or second is None:
        return None if first is None else False
    if first.equals(second) or mode != "math" or _is_settled(first, second):
        return first.equals(second)
    return mathematics.equal(as_text(answer), as_text(other))


def grade(
    answer: Any, accepted: Sequence[str], mode: ModeOrAuto, options: Sequence[str] = (), tolerance: float | None = None
) -> Grade:
    """Raises Undecided if no reference matches, and the comparison with one was cut off."""
    outcomes, undecided = set(), None
    for reference in accepted:
        if tolerance and _is_close(answer, reference, mode_for(reference, mode, options), Fraction(str(tolerance))):
            return "right"
        try:
            outcomes.add(_matches(answer, reference, mode, options))
        except Undecided as error:
            undecided = error
        if True in outcomes:
            return "right"
    if undecided:
        raise undecided
    return "wrong" if False in outcomes or not as_text(answer).strip() else "unreadable"


def _is_close(answer: Any, reference: str, mode: Mode, tolerance: Fraction) -> bool:
    """Whether both are numbers that differ by at most that share of the reference. One may be a percentage."""
    given, wanted = read(answer, mode), read(reference, mode)
    if not (given and wanted and isinstance(given.value, Fraction) and isinstance(wanted.value, Fraction)):
        return False
    exact = [
        each
        for each in (wanted.value, wanted.value * 100, wanted.value / 100)
        if Reading(each, given.label).equals(wanted)
    ]
    return any(abs(given.value - each) <= tolerance * abs(each) for each in exact)


def mode_for(reference: str, mode: ModeOrAuto, options: Sequence[str] = ()) -> Mode:
    """The mode in which answers are matched with this reference."""
    if mode != "auto":
        return mode
    return "choice" if options else mode_of(reference)


def _matches(answer: Any, reference: str, mode: ModeOrAuto, options: Sequence[str]) -> bool | None:
    """Whether the answer matches this one reference, or None if it is unreadable."""
    chosen = mode_for(reference, mode, options)
    if chosen == "math":
        reference = answers.sole_box(reference)  # a reference never hedges
    outcome = equal(answer, reference, chosen, options)
    if chosen == "text" and isinstance(answer, bool):
        return outcome or equal("yes" if answer else "no", reference, chosen)
    if not outcome and (mode, chosen) == ("auto", "text") and _same_when_respelled(as_text(answer), reference):
        return True
    if outcome is None and (mode, chosen) == ("auto", "number") and _is_mathematics(as_text(answer)):
        # A number may be given as 2^{10}, or at the end of its working. What fails here stays unreadable.
        return equal(answer, answers.finals(reference)[-1], "math") or None
    return outcome


def _same_when_respelled(answer: str, reference: str) -> bool:
    if not (usual := usual_spelling(answers.bare(reference))):
        return False
    return bool(equal(usual_spelling(answers.bare(answer)) or answer, usual, mode_of(usual)))


def _is_mathematics(text: str) -> bool:
    """Whether to compare it as mathematics. In a sentence like `3 cats in 5 houses`, math-verify would pick 5."""
    return bool(re.search(r"\\boxed|\\[(\[]|\$[^$ ]+\$|(?i:final answer)", text)) or is_formula(answers.bare(text))


def pool(answers: Sequence[Any], mode: ModeOrAuto = "auto", options: Sequence[str] = ()) -> list[int | None]:
    """For each answer, the index of the first in its group of equals. A blank one is in no group.

    An answer joins a group only if it equals every member: 5 is both 5 km and 5 miles, but doesn't join them.
    Answers that the mode can't read are read as whatever they look like. Under `auto`, two answers are also equal if
    one would be right with the other as the reference, so that votes agree with scores. Mathematics may take seconds.
    """
    texts = list(map(as_text, answers))
    first_try = mode if mode != "auto" else "choice" if options else None
    in_mode = {text: read(text, first_try, options) for text in dict.fromkeys(texts)}
    readings = {text: found for text, it in in_mode.items() if (found := it or read(text))}

    def same(one: str, other: str) -> bool:
        try:
            if mode == "math":
                return bool(equal(one, other, mode))
            if readings[one].equals(readings[other]):
                return True
            return first_try is None and (_would_match(one, other) or _would_match(other, one))
        except Undecided:
            return False

    groups: list[list[str]] = []
    for text in readings:
        if group := next((group for group in groups if all(same(text, member) for member in group)), None):
            group.append(text)
        else:
            groups.append([text])
    first = {member: texts.index(group[0]) for group in groups for member in group}
    return [first.get(text) for text in texts]


def _would_match(answer: str, other: str) -> bool:
    """Whether the answer would be right with the other as its reference. But `5 apples` must not match `5 pears`."""
    mode, reading = mode_of(other), read(other)
    if mode == "text":
        return _same_when_respelled(answer, other)
    if mode != "math" and reading and reading.label:
        return False
    if mode == "choice" or not (_is_mathematics(answer) or mode_of(answer) == "number"):
        return mode != "math" and bool(equal(answer, other, mode))  # math-verify isn't started for prose
    return bool(_matches(answer, other, "auto", ()))


def as_text(answer: Any) -> str:
    if isinstance(answer, str):
        return answer
    return "" if answer is None else json.dumps(answer, sort_keys=True)


def _is_percentage(plain: Fraction, percent: Fraction) -> bool:
    """Both 0.25 and 25 stand for 25%. But 0.25 is not 0.25%, and 25 is not 2,500%."""
    if plain == percent:
        return abs(plain) >= 1 or plain == 0
    return plain * 100 == percent and (abs(plain) == 1 or plain.denominator > 1)


def _is_settled(first: Reading, second: Reading) -> bool:
    """Whether to decide without math-verify, which rounds plain numbers and reads words as products of letters."""
    if isinstance(first.value, str) and isinstance(second.value, str):
        return all(re.fullmatch(r"[^\W\d_]{4,}", str(each.value)) for each in (first, second))
    if not (isinstance(first.value, Fraction) and isinstance(second.value, Fraction)):
        return False
    if "%" in (first.label, second.label):
        return True
    # Only a recurring decimal against its first six or more digits is left to math-verify.
    ending = [it.denominator for it in (first.value, second.value) if 10**100 % it.denominator == 0]
    return len(ending) != 1 or ending[0] < 1000


def _common(readings: Iterable[Reading | None]) -> Reading | None:
    """The reading that all candidates for the final answer share, or None if they differ."""
    first, *others = readings
    return first if first and all(other and first.equals(other) for other in others) else None


def _text(text: str) -> Reading | None:
    return Reading(_tight(text).casefold().replace("\u2019", "'")) if text else None


def _tight(text: str) -> str:
    """A list in brackets, without the spaces after its commas."""
    return text.replace(", ", ",") if text.startswith(("[", "(", "{")) else text


def _number(text: str) -> Reading | None:
    found = numbers.read(text) if len(text) <= MAX_SHORT else None
    return Reading(found.value, found.unit) if found else None


def _choice(text: str, options: Sequence[str]) -> Reading | None:
    found = choices.read(text, options) if len(text) <= MAX_SHORT else None
    return Reading(found) if found else None


def _any_number(text: str) -> Reading | None:
    """With no mode, the words count too: Apollo 11 is not Chapter 11."""
    found = numbers.read(text) if len(text) <= MAX_SHORT else None
    if not found or text.startswith(("[", "(")):
        return None
    return Reading(found.value, f"{found.unit} {found.words.casefold()}".strip())


def _any_choice(text: str) -> Reading | None:
    found = re.fullmatch(r"\(?([A-Za-z])(?:\)\s?(.*))?", text)
    return Reading(frozenset(found[1].upper()), (found[2] or "").casefold()) if found else None


def _any_text(text: str) -> Reading | None:
    text = re.sub(r"\\(?:left|right)\b|\\[,!;]", "", re.sub(r"\\[dt]frac", r"\\frac", text))
    text = re.sub(r" ?([=+*/^<>(){}\[\]]) ?|(?<!\d)(,) ", r"\1\2", _tight(text))
    if re.search(r"\d", text):  # beside a number, case can carry meaning: 5 mW is not 5 MW
        return Reading(re.sub(r"[^\W\d]{4,}", lambda word: word[0].casefold(), text))
    return _text(text)


def _plain_number(text: str) -> Reading | None:
    """Read a number in mathematics, where a lone letter is a variable. A base is treated like a unit."""
    if based := re.fullmatch(r"(-?\d{1,100}) ?(?:_\{?(\d+)\}?|([₀-₉]+))", text):
        return Reading(Fraction(based[1]), unicodedata.normalize("NFKC", based[2] or based[3]))
    unitless = re.sub(r"[$€£][\d.,]+ ?[kmbtKMBT]\b|(?<=\d) [JKNVW]$", "", text)
    return None if re.search(r"(?<![A-Za-z\\])[A-Za-z]\b|=", unitless) else _number(text)


def _formula(text: str) -> Reading | None:
    return Reading(text.casefold() if text.isalpha() and len(text) > 1 else text) if text else None
