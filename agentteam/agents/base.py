"""What an agent is, and what the executor gives it for one attempt."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from pydantic import ConfigDict

from agentteam.agents.credentials import Helper, Key
from agentteam.agents.events import Event, Record
from agentteam.agents.failures import Cause
from agentteam.agents.model_request import ModelRequest
from agentteam.agents.prices import PriceList
from agentteam.agents.providers import Provider, secrets_in
from agentteam.agents.settings import AgentSettings
from agentteam.agents.spending import Spending
from agentteam.core.model import AgentResult, Command, Failure, Frozen, Step, StepDirs, Tokens

Environ = Mapping[str, str]  # the user's variables, or made-up ones in a rehearsal


class NotReady(Exception):
    """The agent can't start: it isn't installed, or has no usable key or login."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class CannotContinue(Exception):
    """The agent can't continue the conversation that it was given, and has spent nothing on trying."""


@dataclass(frozen=True)
class Capabilities:
    """What code outside this package may ask about a kind of agent, in place of its name."""

    tools: bool  # it works on files itself, in a sandbox; otherwise it can only reply with text
    redirectable: bool  # `base_url` and `key_env` decide where its calls go


@dataclass(frozen=True)
class Readiness:
    """What the plan says about an agent that can start."""

    model: str | None  # the one that will be asked for
    pays: str  # who pays, such as "your Claude subscription (login)"
    version: str | None = None
    warnings: tuple[str, ...] = ()
    login: bool = False  # it runs on a subscription
    free: bool = False  # its calls are known to cost nothing
    key_source: str = ""  # the variable or file that holds its key
    metered: bool = False  # each of its requests asks the budget first
    guarantee: str = ""  # where its key or login is, and how closely a budget is kept
    by_gateway: bool = False  # the gateway holds its credentials
    notes: tuple[str, ...] = ()  # for `doctor`, but not for every plan
    needs_sandbox: str = ""  # why it must not run without one


@dataclass(frozen=True)
class ProcessEnd:
    code: int | None  # None if the launcher ended the process
    stderr: str = ""  # its last few kilobytes


@dataclass(frozen=True)
class Route:
    """Where an attempt's gateway leads, and what the step was given."""

    api: type[ModelRequest]
    provider: Provider
    credential: Key | Helper
    models: tuple[str, ...]  # the agent's own, perhaps as an alias, and then the others that the user has named
    web: bool = False

    @property
    def secrets(self) -> list[str]:
        return [*self.credential.secrets, *secrets_in(self.provider.headers)]


@dataclass
class GatewayAddress:
    """An attempt's gateway as its agent sees it. The gateway keeps the last two fields up to date."""

    url: str
    placeholder: str  # what the CLI gets instead of the key
    refusals: list[str] = field(default_factory=list)  # the requests that the gateway has turned away
    error: tuple[Cause, str] | None = None  # why the latest request failed, if a cloud or a helper has said why


class Conversation(Frozen):
    """What an agent needs in order to go on where an attempt stopped."""

    model_config = ConfigDict(extra="ignore")  # a paused run may have stored other fields

    id: str
    kind: str  # of the agent
    files: tuple[str, ...]  # the files and folders in its home that hold it
    metered: bool = False  # the gateway has counted some of it


class Context(Protocol):
    """One attempt, as its agent sees it. Agents start no process and store nothing except through this."""

    environ: Environ
    dirs: StepDirs  # on this machine
    sandbox_dirs: StepDirs  # as a spawned process sees them
    spending: Spending
    conversation: Conversation | None  # of an attempt that was cut short; the folders are as that one left them

    def briefing(self) -> str:
        """Return the step's prompt with its inbox and contract, for an agent with tools."""

    def record_prompt(self, prompt: str) -> None: ...

    def record_reply(self, reply: str, secret: str) -> None:
        """Store the transcript of an agent that starts no process, and mask `secret` in all that is stored."""

    def record_conversation(self, conversation: Conversation) -> None:
        """Save the conversation, so that the next attempt can continue it if this one is cut short."""

    def emit(self, event: Event) -> None: ...

    def gateway(self, route: Route) -> AbstractAsyncContextManager[GatewayAddress]:
        """Start a gateway, which a spawned process can call in place of the provider without knowing the key."""

    async def post_form(self, url: str, form: Mapping[str, str]) -> tuple[int, bytes]:
        """Post a form from outside the sandbox, and return the reply's status and body. Raises ConnectionError."""

    async def spawn(self, command: Command, on_line: Callable[[str], bool]) -> ProcessEnd:
        """Run a process in the sandbox. `on_line` gets each line of stdout, and returns True for the last one."""


class Agent(ABC):
    """A configured agent. A subclass is a `kind` in the configuration."""

    name: ClassVar[str]
    capabilities: ClassVar[Capabilities]
    default_model: ClassVar[str | None] = None
    base_path: ClassVar[str] = ""  # what its `base_url` has after a server's address, such as /v1
    own_keys: ClassVar[tuple[str, ...]] = ()  # settings that a kind may have only if it lists them here
    providers: ClassVar[tuple[str, ...]] = ()  # the values that its `provider` may have
    required_keys: ClassVar[Mapping[str, str]] = {}  # each with an example

    def __init__(self, settings: AgentSettings, prices: PriceList | None = None) -> None:
        self.settings, self.prices = settings, prices or PriceList()

    @classmethod
    def built_in(cls) -> Mapping[str, Mapping[str, Any]]:
        """Return the agents of this kind that exist without any configuration, with their settings."""
        return {}

    @classmethod
    def parse(cls, record: Record) -> list[Event] | None:
        """Parse one line of a transcript. Return None if this kind of agent prints no such line."""
        return None

    @abstractmethod
    def preflight(self, environ: Environ) -> Readiness:
        """Raises NotReady. Spends nothing and changes nothing."""

    @abstractmethod
    async def run(self, step: Step, context: Context) -> AgentResult:
        """Make one attempt, leaving what the step asks for in its folder. Raises NotReady if nothing was sent."""

    @property
    def is_free(self) -> bool:
        """Whether its calls cost nothing, because its model runs on this machine."""
        return False

    def list_price(self, tokens: Tokens) -> float | None:
        """Return what these tokens cost in dollars, with the model that the settings name."""
        return self.prices.cost(self.settings.model, tokens) if self.settings.model else None
