"""The variables and mounts that the user grants to steps, and which of the values are masked."""

import asyncio

import pytest

from agentteam import config
from agentteam.agents.base import Readiness
from agentteam.agents.cli import Cli
from agentteam.config import Config
from agentteam.core.model import Member, Step
from agentteam.execution.attempt import TRANSCRIPT_FILE, Assignment
from agentteam.execution.local import open_local
from agentteam.store.records import Options

pytestmark = pytest.mark.quick

PEM = "-----BEGIN KEY-----\nmade+up+first+line\nmade+up+second+line\n-----END KEY-----\n"


@pytest.mark.parametrize(
    ("name", "value", "stored"),
    [
        ("DEPLOY_KEY", PEM, "[masked]\n" * 4),
        ("DATABASE_URL", "postgres://me:made-up-password@localhost/shop", "[masked]"),
        ("DATABASE_URL", "postgres://me@localhost:5432/shop", "postgres://me@localhost:5432/shop"),
        ("PGPASSWORD", "made-up-password", "[masked]"),
        ("PGPASSWORD", "postgres", "postgres"),
        ("KEYCLOAK_HOST", "localhost", "localhost"),
    ],
)
def test_a_secret_is_masked_and_an_ordinary_word_is_not(tmp_path, monkeypatch, name, value, stored):
    monkeypatch.setenv(name, value)
    step = Step(member=None, prompt=f'printf %s "${name}"')
    with open_local(Config(), Options(sandbox="none", env=(name,)), rehearsal=False) as executor:
        asyncio.run(executor.attempt(Assignment(step, tmp_path)))
    assert (tmp_path / "stored" / TRANSCRIPT_FILE).read_text() == stored


def test_the_plan_names_the_flag_that_lets_a_key_into_the_sandbox(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    monkeypatch.setattr(
        Cli, "preflight", lambda *_: Readiness("any", "a key", key_source="OPENAI_API_KEY", metered=True)
    )
    with open_local(config.load(), Options(sandbox="none", env=("OPENAI_API_KEY",)), rehearsal=False) as executor:
        found = asyncio.run(executor.preflight([Member(agent="codex")], images=False))
    assert found.ready["codex"].guarantee.startswith("--env passes OPENAI_API_KEY")


def test_the_plan_warns_of_a_variable_or_a_mount_that_is_gone_since_it_was_granted(tmp_path):
    options = Options(sandbox="none", env=("HOME", "NOT_EXPORTED"), mounts=(str(tmp_path / "gone"),))
    with open_local(Config(), options, rehearsal=False) as executor:
        warnings = asyncio.run(executor.preflight([], images=False)).lacks
    assert [warning.partition(":")[0] for warning in warnings[1:]] == ["--env NOT_EXPORTED", f"--mount {tmp_path}/gone"]
