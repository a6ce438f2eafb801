"""Scoring without a judge. Spelling is forgiven; an answer that leaves a choice to the reader is not."""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction
from typing import Literal

Mode = Literal["text", "number", "choice"]

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
_STYLE = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\s*\{([^{}]*)\}")
_LEAD_IN = re.compile(r"^(?:the )?(?:final |correct )?(?:answer|option|choice)(?: is\b:?|\W{0,2}:)\**\s*", re.I)
_WRAPPERS = (
    *(("**", "**"), ("`", "`"), ("$", "$"), ("\\(", "\\)"), ("\\[", "\\]")),
    *(('"', '"'), ("'", "'"), ("“", "”")),
)
_NUMBER = re.compile(
    r"(?P<sign>[-+]?) ?[$€£¥]? ?(?P<late_sign>-?)"
    r"(?P<digits>(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?P<power>e[-+]?\d{1,3}(?!\d))?"
    r"(?: ?/ ?(?P<divisor>\d+))?"
)
_UNIT = re.compile(r"(?:st|nd|rd|th|[mck]?m|[mk]?g|ml|lbs?|oz|ft|mph|h|hrs?|min|s)\b")
_PLAIN_WORDS = re.compile(r"(?:[^\W\d_²³¹¼-¾π⁰-⁹⅐-⅞]|[\s.,:;'\u2019()%°$€£¥=]|(?<=[a-z])[/-](?=[a-z]))*")
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:or|not|no|never|either|between|least|most|than|over|under|above|below|up to|except|minus|plus"
    r"|negative|times|pi|sqrt|root|squared|cubed|factorial|log|ln|exp|sin|cos|tan|half|twice|dozens?"
    r"|hundreds?|thousands?|[mb]illions?|k|zero|one|two|three|four|five|six|seven|eight|nine|ten)\b"
    r"|n['\u2019]t\b"
)
_CHOICE = re.compile(r"(?:option |choice )?(?:[(\[]([a-z])[)\]]|([a-z])(?:$|[).:](?= |$)| -(?= )))(.*)", re.I)
_ANOTHER_CHOICE = re.compile(
    r"(?:^|[\s,;/])\(?[A-Z][):]|\s[A-Z]\. "
    r"|\b(?i:or|and|maybe|perhaps|possibly|option) \(?[A-Za-z]\)?(?:\W*$|[,.)])"
    r"|^\W*[A-Za-z]\W*$|\bor [B-H]\b"
)
_MAX_CHARACTERS = 1000  # of a number or a choice, with the words around it


def matches(answer: object, reference: str, mode: Mode) -> bool | None:
    """None if the reference itself can't be read in this mode."""
    wanted = _value(reference, mode)
    if wanted is None:
        return None
    if isinstance(answer, bool):
        return wanted in (("true", "yes") if answer else ("false", "no"))
    return isinstance(answer, str | int | float) and _value(str(answer), mode) == wanted


def usable(reference: str, mode: Mode) -> bool:
    return _value(reference, mode) is not None


def _value(text: str, mode: Mode) -> str | Fraction | None:
    values = {_READERS[mode](_bare(final)) for final in _finals(text)}
    return values.pop() if len(values) == 1 else None


def _finals(text: str) -> list[str]:
    """Whatever is put forward as the final answer: after GSM8K's `####`, in boxes, or else everything."""
    if marked := re.findall(r"(?m)(?:^|\s)####(?!#)\s*(.+)", text):
        return [final for line in marked for final in _boxed(line)]
    return _boxed(text)


def _boxed(text: str) -> list[str]:
    boxes = list(_BOX.finditer(text))
    for box in boxes:
        before, after = text[max(0, box.start() - 40) : box.start()], text[box.end() :].partition("\n")[0]
        is_an_option = re.search(r"(?:\b(?:or|not)|\\pm)[\s$\\(]*$|-$", before)
        if is_an_option or re.search(r"\d|\bor\b", _BOX.sub("", after)):
            return [text]
    return [box[1] for box in boxes] or [text]


def _bare(text: str) -> str:
    """Without the dress of Markdown, LaTeX and a sentence."""
    text = " ".join(_STYLE.sub(r"\1", unicodedata.normalize("NFC", text)).replace("\u2212", "-").split())
    for _ in range(4):
        text = (_LEAD_IN.sub("", text.lstrip("*") if _LEAD_IN.match(text.lstrip("*")) else text) or text).strip()
        text = text.removesuffix(".") or text
        for left, right in _WRAPPERS:
            inner = text[len(left) : -len(right)]
            if text.startswith(left) and text.endswith(right) and inner:
                text = inner.strip()
    return text


def _text(text: str) -> str | None:
    return text.casefold().replace("\u2019", "'") or None


def _number(text: str) -> Fraction | None:
    if len(text) > _MAX_CHARACTERS:
        return None
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r" \1/\2", text.lower()).replace("{,}", ",")
    text = re.sub(r"\^\{?\\circ\}?|\*\*|\\[()\[\]]", " ", re.sub(r"\\[,!]|\\(?=[$% ])", "", text))
    found = _NUMBER.search(text)
    if not found:
        return None
    before, after = text[: found.start()], text[found.end() :]
    around = f"{before} {after}"
    is_glued = (before[-1:].isalpha() and found[0][0] != " ") or (after[:1].isalpha() and not _UNIT.match(after))
    if is_glued or not _PLAIN_WORDS.fullmatch(around) or _CHANGES_THE_VALUE.search(around):
        return None
    if (divisor := int(found["divisor"] or 1)) == 0:
        return None
    value = Fraction(found["digits"].replace(",", "") + (found["power"] or "")) / divisor
    return -value if "-" in (found["sign"], found["late_sign"]) else value


def _choice(text: str) -> str | None:
    found = _CHOICE.fullmatch(text.replace("**", "")) if len(text) <= _MAX_CHARACTERS else None
    if not found or _ANOTHER_CHOICE.search(found[3]):
        return None
    return (found[1] or found[2]).upper()


_READERS: dict[str, Callable[[str], str | Fraction | None]] = {
    "text": _text,
    "number": _number,
    "choice": _choice,
}
