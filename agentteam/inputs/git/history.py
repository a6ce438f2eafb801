"""Gives a stored repository its real history, and lets runs share the git objects that they have in common.

Runs share whole pack files by hard link, so each run's folder is complete in itself and deleting one never harms
another. A folder of further links, `packs/` in the data folder, lets a new run find the packs of earlier ones.
"""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from agentteam.core.errors import Rejected
from agentteam.core.paths import data_folder
from agentteam.inputs.files import trees
from agentteam.inputs.git.checkouts import BASE, Checkout, Git

MOST_COMMITS = 1000
MOST_BYTES = 300 * trees.MB  # of older versions of files, since every step gets a copy of them
_SMALLEST_SHARED = 100_000  # bytes; a smaller pack is cheaper to write again than to look through
# Builds take their version from the nearest tag, and different tools mean different tags by that.
_KINDS_OF_TAG = ((), ("--tags",), ("--tags", "--match", "*[0-9]*"), ("--tags", "--match", "v*"))


def attach(own: Git, checkout: Checkout, commit: str, most: int) -> int:
    """Put up to `most` commits, from `commit` backwards, behind the base. Returns how many the copy has.

    `own` is the stored repository, and must be able to read the checkout's objects.
    """
    commits: list[str] = []
    while most and not commits:
        commits, cut = _ancestors(checkout, commit, most)
        (own.cwd / "shallow").write_text("".join(f"{each}\n" for each in cut))
        if not _is_complete_and_small(own, commit):
            commits, most = [], most // 10
    if not (commits and cut):
        (own.cwd / "shallow").unlink(missing_ok=True)
    if commits:
        _rebase(own, commit)
    _copy_tags(own, checkout, commit, set(commits))
    return len(commits)


def _ancestors(checkout: Checkout, commit: str, most: int) -> tuple[list[str], list[str]]:
    """The newest commits, and those among them whose parents are left out."""
    listed = checkout.git("--no-replace-objects", "rev-list", "--parents", f"--max-count={most}", commit, "--")
    kept, with_parents = {commit}, set()
    for child, *parents in map(str.split, listed.decode().splitlines()):
        if child in kept and len(kept) + len(set(parents) - kept) <= most:
            kept.update(parents)
            with_parents.add(child)
    return list(kept), sorted(kept - (with_parents - checkout.shallow_commits()))


def _is_complete_and_small(own: Git, commit: str) -> bool:
    """A partial clone may lack the older files, and a repository of large binary files may have too many."""
    sizes = [own.maybe("rev-list", "--objects", "--disk-usage", start, "--") for start in (commit, f"{BASE}^{{tree}}")]
    return bool(sizes[0] and sizes[1] and int(sizes[0]) - int(sizes[1]) <= MOST_BYTES)


def _rebase(own: Git, commit: str) -> None:
    """The base becomes the commit itself if their files are equal, and otherwise one more commit on top of it."""
    tree, committed = own.line("rev-parse", f"{BASE}^{{tree}}", f"{commit}^{{tree}}").split()
    stream = f"reset {BASE}\nfrom {commit}\n"
    if tree != committed:
        when, subject = own.line("log", "-1", "--format=%ct", commit, "--"), "The files as they are in the checkout"
        header = f"commit {BASE}\ncommitter agentteam <> {when} +0000\ndata {len(subject)}\n{subject}\n"
        stream = f'{header}from {commit}\nM 040000 {tree} ""\n'
    own("fast-import", "--quiet", "--force", feed=[stream.encode()])


def _copy_tags(own: Git, checkout: Checkout, commit: str, commits: set[str]) -> None:
    """Copy the tags of the commits that the copy has. A nearest tag that is older goes on the oldest commit."""
    listed = checkout.git("for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
    found = [os.fsdecode(line).split(" ") for line in listed.splitlines()]
    # This follows a tag of a tag all the way, and answers "missing" for a tag that leads to no commit.
    tagged = own("cat-file", "--batch-check=%(objectname)", feed=(f"{it}^{{commit}}\n".encode() for it, _ in found))
    tags = {
        ref: target for (target, ref), end in zip(found, tagged.decode().splitlines(), strict=True) if end in commits
    }
    (own.cwd / "packed-refs").write_bytes(os.fsencode("".join(f"{target} {ref}\n" for ref, target in tags.items())))
    if not found or (commits and not (own.cwd / "shallow").exists()):
        return
    nearest = [checkout.git.maybe("describe", "--abbrev=0", *kind, commit) for kind in _KINDS_OF_TAG]
    oldest = own.line("rev-list", "--first-parent", "--max-parents=0", BASE, "--")
    # Plain `git describe` sees only annotated tags, so the tag that it found must be annotated in the copy too.
    stream = [
        f"tag {tag}\nfrom {oldest}\ntagger agentteam <> 0 +0000\ndata 0\n"
        if tag == nearest[0]
        else f"reset refs/tags/{tag}\nfrom {oldest}\n"
        for tag in dict.fromkeys(nearest)
        if tag and f"refs/tags/{tag}" not in tags
    ]
    own("fast-import", "--quiet", feed=map(os.fsencode, stream))


def pack(own: Git, family: Sequence[object]) -> bool:
    """Gather all that the repository needs into its own packs, linking to those of earlier runs of the same `family`.

    Returns whether a linked pack also holds other objects, which a step must never get.
    """
    packs, shared = own.cwd / "objects/pack", _shared_folder() / hashlib.sha256(repr(family).encode()).hexdigest()[:16]
    missing = set(own("rev-list", "--objects", "--no-object-names", "--all").split())
    wanted, kept, has_others = frozenset(missing), set(), False
    forget_unused_packs()
    for index, held in _shared_packs(own, shared):
        # A pack is worth linking if at least half of its objects are needed.
        if 2 * len(held & missing) >= len(held) and _link_pack(index, packs):
            kept.add(index.stem)
            missing -= held
            has_others |= not held <= wanted
    if missing:
        feed = (each + b"\n" for each in sorted(missing))
        name = own("-c", "pack.compression=1", "pack-objects", "--quiet", "--window=0", str(packs / "pack"), feed=feed)
        new = packs / f"pack-{name.decode().strip()}.idx"
        kept.add(new.stem)
        if new.with_suffix(".pack").stat().st_size >= _SMALLEST_SHARED:
            shared.parent.mkdir(0o700, parents=True, exist_ok=True)  # Like the runs, it is private to the user.
            shared.mkdir(exist_ok=True)
            _link_pack(new, shared)
    for path in packs.iterdir():
        if path.stem not in kept:
            path.unlink()
    return has_others


def forget_unused_packs() -> None:
    """Free the space of the shared packs that no run links to any more."""
    for path in _shared_folder().glob("*/pack-*"):
        with suppress(FileNotFoundError):
            if path.stat().st_nlink == 1:
                path.unlink()


def _shared_folder() -> Path:
    return data_folder() / "packs"


def _shared_packs(own: Git, folder: Path) -> Iterator[tuple[Path, set[bytes]]]:
    """Each pack's index file and the ids of its objects, the largest first."""
    indexes = {}
    for path in folder.glob("*.idx"):
        with suppress(FileNotFoundError):  # Another process has just deleted it.
            indexes[path] = path.read_bytes()
    for path in sorted(indexes, key=lambda path: -len(indexes[path])):
        with suppress(Rejected):
            yield path, {line.split()[1] for line in own("show-index", feed=[indexes[path]]).splitlines()}


def _link_pack(index: Path, folder: Path) -> bool:
    files = (index.with_suffix(".pack"), index)
    return all((folder / path.name).exists() or trees.share(path, folder / path.name) for path in files)
