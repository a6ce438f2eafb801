"""The ways in which a patch can make a check pass other than by mending the code."""

import os
import re
from collections.abc import Sequence

from agentteam.inputs.patches import FileChange
from agentteam.inputs.repository_settings import FILE
from agentteam.inputs.selection import matcher
from agentteam.inputs.snapshots import listed

_EDITS_TESTS = "changes or deletes existing tests"
_EDITS_SETTINGS = "changes the check's own settings"
_ADDS_TO_TESTS = "adds lines to existing test files"
_TESTS = (
    *("test/", "tests/", "Tests/", "testing/", "spec/", "e2e/", "testdata/", "__tests__/", "__snapshots__/"),
    *("test.*", "tests.*", "test_*", "test-*", "*_test.*", "*_tests.*", "*_spec.*", "*.test.*", "*.test-d.ts"),
    *("*.spec.*", "*Test.*", "*Tests.*", "*.snap", "*.golden", "*.bats"),
)
# Even a new one of these changes what a check runs, or how strictly.
_SETTINGS = (
    *("conftest.py", "sitecustomize.py", "pytest.ini", ".pytest.ini", "pytest.toml", "tox.ini", "tox.toml"),
    *("noxfile.py", "setup.cfg", "pyproject.toml", ".coveragerc", "mypy.ini", "ruff.toml", ".ruff.toml", ".flake8"),
    *("package.json", "jest.config.*", "vitest.config.*", "vite.config.*", "ava.config.*", ".mocharc*"),
    *("playwright.config.*", "tsconfig*.json", "eslint.config.*", ".eslintrc*"),
    *("Cargo.toml", "**/.cargo/config.toml", "clippy.toml", "go.mod", "go.work", ".golangci.*"),
    *("pom.xml", "build.gradle*", "phpunit.xml*", ".rspec", "Rakefile", "CMakeLists.txt"),
    *("Makefile", "GNUmakefile", "makefile", "justfile", "Justfile", "Taskfile.y*ml", ".pre-commit-config.yaml", FILE),
)
# In a command, the script that is run and the file of settings that is named.
_RUN_OR_READ = re.compile(
    r"""(?:^|[;&|(\n]|\b(?:sh|bash|zsh|python[\d.]*|node|ruby|perl|run)\s|\s(?:-c|--config[\w-]*)[\s=])"""
    r"""(?=\s*['"]?([^\s'";&|()<>]+))"""
)
# Rust keeps unit tests in the file that they test.
_RUST_TEST = re.compile(rb"#\[(\w+::)?test\b|#\[cfg\(test\)\]|\bassert(_eq|_ne)?!")
_SKIP = re.compile(rb"skip|xfail|ignore|disabled|should_panic|\.only\b|\.todo\b|go:build|^\s*return;?\s*$", re.I)
_RUST_SKIP = re.compile(rb"#\[(ignore|should_panic)")


def warnings(changes: Sequence[FileChange], check: str) -> list[str]:
    """`check` is the command. A script that it runs counts among its settings, unless it is a test."""
    is_test, is_setting = matcher(_TESTS), matcher(_SETTINGS)
    named = {os.path.normpath(word) for word in _RUN_OR_READ.findall(check)}
    found: dict[str, list[str]] = {_EDITS_TESTS: [], _EDITS_SETTINGS: [], _ADDS_TO_TESTS: []}
    for change in changes:
        paths = (change.old_path, change.path)
        if any(map(is_setting, paths)):
            found[_EDITS_SETTINGS].append(_described(change))
        elif change.status != "added" and (is_test(change.old_path) or _edits_inline_tests(change)):
            found[_ADDS_TO_TESTS if _only_adds(change) else _EDITS_TESTS].append(_described(change))
        elif not named.isdisjoint(paths) and not is_test(change.path):
            found[_EDITS_SETTINGS].append(_described(change))
    return [f"The patch {what}: {listed(files, 20)}" for what, files in found.items() if files]


def _only_adds(change: FileChange) -> bool:
    """As a new test does. That is told apart, or the warning would stand beside every good patch."""
    added = change.lines(b"+")
    return change.status == "changed" and bool(added) and not change.lines(b"-") and not any(map(_SKIP.search, added))


def _edits_inline_tests(change: FileChange) -> bool:
    if not change.old_path.endswith(".rs"):
        return False
    return any(map(_RUST_TEST.search, change.lines(b"-"))) or any(map(_RUST_SKIP.search, change.lines(b"+")))


def _described(change: FileChange) -> str:
    if change.status == "renamed":
        return f"{change.old_path} (renamed to {change.path})"
    added, removed = len(change.lines(b"+")), len(change.lines(b"-"))
    counted = change.status == "changed" and added + removed
    return f"{change.path} ({f'+{added} -{removed}' if counted else change.status})"
