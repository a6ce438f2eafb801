"""A copy's `node_modules`, in which the project's own packages are the copy's."""

import os
from pathlib import Path

from agentteam.inputs import installation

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
