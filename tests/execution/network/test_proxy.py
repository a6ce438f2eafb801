import asyncio
import base64
import shlex
import socket
import subprocess
import sys
import threading

import pytest

from agentteam.core.model import Access
from agentteam.execution.network import hosts, proxy
from agentteam.inputs.installation import python, python_access
from tests.support import proxies
from tests.support.proxies import HOST
from tests.support.sandboxes import ALL, CONFINING, new_dirs, run, start
from tests.support.tools import require


def exchange(*requests, allowed=(), environ=None):
    """What a proxy answers to each raw request, and the hosts it recorded."""

    async def talk():
        server = proxy.EgressProxy(hosts.endpoints(allowed), environ or {})
        listener = socket.create_server(("127.0.0.1", 0))
        server.serve(listener)
        answers = []
        for request in requests:
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(request.encode())
            answers.append((await reader.read()).decode())
            writer.close()
        await server.close()
        assert server.failure is None
        return answers, server.refused

    return asyncio.run(talk())


def connect(authority):
    return f"CONNECT {authority} HTTP/1.1\r\nHost: x\r\n\r\n"


GET = "GET /page HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"


@pytest.mark.parametrize(
    ("entry", "host", "port", "allowed"),
    [
        ("a.test", "a.test", 443, True),
        ("A.Test.", "a.test", 80, True),
        ("a.test", "a.test", 22, False),
        ("a.test", "b.a.test", 443, False),
        ("a.test", "a.test.evil.test", 443, False),
        ("a.test:8443", "a.test", 443, False),
        ("*.a.test", "b.c.a.test", 443, True),
        ("*.a.test", "a.test", 443, False),
        ("*.a.test", "evila.test", 443, False),
        ("localhost:8099", "127.0.0.1", 8099, True),
        ("127.0.0.1:8099", "127.0.0.2", 8099, False),
        ("[::1]:8099", "::1", 8099, True),
    ],
)
def test_the_allow_list(entry, host, port, allowed):
    assert hosts.allows(hosts.endpoints([entry]), host, port) is allowed


@pytest.mark.parametrize(
    ("no_proxy", "direct"),
    [("", False), ("*", True), ("x, .vendor.test", True), ("vendor.test:443", True), ("vendor.test:1,dor.test", False)],
)
def test_no_proxy_is_honoured(no_proxy, direct):
    environ = {"HTTPS_PROXY": "proxy.test:3128", "NO_PROXY": no_proxy}
    assert (hosts.upstream(environ, "https", HOST, 443) is None) is direct


def test_every_refusal_is_a_403():
    big = "POST http://big.test/ HTTP/1.1\r\nHost: x\r\nContent-Length: 3000000\r\n\r\n" + "x" * 3_000_000
    odd = ["\x16\x03 junk\r\n\r\n", connect("a.test:99999"), connect("\x1b[2J:443"), connect("[:1"), GET, "x" * 70_000]
    answers, refused = exchange(connect("a.test:443"), connect("a.test:443"), connect("b.test:22"), big, *odd)
    assert {answer.splitlines()[0] for answer in answers} == {"HTTP/1.1 403 Forbidden"}
    assert refused == ["a.test", "b.test:22", "big.test"]


def test_the_record_of_refused_hosts_is_capped():
    _, refused = exchange(*(connect(f"h{number}.test:443") for number in range(proxy.MAX_REFUSED + 5)))
    assert len(refused) == proxy.MAX_REFUSED


def test_allowed_tunnels_and_requests_pass():
    with proxies.serve() as site:
        post = f"POST http://{site.address}/p?q=1 HTTP/1.1\r\nHost: other.test\r\nProxy-Authorization: x\r\n"
        answers, refused = exchange(
            connect(site.address) + GET,
            post + "Content-Length: 300000\r\n\r\n" + "y" * 300_000,
            post + "Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n1\r\nc\r\n0\r\n\r\n",
            allowed=[site.address],
        )
    assert [answer.rpartition("\r\n\r\n")[2] for answer in answers] == ["hello", "y" * 300_000, "abc"]
    _, path, headers = site.seen[1]
    assert (path, headers["Host"], headers["Proxy-Authorization"], refused) == ("/p?q=1", site.address, None, [])


@pytest.mark.parametrize(
    ("version", "sent", "ending"),
    [
        ("1.1", "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 OK\r\n\r\nab", "\r\n\r\n2\r\nab\r\n0\r\n\r\n"),
        ("1.0", "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n", "\r\n\r\nab"),
        ("1.1", "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n", "\r\n\r\n2\r\nab\r\n"),
        ("1.1", "HTTP/1.1 101 Switching\r\nUpgrade: x\r\n\r\n", "the host gave no answer.\n"),
    ],
    ids=["ended by closing", "old client", "cut off", "upgrade"],
)
def test_a_response_is_framed_for_its_client_and_never_looks_whole_when_cut_off(version, sent, ending):
    def answer():
        with server.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(sent.encode())

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer, daemon=True).start()
        address = f"127.0.0.1:{server.getsockname()[1]}"
        (received,), _ = exchange(
            f"GET http://{address} HTTP/{version}\r\nHost: x\r\nUpgrade: x\r\n\r\n", allowed=[address]
        )
    assert received.endswith(ending)


def test_the_launcher_loads_no_http_library_by_itself():
    program = "import sys, agentteam.execution.launcher; print('h11' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"False\n"


def test_a_host_that_is_down_or_a_proxy_that_refuses_is_a_502():
    with socket.socket() as down, proxies.serve() as proxy:
        down.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{down.getsockname()[1]}"
        environ = {"HTTPS_PROXY": f"http://me:hunter2@{proxy.address}"}
        answers, refused = exchange(connect(address), connect(f"{HOST}:443"), allowed=[address, HOST], environ=environ)
    assert [answer.split()[1] for answer in answers] == ["502", "502"]
    assert "your proxy answered 407" in answers[1]
    assert "hunter2" not in answers[1]
    assert refused == []


@pytest.mark.parametrize("setting", ["socks5://127.0.0.1:1", "http://me:hunter2/x@127.0.0.1:1"])
def test_an_unusable_proxy_setting_is_named_in_the_steps_output(setting):
    require("curl")
    ran = run("bubblewrap", f"curl -s https://{HOST}", access=Access(hosts=(HOST,)), environ={"HTTPS_PROXY": setting})
    assert "your proxy setting must look like" in ran.stderr
    assert "hunter2" not in ran.stderr


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_users_proxy_gets_its_credentials(tmp_path, scheme):
    authority, tls = proxies.certificate(tmp_path)
    with proxies.serve() as site, proxies.serve(site.server_port, tls=tls if scheme == "https" else None) as proxy:
        environ = {"https_proxy": f"{scheme}://me:p%40ss@{proxy.address}", "SSL_CERT_FILE": str(authority)}
        (answer,), _ = exchange(connect(f"{HOST}:443") + GET, allowed=[HOST], environ=environ)
    assert answer.endswith("hello")
    ((_, target, headers),) = proxy.seen
    assert target == f"{HOST}:443"
    assert headers["Proxy-Authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()


def test_a_second_request_cannot_ride_along_to_the_users_proxy():
    first = f"POST http://{HOST}/ HTTP/1.1\r\nHost: x\r\n"
    second = "GET http://elsewhere.test/ HTTP/1.1\r\nHost: elsewhere.test\r\n\r\n"
    with proxies.serve() as proxy:
        answers, _ = exchange(
            first + "\r\n" + second,
            first + "Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n" + second,
            first + "A: b\n\n" + second,
            first + "Content-Length: 0\r\nContent-Length: 60\r\n\r\n" + second,
            first + "Transfer-Encoding: gzip\r\n\r\n" + second,
            allowed=[HOST],
            environ={"HTTP_PROXY": proxy.address},
        )
    assert [answer.split()[1] for answer in answers] == ["200", "403", "200", "403", "403"]
    assert [path for _, path, _ in proxy.seen] == [f"http://{HOST}/"] * 2


@pytest.mark.parametrize("name", CONFINING)
def test_curl_and_urllib_reach_their_hosts_only_and_never_see_the_proxys_password(tmp_path, name):
    require("curl")
    authority, tls = proxies.certificate(tmp_path)
    fetch = "import sys, urllib.request as r; [print(r.urlopen(u).read().decode(), end=' ') for u in sys.argv[1:]]"
    with proxies.serve() as site, proxies.serve(site.server_port, inner_tls=tls) as proxy:
        urls = f"http://{site.address} http://localhost:{site.server_port} https://{HOST}"
        script = f"curl -sSw ' ' {urls}; {python()} -ISc {shlex.quote(fetch)} {urls}; curl https://other.test; env >&2"
        environ = {"HTTPS_PROXY": f"http://me:hunter2@{proxy.address}", "SSL_CERT_FILE": str(authority)}
        ran = run(name, script, access=python_access() | Access(hosts=(site.address, HOST)), environ=environ)
    assert ran.stdout == "hello " * 6, ran.stderr
    assert ran.exit.refused_hosts == ("other.test",)
    assert "hunter2" not in ran.stderr


@pytest.mark.parametrize("name", CONFINING)
def test_one_step_cannot_use_anothers_proxy(name):
    require("curl")

    async def both(site):
        told = asyncio.get_running_loop().create_future()
        options = {"access": Access(hosts=(site.address,)), "on_output": lambda _, line: told.set_result(line)}
        holder = asyncio.create_task(start(name, "echo $http_proxy; sleep 60", **options))
        script = f"curl -sS --noproxy '' -x {(await told).decode().strip()} http://{site.address}"
        ran = await start(name, script, access=Access(hosts=(HOST,)))
        holder.cancel()
        await asyncio.wait([holder])
        return ran

    with proxies.serve() as site:
        ran = asyncio.run(both(site))
    assert site.seen == []
    assert ran.exit.code == 7 or ran.exit.refused_hosts == (site.address,)  # no way there, or only its own proxy


@pytest.mark.parametrize("name", CONFINING)
def test_the_open_profile_opens_the_network_and_nothing_else(tmp_path, name):
    require("curl")
    (tmp_path / "secret").write_text("secret")
    with proxies.serve() as site, proxies.serve() as proxy:
        script = f"curl -sS {site.address} http://{HOST}; cat {tmp_path}/secret"
        ran = run(name, script, profile="open", environ={"HTTP_PROXY": proxy.address})
    assert (ran.stdout, len(site.seen), len(proxy.seen)) == ("hellohello", 1, 1)


async def shout(body):
    return body.upper()


@pytest.mark.parametrize(("name", "profile"), [*((name, "default") for name in ALL), ("bubblewrap", "open")])
def test_a_step_can_call_its_service(name, profile):
    require("curl")
    script = """
        curl -sS --data-binary @- $AGENTTEAM_SERVICE
        curl -sS -d ' and file ' $(cat ~/.agentteam-service)
        curl -so /dev/null -w '%{http_code} ' -d x ${AGENTTEAM_SERVICE%/*}/guess
        curl -so /dev/null -w '%{http_code}' -d x -H 'Content-Length: 70000000' $AGENTTEAM_SERVICE
    """
    ran = run(name, script, profile=profile, stdin=b"a" * 2_000_000, service=shout)
    assert ran.stdout == "A" * 2_000_000 + " AND FILE 403 413", ran.stderr


def test_a_fault_in_the_service_is_not_swallowed():
    async def broken(_):
        raise KeyError("bug")

    dirs = new_dirs()
    with pytest.raises(KeyError):
        run("none", f"{require('curl')} -s -d x $AGENTTEAM_SERVICE >answer", service=broken, dirs=dirs)
    assert "the service failed" in (dirs.work / "answer").read_text()


def test_a_pool_of_a_hundred_connections_to_a_local_service_does_not_hang():
    async def greet(reader, writer):
        writer.write(b"ready")
        await reader.read()
        writer.close()

    async def fill_pool():
        async with await asyncio.start_server(greet, "127.0.0.1", 0) as database:
            endpoint, listener = database.sockets[0].getsockname(), socket.create_server(("127.0.0.1", 0))
            server = proxy.EgressProxy((endpoint,), {})
            server.serve(listener, endpoint)
            pool = [await asyncio.open_connection(*listener.getsockname()) for _ in range(100)]
            try:
                return await asyncio.wait_for(asyncio.gather(*(reader.read(5) for reader, _ in pool)), 10)
            finally:
                for _, writer in pool:
                    writer.close()
                await server.close()

    assert asyncio.run(fill_pool()) == [b"ready"] * 100
