"""What the gateway knows of each vendor's API: which requests may pass, and where a reply states its usage."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import Any, ClassVar

from agentteam.agents.events import MISSHAPEN, Record, loads
from agentteam.agents.prices import PriceList, Terms, terms_of
from agentteam.agents.spending import BYTES_PER_TOKEN, LONGEST_INPUT, LONGEST_OUTPUT
from agentteam.core.model import Charge, Tokens
from agentteam.core.text import one_line, well_formed

_SHORTEST_MEDIA = 4000  # bytes; a longer string without a space is taken for an image or encrypted reasoning
_MEDIA_TOKENS = 1500
_CLIENT_TOOLS = ("function", "custom", "namespace", "local_shell", "apply_patch")  # the CLI runs these itself


class NotGiven(Exception):
    """A request asks for what its step was not given, or can't be metered. The argument names that thing."""


class ModelRequest(ABC):
    """One request of a CLI, and what its reply has said about usage so far."""

    url: ClassVar[str]  # the vendor's own
    key_header: ClassVar[str]
    # Patterns that include the query. A CLI can post to these paths and nowhere else.
    paid_paths: ClassVar[str]
    free_paths: ClassVar[str] = "(?!)"  # matches nothing
    opaque: ClassVar[frozenset[str]]  # keys whose free-form data isn't checked, such as a tool's arguments

    def __init__(self, path: str, body: bytes, prices: PriceList, *, web: bool, terms: Terms, model: str = "") -> None:
        """Raises NotGiven, or one of MISSHAPEN if the body is no request of this API.

        `terms` are those of the reply before, which hold until this one states its own.
        """
        self.web, self.terms = web, dict(terms)
        self.passes = 1  # how often the model has read the conversation for this one request
        self.model = model  # a cloud may have it in the address
        self.longest_output = LONGEST_OUTPUT
        self.reads_more = False  # the vendor may add to the input, as with a search on its side
        self.tokens: Tokens | None = None
        self.parts: dict[str, int] = {}  # further counts, under the price table's names
        self.final = False  # the vendor has sent its final counts
        self.failed = False  # the reply has reported an error
        self.written = 0  # characters of the reply
        request = loads(body, _without_repeats)
        for part in self._objects(request):
            self.check(part)
        self.open(path, request)
        # The request may come from the agent's shell, so its model and its limit may be anything.
        self.model, self.longest_output = one_line(well_formed(self.model)), min(abs(self.longest_output), 10**7)
        self._prices, self._size = prices, len(body)
        media = [len(text) for text in body.split(b'"') if len(text) > _SHORTEST_MEDIA and b" " not in text]
        self._likely_input = (len(body) - sum(media)) // BYTES_PER_TOKEN + len(media) * _MEDIA_TOKENS

    @classmethod
    def root(cls, base_url: str | None) -> str:
        """Return the address to which the CLI would add its paths."""
        return base_url or cls.url

    @staticmethod
    @abstractmethod
    def error(status: int, message: str) -> Record:
        """Build the body of one of the gateway's own errors. With status 400, it must make the CLI stop retrying."""

    @abstractmethod
    def check(self, part: Record) -> None:
        """Raises NotGiven. It is called for the request, and for every object in it however deep."""

    @abstractmethod
    def open(self, path: str, body: Record) -> None:
        """Note the model, and what limits the request's cost."""

    @abstractmethod
    def take(self, record: Record) -> None:
        """Note what an event of the reply, or a whole reply, says."""

    def allow_search(self) -> None:
        if not self.web:
            raise NotGiven("a web search, in a phase without `tools: [web]`")
        self.reads_more = True

    def feed(self, data: bytes) -> None:
        with contextlib.suppress(*MISSHAPEN):
            self.take(loads(data))

    def worst_usd(self) -> float | None:
        """Return the most that the request can cost, counting a token for each of its bytes."""
        most = Tokens(input=LONGEST_INPUT if self.reads_more else self._size, output=self.longest_output)
        return self._prices.worst(self.model, most, terms=self.terms)

    def charge(self, cached: int = 0) -> Charge | None:
        """Return the cost so far. Without the vendor's counts it is estimated, with `cached` tokens as cached."""
        tokens = self.tokens if self.tokens and (self.tokens.input or self.parts.get("web_searches")) else None
        if self.failed and not (tokens or self.written):
            return None
        exact = self.final and tokens is not None
        tokens = tokens or Tokens(input=self._likely_input, cached=min(cached, self._likely_input))
        if not exact:
            tokens = tokens.model_copy(update={"output": max(tokens.output, self.written // BYTES_PER_TOKEN)})
        cost = self._prices.cost(
            self.model, tokens, provider=None, url=None, requests=self.passes, terms=self.terms, **self.parts
        )
        return Charge(model=well_formed(self.model), tokens=tokens, cost_usd=cost, estimated=not exact)

    def _objects(self, request: Record) -> Iterator[Record]:
        waiting: list[Any] = [request]
        while waiting:
            if isinstance(value := waiting.pop(), dict):
                yield value
                waiting += (inner for name, inner in value.items() if name not in self.opaque)
            elif isinstance(value, list):
                waiting += value


class AnthropicRequest(ModelRequest):
    url, key_header = "https://api.anthropic.com", "x-api-key"
    paid_paths, free_paths = r"/v1/messages(\?beta=true)?", r"/v1/messages/count_tokens(\?beta=true)?"
    opaque = frozenset({"input", "input_schema", "input_examples", "schema", "metadata"})

    @classmethod
    def root(cls, base_url: str | None) -> str:
        return (base_url or cls.url).removesuffix("/v1")

    @staticmethod
    def error(status: int, message: str) -> Record:
        # At any other 400 the CLI asks again, with fewer features each time.
        kind = "billing_error" if status == 400 else "api_error"
        return {"type": "error", "error": {"type": kind, "message": message}}

    def check(self, part: Record) -> None:
        _refuse_fields(part, "mcp_servers", "container", "file_id", "fallbacks")
        if part.get("type") in ("url", "file"):
            raise NotGiven("a file that the vendor would fetch or has stored")
        if part.get("speed") not in (None, "standard"):
            raise NotGiven("a dearer `speed`")
        for tool in filter(None, [*(part.get("tools") or ()), part.get("definition")]):
            if (kind := tool.get("type") or "custom").startswith("web_search_"):
                self.allow_search()
            elif kind != "custom":
                raise NotGiven(f"the vendor's tool {kind}")

    def open(self, path: str, body: Record) -> None:
        self.model = self.model or str(body["model"])
        self.longest_output = int(body.get("max_tokens") or self.longest_output)
        self._usage: Record = {}

    def take(self, record: Record) -> None:
        match record:
            case {"type": "message_start", "message": {"usage": usage}}:
                self._count(usage)
            case {"type": "message_delta" | "message", "usage": usage}:
                self._count(usage)
                self.final = True
            case {"type": "content_block_delta", "delta": delta}:
                self.written += len(delta.get("text") or delta.get("thinking") or delta.get("partial_json") or "")
            case {"type": "error"}:
                self.failed = True

    def _count(self, usage: Record) -> None:
        counts = self._usage = self._usage | {name: count for name, count in usage.items() if count}
        self.terms |= terms_of(counts)
        # The counts at the top leave out some passes, such as the one in which the vendor compacts a conversation.
        passes = counts.get("iterations") or []
        self.passes = max(len(passes), 1)

        def total(count: Callable[[Record], int | None]) -> int:
            return max(count(counts) or 0, sum(count(each) or 0 for each in passes))

        names = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
        fresh, cached, written, output = (total(methodcaller("get", name)) for name in names)
        self.tokens = Tokens(input=fresh + cached + written, cached=cached, output=output)
        self.parts = {
            "cache_write_tokens": written,
            "cache_write_1h_tokens": total(
                lambda it: (it.get("cache_creation") or {}).get("ephemeral_1h_input_tokens")
            ),
            "web_searches": counts.get("server_tool_use", {}).get("web_search_requests", 0),
        }


class OpenAiRequest(ModelRequest):
    url, key_header = "https://api.openai.com/v1", "authorization"
    paid_paths = "/responses|/responses/compact|/alpha/search"
    opaque = frozenset({"parameters", "schema", "output_schema", "arguments", "metadata", "client_metadata"})

    @staticmethod
    def error(status: int, message: str) -> Record:
        return {"error": {"type": "gateway_error", "message": message}}

    def check(self, part: Record) -> None:
        _refuse_fields(part, "file_id", "file_url")
        for item in part["input"] if isinstance(part.get("input"), list) else ():
            if item.get("type") in (None, "item_reference") and "role" not in item:
                raise NotGiven("an item that the vendor has stored")
        if (image := part.get("image_url")) and not image.startswith("data:"):
            raise NotGiven("an image that the vendor would fetch")
        for tool in part.get("tools") or ():
            if (kind := tool["type"]).startswith("web_search"):
                self.allow_search()
            elif kind not in _CLIENT_TOOLS and (kind, tool.get("execution")) != ("tool_search", "client"):
                raise NotGiven(f"the vendor's tool {kind}")

    def open(self, path: str, body: Record) -> None:
        _refuse_fields(body, "background", "previous_response_id", "conversation", "prompt")
        if body.get("service_tier") not in (None, "auto", "default"):
            raise NotGiven("another `service_tier`")
        self.model = str(body["model"])
        self.longest_output = int(body.get("max_output_tokens") or self.longest_output)
        if path == "/alpha/search":  # its reply has no usage, so it is estimated at the price of a hosted search
            self.allow_search()
            self.reads_more = False
            self.tokens, self.parts, self.longest_output = Tokens(), {"web_searches": 1}, 0

    def take(self, record: Record) -> None:
        self.terms |= terms_of(record.get("response") or record)
        match record:
            case {"response": {"usage": dict(usage)}} | {"usage": dict(usage)}:
                details = usage.get("input_tokens_details") or {}
                cached, written = (details.get(name) or 0 for name in ("cached_tokens", "cache_write_tokens"))
                self.tokens = Tokens(input=usage["input_tokens"], cached=cached, output=usage["output_tokens"])
                self.parts["cache_write_tokens"], self.final = written, True
            case {"type": "response.output_item.done", "item": {"type": "web_search_call"}}:
                self.parts["web_searches"] = self.parts.get("web_searches", 0) + 1
            case {"delta": str(text)}:
                self.written += len(text)
            case {"type": "error" | "response.failed"}:
                self.failed = True


class GoogleRequest(ModelRequest):
    url, key_header = "https://generativelanguage.googleapis.com", "x-goog-api-key"
    paid_paths = r"/v1(beta)?/models/[\w.-]+:(streamGenerateContent\?alt=sse|generateContent)"
    free_paths = r"/v1(beta)?/models/[\w.-]+:countTokens"
    opaque = frozenset(
        {"args", "response", "parameters", "parametersJsonSchema", "responseSchema", "responseJsonSchema"}
    )

    @classmethod
    def root(cls, base_url: str | None) -> str:
        return re.sub(r"/v1(beta)?$", "", base_url or cls.url)

    @staticmethod
    def error(status: int, message: str) -> Record:
        return {"error": {"code": status, "status": "UNAVAILABLE" if status > 500 else "ABORTED", "message": message}}

    def check(self, part: Record) -> None:
        part = _in_camel_case(part)
        _refuse_fields(part, "fileData", "cachedContent", "serviceTier")
        if int(part.get("candidateCount") or 1) > 1:
            raise NotGiven("`candidateCount`")
        for tool in part.get("tools") or ():
            for kind in _in_camel_case(tool):
                if kind in ("googleSearch", "urlContext"):  # the CLI's `web_fetch` is the second
                    self.allow_search()
                elif kind != "functionDeclarations":
                    raise NotGiven(f"the vendor's tool {kind}")

    def open(self, path: str, body: Record) -> None:
        self.model = path.rpartition("/")[2].partition(":")[0]
        self.longest_output = int((body.get("generationConfig") or {}).get("maxOutputTokens") or 65_536)

    def take(self, record: Record) -> None:
        self.failed |= "error" in record
        if usage := record.get("usageMetadata"):  # a running total
            self.tokens = Tokens(
                input=usage.get("promptTokenCount", 0) + usage.get("toolUsePromptTokenCount", 0),
                cached=usage.get("cachedContentTokenCount", 0),
                output=usage.get("candidatesTokenCount", 0) + usage.get("thoughtsTokenCount", 0),
            )
            self.terms |= terms_of({"service_tier": usage.get("serviceTier")})
            for counted in usage.get("candidatesTokensDetails") or ():
                if counted.get("modality") in ("IMAGE", "AUDIO"):  # these cost more than words
                    self.parts[f"output_{counted['modality'].lower()}_tokens"] = counted.get("tokenCount", 0)
        self.final |= "blockReason" in record.get("promptFeedback", ())
        for candidate in record.get("candidates", ()):
            self.final |= "finishReason" in candidate
            self.written += sum(len(part.get("text", "")) for part in candidate.get("content", {}).get("parts", ()))
            if queries := candidate.get("groundingMetadata", {}).get("webSearchQueries"):
                self.parts["web_searches"] = len(queries)


def _in_camel_case(part: Record) -> Record:
    """Google's API takes each field under two spellings."""
    renamed = {re.sub(r"_([a-z])", lambda it: it[1].upper(), name): value for name, value in part.items()}
    if len(renamed) < len(part):
        raise ValueError("a key is given twice")
    return renamed


def _refuse_fields(part: Record, *names: str) -> None:
    """Raises NotGiven if one of these is set."""
    for name in names:
        if part.get(name):
            raise NotGiven(f"`{name}`")


def _without_repeats(pairs: list[tuple[str, Any]]) -> Record:
    """Refuse a key that is given twice, because the vendor might read the value that wasn't checked."""
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return record
