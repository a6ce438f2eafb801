"""What the screen knows of a run: its records in the store, and the files that live agents have written. Each update
reads only what has changed. Nothing in an agent's folder is trusted, and its home is never read.
"""

import contextlib
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from agentteam import config
from agentteam.agents import CLIS
from agentteam.core.errors import UsageError
from agentteam.execution.workdir import INBOX
from agentteam.inputs.files.disk import NEUTRAL_TIME, OPEN_FOLDER
from agentteam.language import calls
from agentteam.store import RunReader
from agentteam.store.reader import ArmProgress, StepSummary
from agentteam.store.records import StepRecord

LIVE = ("running", "waiting")
_KEPT_RECORDS = 1000


class Throttle:
    """Paces repeated work: every `seconds`, or less often if it would otherwise use over `share` of a core."""

    def __init__(self, seconds: float, share: float) -> None:
        self._seconds, self._share = seconds, share
        self._next = self._cost = 0.0

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    @contextlib.contextmanager
    def measure(self) -> Iterator[None]:
        started, used = time.monotonic(), time.thread_time()
        yield
        before, self._cost = self._cost, time.thread_time() - used
        cost = min(before, self._cost)  # one slow turn, such as the first, is no reason to slow down
        self._next = started + min(max(self._seconds, cost / self._share), 20 * self._seconds)


class RunSnapshot:
    """A run's record, its arms' progress and a summary of each step, kept up to date by `update`."""

    def __init__(self, run: RunReader) -> None:
        self.run = run
        self.record = run.record()
        self.arms: dict[str, ArmProgress] = {}
        self._reads, self._sums = Throttle(0.4, 0.02), Throttle(0.4, 0.01)
        self._usual_models = _usual_models()
        self._start_over()
        self.update()

    def _start_over(self) -> None:
        self.live: dict[str, StepSummary] = {}  # the oldest first
        self.ended: dict[str, StepSummary] = {}
        # the steps in each status, by arm and phase
        self.counts: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self.rounds: dict[tuple[str, str], int] = {}  # the latest round, by arm and phase
        self._answers: Counter[bool] = Counter()  # finished calls, by whether they came after the last resume
        self._records: dict[str, StepRecord] = {}
        self._position, self._summed = 0, False
        self._listing: tuple[str, Sequence[str]] | None = None
        self.run.__dict__.pop("workflow", None)  # a regrade replaces it
        self._calls_per_row = calls.per_row(self.run.workflow).first

    @property
    def going(self) -> bool:
        return self.record.status == "running"

    def update(self) -> None:
        if self._reads.due:
            with self._reads.measure(), self.run.database:
                self.run.database.execute("BEGIN")  # so that the run's totals and its steps are of one moment
                self._read_changes()
        # A trial is saved just after its last step, and a rank later still, so this can't wait for a step.
        if self._sums.due and (self.going or not self._summed):
            with self._sums.measure():
                self.arms, self._summed = self.run.progress(), True

    def _read_changes(self) -> None:
        before, self.record, latest = self.record, self.run.record(), self.run.latest_position()
        has_changed = (before.status, before.resumed_at) != (self.record.status, self.record.resumed_at)
        if has_changed or latest < self._position:  # The position falls when a run is deleted.
            self._start_over()
        for step_id in self.live:  # what a step is doing changes without a save
            self._records.pop(step_id, None)
        for summary in self.run.saved_after(self._position):
            self._note(summary)
        self._position = latest

    def _note(self, summary: StepSummary) -> None:
        if not self.going and summary.status in LIVE:
            summary = summary._replace(status="pending")
        if old := self.live.get(summary.id) or self.ended.pop(summary.id, None):
            self._count(old, -1)
        self._count(summary, 1)
        if summary.status in LIVE:
            self.live[summary.id] = summary
        else:
            self.live.pop(summary.id, None)
            self.ended[summary.id] = summary
        self.rounds[summary.arm, summary.phase] = summary.round
        self._records.pop(summary.id, None)
        self._listing = None

    def _count(self, summary: StepSummary, change: int) -> None:
        self.counts[summary.arm, summary.phase][summary.status] += change
        if summary.agent and summary.status in ("ok", "failed"):
            self._answers[summary.started_at >= self.record.resumed_at] += change

    def listing(self, search: str) -> Sequence[str]:
        """The ids of the steps that fit: those at work, then the others with the latest first."""
        if self._listing is None or self._listing[0] != search:
            ids = [*self.live, *reversed(self.ended)]
            if words := search.lower().split():
                ids = [each for each in ids if _fits(self.live.get(each) or self.ended[each], words)]
            self._listing = search, ids
        return self._listing[1]

    def step(self, step_id: str) -> StepRecord:
        """Return a step's record. One that was running when the run's process died is shown as `pending`."""
        if step_id not in self._records:
            if len(self._records) > _KEPT_RECORDS:
                self._records.clear()
            if (step := self.run.step(step_id)) is None:
                raise UsageError(f"Run {self.run.id} has been deleted.")
            cut_short = step.status in LIVE and not self.going
            self._records[step_id] = step.model_copy(update={"status": "pending"}) if cut_short else step
        return self._records[step_id]

    def model(self, step: StepRecord) -> str:
        return step.model or self._usual_models.get(step.agent or "", "")

    def total(self, status: str) -> int:
        return sum(counts[status] for counts in self.counts.values())

    @property
    def calls_in_flight(self) -> int:
        """The running calls whose cost is not known yet."""
        return sum(summary.status == "running" and summary.open_calls > 0 for summary in self.live.values())

    @property
    def share(self) -> float:
        """The share of the run that is done, by calls or by trials, whichever is further."""
        trials = sum(arm.trials for arm in self.arms.values())
        finished = sum(arm.finished for arm in self.arms.values())
        if finished == trials:
            return 1
        most_calls = self._calls_per_row * trials / len(self.arms) / self.run.workflow.repeats
        return min(max(finished / trials, self._answers.total() / most_calls if most_calls else 0), 0.99)

    @property
    def seconds_left(self) -> float | None:
        """The time left, at the pace since the run was last resumed. None until a call has finished."""
        everything, recent = self._answers.total(), self._answers[True]
        if not self.going or not 0 < self.share < 1 or (self._calls_per_row and not recent):
            return None
        recent_share = self.share * (recent / everything if everything else 1)
        return (time.time() - self.record.resumed_at) * (1 - self.share) / recent_share


def _fits(summary: StepSummary, words: Sequence[str]) -> bool:
    text = f"{summary.row} {summary.arm} {summary.phase} {summary.agent} {summary.persona} {summary.status}".lower()
    return all(word in text for word in words)


def _usual_models() -> dict[str, str]:
    """Return each CLI's default model, since the store learns a step's model only when the step ends."""
    with contextlib.suppress(UsageError):  # a broken configuration must not stop `watch`
        agents = config.load().agents
        return {name: CLIS[it.kind].default_model for name, it in agents.items() if it.kind in CLIS and not it.model}
    return {}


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
    """List the ordinary files that the agent made or changed. No link is followed, and no file is opened."""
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
        # Watching fails if inotify is missing or used up, or if a folder has just been deleted.
        with contextlib.suppress(OSError, RuntimeError, ValueError):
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
