"""The gateway: a reverse proxy between a CLI and its provider, which holds the credentials and meters each request.

Each attempt has its own, whose port and placeholder key end with the attempt. This module is imported only when a step
needs it, because aiohttp takes a while to load.
"""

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
from dataclasses import dataclass
from urllib.parse import urlencode

import aiohttp
from aiohttp import web
from yarl import URL

from agentteam.agents.base import Environ, GatewayAddress, Route
from agentteam.agents.credentials import Helper, HelperFailed
from agentteam.agents.events import MISSHAPEN
from agentteam.agents.failures import Cause
from agentteam.agents.model_request import ModelRequest, NotGiven
from agentteam.agents.prices import PriceList, Terms, is_alias, plain_name
from agentteam.agents.providers import Target, secrets_in
from agentteam.agents.spending import OverBudget, Spending
from agentteam.core.model import Tokens
from agentteam.core.text import one_line
from agentteam.execution.network import hosts
from agentteam.inputs import mask

LONGEST_RECORD = 64 * 2**20  # bytes; a longer event or reply is passed on without being metered
CONNECT_SECONDS = 30
SILENCE_SECONDS = 600  # a reply that isn't streamed may take this long
LARGEST_REQUEST = 128 * 2**20  # bytes
LARGEST_ERROR = 2**20
MOST_AT_ONCE = 8  # requests of one attempt; further ones wait
# These headers concern only one connection, or an encoding that the gateway undoes.
_NOT_PASSED_ON = frozenset(
    {
        *("connection", "keep-alive", "proxy-connection", "proxy-authorization", "te", "trailer", "upgrade", "expect"),
        *("host", "accept-encoding", "content-encoding", "content-length", "transfer-encoding"),
    }
)
_KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
# A request's headers that start with one of these could take the counts out of the reply, turn the request into another
# than the one that was checked, or bill it to another project or at another rate.
_NOT_SENT = (
    *("x-goog-fieldmask", "x-http-method", "x-method-override", "content-type"),
    *("x-amz-", "x-amzn-bedrock-", "x-goog-user-project", "x-vertex-ai-", *_KEY_HEADERS),
)
_MOST_REFUSALS = 100  # further ones aren't remembered
_LOG = logging.getLogger(__name__)
_LOG.addHandler(logging.NullHandler())  # Otherwise a request that isn't HTTP would print an error over the screen.


@contextlib.asynccontextmanager
async def serve(route: Route, environ: Environ, prices: PriceList, spending: Spending) -> AsyncIterator[GatewayAddress]:
    """Run a gateway. When the block ends, every request has been charged, even one that was cut short."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        upstream = _Upstream(route.provider.environ or environ, route.provider.client_certificate)
        gateway = _Gateway(route, f"http://127.0.0.1:{listener.getsockname()[1]}", upstream, prices, spending)
        server = web.Server(gateway.handle, handler_cancellation=True, access_log=None, logger=_LOG)
        try:
            with contextlib.closing(await asyncio.get_running_loop().create_server(server, sock=listener)):
                yield gateway.address
        finally:
            for connection in server.connections:
                connection.force_close()
            await gateway.close()


class _Gateway:
    def __init__(self, route: Route, url: str, upstream: "_Upstream", prices: PriceList, spending: Spending) -> None:
        self.address = GatewayAddress(url, f"agentteam-placeholder-{secrets.token_hex(16)}")
        self._route, self._api, self._provider = route, route.api, route.provider
        self._upstream, self._prices, self._spending = upstream, prices, spending
        self._own_models = {plain_name(model) for model in route.models}
        self._has_alias = is_alias(route.models[0])
        self._terms: Terms = {}  # what the latest reply said that affects its price
        self._slots = asyncio.Semaphore(MOST_AT_ONCE)
        self._handlers: set[asyncio.Task[object]] = set()
        self._cached = 0  # tokens of the conversation that the vendor has probably cached
        self._bug: Exception | None = None

    async def close(self) -> None:
        """Stop the handlers, and raise any error from one, such as a full disk: a request may be uncharged."""
        for handler in self._handlers:
            handler.cancel()
        if self._handlers:
            await asyncio.wait(self._handlers)
        await self._upstream.close()
        if self._bug:
            raise self._bug

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        api, placeholder = self._api, self.address.placeholder
        first, _, rest = request.rel_url.raw_path_qs[1:].partition("/")
        shown = (first, *(request.headers.get(name, "").removeprefix("Bearer ") for name in _KEY_HEADERS))
        if not any(hmac.compare_digest(each.encode(errors="replace"), placeholder.encode()) for each in shown):
            return self._error(401, "this is not the placeholder of this attempt.")
        path = f"/{rest}" if first == placeholder else request.rel_url.raw_path_qs
        target = self._provider.locate(request.method, path)
        if not target or (target.path and not re.fullmatch(f"{api.paid_paths}|{api.free_paths}", target.path)):
            return self._refuse(f"{request.method} {path}")
        if self._bug:
            return self._error(400, "it has failed.")
        handler = asyncio.current_task()
        assert handler
        self._handlers.add(handler)
        try:
            async with self._slots:
                return await self._answer(request, target)
        except Exception as error:
            self._bug = self._bug or error
            return self._error(400, "it has failed.")
        finally:
            self._handlers.discard(handler)

    async def _answer(self, request: web.BaseRequest, target: Target) -> web.StreamResponse:
        if not target.path:
            return await self._relay(request, target, None, None)
        prices = self._provider.prices(self._prices, target.url)
        try:
            body = await request.clone(client_max_size=LARGEST_REQUEST).read()
            metered = self._api(target.path, body, prices, web=self._route.web, terms=self._terms, model=target.model)
            self._check_model(metered.model, prices)
        except NotGiven as error:
            return self._refuse(str(error))
        except web.HTTPRequestEntityTooLarge:
            return self._error(413, f"a request may be at most {LARGEST_REQUEST // 2**20} MB.")
        except (*MISSHAPEN, web.RequestPayloadError, aiohttp.http.HttpProcessingError, ConnectionError):
            return self._error(400, "it can't read this request.")
        if re.fullmatch(self._api.free_paths, target.path):
            return await self._relay(request, target, body, None)
        try:
            # While a request waits for the budget it gets no headers, so it can still be refused. The CLIs wait.
            async with self._spending.request(metered.worst_usd(), lambda: metered.charge(self._cached)) as revise:
                response = await self._relay(request, target, body, _Count(metered, revise))
        except OverBudget:
            return self._error(400, "the run's budget is spent.")
        self._cached = max(self._cached, metered.tokens.input if metered.tokens else 0)
        self._terms = metered.terms
        return response

    def _check_model(self, model: str, prices: PriceList) -> None:
        """Raise NotGiven for a model whose cost the budget couldn't count, unless the user chose it."""
        if (
            self._has_alias
        ):  # No command has run before the first request, so it is the CLI's, and names the real model.
            self._own_models.add(plain_name(model))
            self._has_alias = False
        if plain_name(model) not in self._own_models and prices.cost(model, Tokens(input=1)) is None:
            raise NotGiven(f"the model {model}, which is not the agent's own and has no price")

    async def _relay(
        self, request: web.BaseRequest, target: Target, body: bytes | None, count: "_Count | None"
    ) -> web.StreamResponse:
        """Send the request on. `count` is None for one that is free."""
        error: tuple[Cause, str] | None = None
        try:
            url = URL(target.url)
            reply, sent_secrets = await self._send(request, url, body, count)
            async with reply:
                if reply.status < 300:
                    if count:  # An earlier error no longer explains a failure.
                        self.address.error = None
                    decode = self._provider.decoder(reply.content_type, self._note_error)
                    return await _stream(request, reply, decode, count)
                if count:
                    count.request.failed = True
                response = await _masked_error(reply, sent_secrets)
                if self._provider.is_cloud and isinstance(response.body, bytes):
                    error = self._provider.explain(reply.status, reply.headers, response.body)
        except HelperFailed as failure:
            error = Cause(failure.kind, failure.fix), failure.problem
            response = self._error(400 if failure.kind == "auth" else 502, failure.problem)
        except _Unreachable as failure:
            response = self._error(failure.status, str(failure))
        except (aiohttp.ClientError, OSError):  # the request may have been served, so it is charged by estimate
            self.address.error = None
            return self._error(502, f"the connection to {url.host} broke before its answer.")
        if count:
            count.request.failed, self.address.error = True, error
        return response

    async def _send(
        self, request: web.BaseRequest, url: URL, body: bytes | None, count: "_Count | None"
    ) -> tuple[aiohttp.ClientResponse, list[str]]:
        """Return the reply and the secrets that were sent. Credentials from a helper are renewed once if refused."""
        provider, credential = self._provider, self._route.credential
        helpers = [each for each in (credential, provider.header_helper) if isinstance(each, Helper)]
        headers = {name.lower(): value for name, value in _passed_on(request.headers).items()}
        headers = {name: value for name, value in headers.items() if not name.startswith(_NOT_SENT)}
        fixed = {"accept-encoding": "identity", "content-type": "application/json"}

        async def send() -> tuple[aiohttp.ClientResponse, list[str]]:
            authorise = functools.partial(provider.authorise, credential, str(url), body)
            try:
                own = await asyncio.to_thread(authorise) if helpers else authorise()
            except asyncio.CancelledError:  # A sign-in can take a minute. The request was never sent, so it is free.
                if count:
                    count.request.failed = True
                raise
            return await self._upstream.send(url, headers | own | fixed, body), secrets_in(own)

        reply, sent_secrets = await send()
        if helpers and body is not None and reply.status in (401, 403):
            reply.close()
            for helper in helpers:
                helper.forget()
            return await send()
        return reply, sent_secrets

    def _note_error(self, cause: Cause, message: str) -> None:
        self.address.error = cause, message

    def _refuse(self, what: str) -> web.Response:
        what = one_line(what, 120)
        if len(self.address.refusals) < _MOST_REFUSALS:
            self.address.refusals.append(what)
        return self._error(400, f"it doesn't pass on {what}.")

    def _error(self, status: int, message: str) -> web.Response:
        return web.json_response(self._api.error(status, f"agentteam gateway: {message}"), status=status)


@dataclass(frozen=True)
class _Count:
    """How a paid request is metered while its reply passes through."""

    request: ModelRequest
    revise: Callable[[], None]  # stores the request's cost so far, in case this process is killed


async def _masked_error(reply: aiohttp.ClientResponse, sent_secrets: list[str]) -> web.Response:
    """The provider's error, without any credential that it quotes."""
    try:
        body = await reply.content.readexactly(LARGEST_ERROR)
    except asyncio.IncompleteReadError as whole:
        body = whole.partial
    headers = _passed_on(reply.headers)
    headers = {name: value for name, value in headers.items() if not any(it and it in value for it in sent_secrets)}
    return web.Response(status=reply.status, reason=reply.reason, headers=headers, body=mask(body, sent_secrets))


async def _stream(
    request: web.BaseRequest, reply: aiohttp.ClientResponse, decode: Callable[[bytes], bytes], count: _Count | None
) -> web.StreamResponse:
    response = web.StreamResponse(status=reply.status, headers=_passed_on(reply.headers))
    records, revised = RecordSplitter(count.request.feed if count else lambda record: None), False
    try:
        await response.prepare(request)
        async for data in reply.content.iter_any():
            records.feed(decode(data))  # before the write, since a CLI may hang up as soon as it has the last event
            if count and count.request.tokens and not (revised or count.request.final):
                revised = True
                count.revise()
            await response.write(data)
        records.flush()
    except (aiohttp.ClientError, OSError):
        if request.transport:
            request.transport.close()  # without the last chunk, so that the CLI sees that the reply broke off
    return response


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


class _Unreachable(Exception):
    """The request was never sent."""

    def __init__(self, reason: str, status: int = 502) -> None:
        super().__init__(reason)
        self.status = status


class _Upstream:
    """The connection to a provider, which follows the user's proxy and certificate settings."""

    def __init__(self, environ: Environ, client_certificate: tuple[str, ...] = ()) -> None:
        self._environ, self._client_certificate = environ, client_certificate
        self._session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            max_field_size=65_536,
            read_bufsize=16_384,  # This is small, because hundreds of streams may be relayed at once.
        )

    async def send(self, url: URL, headers: Mapping[str, str], body: bytes | None) -> aiohttp.ClientResponse:
        """Return once the reply's headers are in. Raises _Unreachable, or ClientError if the request may have left."""
        host, secure = url.host_port_subcomponent, url.scheme == "https"
        try:
            proxy = hosts.upstream(self._environ, url.scheme, url.host or "", url.port or 0)
        except ValueError:  # The error's own text could quote the proxy's password.
            raise _Unreachable(hosts.BAD_PROXY) from None
        try:
            return await self._session.request(
                "GET" if body is None else "POST",
                url,
                data=body,
                headers=headers,
                proxy=proxy.geturl() if proxy else None,
                ssl=self._trust() if secure or proxy else True,
                allow_redirects=False,  # The key would be sent to the new address.
            )
        except aiohttp.ClientHttpProxyError as error:  # Its text would quote the password too.
            raise _Unreachable(f"your proxy answered {error.status} for {host}.") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, ssl.SSLError) as error:
            raise _Unreachable(f"can't reach {host}: {error}") from None
        except ValueError:
            raise _Unreachable("the key or the base_url holds what HTTP can't carry, so it is invalid.", 401) from None

    async def close(self) -> None:
        await self._session.close()

    def _trust(self) -> ssl.SSLContext:
        try:
            return hosts.trust(self._environ, self._client_certificate)
        except OSError as error:
            raise _Unreachable(str(error), 401) from None


async def post_form(url: str, form: Mapping[str, str], environ: Environ) -> tuple[int, bytes]:
    """Return the status and the body of the reply. Raises ConnectionError."""
    upstream, headers = _Upstream(environ), {"Content-Type": "application/x-www-form-urlencoded"}
    try:
        async with (
            asyncio.timeout(2 * CONNECT_SECONDS),
            await upstream.send(URL(url), headers, urlencode(form).encode()) as reply,
        ):
            return reply.status, await reply.read()
    except _Unreachable as error:
        raise ConnectionError(str(error)) from None
    except (aiohttp.ClientError, OSError):
        raise ConnectionError(f"{URL(url).host} gave no answer") from None
    finally:
        await upstream.close()


def _passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in _NOT_PASSED_ON}
