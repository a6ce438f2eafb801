"""Files on their way to or from a worker: a tar archive with their modes, links and times, and nothing else."""

import os
import shutil
import stat
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from agentteam.core.errors import Rejected
from agentteam.core.model import AttemptResult, Step
from agentteam.core.text import one_line
from agentteam.inputs.files import limits

CHUNK_BYTES = 4_000_000
# Room for one attempt's largest version, with its git objects and its patch.
MAX_BYTES, MAX_ENTRIES = 4 * limits.TREE_BYTES, 2 * limits.TREE_ENTRIES


def needed(step: Step) -> list[str]:
    """What a step reads of its run's folder."""
    paths = {path for path in (*(each.folder for each in step.versions), *(item.source for item in step.items)) if path}
    return sorted(path for path in paths if paths.isdisjoint(map(str, PurePosixPath(path).parents)))


def pack(root: Path, paths: Iterable[str], archive: Path) -> None:
    with tarfile.open(archive, "w|") as tar:
        for path in paths:
            for member in _members(root, path):
                if member.isreg():
                    with (root / member.name).open("rb") as file:
                        tar.addfile(member, file)
                else:
                    tar.addfile(member)


def _members(root: Path, path: str) -> Iterator[tarfile.TarInfo]:
    member, status = tarfile.TarInfo(path), os.lstat(root / path)
    member.mode, member.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
    if stat.S_ISDIR(status.st_mode):
        member.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(status.st_mode):
        member.type, member.linkname = tarfile.SYMTYPE, os.readlink(root / path)
    elif stat.S_ISREG(status.st_mode):
        member.size = status.st_size
    else:  # a pipe or a socket in unfinished work
        return
    yield member
    for name in sorted(os.listdir(root / path)) if member.isdir() else ():
        yield from _members(root, f"{path}/{name}")


def unpack(archive: Path, target: Path, *, links_under: str | None, limited: bool = True) -> None:
    """Fill the new folder `target`. Raises Rejected rather than write anywhere else, or through a link.

    A link's path must start with `links_under`.
    """
    target.mkdir()
    folders, times, size = {""}, [], 0

    def make(folder: str) -> None:
        if folder not in folders:
            make(os.path.dirname(folder))
            os.mkdir(target / folder)  # fails where a link or a file stands
            folders.add(folder)

    try:
        with tarfile.open(archive, "r:") as tar:
            for member in tar:
                times.append((member.name, member.mtime))
                size += member.size
                if limited and (size > MAX_BYTES or len(times) > MAX_ENTRIES):
                    raise Rejected("it is too large")
                _check(member, links_under)
                make(member.name if member.isdir() else os.path.dirname(member.name))
                _write(tar, member, target / member.name)
        for name, moment in times:
            os.utime(target / name, (moment, moment), follow_symlinks=False)
    except (tarfile.TarError, FileExistsError, ValueError, OverflowError) as error:
        raise Rejected(f"it is damaged ({one_line(str(error))})") from None


def _check(member: tarfile.TarInfo, links_under: str | None) -> None:
    parts = member.name.split("/")
    if not {"", ".", ".."}.isdisjoint(parts) or len(parts) > 2 * limits.TREE_DEPTH:
        raise Rejected(f"'{one_line(member.name)}' lies outside its folder")
    linkable = links_under is not None and member.name.startswith(links_under)
    if not (member.isreg() or member.isdir() or (member.issym() and linkable)):
        raise Rejected(f"'{one_line(member.name)}' is no plain file or folder")


def _write(tar: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    if member.issym():
        os.symlink(member.linkname, path)
        return
    if member.isreg() and (content := tar.extractfile(member)):
        with path.open("xb") as file:
            shutil.copyfileobj(content, file)
    os.chmod(path, member.mode & 0o755 | (0o700 if member.isdir() else 0o400))


def check_result(result: AttemptResult, step: Step, stored: str, unpacked: Path) -> None:
    """Raises Rejected unless every path that the result names is among the files that came with it."""

    def find(path: str) -> Path:
        inside = path.removeprefix(f"{stored}/")
        found = unpacked.resolve() / inside
        if inside == path or os.path.isabs(inside) or found.resolve() != found or not found.exists():
            raise Rejected(f"'{one_line(path)}' is not among its files")
        return found

    for name, path in result.files.items():
        if os.path.isabs(name) or ".." in name.split("/") or not find(path).is_file():
            raise Rejected(f"'{one_line(name)}' is no file of its own")
    if version := result.version:
        if not step.works_on or version.entry != step.works_on.version.entry:
            raise Rejected("it edited what it wasn't given")
        find(f"{version.folder}/{version.entry}")
