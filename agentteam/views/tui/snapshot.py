"""The run as the screen knows it. Each update reads only what has changed, and only shown steps are loaded whole."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from agentteam import config
from agentteam.agents import CLIS
from agentteam.core.errors import UsageError
from agentteam.language import calls
from agentteam.store import RunReader, summaries
from agentteam.store.reader import ArmProgress
from agentteam.store.records import StepRecord
from agentteam.store.summaries import StepSummary

LIVE = ("running", "waiting")
_KEPT_RECORDS = 1000


class Throttle:
    """For work that is repeated: every `seconds`, or as much less often as keeps it to `share` of a core."""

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
        cost = min(before, self._cost)  # one dear turn, such as the first, is no reason to slow down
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
        self.counts: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)  # by arm and phase: statuses
        self.rounds: dict[tuple[str, str], int] = {}  # likewise: the latest round
        self._answers: Counter[bool] = Counter()  # agents' steps that are over, by whether it was since the resume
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
        before, self.record, latest = self.record, self.run.record(), summaries.latest(self.run)
        if (before.status, before.resumed_at) != (
            self.record.status,
            self.record.resumed_at,
        ) or latest < self._position:
            self._start_over()
        for step_id in self.live:  # what a step is doing changes without a save
            self._records.pop(step_id, None)
        for summary in summaries.saved_after(self.run, self._position):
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
        """A step that a dead coordinator left running is `pending`, as it will be for the next one."""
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
        """Those whose cost will be known when they end, if ever."""
        return sum(summary.status == "running" and summary.open_calls > 0 for summary in self.live.values())

    @property
    def share(self) -> float:
        """How much is done. Calls move first; trials overtake them where rounds end early."""
        trials = sum(arm.trials for arm in self.arms.values())
        finished = sum(arm.finished for arm in self.arms.values())
        if finished == trials:
            return 1
        most_calls = self._calls_per_row * trials / len(self.arms) / self.run.workflow.repeats
        return min(max(finished / trials, self._answers.total() / most_calls if most_calls else 0), 0.99)

    @property
    def seconds_left(self) -> float | None:
        """At the pace since the run was last resumed. None until there is a pace."""
        everything, recent = self._answers.total(), self._answers[True]
        if not self.going or not 0 < self.share < 1 or (self._calls_per_row and not recent):
            return None
        recent_share = self.share * (recent / everything if everything else 1)
        return (time.time() - self.record.resumed_at) * (1 - self.share) / recent_share


def _fits(summary: StepSummary, words: Sequence[str]) -> bool:
    text = f"{summary.row} {summary.arm} {summary.phase} {summary.agent} {summary.persona} {summary.status}".lower()
    return all(word in text for word in words)


def _usual_models() -> dict[str, str]:
    """What each agent asks for if no model is named. The store learns that only when a step ends."""
    with contextlib.suppress(UsageError):  # a run can be watched whatever has become of the configuration
        agents = config.load().agents
        return {name: CLIS[it.kind].default_model for name, it in agents.items() if it.kind in CLIS and not it.model}
    return {}
