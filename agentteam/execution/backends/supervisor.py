"""Back ends without namespaces run each step under `sandbox/supervisor.py`, which ends all of it."""

import marshal
from typing import Any

from agentteam.core import paths
from agentteam.execution.backends.base import Attach, Job, Wrapped
from agentteam.inputs.interpreter import python

STDIN_FILE = ".agentteam-stdin"
# No path in the arguments, so that `pkill -f agentteam` leaves the supervisor alive to clear up.
_START = "import os, sys; sys.path.append(os.environ['FOLDER']); import supervisor; supervisor.main(int(sys.argv[1]))"
# Git stops at a system configuration that it can see and can't read.
NO_SYSTEM_GIT_SETTINGS = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}


def wrap(job: Job, attach: Attach, **more: Any) -> Wrapped:
    # Under Seatbelt even `fstat` can fail on a file outside the step's folders, and then Node aborts.
    stdin = job.dirs.home.resolve() / STDIN_FILE
    stdin.write_bytes(job.stdin)
    temporary = job.temporary
    plan = {
        "argv": job.argv,
        "env": {"TMPDIR": temporary, "TMPPREFIX": f"{temporary}/zsh", **job.env},  # zsh ignores TMPDIR
        "stdin": str(stdin),
        "work": str(job.dirs.work.resolve()),
        "temporary": temporary,
        "open_files": job.open_files,
        **more,
    }
    argv = (str(python()), "-I", "-S", "-X", "utf8", "-c", _START, str(attach(marshal.dumps(plan))))
    return Wrapped(argv, {"FOLDER": str(paths.shipped("sandbox"))})
