"""`PATH@REVISION`: how a dataset's row names a repository at one commit, or a change between two."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from agentteam.core.errors import Rejected, UsageError
from agentteam.core.text import printable
from agentteam.inputs.files.selection import Selection
from agentteam.inputs.git import checkouts, repository_settings
from agentteam.inputs.git.checkouts import Checkout


def split(written: str, folder: Path) -> tuple[str, str | None]:
    """The path and the revision, if there is one. Either may hold an `@`, so the longest path that exists is taken."""
    ends = [len(written), *(index for index in reversed(range(1, len(written))) if written[index] == "@")]
    end = next((end for end in ends if os.path.exists(folder / os.path.expanduser(written[:end]))), len(written))
    return written[:end], written[end + 1 :] or None


@contextmanager
def selected(path: Path, revision: str) -> Iterator[Selection]:
    """The repository at a commit, or at the end of a range `A..B`. It is sealed, as later commits may hold the answer.

    `path` is in a repository, or is a file that `git fast-export` wrote.
    """
    with TemporaryDirectory(prefix="agentteam-") as scratch:
        try:
            top = _imported(path, Path(scratch)) if path.is_file() else Checkout.around(path).top
        except Rejected as error:
            raise UsageError(f"Can't use {printable(str(path))}: {error}") from None
        change = revision if ".." in revision else f"{revision}..{revision}"
        yield Selection(top, revision=change, exclude=repository_settings.load(top).exclude, sealed=True)


def _imported(stream: Path, folder: Path) -> Path:
    git = checkouts.in_own(folder / ".git", folder)
    git("init", "--quiet", "--template=")
    git("fast-import", "--quiet", feed=[stream.read_bytes()])
    return folder.resolve()
