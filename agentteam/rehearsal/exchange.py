"""What a route is: a function from a request and the script to a response."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from agentteam.core.model import Tokens

USAGE = Tokens(input=1000, cached=400, output=50)  # what every reply claims to have used
REASONING = 20  # the share of that output which is called reasoning


@dataclass(frozen=True)
class Request:
    path: str  # without the query
    headers: Mapping[str, str]  # names in lower case
    body: dict[str, Any]

    @property
    def vendor(self) -> str:
        """Whose API this is in the style of: anthropic, google or openai."""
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
    """How the made-up model behaves."""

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
