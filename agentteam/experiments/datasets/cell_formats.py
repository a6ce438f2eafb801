"""The text that Excel shows for a number, date or time, by the cell's format code (ECMA-376, part 1, 18.8.31)."""

import datetime
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction

# Quoted text, an escaped character, a space or a filling, and what stands in brackets: a currency, colour or condition.
_LITERAL = r'"[^"]*"|\\.|[_*].|\[[^\]]*\]'
_SECTION = re.compile(rf"(?:{_LITERAL}|[^;])*")
_NUMBER_TOKEN = re.compile(rf"{_LITERAL}|\.?[0#?][0#?,.]*|.")
_DATE_TOKEN = re.compile(rf"{_LITERAL}|am/pm|a/p|y+|m+|d+|h+|s+|\.0+|.", re.IGNORECASE)
_BY_LOCALE = re.compile(r"mm-dd-yy|m/d/yy h:mm|\[\$-(?:F[48]00|x-sys\w+)\].*")  # differs from machine to machine
_DAY_ZERO = datetime.datetime(1899, 12, 30)
_ROUNDING = Context(prec=1000, rounding=ROUND_HALF_UP)


def number(value: float, code: str) -> str:
    """A negative number has a minus sign, whether the format shows that by parentheses or by colour."""
    exact = str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel keeps 15 digits
    tokens = _NUMBER_TOKEN.findall(_first_section(code))
    patterns = [token for token in tokens if token.lstrip(".")[:1] in ("0", "#", "?")]
    if not patterns or "E" in tokens or "e" in tokens:  # Excel chooses the scientific format itself, and drops digits
        return exact
    size, sign = abs(Decimal(exact)) * 100 ** tokens.count("%"), "-" * (value < 0)
    if "/" in tokens and "?" in code:
        return sign + _fraction(size, code)
    if len(patterns) > 1:  # such as 000-0000, which is filled with digits from the right
        digits = list(_digits(size, "".join(patterns)))
        first = tokens.index(patterns[0])
        for index in reversed(range(len(tokens))):
            taken = len(digits) if index == first else len(tokens[index]) if tokens[index] in patterns else 0
            tokens[index] = "".join(digits[-taken:]) if taken else _literal(tokens[index])
            digits = digits[: max(0, len(digits) - taken)]
        return sign + "".join(tokens).strip()
    return sign + "".join(_digits(size, it) if it in patterns else _literal(it) for it in tokens).strip()


def moment(value: datetime.datetime | datetime.time | datetime.timedelta, code: str) -> str:
    """A format that depends on the reader's locale gives ISO 8601. Months and days have their English names."""
    if isinstance(value, datetime.time):
        when = datetime.datetime.combine(_DAY_ZERO, value)
    else:
        when = _DAY_ZERO + value if isinstance(value, datetime.timedelta) else value
    if _BY_LOCALE.fullmatch(code) or code.lower() in ("general", "yyyy-mm-dd h:mm:ss"):
        return str(value).removesuffix(" 00:00:00")
    tokens = _DATE_TOKEN.findall(_first_section(code))
    hour = (when.hour - 1) % 12 + 1 if re.search("(?i)am/pm|a/p", code) else when.hour
    seconds = int((when - _DAY_ZERO).total_seconds())
    amounts = {"d": when.day, "h": hour, "s": when.second, "[h": seconds // 3600, "[m": seconds // 60, "[s": seconds}
    names = {"ddd": "%a", "dddd": "%A", "mmm": "%b", "mmmm": "%B", "y": "%y", "yy": "%y", "yyy": "%Y", "yyyy": "%Y"}
    units = [(index, it.lstrip("[")[0].lower()) for index, it in enumerate(tokens) if re.match(r"(?i)\[?[ymdhs]", it)]

    def shown(index: int, token: str) -> str:
        if token in names or token == "am/pm":
            return when.strftime(names.get(token, "%p"))
        if token in ("a/p", "mmmmm"):
            return when.strftime("%p" if token == "a/p" else "%b")[0]
        if token in ("m", "mm"):  # minutes, if hours come before or seconds after
            before, after = [it for at, it in units if at < index], [it for at, it in units if at > index]
            return f"{when.minute if before[-1:] == ['h'] or after[:1] == ['s'] else when.month:0{len(token)}}"
        if unit := re.fullmatch(r"(\[?[dhs]|\[m)[dhms]?\]?", token):
            return f"{amounts.get(unit[1], 0):0{len(token.strip('[]'))}}"
        return f".{when.microsecond:06}"[: len(token)] if token.startswith(".0") else _literal(tokens[index])

    return "".join(shown(index, token.lower()) for index, token in enumerate(tokens)).strip()


def _first_section(code: str) -> str:
    """The later ones are for negative numbers, zero and text."""
    return str(_SECTION.findall(code)[0])


def _literal(token: str) -> str:
    if token.startswith("["):
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    return token.strip('"') if token[0] == '"' else "" if token[0] in "_*" else token[-1]


def _digits(size: Decimal, pattern: str) -> str:
    places = pattern.rstrip(",")
    size /= 1000 ** (len(pattern) - len(places))  # each comma at the end stands for thousands
    whole_places, _, decimal_places = places.partition(".")
    rounded = _ROUNDING.quantize(size, Decimal(10) ** -len(decimal_places))
    whole, _, decimals = format(rounded, ",f" if "," in whole_places else "f").partition(".")
    decimals = decimals.rstrip("0").ljust(decimal_places.count("0"), "0")
    return whole.zfill(whole_places.count("0")) + "." * bool(decimals) + decimals


def _fraction(size: Decimal, code: str) -> str:
    above, _, below = _first_section(code).partition("/")
    if fixed := re.match(r"[1-9]\d*", below):
        denominator = int(fixed[0])
    else:
        denominator = Fraction(size).limit_denominator(10 ** max(1, below.count("?")) - 1).denominator
    numerator = round(size * denominator)
    whole, rest = divmod(numerator, denominator) if " " in above else (0, numerator)
    return f"{whole or ''} {rest}/{denominator}".strip() if rest else str(whole)
