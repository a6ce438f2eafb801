"""Whole folders: reading one that can't be trusted, storing it, and copying it for a step."""

import hashlib
import os
import stat
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from agentteam.core import full_disk
from agentteam.core.errors import Rejected
from agentteam.inputs.files import limits
from agentteam.inputs.files.collection import explained, mask, outward, quoted, read_plain, resolve
from agentteam.inputs.files.disk import NEUTRAL_TIME, OPEN_FOLDER, settle, write

# The only modes that survive, which are git's too.
FOLDER, PLAIN, PROGRAM, LINK = 0o040000, 0o100644, 0o100755, 0o120000


class Entry(NamedTuple):
    path: str
    mode: int
    data: bytes = b""  # a file's content, or a link's target


Skip = Callable[[str, bool], bool]  # is this path, a folder or not, to be left out?


def is_clutter(path: str, _: bool = False) -> bool:
    """Git's folder holds commands to run. Stale bytecode looks current when all copies have one timestamp."""
    return os.path.basename(path).lower() in (".git", "__pycache__")


def check_depth(path: str) -> None:
    if path.count("/") >= limits.TREE_DEPTH or len(os.fsencode(path)) > limits.PATH_BYTES:
        raise Rejected(
            f"{quoted(path)} is nested too deeply. "
            f"The limit is {limits.TREE_DEPTH} levels and {limits.PATH_BYTES} bytes for a path."
        )


def load(name: str, folder: int | None, path: str, *, trusted: bool) -> Entry:
    """What stands at `name`, to be known as `path`."""
    check_depth(path)
    with explained(path):
        mode = os.lstat(name, dir_fd=folder).st_mode
        if stat.S_ISDIR(mode):
            return Entry(path, FOLDER)
        if stat.S_ISLNK(mode):
            return Entry(path, LINK, os.fsencode(os.readlink(name, dir_fd=folder)))
        data = read_plain(name, folder, path, limits.FILE_BYTES, trusted=trusted)
        return Entry(path, PROGRAM if mode & stat.S_IXUSR else PLAIN, data)


def walk(top: Path, skip: Skip, *, trusted: bool = False) -> Iterator[Entry]:
    """Everything under `top`, in a fixed order, a folder before its content. No link is followed."""
    seen = 0

    def visit(name: str, parent: int | None, prefix: str) -> Iterator[Entry]:
        nonlocal seen
        with explained(prefix or top.name):
            folder = os.open(name, OPEN_FOLDER, dir_fd=parent)
        try:
            with explained(prefix or top.name), os.scandir(folder) as found:
                room = limits.TREE_ENTRIES - seen + 1
                names = sorted((each.name, each.is_dir(follow_symlinks=False)) for each in islice(found, room))
            seen += len(names)
            if seen > limits.TREE_ENTRIES:
                raise _too_many()
            for inner, is_folder in names:
                if not skip(prefix + inner, is_folder):
                    entry = load(inner, folder, prefix + inner, trusted=trusted)
                    yield entry
                    if entry.mode == FOLDER:
                        yield from visit(inner, folder, f"{entry.path}/")
        finally:
            os.close(folder)

    return visit(str(top), None, "")


class _Writer:
    """Writes a tree within the limits, and takes its fingerprint on the way."""

    def __init__(self, top: Path) -> None:
        top.mkdir(parents=True)
        self.top = top
        self._folders = {""}
        self._digest = hashlib.sha256()
        self._entries = self._bytes = 0

    def add(self, entry: Entry, twin: str | None = None) -> None:
        """`twin` is a stored file with the same content and mode, whose space is shared."""
        self._count(entry)
        target = f"{self.top}/{entry.path}"
        self._make(entry.path if entry.mode == FOLDER else os.path.dirname(entry.path))
        if entry.mode == LINK:
            os.symlink(entry.data, target)
            os.utime(target, NEUTRAL_TIME, follow_symlinks=False)
        elif entry.mode != FOLDER and not (twin and share(twin, target)):
            write(target, entry.data, stat.S_IMODE(entry.mode))

    def finish(self) -> str:
        settle(self.top, limits.TREE_DEPTH)
        return self._digest.hexdigest()

    def _count(self, entry: Entry) -> None:
        self._entries += 1
        self._bytes += len(entry.data)
        path = os.fsencode(entry.path)
        if self._entries > limits.TREE_ENTRIES:
            raise _too_many()
        if self._bytes > limits.TREE_BYTES:
            raise Rejected(f"The files add up to more than the limit of {limits.megabytes(limits.TREE_BYTES)}.")
        self._digest.update(b"%b\0%o\0%d\0" % (path, entry.mode, len(entry.data)))
        self._digest.update(entry.data)

    def _make(self, folder: str) -> None:
        if folder not in self._folders:
            self._make(os.path.dirname(folder))
            os.mkdir(self.top / folder)
            os.chmod(self.top / folder, 0o755)
            self._folders.add(folder)


def _too_many() -> Rejected:
    return Rejected(f"There are more files and folders than the limit of {limits.TREE_ENTRIES:,}.")


def share(stored: Path | str, target: Path | str) -> bool:
    """Hard-link, if the file system can. Only stored versions may share, because nothing edits them."""
    try:
        os.link(stored, target)
    except OSError:
        return False
    return True


def names(top: Path) -> set[str]:
    """The paths in a stored tree."""
    start = len(str(top)) + 1
    return {f"{folder}/{name}"[start:] for folder, folders, files in os.walk(top) for name in folders + files}


def store(entries: Iterable[Entry], target: Path) -> str:
    """Store the user's tree as it is, and return its fingerprint."""
    tree = _Writer(target)
    for entry in entries:
        tree.add(entry)
    return tree.finish()


def store_edited(entries: Iterable[Entry], target: Path, previous: Path, secrets: Sequence[str]) -> str:
    """Like `store`, but what differs from `previous` is not trusted."""
    tree = _Writer(target)
    known = names(previous)
    links = []
    changed = size = 0
    for entry in entries:
        twin = f"{previous}/{entry.path}"
        before = load(twin, None, entry.path, trusted=True) if entry.path in known else None
        # The user's own links may lead anywhere. Any other must stay inside, even one that is not new.
        if entry.mode == LINK and not (entry == before and _leads_out(entry, previous)):
            links.append(entry)
        if entry == before:
            tree.add(entry, twin)
            continue
        changed, size = changed + 1, size + len(entry.data)
        if changed > limits.CHANGED_ENTRIES or size > limits.CHANGED_BYTES:
            raise Rejected(
                f"More than {limits.CHANGED_ENTRIES:,} files or {limits.megabytes(limits.CHANGED_BYTES)} are "
                f"new or changed, among them {quoted(entry.path)}. Remove what was only generated."
            )
        tree.add(_masked(entry, before, secrets))
    for link in links:  # only now, because one link can lead through another
        if _leads_out(link, target):
            raise outward(link.path)
    return tree.finish()


def without_outward_links(entries: Iterable[Entry], top: Path) -> Iterator[Entry]:
    """A step couldn't follow such a link, and would work without the file and without knowing."""
    for entry in entries:
        if entry.mode == LINK and _leads_out(entry, top):
            raise outward(entry.path)
        yield entry


def _masked(entry: Entry, before: Entry | None, secrets: Sequence[str]) -> Entry:
    if mask(path := os.fsencode(entry.path), secrets) != path:
        raise Rejected("A file's name contains a credential. Rename it.")
    # Masking a value that the user's own file holds would change a line that the agent never touched.
    leaked = [secret for secret in secrets if not (before and os.fsencode(secret) in before.data)]
    return entry._replace(data=mask(entry.data, leaked))


def _leads_out(link: Entry, top: Path) -> bool:
    end = os.path.normpath(os.path.join(os.path.dirname(link.path), os.fsdecode(link.data)))
    return end.split("/")[0] in ("", "..") or resolve(top, link.path) is None


def copy(source: Path, target: Path) -> None:
    """A private copy of a stored tree. `cp` is faster, and leaves the interpreter to other steps."""
    target.parent.mkdir(parents=True, exist_ok=True)
    command, env = ["cp", "-pPR", "--", str(source), str(target)], os.environ | {"LC_ALL": "C"}
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        full_disk.check_errors(os.fsdecode(done.stderr))
        raise OSError(os.fsdecode(done.stderr).partition("\n")[0])
