"""Bringing a patch into the user's working tree: all of it, or none.

Every new file is first written in full as a draft. Only then do renames put the drafts in place, and each old file
stays under another name until the last rename is done. A journal in the data folder lists all those names, so that
whatever stops the work, even SIGKILL, this process or the next one can undo it.
"""

import fcntl
import hashlib
import json
import os
import signal
import stat
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from agentteam.core import paths
from agentteam.core.errors import Rejected, UsageError
from agentteam.core.text import one_line
from agentteam.inputs.files import disk, trees, writing
from agentteam.inputs.files.trees import FOLDER, LINK, PLAIN, PROGRAM, Entry
from agentteam.inputs.git import checkouts, snapshots
from agentteam.inputs.git.checkouts import Checkout
from agentteam.inputs.git.snapshots import listed

_MOST_CONFLICTS = 127  # `git merge-file` exits with the number of conflicts, up to this limit.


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
    """The edits that merge the patch into the folder `top`, removals first. Raises Conflict, and writes nothing.

    This is a three-way merge. The base and the agents' result come from the repository that is stored beside the patch.
    """
    merge = _Merge(patch.parent / checkouts.OWN_FOLDER, top)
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
        self._git, self._top = checkouts.in_own(repository), top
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
        fields = iter(self._git.fields("diff-tree", "-r", "--find-renames", checkouts.BASE, checkouts.FOUND))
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
        """Add a new file. Anything that is in its way must be something that the patch removes."""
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
        """The user's file at this path. Links are not followed, because one could lead out of the folder."""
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
        if any(b"\0" in data[:8000] for data in sides.values()):  # This is how git itself recognises a binary file.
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
        with suppress(Rejected):  # A run's own copy is not a git checkout.
            if snapshots.converting_line_ends(Checkout(top), [ours.path]):
                return base._replace(data=_with_crlf(base.data))
    return base


def _with_crlf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")


def _path(entry: Entry | None) -> str | None:
    return entry and entry.path


def _parents(path: str) -> list[str]:
    """The folders that lead to a path, the outermost first."""
    return [str(parent) for parent in reversed(Path(path).parents[:-1])]


def apply(patch: Path, folder: Path) -> bool:
    """Merge `patch` into the working tree around `folder`. False if the tree held it already."""
    try:
        top = Checkout.around(folder).top
        with _journal_of(top) as journal:
            journal.undo()  # Undo whatever a killed process left half done.
            if pending := edits(patch, top):
                _carry_out(pending, journal)
            return bool(pending)
    except (Rejected, OSError) as error:
        cause = f"{error.strerror}." if isinstance(error, OSError) else error
        raise UsageError(f"The patch was not applied, and no file was changed. {cause} It is kept at {patch}") from None


def apply_to_copy(patch: Path, copy: Path) -> None:
    """Apply the patch to a run's own copy, without a journal, since the copy is thrown away if this fails."""
    for edit in edits(patch, copy):
        disk.remove(copy / edit.path)
        if edit.new:
            (copy / edit.path).parent.mkdir(parents=True, exist_ok=True)
            _write(edit.new, copy / edit.path, stat.S_IMODE(edit.new.mode))
        else:
            _remove_empty_folders(copy, edit.path)


@dataclass(frozen=True)
class _Swap:
    """The journal's entry for one edit. All paths are absolute."""

    path: str
    draft: str
    backup: str
    digest: str | None  # the hash of the new file, or None for a removal
    adds: bool  # nothing stood at the path
    folders: list[str]  # The folders that had to be created for it, the outermost first.


class _Journal:
    """The file that lists the swaps. Its suffix is `.swapping` while the tree is partly changed, else `.tidying`."""

    def __init__(self, top: Path, stem: Path) -> None:
        self.top = top
        self._swapping, self._tidying = stem.with_suffix(".swapping"), stem.with_suffix(".tidying")

    def write(self, swaps: Sequence[_Swap]) -> None:
        with writing.replacing(self._tidying, 0o600) as file:
            file.write(json.dumps([asdict(swap) for swap in swaps]).encode())

    def begin(self) -> None:
        self._tidying.rename(self._swapping)

    def end(self) -> None:
        self._swapping.rename(self._tidying)

    def undo(self) -> None:
        """Put back the old files unless the last swap was made, and delete all drafts and backups."""
        try:
            if self._swapping.exists():
                for swap in reversed(self._read(self._swapping)):
                    _swap_back(swap)
                self.end()
        except OSError as error:
            raise UsageError(
                f"A patch is partly applied, and {error.filename} can't be put back: {error.strerror}. "
                "Nothing is lost. Fix that, and run `agentteam apply` again."
            ) from None
        # The outcome is settled by now. What can't be deleted stays in the journal, for the next time.
        with suppress(OSError):
            for swap in self._read(self._tidying):
                disk.remove(Path(swap.draft))
                disk.remove(Path(swap.backup))
            self._tidying.unlink()

    @staticmethod
    def _read(file: Path) -> list[_Swap]:
        return [_Swap(**each) for each in json.loads(file.read_bytes())]


@contextmanager
def _journal_of(top: Path) -> Iterator[_Journal]:
    """Open and lock the working tree's journal, so that only one process applies a patch at a time."""
    stem = paths.data_folder() / "applying" / hashlib.sha256(os.fsencode(top)).hexdigest()[:32]
    stem.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with stem.with_suffix(".lock").open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Rejected("Another agentteam is applying a patch here. Try again when it has ended.") from None
        yield _Journal(top, stem)


def _carry_out(edits: Sequence[Edit], journal: _Journal) -> None:
    top = journal.top
    pairs = [(edit, _plan(edit, top)) for edit in edits]
    with _signals_postponed() as caught:
        try:
            journal.write([swap for _, swap in pairs])
            keeps_owner = {}
            for edit, swap in pairs:
                with _writing(edit, caught):
                    keeps_owner[edit.path] = _prepare(edit, swap, top)
            journal.begin()
            for edit, swap in pairs:
                with _writing(edit, caught):
                    _swap(edit, swap, by_rename=keeps_owner[edit.path])
            journal.end()
        finally:
            journal.undo()
        for edit in edits:
            if edit.new is None:
                _remove_empty_folders(top, edit.path)


@contextmanager
def _writing(edit: Edit, caught: list[int]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Rejected(f"Can't write {one_line(edit.path)}: {error.strerror}.") from None
    if caught:
        raise Rejected("It was interrupted.")


def _plan(edit: Edit, top: Path) -> _Swap:
    """The draft and the backup go into the innermost of the path's folders that exists."""
    folder = top
    missing: list[str] = []
    for parent in (top / each for each in _parents(edit.path)):
        if missing or parent.is_symlink() or not parent.is_dir():
            missing.append(str(parent))
        else:
            folder = parent
    draft, backup = writing.draft_in(folder), writing.draft_in(folder)
    return _Swap(str(top / edit.path), str(draft), str(backup), _digest(edit.new), edit.old is None, missing)


def _prepare(edit: Edit, swap: _Swap, top: Path) -> bool:
    """Write the draft. False if it can't have the old file's owner, so that the old file must be written into."""
    if edit.new is None:
        return True
    draft, source = Path(swap.draft), top / edit.source if edit.source else None
    if source is None or source.is_symlink() or edit.new.mode == LINK:
        _write(edit.new, draft, 0o777 if edit.new.mode == PROGRAM else 0o666)
        if source:
            writing.take_after(draft, source)
        return True
    _write(edit.new, draft, 0o600)
    if not writing.take_after(draft, source):
        if edit.source != edit.path or (edit.old and edit.old.mode != edit.new.mode):
            raise Rejected(f"{one_line(str(edit.source))} has another owner, which it would lose. Have them apply it.")
        source.open("r+b").close()
        return False
    mode = stat.S_IMODE(source.stat().st_mode)
    if bool(mode & stat.S_IXUSR) != (edit.new.mode == PROGRAM):
        draft.chmod(mode | (mode & 0o444) >> 2 if edit.new.mode == PROGRAM else mode & ~0o111)
    return True


def _write(entry: Entry, path: Path, mode: int) -> None:
    if entry.mode == LINK:
        os.symlink(entry.data, path)
        return
    with writing.creating(path, mode) as file:
        file.write(entry.data)


def _swap(edit: Edit, swap: _Swap, *, by_rename: bool) -> None:
    for folder in swap.folders:
        Path(folder).mkdir(exist_ok=True)
    if _digest(_load(swap.path)) != _digest(edit.old):
        raise Rejected(f"{one_line(edit.path)} was changed just now. Try again.")
    if not by_rename:
        assert edit.old and edit.new
        with writing.replacing(Path(swap.backup), 0o600) as file:
            file.write(edit.old.data)
        writing.overwrite(Path(swap.path), edit.new.data)
        return
    if edit.old and not (edit.new and edit.old.mode in (PLAIN, PROGRAM) and trees.share(swap.path, swap.backup)):
        os.rename(swap.path, swap.backup)
    if edit.new:
        os.replace(swap.draft, swap.path)


def _swap_back(swap: _Swap) -> None:
    """Undo one swap from any stage. It is safe to repeat, and leaves alone a file that the user has changed since."""
    now, draft, backup = _load(swap.path), _load(swap.draft), _load(swap.backup)
    if now and draft and backup:  # the draft was never moved, but it may have been written into the file
        if now.data != backup.data and _is_partly_written(now.data, backup.data, draft.data):
            writing.overwrite(Path(swap.path), backup.data)
        return
    if now and not draft and _digest(now) == swap.digest and (backup or swap.adds):
        os.rename(swap.path, swap.draft)
        now = None
    if backup and now is None:
        os.rename(swap.backup, swap.path)
    for folder in reversed(swap.folders):
        with suppress(OSError):
            if os.path.realpath(folder) == folder:
                os.rmdir(folder)


def _is_partly_written(now: bytes, old: bytes, new: bytes) -> bool:
    written = len(os.path.commonprefix([now, new]))  # noqa: RUF071 (these are no paths)
    return now in (new, new[:written] + old[written:])


def _load(path: str) -> Entry | None:
    return trees.load(path, None, os.path.basename(path), trusted=True) if os.path.lexists(path) else None


def _digest(entry: Entry | None) -> str | None:
    """A hash of the file's content. The mode is left out, because some file systems don't keep it."""
    return entry and hashlib.sha256(b"%o\0%b" % (stat.S_IFMT(entry.mode), entry.data)).hexdigest()


def _remove_empty_folders(top: Path, removed: str) -> None:
    """Remove the folders that a deletion has emptied. Like git, it keeps the folder that the user is in."""
    with suppress(OSError):
        for parent in Path(removed).parents[:-1]:
            if (top / parent).samefile("."):
                return
            (top / parent).rmdir()


@contextmanager
def _signals_postponed() -> Iterator[list[int]]:
    """Hold back the signals that would end the process until the block has ended. Yields the list of those received."""
    caught: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT) if in_main else ()
    handlers = {it: handler for it in numbers if (handler := signal.getsignal(it)) not in (signal.SIG_IGN, None)}
    try:
        for number in handlers:
            signal.signal(number, lambda number, _: caught.append(number))
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])
