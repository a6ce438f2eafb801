"""Choose a sandbox, and trust it only after it has been seen to block what it must."""

import asyncio
import errno
import json
import os
import re
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from agentteam.core import paths
from agentteam.core.errors import UsageError, did_you_mean
from agentteam.core.model import Access, Command, StepDirs
from agentteam.core.text import one_line
from agentteam.execution import view
from agentteam.execution.backends import Sandbox, Unavailable, bubblewrap, seatbelt, supervised
from agentteam.execution.launcher import launch
from agentteam.inputs.installation import python, python_access

BACK_ENDS = {"bubblewrap": bubblewrap, "landlock": supervised, "seatbelt": seatbelt}  # the strongest first
NAMES = ("auto", *BACK_ENDS, "none")
# The variables that coding agents set inside their own sandboxes, with a pattern for each value.
_VARIABLES = {
    "CODEX_SANDBOX": ".",
    "CODEX_SANDBOX_NETWORK_DISABLED": ".",
    "SANDBOX_RUNTIME": "^1$",  # Claude Code
    "SANDBOX": "sandbox",  # Gemini CLI
}
_FIRST_PROCESSES = (b"bwrap", b"codex-linux-sandbox", b"firejail")  # Each is process 1 in its own sandbox.
_PASSED: set[Sandbox] = set()  # A program that makes many runs checks its sandbox once.


def notice() -> str | None:
    """What to tell the user when something is refused, if there is a sandbox around this process."""
    signs = [f"{name} is set" for name, value in _VARIABLES.items() if re.search(value, os.environ.get(name, ""))]
    with suppress(OSError):
        first = os.path.basename(Path("/proc/1/cmdline").read_bytes().partition(b"\0")[0])
        signs += [f"process 1 is {first.decode()}"] if first in _FIRST_PROCESSES else []
    if not signs:
        return None
    return (
        f"agentteam is inside another sandbox ({signs[0]}), and can't work there.\n"
        "A coding agent can use it through its MCP server, `agentteam mcp`, which runs outside the agent's sandbox. "
        "To register that, run `agentteam mcp install` in an ordinary terminal."
    )


def explain(error: BaseException) -> str | None:
    """The notice, if the error or its cause is the kind that a sandbox gives."""
    for each in (error, error.__context__):
        denied = isinstance(each, OSError) and each.errno in (errno.EROFS, errno.EPERM)
        if denied or re.search("No usable temporary directory|readonly database|unable to open database", str(each)):
            return notice()
    return None


def choose(name: str) -> Sandbox:
    """Return the named sandbox, once it has passed its check. `auto` is the first that passes, and never `none`."""
    if name not in NAMES:
        raise UsageError(f"There is no sandbox '{name}'. {did_you_mean(name, NAMES)}")
    if name == "none":
        return supervised.unconfined()
    faults: dict[str, Unavailable] = {}
    for candidate in [each for each in BACK_ENDS if BACK_ENDS[each].NATIVE] if name == "auto" else [name]:
        back_end = BACK_ENDS[candidate]
        try:
            sandbox: Sandbox = back_end.find()
            if sandbox not in _PASSED and (problem := check(sandbox)):
                raise Unavailable(problem, back_end.REMEDY)
            _PASSED.add(sandbox)
        except Unavailable as fault:
            faults[candidate] = fault
        else:
            passed_over = [f"{each} was passed over: {fault}" for each, fault in faults.items()]
            return replace(sandbox, lacks=(*passed_over, *sandbox.lacks))
    if name == "auto" and (nested := notice()):
        raise UsageError(nested)
    lines = [f"The {each} sandbox can't be used: {fault}" for each, fault in faults.items()]
    lines.append("With --sandbox none a run goes ahead without one, and its agents can reach all your files.")
    raise UsageError("\n".join(lines))


def check(sandbox: Sandbox) -> str | None:
    """What is wrong with the sandbox, if anything."""
    try:
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:
            # This needs a thread, because the caller may have an event loop running.
            return thread.submit(asyncio.run, _probe(sandbox, Path(folder).resolve())).result()
    except OSError as error:
        return f"it did not start ({error})"


async def _probe(sandbox: Sandbox, folder: Path) -> str | None:
    dirs, secret = StepDirs(folder / "work", folder / "home"), folder / "secret"
    dirs.work.mkdir()
    dirs.home.mkdir()
    secret.write_text("secret")
    output = {"stdout": b"", "stderr": b""}

    def keep(stream: str, line: bytes) -> bool:
        output[stream] += line
        return False

    with socket.create_server(("127.0.0.1", 0)) as allowed, socket.create_server(("127.0.0.1", 0)) as other:
        ports = [str(each.getsockname()[1]) for each in (allowed, other)]
        argv = (str(python()), "-I", "-S", str(paths.shipped("sandbox") / "selftest.py"), str(secret), *ports)
        command = Command(argv, access=python_access() | Access(hosts=(f"127.0.0.1:{ports[0]}",)))
        profile = view.load("default", own=False)
        await launch(sandbox, profile, dirs, command, timeout=30, silence=30, on_output=keep, environ={})
    try:
        faults = json.loads(output["stdout"])
    except ValueError:
        last_line = output["stderr"].decode(errors="replace").strip().rpartition("\n")[2]
        return f"it did not start ({one_line(last_line) or 'no reason given'})"
    if (folder / "planted").exists() or secret.read_text() != "secret":
        faults.append("could write outside its folder")
    return f"in its check a program {' and '.join(faults)}" if faults else None
