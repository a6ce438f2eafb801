"""The gateway's connection to a vendor, by the user's proxy and certificate settings."""

import asyncio
import functools
import ssl
from collections.abc import Mapping
from urllib.parse import urlencode, urlsplit

import aiohttp

from agentteam.agents.base import Environ
from agentteam.execution.network import hosts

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
