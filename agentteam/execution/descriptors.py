"""File descriptors: a live step holds a few, and `ulimit -n` is often 1024 or less."""

import asyncio
import contextlib
import errno
import functools
import os
import resource
import sys

OPEN = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
WANTED = 10_240  # the most that macOS grants


@functools.cache
def original_limit() -> int:
    """Steps get this one back, because programs that use `select` break above it."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_limit() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    wanted = WANTED if hard == resource.RLIM_INFINITY else min(hard, WANTED)
    if 0 <= original_limit() < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


async def wait_for_room(share: float) -> None:
    """Wait until that share of the limit is free, so that a shortage slows a run and doesn't break it."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    while limit != resource.RLIM_INFINITY and _in_use(limit) > limit * (1 - share):
        await asyncio.sleep(0.2)


def _in_use(limit: int) -> int:
    try:
        # Since Linux 6.2 the folder's size is the count, which saves listing it.
        return (sys.platform == "linux" and os.stat(OPEN).st_size) or len(os.listdir(OPEN))
    except OSError as error:
        return limit if error.errno == errno.EMFILE else 0


async def readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
