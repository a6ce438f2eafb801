"""The readers, on what the real CLIs printed."""

import json
import re
import time
from pathlib import Path

import pytest

from agentteam.agents.accounts import Account
from agentteam.agents.base import ProcessEnd
from agentteam.agents.credentials import Login
from agentteam.agents.events import Activity
from agentteam.config import AgentConfig
from agentteam.core.model import Tokens
from tests.support.clis import KINDS

pytestmark = pytest.mark.quick

CAPTURES = Path(__file__).with_name("captures")


def captured(name, suffix=".jsonl"):
    file = CAPTURES / (name + suffix)
    return file.read_text() if file.exists() else ""


def read(kind, text, code=0, stderr="", model=None):
    cli = AgentConfig(kind=kind, model=model).create()
    reader, activity = cli.open_reader(Account(credential=Login(""), model=model or cli.default_model), {}), Activity()
    doing = [activity.after(event) for line in text.split("\n") for event in reader.feed(line)]
    return reader.result(ProcessEnd(code, stderr)), doing


def replay(name, code=0, model=None, swap=("", "")):
    text = captured(name).replace(*swap)
    return read(name.partition("/")[0], text, code, captured(name, ".stderr"), model)[0]


@pytest.mark.parametrize(
    ("name", "code", "kind"),
    [
        ("claude/success", 0, None),
        ("claude/success", None, None),  # ended by the launcher after its result
        ("claude/success", 1, "crash"),
        ("claude/cut_once", 0, None),
        ("claude/cut_always", 1, "dropped"),
        ("claude/hang_timeout", 1, "dropped"),
        ("claude/refused", 1, "dropped"),
        ("claude/proxy_denied", 1, "dropped"),
        ("claude/http400_credit", 1, "quota"),
        ("claude/http400_too_long", 1, "refused"),
        ("claude/http401", 1, "auth"),
        ("claude/no_key", 1, "auth"),
        ("claude/http429_retry_after_120", 1, "overload"),
        ("claude/http500_retries2", 1, "overload"),
        ("claude/http529", 1, "overload"),
        ("claude/unknown_model", 1, "model"),
        ("claude/max_turns", 1, "crash"),
        ("claude/sigint", 0, "crash"),
        ("claude/sigterm", 143, "crash"),
        ("codex/success", 0, None),
        ("codex/success_gpt-5.4", 0, None),
        ("codex/stream_cut_then_success", 0, None),
        ("codex/conn_refused_bounded", 1, "dropped"),
        ("codex/stream_cut", 1, "dropped"),
        ("codex/stream_stall", 1, "dropped"),
        ("codex/http_400", 1, "refused"),
        ("codex/prompt_too_long", 1, "refused"),
        ("codex/http_401", 1, "auth"),
        ("codex/no_key_custom_provider", 1, "auth"),
        ("codex/http_429", 1, "overload"),
        ("codex/http_500", 1, "overload"),
        ("codex/http_429_quota", 1, "quota"),
        ("codex/unknown_model", 1, "model"),
        ("codex/not_git_repo", 1, "startup"),
        ("codex/sigterm", 1, "crash"),
        ("gemini/success", 0, None),
        ("gemini/bad_key_400", 144, "auth"),
        ("gemini/no_key", 41, "auth"),
        ("gemini/daily_quota_429", 173, "quota"),
        ("gemini/rate_limit_429", 173, "overload"),
        ("gemini/rate_limit_429_retryinfo", 173, "overload"),
        ("gemini/server_500", 244, "overload"),
        ("gemini/overloaded_503", 247, "overload"),
        ("gemini/connection_refused", 1, "dropped"),
        ("gemini/midstream_disconnect", 1, "dropped"),
        ("gemini/empty_response", 0, "dropped"),
        ("gemini/blocked_prompt", 0, "dropped"),  # the CLI words it as a broken stream
        ("gemini/unknown_model", 1, "model"),
        ("gemini/loop_detected", 0, "crash"),
        ("gemini/turn_limit", 53, "crash"),
        ("gemini/sigterm", 143, "crash"),
        ("gemini/no_prompt", 42, "startup"),
        ("gemini/bad_settings", 52, "startup"),
        ("gemini/untrusted_folder", 55, "startup"),
    ],
)
def test_each_ending_gets_its_kind(name, code, kind):
    assert captured(name) or captured(name, ".stderr")
    failure = replay(name, code).failure
    assert (failure and failure.kind) == kind


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("claude/http401", "ANTHROPIC_API_KEY"),
        ("codex/http_401", "codex login"),
        ("gemini/bad_key_400", "GEMINI_API_KEY"),
        ("gemini/unknown_model", "gemini/MODEL"),
        ("codex/http_429_quota", "add credit"),
    ],
)
def test_a_failure_that_pauses_a_run_names_the_fix(name, fix):
    assert fix in replay(name, 1).failure.message


def test_a_suggested_wait_becomes_a_time():
    assert replay("gemini/rate_limit_429_retryinfo", 173).failure.resets_at == pytest.approx(time.time() + 2, abs=5)


@pytest.mark.parametrize(
    ("name", "tokens", "reply"),
    [
        ("claude/success", Tokens(input=64200, cached=60000, output=100), "All done."),
        ("claude/partial", Tokens(input=64200, cached=60000, output=100), "a\u2028b"),
        ("codex/success_tools", Tokens(input=4000, cached=1600, output=200), "ok"),
        ("gemini/success", Tokens(input=2000, cached=800, output=500), "All done."),  # 400 of it is thinking
    ],
)
def test_tokens_are_counted_once(name, tokens, reply):
    report = replay(name)
    assert (report.tokens, report.reply) == (tokens, reply)
    assert report.cost_usd > 0


def test_a_second_result_replaces_the_first():
    assert replay("claude/bg_short").tokens.output == 150


def test_a_killed_claude_is_charged_for_what_it_had_used():
    before_result = captured("claude/partial").rstrip("\n").rpartition("\n")[0]
    report, _ = read("claude", before_result.replace("claude-opus-5-6", "claude-opus-4-6"), None)
    assert report.failure
    assert report.tokens == Tokens(input=64200, cached=60000, output=100)
    assert report.cost_usd == pytest.approx((200 * 5 + 4000 * 6.25 + 60000 * 0.5 + 100 * 25) / 1e6)


@pytest.mark.parametrize("name", ["codex/sigterm", "codex/stream_cut", "gemini/midstream_stall"])
def test_usage_that_the_stream_does_not_tell_is_unknown(name):
    report = replay(name, None)
    assert (report.tokens, report.cost_usd) == (None, None)


@pytest.mark.parametrize("name", ["claude/http401", "codex/http_429", "gemini/overloaded_503", "gemini/no_key"])
def test_an_attempt_that_was_turned_away_is_free(name):
    assert replay(name, 1).cost_usd == 0


def test_a_model_without_a_price_costs_an_unknown_amount():
    guessed = captured("claude/success").replace("claude-opus-5-6", "nameless-1").replace('"list"', '"unknown"')
    reports = [
        read("claude", guessed)[0],
        replay("codex/success", model="nameless-1"),
        replay("gemini/success", swap=("gemini-3.1-pro-preview", "nameless-1")),
    ]
    assert [(report.tokens.input > 0, report.cost_usd) for report in reports] == [(True, None)] * 3


def test_an_answer_from_a_server_that_counts_nothing_is_not_free():
    for kind in KINDS:
        report, _ = read(kind, re.sub(r'([tT]okens|cached)":\d+', r'\1":0', captured(f"{kind}/success")))
        assert (report.failure, report.tokens, report.cost_usd) == (None, None, None)


def test_claudes_own_list_price_serves_for_a_model_newer_than_the_table():
    assert replay("claude/success", swap=("claude-opus-5-6", "claude-future-9")).cost_usd == 0.0348


@pytest.mark.parametrize(
    ("name", "asked", "model", "served"),
    [
        ("claude/success", "opus", "claude-opus-5-6", None),
        ("claude/success", "claude-opus-5-6[1m]", "claude-opus-5-6[1m]", None),
        ("claude/success", "claude-opus-5-6-20261001", "claude-opus-5-6-20261001", None),
        ("claude/success", "claude-opus-5", "claude-opus-5", "claude-opus-5-6"),
        ("gemini/auto_routed", "auto", "gemini-3.1-pro-preview-customtools", None),
        ("gemini/auto_routed", "gemini-3.1-pro-preview", "gemini-3.1-pro-preview", None),
        ("gemini/success", "gemini-3-pro-preview", "gemini-3-pro-preview", "gemini-3.1-pro-preview"),
    ],
)
def test_only_a_different_model_counts_as_a_substitute(name, asked, model, served):
    report = replay(name, model=asked)
    assert (report.model, report.served_model) == (model, served)


@pytest.mark.parametrize(
    ("name", "swap"),
    [
        ("claude/success", ('"name":"Bash"', '"name":"WebSearch"')),
        ("claude/success", ('"webSearchRequests":0', '"webSearchRequests":1')),
        ("codex/success_tools", ("file_change", "web_search")),
        ("gemini/success", ('"read_file"', '"google_web_search"')),
    ],
)
def test_a_search_is_flagged(name, swap):
    assert (replay(name).searched, replay(name, swap=swap).searched) == (False, True)


@pytest.mark.parametrize(
    ("name", "words"), [("claude/success", "All done."), ("codex/success_tools", "ok"), ("gemini/success", "done.")]
)
def test_an_answer_about_limits_is_no_failure(name, words):
    answer = "You've hit your usage limit means a 429: rate limit or quota exceeded, or an IneligibleTierError."
    report = replay(name, swap=(f'"{words}"', json.dumps(answer)))
    assert report.failure is None
    assert answer in report.reply


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("claude/partial", ["hi", "Bash true"]),
        ("codex/success_tools", ["edit /workspace/n.md", "shell exit 3"]),
        ("gemini/success", ["Writing it now.", "write_file analysis.md"]),
    ],
)
def test_events_become_activity(name, lines):
    _, activity = read(name.partition("/")[0], captured(name))
    assert set(lines) <= set(activity)


@pytest.mark.parametrize("kind", KINDS)
def test_prose_in_place_of_events_is_a_clear_failure(kind):
    report, _ = read(kind, "Sure! The answer is \x1b[31m42.\n")
    assert report.failure.kind == "crash"
    assert "JSON events" in report.failure.message
    assert "\\x1b[31m42" in report.failure.message
    assert report.cost_usd is None


@pytest.mark.parametrize("kind", KINDS)
def test_a_stray_line_among_the_events_does_no_harm(kind):
    assert read(kind, "An update is available!\n" + captured(f"{kind}/success"))[0].failure is None


@pytest.mark.parametrize("kind", KINDS)
def test_a_silent_exit_is_no_success(kind):
    assert read(kind, "")[0].failure.kind == "startup"


def test_an_ineligible_google_account_is_told_both_ways_on():
    stderr = "IneligibleTierError: no.\n    at setupUser (file:///gemini.js:1:1)\n"
    failure = read("gemini", "", 1, stderr)[0].failure
    assert failure.kind == "auth"
    assert "GEMINI_API_KEY" in failure.message
    assert "agy" in failure.message


def dirs(value):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield value, key
            yield from dirs(inner)


@pytest.mark.parametrize("name", ["claude/partial", "claude/http529", "codex/success_tools", "gemini/success"])
def test_no_misshapen_event_is_a_traceback(name):
    lines = captured(name).rstrip("\n").split("\n")
    events = [json.loads(line) for line in lines]
    for holder, key in list(dirs(events)):
        kept = holder[key]
        for odd in (None, "text", [1], 10**400, float("nan")):
            holder[key] = odd
            report, _ = read(name.partition("/")[0], "\n".join(map(json.dumps, events)))
            assert report.cost_usd is None or 0 <= report.cost_usd < 100
        holder[key] = kept
