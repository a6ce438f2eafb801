"""Which files of a folder, or which state of a repository, an input holds."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentteam.core.errors import Rejected
from agentteam.core.text import one_line


@dataclass(frozen=True)
class Selection:
    """The working tree of the repository around `folder`, unless `revision` or `staged` names another state."""

    folder: Path
    # The change starts at the last commit shared with this revision. Without it there is no change.
    base: str | None = None
    revision: str | None = None  # one commit, or a range `A..B`
    staged: bool = False
    paths: tuple[str, ...] = ()  # If given, only differences under these paths are part of the change.
    include: tuple[str, ...] = ()  # patterns for ignored files that the copy gets
    exclude: tuple[str, ...] = ()  # patterns for files that stay out of the copy and of the change
    patch: Path | None = None  # earlier work, which is applied to the copy
    history: bool = True  # whether the copy gets the commits that lead to its base
    install: str = ""  # a command that installs the dependencies at the start of each step
    mounts: tuple[str, ...] = ()  # what the user grants to every step, which may hold an installed copy
    sealed: bool = False  # A step must see nothing that could hold a later version, such as an installed copy.

    @property
    def has_history(self) -> bool:
        """With `exclude` there is no history, because older commits would hold the excluded files."""
        return self.history and not self.exclude


def matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Tests a path from the top of a repository against patterns written as in `.gitignore`."""
    if not patterns:
        return lambda _: False
    from pathspec import GitIgnoreSpec

    rules: list[Any] = []
    for pattern in patterns:
        try:
            rules += GitIgnoreSpec.from_lines([as_rule(pattern)]).patterns
        except (ValueError, re.error):
            raise Rejected(f"'{one_line(pattern, 60)}' is no pattern. Write it as in .gitignore.") from None
    return GitIgnoreSpec(rules).match_file


def as_rule(pattern: str) -> str:
    """Turn `./dist`, as a shell completes it, into git's `/dist`."""
    return pattern[1:] if pattern.startswith("./") else pattern
