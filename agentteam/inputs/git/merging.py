"""The three-way merge of a build's patch with the files in a folder. It only reads them; `applying` writes.

The base and the agents' result both come from the repository that is stored beside the patch. It holds each file as it
was on disk, so no filter runs. Git merges the lines. Where the two sides disagree in any way, nothing is merged.
"""

import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from agentteam.core.errors import Rejected
from agentteam.core.text import one_line
from agentteam.inputs.files import trees
from agentteam.inputs.files.trees import FOLDER, LINK, Entry
from agentteam.inputs.git import commands, conversions
from agentteam.inputs.git.checkouts import Checkout
from agentteam.inputs.git.snapshots import listed

_MOST_CONFLICTS = 127  # `git merge-file` exits with their number, up to this


class Conflict(Rejected):
    """The user's files and the patch have changed the same thing in different ways."""


@dataclass(frozen=True)
class Edit:
    """What has to happen at one path."""

    path: str
    old: Entry | None  # what stands there now
    new: Entry | None
    source: str | None  # the file whose mode and owner the new one keeps


def edits(patch: Path, top: Path) -> list[Edit]:
    """What it takes to bring the patch into the folder `top`, removals first. Raises Conflict."""
    merge = _Merge(patch.parent / commands.OWN_FOLDER, top)
    found = merge.edits()
    if merge.conflicts:
        raise Conflict(f"It conflicts with what you have changed since the build began: {listed(merge.conflicts)}.")
    return found


def fits(patch: Path, top: Path) -> bool:
    try:
        edits(patch, top)
    except Rejected:
        return False
    return True


def is_in(patch: Path, top: Path) -> bool:
    """Whether the files hold all of the patch already, however it got there."""
    with suppress(Rejected):
        return not edits(patch, top)
    return False


class _Merge:
    def __init__(self, repository: Path, top: Path) -> None:
        self._git, self._top = commands.in_own(repository), top
        self._changes = list(self._read_changes())
        self._removed = {base.path for base, theirs in self._changes if base and _path(theirs) != base.path}
        self.conflicts: list[str] = []

    def edits(self) -> list[Edit]:
        found = []
        for base, theirs in self._changes:
            try:
                found += self._merge(base, theirs)
            except Conflict as conflict:
                self.conflicts.append(f"{_path(base or theirs)} ({conflict})")
        folders = tuple(f"{edit.path}/" for edit in found if edit.old and edit.old.mode == FOLDER)
        found = [edit for edit in found if edit.old != edit.new and not edit.path.startswith(folders)]
        return sorted(found, key=lambda edit: edit.new is not None)

    def _read_changes(self) -> Iterator[tuple[Entry | None, Entry | None]]:
        """Each changed file as it was at the base, and as the agents left it."""
        fields = iter(self._git.fields("diff-tree", "-r", "--find-renames", commands.BASE, commands.FOUND))
        sides = []
        for about in fields:
            old_mode, new_mode, old_id, new_id, status = about[1:].split()
            old_path = next(fields)
            new_path = next(fields) if status.startswith("R") else old_path
            sides += [(old_path, int(old_mode, 8), old_id), (new_path, int(new_mode, 8), new_id)]
        contents = iter(list(self._git.contents(object_id for _, mode, object_id in sides if mode)))
        entries = [Entry(path, mode, next(contents)) if mode else None for path, mode, _ in sides]
        return zip(entries[::2], entries[1::2], strict=True)

    def _merge(self, base: Entry | None, theirs: Entry | None) -> list[Edit]:
        if base is None:
            assert theirs
            return [self._add(theirs, None)]
        ours = self._ours(base.path)
        if ours and ours.mode == FOLDER:
            ours = None
        if theirs is None:
            if ours and ours != _with_line_ends_of(ours, base, self._top):
                raise Conflict("you changed it, and the patch deletes it")
            return [Edit(base.path, ours, None, None)]
        if ours is None:
            moved = self._ours(theirs.path)
            if moved is None or self._combine(base, moved, theirs) != moved:
                raise Conflict("you deleted or moved it")
            return []
        merged = self._combine(base, ours, theirs)
        if theirs.path == base.path:
            return [Edit(base.path, ours, merged, base.path)]
        return [Edit(base.path, ours, None, None), self._add(merged, base.path)]

    def _add(self, new: Entry, source: str | None) -> Edit:
        """What stands at its path, or in place of one of its folders, must be something that the patch removes."""
        for folder in _parents(new.path):
            if folder not in self._removed and os.path.lexists(self._top / folder) and not self._is_folder(folder):
                raise Conflict(f"{one_line(folder)} is no folder here")
        ours = None if self._is_respelled(new.path) else self._ours(new.path)
        if ours and ours.mode == FOLDER:
            inside = trees.walk(self._top / new.path, lambda *_: False, trusted=True)
            if any(it.mode != FOLDER and f"{new.path}/{it.path}" not in self._removed for it in inside):
                raise Conflict("a folder with other files has that name")
        elif ours and ours != new:
            raise Conflict(f"you have another {one_line(new.path)}")
        return Edit(new.path, ours, new, source)

    def _is_respelled(self, path: str) -> bool:
        """Where the file system ignores case, `README` seems to exist while `Readme` waits to be removed."""
        twins = any(other.casefold() == path.casefold() for other in self._removed)
        folder, name = os.path.split(self._top / path)
        return twins and os.path.isdir(folder) and name not in os.listdir(folder)

    def _ours(self, path: str) -> Entry | None:
        """Nothing is read through a link, which could lead out of the folder."""
        if all(map(self._is_folder, _parents(path))) and os.path.lexists(self._top / path):
            return trees.load(str(self._top / path), None, path, trusted=True)
        return None

    def _is_folder(self, path: str) -> bool:
        return os.path.isdir(self._top / path) and not os.path.islink(self._top / path)

    def _combine(self, base: Entry, ours: Entry, theirs: Entry) -> Entry:
        if ours[1:] in (base[1:], theirs[1:]):
            return theirs
        if base[1:] == theirs[1:] and ours.mode != FOLDER:
            return ours._replace(path=theirs.path)
        if {base.mode, ours.mode, theirs.mode} & {LINK, FOLDER}:
            raise Conflict("both changed it, and one side is a link or a folder")
        if (converted := _with_line_ends_of(ours, base, self._top)) != base:
            base, theirs = converted, theirs._replace(data=_with_crlf(theirs.data))
        mode = ours.mode if theirs.mode == base.mode else theirs.mode
        return Entry(theirs.path, mode, self._merge_lines(base.data, ours.data, theirs.data))

    def _merge_lines(self, base: bytes, ours: bytes, theirs: bytes) -> bytes:
        if ours in (base, theirs):
            return theirs
        if theirs == base:
            return ours
        sides = {"ours": ours, "base": base, "theirs": theirs}
        if any(b"\0" in data[:8000] for data in sides.values()):  # git's own test
            raise Conflict("both changed this binary file")
        with TemporaryDirectory(prefix="agentteam-") as scratch:
            for name, data in sides.items():
                Path(scratch, name).write_bytes(data)
            files = [os.path.join(scratch, name) for name in sides]
            with self._git.start("merge-file", "-p", *files, output=subprocess.PIPE, errors=subprocess.PIPE) as process:
                merged, said = process.communicate()
        if 0 < process.returncode <= _MOST_CONFLICTS:
            raise Conflict("the same or neighbouring lines")
        if process.returncode:
            raise Rejected(f"git merge-file did not finish. {one_line(said.decode(errors='replace'))}".strip())
        return merged


def _with_line_ends_of(ours: Entry, base: Entry, top: Path) -> Entry:
    """Git may have given a file CRLF since the build began, as at a checkout. That is no edit of the user's."""
    if b"\r\n" in ours.data and b"\r" not in base.data and LINK not in (ours.mode, base.mode):
        with suppress(Rejected):  # a run's copy is no checkout
            if conversions.converting_line_ends(Checkout(top), [ours.path]):
                return base._replace(data=_with_crlf(base.data))
    return base


def _with_crlf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")


def _path(entry: Entry | None) -> str | None:
    return entry and entry.path


def _parents(path: str) -> list[str]:
    return [str(parent) for parent in reversed(Path(path).parents[:-1])]
