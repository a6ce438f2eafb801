"""Bringing a patch into the user's working tree: all of it, or none.

Every new file is first written in full as a draft. Only then do renames put the drafts in place, and each old file
stays under another name until the last rename is done. A journal in the data folder lists all those names, so that
whatever stops the work, even SIGKILL, this process or the next one can undo it.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import signal
import stat
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from agentteam.core import paths
from agentteam.core.errors import Rejected, UsageError
from agentteam.core.text import one_line
from agentteam.inputs.files import disk, trees, writing
from agentteam.inputs.files.trees import LINK, PLAIN, PROGRAM, Entry
from agentteam.inputs.git import merging
from agentteam.inputs.git.checkouts import Checkout
from agentteam.inputs.git.merging import Edit


def apply(patch: Path, folder: Path) -> bool:
    """Merge `patch` into the working tree around `folder`. False if the tree held it already."""
    try:
        top = Checkout.around(folder).top
        with _journal_of(top) as journal:
            journal.undo()  # what a killed process left
            if edits := merging.edits(patch, top):
                _carry_out(edits, journal)
            return bool(edits)
    except (Rejected, OSError) as error:
        cause = f"{error.strerror}." if isinstance(error, OSError) else error
        raise UsageError(f"The patch was not applied, and no file was changed. {cause} It is kept at {patch}") from None


def apply_to_copy(patch: Path, copy: Path) -> None:
    """For a run's own copy, which is thrown away if this fails. Raises Rejected."""
    for edit in merging.edits(patch, copy):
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
    digest: str | None  # of the new file; None for a removal
    adds: bool  # nothing stood at the path
    folders: list[str]  # those that it needs and that didn't exist, the outermost first


class _Journal:
    """Its file is named `.swapping` while the tree is partly changed, and else `.tidying`."""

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
        with contextlib.suppress(OSError):
            for swap in self._read(self._tidying):
                disk.remove(Path(swap.draft))
                disk.remove(Path(swap.backup))
            self._tidying.unlink()

    @staticmethod
    def _read(file: Path) -> list[_Swap]:
        return [_Swap(**each) for each in json.loads(file.read_bytes())]


@contextlib.contextmanager
def _journal_of(top: Path) -> Iterator[_Journal]:
    """One process at a time has it."""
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


@contextlib.contextmanager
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
    for parent in (top / each for each in reversed(Path(edit.path).parents[:-1])):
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
    """It may run any number of times, from any point. A file that the user has changed since stays as it is."""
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
        with contextlib.suppress(OSError):
            if os.path.realpath(folder) == folder:
                os.rmdir(folder)


def _is_partly_written(now: bytes, old: bytes, new: bytes) -> bool:
    written = len(os.path.commonprefix([now, new]))  # noqa: RUF071 (these are no paths)
    return now in (new, new[:written] + old[written:])


def _load(path: str) -> Entry | None:
    return trees.load(path, None, os.path.basename(path), trusted=True) if os.path.lexists(path) else None


def _digest(entry: Entry | None) -> str | None:
    """Without the mode, which some file systems don't keep."""
    return entry and hashlib.sha256(b"%o\0%b" % (stat.S_IFMT(entry.mode), entry.data)).hexdigest()


def _remove_empty_folders(top: Path, removed: str) -> None:
    """As git does, it spares the folder that the user is in."""
    with contextlib.suppress(OSError):
        for parent in Path(removed).parents[:-1]:
            if (top / parent).samefile("."):
                return
            (top / parent).rmdir()


@contextlib.contextmanager
def _signals_postponed() -> Iterator[list[int]]:
    """Lists the signals that would end the process. They take effect when the block has ended."""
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
