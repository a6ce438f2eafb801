"""Dates and numbers as spreadsheets in other regions save them. `as: auto` accepts the usual spelling of these too."""

import re
from contextlib import suppress
from datetime import datetime

_DECIMAL_COMMA = re.compile(r"(-?(?:\d+|[1-9]\d{0,2}(?:[. ]\d{3})+)),(\d+)( ?[%€])?")
_TRAILING_MINUS = re.compile(r"(\d[\d.,]*)-")
_DATE_ORDERS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y")
_DATE = re.compile(
    r"\d{1,4}([-/.])\d\d?\1\d{1,4}|\d\d?\w{0,2}[-. ]+[A-Za-z]+[-., ]+\d{4}|[A-Za-z]+\.? \d\d?\w{0,2},? \d{4}"
)


def usual_spelling(text: str) -> str | None:
    """Such as 1200.5 for `1.200,5`, -500 for `500-`, and 2024-03-01 for `1 March 2024`. None for any other text."""
    if found := _TRAILING_MINUS.fullmatch(text):
        return "-" + (usual_spelling(found[1]) or found[1])
    if has_decimal_comma(text):
        return text.replace(".", "").replace(" ", "").replace(",", ".")
    return _iso_date(text) if _DATE.fullmatch(text) else None


def has_decimal_comma(text: str) -> bool:
    return bool(_DECIMAL_COMMA.fullmatch(text)) and not depends_on_region(text)


def depends_on_region(text: str) -> bool:
    """`1,200` and `1.200` are each 1200 in some regions, and 1.2 in others."""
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
