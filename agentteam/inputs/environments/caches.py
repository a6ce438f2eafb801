"""Build caches. A step gets one of its own, made of links to the user's finished files and copies of the rest."""

import glob
import os
import shutil
from contextlib import suppress
from pathlib import Path

from agentteam.model import Access, Frozen

_ELSEWHERE = ".git/caches"  # where no tool looks for source, and nothing is collected from


class CacheRule(Frozen):
    folders: tuple[str, ...]  # where the user's may be
    variable: str  # that tells the tool where it is
    link: tuple[str, ...] = ()  # what the tool only ever replaces whole
    copied: tuple[str, ...] = ()  # what it may write into
    by_time: bool = False  # the tool goes by the times of source files, and not by their content


class Cache(Frozen):
    source: str
    place: str | None = None  # from the top of the repository, if it lies there
    rule: CacheRule


def lend(cache: Cache, copy: Path, seen_as: Path) -> Access:
    place = cache.place or f"{_ELSEWHERE}/{cache.rule.variable}"
    made: set[str] = set()

    def new(name: str) -> str:
        if (folder := os.path.dirname(name)) not in made:
            os.makedirs(f"{copy}/{place}/{folder}", exist_ok=True)
            made.add(folder)
        return f"{copy}/{place}/{name}"

    linked = {name for pattern in cache.rule.link for name in glob.glob(pattern, root_dir=cache.source)}
    for name in linked:
        os.symlink(f"{cache.source}/{name}", new(name))
    waiting = [name for pattern in cache.rule.copied for name in glob.glob(pattern, root_dir=cache.source)]
    while waiting:
        name = waiting.pop()
        source = f"{cache.source}/{name}"
        with suppress(FileNotFoundError, PermissionError):  # the user may be building or cleaning meanwhile
            if name in linked:
                continue
            if os.path.isdir(source) and not os.path.islink(source):
                new(f"{name}/")
                waiting += [f"{name}/{inner}" for inner in os.listdir(source)]
            else:
                shutil.copy2(source, new(name), follow_symlinks=False)
    tops = sorted({name.partition("/")[0] for name in linked})
    mounts = [Path(cache.source)] if len(tops) > 20 else [Path(cache.source, top) for top in tops]
    return Access({} if cache.place else {cache.rule.variable: str(seen_as / place)}, mounts=tuple(mounts))


def touch_sources(copy: Path) -> None:
    """Make the copy newer than all that was built before, so that no old build can pass for one of the copy."""
    for folder, inner, files in os.walk(copy):
        inner[:] = [name for name in inner if name != ".git" and not os.path.exists(f"{folder}/{name}/CACHEDIR.TAG")]
        for name in files:
            os.utime(f"{folder}/{name}", follow_symlinks=False)
