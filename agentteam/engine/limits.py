"""What keeps a run from starting more calls: its limits, a refusal by a vendor, a full disk."""

import asyncio
import contextlib
import shutil
import time

from agentteam.model import AttemptResult, Failure
from agentteam.store.writer import RunWriter
from agentteam.text import dollars, plural

LOW_DISK_BYTES = 500_000
QUOTA_PROBE_SECONDS = 900  # how long `--wait` sleeps when the vendor names no time


class Paused(Exception):
    """The step is still to do; `resume` goes on."""


class RunLimits:
    """Once pulled, nothing new starts. Attempts in flight are paid for already, so they finish."""

    def __init__(self, writer: RunWriter) -> None:
        self.reason = ""
        self._writer = writer
        self._paused = asyncio.Event()
        self._quota_lifts: dict[str, float] = {}
        self._unpriced = ""

    def pause(self, reason: str) -> None:
        self.reason = self.reason or reason
        self._paused.set()

    def check(self, price: float | None, *, call: bool) -> None:
        """Raise Paused unless another attempt may start. `price` is its cost, if that is known beforehand."""
        run = self._writer.record
        budget, max_calls = run.options.budget, run.options.max_calls
        if call and max_calls is not None and run.calls >= max_calls:
            self.pause(f"The limit of {plural(max_calls, 'call')} is reached. Resume with a higher --max-calls.")
        if call and budget is not None:
            self._check_budget(budget, price)
        self.check_disk()
        if self.reason:
            raise Paused

    def _check_budget(self, budget: float, price: float | None) -> None:
        run = self._writer.record
        # Attempts in flight or cut short have no cost on record, but they aren't free.
        reckoned = run.open_calls * run.known_cost_usd / max(run.calls - run.open_calls, 1)
        if run.known_cost_usd + reckoned + (1e-8 if price is None else price) > budget + 1e-9:
            more = f", and about {dollars(reckoned)} for calls without a count" if reckoned else ""
            spent = f"{dollars(run.known_cost_usd)} spent{more}"
            self.pause(f"The budget of {dollars(budget)} is reached, with {spent}. Resume with a higher --budget.")
        if self._unpriced and run.options.max_calls is None:
            self.pause(
                f"The cost of '{self._unpriced}' is unknown, so the budget can't be kept. "
                "Resume with --max-calls, or give a command or api agent a cost_per_call."
            )

    def note(self, agent: str, result: AttemptResult) -> None:
        if result.cost_usd is None and (result.failure is None or result.failure.kind == "contract"):
            self._unpriced = agent

    def check_disk(self) -> bool:
        """Says whether it is full."""
        folder = self._writer.run.folder
        if full := shutil.disk_usage(folder).free < LOW_DISK_BYTES:
            self.pause(f"The disk that holds {folder} is full. Free some space.")
        return full

    def refused(self, agent: str, failure: Failure) -> None:
        """No retry mends a bad key, an unknown model or a spent quota."""
        resets = f" It resets at {_clock(failure.resets_at)}." if failure.resets_at else ""
        if failure.kind != "quota":
            self.pause(f"{agent}: {failure.message}")
        elif not self._writer.record.options.wait:
            self.pause(f"{agent} is out of quota: {failure.message}{resets} With --wait, a run sleeps until then.")
        else:
            lifts = max(failure.resets_at or time.time() + QUOTA_PROBE_SECONDS, time.time()) + 1
            self._quota_lifts[agent] = lifts
            self._writer.update(reason=f"{agent} is out of quota. Waiting until {_clock(lifts)}.")

    def out_of_quota(self, agent: str) -> bool:
        return agent in self._quota_lifts

    async def wait_for_quota(self, agent: str) -> None:
        while agent in self._quota_lifts and not self.reason:
            # Short naps, because the loop's clock stands still while a laptop sleeps.
            if (left := self._quota_lifts[agent] - time.time()) > 0:
                await self.sleep(min(left, 30))
            else:
                del self._quota_lifts[agent]
                self._writer.update(reason="")

    async def sleep(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._paused.wait(), seconds)


def _clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(moment))
