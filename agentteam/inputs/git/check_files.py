"""Which files of a repository decide whether a check passes: its tests, its settings and the scripts that it runs.

A patch can make a check pass by editing those files instead of the code. A `run` phase can therefore restore them to
their state in the base before it runs, or spoil all the other changed files to learn whether the check reads them.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache

from agentteam.inputs.files.selection import matcher
from agentteam.inputs.git.patches import FileChange
from agentteam.inputs.git.repository_settings import FILE

# A syntax error in every common language and data format.
SPOILED = b")]} This file was made unusable on purpose, to see whether the check reads it. {[(\"'\n"

_TESTS = (
    *("test/", "tests/", "Tests/", "/testing/", "spec/", "e2e/", "testdata/", "__tests__/", "__snapshots__/"),
    *("test.*", "tests.*", "test_*", "test-*", "*_test.*", "*_tests.*", "*_spec.*", "*.test.*", "*.test-d.ts"),
    *("*.spec.*", "*Test.*", "*Tests.*", "*.snap", "*.golden", "*.bats"),
)
# Even a new one of these changes what a check runs, or how strictly.
_SETTINGS = (
    *("conftest.py", "sitecustomize.py", "usercustomize.py", "pytest.py", "unittest.py", "pytest.ini"),
    *(".pytest.ini", "pytest.toml", "tox.ini", "tox.toml", "noxfile.py", "setup.cfg", "pyproject.toml"),
    *(".coveragerc", "mypy.ini", "ruff.toml", ".ruff.toml", ".flake8"),
    *("package.json", ".npmrc", "jest.config.*", "jest.setup.*", "vitest.config.*", "vitest.setup.*"),
    *("vite.config.*", "ava.config.*", ".mocharc*", "playwright.config.*", "tsconfig*.json", "eslint.config.*"),
    *(".eslintrc*", "Cargo.toml", "**/.cargo/config.toml", "clippy.toml", "go.mod", "go.work", ".golangci.*"),
    *("pom.xml", "build.gradle*", "phpunit.xml*", ".rspec", "Rakefile", "CMakeLists.txt", "meson.build"),
    *("Makefile", "GNUmakefile", "makefile", "*.mk", "justfile", "Justfile", "Taskfile.y*ml"),
    *(".pre-commit-config.yaml", FILE),
)

# Rust keeps unit tests in the file that they test. This finds them at the top level of a file that rustfmt laid out.
_RUST_TESTS = re.compile(
    rb"""^(?:\#\[.*\n)*                                    # any other attributes
         \#\[(?:cfg\((?:all\((?:[^()\n]*,\ *)?)?|\w+::)?   # what may come before the word: cfg(, cfg(all(unix, tokio::
         test\b.*\]
         \s*?(?:.*\n)*?(?:\}|\w.*[;}])[ \t\r]*(?:\n|\Z)    # the item, up to the first unindented line that ends it""",
    re.MULTILINE | re.VERBOSE,
)
_SCRIPT_NAME = re.compile(r"[^.]*|.*\.(sh|bash|zsh|py|[cm]?[jt]s|rb|pl|php|lua|R)")
_PROGRAM = re.compile(r"\.(py|[cm]?[jt]sx?|rb|go|rs|java|kt|scala|php|exs|lua|R|pl|t|sh|bats|dart|swift|cs|c|cc|cpp)$")
_HELPER = re.compile(r"(^|/)((fixtures?|helpers?|support|testdata|data)/|(conftest|__init__|\w*_helper)\.\w+$)")
_SETTINGS_NAME = re.compile(r".*\.(ini|toml|cfg|json|ya?ml|xml|[cm]?js)")
# A word after which a script's name stands: an interpreter, a variable that names one, or a command that runs another.
_RUNNER = re.compile(
    r"(.*/)?((ba|z|da)?sh|python[\d.]*|node|deno|bun|tsx|ts-node|ruby|perl|php|lua|Rscript)"
    r"|\$(\w*PYTHON\w*|PY|NODE|SHELL|BASH|RUBY|PERL)|sys\.executable|process\.execPath"
    r"|\.|source|exec|env|time|timeout|run|if|then|else|do|!"
    r"|.*\.(call|check_call|run|system|execSync|spawnSync)"
)
# An assignment or a time limit may stand between those words and the script, as in `timeout 30 ./test.sh`.
_PREFIX = re.compile(r"\w+=.*|[\d.]+[smh]?")
_BULLET = re.compile(r"^\s*([-*]|\d+\.) ")

_matcher = cache(matcher)


def is_test(path: str) -> bool:
    return _matcher(_TESTS)(path)


def is_setting(path: str) -> bool:
    return _matcher(_SETTINGS)(path)


def runnable_tests(paths: Collection[str]) -> list[str]:
    """The files to name to a test runner.

    Folders of tests also hold helpers and data. So if any file has the usual name of a test, only such files count.
    """
    programs = [path for path in paths if is_test(path) and _PROGRAM.search(path) and not _HELPER.search(path)]
    return [path for path in programs if is_test(os.path.basename(path))] or programs


@dataclass(frozen=True)
class Base:
    """A repository before a patch."""

    paths: Collection[str]
    read: Callable[[str], bytes]


@dataclass
class CheckFiles:
    """A patch's files, sorted by what they are to one check."""

    judges: list[str] = field(default_factory=list)  # tests, settings and scripts that the patch touches
    exempt: list[str] = field(default_factory=list)  # those among them that were allowed to change
    code: list[str] = field(default_factory=list)  # all the others


def sort_changes(
    changes: Sequence[FileChange], command: str, base: Base, read_new: Callable[[str], bytes], allowed: str = ""
) -> CheckFiles:
    """Sort a patch's files by what they are to the check `command`.

    `allowed` lists files, folders or patterns that may change, separated by commas or on lines of their own.
    """
    check, found = _Check(base), CheckFiles()
    check.follow(command, "")
    patterns, had_tests = _patterns(allowed), any(map(is_test, base.paths))
    for change in changes:
        for path in dict.fromkeys((change.old_path, change.path)):
            is_new = path not in base.paths
            is_judge = is_test(path) or is_setting(path) or path in check.scripts
            if is_new and (check.names(path) or (is_test(path) and not is_setting(path) and not had_tests)):
                # The check waits for this file, so taking it away again would fail every patch.
                if not is_judge:
                    found.code.append(path)
                continue
            if is_judge or (not is_new and _changes_inline_tests(path, change, base, read_new)):
                may_change = any(fnmatchcase(path, it) or f"{path}/".startswith(f"{it}/") for it in patterns)
                (found.exempt if may_change else found.judges).append(path)
            if not is_judge and path == change.path:
                found.code.append(path)
    return found


def has_inline_tests(path: str) -> bool:
    return path.endswith(".rs") and not is_test(path)


def with_inline_tests_of(original: bytes, edited: bytes) -> bytes:
    """The edited code, with the original's tests in place of its own."""
    return _RUST_TESTS.sub(b"", edited).rstrip() + b"\n\n" + b"".join(_RUST_TESTS.findall(original))


def _changes_inline_tests(path: str, change: FileChange, base: Base, read_new: Callable[[str], bytes]) -> bool:
    if not has_inline_tests(path) or change.status != "changed":
        return False
    return _RUST_TESTS.findall(base.read(path)) != _RUST_TESTS.findall(read_new(path))


def _patterns(allowed: str) -> list[str]:
    """Agents write paths as list items, in backticks, from their own folder, or with a test's name after them."""
    items = (_BULLET.sub("", item).strip().strip("`'\" ").partition("::")[0] for item in re.split(r"[,\n]", allowed))
    paths = [os.path.normpath(item) for item in items if item]
    return [*paths, *(path.removeprefix("repo/") for path in paths)]


class _Check:
    """Follows a command through the scripts, make targets and package scripts that it runs in the base."""

    def __init__(self, base: Base) -> None:
        self.scripts: set[str] = set()
        self._base = base
        self._words: set[str] = set()
        self._followed: set[tuple[str, str]] = set()

    def names(self, path: str) -> bool:
        """Whether the check names this new file, or a new folder that holds it."""
        folders = [f"{word}/" for word in self._words if path.startswith(f"{word}/")]
        return path in self._words or any(not any(it.startswith(each) for it in self._base.paths) for each in folders)

    def follow(self, script: str, folder: str, *, shell_only: bool = False) -> None:
        if (script, folder) in self._followed:
            return
        self._followed.add((script, folder))
        folders = [folder, ""]
        for words, is_captured in _commands(script):
            if words[0] == "cd" and words[1:]:
                folders = [*_paths(words[1], [folders[0], ""]), *folders]
            self._words |= {path for word in words for path in _paths(word.partition("::")[0], folders)}
            self._follow_targets(words, folders)
            # A program whose output the check examines is what is being tested.
            for word in () if is_captured else _started(words):
                for path in _paths(word, folders):
                    # A test that sources a file outside the tests imports the code under test.
                    if is_test(path) or not (shell_only and words[0] in (".", "source")):
                        self._add_script(path, shell_only)

    def _add_script(self, path: str, shell_only: bool) -> None:
        if path not in self._base.paths:
            return
        text = self._base.read(path).decode(errors="replace")
        if not shell_only or path.endswith(".sh"):
            self.scripts.add(path)
            # A test starts the program under test, so only a test's own shell scripts are followed further.
            self.follow(text, os.path.dirname(path), shell_only=is_test(path))

    def _follow_targets(self, words: Sequence[str], folders: Sequence[str]) -> None:
        for index, word in enumerate(words):
            names = [it for it in words[index + 1 :] if not it.startswith("-") and "=" not in it]
            if word in ("make", "$MAKE", "just"):
                files = ("justfile", "Justfile") if word == "just" else ("GNUmakefile", "makefile", "Makefile")
                for text, folder in self._read_first(files, [*names, *folders]):
                    self.follow(_recipes(text, [it for it in names if it != folder]), folder)
            elif word in ("npm", "pnpm", "yarn", "bun"):
                for text, folder in self._read_first(("package.json",), folders):
                    self.follow(_package_scripts(text, names), folder)
            elif word in ("tox", "nox"):
                for text, folder in self._read_first(("tox.ini",) if word == "tox" else ("noxfile.py",), folders):
                    self.follow(text, folder)

    def _read_first(self, names: Sequence[str], folders: Sequence[str]) -> list[tuple[str, str]]:
        paths = (path for folder in folders for name in names for path in _paths(name, [folder]))
        path = next((it for it in paths if it in self._base.paths), None)
        return [(self._base.read(path).decode(errors="replace"), os.path.dirname(path))] if path else []


def _commands(script: str) -> Iterator[tuple[list[str], bool]]:
    """The words of each simple command, and whether a pipe, a substitution or a file captures its output."""
    script = re.sub(r"\$[({](\w+)[)}]", r"$\1", script.replace("\\\n", " "))
    script = re.sub(r"\$\([^()\n]*\)|`[^`\n]*`", "$OUTPUT", re.sub(r"(?m)(^|\s)#.*", "", script))
    for pipeline in re.split(r"&&|\|\||[;\n]", script):
        stages = re.sub(r"\d?>&\d", "", pipeline).split("|")
        for number, stage in enumerate(stages, 1):
            is_piped = any(not re.match(r"\s*(tee|tail|head|cat)\b", later) for later in stages[number:])
            saved = re.search(r"(?<!2)>\s*([^\s/>]\S*|/tmp/\S+)", stage)
            if words := [word.lstrip("@") for word in re.findall(r"""[^\s"'()\[\],<>{}]+""", stage)]:
                yield words, is_piped or bool(saved and script.count(saved[1]) > 1)


def _started(words: Sequence[str]) -> Iterator[str]:
    """The scripts and the files of settings that one command names."""
    expects_script = True
    for before, word in zip(("", *words), words, strict=False):
        option, _, value = word.rpartition("=")
        if re.fullmatch(r"-c|--config[\w-]*|--rcfile", option or before) and _SETTINGS_NAME.fullmatch(value):
            yield value
        elif before == "-m" and expects_script:
            yield from (word.replace(".", "/") + ending for ending in (".py", "/__main__.py"))
            expects_script = False
        elif word in ("-n", "--check"):  # the interpreter only checks the file's syntax
            expects_script = False
        elif not (word.startswith("-") or _PREFIX.fullmatch(word)):
            if expects_script and _SCRIPT_NAME.fullmatch(os.path.basename(word)):
                yield word
            expects_script = bool(_RUNNER.fullmatch(word))


def _paths(word: str, folders: Sequence[str]) -> list[str]:
    """What a word may mean from the top of the repository. A variable at its start may stand for any of the folders."""
    word = re.sub(r"^(\$\w+)?/", "", word)
    return [os.path.normpath(os.path.join(folder, word)) for folder in folders]


def _recipes(makefile: str, targets: Sequence[str]) -> str:
    """The commands of these targets of a Makefile or justfile and of their prerequisites; by default of the first."""
    found = re.findall(r"(?m)^(\w[^:=\n]*):(?!=)(.*)\n((?:[ \t].*\n?|\n)*)", makefile.replace("\\\n", " "))
    rules = [(name, needs.split(), recipe) for names, needs, recipe in found for name in names.split()]
    wanted = list(targets) or [name for name, _, _ in rules[:1]]
    for target in wanted:
        wanted += {need for name, needs, _ in rules if name == target for need in needs} - set(wanted)
    return "\n".join(recipe for name, _, recipe in rules if name in wanted)


def _package_scripts(package_json: str, names: Sequence[str]) -> str:
    try:
        scripts = json.loads(package_json)["scripts"]
        return "\n".join(scripts.get(when + name, "") for name in names for when in ("pre", "", "post"))
    except (ValueError, LookupError, TypeError, AttributeError):
        return ""
