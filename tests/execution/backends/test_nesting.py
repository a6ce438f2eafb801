import subprocess

import pytest

from agentteam.core.errors import UsageError
from agentteam.execution import selftest
from tests.support.checkouts import checkout, fill
from tests.support.project import AGENTTEAM
from tests.support.tools import require


@pytest.mark.parametrize("mode", ["read-only", "workspace-write"])
def test_inside_the_real_codex_sandbox_it_points_to_the_mcp_server(project, mode):
    fill(checkout(project.folder, {"a": ""}), {"a": "changed"})
    offline = [require("bwrap"), "--dev-bind", "/", "/", "--unshare-net"]
    command = [*offline, require("codex"), "sandbox", "-c", f"sandbox_mode='{mode}'", "--", *AGENTTEAM, "review"]
    done = subprocess.run(command, cwd=project.folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2, done.stderr
    assert "inside another sandbox" in done.stderr and "agentteam mcp" in done.stderr
    assert not any(words in done.stderr for words in ("AppArmor", "--sandbox none", "Traceback"))


def test_only_what_a_sandbox_causes_is_blamed_on_it(monkeypatch):
    monkeypatch.setenv("SANDBOX_RUNTIME", "1")
    assert selftest.choose("auto").confines
    assert not selftest.explain(UsageError("There is no agent 'x'."))
    assert "SANDBOX_RUNTIME is set" in selftest.explain(OSError(30, "Read-only file system"))
