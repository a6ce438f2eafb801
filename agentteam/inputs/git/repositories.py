"""Versions of a `git` input.

A version's folder holds the files, `changes.patch`, and a git repository of our own making, in which the base
is the one commit and the files are staged. Git is handed every file as bytes and never reads a working tree,
so no hook, setting or attribute in one has any effect.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from agentteam.core.model import Access, Frozen
from agentteam.inputs import toolchains
from agentteam.inputs.files import trees
from agentteam.inputs.files.disk import NEUTRAL_TIME, place, remove, write
from agentteam.inputs.files.trees import LINK, PLAIN, PROGRAM, Entry
from agentteam.inputs.git import applying, check_files, checkouts, patches
from agentteam.inputs.git.checkouts import BASE, FOUND, INDEX, OWN_FOLDER, Checkout
from agentteam.inputs.git.selection import Selection, as_rule
from agentteam.inputs.git.snapshots import Snapshot
from agentteam.inputs.toolchains import Environments
from agentteam.inputs.toolchains.finding import Workspace

# MERGED: Making `git describe` say in a copy what it says in the user's checkout, since builds take their version
# MERGED: from it.


# The nearest annotated tag, the nearest of any kind, and the nearest that setuptools-scm and others would take.
_KINDS = ((), ("--tags",), ("--tags", "--match", "*[0-9]*"), ("--tags", "--match", "v*"))
_WHO = f"agentteam <> {NEUTRAL_TIME[1]} +0000"
_PAST = "refs/past"


def imitate(checkout: Checkout, revision: str, repository: Path, branch: str) -> None:
    """Put the nearest tags as far behind `branch`, by empty commits, as they are behind `revision`."""
    depths: dict[str, int] = {}
    annotated, short_id = None, ""
    for kind in _KINDS if checkout.git.line("for-each-ref", "--count=1", "refs/tags") else ():
        if found := re.fullmatch(r"(.+)-(\d+)-g(\w+)", checkout.git.maybe("describe", "--long", *kind, revision) or ""):
            depths[found[1]], short_id = int(found[2]), found[3]
            annotated = annotated if kind else found[1]
    if not depths:
        return
    own, deepest = checkouts.in_own(repository), max(depths.values())
    stream = []
    for depth in range(deepest, -1, -1):
        subject = "Not copied" if depth else "Base"
        stream.append(f"commit {_PAST}\nmark :{depth + 1}\ncommitter {_WHO}\ndata {len(subject)}\n{subject}\n")
    stream.append(f'M 040000 {own.line("rev-parse", f"{branch}^{{tree}}")} ""\n')
    for tag, depth in depths.items():
        start = f"from :{depth + 1}\n"
        stream.append(
            f"tag {tag}\n{start}tagger {_WHO}\ndata 0\n" if tag == annotated else f"reset refs/tags/{tag}\n{start}"
        )
    own("fast-import", "--quiet", feed=[part.encode(errors="surrogateescape") for part in stream])
    base = own.line("rev-parse", _PAST)
    (repository / _PAST).unlink()
    if min(depths.values()) or (annotated and depths[annotated]):
        # The version ends in the user's commit id. Git accepts that as another name of the base, given the object.
        commit = checkout.git("--no-replace-objects", "cat-file", "commit", f"{revision}^{{commit}}")
        known_as = own("hash-object", "-w", "-t", "commit", "--literally", "--stdin", feed=[commit]).decode().strip()
        place(f"{base}\n", repository / "refs/replace" / known_as)
        own("config", "core.abbrev", str(len(short_id)))
        base = known_as
    for ref in (branch, *(f"refs/tags/{tag}" for tag, depth in depths.items() if not depth and tag != annotated)):
        (repository / ref).write_text(f"{base}\n")


# MERGED: Versions of a `git` input.  A version's folder holds the files, `changes.patch`, and a git repository of
# MERGED: our own making, in which the base is the one commit and the files are staged. Git is handed every file as
# MERGED: bytes and never reads a working tree, so no hook, setting or attribute in one has any effect.


PATCH = "changes.patch"
_ENVIRONMENTS = ".environments.json"
_DETAILS = ".details.json"
_ABRIDGED = ".abridged.patch"  # what steps get, where the whole patch holds more than they could read
_CONFIG = """\
[core]
\trepositoryformatversion = {version}
\tbare = false
[user]
\tname = agent
\temail = agent@localhost
[gc]
\tauto = 0
"""


class _Details(Frozen):
    """What the files of a version don't tell."""

    included: tuple[str, ...] = ()  # ignored files, which no edit changes and no patch holds
    undiffed: dict[str, str] = {}  # changes that no diff can show
    remarks: tuple[str, ...] = ()


def freeze(selection: Selection, target: Path) -> str:
    """Store the selected state at `target`. If it holds no change, it is its own base."""
    snapshot = Snapshot(selection)
    checkout, before, repository = snapshot.checkout, snapshot.before, target.parent / OWN_FOLDER
    trees.store(snapshot.files(), target)
    details = _Details(included=tuple(snapshot.included), undiffed=snapshot.undiffed, remarks=tuple(snapshot.remarks()))
    place(json.dumps(details.model_dump()), target.parent / _DETAILS)
    workspace = Workspace(checkout.top, snapshot.paths, checkout.ignored())
    found = toolchains.find(workspace, snapshot.environments, checkout.worktrees())
    place(json.dumps(found.model_dump()), target.parent / _ENVIRONMENTS)
    exact = map(checkouts.exactly, (*found.lent, *snapshot.included, *snapshot.credentials))
    rules = "".join(f"{rule}\n" for rule in (*checkouts.LITTER, *map(as_rule, selection.exclude), *exact))
    hashing = checkout.git.line("rev-parse", "--show-object-format")
    _create(repository, hashing, checkout.ignore_rules() + os.fsencode(rules))
    unchanged = _files(target, without={*before, *snapshot.included})
    _commit(repository, BASE, "Base", chain(unchanged, filter(None, before.values())))
    imitate(checkout, "HEAD" if snapshot.end in (None, INDEX) else str(snapshot.end), repository, BASE)
    if selection.patch:
        applying.apply_to_copy(selection.patch, target)
        for path in (target, *target.rglob("*")):
            os.utime(path, NEUTRAL_TIME, follow_symlinks=False)
        return _record(target, _files(target, without=set(snapshot.included)), None)
    return _record(target, _files(target, without=set(snapshot.paths).difference(before)), before)


def keep(edited: Path, target: Path, previous: Path, secrets: Sequence[str]) -> str:
    """Store an agent's copy at `target`. Its own `.git` is never looked at."""
    repository, details = target.parent / OWN_FOLDER, _details(previous)
    shutil.copytree(previous.parent / OWN_FOLDER, repository, copy_function=_share)  # git never writes in place
    found_before = environments_of(previous)
    place(json.dumps(found_before.model_dump()), target.parent / _ENVIRONMENTS)
    place(json.dumps(details.model_dump()), target.parent / _DETAILS)
    not_its_own = {*found_before.lent, *details.included}
    tracked = {each for path in checkouts.in_own(repository).fields("ls-files") for each in (path, *_parents(path))}
    with checkouts.ignored(edited, repository, tracked) as ignored:
        found = trees.walk(edited, lambda path, is_folder: path in not_its_own or ignored(path, is_folder))
        files = (entry for entry in found if entry.mode != trees.FOLDER)
        trees.store_edited(_with_included(files, previous, details.included), target, previous, secrets)
    return _record(target, _files(target, without=set(details.included)), None)


def stage(
    stored: Path, target: Path, inbox: Path, seen_as: Path, restore: Sequence[str] = (), spoil: Sequence[str] = ()
) -> Access:
    trees.copy(stored, target)
    if restore:
        _restore(stored, target, restore)
    for path in spoil:
        _replace(target, Entry(path, PROGRAM if os.access(target / path, os.X_OK) else PLAIN, check_files.SPOILED))
    trees.copy(stored.parent / OWN_FOLDER, target / ".git")
    abridged = stored.parent / _ABRIDGED
    place(abridged if abridged.exists() else stored.parent / PATCH, inbox / PATCH)
    access = toolchains.lend(environments_of(stored), target, seen_as)
    os.utime(target, NEUTRAL_TIME)
    return access


def _restore(stored: Path, target: Path, paths: Sequence[str]) -> None:
    """Put these files of the copy back as they are in the base, and delete those that the base lacks."""
    own, base = checkouts.in_own(stored.parent / OWN_FOLDER), _base_files(stored)
    for path in sorted(paths, key=base.__contains__):  # deletions first, since a folder may have replaced a file
        if path not in base:
            remove(target / path)
            continue
        mode, blob = base[path]
        data = own("cat-file", "blob", blob)
        if check_files.has_inline_tests(path) and (edited := _read(target, path)):
            data = check_files.with_inline_tests_of(data, edited)
        _replace(target, Entry(path, mode, data))


def _replace(top: Path, file: Entry) -> None:
    """Write a file into a copy without following a link, which an agent may have put in place of a folder."""
    for folder in reversed(list(_parents(file.path))):
        if (top / folder).is_symlink() or not (top / folder).is_dir():
            remove(top / folder)
            (top / folder).mkdir()
    remove(top / file.path)
    if file.mode == LINK:
        os.symlink(file.data, top / file.path)
    else:
        write(top / file.path, file.data, file.mode & 0o777)


def _read(top: Path, path: str) -> bytes:
    return b"" if (top / path).is_symlink() or not (top / path).is_file() else (top / path).read_bytes()


def _base_files(stored: Path) -> dict[str, tuple[int, str]]:
    """The mode and the object id of each file in the base."""
    listed = (
        line.partition("\t") for line in checkouts.in_own(stored.parent / OWN_FOLDER).fields("ls-tree", "-r", BASE)
    )
    return {path: (int(about.split()[0], 8), about.split()[2]) for about, _, path in listed}


def sort_changes(stored: Path, command: str, allowed: str = "") -> check_files.CheckFiles:
    """The version's changed files, by what they are to the check that `command` runs."""
    own, files = checkouts.in_own(stored.parent / OWN_FOLDER), _base_files(stored)
    base = check_files.Base(files, lambda path: own("cat-file", "blob", files[path][1]))
    return check_files.sort_changes(changes(stored), command, base, lambda path: _read(stored, path), allowed)


def changes(stored: Path) -> list[patches.FileChange]:
    """The version's patch, file by file."""
    names = checkouts.in_own(stored.parent / OWN_FOLDER).fields(
        "diff-tree", "-r", "--name-status", "--find-renames", BASE, FOUND
    )
    return patches.split((stored.parent / PATCH).read_bytes(), names)


def describe(stored: Path) -> list[str]:
    """For the plan: the size of the change, and what the copy has or lacks against the user's expectation."""
    found, details = changes(stored), _details(stored)
    size = [f"change: {patches.size(found, details.undiffed)}"] if found or details.undiffed else []
    return [*size, *details.remarks, *toolchains.describe(environments_of(stored))]


def _with_included(files: Iterable[Entry], previous: Path, included: Sequence[str]) -> Iterator[Entry]:
    """Included files stay the user's, or a check could pass on an edit that the patch doesn't hold."""
    seen = set()
    for file in files:
        seen.add(file.path)
        yield file
    for path in included:
        if os.path.lexists(previous / path) and seen.isdisjoint(_parents(path)):
            yield trees.load(str(previous / path), None, path, trusted=True)


def _parents(path: str) -> Iterator[str]:
    while path := os.path.dirname(path):
        yield path


def _details(stored: Path) -> _Details:
    file = stored.parent / _DETAILS
    return _Details(**json.loads(file.read_bytes())) if file.exists() else _Details()


def environments_of(stored: Path) -> Environments:
    return toolchains.load(stored.parent / _ENVIRONMENTS, stored)


def _share(source: str, target: str) -> None:
    if not trees.share(source, target):
        shutil.copy2(source, target)


def _files(stored: Path, without: set[str]) -> Iterator[Entry]:
    found = trees.walk(stored, lambda path, is_folder: not is_folder and path in without, trusted=True)
    return (entry for entry in found if entry.mode != trees.FOLDER)


def _create(repository: Path, hashing: str, ignore_rules: bytes) -> None:
    """`hashing` is the user's, because `git apply` checks a binary file by its hash."""
    extension = "" if hashing == "sha1" else f"[extensions]\n\tobjectformat = {hashing}\n"
    place(_CONFIG.format(version=int(bool(extension))) + extension, repository / "config")
    place(f"ref: {BASE}\n", repository / "HEAD")
    place("* -text -filter -ident !working-tree-encoding !diff\n", repository / "info/attributes")
    place(ignore_rules, repository / "info/exclude")
    for folder in ("objects", "refs"):
        (repository / folder).mkdir()


def _commit(repository: Path, ref: str, subject: str, files: Iterable[Entry], first: bytes = b"") -> None:
    def stream() -> Iterator[bytes]:
        yield f"commit {ref}\ncommitter agentteam <> {NEUTRAL_TIME[1]} +0000\n".encode()
        yield f"data {len(subject)}\n{subject}\n".encode() + first
        for file in files:
            yield b"M %o inline %b\ndata %d\n" % (file.mode, checkouts.quote(file.path), len(file.data))
            yield file.data
        yield b"done\n"

    checkouts.in_own(repository)("fast-import", "--quiet", "--force", "--done", "--depth=0", feed=stream())


def _record(stored: Path, files: Iterable[Entry], replaced: Iterable[str] | None) -> str:
    """Stage the base with `files` in place of the paths `replaced`, or of all. Returns the fingerprint."""
    repository = stored.parent / OWN_FOLDER
    own = checkouts.in_own(repository)
    dropped = [b"deleteall\n"] if replaced is None else [b"D %b\n" % checkouts.quote(path) for path in replaced]
    first = f"from {BASE}^0\n".encode() + b"".join(dropped)
    _commit(repository, FOUND, "The files as this step found them", files, first)
    own("read-tree", FOUND)
    place(own("diff-tree", "-p", "--binary", "--find-renames", BASE, FOUND), stored.parent / PATCH)
    found, undiffed = changes(stored), _details(stored).undiffed
    if undiffed or any(change.unreadable for change in found):
        place(patches.abridged(found, stored, undiffed), stored.parent / _ABRIDGED)
    for path in (repository, *repository.rglob("*")):
        os.utime(path, NEUTRAL_TIME)
    return own.line("rev-parse", FOUND)
