"""Carry an allowed connection or request from a step to its host, perhaps by way of the user's proxy."""

import asyncio
import base64
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

from agentteam.sandboxes import http

Reader = asyncio.StreamReader
Writer = asyncio.StreamWriter
Connection = tuple[Reader, Writer]

TIMEOUT_SECONDS = 30  # seconds, for a request's headers and for a connection
_HOP_BY_HOP = ("connection", "keep-alive", "proxy-connection", "proxy-authorization")


class ProxyError(Exception):
    """The proxy answers in the host's place. Closing without a word makes some clients retry for ever."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status, self.line = status, f"agentteam sandbox: {reason}\n".encode(errors="replace")


@contextlib.asynccontextmanager
async def closing(connection: Connection) -> AsyncIterator[Connection]:
    writer = connection[1]
    try:
        yield connection
        writer.close()
        await writer.wait_closed()  # sends what is still buffered
    except BaseException:
        writer.transport.abort()
        raise


async def splice(near: Connection, far: Connection) -> None:
    await _until_answered(_copy(near[0], far[1]), _copy(far[0], near[1]))


async def tunnel(proxy: SplitResult | None, authority: str, near: Connection, far: Connection) -> None:
    if proxy:
        far[1].write(http.head(f"CONNECT {authority} HTTP/1.1", [("Host", authority), *_credentials(proxy)]))
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                status = (await http.read_head(far[0])).words[1]
        except (OSError, EOFError, ValueError):
            status = "nothing"
        if status != "200":
            raise ProxyError(502, f"your proxy answered {status} for {authority}.")
    near[1].write(b"HTTP/1.1 200 Connection established\r\n\r\n")
    await splice(near, far)


async def forward(
    proxy: SplitResult | None, authority: str, request: http.Head, near: Connection, far: Connection
) -> None:
    """One request only. A second one on this connection could name another host to the user's proxy."""
    size, url, host = http.length(request), urlsplit(request.words[1]), authority.removesuffix(":80")
    target = (f"http://{host}" if proxy else "") + (url.path or "/") + (f"?{url.query}" if url.query else "")
    headers = [("Host", host), *request.without("host", *_HOP_BY_HOP), ("Connection", "close")]
    version = "HTTP/1.0" if request.words[-1] == "HTTP/1.0" else "HTTP/1.1"
    far[1].write(http.head(f"{request.words[0]} {target} {version}", headers + _credentials(proxy)))
    await _until_answered(_send_body(near[0], far[1], size), _send_response(far[0], near[1]))


async def turn_away(reader: Reader, writer: Writer, answer: ProxyError) -> None:
    """Take in the rest of the request as well: closing on unread bytes would reset the answer away."""
    writer.write(http.response(answer.status, answer.line))
    writer.write_eof()
    async with asyncio.timeout(5):
        while await reader.read(http.PIECE):
            pass


def _credentials(proxy: SplitResult | None) -> list[tuple[str, str]]:
    if not proxy or proxy.username is None:
        return []
    secret = unquote_to_bytes(f"{proxy.username}:{proxy.password or ''}")
    return [("Proxy-Authorization", f"Basic {base64.b64encode(secret).decode()}")]


async def _send_body(reader: Reader, writer: Writer, size: int | None) -> None:
    async for piece in http.body(reader, size):
        writer.write(piece if size else b"%x\r\n%b\r\n" % (len(piece), piece))
        await writer.drain()
    if size is None:
        writer.write(b"0\r\n\r\n")


async def _send_response(reader: Reader, writer: Writer) -> None:
    try:
        while (response := await http.read_head(reader)).words[1].startswith("1"):
            writer.write(http.head(" ".join(response.words), response.headers))
            await writer.drain()
    except (OSError, EOFError, ValueError):
        raise ProxyError(502, "the host gave no answer.") from None
    writer.write(http.head(" ".join(response.words), [*response.without(*_HOP_BY_HOP), ("Connection", "close")]))
    await _copy(reader, writer)


async def _copy(reader: Reader, writer: Writer) -> None:
    try:
        while piece := await reader.read(http.PIECE):
            writer.write(piece)
            await writer.drain()
    finally:
        if writer.can_write_eof() and not writer.is_closing():
            writer.write_eof()


async def _until_answered(outward: Coroutine[Any, Any, None], inward: Coroutine[Any, Any, None]) -> None:
    sending = asyncio.create_task(outward)
    try:
        await inward
    finally:
        sending.cancel()
        await asyncio.gather(sending, return_exceptions=True)
