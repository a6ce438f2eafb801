"""One step's network: where its proxy listens, and what the step is told about it."""

import socket
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from agentteam.core.model import Access
from agentteam.execution.backends.base import Endpoint, Sandbox
from agentteam.execution.network import hosts
from agentteam.inputs.installation import python_access

if TYPE_CHECKING:
    from agentteam.execution.network.proxy import EgressProxy

Service = Callable[[bytes], Awaitable[bytes]]  # answers what a step posts to $AGENTTEAM_SERVICE

PRIVATE_PORTS = range(61_080, 65_536)  # above those that Linux hands out, and that a step's servers like
FIRST_UNPRIVILEGED = 1024


class Network:
    """Loopback hosts are reached directly, as programs expect. All others are reached by proxy."""

    def __init__(
        self,
        sandbox: Sandbox,
        closed: bool,
        allowed: Iterable[str],
        environ: Mapping[str, str],
        service: Service | None,
    ) -> None:
        closed = closed and sandbox.confines
        granted = hosts.endpoints(allowed) if closed else ()
        self.endpoints: tuple[Endpoint, ...] | None = () if closed else None
        self.access = Access() if closed else Access(hosts.own_proxies(environ)) | hosts.certificates(environ)
        self.service_url: str | None = None
        self.proxy: EgressProxy | None = None
        if not (granted or service):
            return
        from agentteam.execution.network import proxy  # with h11, which a step without a network doesn't need

        self.proxy = proxy.EgressProxy(granted, environ, service)
        private = closed and sandbox.namespaces
        local = {(address, port): (host, port) for host, port in granted if (address := hosts.local_address(host))}
        # In a private network the step can't listen on a low port, so that goes by proxy too.
        self._direct = {key: to for key, to in local.items() if not private or key[1] >= FIRST_UNPRIVILEGED}
        if private:
            port = next(port for port in PRIVATE_PORTS if ("127.0.0.1", port) not in local)
            self.access |= python_access()
        else:
            listener = socket.create_server(("127.0.0.1", 0), backlog=128)
            port = listener.getsockname()[1]
            self.proxy.serve(listener)
            self._direct |= {("::1", to[1]): to for to in local.values() if to[0] == "localhost"}
        url = f"http://127.0.0.1:{port}"
        if service:
            self.service_url = url + self.proxy.service_path
        if closed:
            self.endpoints = (("127.0.0.1", port), *self._direct)
            proxies = {"http_proxy": url, "https_proxy": url}
            if local.keys() <= self._direct.keys():
                proxies["no_proxy"] = ",".join([hosts.LOOPBACK_NAMES, *(host for host, _ in local.values())])
            self.access |= Access(hosts.both_cases(proxies)) | hosts.certificates(environ)

    def adopt(self, listener: socket.socket) -> None:
        """Serve a socket that listens on one of `endpoints` inside a private network."""
        assert self.proxy
        self.proxy.serve(listener, self._direct.get(listener.getsockname()[:2]))
