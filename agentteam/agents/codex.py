"""Codex CLI."""

import base64
import json
import platform
import re
import tomllib
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from agentteam.agents import cli_settings, credentials, providers
from agentteam.agents.accounts import (
    Account,
    AccountFinder,
    UnreadableLogin,
    host,
    load_login,
    reading_login,
    unenforced,
)
from agentteam.agents.base import Environ
from agentteam.agents.cli import Cli, CliRequest, Package, Reader
from agentteam.agents.cli_settings import CannotFollow, Layers, parse_dotenv, system_file, system_path, user_path
from agentteam.agents.credentials import NO_KEY, Helper, Key, Login
from agentteam.agents.events import MISSHAPEN, Event, Record, tool_call, tool_output
from agentteam.agents.model_request import OpenAiRequest
from agentteam.agents.providers import Azure, Bedrock, Provider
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
    "shell_environment_policy.exclude": ["CODEX_API_KEY", "AWS_BEARER_TOKEN_BEDROCK"],
    **{
        f"features.{name}": False
        for name in (
            *("plugins", "apps", "hooks", "goals", "image_generation", "shell_snapshot"),
            *("api_key_model_discovery", "unbounded_connection_retries"),
        )
    },
}
_BEDROCK = ("amazon-bedrock", "amazon-bedrock-runtime")  # the CLI's providers for Mantle and for the older endpoint
_AZURE_HOSTS = r".*\.(azure\.(com|us|cn)|azure-api\.net)"
_AS_AZURE = {"model_providers.api.name": "Azure"}  # the CLI shapes some requests by its provider's name
_TOOL_ITEMS = ("command_execution", "file_change", "mcp_tool_call", "web_search")


class CodexReader(Reader):
    web_tools = ("web_search",)
    recounts = True

    _tokens: Tokens | None = None
    _cache_writes = 0
    _requests = 1  # an estimate, as no record counts them
    _may_have_paid = False  # a model has begun to answer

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

    def take(self, record: Record) -> None:
        match record:
            case {"type": "thread.started", "thread_id": thread}:
                self.conversation = str(thread)
            case {"type": "item.completed", "item": {"type": "error", "message": message}}:
                if rerouted := re.match(r"model rerouted: \S+ -> (\S+)", message):
                    self.answered_by(rerouted[1])
            case {"type": "item.started" | "item.completed" as stage, "item": item}:
                self._may_have_paid = True
                self._requests += stage == "item.completed" and item["type"] in _TOOL_ITEMS
            case {"type": "error", "message": message}:  # also comes in attempts that end well
                self._may_have_paid |= "stream disconnected" in message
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
            model, prices = self.served_model or self.model, self._prices
            cost = prices.cost(model, self._tokens, requests=self._requests, cache_write_tokens=self._cache_writes)
            return self._tokens, cost
        # Only a completed turn has counts. A failed one is known to be free only if no model has answered.
        return (Tokens(), 0.0) if self.failure and not self._may_have_paid else (None, None)

    def _fail(self, message: str) -> None:
        if "/oauth/token" in message:  # it tried to renew its copy of the login, which it can't
            message = "the login was refused or has expired (status 401)"
        status = re.search(r"status:? (\d{3})\b", message)
        self._may_have_paid |= "stream disconnected" in message
        otherwise: FailureKind = "refused" if message.startswith("{") else "crash"  # a 400's body comes as it is
        self.failure = self.classify(message, int(status[1]) if status else None, otherwise)
        self.finished = True


class CodexAccounts(AccountFinder):
    company = "OpenAI"
    subscription = "ChatGPT subscription"
    key_variables = ("CODEX_API_KEY", "OPENAI_API_KEY")
    other_variables = ("CODEX_HOME", "OPENAI_BASE_URL", "AZURE_OPENAI_API_KEY")
    api = OpenAiRequest
    log_in = "login"
    login_url = "https://chatgpt.com/backend-api/codex"

    def read_set_up(self) -> Account:
        settings = self._settings()
        variables = Layers.read([self._file(".env")], parse_dotenv) + Layers.of(self.environ)
        name, chosen = settings.text("model_provider") or "openai", self.settings.provider
        if chosen == "bedrock" and name not in _BEDROCK:
            name = _BEDROCK[0]
        entry = settings.section("model_providers", name)
        source = (
            self.configured_source if chosen else f"the model provider '{name}' in {settings.file('model_provider')}"
        )
        with cli_settings.reading(settings.file("model_provider")):
            if chosen == "azure" and (self.settings.base_url or not _is_azure(entry)):
                account = self._on_configured_azure(variables)
            elif name in _BEDROCK:
                account = self._on_bedrock(name, entry, variables, source, settings.text("model"))
            elif name == "openai":
                account = self._on_openai(settings, variables)
            else:
                account = self._on_own_provider(entry, variables, source)
        if account.provider.source and not (account.model or self.settings.model or account.login_provider):
            account = replace(account, model=settings.text("model"))  # another provider may have no other model
        return replace(account, provider=replace(account.provider, environ=variables.environ()))

    def _on_openai(self, settings: Layers, variables: Layers) -> Account:
        if url := settings.url("openai_base_url"):
            return Account(Provider(url=url, source=settings.source("openai_base_url")))
        # Codex reads neither variable, but agentteam accepts OPENAI_API_KEY, and that key belongs to OPENAI_BASE_URL.
        key, url = variables.key("OPENAI_API_KEY"), variables.url("OPENAI_BASE_URL")
        if not key or self.settings.key_env or self.environ.get("CODEX_API_KEY", "").strip():
            return Account()
        provider = Provider(url=url, source=variables.source("OPENAI_BASE_URL") if url else "")
        return Account(provider, key, login_provider=Provider())

    def _on_own_provider(self, entry: Layers, variables: Layers, source: str) -> Account:
        url, on_openai_account = entry.url("base_url"), entry.is_on("requires_openai_auth")
        if not (url or on_openai_account) or entry.value("gateway_oauth") or entry.value("aws"):
            raise CannotFollow(f"is set to use {source}, which has a sign-in of its own or no `base_url`")
        from_variables = {name: variables.text(it) for name, it in entry.section("env_http_headers").environ().items()}
        provider = (Azure if _is_azure(entry) and not on_openai_account else Provider)(
            url=url,
            source=source,
            headers=entry.section("http_headers").environ() | {name: it for name, it in from_variables.items() if it},
            query=entry.section("query_params").environ(),
        )
        key = self.configured_key()
        if (variable := entry.text("env_key")) and not (key := key or variables.key(variable)):
            raise CannotFollow(f"is set to use {source}, whose key {variable} is not exported")
        credential = key or entry.key("experimental_bearer_token") or _helper(entry.section("auth"), variables)
        settings = _AS_AZURE if provider.is_cloud else {}
        return Account(provider, credential or NO_KEY, bool(credential or not on_openai_account), settings=settings)

    def _on_configured_azure(self, variables: Layers) -> Account:
        if not self.settings.base_url:
            raise CannotFollow("is to use Azure, but has no address such as https://NAME.openai.azure.com/openai/v1")
        key = self.configured_key() or variables.key("AZURE_OPENAI_API_KEY")
        provider = Azure(url=self.settings.base_url, source=self.configured_source)
        return Account(provider, key or providers.azure_sign_in(variables), settings=_AS_AZURE)

    def _on_bedrock(self, name: str, entry: Layers, variables: Layers, source: str, model: str) -> Account:
        aws, saved = entry.section("aws"), Layers.read([self._file("auth.json")], cli_settings.parse_json)
        profile, saved_key = aws.text("profile"), saved.section("bedrock_api_key")
        if keys := saved.section("bedrock_access_keys").environ():  # saved keys come before any that are exported
            as_variables = {f"AWS_{key.upper()}": value for key, value in keys.items()}
            variables = Layers.of(as_variables | {"AWS_BEARER_TOKEN_BEDROCK": ""}) + variables
        credential = (
            self.configured_key()
            or _helper(entry.section("auth"), variables)
            or _helper(aws.section("credential_export"), variables)
            or (None if profile else saved_key.key("api_key") or variables.key("AWS_BEARER_TOKEN_BEDROCK"))
            or providers.aws_sign_in(variables, profile, " ".join(_argv(aws.section("auth_refresh"))))
        )
        region = self.settings.region or aws.text("region") or saved_key.text("region")
        region = providers.checked_name(region or providers.aws_region(variables, profile), "region")
        provider = Bedrock(
            url=self.settings.base_url or entry.url("base_url"),
            source=source,
            headers=entry.section("http_headers").environ(),
            maker="openai",
            region=region,
            mantle=name == _BEDROCK[0],
        )
        model = self.settings.model or model or Codex.default_model
        model = re.sub("^(?=gpt-)", "openai." if provider.mantle else "global.openai.", model)  # Bedrock's id for it
        settings = {"model_provider": name, f"model_providers.{name}.aws.region": region}
        return Account(provider, credential, model=model, settings=settings)

    def apply_policy(self, account: Account) -> Account:
        file = system_path(self.environ, "/etc/codex/requirements.toml")
        rest = Layers.read([file], _parse_toml).merged().keys() - {"model_provider", "model_providers"}
        return replace(account, notes=(unenforced(file, ", ".join(sorted(rest))),)) if rest else account

    def enforcing_file(self) -> Path | None:
        files = (system_file(f"/etc/codex/{name}.toml") for name in ("requirements", "managed_config"))
        names = ("model_provider", "model_providers", "openai_base_url", "profile")
        return next(filter(None, map(Layers.read(files, _parse_toml).file, names)), None)

    def saved_credential(self) -> Login | Key | None:
        if not (file := self._file("auth.json")):
            return None
        with reading_login(config := file.with_name("config.toml")):
            store = self._settings().text("cli_auth_credentials_store")
        if store == "keyring" or (store == "auto" and not file.exists()):
            fix = f'Set cli_auth_credentials_store = "file" in {config}. {self.how_to_log_in()}'
            raise UnreadableLogin("the system's keyring", fix)
        with reading_login(file):
            saved = load_login(file)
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

    def _file(self, name: str) -> Path | None:
        return user_path(self.environ, "CODEX_HOME", ".codex", name)

    def _settings(self) -> Layers:
        required, managed, defaults = (
            system_path(self.environ, f"/etc/codex/{name}.toml")
            for name in ("requirements", "managed_config", "config")
        )
        own = Layers.read([self._file("config.toml"), defaults], _parse_toml)
        profile = own.section("profiles", own.text("profile"))  # older versions let the settings choose one
        return Layers.read([required, managed], _parse_toml) + profile + own


class Codex(Cli):
    name = "codex"
    title = "Codex CLI"
    package = Package("@openai/codex", "0.177.3")
    default_model = "gpt-6.3-astra"
    base_path = "/v1"
    providers = ("direct", "bedrock", "azure")
    accounts, reader = CodexAccounts, CodexReader
    conversation_files = (".codex/sessions",)

    def command(self, request: CliRequest, account: Account, environ: Environ) -> Command:
        program, credential, url = self.program(environ), account.credential, account.provider.url
        tops_out = request.effort == "max" and re.search(r"(^|\.)gpt-5(\.[0-5])?(-|$)", account.model)
        settings = _SETTINGS | {
            "model_reasoning_effort": "xhigh" if tops_out else request.effort,
            "web_search": "live" if request.web else "disabled",
        }
        if request.system:
            settings["developer_instructions"] = request.system
        # Codex gives the time at which a quota resets without its zone.
        env, files = {"CODEX_HOME": str(request.dirs.home / ".codex"), "TZ": "UTC"}, {}
        name = account.settings.get("model_provider", "api")
        entry: dict[str, Any] = {"base_url": url}
        if name not in _BEDROCK:  # only a provider of our own takes retry counts, and goes straight to HTTP
            entry |= {"name": name, "request_max_retries": 1, "stream_max_retries": 3}
            entry |= {"supports_standalone_web_search": True} if request.web else {}  # newer models search no other way
        for table, values in (("http_headers", account.provider.headers), ("query_params", account.provider.query)):
            entry |= {f"{table}.{json.dumps(key)}": value for key, value in values.items()}
        if isinstance(credential, Login):
            entry["requires_openai_auth"] = True
            files[".codex/auth.json"] = credential.file
        elif name in _BEDROCK:
            env["AWS_BEARER_TOKEN_BEDROCK"] = credential.fetch()["Token"]
        elif key := credential.fetch()["Token"]:
            entry["env_key"], env["CODEX_API_KEY"] = "CODEX_API_KEY", key
        settings |= {"model_provider": name} | {f"model_providers.{name}.{key}": entry[key] for key in entry}
        files[".codex/config.toml"] = _toml({**settings, **account.settings})
        access = program.access | Access(env=env, hosts=(host(url),), secrets=account.secrets)
        resume = ("resume", request.conversation) if request.conversation else ()
        argv = (*program.argv, *_FLAGS, "--model", account.model, *resume, "-")
        return Command(argv, request.prompt.encode(errors="replace"), files, access)

    @classmethod
    def program(cls, environ: Environ) -> Program:
        """Find the native binary behind npm's Node script, with the helper programs beside it."""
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


def _parse_toml(data: bytes) -> dict[str, Any]:
    return tomllib.loads(data.decode())


def _is_azure(entry: Layers) -> bool:
    hostname = urlsplit(entry.url("base_url")).hostname or ""
    return entry.text("name").lower() == "azure" or bool(re.fullmatch(_AZURE_HOSTS, hostname))


def _argv(table: Layers) -> tuple[str, ...]:
    return (table.text("command"), *map(str, table.value("args") or ())) if table.text("command") else ()


def _helper(table: Layers, variables: Layers) -> Helper | None:
    if not (argv := _argv(table)):
        return None
    source = f"`{Path(argv[0]).name}`, which {table.file('command')} names"
    lifetime = (table.value("refresh_interval_ms") or 300_000) / 1000
    return variables.helper(argv, source, lifetime=lifetime, folder=table.text("cwd"))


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
    """Read when a login's token expires from the token itself."""
    try:
        return float(json.loads(base64.urlsafe_b64decode(jwt.split(".")[1] + "=="))["exp"])
    except MISSHAPEN:
        return None
