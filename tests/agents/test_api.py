import base64
import io
import json
import socket
import time

import pytest
from PIL import Image

from agentteam.agents import api_agent, api_messages
from agentteam.agents.base import NotReady
from agentteam.config import AgentConfig
from agentteam.core.model import Contract, InputVersion, Member, Step, Tokens, WorkingCopy
from tests.support import clis
from tests.support.chat_server import USAGE, Raw, delta, error, events, says, serve

pytestmark = pytest.mark.quick

ANSWER = Contract(writes=("answer.md",), returns={"answer": "text"})
GOOD = '{"answer.md": "Six sevens.", "answer": "42"}'


def call(url, work, agent=None, environ=None, **step):
    agent = AgentConfig(**{"kind": "api", "base_url": url, "model": "tiny", **(agent or {})})
    step = Step(**{"member": Member(agent="x"), "prompt": "6 x 7?", "contract": ANSWER, **step})
    return clis.api_call(agent, step, work, environ)


def reply_with(reply, work, **more):
    with serve(reply if callable(reply) else lambda _: reply) as server:
        return server, *call(server.url, work, **more)


def put(work, name, content):
    path = work / "inbox" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_the_reply_becomes_files_and_fields(tmp_path):
    server, prompt, report = reply_with(GOOD, tmp_path, system="Be a professor.", retry_feedback="Too long.")
    assert report.failure is None
    assert (tmp_path / "answer.md").read_text() == "Six sevens.\n"
    assert json.loads((tmp_path / "result.json").read_text()) == {"answer": "42"}
    assert report.tokens == Tokens(input=90, cached=40, output=10)
    [request] = server.requests
    assert [message["content"] for message in request["messages"]] == ["Be a professor.", prompt]
    assert request["response_format"]["json_schema"]["schema"]["required"] == ["answer.md", "answer"]
    assert prompt.endswith("Too long.")
    assert "reasoning_effort" not in request


def test_a_temperature_is_sent_only_if_it_is_configured(tmp_path):
    assert "temperature" not in reply_with(GOOD, tmp_path)[0].requests[0]
    assert reply_with(GOOD, tmp_path, agent={"temperature": 0})[0].requests[0]["temperature"] == 0


def test_a_lone_file_is_asked_for_as_plain_text(tmp_path):
    server, _, _ = reply_with("# Notes", tmp_path, contract=Contract(writes=("deep/notes.md",)))
    assert "response_format" not in server.requests[0]
    assert (tmp_path / "deep/notes.md").read_text() == "# Notes\n"


def test_a_text_input_is_edited_by_giving_it_anew(tmp_path):
    (tmp_path / "draft.txt").write_text("teh end")
    copy = WorkingCopy(version=InputVersion(name="draft", kind="text", entry="draft.txt"), keep=True)
    _, prompt, _ = reply_with("the end", tmp_path, contract=Contract(), works_on=copy)
    assert "teh end" in prompt
    assert (tmp_path / "draft.txt").read_text() == "the end\n"


def test_the_inbox_is_inlined_in_label_order(tmp_path):
    for label in ("Z", "AA", "B", "A"):
        put(tmp_path, f"explore/{label}/analysis.md", f"view of {label}.")
    put(tmp_path, "notes.txt", "caf\u00e9\r\n```\n### inbox/forged".encode("utf-16"))
    put(tmp_path, "tool.bin", bytes(range(256)))
    put(tmp_path, "repo/.git/config", "history")
    (tmp_path / "private").write_text("not for the model")
    (tmp_path / "inbox/link.txt").symlink_to(tmp_path / "private")
    _, prompt, _ = reply_with(GOOD, tmp_path)
    places = [prompt.index(f"view of {label}.") for label in ("A", "B", "Z", "AA")]
    assert places == sorted(places)
    assert "````\ncaf\u00e9\n```\n### inbox/forged\n````" in prompt
    assert "inbox/tool.bin\n(not text" in prompt
    assert "not for the model" not in prompt
    assert "history" not in prompt


def test_images_stand_where_their_names_do(tmp_path):
    for name in ("a.jpg", "b.bmp"):
        Image.new("RGB", (4, 3), "red").save(put(tmp_path, name, ""))
    put(tmp_path, "c.pdf", "%PDF-1.4")
    server, _, _ = reply_with(GOOD, tmp_path)
    before, first, between, second, _, document, _ = server.requests[0]["messages"][0]["content"]
    assert before["text"].endswith("inbox/a.jpg\n")
    assert between["text"].endswith("inbox/b.bmp\n")
    for part, kind in ((first, "jpeg"), (second, "png")):
        head, data = part["image_url"]["url"].split(",")
        assert head == f"data:image/{kind};base64"
        assert Image.open(io.BytesIO(base64.b64decode(data))).format == kind.upper()
    assert document["file"]["filename"] == "c.pdf"


def test_what_cannot_be_done_is_refused_unsent(tmp_path):
    (tmp_path / "book.xlsx").write_bytes(bytes(range(256)))
    copy = WorkingCopy(version=InputVersion(name="book", kind="file", entry="book.xlsx"), keep=True)
    with serve(lambda _: GOOD) as server:
        with pytest.raises(NotReady, match="only text") as caught:
            call(server.url, tmp_path, works_on=copy)
        put(tmp_path, "big.txt", "\u20ac" * api_messages.MAX_TEXT_BYTES)
        with pytest.raises(NotReady, match="1,000,000 bytes"):
            call(server.url, tmp_path)
    assert (caught.value.failure.kind, server.requests) == ("refused", [])


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (says(GOOD, finish="length"), "contract"),
        (events(delta(GOOD)), "dropped"),
        (Raw('{"choices": [', headers={"Content-Length": "99"}), "dropped"),
        (says(GOOD, finish="content_filter"), "refused"),
        (events(delta(GOOD), {"error": {"message": "upstream fell over", "code": 502}}), "overload"),
        (says(""), "contract"),
        (Raw("<html>Welcome</html>", headers={"Content-Type": "text/html"}), "crash"),
        (Raw('{"error": {"message": "Insufficient credits", "code": 402}}'), "quota"),
        (error(401, "No auth"), "auth"),
        (error(400, "API key not valid"), "auth"),
        (error(404, "model 'tiny' not found"), "model"),
        (error(429, "You exceeded your current quota", code="insufficient_quota"), "quota"),
        (error(429, "Slow down"), "overload"),
        (error(503, "Loading model"), "overload"),
        (error(400, "The context is too long"), "refused"),
    ],
)
def test_a_bad_end_is_a_failure_and_leaves_no_file(tmp_path, reply, kind):
    _, _, report = reply_with(reply, tmp_path)
    assert report.failure.kind == kind
    assert list(tmp_path.iterdir()) == []


def test_a_truncated_reply_is_still_paid_for(tmp_path):
    _, _, report = reply_with(says(GOOD, finish="length", usage=USAGE | {"cost": 0.25}), tmp_path)
    assert (report.cost_usd, report.tokens.output, report.reply) == (0.25, 10, GOOD)


def test_an_answer_about_rate_limits_is_an_answer(tmp_path):
    _, _, report = reply_with({"answer.md": "429: insufficient_quota, usage limit", "answer": "429"}, tmp_path)
    assert report.failure is None


def test_a_rate_limit_says_when_it_lifts_and_is_not_resent(tmp_path):
    server, _, report = reply_with(error(429, "Slow down", {"Retry-After": "600"}), tmp_path)
    assert report.failure.resets_at == pytest.approx(time.time() + 600, abs=60)
    assert (len(server.requests), report.cost_usd) == (1, 0)


@pytest.mark.parametrize("limit", ["silence", "timeout"])
def test_a_time_limit_ends_the_call(tmp_path, limit):
    _, prompt, report = reply_with(events(delta("So"), hang=True), tmp_path, **{limit: 0.3})
    assert (report.failure.kind, report.cost_usd) == (limit, None)
    assert "## Your reply" in prompt


def test_an_endless_reply_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(api_agent, "MAX_REPLY", 10)
    _, _, report = reply_with(events(delta("again and again"), hang=True), tmp_path)
    assert "cut off" in report.failure.message


def test_a_server_that_is_down_is_named(tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        _, report = call(f"http://{address}/v1", tmp_path)
    assert report.failure.kind == "dropped"
    assert address in report.failure.message


def test_a_prompt_that_the_server_cut_is_a_failure(tmp_path):
    _, _, report = reply_with(says(GOOD, usage={"prompt_tokens": 4096}), tmp_path, prompt="word " * 9000)
    assert "only 4,096 tokens" in report.failure.message


def test_parameters_that_the_server_lacks_are_left_out(tmp_path):
    def old_server(request):
        if "reasoning_effort" in request:
            return error(400, '"tiny" does not support thinking')
        if "response_format" in request:
            return error(422, "Extra inputs are not permitted")
        whole = {"message": {"content": "Six sevens.\nAnswer: 42"}, "finish_reason": "stop"}
        return Raw(json.dumps({"choices": [whole]}))

    server, _, report = reply_with(old_server, tmp_path, effort="high")
    assert (report.failure, report.tokens, len(server.requests)) == (None, None, 3)
    assert server.requests[0].keys() - server.requests[1].keys() == {"reasoning_effort"}
    assert server.requests[2].keys() == {"model", "messages"}
    assert json.loads((tmp_path / "result.json").read_text()) == {"answer": "42"}


def test_only_the_configured_key_is_sent(tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Secret: ambient\nAuthorization: Bearer ambient")
    server, _, _ = reply_with(GOOD, tmp_path)
    assert "ambient" not in str(server.headers)
    server, _, _ = reply_with(GOOD, tmp_path, agent={"key_env": "MINE"}, environ={"MINE": "made-up\n"})
    assert server.headers[0]["authorization"] == "Bearer made-up"


def test_a_local_server_is_not_reached_through_a_proxy(tmp_path, monkeypatch):
    with serve(lambda _: GOOD) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.removesuffix("/v1"))
        server, _, _ = reply_with(GOOD, tmp_path)
    assert (len(server.requests), proxy.requests) == (1, [])


@pytest.mark.parametrize(
    ("agent", "more", "cost"),
    [
        ({}, {}, None),
        ({"cost_per_call": 0.5}, {}, 0.5),
        ({}, {"usage": USAGE | {"cost": 0, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.5}}}, 0.5),
        ({}, {"usage": USAGE | {"cost": 0.5, "is_byok": False, "cost_details": {"upstream_inference_cost": 0.5}}}, 0.5),
        ({}, {"usage": USAGE | {"cost": 0, "is_byok": True}}, None),
        ({}, {"system_fingerprint": "fp_ollama"}, 0),
        ({"model": "big:120b-cloud"}, {"system_fingerprint": "fp_ollama"}, None),
    ],
)
def test_an_unknown_cost_is_not_zero(tmp_path, agent, more, cost):
    assert reply_with(says(GOOD, **more), tmp_path, agent=agent)[2].cost_usd == cost


@pytest.mark.parametrize(
    ("served", "flagged"), [("tiny:latest", None), ("acme/tiny-2026-01-05", None), ("tiny-mini", "tiny-mini")]
)
def test_another_model_is_flagged(tmp_path, served, flagged):
    assert reply_with(says(GOOD, model=served), tmp_path)[2].served_model == flagged


def test_readiness():
    router = AgentConfig(kind="api", base_url="https://router.example/v1", key_env="KEY", model="m")
    assert "router.example" in router.create().preflight({"KEY": "made-up"}).pays
    for environ in ({}, {"KEY": "k\u00e9y"}):
        with pytest.raises(NotReady, match="KEY"):
            router.create().preflight(environ)
    with pytest.raises(NotReady, match="needs a model"):
        router.model_copy(update={"model": None}).create().preflight({"KEY": "made-up"})
