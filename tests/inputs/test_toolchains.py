"""What passes in the user's shell passes in the sandbox, and on the copy's code."""

import base64
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from agentteam import inputs
from agentteam.config import Config
from agentteam.core import paths
from agentteam.inputs.git import repositories
from agentteam.inputs.toolchains import caches
from tests.support import toolchains
from tests.support.checkouts import checkout, commit, fill, git, snapshot
from tests.support.sandboxes import CONFINING
from tests.support.toolchains import SITE, put_on_path, run_check, shell

each_sandbox = pytest.mark.parametrize("sandbox", CONFINING)


def outside_the_store():
    return {name: state for name, state in snapshot(Path.home()).items() if not name.startswith("data")}


@pytest.mark.parametrize("kind", toolchains.KINDS)
def test_a_check_passes_warm_fails_on_a_bad_edit_and_changes_nothing(kind, monkeypatch):
    folder = Path.home() / "code/my shop"
    sample = kind(folder, monkeypatch)
    shell(folder, sample.check)
    before = outside_the_store()
    # Both runs share a step, and the edit keeps the file's size: the hardest case for a cache.
    edit = f"perl -pi -e 's/\\b1\\b/2/' {sample.source}"
    for sandbox in CONFINING:
        passed, output = run_check(folder, f"{sample.check} && {edit} && sleep 0.01 && ! ({sample.check})", sandbox)
        assert passed and sample.slow not in output, output
    assert outside_the_store() == before


def test_an_older_build_never_passes_for_an_edit_from_an_earlier_step(monkeypatch):
    folder = Path.home() / "shop"
    sample = toolchains.rust(folder, monkeypatch)
    shell(folder, sample.check)
    fill(folder, {sample.source: (folder / sample.source).read_text().replace("1", "2")})
    os.utime(folder / sample.source, (0, 0))
    passed, output = run_check(folder, sample.check, CONFINING[0])
    assert not passed and "panicked" in output


def test_under_bubblewrap_go_reuses_the_projects_own_packages_but_no_test_result(monkeypatch):
    folder = Path.home() / "shop"
    toolchains.go(folder, monkeypatch)
    test = 'package part\nimport ("os/exec"; "testing")\n'
    test += 'func TestIt(t *testing.T) { if exec.Command("sh", "it").Run() != nil { t.Fail() } }\n'
    commit(folder, {"part/part.go": "package part\n", "part/part_test.go": test, "part/it": "true"})
    shell(folder, "go build ./... && go test -vet=off ./part")
    check = "echo false > part/it; go build -v ./part; go build -o ../built . && ls ..; go test -vet=off ./part"
    before = snapshot(folder)
    passed, output = run_check(folder, check, "bubblewrap")
    assert not passed and "FAIL: TestIt" in output
    assert output.startswith("built\n")
    assert snapshot(folder) == before


def test_the_cache_helper_serves_gos_own_entries_and_keeps_new_ones_apart(tmp_path, monkeypatch):
    """Go 1.24 and later speak to it. An older one still writes the entries that it must read."""
    toolchains.go(tmp_path / "shop", monkeypatch)
    cache = Path(shell(tmp_path / "shop", "go build . && go env GOCACHE").strip())
    _, action, output, *_ = max(cache.glob("??/*-a"), key=os.path.getmtime).read_text().split()
    known, new = (base64.b64encode(it).decode() for it in (bytes.fromhex(action), bytes(32)))
    put = {"ID": 3, "Command": "put", "ActionID": new, "OutputID": new, "BodySize": 3}
    gets = [{"ID": number, "Command": "get", "ActionID": it} for number, it in ((1, known), (2, new), (4, new))]
    feed = "\n\n".join(map(json.dumps, [*gets[:2], put, base64.b64encode(b"new").decode(), gets[2]]))
    before, helper = snapshot(cache), [sys.executable, paths.shipped("sandbox") / "go_cache.py"]
    replies = subprocess.check_output([*helper, cache, tmp_path / "own"], input=feed, text=True).splitlines()
    _, hit, miss, _, stored = map(json.loads, replies)
    assert hit["DiskPath"] == f"{cache}/{output[:2]}/{output}-d" and miss == {"ID": 2, "Miss": True}
    assert Path(stored["DiskPath"]).read_text() == "new"
    assert snapshot(cache) == before


def test_of_a_large_cache_the_newest_files_are_linked(tmp_path):
    for age, name in enumerate("cab"):
        os.utime(fill(tmp_path / "cache", {name: ""}) / name, (0, 1000 - age))
    rule, copy = caches.CacheRule(folders=(), variable="CACHE", link=("*",), most_links=2), tmp_path / "copy"
    access = caches.lend(caches.Cache(source=str(tmp_path / "cache"), rule=rule), caches.CopyPaths(copy, copy, copy))
    assert sorted(os.listdir(access.env["CACHE"])) == ["a", "c"]


def test_a_mount_in_the_checkout_never_stands_in_for_the_copy(monkeypatch):
    folder = Path.home() / "shop"
    sample = toolchains.rust(folder, monkeypatch)
    shell(folder, sample.check)
    config = Config(sandbox={"mounts": [str(folder / "src")]})
    passed, output = run_check(folder, f"echo broken > {sample.source}; {sample.check}", "bubblewrap", config)
    assert not passed and "broken" in output and sample.slow not in output


@each_sandbox
@pytest.mark.parametrize("escape", ["python -I", "PYTHONPATH=tests python", "rm -r src/shop; python"])
def test_the_installed_copy_is_out_of_reach(tmp_path, monkeypatch, sandbox, escape):
    toolchains.installed_copy(tmp_path, monkeypatch)
    passed, output = run_check(tmp_path, f"{escape} -c 'import dependency; print(6 * 7); import shop'", sandbox)
    assert not passed and "42" in output.splitlines()


def test_a_fixture_with_a_dependencys_name_hides_nothing(bench, tmp_path):
    project = checkout(tmp_path / "project", {"tests/data/setup.py": "setup(name='shop')"})
    toolchains.install(fill(project / ".venv", {"pyvenv.cfg": ""}) / SITE, {"shop/__init__.py": ""})
    bench.stage(bench.freeze("git", project))
    assert not bench.access.withheld and "PYTHONPATH" not in bench.access.env


@each_sandbox
def test_no_credential_comes_along(monkeypatch, sandbox):
    home, secret = Path.home(), "made-up-secret"
    address = f"https://me:{secret}@example.com"
    files = {
        ".cargo/credentials.toml": f"token = '{secret}'",
        ".cargo/config.toml": f"[registry]\ntoken = '{secret}'",
        ".npmrc": f"//example.com/:_authToken={secret}",
        ".netrc": f"password {secret}",
        ".config/go/env": f"GOPROXY={address}\nGOFLAGS=-tags=shown",
        "go/pkg/mod/cache/vcs/1/config": address,
        ".local/bin/deploy": secret,
        "conda/.condarc": address,
        "conda/conda-meta/state": secret,
        "conda/pkgs/urls.txt": address,
        "conda/etc/conda/activate.d/keys.sh": f"export MY_TOKEN={secret}",
        "shop/.env": secret,
        "shop/.venv/pip.conf": f"index-url = {address}",
        "shop/.venv/bin/activate": f"export OPENAI_API_KEY={secret}",
        "shop/uv.lock": address,
    }
    shown = [".cargo/registry/a", "go/pkg/mod/a", "conda/lib/a", "shop/.venv/pyvenv.cfg"]
    programs = [".cargo/bin/cargo", "sdk/go/bin/go", ".local/bin/uv", "conda/bin/conda"]
    checkout(
        home / "shop", {"Cargo.toml": "", "go.mod": "", "pyproject.toml": "", ".gitignore": ".env\n.venv\nuv.lock"}
    )
    fill(home, files | dict.fromkeys([*shown, "sdk/go/pkg/tool/a"], "shown\n") | dict.fromkeys(programs, "echo shown"))
    for program in programs:
        (home / program).chmod(0o755)
        put_on_path(monkeypatch, (home / program).parent)
    monkeypatch.setenv("UV_INDEX_URL", address)
    monkeypatch.setenv("DATABASE_PASSWORD", f"{home}/conda {secret}")
    reads = "".join(f"cat {home / name}; " for name in (*files, *shown))
    output = run_check(home / "shop", f"{reads} grep -rs {secret} . ~; env; cargo; go; uv; conda", sandbox)[1]
    assert secret not in output.replace(f"grep -rs {secret}", "")
    assert len(re.findall("shown$", output, re.MULTILINE)) == len(shown) + len(programs) + 1
    version = inputs.freeze("repo", "git", home / "shop", home / "data", "first")
    shown_line, kept_line = repositories.describe(home / "data" / version.path)
    assert all(name in shown_line for name in (".venv", "~/.cargo/{bin,registry}", "~/sdk/go", "~/.local/bin/uv"))
    assert all(name in kept_line for name in ("~/.cargo/config.toml", ".venv/pip.conf", "uv.lock", "$UV_INDEX_URL"))
    assert secret not in (home / "data/first/.environments.json").read_text()


@each_sandbox
def test_an_installed_build_of_the_project_is_no_program_in_the_sandbox(monkeypatch, sandbox):
    home, names = Path.home(), ("cargo", "shop", "other")
    fill(home / ".cargo/bin", {name: f"echo {name} ran" for name in names})
    for name in names:
        (home / ".cargo/bin" / name).chmod(0o755)
    put_on_path(monkeypatch, home / ".cargo/bin")
    output = run_check(checkout(home / "shop", {"Cargo.toml": '[package]\nname = "shop"\n'}), "shop; other", sandbox)[1]
    assert "other ran" in output and "shop ran" not in output


def test_path_keeps_its_order_and_leads_into_the_copy(monkeypatch):
    home = Path.home()
    fill(home, {"conda/conda-meta/history": "", "conda/bin/cat": "echo wrong", "conda/bin/late": "echo late"})
    project = fill(home / "shop", {"bin/own": "echo own"})
    for program in (*(home / "conda/bin").iterdir(), project / "bin/own"):
        program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{project}/bin:{os.environ['PATH']}:{home}/conda/bin")
    assert run_check(checkout(project, {}), "echo echo new > bin/own; own | cat; late", CONFINING[0]) == (
        True,
        "new\nlate\n",
    )


@each_sandbox
def test_a_program_that_is_not_shown_does_not_cover_the_systems(monkeypatch, sandbox):
    local = fill(Path.home() / ".local/bin", {"uv": "#!/bin/sh\necho uv", "cat": "#!/bin/sh\necho private"})
    for program in local.iterdir():
        program.chmod(0o755)
    project = checkout(Path.home() / "shop", {"a": ""})
    put_on_path(monkeypatch, local)
    assert run_check(project, "uv | cat", sandbox) == (True, "uv\n")


def test_a_repositorys_own_folder_on_path_shows_nothing(bench, tmp_path, monkeypatch):
    fill(tmp_path, {"private/tool": "", "project/bin/uv": f"#!{tmp_path}/private/tool\n"})
    for name in ("private/tool", "project/bin/uv"):
        (tmp_path / name).chmod(0o755)
    (tmp_path / "project/pyproject.toml").symlink_to("/dev/zero")
    put_on_path(monkeypatch, "bin")
    bench.stage(bench.freeze("git", checkout(tmp_path / "project", {})))
    assert not any(mount.is_relative_to(tmp_path) for mount in bench.access.mounts)


def test_a_repository_cannot_pass_another_folder_off_as_its_cache(bench, tmp_path, monkeypatch):
    fill(tmp_path, {"private/debug/build/a": "", "private/lock": "", "bin/cargo": ""})
    (tmp_path / "bin/cargo").chmod(0o755)
    put_on_path(monkeypatch, tmp_path / "bin")
    project = checkout(tmp_path / "project", {"Cargo.toml": "", ".gitignore": "target\nCargo.lock\n"})
    (project / "target").symlink_to(tmp_path / "private")
    (project / "Cargo.lock").symlink_to(tmp_path / "private/lock")
    copy = bench.stage(bench.freeze("git", project))
    assert not any(os.path.lexists(copy / name) for name in ("target", "Cargo.lock"))


@pytest.mark.parametrize("history", ["a", "l", "a..", "a.l", "l.a.", "a.l.."])
def test_git_describes_the_copy_as_it_does_the_checkout(bench, tmp_path, history):
    """a is an annotated tag, l a light one, and a dot a commit."""
    project = checkout(tmp_path / "project", {"file": ""})
    for number, event in enumerate(history):
        if event == ".":
            commit(project, {"file": str(number)})
        else:
            git(project, "tag", *(["-am", "Private words"] if event == "a" else []), f"v1.{number}")
    copy = bench.stage(bench.freeze("git", project))
    for flags in (["--tags"], ["--tags", "--dirty", "--abbrev=0"], *([[]] if "a" in history else [])):
        assert git(copy, "describe", *flags) == git(project, "describe", *flags)
    assert git(copy, "log") == git(project, "log")
    fill(copy, {"file": "edited"})
    git(copy, "stash")
    git(copy, "stash", "pop")
    assert b"+edited" in bench.delivered(bench.keep()).read_bytes()
