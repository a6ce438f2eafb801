"""`kind: api`: a model behind an OpenAI-compatible chat endpoint, which answers a step with one reply."""

import asyncio
import contextlib
import importlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import urlsplit

from agentteam.agents.api_messages import NeedsTools, Prompt, build, unpack
from agentteam.agents.base import Agent, Capabilities, Context, Environ, NotReady, Readiness
from agentteam.agents.events import Event
from agentteam.agents.prices import PriceList
from agentteam.agents.settings import AgentSettings
from agentteam.agents.spending import BYTES_PER_TOKEN, LONGEST_OUTPUT, OverBudget
from agentteam.core import paths
from agentteam.core.errors import Rejected
from agentteam.core.model import AgentResult, Charge, Failure, Step, Tokens
from agentteam.core.paths import is_loopback
from agentteam.core.text import one_line, well_formed

if TYPE_CHECKING:
    from agentteam.agents.api_call import Completion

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
        url = urlsplit(settings.base_url or "")
        warnings: tuple[str, ...] = ()
        free = settings.cost_per_call == 0
        if _key(settings, environ):
            pays = f"your account at {url.hostname} (the key in {settings.key_env})"
            if url.scheme == "http" and not _is_local(settings):
                warnings = (f"The key in {settings.key_env} travels to {url.hostname} unencrypted.",)
        elif self.is_free:
            pays, free = "nobody (Ollama on this machine)", True
        else:
            pays = f"whoever runs {url.netloc.rpartition('@')[2]} (no key is sent)"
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
        reply, tokens = well_formed(completion.text), _tokens(completion.usage)
        context.record_reply(reply, secret=key or "")
        failure = completion.failure or _incomplete(completion, prompt, tokens)
        return AgentResult(
            failure=failure or await asyncio.to_thread(_write, reply, prompt, step, work),
            reply=reply,
            model=settings.model,
            served_model=_other_model(settings.model or "", completion.model),
            tokens=tokens,
            cost_usd=cost,
        )

    async def _complete(
        self, key: str | None, step: Step, prompt: Prompt, context: Context
    ) -> tuple["Completion", float | None]:
        """Return the completion and its cost. Raises OverBudget."""
        from agentteam.agents.api_call import Completion, complete

        settings, request, completion = self.settings, _request(self.settings, step, prompt), Completion()
        model, local = settings.model or "", _is_local(settings)

        def charge() -> Charge:
            tokens = _tokens(completion.usage)
            if (cost := _cost(settings, self.prices, completion, tokens)) is not None or tokens:
                return Charge(model=model, tokens=tokens or Tokens(), cost_usd=cost)
            likely = Tokens(input=len(prompt.text) // BYTES_PER_TOKEN, output=completion.size // BYTES_PER_TOKEN)
            cost = self.list_price(likely)
            return Charge(model=model, tokens=Tokens() if cost is None else likely, cost_usd=cost, estimated=True)

        async with contextlib.AsyncExitStack() as stack:
            if settings.cost_per_call is None and not self.is_free:  # a fixed price is booked before the attempt
                most = Tokens(input=len(json.dumps(request)), output=LONGEST_OUTPUT)
                worst = await asyncio.to_thread(self.prices.worst, model, most, url=settings.base_url)
                await stack.enter_async_context(context.spending.request(worst, charge))
            context.emit(Event("status", "waiting for the model"))
            await complete(completion, settings, key, step, request, local=local, emit=context.emit)
        return completion, charge().cost_usd


def _key(settings: AgentSettings, environ: Environ) -> str | None:
    if not settings.key_env:
        return None
    key = environ.get(settings.key_env, "").strip()
    if not re.fullmatch("[ -~]+", key):
        problem = "holds characters that no key has" if key else "is not set"
        raise NotReady(Failure(kind="auth", message=f"{settings.key_env} {problem}. Export the key in it."))
    return key


def _is_local(settings: AgentSettings) -> bool:
    return is_loopback(urlsplit(settings.base_url or "").hostname)


def _is_free(settings: AgentSettings, fingerprint: str | None = None) -> bool:
    """Only Ollama's local models are known to be free. Another local server may relay to a paid one."""
    ollama = urlsplit(settings.base_url or "").port == _OLLAMA_PORT or fingerprint == "fp_ollama"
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


def _incomplete(completion: "Completion", prompt: Prompt, tokens: Tokens | None) -> Failure | None:
    if completion.refusal or completion.finish in ("content_filter", "refusal"):
        reason = one_line(completion.refusal) or "a content filter stopped the reply"
        return Failure(kind="refused", message=f"The model declined: {reason}")
    if completion.finish in ("length", "max_tokens"):
        return Failure(kind="contract", message="Your reply was cut off at the length limit. Be briefer.")
    if completion.finish in (None, "error", "abort"):
        return Failure(kind="dropped", message="The reply broke off before its end.")
    words = len(prompt.text.split())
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


def _tokens(usage: dict[str, Any]) -> Tokens | None:
    def count(record: Any, name: str) -> int:
        value = record.get(name) if isinstance(record, dict) else None
        return value if isinstance(value, int) and 0 < value < 10**12 else 0

    read = count(usage, "prompt_tokens")
    # Some servers count reasoning in the total only.
    output = max(count(usage, "completion_tokens"), count(usage, "total_tokens") - read)
    cached = min(read, count(usage.get("prompt_tokens_details"), "cached_tokens"))
    return Tokens(input=read, cached=cached, output=output) if read or output else None


def _cost(settings: AgentSettings, prices: PriceList, completion: "Completion", tokens: Tokens | None) -> float | None:
    if not completion.accepted and completion.failure and completion.failure.kind not in ("silence", "timeout"):
        return None if completion.failure.kind == "dropped" and completion.reached and not _is_free(settings) else 0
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
    model = completion.model or settings.model or ""
    return prices.cost(model, tokens, url=settings.base_url, terms=completion.terms) if tokens else None


def _dollars(record: Any, name: str) -> float | None:
    value = record.get(name) if isinstance(record, dict) else None
    return value if isinstance(value, int | float) and 0 <= value < 1e6 else None


def _other_model(asked: str, served: str | None) -> str | None:
    def family(name: str) -> str:
        name = name.lower().rpartition("/")[2]
        return re.sub(r"([-:@](latest|free|preview|\d{4}-\d\d-\d\d|\d{8}|0\d{2,3}|1[012]\d\d))+$", "", name)

    return one_line(served) if served and family(served) != family(asked) else None
