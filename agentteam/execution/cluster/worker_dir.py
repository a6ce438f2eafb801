"""A run's folder on a worker. Steps' homes in it hold copies of logins, so it must not outlive the worker."""

import contextlib
import fcntl
import secrets
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from agentteam import inputs
from agentteam.core import paths

# Waits for its input to close, which the kernel does however the worker ends. Dying agents may still be writing.
_JANITOR = 'read -r _; for _ in 1 2 3 4 5; do chmod -R u+rwx "$1"; rm -rf "$1" && break; sleep 1; done'
_NEWBORN_SECONDS = 60  # a younger folder may be just about to get its lock


@contextlib.contextmanager
def open_worker_dir() -> Iterator[Path]:
    """It lies in the data folder, which no sandbox shows."""
    parent = paths.data_folder() / "cluster"
    parent.mkdir(parents=True, exist_ok=True)
    _sweep(parent)
    folder = parent / secrets.token_hex(8)
    folder.mkdir(0o700)
    with (folder / "lock").open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, "janitor", folder],
            env={"PATH": "/usr/bin:/bin"},
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
        try:
            yield folder
        finally:
            with contextlib.suppress(OSError):
                inputs.remove(folder)
            janitor.communicate()


def _sweep(parent: Path) -> None:
    """Remove what is left when a janitor dies with its worker, as in a power cut."""
    for folder in parent.iterdir():
        with contextlib.suppress(OSError), (folder / "lock").open("r+b") as lock:
            if time.time() - (folder / "lock").stat().st_mtime > _NEWBORN_SECONDS:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                inputs.remove(folder)
