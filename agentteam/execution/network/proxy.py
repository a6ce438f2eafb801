"""The proxy: a step's only way out. It runs outside the sandbox, and each step has its own."""

import asyncio
import contextlib
import os
import re
import socket
from collections.abc import Coroutine, Mapping
from typing import Any
from urllib.parse import SplitResult, urlsplit

import h11

from agentteam.execution import descriptors
from agentteam.execution.backends.base import Endpoint
from agentteam.execution.network import hosts, relay
from agentteam.execution.network.http import Connection, header
from agentteam.execution.network.network import Service
from agentteam.execution.network.relay import TIMEOUT_SECONDS, ProxyError

MAX_REFUSED = 50
MAX_CONNECTIONS = 64  # per port; further ones wait
MAX_SERVICE_BYTES = 64 * 2**20


class EgressProxy:
    """Lets a step reach the `allowed` hosts and its `service`, and notes the hosts that it refused."""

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
        slots = asyncio.Semaphore(MAX_CONNECTIONS)
        while await slots.acquire():
            await descriptors.readable(listener.fileno())
            await descriptors.wait_for_room(0.05)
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
                if forward_to:
                    async with Connection(h11.CLIENT, *await asyncio.open_connection(*forward_to)) as host:
                        await relay.splice(step, host)
                    return
                try:
                    await self._request(step)
                except h11.ProtocolError:
                    await relay.refuse(step, ProxyError(403, "refused, because this is not valid HTTP."))
                except ValueError as error:
                    await relay.refuse(step, ProxyError(403, f"refused, because {error}."))
                except ProxyError as error:
                    self.last_error = error.line if error.status == 502 else self.last_error
                    await relay.refuse(step, error)

    async def _request(self, step: Connection) -> None:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            request = await step.receive()
        assert isinstance(request, h11.Request)
        if header(request, b"content-length") and header(request, b"transfer-encoding"):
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
            if name not in self.refused and len(self.refused) < MAX_REFUSED:
                self.refused.append(name)
            raise ProxyError(403, f"{name} is not among this step's hosts.")
        try:
            proxy = hosts.upstream(self._environ, url.scheme, host, port)
        except ValueError:  # its text could quote the password
            raise ProxyError(502, hosts.BAD_PROXY) from None
        async with await self._connect(proxy, host, port) as upstream:
            if method == "CONNECT":
                await relay.tunnel(proxy, authority, step, upstream)
            else:
                await relay.forward(proxy, authority, request, step, upstream)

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
        too_large = ProxyError(413, f"the limit is {MAX_SERVICE_BYTES // 2**20} MB.")
        if int(header(request, b"content-length") or 0) > MAX_SERVICE_BYTES:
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
