"""Claude Code."""

import contextlib
import hashlib
import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from operator import methodcaller
from pathlib import Path
from typing import ClassVar

from agentteam.agents import accounts, credentials, failures
from agentteam.agents.accounts import Account, CannotFollow, Variables
from agentteam.agents.base import Environ
from agentteam.agents.cli import HOLD_SECONDS, SHELL_SECONDS, Cli, CliRequest, host
from agentteam.agents.credentials import Login, Unreadable
from agentteam.agents.events import Event, Record, tool_call, tool_output
from agentteam.agents.model_request import ModelRequest, NotGiven, refuse_fields
from agentteam.agents.prices import plain_name, terms_of
from agentteam.agents.reader import Reader, is_alias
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
    "CLAUDE_CODE_MAX_RETRIES": "3",
    "BASH_DEFAULT_TIMEOUT_MS": str(SHELL_SECONDS * 1000),
    "BASH_MAX_TIMEOUT_MS": str(SHELL_SECONDS * 4000),
}
_BY_GATEWAY = {"API_FORCE_IDLE_TIMEOUT": "0", "API_TIMEOUT_MS": str(HOLD_SECONDS * 1000)}  # neither is enough alone
_PROVIDERS = {
    "CLAUDE_CODE_USE_BEDROCK": "Amazon Bedrock",
    "CLAUDE_CODE_USE_MANTLE": "Amazon Bedrock",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS": "Claude Platform on AWS",
    "CLAUDE_CODE_USE_VERTEX": "Vertex AI",
    "CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD": "Claude Platform on Google Cloud",
    "CLAUDE_CODE_USE_FOUNDRY": "Microsoft Foundry",
    "CLAUDE_CODE_USE_GATEWAY": "a gateway with a sign-in of its own",
}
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
    def __init__(self, cli: Cli, environ: Environ) -> None:
        super().__init__(cli, environ)
        self._messages: dict[str, tuple[str, Record]] = {}  # by id, since every block repeats its usage
        self._current = ""
        self._totals: dict[str, Record] = {}  # by model, from the last result
        self._terms: dict[str, dict[str, str]] = {}  # by model
        self._error = ""
        self._resets_at: float | None = None

    def take(self, record: Record) -> None:
        match record:
            case {"type": "system", "subtype": "init"}:
                self.model = str(record["model"]) if is_alias(self.model) else self.model
                self.conversation = str(record["session_id"])
            case {"type": "system", "subtype": "status", "status": "requesting"}:
                self.asking = True
            case {"type": "system", "subtype": "api_retry", "error_status": 401}:  # it would ask on with the same key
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
        by_words = self.classify(message, status, "overload" if self._error == "server_error" else "crash")
        cause = failures.classify(message, status)
        if by_words.kind == "quota" or (cause and cause.fix) or self._error not in _ERRORS:
            return by_words
        return self.explain(_ERRORS[self._error], message)

    def _running_totals(self) -> dict[str, Record]:
        totals: dict[str, Record] = {}
        for model, usage in self._messages.values():
            counts = totals.setdefault(model, dict.fromkeys(_COUNTS.values(), 0))
            for name, total in _COUNTS.items():
                counts[total] += usage.get(name) or 0
        return totals

    def _cost(self, model: str, counts: Record) -> float | None:
        listed = self._cli.prices.cost(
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


class AnthropicRequest(ModelRequest):
    url, key_header = "https://api.anthropic.com", "x-api-key"
    paid_paths, free_paths = r"/v1/messages(\?beta=true)?", r"/v1/messages/count_tokens(\?beta=true)?"
    opaque = frozenset({"input", "input_schema", "input_examples", "schema", "metadata"})

    @classmethod
    def root(cls, base_url: str | None) -> str:
        return (base_url or cls.url).removesuffix("/v1")

    @staticmethod
    def error(status: int, message: str) -> Record:
        # At any other 400 the CLI asks again, with fewer features each time.
        kind = "billing_error" if status == 400 else "api_error"
        return {"type": "error", "error": {"type": kind, "message": message}}

    def check(self, part: Record) -> None:
        refuse_fields(part, "mcp_servers", "container", "file_id", "fallbacks")
        if part.get("type") in ("url", "file"):
            raise NotGiven("a file that the vendor would fetch or has stored")
        if part.get("speed") not in (None, "standard"):
            raise NotGiven("a dearer `speed`")
        for tool in filter(None, [*(part.get("tools") or ()), part.get("definition")]):
            if (kind := tool.get("type") or "custom").startswith("web_search_"):
                self.allow_search()
            elif kind != "custom":
                raise NotGiven(f"the vendor's tool {kind}")

    def open(self, path: str, body: Record) -> None:
        self.model, self.longest_output = str(body["model"]), int(body.get("max_tokens") or self.longest_output)
        self._usage: Record = {}

    def take(self, record: Record) -> None:
        match record:
            case {"type": "message_start", "message": {"usage": usage}}:
                self._count(usage)
            case {"type": "message_delta" | "message", "usage": usage}:
                self._count(usage)
                self.final = True
            case {"type": "content_block_delta", "delta": delta}:
                self.written += len(delta.get("text") or delta.get("thinking") or delta.get("partial_json") or "")
            case {"type": "error"}:
                self.failed = True

    def _count(self, usage: Record) -> None:
        counts = self._usage = self._usage | {name: count for name, count in usage.items() if count}
        self.terms |= terms_of(counts)
        # The counts at the top leave out some passes, such as the one in which the vendor compacts a conversation.
        passes = counts.get("iterations") or []
        self.passes = max(len(passes), 1)

        def total(count: Callable[[Record], int | None]) -> int:
            return max(count(counts) or 0, sum(count(each) or 0 for each in passes))

        self.tokens = _tokens({ours: total(methodcaller("get", name)) for name, ours in _COUNTS.items()})
        self.parts = {
            "cache_write_tokens": total(lambda it: it.get("cache_creation_input_tokens")),
            "cache_write_1h_tokens": total(
                lambda it: (it.get("cache_creation") or {}).get("ephemeral_1h_input_tokens")
            ),
            "web_searches": counts.get("server_tool_use", {}).get("web_search_requests", 0),
        }


class Claude(Cli):
    name = "claude"
    title = "Claude Code"
    package = "@anthropic-ai/claude-code"
    tested = "2.1.358"
    install_scripts: ClassVar[Mapping[str, bool]] = {package: True}  # which puts its binary in place
    default_model = "opus"
    key_variables = ("ANTHROPIC_API_KEY",)
    api = "Anthropic"
    subscription = "Claude subscription"
    login_url = AnthropicRequest.url
    log_in = "claude auth login"
    lasting_login = "For long runs, export the token from `claude setup-token` as CLAUDE_CODE_OAUTH_TOKEN."
    web_tools = (*_WEB_TOOLS, "web_search", "web_fetch")
    repeats = ('{"type":"stream_event"',)
    reader, model_request = ClaudeReader, AnthropicRequest
    gateway_changes = "Claude Code doesn't fetch your organisation's settings"
    reports_usage = True
    conversation_files = (".claude/projects",)

    def command(self, request: CliRequest, environ: Environ) -> Command:
        program, credential = self.program(environ), self.credential(environ)
        tools = ",".join(_TOOLS + _WEB_TOOLS if request.web else _TOOLS)
        argv = [*program.argv, *_FLAGS, "--tools", tools, "--allowedTools", tools]
        argv += ["--model", self.model, "--effort", request.effort]
        files = {".claude/shell.sh": b"unset ANTHROPIC_API_KEY ANTHROPIC_AUTH_TOKEN CLAUDE_CODE_OAUTH_TOKEN\n"}
        if request.system:
            files[".claude/persona.md"] = request.system.encode(errors="replace")
            argv += ["--append-system-prompt-file", str(request.dirs.home / ".claude/persona.md")]
        env = _ENV | {"CLAUDE_ENV_FILE": str(request.dirs.home / ".claude/shell.sh")}
        if request.conversation:
            argv += ["--resume", request.conversation]
        if request.by_gateway:
            env |= _BY_GATEWAY
            argv += ["--settings", '{"skipWebFetchPreflight": true}']  # which would ask the vendor about each host
        if isinstance(credential, Login):
            secret = env["CLAUDE_CODE_OAUTH_TOKEN"] = credential.token
        else:
            secret = env["ANTHROPIC_AUTH_TOKEN" if credential.bearer else "ANTHROPIC_API_KEY"] = credential.value
        if address := self.address(credential, environ):
            env["ANTHROPIC_BASE_URL"] = AnthropicRequest.root(address.url)
        hosts = (host(address.url) if address else "api.anthropic.com",)
        # Without `client_composed`, an @path in the prompt is read from disk and a leading /command is run.
        message = {"type": "user", "client_composed": True, "message": {"role": "user", "content": request.prompt}}
        access = program.access | Access(env=env, hosts=hosts, secrets=(secret,))
        return Command(tuple(argv), json.dumps(message).encode() + b"\n", files, access)

    def find_account(self, environ: Environ) -> Account:
        folder = credentials.folder(environ, "CLAUDE_CONFIG_DIR", ".claude")
        file = folder / "settings.json" if folder else None
        with accounts.reading(file):
            settings = json.loads(accounts.text(file).strip() or "{}")
            variables = Variables(environ, dict(settings.get("env") or {}), file, file_first=True)
        for name, provider in _PROVIDERS.items():
            if variables.get(name).lower() in ("1", "true", "yes", "on"):
                raise CannotFollow(f"is set to use {provider}, by {variables.source(name)}")
        address = variables.address("ANTHROPIC_BASE_URL")
        key = variables.key("ANTHROPIC_AUTH_TOKEN", bearer=True) or variables.key("ANTHROPIC_API_KEY")
        if settings.get("apiKeyHelper") and not (key or self.settings.key_env or self.settings.auth == "login"):
            raise CannotFollow(f"gets its key from the apiKeyHelper in {file}")
        if address and variables.get("ANTHROPIC_CUSTOM_HEADERS"):
            raise CannotFollow(f"sends headers of your own, by {variables.source('ANTHROPIC_CUSTOM_HEADERS')}")
        return Account(address, address, key, key_first=bool(address and key))

    def prepare_to_continue(self, home: Path) -> None:
        """Take out the totals that the CLI has saved. It would count on from them, and they are booked already."""
        for file in home.glob(".claude/projects/*/*.jsonl"):
            lines = file.read_bytes().splitlines(keepends=True)
            file.write_bytes(b"".join(line for line in lines if not line.startswith(b'{"type":"cost-state"')))

    def saved_credential(self, environ: Environ) -> Login | None:
        if token := environ.get("CLAUDE_CODE_OAUTH_TOKEN", "").strip():
            return Login(token)
        folder = credentials.folder(environ, "CLAUDE_CONFIG_DIR", ".claude")
        if not folder:
            return None
        file = folder / ".credentials.json"
        kept = _keychain(environ) if sys.platform == "darwin" else None
        with credentials.reading("the Keychain" if kept else file):
            login = (json.loads(kept) if kept else credentials.load(file)).get("claudeAiOauth")
            if login is None:
                return None
            expires_at = login["expiresAt"] / 1000 if login.get("expiresAt") else None
            return Login(credentials.token(login["accessToken"]), expires_at=expires_at)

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


def _keychain(environ: Environ) -> str | None:
    security = shutil.which("security", path=environ.get("PATH", ""))
    if not security:
        return None
    service = "Claude Code-credentials"
    if folder := environ.get("CLAUDE_CONFIG_DIR"):
        service += "-" + hashlib.sha256(folder.encode()).hexdigest()[:8]
    with credentials.reading("the Keychain"), contextlib.suppress(subprocess.TimeoutExpired):
        answer = subprocess.run(
            [security, "find-generic-password", "-w", "-s", service],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
        if answer.returncode in (0, 44):  # 44: no such item
            return answer.stdout.strip() or None
    raise Unreadable("the Keychain, which is locked or refused access,")
