"""Read one exact number from a short answer. Words around it are allowed, unless they could change its value."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
_SCALES |= {"billion": 10**9, "bn": 10**9, "trillion": 10**12}
_MONEY_SCALES = {"k": 10**3, "m": 10**6, "mn": 10**6, "b": 10**9, "t": 10**12}
_SPELLED = [
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty"),
]
# Each unit's symbol, and its other spellings. The same number of two different ones is no match.
_UNITS = {
    "$": "dollars?|usd",
    "€": "euros?|eur",
    "£": "gbp",
    "¥": "yen|yuan",
    "₹": "rupees?|rs",
    "¢": "cents?",
    "%": "percent|per cent|pct",
    "°": "degrees?|deg",
    "rad": "radians?",
    "mm": "millimet(?:er|re)s?",
    "cm": "centimet(?:er|re)s?",
    "m": "met(?:er|re)s?",
    "km": "kilomet(?:er|re)s?",
    "inch": 'inches|"',
    "ft": "feet|foot",
    "yd": "yards?",
    "mi": "miles?|mph",
    "mg": "milligrams?",
    "g": "grams?",
    "kg": "kilograms?|kgs",
    "oz": "ounces?",
    "lb": "lbs",
    "ml": "millilit(?:er|re)s?|mL",
    "l": "lit(?:er|re)s?|L",
    "ms": "milliseconds?",
    "s": "seconds?|secs?",
    "min": "minutes?|mins",
    "h": "hours?|hrs?",
    "day": "days",
    "week": "weeks",
    "month": "months",
    "year": "years",
    "K": "kelvins?",
}
_UNIT_NAMES = [(unit, re.compile(rf"(?:{re.escape(unit)}|(?i:{names}))(?![^\W\d_])")) for unit, names in _UNITS.items()]
_SI_UNIT = re.compile(r"(?:[nµμmkMG]?(?:Hz|Pa|eV|Wh|mol|[JNVWΩ])|[nµμm][msAM]|[kMGT]B|[ACF])\b")
_NUMBER = re.compile(
    r"(?P<sign>[-+]?) ?(?P<currency>[$€£¥₹]?) ?(?P<late_sign>-?)(?:(?P<whole>\d+) +(?=\d+/\d))?"
    r"(?P<digits>(?:[1-9]\d{0,2}(?P<gap>[, ])\d{3}(?:(?P=gap)\d{3})*(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
    r"(?:(?:[eE]| ?[x*\u00d7·] ?10\^[{(]?)(?P<power>[-+]?\d{1,3})(?!\d)[})]?)?(?: ?/ ?(?P<divisor>\d+))?"
)
_PLAIN_WORDS = re.compile(r"(?:[^\W\d_¼-¾π⁰-⁹²³¹⅐-⅞]|[\s.,:;'\u2019()%°$€£¥₹¢=]|(?<=[a-z])[/-](?=[a-z]))*", re.I)
# Words that make a number a bound, one of several, or not the answer at all.
_QUALIFIES = (
    r"or|not|never|either|between|least|most|than|over|under|above|below|up to|except|minus|plus|negative|half|twice"
    r"|double|triple"
)
_MULTIPLIES = (
    r"(?:dozen|hundred|thousand|lakh|crore|\w+illi(?:on|ard)|third|quarter|fourth|fifth|sixth|seventh|eighth|ninth"
    r"|tenth|eleventh|twelfth|\w+(?:teen|tie)th|halve)(?:s|ths?|en|es)?"
    r"|millones|mille|[mb]il|mio|[mb]ln|[mbt]n|grand|gross|score|squared|cubed|factorial"
)
_CHANGES_THE_VALUE = re.compile(
    rf"\b(?:{_QUALIFIES}|{_MULTIPLIES}|{'|'.join(_SPELLED)}|(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
    r"|no|cannot|wrong|incorrect|pi|sqrt|root|log|ln|exp|sin|cos|tan|infinity|imaginary"
    r"|times(?! *$| (?:a|an|as|per|each|in)\b))\b|\.\.|n['\u2019]t\b|[十百千万萬亿億兆만억]",
    re.IGNORECASE,
)
_QUALIFIED = re.compile(
    rf"(?:\b(?:{_QUALIFIES})|n['\u2019]t(?: be)?)[ $\\(]*(?:boxed\{{)?$|^[^(\[]*\d[a-z ]*(?:,| and) $", re.I
)
# Words that change the number before them.
MODIFIER = re.compile(rf"[ $\\)}}*-]*(?:text\{{ ?)?(?:(?i:{_MULTIPLIES}|or|point|and (?:a|one) \w+)|[kMB])\b")
# Accounts put a loss in parentheses. Without a currency, they may as well be mere punctuation.
_LOSS = re.compile(r"^\( ?([$€£¥₹] ?\d[^()]*|\d[\d.,]* ?[$€£¥₹]) ?\)|^([$€£¥₹]) ?\( ?(\d[^()]*)\)")
_IN_PARENTHESES = re.compile(r"\( ?\d[\d,]*(?:\.\d+)? ?[%A-Za-z]* ?\)")
# A number in a sentence that quotes, brackets or Markdown set off.
_MARKED = re.compile(r"""(?<=[a-z:] )[\["“`*_]([-$€£]{0,2}\d[\d.,/]*%?)[\]"”`*_]""")
_SUPERSCRIPTS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")


class Quantity(NamedTuple):
    value: Fraction
    unit: str  # its symbol, if it is a known one
    words: str  # the rest of the answer


def read(text: str) -> Quantity | None:
    text = _plain(text)
    if text.lower() in _SPELLED:
        return Quantity(Fraction(_SPELLED.index(text.lower())), "", "")
    found = _NUMBER.search(text)
    if not found or (value := _value(found)) is None:
        return None
    before = text[: found.start()]
    if before[-1:].isalpha() and found[0][0] != " ":
        return None
    scale, after = _scale(text[found.end() :], is_money=bool(found["currency"]))
    after = re.sub(r"(?<=[a-z])(?:\^\{?-?[123]\}?|[²³])|(?<=[ms]) (?:squared|cubed)\b", "", after)
    unit, rest = _unit(after)
    if not unit and re.match(r"(?!st\b|nd\b|rd\b|th\b)[A-Za-z]| (?!a \w)[A-Za-z]\b(?![.-]\w)", after):
        return None  # a variable, or a suffix that is unknown
    around = f"{before} {rest.removeprefix('/')}"
    if not _PLAIN_WORDS.fullmatch(around) or _CHANGES_THE_VALUE.search(around):
        return None
    return Quantity(value * scale, unit or found["currency"], " ".join(re.findall(r"\w+", around)))


def has_unclear_sign(text: str) -> bool:
    """Whether it is a number like `(500)`, which is negative in accounts and positive elsewhere."""
    return bool(_IN_PARENTHESES.match(text))


def is_hedged(prose: str) -> bool:
    """Whether the words next to the last number change it, as in "at least 5", "5 million" or "4 and 5"."""
    *_, last = None, *re.finditer(r"-?\d[\d,.]*", prose)
    if last is None:
        return False
    return bool(_QUALIFIED.search(prose[: last.start()][-40:]) or MODIFIER.match(prose, last.end()))


def _plain(text: str) -> str:
    """Respell the notation of LaTeX and Unicode in ASCII."""
    text = re.sub(r"(?<!\\)\$([^$ ]+)\$", r"\1", text)
    text = re.sub(r"\\[dtc]?frac ?(?:\{(-?\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))", r" \1\2/\3\4", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda it: " " + unicodedata.normalize("NFKD", it[0]).replace("\u2044", "/"), text)
    text = re.sub("(?<=10)[⁻⁰¹²³⁴-⁹]+", lambda it: "^" + it[0].translate(_SUPERSCRIPTS), text)
    text = re.sub(r"\^\{?\\circ\}?|\\degree\b", "°", text).replace("{,}", ",")
    text = re.sub(r"\\(?:times|cdot)", "*", re.sub(r"\\! ?|\\(?=[$% ])", "", text))
    text = " ".join(re.sub(r"\\[,;()\[\]]|\\q?quad\b|\*\*(?!\d+$)|(?<=[a-z]{2})~|~(?=\w*[a-z])", " ", text).split())
    text = re.sub(r"(?:^|(?<=[a-zA-Z] ))(?:≈|\\approx) ?", "", text)
    text = _LOSS.sub(r"-\1\2\3", _MARKED.sub(r"\1", text.removesuffix("?")))
    text = re.sub(r"^\[(.*)\]$|^(.*[a-z]{2} [\d.,]+)!$", r"\1\2", text)
    text = re.sub(r"^(?=10\^)", "1*", text)
    return re.sub(r"^[-+*/\u00d7÷^(). ,$\d=]+= ?(?=[-$\d])", "", text)  # a sum, written out before its result


def _value(found: re.Match[str]) -> Fraction | None:
    divisor = int(found["divisor"] or 1)
    if divisor == 0:
        return None
    value = Fraction(re.sub("[, ]", "", found["digits"])) * Fraction(10) ** int(found["power"] or 0) / divisor
    value += int(found["whole"] or 0)
    return -value if "-" in (found["sign"], found["late_sign"]) else value


def _scale(after: str, *, is_money: bool) -> tuple[int, str]:
    """Return the factor that a word after the number gives, and the rest. `5 m` is metres, but `$5m` is millions."""
    scales = _SCALES | _MONEY_SCALES if is_money else _SCALES
    word = re.match(r" ?([A-Za-z]+)\b", after)
    if word and word[1].lower() in scales:
        return scales[word[1].lower()], after[word.end() :]
    if word and word[0] == "k":
        return 1000, after[1:]
    return 1, after


def _unit(after: str) -> tuple[str, str]:
    text = after.lstrip(" -")
    if re.match(r"K\b", after):  # kelvins or thousands
        return "", after
    for unit, pattern in _UNIT_NAMES:
        if named := pattern.match(text):
            # A last dollar sign may as well close some LaTeX.
            return "" if named[0] == "$" else unit, text[named.end() :]
    symbol = _SI_UNIT.match(text)
    return (symbol[0], text[symbol.end() :]) if symbol else ("", after)
