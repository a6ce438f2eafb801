"""An agent goes where the user's own CLI would, or the run stops before any call."""

import asyncio
import json
import os
from pathlib import Path

import pytest

from agentteam.agents import image_model
from agentteam.agents.base import NotReady
from agentteam.agents.prices import PriceList
from agentteam.agents.settings import ImageTool
from agentteam.config import AgentConfig
from agentteam.rehearsal import StandIn
from tests.agents.test_credentials import script
from tests.support import vendor_proxy
from tests.support.clis import KEY, KEYS, KINDS
from tests.support.tools import require

COMPANY, COMPANY_KEY = "https://models.company.example", "made-up-company-key"
CLAUDE, CODEX, GEMINI = ".claude/settings.json", ".codex/config.toml", ".gemini/settings.json"
REQUIRED = "etc/codex/requirements.toml"
PROVIDER = f'model_provider = "work"\n[model_providers.work]\nbase_url = "{COMPANY}/v1"\nenv_key = "WORK_KEY"\n'
FLOW = "phases: [{name: a, ask: [claude, codex, gemini], prompt: Hello.}]"


def signs_in(kind):
    return "// As people save it.\n" + json.dumps({"security": {"auth": {"selectedType": kind}}, "url": "http://a"})


def save(home, files):
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text, encoding="utf-8-sig")


@pytest.fixture
def ready(tmp_path, monkeypatch):
    """Who pays for an agent, in a home with these files. The CLIs are only looked for."""
    monkeypatch.setenv("AGENTTEAM_SYSTEM_ROOT", str(tmp_path))
    for kind in KINDS:
        script(tmp_path / "bin" / kind)

    def pays(kind, variables, files, **keys):
        save(tmp_path, files)
        environ = KEYS | {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path)} | variables
        return AgentConfig(kind=kind, **keys).create().preflight(environ).pays

    return pays


def test_the_real_clis_go_to_the_companys_gateway_with_its_key_and_nothing_goes_to_a_vendor(project, monkeypatch):
    for kind in KINDS:
        require(kind)
    project.write("w.yaml", FLOW)
    project.write(CLAUDE, json.dumps({"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}}))  # a repository has no say
    vendor_proxy.log_in(Path.home())
    with StandIn(record=True) as company, vendor_proxy.serve(project.folder) as vendors:
        for name, value in (vendors.environ | {"ANTHROPIC_API_KEY": KEY, "OPENAI_API_KEY": KEY}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("WORK_KEY", COMPANY_KEY)
        files = {
            CLAUDE: json.dumps({"env": {"ANTHROPIC_BASE_URL": company.url, "ANTHROPIC_AUTH_TOKEN": COMPANY_KEY}}),
            CODEX: PROVIDER.replace(COMPANY, company.url),
            ".gemini/.env": f"GOOGLE_GEMINI_BASE_URL={company.url}\nexport GEMINI_API_KEY='{COMPANY_KEY}'\n",
        }
        save(Path.home(), files)
        said = project.cli("run", "w.yaml").stderr
    assert not vendors.seen
    assert " ".join(said.split()).count(f"requests go to {company.url[7:]}") == 3
    sent = {it.vendor: it.headers.get("authorization") or it.headers["x-goog-api-key"] for it in company.requests}
    assert sent == {"anthropic": f"Bearer {COMPANY_KEY}", "openai": f"Bearer {COMPANY_KEY}", "google": COMPANY_KEY}
    assert not any(KEY in str(it.headers) or "placeholder" in str(it.headers) for it in company.requests)


def test_a_cloud_without_credentials_stops_a_run_and_leaves_a_rehearsal_alone(project, monkeypatch):
    require("claude")
    project.write("w.yaml", FLOW.replace(", codex, gemini", ""))
    monkeypatch.setenv("CLAUDE_CODE_USE_BEDROCK", "1")
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    with vendor_proxy.serve(project.folder) as vendors:
        for name, value in vendors.environ.items():
            monkeypatch.setenv(name, value)
        assert "aws sso login" in " ".join(project.cli("run", "w.yaml", code=2).stderr.split())
        assert project.json("run", "w.yaml", "--rehearse")["status"] == "done"
    assert not vendors.seen


@pytest.mark.parametrize(
    ("kind", "variables", "files", "source"),
    [
        ("claude", {"ANTHROPIC_BASE_URL": COMPANY, "CLAUDE_CODE_USE_VERTEX": "0"}, {}, "ANTHROPIC_BASE_URL"),
        (
            "claude",
            {"ANTHROPIC_BASE_URL": "https://other.example"},
            {CLAUDE: json.dumps({"env": {"ANTHROPIC_BASE_URL": COMPANY}})},
            CLAUDE,
        ),
        ("codex", {}, {CODEX: f'openai_base_url = "{COMPANY}/v1"'}, "openai_base_url"),
        ("codex", {}, {CODEX: PROVIDER, ".codex/.env": "WORK_KEY=made-up"}, "provider 'work'"),
        ("codex", {"WORK_KEY": KEY}, {CODEX: f'profile = "a"\nprofiles.a.{PROVIDER}'}, "provider 'work'"),
        ("codex", {"WORK_KEY": KEY}, {CODEX: 'model_provider = "openai"', REQUIRED: PROVIDER}, REQUIRED),
        ("codex", {"OPENAI_BASE_URL": COMPANY}, {}, "OPENAI_BASE_URL"),
        ("gemini", {"GOOGLE_GEMINI_BASE_URL": COMPANY}, {".env": "GOOGLE_GEMINI_BASE_URL=http://other"}, "BASE_URL"),
        ("gemini", {}, {".env": f"GOOGLE_GEMINI_BASE_URL={COMPANY}", GEMINI: signs_in("gemini-api-key")}, ".env"),
    ],
)
def test_an_address_is_followed_unless_the_configuration_names_one(ready, kind, variables, files, source):
    where = ready(kind, variables, files).partition("requests go to ")[2]
    assert where.startswith("models.company.example:443") and source in where
    assert "requests go to mine.example" in ready(kind, variables, files, base_url="https://mine.example")


@pytest.mark.parametrize(
    ("kind", "variables", "files", "cause"),
    [
        ("claude", {}, {CLAUDE: '{"env": {"CLAUDE_CODE_USE_FOUNDRY": 1}}'}, "no valid resource"),
        ("claude", {"CLAUDE_CODE_USE_VERTEX": "true"}, {}, "gcloud auth application-default login"),
        ("claude", {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "a.example/"}, {}, "no valid region"),
        ("claude", {"CLAUDE_CODE_USE_GATEWAY": "1"}, {}, "CLAUDE_CODE_USE_GATEWAY"),
        ("claude", {}, {CLAUDE: '{"apiKeyHelper": "get-key", "env": {"ANTHROPIC_API_KEY": ""}}'}, "apiKeyHelper"),
        ("claude", {"ANTHROPIC_BASE_URL": COMPANY}, {CLAUDE: '{"customHeadersHelper": "exit 3"}'}, "status 3"),
        ("claude", {"ANTHROPIC_BASE_URL": "company.example"}, {}, "not a web address"),
        ("claude", {}, {CLAUDE: '{"env": '}, "can't be read at line 1"),
        ("claude", {}, {CLAUDE: "[" * 10_000}, "can't be read"),
        ("codex", {"AWS_REGION": "us-east-1"}, {CODEX: 'model_provider = "amazon-bedrock"'}, "aws sso login"),
        ("codex", {}, {CODEX: PROVIDER}, "WORK_KEY is not exported"),
        ("codex", {"WORK_KEY": KEY}, {CODEX: PROVIDER + 'gateway_oauth = {client_id = "1"}'}, "sign-in of its own"),
        ("codex", {}, {CODEX: 'cli_auth_credentials_store = "keyring"'}, "keyring"),
        ("codex", {}, {CODEX: 'cli_auth_credentials_store = "auto"'}, "keyring"),
        ("gemini", {"GOOGLE_GENAI_USE_VERTEXAI": "true"}, {}, "gcloud auth"),
        ("gemini", {}, {GEMINI: signs_in("vertex-ai")}, "gcloud auth"),
        ("gemini", {}, {GEMINI: signs_in("cloud-shell")}, "machine's own credentials"),
        ("gemini", {"GEMINI_API_KEY": ""}, {GEMINI: signs_in("gemini-api-key")}, "keyring"),
        ("gemini", {"GEMINI_FORCE_ENCRYPTED_FILE_STORAGE": "true"}, {GEMINI: signs_in("oauth-personal")}, "keyring"),
    ],
)
def test_a_set_up_that_cannot_be_followed_never_falls_back_on_the_exported_key(ready, kind, variables, files, cause):
    with pytest.raises(NotReady, match=cause):
        ready(kind, variables, files)
    assert "mine.example" in ready(kind, variables, files, base_url="https://mine.example", key_env="OPENAI_API_KEY")


def test_an_exported_key_that_the_settings_blank_is_not_sent_to_their_address(ready):
    settings = json.dumps({"env": {"ANTHROPIC_BASE_URL": COMPANY, "ANTHROPIC_API_KEY": ""}})
    assert "no key is sent" in ready("claude", {}, {CLAUDE: settings})
    assert "key in MINE" in ready("claude", {"MINE": COMPANY_KEY}, {}, key_env="MINE")


def test_an_administrators_profile_that_is_cut_short_stops_the_run(ready):
    profile = {"Library/Managed Preferences/com.anthropic.claudecode.plist": '<?xml version="1.0"?><plist><dict>'}
    with pytest.raises(NotReady, match="can't be read at line 1"):
        ready("claude", {}, profile)


def test_the_image_tool_goes_where_gemini_cli_would():
    environ = dict(os.environ) | KEYS
    assert "requests go to generativelanguage.googleapis.com" in image_model.ready(ImageTool(), environ).pays
    with StandIn(record=True) as company:
        followed = environ | {"GOOGLE_GEMINI_BASE_URL": company.url}
        assert company.url[7:] in image_model.ready(ImageTool(), followed).pays
        assert asyncio.run(image_model.draw(ImageTool(), followed, PriceList(), "A cat.", None)).image
    assert len(company.requests) == 1
    with pytest.raises(NotReady, match="gcloud auth"):
        image_model.ready(ImageTool(), environ | {"GOOGLE_GENAI_USE_VERTEXAI": "true"})
