"""Running a step under `sandbox/supervisor.py`, which ends all its processes where no namespace does.

That serves Seatbelt and the two back ends here: no sandbox at all, and Landlock with seccomp, for a Linux machine on
which bubblewrap is missing or can't start.
"""

import ctypes
import marshal
import os
import sys
from dataclasses import dataclass, replace
from typing import Any

from agentteam import inputs
from agentteam.core import paths
from agentteam.execution.backends import Attach, Job, Sandbox, Unavailable, Wrapped
from agentteam.inputs.installation import python

STDIN_FILE = ".agentteam-stdin"
# The arguments hold no path, so that `pkill -f agentteam` leaves the supervisor alive to clear up.
_START = "import os, sys; sys.path.append(os.environ['FOLDER']); import supervisor; supervisor.main(int(sys.argv[1]))"
# Git stops at a system configuration that it can see and can't read.
NO_SYSTEM_GIT_SETTINGS = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}


def wrap(job: Job, attach: Attach, **more: Any) -> Wrapped:
    """The command that starts the supervisor, which reads the job and `more` from an attached file."""
    # Under Seatbelt even `fstat` can fail on a file outside the step's folders, and then Node aborts.
    stdin = job.dirs.home.resolve() / STDIN_FILE
    inputs.remove(stdin)  # An install command may have left a link here.
    stdin.write_bytes(job.stdin)
    temporary = job.temporary
    plan = {
        "argv": job.argv,
        "env": {"TMPDIR": temporary, "TMPPREFIX": f"{temporary}/zsh", **job.env},  # zsh ignores TMPDIR
        "stdin": str(stdin),
        "work": str(job.dirs.work.resolve()),
        "home": str(stdin.parent),  # Its processes are known by this. The variable HOME may be the user's own.
        "temporary": temporary,
        "open_files": job.open_files,
        **more,
    }
    argv = (str(python()), "-I", "-S", "-X", "utf8", "-c", _START, str(attach(marshal.dumps(plan))))
    return Wrapped(argv, {"FOLDER": str(paths.shipped("sandbox"))})


@dataclass(frozen=True)
class Unconfined(Sandbox):
    name = "none"
    confines = False

    def wrap(self, job: Job, attach: Attach) -> Wrapped:
        return wrap(job, attach)


def unconfined() -> Unconfined:
    return Unconfined(lacks=("There is no sandbox: an agent can read and change all your files, and reach any host.",))


NATIVE = sys.platform == "linux"
REMEDY = "Landlock needs Linux 5.13 or later with 'landlock' in the boot option lsm=, and ptrace_scope below 2."
LACKS = (
    "Under Landlock an agent can see the names, sizes and times of files outside its folder, "
    "and the command lines of other processes.",
    "Under Landlock programs can't use /tmp (only $TMPDIR), /dev/shm or new terminals.",
)


@dataclass(frozen=True)
class Landlock(Sandbox):
    name = "landlock"
    abi: int = 1

    def wrap(self, job: Job, attach: Attach) -> Wrapped:
        own = self.sandbox_dirs(job.dirs)
        rules = {
            "abi": self.abi,
            "readable": list(job.view.paths),
            "listable": list(job.view.listed),
            "writable": [str(own.work), str(own.home), job.temporary],
            "endpoints": None if job.endpoints is None else list(job.endpoints),
        }
        env = {**NO_SYSTEM_GIT_SETTINGS, **job.env}
        return wrap(replace(job, env=env), attach, landlock=rules)


def abi() -> int:
    """The kernel's version of Landlock; negative if it has none."""
    return int(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (444, 0, 0, 1))))


def find() -> Landlock:
    if not NATIVE or os.uname().machine not in ("x86_64", "aarch64") or sys.maxsize < 2**32:
        raise Unavailable("it needs 64-bit Linux on x86 or ARM", "Use another back end.")
    if (version := abi()) < 1:
        raise Unavailable("this kernel doesn't offer it", REMEDY)
    lacks = list(LACKS)
    if version < 2:
        lacks.append("Before Linux 5.19 Landlock lets no file be renamed into another folder, only copied.")
    if version < 6:
        lacks.append("Before Linux 6.12 an agent that sets out to can send signals to your other programs.")
    return Landlock(tuple(lacks), version)
