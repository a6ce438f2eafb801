"""What a project's manifests say, and where the project itself is installed on the user's machine.

A check must run the step's copy of the project. So installed copies are hidden, and Python is pointed at the copy.
"""

import fnmatch
import functools
import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from agentteam.core.model import Frozen
from agentteam.core.paths import within

_SITES = ("lib/python*/*-packages", "local/lib/python*/*-packages")
_SYSTEM_PACKAGES = ("/usr/lib/node_modules", "/usr/local/lib/node_modules", "/usr/share/nodejs", "/usr/share/gocode")
# For each kind of manifest, a pattern for the project's name.
_NAMES = {
    "package.json": r'^\s{0,4}"name": *"(.+?)"',
    "composer.json": r'^\s{0,4}"name": *"(.+?)"',
    "Cargo.toml": r'^name *= *"(.+)"',
    "go.mod": r"^module .*?([\w.-]+)(?:/v\d+)?$",
    "*.gemspec": r"\.name *= *[\"'](.+?)[\"']",
    "pom.xml": r"^(?: {1,4}|\t)<artifactId>(.+)</",
}


@dataclass(frozen=True)
class Workspace:
    top: Path  # the user's checkout
    copy: Path  # the frozen files
    files: Sequence[str]
    ignored: Sequence[str]  # what git ignores in the checkout; a folder ends in a slash
    environments: Sequence[str]  # its untracked virtual environments and `node_modules` folders
    worktrees: Sequence[Path] = ()


class OwnCode(Frozen):
    roots: tuple[str, ...] = ()  # the copy's folders that go on PYTHONPATH, which comes before all that is installed
    editable: tuple[str, ...] = ()  # further ones, which are needed only if the copy isn't at the checkout's path
    installed: tuple[str, ...] = ()  # installed copies, which are hidden in case a command drops PYTHONPATH
    venv: str | None = None  # an environment that a tool such as Poetry has made for the checkout


def lines(file: str | Path) -> list[str]:
    with suppress(OSError):
        if os.path.isfile(file):  # A repository's link may lead to a device.
            return os.fsdecode(Path(file).read_bytes()).splitlines()
    return []


def _names(workspace: Workspace) -> set[str]:
    """The names of the project's packages and programs, other than Python's."""
    found = set(re.findall(r"(?m)src/bin/([\w-]+)|([\w-]+)/main\.go$", "\n".join(workspace.files)))
    names = {name for pair in found for name in pair if name}
    for kind, pattern in _NAMES.items():
        for file in fnmatch.filter(workspace.files, f"*{kind}"):
            if not re.search(r"(^|/)(tests?|fixtures?|examples?|testdata|__\w+__)/", file):
                names.update(re.findall(pattern, "\n".join(lines(workspace.copy / file)), re.MULTILINE))
    return {name for name in names if re.fullmatch(r"@?\w[\w.-]*(/\w[\w.-]*)?", name)}


def installed_programs(workspace: Workspace, folders: Iterable[str], needed: Sequence[str]) -> list[str]:
    """Builds of this very project in these folders, which a check would run instead of the copy's code."""
    names = sorted(_names(workspace).difference(needed))
    found = (f"{folder}/{name}" for folder in folders for name in names)
    return [it for it in found if os.path.exists(it) and not within(os.path.realpath(it), workspace.top)]


def releases(workspace: Workspace, folders: Sequence[str]) -> Iterator[str]:
    """Search these folders for downloaded or vendored copies of the project, and for caches of its compiled code."""
    names = _names(workspace) | {name for name, _ in _projects(workspace)}
    name = "|".join(re.sub(r"[-_.]", "[-_.]", it) for it in sorted(names)) or "(?!)"
    pattern = re.compile(
        rf"/(node_modules|nodejs|_?vendor(ed)?|deps|repository/.+|cache/download/.+|gocode/.+)/({name})$"
        rf"|/({name})([-@]v?\d[^/]*(?<!-info)|-[0-9a-f]{{16}}|-npm-[^/]+|/v\d+@[^/]+)$|/node_modules/\.(cache|vite)[^/]*$",
        re.IGNORECASE,
    )
    for top in {it for it in (*folders, *_SYSTEM_PACKAGES) if not within(os.path.dirname(it), *folders)}:
        yield from _matching_paths(top, pattern)


@functools.cache  # A benchmark asks the same for each of its tasks.
def _matching_paths(top: str, pattern: re.Pattern[str]) -> list[str]:
    found = []
    for folder, inner, files in os.walk(top):
        names = [it for it in (*inner, *files) if pattern.search(f"{folder}/{it}")]
        inner[:] = [it for it in inner if it not in names and it != "__pycache__"]
        found += [f"{folder}/{it}" for it in names if not os.path.islink(f"{folder}/{it}")]
    return found


def own_code(workspace: Workspace, environments: Iterable[str], shown: Iterable[str], *, sealed: bool) -> OwnCode:
    """Find the project in the Python `environments` that a check uses, and in any others in the `shown` folders.

    In the others it counts only if it was installed from the checkout, because a tool may depend on a release of it.
    For a sealed copy every release counts.
    """
    used = _sites(environments, [""])
    folders = [os.path.dirname(it) if it.endswith("/lib") else it for it in shown]
    others = _sites(folders, ["", "*/", "versions/*/", "envs/*/", "installs/*/*/", "virtual/*/*/*/"])
    others = [site for site in others if sealed or not re.search(r"/\.[tn]ox/", str(site))]  # These reinstall it.
    projects = dict(_projects(workspace))
    roots, editable, installed, venvs = list[PurePosixPath](), list[PurePosixPath](), list[Path](), list[Path]()
    for site in dict.fromkeys([*used, *others]):
        venv, counts_all = site.parents[2], sealed or site in used
        # The folders that the project may be installed from, each with its place in the copy.
        places = dict.fromkeys([workspace.top, *(workspace.worktrees if counts_all else ())], PurePosixPath())
        for record in sorted(site.glob("*-info")):
            origin, is_editable = _origin(record)
            from_here = _in_copy(origin, places) if origin else None
            namesake = projects.get(_canonical(record.stem.partition("-")[0])) if counts_all else None
            if not (project := from_here or namesake):
                continue
            if origin and is_editable:
                places.setdefault(origin, project)
                continue
            files = _installed_files(record)
            if root := _root(files, workspace.files, project):
                roots.append(root)
            if root or from_here or not project.parts:  # Otherwise it is a fixture that only has the same name.
                installed += _to_hide(site, files)
        for folder in _editable(site):
            if folder.is_relative_to(venv) or not (root := _in_copy(folder, places)):
                continue
            if folder == workspace.top / root:
                editable.append(root)
            else:  # It is in another checkout, which the copy never stands in for.
                roots.append(root)
            if site not in used and not within(site, workspace.top):
                venvs.append(venv)
    newest = str(max(venvs, key=os.path.getmtime)) if venvs else None
    return OwnCode(roots=_unique(roots), editable=_unique(editable), installed=_unique(installed), venv=newest)


def _sites(folders: Iterable[str], depths: Sequence[str]) -> list[Path]:
    patterns = [depth + pattern for depth in depths for pattern in _SITES]
    searched = (Path(it) for it in dict.fromkeys(folders) if "/node_modules" not in it and os.access(it, os.X_OK))
    return list(dict.fromkeys(site.resolve() for it in searched for pattern in patterns for site in it.glob(pattern)))


def _unique(items: Iterable[object]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(str, items)))


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _projects(workspace: Workspace) -> Iterator[tuple[str, PurePosixPath]]:
    """The name and folder of each Python project. The one nearest to the top comes last."""
    manifests = [file for file in workspace.files if re.search(r"(^|/)(pyproject\.toml|setup\.(py|cfg))$", file)]
    for file in sorted(manifests, key=lambda file: -file.count("/")):
        text, name = "\n".join(lines(workspace.copy / file)), None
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
    """A distribution's modules, relative to site-packages. System packages have no RECORD file."""
    names = [line.partition(",")[0] for line in lines(record / "RECORD")]
    for top in [] if names else filter(str.isidentifier, lines(record / "top_level.txt")):
        found = (*record.parent.glob(f"{top}.*"), *record.parent.glob(f"{top}/**/*"))
        names += [str(file.relative_to(record.parent)) for file in found]
    return [PurePosixPath(name) for name in names if name.endswith((".py", ".so")) and name[0] not in "./"]


def _to_hide(site: Path, files: Sequence[PurePosixPath]) -> Iterator[Path]:
    """The uppermost package of each file. Above that, a namespace may be shared with other distributions."""
    packages = {file.parent for file in files if file.name == "__init__.py"}
    for file in files:
        yield site / next((above for above in reversed(file.parents[:-1]) if above in packages), file)
        if not file.parent.parts:  # A module outside any package has its bytecode among that of others.
            yield from site.glob(f"__pycache__/{file.stem}.*.pyc")


def _root(files: Sequence[PurePosixPath], paths: Sequence[str], project: PurePosixPath) -> PurePosixPath | None:
    """The folder of the project that holds the most of these files."""
    modules, found = {file.parts for file in files}, Counter[PurePosixPath]()
    for parts in (tuple(path.split("/")) for path in paths if within(path, str(project))):
        depths = range(len(project.parts), len(parts))
        found.update(PurePosixPath(*parts[:depth]) for depth in depths if parts[depth:] in modules)
    return max(found, key=lambda root: (found[root], -len(root.parts)), default=None)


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
