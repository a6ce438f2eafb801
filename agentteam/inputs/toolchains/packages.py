"""Making Python import the step's copy of the project, however the project is installed."""

import json
import os
import re
import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from agentteam.core.model import Frozen
from agentteam.inputs import installation
from agentteam.inputs.toolchains.finding import Workspace, lines

# MERGED: A copy's `node_modules`, in which the project's own packages are the copy's.


_DEPENDENCIES = ("dependencies", "devDependencies", "optionalDependencies")


def link_packages(source: Path, target: Path, top: Path, copy: Path) -> None:
    """Package by package: a workspace's own links then lead into the copy, and tools can write caches."""
    _link(source, target, top, copy)
    listed = installation.manifest(source.parent)
    groups = (group for kind in _DEPENDENCIES if isinstance(group := listed.get(kind), dict))
    for name, origin in (each for group in groups for each in group.items()):
        # pnpm, Yarn and `npm --install-links` install a copy of such a folder, which no edit would reach.
        folder = Path(os.path.normpath(target.parent / str(origin).removeprefix("file:")))
        link = Path(os.path.normpath(target / name))
        is_own = str(origin).startswith("file:") and folder.is_relative_to(copy) and folder.is_dir()
        if is_own and link.parent.resolve().is_relative_to(target) and link.is_symlink():
            link.unlink()
            link.symlink_to(os.path.relpath(folder, link.parent))


def _link(source: Path, target: Path, top: Path, copy: Path) -> None:
    target.mkdir()
    for entry in source.iterdir():
        if entry.is_symlink():
            end = entry.readlink()
            inside = end.is_relative_to(top)
            (target / entry.name).symlink_to(os.path.relpath(copy / end.relative_to(top), target) if inside else end)
        elif entry.is_dir() and (entry.name == ".bin" or entry.name.startswith("@")):
            _link(entry, target / entry.name, top, copy)
        elif not entry.name.startswith((".cache", ".tmp", ".vite")):
            (target / entry.name).symlink_to(entry)


# MERGED: Making Python import the step's copy of the project, however the project is installed.


_SITES = ("lib/python*/*-packages", "local/lib/python*/*-packages", "envs/*/lib/python*/site-packages")


class OwnCode(Frozen):
    roots: tuple[str, ...] = ()  # the copy's folders to import from; PYTHONPATH comes before all that is installed
    modules: tuple[str, ...] = ()  # the project's top-level ones
    installed: tuple[str, ...] = ()  # its other copies, which are withheld in case a command drops PYTHONPATH


def own_code(workspace: Workspace, worktrees: Sequence[Path], prefixes: Iterable[str]) -> OwnCode:
    """`worktrees` are the repository's checkouts, any of which the project may have been installed from."""
    sites = dict.fromkeys(site.resolve() for it in prefixes for pattern in _SITES for site in Path(it).glob(pattern))
    projects = dict(_projects(workspace))
    places = dict.fromkeys(worktrees, PurePosixPath())  # folders on this machine, and what each is in the copy
    roots: list[PurePosixPath] = []
    modules: list[str] = []
    installed: list[Path] = []
    for site in sites:
        for record in sorted(site.glob("*-info")):
            origin, editable = _origin(record)
            from_here = _in_copy(origin, places) if origin else None
            project = from_here or projects.get(_canonical(record.stem.partition("-")[0]))
            if project is None:
                continue
            if origin and editable:
                places.setdefault(origin, project)
                continue
            files = _installed_files(record)
            root = _root(files, workspace.files, project)
            if root or from_here or not project.parts:  # else it is a fixture that only has the same name
                roots += filter(None, [root])
                installed += [site / package for package in _packages(files)]
                modules += [file.parts[0].partition(".")[0] for file in files]
        for folder in _editable(site):
            if not folder.is_relative_to(site.parents[2]) and (root := _in_copy(folder, places)):
                roots.append(root)
                modules += _modules(root, workspace.files)
    return OwnCode(roots=_unique(roots), modules=_unique(modules), installed=_unique(installed))


def _unique(items: Iterable[object]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(str, items)))


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _projects(workspace: Workspace) -> Iterator[tuple[str, PurePosixPath]]:
    """The name and folder of each Python project, the uppermost last."""
    manifests = [file for file in workspace.files if re.search(r"(^|/)(pyproject\.toml|setup\.(py|cfg))$", file)]
    for file in sorted(manifests, key=lambda file: -file.count("/")):
        text, name = "\n".join(lines(workspace.top / file)), None
        if file.endswith(".toml"):
            with suppress(ValueError, LookupError, TypeError):
                data = tomllib.loads(text)
                name = (data.get("project") or data["tool"]["poetry"])["name"]
        elif match := re.search(r"(?m)^name *= *([\w.-]+)|\bname *= *[\"']([\w.-]+)[\"']", text):
            name = match[1] or match[2]
        if isinstance(name, str):
            yield _canonical(name), PurePosixPath(file).parent


def _origin(record: Path) -> tuple[Path | None, bool]:
    """The folder that a distribution was installed from, and whether as an editable one (PEP 610)."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        noted = json.loads((record / "direct_url.json").read_bytes())
        return Path(unquote(urlsplit(noted["url"]).path)).resolve(), bool(noted["dir_info"].get("editable"))
    return None, False


def _in_copy(folder: Path, places: dict[Path, PurePosixPath]) -> PurePosixPath | None:
    nearest = next((above for above in (folder, *folder.parents) if above in places), None)
    return places[nearest] / folder.relative_to(nearest) if nearest else None


def _installed_files(record: Path) -> list[PurePosixPath]:
    """Its modules, from the top of site-packages. System packages have no RECORD."""
    names = [line.partition(",")[0] for line in lines(record / "RECORD")]
    for top in [] if names else filter(str.isidentifier, lines(record / "top_level.txt")):
        found = (*record.parent.glob(f"{top}.*"), *record.parent.glob(f"{top}/**/*"))
        names += [str(file.relative_to(record.parent)) for file in found]
    return [PurePosixPath(name) for name in names if name.endswith((".py", ".so")) and name[0] not in "./"]


def _packages(files: Sequence[PurePosixPath]) -> Iterator[PurePosixPath]:
    """The uppermost package of each file. Above that, a namespace may be shared with other distributions."""
    packages = {file.parent for file in files if file.name == "__init__.py"}
    for file in files:
        yield next((above for above in reversed(file.parents[:-1]) if above in packages), file)


def _root(files: Sequence[PurePosixPath], paths: Sequence[str], project: PurePosixPath) -> PurePosixPath | None:
    """The folder of the project that holds the most of these files."""
    by_name = defaultdict(list)
    for file in files:
        by_name[file.name].append(f"/{file}")
    found = Counter(
        PurePosixPath(f"./{path}".removesuffix(ending))
        for path in paths
        for ending in by_name.get(os.path.basename(path), ())
        if f"/{path}".endswith(ending)
    )
    inside = [root for root in found if root.is_relative_to(project)]
    return max(inside, key=lambda root: (found[root], -len(root.parts)), default=None)


def _editable(site: Path) -> Iterator[Path]:
    """The folders that editable installs import from."""
    named: list[Path] = []
    for file in sorted(site.glob("*.pth")):
        named += [site / line for line in lines(file) if line and not line.startswith(("#", "import "))]
    for file in sorted(site.glob("_*editable*.py")):  # import hooks, which name each module's own path
        for line in lines(file):
            if line.startswith(("MAPPING", "F.map_module", "install(")):
                for module, path in re.findall(r"'([\w.]+)'[:,] '(/[^']+)'", line):
                    named += Path(path.removesuffix("/__init__.py")).parents[module.count(".") :][:1]
    return (Path(os.path.realpath(path)) for path in named)


def _modules(root: PurePosixPath, paths: Sequence[str]) -> list[str]:
    start = "".join(f"{part}/" for part in root.parts)
    found = (re.fullmatch(r"(\w+)(/__init__)?\.py", path[len(start) :]) for path in paths if path.startswith(start))
    return [match[1] for match in found if match]
