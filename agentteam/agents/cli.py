"""What the vendors' CLIs have in common: being found, paid for and run. A vendor's module has the rest."""

import asyncio
import contextlib
import re
import shlex
import shutil
import time
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn
from urllib.parse import urlsplit

from agentteam.agents import failures
from agentteam.agents.accounts import Account, Address, CannotFollow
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
from agentteam.agents.credentials import Credential, Key, Login, Unreadable, token
from agentteam.agents.events import Event, Record, loads
from agentteam.agents.model_request import ModelRequest
from agentteam.agents.reader import MISSHAPEN, Reader, is_alias
from agentteam.agents.spending import OverBudget
from agentteam.core import paths
from agentteam.core.model import AgentResult, Charge, Command, Effort, Failure, FailureKind, Step, StepDirs, Tokens
from agentteam.core.text import duration
from agentteam.inputs import installation

# MERGED: One attempt of a CLI: through the gateway or straight to the vendor, afresh or going on from an earlier
# MERGED: one.


if TYPE_CHECKING:
    from agentteam.agents.model_request import ModelRequest

GO_ON = (
    "You were interrupted. Go on with the task from where you stopped, and hand back what it asks for. "
    "Your working directory is as you left it. Programs that you had started have ended, and other files are gone."
)
_CLOCKS_DIFFER = 60  # seconds
_PLACEHOLDER = "AGENTTEAM_PLACEHOLDER"


@dataclass(frozen=True)
class CliRequest:
    prompt: str
    system: str
    effort: Effort
    web: bool
    dirs: StepDirs  # as the process will see them
    conversation: str = ""  # the id of the one to continue
    by_gateway: bool = False  # so a request may be held back for long, and the vendor's host is out of reach
    login: Login | None = None  # one that was renewed for this attempt


class CliRun:
    def __init__(self, cli: "Cli", step: Step, context: Context) -> None:
        self._cli, self._step, self._context = cli, step, context
        self._credential = cli.credential(context.environ)
        self._api = cli.gateway_api(self._credential)
        self._reader = cli.reader(cli, context.environ)
        self._earlier = context.conversation
        self._recorded = False
        self._reported: tuple[Tokens, float] = (Tokens(), 0)

    async def result(self) -> AgentResult:
        cli, context, earlier = self._cli, self._context, self._earlier
        if earlier and earlier.metered and cli.recounts and not self._api:
            raise CannotContinue  # or what the gateway has counted would be counted again
        if earlier:
            await asyncio.to_thread(cli.prepare_to_continue, context.dirs.home)
        if self._api and isinstance(self._credential, Key):
            return await self._by_gateway(self._api, self._credential)
        return (await self._directly()).model_copy(update={"unmetered": True})

    async def _by_gateway(self, api: "type[ModelRequest]", key: Key) -> AgentResult:
        cli, environ = self._cli, self._context.environ
        route = Route(api, cli.url(key, environ), key, cli.model, web="web" in self._step.tools)
        async with self._context.gateway(route) as gateway:
            settings = cli.settings.model_copy(update={"base_url": gateway.url, "auth": "key", "key_env": _PLACEHOLDER})
            result = await self._run(type(cli)(settings), {**environ, _PLACEHOLDER: gateway.placeholder})
        # What was refused to the agent's shell is no reason for the CLI's own end.
        for what in gateway.refusals:
            if result.failure and what in result.failure.message:
                return result.model_copy(update={"failure": cli.explain_refusal(what, environ)})
        return result

    async def _directly(self) -> AgentResult:
        cli, environ = self._cli, self._context.environ
        if not (isinstance(self._credential, Login) and self._credential.refresh_token):
            return await self._run(cli, environ)
        login = await self._renewed(self._credential)
        result = await self._run(cli, environ, login)
        ran_out = login.expires_at is not None and login.expires_at < time.time() + _CLOCKS_DIFFER
        if ran_out and result.failure and result.failure.kind == "auth":  # the next attempt goes on with a new token
            failure = Failure(kind="dropped", message=f"{cli.title}: its access token ran out during the step.")
            return result.model_copy(update={"failure": failure})
        return result

    async def _renewed(self, login: Login) -> Login:
        """A fresh access token for this attempt. The user's own login stays as it is. Raises NotReady."""
        cli, environ = self._cli, self._context.environ
        url, form = await asyncio.to_thread(cli.refresh_request, login, environ)
        try:
            status, body = await self._context.post_form(url, form)
        except ConnectionError as error:
            raise NotReady(self._reader.explain("dropped", f"its login can't be renewed: {error}")) from None
        with contextlib.suppress(*MISSHAPEN):
            granted = loads(body)
            return Login(token(granted["access_token"]), expires_at=time.time() + granted["expires_in"])
        kind: FailureKind = "auth" if status in (400, 401, 403) else "overload"
        raise NotReady(self._reader.explain(kind, f"its login was not renewed (status {status})"))

    async def _run(self, cli: "Cli", environ: Environ, login: Login | None = None) -> AgentResult:
        step, context, earlier = self._step, self._context, self._earlier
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
            login=login,
        )
        try:
            end = await context.spawn(cli.command(request, environ), self._on_line)
        except OverBudget:
            end = ProcessEnd(None)
        result = self._reader.result(end)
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
                Charge(
                    model=self._reader.model,
                    tokens=tokens - tokens_before,
                    cost_usd=more,
                )
            )
            self._reported = tokens, cost or cost_before


# MERGED: What the vendors' CLIs have in common: being found, paid for and run. A vendor's module has the rest.


# How long a CLI lets one shell command run or stay silent. Their own limits would cut off an image edit.
SHELL_SECONDS = 900
# How long a CLI waits for the gateway's answer. The gateway gives up on a silent vendor itself.
HOLD_SECONDS = 24 * 3600
_A_NIGHT = 12 * 3600
_MARGIN = 60  # seconds; a login with less left would not see a step through its first request
# Where a login has been used, so that logging out halfway through a run doesn't switch the run to a key.
_logged_in: set[tuple[str, int]] = set()


class Cli(Agent):
    """A program from npm that prints one JSON record a line. Its `name` is also its command."""

    capabilities = Capabilities(tools=True, redirectable=True)
    title: ClassVar[str]
    package: ClassVar[str]
    tested: ClassVar[str]  # the version that `setup` installs
    install_scripts: ClassVar[Mapping[str, bool]] = {}  # by package, whether npm may run them
    default_model: ClassVar[str]  # always asked for by name, since a CLI's own default changes without notice
    key_variables: ClassVar[tuple[str, ...]]
    api: ClassVar[str]  # as in "your OpenAI API account"
    subscription: ClassVar[str]
    login_url: ClassVar[str] = ""  # the vendor's own address for requests on a login
    log_in: ClassVar[str]  # a command
    lasting_login: ClassVar[str] = ""  # advice on getting one that doesn't expire overnight
    web_tools: ClassVar[tuple[str, ...]] = ()
    repeats: ClassVar[tuple[str, ...]] = ()  # the starts of lines that a later line says again in full
    reader: ClassVar[type[Reader]]
    own_keys = ("gateway",)
    model_request: ClassVar[type[ModelRequest] | None] = None  # without one, its key can't stay in the gateway
    gateway_changes: ClassVar[str] = ""  # what it does differently when its API is at another address
    reports_usage: ClassVar[bool] = False  # after each request, and not only at its end
    conversation_files: ClassVar[tuple[str, ...]] = ()  # in its home; without any, it can't continue a conversation
    recounts: ClassVar[bool] = False  # the usage of a continued conversation includes its earlier requests

    @classmethod
    def built_in(cls) -> Mapping[str, Mapping[str, Any]]:
        return {cls.name: {}}

    @abstractmethod
    def command(self, request: CliRequest, environ: Environ) -> Command:
        """Raises NotReady."""

    @staticmethod
    @abstractmethod
    def events(record: Record) -> list[Event] | None:
        """None for a record that isn't this CLI's. It may raise at one that is misshapen."""

    def saved_credential(self, environ: Environ) -> Credential | None:
        """What the CLI's own sign-in has saved. It never writes or renews anything. Raises Unreadable."""
        return None

    def find_account(self, environ: Environ) -> Account:
        """As the user's own CLI would. Raises CannotFollow."""
        return Account()

    def refresh_request(self, login: Login, environ: Environ) -> tuple[str, dict[str, str]]:
        """The address and the OAuth form that renew a login with a `refresh_token`. Raises NotReady."""
        raise NotImplementedError

    def prepare_to_continue(self, home: Path) -> None:
        """Called before the CLI takes up the conversation that `home` holds."""

    @classmethod
    def parse(cls, record: Record) -> list[Event] | None:
        try:
            events = cls.events(record)
        except MISSHAPEN:
            return None
        return events and [event for event in events if event.partial or event.text.strip()]

    @property
    def model(self) -> str:
        return self.settings.model or self.default_model

    @property
    def key_variable(self) -> str:
        """The one to name in advice."""
        return self.settings.key_env or self.key_variables[-1]

    def preflight(self, environ: Environ) -> Readiness:
        found = version(self.program(environ).file)
        credential = self.credential(environ)
        address, warnings = self.address(credential, environ), []
        if found and found != self.tested:
            warnings.append(
                f"{self.title} is version {found}, and agentteam is tested with {self.tested}. "
                "If it fails, `agentteam setup` installs that one."
            )
        if isinstance(credential, Login):
            pays = f"your {self.subscription} (login)"
            warnings += self.login_warnings(credential, environ)
        else:
            account = f"account at {host(address.url)}" if address else f"{self.api} API account"
            pays = f"your {account}, by the token (key in {credential.source})"
        if address:
            pays += f"; requests go to {host(address.url)}, as {address.source} says"
        elif url := self.url(credential, environ):
            pays += f"; requests go to {urlsplit(url).hostname}"
        metered = self.gateway_api(credential) is not None
        # The model behind an alias isn't known yet, and the table has all that the tested versions use.
        priced = is_alias(self.model) or self.prices.cost(self.model, Tokens(input=1)) is not None
        if metered and not priced:
            warnings.append(f"'{self.model}' has no known price, which a budget needs. Give it under `prices`.")
        if is_alias(self.model) and self.prices.own(self.model):
            warnings.append(f"'{self.model}' is an alias, so its price is not used. Give the model's full name there.")
        return Readiness(
            self.model,
            pays,
            found,
            tuple(warnings),
            login=isinstance(credential, Login),
            key_source=credential.source if isinstance(credential, Key) else "",
            metered=metered,
            guarantee=self._guarantee(credential, priced),
            by_gateway=self.gateway_changes if metered else None,
        )

    def _guarantee(self, credential: Credential, priced: bool) -> str:
        if self.gateway_api(credential):
            place, when = "the key stays outside", "before each request" if priced else ""
        else:
            place = "the login is in" if isinstance(credential, Login) else "the key is in"
            when = "after each request" if priced and self.reports_usage else ""
        return f"{place} the sandbox, and a budget is checked {when or 'only between attempts'}"

    def gateway_api(self, credential: Credential) -> type[ModelRequest] | None:
        """None if the CLI calls the vendor itself. The vendors' terms don't allow relaying a login."""
        return self.model_request if self.settings.gateway and isinstance(credential, Key) else None

    async def run(self, step: Step, context: Context) -> AgentResult:
        return await CliRun(self, step, context).result()

    def fix(self, kind: FailureKind, environ: Environ) -> str:
        """What the user can do about a failure of this kind."""
        fixes = {
            "auth": self._auth_fix(environ),
            "model": f"Check that your account has '{self.model}', or name another as {self.name}/MODEL.",
            "quota": failures.WAIT_OR_PAY,
        }
        return fixes.get(kind, "")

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

    def account(self, environ: Environ) -> Account:
        """agentteam's configuration comes before the CLI's own set-up. Raises NotReady."""
        if url := self.settings.base_url:
            configured = Address(url, "`base_url`")
            return Account(configured, configured)
        try:
            return self.find_account(environ)
        except CannotFollow as error:
            _refuse(
                f"{self.title} {error}. agentteam can't follow that set-up, and has sent nothing. To name an address "
                f"and a key yourself, give this agent a `base_url` and a `key_env` in {paths.config_file()}."
            )

    def address(self, credential: Credential, environ: Environ) -> Address | None:
        """None if requests with this credential go to the vendor itself."""
        account = self.account(environ)
        return account.login_address if isinstance(credential, Login) else account.key_address

    def url(self, credential: Credential, environ: Environ) -> str:
        if address := self.address(credential, environ):
            return address.url
        return self.login_url if isinstance(credential, Login) else self.model_request.url if self.model_request else ""

    def credential(self, environ: Environ) -> Credential:
        """A login before a key. A broken login never falls back on a key, which would be a surprise bill."""
        auth, key_env, account = self.settings.auth, self.settings.key_env, self.account(environ)
        wants_key = auth == "key" or (auth is None and (key_env is not None or account.key_first))
        exported = (None if key_env else account.key) or self.exported_key(environ)
        if wants_key and (exported or key_env):
            return exported or _refuse(self._no_credential(environ, wants_key))
        try:
            saved = self.saved_credential(environ)
        except Unreadable as error:
            if not wants_key:
                fix = error.fix or self.how_to_log_in(environ)
                _refuse(f"The {self.title} login in {error} can't be used. {fix} {self.use_a_key(environ)}")
            saved = None
        place = (self.name, hash(frozenset(environ.items())))
        if isinstance(saved, Login) and not wants_key:
            _logged_in.add(place)
            if saved.expires_at is not None and saved.expires_at < time.time() + _MARGIN:
                _refuse(f"Your {self.title} login has expired. {self.renewal(environ)}")
            return saved
        if place in _logged_in and not wants_key:
            _refuse(f"You have been logged out of {self.title}. {self.login_fix(environ)}")
        key = exported or (saved if isinstance(saved, Key) else None)
        if key and auth != "login":
            return key
        return _refuse(self._no_credential(environ, wants_key))

    def exported_key(self, environ: Environ) -> Key | None:
        for name in (self.settings.key_env,) if self.settings.key_env else self.key_variables:
            if value := environ.get(name, "").strip():
                return Key(value, name)
        return None

    def login_warnings(self, login: Login, environ: Environ) -> list[str]:
        if login.expires_at and (left := login.expires_at - time.time()) < _A_NIGHT:
            expires = f"Your {self.title} login expires in {duration(left)}, and a run that is still going then pauses."
            return [f"{expires} {self.renewal(environ)}"]
        return []

    def login_fix(self, environ: Environ) -> str:
        return f"{self.how_to_log_in(environ)} {self.use_a_key(environ)}"

    def how_to_log_in(self, environ: Environ, verb: str = "Log in again") -> str:
        return f"{verb} with `{self._typed(self.log_in, environ)}`."

    def use_a_key(self, environ: Environ) -> str:
        setting = f"set `auth: key` for this agent in {paths.config_file()}"
        if key := self.exported_key(environ):
            return f"To pay by the token with the key in {key.source}, {setting}."
        return f"To pay by the token, export {self.key_variable} and {setting}."

    def _auth_fix(self, environ: Environ) -> str:
        with contextlib.suppress(NotReady):
            if isinstance(key := self.credential(environ), Key):
                return f"Check the key in {key.source}."
        return self.login_fix(environ)

    def renewal(self, environ: Environ) -> str:
        renewed = f"An expired login is renewed when you next use `{self._typed(self.name, environ)}` yourself."
        return " ".join(filter(None, (renewed, self.lasting_login, self.use_a_key(environ))))

    def use_tested_version(self) -> str:
        return f"Run `agentteam setup`, and put {bin_folder()} first on PATH, to use version {self.tested}."

    def explain_refusal(self, what: str, environ: Environ) -> Failure:
        """For a request of the CLI's own that the gateway has turned away."""
        found = version(self.program(environ).file) or "of unknown version"
        cause = f"{self.title} {found} needs {what}, which agentteam's gateway doesn't pass on."
        return Failure(kind="model", message=f"{cause} {self.use_tested_version()}")

    def _no_credential(self, environ: Environ, wants_key: bool) -> str:
        if wants_key:
            return f"{self.title} is set to use a key, but {self.key_variable} is not set. Export it."
        if self.settings.auth == "login":
            log_in = self.how_to_log_in(environ, "Log in")
            return f"{self.title} is to use a login, but you are not logged in. {log_in} {self.use_a_key(environ)}"
        log_in = self.how_to_log_in(environ, "Or log in")
        return f"{self.title} has no login and no key. Export {self.key_variable}. {log_in}"

    def _typed(self, command: str, environ: Environ) -> str:
        """A command as the user has to type it: a CLI from `agentteam setup` is not on their PATH."""
        if shutil.which(self.name, path=environ.get("PATH", "")):
            return command
        return shlex.quote(str(bin_folder() / self.name)) + command.removeprefix(self.name)


def _refuse(message: str) -> NoReturn:
    raise NotReady(Failure(kind="auth", message=message))


def setup_folder() -> Path:
    return paths.data_folder() / "clis"


def bin_folder() -> Path:
    return setup_folder() / "node_modules" / ".bin"


def version(file: Path) -> str | None:
    """From the package, else from the folder that an installer named after it. Asking the CLI is slow."""
    if package := installation.package_of(file):
        written = installation.manifest(package).get("version", "")
    else:
        written = "".join(re.findall(r"/(?:versions|releases|Caskroom/[^/]+|Cellar/[^/]+)/(\d[^/]*)", str(file)))
    found = re.match(r"\d+\.\d+\.\d+", str(written))
    return found[0] if found else None


def host(url: str) -> str:
    """An address as an entry of the allow-list."""
    parts = urlsplit(url)
    name = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname
    return f"{name}:{parts.port or (443 if parts.scheme == 'https' else 80)}"
