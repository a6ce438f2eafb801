"""Bubblewrap: the step gets its own files, processes and network, by Linux namespaces."""

import functools
import os
import re
import shlex
import shutil
import stat
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from agentteam.core import paths
from agentteam.core.model import OwnPaths, StepDirs
from agentteam.execution import view
from agentteam.execution.backends import Attach, Job, Sandbox, Unavailable, Wrapped
from agentteam.inputs.installation import python

NATIVE = sys.platform == "linux"
INSIDE = StepDirs(Path("/agent/work"), Path("/agent/home"))
STDIN = "/agent/stdin"
# Copying a small file into the sandbox takes less time than mounting it.
_COPIED = ("/etc/group", "/etc/hosts", "/etc/ld.so.cache", "/etc/mime.types", "/etc/passwd", "/etc/ssl/openssl.cnf")
_BARE = ("--unshare-all", "--ro-bind", "/", "/")
_HAS_OVERLAYS: dict[tuple[str, int], bool] = {}  # by program and file system
REMEDY = (
    "Allow bubblewrap to create user namespaces: on Ubuntu with an AppArmor profile for bwrap, "
    "in a container with a seccomp profile that permits them."
)


@dataclass(frozen=True)
class Bubblewrap(Sandbox):
    name = "bubblewrap"
    namespaces = True
    program: str = "bwrap"

    def sandbox_dirs(self, dirs: StepDirs) -> StepDirs:
        return INSIDE

    def has_overlays(self, folder: Path) -> bool:
        key = (self.program, folder.stat().st_dev)
        if key not in _HAS_OVERLAYS:
            _HAS_OVERLAYS[key] = _try_overlay(self.program, folder)
        return _HAS_OVERLAYS[key]

    def wrap(self, job: Job, attach: Attach) -> Wrapped:
        argv = [self.program, "--unshare-all", "--die-with-parent", "--as-pid-1", "--cap-drop", "ALL"]
        if job.endpoints is None:
            argv.append("--share-net")
        if not job.tty:
            argv.append("--new-session")
        argv += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
        if os.geteuid() == 0:  # root owns the kernel's settings, and needs no capability to change them
            argv += ["--remount-ro", "/proc"]
        mounts = {path: _mount(job, path) for path in job.view.paths}
        copied = (path for path in _COPIED if path in mounts and os.access(path, os.R_OK))
        mounts |= {path: ["--file", str(attach(path)), path] for path in copied}
        mounts |= {link: ["--symlink", target, link] for link, target in job.view.links}
        outer, last = self._at_own_paths(job, job.view.own, mounts) if job.view.own else ([], [])
        # The folders that lead to a mount under /tmp would be writable, and a write there would seem to work.
        ways = sorted({match[1] for path in mounts if (match := re.match(r"(/tmp/[^/]+)/", path))} - mounts.keys())
        argv += [word for way in ways for word in ("--tmpfs", way)]
        argv += [word for path in sorted(mounts) for word in mounts[path]]  # A folder sorts before what is in it.
        argv += [word for way in ways for word in ("--remount-ro", way)]
        argv += ["--bind", str(job.dirs.work.absolute()), str(INSIDE.work), *last]
        argv += ["--bind", str(job.dirs.home.absolute()), str(INSIDE.home)]
        argv += ["--file", str(attach(job.stdin)), STDIN, "--remount-ro", "/", "--chdir", str(INSIDE.work)]
        # Variables go through the environment, because every user of the machine can read arguments.
        return Wrapped((*outer, *argv, "/bin/sh", "-c", _init(job), "sh", *job.argv), {"TMPDIR": "/tmp", **job.env})

    def _at_own_paths(self, job: Job, own: OwnPaths, mounts: dict[str, list[str]]) -> tuple[list[str], list[str]]:
        """Add the step's home and copy to `mounts`. Returns the words that go before bubblewrap's, and after them."""
        home, copy = os.path.realpath(own.home), view.clear_way(job.dirs.work.resolve(), own.entry)
        copy.mkdir(exist_ok=True)
        inside = {path: os.path.relpath(path, own.top) for path in mounts if paths.within(path, own.top)}
        others = [path for path in job.view.paths if path not in inside]
        if not (own.in_work or paths.within(inbox := os.path.join(os.path.dirname(own.top), "inbox"), *others)):
            mounts.setdefault(inbox, ["--symlink", f"{INSIDE.work}/inbox", inbox])
        mounts[own.top] = ["--bind", str(copy), own.top]
        # Bubblewrap makes the mount points in the step's own folders, and would follow a link there.
        for path in mounts:
            if path in inside:
                view.clear_way(copy, inside[path])
            elif paths.within(path, home):
                view.clear_way(job.dirs.home, os.path.relpath(path, home))
        mounts[home] = ["--bind", str(job.dirs.home.absolute()), home]
        if not (own.in_work and inside):
            return [], []
        # A layer can be mounted only once. To appear at both of the copy's paths, it is mounted in an outer sandbox.
        nests = _nests(self.program)
        at = copy if nests else INSIDE.work / own.entry
        words = [word for path, name in inside.items() for word in (*mounts.pop(path)[:-1], f"{at}/{name}")]
        if nests:
            return [self.program, "--die-with-parent", "--dev-bind", "/", "/", *words], []
        if not paths.within(own.top, *others):
            mounts[own.top] = ["--symlink", str(at), own.top]
        return [], words


def _mount(job: Job, path: str) -> list[str]:
    """The options that show a path, either read-only or under a writable layer."""
    if not (job.view.own and path in job.view.layers):
        return ["--ro-bind-try", path, path]
    layer = view.layer(job.dirs, path)
    work, on_disk = layer.with_suffix(".work"), path in job.view.own.on_disk
    if not (on_disk and work.exists()):  # Otherwise the layer is the step's by now.
        for hidden in job.view.layers[path]:
            _hide(layer / os.path.relpath(hidden, path))
    if on_disk:
        for folder in (layer, work):
            folder.mkdir(parents=True, exist_ok=True)
        return ["--overlay-src", path, "--overlay", str(layer), str(work), path]
    above = ["--overlay-src", str(layer)] if layer.exists() else []
    return ["--overlay-src", path, *above, "--tmp-overlay", path]


def _hide(path: Path) -> None:
    """Make a whiteout, which is how a layer marks a file as deleted."""
    with suppress(FileExistsError, NotADirectoryError):  # It lies in a folder that is already hidden.
        path.parent.mkdir(parents=True, exist_ok=True)
        os.mknod(path, stat.S_IFCHR, 0)


def _try_overlay(program: str, folder: Path) -> bool:
    """Overlays need bubblewrap 0.11, Linux 5.11, and a file system that can hold a writable layer."""
    with suppress(OSError), TemporaryDirectory(dir=folder.absolute()) as scratch:
        lower, upper, work = (f"{scratch}/{name}" for name in ("lower", "upper", "work"))
        for name in (lower, work):
            os.mkdir(name)
        Path(lower, "hidden").touch()
        _hide(Path(upper, "hidden"))
        overlay = ["--overlay-src", lower, "--overlay", upper, work, lower, "--chdir", lower]
        return _works(program, *_BARE, *overlay, "/bin/sh", "-c", "test ! -e hidden && : > new")
    return False


@functools.cache
def _nests(program: str) -> bool:
    """Ubuntu's AppArmor profile for bubblewrap lets no sandbox start inside another."""
    return _works(program, "--dev-bind", "/", "/", program, *_BARE, "--proc", "/proc", "/bin/sh", "-c", ":")


def _works(*argv: str) -> bool:
    return subprocess.run(argv, env={}, input=b"", capture_output=True).returncode == 0


def _init(job: Job) -> str:
    """The script that is PID 1, so that the kernel ends every other process with it.

    It writes to the launcher before it starts the command. That tells the launcher its id, and it fails if agentteam
    died before `--die-with-parent` took effect, in which case the step would never be ended.
    """
    steps = ["echo >&0", f"ulimit -S -n {job.open_files}", f'(exec "$@") <{STDIN}']
    if job.endpoints:
        listen = [str(python()), "-I", "-S", str(paths.shipped("sandbox") / "listen.py")]
        steps.insert(0, shlex.join(listen + [f"{address}:{port}" for address, port in job.endpoints]))
    return " && ".join(steps) + "; exit $?"


def find() -> Bubblewrap:
    if not NATIVE:
        raise Unavailable("it needs Linux", "Leave --sandbox out.")
    if program := shutil.which("bwrap"):
        return Bubblewrap(program=str(Path(program).absolute()))
    raise Unavailable("it is not installed", "Install the package 'bubblewrap'.")
