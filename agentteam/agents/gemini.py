"""Gemini CLI."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from agentteam.agents import accounts, credentials, failures
from agentteam.agents.accounts import Account, Address, CannotFollow, Variables
from agentteam.agents.base import Environ, NotReady, ProcessEnd, Readiness
from agentteam.agents.cli import HOLD_SECONDS, SHELL_SECONDS, Cli, CliRequest, host, version
from agentteam.agents.credentials import Key, Login, Unreadable
from agentteam.agents.events import Event, Record, tool_call, tool_output
from agentteam.agents.model_request import ModelRequest, NotGiven, refuse_fields
from agentteam.agents.prices import terms_of
from agentteam.agents.reader import Reader, is_alias
from agentteam.core.model import Access, AgentResult, Command, Failure, Tokens
from agentteam.inputs import installation

_TOOLS = ("read_file", "write_file", "replace", "list_directory", "glob", "grep_search", "run_shell_command")
_WEB_TOOLS = ("google_web_search", "web_fetch")
# Unlike the variable that trusts a folder, --skip-trust loads no settings or hooks from it.
_FLAGS = ("--output-format", "stream-json", "--approval-mode", "yolo", "--skip-trust")
_LONGEST_PROMPT = 8 * 1024 * 1024  # bytes; the CLI drops the rest without a word
_THINKING = {"low": ("LOW", 1024), "medium": ("MEDIUM", 8192)}  # a level for Gemini 3, a budget for 2.5
_STATUS_BY_EXIT = {status % 256: status for status in (400, 401, 403, 404, 429, 500, 502, 503, 504)}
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
_CLOUD_SIGN_INS = {
    "vertex-ai": "Vertex AI",
    "compute-default-credentials": "Google Cloud",
    "cloud-shell": "Cloud Shell",
}
_STRING_OR_COMMENT = r"""(?s)("[^"\\]*(?:\\.[^"\\]*)*")|//[^\n]*|/\*.*?\*/"""
_NO_PERSONAL_LOGIN = "A login to `gemini` works only with a Code Assist licence, not with a personal Google account."


class GeminiReader(Reader):
    def __init__(self, cli: Cli, environ: Environ) -> None:
        super().__init__(cli, environ)
        self._models: dict[str, Tokens] | None = None
        self._requests = 1
        self._previous = ""
        self._last_error = ""  # from an `error` event, as the result may give no reason
        self._error: str | None = None

    def take(self, record: Record) -> None:
        previous, self._previous = self._previous, record["type"]
        match record:
            case {"type": "init", "session_id": session}:
                self.conversation = str(session)
            case {"type": "tool_result"}:
                self.reply = ""
                self._requests += previous != "tool_result"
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
            fix = f"{self._cli.use_a_key(self._environ)} {other}"
            self.failure = self.explain("auth", "Google doesn't serve this account through it", fix)
        return super().result(end)

    def bad_end(self, end: ProcessEnd) -> Failure:
        if end.code == 41 or (end.code and "setting the GOOGLE_CLOUD_PROJECT" in end.stderr):
            return self.explain("auth", failures.last_words(end.stderr, 2) or "it could not authenticate")
        return super().bad_end(end)

    def usage(self) -> tuple[Tokens | None, float | None]:
        if self._models is None:
            return None, None
        costs = [
            self._cli.prices.cost(model, tokens, provider="google", requests=self._requests)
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


class GoogleRequest(ModelRequest):
    url, key_header = "https://generativelanguage.googleapis.com", "x-goog-api-key"
    paid_paths = r"/v1beta/models/[\w.-]+:(streamGenerateContent\?alt=sse|generateContent)"
    free_paths = r"/v1beta/models/[\w.-]+:countTokens"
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
        refuse_fields(part, "fileData", "cachedContent", "serviceTier")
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


class Gemini(Cli):
    name = "gemini"
    title = "Gemini CLI"
    package = "@google/gemini-cli"
    tested = "0.72.0"
    install_scripts: ClassVar[Mapping[str, bool]] = {"@github/keytar": False}  # a keyring is of no use in a sandbox
    default_model = "gemini-3.1-pro-preview"
    key_variables = ("GEMINI_API_KEY",)
    api = "Gemini"
    subscription = "Google account"
    login_url = "https://cloudcode-pa.googleapis.com"
    log_in = "gemini"
    web_tools = _WEB_TOOLS
    reader, model_request = GeminiReader, GoogleRequest
    conversation_files = (".gemini/tmp", ".gemini/projects.json")

    def preflight(self, environ: Environ) -> Readiness:
        file = self.program(environ).file
        found = version(file)
        if found == self.tested and self.model in SWAPPED:
            message = (
                f"{self.title} {found} would ask for {SWAPPED[self.model]} in place of {self.model}. "
                f"Name that model, or reach {self.model} with an agent of kind `api`."
            )
            raise NotReady(Failure(kind="model", message=message))
        if found and found != self.tested and not _suits_preload(file):
            cause = (
                f"{self.title} {found} can't be kept from obeying a GEMINI.md or attaching the file behind an @word."
            )
            raise NotReady(Failure(kind="startup", message=f"{cause} {self.use_tested_version()}"))
        return super().preflight(environ)

    def command(self, request: CliRequest, environ: Environ) -> Command:
        program, credential = self.program(environ), request.login or self.credential(environ)
        address = self.address(credential, environ)
        preload = request.dirs.home / ".gemini/preload.cjs"
        env = {
            "GEMINI_CLI_NO_RELAUNCH": "true",  # else it starts twice, at half as much CPU again
            "NODE_OPTIONS": f"--require {json.dumps(str(preload), ensure_ascii=False)}",
            "NO_BROWSER": "true",
            "NO_COLOR": "1",
        }
        login = isinstance(credential, Login)
        files = {
            ".gemini/preload.cjs": _PRELOAD.read_bytes(),
            ".gemini/settings.json": json.dumps(_settings(request, self.model, login)).encode(),
        }
        if request.system:
            files[".gemini/GEMINI.md"] = request.system.encode(errors="replace")
        if isinstance(credential, Login):
            # Told when the token runs out, it would give it up five minutes early.
            files[".gemini/oauth_creds.json"] = json.dumps({"access_token": credential.token}).encode()
            # Knowing no account's name, it would ask another host for one.
            files[".gemini/google_accounts.json"] = b'{"active": "user", "old": []}'
            paying = _by_login(address, credential, environ)
        else:
            paying = _by_key(address, credential)
        resume = ("--resume", request.conversation) if request.conversation else ()
        argv = (*program.argv, *_FLAGS, "--model", self.model, *resume)
        return Command(argv, _stdin(request.prompt), files, program.access | Access(env=env) | paying)

    def find_account(self, environ: Environ) -> Account:
        sign_in, variables = _users_set_up(environ)
        address = key_address(environ)
        if address and variables.get("GEMINI_CLI_CUSTOM_HEADERS"):
            raise CannotFollow(f"sends headers of your own, by {variables.source('GEMINI_CLI_CUSTOM_HEADERS')}")
        key_first = address is not None and sign_in != "oauth-personal"
        return Account(address, variables.address("CODE_ASSIST_ENDPOINT"), variables.key("GEMINI_API_KEY"), key_first)

    def saved_credential(self, environ: Environ) -> Login | None:
        if not (home := _users_home(environ)):
            return None
        try:
            sign_in, variables = _users_set_up(environ)
        except CannotFollow as error:
            raise Unreadable(home / ".gemini", f"{self.title} {error}.") from None
        if variables.get("GEMINI_FORCE_ENCRYPTED_FILE_STORAGE") == "true" and sign_in == "oauth-personal":
            fix = f"Unset GEMINI_FORCE_ENCRYPTED_FILE_STORAGE. {self.how_to_log_in(environ)}"
            raise Unreadable("the system's keyring", fix)
        file = home / ".gemini/oauth_creds.json"
        with credentials.reading(file):
            saved = credentials.load(file)
            if not saved and sign_in != "oauth-personal":
                return None
            if renews := saved.get("refresh_token"):
                return Login("", refresh_token=credentials.token(renews))
            expires_at = saved["expiry_date"] / 1000 if saved.get("expiry_date") else None
            return Login(credentials.token(saved["access_token"]), expires_at=expires_at)

    def refresh_request(self, login: Login, environ: Environ) -> tuple[str, dict[str, str]]:
        if not (client := _oauth_client(self.program(environ).file)):
            message = f"The login can't be renewed with this version of {self.title}. {self.use_tested_version()}"
            raise NotReady(Failure(kind="auth", message=message))
        return _TOKEN_URL, client | {"grant_type": "refresh_token", "refresh_token": login.refresh_token}

    def login_warnings(self, login: Login, environ: Environ) -> list[str]:
        warnings = super().login_warnings(login, environ)
        if not _project(environ):
            cause = "Your Gemini CLI login looks like a personal Google account, which Google turns away."
            warnings.append(f"{cause} {self.use_a_key(environ)}")
        return warnings

    def how_to_log_in(self, environ: Environ, verb: str = "Log in again") -> str:
        return super().how_to_log_in(environ, verb) if _project(environ) else _NO_PERSONAL_LOGIN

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


def _project(environ: Environ) -> dict[str, str]:
    """The variables that name the user's Google Cloud project."""
    try:
        _, variables = _users_set_up(environ)
    except CannotFollow:
        variables = Variables(environ)
    return {name: value for name in _PROJECT_VARIABLES if (value := variables.get(name))}


def key_address(environ: Environ) -> Address | None:
    """Where the user's CLI sends requests with a key, if not to Google. Raises CannotFollow."""
    sign_in, variables = _users_set_up(environ)
    if sign_in in _CLOUD_SIGN_INS:
        raise CannotFollow(f"is set to use {_CLOUD_SIGN_INS[sign_in]}, by its settings or its variables")
    return variables.address("GOOGLE_GEMINI_BASE_URL")


def _users_home(environ: Environ) -> Path | None:
    return credentials.folder(environ, "GEMINI_CLI_HOME", "")


def _users_set_up(environ: Environ) -> tuple[str, Variables]:
    """How the user's CLI signs in, under its own name for that, and its variables. Raises CannotFollow."""
    home = _users_home(environ)
    env_file = next((it for it in (home / ".gemini/.env", home / ".env") if it.is_file()), None) if home else None
    variables = Variables(environ, accounts.dotenv(env_file), env_file)
    file = home / ".gemini/settings.json" if home else None
    with accounts.reading(file):
        settings = json.loads(re.sub(_STRING_OR_COMMENT, lambda it: it[1] or "", accounts.text(file)).strip() or "{}")
        if chosen := settings.get("security", {}).get("auth", {}).get("selectedType"):
            return str(chosen), variables
    if variables.get("GOOGLE_GENAI_USE_GCA") == "true":
        return "oauth-personal", variables
    return "vertex-ai" if variables.get("GOOGLE_GENAI_USE_VERTEXAI") == "true" else "", variables


def _sources(file: Path) -> Iterator[bytes]:
    """The code of the installed CLI, which is bundled or has its core in a package of its own."""
    package = installation.package_of(file)
    packages = (
        [package, *(it for it in installation.dependencies(package) if it.name == "gemini-cli-core")] if package else []
    )
    yield file.read_bytes()
    for folder in packages:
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
    """Google renews a login only for the client that it was given to."""
    for source in _sources(file):
        found = dict(re.findall(rb"OAUTH_CLIENT_(ID|SECRET) =\s*[\"']([\w.-]+)", source))
        if len(found) == 2:
            return {"client_id": found[b"ID"].decode(), "client_secret": found[b"SECRET"].decode()}
    return {}


def _in_camel_case(part: Record) -> Record:
    """Google's API takes each field under two spellings."""
    renamed = {re.sub(r"_([a-z])", lambda it: it[1].upper(), name): value for name, value in part.items()}
    if len(renamed) < len(part):
        raise ValueError("a key is given twice")
    return renamed


def _by_key(address: Address | None, key: Key) -> Access:
    env, url = {"GEMINI_API_KEY": key.value}, GoogleRequest.root(address.url if address else None)
    if address:
        env["GOOGLE_GEMINI_BASE_URL"] = url
    return Access(env=env, hosts=(host(url),), secrets=(key.value,))


def _by_login(address: Address | None, login: Login, environ: Environ) -> Access:
    env = _project(environ)
    if address:
        env["CODE_ASSIST_ENDPOINT"] = address.url
    api = host(address.url) if address else "cloudcode-pa.googleapis.com"
    return Access(env=env, hosts=(api, "oauth2.googleapis.com"), secrets=login.secrets)  # which checks the token


def _stdin(prompt: str) -> bytes:
    data = (f"\n{prompt}" if prompt.startswith("/") else prompt).encode(errors="replace")  # or it is a command
    if len(data) > _LONGEST_PROMPT:
        message = f"Gemini CLI takes a prompt of at most {_LONGEST_PROMPT:,} bytes. Pass the text as a file."
        raise NotReady(Failure(kind="refused", message=message))
    return data


def _settings(request: CliRequest, model: str, login: bool) -> dict[str, Any]:
    level, budget = _THINKING.get(request.effort, ("HIGH", 24576))
    thinking = {"chat-base-3": {"thinkingLevel": level}, "chat-base-2.5": {"thinkingBudget": budget}}
    overrides: list[tuple[Record, Any]] = [({"model": family}, config) for family, config in thinking.items()]
    if model.startswith("gemini-") and not re.match(r"gemini-(1|2\.0)", model):  # the CLI may know no family for it
        own = thinking["chat-base-2.5" if model.startswith("gemini-2.5") else "chat-base-3"]
        overrides.append(({"model": model, "isChatModel": True}, own))
    return {
        "security": {
            "auth": {"selectedType": "oauth-personal" if login else "gemini-api-key"},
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
    """Without the brackets, and the advice for the interactive CLI that follows them."""
    inside = re.match(r"(?s)\[API Error: (.*)\]", error)
    return inside[1] if inside else error
