"""A patch, file by file, the shorter form of it that agents read, and the dependencies that its files declare."""

import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from agentteam.core.text import one_line, plural

LONGEST_DIFF = 500_000  # bytes of one file's diff that are still pasted
_LOCK_FILES = (
    "*.lock",
    "*.lockfile",
    "*.lock.json",
    "*.lock.hcl",
    "*-lock.json",
    "*-lock.yaml",
    "*-lock.yml",
    "go.sum",
    "go.work.sum",
    "npm-shrinkwrap.json",
    "Package.resolved",
    "pylock*.toml",
)
_GENERATED = ("*.min.js", "*.min.css", "*.js.map", "*.css.map")
_STATUSES = {"A": "added", "D": "deleted", "R": "renamed"}
_STRUCTURED = ("pyproject.toml", "Cargo.toml", "pixi.toml", "package.json", "composer.json")
# For each other kind of manifest, a pattern for a dependency's name.
_DEPENDENCIES = {
    "*requirements*.txt": r"^([A-Za-z][\w.-]*)(?![\w.+:-])",  # An address alone has no name.
    "go.mod": r"^(?:require)?\s+(\S+) v",
    "Gemfile": r"^\s*gem [\"'](.+?)[\"']",
    "*.gemspec": r"dependency\W+([\w-]+)",
    "pom.xml": r"<artifactId>(.+?)</",
    "build.gradle*": r"[\"']([\w.-]+:[\w.-]+)[:\"']",
}


@dataclass(frozen=True)
class FileChange:
    path: str
    old_path: str  # the same, unless it was renamed
    status: str  # added, deleted, renamed or changed
    diff: bytes

    def lines(self, sign: bytes) -> list[bytes]:
        """The lines that it adds (`+`) or removes (`-`)."""
        hunks = (section.partition(b"\n@@ ")[2] for section in _sections(self.diff))
        return [line[1:] for each in hunks for line in each.split(b"\n")[1:] if line.startswith(sign)]

    @property
    def unreadable(self) -> str | None:
        """Why agents aren't shown this file's diff, such as "lock file". None if they are shown it."""
        name = os.path.basename(self.path)
        if b"\nGIT binary patch\n" in self.diff:
            return "binary"
        if any(fnmatchcase(name, pattern) for pattern in _LOCK_FILES):
            return "lock file"
        if any(fnmatchcase(name, pattern) for pattern in _GENERATED):
            return "generated"
        return "too long to paste" if len(self.diff) > LONGEST_DIFF else None


def split(patch: bytes, name_status: Sequence[str]) -> list[FileChange]:
    """`name_status` holds the fields that `git diff -z --name-status` gives for the same change."""
    sections = iter(_sections(patch))
    fields, changes = iter(name_status), []
    for status in fields:
        old_path = next(fields)
        path = next(fields) if status.startswith("R") else old_path
        diff = next(sections)
        if status == "T":  # a file that becomes a link is written as a deletion and an addition
            diff += next(sections)
        changes.append(FileChange(path, old_path, _STATUSES.get(status[0], "changed"), diff))
    return changes


def _sections(patch: bytes) -> list[bytes]:
    return re.split(rb"^(?=diff --git )", patch, flags=re.MULTILINE)[1:]


def abridged(changes: Sequence[FileChange], files: Path, undiffed: Mapping[str, str]) -> bytes:
    """The patch as agents get it: unreadable diffs are left out and named at the top. `files` is the tree after it."""
    named = dict(undiffed)
    for change in changes:
        if change.unreadable:
            size = "" if change.status == "deleted" else f", now {os.lstat(files / change.path).st_size:,} bytes"
            origin = f" from {one_line(change.old_path, 700)}" if change.status == "renamed" else ""
            named[change.path] = f"{change.unreadable}, {change.status}{origin}{size}"
    lines = [f"# {one_line(path, 700)}: {about}\n" for path, about in sorted(named.items())]
    if lines:
        lines.insert(0, "# Also part of the change, but only named here. For a text, see `git diff HEAD -- PATH`.\n")
    return "".join(lines).encode() + b"".join(change.diff for change in changes if not change.unreadable)


def size(changes: Sequence[FileChange], undiffed: Mapping[str, str]) -> str:
    """The size of a change, as in `3 files, +40 -2 lines`."""
    pasted = [change for change in changes if not change.unreadable]
    added, removed = (sum(len(change.lines(sign)) for change in pasted) for sign in (b"+", b"-"))
    named = len(changes) - len(pasted) + len(undiffed)
    rest = f"; {plural(named, 'file')} named, not pasted" if named else ""
    return f"{plural(len(changes) + len(undiffed), 'file')}, +{added:,} -{removed:,} lines{rest}"


def is_manifest(path: str) -> bool:
    return os.path.basename(path) in _STRUCTURED or bool(_pattern_for(path))


def dependencies(path: str, data: bytes) -> set[str]:
    """The names of the dependencies that a manifest declares."""
    text = data.decode("utf-8-sig", "replace")
    if pattern := _pattern_for(path):
        return set(re.findall(pattern, text, re.MULTILINE))
    with suppress(ValueError, RecursionError):
        return set(_declared(tomllib.loads(text) if path.endswith(".toml") else json.loads(text)))
    return set()


def _pattern_for(path: str) -> str | None:
    return next((pattern for kind, pattern in _DEPENDENCIES.items() if fnmatchcase(f"/{path}", f"*/{kind}")), None)


def _declared(value: Any, is_list: bool = False) -> Iterator[str]:
    """Find the tables and lists of dependencies at any depth. A table may hold named groups of them."""
    if isinstance(value, list) and is_list:
        yield from (match[0] for each in value if isinstance(each, str) and (match := re.match(r"[\w.-]+", each)))
    for key, inner in value.items() if isinstance(value, dict) else ():
        if is_list and not isinstance(inner, list):
            yield key
        else:
            yield from _declared(inner, is_list or bool(re.search("ependenc(ies$|y-groups)|^require(s|-dev)?$", key)))
