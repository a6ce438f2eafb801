"""A step's copy gets the user's dependencies and build output, and the check still judges the step's own files."""

import asyncio
import json
import os
import py_compile
import shutil
import threading
import venv
from pathlib import Path

import pytest

from agentteam import inputs
from agentteam.config import Config
from agentteam.core.model import Step, WorkingCopy
from agentteam.execution.attempt import Assignment
from agentteam.execution.environment import Environment
from agentteam.execution.local import LocalExecutor
from tests.support import sandboxes, toolchains
from tests.support.checkouts import checkout, commit, fill, git, snapshot
from tests.support.project import eventually
from tests.support.sandboxes import CONFINING
from tests.support.toolchains import SITE, attempt, freeze, many_files, put_on_path, run_check, shell
from tests.support.tools import LINUX, linux_only, require

EVERY_KIND = [*CONFINING, *["bubblewrap-0.8"] * LINUX]
MAKE = "make -s && cat build/out"


@pytest.fixture(autouse=True)
def short_path(monkeypatch):
    toolchains.shorten_path(monkeypatch)


@pytest.mark.parametrize("place", ["project/.venv", "project/env", "elsewhere"])
def test_an_editable_install_imports_the_copy(tmp_path, monkeypatch, place):
    project = checkout(tmp_path / "project", {"src/shop/__init__.py": "price = 1\n"})
    venv.create(tmp_path / place, symlinks=True)
    fill(tmp_path / place / SITE, {"shop.pth": f"{project}/src\n", "dependency.py": ""})
    if place == "elsewhere":
        monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / place))
    frozen = freeze(project)
    check = f"echo price = 2 > src/shop/__init__.py; cd /; grep -s 'price = 1' {project}/src/shop/__init__.py; "
    # Python 3.15 warns of a folder in a .pth file that it can't find.
    check += "python -c 'import dependency, shop; print(shop.price)' 2>&1 | grep -v 'skipping sys.path append$'"
    for sandbox in EVERY_KIND:
        assert attempt(frozen, check, sandbox)[1] == "2\n"
    assert attempt(frozen, "echo", CONFINING[0], keep=True)[0].version.fingerprint == frozen[1].fingerprint


@pytest.mark.parametrize("sandbox", EVERY_KIND)
def test_a_node_workspace_resolves_to_the_copy(tmp_path, sandbox):
    require("node")
    files = {"packages/shop/index.js": "exports.price = 1", "own/index.js": "exports.price = 1"}
    project = checkout(tmp_path / "project", files | {"package.json": '{"dependencies": {"own": "file:own"}}'})
    tool = "#!/usr/bin/env node\nconsole.log('tool')"
    installed = {"tool/index.js": tool, ".cache/old": "", ".bin/.keep": "", "own/index.js": "exports.price = 1"}
    modules = many_files(fill(project / "node_modules", installed))
    (modules / "tool/index.js").chmod(0o755)
    (modules / ".bin/tool").symlink_to("../tool/index.js")
    (modules / "@acme").mkdir()
    (modules / "@acme/shop").symlink_to("../../packages/shop")
    before, (root, _) = snapshot(project), (frozen := freeze(project))
    script = f"""cd repo; sed -i.old s/1/2/ {" ".join(files)}; mkdir -p node_modules/.cache/new
        tool && node -p 'require("@acme/shop").price + require("own").price'"""
    result, output = attempt(frozen, script, sandbox, as_agent=True, keep=True)
    assert output == "tool\n4\n"
    assert b"node_modules" not in (root / result.version.folder / "changes.patch").read_bytes()
    assert snapshot(project) == before


def test_a_run_does_not_need_the_checkout_to_stay(tmp_path):
    frozen = freeze(project := fill(checkout(tmp_path / "project", {"a": ""}), {".venv/pyvenv.cfg": ""}))
    shutil.rmtree(project)
    assert attempt(frozen, "ls -A", CONFINING[0])[1].split() == [".git", "a"]


@pytest.mark.parametrize("noted", [{"python": "{}", "node": None}, {"path": ["{}/bin"], "toolchains": []}])
def test_a_run_of_an_earlier_release_still_gets_its_environment(tmp_path, noted):
    project = checkout(tmp_path / "project", {"src/shop.py": "price = 1\n"})
    venv.create(tmp_path / "elsewhere", symlinks=True)
    fill(tmp_path / "elsewhere" / SITE, {"shop.pth": f"{project}/src\n"})
    root, version = frozen = freeze(project)
    record = json.dumps({"top": str(project), "inside": [], **noted}).replace("{}", str(tmp_path / "elsewhere"))
    fill(root / version.folder, {".environments.json": record})
    check = "echo price = 2 > src/shop.py; python -c 'import sys, shop; print(shop.price, sys.prefix)'"
    for sandbox in CONFINING:
        assert attempt(frozen, check, sandbox)[1] == f"2 {tmp_path}/elsewhere\n"


@pytest.fixture(params=["copied", "mounted"])
def built(request):
    """A project that Make has built. The output is a copy of the source."""
    require("make")
    rules = "build/out: source\n\t@echo building; mkdir -p build; cp source build/out\n"
    shell(shop := checkout(Path.home() / "shop", {"Makefile": rules, "source": "1\n", ".gitignore": "build\n"}), MAKE)
    return many_files(shop / "build").parent if request.param == "mounted" else shop


@linux_only
def test_build_output_is_reused_only_while_it_fits_the_steps_files(built):
    root, _ = frozen = freeze(built)
    assert attempt(frozen, MAKE, "bubblewrap")[1] == "1\n"
    edited = attempt(frozen, "echo 2 > source; echo", "bubblewrap", keep=True)[0].version
    assert attempt((root, edited), MAKE, "bubblewrap")[1] == "building\n2\n"
    shell(built, f"echo 3 > source; {MAKE}")
    assert attempt(frozen, MAKE, "bubblewrap")[1] == "building\n1\n"
    assert attempt(frozen, f"rm -r build && {MAKE}", "bubblewrap")[1] == "building\n1\n"


@linux_only
def test_the_users_build_during_a_check_never_passes_for_the_steps(built):
    signal = Path.home() / "signal"
    signal.mkdir()
    root, _ = frozen = freeze(built)

    def build_meanwhile():
        eventually(lambda: list(root.glob("*/work/repo/started")))
        shell(built, f"echo 3 > source; {MAKE}; touch {signal}/built")

    (thread := threading.Thread(target=build_meanwhile)).start()
    check = f"touch started; until ls {signal} | grep -q built; do sleep 0.02; done; {MAKE}"
    output = attempt(frozen, check, "bubblewrap", Config(sandbox={"mounts": [str(signal)]}))[1]
    thread.join()
    assert output.splitlines()[-1] == "1"


@linux_only
def test_bytecode_comes_along_only_for_the_copys_unchanged_modules():
    shop = checkout(Path.home() / "shop", {"same.py": "", "edited.py": "", ".gitignore": "secrets.py\n"})
    for module in fill(shop, {"secrets.py": "key = 1"}).glob("*.py"):
        py_compile.compile(module)
    frozen = freeze(shop)
    fill(shop, {"edited.py": "later = 1"})
    assert attempt(frozen, "ls __pycache__ | cut -d. -f1", "bubblewrap")[1] == "same\n"


@pytest.mark.parametrize("sandbox", CONFINING)
def test_a_sealed_copy_has_its_dependencies_and_no_trace_of_the_later_code(monkeypatch, sandbox):
    home, later = Path.home(), "price = 'the later solution'\n"
    manifests = {
        "pyproject.toml": toolchains.PYPROJECT,
        "package.json": '{\n  "name": "shop"\n}',
        "go.mod": "module x/shop",
    }
    manifests |= {"Cargo.toml": '[package]\nname = "shop"', ".gitignore": "build\n.tox\n__pycache__\n"}
    shop = checkout(home / "shop", manifests | {"src/shop/__init__.py": "price = 1\n"})
    start = git(shop, "rev-parse", "HEAD").strip()
    commit(shop, {"src/shop/__init__.py": later, "tests/hidden.py": later, "bin/tool": later})
    git(shop, "worktree", "add", "-q", str(home / "other"))
    py_compile.compile(shop / "src/shop/__init__.py")
    venv.create(shop / ".venv", symlinks=True)
    for site in (shop / ".venv", shop / ".tox/py", home / ".pyenv/versions/3", home / ".cache/pypoetry/virtualenvs/a"):
        toolchains.install(site / SITE, {"shop/__init__.py": later})
    copies = (
        *("shop/build/shop.o", f"shop/.venv/{SITE}/pip/_vendor/shop/a.py", "shop/.tox/.pkg/dist/shop-2.tar.gz"),
        *("shop/node_modules/a/node_modules/shop/a.js", "shop/node_modules/.cache/a", ".cargo/bin/shop"),
        *(
            ".cargo/registry/src/a/shop-2.0.0/lib.rs",
            "go/pkg/mod/x/shop@v2.0.0/a.go",
            "go/pkg/mod/cache/download/x/shop/a",
        ),
        *(".cache/uv/archive-v0/a/a.py", ".cache/go-build/00/a", ".npm/_cacache/a", ".local/bin/shop"),
    )
    needed = ("shop/node_modules/a/index.js", ".cargo/registry/src/a/shopping-1.0.0/lib.rs", "go/pkg/mod/x/a@v1/a.go")
    fill(home, dict.fromkeys(copies, later) | dict.fromkeys(needed, "needed\n"))
    for folder in (".cargo/bin", ".local/bin", "other/bin", "shop/bin"):
        put_on_path(monkeypatch, home / folder)
    every = " ".join(str(path) for path in home.rglob("*") if path.is_file() and home / "data" not in path.parents)
    check = f"""grep -ahs 'later solutio[n]' {every}; grep -rahs 'later solutio[n]' . ~/; git log --all -p | grep later
        cat {needed[0].removeprefix("shop/")} ~/{needed[1]} ~/{needed[2]}; echo "$HTTPS_PROXY"
        cd /; python -c 'import dependency, shop; print(shop.price)'"""
    config = Config(sandbox={"hosts": ["packages.test"], "mounts": [str(shop / "tests")]})
    selection = inputs.Selection(shop, revision=f"{start}..{start}", sealed=True)
    assert run_check(selection, check, sandbox, config) == (True, "needed\n" * 3 + "\n1\n")
    assert "later solution" in run_check(shop, check, sandbox, config)[1]


@pytest.mark.parametrize(("hosts", "together"), [([], LINUX), (["localhost:61999"], False)])
def test_checks_that_may_share_a_local_service_run_one_at_a_time(tmp_path, hosts, together):
    root, version = freeze(checkout(tmp_path, {"a": ""}))
    executor = LocalExecutor(Config(sandbox={"hosts": hosts}), dict(os.environ), sandboxes.sandbox(CONFINING[0]), None)
    step = Step(
        member=None, prompt="echo start; sleep 0.7; echo end", works_on=WorkingCopy(version=version, keep=False)
    )
    said = []

    async def both():
        await asyncio.gather(
            *(executor.attempt(Assignment(step, root, it, f"{it}-scratch", said.append)) for it in "ab")
        )

    asyncio.run(both())
    order = [word for line in said for word in ("start", "end") if word in line and "waiting" not in line]
    assert order == (["start", "start", "end", "end"] if together else ["start", "end", "start", "end"])


@pytest.mark.parametrize("sandbox", CONFINING)
def test_unfinished_work_gets_its_dependencies_again_and_leads_no_write_outside(tmp_path, sandbox):
    shop = checkout(Path.home() / "shop", {"part/a.py": "", ".gitignore": "node_modules\n"})
    root, version = freeze(fill(shop, {"node_modules/a": "installed", "part/node_modules/a": ""}))
    step, dirs = Step(member=None, prompt="", works_on=WorkingCopy(version=version, keep=True)), sandboxes.new_dirs()
    inputs.stage(version, root, copy := dirs.work / "repo", dirs.work / "inbox")
    shutil.rmtree(copy / "part")
    (copy / "part").symlink_to(fill(tmp_path, {"node_modules/mine": ""}))
    fill(copy, {"node_modules/a": "left over"})
    before, environment = snapshot(tmp_path), Environment(step, root, dirs, sandboxes.sandbox(sandbox), ())
    assert (copy / "node_modules/a").read_text() == "installed"
    environment.remove()
    assert not (copy / "node_modules").exists() and snapshot(tmp_path) == before


def test_the_prompt_says_what_an_agent_may_install_and_what_it_lacks(tmp_path):
    shop = checkout(tmp_path, {"a": ""})

    def prompt(**keys):
        return attempt(freeze(inputs.Selection(shop, **keys)), "echo done", CONFINING[0], as_agent=True)[0].prompt

    usual, other = prompt(), prompt(history=False, install="echo no such package; false")
    assert "can't download or install" in usual and "reach no host." in usual and "no git history" not in usual
    assert f"also at `{shop}`" in usual or not LINUX
    assert "You may add a dependency" in other and "<output>\nno such package" in other and "no git history" in other


@pytest.mark.parametrize("sandbox", CONFINING)
def test_a_mounted_link_to_the_projects_own_files_leads_into_the_copy(sandbox):
    shop = checkout(Path.home() / "shop", {"src/a": "old\n", ".gitignore": "link\n"})
    (shop / "link").symlink_to(shop / "src")
    config = Config(sandbox={"mounts": [str(shop / "link")]})
    assert run_check(shop, "echo new > src/a; cat link/a", sandbox, config) == (True, "new\n")


@pytest.mark.parametrize("sandbox", EVERY_KIND)
def test_composers_loader_is_really_inside_the_copy(tmp_path, sandbox):
    project = checkout(tmp_path / "project", {".gitignore": "vendor/\n", "price": "1\n"})
    many_files(fill(project / "vendor", {"composer/ClassLoader.php": ""}))
    assert run_check(project, "echo 2 > price; cat vendor/composer/../../price", sandbox)[1] == "2\n"
