"""Versions of a `git` input.

A version's folder holds the files, `changes.patch`, and a git repository of our own making, in which the base
is the one commit and the files are staged. Git is handed every file as bytes and never reads a working tree,
so no hook, setting or attribute in one has any effect.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from agentteam.inputs import environments, git, ignoring, trees
from agentteam.inputs.checkouts import Checkout
from agentteam.inputs.disk import NEUTRAL_TIME, place
from agentteam.inputs.environments import Environments
from agentteam.inputs.trees import Entry
from agentteam.model import Access

PATCH = "changes.patch"
_GIT = ".repository"  # an input's name can't start with a dot
_ENVIRONMENTS = ".environments.json"
_BASE, _FOUND = "refs/heads/main", "refs/found"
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


def freeze(source: Path, target: Path, base: str | None) -> str:
    """Store the checkout around `source` at `target`. Without `base`, the base is the checkout as it is."""
    checkout = Checkout.around(source)
    lent = checkout.environments()
    paths, before = checkout.survey(None if base is None else checkout.start_of(base), lent)
    trees.store(checkout.files(paths), target)
    place(json.dumps(environments.find(checkout.top, lent).model_dump()), target.parent / _ENVIRONMENTS)
    rules = os.fsencode("".join(f"{rule}\n" for rule in (*ignoring.LITTER, *map(ignoring.exactly, lent))))
    hashing = checkout.git.line("rev-parse", "--show-object-format")
    _create(target.parent / _GIT, hashing, checkout.ignore_rules() + rules)
    unchanged = _files(target, lambda path, is_folder: not is_folder and path in before)
    _commit(target.parent / _GIT, _BASE, "Base", chain(unchanged, filter(None, before.values())))
    changed = _files(target, lambda path, is_folder: not is_folder and path not in before)
    return _record(target, changed, before)


def keep(edited: Path, target: Path, previous: Path, secrets: Sequence[str]) -> str:
    """Store an agent's copy at `target`. Its own `.git` is never looked at."""
    repository = target.parent / _GIT
    shutil.copytree(previous.parent / _GIT, repository, copy_function=_share)  # git never writes in place
    place(previous.parent / _ENVIRONMENTS, target.parent / _ENVIRONMENTS)
    lent = _environments(previous).inside
    with ignoring.ignored(edited, repository, trees.names(previous)) as ignored:
        found = trees.walk(edited, lambda path, is_folder: path in lent or ignored(path, is_folder))
        trees.store_edited((entry for entry in found if entry.mode != trees.FOLDER), target, previous, secrets)
    return _record(target, _files(target), None)


def stage(stored: Path, target: Path, inbox: Path, seen_as: Path) -> Access:
    trees.copy(stored, target)
    trees.copy(stored.parent / _GIT, target / ".git")
    place(stored.parent / PATCH, inbox / PATCH)
    access = environments.lend(_environments(stored), target, seen_as)
    os.utime(target, NEUTRAL_TIME)
    return access


def _environments(stored: Path) -> Environments:
    return Environments(**json.loads((stored.parent / _ENVIRONMENTS).read_bytes()))


def _share(source: str, target: str) -> None:
    if not trees.share(source, target):
        shutil.copy2(source, target)


def _files(stored: Path, skip: trees.Skip = lambda *_: False) -> Iterator[Entry]:
    return (entry for entry in trees.walk(stored, skip, trusted=True) if entry.mode != trees.FOLDER)


def _create(repository: Path, hashing: str, ignore_rules: bytes) -> None:
    """`hashing` is the user's, because `git apply` checks a binary file by its hash."""
    extension = "" if hashing == "sha1" else f"[extensions]\n\tobjectformat = {hashing}\n"
    place(_CONFIG.format(version=int(bool(extension))) + extension, repository / "config")
    place(f"ref: {_BASE}\n", repository / "HEAD")
    place("* -text -filter -ident !working-tree-encoding !diff\n", repository / "info/attributes")
    place(ignore_rules, repository / "info/exclude")
    for folder in ("objects", "refs"):
        (repository / folder).mkdir()


def _commit(repository: Path, ref: str, subject: str, files: Iterable[Entry], first: bytes = b"") -> None:
    def stream() -> Iterator[bytes]:
        yield f"commit {ref}\ncommitter agentteam <> {NEUTRAL_TIME[1]} +0000\n".encode()
        yield f"data {len(subject)}\n{subject}\n".encode() + first
        for file in files:
            yield b"M %o inline %b\ndata %d\n" % (file.mode, git.quote(file.path), len(file.data))
            yield file.data
        yield b"done\n"

    git.in_own(repository)("fast-import", "--quiet", "--force", "--done", "--depth=0", feed=stream())


def _record(stored: Path, files: Iterable[Entry], replaced: Iterable[str] | None) -> str:
    """Stage the base with `files` in place of the paths `replaced`, or of all. Returns the fingerprint."""
    repository = stored.parent / _GIT
    own = git.in_own(repository)
    dropped = [b"deleteall\n"] if replaced is None else [b"D %b\n" % git.quote(path) for path in replaced]
    first = f"from {_BASE}^0\n".encode() + b"".join(dropped)
    _commit(repository, _FOUND, "The files as this step found them", files, first)
    own("read-tree", _FOUND)
    place(own("diff-tree", "-p", "--binary", "--find-renames", _BASE, _FOUND), stored.parent / PATCH)
    for path in (repository, *repository.rglob("*")):
        os.utime(path, NEUTRAL_TIME)
    return own.line("rev-parse", _FOUND)
