"""Finds an installed program, and the few folders that a sandbox must mount for it to start."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentteam.core import paths
from agentteam.core.model import Access


@functools.cache
def python() -> Path:
    """The interpreter behind any virtual environment. It has the standard library only."""
    return Path(getattr(sys, "_base_executable", sys.executable)).resolve()


@functools.cache
def python_access() -> Access:
    """The mounts that our own Python needs. The whole prefix isn't one, as it can be `~/.local` or the home folder."""
    libraries = {Path(sys.base_prefix, "lib"), Path(sysconfig.get_path("stdlib")).parent}
    framework = [Path(sys.base_prefix)] if sysconfig.get_config_var("PYTHONFRAMEWORK") else []
    return Access(mounts=(python(), *sorted(libraries), *framework, paths.shipped("sandbox")))


_SYSTEM = ("/bin", "/usr/bin", "/usr/local/bin")  # on PATH in every sandbox, with their libraries


class Missing(Exception):
    """A script's interpreter isn't installed. The argument is its name."""


@dataclass(frozen=True)
class Program:
    argv: tuple[str, ...]  # an interpreter first, if it is a script
    file: Path
    access: Access


def which(name: str, search_path: str, folder: Path | None = None) -> Path | None:
    """Like a shell's lookup in `folder`, but sees through the shims of version managers, which need the user's home."""
    found = shutil.which(name, path=search_path)
    if not found:
        return None
    path = Path(found).absolute()
    if path.parent.name == "shims" or path.resolve().name == "volta-shim":
        return _ask_manager(path, search_path, folder) or which(name, _without(path.parent, search_path), folder)
    return path


def program(path: Path, search_path: str) -> Program:
    """Describe how to start the program. Raises Missing if it is a script whose interpreter isn't installed."""
    file = _unwrapped(path.resolve())
    words = _shebang(file)
    if not words:
        if (path.parent.parent / "pyvenv.cfg").is_file():
            return _virtual_environment(path, file)
        # A binary keeps the name it was found under, which can decide what it does, as with `sh`.
        name = path if path.resolve() == file else file
        return Program((str(name),), file, Access(mounts=(name, *_libraries(file))))
    found = which(words[0], search_path)
    if not found or found.resolve() == file:
        raise Missing(words[0])
    interpreter = program(found, search_path)
    # Scripts often start their interpreter again by name, so one outside the usual folders goes on PATH.
    path_entry = () if str(found.parent) in _SYSTEM else (found.parent,)
    own = Access(path=path_entry, mounts=script_files(file)) | _user_site(file)
    return Program((*interpreter.argv, *words[1:], str(file)), file, own | interpreter.access)


def script_files(file: Path) -> tuple[Path, ...]:
    """The files that a script needs: itself or, if npm installed it, its package and that package's dependencies."""
    package = package_of(file)
    return _with_dependencies(package) if package else (file,)


def package_of(file: Path) -> Path | None:
    """The npm package that a file belongs to."""
    for folder in file.parents:
        above = folder.parent.parent if folder.parent.name.startswith("@") else folder.parent
        if above.name == "node_modules" and (folder / "package.json").is_file():
            return folder
    return None


def manifest(package: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((package / "package.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def dependencies(package: Path) -> list[Path]:
    """Where Node finds each installed dependency of a package."""
    listed = manifest(package)
    names = [
        name for kind in ("dependencies", "optionalDependencies", "peerDependencies") for name in listed.get(kind) or {}
    ]
    places = [folder / "node_modules" for folder in (package, *package.parents)]
    found = (next((place / name for place in places if (place / name).is_dir()), None) for name in names)
    return [folder for folder in found if folder]


@functools.cache
def _with_dependencies(package: Path) -> tuple[Path, ...]:
    folders = {package: None}
    waiting = [package]
    while waiting:
        for folder in dependencies(waiting.pop()):
            real = folder.resolve()  # pnpm links them, and Node needs both ends of the link
            if real not in folders:
                waiting.append(real)
            folders |= {folder: None, real: None}
    return tuple(folder for folder in folders if not any(parent in folders for parent in folder.parents))


def _head(file: Path) -> str:
    try:
        with file.open("rb") as opened:
            return opened.read(4096).decode(errors="replace")
    except OSError:
        return ""


def _shebang(file: Path) -> list[str]:
    head = _head(file)
    if not head.startswith("#!"):
        return []
    # pip starts a script this way when the path of its interpreter is long or has a space.
    if relay := re.match(r"#!/bin/sh\n'''exec' [\"']?(/.+?)[\"']? \"\$0\"", head):
        return [relay[1]]
    words = head[2:].partition("\n")[0].split()
    if len(words) > 1 and Path(words[0]).name == "env" and not re.search(r"=|^-[^S]", words[1]):
        return words[2:] if words[1] == "-S" else words[1:]
    return words


def _unwrapped(file: Path) -> Path:
    """The real script behind the few lines of shell that pnpm and some installers put in front of it."""
    head = _head(file)
    wrapped = re.search(r'^\s*exec .*"([^"]*/node_modules/[^"]+)" +"\$@"', head, re.MULTILINE)
    if wrapped and re.match(r"#!.*sh\n", head):
        target = Path(wrapped[1].replace("$basedir", str(file.parent)))
        if target.is_file():
            return target.resolve()
    return file


@functools.cache
def _libraries(binary: Path) -> tuple[Path, ...]:
    """The library folders of a binary in `PREFIX/bin`. The prefix itself is left out, as it may hold private data."""
    if str(binary.parent) in _SYSTEM:
        return ()
    if "Cellar" in binary.parts:  # Homebrew links its packages to one another
        brew = Path(*binary.parts[: binary.parts.index("Cellar")])
        return tuple(brew / name for name in ("Cellar", "opt", "lib") if (brew / name).is_dir())
    libraries = binary.parent.parent / "lib"
    if binary.parent.name != "bin" or not os.access(libraries, os.R_OK) or not libraries.is_dir():
        return ()
    with os.scandir(libraries) as entries:
        runtime = any(re.search(r"\.so\b|\.dylib$|^(python|pypy|ruby|perl)", entry.name) for entry in entries)
    return (libraries,) if runtime else ()


def _virtual_environment(path: Path, binary: Path) -> Program:
    """The parts of a virtual environment. Its folder is left out, as it may be the root of a project."""
    root = path.parent.parent
    mounts = [*(root / name for name in ("pyvenv.cfg", "bin", "lib", "lib64")), path, *_libraries(binary)]
    if home := re.search(r"^home *= *(.+)$", _head(root / "pyvenv.cfg"), re.MULTILINE):
        mounts += _libraries(Path(home[1].strip(), "python"))
    shown = tuple(dict.fromkeys(mount for mount in mounts if mount.exists()))
    return Program((str(path),), binary, Access(path=(path.parent,), mounts=shown))


def _user_site(script: Path) -> Access:
    """The packages of a script from `pip install --user`, which Python would find only through the user's HOME."""
    base = script.parent.parent
    sites = tuple(base.glob("lib/python*/site-packages")) if base.name == ".local" else ()
    return Access(env={"PYTHONUSERBASE": str(base)}, mounts=sites) if sites else Access()


def _without(folder: Path, search_path: str) -> str:
    return os.pathsep.join(part for part in search_path.split(os.pathsep) if Path(part).absolute() != folder)


@functools.cache
def _ask_manager(shim: Path, search_path: str, folder: Path | None) -> Path | None:
    """Ask a version manager where the real program is. pyenv, nodenv, rbenv, asdf, mise and volta all have `which`."""
    root = shim.parent.parent
    manager = shutil.which(root.name.lstrip("."), path=f"{root / 'bin'}{os.pathsep}{search_path}")
    if not manager:
        return None
    try:
        asked = [manager, "which", shim.name]
        answer = subprocess.run(asked, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return None
    real = Path(answer.stdout.strip())
    return real if real.is_absolute() and real.is_file() and real != shim else None
