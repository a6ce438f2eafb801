"""The user's configuration: the only place for endpoints, keys, hosts and mounts."""

import os
import re
import shlex
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from agentteam import paths, yamlfile
from agentteam.errors import UsageError, did_you_mean
from agentteam.model import Effort, Frozen, Member

BUILT_IN: dict[str, dict[str, Any]] = {
    "claude": {"kind": "claude"},
    "codex": {"kind": "codex"},
    "gemini": {"kind": "gemini"},
    "ollama": {"kind": "api", "base_url": "http://127.0.0.1:11434/v1"},
}
AGENT_NAME = r"[A-Za-z0-9][\w.-]*"


def _url(value: str) -> str:
    parts = urlsplit(value)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"'{value}' is no web address. Write it like http://127.0.0.1:8099/v1.")
    return value.rstrip("/")


def _variable(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", value):
        # The value stays out of the message, because it may well be the key itself.
        raise ValueError("give the name of an environment variable, such as MY_KEY, and not its value.")
    return value


def _host(value: str) -> str:
    if not re.fullmatch(r"((\*\.)?[\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?", value):
        raise ValueError(f"'{value}' is no host. Write example.com, example.com:8443 or *.example.com.")
    return value.lower()


def _mount(value: str) -> str:
    if not os.path.isabs(os.path.expanduser(value)):
        raise ValueError(f"the mount '{value}' must be an absolute path, or start with ~/.")
    return os.path.expanduser(value)


def _words(value: Any) -> Any:
    if isinstance(value, list):
        return [str(word).lower() if isinstance(word, bool) else str(word) for word in value]
    return shlex.split(value) if isinstance(value, str) else value


Url = Annotated[str, AfterValidator(_url)]
Variable = Annotated[str, AfterValidator(_variable)]


class Grants(Frozen):
    """What the user adds to a sandbox."""

    profile: str | None = None
    hosts: tuple[Annotated[str, AfterValidator(_host)], ...] = ()
    mounts: tuple[Annotated[str, AfterValidator(_mount)], ...] = ()
    env: tuple[Variable, ...] = ()


class AgentConfig(Grants):
    kind: Literal["claude", "codex", "gemini", "command", "api"]
    model: str | None = None
    effort: Effort | None = None
    auth: Literal["login", "key"] | None = None
    base_url: Url | None = None
    key_env: Variable | None = None
    command: Annotated[tuple[str, ...], BeforeValidator(_words)] = ()
    tty: bool = False
    cost_per_call: float | None = Field(None, ge=0, allow_inf_nan=False)
    temperature: float | None = Field(None, ge=0, le=2)
    max_parallel: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.kind == "command" and not self.command:
            raise ValueError("an agent of kind 'command' needs a command, as in command: [my-agent, --headless].")
        if self.kind == "api" and not self.base_url:
            raise ValueError("an agent of kind 'api' needs a base_url, as in http://127.0.0.1:8080/v1.")
        if self.cost_per_call is not None and self.kind not in ("command", "api"):
            raise ValueError("'cost_per_call' is for agents of kind 'command' or 'api'; a CLI counts its tokens.")
        if self.temperature is not None and self.kind != "api":
            raise ValueError("'temperature' is for agents of kind 'api'. Remove it.")
        if self.tty and self.kind != "command":
            raise ValueError("'tty' is for agents of kind 'command'. Remove it.")
        return self


class ImageTool(Frozen):
    model: str = "gemini-3-pro-image"
    base_url: Url | None = None
    key_env: Variable = "GEMINI_API_KEY"
    max_calls: int = Field(4, ge=1)  # per attempt


class Config(Frozen):
    agents: dict[str, AgentConfig] = {}
    image_tool: ImageTool = ImageTool()
    sandbox: Grants = Grants()  # for every step, `run` phases too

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
