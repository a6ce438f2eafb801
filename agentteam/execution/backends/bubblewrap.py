"""Bubblewrap: the step gets its own files, processes and network, by Linux namespaces."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from agentteam.core import paths
from agentteam.core.model import StepDirs
from agentteam.execution.backends import Attach, Job, Sandbox, Unavailable, Wrapped
from agentteam.inputs.installation import python

NATIVE = sys.platform == "linux"
INSIDE = StepDirs(Path("/agent/work"), Path("/agent/home"))
STDIN = "/agent/stdin"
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

    def wrap(self, job: Job, attach: Attach) -> Wrapped:
        argv = [self.program, "--unshare-all", "--die-with-parent", "--as-pid-1", "--cap-drop", "ALL"]
        if job.endpoints is None:
            argv.append("--share-net")
        if not job.tty:
            argv.append("--new-session")
        argv += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
        if os.geteuid() == 0:  # root owns the kernel's settings, and needs no capability to change them
            argv += ["--remount-ro", "/proc"]
        # The folders that lead to a mount under /tmp would be writable, and a write there would seem to work.
        shown = (*job.view.paths, *(link for link, _ in job.view.links), *(str(it.target) for it in job.view.binds))
        ways = sorted({match[1] for path in shown if (match := re.match(r"(/tmp/[^/]+)/", path))})
        argv += [word for way in ways for word in ("--tmpfs", way)]
        for path in job.view.paths:
            argv += ["--ro-bind-try", path, path]
        for link, target in job.view.links:
            argv += ["--symlink", target, link]
        for bind in job.view.binds:
            argv += ["--bind" if bind.writable else "--ro-bind-try", str(bind.source), str(bind.target)]
        argv += [word for way in ways for word in ("--remount-ro", way)]
        argv += ["--bind", str(job.dirs.work.absolute()), str(INSIDE.work)]
        argv += ["--bind", str(job.dirs.home.absolute()), str(INSIDE.home)]
        argv += ["--file", str(attach(job.stdin)), STDIN, "--remount-ro", "/", "--chdir", str(INSIDE.work)]
        # Variables go through the environment, because every user of the machine can read arguments.
        return Wrapped((*argv, "/bin/sh", "-c", _init(job), "sh", *job.argv), {"TMPDIR": "/tmp", **job.env})


def _init(job: Job) -> str:
    """The script that is PID 1, so that the kernel ends every other process with it.

    It waits for the launcher's answer: had agentteam died before bubblewrap asked to die with it, the step
    would run on for good.
    """
    steps = ["echo >&0", "read -r _", f"ulimit -S -n {job.open_files}", f'(exec "$@") <{STDIN}']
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
