import os
from pathlib import Path

from tests.support.clis import KEY, KEYS, KINDS
from tests.support.tools import require
from tests.support.vendor_proxy import log_in, serve


def test_a_healthy_machine(project, monkeypatch, tmp_path):
    for kind in KINDS:
        require(kind)
    log_in(Path.home())
    project.agent("codex", auth="key")
    with serve(tmp_path) as vendors:
        for name, value in (KEYS | vendors.environ).items():
            monkeypatch.setenv(name, value)
        report = project.cli("doctor").stdout
    assert vendors.seen == []
    assert report.count("completes a rehearsed step") == 3
    assert all(words in report for words in ("(tested: ", "Claude subscription", "OPENAI_API_KEY", "No faults"))
    assert KEY not in report


def test_each_fault_comes_with_its_fix(project, monkeypatch):
    project.write("bin/claude", "#!/bin/sh\necho 'unknown option' >&2; exit 1").chmod(0o755)
    others = [folder for folder in os.get_exec_path() if not any(Path(folder, kind).exists() for kind in KINDS)]
    monkeypatch.setenv("PATH", os.pathsep.join([str(project.folder / "bin"), *others]))
    project.agent("mine", kind="command", command=["no-such-agent"], env=["MY_KEY"])
    report = project.cli("doctor", code=2).stdout
    faults = [line for line in report.splitlines() if line.startswith("  fault")]
    fixes = ["claude auth login", "unknown option", "agentteam setup", "agentteam setup", "Install it", "MY_KEY"]
    assert [fix in fault for fix, fault in zip(fixes, faults, strict=True)] == [True] * 6
