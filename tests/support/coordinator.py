"""A process that launches one step, for tests that kill it or run it as another user.

Usage: coordinator.py PICKLED_ORDER. It prints its process id, the step's output, and how the step ended.
"""

import asyncio
import os
import pickle
import signal
import sys
from pathlib import Path

from agentteam.execution import view
from agentteam.execution.launcher import launch
from agentteam.inputs.installation import python_access


async def coordinate(sandbox, dirs, command, timeout=60, die_after=None):
    def show(stream, line):
        (sys.stdout if stream == "stdout" else sys.stderr).buffer.write(line)
        sys.stdout.flush()
        return False

    profile = view.load("default")
    if die_after is not None:
        asyncio.get_running_loop().call_later(die_after, os.kill, os.getpid(), signal.SIGKILL)
    ended = await launch(
        sandbox, profile, dirs, command, timeout=timeout, silence=60, on_output=show, environ=os.environ
    )
    print(ended.ended)


def in_copy(sandbox, dirs, checkout, script, as_agent, install):
    """Run a script in a copy of the checkout, with all that a step finds there by default."""
    sys.path.append(str(Path(__file__).parents[2]))
    from tests.support import toolchains

    toolchains.sandboxes.sandbox = lambda _: sandbox
    frozen = toolchains.freeze(toolchains.inputs.Selection(checkout, install=install))
    print(toolchains.attempt(frozen, script, None, as_agent=as_agent)[1], end="")


def main(uid, orders):
    if uid != os.getuid():
        os.setgroups([])
        os.setgid(uid)
        os.setuid(uid)
    python_access()
    for request in orders:  # forked, so that the imports are paid for once
        if pid := os.fork():
            os.waitpid(pid, 0)
        else:
            print(os.getpid(), flush=True)
            in_copy(**request) if "checkout" in request else asyncio.run(coordinate(**request))
            return


if __name__ == "__main__":
    main(*pickle.loads(Path(sys.argv[1]).read_bytes()))
