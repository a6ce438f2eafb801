"""The HTTP proxy that is a step's only way to the network. It runs outside the sandbox, and each step has its own."""

import asyncio
import base64
import contextlib
import os
import re
import socket
from collections.abc import AsyncIterator, Coroutine, Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit

import h11

from agentteam.execution import limits
from agentteam.execution.backends import Endpoint
from agentteam.execution.network import hosts
from agentteam.execution.network.hosts import Service

READ_BYTES = 65_536
TIMEOUT_SECONDS = 30  # for a request's headers, and for a connection
MAX_REFUSED = 50  # hosts that are remembered
MAX_CONNECTIONS = 256  # per port; further ones wait, so this must be more than a pool of idle connections holds
MAX_SERVICE_BYTES = 64 * 2**20
_HOP_BY_HOP = (b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"upgrade")
_CLOSE = (b"Connection", b"close")
_BROKEN = (OSError, EOFError, h11.RemoteProtocolError)

Headers = list[tuple[bytes, bytes]]


class Connection:
    """One end of an HTTP/1.1 connection. `role` is `h11.SERVER` towards a step, and `h11.CLIENT` towards a host."""

    def __init__(
        self, role: type[h11.CLIENT | h11.SERVER], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.http = h11.Connection(role, max_incomplete_event_size=READ_BYTES)
        self.reader, self.writer = reader, writer

    async def __aenter__(self) -> "Connection":
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self.writer.transport.abort()
            return
        try:
            self.writer.close()
            await self.writer.wait_closed()  # sends what is still buffered
        except BaseException:
            self.writer.transport.abort()
            raise

    async def receive(self) -> h11.Event:
        """Raises h11.RemoteProtocolError for what is not HTTP, and EOFError if no further message comes."""
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self.reader.read(READ_BYTES))
        if not isinstance(event, h11.Event) or isinstance(event, h11.ConnectionClosed):
            raise EOFError
        return event

    async def body(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self.receive(), h11.Data):
            yield event.data

    async def send(self, *events: h11.Event) -> None:
        self.writer.write(b"".join(self.http.send(event) or b"" for event in events))
        await self.writer.drain()

    async def send_body(self, pieces: AsyncIterator[bytes]) -> None:
        async for piece in pieces:
            await self.send(h11.Data(piece))
        await self.send(h11.EndOfMessage())

    async def respond(self, status: int, body: bytes) -> None:
        """Give a whole response, the last on this connection, whatever state the request has left it in."""
        self.http = h11.Connection(h11.SERVER)
        headers = [("Content-Length", str(len(body))), ("Connection", "close")]
        head = h11.Response(status_code=status, reason=HTTPStatus(status).phrase, headers=headers)
        await self.send(head, h11.Data(body), h11.EndOfMessage())


def _header(message: h11.Request, name: bytes) -> bytes | None:
    return dict(message.headers).get(name)


class ProxyError(Exception):
    """An error that the proxy sends as its response. If it just closed the connection, some clients would retry."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status, self.line = status, f"agentteam sandbox: {reason}\n".encode(errors="replace")


async def _splice(step: Connection, host: Connection) -> None:
    """Copy bytes both ways, unread."""
    await _until_answered(_copy(step, host), _copy(host, step))


async def _tunnel(proxy: SplitResult | None, authority: str, step: Connection, host: Connection) -> None:
    """Answer a CONNECT. If the user has a proxy, `host` is the connection to that."""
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
    await _splice(step, host)


async def _forward(
    proxy: SplitResult | None, authority: str, request: h11.Request, step: Connection, host: Connection
) -> None:
    """Pass on one plain HTTP request. A second one on this connection could name another host to the user's proxy."""
    url, name = urlsplit(request.target.decode()), authority.removesuffix(":80")
    target = (f"http://{name}" if proxy else "") + (url.path or "/") + (f"?{url.query}" if url.query else "")
    headers = [(b"Host", name.encode()), *_without(request, b"host", *_HOP_BY_HOP), _CLOSE, *_credentials(proxy)]
    await host.send(h11.Request(method=request.method, target=target, headers=headers))
    await _until_answered(host.send_body(step.body()), _forward_response(host, step))


async def _refuse(step: Connection, error: ProxyError) -> None:
    """Answer with the error, and read the rest of the request: if any is unread, closing loses the answer."""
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
    """Carry data in both directions until the host has finished, even if the step is still sending."""
    sending = asyncio.create_task(outward)
    try:
        await inward
    finally:
        sending.cancel()
        await asyncio.gather(sending, return_exceptions=True)


class EgressProxy:
    """Lets a step reach the `allowed` hosts and its `service`, and notes the hosts that it refused."""

    def __init__(
        self, allowed: tuple[Endpoint, ...], environ: Mapping[str, str], service: Service | None = None
    ) -> None:
        self.refused: list[str] = []
        self.last_error = b""  # the latest reason why an allowed host couldn't be reached
        self.service_path = f"/{os.urandom(16).hex()}"
        self.failure: BaseException | None = None  # the first exception that wasn't a network fault
        self._allowed, self._environ, self._service = allowed, environ, service
        self._serving = asyncio.Lock()  # one body in memory at a time
        self._tasks: set[asyncio.Task[None]] = set()

    def serve(self, listener: socket.socket, forward_to: Endpoint | None = None) -> None:
        """Serve as a proxy on `listener`, or pass its connections to `forward_to`. The listener is closed later."""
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
        slots = asyncio.Semaphore(MAX_CONNECTIONS)
        while await slots.acquire():
            await _readable(listener.fileno())
            await limits.wait_for_room(0.05)
            try:
                client, _ = listener.accept()
            except OSError:
                slots.release()
                await asyncio.sleep(0.01)
            else:
                self._start(self._handle(client, forward_to), client).add_done_callback(lambda _: slots.release())

    async def _handle(self, client: socket.socket, forward_to: Endpoint | None) -> None:
        with contextlib.suppress(OSError, EOFError):
            async with Connection(h11.SERVER, *await asyncio.open_connection(sock=client)) as step:
                if forward_to and not hosts.allows(self._allowed, *forward_to):
                    self._note_refusal(f"localhost:{forward_to[1]}")
                    return
                if forward_to:
                    async with Connection(h11.CLIENT, *await asyncio.open_connection(*forward_to)) as host:
                        await _splice(step, host)
                    return
                try:
                    await self._request(step)
                except h11.ProtocolError:
                    await _refuse(step, ProxyError(403, "refused, because this is not valid HTTP."))
                except ValueError as error:
                    await _refuse(step, ProxyError(403, f"refused, because {error}."))
                except ProxyError as error:
                    self.last_error = error.line if error.status == 502 else self.last_error
                    await _refuse(step, error)

    def _note_refusal(self, name: str) -> None:
        if name not in self.refused and len(self.refused) < MAX_REFUSED:
            self.refused.append(name)

    async def _request(self, step: Connection) -> None:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            request = await step.receive()
        assert isinstance(request, h11.Request)
        if _header(request, b"content-length") and _header(request, b"transfer-encoding"):
            raise ValueError("the length of the body is unclear")  # the next server might go by the other one
        if self._service and request.method == b"POST" and request.target.endswith(self.service_path.encode()):
            await self._call(self._service, request, step)
        else:
            await self._proxy(request, step)

    async def _proxy(self, request: h11.Request, step: Connection) -> None:
        method, target = request.method.decode(), request.target.decode()
        url = urlsplit(f"https://{target}" if method == "CONNECT" else target)
        host = (url.hostname or "").rstrip(".")
        if not re.fullmatch(r"[a-z0-9_.:-]{1,253}", host) or (method != "CONNECT" and url.scheme != "http"):
            raise ValueError("only CONNECT and http:// addresses pass")
        port = url.port or (443 if method == "CONNECT" else 80)
        authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        if not hosts.allows(self._allowed, host, port):
            name = authority.removesuffix(":443").removesuffix(":80")
            self._note_refusal(name)
            raise ProxyError(403, f"{name} is not among this step's hosts.")
        try:
            proxy = hosts.upstream(self._environ, url.scheme, host, port)
        except ValueError:  # the exception's text could quote the password
            raise ProxyError(502, hosts.BAD_PROXY) from None
        async with await self._connect(proxy, host, port) as upstream:
            if method == "CONNECT":
                await _tunnel(proxy, authority, step, upstream)
            else:
                await _forward(proxy, authority, request, step, upstream)

    async def _connect(self, proxy: SplitResult | None, host: str, port: int) -> Connection:
        tls = None
        if proxy:
            host, port = proxy.hostname or "", proxy.port or (443 if proxy.scheme == "https" else 80)
        try:
            if proxy and proxy.scheme == "https":
                tls = hosts.trust(self._environ)
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return Connection(h11.CLIENT, *await asyncio.open_connection(host, port, ssl=tls))
        except OSError as error:
            raise ProxyError(502, f"can't reach {host}:{port}: {str(error) or 'no answer'}") from None

    async def _call(self, service: Service, request: h11.Request, step: Connection) -> None:
        """Give the request's body to the step's service, and respond with what that returns."""
        too_large = ProxyError(413, f"the limit is {MAX_SERVICE_BYTES // 2**20} MB.")
        if int(_header(request, b"content-length") or 0) > MAX_SERVICE_BYTES:
            raise too_large
        if step.http.they_are_waiting_for_100_continue:
            await step.send(h11.InformationalResponse(status_code=100, reason="Continue", headers=[]))
        async with self._serving:
            body = bytearray()
            async for piece in step.body():
                body += piece
                if len(body) > MAX_SERVICE_BYTES:
                    raise too_large
            try:
                answer = await service(bytes(body))
            except Exception as error:
                self.failure = self.failure or error
                raise ProxyError(500, "the service failed.") from None
            await step.respond(200, answer)


async def _readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
