"""Carry an allowed connection or request from a step to its host, perhaps by way of the user's proxy."""

import asyncio
import base64
from collections.abc import Coroutine
from typing import Any
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

import h11

from agentteam.execution.network.http import READ_BYTES, Connection

Headers = list[tuple[bytes, bytes]]

TIMEOUT_SECONDS = 30  # for a request's headers, and for a connection
_HOP_BY_HOP = (b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"upgrade")
_CLOSE = (b"Connection", b"close")
_BROKEN = (OSError, EOFError, h11.RemoteProtocolError)


class ProxyError(Exception):
    """The proxy answers in the host's place. Closing without a word makes some clients retry for ever."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status, self.line = status, f"agentteam sandbox: {reason}\n".encode(errors="replace")


async def splice(step: Connection, host: Connection) -> None:
    """Copy bytes both ways, unread."""
    await _until_answered(_copy(step, host), _copy(host, step))


async def tunnel(proxy: SplitResult | None, authority: str, step: Connection, host: Connection) -> None:
    if proxy:
        headers = [(b"Host", authority.encode()), *_credentials(proxy)]
        await host.send(h11.Request(method="CONNECT", target=authority, headers=headers), h11.EndOfMessage())
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                status = str((await _response(host)).status_code)
        except _BROKEN:
            status = "nothing"
        if status != "200":
            raise ProxyError(502, f"your proxy answered {status} for {authority}.")
    step.writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
    await splice(step, host)


async def forward(
    proxy: SplitResult | None, authority: str, request: h11.Request, step: Connection, host: Connection
) -> None:
    """One request only. A second one on this connection could name another host to the user's proxy."""
    url, name = urlsplit(request.target.decode()), authority.removesuffix(":80")
    target = (f"http://{name}" if proxy else "") + (url.path or "/") + (f"?{url.query}" if url.query else "")
    headers = [(b"Host", name.encode()), *_without(request, b"host", *_HOP_BY_HOP), _CLOSE, *_credentials(proxy)]
    await host.send(h11.Request(method=request.method, target=target, headers=headers))
    await _until_answered(host.send_body(step.body()), _forward_response(host, step))


async def refuse(step: Connection, error: ProxyError) -> None:
    """Answer with the error, and read the rest of the request: closing on unread bytes would reset the answer away."""
    await step.respond(error.status, error.line)
    step.writer.write_eof()
    async with asyncio.timeout(5):
        while await step.reader.read(READ_BYTES):
            pass


def _credentials(proxy: SplitResult | None) -> Headers:
    if not proxy or proxy.username is None:
        return []
    secret = unquote_to_bytes(f"{proxy.username}:{proxy.password or ''}")
    return [(b"Proxy-Authorization", b"Basic " + base64.b64encode(secret))]


def _without(message: h11.Request | h11.Response, *names: bytes) -> Headers:
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in names]


async def _response(host: Connection, interim_to: Connection | None = None) -> h11.Response:
    """The head of the final response. Those before it, such as `100 Continue`, are passed on or dropped."""
    while not isinstance(event := await host.receive(), h11.Response):
        if interim_to and interim_to.http.their_http_version != b"1.0":
            await interim_to.send(event)
    return event


async def _forward_response(host: Connection, step: Connection) -> None:
    try:
        response = await _response(host, interim_to=step)
    except _BROKEN:
        raise ProxyError(502, "the host gave no answer.") from None
    headers = [*_without(response, *_HOP_BY_HOP), _CLOSE]
    await step.send(h11.Response(status_code=response.status_code, reason=response.reason, headers=headers))
    try:
        await step.send_body(host.body())
    except h11.RemoteProtocolError:
        raise EOFError from None  # too late for an error page: the step sees a response that was cut off


async def _copy(source: Connection, target: Connection) -> None:
    try:
        target.writer.write(source.http.trailing_data[0])  # what came along with the head
        while piece := await source.reader.read(READ_BYTES):
            target.writer.write(piece)
            await target.writer.drain()
    finally:
        if target.writer.can_write_eof() and not target.writer.is_closing():
            target.writer.write_eof()


async def _until_answered(outward: Coroutine[Any, Any, None], inward: Coroutine[Any, Any, None]) -> None:
    sending = asyncio.create_task(outward)
    try:
        await inward
    finally:
        sending.cancel()
        await asyncio.gather(sending, return_exceptions=True)
