"""When two short answers are the same one. Only dress is forgiven: nothing is merely similar."""

import json
import re
import unicodedata
from decimal import Decimal
from typing import Any

_DRESS = re.compile(
    r"""\*\*(.+)\*\*|`(.+)`|\$(.+)\$|\\\((.+)\\\)|\\(?:boxed|text)\{(.+)\}|"(.+)"|“(.+)”|\(([a-z])\)"""
    r"""|(?:the )?(?:final )?answer(?: is:?|:) (.+)|(.*[^.])\.""",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"([-+]?)\\?\$?((?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+)")


def normalise_answer(answer: Any) -> str | Decimal | None:
    """Equal for answers that agree. None for a blank one, which agrees with nothing."""
    if not isinstance(answer, str):
        answer = "" if answer is None else json.dumps(answer, sort_keys=True)
    text = " ".join(unicodedata.normalize("NFC", answer).replace("\u2212", "-").split())
    for _ in range(5):
        if dressed := _DRESS.fullmatch(text):
            text = dressed[dressed.lastindex or 0].strip()
    if number := _NUMBER.fullmatch(text):
        return Decimal(number[1] + number[2].replace(",", ""))
    text = re.sub(r" ?([=+*/^<>(){}\[\]]) ?", r"\1", text)
    if re.search(r"\d", text):  # beside a number, case can carry meaning: 5 mW is not 5 MW
        return re.sub(r"[^\W\d]{4,}", lambda word: word[0].casefold(), text)
    return text.casefold() or None


def agree(one: Any, other: Any) -> bool:
    return (common := normalise_answer(one)) is not None and common == normalise_answer(other)
