"""Open a text file of any size in the encoding that it was saved in."""

import codecs
import re
from collections.abc import Iterator
from typing import TextIO

from agentteam.experiments.datasets.records import DatasetFile
from agentteam.text import guess_encoding

_CHUNK = 1 << 20
_FIX = 'Save it as UTF-8 (in Excel, "CSV UTF-8").'
_BINARY = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1", b"%PDF", b"\x89PNG", b"\xff\xd8\xff")
# Windows-1252 decodes nearly any bytes. These patterns are how other encodings look when it does.
_NOT_WESTERN = re.compile(
    rb"[\xa1-\xff]{4}|(?:[\x82\x83\x88-\x8f].){3}|[\x81\x8d\x8f\x90\x9d]"
    rb"|[a-z][\x83\x87-\x8c\x8e\x9f\xb9\xbf][a-z]|[a-z]{2}\xb3[a-z]"
    rb"|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]"
)


def open_text(file: DatasetFile) -> TextIO:
    """Line ends of every kind are read as plain ones."""
    return file.path.open(encoding=_encoding(file))


def _encoding(file: DatasetFile) -> str:
    head = next(_chunks(file), b"")
    if head.startswith(_BINARY):
        raise file.error(1, f"this is not a text file, whatever its name says. {_FIX}")
    if head.startswith(b"version https://git-lfs"):
        raise file.error(1, "this is a Git LFS pointer, not the data. Run `git lfs pull`.")
    encoding = guess_encoding(head)
    if encoding != "cp1252":
        line = _first_bad_line(file, encoding)
        if line is None:
            return encoding
        if encoding != "utf-8":
            raise file.error(line, f"this line is not in the file's encoding. {_FIX}")
    line = 1
    for chunk in _chunks(file):
        if odd := _NOT_WESTERN.search(chunk):
            line += chunk.count(b"\n", 0, odd.start())
            raise file.error(line, f"the encoding is neither plain UTF-8 nor Western European. {_FIX}")
        line += chunk.count(b"\n")
    return "cp1252"


def _first_bad_line(file: DatasetFile, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for chunk in _chunks(file):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object.count(b"\n", 0, error.start)
    return None


def _chunks(file: DatasetFile) -> Iterator[bytes]:
    with file.path.open("rb") as stream:
        while chunk := stream.read(_CHUNK):
            yield chunk
