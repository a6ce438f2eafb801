"""One attempt's gateway. Its port and its placeholder exist only as long as the attempt."""

import asyncio
import contextlib
import functools
import hmac
import logging
import re
import secrets
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from urllib.parse import urlencode, urlsplit

import aiohttp
from aiohttp import web

from agentteam.agents.base import Environ, GatewayAddress, Route
from agentteam.agents.model_request import ModelRequest, NotGiven
from agentteam.agents.prices import PriceList, Terms, plain_name
from agentteam.agents.reader import MISSHAPEN, is_alias
from agentteam.agents.spending import OverBudget, Spending
from agentteam.core.model import Tokens
from agentteam.core.text import one_line
from agentteam.execution.network import hosts
from agentteam.inputs import mask

# MERGED: Finding the JSON records in a reply as it passes, however its bytes are divided.


LONGEST_RECORD = 64 * 2**20  # bytes; a longer one passes unread


class RecordSplitter:
    """Gives `on_record` each server-sent event's data, or else the whole body. It holds one record at most."""

    def __init__(self, on_record: Callable[[bytes], None]) -> None:
        self._on_record = on_record
        self._pending = bytearray()
        self._is_stream: bool | None = None

    def feed(self, data: bytes) -> None:
        if self._is_stream is None and (start := data.lstrip()):  # not every server labels its streams
            self._is_stream = not start.startswith(b"{")
        *lines, rest = data.split(b"\n") if self._is_stream else [data]
        for line in lines:
            self._pending += line
            self.flush()
        self._pending += rest
        if len(self._pending) > LONGEST_RECORD:
            self._pending.clear()

    def flush(self) -> None:
        record = bytes(self._pending)
        self._pending.clear()
        if not self._is_stream or record.startswith(b"data:"):
            self._on_record(record.removeprefix(b"data:"))


# MERGED: The gateway's connection to a vendor, by the user's proxy and certificate settings.


CONNECT_SECONDS = 30
SILENCE_SECONDS = 600  # a reply that isn't streamed may take this long


class Unreachable(Exception):
    """The request was never sent."""

    def __init__(self, reason: str, status: int = 502) -> None:
        super().__init__(reason)
        self.status = status


class Upstream:
    def __init__(self, root: str, environ: Environ) -> None:
        self._root, self._environ = root, environ
        self._url = urlsplit(root)
        self.host = self._url.netloc.rpartition("@")[2]
        self._session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            max_field_size=65_536,
            read_bufsize=16_384,  # what a stream may pile up, while hundreds are relayed
        )

    async def post(self, target: str, headers: Mapping[str, str], body: bytes) -> aiohttp.ClientResponse:
        """Returns with the reply's headers. Raises Unreachable, or aiohttp.ClientError once it may have been sent."""
        url, secure = self._url, self._url.scheme == "https"
        try:
            proxy = hosts.upstream(self._environ, url.scheme, url.hostname or "", url.port or (443 if secure else 80))
        except ValueError:  # its text could quote the password
            raise Unreachable(hosts.BAD_PROXY) from None
        try:
            return await self._session.post(
                self._root + target,
                data=body,
                headers=headers,
                proxy=proxy.geturl() if proxy else None,
                ssl=_trust(frozenset(self._environ.items())) if secure or proxy else True,
                allow_redirects=False,  # or the key would follow
            )
        except aiohttp.ClientHttpProxyError as error:  # its text would quote the password too
            raise Unreachable(f"your proxy answered {error.status} for {self.host}.") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, ssl.SSLError) as error:
            raise Unreachable(f"can't reach {self.host}: {error}") from None
        except ValueError:
            raise Unreachable("the key or the base_url holds what HTTP can't carry, so it is invalid.", 401) from None

    async def close(self) -> None:
        await self._session.close()


async def post_form(url: str, form: Mapping[str, str], environ: Environ) -> tuple[int, bytes]:
    """The status and the body of the reply. Raises ConnectionError."""
    upstream, headers = Upstream(url, environ), {"Content-Type": "application/x-www-form-urlencoded"}
    try:
        async with (
            asyncio.timeout(2 * CONNECT_SECONDS),
            await upstream.post("", headers, urlencode(form).encode()) as reply,
        ):
            return reply.status, await reply.read()
    except Unreachable as error:
        raise ConnectionError(str(error)) from None
    except (aiohttp.ClientError, OSError):
        raise ConnectionError(f"{upstream.host} gave no answer") from None
    finally:
        await upstream.close()


@functools.lru_cache(4)  # loading certificates is slow
def _trust(environ: frozenset[tuple[str, str]]) -> ssl.SSLContext:
    return hosts.trust(dict(environ))


# MERGED: One attempt's gateway. Its port and its placeholder exist only as long as the attempt.


LARGEST_REQUEST = 128 * 2**20  # bytes
LARGEST_ERROR = 2**20
MOST_AT_ONCE = 8  # requests of one attempt; further ones wait
# These are about one connection, or about an encoding that is undone on the way.
_NOT_PASSED_ON = frozenset(
    {
        *("connection", "keep-alive", "proxy-connection", "proxy-authorization", "te", "trailer", "upgrade", "expect"),
        *("host", "accept-encoding", "content-encoding", "content-length", "transfer-encoding"),
    }
)
# These could take the counts out of a reply, or turn a request into another than the one that was checked.
_NOT_SENT = ("x-goog-fieldmask", "x-http-method-override", "x-http-method", "x-method-override", "content-type")
_MOST_REFUSALS = 100  # that are remembered
_LOG = logging.getLogger(__name__)
_LOG.addHandler(logging.NullHandler())  # or whatever an agent sends that isn't HTTP is printed over the screen


@contextlib.asynccontextmanager
async def serve(route: Route, environ: Environ, prices: PriceList, spending: Spending) -> AsyncIterator[GatewayAddress]:
    """When the block ends, every request has been charged, those that were cut short too."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        gateway = Gateway(route, Upstream(route.api.root(route.base_url), environ), prices, spending)
        server = web.Server(gateway.handle, handler_cancellation=True, access_log=None, logger=_LOG)
        try:
            with contextlib.closing(await asyncio.get_running_loop().create_server(server, sock=listener)):
                url = f"http://127.0.0.1:{listener.getsockname()[1]}"
                yield GatewayAddress(url, gateway.placeholder, gateway.refusals)
        finally:
            for connection in server.connections:
                connection.force_close()
            await gateway.close()


class Gateway:
    def __init__(self, route: Route, upstream: Upstream, prices: PriceList, spending: Spending) -> None:
        self.placeholder = f"agentteam-placeholder-{secrets.token_hex(16)}"
        self.refusals: list[str] = []
        self._route, self._api, self._key = route, route.api, route.key.value
        self._upstream, self._prices, self._spending = upstream, prices, spending
        self._own_model = None if is_alias(route.model) else plain_name(route.model)
        self._terms: Terms = {}  # of the latest reply
        self._slots = asyncio.Semaphore(MOST_AT_ONCE)
        self._handlers: set[asyncio.Task[object]] = set()
        self._cached = 0  # tokens of the conversation that the vendor has probably cached
        self._bug: Exception | None = None

    async def close(self) -> None:
        """Raises what went wrong in a handler, such as a full disk, since a request may have gone uncharged."""
        for handler in self._handlers:
            handler.cancel()
        if self._handlers:
            await asyncio.wait(self._handlers)
        await self._upstream.close()
        if self._bug:
            raise self._bug

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        api = self._api
        shown = request.headers.get(api.key_header, "").encode(errors="replace")
        if not hmac.compare_digest(shown, f"{api.key_prefix}{self.placeholder}".encode()):
            return self._error(401, "this is not the placeholder of this attempt.")
        path = request.rel_url.raw_path_qs
        if request.method != "POST" or not re.fullmatch(f"{api.paid_paths}|{api.free_paths}", path):
            return self._refuse(f"{request.method} {path}")
        if self._bug:
            return self._error(400, "it has failed.")
        handler = asyncio.current_task()
        assert handler
        self._handlers.add(handler)
        try:
            async with self._slots:
                return await self._answer(request, path)
        except Exception as error:
            self._bug = self._bug or error
            return self._error(400, "it has failed.")
        finally:
            self._handlers.discard(handler)

    async def _answer(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        try:
            body = await request.clone(client_max_size=LARGEST_REQUEST).read()
            metered = self._api(path, body, self._prices, web=self._route.web, terms=self._terms)
            self._check_model(metered.model)
        except NotGiven as error:
            return self._refuse(str(error))
        except web.HTTPRequestEntityTooLarge:
            return self._error(413, f"a request may be at most {LARGEST_REQUEST // 2**20} MB.")
        except (*MISSHAPEN, web.RequestPayloadError, aiohttp.http.HttpProcessingError, ConnectionError):
            return self._error(400, "it can't read this request.")
        if re.fullmatch(self._api.free_paths, path):
            return await self._relay(request, body, metered, lambda: None)
        try:
            # A waiting request gets no headers yet: the CLIs bear that best, and it can still be refused.
            async with self._spending.request(metered.worst_usd(), lambda: metered.charge(self._cached)) as revise:
                response = await self._relay(request, body, metered, revise)
        except OverBudget:
            return self._error(400, "the run's budget is spent.")
        self._cached = max(self._cached, metered.tokens.input if metered.tokens else 0)
        self._terms = metered.terms
        return response

    def _check_model(self, model: str) -> None:
        # The first request tells what an alias stands for. It is the CLI's own, as no command has run by then.
        self._own_model = self._own_model or plain_name(model)
        if plain_name(model) != self._own_model and self._prices.cost(model, Tokens(input=1)) is None:
            raise NotGiven(f"the model {model}, which is not the agent's own and has no price")

    async def _relay(
        self, request: web.BaseRequest, body: bytes, metered: ModelRequest, on_input_count: Callable[[], None]
    ) -> web.StreamResponse:
        api = self._api
        name, prefix = ("authorization", "Bearer ") if self._route.key.bearer else (api.key_header, api.key_prefix)
        headers = _passed_on(request.headers, api.key_header, name, *_NOT_SENT)
        headers |= {name: prefix + self._key, "Accept-Encoding": "identity", "Content-Type": "application/json"}
        try:
            async with await self._upstream.post(request.rel_url.raw_path_qs, headers, body) as reply:
                if reply.status < 300:
                    return await _stream(request, reply, metered, on_input_count)
                metered.failed = True
                return await self._vendors_error(reply)
        except Unreachable as error:
            metered.failed = True
            return self._error(error.status, str(error))
        except (aiohttp.ClientError, OSError):
            return self._error(502, f"the connection to {self._upstream.host} broke before its answer.")

    async def _vendors_error(self, reply: aiohttp.ClientResponse) -> web.Response:
        """As it came, unless it quotes the key."""
        try:
            body = await reply.content.readexactly(LARGEST_ERROR)
        except asyncio.IncompleteReadError as whole:
            body = whole.partial
        headers = {name: value for name, value in _passed_on(reply.headers).items() if self._key not in value}
        return web.Response(status=reply.status, reason=reply.reason, headers=headers, body=mask(body, [self._key]))

    def _refuse(self, what: str) -> web.Response:
        what = one_line(what, 120)
        if len(self.refusals) < _MOST_REFUSALS:
            self.refusals.append(what)
        return self._error(400, f"it doesn't pass on {what}.")

    def _error(self, status: int, message: str) -> web.Response:
        return web.json_response(self._api.error(status, f"agentteam gateway: {message}"), status=status)


async def _stream(
    request: web.BaseRequest, reply: aiohttp.ClientResponse, metered: ModelRequest, on_input_count: Callable[[], None]
) -> web.StreamResponse:
    response = web.StreamResponse(status=reply.status, headers=_passed_on(reply.headers))
    records, counted = RecordSplitter(metered.feed), False
    try:
        await response.prepare(request)
        async for data in reply.content.iter_any():
            records.feed(data)  # first, since a CLI may hang up as soon as it has the last event
            if metered.tokens and not (counted or metered.final):
                counted = True
                on_input_count()
            await response.write(data)
        records.flush()
    except (aiohttp.ClientError, OSError):
        if request.transport:
            request.transport.close()  # without the last chunk, so that the CLI sees that the reply broke off
    return response


def _passed_on(headers: Mapping[str, str], *without: str) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in {*_NOT_PASSED_ON, *without}}
