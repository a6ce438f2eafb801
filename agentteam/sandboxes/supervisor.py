"""Back ends without namespaces run each step under `sandbox/supervisor.py`, which ends all of it."""

import marshal
import os
from typing import Any

from agentteam import paths
from agentteam.sandboxes.backend import Attach, Job, Wrapped
from agentteam.sandboxes.interpreter import python

# No path in the arguments, so that `pkill -f agentteam` leaves the supervisor alive to clear up.
_START = "import os, sys; sys.path.append(os.environ['FOLDER']); import supervisor; supervisor.main(int(sys.argv[1]))"


def temporary_folder() -> str:
    """Named here, made and removed by the supervisor. Short, since a Unix socket's path has about 100 bytes."""
    return os.path.join(os.path.realpath("/tmp"), f"step-{os.urandom(8).hex()}")


def wrap(job: Job, attach: Attach, temporary: str, **more: Any) -> Wrapped:
    plan = {
        "argv": job.argv,
        "env": {"TMPDIR": temporary, **job.env},
        "stdin": attach(job.stdin),
        "work": str(job.dirs.work.resolve()),
        "temporary": temporary,
        "open_files": job.open_files,
        **more,
    }
    argv = (str(python()), "-I", "-S", "-X", "utf8", "-c", _START, str(attach(marshal.dumps(plan))))
    return Wrapped(argv, {"FOLDER": str(paths.shipped("sandbox"))})
