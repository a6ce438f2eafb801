"""One attempt's gateway. Its port and its placeholder exist only as long as the attempt."""

import asyncio
import contextlib
import hmac
import logging
import re
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Mapping

import aiohttp
from aiohttp import web

from agentteam.agents.base import Environ, GatewayAddress, Route
from agentteam.agents.model_request import ModelRequest, NotGiven
from agentteam.agents.prices import PriceList, Terms, plain_name
from agentteam.agents.reader import MISSHAPEN, is_alias
from agentteam.agents.spending import OverBudget, Spending
from agentteam.core.model import Tokens
from agentteam.core.text import one_line
from agentteam.execution.network.reply import RecordSplitter
from agentteam.execution.network.upstream import Unreachable, Upstream
from agentteam.inputs import mask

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
