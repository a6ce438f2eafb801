"""Decoding text files in any common encoding, and formatting text so that it is safe to show."""

import re
import zlib
from pathlib import Path

from agentteam.core.errors import UsageError

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Other Latin code pages are left out, because Western text with few accents would be mistaken for them.
_CODE_PAGES = ("cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "cp949", "gb18030", "big5")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def guess_encoding(data: bytes) -> str:
    """Name the encoding of `data`, which is a form of Unicode or one of the common code pages."""
    import chardet

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=(*_UNICODE, *_CODE_PAGES))
    return found["encoding"] or "utf-8"  # chardet names no encoding for text with a terminal's colour codes


def decode(data: bytes) -> str:
    """Decode a file and normalise its line ends. Raises UnicodeDecodeError if it isn't text."""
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
    """Replace lone surrogates. JSON and command lines can carry them, but files and databases refuse them."""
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


def dollars(known: float, *, complete: bool = True, estimated: float = 0) -> str:
    """Format a cost. An unknown cost is never shown as 0, and a partly estimated one is marked "about"."""
    amount = f"${known:,.4f}" if 0 < known < 0.09995 else f"${known:,.2f}"
    amount = f"about {amount}" if estimated else amount
    return amount if complete else f"{amount} + unknown" if known else "unknown"


def slug(name: str) -> str:
    """A name that is safe as one part of a path. Different names stay different."""
    safe = re.sub(r"[^\w.-]+|^\.+", "_", name)[:60] or "_"
    return safe if safe == name else f"{safe}-{zlib.crc32(name.encode(errors='replace')):08x}"
