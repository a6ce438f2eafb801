"""The gateway by itself, between a plain HTTP client and the mock server."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from itertools import pairwise

import aiohttp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentteam.agents import CLIS
from agentteam.agents.base import Route
from agentteam.agents.credentials import Helper, Key
from agentteam.agents.prices import PriceList
from agentteam.agents.providers import Provider
from agentteam.agents.spending import Spending
from agentteam.core.model import Tokens
from agentteam.execution.network.gateway import RecordSplitter, serve
from agentteam.rehearsal import Response, StandIn
from agentteam.rehearsal.faults import in_order, refusal
from agentteam.rehearsal.script import USAGE
from tests.support import vendor_proxy
from tests.support.clis import KEY, KINDS

pytestmark = pytest.mark.quick

GOOGLE = "/v1beta/models/gemini-3.1-pro-preview"
REQUESTS = {
    "claude": ("/v1/messages?beta=true", {"model": "claude-opus-5-6", "messages": [], "stream": True, "max_tokens": 9}),
    "codex": ("/responses", {"model": "gpt-6.3-astra", "input": []}),
    "gemini": (f"{GOOGLE}:streamGenerateContent?alt=sse", {"contents": []}),
}
DOLLARS = {"claude": (4, 0.2, 20), "codex": (8, 0.4, 40), "gemini": (2, 0.2, 12)}


class RecordingMeter:
    exhausted = False

    def __init__(self):
        self.worst, self.revised, self.charges = [], [], []

    async def reserve(self, number, worst_usd, estimate):
        self.worst.append(worst_usd)
        return not self.exhausted

    def revise(self, number, estimate):
        self.revised.append(estimate)

    def settle(self, number, charge):
        self.charges += filter(None, [charge])


class Client:
    def __init__(self, kind, address, session, meter):
        self.kind, self.address, self.session, self.meter = kind, address, session, meter

    def send(self, path=None, method="POST", key=None, **more):
        usual, body = REQUESTS[self.kind]
        headers = {"authorization": f"Bearer {key or self.address.placeholder}", "x-own": "passed on"}
        url = aiohttp.client.URL(self.address.url + (path or usual), encoded=True)
        return self.session.request(method, url, json=body | more, headers=headers, allow_redirects=False)

    async def ask(self, *arguments, **more):
        async with self.send(*arguments, **more) as reply:
            return reply.status, await reply.text()


@asynccontextmanager
async def gateway(kind, url, environ=None, web=True, own=None, credential=None):
    meter = RecordingMeter()
    api = CLIS[kind].accounts.api
    provider = Provider(url=api.root(url), key_header=api.key_header)
    route = Route(api, provider, credential or Key(KEY, "a test"), (own or CLIS[kind].default_model,), web)
    async with (
        aiohttp.ClientSession() as session,
        serve(route, environ or {}, PriceList(), Spending(meter)) as address,
    ):
        yield Client(kind, address, session, meter)


def ask(kind, url, *arguments, environ=None, web=True, **more):
    """One request. Gives its status, its text and the meter."""

    async def once():
        async with gateway(kind, url, environ, web) as client:
            return *await client.ask(*arguments, **more), client.meter

    return asyncio.run(once())


@pytest.fixture
def stand_in():
    with StandIn(record=True) as server:
        yield server


@pytest.mark.parametrize("kind", KINDS)
def test_a_request_gets_the_key_and_is_charged_at_list_price(stand_in, kind):
    status, text, meter = ask(kind, stand_in.url)
    (request,), (charge,) = stand_in.requests, meter.charges
    assert status == 200 and "This was a rehearsal" in text
    assert request.headers[CLIS[kind].accounts.api.key_header].endswith(KEY)
    assert "placeholder" not in str(request.headers)
    assert request.headers["x-own"] == "passed on"
    fresh, cached, output = DOLLARS[kind]
    assert (charge.tokens, charge.estimated) == (USAGE, False)
    assert charge.cost_usd == pytest.approx((600 * fresh + 400 * cached + 50 * output) / 1e6)


@pytest.mark.parametrize(
    ("kind", "path", "reply", "tokens", "dollars"),
    [
        (
            "claude",
            None,
            {
                "type": "message",
                "usage": {
                    "input_tokens": 10,
                    "cache_creation_input_tokens": 300,
                    "cache_read_input_tokens": None,
                    "cache_creation": {"ephemeral_5m_input_tokens": 100, "ephemeral_1h_input_tokens": 200},
                    "output_tokens": 5,
                    "server_tool_use": {"web_search_requests": 2},
                },
            },
            Tokens(input=310, output=5),
            (10 * 4 + 100 * 5 + 200 * 8 + 5 * 20) / 1e6 + 0.02,
        ),
        (
            "claude",
            None,
            {"type": "message", "usage": {"input_tokens": 1000, "output_tokens": 100, "inference_geo": "us"}},
            Tokens(input=1000, output=100),
            1.1 * (1000 * 4 + 100 * 20) / 1e6,
        ),
        (
            "claude",
            None,
            {
                "type": "message",
                "usage": {
                    "input_tokens": 23_000,
                    "output_tokens": 1000,
                    "iterations": [
                        {"type": "compaction", "input_tokens": 180_000, "output_tokens": 3500},
                        {"type": "message", "input_tokens": 23_000, "output_tokens": 1000},
                    ],
                },
            },
            Tokens(input=203_000, output=4500),
            (203_000 * 4 + 4500 * 20) / 1e6,
        ),
        (
            "codex",
            None,
            {"service_tier": "priority", "usage": {"input_tokens": 1000, "output_tokens": 100}},
            Tokens(input=1000, output=100),
            2 * (1000 * 8 + 100 * 40) / 1e6,
        ),
        (
            "gemini",
            "/v1beta/models/gemini-3-pro-image:generateContent",
            {
                "candidates": [{"finishReason": "STOP"}],
                "usageMetadata": {
                    "promptTokenCount": 10,
                    "candidatesTokenCount": 1120,
                    "candidatesTokensDetails": [{"modality": "IMAGE", "tokenCount": 1120}],
                },
            },
            Tokens(input=10, output=1120),
            (10 * 2 + 1120 * 120) / 1e6,
        ),
        ("codex", "/alpha/search", {"output": "Found."}, Tokens(), 0.01),
        (
            "gemini",
            "/v1beta/models/gemini-3-flash-preview:generateContent",
            {
                "candidates": [{"finishReason": "STOP", "groundingMetadata": {"webSearchQueries": ["a", "b"]}}],
                "usageMetadata": {"promptTokenCount": 10, "toolUsePromptTokenCount": 90, "thoughtsTokenCount": 7},
            },
            Tokens(input=100, output=7),
            (100 * 0.5 + 7 * 3) / 1e6 + 0.028,
        ),
    ],
)
def test_searches_surcharges_cache_writes_and_unstreamed_replies_are_priced(
    stand_in, kind, path, reply, tokens, dollars
):
    stand_in.faults = in_order(Response(reply))
    (charge,) = ask(kind, stand_in.url, path)[2].charges
    assert (charge.tokens, charge.cost_usd) == (tokens, pytest.approx(dollars))


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_needed_paths_pass_and_only_with_the_placeholder(stand_in, kind):
    usual = REQUESTS[kind][0].partition("?")[0]
    others = ("/v1/files", "/v1/messages/batches", f"{usual}/../../v1/files", f"{usual}%2F..%2Fx", f"//other{usual}")

    async def refusals():
        async with gateway(kind, stand_in.url) as first:
            assert [(await first.ask(path))[0] for path in others] == [400] * len(others)
            assert (await first.ask(method="GET"))[0] == 400
            assert (await first.ask(key="guessed"))[0] == 401
            assert not stand_in.requests
            assert (await first.ask())[0] == 200
        async with gateway(kind, stand_in.url) as second:
            assert (await second.ask(key=first.address.placeholder))[0] == 401

    asyncio.run(refusals())
    assert len(stand_in.requests) == 1


def claude_reads(block):
    return {"messages": [{"role": "user", "content": [{"type": "tool_result", "content": [block]}]}]}


def codex_reads(part):
    return {"input": [{"role": "user", "content": [part]}]}


SEARCHES = [
    ("claude", None, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
    ("codex", None, {"tools": [{"type": "web_search"}]}),
    ("codex", None, {"input": [{"type": "additional_tools", "tools": [{"type": "web_search_preview"}]}]}),
    ("codex", "/alpha/search", {}),
    ("gemini", None, {"tools": [{"functionDeclarations": [], "google_search": {}}]}),
    ("gemini", None, {"tools": [{"urlContext": {}}]}),
]
NEVER = [
    ("claude", None, {"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]}),
    ("claude", None, {"tools": [{"type": "code_execution_20250825", "name": "code_execution"}]}),
    ("claude", None, {"mcp_servers": [{"type": "url", "url": "https://tools.example", "name": "x"}]}),
    ("claude", None, {"container": "container_1"}),
    ("claude", None, {"speed": "fast"}),
    ("claude", None, claude_reads({"type": "document", "source": {"type": "file", "file_id": "file_1"}})),
    ("claude", "/v1/messages/count_tokens", claude_reads({"type": "image", "source": {"type": "url", "url": "x"}})),
    ("codex", None, {"tools": [{"type": "namespace", "tools": [{"type": "mcp", "server_url": "https://x.example"}]}]}),
    ("codex", None, {"tools": [{"type": "file_search", "vector_store_ids": ["vs_1"]}]}),
    ("codex", None, {"tools": [{"type": "tool_search"}]}),
    ("codex", None, {"background": True}),
    ("codex", None, {"service_tier": "priority"}),
    ("codex", None, {"previous_response_id": "resp_1"}),
    ("codex", None, {"input": [{"id": "msg_1"}]}),
    ("codex", None, codex_reads({"type": "input_file", "file_id": "file_1"})),
    ("codex", None, codex_reads({"type": "input_image", "image_url": "https://pictures.example/a.png"})),
    ("gemini", None, {"tools": [{"codeExecution": {}}]}),
    ("gemini", None, {"cached_content": "cachedContents/1"}),
    ("gemini", None, {"generationConfig": {"candidateCount": 8}}),
    ("gemini", None, {"contents": [{"parts": [{"file_data": {"file_uri": "files/1"}}]}]}),
    ("gemini", f"{GOOGLE}:streamGenerateContent", {}),  # its reply would be one JSON array
    ("gemini", f"{GOOGLE}:generateContent?fields=candidates", {}),
    ("gemini", "/v1beta/models/unheard-of-1:generateContent", {}),
    ("codex", None, {"model": "unheard-of-1"}),
]


@pytest.mark.parametrize(("kind", "path", "more"), SEARCHES)
def test_a_search_passes_only_in_a_phase_that_has_the_web(stand_in, kind, path, more):
    stand_in.faults = lambda request: Response({})
    status, text, meter = ask(kind, stand_in.url, path, web=False, **more)
    assert (status, "tools: [web]" in text, stand_in.requests, meter.worst) == (400, True, [], [])
    assert ask(kind, stand_in.url, path, **more)[0] == 200


@pytest.mark.parametrize(("kind", "path", "more"), NEVER)
def test_what_no_step_is_given_and_what_cannot_be_metered_never_passes(stand_in, kind, path, more):
    status, text, meter = ask(kind, stand_in.url, path, **more)
    assert (status, "doesn't pass on" in text, stand_in.requests, meter.worst) == (400, True, [], [])


def test_a_tools_own_arguments_may_have_any_name(stand_in):
    stand_in.faults = lambda request: Response({})
    data = {"file_id": "1", "fileData": "1", "type": "url", "tools": [{"type": "hammer"}]}
    bodies = {
        "claude": claude_reads({"type": "tool_use", "input": data}),
        "codex": {"tools": [{"type": "function", "parameters": data}]},
        "gemini": {"contents": [{"parts": [{"functionCall": {"args": data}}]}]},
    }
    assert [ask(kind, stand_in.url, web=False, **body)[0] for kind, body in bodies.items()] == [200] * 3


@pytest.mark.parametrize("own", ["claude-new-9[1m]", "opus"])
def test_the_only_model_that_passes_without_a_price_is_the_agents_own(stand_in, own):
    async def statuses():
        async with gateway("claude", stand_in.url, own=own) as client:
            models = ("claude-new-9", "unheard-of-1", "claude-haiku-4-5", "claude-new-9")
            return [(await client.ask(model=model))[0] for model in models]

    assert asyncio.run(statuses()) == [200, 400, 200, 200]


def test_a_key_that_is_given_twice_is_refused(stand_in):
    async def status():
        async with gateway("claude", stand_in.url) as client:
            body = '{"model": "claude-opus-5-6", "container": "container_1", "container": null}'
            headers = {"x-api-key": client.address.placeholder}
            async with client.session.post(client.address.url + "/v1/messages", data=body, headers=headers) as reply:
                return reply.status

    assert (asyncio.run(status()), stand_in.requests) == (400, [])


def test_a_connection_that_outlives_its_attempt_is_of_no_use(stand_in):
    async def afterwards():
        async with aiohttp.ClientSession() as session:
            async with gateway("claude", stand_in.url) as client:
                client.session = session
                assert (await client.ask())[0] == 200
            with pytest.raises(aiohttp.ClientConnectionError):
                await client.ask()

    asyncio.run(afterwards())
    assert len(stand_in.requests) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_vendors_error_comes_unchanged_and_costs_nothing(stand_in, kind):
    stand_in.faults = lambda request: "rate_limit"
    status, text, meter = ask(kind, stand_in.url)
    assert (status, json.loads(text)) == (429, refusal("rate_limit", stand_in.requests[0]).body)
    assert not meter.charges


def test_the_key_neither_comes_back_in_an_error_nor_follows_a_redirect(stand_in):
    echo = Response({"error": f"Bad key {KEY}"}, status=401, headers={"retry-after": "7", "x-key": KEY})
    stand_in.faults = in_order(echo, Response({}, status=307, headers={"Location": stand_in.url + "/responses"}))

    async def both():
        async with gateway("codex", stand_in.url) as client:
            async with client.send() as reply:
                assert KEY not in f"{await reply.text()} {reply.headers}"
                assert reply.headers["retry-after"] == "7"
            assert (await client.ask())[0] == 307

    asyncio.run(both())
    assert len(stand_in.requests) == 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_reply_that_breaks_off_is_estimated(stand_in, kind, fault):
    stand_in.faults = lambda request: fault

    async def broken():
        async with gateway(kind, stand_in.url) as client:
            reply = await client.send(words="some words " * 400, image="QUJD" * 100_000)
            assert await reply.content.readline()  # which came before the reply's end
            if fault == "cut":
                with pytest.raises(aiohttp.ClientPayloadError):
                    await reply.read()
        return client.meter

    (charge,) = asyncio.run(broken()).charges
    assert charge.estimated and charge.cost_usd > 0
    assert charge.tokens.input == (USAGE.input if kind == "claude" else pytest.approx(1100 + 1500, abs=40))


def test_a_spent_budget_a_bad_body_and_a_dead_server_cost_nothing(stand_in):
    async def turned_away(url):
        async with gateway("claude", url) as client:
            assert (await client.ask(tools=5))[0] == 400
            answers = [await client.ask()]
            client.meter.exhausted = True
            answers.append(await client.ask())
        assert not client.meter.charges
        return answers

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        dead, spent = asyncio.run(turned_away(f"http://127.0.0.1:{unused.getsockname()[1]}"))
    assert dead[0] == 502 and "can't reach 127.0.0.1" in dead[1]
    assert spent[0] == 400 and "budget is spent" in spent[1]


def test_nothing_that_a_shell_sends_breaks_the_gateway_or_shrinks_a_reservation(stand_in):
    async def oddities():
        async with gateway("claude", stand_in.url) as client:
            for more in ({"max_tokens": -9}, {"max_tokens": 10**400}, {"max_tokens": 1e999}, {"model": "\ud800" * 999}):
                await client.ask(**more)
            reader, writer = await asyncio.open_connection("127.0.0.1", int(client.address.url.rpartition(":")[2]))
            head = f"POST /v1/messages HTTP/1.1\r\nHost: x\r\nx-api-key: {client.address.placeholder}\r\n".encode()
            writer.write(head + b'x-odd: \xff\r\nContent-Length: 14\r\n\r\n{"model": "m"}not HTTP\r\n\r\n')
            await reader.read()
            writer.close()
            assert (await client.ask())[0] == 200
        return client.meter

    meter = asyncio.run(oddities())
    assert meter.worst[0] == pytest.approx(meter.worst[-1], rel=0.05)
    assert all(len(charge.model_dump_json()) < 1000 for charge in meter.charges)


def test_a_key_that_cannot_be_sent_is_refused_as_a_key(stand_in, monkeypatch):
    monkeypatch.setitem(globals(), "KEY", "made-up\nkey")
    status, text, meter = ask("claude", stand_in.url)
    assert (status, "made-up" in text, meter.charges) == (401, False, [])


def test_the_worst_case_grows_with_the_request_and_with_a_search_on_the_vendors_side(stand_in):
    plain, long, searching = (
        ask("claude", stand_in.url, **more)[2].worst[0]
        for more in ({}, {"words": "a " * 5000}, {"tools": [{"type": "web_search_20250305"}]})
    )
    assert long - plain == pytest.approx(10_000 * 8 / 1e6, rel=0.01)
    assert searching > 8


def test_the_users_proxy_and_certificates_are_used_and_the_password_is_not_told(tmp_path):
    with vendor_proxy.serve(tmp_path) as proxy:
        assert ask("codex", None, environ=proxy.environ)[0] == 200
        assert [(it.headers["host"], it.path) for it in proxy.seen] == [("api.openai.com", "/v1/responses")]
        with_password = {"HTTPS_PROXY": proxy.environ["HTTPS_PROXY"].replace("//", "//me:made-up-password@")}
        status, text, meter = ask("codex", None, environ=with_password)
    assert (status, meter.charges, len(proxy.seen)) == (502, [], 1)
    assert "certificate" in text and "made-up-password" not in text


def test_a_certificate_file_that_cannot_be_read_is_skipped_as_the_clis_skip_it(tmp_path):
    (tmp_path / "empty.pem").touch()
    with vendor_proxy.serve(tmp_path) as proxy:
        environ = proxy.environ | {"NODE_EXTRA_CA_CERTS": str(tmp_path / "empty.pem")}
        assert ask("codex", None, environ=environ)[0] == 200


def test_a_request_that_is_cut_short_during_the_sign_in_costs_nothing(stand_in):
    slow = Helper(("sh", "-c", "sleep 0.3; echo made-up-token"), frozenset(), "a test", "")

    async def cut_short():
        async with gateway("codex", stand_in.url, credential=slow) as client:
            asking = asyncio.create_task(client.ask())
            while not client.meter.worst:
                await asyncio.sleep(0.01)
            asking.cancel()
        return client.meter.charges

    assert (asyncio.run(cut_short()), stand_in.requests) == ([], [])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 70)), st.sampled_from([b"\n", b"\r\n"]))
def test_events_are_found_however_a_stream_is_divided(cuts, ending):
    stream = ending.join([b": ping", b"", b"event: a", b'data: {"n": 1}', b"", 'data:{"n": "é"}'.encode()])
    found, places = [], [0, *sorted(cuts), len(stream)]
    splitter = RecordSplitter(lambda data: found.append(json.loads(data)))
    for start, end in pairwise(places):
        splitter.feed(stream[start:end])
    splitter.flush()
    assert found == [{"n": 1}, {"n": "é"}]
