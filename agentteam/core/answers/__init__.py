"""Finding the final answer in a model's text, and removing the Markdown, LaTeX and words around it."""

import re
import unicodedata
from itertools import pairwise

from agentteam.core.answers import numbers

_BOX_OR_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\.|[{}]")
_STYLE = re.compile(r"\\(?:text|textbf|textit|textrm|textnormal|mbox|mathrm|mathbf)\s*\{([^{}]*)\}")
_ANSWER_IS = r"(?:the |my )?(?:final |correct |best |right )?(?:answer|option|choice)s?(?: is\b:?| are\b:?|\W{0,2}:)\**"
_LEAD_IN = re.compile(rf"^[*#]* ?{_ANSWER_IS} ?", re.IGNORECASE)
_CONCLUSION = re.compile(
    rf"(?:^|[.:!\"'”$}}\[\]]|\b(?:so|thus|hence|therefore),? )[*# ]{{0,6}}(?={_ANSWER_IS})",
    re.IGNORECASE | re.MULTILINE,
)
# The minus sign, and the full-width forms that Chinese and Japanese keyboards type.
_AS_ASCII = {0x2212: ord("-")} | {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_WRAPPERS = (
    *(("**", "**"), ("`", "`"), ("$", "$"), ("\\(", "\\)"), ("\\[", "\\]")),
    *(('"', '"'), ("'", "'"), ("“", "”")),
)


def finals(text: str) -> list[str]:
    """The candidates for the final answer: the text after GSM8K's `####`, the boxes, or else the whole text."""
    marked = re.findall(r"(?m)(?:^|\s)####(?!#)\s*(\S.*)", text) or [text]
    return list(dict.fromkeys(final for part in marked for final in _boxed(part)))


def sole_box(text: str) -> str:
    """A worked solution cut down to its box, if it has just one. Any other text stays as it is."""
    boxes = {text[start:end] for start, _, end in _boxes(text)}
    return boxes.pop() if len(boxes) == 1 else text


def conclusions(text: str) -> list[str]:
    """Each part of the text that opens with a sentence such as "The answer is 5"."""
    text = unstyled(text)
    starts = [found.end() for found in _CONCLUSION.finditer(text)]
    return list(dict.fromkeys(text[start:end] for start, end in pairwise([*starts, len(text)])))


def bare(text: str) -> str:
    """Strip an answer of its styling, of words such as "The answer is", of its full stop, and of marks around it."""
    text = " ".join(unstyled(unicodedata.normalize("NFC", text)).translate(_AS_ASCII).split())
    for _ in range(4):
        if shorter := _LEAD_IN.sub("", text):
            # "The answer is 5!" exclaims, but "5!" alone is a factorial.
            text = shorter if shorter == text else shorter.removesuffix("!")
        if not text.endswith(".."):
            text = text.removesuffix(".") or text
        for left, right in _WRAPPERS:
            inner = text[len(left) : -len(right)]
            if text.startswith(left) and text.endswith(right) and inner:
                text = inner.strip()
    return text


def unstyled(text: str) -> str:
    return _STYLE.sub(r"\1", text)


def _boxed(text: str) -> list[str]:
    """The contents of the boxes, unless the text around one changes its meaning or offers something else."""
    boxes = _boxes(text)
    for index, (start, _, end) in enumerate(boxes):
        before = text[max(0, start - 40) : start]
        after = text[end : boxes[index + 1][0] if index + 1 < len(boxes) else None].partition("\n")[0]
        is_an_option = re.search(r"(?:\b(?:or|not)|\\pm)[\s$\\(]*$|-$", before)
        if is_an_option or re.search(r"(?<!\^)(?<!\^\{)\d|\bor\b", after) or numbers.MODIFIER.match(after[:40]):
            return [text]
    return [text[inside : end - 1] for _, inside, end in boxes] or [text]


def _boxes(text: str) -> list[tuple[int, int, int]]:
    """Where each outermost box starts, where its content starts, and where it ends."""
    boxes, opening, depth = [], None, 0
    for token in _BOX_OR_BRACE.finditer(text):
        if opening is None:
            opening, depth = (token, 1) if token["box"] else (None, 0)
            continue
        depth += 1 if token["box"] else {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            boxes.append((opening.start(), opening.end(), token.end()))
            opening = None
    return boxes
