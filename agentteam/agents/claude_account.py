"""The account that Claude Code runs on, by its variables, its settings and an administrator's managed settings."""

import contextlib
import hashlib
import json
import plistlib
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from agentteam.agents import cli_settings, credentials, providers
from agentteam.agents.accounts import (
    Account,
    AccountFinder,
    UnreadableLogin,
    load_login,
    reading_login,
    refuse,
    unenforced,
)
from agentteam.agents.base import Environ
from agentteam.agents.cli_settings import CannotFollow, Layers, parse_headers, parse_json, system_path, user_path
from agentteam.agents.credentials import BEARER, NO_KEY, Helper, Key, Login
from agentteam.agents.model_request import AnthropicRequest
from agentteam.agents.providers import Azure, Bedrock, Provider, Vertex

# The clouds in the CLI's order of precedence, as its variables spell them, each with the variable for its address.
_ROUTES = {
    "BEDROCK": "ANTHROPIC_BEDROCK_BASE_URL",
    "FOUNDRY": "ANTHROPIC_FOUNDRY_BASE_URL",
    "MANTLE": "ANTHROPIC_BEDROCK_MANTLE_BASE_URL",
    "VERTEX": "ANTHROPIC_VERTEX_BASE_URL",
}
_OTHER_ROUTES = ("ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD", "GATEWAY")
_BOTH_BEDROCKS = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_MANTLE")
_HEADERS = "ANTHROPIC_CUSTOM_HEADERS"
_CLIENT_CERTIFICATE = ("CLAUDE_CODE_CLIENT_CERT", "CLAUDE_CODE_CLIENT_KEY", "CLAUDE_CODE_CLIENT_KEY_PASSPHRASE")
# These name a provider's models, or keep the CLI to the features that the provider has.
_MODEL_VARIABLES = (
    r"ANTHROPIC_(DEFAULT_[A-Z]+_MODEL(_SUPPORTED_CAPABILITIES)?|SMALL_FAST_MODEL|BEDROCK_REGION_PREFIX|BETAS)"
    r"|CLAUDE_CODE_(DISABLE_(EXPERIMENTAL_BETAS|1M_CONTEXT|ADAPTIVE_THINKING)|MAX_(OUTPUT|CONTEXT)_TOKENS)"
    r"|DISABLE_PROMPT_CACHING\w*"
)
_FOLLOWED_SETTINGS = {
    *("$schema", "env", "model", "modelOverrides", "availableModels", "permissions"),
    *("apiKeyHelper", "customHeadersHelper", "awsCredentialExport", "awsAuthRefresh", "gcpAuthRefresh"),
}


class ClaudeAccounts(AccountFinder):
    company = "Anthropic"
    subscription = "Claude subscription"
    key_variables = ("ANTHROPIC_API_KEY",)
    other_variables = (
        *("CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_CONFIG_DIR", "ANTHROPIC_BASE_URL", "ANTHROPIC_AUTH_TOKEN"),
        *("ANTHROPIC_CUSTOM_HEADERS", "ANTHROPIC_MODEL", "ANTHROPIC_VERTEX_PROJECT_ID", "CLOUD_ML_REGION"),
        *(f"ANTHROPIC_FOUNDRY_{name}" for name in ("RESOURCE", "API_KEY", "AUTH_TOKEN")),
        *(f"ANTHROPIC_DEFAULT_{family}_MODEL" for family in ("OPUS", "SONNET", "HAIKU")),
        *(f"CLAUDE_CODE_{name}" for route in _ROUTES for name in (f"USE_{route}", f"SKIP_{route}_AUTH")),
        *(f"CLAUDE_CODE_USE_{route}" for route in _OTHER_ROUTES),
        *_ROUTES.values(),
        *_CLIENT_CERTIFICATE,
    )
    api = AnthropicRequest
    log_in = "auth login"
    login_url = AnthropicRequest.url
    lasting_login = "For long runs, export the token from `claude setup-token` as CLAUDE_CODE_OAUTH_TOKEN."

    def read_set_up(self) -> Account:
        own = Layers.read([self._file("settings.json")], parse_json)
        settings, general = self._managed() + own, Layers.read([self._general_file()], parse_json)
        variables = (settings + general).section("env") + Layers.of(self.environ)
        if not (self._route(variables) or variables.text("ANTHROPIC_BASE_URL")):  # so the account is at Anthropic
            settings = self._from_server() + settings
            variables = settings.section("env") + variables
        route = self._route(variables)
        lifetime = variables.text("CLAUDE_CODE_API_KEY_HELPER_TTL_MS")
        helper = _helper(settings, "apiKeyHelper", variables, int(lifetime) / 1000 if lifetime.isdecimal() else 300)
        token = variables.key("ANTHROPIC_AUTH_TOKEN", BEARER)
        account = Account()
        if route or variables.text("ANTHROPIC_BASE_URL"):
            account = self._models(settings, variables, route)
        if route:
            account = self._on_cloud(route, settings, variables, account, token or helper)
        else:
            account = self._direct(variables, account, token, helper)
        certificate = tuple(map(variables.text, _CLIENT_CERTIFICATE))
        provider = replace(
            account.provider,
            headers={**account.provider.headers, **parse_headers(variables.text(_HEADERS).splitlines())},
            header_helper=_helper(settings, "customHeadersHelper", variables),
            environ=variables.environ(),
            client_certificate=certificate if certificate[0] else (),
        )
        return replace(account, provider=provider)

    def _route(self, variables: Layers) -> str:
        """Return the cloud, as the CLI's variables spell it. It is empty for Anthropic's API or a company's gateway."""
        if chosen := self.settings.provider:
            mantle = chosen == "bedrock" and variables.is_on("CLAUDE_CODE_USE_MANTLE")
            return "MANTLE" if mantle else {"azure": "FOUNDRY"}.get(chosen, chosen.upper())
        for name in (f"CLAUDE_CODE_USE_{other}" for other in _OTHER_ROUTES):
            if variables.is_on(name):
                raise CannotFollow(f"is set to use a provider that agentteam lacks, by {variables.source(name)}")
        return next((each for each in _ROUTES if variables.is_on(f"CLAUDE_CODE_USE_{each}")), "")

    def _models(self, settings: Layers, variables: Layers, route: str) -> Account:
        """Follow the user's choice of models, since a provider of their own may have no others."""
        env = {name: value for name, value in variables.environ().items() if re.fullmatch(_MODEL_VARIABLES, name)}
        # ANTHROPIC_DEFAULT_OPUS_MODEL and its like say which model an alias stands for.
        pins = (re.fullmatch(r"ANTHROPIC_(?:DEFAULT_)?(\w+)_MODEL", name) for name in env if env[name])
        pinned = {found[1].lower(): env[found[0]] for found in pins if found}
        model = self.settings.model or variables.text("ANTHROPIC_MODEL") or settings.text("model")
        if model in ("", "default"):
            model = "sonnet" if "opus" not in pinned and ("sonnet" in pinned or route == "FOUNDRY") else "opus"
        alias, bracket, variant = model.partition("[")  # as in opus[1m]
        if alias in pinned:
            model = pinned[alias] + ("" if "[" in pinned[alias] else bracket + variant)
        overrides = settings.section("modelOverrides").environ()
        passed_on = {"modelOverrides": overrides} if overrides else {}
        return Account(model=model, model_names=pinned | overrides, env=env, settings=passed_on)

    def _direct(self, variables: Layers, account: Account, token: Key | None, helper: Helper | None) -> Account:
        url, key = variables.url("ANTHROPIC_BASE_URL"), variables.key("ANTHROPIC_API_KEY")
        provider = Provider(url=url, source=variables.source("ANTHROPIC_BASE_URL") if url else "")
        # The CLI sends a helper's output as a bearer token, and also as the key unless a variable holds one.
        if helper and not token and (url or not key):
            provider = replace(provider, headers={"x-api-key": key.value} if key and not self.settings.key_env else {})
            helper = replace(helper, headers=(*BEARER, "x-api-key"))
            return replace(account, provider=provider, credential=helper, key_only=True)
        for name in ("ANTHROPIC_PROFILE", "ANTHROPIC_FEDERATION_RULE_ID"):
            if variables.text(name) and not (token or key or self.settings.key_env):
                raise CannotFollow(f"signs in as {variables.source(name)} says")
        if url and not key and variables.file("ANTHROPIC_API_KEY"):
            # The settings blank the variable, to keep an exported key from that address. So send an empty one.
            key = Key("", variables.source("ANTHROPIC_API_KEY"))
        credential = token or key or NO_KEY
        return replace(
            account, provider=provider, credential=credential, key_only=bool(helper or (url and credential.value))
        )

    def _on_cloud(
        self, route: str, settings: Layers, variables: Layers, account: Account, token: Key | Helper | None
    ) -> Account:
        if route in ("BEDROCK", "MANTLE") and all(map(variables.is_on, _BOTH_BEDROCKS)):
            route = "MANTLE" if account.model.startswith("anthropic.") else "BEDROCK"
        use, skip = f"CLAUDE_CODE_USE_{route}", f"CLAUDE_CODE_SKIP_{route}_AUTH"
        url = self.settings.base_url or variables.url(_ROUTES[route])
        source = self.configured_source if self.settings.provider else variables.source(use)
        configured = self.configured_key()
        for_gateway = (token or NO_KEY) if variables.is_on(skip) else None  # a company's gateway signs in for the user
        credential: Key | Helper
        provider: Provider
        if route == "FOUNDRY":
            key = variables.key("ANTHROPIC_FOUNDRY_AUTH_TOKEN", BEARER) or variables.key("ANTHROPIC_FOUNDRY_API_KEY")
            resource = variables.text("ANTHROPIC_FOUNDRY_RESOURCE").lower()
            url = url or f"https://{providers.checked_name(resource, 'resource')}.services.ai.azure.com/anthropic"
            credential = configured or key or for_gateway or providers.azure_sign_in(variables)
            provider, env = Azure(url=url, source=source, key_header="x-api-key"), {}
        elif route == "VERTEX":
            credential = (
                configured or for_gateway or providers.google_sign_in(variables, settings.text("gcpAuthRefresh"))
            )
            names = ("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT", "GCLOUD_PROJECT")
            project = self.settings.project or variables.first(*names) or credential.fetch().get("Project") or ""
            region = self.settings.region or variables.text("CLOUD_ML_REGION") or "us-east5"
            by_model = {name: value for name, value in variables.environ().items() if name.startswith("VERTEX_REGION_")}
            by_model = {} if self.settings.region else by_model
            provider = Vertex(
                url=url,
                source=source,
                maker="anthropic",
                project=providers.checked_name(project, "project"),
                region=providers.checked_name(region, "region"),
                other_regions=tuple(providers.checked_name(each, "region") for each in by_model.values() if each),
            )
            env = by_model | {"ANTHROPIC_VERTEX_PROJECT_ID": project, "CLOUD_ML_REGION": region}
        else:
            providers.require("botocore", "aws")
            profile = variables.text("AWS_PROFILE")
            region = self.settings.region or providers.aws_region(variables, profile) or "us-east-1"
            region = providers.checked_name(region, "region")
            credential = (
                configured
                or variables.key("AWS_BEARER_TOKEN_BEDROCK")
                or for_gateway
                or _helper(settings, "awsCredentialExport", variables)
                or providers.aws_sign_in(variables, profile, settings.text("awsAuthRefresh"))
            )
            provider = Bedrock(url=url, source=source, maker="anthropic", region=region, mantle=route == "MANTLE")
            env = {"AWS_REGION": region}
        # In the sandbox the CLI shapes its requests for this cloud, and leaves signing in to agentteam's gateway.
        env = {**account.env, **env, use: "1", skip: "1"}
        return replace(account, provider=provider, credential=credential, env=env)

    def apply_policy(self, account: Account) -> Account:
        """Pass on the rules that deny tools or files, and keep to the allowed models. Name the rest for `doctor`."""
        at_anthropic = not (account.provider.url or account.provider.is_cloud)
        policy = self._from_server() + self._managed() if at_anthropic else self._managed()
        rules: dict[str, list[str]] = {}
        for file, permissions in policy.section("permissions").layers:
            with cli_settings.reading(file):
                for kind in permissions.keys() & {"deny", "ask"}:  # nobody can be asked, so those are denied too
                    rules[kind] = [*rules.get(kind, ()), *map(str, permissions[kind])]
        model, allowed = account.model, policy.value("availableModels")
        if allowed and isinstance(allowed, list):
            # The list may have an alias, such as opus, where the account has its provider's name for that model.
            known_as = " ".join([model, *(name for name, own in account.model_names.items() if own in model)])
            if not any(str(name) in known_as for name in allowed):
                if self.settings.model:
                    refuse(f"{policy.source('availableModels')} doesn't allow {model}. Name one of its models.")
                model = str(allowed[0])
        notes = tuple(
            unenforced(file, ", ".join(rest))
            for file, each in policy.layers
            if (rest := sorted(each.keys() - _FOLLOWED_SETTINGS))
        )
        if at_anthropic and (limits := self._file("policy-limits.json")) and limits.exists():
            notes += (unenforced(limits, "limits on the CLI's features"),)
        settings = {**account.settings, "permissions": rules} if rules else account.settings
        return replace(account, model=model, settings=settings, notes=notes)

    def saved_credential(self) -> Login | Key | None:
        if token := self.environ.get("CLAUDE_CODE_OAUTH_TOKEN", "").strip():
            return Login(token)
        if not (file := self._file(".credentials.json")):
            return None
        kept = _keychain(self.environ, "Claude Code-credentials")
        with reading_login("the Keychain" if kept else file):
            if (login := (json.loads(kept) if kept else load_login(file)).get("claudeAiOauth")) is not None:
                expires_at = login["expiresAt"] / 1000 if login.get("expiresAt") else None
                return Login(credentials.token(login["accessToken"]), expires_at=expires_at)
        # Logging in with a Console account saves an API key.
        if kept := _keychain(self.environ, "Claude Code"):
            return Key(kept, "the Keychain")
        with reading_login(str(self._general_file())):
            return Layers.read([self._general_file()], parse_json).key("primaryApiKey")

    def _file(self, name: str) -> Path | None:
        return user_path(self.environ, "CLAUDE_CONFIG_DIR", ".claude", name)

    def _general_file(self) -> Path | None:
        return user_path(self.environ, "CLAUDE_CONFIG_DIR", "", ".claude.json")

    def _managed(self) -> Layers:
        """Read the settings that an administrator has put on this machine."""
        place = "/Library/Application Support/ClaudeCode" if sys.platform == "darwin" else "/etc/claude-code"
        if not (folder := system_path(self.environ, place)):
            return Layers()
        files = [*sorted(folder.glob("managed-settings.d/[!.]*.json"), reverse=True), folder / "managed-settings.json"]
        profiles = (
            system_path(self.environ, f"/Library/Managed Preferences/{user}/com.anthropic.claudecode.plist")
            for user in (self.environ.get("USER", ""), "")
        )
        return Layers.read(dict.fromkeys(profiles), plistlib.loads) + Layers.read(files, parse_json)

    def _from_server(self) -> Layers:
        """Read the CLI's copy of the settings that an organisation keeps at Anthropic. No other provider has any."""
        return Layers.read([self._file("remote-settings.json")], parse_json)


def sandbox_variables(account: Account) -> dict[str, str]:
    """Return the variables that put the CLI in a sandbox on this account."""
    env, provider, credential = dict(account.env), account.provider, account.credential
    secret = credential.token if isinstance(credential, Login) else credential.fetch()["Token"]
    if route := next((each for each in _ROUTES if f"CLAUDE_CODE_USE_{each}" in env), None):
        # The placeholder is in the address too, because the CLI sends no token when it lists Bedrock's models.
        return env | {_ROUTES[route]: f"{provider.url}/{secret}", "ANTHROPIC_AUTH_TOKEN": secret}
    if isinstance(credential, Login):
        env["CLAUDE_CODE_OAUTH_TOKEN"] = secret
    else:
        env["ANTHROPIC_AUTH_TOKEN" if credential.headers == BEARER else "ANTHROPIC_API_KEY"] = secret
    if provider.url != AnthropicRequest.url:
        env["ANTHROPIC_BASE_URL"] = AnthropicRequest.root(provider.url)
    if provider.headers:
        env[_HEADERS] = "\n".join(f"{name}: {value}" for name, value in provider.headers.items())
    return env


def _helper(settings: Layers, name: str, variables: Layers, lifetime: float = 300) -> Helper | None:
    command = settings.text(name)
    return variables.helper(("/bin/sh", "-c", command), settings.source(name), lifetime=lifetime) if command else None


def _keychain(environ: Environ, service: str) -> str | None:
    security = shutil.which("security", path=environ.get("PATH", "")) if sys.platform == "darwin" else None
    if not security:
        return None
    if folder := environ.get("CLAUDE_CONFIG_DIR"):
        service += "-" + hashlib.sha256(folder.encode()).hexdigest()[:8]
    with reading_login("the Keychain"), contextlib.suppress(subprocess.TimeoutExpired):
        answer = subprocess.run(
            [security, "find-generic-password", "-w", "-s", service],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
        if answer.returncode in (0, 44):  # 44 means that there is no such item
            return answer.stdout.strip() or None
    raise UnreadableLogin("the Keychain, which is locked or refused access,")
