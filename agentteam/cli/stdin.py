"""Text that is piped in."""

import sys

from agentteam.core.errors import UsageError


def read_text() -> str:
    from agentteam.core.text import decode
    from agentteam.runs.ask.question import MAX_PROMPT

    data = sys.stdin.buffer.read(4 * MAX_PROMPT + 1) if sys.stdin else b""
    if len(data) > 4 * MAX_PROMPT:
        raise UsageError(f"The text on stdin is over {MAX_PROMPT:,} characters long. Attach it with --file.")
    try:
        if "\0" not in (text := decode(data)):
            return text.strip("\n")
    except UnicodeDecodeError:
        pass
    raise UsageError("What came on stdin is not text. Attach it with --file.")
