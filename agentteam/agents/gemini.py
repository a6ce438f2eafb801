"""Gemini CLI."""

import functools
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from agentteam.agents import cli_settings, credentials, failures, providers
from agentteam.agents.accounts import (
    Account,
    AccountFinder,
    UnreadableLogin,
    host,
    load_login,
    reading_login,
    refuse,
    unenforced,
)
from agentteam.agents.base import Environ, NotReady, ProcessEnd, Readiness
from agentteam.agents.cli import HOLD_SECONDS, SHELL_SECONDS, Cli, CliRequest, Package, Reader, version
from agentteam.agents.cli_settings import CannotFollow, Layers, parse_dotenv, parse_headers, parse_json, user_path
from agentteam.agents.credentials import BEARER, NO_KEY, Login
from agentteam.agents.events import Event, Record, tool_call, tool_output
from agentteam.agents.model_request import GoogleRequest
from agentteam.agents.prices import is_alias
from agentteam.agents.providers import Provider, Vertex
from agentteam.core.model import Access, AgentResult, Command, Failure, Tokens
from agentteam.inputs import installation

_TOOLS = ("read_file", "write_file", "replace", "list_directory", "glob", "grep_search", "run_shell_command")
_WEB_TOOLS = ("google_web_search", "web_fetch")
# Unlike the variable that trusts a folder, --skip-trust loads no settings or hooks from it.
_FLAGS = ("--output-format", "stream-json", "--approval-mode", "yolo", "--skip-trust")
_LONGEST_PROMPT = 8 * 1024 * 1024  # bytes; the CLI drops the rest without a word
_THINKING = {"low": ("LOW", 1024), "medium": ("MEDIUM", 8192)}  # a level for Gemini 3, a budget for 2.5
# The CLI exits with an API error's status, of which an exit code keeps only the last byte.
_STATUS_BY_EXIT = {status % 256: status for status in (400, 401, 403, 404, 429, 500, 502, 503, 504)}
_SIGN_IN_FAILED = 41  # an exit code
# The CLI prints only the reason that Google gives for an IneligibleTierError.
_TURNED_AWAY = r"(?i)ineligible|not eligible|antigravity|(no longer|not) (supported|available) .{0,30}Code Assist"
_PROJECT_VARIABLES = ("GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_PROJECT_ID")  # a Code Assist licence needs one
# For these the tested version asks for another model, and no setting stops it.
SWAPPED = {
    "gemini-3-pro-preview": "gemini-3.1-pro-preview",
    "gemini-3-flash": "gemini-3.8-flash",
    "gemini-3.5-flash": "gemini-3.8-flash",
    "gemini-3.1-flash-lite": "gemini-3.5-flash-lite",
}
_TOKEN_URL = "https://oauth2.googleapis.com/token"
_PRELOAD = Path(__file__).with_name("gemini_preload.cjs")
_SYSTEM_FOLDER = "/Library/Application Support/GeminiCli" if sys.platform == "darwin" else "/etc/gemini-cli"
_HEADERS = "GEMINI_CLI_CUSTOM_HEADERS"
_NO_PERSONAL_LOGIN = "A login to `gemini` works only with a Code Assist licence, not with a personal Google account."


class GeminiReader(Reader):
    web_tools = _WEB_TOOLS

    _models: dict[str, Tokens] | None = None
    _requests = 1
    _previous = ""
    _last_error = ""  # from an `error` event, as the result may give no reason
    _error: str | None = None

    @staticmethod
    def events(record: Record) -> list[Event] | None:
        match record:
            case {"type": "message", "role": "assistant", "content": text}:
                return [Event("message", text, partial=True)]
            case {"type": "message", "role": "user"}:
                return [Event("status", "thinking")]
            case {"type": "tool_use", "tool_name": tool, "parameters": arguments}:
                return [tool_call(tool, arguments)]
            case {"type": "tool_result", "status": status}:
                output = record.get("output") or (record.get("error") or {}).get("message", "")
                return [tool_output(output, failed=status != "success")]
            case {"type": "error", "message": message} | {"type": "result", "error": {"message": message}}:
                return [Event("error", message)]
            case {"type": "init"} | {"type": "result", "stats": _}:
                return []
        return None

    def take(self, record: Record) -> None:
        previous, self._previous = self._previous, record["type"]
        match record:
            case {"type": "init", "session_id": session}:
                self.conversation = str(session)
            case {"type": "tool_result"}:
                self.reply = ""
                self._requests += previous != "tool_result"  # one request follows each batch of tool results
            case {"type": "error", "message": str(message)}:
                self._last_error = message
                if message.startswith("Loop detected"):  # it stops halfway, and calls that a success
                    self._error = message
            case {"type": "result"}:
                self._result(record)

    def result(self, end: ProcessEnd) -> AgentResult:
        if self._error is not None:
            self.failure = self.classify(_bare(self._error), _STATUS_BY_EXIT.get(end.code or 0))
        if (self.failure or not self.started) and re.search(_TURNED_AWAY, f"{self._error} {end.stderr}"):
            other = "Antigravity CLI (`agy`) serves personal accounts, and can be an agent of kind `command`."
            fix = f"{self._advice.use_a_key} {other}"
            self.failure = self.explain("auth", "Google doesn't serve this account through it", fix)
        return super().result(end)

    def bad_end(self, end: ProcessEnd) -> Failure:
        if end.code == _SIGN_IN_FAILED or (end.code and "setting the GOOGLE_CLOUD_PROJECT" in end.stderr):
            return self.explain("auth", failures.last_words(end.stderr, 2) or "it could not authenticate")
        return super().bad_end(end)

    def usage(self) -> tuple[Tokens | None, float | None]:
        if self._models is None:
            return None, None
        costs = [
            self._prices.cost(model, tokens, provider="google", requests=self._requests)
            for model, tokens in self._models.items()
        ]
        return sum(self._models.values(), Tokens()), None if None in costs else sum(filter(None, costs), 0.0)

    def _result(self, record: Record) -> None:
        if record["status"] != "success":
            self._error = str((record.get("error") or {}).get("message") or self._last_error or "it gave no reason")
        self.finished = True
        # `output_tokens` leaves out thinking, which is paid for as output.
        self._models = {
            model: Tokens(
                input=counts["input_tokens"],
                cached=counts["cached"],
                output=max(counts["total_tokens"] - counts["input_tokens"], counts["output_tokens"]),
            )
            for model, counts in (record["stats"].get("models") or {self.model: record["stats"]}).items()
            if counts["total_tokens"]
        }
        if self._models:
            # Small models do chores on the side, so the one that read most is the one that answered.
            main, _ = max(reversed(self._models.items()), key=lambda entry: entry[1].input)
            if is_alias(self.model):
                self.model = main
            self.answered_by(main)


class GeminiAccounts(AccountFinder):
    company = "Gemini"
    subscription = "Google account"
    key_variables = ("GEMINI_API_KEY",)
    other_variables = (
        *("GEMINI_CLI_HOME", "GOOGLE_GEMINI_BASE_URL", "GOOGLE_VERTEX_BASE_URL", "CODE_ASSIST_ENDPOINT", _HEADERS),
        *("GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_GENAI_USE_GCA", "GOOGLE_GENAI_API_VERSION", "GOOGLE_CLOUD_LOCATION"),
        *("GOOGLE_API_KEY", "GEMINI_API_KEY_AUTH_MECHANISM", "GEMINI_MODEL", *_PROJECT_VARIABLES),
    )
    api = GoogleRequest
    log_in = ""
    login_url = "https://cloudcode-pa.googleapis.com"

    def read_set_up(self) -> Account:
        settings, variables = self._settings(), self._variables()
        sign_in, source = self._sign_in()
        also_bearer = variables.text("GEMINI_API_KEY_AUTH_MECHANISM") == "bearer"
        key_headers = (GoogleRequest.key_header, *BEARER) if also_bearer else ()
        if self.settings.provider == "vertex" or sign_in == "vertex-ai":
            account = self._on_vertex(
                variables, self.configured_source if self.settings.provider else source, key_headers
            )
        elif sign_in in ("compute-default-credentials", "cloud-shell"):
            raise CannotFollow(f"is set to use Code Assist with a machine's own credentials, by {source}")
        else:
            key = variables.key("GEMINI_API_KEY", key_headers)
            if sign_in == "gemini-api-key" and not (key or self.settings.key_env or self.settings.auth == "login"):
                refuse(
                    f"{self.title} keeps its key in the system's keyring, which can't be read. Export GEMINI_API_KEY."
                )
            by_key, by_login = (
                Provider(url=variables.url(name), source=variables.source(name) if variables.text(name) else "")
                for name in ("GOOGLE_GEMINI_BASE_URL", "CODE_ASSIST_ENDPOINT")
            )
            account = Account(by_key, key or NO_KEY, sign_in in ("gemini-api-key", "gateway"), by_login)
        headers = parse_headers(re.split(r",(?=\s*[\w.-]+\s*:)", variables.text(_HEADERS)))
        account = replace(
            account,
            provider=replace(account.provider, headers=headers, environ=variables.environ()),
            login_provider=account.login_provider and replace(account.login_provider, headers=headers),
            env={name: value for name in ("GOOGLE_GENAI_API_VERSION",) if (value := variables.text(name))},
        )
        if account.provider.source and sign_in != "oauth-personal" and not self.settings.model:
            return replace(account, model=variables.text("GEMINI_MODEL") or settings.section("model").text("name"))
        return account

    def _on_vertex(self, variables: Layers, source: str, key_headers: tuple[str, ...]) -> Account:
        """With an API key, which belongs to one project, the CLI ignores the project and region in its variables."""
        key = self.configured_key() or variables.key("GOOGLE_API_KEY", key_headers)
        region, project = variables.text("GOOGLE_CLOUD_LOCATION"), self.settings.project or ""
        region = self.settings.region or (region if not key or region in ("us", "eu") else "") or "global"
        credential = key or providers.google_sign_in(variables)
        if not key:
            project = project or variables.first(*_PROJECT_VARIABLES) or credential.fetch().get("Project") or ""
        provider = Vertex(
            url=self.settings.base_url or variables.url("GOOGLE_VERTEX_BASE_URL"),
            source=source,
            key_header=GoogleRequest.key_header,
            maker="google",
            region=providers.checked_name(region, "region"),
            project=providers.checked_name(project, "project") if project or not key else "",
        )
        return Account(provider, credential)

    def apply_policy(self, account: Account) -> Account:
        policy = Layers.read([self._system_file()], parse_json)
        only_signs_in = policy.section("security").merged().keys() <= {"auth"}
        rest = sorted(policy.merged().keys() - {"$schema", "model", "security" if only_signs_in else ""})
        return replace(account, notes=(unenforced(self._system_file(), ", ".join(rest)),)) if rest else account

    def enforcing_file(self) -> Path | None:
        file = cli_settings.system_file(f"{_SYSTEM_FOLDER}/settings.json")  # a step has no variable that moves it
        return Layers.read([file], parse_json).section("security").file("auth")

    def saved_credential(self) -> Login | None:
        if not (home := self._home()):
            return None
        with reading_login(home / ".gemini"):
            (sign_in, _), variables = self._sign_in(), self._variables()
        if variables.is_on("GEMINI_FORCE_ENCRYPTED_FILE_STORAGE") and sign_in == "oauth-personal":
            fix = f"Unset GEMINI_FORCE_ENCRYPTED_FILE_STORAGE. {self.how_to_log_in()}"
            raise UnreadableLogin("the system's keyring", fix)
        file = home / ".gemini/oauth_creds.json"
        with reading_login(file):
            saved = load_login(file)
            if not saved and sign_in != "oauth-personal":
                return None
            if renews := saved.get("refresh_token"):
                return Login("", refresh_token=credentials.token(renews))
            expires_at = saved["expiry_date"] / 1000 if saved.get("expiry_date") else None
            return Login(credentials.token(saved["access_token"]), expires_at=expires_at)

    def refresh_request(self, login: Login, program: Path) -> tuple[str, dict[str, str]] | None:
        form = {"grant_type": "refresh_token", "refresh_token": login.refresh_token}
        return (_TOKEN_URL, client | form) if (client := _oauth_client(program)) else None

    def login_warnings(self, login: Login) -> list[str]:
        warnings = super().login_warnings(login)
        if not self.project_variables():
            cause = "Your Gemini CLI login looks like a personal Google account, which Google turns away."
            warnings.append(f"{cause} {self.how_to_use_a_key()}")
        return warnings

    def how_to_log_in(self, verb: str = "Log in again") -> str:
        return super().how_to_log_in(verb) if self.project_variables() else _NO_PERSONAL_LOGIN

    def project_variables(self) -> dict[str, str]:
        try:
            variables = self._variables()
        except CannotFollow:
            variables = Layers.of(self.environ)
        return {name: value for name in _PROJECT_VARIABLES if (value := variables.text(name))}

    def _sign_in(self) -> tuple[str, str]:
        """Return how the user's CLI signs in, under the CLI's name for that, and the setting that says so."""
        chosen, variables = self._settings().section("security", "auth"), self._variables()
        for name in ("enforcedType", "selectedType"):
            if chosen.text(name):
                return chosen.text(name), chosen.source(name)
        for name, sign_in in (("GOOGLE_GENAI_USE_GCA", "oauth-personal"), ("GOOGLE_GENAI_USE_VERTEXAI", "vertex-ai")):
            if variables.text(name) == "true":
                return sign_in, variables.source(name)
        return "gateway" if variables.text("GOOGLE_GEMINI_BASE_URL") else "", ""

    def _home(self) -> Path | None:
        return user_path(self.environ, "GEMINI_CLI_HOME", "")

    def _variables(self) -> Layers:
        files = (home / ".gemini/.env", home / ".env") if (home := self._home()) else ()
        return Layers.of(self.environ) + Layers.read([next(filter(Path.is_file, files), None)], parse_dotenv)

    def _system_file(self) -> Path | None:
        named = self.environ.get("GEMINI_CLI_SYSTEM_SETTINGS_PATH")
        return Path(named) if named else cli_settings.system_path(self.environ, f"{_SYSTEM_FOLDER}/settings.json")

    def _settings(self) -> Layers:
        system, home = self._system_file(), self._home()
        named = self.environ.get("GEMINI_CLI_SYSTEM_DEFAULTS_PATH")
        defaults = Path(named) if named else system and system.with_name("system-defaults.json")
        return Layers.read([system, home and home / ".gemini/settings.json", defaults], parse_json)


class Gemini(Cli):
    name = "gemini"
    title = "Gemini CLI"
    package = Package("@google/gemini-cli", "0.72.0", {"@github/keytar": False})  # a sandbox has no use for a keyring
    default_model = "gemini-3.1-pro-preview"
    providers = ("direct", "vertex")
    accounts, reader = GeminiAccounts, GeminiReader
    conversation_files = (".gemini/tmp", ".gemini/projects.json")

    def preflight(self, environ: Environ) -> Readiness:
        file, tested = self.program(environ).file, self.package.tested
        found = version(file)
        if found and found != tested and not _suits_preload(file):
            cause = (
                f"{self.title} {found} can't be kept from obeying a GEMINI.md or attaching the file behind an @word."
            )
            raise NotReady(Failure(kind="startup", message=f"{cause} {self.how_to_use_tested_version()}"))
        ready = super().preflight(environ)
        if found == tested and ready.model in SWAPPED:
            message = (
                f"{self.title} {found} would ask for {SWAPPED[ready.model]} in place of {ready.model}. "
                f"Name that model, or reach {ready.model} with an agent of kind `api`."
            )
            raise NotReady(Failure(kind="model", message=message))
        return ready

    def command(self, request: CliRequest, account: Account, environ: Environ) -> Command:
        program, provider, credential = self.program(environ), account.provider, account.credential
        preload = request.dirs.home / ".gemini/preload.cjs"
        env = {
            "GEMINI_CLI_NO_RELAUNCH": "true",  # else it starts twice, which takes 50% more CPU
            "NODE_OPTIONS": f"--require {json.dumps(str(preload), ensure_ascii=False)}",
            "NO_BROWSER": "true",
            "NO_COLOR": "1",
        }
        files, hosts = {".gemini/preload.cjs": _PRELOAD.read_bytes()}, [host(provider.url)]
        if request.system:
            files[".gemini/GEMINI.md"] = request.system.encode(errors="replace")
        if provider.headers:
            env[_HEADERS] = ",".join(f"{name}: {value}" for name, value in provider.headers.items())
        if isinstance(credential, Login):
            sign_in = "oauth-personal"
            # The token's expiry is left out, because the CLI would give the token up five minutes before it.
            files[".gemini/oauth_creds.json"] = json.dumps({"access_token": credential.token}).encode()
            # Without the name of an account, the CLI would ask another host for one.
            files[".gemini/google_accounts.json"] = b'{"active": "user", "old": []}'
            env |= GeminiAccounts(self.title, self.name, self.settings, environ).project_variables()
            env |= {"CODE_ASSIST_ENDPOINT": provider.url} if provider.source else {}
            hosts.append("oauth2.googleapis.com")  # the CLI checks the token there
        elif provider.is_cloud:
            sign_in = "vertex-ai"
            env |= {"GOOGLE_API_KEY": credential.fetch()["Token"], "GOOGLE_VERTEX_BASE_URL": provider.url}
        else:
            sign_in = "gemini-api-key"
            env |= {"GEMINI_API_KEY": credential.fetch()["Token"] or "none", "GOOGLE_GEMINI_BASE_URL": provider.url}
        files[".gemini/settings.json"] = json.dumps(_settings(request, account.model, sign_in)).encode()
        resume = ("--resume", request.conversation) if request.conversation else ()
        argv = (*program.argv, *_FLAGS, "--model", account.model, *resume)
        access = program.access | Access(env={**account.env, **env}, hosts=tuple(hosts), secrets=account.secrets)
        return Command(argv, _stdin(request.prompt), files, access)


def _sources(file: Path) -> Iterator[bytes]:
    """Yield the code of the installed CLI, which is bundled or has its core in a package of its own."""
    yield file.read_bytes()
    if package := installation.package_of(file):
        for folder in (package, *(it for it in installation.dependencies(package) if it.name == "gemini-cli-core")):
            for script in (*folder.glob("bundle/*.js"), *folder.glob("dist/**/*.js")):
                yield script.read_bytes()


@functools.cache
def _suits_preload(file: Path) -> bool:
    """Whether the CLI has all the functions that the preloaded script knows by name."""
    (names,) = re.findall(rb"LOOKUPS = /\\b\((.*)\)", _PRELOAD.read_bytes())
    found = {name for source in _sources(file) for name in re.findall(rb"function (%b)\(" % names, source)}
    return found == set(names.split(b"|"))


@functools.cache
def _oauth_client(file: Path) -> dict[str, str]:
    """Find the CLI's OAuth client, because Google renews a login only for the client that obtained it."""
    for source in _sources(file):
        found = dict(re.findall(rb"OAUTH_CLIENT_(ID|SECRET) =\s*[\"']([\w.-]+)", source))
        if len(found) == 2:
            return {"client_id": found[b"ID"].decode(), "client_secret": found[b"SECRET"].decode()}
    return {}


def _stdin(prompt: str) -> bytes:
    data = (f"\n{prompt}" if prompt.startswith("/") else prompt).encode(errors="replace")  # / starts a command
    if len(data) > _LONGEST_PROMPT:
        message = f"Gemini CLI takes a prompt of at most {_LONGEST_PROMPT:,} bytes. Pass the text as a file."
        raise NotReady(Failure(kind="refused", message=message))
    return data


def _settings(request: CliRequest, model: str, sign_in: str) -> dict[str, Any]:
    level, budget = _THINKING.get(request.effort, ("HIGH", 24576))
    thinking = {"chat-base-3": {"thinkingLevel": level}, "chat-base-2.5": {"thinkingBudget": budget}}
    overrides: list[tuple[Record, Any]] = [({"model": family}, config) for family, config in thinking.items()]
    if model.startswith("gemini-") and not re.match(r"gemini-(1|2\.0)", model):  # the CLI may know no family for it
        own = thinking["chat-base-2.5" if model.startswith("gemini-2.5") else "chat-base-3"]
        overrides.append(({"model": model, "isChatModel": True}, own))
    return {
        "security": {
            "auth": {"selectedType": sign_in},
            "environmentVariableRedaction": {"enabled": True},  # hides the key from the shell
        },
        "privacy": {"usageStatisticsEnabled": False},
        "general": {"maxAttempts": 3, "enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "model": {"requestTimeoutMs": 1000 * (HOLD_SECONDS if request.by_gateway else 300)},
        "tools": {
            "core": _TOOLS + _WEB_TOOLS if request.web else _TOOLS,
            "shell": {"inactivityTimeout": SHELL_SECONDS},
        },
        "context": {
            "importFormat": "flat",  # leaves an @word in the persona as it is
            "memoryBoundaryMarkers": [],
            "fileFiltering": {
                "respectGitIgnore": False,
                "respectGeminiIgnore": False,
                "enableRecursiveFileSearch": False,
            },
        },
        "advanced": {"ignoreLocalEnv": True},
        "experimental": {"enableAgents": False},
        "skills": {"enabled": False},
        "hooksConfig": {"enabled": False},
        "modelConfigs": {
            "customOverrides": [
                {"match": match, "modelConfig": {"generateContentConfig": {"thinkingConfig": config}}}
                for match, config in overrides
            ]
        },
    }


def _bare(error: str) -> str:
    """Strip an error of its brackets, and of the advice after them, which is meant for the interactive CLI."""
    inside = re.match(r"(?s)\[API Error: (.*)\]", error)
    return inside[1] if inside else error
