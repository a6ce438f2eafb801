"""Finding the account that an agent runs on: where its requests go, and which credential pays for them.

Each CLI's module has an `AccountFinder` that reads that CLI's own set-up, in the CLI's order of precedence. This module
puts agentteam's configuration before that, chooses between a login and a key, and words the advice.
"""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NoReturn
from urllib.parse import urlsplit

from agentteam.agents import failures
from agentteam.agents.base import Environ, NotReady
from agentteam.agents.cli_settings import CannotFollow
from agentteam.agents.credentials import NO_KEY, Credential, Helper, HelperFailed, Key, Login
from agentteam.agents.events import MISSHAPEN
from agentteam.agents.model_request import ModelRequest
from agentteam.agents.providers import MissingExtra, Provider, Vertex, secrets_in
from agentteam.agents.settings import AgentSettings
from agentteam.core import paths
from agentteam.core.model import Failure
from agentteam.core.text import duration

_A_NIGHT = 12 * 3600
_MARGIN = 60  # seconds; a login with less time left would not last through a step's first request
# The logins that this process has used, so that logging out during a run doesn't switch the run to a key.
_logged_in: set[tuple[str, int]] = set()


class UnreadableLogin(Exception):
    """There is a login, but it can't be used."""

    def __init__(self, place: Path | str, fix: str = "") -> None:
        super().__init__(place)
        self.fix = fix  # set if logging in again wouldn't help


@dataclass(frozen=True, repr=False)
class Account:
    provider: Provider = field(default_factory=Provider)
    credential: Credential = NO_KEY
    key_only: bool = False  # the CLI would use `credential` even if the user has a login
    login_provider: Provider | None = None  # where requests on a login go, if not to `provider`
    model: str = ""
    model_names: Mapping[str, str] = field(default_factory=dict)  # the provider's names for the CLI's models
    env: Mapping[str, str] = field(default_factory=dict)  # variables for the CLI in the sandbox, with no secret
    settings: Mapping[str, Any] = field(default_factory=dict)  # likewise, in the format of its settings file
    notes: tuple[str, ...] = ()  # for `doctor`

    @property
    def secrets(self) -> tuple[str, ...]:
        return (*self.credential.secrets, *secrets_in(self.provider.headers))


class AccountFinder:
    company: ClassVar[str]  # as in "your OpenAI API account"
    subscription: ClassVar[str]
    key_variables: ClassVar[tuple[str, ...]]
    other_variables: ClassVar[tuple[str, ...]] = ()  # the rest of those that choose the account
    api: ClassVar[type[ModelRequest] | None] = None  # without one, the key can't stay in the gateway
    log_in: ClassVar[str]  # what follows the CLI's name in the command that logs in
    login_url: ClassVar[str] = ""  # the vendor's own address for requests on a login
    lasting_login: ClassVar[str] = ""  # advice on getting a login that doesn't expire overnight

    def __init__(self, title: str, command: str, settings: AgentSettings, environ: Environ) -> None:
        """`command` is what the user types to start the CLI."""
        self.title, self.command, self.settings, self.environ = title, command, settings, environ

    def read_set_up(self) -> Account:
        """Find what the user's own CLI would use, apart from a saved login. Raises CannotFollow or MissingExtra."""
        return Account()

    def apply_policy(self, account: Account) -> Account:
        """Add the restrictions that an administrator has set. Raises CannotFollow."""
        return account

    def enforcing_file(self) -> Path | None:
        """Return the administrator's file whose provider the CLI would put before ours. Raises CannotFollow."""
        return None

    def saved_credential(self) -> Key | Login | None:
        """Read what the CLI's own sign-in has saved, without renewing it. Raises UnreadableLogin."""
        return None

    def find(self, default_model: str) -> Account:
        """Return the account to use, or raise NotReady. It may run a helper, so don't call it in the event loop."""
        settings = self.settings
        try:
            if settings.provider == "direct" or (settings.base_url and not settings.provider):
                account = Account(Provider(url=settings.base_url or "", source=self.configured_source))
            else:
                account = self.read_set_up()
            account = self.apply_policy(replace(account, model=account.model or settings.model or default_model))
            account = self._with_credential(account)
            if not isinstance(account.credential, Login):  # try its helpers now, before anything is spent
                account.provider.authorise(account.credential, account.provider.root, b"")
        except CannotFollow as error:
            refuse(
                f"{self.title} {error}. agentteam can't follow that set-up, and has sent nothing. Correct it, or give "
                f"this agent its own `provider`, `region`, `project`, `base_url` or `key_env` in {paths.config_file()}."
            )
        except MissingExtra as error:
            raise NotReady(Failure(kind="startup", message=f"{self.title} {error}.")) from None
        except HelperFailed as error:
            raise NotReady(failures.explain(error.kind, self.title, error.problem, error.fix)) from None
        return account

    def why_sandbox_is_needed(self) -> str:
        """Without a sandbox the CLI sees an administrator's files. Return an empty text if that does no harm."""
        try:
            problem = (file := self.enforcing_file()) and f"obeys the provider in {file}"
        except CannotFollow as error:
            problem = str(error)
        return f"{self.title} {problem}, so it could spend where no budget or rehearsal holds it." if problem else ""

    def _with_credential(self, account: Account) -> Account:
        provider = account.provider
        if provider.is_cloud and self.settings.auth == "login":
            raise CannotFollow(f"is set to use {provider.title} by {provider.source}, but this agent is to use a login")
        credential = account.credential if provider.is_cloud else self._choose(account)
        if isinstance(credential, Login):
            provider = account.login_provider or provider
            provider = replace(provider, url=provider.url or self.login_url)
        elif self.api and not provider.is_cloud:
            provider = replace(provider, url=self.api.root(provider.url), key_header=self.api.key_header)
        if isinstance(credential, Helper) or provider.needs_gateway:
            if isinstance(credential, Login):
                raise CannotFollow("uses a login with a client certificate or a command for its headers")
            if not self.settings.gateway:
                refuse(
                    f"{self.title} uses credentials that never enter a sandbox, so it needs the gateway. "
                    f"Remove `gateway: false` from {paths.config_file()}."
                )
        return replace(account, provider=provider, credential=credential)

    def _choose(self, account: Account) -> Credential:
        """Prefer a login to a key. A broken login never falls back on a key, which would be a surprise bill."""
        auth = self.settings.auth
        if auth != "login" and (key := self.configured_key()):
            return key
        if auth != "login" and account.key_only:
            return account.credential
        wants_key = auth == "key"
        exported = self.exported_key() if account.credential is NO_KEY else account.credential
        if wants_key and exported:
            return exported
        try:
            saved = self.saved_credential()
        except UnreadableLogin as error:
            if not wants_key:
                fix = error.fix or self.how_to_log_in()
                refuse(f"The {self.title} login in {error} can't be used. {fix} {self.how_to_use_a_key()}")
            saved = None
        place = (self.title, hash(frozenset(self.environ.items())))
        if isinstance(saved, Login) and not wants_key:
            _logged_in.add(place)
            if saved.expires_at is not None and saved.expires_at < time.time() + _MARGIN:
                refuse(f"Your {self.title} login has expired. {self._how_to_renew()}")
            return saved
        if place in _logged_in and not wants_key:
            refuse(f"You have been logged out of {self.title}. {self.how_to_log_in()} {self.how_to_use_a_key()}")
        found = exported or (saved if isinstance(saved, Key) else None)
        return found if found and auth != "login" else refuse(self.no_credential(wants_key))

    @property
    def configured_source(self) -> str:
        return "`base_url`" if self.settings.base_url else "`provider`"

    @property
    def key_variable(self) -> str:
        """The variable to name in advice."""
        return self.settings.key_env or self.key_variables[-1]

    def configured_key(self) -> Key | None:
        """Return the key in the agent's `key_env`, if it has one. Raises NotReady if that variable is not set."""
        return (self.exported_key() or refuse(self.no_credential(True))) if self.settings.key_env else None

    def exported_key(self) -> Key | None:
        for name in (self.settings.key_env,) if self.settings.key_env else self.key_variables:
            if value := self.environ.get(name, "").strip():
                return Key(value, name)
        return None

    def describe(self, account: Account) -> str:
        """Say who pays, where requests go, and which setting said so."""
        provider, credential = account.provider, account.credential
        if isinstance(credential, Login):
            pays = f"your {self.subscription} (login)"
        else:
            pays = f"your {self._payer(provider)}, by the token ({credential.description})"
        if provider.source:
            return f"{pays}; requests go to {host(provider.root)}, as {provider.source} says"
        return f"{pays}; requests go to {urlsplit(provider.root).hostname}" if provider.root else pays

    def _payer(self, provider: Provider) -> str:
        if isinstance(provider, Vertex) and provider.project:
            return f"{provider.title} project {provider.project}"
        if provider.is_cloud:
            return f"{provider.title} account"
        at_vendor = not provider.root or (self.api and provider.root == self.api.url)
        return f"{self.company} API account" if at_vendor else f"account at {host(provider.root)}"

    def refresh_request(self, login: Login, program: Path) -> tuple[str, dict[str, str]] | None:
        """Return the address and the OAuth form that renew a login, or None if this version's can't be renewed."""
        return None

    def login_warnings(self, login: Login) -> list[str]:
        if login.expires_at and (left := login.expires_at - time.time()) < _A_NIGHT:
            expires = f"Your {self.title} login expires in {duration(left)}, and a run that is still going then pauses."
            return [f"{expires} {self._how_to_renew()}"]
        return []

    def how_to_fix(self, credential: Credential) -> str:
        return f"{self.how_to_log_in()} {self.how_to_use_a_key()}" if isinstance(credential, Login) else credential.fix

    def how_to_log_in(self, verb: str = "Log in again") -> str:
        return f"{verb} with `{f'{self.command} {self.log_in}'.strip()}`."

    def how_to_use_a_key(self) -> str:
        setting = f"set `auth: key` for this agent in {paths.config_file()}"
        if key := self.exported_key():
            return f"To pay by the token with the key in {key.source}, {setting}."
        return f"To pay by the token, export {self.key_variable} and {setting}."

    def _how_to_renew(self) -> str:
        renewed = f"An expired login is renewed when you next use `{self.command}` yourself."
        return " ".join(filter(None, (renewed, self.lasting_login, self.how_to_use_a_key())))

    def no_credential(self, wants_key: bool) -> str:
        if wants_key:
            return f"{self.title} is set to use a key, but {self.key_variable} is not set. Export it."
        if self.settings.auth == "login":
            log_in = self.how_to_log_in("Log in")
            return f"{self.title} is to use a login, but you are not logged in. {log_in} {self.how_to_use_a_key()}"
        return f"{self.title} has no login and no key. Export {self.key_variable}. {self.how_to_log_in('Or log in')}"


def refuse(message: str) -> NoReturn:
    raise NotReady(Failure(kind="auth", message=message))


def unenforced(file: Path | None, what: str) -> str:
    """Word the note for `doctor` on the parts of a policy that don't reach the steps."""
    return f"Your organisation's policy in {file} has {what}, which agentteam doesn't pass on to its steps."


def load_login(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}


@contextlib.contextmanager
def reading_login(place: Path | str) -> Iterator[None]:
    """Turn any error in reading a login into UnreadableLogin, whose text can't quote a token."""
    try:
        yield
    except (OSError, CannotFollow, *MISSHAPEN):
        raise UnreadableLogin(place) from None


def host(url: str) -> str:
    """Return an address's host and port, as the sandbox's allow-list spells them."""
    parts = urlsplit(url)
    name = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname
    return f"{name}:{parts.port or (443 if parts.scheme == 'https' else 80)}"
