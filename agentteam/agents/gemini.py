"""Gemini CLI."""

import json
import re
from pathlib import Path
from typing import Any

from agentteam.agents import credentials, failures, logins, prices
from agentteam.agents.adapter import AgentRequest, Environ, NotReady, Readiness
from agentteam.agents.events import Event, EventReader, describe, is_alias
from agentteam.agents.vendors import GEMINI, SHELL_SECONDS, host
from agentteam.config import AgentConfig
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
_WAYS_ON = (
    "There are two ways on: export GEMINI_API_KEY and set `auth: key` for this agent, or use Antigravity CLI "
    "(`agy`) as an agent of kind `command`."
)


class Gemini:
    def ready(self, agent: AgentConfig, environ: Environ) -> Readiness:
        program = GEMINI.program(environ)
        credential = credentials.choose(GEMINI, agent, environ, logins.gemini)
        return credentials.readiness(GEMINI, agent, credential, program.file, environ)

    def command(self, agent: AgentConfig, request: AgentRequest, environ: Environ) -> Command:
        program = GEMINI.program(environ)
        credential = credentials.choose(GEMINI, agent, environ, logins.gemini)
        model = agent.model or GEMINI.model
        preload = request.dirs.home / ".gemini/preload.cjs"
        env = {
            "GEMINI_CLI_NO_RELAUNCH": "true",  # else it starts twice, at half as much CPU again
            "NODE_OPTIONS": f"--require {json.dumps(str(preload), ensure_ascii=False)}",
            "NO_BROWSER": "true",
            "NO_COLOR": "1",
        }
        login = isinstance(credential, credentials.Login)
        files = {
            ".gemini/preload.cjs": Path(__file__).with_name("gemini_preload.cjs").read_bytes(),
            ".gemini/settings.json": json.dumps(_settings(request, login)).encode(),
        }
        if request.system:
            files[".gemini/GEMINI.md"] = request.system.encode(errors="replace")
        if isinstance(credential, credentials.Login):
            files[".gemini/oauth_creds.json"] = credential.file
            # Knowing no account's name, it would ask another host for one.
            files[".gemini/google_accounts.json"] = b'{"active": "user", "old": []}'
            paying = _by_login(agent, credential, environ)
        else:
            paying = _by_key(agent, credential)
        argv = (*program.argv, *_FLAGS, "--model", model)
        return Command(argv, _stdin(request.prompt), files, program.access | Access(env=env) | paying)

    def reader(self, agent: AgentConfig) -> "GeminiReader":
        return GeminiReader(agent)


def _by_key(agent: AgentConfig, key: credentials.Key) -> Access:
    env = {"GEMINI_API_KEY": key.value}
    if agent.base_url:
        env["GOOGLE_GEMINI_BASE_URL"] = re.sub(r"/v1(beta)?$", "", agent.base_url)  # the CLI adds that itself
    hosts = (host(agent.base_url) if agent.base_url else "generativelanguage.googleapis.com",)
    return Access(env=env, hosts=hosts, secrets=(key.value,))


def _by_login(agent: AgentConfig, login: credentials.Login, environ: Environ) -> Access:
    env = {name: environ[name] for name in ("GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_PROJECT_ID") if name in environ}
    if agent.base_url:
        env["CODE_ASSIST_ENDPOINT"] = agent.base_url
    api = host(agent.base_url) if agent.base_url else "cloudcode-pa.googleapis.com"
    return Access(env=env, hosts=(api, "oauth2.googleapis.com"), secrets=login.secrets)


def _stdin(prompt: str) -> bytes:
    data = (f"\n{prompt}" if prompt.startswith("/") else prompt).encode(errors="replace")  # or it is a command
    if len(data) > _LONGEST_PROMPT:
        message = f"Gemini CLI takes a prompt of at most {_LONGEST_PROMPT:,} bytes. Pass the text as a file."
        raise NotReady(Failure(kind="refused", message=message))
    return data


def _settings(request: AgentRequest, login: bool) -> dict[str, Any]:
    level, budget = _THINKING.get(request.effort, ("HIGH", 24576))
    thinking = {"chat-base-3": {"thinkingLevel": level}, "chat-base-2.5": {"thinkingBudget": budget}}
    return {
        "security": {
            "auth": {"selectedType": "oauth-personal" if login else "gemini-api-key"},
            "environmentVariableRedaction": {"enabled": True},  # hides the key from the shell
        },
        "privacy": {"usageStatisticsEnabled": False},
        "general": {"maxAttempts": 3, "enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "model": {"requestTimeoutMs": 300_000},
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


class GeminiReader(EventReader):
    cli = GEMINI

    def __init__(self, agent: AgentConfig) -> None:
        super().__init__(agent)
        self._models: dict[str, Tokens] | None = None
        self._requests = 1
        self._previous = ""
        self._complaint = ""  # from an `error` event, as the result may give no reason
        self._error: str | None = None

    def take(self, event: Event) -> str | None:
        previous, self._previous = self._previous, event["type"]
        match event["type"]:
            case "message" if event["role"] == "assistant":
                self.reply = (self.reply + str(event["content"]))[-1_000_000:]
                return self.reply[-200:].strip().rpartition("\n")[2]
            case "message":
                return "thinking"
            case "tool_use":
                self.searched |= event["tool_name"] in _WEB_TOOLS
                return describe(event["tool_name"], event["parameters"])
            case "tool_result":
                self.reply = ""
                self._requests += previous != "tool_result"
            case "error":
                return self._complain(str(event["message"]))
            case "result":
                self._result(event)
        return None

    def report(self, exit_code: int | None, stderr: str) -> AgentResult:
        if self._error is not None:
            kind = failures.kind_of(self._error, _STATUS_BY_EXIT.get(exit_code or 0))
            self.failure = self.explain(kind or "crash", _bare(self._error))
        if (self.failure or not self._previous) and re.search(_TURNED_AWAY, f"{self._error} {stderr}"):
            self.failure = self.explain("auth", "Google doesn't serve this account through it", _WAYS_ON)
        return super().report(exit_code, stderr)

    def bad_end(self, exit_code: int | None, stderr: str) -> Failure:
        if exit_code == 41 or (exit_code and "setting the GOOGLE_CLOUD_PROJECT" in stderr):
            return self.explain("auth", failures.last_words(stderr, 2) or "it could not authenticate")
        return super().bad_end(exit_code, stderr)

    def usage(self) -> tuple[Tokens | None, float | None]:
        if self._models is None:
            return None, None
        costs = [
            prices.cost(model, tokens, provider="google", requests=self._requests)
            for model, tokens in self._models.items()
        ]
        return sum(self._models.values(), Tokens()), None if None in costs else sum(filter(None, costs), 0.0)

    def _complain(self, message: str) -> str:
        self._complaint = message
        if message.startswith("Loop detected"):  # it stops halfway, and calls that a success
            self._error = message
        return message

    def _result(self, event: Event) -> None:
        if event["status"] != "success":
            self._error = (event.get("error") or {}).get("message") or self._complaint or "it gave no reason"
        self.finished = True
        # `output_tokens` leaves out thinking, which is paid for as output.
        self._models = {
            model: Tokens(
                input=counts["input_tokens"],
                cached=counts["cached"],
                output=max(counts["total_tokens"] - counts["input_tokens"], counts["output_tokens"]),
            )
            for model, counts in (event["stats"].get("models") or {self.model: event["stats"]}).items()
            if counts["total_tokens"]
        }
        if self._models:
            # Small models do chores on the side, so the one that read most is the one that answered.
            main, _ = max(reversed(self._models.items()), key=lambda entry: entry[1].input)
            if is_alias(self.model):
                self.model = main
            self.answered_by(main)


def _bare(error: str) -> str:
    """Without the brackets, and the advice for the interactive CLI that follows them."""
    inside = re.match(r"(?s)\[API Error: (.*)\]", error)
    return inside[1] if inside else error
