"""Reading one state of the user's repository: its files, and what the changed ones were at the base."""

import hashlib
import logging
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from agentteam.core.errors import Rejected, UsageError
from agentteam.core.paths import within
from agentteam.core.text import one_line, plural, printable
from agentteam.inputs.files import credentials, trees
from agentteam.inputs.files.selection import Selection, matcher
from agentteam.inputs.files.trees import Entry
from agentteam.inputs.git import checkouts
from agentteam.inputs.git.checkouts import SUBMODULE, Checkout, Difference, GitObject

_LARGEST_POINTER = 1024  # bytes, by the specification of Git LFS
_BYTECODE = re.compile(r"(^|/)__pycache__/")


def filters(checkout: Checkout, paths: Sequence[str]) -> dict[str, str]:
    """The filter's name, for each of `paths` that has one."""
    return _attribute(checkout, "filter", paths)


def reencoded(checkout: Checkout, paths: Sequence[str]) -> dict[str, bytes]:
    """The files under `working-tree-encoding` as git would store them, which is in UTF-8."""
    found = {}
    for path in _attribute(checkout, "working-tree-encoding", paths):
        # Git fails on a file that isn't valid in its encoding, and that file then stays as it is.
        with TemporaryDirectory(prefix="agentteam-") as scratch, suppress(Rejected):
            apart = checkout.git.with_env(GIT_OBJECT_DIRECTORY=scratch)
            (found[path],) = apart.contents(_hashes(apart, [path], "-w"))
    return found


def _attribute(checkout: Checkout, name: str, paths: Sequence[str]) -> dict[str, str]:
    said = checkout.git("check-attr", "-z", "--stdin", name, feed=(os.fsencode(path) + b"\0" for path in paths))
    values = os.fsdecode(said).split("\0")[2::3]
    return {path: value for path, value in zip(paths, values, strict=True) if value not in ("unspecified", "unset")}


def unchanged(checkout: Checkout, stored: Mapping[str, GitObject]) -> set[str]:
    """The ordinary files on disk that git would store as the objects given, whatever their times say."""
    same = _hashing_to(checkout.git, stored)
    filtered = filters(checkout, [path for path in stored if path not in same])
    # git-lfs is never run, because it installs hooks and stores objects in `.git` even to answer a question.
    same |= _matching_pointers(checkout, {path: stored[path] for path, name in filtered.items() if name == "lfs"})
    if others := [path for path, name in filtered.items() if name != "lfs"]:
        # As in `git status`, a filter runs only where the size leaves a doubt. Size 0 marks a doubtful entry.
        sizes = _sizes_in_index(checkout)
        doubtful = [path for path in others if sizes.get(path) in (0, os.lstat(checkout.top / path).st_size)]
        filtering = checkouts.in_checkout(checkout.top, filters=True).with_env(**checkout.git.env)
        same |= _hashing_to(filtering, {path: stored[path] for path in doubtful})
    return same


def converting_line_ends(checkout: Checkout, paths: Sequence[str]) -> list[str]:
    """The files on disk whose line ends git changes when it stores them."""
    stored, raw = _hashes(checkout.git, paths), _hashes(checkout.git, paths, "--no-filters")
    return [path for path, one, other in zip(paths, stored, raw, strict=True) if one != other]


def _hashes(runner: checkouts.Git, paths: Iterable[str], *options: str) -> list[str]:
    lines = [checkouts.quote(path) + b"\n" for path in paths]
    return runner("hash-object", "--stdin-paths", *options, feed=lines).decode().split() if lines else []


def _hashing_to(runner: checkouts.Git, stored: Mapping[str, GitObject]) -> set[str]:
    return {path for path, found in zip(stored, _hashes(runner, stored), strict=True) if found == stored[path].id}


def _matching_pointers(checkout: Checkout, stored: dict[str, GitObject]) -> set[str]:
    pointers = {path: stored[path] for path, size in checkout.sizes(stored).items() if size < _LARGEST_POINTER}
    same = set()
    for path, pointer in zip(pointers, checkout.contents(pointers.values()), strict=True):
        with open(checkout.top / path, "rb") as file:
            if f"\noid sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}\n".encode() in pointer:
                same.add(path)
    return same


def _sizes_in_index(checkout: Checkout) -> dict[str, int]:
    """The size that each file had on disk when it was staged."""
    listing = os.fsdecode(checkout.git("ls-files", "-z", "--debug"))
    return {path: int(size) for path, size in re.findall(r"([^\0]+)\0[^\0]*?  size: (\d+)\t.*\n", listing)}


class Snapshot:
    """One state of a repository and of its checked-out submodules. Paths are relative to the top of the repository."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.checkout = Checkout.around(selection.folder)
        if selection.staged:
            self.checkout.use_index_of_hook()
        self.start, self.end = self.checkout.endpoints(selection)
        self.environments = self.checkout.environments()
        self.before: dict[str, Entry | None] = {}  # each changed path as it was, or None if it is new
        self.undiffed: dict[str, str] = {}  # the changes that no diff can show, in words
        self.included: list[str] = []  # files that only `include` has brought
        self.credentials: list[str] = []  # untracked credentials, which are left out
        self.nested: list[str] = []  # repositories inside this one that are no submodules
        self._overlooked: list[str] = []  # files whose local changes stay out
        self._reencoded: dict[str, bytes] = {}
        self._finder = credentials.Finder()
        self._too_large: dict[str, int] = {}
        self._outside_cone = 0
        self._excludes, self._includes = matcher(selection.exclude), matcher(selection.include)
        self.excluded: list[str] = []
        self._on_disk: set[str] = set()
        self._in_git: list[tuple[Checkout, dict[str, GitObject]]] = []
        self._is_real = cache(lambda folder: os.path.realpath(folder) == folder)
        self._add(self.checkout, "", self.start, self.end)

    @property
    def paths(self) -> list[str]:
        """The paths of all its files."""
        return sorted(self._on_disk.union(*(objects for _, objects in self._in_git)))

    @property
    def changed(self) -> list[str]:
        return sorted({*self.before, *self.undiffed})

    def files(self, wanted: Callable[[str], bool] = lambda _: True) -> Iterator[Entry]:
        for path in sorted(filter(wanted, self._on_disk)):
            yield self._load(path)
        for checkout, objects in self._in_git:
            chosen = {path: each for path, each in objects.items() if wanted(path)}
            for path, data in zip(chosen, checkout.contents(chosen.values()), strict=True):
                trees.check_depth(path)
                yield Entry(path, chosen[path].mode, data)

    def remarks(self) -> list[str]:
        """What the user should know about the copy."""
        found = []
        for verb, patterns, paths in (
            ("include", self.selection.include, self.included),
            ("exclude", self.selection.exclude, self.excluded),
        ):
            idle = [it for it in patterns if not it.startswith("!") and not any(map(matcher([it]), paths))]
            kind = "ignored file" if verb == "include" else "file"
            found += [f"{verb}d: {plural(len(paths), kind)}: {listed(paths)}"] if paths else []
            found += [f"{verb} '{one_line(it)}' matches no {kind}, from the top of the repository" for it in idle]
        found += self.withheld()
        if self._too_large:
            sizes = [f"{path} ({trees.megabytes(size)})" for path, size in self._too_large.items()]
            found.append(f"left out, as larger than {trees.megabytes(trees.FILE_BYTES)}: {listed(sizes)}")
        if self._outside_cone:
            found.append(f"left out, as outside the sparse checkout: {plural(self._outside_cone, 'unchanged file')}")
        return found

    def withheld(self) -> list[str]:
        """Lines for the plan about files on disk that the user may expect in the change, but that aren't in it."""
        kinds = [
            ("left out, as untracked credentials (--include brings one)", self.credentials),
            ("as staged, since git is told to overlook your changes (--include brings them)", self._overlooked),
            ("copied, but as a repository of its own no part of the change (run agentteam there)", self.nested),
        ]
        return [f"{what}: {listed(paths, 20)}" for what, paths in kinds if paths]

    def _add(self, checkout: Checkout, prefix: str, start: str | None, end: str | None) -> None:
        """Take in one repository, whose top is at `prefix`, and those inside it."""
        tracked, sparse, overlooked = checkout.index()
        local = _locally_changed(checkout, {path: tracked[path] for path in overlooked})
        differences = checkout.differences(start, end) if start else {}
        environments = self.environments if checkout is self.checkout else checkout.environments()
        if start and end:  # The state is a commit or the index, so the files come from git where they can.
            untracked: list[str] = []
            state = checkout.tree(start) | {path: new for path, (_, new) in differences.items()}
            smudged = _smudged(checkout, {path: it for path, it in tracked.items() if state.get(path) == it})
            tracked = {path: each for path, each in state.items() if each}
            from_git = tracked.keys() - (smudged - sparse - local - differences.keys())
        else:  # The state is the working tree.
            untracked = checkout.untracked(environments)
            secret = {path for path in untracked if self._finder.is_credential(checkout.top / path)}
            untracked = [path for path in untracked if path not in secret]
            brought = {path for path in secret | local if self._includes(prefix + path)}
            self._add_ignored(prefix, brought)
            self.credentials += (prefix + path for path in self._kept(prefix, secret - brought))
            self._overlooked += (prefix + path for path in sorted(local - brought) if not self._excludes(prefix + path))
            from_git = sparse | (local - brought)
            differences = {path: each for path, each in differences.items() if path not in brought}
            differences |= {path: Difference(None, None) for path in untracked if start and path not in differences}
        submodules = [path for path, each in tracked.items() if each.mode == SUBMODULE]
        names = [path for path in (*tracked, *untracked) if not path.endswith("/")]
        stored = {}
        for path in self._kept(prefix, set(names).difference(submodules)):
            if path in sparse and path not in differences:
                self._outside_cone += 1
            elif path in from_git:
                stored[path] = tracked[path]
            else:
                self._add_from_disk(prefix + path)
        self._add_from_git(checkout, prefix, stored)
        if self.selection.include:
            ignored = set(checkout.untracked(environments, ignored_too=True))
            self._add_ignored(prefix, ignored.difference(names, checkout.untracked(environments)))
        for folder in submodules:
            old = differences.pop(folder).old if folder in differences else tracked[folder]
            if old and old.mode != SUBMODULE:  # The submodule replaced a file.
                differences[folder], old = Difference(old, None), None
            inner = checkout.inner(folder)
            if start:
                self._add_submodule(inner, prefix + folder, old.id if old else None, tracked[folder].id, end)
            elif inner:
                self._add(inner, f"{prefix}{folder}/", None, None)
        for folder in (path for path in untracked if path.endswith("/")):
            differences.pop(folder, None)
            # Git sees none of a nested repository's files, so they aren't part of the change.
            if inner := checkout.inner(folder[:-1]):
                self._add(inner, prefix + folder, None, None)
                self.nested += [prefix + folder] if start and self._overlaps(prefix + folder[:-1]) else []
        self._add_changes(checkout, prefix, {p: it for p, it in differences.items() if self._counts(prefix + p)})

    def _kept(self, prefix: str, paths: set[str]) -> Iterator[str]:
        """Yield the paths that are neither excluded nor bytecode, and note the excluded ones."""
        for path in sorted(paths):
            if self._excludes(prefix + path):
                self.excluded.append(prefix + path)
            elif not _BYTECODE.search(path):
                yield path

    def _counts(self, path: str) -> bool:
        """Whether a difference there is part of the change."""
        return within(path, *self.selection.paths or ["."]) and not (self._excludes(path) or _BYTECODE.search(path))

    def _overlaps(self, folder: str) -> bool:
        return self._counts(folder) or any(within(path, folder) for path in self.selection.paths)

    def _add_from_disk(self, path: str) -> None:
        full = os.path.join(self.checkout.top, path)
        # Like git, skip a file whose folder has been replaced by a link.
        if not (self._is_real(os.path.dirname(full)) and os.path.lexists(full)):
            return
        status = os.lstat(full)
        if status.st_size > trees.FILE_BYTES:
            self._too_large[path] = status.st_size
        elif not stat.S_ISDIR(status.st_mode):
            self._on_disk.add(path)

    def _add_from_git(self, checkout: Checkout, prefix: str, objects: dict[str, GitObject]) -> None:
        kept = {}
        for path, size in checkout.sizes(objects).items():
            if any(part.lower() in ("", ".", "..", ".git") for part in path.split("/")):
                raise Rejected(f"The commit holds the path `{one_line(path)}`, which git refuses to check out.")
            if size > trees.FILE_BYTES:
                self._too_large[prefix + path] = size
            else:
                kept[prefix + path] = objects[path]
        if kept:
            self._in_git.append((checkout, kept))

    def _add_ignored(self, prefix: str, paths: set[str]) -> None:
        for path in self._kept(prefix, {path for path in paths if self._includes(prefix + path)}):
            self._add_from_disk(prefix + path)
            if prefix + path in self._on_disk:
                self.included.append(prefix + path)

    def _add_submodule(self, inner: Checkout | None, path: str, old: str | None, new: str, end: str | None) -> None:
        """Add a submodule. Its files are compared if both commits are available, or else the move is only named."""
        start = None
        if inner and not end:
            start, new = old and inner.commit(old), inner.start_of("HEAD")
            self._add(inner, f"{path}/", start or new, None)
        elif inner and inner.commit(new):
            start = old and inner.commit(old)
            self._add(inner, f"{path}/", start or new, new)
        if old != new and not start and self._counts(path):
            move = f"moved from commit {old} to" if old else "added at commit"
            self.undiffed[path] = f"submodule, {move} {new}"

    def _add_changes(self, checkout: Checkout, prefix: str, differences: dict[str, Difference]) -> None:
        """Record the old side of each change as this checkout writes files: with its line ends and its modes."""
        stored = {path for _, objects in self._in_git for path in objects}
        # Git lists a file with an id of zeros if its time has changed, without having compared its content.
        unread = {
            path: old
            for path, (old, new) in differences.items()
            if old and new and old.mode == new.mode != trees.LINK and not new.id.strip("0")
            if prefix + path in self._on_disk or prefix + path in self._too_large
        }
        for path in unchanged(checkout, unread):
            del differences[path]
        on_disk = [path for path in differences if prefix + path in self._on_disk]
        files = [path for path in on_disk if _is_ordinary(checkout.top / path)]
        self._reencoded |= {prefix + path: data for path, data in reencoded(checkout, files).items()}
        olds = {path: old for path, (old, _) in differences.items() if old and old.mode != SUBMODULE}
        sizes = checkout.sizes(olds)
        for path, (old, _) in differences.items():
            full = prefix + path
            if size := self._too_large.get(full) or (sizes.get(path, 0) > trees.FILE_BYTES and sizes[path]):
                self.undiffed[full] = f"too large to compare, {size:,} bytes"
                olds.pop(path, None)
                continue
            if old and old.mode == SUBMODULE:
                self.undiffed[full] = f"submodule, removed at commit {old.id}"
            if full in self._on_disk or full in stored:
                self.before[full] = None
        crlf = {}
        for (path, old), data in zip(olds.items(), checkout.contents(olds.values()), strict=True):
            was, new = Entry(prefix + path, old.mode, data), differences[path].new
            if was.path in self._on_disk:
                now = self._load(was.path)
                if new and new.mode == old.mode:  # Git sees no change of mode, perhaps because `core.fileMode` is off.
                    was = was._replace(mode=now.mode)
                if was == now:
                    del self.before[was.path]
                    continue
                if b"\r\n" in now.data and b"\r" not in was.data and now.mode != trees.LINK:
                    crlf[path] = was
            self.before[was.path] = was
        for path in converting_line_ends(checkout, list(crlf)):
            self.before[prefix + path] = crlf[path]._replace(data=crlf[path].data.replace(b"\n", b"\r\n"))

    def _load(self, path: str) -> Entry:
        entry = trees.load(os.path.join(self.checkout.top, path), None, path, trusted=True)
        return entry._replace(data=self._reencoded.get(path, entry.data))


def _locally_changed(checkout: Checkout, staged: dict[str, GitObject]) -> set[str]:
    """The files among these that differ on disk from what is staged."""
    files = {path: each for path, each in staged.items() if each.mode != SUBMODULE}
    ordinary = {path: each for path, each in files.items() if _is_ordinary(checkout.top / path)}
    return files.keys() - unchanged(checkout, ordinary) if files else set()


def _smudged(checkout: Checkout, staged: dict[str, GitObject]) -> set[str]:
    """The files under a filter whose usable form is on disk, where git has only a pointer or ciphertext."""
    filtered = {path: staged[path] for path in filters(checkout, list(staged))}
    if not filtered:
        return set()
    present = {path: each for path, each in filtered.items() if _is_ordinary(checkout.top / path)}
    touched = present.keys() & checkout.git.fields("diff-files", "--name-only", "--ignore-submodules=all")
    return (present.keys() - touched) | unchanged(checkout, {path: present[path] for path in touched})


def _is_ordinary(path: Path) -> bool:
    return os.path.isfile(path) and os.path.realpath(path) == str(path)


def listed(names: Sequence[str], most: int = 5) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(one_line(name) for name in names[:most]) + rest


def take(selection: Selection) -> Snapshot:
    """Like `Snapshot(selection)`, but a failure is reported as the user's error."""
    try:
        return Snapshot(selection)
    except Rejected as error:
        raise UsageError(f"Can't use {printable(str(selection.folder))}: {error}") from None


def is_untracked_credential(file: Path) -> bool:
    return credentials.Finder().is_credential(file) and not _is_tracked(file)


def without_credentials(entries: Iterable[Entry], folder: Path, include: Sequence[str]) -> Iterator[Entry]:
    """The entries of a plain folder without its untracked credentials, which are named to the user."""
    finder, is_included, found = credentials.Finder(), matcher(include), []
    for entry in entries:
        file = folder / entry.path
        if not is_included(entry.path) and finder.is_credential(file) and not _is_tracked(file):
            found.append(entry.path)
        else:
            yield entry
    announce_credentials(found, folder)


def announce_credentials(paths: Iterable[str], folder: Path) -> None:
    if names := ", ".join(map(one_line, paths)):
        logging.getLogger("agentteam").warning(
            "Left out of %s, as untracked credentials: %s. To send one, name the file itself, or track it in git.",
            one_line(str(folder), 700),
            one_line(names, 1000),
        )


def _is_tracked(file: Path) -> bool:
    with suppress(Rejected):
        literal = checkouts.in_checkout(file.parent).with_env(GIT_LITERAL_PATHSPECS="1")
        # Any other tag marks a file whose local changes git is told to overlook.
        return literal("ls-files", "-v", "--", file.name).startswith(b"H ")
    return False
