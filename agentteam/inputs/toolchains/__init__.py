"""The user's toolchains and the project's installed packages, lent to a step read-only and pointed at its copy."""

import fnmatch
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from agentteam.core.model import Access, Frozen
from agentteam.inputs.files import trees
from agentteam.inputs.toolchains import caches, packages
from agentteam.inputs.toolchains.finding import SYSTEM, Finder, Toolchain, Workspace, descriptions, within
from agentteam.inputs.toolchains.packages import OwnCode

# These choose an environment, or the program behind a version manager's shim.
_CHOOSING = """
    VIRTUAL_ENV CONDA_PREFIX PYTHONUSERBASE PYENV_ROOT PYENV_VERSION NODENV_ROOT NODENV_VERSION VOLTA_HOME
    ASDF_DIR ASDF_DATA_DIR ASDF_*_VERSION MISE_DATA_DIR MISE_ENV MISE_*_VERSION
""".split()  # noqa: SIM905


class Environments(Frozen):
    """Paths on the user's machine. Where they don't exist, as on another machine, nothing is lent."""

    top: str
    inside: tuple[str, ...] = ()  # virtual environments and `node_modules`, relative to `top`
    venv: str | None = None  # the one that is activated
    path: tuple[str, ...] = ()  # what a step can use of the user's PATH
    toolchains: tuple[Toolchain, ...] = ()
    own: OwnCode = OwnCode()

    @property
    def lent(self) -> list[str]:
        """All that a copy gets besides the project's files."""
        built = [cache.place for it in self.toolchains for cache in it.caches if cache.place]
        return [*self.inside, *built, *(path for it in self.toolchains for path in it.ignored)]


def find(
    workspace: Workspace, inside: Sequence[str], worktrees: Sequence[Path], first: Sequence[str] = ()
) -> Environments:
    """`first` goes in front of the user's PATH."""
    top = workspace.top
    venvs = [top / path for path in inside if os.path.basename(path) != "node_modules"]
    venv = _choose(venvs, top)
    given = [*([f"{venv}/bin"] if venv else []), *first, *filter(None, os.environ.get("PATH", "").split(os.pathsep))]
    finder = Finder(workspace, list(dict.fromkeys(os.path.normpath(top / each) for each in given)), os.environ)
    found = finder.find({"python": [str(each / "bin/python") for each in venvs]})
    programs = [program for it in found for program in it.programs]
    shown = [*SYSTEM, *(mount for it in found for mount in it.mounts)]
    path = [each for each in finder.path if within(each, [top, *shown]) or each in map(os.path.dirname, programs)]
    pythons = [str(Path(each).resolve().parent.parent) for each in programs if each.endswith("/python3")]
    prefixes = [*(prefix for it in found for prefix in it.prefixes), *pythons]
    prefixes += [it.env["PYTHONUSERBASE"] for it in found if "PYTHONUSERBASE" in it.env]
    return Environments(
        top=str(top),
        inside=tuple(inside),
        venv=str(venv) if venv else None,
        path=tuple(path),
        toolchains=tuple(found),
        own=packages.own_code(workspace, [top, *worktrees], prefixes),
    )


def variable_names() -> list[str]:
    """The variables that finding toolchains depends on. A pattern stands for those that are set now."""
    patterns = list(_CHOOSING)
    for each in descriptions().values():
        paths = " ".join([*each.read, *(each.cache.folders if each.cache else ())])
        patterns += [*each.env, *each.defaults, *re.findall(r"\$([A-Z_]+)", paths)]
    return sorted({name for it in patterns for name in (fnmatch.filter(os.environ, it) if "*" in it else [it])})


def _choose(venvs: list[Path], top: Path) -> Path | None:
    """An active environment in the checkout is preferred, then one at its top, then an active one elsewhere."""
    venvs = sorted(venvs, key=lambda venv: (len(venv.parts), venv.name != ".venv"))
    at_top = [venv for venv in venvs if venv.parent == top]
    active = Path(os.environ.get("VIRTUAL_ENV") or top).absolute()
    if os.path.isfile(active / "pyvenv.cfg") and not top.is_relative_to(active.resolve()):
        return active if active in venvs or not at_top else at_top[0]
    return next(iter(at_top if os.environ.get("CONDA_DEFAULT_ENV", "base") != "base" else venvs), None)


def load(file: Path, copy: Path) -> Environments:
    """`copy` holds the files that the record belongs to."""
    data = json.loads(file.read_bytes())
    if "toolchains" in data:
        return Environments(**data)
    # Format 1 noted only a virtual environment and Node.
    first = [os.path.dirname(it) for it in (data["python"] and f"{data['python']}/bin/", data["node"]) if it]
    return find(Workspace(Path(data["top"]), sorted(trees.names(copy)), ()), data["inside"], (), first)


def lend(found: Environments, target: Path, seen_as: Path) -> Access:
    """Link the environments into the copy at `target`, and say what the step needs in order to use them."""
    top, copy = Path(found.top), target.resolve()
    at = caches.CopyPaths(top, copy, seen_as)
    present = [it for it in found.toolchains if os.path.exists(it.anchor)]
    if any(cache.rule.by_time for it in present for cache in it.caches):
        caches.touch_sources(copy)
    access = Access(withheld=tuple(map(Path, found.own.installed)))
    for path in found.inside:
        source = top / path
        if not (os.path.isdir(source) and _is_free(copy / path)):
            continue
        if source.name == "node_modules":
            packages.link_packages(source, copy / path, top, copy)
            access |= Access(path=(seen_as / path / ".bin",) * (source.parent == top))
        else:
            (copy / path).symlink_to(source)
        access |= Access(mounts=(source,))
    for toolchain in present:
        access |= _lend(toolchain, at)
    if found.venv and os.path.isdir(found.venv):
        access |= Access({"VIRTUAL_ENV": found.venv, "UV_NO_SYNC": "1"})  # `uv run` would try to write to it

    def moved(folder: str) -> Path:
        is_copied = within(folder, [top]) and not within(folder, access.mounts)
        return seen_as / Path(folder).relative_to(top) if is_copied else Path(folder)

    imports = [moved(each) for each in access.env.get("PYTHONPATH", "").split(os.pathsep) if each]
    imports += [seen_as / root for root in found.own.roots]
    env = {"PYTHONPATH": os.pathsep.join(map(str, imports))} if imports else {}
    early: list[Path] = []
    later: list[Path] = []
    programs = {program for it in present for program in it.programs}
    for place, folder in enumerate(found.path):
        # Every profile has the system's folders, and its own go in front of those.
        side = later if later or folder in ("/usr/bin", "/bin") else early
        if not within(folder, [top, *SYSTEM, *access.mounts]):
            side.append(caches.only_these([it for it in programs if os.path.dirname(it) == folder], f"bin{place}", at))
        elif folder not in ("/usr/local/bin", "/opt/homebrew/bin"):
            side.append(moved(folder))
    return access | Access(env, tuple(early), later_path=tuple(later))


def _lend(toolchain: Toolchain, at: caches.CopyPaths) -> Access:
    top, copy = at.top, at.copy
    mounts, withheld = tuple(map(Path, toolchain.mounts)), tuple(map(Path, toolchain.withheld + toolchain.own_programs))
    access = Access(toolchain.env, mounts=mounts, withheld=withheld, offline_env=toolchain.offline)
    for path in toolchain.ignored:
        if os.path.isfile(top / path) and not os.path.islink(top / path) and _is_free(copy / path):
            shutil.copyfile(top / path, copy / path)
    for cache in toolchain.caches:
        if os.path.isdir(cache.source) and (not cache.place or _is_free(copy / cache.place)):
            access |= caches.lend(cache, at)
    if at.has_own_mounts and toolchain.caches and (commands := toolchain.caches[0].rule.by_path):
        access |= caches.under_users_path(toolchain.programs[0], commands, at)
    return access


def _is_free(path: Path) -> bool:
    """An earlier step may have removed the folder that it belongs in, or made a link of it."""
    return not os.path.lexists(path) and os.path.realpath(path.parent) == str(path.parent) and path.parent.is_dir()


def describe(found: Environments) -> Iterator[str]:
    """For the plan: what steps see of the user's machine besides the system's folders."""

    def short(path: str) -> str:
        home = str(Path.home())
        return os.path.relpath(path, found.top) if within(path, [found.top]) else path.replace(f"{home}/", "~/", 1)

    paths = {path for it in found.toolchains for path in (*it.mounts, *(cache.source for cache in it.caches))}
    paths |= {os.path.join(found.top, re.sub(".+/node_modules$", "**/node_modules", path)) for path in found.lent}
    outermost = [path for path in sorted(paths) if not within(path, [*SYSTEM, *(paths - {path})])]
    if outermost:
        yield f"shown read-only: {_braced(list(map(short, outermost)))}"
    if credentials := [short(each) for it in found.toolchains for each in it.credentials]:
        yield f"not shown, since it seems to hold a credential: {', '.join(dict.fromkeys(credentials))}"


def _braced(paths: Sequence[str]) -> str:
    """As a shell would write them: ~/.cargo/{bin,registry}."""
    folders: dict[str, list[str]] = {}
    for path in paths:
        folders.setdefault(os.path.dirname(path), []).append(os.path.basename(path))
    groups = (
        (folder, ["{" + ",".join(names) + "}"] if folder and names[1:] else names) for folder, names in folders.items()
    )
    return ", ".join(os.path.join(folder, name) for folder, names in groups for name in names)
