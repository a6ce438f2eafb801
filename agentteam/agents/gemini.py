"""Gemini CLI."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from agentteam.agents import credentials, failures
from agentteam.agents.base import Environ, NotReady, ProcessEnd
from agentteam.agents.cli import HOLD_SECONDS, SHELL_SECONDS, Cli, CliRequest, host
from agentteam.agents.credentials import Key, Login
from agentteam.agents.events import Event, Record, tool_call, tool_output
from agentteam.agents.model_request import ModelRequest
from agentteam.agents.reader import Reader, is_alias
from agentteam.model import Access, AgentResult, Command, Failure, Tokens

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
    paid_paths = r"/v1beta/models/[\w.-]+:(streamGenerateContent|generateContent)"
    free_paths = r"/v1beta/models/[\w.-]+:countTokens"

    @classmethod
    def root(cls, base_url: str | None) -> str:
        return re.sub(r"/v1(beta)?$", "", base_url or cls.url)

    @staticmethod
    def error(status: int, message: str) -> Record:
        return {"error": {"code": status, "status": "UNAVAILABLE" if status > 500 else "ABORTED", "message": message}}

    def open(self, path: str, body: Record) -> None:
        self.model = path.rpartition("/")[2].partition(":")[0]
        self.longest_output = int((body.get("generationConfig") or {}).get("maxOutputTokens") or 65_536)
        self.reads_more = any("functionDeclarations" not in tool for tool in body.get("tools") or ())

    def take(self, record: Record) -> None:
        self.failed |= "error" in record
        if usage := record.get("usageMetadata"):  # a running total
            self.tokens = Tokens(
                input=usage.get("promptTokenCount", 0) + usage.get("toolUsePromptTokenCount", 0),
                cached=usage.get("cachedContentTokenCount", 0),
                output=usage.get("candidatesTokenCount", 0) + usage.get("thoughtsTokenCount", 0),
            )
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
    log_in = "gemini"
    web_tools = _WEB_TOOLS
    reader, model_request = GeminiReader, GoogleRequest
    conversation_files = (".gemini/tmp", ".gemini/projects.json")
    renews_login_in = ".gemini/oauth_creds.json"

    def command(self, request: CliRequest, environ: Environ) -> Command:
        program, credential = self.program(environ), self.credential(environ)
        preload = request.dirs.home / ".gemini/preload.cjs"
        env = {
            "GEMINI_CLI_NO_RELAUNCH": "true",  # else it starts twice, at half as much CPU again
            "NODE_OPTIONS": f"--require {json.dumps(str(preload), ensure_ascii=False)}",
            "NO_BROWSER": "true",
            "NO_COLOR": "1",
        }
        login = isinstance(credential, Login)
        files = {
            ".gemini/preload.cjs": Path(__file__).with_name("gemini_preload.cjs").read_bytes(),
            ".gemini/settings.json": json.dumps(_settings(request, login)).encode(),
        }
        if request.system:
            files[".gemini/GEMINI.md"] = request.system.encode(errors="replace")
        if isinstance(credential, Login):
            files[self.renews_login_in] = credential.file
            # Knowing no account's name, it would ask another host for one.
            files[".gemini/google_accounts.json"] = b'{"active": "user", "old": []}'
            paying = _by_login(self.settings.base_url, credential, environ)
        else:
            paying = _by_key(self.settings.base_url, credential)
        resume = ("--resume", request.conversation) if request.conversation else ()
        argv = (*program.argv, *_FLAGS, "--model", self.model, *resume)
        return Command(argv, _stdin(request.prompt), files, program.access | Access(env=env) | paying)

    def saved_credential(self, environ: Environ) -> Login | None:
        """Google's refresh token can be used again and again, and its access token lasts an hour, so both go."""
        home = environ.get("GEMINI_CLI_HOME") or environ.get("HOME")
        file = Path(home or "", ".gemini", "oauth_creds.json")
        with credentials.reading(file):
            saved = credentials.load(file) if home else None
            if not saved:
                return None
            renews = saved.get("refresh_token")
            expires_at = saved["expiry_date"] / 1000 if saved.get("expiry_date") and not renews else None
            others = (saved.get("access_token") or "", saved.get("id_token") or "")
            return Login(credentials.token(renews or others[0]), json.dumps(saved).encode(), others, expires_at)

    def login_warnings(self, login: Login, environ: Environ) -> list[str]:
        warnings = super().login_warnings(login, environ)
        if not _has_project(environ):
            cause = "Your Gemini CLI login looks like a personal Google account, which Google turns away."
            warnings.append(f"{cause} {self.use_a_key(environ)}")
        return warnings

    def how_to_log_in(self, environ: Environ, verb: str = "Log in again") -> str:
        return super().how_to_log_in(environ, verb) if _has_project(environ) else _NO_PERSONAL_LOGIN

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


def _has_project(environ: Environ) -> bool:
    return any(environ.get(name) for name in _PROJECT_VARIABLES)


def _by_key(base_url: str | None, key: Key) -> Access:
    env = {"GEMINI_API_KEY": key.value}
    if base_url:
        env["GOOGLE_GEMINI_BASE_URL"] = GoogleRequest.root(base_url)
    return Access(env=env, hosts=(host(GoogleRequest.root(base_url)),), secrets=(key.value,))


def _by_login(base_url: str | None, login: Login, environ: Environ) -> Access:
    env = {name: environ[name] for name in _PROJECT_VARIABLES if name in environ}
    if base_url:
        env["CODE_ASSIST_ENDPOINT"] = base_url
    api = host(base_url) if base_url else "cloudcode-pa.googleapis.com"
    return Access(env=env, hosts=(api, "oauth2.googleapis.com"), secrets=login.secrets)


def _stdin(prompt: str) -> bytes:
    data = (f"\n{prompt}" if prompt.startswith("/") else prompt).encode(errors="replace")  # or it is a command
    if len(data) > _LONGEST_PROMPT:
        message = f"Gemini CLI takes a prompt of at most {_LONGEST_PROMPT:,} bytes. Pass the text as a file."
        raise NotReady(Failure(kind="refused", message=message))
    return data


def _settings(request: CliRequest, login: bool) -> dict[str, Any]:
    level, budget = _THINKING.get(request.effort, ("HIGH", 24576))
    thinking = {"chat-base-3": {"thinkingLevel": level}, "chat-base-2.5": {"thinkingBudget": budget}}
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
                {"match": {"model": family}, "modelConfig": {"generateContentConfig": {"thinkingConfig": config}}}
                for family, config in thinking.items()
            ]
        },
    }


def _bare(error: str) -> str:
    """Without the brackets, and the advice for the interactive CLI that follows them."""
    inside = re.match(r"(?s)\[API Error: (.*)\]", error)
    return inside[1] if inside else error
