"""The proxy: a step's only way out. It runs outside the sandbox, and each step has its own."""

import asyncio
import contextlib
import os
import re
import socket
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any
from urllib.parse import SplitResult, urlsplit

from agentteam.sandboxes import descriptors, hosts, http, relay
from agentteam.sandboxes.backend import Endpoint
from agentteam.sandboxes.relay import TIMEOUT_SECONDS, ProxyError, Reader, Writer

Service = Callable[[bytes], Awaitable[bytes]]

MAX_REFUSED = 50
MAX_CONNECTIONS = 64  # per port; further ones wait
MAX_SERVICE_BYTES = 64 * 2**20


class EgressProxy:
    def __init__(
        self, allowed: tuple[Endpoint, ...], environ: Mapping[str, str], service: Service | None = None
    ) -> None:
        self.refused: list[str] = []
        self.last_error = b""  # why an allowed host could last not be reached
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
            async with relay.closing(await asyncio.open_connection(sock=client)) as (reader, writer):
                if forward_to:
                    async with relay.closing(await asyncio.open_connection(*forward_to)) as far:
                        await relay.splice((reader, writer), far)
                    return
                try:
                    await self._request(reader, writer)
                except ValueError as error:
                    await relay.turn_away(reader, writer, ProxyError(403, f"refused, because {error}."))
                except ProxyError as answer:
                    self.last_error = answer.line if answer.status == 502 else self.last_error
                    await relay.turn_away(reader, writer, answer)

    async def _request(self, reader: Reader, writer: Writer) -> None:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            request = await http.read_head(reader)
        method, target = request.words[:2]
        if self._service and method == "POST" and target.endswith(self.service_path):
            await self._call(self._service, request, reader, writer)
        else:
            await self._proxy(request, reader, writer)

    async def _proxy(self, request: http.Head, reader: Reader, writer: Writer) -> None:
        method, target = request.words[:2]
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
            raise ProxyError(403, f"{name} is not among this step's hosts.")
        try:
            proxy = hosts.upstream(self._environ, url.scheme, host, port)
        except ValueError:  # its text could quote the password
            raise ProxyError(502, "your proxy setting must look like http://HOST:PORT or https://HOST:PORT.") from None
        async with relay.closing(await self._connect(proxy, host, port)) as far:
            if method == "CONNECT":
                await relay.tunnel(proxy, authority, (reader, writer), far)
            else:
                await relay.forward(proxy, authority, request, (reader, writer), far)

    async def _connect(self, proxy: SplitResult | None, host: str, port: int) -> tuple[Reader, Writer]:
        tls = None
        if proxy:
            host, port = proxy.hostname or "", proxy.port or (443 if proxy.scheme == "https" else 80)
        try:
            if proxy and proxy.scheme == "https":
                tls = hosts.trust(self._environ)
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return await asyncio.open_connection(host, port, ssl=tls)
        except OSError as error:
            raise ProxyError(502, f"can't reach {host}:{port}: {str(error) or 'no answer'}") from None

    async def _call(self, service: Service, request: http.Head, reader: Reader, writer: Writer) -> None:
        size, body = http.length(request), bytearray()
        too_large = ProxyError(413, f"the limit is {MAX_SERVICE_BYTES // 2**20} MB.")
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
                raise ProxyError(500, "the service failed.") from None
            await writer.drain()
