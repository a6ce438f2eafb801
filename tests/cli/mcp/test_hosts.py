"""The three real CLIs as hosts, each in a network of its own with a mock model."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import host_session
from tests.support.checkouts import checkout, fill
from tests.support.project import AGENTTEAM
from tests.support.reviews import answering, finding
from tests.support.tools import require

KEY = "made-up-key-of-a-reviewer"
OWN_SETTINGS = {
    "claude": (".claude.json", '{"mcpServers": {"mine": {"type": "stdio", "command": "true"}}}'),
    "codex": (".codex/config.toml", '# A comment of mine.\n[mcp_servers.mine]\ncommand = "true"\n'),
    "gemini": (
        ".gemini/settings.json",
        '{"mcpServers": {"mine": {"command": "true", "env": {"A": "$MY_API_KEY"}}, "agentteam": {"command": "old"}}}',
    ),
}


def offline(project, *argv):
    apart = [require("bwrap"), "--die-with-parent", "--dev-bind", "/", "/", "--unshare-net"]
    done = subprocess.run([*apart, *argv], cwd=project.folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("host", OWN_SETTINGS)
def test_after_install_the_hosts_model_gets_findings_and_uninstall_undoes_it(project, monkeypatch, host):
    require(host)
    monkeypatch.setenv("MY_API_KEY", KEY)
    monkeypatch.setenv("PYTHONHASHSEED", "7")  # one of those that a toolchain needs
    checkout(project.folder, {"shop.py": "a = 1\n"})
    fill(project.folder, {"shop.py": "a = 2\n", "agentteam.py": "raise SystemExit('Not the real one.')"})
    project.agent(
        "ann", f'[ "$MY_API_KEY $PYTHONHASHSEED" = "{KEY} 7" ] && {answering(findings=[])}', env=["MY_API_KEY"]
    )
    project.agent("judge", answering(summary="", findings=[finding("high", "shop.py", 1, "Off by one")]))
    name, text = OWN_SETTINGS[host]
    settings = fill(Path.home(), {name: text}) / name
    settings.chmod(0o600)
    agentteam = [AGENTTEAM[0], "-P", *AGENTTEAM[1:]]
    for _ in range(2):
        offline(project, *agentteam, "mcp", "install", host)
    assert KEY not in settings.read_text() and settings.stat().st_mode & 0o077 == 0

    session = json.loads(offline(project, sys.executable, host_session.__file__, host))
    assert any("Off by one" in text for text in session["requests"])
    assert any(re.search("agentteam(/SKILL.md|: Get a second opinion)", text) for text in session["requests"])

    for _ in range(2):
        offline(project, *agentteam, "mcp", "uninstall", host)
    assert KEY not in settings.read_text()
    assert "mine" in settings.read_text() and os.fspath(sys.executable) not in settings.read_text()
    assert host != "codex" or settings.read_text().split() == text.split()
    assert not list(Path.home().glob(".*/*/agentteam"))


def test_geminis_linked_settings_keep_their_link_comments_and_variables(project):
    require("gemini")
    mine = '{"command": "$HOME/bin/mine", "env": {"A": "${PATH}", "B": "${UNSET:-usual}", "C": "$UNSET"}}'
    real = project.write(
        "dotfiles/gemini.json",
        f'{{\n  // Mine.\n  "mcpServers": {{"mine": {mine}, "agentteam": {{"command": "old"}}}}\n}}',
    )
    (link := Path.home() / ".gemini/settings.json").parent.mkdir()
    link.symlink_to(real)
    offline(project, *AGENTTEAM, "mcp", "install", "gemini")
    servers = json.loads(real.read_text().replace("// Mine.", ""))["mcpServers"]
    assert link.is_symlink() and "// Mine." in real.read_text()
    assert servers == {"mine": json.loads(mine)}


def test_geminis_own_mcp_add_saves_none_of_the_servers_keys(project, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    gemini = require("gemini")
    offline(project, *AGENTTEAM, "mcp", "install", "gemini")
    offline(project, gemini, "mcp", "add", "--scope=user", "another", "true")
    saved = "".join(file.read_text() for file in (Path.home() / ".gemini").rglob("*.json"))
    assert "another" in saved and "${ANTHROPIC_API_KEY}" in saved and KEY not in saved


@pytest.mark.parametrize("host", ["codex", "gemini"])
def test_read_only_settings_are_refused_and_stay(project, command, monkeypatch, host):
    require(host)
    name, text = OWN_SETTINGS[host]
    settings, access = (fill(Path.home(), {name: text}) / name).resolve(), os.access
    monkeypatch.setattr(os, "access", lambda path, *rest: path != settings and access(path, *rest))  # even for root
    for verb in ("install", "uninstall"):
        assert "is read-only" in command("mcp", verb, host, code=2).err
    assert settings.read_text() == text


@pytest.mark.parametrize("flag", ["--wait", "--budget"])
def test_a_flag_of_the_mcp_server_is_not_silently_dropped_by_install(command, flag):
    assert flag in command("mcp", flag, 7, "install", "claude", code=2).err
