"""`kind: api`: a model behind an OpenAI-compatible chat endpoint, which answers a step with one reply.

`api_messages.py` words the prompt and reads the reply. This module makes the call, prices it and explains its errors.
The `openai` package loads slowly, so each function that needs it imports it.
"""

from __future__ import annotations

import asyncio
import importlib
import json
import os
import re
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import SplitResult, urlsplit

from agentteam.agents import failures
from agentteam.agents.api_messages import NeedsTools, Prompt, build, unpack
from agentteam.agents.base import Agent, Capabilities, Context, Environ, NotReady, Readiness
from agentteam.agents.events import Event
from agentteam.agents.prices import PriceList, terms_of
from agentteam.agents.settings import AgentSettings
from agentteam.agents.spending import BYTES_PER_TOKEN, LONGEST_OUTPUT, OverBudget
from agentteam.core import paths
from agentteam.core.countdown import Countdown
from agentteam.core.errors import Rejected
from agentteam.core.model import AgentResult, Charge, Failure, Step, Tokens
from agentteam.core.text import one_line, well_formed

if TYPE_CHECKING:
    import openai

MAX_REPLY = 2_000_000  # characters, reasoning included: a local model can loop for ever
_BASIC_PARAMETERS = ("model", "messages", "temperature")  # every server knows these
_OLLAMA_PORT = 11434
_SMALLEST_CONTEXT = 2000  # tokens; no server cuts a prompt shorter than this


class ApiAgent(Agent):
    name = "api"
    capabilities = Capabilities(tools=False, redirectable=True)
    base_path = "/v1"
    own_keys = ("cost_per_call", "temperature")
    required_keys: ClassVar[Mapping[str, str]] = {"base_url": "http://127.0.0.1:8080/v1"}

    @classmethod
    def built_in(cls) -> Mapping[str, Mapping[str, Any]]:
        return {"ollama": {"base_url": f"http://127.0.0.1:{_OLLAMA_PORT}/v1"}}

    @property
    def is_free(self) -> bool:
        return _is_free(self.settings)

    def list_price(self, tokens: Tokens) -> float | None:
        return self.prices.cost(self.settings.model or "", tokens, url=self.settings.base_url)

    def preflight(self, environ: Environ) -> Readiness:
        settings = self.settings
        if not settings.model:
            fix = f"Name one after a slash, as in ollama/qwen3:8b, or as its 'model' in {paths.config_file()}."
            raise NotReady(Failure(kind="model", message=f"An API agent needs a model. {fix}"))
        url = _address(settings)
        warnings: tuple[str, ...] = ()
        free = settings.cost_per_call == 0
        if _key(settings, environ):
            pays = f"your account at {url.hostname} (the key in {settings.key_env})"
            if url.scheme == "http" and not _is_local(settings):
                warnings = (f"The key in {settings.key_env} travels to {url.hostname} unencrypted.",)
        elif self.is_free:
            pays, free = "nobody (Ollama on this machine)", True
        else:
            pays = f"whoever runs {url.netloc} (no key is sent)"
        metered = settings.cost_per_call is None and not free and self.list_price(Tokens(input=1)) is not None
        guarantee = "a budget is checked before each request" if metered else ""
        return Readiness(settings.model, pays, warnings=warnings, free=free, metered=metered, guarantee=guarantee)

    async def run(self, step: Step, context: Context) -> AgentResult:
        settings, work = self.settings, context.dirs.work
        context.record_prompt(step.prompt)  # replaced below, once the inbox has been inlined
        self.preflight(context.environ)
        try:
            prompt = await asyncio.to_thread(build, step, work)
        except NeedsTools as error:
            raise NotReady(Failure(kind="refused", message=str(error))) from None
        context.record_prompt(prompt.text)

        await asyncio.to_thread(importlib.import_module, "openai")  # takes a second, and other steps are running
        key = _key(settings, context.environ)
        try:
            completion, cost = await self._complete(key, step, prompt, context)
        except OverBudget:
            return AgentResult(model=settings.model, cost_usd=0)
        reply = well_formed(completion.text)
        context.record_reply(reply, secret=key or "")
        failure = completion.failure or _incomplete(completion, prompt)
        return AgentResult(
            failure=failure or await asyncio.to_thread(_write, reply, prompt, step, work),
            reply=reply,
            model=settings.model,
            served_model=_other_model(settings.model or "", completion.model),
            tokens=completion.tokens,
            cost_usd=cost,
        )

    async def _complete(
        self, key: str | None, step: Step, prompt: Prompt, context: Context
    ) -> tuple[_Completion, float | None]:
        """Return the completion and its cost. Raises OverBudget."""
        settings, request, completion = self.settings, _request(self.settings, step, prompt), _Completion()
        model = settings.model or ""

        def charge() -> Charge:
            """The cost so far. It is estimated from the lengths of the texts until the server has said more."""
            tokens = completion.tokens
            if (cost := _cost(settings, self.prices, completion)) is not None or tokens:
                return Charge(model=model, tokens=tokens or Tokens(), cost_usd=cost)
            likely = Tokens(input=len(prompt.text) // BYTES_PER_TOKEN, output=completion.size // BYTES_PER_TOKEN)
            cost = self.list_price(likely)
            return Charge(model=model, tokens=Tokens() if cost is None else likely, cost_usd=cost, estimated=True)

        async with AsyncExitStack() as stack:
            if settings.cost_per_call is None and not self.is_free:  # a fixed price is booked before the attempt
                most = Tokens(input=len(json.dumps(request)), output=LONGEST_OUTPUT)
                worst = await asyncio.to_thread(self.prices.worst, model, most, url=settings.base_url)
                await stack.enter_async_context(context.spending.request(worst, charge))
            context.emit(Event("status", "waiting for the model"))
            await _receive(completion, settings, key, step, request, context.emit)
        return completion, charge().cost_usd


def _key(settings: AgentSettings, environ: Environ) -> str | None:
    if not settings.key_env:
        return None
    key = environ.get(settings.key_env, "").strip()
    if not re.fullmatch("[ -~]+", key):
        problem = "holds characters that no key has" if key else "is not set"
        raise NotReady(Failure(kind="auth", message=f"{settings.key_env} {problem}. Export the key in it."))
    return key


def _address(settings: AgentSettings) -> SplitResult:
    """The server's address, without any user name and password."""
    url = urlsplit(settings.base_url or "")
    return url._replace(netloc=url.netloc.rpartition("@")[2])


def _is_local(settings: AgentSettings) -> bool:
    return paths.is_loopback(_address(settings).hostname)


def _is_free(settings: AgentSettings, fingerprint: str | None = None) -> bool:
    """Only Ollama's local models are known to be free. Another local server may relay to a paid one."""
    ollama = _address(settings).port == _OLLAMA_PORT or fingerprint == "fp_ollama"
    return ollama and _is_local(settings) and not (settings.model or "").endswith("cloud")


def _request(settings: AgentSettings, step: Step, prompt: Prompt) -> dict[str, Any]:
    system = [{"role": "system", "content": well_formed(step.system)}] if step.system.strip() else []
    request: dict[str, Any] = {
        "model": settings.model,
        "messages": [*system, {"role": "user", "content": prompt.content}],
    }
    if prompt.schema:
        schema = {"name": "reply", "strict": True, "schema": prompt.schema}
        request["response_format"] = {"type": "json_schema", "json_schema": schema}
    if settings.temperature is not None:
        request["temperature"] = settings.temperature
    if effort := step.effort or settings.effort:
        request["reasoning_effort"] = "xhigh" if effort == "max" else effort
    return request


def _incomplete(completion: _Completion, prompt: Prompt) -> Failure | None:
    """Explain why a reply can't be used, even though the server reported no error."""
    if completion.refusal or completion.finish in ("content_filter", "refusal"):
        reason = one_line(completion.refusal) or "a content filter stopped the reply"
        return Failure(kind="refused", message=f"The model declined: {reason}")
    if completion.finish in ("length", "max_tokens"):
        return Failure(kind="contract", message="Your reply was cut off at the length limit. Be briefer.")
    if completion.finish in (None, "error", "abort"):
        return Failure(kind="dropped", message="The reply broke off before its end.")
    tokens, words = completion.tokens, len(prompt.text.split())
    if tokens and _SMALLEST_CONTEXT <= tokens.input < 0.8 * words:  # Ollama cuts a prompt without saying so
        return Failure(
            kind="refused",
            message=f"The server read only {tokens.input:,} tokens of a prompt of {words:,} words. "
            "Raise its context length (for Ollama, OLLAMA_CONTEXT_LENGTH), or attach less.",
        )
    return None


def _write(reply: str, prompt: Prompt, step: Step, work: Path) -> Failure | None:
    try:
        written = unpack(reply, prompt.files, step.contract)
    except Rejected as error:
        return Failure(kind="contract", message=str(error))
    for name, text in written.items():
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text(text, encoding="utf-8")
    return None


def _cost(settings: AgentSettings, prices: PriceList, completion: _Completion) -> float | None:
    """Return None if the cost is unknown."""
    if not completion.accepted and completion.failure and completion.failure.kind not in ("silence", "timeout"):
        # A rejected request is free. One whose connection broke may have been served and billed all the same.
        may_be_billed = completion.failure.kind == "dropped" and completion.reached and not _is_free(settings)
        return None if may_be_billed else 0
    if settings.cost_per_call is not None:
        return settings.cost_per_call
    usage = completion.usage
    billed = _dollars(usage, "cost")  # OpenRouter says what it charged
    if usage.get("is_byok"):  # that is only its fee, and the vendor bills the user's own key for the rest
        upstream = _dollars(usage.get("cost_details"), "upstream_inference_cost")
        billed = None if upstream is None else upstream + (billed or 0)
    if billed is not None:
        return billed
    if _is_free(settings, completion.fingerprint):
        return 0
    model, tokens = completion.model or settings.model or "", completion.tokens
    return prices.cost(model, tokens, url=settings.base_url, terms=completion.terms) if tokens else None


def _other_model(asked: str, served: str | None) -> str | None:
    """Name the model that answered, unless it is the one asked for with another prefix, date or tag."""

    def family(name: str) -> str:
        name = name.lower().rpartition("/")[2]
        return re.sub(r"([-:@](latest|free|preview|\d{4}-\d\d-\d\d|\d{8}|0\d{2,3}|1[012]\d\d))+$", "", name)

    return one_line(served) if served and family(served) != family(asked) else None


@dataclass
class _Completion:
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

    @property
    def tokens(self) -> Tokens | None:
        read = _count(self.usage, "prompt_tokens")
        # Some servers count reasoning in the total only.
        output = max(_count(self.usage, "completion_tokens"), _count(self.usage, "total_tokens") - read)
        cached = min(read, _count(self.usage.get("prompt_tokens_details"), "cached_tokens"))
        return Tokens(input=read, cached=cached, output=output) if read or output else None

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


def _count(record: Any, name: str) -> int:
    value = _record(record).get(name)
    return value if isinstance(value, int) and 0 < value < 10**12 else 0


def _dollars(record: Any, name: str) -> float | None:
    value = _record(record).get(name)
    return value if isinstance(value, int | float) and 0 <= value < 1e6 else None


async def _receive(
    completion: _Completion,
    settings: AgentSettings,
    key: str | None,
    step: Step,
    request: dict[str, Any],
    emit: Callable[[Event], None],
) -> None:
    """Fill in `completion` as the reply arrives, so that the caller can charge for it even after a cancellation."""
    import openai

    request = request | {"stream": True, "stream_options": {"include_usage": True}}
    client = await asyncio.to_thread(_client, settings, key)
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


def _client(settings: AgentSettings, key: str | None) -> openai.AsyncOpenAI:
    import openai

    # The package adds headers from OPENAI_* variables, which are not meant for other servers.
    ambient = [line.partition(":")[0].strip() for line in os.getenv("OPENAI_CUSTOM_HEADERS", "").splitlines()]
    foreign = _address(settings).hostname != "api.openai.com"
    unwanted = ["OpenAI-Organization", "OpenAI-Project", *filter(None, ambient)] if foreign else []
    headers: dict[str, Any] = {name: openai.Omit() for name in unwanted if name.lower() != "authorization"}
    local = _is_local(settings)
    uses_tls = not local or _address(settings).scheme == "https"  # loading certificates is slow
    return openai.AsyncOpenAI(
        base_url=settings.base_url,
        api_key=key or "none",
        default_headers=headers | {"Authorization": f"Bearer {key or 'none'}"},
        max_retries=0,  # the engine retries, and counts each attempt
        timeout=openai.Timeout(None, connect=30),
        http_client=openai.DefaultAsyncHttpxClient(trust_env=not local, follow_redirects=False, verify=uses_tls),
    )


async def _chunks(
    client: openai.AsyncOpenAI, request: dict[str, Any], completion: _Completion
) -> AsyncGenerator[dict[str, Any], None]:
    import openai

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
    import openai

    create = client.chat.completions.with_raw_response.create
    without_effort = {name: value for name, value in request.items() if name != "reasoning_effort"}
    for parameters in [request] if request == without_effort else [request, without_effort]:
        with suppress(openai.BadRequestError, openai.UnprocessableEntityError):
            return await create(**parameters)
    return await create(**{name: request[name] for name in _BASIC_PARAMETERS if name in request})


def _said(error: openai.APIError) -> str:
    """The server's own words for an error. Servers nest them in different ways."""
    body = error.body[0] if isinstance(error.body, list) and error.body else error.body
    body = _record(body).get("error", body)
    if not isinstance(body, dict):
        return str(body or error.message)
    details = [str(body[name]) for name in ("code", "param") if isinstance(body.get(name), str)]
    return str(body.get("message") or body) + (f" ({', '.join(details)})" if details else "")


def _failure(error: openai.APIError, settings: AgentSettings) -> Failure:
    import openai

    server = _address(settings).netloc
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
