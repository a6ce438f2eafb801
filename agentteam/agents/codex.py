"""Codex CLI."""

import base64
import json
import platform
import re
import tomllib
from datetime import UTC, datetime
from typing import Any

from agentteam.agents import accounts, credentials
from agentteam.agents.accounts import Account, CannotFollow, Variables
from agentteam.agents.base import Environ
from agentteam.agents.cli import Cli, CliRequest, host
from agentteam.agents.credentials import Key, Login, Unreadable
from agentteam.agents.events import Event, Record, tool_call, tool_output
from agentteam.agents.model_request import ModelRequest, NotGiven, refuse_fields
from agentteam.agents.prices import terms_of
from agentteam.agents.reader import Reader
from agentteam.core.model import Access, Command, FailureKind, Tokens
from agentteam.inputs import installation
from agentteam.inputs.installation import Program

_FLAGS = (
    *("exec", "--json", "--skip-git-repo-check", "--ignore-rules"),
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
_CLIENT_TOOLS = ("function", "custom", "namespace", "local_shell", "apply_patch")  # the CLI runs these itself
_PROVIDER_EXTRAS = ("auth", "aws", "query_params", "http_headers", "env_http_headers")
_TOOL_ITEMS = ("command_execution", "file_change", "mcp_tool_call", "web_search")


class CodexReader(Reader):
    def __init__(self, cli: Cli, environ: Environ) -> None:
        super().__init__(cli, environ)
        self._tokens: Tokens | None = None
        self._cache_writes = 0
        self._requests = 1  # an estimate, as no record counts them
        self._answered = False  # a model has sent something

    def take(self, record: Record) -> None:
        match record:
            case {"type": "thread.started", "thread_id": thread}:
                self.conversation = str(thread)
            case {"type": "item.completed", "item": {"type": "error", "message": message}}:
                if rerouted := re.match(r"model rerouted: \S+ -> (\S+)", message):
                    self.answered_by(rerouted[1])
            case {"type": "item.started" | "item.completed" as stage, "item": item}:
                self._answered = True
                self._requests += stage == "item.completed" and item["type"] in _TOOL_ITEMS
            case {"type": "error", "message": message}:  # also comes in attempts that end well
                self._answered |= "stream disconnected" in message
            case {"type": "turn.completed"}:
                self.finished = True
                usage = record["usage"]
                self._tokens = Tokens(
                    input=usage["input_tokens"],
                    cached=usage.get("cached_input_tokens", 0),
                    output=usage["output_tokens"],
                )
                self._cache_writes = usage.get("cache_write_input_tokens", 0)
            case {"type": "turn.failed", "error": {"message": message}}:
                self._fail(str(message))

    def usage(self) -> tuple[Tokens | None, float | None]:
        if self._tokens:
            model, prices = self.served_model or self.model, self._cli.prices
            cost = prices.cost(model, self._tokens, requests=self._requests, cache_write_tokens=self._cache_writes)
            return self._tokens, cost
        # Only a completed turn has counts, so all that can be known of another is whether it was turned away.
        return (Tokens(), 0.0) if self.failure and not self._answered else (None, None)

    def _fail(self, message: str) -> None:
        if "/oauth/token" in message:  # it tried to renew its copy of the login, which it can't
            message = "the login was refused or has expired (status 401)"
        status = re.search(r"status:? (\d{3})\b", message)
        self._answered |= "stream disconnected" in message
        otherwise: FailureKind = "refused" if message.startswith("{") else "crash"  # a 400's body comes as it is
        self.failure = self.classify(message, int(status[1]) if status else None, otherwise)
        self.finished = True


class OpenAiRequest(ModelRequest):
    url, key_header, key_prefix = "https://api.openai.com/v1", "authorization", "Bearer "
    paid_paths = "/responses|/responses/compact|/alpha/search"
    opaque = frozenset({"parameters", "schema", "output_schema", "arguments", "metadata", "client_metadata"})

    @staticmethod
    def error(status: int, message: str) -> Record:
        return {"error": {"type": "gateway_error", "message": message}}

    def check(self, part: Record) -> None:
        refuse_fields(part, "file_id", "file_url")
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
        refuse_fields(body, "background", "previous_response_id", "conversation", "prompt")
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


class Codex(Cli):
    name = "codex"
    title = "Codex CLI"
    package = "@openai/codex"
    tested = "0.177.3"
    default_model = "gpt-6.3-astra"
    base_path = "/v1"
    key_variables = ("CODEX_API_KEY", "OPENAI_API_KEY")
    api = "OpenAI"
    subscription = "ChatGPT subscription"
    login_url = "https://chatgpt.com/backend-api/codex"
    log_in = "codex login"
    web_tools = ("web_search",)
    reader, model_request = CodexReader, OpenAiRequest
    conversation_files = (".codex/sessions",)
    recounts = True

    def command(self, request: CliRequest, environ: Environ) -> Command:
        program, credential = self.program(environ), self.credential(environ)
        tops_out = request.effort == "max" and re.match(r"gpt-5(\.[0-5])?(-|$)", self.model)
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
        url = self.url(credential, environ)
        if isinstance(credential, Login):
            secrets = credential.secrets
            settings["model_providers.api.requires_openai_auth"] = True
            files[".codex/auth.json"] = credential.file
        else:
            secrets = (credential.value,)
            settings["model_providers.api.env_key"] = "CODEX_API_KEY"
            env["CODEX_API_KEY"] = credential.value
        files[".codex/config.toml"] = _toml(settings | {"model_providers.api.base_url": url})
        access = program.access | Access(env=env, hosts=(host(url),), secrets=secrets)
        resume = ("resume", request.conversation) if request.conversation else ()
        argv = (*program.argv, *_FLAGS, "--model", self.model, *resume, "-")
        return Command(argv, request.prompt.encode(errors="replace"), files, access)

    @classmethod
    def program(cls, environ: Environ) -> Program:
        """The native binary rather than npm's Node script in front of it, with the helpers that lie beside it."""
        file = cls.path(environ).resolve()
        if package := installation.package_of(file):
            machine = platform.machine().replace("arm64", "aarch64")
            folders = [*installation.dependencies(package), package]
            natives = (found for folder in folders for found in folder.glob(f"vendor/{machine}-*/*/codex"))
            file = next(natives, file).resolve()
        root = file.parent.parent
        if (root / "codex-package.json").is_file() or root.parent.name == "vendor":
            return Program((str(file),), file, Access(mounts=(root,)))
        program = super().program(environ)
        # Without this helper newer models can run no command, and Codex doesn't say so.
        helpers = Access(mounts=tuple(file.parent.glob("codex-code-mode-host*")))
        return Program(program.argv, program.file, program.access | helpers)

    def find_account(self, environ: Environ) -> Account:
        folder = credentials.folder(environ, "CODEX_HOME", ".codex")
        file, env_file = (folder / name if folder else None for name in ("config.toml", ".env"))
        variables = Variables(environ, accounts.dotenv(env_file), env_file, file_first=True)
        with accounts.reading(file):
            settings = tomllib.loads(accounts.text(file))
            if (name := settings.get("model_provider", "openai")) != "openai":
                provider = settings.get("model_providers", {}).get(name, {})
                return self._provider_account(provider, f"the model provider '{name}' in {file}", variables)
            if address := accounts.address(settings.get("openai_base_url"), f"openai_base_url in {file}"):
                return Account(address, address)
        # Codex reads neither of these two variables. But a key that is borrowed from the one belongs to the other.
        if variables.get("OPENAI_API_KEY") and not (self.settings.key_env or environ.get("CODEX_API_KEY", "").strip()):
            return Account(variables.address("OPENAI_BASE_URL"), key=variables.key("OPENAI_API_KEY"))
        return Account()

    def _provider_account(self, provider: Record, source: str, variables: Variables) -> Account:
        address = accounts.address(provider.get("base_url"), source)
        if extra := next((name for name in _PROVIDER_EXTRAS if provider.get(name)), None):
            raise CannotFollow(f"is set to use {source}, which has `{extra}`")
        if address and self.settings.key_env:
            return Account(address, address)
        if address and (variable := provider.get("env_key")):
            if not (key := variables.key(variable)):
                raise CannotFollow(f"is set to use {source}, whose key {variable} is not exported")
            return Account(address, address, key, key_first=True)
        if address and (token := provider.get("experimental_bearer_token")):
            return Account(address, address, Key(credentials.token(token), source), key_first=True)
        if provider.get("requires_openai_auth"):
            return Account(address, address)
        raise CannotFollow(f"is set to use {source}")

    def saved_credential(self, environ: Environ) -> Login | Key | None:
        folder = credentials.folder(environ, "CODEX_HOME", ".codex")
        if not folder:
            return None
        file, config = folder / "auth.json", folder / "config.toml"
        with credentials.reading(config):
            store = tomllib.loads(accounts.text(config)).get("cli_auth_credentials_store")
        if store == "keyring" or (store == "auto" and not file.exists()):
            fix = f'Set cli_auth_credentials_store = "file" in {config}. {self.how_to_log_in(environ)}'
            raise Unreadable("the system's keyring", fix)
        with credentials.reading(file):
            saved = credentials.load(file)
            if not saved.get("tokens") or saved.get("auth_mode") == "apikey":
                key = saved.get("OPENAI_API_KEY")
                return Key(credentials.token(key), str(file)) if key else None
            tokens = {name: saved["tokens"].get(name) for name in ("id_token", "access_token", "account_id")}
            copy = {
                "auth_mode": "chatgpt",
                "tokens": tokens | {"refresh_token": ""},
                "last_refresh": datetime.now(UTC).isoformat(),  # or Codex would try to renew an old login
            }
            token = credentials.token(tokens["access_token"])
            return Login(token, json.dumps(copy).encode(), (tokens["id_token"],), _expiry(token))

    @staticmethod
    def events(record: Record) -> list[Event] | None:
        match record:
            case {"type": "item.started" | "item.completed" as stage, "item": item}:
                return _item_events(item, completed=stage == "item.completed")
            case {"type": "error", "message": message} | {"type": "turn.failed", "error": {"message": message}}:
                return [Event("error", message)]
            case {"type": "turn.started"}:
                return [Event("status", "thinking")]
            case {"type": "thread.started" | "item.updated" | "turn.completed"}:
                return []
        return None


def _item_events(item: Record, *, completed: bool) -> list[Event]:
    match item["type"], completed:
        case "command_execution", False:  # without the `bash -lc` that Codex wraps it in
            return [tool_call("shell", {"command": re.sub(r"(?s)^\S+ -l?c (['\"]?)(.*)\1$", r"\2", item["command"])})]
        case "command_execution", True:
            status = f"(exit status {item['exit_code']})" if item.get("exit_code") else ""
            return [tool_output(f"{item['aggregated_output'].rstrip()}\n{status}", failed=bool(status))]
        case "agent_message", True:
            return [Event("message", item["text"])]
        case "reasoning", True:
            return [Event("reasoning", item["text"])]
        case "file_change", True:
            return [tool_call("edit", {"file_path": ", ".join(change["path"] for change in item["changes"])})]
        case "error", True:
            return [Event("error", item["message"])]
        case "web_search", False:
            return [Event("status", "searching the web", tool="web_search")]
        case tool, True:
            return [tool_call(tool, item)]
    return []


def _toml(settings: dict[str, Any]) -> bytes:
    # These JSON values are TOML too, as long as emoji stay unescaped and DEL doesn't.
    lines = (f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in settings.items())
    return "".join(lines).replace("\x7f", "\\u007f").encode(errors="replace")


def _expiry(jwt: str) -> float | None:
    try:
        return float(json.loads(base64.urlsafe_b64decode(jwt.split(".")[1] + "=="))["exp"])
    except (ValueError, LookupError, TypeError):
        return None
