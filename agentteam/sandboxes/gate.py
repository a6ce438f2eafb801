"""The gate: a step's only way out. It runs outside the sandbox, and each step has its own."""

import asyncio
import base64
import contextlib
import os
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from typing import Any
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

from agentteam.sandboxes import descriptors, hosts, http
from agentteam.sandboxes.backend import Endpoint

Service = Callable[[bytes], Awaitable[bytes]]
Reader, Writer = asyncio.StreamReader, asyncio.StreamWriter

MAX_REFUSED = 50
MAX_CONNECTIONS = 64  # per port; further ones wait
MAX_SERVICE_BYTES = 64 * 2**20
PATIENCE = 30  # seconds, for a request's headers and for a connection
_HOP_BY_HOP = ("connection", "keep-alive", "proxy-connection", "proxy-authorization")


class Answer(Exception):
    """The gate answers in the host's place. Closing without a word makes some clients retry for ever."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.response = http.response(status, f"agentteam sandbox: {reason}\n".encode(errors="replace"))


class Gate:
    def __init__(
        self, allowed: tuple[Endpoint, ...], environ: Mapping[str, str], service: Service | None = None
    ) -> None:
        self.refused: list[str] = []
        self.service_path = f"/{os.urandom(16).hex()}"
        self.failure: BaseException | None = None  # the first one that is no network fault
        self._allowed, self._environ, self._service = allowed, environ, service
        self._serving = asyncio.Lock()  # one body in memory at a time
        self._tasks: set[asyncio.Task[None]] = set()

    def serve(self, listener: socket.socket, forward_to: Endpoint | None = None) -> None:
        """Be a proxy on `listener`, or else pass all its connections on to one endpoint. Closes it later."""
        listener.setblocking(False)
        self._start(self._accept(listener, forward_to), listener)

    async def close(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def _start(self, work: Coroutine[Any, Any, None], owned: socket.socket) -> asyncio.Task[None]:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            owned.close()
            if not task.cancelled():
                self.failure = self.failure or task.exception()

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(done)
        return task

    async def _accept(self, listener: socket.socket, forward_to: Endpoint | None) -> None:
        places = asyncio.Semaphore(MAX_CONNECTIONS)
        while await places.acquire():
            await descriptors.readable(listener.fileno())
            await descriptors.wait_for_room(0.05)
            try:
                client, _ = listener.accept()
            except OSError:
                places.release()
                await asyncio.sleep(0.01)
            else:
                self._start(self._talk(client, forward_to), client).add_done_callback(lambda _: places.release())

    async def _talk(self, client: socket.socket, forward_to: Endpoint | None) -> None:
        with contextlib.suppress(OSError, EOFError):
            async with _closing(await asyncio.open_connection(sock=client)) as (reader, writer):
                if forward_to:
                    async with _closing(await asyncio.open_connection(*forward_to)) as far:
                        return await _splice(reader, writer, *far)
                try:
                    await self._request(reader, writer)
                except ValueError as error:
                    await _turn_away(reader, writer, Answer(403, f"refused, because {error}."))
                except Answer as answer:
                    await _turn_away(reader, writer, answer)

    async def _request(self, reader: Reader, writer: Writer) -> None:
        async with asyncio.timeout(PATIENCE):
            request = await http.read_head(reader)
        method, target = request.words[:2]
        if self._service and method == "POST" and target.endswith(self.service_path):
            return await self._call(self._service, request, reader, writer)
        url = urlsplit(f"https://{target}" if method == "CONNECT" else target)
        host = (url.hostname or "").rstrip(".")
        if not re.fullmatch(r"[a-z0-9_.:-]{1,253}", host) or (method != "CONNECT" and url.scheme != "http"):
            raise ValueError("only CONNECT and http:// addresses pass")
        port = url.port or (443 if method == "CONNECT" else 80)
        authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        if not hosts.allows(self._allowed, host, port):
            name = authority.removesuffix(":443").removesuffix(":80")
            if name not in self.refused and len(self.refused) < MAX_REFUSED:
                self.refused.append(name)
            raise Answer(403, f"{name} is not among this step's hosts.")
        proxy = hosts.upstream(self._environ, url.scheme, host, port)
        async with _closing(await self._connect(proxy, host, port)) as far:
            if method == "CONNECT":
                if proxy:
                    await _tunnel(proxy, authority, *far)
                writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
                return await _splice(reader, writer, *far)
            name = authority.removesuffix(":80")
            path = (url.path or "/") + (f"?{url.query}" if url.query else "")
            headers = [("Host", name), *request.without("host", *_HOP_BY_HOP), ("Connection", "close")]
            size = http.length(request)
            first = f"{method} {f'http://{name}' if proxy else ''}{path} {request.words[-1]}"
            far[1].write(http.head(first, headers + _credentials(proxy)))
            await _until_answered(_send_body(reader, far[1], size), _send_response(far[0], writer))

    async def _connect(self, proxy: SplitResult | None, host: str, port: int) -> tuple[Reader, Writer]:
        tls = None
        if proxy:
            if proxy.scheme not in ("http", "https") or not proxy.hostname:
                raise Answer(502, "your proxy must be an http:// or https:// one.")
            host, port = proxy.hostname, proxy.port or (443 if proxy.scheme == "https" else 80)
        try:
            if proxy and proxy.scheme == "https":
                tls = hosts.trust(self._environ)
            async with asyncio.timeout(PATIENCE):
                return await asyncio.open_connection(host, port, ssl=tls)
        except OSError as error:
            raise Answer(502, f"can't reach {host}:{port}: {str(error) or 'no answer'}") from None

    async def _call(self, service: Service, request: http.Head, reader: Reader, writer: Writer) -> None:
        size, body = http.length(request), bytearray()
        too_large = Answer(413, f"the limit is {MAX_SERVICE_BYTES // 2**20} MB.")
        if (size or 0) > MAX_SERVICE_BYTES:
            raise too_large
        if request.get("expect").lower() == "100-continue":
            writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        async with self._serving:
            async for piece in http.body(reader, size):
                body += piece
                if len(body) > MAX_SERVICE_BYTES:
                    raise too_large
            try:
                writer.write(http.response(200, await service(bytes(body))))
            except Exception as error:
                self.failure = self.failure or error
                raise Answer(500, "the service failed.") from None
            await writer.drain()


@contextlib.asynccontextmanager
async def _closing(pair: tuple[Reader, Writer]) -> AsyncIterator[tuple[Reader, Writer]]:
    writer = pair[1]
    try:
        yield pair
        writer.close()
        await writer.wait_closed()  # sends what is still buffered
    except BaseException:
        writer.transport.abort()
        raise


def _credentials(proxy: SplitResult | None) -> list[tuple[str, str]]:
    if not proxy or proxy.username is None:
        return []
    secret = unquote_to_bytes(f"{proxy.username}:{proxy.password or ''}")
    return [("Proxy-Authorization", f"Basic {base64.b64encode(secret).decode()}")]


async def _tunnel(proxy: SplitResult, authority: str, reader: Reader, writer: Writer) -> None:
    writer.write(http.head(f"CONNECT {authority} HTTP/1.1", [("Host", authority), *_credentials(proxy)]))
    try:
        async with asyncio.timeout(PATIENCE):
            status = (await http.read_head(reader)).words[1]
    except (OSError, EOFError, ValueError):
        status = "nothing"
    if status != "200":
        raise Answer(502, f"your proxy answered {status} for {authority}.")


async def _turn_away(reader: Reader, writer: Writer, answer: Answer) -> None:
    """Take in the rest of the request as well: closing on unread bytes would reset the answer away."""
    writer.write(answer.response)
    writer.write_eof()
    async with asyncio.timeout(5):
        while await reader.read(http.PIECE):
            pass


async def _send_body(reader: Reader, writer: Writer, size: int | None) -> None:
    """One request only. A second one on this connection could name another host to the user's proxy."""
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
        raise Answer(502, "the host gave no answer.") from None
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


async def _splice(reader: Reader, writer: Writer, far_reader: Reader, far_writer: Writer) -> None:
    await _until_answered(_copy(reader, far_writer), _copy(far_reader, writer))


async def _until_answered(outward: Coroutine[Any, Any, None], inward: Coroutine[Any, Any, None]) -> None:
    sending = asyncio.create_task(outward)
    try:
        await inward
    finally:
        sending.cancel()
        await asyncio.gather(sending, return_exceptions=True)
