"""As much HTTP/1.1 as the proxy needs."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from http import HTTPStatus

PIECE = 65_536
Headers = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Head:
    words: tuple[str, ...]  # of the first line
    headers: Headers

    def get(self, name: str) -> str:
        return ",".join(value for key, value in self.headers if key.lower() == name)

    def without(self, *names: str) -> Headers:
        return tuple(header for header in self.headers if header[0].lower() not in names)


async def read_head(reader: asyncio.StreamReader) -> Head:
    """Raises ValueError for whatever the next server might read in another way."""
    try:
        first, *lines = (await reader.readuntil(b"\r\n\r\n"))[:-4].decode("latin-1").split("\r\n")
    except asyncio.LimitOverrunError:
        raise ValueError("the headers are too long") from None
    headers = [re.fullmatch(r"([!-9;-~]+):([^\r\n\0]*)", line) for line in lines]
    if not re.fullmatch(r"\S+ \S+( [^\r\n\0]*)?", first) or not all(headers):
        raise ValueError("this is not HTTP")
    return Head(tuple(first.split(" ", 2)), tuple((each[1], each[2].strip()) for each in headers if each))


def head(first: str, headers: Iterable[tuple[str, str]]) -> bytes:
    return "\r\n".join([first, *(f"{name}: {value}" for name, value in headers), "", ""]).encode("latin-1")


def response(status: int, body: bytes) -> bytes:
    headers = [("Content-Length", str(len(body))), ("Connection", "close")]
    return head(f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", headers) + body


def length(request: Head) -> int | None:
    """Of a request's body; None if it comes in chunks."""
    encoding, size = request.get("transfer-encoding").lower(), request.get("content-length")
    if encoding == "chunked" and not size:
        return None
    if encoding or not re.fullmatch(r"[0-9]{0,18}", size):
        raise ValueError("the length of the body is unclear")
    return int(size or 0)


async def body(reader: asyncio.StreamReader, size: int | None) -> AsyncIterator[bytes]:
    if size is None:
        while chunk := int((await reader.readline()).partition(b";")[0], 16):
            async for piece in body(reader, chunk):
                yield piece
            await reader.readline()
        await reader.readline()
    while size:
        piece = await reader.readexactly(min(size, PIECE))
        size -= len(piece)
        yield piece
