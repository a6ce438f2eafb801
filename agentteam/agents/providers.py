"""Who serves a CLI's requests: the model's vendor, a company's gateway, or one of three clouds.

A provider tells the gateway where a request goes, how it is authorised, how the reply is framed, what the model costs
there, and what an error means. It knows nothing of any CLI.
"""

import base64
import contextlib
import importlib.util
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar
from urllib.parse import unquote, urlencode

from agentteam.agents import failures
from agentteam.agents.cli_settings import CannotFollow, Layers
from agentteam.agents.credentials import Helper, Key
from agentteam.agents.events import MISSHAPEN, loads
from agentteam.agents.failures import Cause
from agentteam.agents.prices import Listing, PriceList

_SECRET_HEADER = re.compile("auth|key|token|secret|pass|cookie|credential|signature", re.IGNORECASE)
_OTHER_MODEL = "Name a model that your account has there, as AGENT/MODEL or as the agent's `model`."


class MissingExtra(Exception):
    """A cloud's library is not installed. The message follows the CLI's name in a sentence."""


@dataclass(frozen=True)
class Target:
    """Where one request goes."""

    url: str
    path: str  # the same request's path in the vendor's own API; empty for a free look-up that has no body
    model: str = ""  # set if the address names the model, and the body doesn't


@dataclass(frozen=True, repr=False, kw_only=True)
class Provider:
    """The vendor's own API, or a server that speaks it. The subclasses are the clouds."""

    title: ClassVar[str] = ""  # only a cloud has one
    errors: ClassVar[tuple[tuple[str, Cause], ...]] = ()  # patterns for "STATUS CODE MESSAGE"; the first match decides

    url: str = ""  # if empty, the provider's usual address
    source: str = ""  # the setting that chose this provider
    key_header: str = "authorization"
    headers: Mapping[str, str] = field(default_factory=dict)  # the user's own, for every request
    header_helper: Helper | None = None  # prints more of those
    query: Mapping[str, str] = field(default_factory=dict)
    environ: Mapping[str, str] = field(default_factory=dict)  # the CLI's variables, for its proxy and certificates
    client_certificate: tuple[str, ...] = ()  # the certificate's file, the key's file and the key's password

    @property
    def is_cloud(self) -> bool:
        return bool(self.title)

    @property
    def needs_gateway(self) -> bool:
        return bool(self.is_cloud or self.header_helper or self.client_certificate)

    @property
    def root(self) -> str:
        return self.url

    def locate(self, method: str, path: str) -> Target | None:
        """Map a path that the CLI has asked for to its target. None if this provider has no such route."""
        if method != "POST":
            return None
        query = ("&" if "?" in path else "?") + urlencode(self.query) if self.query else ""
        return Target(self.root + path + query, path)

    def authorise(self, credential: Key | Helper, url: str, body: bytes | None) -> dict[str, str]:
        """Return the headers that authorise one request. It may run a helper, and raises HelperFailed."""
        token = credential.fetch().get("Token")
        if not isinstance(token, str):
            assert isinstance(credential, Helper)
            raise credential.failure("it printed no key")
        names = (credential.headers or (self.key_header,)) if token else ()
        return {name: f"Bearer {token}" if name == "authorization" else token for name in names} | self._own_headers()

    def decoder(self, content_type: str, on_error: Callable[[Cause, str], None]) -> Callable[[bytes], bytes]:
        """Return a function that turns the pieces of a reply into what the vendor's own API would have sent.

        It calls `on_error` with the explanation of an error that comes in the provider's own framing.
        """
        return lambda data: data

    def prices(self, prices: PriceList, url: str = "") -> PriceList:
        """Return the price list that applies to a request to `url`."""
        return prices

    def explain(self, status: int, headers: Mapping[str, str], body: bytes) -> tuple[Cause, str]:
        """Return the cause of an error in one of the clouds' formats, and the error as one line."""
        code, message = headers.get("x-amzn-errortype", "").partition(":")[0], body.decode(errors="replace")
        with contextlib.suppress(*MISSHAPEN):
            record = loads(body)
            record = record[0] if isinstance(record, list) else record
            error = record["error"] if isinstance(record.get("error"), dict) else record
            names = (error.get(name) for name in ("__type", "status", "code", "type"))
            code = code or next((name.rpartition("#")[2] for name in names if isinstance(name, str)), "")
            message = error.get("message") or error["Message"]
        line = " ".join(f"{status} {code} {message}"[:4000].split())
        known = next((cause for pattern, cause in self.errors if re.search(pattern, line)), None)
        return known or failures.classify(line, status) or Cause("crash"), line

    def _own_headers(self) -> dict[str, str]:
        headers = {**self.headers, **(self.header_helper.fetch() if self.header_helper else {})}
        return {name.lower(): str(value) for name, value in headers.items()}


@dataclass(frozen=True, repr=False, kw_only=True)
class Bedrock(Provider):
    title = "Amazon Bedrock"
    errors = (
        (r"(?i)^\d+ \S* ?too many .*per day", Cause("quota")),
        (r"ServiceQuotaExceededException", Cause("quota", "Ask for a higher quota in AWS's Service Quotas.")),
        (r"ThrottlingException|ModelNotReadyException|Model(Stream)?ErrorException", Cause("overload")),
        (r"use case details", Cause("model", "Submit that form in the Bedrock console, once for the AWS account.")),
        (
            r"INVALID_PAYMENT_INSTRUMENT|Marketplace subscription|^400 .*Operation not allowed",
            Cause("auth", "This AWS account can't use the model yet. Check its billing and Marketplace subscription."),
        ),
        (
            r"ResourceNotFoundException|have access to the model|not available for this account"
            r"|^400 .*(model identifier|on-demand throughput)",
            Cause("model", _OTHER_MODEL),
        ),
        (r"unsupported countries", Cause("auth", "The model is not served in your country.")),
        (
            r"not authorized to perform",  # Mantle reports this with status 401, and under another code
            Cause("auth", "Ask your AWS administrator to allow that action, for this model and region."),
        ),
        (r"^40[13] |ExpiredTokenException|IncompleteSignature", Cause("auth")),
    )

    region: str
    maker: str  # of the CLI's models, as Bedrock's model ids spell it: anthropic or openai
    mantle: bool = False  # Bedrock's newer endpoint, which speaks the vendors' own APIs

    @property
    def root(self) -> str:
        api = "/openai/v1" if self.maker == "openai" else "/anthropic" if self.mantle else ""
        host = "bedrock-mantle.{}.api.aws" if self.mantle else "bedrock-runtime.{}.amazonaws.com"
        return self.url or f"https://{host.format(self.region)}{api}"

    def locate(self, method: str, path: str) -> Target | None:
        if self.mantle or self.maker != "anthropic":
            return super().locate(method, path)
        # The CLI reads the account's inference profiles to learn which id its model has in this region.
        if method == "GET" and re.fullmatch(r"/inference-profiles(/\w[\w.%:-]*|\?[\w=&%.-]*)?", path):
            return Target((self.url or f"https://bedrock.{self.region}.amazonaws.com") + path, "")
        found = re.fullmatch(r"/model/(\w[\w.%:-]*)/(invoke|invoke-with-response-stream|count-tokens)", path)
        if method != "POST" or not found:
            return None
        direct = "/v1/messages/count_tokens" if found[2] == "count-tokens" else "/v1/messages"
        return Target(self.root + path, direct, unquote(found[1]))

    def authorise(self, credential: Key | Helper, url: str, body: bytes | None) -> dict[str, str]:
        keys = credential.fetch()
        if not (keys.get("AccessKeyId") and keys.get("SecretAccessKey")):
            return super().authorise(credential, url, body)
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        # AWS wants the content type and its own headers signed, such as those that name a guardrail.
        headers = self._own_headers() | {"content-type": "application/json"}
        signed = {name: value for name, value in headers.items() if name.startswith(("x-amz", "content-type"))}
        request = AWSRequest("GET" if body is None else "POST", url, signed, body)
        signing = Credentials(keys["AccessKeyId"], keys["SecretAccessKey"], keys.get("SessionToken"))
        SigV4Auth(signing, "bedrock-mantle" if self.mantle else "bedrock", self.region).add_auth(request)
        return headers | {name.lower(): value for name, value in request.headers.items()}

    def decoder(self, content_type: str, on_error: Callable[[Cause, str], None]) -> Callable[[bytes], bytes]:
        if "amazon.eventstream" not in content_type:
            return super().decoder(content_type, on_error)
        from botocore.eventstream import EventStreamBuffer, ParserError

        frames, damaged = EventStreamBuffer(), False

        def event(headers: Mapping[str, str], payload: bytes) -> bytes:
            if headers.get(":message-type") == "event":
                return base64.b64decode(loads(payload).get("bytes", "")).replace(b"\n", b" ")
            name = headers.get(":exception-type", "")  # in a stream, its first letter is in lower case
            status = 400 if name == "validationException" else 500
            on_error(*self.explain(status, {"x-amzn-errortype": name[:1].upper() + name[1:]}, payload))
            return b'{"type": "error"}'

        def decode(data: bytes) -> bytes:
            nonlocal damaged
            events = []
            try:
                if not damaged:
                    frames.add_data(data)
                    for frame in frames:
                        events.append(b"data:%b\n" % event(frame.headers, frame.payload))
            except (ParserError, *MISSHAPEN):  # the rest passes unread, so the request's cost is estimated
                damaged = True
            return b"".join(events)

        return decode

    def prices(self, prices: PriceList, url: str = "") -> PriceList:
        def listing(model: str) -> Listing | None:
            name = re.sub("^(?=claude-)", "anthropic.", model.rpartition("/")[2])  # an ARN may end in the model's id
            # Another maker's model answers in a format that the gateway can't meter.
            return Listing(name, "aws") if f"{self.maker}." in name else None

        return replace(prices, listing=listing)


@dataclass(frozen=True, repr=False, kw_only=True)
class Vertex(Provider):
    title = "Vertex AI"
    errors = (
        (r"RESOURCE_EXHAUSTED .*per.?day", Cause("quota")),
        (r"RESOURCE_EXHAUSTED", Cause("overload", "If this persists, check the project's quota in this region.")),
        (r"Organization Policy", Cause("model", "Ask your administrator to allow it, or name another `model`.")),
        (r"not allowed to use Publisher Model", Cause("model", "Enable the model in the project's Model Garden.")),
        (r"NOT_FOUND|FAILED_PRECONDITION", Cause("model", f"Check the `region`. {_OTHER_MODEL}")),
        (
            r"PERMISSION_DENIED",
            Cause("auth", "The project needs billing and the Vertex AI API, and you need its Vertex AI User role."),
        ),
        (r"UNAUTHENTICATED", Cause("auth")),
    )

    region: str
    maker: str  # anthropic or google
    project: str = ""  # empty for an API key, which belongs to one project
    other_regions: tuple[str, ...] = ()  # those that the user has chosen for single models

    @property
    def root(self) -> str:
        return self._root(self.region)

    def _root(self, region: str) -> str:
        host = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}.get(region)
        version = "/v1" if self.maker == "anthropic" else ""  # Google's own clients put it in each path
        return self.url or f"https://{host or f'{region}-aiplatform'}.googleapis.com{version}"

    def locate(self, method: str, path: str) -> Target | None:
        if method != "POST":
            return None
        if self.maker == "google":
            # The CLI has only a placeholder key, and so leaves out the project.
            found = re.fullmatch(r"(/v1(?:beta1)?)/publishers/google(/models/.*)", path)
            place = f"/projects/{self.project}/locations/{self.region}" if self.project else ""
            return found and Target(f"{self.root}{found[1]}{place}/publishers/google{found[2]}", f"/v1beta{found[2]}")
        place = f"/projects/{re.escape(self.project)}/locations/([\\w-]+)"
        found = re.fullmatch(place + r"/publishers/anthropic/models/(\w[\w.@-]*):(?:streamR|r)awPredict", path)
        if not found or found[1] not in (self.region, *self.other_regions):
            return None
        if found[2] == "count-tokens":
            return Target(self._root(found[1]) + path, "/v1/messages/count_tokens")
        return Target(self._root(found[1]) + path, "/v1/messages", found[2])

    def authorise(self, credential: Key | Helper, url: str, body: bytes | None) -> dict[str, str]:
        quota_project = credential.fetch().get("QuotaProject")
        billed = {"x-goog-user-project": quota_project} if quota_project else {}
        return billed | super().authorise(credential, url, body)

    def prices(self, prices: PriceList, url: str = "") -> PriceList:
        def listing(model: str) -> Listing:
            # From Claude 4.5 on, every endpoint but the global one costs a tenth more. The table has the global price.
            is_newer = model.startswith("claude-") and not re.match(r"claude-(3|\w+-4(-[01])?(@|$))", model)
            is_global = "/locations/global/" in url if url else self.region == "global"
            return Listing(model, "google", 1.1 if is_newer and not is_global else 1)

        return replace(prices, listing=listing)


@dataclass(frozen=True, repr=False, kw_only=True)
class Azure(Provider):
    """Microsoft Foundry and Azure OpenAI. Both speak the vendor's own API, with a deployment's name as the model."""

    title = "Microsoft Azure"
    errors = (
        (
            r"DeploymentNotFound|OperationNotSupported|(unknown|unavailable)_model|^404 ",
            Cause("model", "Check the resource's address, and name one of your deployments as `model`."),
        ),
        (r"(?i)insufficient_?quota|^403 .*out of call volume quota", Cause("quota")),
        (r"^429 .*(per 86400s|after \d{5} seconds)", Cause("quota")),  # a limit for the day
        (r"^429 ", Cause("overload")),
        (r"content_filter|ResponsibleAIPolicyViolation", Cause("refused")),
        (r"Tenant provided in token", Cause("auth", "Sign in to the resource's tenant with `az login --tenant ID`.")),
        (r"AuthenticationTypeDisabled", Cause("auth", "Remove the key, and sign in with Microsoft Entra instead.")),
        (
            r"PermissionDenied|^403 ",
            Cause("auth", "Check your role on the resource, such as Cognitive Services User, and its network rules."),
        ),
        (r"^401 ", Cause("auth")),
    )

    def prices(self, prices: PriceList, url: str = "") -> PriceList:
        return replace(prices, listing=lambda model: Listing(model, "azure"))


def secrets_in(headers: Mapping[str, str]) -> list[str]:
    """Return the values of the headers whose names suggest a credential, so that they can be masked."""
    return [value.removeprefix("Bearer ") for name, value in headers.items() if value and _SECRET_HEADER.search(name)]


def checked_name(name: str, what: str) -> str:
    """Check the name of a region, a resource or a project, which becomes part of an address."""
    if not re.fullmatch(r"\w[\w.:-]*" if what == "project" else r"[a-z0-9-]+", name):
        raise CannotFollow(f"is set to use a cloud, but has no valid {what} for it")
    return name


def require(module: str, extra: str) -> None:
    """Raise MissingExtra unless the module is installed, without importing it."""
    with contextlib.suppress(ModuleNotFoundError):  # raised if the module's parent package is missing
        if importlib.util.find_spec(module):
            return
    raise MissingExtra(
        f"is set to use a cloud that needs {module}. In agentteam's clone, run `pip install '.[{extra}]'`"
    )


def aws_region(variables: Layers, profile: str) -> str:
    """Look for the region as AWS's SDKs do: in the variables, and then in the profile."""
    if region := variables.first("AWS_REGION", "AWS_DEFAULT_REGION"):
        return region
    require("botocore", "aws")
    from botocore import configloader, exceptions

    file = variables.text("AWS_CONFIG_FILE") or f"{variables.text('HOME')}/.aws/config"
    with contextlib.suppress(exceptions.BotoCoreError, KeyError):
        profiles = configloader.load_config(file)["profiles"]
        return str(profiles[profile or variables.text("AWS_PROFILE") or "default"]["region"])
    return ""


def aws_sign_in(variables: Layers, profile: str, renewal: str = "") -> Helper:
    """Use AWS's credential chain. A `profile` comes before keys in the variables."""
    require("botocore", "aws")
    if not profile and variables.text("AWS_SECRET_ACCESS_KEY"):
        return _sign_in(("aws",), variables, "AWS_SECRET_ACCESS_KEY", "Export valid AWS keys.")
    profile = profile or variables.text("AWS_PROFILE")
    source = f"the AWS profile '{profile}'" if profile else "AWS's default credential chain"
    renewal = renewal or "aws sso login" + (f" --profile {profile}" if profile else "")
    return _sign_in(("aws", profile), variables, source, f"Sign in with `{renewal}`, or renew the profile's keys.")


def google_sign_in(variables: Layers, renewal: str = "") -> Helper:
    fix = f"Sign in with `{renewal or 'gcloud auth application-default login'}`."
    if variables.text(name := "GOOGLE_APPLICATION_CREDENTIALS"):
        return _sign_in(("google",), variables, variables.source(name), f"Check the file that {name} names.")
    return _sign_in(("google",), variables, "Google's default credential chain", fix)


def azure_sign_in(variables: Layers) -> Helper:
    require("azure.identity", "azure")
    return _sign_in(("azure",), variables, "your Microsoft Entra sign-in", "Sign in with `az login`.")


def _sign_in(arguments: tuple[str, ...], variables: Layers, source: str, fix: str) -> Helper:
    script = str(Path(__file__).with_name("cloud_sign_in.py"))
    # With -P, no module beside the script can take the place of a library.
    return variables.helper((sys.executable, "-P", script, *arguments), source, fix)


# What the clouds' libraries read. An MCP host has to pass these on, or its runs would use another account.
CLOUD_VARIABLES = (
    *("AWS_PROFILE", "AWS_REGION", "AWS_DEFAULT_REGION", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"),
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_BEARER_TOKEN_BEDROCK"),
    *("AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CA_BUNDLE"),
    *("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_QUOTA_PROJECT", "CLOUDSDK_CONFIG"),
    *("AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET", "AZURE_FEDERATED_TOKEN_FILE", "AZURE_CONFIG_DIR"),
)
