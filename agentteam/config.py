"""The user's configuration: the only place for endpoints, keys, hosts and mounts."""

import math
import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from agentteam.agents import KINDS
from agentteam.agents.base import Agent, Capabilities
from agentteam.agents.prices import Price, PriceList
from agentteam.agents.settings import AgentSettings, Grants, ImageTool
from agentteam.core import paths, yamlfile
from agentteam.core.errors import UsageError, did_you_mean
from agentteam.core.model import Frozen, Member

BUILT_IN: dict[str, dict[str, Any]] = {
    name: {"kind": kind.name, **settings} for kind in KINDS.values() for name, settings in kind.built_in().items()
}
AGENT_NAME = r"[A-Za-z0-9][\w.-]*"


def parse_budget(written: object) -> float | Literal["none"] | None:
    if written is None:
        return None
    if (text := str(written).strip().lower()) == "none":
        return "none"
    with suppress(ValueError):
        if 0 <= (amount := float(text.removeprefix("$"))) < math.inf:
            return amount
    raise ValueError("needs an amount in US dollars, such as 2.50, or the word none.")


class AgentConfig(AgentSettings):
    kind: Literal[tuple(KINDS)]  # type: ignore[valid-type]

    @property
    def capabilities(self) -> Capabilities:
        return KINDS[self.kind].capabilities

    def create(self, prices: PriceList | None = None) -> Agent:
        return KINDS[self.kind](self, prices)

    def redirected(self, url: str, key_env: str) -> Self:
        """The same agent, calling the server at `url` with the key in `key_env`, if its kind can be told to."""
        if not self.capabilities.redirectable:
            return self
        changes = {"auth": "key", "key_env": key_env, "base_url": url + KINDS[self.kind].base_path, "provider": None}
        # An agent is known to be free by its address, so that must be noted before the address is replaced.
        price = 0 if self.cost_per_call is None and self.create().is_free else self.cost_per_call
        return self.model_copy(update=changes | {"cost_per_call": price})

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        given = self.model_dump(exclude_defaults=True)
        for key, example in KINDS[self.kind].required_keys.items():
            if not given.get(key):
                raise ValueError(f"an agent of kind '{self.kind}' needs a {key}, as in {key}: {example}.")
        for key in given:
            owners = [name for name, kind in KINDS.items() if key in kind.own_keys]
            if owners and self.kind not in owners:
                raise ValueError(f"'{key}' is for agents of kind {' or '.join(map(repr, owners))}. Remove it.")
        if self.provider and self.provider not in (providers := KINDS[self.kind].providers):
            raise ValueError(
                f"an agent of kind '{self.kind}' can't use '{self.provider}'. Choose {', '.join(providers)}."
            )
        return self


class Config(Frozen):
    agents: dict[str, AgentConfig] = {}
    image_tool: ImageTool = ImageTool()
    sandbox: Grants = Grants()  # for every step, `run` phases too
    prices: dict[str, Price] = {}  # by model
    budget: Annotated[float | Literal["none"] | None, BeforeValidator(parse_budget)] = None  # replaces the default

    @property
    def price_list(self) -> PriceList:
        return PriceList(self.prices)

    def agent(self, member: Member) -> AgentConfig:
        """The member's agent, set to the member's model."""
        if member.agent not in self.agents:
            raise UsageError(
                f"There is no agent '{member.agent}'. {did_you_mean(member.agent, self.agents)} "
                f"Others can be added in {paths.config_file()}."
            )
        agent = self.agents[member.agent]
        return agent.model_copy(update={"model": member.model}) if member.model else agent

    def kept_on_logins(self, names: tuple[str, ...]) -> Self:
        """These agents won't fall back on a key, unless the user has asked for one."""
        undecided = (name for name in names if (it := self.agents.get(name)) and not (it.auth or it.key_env))
        kept = {name: self.agents[name].model_copy(update={"auth": "login"}) for name in undecided}
        return self.model_copy(update={"agents": self.agents | kept})


def load() -> Config:
    path = paths.config_file()
    document = yamlfile.load(path) if path.exists() else yamlfile.Document(path, None)
    data = {} if document.data is None else document.data
    if isinstance(data, dict):
        data = {key: value for key, value in data.items() if value is not None}
        agents = data.get("agents", {})
        if isinstance(agents, dict):
            data["agents"] = BUILT_IN | {name: _entry(document, name, agents[name]) for name in agents}
    return document.validate(Config, data)


def _entry(document: yamlfile.Document, name: str, entry: Any) -> Any:
    if not re.fullmatch(AGENT_NAME, name):
        raise document.error(("agents", name), f"'{name}' can't name an agent. Use letters, digits and - _ .")
    entry = {} if entry is None else entry
    usual = BUILT_IN.get(name, {})
    if isinstance(entry, dict) and entry.get("kind", usual.get("kind")) == usual.get("kind"):
        return usual | entry
    return entry
