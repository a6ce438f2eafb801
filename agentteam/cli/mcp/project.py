"""What a caller may point at: the folder that the server started in and the client's roots, less what git ignores."""

import os
from collections.abc import Iterable
from pathlib import Path

from agentteam.core.errors import Rejected, UsageError
from agentteam.core.text import one_line
from agentteam.inputs.files import credentials
from agentteam.inputs.git import commands
from agentteam.inputs.git.checkouts import Checkout


class Project:
    def __init__(self, roots: Iterable[Path]) -> None:
        self._roots = [root for root in dict.fromkeys(path.resolve() for path in roots) if not _holds_home(root)]

    def repository(self) -> Path:
        """The first root that lies in a checkout."""
        for root in self._roots:
            if (top := next(iter(_checkouts(root)), None)) and not _holds_home(top):
                return root
        raise UsageError(f"There is no git repository to work on. {self._where()}")

    def attachment(self, written: str) -> Path:
        """Where it really is, with all links followed."""
        name = f"'{one_line(written)}'"
        places = (Path(os.path.realpath(root / written)) for root in self._roots if written and "\0" not in written)
        path = next((it for it in places if os.path.exists(it) and any(map(it.is_relative_to, self._roots))), None)
        if path is None:
            raise UsageError(f"{name} is no file or folder of the project. {self._where()}")
        tops = [top for top in _checkouts(path) if not _holds_home(top)]
        if not all(_is_listed(inner, top) for inner, top in zip([path, *tops], tops, strict=False)):
            raise UsageError(f"{name} is ignored by git, so it may hold secrets. Attach other files.")
        if path.is_file() and (credentials.is_untracked_credential(path) or (tops and _is_overlooked(path, tops[0]))):
            raise UsageError(f"{name} is a credential, or holds local changes that git overlooks. Attach other files.")
        if not tops and path.is_dir() and next(path.rglob(".git"), None):
            raise UsageError(f"{name} holds a repository with its ignored files. Attach that repository itself.")
        return path

    def _where(self) -> str:
        if not self._roots:
            return "The server was started in the home folder or above it. Start the host in a project's folder."
        return f"The project is {', '.join(map(str, self._roots))}."


def _holds_home(folder: Path) -> bool:
    return Path.home().resolve().is_relative_to(folder)


def _checkouts(path: Path) -> list[Path]:
    """The tops of those around it, from the inside out."""
    return [folder for folder in (path, *path.parents) if os.path.lexists(folder / ".git")]


def _is_overlooked(file: Path, top: Path) -> bool:
    _, _, overlooked = Checkout(top).index()
    return str(file.relative_to(top)) in overlooked


def _is_listed(path: Path, top: Path) -> bool:
    """Whether git tracks it or would, or for a folder, any file in it."""
    literal = commands.in_checkout(top).with_env(GIT_LITERAL_PATHSPECS="1")
    try:
        return bool(literal("ls-files", "--cached", "--others", "--exclude-standard", "--", str(path)))
    except Rejected as error:
        raise UsageError(f"Can't tell what git ignores in {top}: {error}") from None
