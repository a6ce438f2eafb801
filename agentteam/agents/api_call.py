"""One streamed chat completion from an OpenAI-compatible server, and what its errors mean."""

import asyncio
import os
import re
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import openai

from agentteam.agents import failures
from agentteam.agents.events import Event
from agentteam.agents.prices import terms_of
from agentteam.agents.settings import AgentSettings
from agentteam.core.countdown import Countdown
from agentteam.core.model import Failure, Step
from agentteam.core.text import one_line

MAX_REPLY = 2_000_000  # characters, reasoning included: a local model can loop for ever
_BASIC_PARAMETERS = ("model", "messages", "temperature")  # every server knows these


@dataclass
class Completion:
    """The reply as far as it has arrived."""

    pieces: list[str] = field(default_factory=list)
    size: int = 0
    refusal: str = ""
    finish: str | None = None
    model: str | None = None
    fingerprint: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)
    terms: dict[str, str] = field(default_factory=dict)
    accepted: bool = False  # the server began to answer, so the call may be billed
    reached: bool = True  # false if no connection was ever made
    failure: Failure | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def add(self, chunk: dict[str, Any]) -> str | None:
        """Take a chunk, or a whole completion; return what the model is doing."""
        self.model = _string(chunk.get("model")) or self.model
        self.fingerprint = _string(chunk.get("system_fingerprint")) or self.fingerprint
        self.usage = _record(chunk.get("usage")) or self.usage  # a running total where it repeats
        self.terms |= terms_of(chunk)
        choices = chunk.get("choices")
        choice = _record(choices[0]) if isinstance(choices, list) and choices else {}
        said = _record(choice.get("delta") or choice.get("message"))
        self.finish = _string(choice.get("finish_reason")) or ("stop" if "message" in choice else self.finish)
        self.refusal += _string(said.get("refusal"))
        thought = _string(said.get("reasoning") or said.get("reasoning_content"))
        content = said.get("content")
        if isinstance(content, list):
            content = "".join(_string(_record(part).get("text")) for part in content)
        self.pieces.append(_string(content))
        self.size += len(self.pieces[-1]) + len(thought) + len(_string(said.get("refusal")))
        return "writing its reply" if content else "thinking" if thought else None


def _string(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _record(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


async def complete(
    completion: Completion,
    settings: AgentSettings,
    key: str | None,
    step: Step,
    request: dict[str, Any],
    *,
    local: bool,
    emit: Callable[[Event], None],
) -> None:
    """Fill in `completion` as the reply arrives, so that the caller can charge for it even after a cancellation."""
    request = request | {"stream": True, "stream_options": {"include_usage": True}}
    client = await asyncio.to_thread(_client, settings, key, local)
    doing, deadline = None, Countdown(step.timeout)
    try:
        async with (
            client,
            deadline,
            Countdown(step.silence) as quiet,
            aclosing(_chunks(client, request, completion)) as chunks,
        ):
            async for chunk in chunks:
                quiet.restart()
                if (now := completion.add(chunk)) and now != doing:
                    doing = now
                    emit(Event("status", now))
                if completion.size > MAX_REPLY:
                    completion.finish = "length"
                    break
    except TimeoutError:
        late = deadline.expired()
        completion.failure = failures.timed_out(step.timeout) if late else failures.fell_silent(step.silence)
    except openai.APIError as error:
        completion.failure = _failure(error, settings)
        completion.reached = not failures.never_connected(error.__cause__)
    except (ValueError, RecursionError) as error:
        message = f"The reply is no chat completion ({one_line(str(error))}). Check the base_url."
        completion.failure = Failure(kind="crash", message=message)


def _client(settings: AgentSettings, key: str | None, local: bool) -> openai.AsyncOpenAI:
    # The package adds headers from OPENAI_* variables, which are not meant for other servers.
    ambient = [line.partition(":")[0].strip() for line in os.getenv("OPENAI_CUSTOM_HEADERS", "").splitlines()]
    foreign = urlsplit(settings.base_url or "").hostname != "api.openai.com"
    unwanted = ["OpenAI-Organization", "OpenAI-Project", *filter(None, ambient)] if foreign else []
    headers: dict[str, Any] = {name: openai.Omit() for name in unwanted if name.lower() != "authorization"}
    uses_tls = not local or urlsplit(settings.base_url or "").scheme == "https"  # loading certificates is slow
    return openai.AsyncOpenAI(
        base_url=settings.base_url,
        api_key=key or "none",
        default_headers=headers | {"Authorization": f"Bearer {key or 'none'}"},
        max_retries=0,  # the engine retries, and counts each attempt
        timeout=openai.Timeout(None, connect=30),
        http_client=openai.DefaultAsyncHttpxClient(trust_env=not local, follow_redirects=False, verify=uses_tls),
    )


async def _chunks(
    client: openai.AsyncOpenAI, request: dict[str, Any], completion: Completion
) -> AsyncGenerator[dict[str, Any], None]:
    answer = await _send(client, request)
    completion.accepted = True
    response = answer.http_response
    try:
        if "event-stream" in response.headers.get("content-type", ""):
            async for chunk in answer.parse():
                yield chunk.to_dict(warnings=False) if hasattr(chunk, "to_dict") else {}
            return
        await response.aread()  # some servers answer in one piece, whatever was asked
        body = _record(response.json())
        if body.get("error"):
            raise openai.APIError("error", response.request, body=body["error"])
        if not body.get("choices"):
            raise ValueError(one_line(response.text, 80))
        yield body
    except (openai.APIError, ValueError, RecursionError):
        raise
    except Exception as error:  # the HTTP library's own errors, whose classes differ between its versions
        raise openai.APIConnectionError(request=response.request) from error
    finally:
        await response.aclose()


async def _send(client: openai.AsyncOpenAI, request: dict[str, Any]) -> Any:
    """If the server rejects the request, which costs nothing, leave out the effort, and then all but the basics."""
    create = client.chat.completions.with_raw_response.create
    without_effort = {name: value for name, value in request.items() if name != "reasoning_effort"}
    for parameters in [request] if request == without_effort else [request, without_effort]:
        with suppress(openai.BadRequestError, openai.UnprocessableEntityError):
            return await create(**parameters)
    return await create(**{name: request[name] for name in _BASIC_PARAMETERS if name in request})


def _said(error: openai.APIError) -> str:
    body = error.body[0] if isinstance(error.body, list) and error.body else error.body
    body = _record(body).get("error", body)
    if not isinstance(body, dict):
        return str(body or error.message)
    details = [str(body[name]) for name in ("code", "param") if isinstance(body.get(name), str)]
    return str(body.get("message") or body) + (f" ({', '.join(details)})" if details else "")


def _failure(error: openai.APIError, settings: AgentSettings) -> Failure:
    server = urlsplit(settings.base_url or "").netloc.rpartition("@")[2]
    if isinstance(error, openai.APIConnectionError):
        reason = one_line(str(error.__cause__ or "")).rstrip(".") or "no reason given"
        return Failure(kind="dropped", message=f"The connection to {server} failed: {reason}. Is the server up?")
    fixes = {
        "auth": f"Check the key in {settings.key_env}." if settings.key_env else "Give the agent a key_env.",
        "model": f"Check the base_url, and that the server has the model '{settings.model}'.",
        "quota": failures.WAIT_OR_PAY,
    }
    code = getattr(error, "status_code", None) or _record(error.body).get("code")  # an error in a stream has no status
    cause = failures.classify(_said(error), code if isinstance(code, int) else 500) or failures.Cause("crash")
    status = f" {error.status_code}" if isinstance(error, openai.APIStatusError) else ""
    fix = cause.fix or fixes.get(cause.kind, "")
    message = f"{server} answered{status}: {one_line(_said(error), 600).rstrip('.')}. {fix}"
    wait = error.response.headers.get("retry-after", "") if isinstance(error, openai.APIStatusError) else ""
    resets_at = time.time() + float(wait) if re.fullmatch(r"[0-9]{1,8}(\.[0-9]+)?", wait) else None
    return Failure(kind=cause.kind, message=message.strip(), resets_at=resets_at)
