"""The project's installed packages, lent to a step read-only and pointed at the step's own copy."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from agentteam.model import Access, Frozen

_SYSTEM = (Path("/"), Path("/usr"))


class Environments(Frozen):
    """Paths on the user's machine. Where they don't exist, as on another machine, nothing is lent."""

    top: str
    inside: tuple[str, ...] = ()  # relative to `top`
    python: str | None = None  # the virtual environment that goes on PATH
    node: str | None = None


def find(top: Path, inside: Sequence[str]) -> Environments:
    """An active environment in the checkout is preferred, then one at its top, then an active one elsewhere."""
    venvs = [top / path for path in inside if os.path.basename(path) != "node_modules"]
    venvs.sort(key=lambda venv: (len(venv.parts), venv.name != ".venv"))
    if name := os.environ.get("VIRTUAL_ENV"):
        active = Path(name).absolute()
        if os.path.isfile(active / "pyvenv.cfg") and not top.is_relative_to(active.resolve()):
            at_top = sum(venv.parent == top for venv in venvs)
            venvs.insert(0 if active in venvs else at_top, active)
    wants_node = any(os.path.basename(path) == "node_modules" for path in inside)
    return Environments(
        top=str(top),
        inside=tuple(inside),
        python=str(venvs[0]) if venvs else None,
        node=shutil.which("node") if wants_node else None,
    )


def lend(found: Environments, target: Path, seen_as: Path) -> Access:
    """Link the environments into the copy at `target`, and say what the step needs in order to use them."""
    top, access = Path(found.top), Access()
    for path in found.inside:
        source, link = top / path, target.resolve() / path
        # An earlier step may have removed the folder that it belongs in, or made a link of it.
        if not os.path.isdir(source) or os.path.lexists(link) or not _is_real_folder(link.parent):
            continue
        if source.name == "node_modules":
            _link_packages(source, link)
            access |= Access(mounts=_both(source), path=(seen_as / path / ".bin",) * (source.parent == top))
        else:
            link.symlink_to(source)
            access |= Access(mounts=(*_both(source), *_installation(source / "bin/python")))
    if found.python and os.path.isdir(found.python):
        access |= _activate(Path(found.python), top, seen_as)
    if found.node and (mounts := _installation(Path(found.node))):
        access |= Access(mounts=mounts, path=(Path(found.node).resolve().parent,))
    return Access(access.env, access.path, tuple(dict.fromkeys(access.mounts)))


def _is_real_folder(path: Path) -> bool:
    return os.path.realpath(path) == str(path) and os.path.isdir(path)


def _both(path: Path) -> tuple[Path, Path]:
    return path.resolve(), path


def _link_packages(source: Path, target: Path) -> None:
    """Package by package: a workspace's own links then lead into the copy, and tools can write caches."""
    target.mkdir()
    for entry in source.iterdir():
        if entry.is_symlink():
            (target / entry.name).symlink_to(entry.readlink())
        elif entry.is_dir() and (entry.name == ".bin" or entry.name.startswith("@")):
            _link_packages(entry, target / entry.name)
        elif not entry.name.startswith((".cache", ".tmp", ".vite")):
            (target / entry.name).symlink_to(entry)


def _activate(venv: Path, top: Path, seen_as: Path) -> Access:
    env = {"VIRTUAL_ENV": str(venv), "UV_NO_SYNC": "1"}  # `uv run` would try to write to it
    # PYTHONPATH is searched before an editable install, which leads to the user's tree and not to the copy.
    if folders := dict.fromkeys(str(seen_as / folder) for folder in _editable(venv, top)):
        env["PYTHONPATH"] = os.pathsep.join(folders)
    return Access(env, (venv / "bin",), (*_both(venv), *_installation(venv / "bin/python")))


def _editable(venv: Path, top: Path) -> Iterator[Path]:
    """The folders of the checkout from which `venv` imports, relative to its top."""
    named: list[Path] = []
    for site in venv.glob("lib/*/site-packages"):
        for file in sorted(site.glob("*.pth")):
            named += [site / line for line in _lines(file) if line and not line.startswith(("#", "import "))]
        for file in sorted(site.glob("_*editable*.py")):  # import hooks, which name each package's own path
            for line in _lines(file):
                if line.startswith(("MAPPING", "F.map_module")):
                    named += [Path(path).parent for path in re.findall(r"'(/[^']+)'", line)]
    for folder in (Path(os.path.realpath(path)) for path in named):
        if folder.is_relative_to(top) and not folder.is_relative_to(venv.resolve()):
            yield folder.relative_to(top)


def _lines(file: Path) -> list[str]:
    with suppress(OSError):
        return os.fsdecode(file.read_bytes()).splitlines()
    return []


def _installation(program: Path) -> tuple[Path, ...]:
    """The `bin` and `lib` of an interpreter outside the system's folders, under each name that leads to it."""
    if not os.path.isfile(program):
        return ()
    names = [program.resolve()]
    while program.is_symlink():
        program = Path(os.path.normpath(program.parent / program.readlink()))
        names.append(program)
    prefixes = [name.parent.parent for name in names if name.parent.name == "bin"]
    folders = [prefix / part for prefix in prefixes if prefix.resolve() not in _SYSTEM for part in ("bin", "lib")]
    return tuple(folder for folder in folders if folder.is_dir())
