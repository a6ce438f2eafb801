"""Files that git stores in another form than they have on disk: under a filter, or with other line ends or encoding."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from tempfile import TemporaryDirectory

from agentteam.core.errors import Rejected
from agentteam.inputs.git import commands
from agentteam.inputs.git.checkouts import Checkout, GitObject

_LARGEST_POINTER = 1024  # bytes, by the specification of Git LFS


def filters(checkout: Checkout, paths: Sequence[str]) -> dict[str, str]:
    """The filter's name, for each of `paths` that has one."""
    return _attribute(checkout, "filter", paths)


def reencoded(checkout: Checkout, paths: Sequence[str]) -> dict[str, bytes]:
    """The files under `working-tree-encoding` as git would store them, which is in UTF-8."""
    found = {}
    for path in _attribute(checkout, "working-tree-encoding", paths):
        with TemporaryDirectory(prefix="agentteam-") as scratch, suppress(Rejected):  # it isn't in that encoding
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
        filtering = commands.in_checkout(checkout.top, filters=True).with_env(**checkout.git.env)
        same |= _hashing_to(filtering, {path: stored[path] for path in doubtful})
    return same


def converting_line_ends(checkout: Checkout, paths: Sequence[str]) -> list[str]:
    """The files on disk whose line ends git changes when it stores them."""
    stored, raw = _hashes(checkout.git, paths), _hashes(checkout.git, paths, "--no-filters")
    return [path for path, one, other in zip(paths, stored, raw, strict=True) if one != other]


def _hashes(runner: commands.Git, paths: Iterable[str], *options: str) -> list[str]:
    lines = [commands.quote(path) + b"\n" for path in paths]
    return runner("hash-object", "--stdin-paths", *options, feed=lines).decode().split() if lines else []


def _hashing_to(runner: commands.Git, stored: Mapping[str, GitObject]) -> set[str]:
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
    """What each file measured on disk when it was staged."""
    listing = os.fsdecode(checkout.git("ls-files", "-z", "--debug"))
    return {path: int(size) for path, size in re.findall(r"([^\0]+)\0[^\0]*?  size: (\d+)\t.*\n", listing)}
