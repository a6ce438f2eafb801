"""Which of the host's files a step may read."""

import functools
import glob
import os
import pwd
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator

from agentteam.core import paths, yamlfile
from agentteam.core.errors import UsageError, did_you_mean
from agentteam.core.model import Bind, Frozen

MAX_LINKS = 40
_NEVER = ("/proc", "/dev")  # each sandbox has its own, and the host's lead to every other process


@dataclass(frozen=True)
class View:
    paths: tuple[str, ...]  # free of links, and none inside another
    links: tuple[tuple[str, str], ...]  # (link, target): those outside `paths` that lead into them
    binds: tuple[Bind, ...] = ()
    listed: tuple[str, ...] = ()  # folders that are shown but for a withheld part, and must still be listable


def build(
    system: tuple[str, ...], mounts: Iterable[Path], hidden: Iterable[Path] = (), withheld: Iterable[Path] = ()
) -> View:
    """Show `system` and `mounts`, but never the store, the configuration, the whole home or `hidden`.

    A mount that is one of those is a UsageError. One that holds them is shown without them.
    What is `withheld` is left out of the folders around it, though a step may learn the names in it.
    """
    store, homes = os.path.realpath(paths.data_folder()), _homes()
    files = {os.path.realpath(path) for path in (paths.config_file(), *hidden)}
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
    if not (left_out := frozenset(map(os.path.realpath, withheld))):
        return _joined([*base.paths, *wanted], links) if wanted else base
    whole = dict.fromkeys([*base.paths, *wanted])
    listed = tuple(path for path in whole if any(each.startswith(f"{path}/") for each in left_out))
    return replace(_joined([part for path in whole for part in _without(path, left_out, links)], links), listed=listed)


def with_binds(view: View, binds: Iterable[Bind]) -> View:
    """Those that cover nothing else."""
    for bind in binds:
        taken = (*view.paths, *(link for link, _ in view.links), *(str(each.target) for each in view.binds))
        if not any(paths.within(path, str(bind.target)) for path in taken):
            view = replace(view, binds=(*view.binds, bind))
    return view


@functools.lru_cache(16)  # the same for every step of a run
def _system(system: tuple[str, ...], private: frozenset[str]) -> View:
    links: dict[str, str] = {}
    return _joined([part for path in system for part in _without(_follow(path, links), private, links)], links)


def _joined(wanted: Iterable[str], links: dict[str, str]) -> View:
    shown: list[str] = []
    for path in sorted(wanted, key=lambda path: path.split("/")):
        if not shown or not paths.within(path, shown[-1]):
            shown.append(path)
    prefixes = tuple(f"{path}/" for path in shown)
    return View(tuple(shown), tuple(sorted(link for link in links.items() if not link[0].startswith(prefixes))))


def _homes() -> set[str]:
    return {os.path.realpath(os.path.expanduser("~")), *_account_home(os.getuid())}


@functools.cache
def _account_home(uid: int) -> tuple[str, ...]:
    """HOME can point elsewhere. A service account's home, such as /bin, is nobody's own."""
    try:
        home = os.path.realpath(pwd.getpwuid(uid).pw_dir)
        return (home,) if os.stat(home).st_uid == uid else ()
    except (KeyError, OSError):
        return ()


def _forbidden(path: str, store: str, homes: set[str], files: set[str]) -> str | None:
    folder, name = os.path.split(path)
    if path == "/" or any(paths.within(path, special) for special in _NEVER):
        return "a way to the whole machine"
    if path == os.path.realpath("/tmp"):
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
