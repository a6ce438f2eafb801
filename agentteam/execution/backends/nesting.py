"""Telling that agentteam itself runs in a sandbox, as when a coding agent starts it from its shell tool."""

import errno
import os
import re
from contextlib import suppress
from pathlib import Path

# What each sets for the commands that it confines.
_VARIABLES = {
    "CODEX_SANDBOX": ".",
    "CODEX_SANDBOX_NETWORK_DISABLED": ".",
    "SANDBOX_RUNTIME": "^1$",  # Claude Code
    "SANDBOX": "sandbox",  # Gemini CLI
}
_FIRST_PROCESSES = (b"bwrap", b"codex-linux-sandbox", b"firejail")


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
