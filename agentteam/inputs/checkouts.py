"""The user's checkout: which files count, and what they were at the base. Only `apply` writes to it."""

import io
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile

from agentteam.errors import Rejected, UsageError
from agentteam.inputs import git, ignoring, trees
from agentteam.inputs.trees import Entry
from agentteam.paths import data_folder
from agentteam.text import one_line, printable

_SUBMODULE = "160000"
Before = dict[str, Entry | None]  # paths that may differ from the base: what they were, or None if new


class Checkout:
    def __init__(self, top: Path) -> None:
        self.top = top
        self.git = git.in_checkout(top)

    @classmethod
    def around(cls, folder: Path) -> "Checkout":
        try:
            return cls(Path(git.in_checkout(folder).line("rev-parse", "--show-toplevel")))
        except Rejected as error:
            if "not a git repository" in str(error):
                raise Rejected("It is not in a git repository. Go to one, or run `git init`.") from None
            raise

    def start_of(self, base: str) -> str:
        """The commit where the checkout left `base`. Before the first commit, an empty tree."""
        if base == "HEAD":
            return self._commit("HEAD") or self.git.line("hash-object", "-t", "tree", "--stdin")
        shown = one_line(base)
        if not (commit := self._commit(base)):
            hint = f"Did you mean 'origin/{shown}'?" if self._commit(f"origin/{base}") else "See `git branch -a`."
            raise Rejected(f"The base '{shown}' is no branch, tag or commit here. {hint}")
        if not (common := self.git.maybe("merge-base", commit, "HEAD")):
            raise Rejected(f"HEAD shares no history with '{shown}'. In a shallow clone, run `git fetch --unshallow`.")
        return common

    def _commit(self, name: str) -> str | None:
        if name.startswith("-"):
            return None
        commit = self.git.maybe("rev-parse", "--verify", "--quiet", f"{name}^{{commit}}")
        return commit if commit and commit.isalnum() else None

    def environments(self) -> list[str]:
        """Virtual environments and `node_modules` folders that git doesn't track."""
        untracked = (path.rstrip("/") for path in self.git.fields("ls-files", "--others", "--directory"))
        return [
            path
            for path in untracked
            if os.path.isfile(self.top / path / "pyvenv.cfg")
            or (os.path.basename(path) == "node_modules" and os.path.isdir(self.top / path))
        ]

    def ignore_rules(self) -> bytes:
        """The rules that stand outside the tree: the user's own, then this clone's."""
        config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        own = self.git.maybe("config", "--path", "core.excludesFile") or f"{config}/git/ignore"
        files = [self.top / own, self.top / self.git.line("rev-parse", "--git-path", "info/exclude")]
        return b"".join(file.read_bytes() + b"\n" for file in files if os.path.isfile(file))

    def survey(self, start: str | None, without: Sequence[str]) -> tuple[list[str], Before]:
        """Tracked and untracked paths, those of submodules too, and how they differ from `start`."""
        runs = os.path.relpath(data_folder().resolve(), self.top)  # holds other steps' work
        rules = [*ignoring.LITTER, *map(ignoring.exactly, [*without, runs])]
        untracked = self.git.fields("ls-files", "--others", "--exclude-standard", *(f"-x{r}" for r in rules))
        staged = [line.split("\t", 1) for line in self.git.fields("ls-files", "--stage")]
        paths = {path for _, path in staged} | {path for path in untracked if not path.endswith("/")}
        before: Before = dict.fromkeys(untracked) | self._changes(start) if start else {}
        nested = [path for about, path in staged if about.startswith(_SUBMODULE)]
        for folder in nested + [path[:-1] for path in untracked if path.endswith("/")]:
            if os.path.realpath(self.top / folder) == str(self.top / folder) and os.path.exists(
                self.top / folder / ".git"
            ):
                inner = Checkout(self.top / folder)
                found, was = inner.survey(start and self._start_inside(inner, folder, start), ())
                paths |= {f"{folder}/{path}" for path in found}
                for path, entry in was.items():
                    before[f"{folder}/{path}"] = entry and entry._replace(path=f"{folder}/{path}")
        return sorted(filter(_counts, paths)), {path: was for path, was in before.items() if _counts(path)}

    def _start_inside(self, inner: "Checkout", folder: str, start: str) -> str:
        recorded = self.git.maybe("rev-parse", "--verify", "--quiet", f"{start}:{folder}")
        return (recorded and inner._commit(recorded)) or inner.start_of("HEAD")

    def files(self, paths: Sequence[str]) -> Iterator[Entry]:
        """Those of `paths` that exist. Behind a folder that has become a link, git sees nothing either."""
        is_real = cache(lambda folder: os.path.realpath(folder) == folder)
        for path in paths:
            full = os.path.join(self.top, path)
            if is_real(os.path.dirname(full)) and os.path.lexists(full):
                entry = trees.load(full, None, path, trusted=True)
                if entry.mode != trees.FOLDER:
                    yield entry

    def _changes(self, start: str) -> Before:
        """The old side of each change, written as this checkout writes files: its line ends, its modes."""
        changes = _diff(self.git, start)
        for path in self._unchanged_under_filter(list(changes), start):
            del changes[path]
        old = {path: about for path, about in changes.items() if about[0] not in ("000000", _SUBMODULE)}
        blobs = io.BytesIO(self.git("cat-file", "--batch", feed=(f"{a[2]}\n".encode() for a in old.values())))
        before: Before = dict.fromkeys(changes)
        crlf = []
        for path, (old_mode, new_mode, *_) in old.items():
            size = blobs.readline().split()[-1]
            if not size.isdigit():
                raise Rejected(f"This clone lacks the base's `{one_line(path)}`. Run `git diff {start}` once.")
            was = Entry(path, int(old_mode, 8), blobs.read(int(size) + 1)[:-1])
            for now in self.files([path]):
                if old_mode == new_mode:  # as git sees it, which may be told to disregard modes
                    was = was._replace(mode=now.mode)
                if b"\r\n" in now.data and b"\r" not in was.data and now.mode != trees.LINK:
                    crlf.append(was)
            before[path] = was
        return before | {was.path: was._replace(data=was.data.replace(b"\n", b"\r\n")) for was in self._converted(crlf)}

    def _unchanged_under_filter(self, paths: Sequence[str], start: str) -> set[str]:
        """Those that seem changed only because their filter is off.

        Git compares a file by content if it is as new as the index. Against a fresh copy of that, it doesn't.
        """
        said = self.git("check-attr", "-z", "--stdin", "filter", feed=(os.fsencode(p) + b"\0" for p in paths))
        values = said.split(b"\0")[2::3]
        filtered = {path for path, value in zip(paths, values, strict=True) if value not in (b"unspecified", b"unset")}
        index = self.top / self.git.line("rev-parse", "--git-path", "index")
        if not filtered or not index.exists():
            return set()
        with NamedTemporaryFile() as copy:
            shutil.copyfile(index, copy.name)
            os.utime(copy.name, (time.time() + 2,) * 2)
            fresh = replace(self.git, env={**self.git.env, "GIT_INDEX_FILE": copy.name})
            return filtered - _diff(fresh, start).keys()

    def _converted(self, entries: Sequence[Entry]) -> list[Entry]:
        """Those whose line ends git changes when it stores them."""
        if not entries:
            return []
        paths = [git.quote(entry.path) + b"\n" for entry in entries]
        stored = self.git("hash-object", "--stdin-paths", feed=paths).split()
        raw = self.git("hash-object", "--stdin-paths", "--no-filters", feed=paths).split()
        return [entry for entry, one, other in zip(entries, stored, raw, strict=True) if one != other]


def _diff(checkout: git.Git, start: str) -> dict[str, list[str]]:
    """For each path that may have changed: its old and new mode, then its old hash."""
    raw = checkout.fields("diff-index", "--no-renames", "--ignore-submodules=all", start, "--")
    return {path: about[1:].split() for about, path in zip(raw[::2], raw[1::2], strict=True)}


def _counts(path: str) -> bool:
    return not re.search(r"(^|/)__pycache__/", path)


def differs(folder: Path, base: str) -> bool:
    """Whether the checkout around `folder` holds any change since `base`."""
    try:
        checkout = Checkout.around(folder)
        paths, before = checkout.survey(checkout.start_of(base), checkout.environments())
        now = set(checkout.files([path for path in paths if path in before]))
    except Rejected as error:
        raise UsageError(f"Can't use {printable(str(folder))}: {error}") from None
    return now != set(filter(None, before.values()))


def apply(patch: Path, folder: Path) -> None:
    """Apply all of `patch` to the working tree around `folder`, or none of it."""
    try:
        Checkout.around(folder).git("apply", "--whitespace=nowarn", str(patch.absolute()))
    except Rejected as error:
        raise UsageError(f"The patch was not applied, and is kept at {patch}. {error}") from None
