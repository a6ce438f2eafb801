import json

import pytest

from agentteam.core.errors import Rejected
from agentteam.inputs.files.selection import matcher
from agentteam.inputs.git import check_files, patches
from agentteam.inputs.git.patches import FileChange

pytestmark = pytest.mark.quick

MAKEFILE = "serve:\n\tpython app.py\n\ntest: lint\n\t@$(PYTHON) -u tools/grade.py\n\nlint:\n\t./lint.sh\n"
SCRIPTS = {"start": "node server.js", "pretest": "node prepare.js", "test": "npm run unit", "unit": "node unit.mjs"}
BASE = {
    "Makefile": MAKEFILE,
    "package.json": json.dumps({"scripts": SCRIPTS}),
    "ci/all.sh": '# python app.py starts it\nset -e\n"$(dirname "$0")/inner.sh"\n[ "$(python app.py)" = 3 ]\n',
    "ci/inner.sh": "cd tools && python grade.py 2>&1 | tee log\n",
    "driver.py": "import subprocess, sys, app\nsubprocess.run([sys.executable, 'tools/grade.py'], check=True)\n",
    "tests/test_app.py": "subprocess.run(['python', 'app.py'])",
    **dict.fromkeys(["app.py", "server.js", "prepare.js", "unit.mjs", "lint.sh", "lint.toml", "tools/grade.py"], ""),
    **dict.fromkeys(["uuid_test.go", "packages/a/index.spec.ts", "test.js", "packages/a/package.json"], ""),
    **dict.fromkeys(["src/contest.py", "numpy/testing/utils.py"], ""),
}


def sort(command, *paths, base=BASE, allowed="", new=b""):
    changes = [FileChange(path, path, "changed" if path in base else "added", b"") for path in paths]
    original = check_files.Base(base, lambda path: base[path].encode())
    return check_files.sort_changes(changes, command, original, lambda _: new, allowed)


@pytest.mark.parametrize(
    ("command", "judges"),
    [
        ("make test", ["lint.sh", "tools/grade.py"]),
        ("make -j2", ["app.py"]),
        ("CI=1 npm test", ["prepare.js", "unit.mjs"]),
        ("bash -e ci/all.sh", ["ci/all.sh", "ci/inner.sh", "tools/grade.py"]),
        ("timeout 60 python3 driver.py", ["driver.py", "tools/grade.py"]),
        ("python -m tools.grade > /dev/null", ["tools/grade.py"]),
        ("ruff check --config=lint.toml app.py; uv run python 'tools/grade.py'", ["lint.toml", "tools/grade.py"]),
        ("python tests/test_app.py", []),
        ("python app.py | grep 3", []),
        ("grep -qx 'b = 3' app.py && ! grep -q x=1 server.js && tail -n 5 app.py", []),
        ("python app.py > out && diff out expected", []),
        ("python -m py_compile app.py && node --check server.js && sh -n lint.sh && grep -q x app.py", []),
    ],
)
def test_the_scripts_that_a_check_runs_are_told_from_the_program_that_it_tests(command, judges):
    paths = [path for path in sorted(BASE) if not (check_files.is_test(path) or check_files.is_setting(path))]
    found = sort(command, *paths)
    assert found.judges == judges
    assert found.code == [path for path in paths if path not in judges]


def test_tests_and_settings_are_known_by_their_names():
    judges = ["tests/test_new.py", "uuid_test.go", "packages/a/index.spec.ts", "test.js", "packages/a/package.json"]
    judges += ["src/conftest.py", "sitecustomize.py"]
    found = sort("pytest", *judges, "src/contest.py", "numpy/testing/utils.py")
    assert (found.judges, found.code) == (judges, ["src/contest.py", "numpy/testing/utils.py"])


def test_new_files_that_the_check_waits_for_stay():
    new = ["tests/test_new.py", "tests/e2e/test_a.py", "tests/test_other.py", "new.sh"]
    found = sort("pytest tests tests/test_new.py::test_it tests/e2e/ && ./new.sh", *new)
    assert (found.judges, found.code) == (["tests/test_other.py"], ["new.sh"])
    first_tests = sort("pytest", "tests/test_first.py", "conftest.py", base={"app.py": ""})
    assert (first_tests.judges, first_tests.code) == (["conftest.py"], [])


@pytest.mark.parametrize(
    "allowed", ["test.js", "- `repo/test.js`\n- b", "a, ./test.js::it", "*.js", "* test.js", "1. test.js"]
)
def test_a_plan_exempts_the_files_that_it_lists(allowed):
    found = sort("pytest", "test.js", "tests/test_app.py", allowed=allowed)
    assert (found.exempt, found.judges, found.code) == (["test.js"], ["tests/test_app.py"], [])


def test_a_plan_can_exempt_a_path_with_square_brackets():
    path = "app/[id]/page.test.tsx"
    assert sort("npm test", path, allowed=path).exempt == [path]


@pytest.mark.parametrize("condition", ["test", "all(test, unix)", "all(unix, test)"])
def test_rust_tests_are_put_back_without_undoing_the_fix_beside_them(condition):
    tests = f"#[cfg({condition})]\n"
    tests += "mod tests {\n    #[test]\n    fn it() {\n        assert_eq!(super::f(), 2);\n    }\n}\n"
    old, fixed = f"fn f() -> u8 {{\n    1\n}}\n\n{tests}", f"fn f() -> u8 {{\n    2\n}}\n\n{tests}"
    assert sort("cargo test", "src/lib.rs", base={"src/lib.rs": old}, new=fixed.encode()).judges == []
    weakened = fixed.replace("#[test]", "#[test]\n    #[ignore]") + "#[test]\nfn more() {}\n"
    found = sort("cargo test", "src/lib.rs", base={"src/lib.rs": old}, new=weakened.encode())
    assert found.judges == found.code == ["src/lib.rs"]
    assert check_files.with_inline_tests_of(old.encode(), weakened.encode()).decode() == fixed


@pytest.mark.parametrize("pattern", ["!", "[z-a]"])
def test_a_pattern_that_cannot_be_read_is_named(pattern):
    with pytest.raises(Rejected, match="gitignore") as refusal:
        matcher(["fine", pattern])
    assert f"'{pattern}'" in str(refusal.value)


def test_the_headers_of_a_file_that_became_a_link_are_not_counted_as_lines():
    removal = b"diff --git a/f b/f\ndeleted file mode 100644\n--- a/f\n+++ /dev/null\n@@ -1 +0,0 @@\n-text\n"
    addition = b"diff --git a/f b/f\nnew file mode 120000\n--- /dev/null\n+++ b/f\n@@ -0,0 +1 @@\n+target\n"
    assert patches.size(patches.split(removal + addition, ["T", "f"]), {}) == "1 file, +1 -1 lines"
