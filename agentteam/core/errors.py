"""The errors that agentteam raises on purpose. Any other exception is a bug."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """Bad usage, file or set-up. The message gives the cause and the fix."""


class Rejected(Exception):
    """What an agent handed back can't be accepted. The message is shown to it on its next attempt."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to end an error with: the closest known name, else all of them."""
    names = sorted(set(known))
    if close := difflib.get_close_matches(word.lower(), names, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "None is defined."
