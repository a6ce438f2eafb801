"""What the gateway has to know of a vendor's API. Each CLI's module has a subclass."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from agentteam.agents.events import Record, loads
from agentteam.agents.prices import PriceList, Terms
from agentteam.agents.reader import MISSHAPEN
from agentteam.agents.spending import BYTES_PER_TOKEN, LONGEST_INPUT, LONGEST_OUTPUT
from agentteam.core.model import Charge, Tokens
from agentteam.core.text import one_line, well_formed

_SHORTEST_MEDIA = 4000  # bytes; a longer string without a space is an image or sealed reasoning, and no text
_MEDIA_TOKENS = 1500


class NotGiven(Exception):
    """A request asks for what its step was not given, or can't be metered. The argument names that thing."""


class ModelRequest(ABC):
    """One request of a CLI, and what its reply has said about usage so far."""

    url: ClassVar[str]  # the vendor's own
    key_header: ClassVar[str]
    key_prefix: ClassVar[str] = ""
    paid_paths: ClassVar[
        str
    ]  # a pattern, with the query. A CLI can post to these and to the free ones, and nowhere else.
    free_paths: ClassVar[str] = "(?!)"
    opaque: ClassVar[frozenset[str]]  # the keys under which a request holds its own data, such as a tool's arguments

    def __init__(self, path: str, body: bytes, prices: PriceList, *, web: bool, terms: Terms) -> None:
        """Raises NotGiven, or one of MISSHAPEN if the body is no request of this API.

        `terms` are those of the reply before, which hold until this one states its own.
        """
        self.web, self.terms = web, dict(terms)
        self.passes = 1  # how often the model has read the conversation for this one request
        self.model = ""
        self.longest_output = LONGEST_OUTPUT
        self.reads_more = False  # the vendor may add to the input, as with a search on its side
        self.tokens: Tokens | None = None
        self.parts: dict[str, int] = {}  # further counts, under the price table's names
        self.final = False  # the counts are the vendor's last word
        self.failed = False  # the reply has reported an error
        self.written = 0  # characters of the reply
        request = loads(body, _without_repeats)
        for part in self._objects(request):
            self.check(part)
        self.open(path, request)
        # The agent's shell can send anything here.
        self.model, self.longest_output = one_line(well_formed(self.model)), min(abs(self.longest_output), 10**7)
        self._prices, self._size = prices, len(body)
        media = [len(text) for text in body.split(b'"') if len(text) > _SHORTEST_MEDIA and b" " not in text]
        self._likely_input = (len(body) - sum(media)) // BYTES_PER_TOKEN + len(media) * _MEDIA_TOKENS

    @classmethod
    def root(cls, base_url: str | None) -> str:
        """The address to which the CLI would add its paths."""
        return base_url or cls.url

    @staticmethod
    @abstractmethod
    def error(status: int, message: str) -> Record:
        """The body of an error of the gateway's own. At a 400 with it, the CLI must give up without asking again."""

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
        """No token is shorter than a byte."""
        most = Tokens(input=LONGEST_INPUT if self.reads_more else self._size, output=self.longest_output)
        return self._prices.worst(self.model, most, terms=self.terms)

    def charge(self, cached: int = 0) -> Charge | None:
        """As far as is known by now. Where the vendor has given no counts, `cached` tokens are taken to be cached."""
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


def refuse_fields(part: Record, *names: str) -> None:
    """Raises NotGiven if one of these is set."""
    for name in names:
        if part.get(name):
            raise NotGiven(f"`{name}`")


def _without_repeats(pairs: list[tuple[str, Any]]) -> Record:
    """Of a key that is given twice, the vendor might read the value that wasn't checked."""
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return record
