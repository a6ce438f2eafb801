"""Multiple choice: reading a list of options from a cell, and the letters that an answer picks."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from agentteam.core.answers import bare

_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""


def read_lists(cell: str) -> list[str] | None:
    """Read a cell that holds a list, however it was exported. Return None if it isn't a list."""
    try:
        found = _items(json.loads(cell, parse_int=str, parse_float=str, strict=False))
    except (ValueError, RecursionError):
        found = _from_python(cell)
    return None if found is None else [(it if isinstance(it, str) else json.dumps(it)).strip() for it in found]


def _items(value: Any) -> list[Any] | None:
    if isinstance(value, dict) and "".join(value).upper() == LETTERS[: len(value)]:
        value = list(value.values())
    elif isinstance(value, dict):  # the form of ARC's options, and of SQuAD's and TriviaQA's answers
        value = value.get("text", value.get("aliases"))
    return [each for each in value if each is not None] if isinstance(value, list) else None


def _from_python(cell: str) -> list[str] | None:
    """Read a list as pandas writes it into CSV. A list that came from an array has no commas."""
    if not re.fullmatch(rf"\[\s*(?:(?:{_QUOTED})[\s,]*)+\]", cell.strip()):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(each) for each in re.findall(_QUOTED, cell)]
    except (SyntaxError, ValueError):
        return None


LETTERS = ascii_uppercase
# Words that may come before the letter, as in "I choose option B".
_OPENING = re.compile(
    r"^(?:I (?:would )?(?:choose|pick|select) |It(?: is|['\u2019]s) (?=\W*[A-Z]\W*$))?"
    r"(?:(?:option|choice|answer|letter)s? )?",
    re.IGNORECASE,
)
_AND = r"(?:[,;&+]? and |[,;&+、] ?| )"
_ONLY_LETTERS = re.compile(rf"[A-Z](?:{_AND}[A-Z])*|[a-z](?:{_AND}[a-z])*|[A-J]{{2,10}}")
# A letter that opens an answer, as in "(B)", "B) Rome", "B. Rome" or "B is correct".
_LABEL = re.compile(
    r"[(\[](?P<a>[A-Za-z])[)\]]|(?P<b>[A-Za-z])(?:\)|[.:](?= |$)| [-\u2013—](?= ))"
    r"|(?P<c>[A-Z])(?:[.:](?![A-Za-z]\.)|(?= \()|[-\u2013—](?=[A-Z][a-z]|\d)"
    r"|,?(?= because\b)| is (?:the )?(?:correct|right|best)\b)"
)
_NEXT_LABEL = re.compile(r"(?:[,;]|[,;]? and) \(?([A-Z])(?:\)|\. )")
# A letter that is no part of a word.
_ALONE = r"(?<![\w'\u2019-])[(\[]?[A-J](?![\w'\u2019-]|\. [a-z])"
# Text after the letter that takes it back or offers another, as in "B) Rome, or maybe C".
_HEDGE = re.compile(
    r"^\W*(?:(?i:or|and|maybe|perhaps|possibly)\W+)*(?!A \w|I \w)[A-Z](?:\W*$|[):] )|^\W*(?i:or)\b"
    r"|^\W*is (?:not|wrong|incorrect|false)\b"
    rf"|\b(?i:maybe|perhaps|possibly|actually|rather|(?:could|might|may|should) (?:also )?be|answer is|no,)\W+{_ALONE}"
    r"|\b(?i:or|and) (?:option|choice) [A-Z]\b|\bor [a-j]\)?\W*$|\s[A-J]\) .+\s[A-J]\) "
    r"|^(?!.*\(a\)).*\(b\) |answer is \("
)


def lettered(options: Sequence[str]) -> str:
    """Put a letter before each option. Further lines are indented, so that they can't be mistaken for options."""
    return "\n".join(f"{LETTERS[index]}) " + text.replace("\n", "\n   ") for index, text in enumerate(options))


def unlettered(lines: str) -> list[str]:
    """The inverse of `lettered`."""
    return [text.replace("\n   ", "\n") for text in re.split(r"(?:^|\n)[A-Z]\) ", lines)[1:]]


def read(text: str, options: Sequence[str] = ()) -> frozenset[str] | None:
    """Return the letters that an answer picks. If the options are given, an option's text counts as its letter."""
    text = _OPENING.sub("", text.replace("**", ""))
    listed = re.sub(r"[()\[\]\"']|\?$", "", text)
    quoted = _letters_of(text, options)
    if len(quoted) == 1 and len(listed) > 1:
        return quoted
    label = _LABEL.match(text)
    letter, rest = (label[label.lastgroup or 0].upper(), text[label.end() :].strip()) if label else ("", "")
    if rest and (named := _letters_of(rest, options)):
        return frozenset(letter) if letter in named else None
    if _ONLY_LETTERS.fullmatch(listed) and not re.fullmatch(r"\W*\w[)\]] ?\w", text):
        letters = re.findall("[A-Z]", listed.replace(" and ", " ").upper())
        if len(set(letters)) == len(letters):
            return frozenset(letters)
    if not label or _HEDGE.search(rest):
        return None
    # In "C) Both A and B" the letters are the option's text. In "A) Rome or B" the second is another answer.
    joined = re.search(rf"(?:\bor | / |/(?=.\))){_ALONE}", rest)
    if joined and not re.search(_ALONE, rest[: joined.start()]):
        return None
    others = [] if re.search(_ALONE, _NEXT_LABEL.split(rest)[0]) else _NEXT_LABEL.findall(rest)
    return frozenset([letter, *others])


def _letters_of(text: str, options: Sequence[str]) -> frozenset[str]:
    """Letter case counts only if it tells two options apart, as with the genotypes AA and Aa."""
    texts = {letter: bare(option) for letter, option in zip(LETTERS, options, strict=False)}
    wanted = bare(text)
    exact = frozenset(letter for letter, option in texts.items() if option == wanted)
    return exact or frozenset(letter for letter, option in texts.items() if option.casefold() == wanted.casefold())
