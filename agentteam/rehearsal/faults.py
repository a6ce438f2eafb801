"""The errors that the mock server can give, each in the format of the vendor that it is imitating."""

import itertools
import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from agentteam.core import seeds
from agentteam.rehearsal.script import Request, Response

Fault = Literal[
    "bad_key", "unknown_model", "too_long", "quota", "rate_limit", "overload", "server_error", "cut", "stall"
]
Faults = Callable[[Request], Fault | Response | None]
TRANSIENT: tuple[Fault, ...] = ("rate_limit", "overload", "server_error", "cut")
QUOTA_RESETS_IN = 3600  # seconds


class _Error(NamedTuple):
    status: int
    name: str
    message: str


_ERRORS: dict[str, dict[Fault, _Error]] = {
    "anthropic": {
        "bad_key": _Error(401, "authentication_error", "invalid x-api-key"),
        "unknown_model": _Error(404, "not_found_error", "model: MODEL"),
        "too_long": _Error(400, "invalid_request_error", "prompt is too long: 2000000 tokens > 1000000 maximum"),
        "quota": _Error(400, "invalid_request_error", "Your credit balance is too low to access the API."),
        "rate_limit": _Error(429, "rate_limit_error", "This request would exceed your rate limit."),
        "overload": _Error(529, "overloaded_error", "Overloaded"),
        "server_error": _Error(500, "api_error", "Internal server error"),
    },
    "openai": {
        "bad_key": _Error(401, "invalid_api_key", "Incorrect API key provided."),
        "unknown_model": _Error(404, "model_not_found", "The model `MODEL` does not exist."),
        "too_long": _Error(400, "context_length_exceeded", "Your input exceeds the context window."),
        "quota": _Error(429, "insufficient_quota", "You exceeded your current quota. Check your billing details."),
        "rate_limit": _Error(429, "rate_limit_exceeded", "Rate limit reached."),
        "overload": _Error(503, "server_error", "The engine is overloaded."),
        "server_error": _Error(500, "server_error", "The server had an error."),
    },
    "google": {
        "bad_key": _Error(400, "INVALID_ARGUMENT", "API key not valid. Please pass a valid API key."),
        "unknown_model": _Error(404, "NOT_FOUND", "models/MODEL is not found for API version v1beta."),
        "too_long": _Error(400, "INVALID_ARGUMENT", "The input token count exceeds the maximum allowed."),
        "quota": _Error(429, "RESOURCE_EXHAUSTED", "You have exhausted your daily quota on this model."),
        "rate_limit": _Error(429, "RESOURCE_EXHAUSTED", "Resource has been exhausted (e.g. check quota)."),
        "overload": _Error(503, "UNAVAILABLE", "The model is overloaded."),
        "server_error": _Error(500, "INTERNAL", "An internal error has occurred."),
    },
}


def in_order(*faults: Fault | Response | None) -> Faults:
    """Give the first requests these faults, one each. A request with None is served, and so is every later one."""
    remaining = iter(faults)
    return lambda request: next(remaining, None)


def transient(share: float, seed: int) -> Faults:
    """Fail about `share` of the requests with a mix of transient faults."""
    numbers = itertools.count()

    def pick(request: Request) -> Fault | None:
        number = next(numbers)
        chance = int(seeds.digest(seed, "fails", number), 16) / 2**256
        return seeds.shuffled(TRANSIENT, seed, "fault", number)[0] if chance < share else None

    return pick


def refusal(fault: Fault, request: Request) -> Response:
    if fault == "quota" and (spent := _subscription_spent(request)):
        return spent
    status, name, message = _ERRORS[request.vendor][fault]
    error: dict[str, Any] = {"message": message.replace("MODEL", request.model)}
    if request.vendor != "google":
        return Response({"type": "error", "error": error | {"type": name, "code": name}}, status=status)
    if fault == "quota":
        violation = {"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}
        error["details"] = [{"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [violation]}]
    return Response({"error": error | {"code": status, "status": name}}, status=status)


def _subscription_spent(request: Request) -> Response | None:
    """Return the quota error for a login, which says when the quota resets. A request on a key gets None."""
    resets_at = int(time.time()) + QUOTA_RESETS_IN
    if "chatgpt-account-id" in request.headers:
        error = {"type": "usage_limit_reached", "plan_type": "plus", "resets_at": resets_at}
        return Response({"error": error}, status=429)
    if "oauth" in request.headers.get("anthropic-beta", ""):
        limit = {"status": "rejected", "reset": str(resets_at), "representative-claim": "five_hour"}
        return Response(
            {"type": "error", "error": {"type": "rate_limit_error", "message": "Error"}},
            status=429,
            headers={f"anthropic-ratelimit-unified-{name}": value for name, value in limit.items()},
        )
    return None
