"""Claude Code."""

import contextlib
import json

from agentteam.agents import credentials, failures, logins, prices
from agentteam.agents.adapter import AgentRequest, Environ, Readiness
from agentteam.agents.events import Event, EventReader, describe, is_alias
from agentteam.agents.vendors import CLAUDE, SHELL_SECONDS, host
from agentteam.config import AgentConfig
from agentteam.model import Access, Command, FailureKind, Tokens

_TOOLS = ("Bash", "Read", "Write", "Edit")
_WEB_TOOLS = ("WebSearch", "WebFetch")
_FLAGS = (
    *("-p", "--verbose", "--input-format", "stream-json", "--output-format", "stream-json"),
    "--include-partial-messages",  # the only source of output tokens for an attempt that is killed
    *("--permission-mode", "dontAsk"),  # skipping permissions altogether is refused to root
    *("--setting-sources", ""),  # no CLAUDE.md, hook or MCP server from any folder
    *("--strict-mcp-config", "--disable-slash-commands", "--no-session-persistence"),
)
_ENV = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",  # one would keep the CLI alive after its result
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
    "CLAUDE_CODE_DISABLE_GIT_INSTRUCTIONS": "1",
    "CLAUDE_CODE_DISABLE_ATTACHMENTS": "1",
    "ENABLE_CLAUDEAI_MCP_SERVERS": "false",  # a subscription's connectors
    "CLAUDE_CODE_NO_MODEL_FALLBACK": "1",  # else an older model answers for one that isn't found
    "CLAUDE_CODE_DISABLE_LEGACY_MODEL_REMAP": "1",
    "CLAUDE_CODE_MAX_RETRIES": "3",
    "BASH_DEFAULT_TIMEOUT_MS": str(SHELL_SECONDS * 1000),
    "BASH_MAX_TIMEOUT_MS": str(SHELL_SECONDS * 4000),
}
_ERRORS: dict[str, FailureKind] = {
    "authentication_failed": "auth",
    "billing_error": "quota",
    "model_not_found": "model",
    "invalid_request": "refused",
}
# The names of the counts in a message's usage, and in the result's.
_COUNTS = {
    "input_tokens": "inputTokens",
    "cache_read_input_tokens": "cacheReadInputTokens",
    "cache_creation_input_tokens": "cacheCreationInputTokens",
    "output_tokens": "outputTokens",
}


class Claude:
    def ready(self, agent: AgentConfig, environ: Environ) -> Readiness:
        program = CLAUDE.program(environ)
        credential = credentials.choose(CLAUDE, agent, environ, logins.claude)
        return credentials.readiness(CLAUDE, agent, credential, program.file, environ)

    def command(self, agent: AgentConfig, request: AgentRequest, environ: Environ) -> Command:
        program = CLAUDE.program(environ)
        credential = credentials.choose(CLAUDE, agent, environ, logins.claude)
        tools = ",".join(_TOOLS + _WEB_TOOLS if request.web else _TOOLS)
        argv = [*program.argv, *_FLAGS, "--tools", tools, "--allowedTools", tools]
        argv += ["--model", agent.model or CLAUDE.model, "--effort", request.effort]
        files = {".claude/shell.sh": b"unset ANTHROPIC_API_KEY CLAUDE_CODE_OAUTH_TOKEN\n"}
        if request.system:
            files[".claude/persona.md"] = request.system.encode(errors="replace")
            argv += ["--append-system-prompt-file", str(request.dirs.home / ".claude/persona.md")]
        env = _ENV | {"CLAUDE_ENV_FILE": str(request.dirs.home / ".claude/shell.sh")}
        if isinstance(credential, credentials.Login):
            secret = env["CLAUDE_CODE_OAUTH_TOKEN"] = credential.token
        else:
            secret = env["ANTHROPIC_API_KEY"] = credential.value
        if agent.base_url:
            env["ANTHROPIC_BASE_URL"] = agent.base_url.removesuffix("/v1")  # the CLI adds that itself
        hosts = (host(agent.base_url) if agent.base_url else "api.anthropic.com",)
        # Without `client_composed`, an @path in the prompt is read from disk and a leading /command is run.
        message = {"type": "user", "client_composed": True, "message": {"role": "user", "content": request.prompt}}
        access = program.access | Access(env=env, hosts=hosts, secrets=(secret,))
        return Command(tuple(argv), json.dumps(message).encode() + b"\n", files, access)

    def reader(self, agent: AgentConfig) -> "ClaudeReader":
        return ClaudeReader(agent)


class ClaudeReader(EventReader):
    cli = CLAUDE

    def __init__(self, agent: AgentConfig) -> None:
        super().__init__(agent)
        self._messages: dict[str, tuple[str, Event]] = {}  # by id, since every block repeats its usage
        self._current = ""
        self._totals: dict[str, Event] = {}  # by model, from the last result
        self._error = ""
        self._resets_at: float | None = None

    def take(self, event: Event) -> str | None:
        match event["type"], event.get("subtype"):
            case "system", "init" if is_alias(self.model):
                self.model = str(event["model"])
            case "system", "api_retry":
                return self._retry(event)
            case "stream_event", _:
                return self._partial(event["event"])
            case "assistant", _:
                return self._block(event)
            case "rate_limit_event", _:
                limit = event["rate_limit_info"]
                self._resets_at = limit.get("resetsAt") if limit["status"] == "rejected" else None
            case "result", _:
                self._result(event)
        return None

    def usage(self) -> tuple[Tokens | None, float | None]:
        totals = self._totals or self._running_totals()
        tokens = sum((_tokens(counts) for counts in totals.values()), Tokens())
        costs = [self._cost(model, counts) for model, counts in totals.items()]
        return tokens, None if None in costs else sum(filter(None, costs), 0.0)

    def _retry(self, event: Event) -> str:
        if event.get("error_status") == 401:  # the CLI would go on asking with the same key
            self.failure = self.explain("auth", "the key or login was refused (401)")
            self.finished = True
        return f"retrying after {event.get('error_status') or 'a broken connection'}"

    def _partial(self, event: Event) -> str | None:
        if event["type"] == "message_start":
            self._note(event["message"])
        elif event["type"] == "message_delta":
            self._messages[self._current][1].update({k: v for k, v in event["usage"].items() if v})
        elif event["type"] == "content_block_start" and "thinking" in event["content_block"]["type"]:
            return "thinking"
        return None

    def _note(self, message: Event) -> None:
        self._current = message["id"]
        self._messages.setdefault(message["id"], (str(message["model"]), dict(message["usage"])))
        self.answered_by(message["model"])

    def _block(self, event: Event) -> str | None:
        message = event["message"]
        if message.get("model") == "<synthetic>":  # the CLI's own words about an error
            self._error = event.get("error", "")
            return None
        doing = None
        for block in message["content"]:
            if block["type"] in ("tool_use", "server_tool_use"):
                self.searched |= block["name"] in (*_WEB_TOOLS, "web_search", "web_fetch")
                doing = describe(block["name"], block["input"])
            elif block["type"] == "text":
                doing = self.reply = block["text"]
        with contextlib.suppress(KeyError):
            self._note(message)
        return doing

    def _result(self, event: Event) -> None:
        self._totals = dict(event.get("modelUsage") or {})
        if "modelUsage" not in event and (usage := event.get("usage")):
            self._totals = {self.model: {total: usage.get(name) for name, total in _COUNTS.items()}}
        self.searched |= any(counts.get("webSearchRequests") for counts in self._totals.values())
        text = str(event.get("result") or "; ".join(event.get("errors") or []))
        if event["is_error"]:  # `subtype` says "success" even then
            kind = failures.kind_of(text, event.get("api_error_status"))
            if self._error == "rate_limit" and self._resets_at:
                kind = "quota"
            elif kind != "quota":
                kind = _ERRORS.get(self._error) or kind or ("overload" if self._error == "server_error" else None)
            self.failure = self.explain(kind or "crash", text or event["subtype"])
            if kind == "quota" and self._resets_at:
                self.failure = self.failure.model_copy(update={"resets_at": float(self._resets_at)})
        else:
            self.reply, self.failure = text, None
        self.finished = True

    def _running_totals(self) -> dict[str, Event]:
        totals: dict[str, Event] = {}
        for model, usage in self._messages.values():
            counts = totals.setdefault(model, dict.fromkeys(_COUNTS.values(), 0))
            for name, total in _COUNTS.items():
                counts[total] += usage.get(name) or 0
        return totals

    def _cost(self, model: str, counts: Event) -> float | None:
        listed = prices.cost(
            model.partition("[")[0],
            _tokens(counts),
            provider="anthropic",
            requests=max(1, len(self._messages)),
            cache_write_tokens=counts.get("cacheCreationInputTokens", 0),
            cache_write_1h_tokens=counts.get("cacheCreationEphemeral1hInputTokens", 0),
            web_searches=counts.get("webSearchRequests", 0),
        )
        # The CLI may know a newer model than the table does. For one it doesn't know either, it guesses.
        return counts.get("costUSD") if listed is None and counts.get("costBasis") == "list" else listed


def _tokens(counts: Event) -> Tokens:
    fresh, cached, written, output = (counts.get(name) or 0 for name in _COUNTS.values())
    return Tokens(input=fresh + cached + written, cached=cached, output=output)
