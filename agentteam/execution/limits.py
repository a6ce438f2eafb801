"""Limits on the memory, processes, disk and open files of steps. Use is measured from outside, without root."""

import asyncio
import errno
import functools
import os
import resource
import shutil
import stat
import sys
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
from pydantic import ByteSize

from agentteam.agents.settings import StepLimits
from agentteam.inputs.files.disk import statuses

OPEN_FILES = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
WANTED_OPEN_FILES = 10_240  # the most that macOS grants
POLL_SECONDS = 0.1
REST = 5  # the pause after a measurement is at least this many times the processor time that it took
DEFAULT_POLL_SECONDS = 1.0
DEFAULT_PROCESSES = 4096


@functools.cache
def original_limit() -> int:
    """The limit on open files before it was raised. Steps get this one, because `select` breaks above it."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_limit() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    wanted = WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, WANTED_OPEN_FILES)
    if 0 <= original_limit() < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


async def wait_for_room(share: float, more: int = 0) -> None:
    """Wait until this share of the limit on open files is free, and `more` besides, so that no step fails for one."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    while limit != resource.RLIM_INFINITY and _in_use(limit) > limit * (1 - share) - more:
        await asyncio.sleep(0.2)


def _in_use(limit: int) -> int:
    try:
        # Since Linux 6.2 the folder's size is the count, which saves listing it.
        return (sys.platform == "linux" and os.stat(OPEN_FILES).st_size) or len(os.listdir(OPEN_FILES))
    except OSError as error:
        return limit if error.errno == errno.EMFILE else 0


@dataclass(frozen=True)
class DefaultLimits:
    """Defaults for the limits that the user left unset. They are measured only while the machine is strained."""

    limits: StepLimits
    folder: Path  # on the disk where steps work

    @classmethod
    def beside(cls, chosen: StepLimits, folder: Path) -> "DefaultLimits":
        """The defaults that go with the `chosen` limits. A step may use half the memory and half the free disk."""
        folder = next(it for it in (folder, *folder.parents) if it.exists())
        memory, disk = psutil.virtual_memory().total // 2, shutil.disk_usage(folder).free // 2
        usual: dict[str, Any] = {"memory": memory, "processes": DEFAULT_PROCESSES, "disk": disk}
        unset = {name: value for name, value in usual.items() if name not in chosen.model_fields_set}
        return cls(StepLimits().model_copy(update=unset), folder)

    def within_reach(self) -> StepLimits:
        """The limits that a step could have passed, given how much the whole machine is using."""
        memory = psutil.virtual_memory()
        reached = {
            "memory": memory.total - memory.available,
            "processes": len(psutil.pids()),
            # The limit is half of what was free at first, so this is how much has been filled since.
            "disk": 2 * (self.limits.disk or 0) - shutil.disk_usage(self.folder).free,
        }
        return self.limits.model_copy(update={name: None for name, most in self.limits if reached[name] <= (most or 0)})


LazyDefaults = Callable[[], DefaultLimits]  # Most steps end before they are first measured.


def with_backstops(argv: tuple[str, ...], limits: StepLimits, namespaces: bool) -> tuple[str, ...]:
    """Wrap the command in kernel limits far above the user's, for anything that grows too fast to be measured.

    Memory gets no such limit, because the CLIs reserve far more address space than they use.
    """
    commands = [f"ulimit -f {2 * limits.disk // 512}"] if limits.disk else []
    # This limit counts threads. Without a namespace it would count those of all the user's programs.
    if limits.processes and namespaces:
        threads = 4096 + 16 * limits.processes
        commands.append(f"ulimit -u {threads} || ulimit -p {threads}")  # bash spells it -u, and dash -p
    return ("/bin/sh", "-c", f'{{ {"; ".join(commands)}; }} 2>/dev/null; exec "$@"', "sh", *argv) if commands else argv


@dataclass(frozen=True)
class ResourceUse:
    """Measures one running step. Each measurement describes the limit that the step has passed, or returns None."""

    limits: StepLimits
    wrapper: int  # the id of the process that holds the step; even orphans stay in its tree
    namespaces: bool
    folders: Sequence[Path | str]

    def watchers(self, defaults: LazyDefaults | None) -> Iterator[Coroutine[Any, Any, str]]:
        """Coroutines that keep measuring, and each return when the step has passed a limit."""
        if self.limits.processes or self.limits.memory:
            yield _poll(self._processes_and_memory, POLL_SECONDS)
        if self.limits.disk:
            yield _poll(self.disk, POLL_SECONDS)
        if defaults:
            yield _poll(lambda: self._past(defaults()), DEFAULT_POLL_SECONDS)

    def _past(self, defaults: DefaultLimits) -> str | None:
        usage = replace(self, limits=defaults.within_reach())
        return usage._processes_and_memory() or usage.disk()

    def _processes_and_memory(self) -> str | None:
        most, memory = self.limits.processes, self.limits.memory
        tree = self._tree() if most or memory else []
        if most and (count := len(tree) - self.namespaces) > most:  # a namespace's PID 1 is not the step's
            return f"It ran {count:,} processes at once, past its limit of {most:,}"
        if not memory:
            return None
        # The sandbox's root counts too, because it holds the writable layers that are kept in memory.
        in_files = sum(self._in_own_mount(tree, folder) for folder in ("tmp", "dev/shm", ""))
        # Resident sizes count shared pages many times over, but take far less time to read.
        if in_files + _total(tree, lambda process: process.memory_info().rss) <= memory:
            return None
        used = in_files + _total(tree, _share_of_memory)
        return f"It used {size(used)} of memory, past its limit of {size(memory)}" if used > memory else None

    def disk(self, *, running: bool = True) -> str | None:
        if not (most := self.limits.disk):
            return None
        tree = self._tree() if running else []
        files = (*statuses(*self.folders), *(status for process in tree for status in _deleted(process.pid)))
        sizes = {(it.st_dev, it.st_ino): it.st_blocks * 512 for it in files}  # Hard links count once.
        used = self._in_own_mount(tree, "tmp") + sum(sizes.values())
        return f"Its files took {size(used)} of disk, past its limit of {size(most)}" if used > most else None

    def _tree(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return psutil.Process(self.wrapper).children(recursive=True)
        return []

    def _in_own_mount(self, tree: Sequence[psutil.Process], folder: str) -> int:
        """The bytes in a file system that only the step has, and that lives in memory."""
        for process in tree[:2] if self.namespaces else ():  # The first may belong to an outer sandbox.
            with suppress(OSError):
                inside = f"/proc/{process.pid}/root"
                if os.path.exists(f"{inside}/agent/stdin"):
                    found = os.statvfs(f"{inside}/{folder}")
                    return (found.f_blocks - found.f_bfree) * found.f_frsize
        return 0


def size(count: int) -> str:
    return ByteSize(count).human_readable(decimal=True, separator=" ")


async def _poll(check: Callable[[], str | None], interval: float) -> str:
    def timed() -> tuple[str | None, float]:
        started = time.thread_time()
        return check(), time.thread_time() - started

    seconds = 0.0
    while True:
        await asyncio.sleep(max(interval, REST * seconds))
        excess, seconds = await asyncio.to_thread(timed)
        if excess:
            return excess


def _total(processes: Sequence[psutil.Process], measure: Callable[[psutil.Process], int]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += measure(process)
    return total


def _share_of_memory(process: psutil.Process) -> int:
    with suppress(psutil.AccessDenied, AttributeError):  # only Linux reports this
        return int(process.memory_full_info().pss)
    return int(process.memory_info().rss)


def _deleted(pid: int) -> Iterator[os.stat_result]:
    """The status of deleted files that the process holds open, which still take space."""
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                status = os.stat(f"/proc/{pid}/fd/{name}")
                if stat.S_ISREG(status.st_mode) and not status.st_nlink:
                    yield status
