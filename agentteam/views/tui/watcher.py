"""The files that live agents have written. Nothing in their folders is trusted, and their homes are never read."""

import contextlib
import os
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from agentteam.execution.workdir import INBOX
from agentteam.inputs.files.disk import NEUTRAL_TIME, OPEN_FOLDER
from agentteam.store.records import StepRecord
from agentteam.views.tui.snapshot import Throttle

MAX_ENTRIES = 5000
MAX_DEPTH = 10
MAX_NAMES = 200
RESCAN_SECONDS = 2
_TICK_SECONDS = 0.3
_CLUTTER = frozenset({".git", ".venv", "node_modules", "__pycache__", ".pytest_cache"})


@dataclass(frozen=True)
class FileList:
    names: tuple[str, ...] = ()  # the latest first
    complete: bool = True


def work_folder(root: Path, step: StepRecord) -> Path | None:
    return root / step.scratch / "work" if step.scratch else None


def scan(work: Path) -> FileList:
    """The ordinary files that weren't put there for the agent. No link is followed, and no file opened."""
    found: list[tuple[float, str]] = []
    room, complete = MAX_ENTRIES, True

    def descend(name: str, parent: int | None, prefix: str) -> None:
        nonlocal room, complete
        with contextlib.suppress(OSError), _opened(name, parent) as folder:
            inner = []
            with os.scandir(folder) as entries:
                for entry in entries:
                    if (room := room - 1) < 0:
                        complete = False
                        return
                    if entry.is_dir(follow_symlinks=False):
                        inner += [] if entry.name in _CLUTTER or prefix + entry.name == INBOX else [entry.name]
                    elif entry.is_file(follow_symlinks=False) and (moment := _changed_at(entry)):
                        found.append((-moment, prefix + entry.name))
            for each in inner:
                if prefix.count("/") < MAX_DEPTH and room >= 0:
                    descend(each, folder, f"{prefix}{each}/")
                else:
                    complete = False

    descend(str(work), None, "")
    return FileList(tuple(name for _, name in sorted(found)[:MAX_NAMES]), complete and len(found) <= MAX_NAMES)


def _changed_at(entry: os.DirEntry[str]) -> float | None:
    with contextlib.suppress(OSError):
        if (moment := entry.stat(follow_symlinks=False).st_mtime) != NEUTRAL_TIME[1]:
            return moment
    return None


@contextlib.contextmanager
def _opened(name: str, parent: int | None) -> Iterator[int]:
    folder = os.open(name, OPEN_FOLDER, dir_fd=parent)
    try:
        yield folder
    finally:
        os.close(folder)


class FileWatcher:
    """Keeps the listings of the folders on the screen fresh, from a thread of its own and with one watcher.

    The watcher isn't recursive, as a recursive one follows links wherever they lead. Its events only bring a
    scan forward, so deeper changes, and all changes where there is no inotify, show up with the next regular one.
    """

    def __init__(self) -> None:
        self._wanted: frozenset[Path] = frozenset()
        self._listings: dict[Path, FileList] = {}
        self._scanned_at: dict[Path, float] = {}
        self._throttle = Throttle(0.1, 0.02)
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._keep_scanning, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._thread.join(2)

    def want(self, folders: Iterable[Path]) -> None:
        self._wanted = frozenset(folders)

    def written(self, work: Path) -> FileList:
        return self._listings.get(work, FileList())

    def _keep_scanning(self) -> None:
        while not self._over.wait(_TICK_SECONDS):
            self._scan_due()
            folders, since = self._present(), time.monotonic()
            for changed in self._events(folders):
                for folder in changed:
                    self._scanned_at.pop(folder, None)
                self._scan_due()
                if time.monotonic() - since > RESCAN_SECONDS and self._present() != folders:
                    break

    def _present(self) -> set[Path]:
        return {folder for folder in self._wanted if os.path.isdir(folder) and not os.path.islink(folder)}

    def _events(self, folders: set[Path]) -> Iterator[set[Path]]:
        """The folders in which something has happened, a few times a second. Ends if they can't be watched."""
        if not folders:
            return
        import watchfiles

        tick = int(_TICK_SECONDS * 1000)
        with contextlib.suppress(OSError, RuntimeError, ValueError):  # no inotify, none left, or a folder just went
            for changes in watchfiles.watch(
                *folders,
                watch_filter=None,
                recursive=False,
                force_polling=False,
                debounce=tick,
                rust_timeout=tick,
                yield_on_timeout=True,
                stop_event=self._over,
            ):
                yield {Path(parent) for parent in {os.path.dirname(path) for _, path in changes}}

    def _scan_due(self) -> None:
        if not self._throttle.due:
            return
        with self._throttle.measure():
            wanted, started = self._wanted, time.thread_time()
            self._listings = {folder: it for folder, it in self._listings.items() if folder in wanted}
            self._scanned_at = {folder: it for folder, it in self._scanned_at.items() if folder in wanted}
            for folder in sorted(wanted, key=lambda each: self._scanned_at.get(each, -RESCAN_SECONDS)):
                if time.monotonic() - self._scanned_at.get(folder, -RESCAN_SECONDS) < RESCAN_SECONDS:
                    break
                self._listings[folder], self._scanned_at[folder] = scan(folder), time.monotonic()
                if time.thread_time() - started > 0.01 or self._over.is_set():
                    break
