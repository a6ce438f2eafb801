"""Claude Code."""

import json
from collections.abc import Iterator
from pathlib import Path

from agentteam.agents import failures
from agentteam.agents.accounts import Account, host
from agentteam.agents.base import Environ
from agentteam.agents.claude_account import ClaudeAccounts, sandbox_variables
from agentteam.agents.cli import HOLD_SECONDS, SHELL_SECONDS, Advice, Cli, CliRequest, Package, Reader
from agentteam.agents.events import Event, Record, tool_call, tool_output
from agentteam.agents.prices import PriceList, is_alias, plain_name, terms_of
from agentteam.core.model import Access, Command, Failure, FailureKind, Tokens

_TOOLS = ("Bash", "Read", "Write", "Edit")
_WEB_TOOLS = ("WebSearch", "WebFetch")
_FLAGS = (
    *("-p", "--verbose", "--input-format", "stream-json", "--output-format", "stream-json"),
    "--include-partial-messages",  # the only source of output tokens for an attempt that is killed
    *("--permission-mode", "dontAsk"),  # skipping permissions altogether is refused to root
    *("--setting-sources", ""),  # no CLAUDE.md, hook or MCP server from any folder
    *("--strict-mcp-config", "--disable-slash-commands"),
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
    # Without a sandbox, managed settings would otherwise send it around the gateway, and a rehearsal to a paid API.
    "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
    "CLAUDE_CODE_MAX_RETRIES": "3",
    "BASH_DEFAULT_TIMEOUT_MS": str(SHELL_SECONDS * 1000),
    "BASH_MAX_TIMEOUT_MS": str(SHELL_SECONDS * 4000),
}
_BY_GATEWAY = {"API_FORCE_IDLE_TIMEOUT": "0", "API_TIMEOUT_MS": str(HOLD_SECONDS * 1000)}  # it needs both to wait
_ERRORS: dict[str, FailureKind] = {
    "authentication_failed": "auth",
    "oauth_org_not_allowed": "auth",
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


class ClaudeReader(Reader):
    web_tools = (*_WEB_TOOLS, "web_search", "web_fetch")
    repeats = ('{"type":"stream_event"',)
    reports_usage = True

    def __init__(self, model: str, prices: PriceList, advice: Advice) -> None:
        super().__init__(model, prices, advice)
        self._messages: dict[str, tuple[str, Record]] = {}  # by id, since every block repeats its usage
        self._current = ""
        self._totals: dict[str, Record] = {}  # by model, from the last result
        self._terms: dict[str, dict[str, str]] = {}  # by model
        self._error = ""
        self._resets_at: float | None = None

    @staticmethod
    def events(record: Record) -> list[Event] | None:
        match record:
            case {"type": "assistant", "message": {"model": "<synthetic>", "content": blocks}}:  # the CLI's own words
                return [Event("error", block["text"]) for block in blocks]
            case {"type": "assistant", "message": {"content": list(blocks)}}:
                return [event for block in blocks for event in _block_events(block)]
            case {"type": "user", "message": {"content": list(blocks)}}:
                return [_tool_result(block) for block in blocks if block["type"] == "tool_result"]
            case {"type": "stream_event", "event": {"content_block": {"type": "thinking" | "redacted_thinking"}}}:
                return [Event("status", "thinking")]
            case {"type": "system", "subtype": "api_retry"}:
                return [Event("error", f"Retrying after {record.get('error_status') or 'a broken connection'}")]
            case {"type": "system" | "stream_event" | "rate_limit_event"} | {"type": "result", "is_error": _}:
                return []
        return None

    def take(self, record: Record) -> None:
        match record:
            case {"type": "system", "subtype": "init"}:
                self.model = str(record["model"]) if is_alias(self.model) else self.model
                self.conversation = str(record["session_id"])
            case {"type": "system", "subtype": "status", "status": "requesting"}:
                self.asking = True
            case {"type": "system", "subtype": "api_retry", "error_status": 401}:  # a retry can't succeed
                self.failure = self.explain("auth", "the key or login was refused (401)")
                self.finished = True
            case {"type": "stream_event", "event": {"type": "message_start", "message": message}}:
                self._note(message)
                self.counted = True
            case {"type": "stream_event", "event": {"type": "message_delta", "usage": usage}}:
                self._messages[self._current][1].update({name: count for name, count in usage.items() if count})
                self.counted = True
            case {"type": "assistant", "message": {"model": "<synthetic>"}}:
                self._error = str(record.get("error", ""))
            case {"type": "assistant", "message": message}:
                self._note(message)
            case {"type": "rate_limit_event", "rate_limit_info": limit}:
                self._resets_at = limit.get("resetsAt") if limit["status"] == "rejected" else None
            case {"type": "result"}:
                self._result(record)

    def usage(self) -> tuple[Tokens | None, float | None]:
        totals = self._totals or self._running_totals()
        tokens = sum((_tokens(counts) for counts in totals.values()), Tokens())
        costs = [self._cost(model, counts) for model, counts in totals.items()]
        return tokens, None if None in costs else sum(filter(None, costs), 0.0)

    def _note(self, message: Record) -> None:
        self._current = message["id"]
        self._messages.setdefault(message["id"], (str(message["model"]), dict(message["usage"])))
        self._terms.setdefault(plain_name(message["model"]), {}).update(terms_of(message["usage"]))
        self.answered_by(message["model"])

    def _result(self, record: Record) -> None:
        self._totals = dict(record.get("modelUsage") or {})
        if "modelUsage" not in record and (usage := record.get("usage")):
            self._totals = {self.model: {total: usage.get(name) for name, total in _COUNTS.items()}}
        self.searched |= any(counts.get("webSearchRequests") for counts in self._totals.values())
        text = str(record.get("result") or "; ".join(record.get("errors") or []))
        if record["is_error"]:  # `subtype` says "success" even then
            self.failure = self._failure(text or record["subtype"], record.get("api_error_status"))
        else:
            self.reply, self.failure = text, None
        self.finished = True

    def _failure(self, message: str, status: int | None) -> Failure:
        if self._error == "rate_limit" and self._resets_at:
            return self.explain("quota", message).model_copy(update={"resets_at": float(self._resets_at)})
        # The CLI's name for the error decides, unless the message shows a spent quota or has a fix of its own.
        by_words = self.classify(message, status, "overload" if self._error == "server_error" else "crash")
        cause = failures.classify(message, status)
        if by_words.kind == "quota" or (cause and cause.fix) or self._error not in _ERRORS:
            return by_words
        return self.explain(_ERRORS[self._error], message)

    def _running_totals(self) -> dict[str, Record]:
        """Add up the messages' usage by model, for an attempt that has no result record yet."""
        totals: dict[str, Record] = {}
        for model, usage in self._messages.values():
            counts = totals.setdefault(model, dict.fromkeys(_COUNTS.values(), 0))
            for name, total in _COUNTS.items():
                counts[total] += usage.get(name) or 0
        return totals

    def _cost(self, model: str, counts: Record) -> float | None:
        listed = self._prices.cost(
            model.partition("[")[0],
            _tokens(counts),
            provider="anthropic",
            requests=max(1, len(self._messages)),
            terms=self._terms.get(plain_name(model)),
            cache_write_tokens=counts.get("cacheCreationInputTokens", 0),
            cache_write_1h_tokens=counts.get("cacheCreationEphemeral1hInputTokens", 0),
            web_searches=counts.get("webSearchRequests", 0),
        )
        # The CLI may know a newer model than the table does. For one it doesn't know either, it guesses.
        return counts.get("costUSD") if listed is None and counts.get("costBasis") == "list" else listed


class Claude(Cli):
    name = "claude"
    title = "Claude Code"
    # Its install script puts the binary in place.
    package = Package("@anthropic-ai/claude-code", "2.1.358", {"@anthropic-ai/claude-code": True})
    default_model = "opus"
    providers = ("direct", "bedrock", "vertex", "azure")
    accounts, reader = ClaudeAccounts, ClaudeReader
    conversation_files = (".claude/projects",)

    def command(self, request: CliRequest, account: Account, environ: Environ) -> Command:
        program, settings = self.program(environ), dict(account.settings)
        tools = ",".join(_TOOLS + _WEB_TOOLS if request.web else _TOOLS)
        argv = [*program.argv, *_FLAGS, "--tools", tools, "--allowedTools", tools]
        argv += ["--model", account.model, "--effort", request.effort]
        files = {".claude/shell.sh": b"unset ANTHROPIC_{API_KEY,AUTH_TOKEN,CUSTOM_HEADERS} CLAUDE_CODE_OAUTH_TOKEN\n"}
        if request.system:
            files[".claude/persona.md"] = request.system.encode(errors="replace")
            argv += ["--append-system-prompt-file", str(request.dirs.home / ".claude/persona.md")]
        env = _ENV | {"CLAUDE_ENV_FILE": str(request.dirs.home / ".claude/shell.sh")}
        if request.conversation:
            argv += ["--resume", request.conversation]
        if request.by_gateway:
            env |= _BY_GATEWAY
            settings["skipWebFetchPreflight"] = True  # or it would ask the vendor about each host
        if settings:
            argv += ["--settings", json.dumps(settings)]
        env |= sandbox_variables(account)
        # Without `client_composed`, an @path in the prompt is read from disk and a leading /command is run.
        message = {"type": "user", "client_composed": True, "message": {"role": "user", "content": request.prompt}}
        access = program.access | Access(env=env, hosts=(host(account.provider.url),), secrets=account.secrets)
        return Command(tuple(argv), json.dumps(message).encode() + b"\n", files, access)

    def prepare_to_continue(self, home: Path) -> None:
        """Remove the usage totals that the CLI has saved. They are charged already, and it would report them again."""
        for file in home.glob(".claude/projects/*/*.jsonl"):
            lines = file.read_bytes().splitlines(keepends=True)
            file.write_bytes(b"".join(line for line in lines if not line.startswith(b'{"type":"cost-state"')))


def _block_events(block: Record) -> Iterator[Event]:
    match block["type"]:
        case "text":
            yield Event("message", block["text"])
        case "thinking":
            yield Event("reasoning", block["thinking"])
        case "tool_use" | "server_tool_use":
            yield tool_call(block["name"], block["input"])


def _tool_result(block: Record) -> Event:
    content = block.get("content") or ""
    pieces = [content] if isinstance(content, str) else [part.get("text", f"({part['type']})") for part in content]
    return tool_output("\n".join(pieces), failed=bool(block.get("is_error")))


def _tokens(counts: Record) -> Tokens:
    fresh, cached, written, output = (counts.get(name) or 0 for name in _COUNTS.values())
    return Tokens(input=fresh + cached + written, cached=cached, output=output)
