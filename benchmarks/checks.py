"""How long a check takes in a step after a one-line edit, against the same in the user's own warm checkout.

A step's time includes making its copy and deleting it. Each project is generated: twelve packages of its own, and for
Go and Rust a dependency of the same size. It needs pytest, `npm`, `go`, `cargo`, `cmake`, and bubblewrap with overlays.
Usage: python benchmarks/checks.py [SANDBOX]. The target holds for bubblewrap; in other sandboxes builds start cold.
"""

import asyncio
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

from agentteam import inputs
from agentteam.config import Config
from agentteam.core.model import Step, WorkingCopy
from agentteam.execution.attempt import Assignment
from agentteam.execution.local import open_local
from agentteam.store.records import Options

PACKAGES, FUNCTIONS, REPEATS = range(12), 150, 5
COMMIT = "git init -q && git add -A && git -c user.name=Benchmark -c user.email=benchmark@localhost commit -qm Start"
Project = tuple[str, str, str]  # the check, the file to edit, and the line to add, with a place for a number


def fill(folder: Path, files: dict[str, str]) -> Path:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def shell(folder: Path, command: str) -> None:
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command}\n{done.stdout}{done.stderr}")


def functions(template: str, count: int = FUNCTIONS) -> str:
    return "".join(template.replace("N", str(number)) + "\n" for number in range(count))


def python(folder: Path) -> Project:
    files = {".gitignore": "__pycache__\n.pytest_cache\n"}
    for n in PACKAGES:
        files[f"part{n}.py"] = functions("def fN(x): return sum(i * N for i in range(x))")
        files[f"test_part{n}.py"] = f"import part{n}\n" + functions(f"def test_N(): assert part{n}.fN(2) == N", 20)
    fill(folder, files)
    return "python -m pytest -q", "part0.py", "edit{} = 0"


def node(folder: Path) -> Project:
    files = {".gitignore": "node_modules\n", "package.json": '{"scripts": {"test": "node --test"}}'}
    files |= {f"node_modules/library/{n}.js": functions("exports.fN = x => x * N", 10) for n in range(5000)}
    for n in PACKAGES:
        files[f"part{n}.js"] = f"require('library/{n}')\n" + functions("exports.fN = x => x * N")
        test = f"require('node:test')('N', () => require('assert').equal(require('./part{n}').fN(1), N));"
        files[f"part{n}.test.js"] = functions(test, 20)
    fill(folder, files)
    return "npm test", "part0.js", "exports.edit{} = 0"


def cmake(folder: Path) -> Project:
    files = {f"part{n}.c": functions(f"int f{n}_N(int x) {{ return x * N; }}") for n in PACKAGES}
    lists = f"project(shop C)\nadd_executable(all_tests main.c {' '.join(files)})\nenable_testing()\n"
    files["CMakeLists.txt"] = f"cmake_minimum_required(VERSION 3.10)\n{lists}add_test(all all_tests)\n"
    files["main.c"] = "int f0_0(int);\nint main(void) { return f0_0(1); }\n"
    shell(fill(folder, files | {".gitignore": "build\n"}), "cmake -B build")
    return "cmake --build build && ctest --test-dir build", "part0.c", "int edit{};"


def go(folder: Path) -> Project:
    body = "func FN(x int) (s string) { for i := 0; i < x; i++ { s += fmt.Sprint(i, N) }; return }"
    module, proxy = "module example.com/library\n", folder.with_name("proxy")
    fill(proxy, {"example.com/library/@v/v1.0.0.mod": module})
    with zipfile.ZipFile(proxy / "example.com/library/@v/v1.0.0.zip", "w") as archive:
        archive.writestr("example.com/library@v1.0.0/go.mod", module)
        whole = functions(body, FUNCTIONS * len(PACKAGES))
        archive.writestr("example.com/library@v1.0.0/all.go", f'package library\nimport "fmt"\n{whole}')
    files = {f"part{n}/part.go": f'package part{n}\nimport "fmt"\n{functions(body)}' for n in PACKAGES}
    imports = "".join(f'import _ "example.com/shop/part{n}"\n' for n in PACKAGES)
    test = 'import "testing"\nimport "example.com/library"\nfunc TestAll(t *testing.T) { library.F1(2) }\n'
    files["shop_test.go"] = f"package shop\n{imports}{test}"
    files["go.mod"] = "module example.com/shop\ngo 1.19\nrequire example.com/library v1.0.0\n"
    shell(fill(folder, files), f"GOPROXY={proxy.as_uri()} GOSUMDB=off GOFLAGS=-modcacherw go mod tidy")
    return "go vet ./... && go test ./...", "part0/part.go", "func Edit{}() {{}}"


def rust(folder: Path) -> Project:
    body = "pub fn fN(x: u32) -> Vec<String> { (0..x).map(|i| (i * N).to_string()).collect() }"
    manifest = '[package]\nname = "{}"\nversion = "1.0.0"\nedition = "2021"\n'
    files = {f"src/part{n}.rs": functions(body, FUNCTIONS // 5) for n in PACKAGES}
    files["src/lib.rs"] = "".join(f"pub mod part{n};\n" for n in PACKAGES)
    library = fill(folder.with_name("library"), files | {"Cargo.toml": manifest.format("library")})
    shell(library, COMMIT)
    files["Cargo.toml"] = manifest.format("shop") + f'[dependencies]\nlibrary = {{ git = "{library.as_uri()}" }}\n'
    files["tests/all.rs"] = "#[test]\nfn all() { assert_eq!(shop::part0::f1(2), library::part0::f1(2)) }\n"
    fill(folder, files | {".gitignore": "/target\n"})
    return "cargo test --tests", "src/part0.rs", "pub fn edit{}() {{}}"


def seconds(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def compare(folder: Path, project: Project, sandbox: str, edits: "itertools.count[int]") -> tuple[float, float]:
    """The step goes first, so that the user's caches don't hold the edit yet."""
    check, file, line = project
    pairs = []
    with open_local(Config(), Options(sandbox=sandbox), rehearsal=False) as executor:

        def in_step(step: Step, root: Path) -> None:
            result = asyncio.run(executor.attempt(Assignment(step, root)))
            if not result.fields.get("passed"):
                sys.exit(f"{result.failure or (root / result.files['output.txt']).read_text()}")

        for edit in itertools.islice(edits, REPEATS):
            with (folder / file).open("a") as opened:
                print(line.format(edit), file=opened)
            root = Path.home() / f"run{edit}"
            copy = WorkingCopy(version=inputs.freeze("repo", "git", folder, root, "first"), keep=False)
            step = seconds(in_step, Step(member=None, prompt=check, works_on=copy), root)
            pairs.append((step, seconds(shell, folder, check)))
    return statistics.median(step for step, _ in pairs), statistics.median(own for _, own in pairs)


def main(home: Path) -> bool:
    rustup = os.environ.get("RUSTUP_HOME", str(Path.home() / ".rustup"))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    os.environ.clear()
    os.environ.update(HOME=str(home), PATH=path, RUSTUP_HOME=rustup, LANG="C.UTF-8")
    missed, edits = False, itertools.count()
    sandbox = sys.argv[1] if sys.argv[1:] else "bubblewrap"
    for make in (python, node, go, rust, cmake) if sandbox == "bubblewrap" else (python, node, go, rust):
        folder = home / "code" / make.__name__
        project = make(folder)
        shell(folder, f"{COMMIT} && {project[0]}")
        step, own = compare(folder, project, sandbox, edits)
        missed |= (over := sandbox == "bubblewrap" and step > 1.3 * own + 0.5)
        verdict = f"target {1.3 * own + 0.5:.2f} s{'; MISSED' if over else ''}"
        print(f"{make.__name__}: {step / own:.2f}x ({step:.2f} s against {own:.2f} s; {verdict})")
    return missed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch).resolve()))
