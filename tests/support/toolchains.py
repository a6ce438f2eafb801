"""A small project for each kind of toolchain, set up by the real tool, with a dependency and without a network.

Each function fills `folder` and sets the user's variables. In every project, `1` in the file `source` is what the
check expects.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from dataclasses import dataclass
from pathlib import Path

from agentteam import inputs
from agentteam.config import Config
from agentteam.core.model import Member, Step, WorkingCopy
from agentteam.execution import environment
from agentteam.execution.attempt import Assignment
from agentteam.execution.local import LocalExecutor
from agentteam.inputs.git import repositories
from tests.support import sandboxes
from tests.support.checkouts import checkout, fill, git
from tests.support.tools import RUSTUP_HOME, require

SITE = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
PYPROJECT = '[project]\nname = "shop"\nversion = "1"\n'
PYTHON_CHECK = "python -c 'import dependency, shop; assert shop.price == 1'"


@dataclass
class Sample:
    check: str
    source: str
    slow: str = "no such words"  # what the check prints if it starts from cold caches


def shell(folder, command):
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def put_on_path(monkeypatch, folder):
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def shorten_path(monkeypatch):
    """Leave out the developer's own tools, since finding and mounting them takes time."""
    found = filter(None, map(shutil.which, ("git", "bwrap", "node", "make", "curl")))
    monkeypatch.setenv("PATH", os.pathsep.join(dict.fromkeys([*map(os.path.dirname, found), "/usr/bin", "/bin"])))


def install(site, files, **direct_url):
    """As pip leaves the distribution `shop`."""
    record = {"shop-1.dist-info/RECORD": "".join(f"{name},,\n" for name in files)}
    origin = {"shop-1.dist-info/direct_url.json": json.dumps(direct_url)} if direct_url else {}
    fill(site, {**files, **record, **origin, "dependency.py": ""})


def installed_copy(folder, monkeypatch):
    """`pip install .`, without -e."""
    checkout(folder, {"pyproject.toml": PYPROJECT, "src/shop/__init__.py": "price = 1\n"})
    venv.create(folder / ".venv", symlinks=True)
    install(folder / ".venv" / SITE, {"shop/__init__.py": "price = 1\n"}, url=folder.as_uri(), dir_info={})
    put_on_path(monkeypatch, folder / ".venv/bin")
    return Sample(PYTHON_CHECK, "src/shop/__init__.py")


def worktree(folder, monkeypatch):
    """It uses the environment of the main checkout, into which that one is installed."""
    main = checkout(folder.with_name("main"), {"src/shop/__init__.py": "price = 1\n"})
    venv.create(main / ".venv", symlinks=True)
    fill(main / ".venv" / SITE, {"shop.pth": f"{main}/src\n", "dependency.py": ""})
    git(main, "worktree", "add", "-qb", "other", str(folder))
    put_on_path(monkeypatch, main / ".venv/bin")
    return Sample(PYTHON_CHECK, "src/shop/__init__.py")


def conda(folder, monkeypatch):
    """Laid out as conda does, since no package of conda itself is quick to install."""
    prefix = Path.home() / "miniforge3/envs/shop"
    fill(prefix, {"conda-meta/history": "", "bin/shop-data": "#!/bin/sh\ncat $SHOP_DATA\n", "share/data": "1\n"})
    (prefix / "bin/shop-data").chmod(0o755)
    put_on_path(monkeypatch, prefix / "bin")
    monkeypatch.setenv("CONDA_PREFIX", str(prefix))
    monkeypatch.setenv("SHOP_DATA", str(prefix / "share/data"))
    checkout(folder, {"price": "1\n"})
    return Sample("shop-data | cmp - price", "price")


def pyenv(folder, monkeypatch):
    """A manager that answers `which` by a file that git ignores, as pyenv, asdf and mise do."""
    root = Path.home() / ".pyenv"
    programs = {
        "bin/pyenv": f'echo "{root}/versions/$(cat .python-version)/bin/$2"',
        "shims/python": f'exec "$({root}/bin/pyenv which python)"',
        "versions/3.99/bin/python": f"cat {root}/versions/3.99/lib/python3.99/os.py",
    }
    fill(root, {name: f"#!/bin/sh\n{text}\n" for name, text in programs.items()})
    fill(root, {"versions/3.99/lib/python3.99/os.py": "1\n"})
    for name in programs:
        (root / name).chmod(0o755)
    put_on_path(monkeypatch, root / "shims")
    checkout(folder, {"price": "1\n", ".gitignore": ".python-version\n", ".python-version": "3.99"})
    return Sample("python | cmp - price", "price")


def uv(folder, monkeypatch):
    home = Path.home()
    (home / ".local/bin").mkdir(parents=True)
    shutil.copy(require("uv"), home / ".local/bin/uv")
    put_on_path(monkeypatch, home / ".local/bin")
    wheel = "dependency-1-py3-none-any.whl"
    with zipfile.ZipFile(home / wheel, "w") as archive:
        archive.writestr("dependency.py", "")
        archive.writestr("dependency-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: dependency\nVersion: 1\n")
        archive.writestr("dependency-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("dependency-1.dist-info/RECORD", "dependency.py,,\n")
    needs = f'dependencies = ["dependency @ {(home / wheel).as_uri()}"]\nrequires-python = ">=3.11"\n'
    checkout(folder, {"pyproject.toml": PYPROJECT + needs, "shop.py": "price = 1\n", ".gitignore": "uv.lock\n"})
    shell(folder, f"uv sync --offline --python {os.path.realpath(sys.executable)}")
    return Sample(f"cd . && uv run {PYTHON_CHECK}", "shop.py")


def compiled(folder, monkeypatch):
    """An extension module that the check builds, while an older build is installed."""
    source = """\
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_price"};
PyMODINIT_FUNC PyInit__price(void) {
    PyObject *made = PyModule_Create(&module);
    PyModule_AddIntConstant(made, "n", 1);
    return made;
}
"""
    package = {"shop/__init__.py": "from shop._price import n as price\n"}
    checkout(folder, {"pyproject.toml": PYPROJECT, "price.c": source, ".gitignore": "*.so\n", **package})
    venv.create(folder / ".venv", symlinks=True)
    put_on_path(monkeypatch, folder / ".venv/bin")
    linking = "-undefined dynamic_lookup" if sys.platform == "darwin" else ""
    build = f"{require('cc')} -shared -fPIC {linking} -I{sysconfig.get_path('include')} price.c -o shop/_price.so"
    shell(folder, build)
    install(folder / ".venv" / SITE, {**package, "shop/_price.so": (folder / "shop/_price.so").read_bytes()})
    return Sample(f"{build} && {PYTHON_CHECK}", "price.c")


def _workspace(folder, monkeypatch, manager, own):
    def package(name, **more):
        return json.dumps({"name": name, "version": "1.0.0", **more})

    home = fill(Path.home(), {"package/package.json": package("dependency"), "package/index.js": ""})
    shell(home, "tar czf dependency.tgz package")
    files = {
        ".gitignore": "node_modules\n",
        "package.json": package("top", workspaces=["packages/*"], scripts={"test": "node packages/till/test.js"}),
        "pnpm-workspace.yaml": "packages: [packages/*]\n",
        "packages/shop/package.json": package("@acme/shop"),
        "packages/shop/index.js": "exports.price = 1\n",
        "packages/till/package.json": package(
            "till", dependencies={"@acme/shop": own, "dependency": f"file:{home}/dependency.tgz"}
        ),
        "packages/till/test.js": "require('dependency'); require('assert').equal(require('@acme/shop').price, 1)\n",
    }
    put_on_path(monkeypatch, Path(require(manager)).parent)
    checkout(folder, files)
    shell(folder, f"{manager} install --offline")
    return Sample(f"{manager} test", "packages/shop/index.js")


def npm(folder, monkeypatch):
    return _workspace(folder, monkeypatch, "npm", "*")


def pnpm(folder, monkeypatch):
    """With `file:`, pnpm installs a copy of the project's own package."""
    return _workspace(folder, monkeypatch, "pnpm", "file:../shop")


def rust(folder, monkeypatch):
    require("cargo")
    monkeypatch.setenv("RUSTUP_HOME", RUSTUP_HOME)
    manifest = '[package]\nname = "{}"\nversion = "1.0.0"\nedition = "2021"\n'
    files = {"Cargo.toml": manifest.format("dependency"), "src/lib.rs": "pub fn one() -> u8 { 1 }\n"}
    files["build.rs"] = 'fn main() { println!("cargo:rerun-if-changed=build.rs") }\n'
    dependency = checkout(Path.home() / "dependency", files)
    files = {
        "Cargo.toml": manifest.format("shop") + f'[dependencies]\ndependency = {{ git = "{dependency.as_uri()}" }}\n',
        "src/main.rs": "fn main() { assert_eq!(dependency::one(), 1) }\n",
        ".gitignore": "/target\nCargo.lock\n",
    }
    checkout(folder, files)
    fill(Path.home(), {".cargo/config.toml": "[term]\ncolor = 'never'\n", ".cargo/credentials.toml": "token = 'x'\n"})
    return Sample("cargo run", "src/main.rs", "Compiling dependency")


def go(folder, monkeypatch):
    require("go")
    module, proxy = "module example.com/dependency\n", Path.home() / "proxy"
    fill(proxy, {"example.com/dependency/@v/v1.0.0.mod": module})
    with zipfile.ZipFile(proxy / "example.com/dependency/@v/v1.0.0.zip", "w") as archive:
        archive.writestr("example.com/dependency@v1.0.0/go.mod", module)
        archive.writestr("example.com/dependency@v1.0.0/one.go", "package dependency\nfunc One() int { return 1 }\n")
    files = {
        "go.mod": "module example.com/shop\ngo 1.19\nrequire example.com/dependency v1.0.0\n",
        "main.go": 'package main\nimport d "example.com/dependency"\nfunc main() { if d.One() != 1 { panic(0) } }\n',
    }
    shell(fill(folder, files), f"GOPROXY={proxy.as_uri()} GOSUMDB=off GOFLAGS=-modcacherw go mod tidy")
    checkout(folder, {})
    return Sample("go run -v .", "main.go", "example.com/dependency\n")


def poetry(folder, monkeypatch):
    """Like Poetry, this program finds its environment in the cache by the project's path, unless one is active."""
    home = Path.home()
    checkout(folder, {"pyproject.toml": PYPROJECT, "src/shop/__init__.py": "price = 1\n"})
    named = '$HOME/.cache/pypoetry/virtualenvs/$(pwd -P | cksum | tr -d " ")'
    program = fill(
        home / ".local/share/pypoetry/bin", {"poetry": f'#!/bin/sh\nexec ${{VIRTUAL_ENV:-{named}}}/bin/"$@"'}
    )
    (program / "poetry").chmod(0o755)
    (home / ".local/bin").mkdir()
    (home / ".local/bin/poetry").symlink_to(program / "poetry")
    put_on_path(monkeypatch, home / ".local/bin")
    venv.create(place := Path(shell(folder, f"echo {named}").strip()), symlinks=True)
    fill(place / SITE, {"shop.pth": f"{folder}/src\n", "dependency.py": ""})
    return Sample(f"poetry {PYTHON_CHECK}", "src/shop/__init__.py")


KINDS = (installed_copy, worktree, conda, pyenv, poetry, uv, compiled, npm, pnpm, rust, go)


def many_files(folder):
    """Make a folder too large to be copied, so that it is mounted."""
    return fill(folder, {f"many/{number}": "" for number in range(environment.MOST_COPIED_FILES)})


def freeze(source):
    root = Path(tempfile.mkdtemp(dir=sandboxes.new_dirs().work))
    return root, inputs.freeze("repo", "git", source, root, "first")


def found_in(source):
    root, version = freeze(source)
    return repositories.environments_of(root / version.path)


def attempt(frozen, command, sandbox, config=None, *, as_agent=False, keep=False):
    """Run the command as a check, or as an agent that starts beside the copy. Returns the result and the output."""
    (root, version), member = frozen, Member(agent="shell") if as_agent else None
    config = config or Config(agents={"shell": {"kind": "command", "command": ["sh", "-c", f"exec 2>&1; {command}"]}})
    executor = LocalExecutor(config, dict(os.environ), sandboxes.sandbox(sandbox), None)
    step = Step(member=member, prompt=command, works_on=WorkingCopy(version=version, keep=keep), timeout=200)
    stored = Path(tempfile.mkdtemp(dir=root))
    result = asyncio.run(executor.attempt(Assignment(step, root, stored.name, f"{stored.name}-scratch")))
    assert not result.failure, result.failure
    return result, (stored / "transcript.txt").read_text(errors="replace")


def run_check(source, command, sandbox, config=None):
    """Whether it passes in a new copy of the repository, and what it prints."""
    result, output = attempt(freeze(source), command, sandbox, config)
    return result.fields["passed"], output
