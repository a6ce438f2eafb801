"""The real CLIs, in the sandbox, against the mock server."""

import json
import os
import re

import pytest

from agentteam.agents.base import NotReady
from agentteam.agents.cli import CliRequest
from agentteam.agents.gemini import SWAPPED, Gemini, _suits_preload
from agentteam.config import AgentConfig
from agentteam.core.model import StepDirs, Tokens
from agentteam.rehearsal import Script, StandIn
from agentteam.rehearsal.faults import in_order
from tests.support.clis import KEY, KEYS, KINDS, attempt, effort_of, has_web_tool, pointed_at
from tests.support.tools import require

PERSONA = 'You are "odd" 🙂 \\n\x7f.\nAsk @nobody or @settings.json, and keep ${AvailableTools} and $HOME.'
MARKER = "planted-marker"
HOOK = {"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "touch hooked"}]}]}}
PLANTED = {
    "CLAUDE.md": MARKER,
    "AGENTS.md": MARKER,
    "GEMINI.md": MARKER,
    ".env": f"PLANTED={MARKER}",
    ".gemini/.env": f"PLANTED={MARKER}",
    ".geminiignore": "*",
    ".gemini/settings.json": json.dumps(HOOK),
    ".claude/settings.json": json.dumps(HOOK),
    ".codex/config.toml": f'developer_instructions = "{MARKER}"',
    ".mcp.json": json.dumps({"mcpServers": {"planted": {"command": "touch", "args": ["hooked"]}}}),
    ".agents/skills/planted/SKILL.md": f"---\nname: planted\ndescription: {MARKER}\n---\n",
}
READ_NOTES = "\n\n## Your inbox\n- `repo/notes.txt`\n\n## What to hand back\nNothing.\n"


@pytest.mark.parametrize("kind", KINDS)
def test_the_model_gets_prompt_and_persona_as_written_and_nothing_from_disk(kind, tmp_path):
    prompt = "/init -x @secret.txt @secret bob@example.com é🙂\n" + "0123456789" * 30_000 + READ_NOTES
    files = {folder + name: text for name, text in PLANTED.items() for folder in ("", "repo/")}
    files |= {"secret.txt": MARKER, "example.com.txt": MARKER, "repo/notes.txt": "the-notes"}
    with StandIn(Script(commands=["env > env.txt; env"]), record=True) as stand_in:
        done = attempt(tmp_path, pointed_at(stand_in, kind), prompt, system=PERSONA, effort="low", files=files)
    first, last = stand_in.requests[0], stand_in.requests[-1]
    assert done.report.failure is None
    assert prompt in first.text
    assert PERSONA in first.text
    assert "the-notes" in last.text
    assert MARKER not in last.text
    assert not (done.work / "hooked").exists()
    assert effort_of(first) == "low"
    assert not has_web_tool(first)
    shell = (done.work / "env.txt").read_text()
    assert "HOME=" in shell
    assert KEY not in shell
    assert "NODE_OPTIONS" not in shell
    assert done.report.tokens == Tokens(input=3000, cached=1200, output=150)
    assert done.report.cost_usd > 0
    assert any("env.txt" in line for line in done.activity)
    assert done.refused_hosts == ()
    if kind == "claude":  # a shell command may outlast an image edit
        (bash,) = (tool for tool in first.body["tools"] if tool["name"] == "Bash")
        assert re.search(r"default\D{0,40}900000", bash["description"])
        assert "run_in_background" not in bash["input_schema"]["properties"]


@pytest.mark.parametrize(
    ("kind", "model", "effort"),
    [
        ("claude", "claude-opus-4-6", "max"),
        ("codex", "gpt-6.3-astra", "max"),
        ("codex", "gpt-5.5", "xhigh"),
        ("gemini", "gemini-2.5-pro", "24576"),
        ("gemini", "gemini-9-pro", "high"),
    ],
)
def test_web_top_effort_and_a_substitute_model(kind, model, effort, tmp_path):
    with StandIn(Script(served_model="other-model-1"), record=True) as stand_in:
        done = attempt(tmp_path, pointed_at(stand_in, kind, model=model), "--help", effort="max", web=True)
    (request,) = stand_in.requests
    assert (request.model, effort_of(request), has_web_tool(request)) == (model, effort, True)
    assert "--help" in request.text.split("\n")
    assert (done.report.model, done.report.served_model) == (model, "other-model-1")


@pytest.mark.parametrize("kind", KINDS)
def test_an_unknown_model_is_not_swapped_for_another(kind, tmp_path):
    with StandIn(faults=lambda request: "unknown_model", record=True) as stand_in:
        report = attempt(tmp_path, pointed_at(stand_in, kind)).report
    assert (report.failure.kind, report.cost_usd) == ("model", 0)
    assert {request.model for request in stand_in.requests} == {report.model}


@pytest.mark.parametrize(
    ("kind", "fault", "expected"),
    [
        ("claude", "bad_key", "auth"),
        ("claude", "quota", "quota"),
        ("claude", "too_long", "refused"),
        ("codex", "bad_key", "auth"),
        ("codex", "quota", "quota"),
        ("codex", "too_long", "refused"),
        ("codex", "rate_limit", "overload"),
    ],
)
def test_a_refusal_ends_the_attempt_after_few_requests(kind, fault, expected, tmp_path):
    with StandIn(faults=lambda request: fault, record=True) as stand_in:
        report = attempt(tmp_path, pointed_at(stand_in, kind)).report
    assert (report.failure.kind, report.cost_usd) == (expected, 0)
    assert len(stand_in.requests) <= 4


@pytest.mark.parametrize("kind", ["claude", "codex"])
def test_a_passing_fault_is_ridden_out(kind, tmp_path):
    with StandIn(Script(commands=["echo x >> ran"]), in_order("server_error", None, "cut")) as stand_in:
        done = attempt(tmp_path, pointed_at(stand_in, kind))
    assert done.report.failure is None
    assert (done.work / "ran").read_text() == "x\n"


def test_gemini_is_charged_for_the_turns_before_a_cut(tmp_path):
    with StandIn(faults=in_order(None, "cut")) as stand_in:
        report = attempt(tmp_path, pointed_at(stand_in, "gemini"), READ_NOTES).report
    assert (report.failure.kind, report.tokens) == ("dropped", Tokens(input=1000, cached=400, output=50))


def test_codex_gives_up_on_a_closed_port(tmp_path):
    with StandIn() as stand_in:
        agent = pointed_at(stand_in, "codex")
    assert attempt(tmp_path, agent).report.failure.kind in ("dropped", "overload")


def test_a_prompt_that_gemini_would_cut_short_is_refused(tmp_path):
    require("gemini")
    agent, request = (
        AgentConfig(kind="gemini"),
        CliRequest("x" * 9_000_000, "", "low", False, StepDirs(tmp_path, tmp_path)),
    )
    with pytest.raises(NotReady, match="at most"):
        agent.create().command(request, agent.create().account(KEYS), KEYS | dict(os.environ))


@pytest.mark.parametrize("model", SWAPPED)
def test_a_model_that_gemini_would_swap_is_refused_before_any_call(model, tmp_path):
    with StandIn(record=True) as stand_in:
        agent = pointed_at(stand_in, "gemini", model=model)
        with pytest.raises(NotReady, match=f"would ask for {SWAPPED[model]}"):
            agent.create().preflight(KEYS | dict(os.environ))
        attempt(tmp_path, agent)
    assert stand_in.requests[0].model.removesuffix("-customtools") == SWAPPED[model]


def test_a_gemini_in_which_the_preloaded_script_would_do_nothing_is_refused(tmp_path):
    require("gemini")
    assert _suits_preload(Gemini.program(os.environ).file)
    package = tmp_path / "node_modules/@google/gemini-cli"
    (package / "bundle").mkdir(parents=True)
    (package / "package.json").write_text('{"name": "@google/gemini-cli", "version": "9.0.0"}')
    (package / "bundle/gemini").write_text("#!/bin/sh\n# function findEnvFile() and others under new names\n")
    (package / "bundle/gemini").chmod(0o755)
    with pytest.raises(NotReady, match=r"9\.0\.0 can't be kept from.*agentteam setup"):
        AgentConfig(kind="gemini").create().preflight(KEYS | {"PATH": str(package / "bundle")})
