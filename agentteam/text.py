"""Text from files as people save them, and text that is safe to show."""

import codecs
import re
import zlib
from pathlib import Path

from agentteam.errors import UsageError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def guess_encoding(data: bytes) -> str:
    """By its mark, else by the zero bytes of UTF-16, else UTF-8 if it is valid, else Windows-1252."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    head = data[:4096]
    if head.count(0) * 4 > len(head):
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(data)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def decode(data: bytes) -> str:
    """The text of a file, with plain line ends. Raises UnicodeDecodeError if it is no text."""
    return data.decode(guess_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, limit: int) -> str:
    """A user's text file of at most `limit` bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise UsageError(f"{path} is larger than the limit of {limit:,} bytes. Use a smaller file.")
        return decode(data)
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not a text file. Save it as UTF-8.") from None


def well_formed(text: str) -> str:
    """JSON and argv can carry half a surrogate pair, which no file or database accepts."""
    return text.encode("utf-8", "replace").decode()


def printable(text: str) -> str:
    """Spell out control characters, so that no terminal acts on them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int = 200) -> str:
    flat = printable(" ".join(text[: width * 20].split()))
    return flat if len(flat) <= width else flat[: width - 1] + "…"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def dollars(known: float, *, complete: bool = True) -> str:
    """An unknown cost is never shown as 0."""
    amount = f"${known:,.4f}" if 0 < known < 0.1 else f"${known:,.2f}"
    return amount if complete else f"{amount} + unknown" if known else "unknown"


def slug(name: str) -> str:
    """A name that is safe as one part of a path. Different names stay different."""
    safe = re.sub(r"[^\w.-]+|^\.+", "_", name)[:60] or "_"
    return safe if safe == name else f"{safe}-{zlib.crc32(name.encode(errors='replace')):08x}"
