"""The vendors' errors, as each kind of agent meets them: the real CLIs, an API agent and the image model."""

import asyncio
import os
from pathlib import Path

import pytest

from agentteam.agents import image_model
from agentteam.agents.prices import PriceList
from agentteam.agents.settings import ImageTool
from agentteam.config import AgentConfig
from agentteam.core.model import Member, Step
from agentteam.rehearsal import Response, StandIn
from tests.support import vendor_proxy
from tests.support.clis import KEYS, api_call, attempt, pointed_at
from tests.support.tools import require


def error(status, message, **more):
    return Response({"error": {"message": message, **more}}, status=status)


def google(status, name, message):
    return Response({"error": {"code": status, "status": name, "message": message}}, status=status)


FREE_KEY = google(
    429,
    "RESOURCE_EXHAUSTED",
    "You exceeded your current quota, please check your plan and billing details.\n* Quota exceeded for metric: "
    "generativelanguage.googleapis.com/generate_content_free_tier_requests, limit: 0, model: gemini-3.1-pro\n"
    "Please retry in 2.5s.",
)
LOCATION = google(400, "FAILED_PRECONDITION", "User location is not supported for the API use.")
SPENDING_CAP = google(429, "RESOURCE_EXHAUSTED", "Quota exceeded: spending cap reached")
NO_CREDITS = google(400, "INVALID_ARGUMENT", "Your prepayment credits are depleted.")
OLD_CODEX = error(400, "The 'gpt-9' model requires a newer version of Codex.", type="invalid_request_error")
DISABLED = error(400, "This organization has been disabled.", type="invalid_request_error")
SAFEGUARD = error(400, "We've limited access to this content for safety reasons.", code="invalid_prompt")


@pytest.mark.parametrize(
    ("cli", "response", "kind", "fix"),
    [
        ("gemini", FREE_KEY, "model", "Flash"),
        ("gemini", LOCATION, "auth", "country"),
        ("codex", OLD_CODEX, "model", "Update"),
        ("codex", SAFEGUARD, "refused", ""),
        ("claude", DISABLED, "auth", "another key"),
        ("gemini", SPENDING_CAP, "quota", ""),
        ("claude", NO_CREDITS, "quota", ""),
    ],
)
def test_a_cli_an_api_agent_and_the_image_model_agree(cli, response, kind, fix, tmp_path):
    with StandIn(faults=lambda _: response) as stand_in:
        by_cli = attempt(tmp_path, pointed_at(stand_in, cli)).report
        api = AgentConfig(kind="api", model="m", base_url=f"{stand_in.url}/v1")
        _, by_api = api_call(api, Step(member=Member(agent="x"), prompt="Hello."), tmp_path)
        drawn = asyncio.run(image_model.draw(ImageTool(base_url=stand_in.url), KEYS, PriceList(), "A cat.", None))
    for failure in (by_cli.failure, by_api.failure, drawn.failure):
        assert failure.kind == kind and fix in failure.message, failure


@pytest.mark.parametrize(
    ("cli", "response", "kind", "fix"),
    [
        ("claude", error(429, "Error", type="rate_limit_error"), "overload", "not your usage limit"),
        ("codex", error(429, "Not included.", type="usage_not_included"), "auth", "`auth: key`"),
    ],
)
def test_errors_that_only_a_login_gets(cli, response, kind, fix, tmp_path):
    require(cli)
    vendor_proxy.log_in(Path.home())
    with vendor_proxy.serve(tmp_path) as vendors:
        vendors.fault = response
        failure = attempt(tmp_path, AgentConfig(kind=cli), environ=os.environ | KEYS | vendors.environ).report.failure
    assert failure.kind == kind and fix in failure.message, failure


SAFEGUARDS = {
    "claude": [
        {
            "type": "message_start",
            "message": {
                "id": "m",
                "role": "assistant",
                "model": "claude-opus-4-6",
                "content": [],
                "usage": {"input_tokens": 9, "output_tokens": 0},
            },
        },
        {"type": "message_delta", "delta": {"stop_reason": "refusal"}, "usage": {"output_tokens": 1}},
        {"type": "message_stop"},
    ],
    "codex": [
        {"type": "response.incomplete", "response": {"id": "r", "incomplete_details": {"reason": "content_filter"}}}
    ],
    "gemini": [{"candidates": [{"finishReason": "SAFETY", "content": {"role": "model", "parts": []}}]}],
}


@pytest.mark.parametrize("cli", SAFEGUARDS)
def test_a_safeguard_inside_a_reply_is_a_refusal_and_no_outage(cli, tmp_path):
    with StandIn(faults=lambda _: Response(events=SAFEGUARDS[cli])) as stand_in:
        failure = attempt(tmp_path, pointed_at(stand_in, cli)).report.failure
    assert failure.kind == "refused", failure
