"""Writes files with neutral times and modes, which hide their author. Measures and deletes without following links."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# 2000-01-01 for everything staged. Zip archives, and so wheels, refuse dates before 1980.
NEUTRAL_TIME = (946_684_800, 946_684_800)
OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_DEEPEST = 32


def write(target: Path | str, data: bytes, mode: int = 0o644) -> None:
    with open(target, "xb") as file:
        file.write(data)
        file.flush()
        os.fchmod(file.fileno(), mode)
        os.utime(file.fileno(), NEUTRAL_TIME)


def place(data: Path | str | bytes, target: Path) -> None:
    """Make `target` from a stored file or from its content."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(data, Path):
        shutil.copyfile(data, target)
        os.chmod(target, 0o644)
        os.utime(target, NEUTRAL_TIME)
    else:
        write(target, data if isinstance(data, bytes) else data.encode("utf-8", "replace"))


def settle(folder: Path, depth: int = 3) -> None:
    """Give `folder` and the folders in it the neutral time, by default down to `inbox/PHASE/LABEL`."""
    if depth:
        with os.scandir(folder) as entries:
            for name in [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]:
                settle(folder / name, depth - 1)
    os.utime(folder, NEUTRAL_TIME)


def statuses(*tops: Path | str) -> Iterator[os.stat_result]:
    """The status of these paths and of all that is inside them. Files may come and go meanwhile."""
    waiting = list(map(str, tops))
    while waiting:
        path = waiting.pop()
        with suppress(OSError):
            yield (status := os.lstat(path))
            if stat.S_ISDIR(status.st_mode):
                waiting += [f"{path}/{name}" for name in os.listdir(path)]


def remove(path: Path) -> None:
    """Delete whatever is at `path`, however deep it goes and whatever its modes."""
    try:
        is_folder = stat.S_ISDIR(os.lstat(path).st_mode)
    except FileNotFoundError:
        return
    if not is_folder:
        os.unlink(path)
        return
    top = _unlock(str(path), None)
    try:
        while _empty(top, top, 0):
            pass
    finally:
        os.close(top)
    os.rmdir(path)


def _unlock(name: str, parent: int | None) -> int:
    """Open a folder, and give its owner the permissions that emptying it takes."""
    try:
        folder = os.open(name, OPEN_FOLDER, dir_fd=parent)
    except PermissionError:
        os.chmod(name, 0o700, dir_fd=parent)
        folder = os.open(name, OPEN_FOLDER, dir_fd=parent)
    if os.fstat(folder).st_mode & 0o700 != 0o700:
        os.fchmod(folder, 0o700)
    return folder


def _empty(folder: int, top: int, depth: int) -> bool:
    """Empty a folder, but move folders that are nested too deeply up to `top`. Returns whether any was moved."""
    moved = False
    with os.scandir(folder) as found:
        entries = [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in found]
    for name, is_folder in entries:
        if not is_folder:
            os.unlink(name, dir_fd=folder)
            continue
        inner = _unlock(name, folder)
        try:
            if depth == _DEEPEST:
                os.rename(name, os.urandom(12).hex(), src_dir_fd=folder, dst_dir_fd=top)
                moved = True
            else:
                moved |= _empty(inner, top, depth + 1)
                os.rmdir(name, dir_fd=folder)
        finally:
            os.close(inner)
    return moved
