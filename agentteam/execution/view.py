"""Which of the host's files a step may read."""

import functools
import glob
import hashlib
import os
import pwd
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator

from agentteam.core import paths, yamlfile
from agentteam.core.errors import UsageError, did_you_mean
from agentteam.core.model import Frozen, OwnPaths, StepDirs

MAX_LINKS = 40
MOST_PARTS = 300  # of one folder, since each is a mount. Thousands take minutes, or keep bubblewrap from starting.
TMP = os.path.realpath("/tmp")
_NEVER = ("/proc", "/dev")  # Each sandbox has its own, because the host's lead to other processes.


@dataclass(frozen=True)
class View:
    paths: tuple[str, ...]  # These hold no links.
    links: tuple[tuple[str, str], ...]  # (link, target), for the links outside `paths` that lead into them
    listed: tuple[str, ...] = ()  # folders that are shown without a withheld part, and must still be listable
    own: OwnPaths | None = None
    layers: Mapping[str, Sequence[str]] = field(default_factory=dict)  # paths with a writable layer, and what it hides


def build(
    system: tuple[str, ...],
    mounts: Iterable[Path],
    hidden: Iterable[Path] = (),
    withheld: Iterable[Path] = (),
    own: OwnPaths | None = None,
) -> View:
    """Show `system` and `mounts`, but never the store, the configuration, the whole home or `hidden`.

    A mount that is one of those is a UsageError. One that holds them is shown without them.
    What is `withheld` is left out of the folders around it, though without a layer a step may learn its name.
    """
    store, homes, files = _private(os.environ.get("HOME"), paths.data_folder(), paths.config_file(), *hidden)
    private = frozenset({store, *homes, *files})
    base = _system(system, private)
    wanted: list[str] = []
    links = dict(base.links)
    for mount in mounts:
        real = _follow(os.path.abspath(mount), links)
        if what := _forbidden(real, store, homes, files):
            raise UsageError(
                f"The sandbox can't show {mount}, because it is {what}. "
                "Mount only the files or folders that the agent needs."
            )
        if os.path.exists(real):
            wanted += _without(real, private, links)
    left_out, inside = frozenset(map(os.path.realpath, withheld)), list[str]()
    if not (left_out or own):
        return _joined((*base.paths, *wanted), tuple(links.items()))
    if own:
        _follow(own.home, links)
        inside = [path for path in wanted if paths.within(path, *own.inside)]
        wanted = [path for path in wanted if not paths.within(path, own.top)]
    whole = dict.fromkeys([*_joined((*base.paths, *wanted), ()).paths, *inside])
    # A layer hides the withheld paths in its folder. Any other folder that holds one is shown part by part.
    holes = {path: [each for each in left_out if each.startswith(f"{path}/")] for path in whole if path not in left_out}
    layerable = _layerable([it for it in holes if it in own.layered and not paths.within(own.top, it)]) if own else []
    parts = [part for path in whole for part in ([path] if path in layerable else _without(path, left_out, links))]
    inside = [path for path in parts if paths.within(path, *inside)]
    outside = tuple(link for link in links.items() if not (own and paths.within(link[0], own.top)))
    view = _joined(tuple(set(parts).difference(inside)), outside)
    listed = tuple(path for path, found in holes.items() if found)
    return View((*view.paths, *inside), view.links, listed, own, {path: holes[path] for path in layerable})


def parts_of(folder: Path, without: Iterable[str | Path]) -> list[str]:
    """The largest parts of a folder that may be mounted, and that hold none of these paths.

    Of a crowded folder, only the hidden entries and those that were used last are returned.
    """
    store, homes, files = _private(os.environ.get("HOME"), paths.data_folder(), paths.config_file())
    real, links = os.path.realpath(folder), dict[str, str]()
    avoided = frozenset({store, *homes, *files, *map(os.path.realpath, without)}) - {real}
    found = list(_without(real, avoided | {f"{real}/."}, links))  # That last path makes it look inside the folder.
    found += [link for link in links if not any(paths.within(it, os.path.realpath(link)) for it in avoided)]
    by_folder = defaultdict(list)
    for part in sorted(found, key=_priority, reverse=True):
        if not _forbidden(os.path.realpath(part), store, homes, files):
            by_folder[os.path.dirname(part)].append(part)
    return sorted(part for parts in by_folder.values() for part in parts[:MOST_PARTS])


def _priority(path: str) -> tuple[bool, float]:
    with suppress(OSError):
        status = os.stat(path)
        return os.path.basename(path).startswith("."), max(status.st_atime, status.st_mtime)
    return False, 0


def layer(dirs: StepDirs, path: str) -> Path:
    """The folder whose content is laid over a mount."""
    return dirs.layers.absolute() / hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:16]


def clear_way(folder: Path, name: str) -> Path:
    """Return `folder/name`, after deleting any link on the way. A step's link could lead a write or mount outside."""
    path = folder
    for part in Path(name).parts:
        if path.is_file():
            path.unlink()
        if (path := path / part).is_symlink():
            path.unlink()
    return path


def _layerable(folders: Iterable[str]) -> list[str]:
    """The folders that can take a layer.

    The kernel refuses an overlay on a folder with a mount inside it, and a socket doesn't work through one.
    """
    table = Path("/proc/self/mountinfo").read_text("utf-8", "surrogateescape").splitlines()
    points = [re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), line.split(" ")[4]) for line in table]
    writable = (it for it in folders if os.path.isdir(it) and os.access(it, os.R_OK | os.W_OK))
    apart = (it for it in writable if not any(point.startswith(f"{it}/") for point in points))
    return [it for it in apart if not has_socket(it)]


def has_socket(folder: str) -> bool:
    """Whether a socket or another special file lies directly in the folder."""
    with suppress(OSError), os.scandir(folder) as entries:
        return not all(it.is_symlink() or it.is_dir() or it.is_file() for it in entries)
    return False


@functools.lru_cache(16)  # The result is the same for every step of a run. `_home` only serves as a key.
def _private(_home: str | None, store: Path, *files: Path) -> tuple[str, set[str], set[str]]:
    return os.path.realpath(store), _homes(), set(map(os.path.realpath, files))


@functools.lru_cache(16)  # the same for every step of a run
def _system(system: tuple[str, ...], private: frozenset[str]) -> View:
    links: dict[str, str] = {}
    parts = tuple(part for path in system for part in _without(_follow(path, links), private, links))
    return _joined(parts, tuple(links.items()))


@functools.lru_cache(16)
def _joined(wanted: tuple[str, ...], links: tuple[tuple[str, str], ...]) -> View:
    """Leave out the paths and links that lie inside another of the paths."""
    shown: list[str] = []
    for path in sorted(wanted, key=lambda path: path.split("/")):
        if not shown or not paths.within(path, shown[-1]):
            shown.append(path)
    prefixes = tuple(f"{path}/" for path in shown)
    return View(tuple(shown), tuple(sorted(link for link in links if not link[0].startswith(prefixes))))


def _homes() -> set[str]:
    return {os.path.realpath(os.path.expanduser("~")), *_account_home(os.getuid())}


@functools.cache
def _account_home(uid: int) -> tuple[str, ...]:
    """The account's home, which may differ from HOME. One that the user doesn't own, such as /bin, doesn't count."""
    try:
        home = os.path.realpath(pwd.getpwuid(uid).pw_dir)
        return (home,) if os.stat(home).st_uid == uid else ()
    except (KeyError, OSError):
        return ()


def _forbidden(path: str, store: str, homes: set[str], files: set[str]) -> str | None:
    """If the path must never be mounted, the words that tell the user what it is."""
    folder, name = os.path.split(path)
    if path == "/" or any(paths.within(path, special) for special in _NEVER):
        return "a way to the whole machine"
    if path == TMP:
        return "where other steps and programs keep their temporary files"
    if path in homes:
        return "your whole home folder"
    database = folder == store and (".db" in name or ".sqlite" in name)
    if path == store or database or paths.within(path, f"{store}/runs"):
        return "where agentteam keeps its runs"
    return "the configuration or the run's own data" if path in files else None


def _follow(path: str, links: dict[str, str]) -> str:
    """Like `realpath`, noting each link on the way, so that the path works as written inside as well."""
    real, rest, hops = "/", path.split("/"), 0
    while rest:
        step = os.path.normpath(os.path.join(real, rest.pop(0)))
        if os.path.islink(step) and hops < MAX_LINKS:
            target = links[step] = os.readlink(step)
            real, rest, hops = "/" if os.path.isabs(target) else real, target.split("/") + rest, hops + 1
        else:
            real = step
    return real


def _without(path: str, private: frozenset[str], links: dict[str, str]) -> Iterator[str]:
    """The path, or else those of its parts that hold nothing private."""
    if path in private:
        return
    if not any(paths.within(secret, path) for secret in private):
        yield path
    elif os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK):
        for entry in list(os.scandir(path)):
            if entry.is_symlink():
                links[entry.path] = os.readlink(entry.path)
            elif entry.is_dir() or entry.is_file():
                yield from _without(entry.path, private, links)


def _absolute(value: str) -> str:
    path = os.path.expanduser(value)
    if not os.path.isabs(path):
        raise ValueError(f"'{value}' must be an absolute path, or start with ~/.")
    return path


Paths = tuple[Annotated[str, AfterValidator(_absolute)], ...]


class Profile(Frozen):
    network: Literal["closed", "open"] = "closed"
    path: Paths = ()  # the PATH variable
    read: Paths = ()


def load(name: str, *, own: bool = True) -> Profile:
    """The user's profile of that name, from `sandbox/` beside the configuration, else the shipped one."""
    shipped = paths.shipped("sandbox")
    folders = (shipped, paths.config_file().parent / "sandbox") if own else (shipped,)
    known = {file.stem: file for folder in folders for file in sorted(folder.glob("*.yaml"))}
    if name not in known:
        raise UsageError(f"There is no sandbox profile '{name}'. {did_you_mean(name, known)}")
    layers = [_read(file) for file in dict.fromkeys([shipped / "default.yaml", known[name]])]
    read = [match for layer in layers for pattern in layer.read for match in sorted(glob.glob(pattern))]
    path = [folder for layer in reversed(layers) for folder in layer.path if os.path.isdir(folder)]
    try:
        build((), (Path(each) for each in read if os.path.exists(each)))
    except UsageError as error:
        raise UsageError(f"{known[name]}: {error}") from None
    return Profile(network=layers[-1].network, path=tuple(path), read=tuple(filter(os.path.exists, read)))


def _read(file: Path) -> Profile:
    document = yamlfile.load(file)
    return document.validate(Profile, document.data or {})
