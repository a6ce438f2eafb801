"""What the vendors' CLIs have in common: how one is found, checked and run. Each vendor's module has the rest."""

import asyncio
import contextlib
import json
import re
import shlex
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from agentteam.agents import failures
from agentteam.agents.accounts import Account, AccountFinder, refuse
from agentteam.agents.base import (
    Agent,
    CannotContinue,
    Capabilities,
    Context,
    Conversation,
    Environ,
    NotReady,
    ProcessEnd,
    Readiness,
    Route,
)
from agentteam.agents.credentials import Helper, Key, Login, token
from agentteam.agents.events import MISSHAPEN, Event, Record, json_record, loads
from agentteam.agents.model_request import ModelRequest
from agentteam.agents.prices import PriceList, is_alias, plain_name
from agentteam.agents.spending import OverBudget
from agentteam.core import paths
from agentteam.core.model import AgentResult, Charge, Command, Effort, Failure, FailureKind, Step, StepDirs, Tokens
from agentteam.core.text import one_line, well_formed
from agentteam.inputs import installation

# How long a CLI lets one shell command run or stay silent. The CLIs' own limits would cut off an image edit.
SHELL_SECONDS = 900
# How long a CLI waits for the gateway's answer. The gateway gives up on a silent vendor long before that.
HOLD_SECONDS = 24 * 3600
GO_ON = (
    "You were interrupted. Go on with the task from where you stopped, and hand back what it asks for. "
    "Your working directory is as you left it. Programs that you had started have ended, and other files are gone."
)
_LONGEST_REPLY = 1_000_000  # characters, of one that comes in pieces
_CLOCKS_DIFFER = 60  # seconds by which this machine's clock and the vendor's may differ


@dataclass(frozen=True)
class Package:
    """A CLI's package on npm."""

    name: str
    tested: str  # the version that `setup` installs
    install_scripts: Mapping[str, bool] = field(default_factory=dict)  # by package, whether npm may run them


@dataclass(frozen=True)
class CliRequest:
    prompt: str
    system: str
    effort: Effort
    web: bool
    dirs: StepDirs  # as the process will see them
    conversation: str = ""  # the id of the conversation to continue
    by_gateway: bool = False  # if so, a request may wait long for the budget, and the vendor's host is out of reach


@dataclass(frozen=True)
class Advice:
    """What a reader needs in order to name the fix for a failure."""

    title: str  # of the CLI
    tested: str  # its tested version
    fixes: dict[FailureKind, str]
    use_a_key: str


class Reader(ABC):
    """Follows a CLI's output through one attempt, to its reply, its cost and its outcome."""

    web_tools: ClassVar[tuple[str, ...]] = ()
    repeats: ClassVar[tuple[str, ...]] = ()  # the starts of lines whose content a later line gives again in full
    reports_usage: ClassVar[bool] = False  # the CLI reports usage after each request, and not only at its end
    recounts: ClassVar[bool] = False  # the usage of a continued conversation includes its earlier requests

    def __init__(self, model: str, prices: PriceList, advice: Advice) -> None:
        self.finished = False  # the final record has come, so there is no need to wait for the exit
        self.model = model
        self.served_model: str | None = None
        self.failure: Failure | None = None
        self.reply = ""
        self.searched = False
        self.started = False  # it has printed a record
        self.answered = False  # the model has said or done something
        self.conversation = ""  # its id
        self.counted = False  # the latest record has brought `usage` up to date
        self.asking = False  # the latest record announces another request
        self._prices, self._advice = prices, advice
        self._prose = ""  # the end of what it has printed that is not JSON

    @staticmethod
    @abstractmethod
    def events(record: Record) -> list[Event] | None:
        """Return None for a record that isn't this CLI's. A misshapen one may raise an error."""

    @classmethod
    def parse(cls, record: Record) -> list[Event] | None:
        try:
            events = cls.events(record)
        except MISSHAPEN:
            return None
        return events and [event for event in events if event.partial or event.text.strip()]

    @abstractmethod
    def take(self, record: Record) -> None:
        """Note what a record says about usage, the model and how the attempt ends."""

    @abstractmethod
    def usage(self) -> tuple[Tokens | None, float | None]:
        """Return the tokens and dollars used so far, each None if the records don't say."""

    def feed(self, line: str) -> list[Event]:
        """Take one line of the CLI's output, and return its events."""
        record = json_record(line)
        if record is None:
            self._prose = f"{self._prose} {line[:1000].strip()}"[-1000:].strip()
            return []
        self.started, self.counted, self.asking = True, False, False
        events = self.parse(record) or []
        for event in events:
            self.searched |= event.tool in self.web_tools
            self.answered |= event.kind in ("message", "reasoning", "tool_call")
            if event.kind == "message":
                self.reply = (self.reply + event.text)[-_LONGEST_REPLY:] if event.partial else event.text
        with contextlib.suppress(*MISSHAPEN):
            self.take(record)
        return events

    def result(self, end: ProcessEnd) -> AgentResult:
        failure = self.failure
        if not failure and not (self.finished and end.code in (0, None)):
            failure = self.bad_end(end)
        tokens, cost = self._spent(failed=failure is not None)
        return AgentResult(
            failure=failure,
            reply=well_formed(self.reply),
            model=one_line(self.model),
            served_model=self.served_model and one_line(self.served_model),
            tokens=tokens,
            cost_usd=cost,
            searched=self.searched,
        )

    def _spent(self, failed: bool) -> tuple[Tokens | None, float | None]:
        if not self.started:  # each CLI prints a record before its first request, if it prints records at all
            return (None, None) if self._prose else (Tokens(), 0.0)
        with contextlib.suppress(*MISSHAPEN):
            tokens, cost = self.usage()
            if failed or (tokens and tokens.input):  # a success with no input tokens means that usage wasn't reported
                return tokens, None if cost is None else float(cost)
        return None, None

    def bad_end(self, end: ProcessEnd) -> Failure:
        """Explain the end of a process that printed no closing record."""
        if end.code is None and not self._prose:
            return self.explain("crash", "it was ended before it finished")
        if self._prose and not self.started:
            notice = self.classify(self._prose)
            if notice.kind == "quota" and end.code:
                return notice
            return self.explain(
                "crash",
                f'it printed text where JSON events were due: "{one_line(self._prose, 200)}"',
                f"The transcript has all of it. The tested version is {self._advice.tested}.",
            )
        ending = f"it exited with status {end.code} " + ("before it finished" if self.started else "at its start")
        last_words = failures.last_words(end.stderr)
        cause = failures.classify(last_words) or failures.Cause("crash" if self.started else "startup")
        return self.explain(cause.kind, f"{ending}: {last_words}" if last_words else ending, cause.fix)

    def classify(self, message: str, status: int | None = None, otherwise: FailureKind = "crash") -> Failure:
        cause = failures.classify(message, status) or failures.Cause(otherwise)
        return self.explain(cause.kind, message, cause.fix)

    def explain(self, kind: FailureKind, message: str, fix: str = "") -> Failure:
        return failures.explain(kind, self._advice.title, message, fix or self._advice.fixes.get(kind, ""))

    def answered_by(self, model: str) -> None:
        if plain_name(model) != plain_name(self.model):
            self.served_model = model


class Cli(Agent):
    """A program from npm that prints one JSON record a line. Its `name` is also its command."""

    capabilities = Capabilities(tools=True, redirectable=True)
    own_keys = ("gateway", "provider", "region", "project")
    title: ClassVar[str]
    package: ClassVar[Package]
    default_model: ClassVar[str]  # always asked for by name, since a CLI's own default changes without notice
    accounts: ClassVar[type[AccountFinder]]
    reader: ClassVar[type[Reader]]
    conversation_files: ClassVar[tuple[str, ...]] = ()  # in its home; without any, it can't continue a conversation

    @classmethod
    def built_in(cls) -> Mapping[str, Mapping[str, Any]]:
        return {cls.name: {}}

    @classmethod
    def parse(cls, record: Record) -> list[Event] | None:
        return cls.reader.parse(record)

    @abstractmethod
    def command(self, request: CliRequest, account: Account, environ: Environ) -> Command:
        """Build the command that calls the account's address with its key or login. Raises NotReady."""

    def prepare_to_continue(self, home: Path) -> None:
        """Called before the CLI takes up the conversation that `home` holds."""

    @classmethod
    def path(cls, environ: Environ) -> Path:
        """Raises NotReady."""
        found = installation.which(cls.name, environ.get("PATH", ""))
        found = found or installation.which(cls.name, str(bin_folder()))
        if not found:
            message = f"{cls.title} is not installed: there is no `{cls.name}` on PATH. Run `agentteam setup`."
            raise NotReady(Failure(kind="startup", message=message))
        return found

    @classmethod
    def program(cls, environ: Environ) -> installation.Program:
        """Raises NotReady."""
        try:
            return installation.program(cls.path(environ), environ.get("PATH", ""))
        except installation.Missing as error:
            message = f"{cls.title} needs `{error}`, which is not on PATH. Install it, and try again."
            raise NotReady(Failure(kind="startup", message=message)) from None

    def finder(self, environ: Environ) -> AccountFinder:
        on_path = shutil.which(self.name, path=environ.get("PATH", ""))  # a CLI from `agentteam setup` is not
        command = self.name if on_path else shlex.quote(str(bin_folder() / self.name))
        return self.accounts(self.title, command, self.settings, environ)

    def account(self, environ: Environ) -> Account:
        """Raises NotReady."""
        return self.finder(environ).find(self.default_model)

    def preflight(self, environ: Environ) -> Readiness:
        found, tested = version(self.program(environ).file), self.package.tested
        finder, account = self.finder(environ), self.account(environ)
        credential, warnings = account.credential, []
        if found and found != tested:
            warnings.append(
                f"{self.title} is version {found}, and agentteam is tested with {tested}. "
                "If it fails, `agentteam setup` installs that one."
            )
        if isinstance(credential, Login):
            warnings += finder.login_warnings(credential)
        metered, unpriced = self.gateway_api(account) is not None, list(self._unpriced(account))
        warnings += (
            f"'{name}' has no known price, which a budget needs. Add it to {paths.config_file()}, in dollars for a "
            f"million tokens: prices: {{{json.dumps(name)}: {{input: PRICE, output: PRICE}}}}"
            for name in unpriced
            if metered
        )
        if is_alias(account.model) and self.prices.own(account.model):
            warnings.append(f"'{account.model}' is an alias, so its price is not used. Give the model's full name.")
        return Readiness(
            account.model,
            finder.describe(account),
            found,
            tuple(warnings),
            login=isinstance(credential, Login),
            key_source="" if isinstance(credential, Login) else credential.source,
            metered=metered,
            guarantee=self._guarantee(account, priced=not unpriced),
            by_gateway=metered,
            notes=account.notes,
            needs_sandbox=finder.why_sandbox_is_needed(),
        )

    def _unpriced(self, account: Account) -> Iterator[str]:
        """Yield the models without a known price. An alias is left out, as the tested CLIs pick only priced ones."""
        prices = account.provider.prices(self.prices)
        for name in [own for usual, own in account.model_names.items() if account.model in usual] or [account.model]:
            if not is_alias(name) and prices.cost(name.partition("[")[0], Tokens(input=1)) is None:
                yield name

    def _guarantee(self, account: Account, priced: bool) -> str:
        """Say for the plan where the credentials are, and how closely a budget is kept."""
        if self.gateway_api(account):
            place = "the key stays outside" if isinstance(account.credential, Key) else "the credentials stay outside"
            when = "before each request" if priced else ""
        else:
            place = "the login is in" if isinstance(account.credential, Login) else "the key is in"
            when = "after each request" if priced and self.reader.reports_usage else ""
        return f"{place} the sandbox, and a budget is checked {when or 'only between attempts'}"

    def gateway_api(self, account: Account) -> type[ModelRequest] | None:
        """The API that the gateway relays, or None if the CLI calls the vendor itself.

        It does so on a login, because the vendors' terms don't allow relaying one.
        """
        return self.accounts.api if self.settings.gateway and not isinstance(account.credential, Login) else None

    def open_reader(self, account: Account, environ: Environ) -> Reader:
        finder = self.finder(environ)
        fixes: dict[FailureKind, str] = {
            "auth": finder.how_to_fix(account.credential),
            "model": f"Check that your account has '{account.model}', or name another as {self.name}/MODEL.",
            "quota": failures.WAIT_OR_PAY,
        }
        advice = Advice(self.title, self.package.tested, fixes, finder.how_to_use_a_key())
        return self.reader(account.model, self.prices, advice)

    def how_to_use_tested_version(self) -> str:
        return f"Run `agentteam setup`, and put {bin_folder()} first on PATH, to use version {self.package.tested}."

    async def run(self, step: Step, context: Context) -> AgentResult:
        account = await asyncio.to_thread(self.account, context.environ)
        return await _CliRun(self, account, step, context).result()


class _CliRun:
    """One attempt of a CLI: through the gateway or straight to the vendor, and afresh or continuing an earlier one."""

    def __init__(self, cli: Cli, account: Account, step: Step, context: Context) -> None:
        self._cli, self._account, self._step, self._context = cli, account, step, context
        self._api = cli.gateway_api(account)
        self._reader = cli.open_reader(account, context.environ)
        self._earlier = context.conversation
        self._recorded = False
        self._reported: tuple[Tokens, float] = (Tokens(), 0)

    async def result(self) -> AgentResult:
        earlier, credential = self._earlier, self._account.credential
        if earlier and earlier.metered and self._reader.recounts and not self._api:
            raise CannotContinue  # or what the gateway has counted would be counted again
        if earlier:
            await asyncio.to_thread(self._cli.prepare_to_continue, self._context.dirs.home)
        if self._api and not isinstance(credential, Login):
            return await self._by_gateway(self._api, credential)
        return (await self._directly()).model_copy(update={"unmetered": True})

    async def _by_gateway(self, api: type[ModelRequest], credential: Key | Helper) -> AgentResult:
        account, provider = self._account, self._account.provider
        models = (account.model, *account.model_names.values())
        route = Route(api, provider, credential, models, web="web" in self._step.tools)
        async with self._context.gateway(route) as gateway:
            inside = replace(provider, url=gateway.url, headers={}, query={})
            result = await self._run(replace(account, provider=inside, credential=Key(gateway.placeholder, "")))
        if provider.is_cloud:
            # The CLI knows only the vendor's own prices. It also reports a deployment's model under another name.
            is_deployment = not re.search(r"claude-|gpt-|gemini-", result.model or "")
            served_model = None if is_deployment else result.served_model
            result = result.model_copy(update={"cost_usd": None, "served_model": served_model})
        if not (failure := result.failure):
            return result
        # Only a refusal that the CLI quotes explains its failure. The others may be of requests from its shell.
        if refused := next((what for what in gateway.refusals if what in failure.message), None):
            failure = self._explain_refusal(refused)
        elif gateway.error:
            cause, message = gateway.error
            failure = self._reader.explain(cause.kind, message, cause.fix)
        return result.model_copy(update={"failure": failure})

    def _explain_refusal(self, what: str) -> Failure:
        cli = self._cli
        found = version(cli.program(self._context.environ).file) or "of unknown version"
        cause = f"{cli.title} {found} needs {what}, which agentteam's gateway doesn't pass on."
        return Failure(kind="model", message=f"{cause} {cli.how_to_use_tested_version()}")

    async def _directly(self) -> AgentResult:
        """Let the CLI call the vendor itself. A login that we may renew gets a fresh access token first."""
        account = self._account
        if not (isinstance(account.credential, Login) and account.credential.refresh_token):
            return await self._run(account)
        login = await self._renewed(account.credential)
        result = await self._run(replace(account, credential=login))
        ran_out = login.expires_at is not None and login.expires_at < time.time() + _CLOCKS_DIFFER
        if ran_out and result.failure and result.failure.kind == "auth":  # the next attempt goes on with a new token
            failure = Failure(kind="dropped", message=f"{self._cli.title}: its access token ran out during the step.")
            return result.model_copy(update={"failure": failure})
        return result

    async def _renewed(self, login: Login) -> Login:
        """Get a fresh access token for this attempt, and leave the user's own login as it is. Raises NotReady."""
        cli, environ = self._cli, self._context.environ
        request = await asyncio.to_thread(cli.finder(environ).refresh_request, login, cli.program(environ).file)
        if not request:
            refuse(f"The login can't be renewed with this version of {cli.title}. {cli.how_to_use_tested_version()}")
        try:
            status, body = await self._context.post_form(*request)
        except ConnectionError as error:
            raise NotReady(self._reader.explain("dropped", f"its login can't be renewed: {error}")) from None
        with contextlib.suppress(*MISSHAPEN):
            granted = loads(body)
            return Login(token(granted["access_token"]), expires_at=time.time() + granted["expires_in"])
        kind: FailureKind = "auth" if status in (400, 401, 403) else "overload"
        raise NotReady(self._reader.explain(kind, f"its login was not renewed (status {status})"))

    async def _run(self, account: Account) -> AgentResult:
        cli, step, context, earlier = self._cli, self._step, self._context, self._earlier
        prompt = GO_ON if earlier else context.briefing()
        context.record_prompt(prompt)
        request = CliRequest(
            prompt,
            step.system,
            effort=step.effort or cli.settings.effort or "medium",
            web="web" in step.tools,
            dirs=context.sandbox_dirs,
            conversation=earlier.id if earlier else "",
            by_gateway=self._api is not None,
        )
        try:
            end = await context.spawn(cli.command(request, account, context.environ), self._on_line)
        except OverBudget:
            end = ProcessEnd(None)
        result = self._reader.result(end)
        # A CLI that fails before any answer has probably not accepted the saved conversation.
        at_once = not (self._reader.answered or context.spending.refused or end.code is None)
        if earlier and at_once and result.failure and result.failure.kind in ("startup", "crash", "refused"):
            raise CannotContinue
        return result

    def _on_line(self, line: str) -> bool:
        reader = self._reader
        for event in reader.feed(line):
            self._context.emit(event)
        if reader.answered and not self._recorded:
            self._record_conversation()
        if reader.counted and not self._api:
            with contextlib.suppress(*MISSHAPEN):
                self._report()
        if reader.asking and not self._api:
            self._context.spending.check()
        return reader.finished

    def _record_conversation(self) -> None:
        cli, name, self._recorded = self._cli, self._reader.conversation, True
        if cli.conversation_files and re.fullmatch(r"\w[\w-]{0,99}", name):  # it will be an argument
            metered = bool(self._api or (self._earlier and self._earlier.metered))
            found = Conversation(id=name, kind=cli.name, files=cli.conversation_files, metered=metered)
            self._context.record_conversation(found)

    def _report(self) -> None:
        """Charge what the CLI has used since the last time."""
        (tokens, cost), (tokens_before, cost_before) = self._reader.usage(), self._reported
        if tokens and tokens != tokens_before:
            more = None if cost is None else cost - cost_before
            self._context.spending.report(
                Charge(model=self._reader.model, tokens=tokens - tokens_before, cost_usd=more)
            )
            self._reported = tokens, cost or cost_before


def setup_folder() -> Path:
    return paths.data_folder() / "clis"


def bin_folder() -> Path:
    return setup_folder() / "node_modules" / ".bin"


def version(file: Path) -> str | None:
    """Read a CLI's version from its package or from its folder's name, because running it is slow."""
    if package := installation.package_of(file):
        written = installation.manifest(package).get("version", "")
    else:
        written = "".join(re.findall(r"/(?:versions|releases|Caskroom/[^/]+|Cellar/[^/]+)/(\d[^/]*)", str(file)))
    found = re.match(r"\d+\.\d+\.\d+", str(written))
    return found[0] if found else None
