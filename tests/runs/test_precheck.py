"""The check's first run stops a build that no edit could finish, and no other."""

import json
import socket
import venv
from pathlib import Path

import pytest

from tests.support import toolchains
from tests.support.checkouts import checkout, commit, fill, snapshot
from tests.support.project import steps, text_of
from tests.support.sandboxes import CONFINING
from tests.support.toolchains import SITE, put_on_path
from tests.support.tools import require

ROLES = ("--plan", "planner", "--execute", "editor", "--verify", "verifier")
each_sandbox = pytest.mark.parametrize("sandbox", CONFINING)


@pytest.fixture
def shop(project):
    project.folder /= "shop"
    checkout(
        project.folder, {".gitignore": ".env\n.venv\nversion.py\ndist/\nnode_modules\n*.h\n", "shop/__init__.py": ""}
    )
    venv.create(project.folder / ".venv", symlinks=True)
    project.agent("planner", "cat inbox/precheck.txt > plan.md || echo Nothing. > plan.md")
    project.agent("editor", "echo true > repo/new.sh; chmod +x repo/new.sh; echo Done. > notes.md")
    project.agent("verifier", """echo '{"approved": true, "reasons": "Fine."}' > result.json""")
    return project


@pytest.fixture
def refusal(shop, command, monkeypatch):
    """What a build says that may make no call. It exits with 4 if it would have gone on."""
    monkeypatch.chdir(shop.folder)

    def attempt(check, *flags, code=2):
        return command("build", "Fix it", *ROLES, "--check", check, "--max-calls", 0, *flags, code=code).err

    return attempt


def test_a_failing_check_is_shown_and_goes_to_the_planner(shop):
    before = snapshot(shop.folder)
    done = shop.cli("build", "Fix it", *ROLES, "--check", "seq 500; ./new.sh", "--json")
    assert "check: fails on the untouched code\n    487\n" in done.stderr
    assert "500\n" in text_of(steps(json.loads(done.stdout), "plan")[0], "plan.md")
    assert snapshot(shop.folder) == before


def test_no_precheck_skips_it(refusal):
    assert "untouched" not in refusal("pytset", "--no-precheck", code=4)


def test_nothing_stays_of_a_build_that_was_stopped(refusal, command):
    assert "no program 'pytset'" in refusal("cd . && pytset -q")
    assert json.loads(command("runs", "--json").out) == []
    assert not list((Path.home() / "data/runs").iterdir())


@pytest.mark.parametrize(
    "check",
    [
        "sh scripts/new.sh",
        "python -c 'import shop.new, newer'",
        "python -m shop.new",
        """python -c 'open("/no/such/file")'""",
        """python -c 'import os; os.environ["NOBODY_SETS_THIS"]'""",
        """echo "KeyError: 'unrelated' not found"; false""",
        "echo 'expected: frob: command not found'; echo 'cannot read /etc/passwd'; false",
    ],
)
def test_what_the_users_shell_lacks_too_is_the_task(shop, refusal, check):
    fill(shop.folder, {"dist/unrelated.js": "", ".env": "OTHER=1"})
    assert "fails on the untouched code" in refusal(check, code=4)


@pytest.mark.parametrize(
    ("check", "fix"),
    [
        ("echo 'unclosed", "Mend its quotes"),
        ("python -m pytset", "no module 'pytset'"),
        ("python -c 'import shop.version'", "--include shop/version.py"),
        ("python -c 'from shop import version'", "include: [shop/version.py]"),
        ("test -e generated.h", "generated.h"),
        ("""python -c 'import os; os.environ["SHOP_MODE"]'""", "sandbox: {env: [SHOP_MODE]}"),
        ("""python -c 'import os; os.environ["DATABASE_URL"]'""", "is set in .env"),
        ("cat ../beside/data", "outside the repository"),
        ("cat ~/data.csv", "mounts: [~/data.csv]"),
        ("echo 'curl: (6) Could not resolve host: example.com'; false", "needs the network"),
    ],
)
def test_what_only_the_sandbox_lacks_is_named_with_the_fix(shop, refusal, monkeypatch, check, fix):
    fill(shop.folder, {"shop/version.py": "", "generated.h": "", ".env": "DATABASE_URL=made-up", "../beside/data": ""})
    fill(Path.home(), {"data.csv": ""})
    monkeypatch.setenv("SHOP_MODE", "test")
    said = refusal(check)
    assert fix in said and "made-up" not in said


@each_sandbox
def test_the_advice_for_a_program_and_a_file_works(shop, refusal, monkeypatch, sandbox):
    home = fill(Path.home(), {"tools/frob": f"#!/bin/sh\ncat {Path.home()}/tools/data", "tools/data": ""})
    (home / "tools/frob").chmod(0o755)
    put_on_path(monkeypatch, home / "tools")
    advice = refusal("frob", "--sandbox", sandbox).partition("default.yaml, write:\n")[2].partition("\nNothing")[0]
    fill(home, {"sandbox/default.yaml": advice})
    assert f"mounts: [{home}/tools/data]" in refusal("frob", "--sandbox", sandbox)
    shop.configure(sandbox={"mounts": [f"{home}/tools/data"]})
    assert "check: passes" in refusal("frob", "--sandbox", sandbox, code=4)


def test_a_check_that_writes_to_its_environment_or_passes_a_limit(shop, refusal):
    assert "read-only in a step" in refusal("touch $VIRTUAL_ENV/new")
    shop.configure(sandbox={"limits": {"disk": "1M"}})
    assert "past its limit of 1.0 MB" in refusal("head -c 1500000 /dev/zero > big")


def test_a_server_on_the_users_machine(shop, refusal):
    require("bwrap")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert f"hosts: ['localhost:{port}']" in refusal(f"true < /dev/tcp/127.0.0.1/{port}")
    assert "fails on the untouched code" in refusal(f"true < /dev/tcp/127.0.0.1/{port}", code=4)


def test_an_ignored_build_of_a_workspaces_package(shop, refusal):
    require("node")
    commit(shop.folder, {"packages/lib/package.json": '{"main": "dist/index.js"}'})
    fill(shop.folder, {"packages/lib/dist/index.js": "", "node_modules/.keep": ""})
    (shop.folder / "node_modules/lib").symlink_to("../packages/lib")
    assert "--include packages/lib/dist/" in refusal("node -r lib -e 0")
    assert "check: passes" in refusal("node -r lib -e 0", "--include", "packages/lib/dist/", code=4)


@each_sandbox
def test_an_edit_that_breaks_the_installed_project_is_not_applied(shop, sandbox):
    commit(shop.folder, {"pyproject.toml": toolchains.PYPROJECT})
    toolchains.install(shop.folder / ".venv" / SITE, {"shop/__init__.py": ""})
    shop.agent("editor", "echo 'raise SystemExit(1)' > repo/shop/__init__.py; echo Done. > notes.md")
    before, check = snapshot(shop.folder), "cd / && python -c 'import shop'"
    done = shop.cli("build", "Fix it", *ROLES, "--check", check, "--rounds", 1, "--apply", "--sandbox", sandbox, code=3)
    assert "check: passes on the untouched code" in done.stderr
    assert snapshot(shop.folder) == before


@each_sandbox
def test_a_check_that_can_only_run_the_installed_project_is_stopped(shop, refusal, sandbox):
    commit(shop.folder, {"pyproject.toml": toolchains.PYPROJECT})
    toolchains.install(shop.folder / ".venv" / SITE, {"shop/__init__.py": "", "shop/_fast.so": ""})
    assert "keep $PYTHONPATH" in refusal("python -I -c 'import shop'", "--sandbox", sandbox)
    assert "_fast.so was made when" in refusal("python -c 'import shop._fast'", "--sandbox", sandbox)


def test_without_a_sandbox_an_installed_project_that_nothing_overtakes_is_stopped(shop, refusal):
    commit(shop.folder, {"pyproject.toml": toolchains.PYPROJECT})
    toolchains.install(shop.folder / ".venv" / SITE, {"compiled.so": ""})
    assert "might not run the edited code" in refusal("true", "--sandbox", "none")
