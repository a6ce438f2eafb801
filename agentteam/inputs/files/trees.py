"""Reads files and folders that an agent may have tampered with, within fixed limits, and stores and copies them."""

import hashlib
import os
import shutil
import stat
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from agentteam.core import errors
from agentteam.core.errors import Rejected
from agentteam.core.text import decode, one_line
from agentteam.inputs.files import images
from agentteam.inputs.files.disk import NEUTRAL_TIME, OPEN_FOLDER, place, settle, write

MB = 1_000_000

FILE_BYTES = 100 * MB
TEXT_BYTES = 5 * MB  # result.json, and an edited text input
TREE_BYTES = 2_000 * MB
TREE_ENTRIES = 200_000
TREE_DEPTH = 64
PATH_BYTES = 700  # leaves room for the run's folder in macOS's 1,024
CHANGED_BYTES = 200 * MB  # new and changed files that one step leaves in a folder or repository
CHANGED_ENTRIES = 10_000
IGNORE_SECONDS = 60.0  # for git to match new files against `.gitignore`


def megabytes(size: int) -> str:
    return f"{size / MB:,.0f} MB"


# A stored file has one of these modes, which are the ones that git knows.
FOLDER, PLAIN, PROGRAM, LINK = 0o040000, 0o100644, 0o100755, 0o120000


class Entry(NamedTuple):
    path: str
    mode: int
    data: bytes = b""  # a file's content, or a link's target
    twin: str | None = None  # a stored file with the same content and mode, to hard-link to instead of writing


Skip = Callable[[str, bool], bool]  # Given a path and whether it is a folder, says whether to leave it out.


def is_clutter(path: str, _: bool = False) -> bool:
    """Never copy `.git`, which can hold commands to run, or `__pycache__`, whose stale bytecode would look current."""
    return os.path.basename(path).lower() in (".git", "__pycache__")


def check_depth(path: str) -> None:
    if path.count("/") >= TREE_DEPTH or len(os.fsencode(path)) > PATH_BYTES:
        raise Rejected(
            f"{quoted(path)} is nested too deeply. The limit is {TREE_DEPTH} levels and {PATH_BYTES} bytes for a path."
        )


def load(name: str, folder: int | None, path: str, *, trusted: bool) -> Entry:
    """Read the file, link or folder `name` in the open `folder`, as an entry with the path `path`."""
    check_depth(path)
    with explained(path):
        mode = os.lstat(name, dir_fd=folder).st_mode
        if stat.S_ISDIR(mode):
            return Entry(path, FOLDER)
        if stat.S_ISLNK(mode):
            return Entry(path, LINK, os.fsencode(os.readlink(name, dir_fd=folder)))
        data = read_plain(name, folder, path, FILE_BYTES, trusted=trusted)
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
                room = TREE_ENTRIES - seen + 1
                names = sorted((each.name, each.is_dir(follow_symlinks=False)) for each in islice(found, room))
            seen += len(names)
            if seen > TREE_ENTRIES:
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


def limited(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Pass the entries on, until they are more than one tree may hold."""
    size = 0
    for count, entry in enumerate(entries, 1):
        size += len(entry.data)
        if count > TREE_ENTRIES:
            raise _too_many()
        if size > TREE_BYTES:
            raise Rejected(f"The files add up to more than the limit of {megabytes(TREE_BYTES)}.")
        yield entry


def _too_many() -> Rejected:
    return Rejected(f"There are more files and folders than the limit of {TREE_ENTRIES:,}.")


def share(stored: Path | str, target: Path | str) -> bool:
    """Make a hard link, and return whether that worked. Only stored files may be linked, because nothing edits them."""
    try:
        os.link(stored, target, follow_symlinks=False)
    except OSError:
        return False
    return True


def share_or_copy(stored: str, target: str) -> None:
    if not share(stored, target):
        shutil.copy2(stored, target)


def names(top: Path) -> set[str]:
    """The paths in a stored tree."""
    start = len(str(top)) + 1
    return {f"{folder}/{name}"[start:] for folder, folders, files in os.walk(top) for name in folders + files}


def store(entries: Iterable[Entry], target: Path) -> str:
    """Store a tree as it is, and return its fingerprint."""
    target.mkdir(parents=True)
    digest, folders = hashlib.sha256(), {""}

    def make(folder: str) -> None:
        if folder not in folders:
            make(os.path.dirname(folder))
            os.mkdir(target / folder)
            os.chmod(target / folder, 0o755)
            folders.add(folder)

    for entry in limited(entries):
        digest.update(b"%b\0%o\0%d\0" % (os.fsencode(entry.path), entry.mode, len(entry.data)))
        digest.update(entry.data)
        path = f"{target}/{entry.path}"
        make(entry.path if entry.mode == FOLDER else os.path.dirname(entry.path))
        if entry.mode == LINK:
            os.symlink(entry.data, path)
            os.utime(path, NEUTRAL_TIME, follow_symlinks=False)
        elif entry.mode != FOLDER and not (entry.twin and share(entry.twin, path)):
            write(path, entry.data, stat.S_IMODE(entry.mode))
    settle(target, TREE_DEPTH)
    return digest.hexdigest()


def store_edited(entries: Iterable[Entry], target: Path, previous: Path, secrets: Sequence[str]) -> str:
    """Like `store`, but files that differ from `previous` count against the limits, and have secrets masked."""
    known, links = names(previous), []

    def checked() -> Iterator[Entry]:
        changed = size = 0
        for entry in entries:
            twin = f"{previous}/{entry.path}"
            before = load(twin, None, entry.path, trusted=True) if entry.path in known else None
            # The user's own links may lead anywhere. Any other must stay inside, even one that is not new.
            if entry.mode == LINK and not (entry == before and _leads_out(entry, previous)):
                links.append(entry)
            if entry == before:
                yield entry._replace(twin=twin)
                continue
            changed, size = changed + 1, size + len(entry.data)
            if changed > CHANGED_ENTRIES or size > CHANGED_BYTES:
                raise Rejected(
                    f"More than {CHANGED_ENTRIES:,} files or {megabytes(CHANGED_BYTES)} are "
                    f"new or changed, among them {quoted(entry.path)}. Remove what was only generated."
                )
            yield _masked(entry, before, secrets)

    fingerprint = store(checked(), target)
    for link in links:  # Check links last, because one link can lead through another.
        if _leads_out(link, target):
            raise outward(link.path)
    return fingerprint


def without_outward_links(entries: Iterable[Entry], top: Path) -> Iterator[Entry]:
    """Refuse a link that leads out of the folder, since a step would silently work without its file."""
    for entry in entries:
        if entry.mode == LINK and _leads_out(entry, top):
            raise outward(entry.path)
        yield entry


def _masked(entry: Entry, before: Entry | None, secrets: Sequence[str]) -> Entry:
    if mask(path := os.fsencode(entry.path), secrets) != path:
        raise Rejected("A file's name contains a credential. Rename it.")
    return entry._replace(data=mask(entry.data, not_in(before.data if before else b"", secrets)))


def _leads_out(link: Entry, top: Path) -> bool:
    end = os.path.normpath(os.path.join(os.path.dirname(link.path), os.fsdecode(link.data)))
    return end.split("/")[0] in ("", "..") or resolve(top, link.path) is None


def copy(source: Path, target: Path) -> None:
    """Copy a stored tree. `cp` is faster than `shutil`, and doesn't hold the GIL while other steps run."""
    target.parent.mkdir(parents=True, exist_ok=True)
    command, env = ["cp", "-pPR", "--", str(source), str(target)], os.environ | {"LC_ALL": "C"}
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        errors.check_disk_space(os.fsdecode(done.stderr))
        raise OSError(os.fsdecode(done.stderr).partition("\n")[0])


MASK = b"[masked]"
_SHORTEST_SECRET = 8  # Shorter values, such as the placeholder key `none`, also occur in ordinary text.


def mask(data: bytes, secrets: Iterable[str]) -> bytes:
    # The longest first, so that a secret that contains another leaves no remainder.
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            data = data.replace(os.fsencode(secret), MASK)
            if b"\0" in data:
                for encoding in ("utf-16-le", "utf-16-be"):
                    data = data.replace(secret.encode(encoding, "replace"), MASK.decode().encode(encoding))
    return data


def not_in(original: bytes, secrets: Iterable[str]) -> list[str]:
    """The secrets to mask in an edited file. Masking one that it already held would change what no agent touched."""
    return [secret for secret in secrets if mask(original, [secret]) == original]


def collect(work: Path, name: str, target: Path, secrets: Iterable[str]) -> None:
    """Store the promised file `name` at `target`."""
    data = mask(fetch(work, name), secrets)
    if not data.removeprefix(b"\xef\xbb\xbf").strip():
        raise Rejected(f"{quoted(name)} is empty.")
    if (suffix := os.path.splitext(name)[1].lower()) in images.SUFFIXES:
        try:
            data = images.conform(data, suffix)
        except Rejected as error:
            raise Rejected(f"{quoted(name)}: {error}") from None
    place(data, target)


def read(work: Path, name: str, secrets: Iterable[str]) -> str:
    """The text of the file `name`, in any common encoding."""
    secrets = tuple(secrets)
    try:
        # Masked as bytes too, so that a wrong guess at the encoding can't hide a secret from the mask.
        content = decode(mask(fetch(work, name, TEXT_BYTES), secrets))
    except UnicodeDecodeError:
        raise Rejected(f"{quoted(name)} is not text. Write it as UTF-8.") from None
    return mask(content.encode(), secrets).decode()


def fetch(work: Path, name: str, limit: int = FILE_BYTES) -> bytes:
    """The bytes of the file `name`. A link is followed only as long as it ends inside `work`."""
    with explained(name):
        try:
            return _descend(work, name, name, limit)
        except (_Link, NotADirectoryError):
            if (end := resolve(work, name)) is None:
                raise outward(name) from None
            return _descend(work, end, name, limit)


def resolve(top: Path, name: str) -> str | None:
    """Where `name` leads, relative to `top`, or None if it leads out."""
    try:
        return str(Path(os.path.realpath(top / name)).relative_to(os.path.realpath(top)))
    except (ValueError, RecursionError):
        return None


def _descend(work: Path, path: str, shown: str, limit: int) -> bytes:
    """Open one component at a time, so that no link is followed even if it appears only now."""
    *parents, last = path.split("/")
    if ".." in (*parents, last):
        raise Rejected(f"{quoted(shown)} lies outside the folder.")
    folder = os.open(work, OPEN_FOLDER)
    try:
        for parent in parents:
            outer, folder = folder, os.open(parent, OPEN_FOLDER, dir_fd=folder)
            os.close(outer)
        return read_plain(last, folder, shown, limit)
    finally:
        os.close(folder)


class _Link(Rejected):
    pass


def read_plain(name: str, folder: int | None, shown: str, limit: int, *, trusted: bool = False) -> bytes:
    """Read an ordinary file. Its type is checked before it is opened, because opening a device can have effects."""
    _check(os.lstat(name, dir_fd=folder), shown, limit, trusted)
    with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
        status = os.fstat(file.fileno())
        _check(status, shown, limit, trusted)
        return file.read(status.st_size)


def _check(status: os.stat_result, shown: str, limit: int, trusted: bool) -> None:
    if stat.S_ISLNK(status.st_mode):
        raise _Link(f"{quoted(shown)} is a link that leads to no file. Put the file itself there.")
    if not stat.S_ISREG(status.st_mode):
        kinds = {stat.S_IFDIR: "a folder", stat.S_IFIFO: "a pipe (FIFO)", stat.S_IFSOCK: "a socket"}
        kind = kinds.get(stat.S_IFMT(status.st_mode), "a device")
        raise Rejected(f"{quoted(shown)} is {kind}. Only an ordinary file can stand there.")
    if status.st_nlink > 1 and not trusted:
        raise Rejected(f"{quoted(shown)} is a hard link. Put a copy there instead.")
    if status.st_size > limit:
        raise Rejected(f"{quoted(shown)} is larger than the limit of {megabytes(limit)} for a file.")


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn a failure to read `name` into a reason."""
    try:
        yield
    except FileNotFoundError:
        raise Rejected(f"{quoted(name)} is missing.") from None
    except OSError as error:
        raise Rejected(f"{quoted(name)} can't be read: {error.strerror}.") from None


def outward(name: str) -> Rejected:
    return Rejected(f"{quoted(name)} is a link that leads out of the folder. Put a real copy there instead.")


def quoted(name: str) -> str:
    return f"`{one_line(name)}`"
