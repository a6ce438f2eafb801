"""What a sandbox back end is, and what it is asked to enforce. It wraps a command, and only the launcher starts one."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from agentteam.core.model import StepDirs
from agentteam.execution.view import TMP, View

Endpoint = tuple[str, int]
Attach = Callable[[bytes | str], int]  # gives a descriptor from which the process can read these bytes, or this file


class Unavailable(Exception):
    """This back end can't be used on this machine."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}")


def _temporary_folder() -> str:
    """The supervisor makes and removes it. The name is short, because a Unix socket's path has about 100 bytes."""
    return f"{TMP}/step-{os.urandom(8).hex()}"


@dataclass(frozen=True)
class Job:
    argv: tuple[str, ...]
    env: Mapping[str, str]
    stdin: bytes
    tty: bool
    dirs: StepDirs  # on the host
    view: View
    endpoints: tuple[Endpoint, ...] | None  # all that it may connect to, each on loopback; None is anything
    open_files: int
    on_terminal: Callable[[int], None] | None = None
    temporary: str = field(default_factory=_temporary_folder)  # its TMPDIR, where it can't have a /tmp of its own


@dataclass(frozen=True)
class Wrapped:
    """A process whose stdin is a socket to the launcher. It holds stderr open until all of the step is gone."""

    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Sandbox:
    name: ClassVar[str]
    confines: ClassVar[bool] = True
    # With namespaces, the process sends the launcher a listening socket for each endpoint. Its PID 1 then sends a
    # newline. Without namespaces, the process ends the step when its stdin closes.
    namespaces: ClassVar[bool] = False

    lacks: tuple[str, ...] = ()  # warnings for the plan about what it can't protect on this machine

    def sandbox_dirs(self, dirs: StepDirs) -> StepDirs:
        """The folders as the process sees them."""
        return StepDirs(dirs.work.resolve(), dirs.home.resolve())

    def has_overlays(self, folder: Path) -> bool:
        """Whether it can honour `OwnPaths` for a step whose folders are in `folder`."""
        return False

    def wrap(self, job: Job, attach: Attach) -> Wrapped:
        raise NotImplementedError
