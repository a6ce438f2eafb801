"""Which credential a step gets, and what the plan says about it."""

import json
import sys
from pathlib import Path

import pytest

from agentteam.agents.base import NotReady
from agentteam.agents.cli import CliRequest
from agentteam.config import AgentConfig
from agentteam.core.model import StepDirs
from tests.support.clis import KEY, KEYS, KINDS
from tests.support.vendor_proxy import CLAUDE_TOKEN, LASTING, SINGLE_USE, log_in

pytestmark = pytest.mark.quick

REQUEST = CliRequest("Hello.", "", "medium", False, StepDirs(Path("/w"), Path("/h")))
FILES = {"claude": ".claude/.credentials.json", "codex": ".codex/auth.json", "gemini": ".gemini/oauth_creds.json"}


def script(path, text="exit 1"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def environ(tmp_path):
    """The CLIs are only looked for here, never started."""
    for kind in KINDS:
        script(tmp_path / "bin" / kind)
    return {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path)}


def ready(kind, environ, **keys):
    agent = AgentConfig(kind=kind, **keys)
    return agent.create().preflight(environ)


def command(kind, environ, **keys):
    agent = AgentConfig(kind=kind, **keys).create()
    return agent.command(REQUEST, agent.account(environ), environ)


def refusal(kind, environ, **keys):
    with pytest.raises(NotReady) as caught:
        command(kind, environ, **keys)
    assert caught.value.failure.kind == "auth"
    return str(caught.value)


@pytest.mark.parametrize("kind", KINDS)
def test_a_login_is_preferred_and_the_cli_never_gets_the_key(kind, environ, tmp_path):
    log_in(tmp_path)
    built = command(kind, environ | KEYS)
    assert KEY not in repr(built)
    assert SINGLE_USE not in repr(built)
    assert LASTING not in repr(built)
    assert built.access.secrets or kind == "gemini"  # whose token each attempt gets afresh
    assert "(login)" in ready(kind, environ | KEYS).pays


@pytest.mark.parametrize("kind", KINDS)
def test_a_key_is_used_when_asked_for(kind, environ, tmp_path):
    log_in(tmp_path)
    built = command(kind, environ | KEYS, auth="key")
    assert built.access.secrets == (KEY,)
    assert list(built.access.env.values()).count(KEY) == 1
    assert FILES[kind] not in built.home_files
    assert "by the token" in ready(kind, environ | KEYS, auth="key").pays


@pytest.mark.parametrize("kind", KINDS)
def test_naming_a_keys_variable_asks_for_that_key_alone(kind, environ, tmp_path):
    log_in(tmp_path)
    assert command(kind, environ | KEYS | {"MINE": " other-key\n"}, key_env="MINE").access.secrets == ("other-key",)
    assert "MINE is not set" in refusal(kind, environ | KEYS, key_env="MINE")


@pytest.mark.parametrize(("kind", "variable"), list(zip(KINDS, KEYS, strict=True)))
def test_without_either_it_says_how_to_get_one(kind, variable, environ):
    message = refusal(kind, environ | {variable: " "})
    assert variable in message
    assert f"`{kind}" in message
    assert "not logged in" in refusal(kind, environ | KEYS, auth="login")


@pytest.mark.parametrize("kind", ["claude", "codex"])
def test_an_expired_login_does_not_fall_back_on_the_key(kind, environ, tmp_path):
    log_in(tmp_path, seconds_left=-5)
    message = refusal(kind, environ | KEYS)
    assert "expired" in message
    assert f"use `{kind}`" in message


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("content", ["", '{"half": ', "[1]"])
def test_nor_does_a_damaged_one(kind, content, environ, tmp_path):
    log_in(tmp_path)
    (tmp_path / FILES[kind]).write_text(content)
    assert FILES[kind] in refusal(kind, environ | KEYS)
    assert command(kind, environ | KEYS, auth="key").access.secrets == (KEY,)


@pytest.mark.parametrize("kind", KINDS)
def test_nor_does_logging_out_during_a_run(kind, environ, tmp_path):
    log_in(tmp_path)
    ready(kind, environ | KEYS)
    (tmp_path / FILES[kind]).unlink()
    assert "logged out" in refusal(kind, environ | KEYS)


def test_nothing_leads_to_a_personal_google_login(environ, tmp_path):
    advice = [refusal("gemini", environ), refusal("gemini", environ, auth="login")]
    log_in(tmp_path)
    advice += ready("gemini", environ | KEYS).warnings
    assert "the key in GEMINI_API_KEY, set `auth: key`" in advice[-1]
    licensed = environ | {"GOOGLE_CLOUD_PROJECT": "work"}
    assert ready("gemini", licensed).warnings == ()
    (tmp_path / FILES["gemini"]).write_text("{")
    advice.append(refusal("gemini", environ))
    assert all("personal Google account" in each and "log in" not in each.lower() for each in advice)
    assert "Log in again with `gemini`" in refusal("gemini", licensed)


def test_the_plan_warns_of_a_login_that_will_not_last_the_night(environ, tmp_path):
    log_in(tmp_path, seconds_left=7230)
    (warning,) = ready("claude", environ).warnings
    assert "expires in 2h00m" in warning
    assert "claude setup-token" in warning
    lasting = environ | {"CLAUDE_CODE_OAUTH_TOKEN": "made-up-lasting-token"}
    assert ready("claude", lasting).warnings == ()
    assert command("claude", lasting).access.secrets == ("made-up-lasting-token",)


@pytest.mark.parametrize(
    ("kind", "variable", "folder"),
    [("claude", "CLAUDE_CONFIG_DIR", ".claude"), ("codex", "CODEX_HOME", ".codex"), ("gemini", "GEMINI_CLI_HOME", "")],
)
def test_a_login_is_found_where_the_user_has_moved_it(kind, variable, folder, environ, tmp_path):
    log_in(tmp_path / "moved")
    moved = environ | {variable: str(tmp_path / "moved" / folder)}
    assert "(login)" in ready(kind, moved).pays
    assert str(tmp_path / "moved") not in repr(command(kind, moved))


def test_a_key_that_codex_has_saved_is_a_key(environ, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / FILES["codex"]).write_text(json.dumps({"auth_mode": "apikey", "OPENAI_API_KEY": KEY}))
    assert "by the token" in ready("codex", environ).pays
    assert command("codex", environ).access.env["CODEX_API_KEY"] == KEY


def test_on_macos_claudes_login_comes_from_the_keychain(environ, tmp_path, monkeypatch):
    log_in(tmp_path / "elsewhere")
    saved = (tmp_path / "elsewhere" / FILES["claude"]).read_text()
    monkeypatch.setattr(sys, "platform", "darwin")
    script(tmp_path / "bin/security", "exit 44")
    assert command("claude", environ | KEYS).access.secrets == (KEY,)
    script(tmp_path / "bin/security", "exit 36")
    assert "locked" in refusal("claude", environ | KEYS)
    script(tmp_path / "bin/security", f"[ \"$4\" = 'Claude Code-credentials' ] && echo '{saved}'")
    assert command("claude", environ | KEYS).access.secrets == (CLAUDE_TOKEN,)
