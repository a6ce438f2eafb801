"""The allow-list, and the user's own proxy and certificate settings."""

import contextlib
import functools
import ipaddress
import os
import ssl
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from agentteam.core.model import Access
from agentteam.core.paths import is_loopback
from agentteam.execution.backends import Endpoint

Service = Callable[[bytes], Awaitable[bytes]]  # answers what a step posts to $AGENTTEAM_SERVICE

LOOPBACK_NAMES = "localhost,127.0.0.1,::1"
BAD_PROXY = "your proxy setting must look like http://HOST:PORT or https://HOST:PORT."
_PROXIES = ("https_proxy", "http_proxy", "all_proxy", "no_proxy")
CERTIFICATES = (
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "NODE_EXTRA_CA_CERTS",
    "CODEX_CA_CERTIFICATE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
)


def endpoints(hosts: Iterable[str]) -> tuple[Endpoint, ...]:
    """The hosts and ports that an allow-list opens. An entry without a port stands for 443 and 80."""
    found: list[Endpoint] = []
    for entry in hosts:
        host, port = _split(entry)
        found += [(host, port)] if port is not None else [(host, 443), (host, 80)]
    return tuple(dict.fromkeys(each for each in found if 0 < each[1] < 65536))


def is_local(entry: str) -> bool:
    return local_address(_split(entry)[0]) is not None


def allows(allowed: Iterable[Endpoint], host: str, port: int) -> bool:
    return any(port == open_port and _matches(pattern, host) for pattern, open_port in allowed)


def _matches(pattern: str, host: str) -> bool:
    if pattern.startswith("*."):
        return host.endswith(pattern[1:])
    return (local_address(pattern) or pattern) == (local_address(host) or host)


def local_address(host: str) -> str | None:
    """The address by which a step reaches `host`, if that is this machine."""
    if host in ("localhost", "0.0.0.0"):
        return "127.0.0.1"
    return str(ipaddress.ip_address(host)) if is_loopback(host) else None


def _split(entry: str) -> tuple[str, int | None]:
    host, colon, port = entry.strip().lower().rpartition(":")
    if not (colon and port.isdecimal() and (":" not in host or host.endswith("]"))):
        host, port = host + colon + port, ""
    return host.strip("[]").rstrip("."), int(port) if port else None


def _setting(environ: Mapping[str, str], name: str) -> str:
    return (environ.get(name) or environ.get(name.upper()) or "").strip()


def upstream(environ: Mapping[str, str], scheme: str, host: str, port: int) -> SplitResult | None:
    """The user's proxy for this destination, if there is one. Raises ValueError if it is no usable address."""
    proxy = _setting(environ, f"{scheme}_proxy") or _setting(environ, "all_proxy")
    exceptions = _setting(environ, "no_proxy").replace(",", " ").split()
    if not proxy or local_address(host) or any(_excepts(entry, host, port) for entry in exceptions):
        return None
    parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(parts.scheme)
    return parts


def _excepts(entry: str, host: str, port: int) -> bool:
    """Whether this entry of NO_PROXY covers the destination."""
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    except ValueError:
        name, only_port = _split(entry)
        domain = name.lstrip("*.")
        return entry == "*" or (only_port in (None, port) and f".{host}".endswith(f".{domain}"))


def own_proxies(environ: Mapping[str, str]) -> dict[str, str]:
    """The user's proxy variables, for a step with an open network, which talks to that proxy itself."""
    found = {name: value for name in _PROXIES if (value := _setting(environ, name))}
    if found:
        found["no_proxy"] = ",".join(filter(None, [found.get("no_proxy"), LOOPBACK_NAMES]))
    return both_cases(found)


def both_cases(variables: Mapping[str, str]) -> dict[str, str]:
    return {**variables, **{name.upper(): value for name, value in variables.items()}}


def certificates(environ: Mapping[str, str]) -> Access:
    """The user's certificate authorities. The step needs them, because TLS runs from the step to the host."""
    env, mounts = {}, []
    for name in CERTIFICATES:
        places = [Path(each).absolute() for each in environ.get(name, "").split(os.pathsep) if each]
        if found := [place for place in places if os.path.isfile(place) or os.path.isdir(place)]:
            env[name] = os.pathsep.join(map(str, found))
            mounts += found
    return Access(env=env, mounts=tuple(mounts))


def trust(environ: Mapping[str, str], client_certificate: tuple[str, ...] = ()) -> ssl.SSLContext:
    """The TLS settings for agentteam's own connections, to an https:// proxy or from the gateway to a vendor.

    Raises OSError if the client certificate can't be loaded.
    """
    return _tls_context(certificates(environ).mounts, client_certificate)


@functools.lru_cache(4)  # Loading certificates is slow, and holds up every step.
def _tls_context(authorities: tuple[Path, ...], client_certificate: tuple[str, ...]) -> ssl.SSLContext:
    import certifi

    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())  # Some Pythons find no authorities. The CLIs bring their own too.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 refuses many company authorities that the CLIs accept
    for place in authorities:
        with contextlib.suppress(OSError):  # Node skips a file that it can't read, so the user's CLI works despite it.
            context.load_verify_locations(*((None, place) if place.is_dir() else (place, None)))
    if client_certificate:
        certificate, key, password = client_certificate
        try:
            context.load_cert_chain(certificate, key or None, password)
        except OSError as error:
            raise OSError(f"the client certificate {certificate} can't be loaded: {error}") from None
    return context
