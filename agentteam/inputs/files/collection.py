"""Single files out of a step's folder, where anything may stand in a file's place."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from agentteam.core.errors import Rejected
from agentteam.core.text import decode, one_line
from agentteam.inputs.files import images, limits
from agentteam.inputs.files.disk import OPEN_FOLDER, place

MASK = b"[masked]"
_SHORTEST_SECRET = 8  # a placeholder key such as `none` is a word in honest text too


def mask(data: bytes, secrets: Iterable[str]) -> bytes:
    # The longest first, so that a secret that contains another leaves no remainder.
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            data = data.replace(os.fsencode(secret), MASK)
            if b"\0" in data:
                for encoding in ("utf-16-le", "utf-16-be"):
                    data = data.replace(secret.encode(encoding, "replace"), MASK.decode().encode(encoding))
    return data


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
        content = decode(mask(fetch(work, name, limits.TEXT_BYTES), secrets))
    except UnicodeDecodeError:
        raise Rejected(f"{quoted(name)} is not text. Write it as UTF-8.") from None
    return mask(content.encode(), secrets).decode()


def fetch(work: Path, name: str, limit: int = limits.FILE_BYTES) -> bytes:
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
    """The bytes of an ordinary file. It is looked at first, because merely opening a device can act."""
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
        raise Rejected(f"{quoted(shown)} is larger than the limit of {limits.megabytes(limit)} for a file.")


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
