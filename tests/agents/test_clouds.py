"""The real CLIs on each cloud and on a company's gateway, set up only as their users would set them up."""

import asyncio
import importlib.util
import json
import os
import ssl
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import pytest

from agentteam import config
from agentteam.agents import image_model
from agentteam.agents.base import NotReady
from agentteam.agents.prices import PriceList
from agentteam.agents.providers import Azure, Bedrock, Vertex
from agentteam.agents.settings import ImageTool
from agentteam.cli import diagnostics
from agentteam.config import AgentConfig
from agentteam.core import paths
from agentteam.rehearsal import Response, Script
from tests.support import clouds, vendor_proxy
from tests.support.clis import KEYS, attempt, sandbox
from tests.support.clouds import aws_error, azure_error, google_error
from tests.support.counting import COUNT, FLOW, counting
from tests.support.project import steps, text_of
from tests.support.tools import require

CLAUDE, CODEX, GEMINI = ".claude/settings.json", ".codex/config.toml", ".gemini/settings.json"
MANAGED = "system/etc/claude-code/managed-settings.json"
AWS = {
    ".aws/config": "[profile work]\nregion = us-west-2\n",
    ".aws/credentials": f"[work]\naws_access_key_id = {clouds.AWS_ID}\naws_secret_access_key = {clouds.AWS_SECRET}\n"
    f"aws_session_token = {clouds.AWS_SESSION}\n",
}
GOOGLE = {
    ".config/gcloud/application_default_credentials.json": {
        "type": "authorized_user",
        "client_id": "gcloud",
        "client_secret": clouds.CLIENT_SECRET,
        "refresh_token": clouds.REFRESH_TOKEN,
        "quota_project_id": "acme",
    }
}
ENTRA = {"AZURE_TENANT_ID": "acme", "AZURE_CLIENT_ID": "me", "AZURE_CLIENT_SECRET": clouds.CLIENT_SECRET}
ON_VERTEX = {"CLAUDE_CODE_USE_VERTEX": "1", "ANTHROPIC_VERTEX_PROJECT_ID": "acme", "CLOUD_ML_REGION": "europe-west1"}
ON_FOUNDRY = {"CLAUDE_CODE_USE_FOUNDRY": "1", "ANTHROPIC_FOUNDRY_RESOURCE": "acme"}
ON_AZURE = f"""
model = "gpt-6.3-astra"
model_provider = "azure"
[model_providers.azure]
name = "Azure OpenAI"
base_url = "https://{clouds.AZURE}/openai/v1"
env_key = "AZURE_OPENAI_API_KEY"
query_params = {{api-version = "preview"}}
"""
ON_OWN_PROVIDER = f"""
model_provider = "acme"
[model_providers.acme]
name = "Acme"
base_url = "https://{clouds.COMPANY}/v1"
http_headers = {{X-Team = "blue"}}
auth = {{command = "cat", args = ["KEY_FILE"]}}
"""
# The brackets keep a pattern from finding itself. Only names are listed, because what is stored has keys masked.
SEARCH = f"""for sought in 'made-up-secre[t]' 'agentteam-placeholde[r]-'; do
  echo "found: $(grep -rlas "$sought" . "$HOME" "$TMPDIR" USER_HOME /proc/*/environ /proc/*/cmdline | xargs)"
done > {COUNT}"""


class Route(NamedTuple):
    kind: str
    files: dict
    variables: dict
    host: str
    sent: str  # a part of each request's target and headers
    usd: float  # the mock's 600 fresh, 400 cached and 50 output tokens, at the provider's list price


OPUS, ASTRA, PRO, REGIONAL = 0.00348, 0.00696, 0.00188, 1.1
ROUTES = {
    "claude on Bedrock": Route(
        "claude",
        AWS | {CLAUDE: {"env": {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_PROFILE": "work"}}},
        {"ANTHROPIC_CUSTOM_HEADERS": "X-Amzn-Bedrock-GuardrailIdentifier: g1", "AWS_DEFAULT_PROFILE": ""},
        clouds.BEDROCK,
        "/model/us.anthropic.claude-opus-5-6/invoke-with-response-stream",
        OPUS * REGIONAL,
    ),
    "claude on Mantle": Route(
        "claude", AWS, {"CLAUDE_CODE_USE_MANTLE": "1", "AWS_PROFILE": "work"}, clouds.MANTLE, "AWS4-", OPUS * REGIONAL
    ),
    "claude on Vertex": Route(
        "claude", GOOGLE, ON_VERTEX, clouds.VERTEX, "'x-goog-user-project': 'acme'", OPUS * REGIONAL
    ),
    "claude on Foundry": Route(
        "claude",
        {CLAUDE: {"env": ON_FOUNDRY | {"ANTHROPIC_DEFAULT_OPUS_MODEL": "claude-opus-5-6"}}},
        ENTRA,
        clouds.FOUNDRY,
        f"Bearer {clouds.SECRET}-token",
        OPUS,
    ),
    "claude on a gateway": Route(
        "claude",
        {
            MANAGED: {
                "apiKeyHelper": "cat KEY_FILE",
                "env": {"ANTHROPIC_BASE_URL": f"https://{clouds.COMPANY}", "ANTHROPIC_CUSTOM_HEADERS": "X-Team: blue"},
            },
            CLAUDE: {"env": {"ANTHROPIC_BASE_URL": "https://api.anthropic.com"}},
        },
        {"ANTHROPIC_API_KEY": ""},
        clouds.COMPANY,
        "'x-team': 'blue'",
        OPUS,
    ),
    "codex on Bedrock": Route(
        "codex",
        AWS | {CODEX: 'model_provider = "amazon-bedrock"\nmodel_providers.amazon-bedrock.aws.profile = "work"'},
        {},
        clouds.MANTLE,
        "AWS4-",
        ASTRA * REGIONAL,
    ),
    "codex on Azure": Route(
        "codex", {CODEX: ON_AZURE}, {"AZURE_OPENAI_API_KEY": clouds.KEY}, clouds.AZURE, "?api-version=preview", ASTRA
    ),
    "codex on a gateway": Route("codex", {CODEX: ON_OWN_PROVIDER}, {}, clouds.COMPANY, "'x-team': 'blue'", ASTRA),
    "gemini on Vertex": Route(
        "gemini",
        GOOGLE | {GEMINI: {"security": {"auth": {"selectedType": "vertex-ai"}}}},
        {"GOOGLE_CLOUD_PROJECT": "acme", "GOOGLE_CLOUD_LOCATION": "global"},
        clouds.GLOBAL_VERTEX,
        "/projects/acme/locations/global/",
        PRO,
    ),
}


@pytest.fixture
def cloud(project, monkeypatch):
    """The mock clouds. `cloud.use(route)` sets the user's CLI up for one, with the vendors' own keys exported too."""

    def use(name, files=None, **variables):
        route, key_file = ROUTES[name], Path.home() / "key"
        require(route.kind)
        for file, content in ({"key": clouds.KEY} | route.files | (files or {})).items():
            text = content if isinstance(content, str) else json.dumps(content)
            (Path.home() / file).parent.mkdir(parents=True, exist_ok=True)
            (Path.home() / file).write_text(text.replace("KEY_FILE", str(key_file)))
        for variable, value in (KEYS | proxy.environ | route.variables | variables).items():
            monkeypatch.setenv(variable, value)
        return route

    project.write("flow.yaml", FLOW)
    with clouds.serve(project.folder) as proxy:
        proxy.use = use
        yield proxy
    direct = set(vendor_proxy.HOSTS) - {"oauth2.googleapis.com"}
    assert not direct & {request.headers["host"] for request in proxy.seen}


def said(done):
    return " ".join(done.stderr.split())


def doctors_notes(name):
    loaded = config.load()
    return [finding.text for finding in diagnostics.paying(loaded.agents[name], loaded) if finding.verdict == "note"]


def preflight(kind, **keys):
    return AgentConfig(kind=kind, **keys).create().preflight(dict(os.environ))


@pytest.mark.parametrize("name", ROUTES)
def test_a_step_pauses_at_its_budget_finishes_at_the_exact_cost_and_sees_no_credential(project, cloud, name):
    route = cloud.use(name)
    require("bwrap")
    cloud.stand_in.script = Script(["true", SEARCH.replace("USER_HOME", str(Path.home()))], meet_contract=False)
    flags = ("--set", f"team={route.kind}", "--sandbox", "bubblewrap", "--budget", 0.001, "--json")
    paused = project.cli("run", "flow.yaml", *flags, code=4)
    assert f"requests go to {route.host}:443, as " in said(paused) and "warning: '" not in said(paused)
    assert "budget" in json.loads(paused.stdout)["reason"] and len(cloud.served) == 1

    done = project.json("resume", "--budget", 1)
    (step,) = steps(done)
    assert (len(cloud.served), step["tokens"]) == (3, {"input": 3000, "cached": 1200, "output": 150})
    assert (done["cost_usd"], done["estimated_cost_usd"]) == (pytest.approx(3 * route.usd), 0)
    assert not step["served_model"]
    for headers in (request.headers for request in cloud.served):
        assert headers["host"] == route.host and route.sent in str(headers)
        assert "placeholder" not in str(headers) and KEYS["ANTHROPIC_API_KEY"] not in str(headers)
    credentials, placeholder = text_of(step, COUNT).splitlines()
    assert credentials == "found: " and "/environ" in placeholder
    stored = [path for path in paths.data_folder().rglob("*") if path.is_file()]
    assert stored and not [path for path in stored if clouds.SECRET.encode() in path.read_bytes()]


def test_an_expired_token_is_renewed_and_a_lapsed_sign_in_pauses_the_run(project, cloud):
    def expire_the_token():
        cloud.tokens.clear()
        cloud.signed_out = len(cloud.served) == 2

    cloud.use("claude on Vertex")
    cloud.stand_in.script, cloud.before_reply = counting(2), expire_the_token
    project.cli("run", "flow.yaml", "--set", "team=claude", "--rehearse")
    assert not cloud.seen
    paused = project.json("run", "flow.yaml", "--set", "team=claude", code=4)
    assert (len(cloud.served), cloud.issued) == (2, 2)
    assert "`gcloud auth application-default login`" in paused["reason"]
    cloud.signed_out = False
    done = project.json("resume")
    assert text_of(steps(done)[0], COUNT).split() == ["0", "1"]
    assert done["cost_usd"] == pytest.approx(3 * OPUS * REGIONAL)


def test_exported_aws_keys_are_shared_until_they_are_about_to_expire(cloud, monkeypatch):
    expiry = datetime.now(UTC) + timedelta(hours=1)
    keys = {"AccessKeyId": "ID", "SecretAccessKey": "made-up", "Expiration": expiry.isoformat()}
    export = f"echo >> runs; echo '{json.dumps({'Credentials': keys})}'"
    cloud.use("claude on Bedrock", {MANAGED: {"awsCredentialExport": export}})
    for minutes_left, runs in ((60, 1), (6, 1), (4, 2)):
        monkeypatch.setattr(time, "time", (expiry - timedelta(minutes=minutes_left)).timestamp)
        assert "awsCredentialExport" in preflight("claude").pays
        assert (Path.home() / "runs").read_text() == "\n" * runs


def test_the_configuration_comes_before_the_clis_own_provider(cloud):
    cloud.use("claude on Bedrock", GOOGLE)
    pays = preflight("claude", provider="vertex", project="mine", region="eu").pays
    assert "project mine" in pays and "go to aiplatform.eu.rep.googleapis.com:443, as `provider` says" in pays
    assert "go to api.anthropic.com" in preflight("claude", provider="direct").pays
    with pytest.raises(NotReady, match="Remove `gateway: false`"):
        preflight("claude", gateway=False)


def test_a_deployment_without_a_price_names_the_entry_to_add_and_then_has_that_price(project, cloud):
    cloud.use("codex on Azure", {CODEX: ON_AZURE.replace("gpt-6.3-astra", "Team-Coder")})
    cloud.stand_in.script = Script(counting(1).commands, meet_contract=False, served_model="gpt-6.3-astra")
    assert 'prices: {"Team-Coder": {input: PRICE, output: PRICE}}' in doctors_notes("codex")[0]
    project.configure(prices={"Team-Coder": {"input": 1, "output": 20}})
    assert doctors_notes("codex") == []
    done = project.json("run", "flow.yaml", "--set", "team=codex")
    assert [request.model for request in cloud.served] == ["Team-Coder"] * 2
    assert done["cost_usd"] == pytest.approx(2 * 0.002) and not steps(done)[0]["served_model"]


def test_the_gateway_refuses_on_a_cloud_what_it_refuses_elsewhere(cloud, tmp_path):
    profile = "arn:aws:bedrock:us-west-2:123456789012:application-inference-profile/own"  # is escaped when signed
    cloud.use("claude on Bedrock", ANTHROPIC_MODEL=profile)
    post = "curl -s -d '{}' $ANTHROPIC_BEDROCK_BASE_URL/{} >> replies"
    commands = [
        post.format('{"tools": [{"type": "code_execution_1"}]}', "model/us.anthropic.claude-opus-5-6/invoke"),
        post.format("{}", "model/meta.llama3-70b-instruct-v1:0/invoke"),
        post.format("{}", "model/us.anthropic.claude-opus-5-6/converse"),
    ]
    cloud.stand_in.script = Script(["; ".join(commands)], meet_contract=False)
    done = attempt(tmp_path, AgentConfig(kind="claude"), environ=dict(os.environ))
    assert (done.work / "replies").read_text().count("it doesn't pass on") == 3
    assert (done.report.failure, [request.model for request in cloud.served]) == (None, [profile] * 2)


def test_a_gateway_gets_the_client_certificate_and_a_helpers_headers(cloud, tmp_path):
    identity = {"CLAUDE_CODE_CLIENT_CERT": f"{tmp_path}/server.pem", "CLAUDE_CODE_CLIENT_KEY": f"{tmp_path}/server.key"}
    cloud.use("claude on a gateway", {CLAUDE: {"env": identity, "customHeadersHelper": """echo '{"X-Pass": "7"}'"""}})
    cloud.tls.load_verify_locations(cloud.environ["SSL_CERT_FILE"])
    cloud.tls.verify_mode = ssl.CERT_REQUIRED
    assert attempt(tmp_path, AgentConfig(kind="claude"), environ=dict(os.environ)).report.failure is None
    assert cloud.served[0].headers["x-pass"] == "7"


def test_an_administrators_rules_hold_in_a_step_and_doctor_names_the_others(cloud, tmp_path):
    policy = {"permissions": {"deny": ["Bash(touch:*)"]}, "availableModels": ["sonnet"], "hooks": {}}
    cloud.use("claude on Bedrock", {MANAGED: policy})
    cloud.stand_in.script = Script(["touch denied", "mkdir allowed"], meet_contract=False)
    done = attempt(tmp_path, AgentConfig(kind="claude"), environ=dict(os.environ))
    assert [path.name for path in done.work.iterdir()] == ["allowed"] and "sonnet" in cloud.served[0].model
    (note,) = doctors_notes("claude")
    assert "managed-settings.json has hooks" in note
    with pytest.raises(NotReady, match="doesn't allow opus"):
        preflight("claude", model="opus")


def test_doctors_live_call_has_the_clouds_price(cloud):
    cloud.use("codex on Bedrock")
    finding, cost = diagnostics.call(config.load(), "codex", sandbox("auto"))
    assert (finding.verdict, cost) == ("ok", pytest.approx(ASTRA * REGIONAL))


def test_the_image_tool_follows_gemini_cli_to_vertex(cloud):
    cloud.use("gemini on Vertex")
    assert "your Vertex AI project acme" in image_model.ready(ImageTool(), dict(os.environ)).pays
    drawn = asyncio.run(image_model.draw(ImageTool(), dict(os.environ), PriceList(), "A cat.", None))
    assert drawn.image and drawn.cost_usd == pytest.approx((1 * 2 + 1120 * 120) / 1e6)
    assert "/projects/acme/locations/global/" in cloud.served[0].path
    assert "placeholder" not in str(cloud.served[0].headers)


@pytest.mark.parametrize(("name", "extra"), [("claude on Bedrock", "aws"), ("claude on Foundry", "azure")])
def test_a_missing_extra_is_named_before_any_request(cloud, monkeypatch, name, extra):
    cloud.use(name)
    monkeypatch.setattr(importlib.util, "find_spec", lambda module: None)
    with pytest.raises(NotReady, match=rf"pip install '\.\[{extra}\]'"):
        preflight("claude")
    assert not cloud.seen


@pytest.mark.parametrize(
    ("name", "error", "kind", "fix"),
    [
        ("claude on Bedrock", aws_error(400, "ServiceQuotaExceededException", "Over it."), "quota", "Service Quotas"),
        ("codex on Azure", azure_error(404, "DeploymentNotFound", "It does not exist."), "model", "your deployments"),
        ("claude on Vertex", google_error(404, "NOT_FOUND", "Publisher Model was not found."), "model", "`region`"),
    ],
)
def test_a_clouds_error_reaches_the_user_with_its_fix(cloud, tmp_path, name, error, kind, fix):
    route, cloud.fault = cloud.use(name), error
    failure = attempt(tmp_path, AgentConfig(kind=route.kind), environ=dict(os.environ)).report.failure
    assert failure.kind == kind and fix in failure.message


def test_throttling_inside_a_bedrock_stream_is_an_outage_and_not_the_agents_failure(cloud, tmp_path):
    cloud.use("claude on Bedrock", AWS_BEARER_TOKEN_BEDROCK=clouds.KEY)
    cloud.stream_error = (4, "throttlingException")  # after a whole block, when the CLI no longer retries
    failure = attempt(tmp_path, AgentConfig(kind="claude"), environ=dict(os.environ)).report.failure
    assert failure.kind == "overload" and "ThrottlingException" in failure.message


BEDROCK, VERTEX = Bedrock(region="any", maker="anthropic"), Vertex(region="any", maker="anthropic")
DENIED, INVALID, THROTTLED = "AccessDeniedException", "ValidationException", "ThrottlingException"
# The statuses and codes are those of botocore's service model, and the wording is from public reports of real errors.
ERRORS = {
    BEDROCK.title: [
        (aws_error(429, THROTTLED, "Too many tokens, please wait before trying again."), "overload", ""),
        (aws_error(429, THROTTLED, "Too many tokens per day, please wait before trying again."), "quota", ""),
        (aws_error(400, "ServiceQuotaExceededException", "Your request exceeds the service quota."), "quota", "Quotas"),
        (aws_error(503, "ServiceUnavailableException", "Bedrock is unable to process your request."), "overload", ""),
        (aws_error(424, "ModelErrorException", "The system encountered an unexpected error."), "overload", ""),
        (aws_error(408, "ModelTimeoutException", "Model has timed out in processing the request."), "dropped", ""),
        (aws_error(400, INVALID, "The provided model identifier is invalid."), "model", "Name a model"),
        (aws_error(400, INVALID, "Invocation of model ID x with on-demand throughput isn't supported."), "model", ""),
        (aws_error(400, INVALID, "Input is too long for requested model."), "refused", ""),
        (aws_error(400, INVALID, "Operation not allowed"), "auth", "billing"),
        (aws_error(400, INVALID, "Access to Anthropic models is not allowed from unsupported countries"), "auth", ""),
        (
            aws_error(404, "ResourceNotFoundException", "Model use case details have not been submitted"),
            "model",
            "form",
        ),
        (aws_error(403, DENIED, "You don't have access to the model with the specified model ID."), "model", ""),
        (aws_error(403, DENIED, "anthropic.claude-x is not available for this account."), "model", ""),
        (aws_error(403, DENIED, "Model access is denied due to INVALID_PAYMENT_INSTRUMENT"), "auth", "billing"),
        (aws_error(403, DENIED, "User: x is not authorized to perform: bedrock:InvokeModel"), "auth", "administrator"),
        (azure_error(401, "access_denied", "x is not authorized to perform: bedrock-mantle:"), "auth", "administrator"),
        (aws_error(403, "ExpiredTokenException", "The security token included in the request is expired"), "auth", ""),
    ],
    VERTEX.title: [
        (google_error(429, "RESOURCE_EXHAUSTED", "Quota exceeded for online_prediction_requests"), "overload", "quota"),
        (google_error(400, "FAILED_PRECONDITION", "Publisher Model x is not servable in region y."), "model", "region"),
        (google_error(400, "FAILED_PRECONDITION", "x is not allowed to use Publisher Model y"), "model", "Garden"),
        (google_error(400, "FAILED_PRECONDITION", "Organization Policy constraint x violated"), "model", "administ"),
        (google_error(403, "PERMISSION_DENIED", "Permission 'aiplatform.endpoints.predict' denied"), "auth", "role"),
        (google_error(499, "CANCELLED", "The operation was cancelled."), "dropped", ""),
        (Response(json.dumps([google_error(404, "NOT_FOUND", "In a stream.").body]), status=404), "model", "region"),
        (google_error(503, "UNAVAILABLE", "The service is currently unavailable."), "overload", ""),
    ],
    Azure.title: [
        (azure_error(429, "RateLimitReached", "Rate limit of 50000 per 60s exceeded."), "overload", ""),
        (azure_error(429, "RateLimitReached", "Rate limit of 50 per 86400s exceeded."), "quota", ""),
        (azure_error(429, "429", "Requests have exceeded token rate limit. Retry after 6 seconds."), "overload", ""),
        (azure_error(429, "429", "Requests have exceeded token rate limit. Retry after 86400 seconds."), "quota", ""),
        (Response({"statusCode": 403, "message": "Out of call volume quota."}, status=403), "quota", ""),
        (azure_error(400, "content_filter", "The response was filtered."), "refused", ""),
        (azure_error(400, "unavailable_model", "Unavailable model: x"), "model", "deployments"),
        (azure_error(404, "404", "Resource not found"), "model", "address"),
        (azure_error(400, "Tenant provided in token does not match resource token", "Token x"), "auth", "--tenant"),
        (azure_error(401, "PermissionDenied", "The principal x lacks the required data action"), "auth", "role"),
        (azure_error(401, "401", "Access denied due to invalid subscription key or wrong API endpoint."), "auth", ""),
        (azure_error(403, "AuthenticationTypeDisabled", "Key based authentication is disabled"), "auth", "Entra"),
        (azure_error(403, "403", "Access denied due to Virtual Network/Firewall rules."), "auth", "network"),
        (Response("<html>Bad Gateway</html>", status=502), "overload", ""),
    ],
}


@pytest.mark.parametrize("provider", [BEDROCK, VERTEX, Azure()], ids=ERRORS)
def test_each_clouds_errors_get_their_kind_and_fix(provider):
    for error, kind, fix in ERRORS[provider.title]:
        cause, line = provider.explain(error.status, error.headers, error.chunks()[0])
        assert cause.kind == kind and fix in cause.fix, line


@pytest.mark.parametrize(
    ("kind", "file", "text"),
    [
        ("codex", "etc/codex/managed_config.toml", 'model_provider = "amazon-bedrock"'),
        ("gemini", "etc/gemini-cli/settings.json", '{"security": {"auth": {"selectedType": "vertex-ai"}}}'),
    ],
)
def test_no_rehearsal_starts_where_the_cli_would_obey_an_administrators_provider(project, kind, file, text):
    require(kind)
    project.write("flow.yaml", FLOW)
    (policy := Path.home() / "system" / file).parent.mkdir(parents=True)
    policy.write_text(text)
    refused = project.cli("run", "flow.yaml", "--set", f"team={kind}", "--rehearse", "--sandbox", "none", code=2)
    assert policy.name in said(refused) and "Leave out --sandbox none" in said(refused)


def test_the_vendors_own_libraries_can_sign_in_to_the_mocks_and_read_their_replies(cloud):
    import anthropic
    import openai
    from google import genai

    cloud.use("claude on Vertex", AWS, AWS_PROFILE="work", AWS_REGION="us-west-2", ANTHROPIC_API_KEY="")
    hello = {"model": "claude-x:0", "max_tokens": 9, "messages": [{"role": "user", "content": "Hello."}]}
    for client in (
        anthropic.AnthropicBedrock(),
        anthropic.AnthropicBedrockMantle(),
        anthropic.AnthropicVertex(region="europe-west1", project_id="acme"),
        anthropic.AnthropicFoundry(resource="acme", api_key=clouds.KEY),
    ):
        with client, client.messages.stream(**hello) as stream:
            message = stream.get_final_message()
        usage = message.usage
        assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (600, 400, 50)
        assert message.content[0].text == Script().reply
    keys = {"aws_access_key": clouds.AWS_ID, "aws_secret_key": "wrong", "aws_session_token": clouds.AWS_SESSION}
    with anthropic.AnthropicBedrock(**keys) as client, pytest.raises(anthropic.PermissionDeniedError):
        client.messages.create(**hello)

    from openai.providers import bedrock

    for client in (
        openai.OpenAI(provider=bedrock(region="us-west-2", profile="work")),
        openai.OpenAI(base_url=f"https://{clouds.AZURE}/openai/v1", api_key=clouds.KEY),
    ):
        with client:
            usage = list(client.responses.create(model="gpt-x", input=[], stream=True))[-1].response.usage
        assert (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens) == (1000, 400, 50)
    with genai.Client(vertexai=True, project="acme", location="global") as client:
        last = list(client.models.generate_content_stream(model="gemini-x", contents="Hello."))[-1]
    assert (last.text, last.usage_metadata.total_token_count) == (Script().reply, 1050)
