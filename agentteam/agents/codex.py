"""Codex CLI."""

import json
import platform
import re
from typing import Any

from agentteam.agents import credentials, failures, installation, logins, prices
from agentteam.agents.adapter import AgentRequest, Environ, Readiness
from agentteam.agents.events import Event, EventReader
from agentteam.agents.installation import Program
from agentteam.agents.vendors import CODEX, host
from agentteam.config import AgentConfig
from agentteam.model import Access, Command, Tokens

_FLAGS = (
    *("exec", "--json", "--skip-git-repo-check", "--ephemeral", "--ignore-rules"),
    "--dangerously-bypass-approvals-and-sandbox",  # its own sandbox can't start inside ours, and fails silently
)
_SETTINGS: dict[str, Any] = {
    "approval_policy": "never",
    "allow_login_shell": False,  # a login shell would replace PATH
    "project_root_markers": [],
    "project_doc_max_bytes": 0,  # no AGENTS.md
    "cli_auth_credentials_store": "file",
    "analytics.enabled": False,  # else it waits five seconds before it exits
    "agents.enabled": False,
    "skills.include_instructions": False,
    "skills.bundled.enabled": False,
    "shell_environment_policy.exclude": ["CODEX_API_KEY"],
    **{
        f"features.{name}": False
        for name in (
            *("plugins", "apps", "hooks", "goals", "image_generation", "shell_snapshot"),
            *("api_key_model_discovery", "unbounded_connection_retries"),
        )
    },
    # Only a provider of our own takes retry counts, and goes straight to HTTP.
    "model_provider": "api",
    "model_providers.api.name": "api",
    "model_providers.api.request_max_retries": 1,
    "model_providers.api.stream_max_retries": 3,
}
_TOOL_ITEMS = ("command_execution", "file_change", "mcp_tool_call", "web_search")


class Codex:
    def ready(self, agent: AgentConfig, environ: Environ) -> Readiness:
        program = _program(environ)
        credential = credentials.choose(CODEX, agent, environ, logins.codex)
        return credentials.readiness(CODEX, agent, credential, program.file, environ)

    def command(self, agent: AgentConfig, request: AgentRequest, environ: Environ) -> Command:
        program = _program(environ)
        credential = credentials.choose(CODEX, agent, environ, logins.codex)
        model = agent.model or CODEX.model
        tops_out = request.effort == "max" and re.match(r"gpt-5(\.[0-5])?(-|$)", model)
        settings = _SETTINGS | {
            "model_reasoning_effort": "xhigh" if tops_out else request.effort,
            "web_search": "live" if request.web else "disabled",
        }
        if request.web:  # newer models search no other way
            settings["model_providers.api.supports_standalone_web_search"] = True
        if request.system:
            settings["developer_instructions"] = request.system
        # Codex gives the time at which a quota resets without its zone.
        env, files = {"CODEX_HOME": str(request.dirs.home / ".codex"), "TZ": "UTC"}, {}
        if isinstance(credential, credentials.Login):
            url, secrets = agent.base_url or "https://chatgpt.com/backend-api/codex", credential.secrets
            settings["model_providers.api.requires_openai_auth"] = True
            files[".codex/auth.json"] = credential.file
        else:
            url, secrets = agent.base_url or "https://api.openai.com/v1", (credential.value,)
            settings["model_providers.api.env_key"] = "CODEX_API_KEY"
            env["CODEX_API_KEY"] = credential.value
        files[".codex/config.toml"] = _toml(settings | {"model_providers.api.base_url": url})
        access = program.access | Access(env=env, hosts=(host(url),), secrets=secrets)
        argv = (*program.argv, *_FLAGS, "--model", model, "-")
        return Command(argv, request.prompt.encode(errors="replace"), files, access)

    def reader(self, agent: AgentConfig) -> "CodexReader":
        return CodexReader(agent)


def _program(environ: Environ) -> Program:
    """The native binary rather than npm's Node script in front of it, with the helpers that lie beside it."""
    file = CODEX.path(environ).resolve()
    if package := installation.package_of(file):
        machine = platform.machine().replace("arm64", "aarch64")
        folders = [*installation.dependencies(package), package]
        natives = (found for folder in folders for found in folder.glob(f"vendor/{machine}-*/*/codex"))
        file = next(natives, file).resolve()
    root = file.parent.parent
    if (root / "codex-package.json").is_file() or root.parent.name == "vendor":
        return Program((str(file),), file, Access(mounts=(root,)))
    program = CODEX.program(environ)
    # Without this helper newer models can run no command, and Codex doesn't say so.
    helpers = Access(mounts=tuple(file.parent.glob("codex-code-mode-host*")))
    return Program(program.argv, program.file, program.access | helpers)


def _toml(settings: dict[str, Any]) -> bytes:
    # These JSON values are TOML too, as long as emoji stay unescaped and DEL doesn't.
    lines = (f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in settings.items())
    return "".join(lines).replace("\x7f", "\\u007f").encode(errors="replace")


def describe_command(item: Event) -> str:
    """Without the `bash -lc` that Codex wraps it in."""
    return "shell " + re.sub(r"(?s)^\S+ -l?c (['\"]?)(.*)\1$", r"\2", item["command"])


class CodexReader(EventReader):
    cli = CODEX

    def __init__(self, agent: AgentConfig) -> None:
        super().__init__(agent)
        self._tokens: Tokens | None = None
        self._cache_writes = 0
        self._requests = 1  # an estimate, as no event counts them
        self._answered = False  # a model has sent something

    def take(self, event: Event) -> str | None:
        match event["type"]:
            case "turn.started":
                return "thinking"
            case "item.started" | "item.completed":
                return self._item(event["item"], completed=event["type"] == "item.completed")
            case "error":  # also comes in attempts that end well
                self._answered |= "stream disconnected" in event["message"]
                return str(event["message"])
            case "turn.completed":
                self.finished = True
                usage = event["usage"]
                self._tokens = Tokens(
                    input=usage["input_tokens"],
                    cached=usage.get("cached_input_tokens", 0),
                    output=usage["output_tokens"],
                )
                self._cache_writes = usage.get("cache_write_input_tokens", 0)
            case "turn.failed":
                self._fail(str(event["error"]["message"]))
        return None

    def usage(self) -> tuple[Tokens | None, float | None]:
        if self._tokens:
            model = self.served_model or self.model
            cost = prices.cost(model, self._tokens, requests=self._requests, cache_write_tokens=self._cache_writes)
            return self._tokens, cost
        # Only a completed turn has counts, so all that can be known of another is whether it was turned away.
        return (Tokens(), 0.0) if self.failure and not self._answered else (None, None)

    def _item(self, item: Event, completed: bool) -> str | None:
        kind = item["type"]
        if kind == "error":
            if rerouted := re.match(r"model rerouted: \S+ -> (\S+)", item["message"]):
                self.answered_by(rerouted[1])
            return None
        self._answered = True
        self._requests += completed and kind in _TOOL_ITEMS
        match kind:
            case "agent_message":
                self.reply = str(item["text"])
                return self.reply
            case "reasoning":
                return f"thinking: {item['text'].replace('**', '')}"
            case "web_search":
                self.searched = True
                return f"search {item.get('query', '')}"
            case "command_execution" if not completed:
                return describe_command(item)
            case "file_change" if not completed:
                return "edit " + ", ".join(change["path"].rpartition("/")[2] for change in item["changes"])
        return None

    def _fail(self, message: str) -> None:
        if "/oauth/token" in message:  # it tried to renew its copy of the login, which it can't
            message = "the login was refused or has expired (status 401)"
        status = re.search(r"status:? (\d{3})\b", message)
        kind = failures.kind_of(message, int(status[1]) if status else None)
        self._answered |= "stream disconnected" in message
        # The body of a 400 is passed on as it came.
        self.failure = self.explain(kind or ("refused" if message.startswith("{") else "crash"), message)
        self.finished = True
