"""What passes between the coordinator and a worker: tar archives of files, and messages about the budget.

The run has one budget, which the coordinator holds. An attempt on a worker asks it before each request.
"""

import asyncio
import os
import shutil
import stat
import tarfile
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from agentteam.agents.spending import Meter
from agentteam.core.errors import Rejected
from agentteam.core.model import AttemptResult, Charge, Step
from agentteam.core.text import one_line
from agentteam.inputs.files import trees

CHUNK_BYTES = 4_000_000
# Room for one attempt's largest version, with its git objects and its patch.
MAX_BYTES, MAX_ENTRIES = 4 * trees.TREE_BYTES, 2 * trees.TREE_ENTRIES


def needed(step: Step) -> list[str]:
    """The paths in the run's folder that a step reads."""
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

    A link's path must start with `links_under`. If that is None, no link is accepted.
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
    if not {"", ".", ".."}.isdisjoint(parts) or len(parts) > 2 * trees.TREE_DEPTH:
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


@dataclass(frozen=True)
class Reservation:
    """A call of `Meter.reserve`. The next two messages stand for `revise` and `settle`."""

    number: int
    worst_usd: float | None
    estimate: Charge


@dataclass(frozen=True)
class Revision:
    number: int
    estimate: Charge


@dataclass(frozen=True)
class Settlement:
    number: int
    charge: Charge | None


MeterMessage = Reservation | Revision | Settlement


class WorkerMeter:
    """The worker's end of the budget. It queues messages for the coordinator, and calls `on_message` for each."""

    def __init__(self, on_message: Callable[[], None]) -> None:
        self.exhausted = False
        self._on_message = on_message
        self._messages: list[MeterMessage] = []
        self._answers: dict[int, asyncio.Future[bool]] = {}

    async def reserve(self, number: int, worst_usd: float | None, estimate: Charge) -> bool:
        self._answers[number] = asyncio.get_running_loop().create_future()
        self._send(Reservation(number, worst_usd, estimate))
        try:
            return await self._answers[number]
        finally:
            del self._answers[number]

    def revise(self, number: int, estimate: Charge) -> None:
        self._send(Revision(number, estimate))

    def settle(self, number: int, charge: Charge | None) -> None:
        self._send(Settlement(number, charge))

    def answer(self, number: int, granted: bool) -> None:
        self.exhausted |= not granted
        if (answer := self._answers.get(number)) and not answer.done():
            answer.set_result(granted)

    def messages(self) -> tuple[MeterMessage, ...]:
        """Take the queued messages."""
        messages, self._messages = tuple(self._messages), []
        return messages

    def _send(self, message: MeterMessage) -> None:
        self._messages.append(message)
        self._on_message()


class MeterLink:
    """The coordinator's end, which passes a worker's messages to the attempt's meter."""

    def __init__(self, meter: Meter, answer: Callable[[int, bool], Awaitable[None]]) -> None:
        self._meter, self._answer = meter, answer
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def hear(self, messages: Iterable[MeterMessage]) -> None:
        for message in messages:
            if isinstance(message, Reservation):
                self._start(message.number, self._reserve(message))
                continue
            if isinstance(message, Revision):
                self._meter.revise(message.number, message.estimate)
                continue
            # The answer may still be on its way back, or the CLI has given up waiting for it.
            if task := self._tasks.pop(message.number, None):
                task.cancel()
            self._meter.settle(message.number, message.charge)
            if self._meter.exhausted:  # A CLI on a login never asks first, so its worker is told unasked.
                self._start(message.number, self._answer(message.number, False))

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def _start(self, number: int, work: Awaitable[None]) -> None:
        self._tasks[number] = asyncio.ensure_future(work)

    async def _reserve(self, wanted: Reservation) -> None:
        await self._answer(wanted.number, await self._meter.reserve(wanted.number, wanted.worst_usd, wanted.estimate))
