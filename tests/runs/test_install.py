"""`--install`, against package indexes that the tests start, and the flags that widen one run's sandbox."""

import base64
import functools
import hashlib
import json
import tarfile
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from agentteam.rehearsal import Script, StandIn
from tests.support.checkouts import checkout, commit, fill, snapshot
from tests.support.clis import KEYS, KINDS
from tests.support.counting import point
from tests.support.project import AGENTTEAM, steps
from tests.support.sandboxes import CONFINING
from tests.support.terminal import Terminal
from tests.support.toolchains import PYPROJECT, put_on_path, shell
from tests.support.tools import require

ROLES = ("--plan", "planner", "--verify", "verifier", "--rounds", 1)
PYTHON = ("--install", "uv sync", "--check", "python -c 'import shop' 2>&1 | tail -1 | (! grep .)")
LOGIN = base64.b64encode(b"me:made-up-password").decode()


class Index(SimpleHTTPRequestHandler):
    """Under /private it serves the same files, to those who have the password."""

    def send_head(self):
        if self.path.startswith("/private") and self.headers["Authorization"] != f"Basic {LOGIN}":
            return self.send_error(401)
        self.path = self.path.removeprefix("/private")
        return super().send_head()

    def log_message(self, *_):
        pass


@pytest.fixture
def index(tmp_path_factory, monkeypatch):
    """Serves the package `extra` to Python's and Node's package managers, which are set to use it."""
    folder = tmp_path_factory.mktemp("index")
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Index, directory=folder)) as server:
        url, manifest = f"http://127.0.0.1:{server.server_port}", {"name": "extra", "version": "1.0.0"}
        (folder / "simple/extra").mkdir(parents=True)
        with zipfile.ZipFile(folder / "simple/extra/extra-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr("extra.py", "")
            wheel.writestr("extra-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1\n")
            wheel.writestr("extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr("extra-1.dist-info/RECORD", "extra.py,,\n")
        with tarfile.open(folder / "extra.tgz", "w:gz") as archive:
            archive.add(fill(folder / "package", {"package.json": json.dumps(manifest), "index.js": ""}), "package")
        dist = {"tarball": f"{url}/extra.tgz", "shasum": hashlib.sha1((folder / "extra.tgz").read_bytes()).hexdigest()}
        listing = {"name": "extra", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": manifest | {"dist": dist}}}
        fill(folder, {"extra": json.dumps(listing)})
        fill(Path.home(), {".npmrc": f"registry={url}/\naudit=false\nfund=false\n"})
        for name in ("PIP_INDEX_URL", "UV_DEFAULT_INDEX"):
            monkeypatch.setenv(name, f"{url}/simple")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield url
        server.shutdown()


@pytest.fixture
def shop(project, monkeypatch):
    put_on_path(monkeypatch, Path(require("uv")).parent)
    checkout(project.folder, {".gitignore": "*.lock\npackage-lock.json\nnode_modules\n"})
    project.agent(
        "planner", """echo Plan. > plan.md; echo '{"outdated": "pyproject.toml,package.json"}' > result.json"""
    )
    project.agent("verifier", """echo '{"approved": true, "reasons": "Fine."}' > result.json""")
    return project


@pytest.fixture
def python_shop(shop, index):
    commit(shop.folder, {"pyproject.toml": PYPROJECT + 'requires-python = ">=3.11"\n', "shop.py": ""})
    shell(shop.folder, "uv sync")
    return shop


def test_each_real_cli_adds_a_dependency_and_the_patch_declares_it(python_shop, monkeypatch):
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)
    work = (
        "cd repo && uv add extra && python -c 'import extra' && echo import extra > shop.py && echo Done. > ../notes.md"
    )
    before = snapshot(python_shop.folder)
    with StandIn(Script([work], meet_contract=False)) as stand_in:
        point(python_shop, stand_in.url)
        python_shop.agent("verifier", """echo '{"approved": true, "reasons": "Fine.", "best": "A"}' > result.json""")
        done = python_shop.cli("build", "Use extra", *ROLES, "--execute", ",".join(KINDS), *PYTHON)
    assert '+    "extra>=1",' in done.stdout and "adds these dependencies: extra" in done.stderr
    assert [step["fields"]["passed"] for step in steps(python_shop.json("show"), "check")] == [True] * 3
    assert snapshot(python_shop.folder) == before


@pytest.mark.parametrize(("sandbox", "kind"), list(zip(CONFINING, KINDS, strict=False)))
def test_a_dependency_that_is_installed_and_not_declared_fails_the_check(python_shop, monkeypatch, sandbox, kind):
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)
    work = "cd repo; uv pip install extra && python -c 'import extra' && echo import extra > shop.py"
    with StandIn(Script([f"{work}; echo Done. > ../notes.md"], meet_contract=False)) as stand_in:
        point(python_shop, stand_in.url)
        done = python_shop.cli("build", "Use extra", *ROLES, "--execute", kind, *PYTHON, "--sandbox", sandbox, code=3)
    assert "check: passes on the untouched code" in done.stderr and "No module named 'extra'" in done.stderr


@pytest.mark.parametrize("sandbox", CONFINING)
def test_node_installs_from_the_users_registry(shop, index, sandbox):
    require("npm")
    commit(shop.folder, {"package.json": "{}\n", "index.js": "", ".npmrc": "@own:registry=http://packages.test/\n"})
    fill(shop.folder, {"node_modules/.keep": ""})
    check = "npm install extra && node -r extra -e 0 && rm -r node_modules/extra && npm ci && node -r extra -p 6*7"
    done = shop.cli("shell", check, "--install", "true", "--sandbox", sandbox)
    assert done.stdout.endswith("42\n") and f"may reach: {index.removeprefix('http://')}" in done.stderr
    assert "packages.test" not in done.stderr


def test_a_registrys_password_is_kept_out_until_it_is_granted(python_shop, index, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.replace("//", "//me:made-up-password@") + "/private/simple")
    build = ("build", "Add it", *ROLES, "--execute", "planner", "--max-calls", 0)
    build += ("--install", "UV_HTTP_RETRIES=0 uv pip install extra", "--check", "python -c 'import extra'")
    assert "has it: --env UV_DEFAULT_INDEX." in python_shop.cli(*build, code=2).stderr
    granted = python_shop.cli(*build, "--env", "UV_DEFAULT_INDEX", code=4).stderr
    assert "check: passes" in granted and "made-up" not in granted


def test_a_password_in_a_settings_file_works_once_that_is_mounted(shop, index, command, monkeypatch):
    require("npm")
    monkeypatch.chdir(shop.folder)
    commit(shop.folder, {"package.json": '{"dependencies": {"extra": "1"}}'})
    settings = fill(Path.home(), {".npmrc": f"registry={index}/private/\n{index[5:]}/:_auth={LOGIN}\n"}) / ".npmrc"
    build = ("build", "Add it", *ROLES, "--execute", "planner", "--max-calls", 0)
    build += ("--install", "npm install --no-audit --fetch-retries 0", "--check", "node -r extra -e 0")
    assert f"has it: --mount {settings}." in command(*build, code=2).err
    assert "check: passes" in command(*build, "--mount", settings, code=4).err


def test_an_install_that_is_refused_a_host_pauses_the_run_until_it_is_allowed(shop, index):
    shop.agent("editor", "touch repo/new; echo Done. > notes.md")
    host = index.removeprefix("http://")
    install = f"curl -sf --noproxy '' {index}/extra"  # No package manager of this repository reports that host.
    build = ("build", "Add it", *ROLES, "--execute", "editor", "--install", install)
    assert f"add --host {host}" in shop.cli(*build, "--check", "true", code=2).stderr
    assert f"add --host {host}" in shop.cli(*build, code=4).stderr
    assert shop.json("show")["calls"] == 0
    assert "b/new" in shop.cli("resume", "--host", host).stdout
    assert "The install command fails" in shop.cli(*build, "--install", "false", "--check", "true", code=2).stderr


def test_a_repositorys_install_needs_confirming_and_flags_can_be_remembered(shop, monkeypatch):
    commit(shop.folder, {".agentteam.yaml": "build: {install: echo installed > marker}"})
    monkeypatch.setenv("SHOP_MODE", "remembered")
    command = "cat marker; echo $SHOP_MODE"
    done = shop.cli("shell", command)
    assert "NOT run" in done.stderr and "installed" not in done.stdout and "remembered" not in done.stdout
    with Terminal([*AGENTTEAM, "shell", "--env", "SHOP_MODE", "true"], shop.folder) as terminal:
        for question in ("Allow it?", "Remember --env SHOP_MODE"):
            terminal.see(question)
            terminal.send("y\r")
        assert terminal.exit_code() == 0
    assert shop.cli("shell", command).stdout == "installed\nremembered\n"


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--env", "A=b", "not its value"),
        ("--env", "UNSET", "not set"),
        ("--mount", "nowhere", "no such file"),
        ("--mount", "~", "whole home"),
        ("--host", "https://packages.test/", "not a host name"),
    ],
)
def test_a_bad_flag_is_refused(shop, command, monkeypatch, flag, value, cause):
    monkeypatch.chdir(shop.folder)
    assert cause in command("shell", flag, value, "true", code=2).err
