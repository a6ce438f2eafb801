"""What the configuration can say about an agent, its sandbox and the image model."""

import os
import re
import shlex
from contextlib import suppress
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError

from agentteam.core.model import Effort, Frozen


def web_address(value: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(value)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return value.rstrip("/")
    shown = re.sub("[^/]*@", "", value)  # without a user's name and password
    raise ValueError(f"'{shown}' is not a web address. Write it like http://127.0.0.1:8099/v1.")


def _variable(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", value):
        # The value stays out of the message, because it may well be the key itself.
        raise ValueError("give the name of an environment variable, such as MY_KEY, and not its value.")
    return value


def _host(value: str) -> str:
    if not re.fullmatch(r"((\*\.)?[\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?", value):
        raise ValueError(f"'{value}' is not a host name. Write example.com, example.com:8443 or *.example.com.")
    return value.lower()


def _mount(value: str) -> str:
    if not os.path.isabs(os.path.expanduser(value)):
        raise ValueError(f"the mount '{value}' must be an absolute path, or start with ~/.")
    return os.path.expanduser(value)


def _words(value: Any) -> Any:
    if isinstance(value, list):
        return [str(word).lower() if isinstance(word, bool) else str(word) for word in value]
    try:
        return shlex.split(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("'command' has a quote that is never closed, or ends in a backslash. Correct it.") from None


def _size(value: Any) -> int:
    with suppress(ValidationError):
        if (size := TypeAdapter(ByteSize).validate_python(value)) >= 1_000_000:
            return int(size)
    raise ValueError(f"'{value}' is not a size of a megabyte or more. Write it like 500M or 8G.")


Size = Annotated[int, BeforeValidator(_size)]
Url = Annotated[str, AfterValidator(web_address)]
Variable = Annotated[str, AfterValidator(_variable)]


class StepLimits(Frozen):
    """The most that one step may use at a time."""

    memory: Size | None = None
    processes: int | None = Field(None, ge=1)
    disk: Size | None = None


class Grants(Frozen):
    """What the user adds to a sandbox."""

    profile: str | None = None
    hosts: tuple[Annotated[str, AfterValidator(_host)], ...] = ()
    mounts: tuple[Annotated[str, AfterValidator(_mount)], ...] = ()
    env: tuple[Variable, ...] = ()
    limits: StepLimits = StepLimits()


class AgentSettings(Grants):
    """The keys of every kind of agent. `config.AgentConfig` checks them against the kind."""

    kind: str
    model: str | None = None
    effort: Effort | None = None
    auth: Literal["login", "key"] | None = None
    base_url: Url | None = None
    key_env: Variable | None = None
    provider: Literal["direct", "bedrock", "vertex", "azure"] | None = None
    region: str | None = None
    project: str | None = None
    gateway: bool = True
    command: Annotated[tuple[str, ...], BeforeValidator(_words)] = ()
    tty: bool = False
    cost_per_call: float | None = Field(None, ge=0, allow_inf_nan=False)
    temperature: float | None = Field(None, ge=0, le=2)
    max_parallel: int | None = Field(None, ge=1)


class ImageTool(Frozen):
    model: str = "gemini-3-pro-image"
    base_url: Url | None = None
    key_env: Variable | None = None
    provider: Literal["direct", "vertex"] | None = None
    region: str | None = None
    project: str | None = None
    max_calls: int = Field(4, ge=1)  # per attempt
