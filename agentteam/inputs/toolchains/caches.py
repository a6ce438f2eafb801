"""Build caches. A step gets one of its own, made of links to the user's finished files and copies of the rest."""

import glob
import heapq
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from agentteam.core import paths
from agentteam.core.model import Access, Bind, Frozen
from agentteam.inputs.files.disk import NEUTRAL_TIME, place
from agentteam.inputs.installation import python, python_access

RECENT_BYTES = 500_000_000
_ELSEWHERE = ".git/caches"  # where no tool looks for source, and nothing is collected from
_LENT = Path("/agent/caches")
# Only the tool moves, so that `..` still leads to the step's own folder.
_WRAPPER = """\
#!/bin/sh
here=$(pwd -P)
there={top}${{here#{copy}}}
case "$*" in *../*) ;; *) case $1 in {commands}) [ "$there" -ef . ] && cd "$there" ;; esac ;; esac
exec {program} "$@"
"""


class Helper(Frozen):
    """A program in `sandbox/` that serves the tool from both caches, which saves making links."""

    script: str  # its arguments are the user's cache and the step's
    variable: str  # that tells the tool of it
    version: str  # a regular expression for the installation's file VERSION, if the tool can use it


class CacheRule(Frozen):
    folders: tuple[str, ...]  # where the user's may be
    variable: str  # that tells the tool where it is
    shown: tuple[str, ...] = ()  # its parts that a step may read, if not all
    link: tuple[str, ...] = ()  # what the tool only ever replaces whole
    most_links: int | None = None  # only so many, the newest, where any may be missing; each takes time
    copied: tuple[str, ...] = ()  # what it may write into
    recent: tuple[str, ...] = ()  # folders that save work under the checkout's path; the newest are copied
    helper: Helper | None = None
    offline_only: bool = False  # the tool can't download into it
    written: dict[str, str] = {}  # new files, with their text
    by_time: bool = False  # the tool goes by the times of source files, and not by their content
    by_path: tuple[str, ...] = ()  # its commands that reuse work only under the path where that was done


class Cache(Frozen):
    source: str
    place: str | None = None  # from the top of the repository, if it lies there
    rule: CacheRule

    def for_version(self, version: str) -> "Cache":
        """With either the helper or the links."""
        served = self.rule.helper and re.match(self.rule.helper.version, version)
        return self.model_copy(
            update={"rule": self.rule.model_copy(update={"link": ()} if served else {"helper": None})}
        )


@dataclass(frozen=True)
class CopyPaths:
    top: Path  # the user's checkout
    copy: Path
    seen_as: Path

    @property
    def has_own_mounts(self) -> bool:
        return self.seen_as.resolve() != self.copy


def lend(cache: Cache, at: CopyPaths) -> Access:
    rule, inside = cache.rule, cache.place or f"{_ELSEWHERE}/{cache.rule.variable}"
    # The copy may come to stand at the checkout's path, and the user's cache then needs another.
    origin = _LENT / cache.place if cache.place and at.has_own_mounts else Path(cache.source)
    made: set[str] = set()

    def new(name: str) -> str:
        if (folder := os.path.dirname(name)) not in made:
            os.makedirs(f"{at.copy}/{inside}/{folder}", exist_ok=True)
            made.add(folder)
        return f"{at.copy}/{inside}/{name}"

    linked = {name for pattern in rule.link for name in glob.glob(pattern, root_dir=cache.source)}
    if rule.most_links and len(linked) > rule.most_links:
        linked = set(heapq.nlargest(rule.most_links, linked, key=lambda name: _changed(f"{cache.source}/{name}")))
    for name in linked:
        os.symlink(f"{origin}/{name}", new(name))
    waiting = [name for pattern in rule.copied for name in glob.glob(pattern, root_dir=cache.source)]
    waiting += _newest(rule.recent, cache.source) if at.has_own_mounts else []
    while waiting:
        if (name := waiting.pop()) in linked:
            continue
        source = f"{cache.source}/{name}"
        with suppress(FileNotFoundError, PermissionError):  # the user may be building or cleaning meanwhile
            if os.path.isdir(source) and not os.path.islink(source):
                new(f"{name}/")
                waiting += [f"{name}/{inner}" for inner in os.listdir(source)]
            else:
                shutil.copy2(source, new(name), follow_symlinks=False)
    for name, text in rule.written.items():
        place(text, Path(new(name)))
    env = {} if cache.place else {rule.variable: str(at.seen_as / inside)}
    access = Access(offline_env=env) if rule.offline_only else Access(env)
    if rule.helper:
        words = (python(), "-I", "-S", paths.shipped("sandbox") / rule.helper.script, origin, at.seen_as / inside)
        access |= python_access() | Access({rule.helper.variable: " ".join(f'"{word}"' for word in words)})
    if origin != Path(cache.source):
        return access | Access(binds=(Bind(Path(cache.source), origin),))
    shown = [origin / name for pattern in rule.shown for name in glob.glob(pattern, root_dir=origin)]
    return access | Access(mounts=tuple(shown) if rule.shown else (origin,))


def _changed(path: str | Path) -> float:
    with suppress(OSError):
        return os.path.getmtime(path)
    return 0


def _newest(patterns: tuple[str, ...], source: str) -> list[str]:
    """As many as fit in RECENT_BYTES."""
    chosen, total = [], 0
    with suppress(FileNotFoundError):
        found = [folder for pattern in patterns for folder in Path(source).glob(pattern)]
        for folder in sorted(found, key=_changed, reverse=True):
            if (total := total + sum(file.lstat().st_size for file in folder.rglob("*"))) > RECENT_BYTES:
                break
            chosen.append(str(folder.relative_to(source)))
    return chosen


def under_users_path(program: str, commands: tuple[str, ...], at: CopyPaths) -> Access:
    """Show the copy at the checkout's path too, and have the program work there. Without that, it stays put."""
    quoted = {"top": at.top, "copy": at.seen_as, "program": program}
    text = _WRAPPER.format(commands="|".join(commands), **{name: shlex.quote(str(it)) for name, it in quoted.items()})
    _script(text, at.copy / _ELSEWHERE / "bin" / os.path.basename(program))
    return Access(path=(at.seen_as / _ELSEWHERE / "bin",), binds=(Bind(at.copy, at.top, writable=True),))


def only_these(programs: Sequence[str], name: str, at: CopyPaths) -> Path:
    """A folder for PATH that starts these programs, in place of one that holds others too.

    Under Landlock a shell would find those others, and fail on them before it got to the system's.
    """
    for program in programs:
        _script(
            f'#!/bin/sh\nexec {shlex.quote(program)} "$@"\n', at.copy / _ELSEWHERE / name / os.path.basename(program)
        )
    return at.seen_as / _ELSEWHERE / name


def _script(text: str, file: Path) -> None:
    place(os.fsencode(text), file)
    file.chmod(0o755)
    for folder in file.parents[:3]:  # up to .git
        os.utime(folder, NEUTRAL_TIME)


def touch_sources(copy: Path) -> None:
    """Make the copy newer than all that was built before, so that no old build can pass for one of the copy."""
    for folder, inner, files in os.walk(copy):
        inner[:] = [name for name in inner if name != ".git" and not os.path.exists(f"{folder}/{name}/CACHEDIR.TAG")]
        for name in files:
            os.utime(f"{folder}/{name}", follow_symlinks=False)
