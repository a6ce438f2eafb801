"""What the mock model does: the tool calls of each turn, the content that it makes up, and the errors it can give."""

import base64
import hashlib
import io
import itertools
import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from shlex import quote
from typing import Any, Literal, NamedTuple

from agentteam.agents.contract import RESULT_FILE, Briefing, recognise
from agentteam.core import seeds
from agentteam.core.model import READABLE, Tokens, is_image

USAGE = Tokens(input=1000, cached=400, output=50)  # what every reply claims to have used
REASONING = 20  # the share of that output which is reported as reasoning
NOTICE = "This is a rehearsal: no model wrote this, and it says nothing about the task."
_MOST_READS = 40


@dataclass(frozen=True)
class Request:
    path: str  # without the query
    headers: Mapping[str, str]  # names in lower case
    body: dict[str, Any]

    @property
    def vendor(self) -> str:
        """The vendor whose API format the request has: anthropic, google or openai."""
        if self.path.endswith("/messages"):
            return "anthropic"
        return "google" if ":" in self.path else "openai"

    @property
    def model(self) -> str:
        return str(self.body.get("model") or self.path.rpartition("/")[2].partition(":")[0])

    @property
    def text(self) -> str:
        """Every string in the body, for a test to search."""
        return "\n".join(_strings(self.body))


@dataclass(frozen=True)
class Response:
    """One JSON `body`, or else a stream of server-sent `events`."""

    body: Any = None
    events: Sequence[Mapping[str, Any] | str] = ()  # a string is sent as it is
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)

    def chunks(self) -> list[bytes]:
        return [_event(event) for event in self.events] or [json.dumps(self.body).encode()]


@dataclass(frozen=True)
class Script:
    """How the mock model behaves."""

    commands: Sequence[str] = ()  # shell commands to run first, one to a turn
    meet_contract: bool = True
    reply: str = "This was a rehearsal. No model was asked, and nothing was solved."
    served_model: str | None = None  # the name to answer under, if not the one asked for


Route = Callable[[Request, Script], Response]


def _event(event: Mapping[str, Any] | str) -> bytes:
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def _strings(value: Any) -> Iterable[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


def example(schema: Mapping[str, Any]) -> Any:
    """Make up a value that fits a JSON schema from `contract.json_schema`."""
    match schema.get("type"):
        case "object":
            return _record(schema.get("properties", {}))
        case "array":
            return [example(schema["items"])]
        case "boolean":
            return True
        case "number" | "integer":
            return 0.9 if schema.get("maximum") == 1 else 1
    return schema["enum"][0] if "enum" in schema else "rehearsal"


def _record(properties: Mapping[str, Any]) -> dict[str, Any]:
    record = {name: example(inner) for name, inner in properties.items()}
    if all(isinstance(vote, dict) and "credits" in vote for vote in record.values()):
        # A ballot. Its credits differ, so that a tally has a winner, and stay within the 100 allowed.
        for place, vote in enumerate(record.values()):
            vote["credits"] = 200 * (len(record) - place) // (len(record) * (len(record) + 1))
    return record


def picture(name: str, seed: str) -> bytes:
    """Draw a small labelled image, in the format of `name`'s suffix and in a colour that the seed picks."""
    from PIL import Image, ImageDraw

    red, green, blue = (128 + byte // 2 for byte in hashlib.sha256(seed.encode(errors="replace")).digest()[:3])
    image = Image.new("RGB", (96, 64), (red, green, blue))
    ImageDraw.Draw(image).text((24, 26), "rehearsal", fill="black")
    data = io.BytesIO()
    image.save(data, READABLE[PurePosixPath(name).suffix.lower()])
    return data.getvalue()


@dataclass(frozen=True)
class Action:
    verb: Literal["read", "look", "write", "shell"]
    subject: str  # a path, or a shell command
    content: str = ""

    def as_shell(self) -> str:
        """Express the action as a shell command, for an agent whose file tools we don't know."""
        path = quote(f"./{self.subject}")
        folder = f"mkdir -p {quote('./' + self.subject.rpartition('/')[0])}; " if "/" in self.subject else ""
        return {
            "read": f"head -c 20000 {path}",
            "look": f"ls {path}",
            "write": f"{folder}printf %s {quote(self.content)} > {path}",
            "shell": self.subject,
        }[self.verb]


def actions(request: Request, script: Script, said: Iterable[str], turn: int) -> list[Action]:
    """Return the tool calls of a turn, counted from 0, or none when all is done. `said` is the user's messages."""
    turns = [[Action("shell", command)] for command in script.commands]
    briefing = next(filter(None, map(recognise, said)), None)
    if briefing and script.meet_contract:
        turns += filter(None, [_reading(briefing), _writing(briefing, request)])
    return turns[turn] if turn < len(turns) else []


def _reading(briefing: Briefing) -> list[Action]:
    paths = [*filter(None, [briefing.edits, briefing.works_in]), *briefing.inbox][:_MOST_READS]
    return [
        Action("shell", f"ls {quote('./' + path)}")
        if path.endswith("/")
        else Action("look" if is_image(path) else "read", path)
        for path in paths
    ]


def _writing(briefing: Briefing, request: Request) -> list[Action]:
    steps = [Action("write", name, NOTICE + "\n") for name in briefing.writes if not is_image(name)]
    if briefing.schema:
        steps.append(Action("write", RESULT_FILE, json.dumps(example(briefing.schema)) + "\n"))
    commands = [_draw(name, briefing, request) for name in briefing.writes if is_image(name)]
    if edited := briefing.edits:
        target = edited + "REHEARSAL.md" if edited.endswith("/") else edited
        append = f"printf '\\n%s\\n' {quote(NOTICE)} >> {quote(target)}"
        commands.append(_draw(edited, briefing, request) if is_image(edited) else append)
    # One command line, because some CLIs run a turn's calls at the same time.
    return [*steps, Action("shell", " && ".join(commands))] if commands else steps


def _draw(name: str, briefing: Briefing, request: Request) -> str:
    folder = f"mkdir -p {quote('./' + name.rpartition('/')[0])} && " if "/" in name else ""
    if briefing.image_tool:
        own = briefing.edits or briefing.works_in or ""
        source = f"--from {quote(own)} " if is_image(own) else ""
        # Each vendor words it differently, so that a panel's candidates differ.
        instruction = f"This is a rehearsal for {request.vendor}. Make any visible change."
        return f"{folder}edit-image {source}--to {quote(name)} {quote(instruction)}"
    # The request holds the image that the agent just looked at, so each round gets another colour.
    data = base64.b64encode(picture(name, name + request.text)).decode()
    return f"{folder}echo {data} | base64 --decode > {quote(name)}"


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
