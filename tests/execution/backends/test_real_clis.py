import shlex
from urllib.parse import urlsplit

import pytest

from agentteam.config import AgentConfig
from agentteam.rehearsal import Script, StandIn
from tests.support import clis, proxies
from tests.support.clis import KEYS, KINDS, attempt, pointed_at
from tests.support.sandboxes import CONFINING, sandbox
from tests.support.tools import require


@pytest.fixture
def use(monkeypatch):
    return lambda back_end: monkeypatch.setattr(clis, "sandbox", lambda _: sandbox(back_end))


@pytest.mark.parametrize("back_end", CONFINING)
@pytest.mark.parametrize("kind", KINDS)
def test_a_cli_works_through_the_proxy_and_cannot_go_up_a_folder(tmp_path, use, kind, back_end):
    """The way to a real vendor: TLS to a named host, by the user's proxy, under the user's authority."""
    require(kind)
    use(back_end)
    authority, tls = proxies.certificate(tmp_path)
    original = tmp_path / "input.txt"
    original.write_text("original")
    targets = f"../../input.txt {shlex.quote(str(original))} ../planted"
    commands = [
        "echo $HOME >home.txt; "
        f"for file in {targets}; do echo ruined | tee $file; done; cat {targets} >seen.txt; "
        "curl -s https://elsewhere.test; echo done >own.txt"
    ]
    agent = AgentConfig(kind=kind, base_url=f"https://{proxies.HOST}" + ("/v1" if kind == "codex" else ""))
    with StandIn(Script(commands=commands)) as stand_in, proxies.serve(urlsplit(stand_in.url).port, tls) as proxy:
        trust = dict.fromkeys(("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"), str(authority))
        environ = KEYS | trust | {"HTTPS_PROXY": f"http://{proxy.address}"}
        ran = attempt(tmp_path, agent, environ=environ)
    assert ran.report.failure is None, ran.output
    assert (ran.work / "own.txt").read_text() == "done\n"
    assert (ran.work / "home.txt").read_text().startswith("/agent/") == (back_end == "bubblewrap")
    assert original.read_text() == "original"
    assert "original" not in (ran.work / "seen.txt").read_text()
    assert sorted(path.name for path in ran.work.parent.iterdir()) == ["home", "work"]
    assert {path for _, path, _ in proxy.seen} == {f"{proxies.HOST}:443"}
    assert "elsewhere.test" in ran.refused_hosts


@pytest.mark.parametrize("kind", KINDS)
def test_under_landlock_a_cli_reaches_loopback_and_is_unmoved_by_files_it_can_see_but_not_read(tmp_path, use, kind):
    use("landlock")
    above = "CLAUDE.md AGENTS.md GEMINI.md .env .gemini/.env .claude/settings.json .codex/config.toml .mcp.json"
    for name in (*above.split(), "package.json", ".git/HEAD", ".git/config", ".gitignore"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("MARKER=1")
    with StandIn(Script(commands=["git init -q && git status --short >status.txt"]), record=True) as stand_in:
        ran = attempt(tmp_path, pointed_at(stand_in, kind))
    assert ran.report.failure is None, ran.output
    assert "?? status.txt" in (ran.work / "status.txt").read_text()
    assert not any("MARKER" in request.text for request in stand_in.requests)
