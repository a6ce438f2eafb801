"""Writing the user's own files. A file is never left half written, and keeps its mode, its owner and its links."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from agentteam.core.errors import UsageError

DRAFTS = ".agentteam-*.part"  # the names of all files that are still being written


def draft_in(folder: Path) -> Path:
    """An unused name. A draft is written in its target's folder, because a rename can't cross file systems."""
    return folder / DRAFTS.replace("*", os.urandom(6).hex())


@contextlib.contextmanager
def creating(path: Path, mode: int) -> Iterator[BinaryIO]:
    """A new file, whose content is on the disk when the block ends. The umask applies to `mode`."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def take_after(draft: Path, original: Path) -> bool:
    """Give a draft the owner, group, mode and extended attributes of a file. Returns False if that isn't permitted."""
    wanted, found = original.lstat(), draft.lstat()
    if (wanted.st_uid, wanted.st_gid) != (found.st_uid, found.st_gid):
        try:
            os.chown(draft, wanted.st_uid, wanted.st_gid, follow_symlinks=False)
        except OSError:
            return False
    if stat.S_ISREG(wanted.st_mode) and stat.S_ISREG(found.st_mode):
        shutil.copystat(original, draft)
        os.utime(draft)  # If the file kept the original's time, build tools would miss the change.
    return True


def overwrite(target: Path, data: bytes) -> None:
    """Write into the file itself, where a new one can't take its place. A failure puts the old content back."""
    old = target.read_bytes()
    try:
        _fill(target, data)
    except BaseException:
        _fill(target, old)
        raise


def _fill(target: Path, data: bytes) -> None:
    with target.open("r+b") as file:  # Truncate last, so that the old content keeps its space on a nearly full disk.
        file.write(data)
        file.truncate()
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """What the block writes becomes the content of `path`, or of the file that it links to. `mode` is for a new file.

    A device or a pipe is written to as it is. Raises OSError.
    """
    if (path.exists() and not path.is_file()) or str(path).startswith(("/dev/std", "/dev/fd/")):
        with path.open("ab") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    if exists := os.path.lexists(target):
        target.open("r+b").close()  # Fail if the user made the file read-only, since a rename would replace it anyway.
    beside = not exists or os.access(target.parent, os.W_OK)
    draft = draft_in(target.parent if beside else Path(tempfile.gettempdir()))
    try:
        with creating(draft, 0o600 if exists else mode) as stream:
            yield stream
        if not exists or (beside and _is_one_name(target) and take_after(draft, target)):
            draft.replace(target)
        else:
            overwrite(target, draft.read_bytes())
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _is_one_name(file: Path) -> bool:
    """Whether a rename can safely replace the file: it has no other hard link, and isn't a mount point."""
    status = file.stat()
    return status.st_nlink == 1 and status.st_dev == file.parent.stat().st_dev


def write_whole(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Like `replacing`, but a failure is a UsageError."""
    try:
        with replacing(path, mode) as stream:
            stream.write(data)
    except OSError as error:
        raise UsageError(f"Can't write {path}: {error.strerror}.") from None


def copy_whole(source: Path, target: Path) -> None:
    """Copy a file or a folder to a name that is free. The copy appears complete or not at all. Raises OSError."""
    draft = draft_in(target.parent)
    try:
        _copy(source, draft)
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        with contextlib.suppress(OSError):
            draft.unlink()


def _copy(source: Path, target: Path) -> None:
    if source.is_symlink():
        target.symlink_to(os.readlink(source))
    elif source.is_dir():
        target.mkdir()
        for inner in source.iterdir():
            _copy(inner, target / inner.name)
    else:
        target.touch(0o777 if source.stat().st_mode & stat.S_IXUSR else 0o666, exist_ok=False)
        shutil.copyfile(source, target)
