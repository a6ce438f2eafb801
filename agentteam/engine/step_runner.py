"""Runs one step: returns its stored result if there is one, and otherwise makes attempts until it succeeds or gives up.

A step that keeps failing through no fault of its agent is set aside, until it is clear whether the agent is down or
only that row is bad.
"""

import asyncio
import contextlib
import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from agentteam import inputs
from agentteam.config import Config
from agentteam.core import errors
from agentteam.core.model import AttemptResult, Failure, Step, Tokens
from agentteam.core.seeds import digest
from agentteam.core.text import one_line, slug
from agentteam.engine import reuse
from agentteam.engine.limits import AttemptMeter, Budget, Paused, Pool, RunLimits
from agentteam.execution import unfinished, workdir
from agentteam.execution.attempt import Assignment, off_loop
from agentteam.execution.executor import Executor
from agentteam.execution.local import Preflight
from agentteam.language.phases.sandboxed import SandboxedPhase
from agentteam.store import totals
from agentteam.store.reader import SCRATCH
from agentteam.store.records import REFUSALS, TRANSIENT, AttemptRecord, StepRecord
from agentteam.store.writer import RunWriter

TICK_SECONDS = 0.5
FINAL = ("refused", "stopped")  # A step is never tried again after these failures.
# The next attempt is told about these failures, so that it can avoid them.
FIXABLE = ("contract", "timeout", "silence", "limit")
FIRST_BACKOFF, LONGEST_BACKOFF = 1.0, 300  # seconds


@dataclass
class Retries:
    """A step's failed attempts so far.

    A series is as many attempts as the phase allows. A step gets a further series only after an outage.
    """

    phase: SandboxedPhase
    own: int = 0  # failures that were the agent's fault, in all series
    in_series: int = 0
    series: int = 1
    billed: int = 0  # failures that may have cost money, since the run was last started
    feedback: str = ""

    def count(self, failure: Failure) -> Literal["retry", "give up", "outage"]:
        self.in_series += 1
        self.own += failure.kind not in TRANSIENT
        self.feedback = failure.message if failure.kind in FIXABLE else self.feedback
        if failure.kind in FINAL or self.own > self.phase.most_retries(transient=False):
            return "give up"
        if self.in_series <= self.phase.most_retries(transient=True) and not self.capped:
            return "retry"
        self.in_series, self.series = 0, self.series + 1
        return "outage"

    @property
    def capped(self) -> bool:
        """Whether the step has had all the billed attempts that the plan announced. An outage grants no more."""
        return self.billed > self.phase.most_retries(transient=True)


def backoff(record: StepRecord, count: int) -> float:
    """The wait before the next attempt. It doubles each time, with jitter so that steps don't all retry at once."""
    spread = 0.75 + int(digest(record.id, count)[:2], 16) / 512
    named = (record.failure and record.failure.resets_at) or 0
    return min(max(FIRST_BACKOFF * 2 ** min(count - 1, 30) * spread, named - time.time()), LONGEST_BACKOFF)


@dataclass
class _SetAside:
    record: StepRecord
    retries: Retries
    recovered: bool = False  # Its agent has succeeded on another step since.


class Outages:
    """Keeps the steps that were set aside, and tells an agent that is down from rows on which it always fails."""

    def __init__(self, writer: RunWriter, limits: RunLimits) -> None:
        self._writer, self._limits = writer, limits
        # For each member, its steps that were set aside.
        self._steps: defaultdict[str, list[_SetAside]] = defaultdict(list)
        # For each member, the rows on which it has failed since its last success.
        self._failing_rows: defaultdict[str, set[str]] = defaultdict(set)

    def succeeded(self, record: StepRecord) -> None:
        self._failing_rows.pop(record.member_name, None)
        for step in self._steps.get(record.member_name, ()):
            step.recovered = True

    def set_aside(self, record: StepRecord, retries: Retries) -> None:
        self._steps[record.member_name].append(_SetAside(record, retries))
        if self._writer.record.options.wait and not retries.capped:
            until = time.time() + backoff(record, record.attempts)
            self._limits.hold(record.agent or "", until, f"{_account(record)} Trying again at")
        # A row counts only when it is first set aside. Otherwise two bad rows would pause every resume at its start.
        elif retries.series == 2 and not totals.succeeded_elsewhere(self._writer.run, record, loosely=False):
            rows = self._failing_rows[record.member_name]
            rows.add(record.row)
            if len(rows) > 1:
                self._pause(record, retries)

    def review(self) -> bool:
        """Once all other steps are done, give up on the bad rows or pause the run. Returns whether to go on."""
        groups, self._steps = list(self._steps.values()), defaultdict(list)
        if self._limits.reason or not groups:
            return False
        again, wait = False, self._writer.record.options.wait
        for steps in groups:
            if self._are_bad_rows(steps):
                for step in steps:
                    self._writer.save_step(step.record.model_copy(update={"status": "failed"}), step.record)
                self._limits.release(steps[0].record.agent or "")
                again = True
            else:
                again |= any((wait or step.recovered) and not step.retries.capped for step in steps)
        if not again:
            self._pause(groups[0][0].record, groups[0][0].retries, lone=_in_one_row(groups[0]))
        return again

    def _are_bad_rows(self, steps: Sequence[_SetAside]) -> bool:
        # If no other row is failing, a success at any time is enough to show that the agent is up.
        return all(totals.succeeded_elsewhere(self._writer.run, it.record, loosely=_in_one_row(steps)) for it in steps)

    def _pause(self, record: StepRecord, retries: Retries, *, lone: bool = False) -> None:
        billed = "Those attempts were billed, or may have been, so it doesn't go on by itself."
        advice = billed if retries.capped else "With --wait, a run keeps trying."
        if lone:
            proof = f"agentteam ask Hello --method solo -m {record.member_name}"
            advice += f" Only one row is affected: if `{proof}` works and it fails again, it is left ungraded."
        self._limits.pause(f"{_account(record)} No trial is scored on that. {advice}")


def _in_one_row(steps: Sequence[_SetAside]) -> bool:
    return len({step.record.row for step in steps}) == 1


def _account(record: StepRecord) -> str:
    cause = record.failure.message if record.failure else ""
    return f"{record.member_name or record.phase} keeps failing: {cause}{'' if cause.endswith(('.', '?')) else '.'}"


class StepRunner:
    def __init__(
        self, writer: RunWriter, executor: Executor, config: Config, preflight: Preflight, pool: Pool | None
    ) -> None:
        self.writer, self.config, self.limits = writer, config, RunLimits(writer, pool)
        self.outages = Outages(writer, self.limits)
        self._executor, self._budget = executor, Budget(writer, self.limits)
        self._ready, self._metered, self._on_login = preflight.ready, preflight.metered, preflight.on_login
        self._jobs = asyncio.Semaphore(writer.record.options.jobs)
        limited = {name: agent.max_parallel for name, agent in config.agents.items() if agent.max_parallel}
        self._agent_slots = {name: asyncio.Semaphore(limit) for name, limit in limited.items()}
        self._set_aside: dict[str, Retries] = {}  # by step id
        self._activity: dict[str, str] = {}
        self._stoppers: dict[str, asyncio.Timeout] = {}

    async def poll(self) -> None:
        """Keep storing what the running steps are doing, and stop those that the user asks to stop."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.limits.check_disk()
            if self._activity:
                with contextlib.suppress(Paused), self.limits.pausing_on_full_disk():
                    self.writer.save_activity({step: one_line(text) for step, text in self._activity.items()})
                self._activity.clear()
            for step_id in self.writer.stop_requests():
                if (stopper := self._stoppers.get(step_id)) and not stopper.expired():
                    stopper.reschedule(0)

    async def run(self, planned: StepRecord, step: Step, phase: SandboxedPhase) -> StepRecord:
        """Returns the step's final record, whether it succeeded or failed. Raises Paused if the run pauses first."""
        record = self.writer.run.step(planned.id) or planned
        if record.has_ended:
            return record
        with self.limits.pausing_on_full_disk():
            ready = self._ready.get(str(step.member))
            record = _changed(record, signature=reuse.signature(record, step, self.writer, self.config, ready))
            if not record.attempts and (reused := reuse.take(record, f"{step_folder(record)}/reused", self.writer)):
                return reused
            return await self._finish(record, step, phase)

    async def _finish(self, record: StepRecord, step: Step, phase: SandboxedPhase) -> StepRecord:
        """Make attempts until the step has succeeded or failed for good."""
        root, agent = self.writer.run.folder, record.agent or ""
        retries = self._set_aside.pop(record.id, None) or self._retries_so_far(record, phase)
        if record.folder and workdir.exists(root / record.folder):  # A full disk kept this work from being stored.
            result = await off_loop(workdir.collect_uncollected, step, root, record.folder)
            record = self._save(record, record, step, result, retries)
        while not record.has_ended:
            if retries.capped or record.id in self._set_aside:
                self._set_aside[record.id] = retries
                self.outages.set_aside(record, retries)
                raise Paused
            await self.limits.wait_while_held(agent)
            async with self._agent_slots.get(agent, contextlib.nullcontext()), self._jobs:
                if self.limits.is_held(agent) and not self.limits.reason:
                    continue  # The agent was put on hold while this step waited for a slot.
                told = step.model_copy(update={"retry_feedback": retries.feedback})
                record = await self._attempt(record, told, retries)
            if record.status == "waiting" and record.failure and record.failure.kind in TRANSIENT:
                await self.limits.sleep(backoff(record, retries.in_series))
        return record

    def _retries_so_far(self, record: StepRecord, phase: SandboxedPhase) -> Retries:
        """Count the attempts that were made before a resume, so that resuming doesn't grant more retries."""
        retries = Retries(phase)
        for failure in self.writer.run.failures(record.id) if record.failure else ():
            if failure.kind not in (*REFUSALS, "interrupted") and self._count(failure, retries) == "failed":
                # The step had already failed for good, so the user has asked for new attempts with --retry-failed.
                retries = Retries(phase, feedback=retries.feedback)
        return retries

    async def _attempt(self, before: StepRecord, step: Step, retries: Retries) -> StepRecord:
        agent = self.config.agent(step.member) if step.member else None
        price = agent.cost_per_call if agent else 0
        metered, on_login = str(step.member) in self._metered, str(step.member) in self._on_login
        if price:
            await self._budget.wait_for_room(price)
        self.limits.check(price, call=agent is not None, on_login=on_login)
        # Record the attempt before it starts, so that the call is counted even if this process is killed.
        running = _changed(
            before,
            status="running",
            attempts=before.attempts + 1,
            known_cost_usd=before.known_cost_usd + (price or 0),
            open_calls=before.open_calls + (price is None and not metered),
            folder=f"{step_folder(before)}/attempt-{before.attempts + 1}",
            scratch=before.scratch or f"{SCRATCH}/{secrets.token_hex(8)}",
            started_at=time.time(),
            activity="",
        )
        self.writer.save_step(running, before, on_login=on_login)
        meter = AttemptMeter(self._budget, running, partial(self._note, running.id), on_login)
        stopper = self._stoppers[running.id] = asyncio.timeout(None)
        try:
            async with stopper:
                places = self.writer.run.folder, running.folder, running.scratch
                assignment = Assignment(step, *places, meter.note, meter, deletes_scratch=True)
                result = await self._executor.attempt(assignment)
        except TimeoutError:
            if not stopper.expired():
                raise
            stopped = Failure(kind="stopped", message="It was stopped from the screen.")
            result = AttemptResult(failure=stopped, seconds=time.time() - (running.started_at or 0))
        finally:
            del self._stoppers[running.id]
            meter.close()
        running = meter.step
        if metered and not result.unmetered:
            result = meter.counted(result)
        if result.failure and result.failure.kind == "interrupted" and result.cost_usd == 0 and not result.prompt:
            self.limits.pause(result.failure.message)
            inputs.remove(self.writer.run.folder / running.folder)
            self.writer.save_step(before, running, on_login=on_login)  # The agent never started, so don't count a call.
            raise Paused
        if result.cost_usd is None and price is not None and "image" not in step.tools:
            result = result.model_copy(update={"cost_usd": price})
        ended = self._save(before, running, step, result, retries)
        if not ended.scratch and (left := self.writer.run.folder / running.scratch).exists():
            await off_loop(inputs.remove, left)
        return ended

    def _save(
        self, before: StepRecord, running: StepRecord, step: Step, result: AttemptResult, retries: Retries
    ) -> StepRecord:
        """Store an attempt's result. `before` is the step's record before the attempt, and `running` its latest."""
        self.limits.check_disk()
        # Whatever the failure's message says, the full disk may have caused it.
        if self.limits.disk_filled and (result.failure or not step.member):
            cause = Failure(kind="interrupted", message=errors.notice(self.writer.run.folder))
            result = result.model_copy(update={"failure": cause, "files": {}, "fields": {}, "version": None})
        self.limits.note(before.agent or "", result)
        ended = _ended(before, running, step, result, self._verdict(before, result, retries))
        # Keep the unfinished work even if the step has now failed, because --retry-failed can continue it.
        cut_short = result.failure and result.failure.kind in unfinished.KINDS
        # Also note paid work that could not be kept, so that the next attempt can report that it starts over.
        paid = running.tokens != before.tokens and running.counted_usd > before.counted_usd + 1e-9
        if cut_short and (paid or unfinished.exists(self.writer.run.folder / running.scratch)):
            ended = _changed(ended, scratch=running.scratch)
        attempt = AttemptRecord(
            step=ended.id,
            number=ended.attempts,
            prompt=result.prompt,
            reply=result.reply,
            failure=result.failure,
            tokens=result.tokens,
            cost_usd=result.cost_usd,
            seconds=result.seconds,
            ended_at=time.time(),
            estimated_cost_usd=ended.estimated_cost_usd - before.estimated_cost_usd,
            continued=result.continued if before.scratch and before.agent else None,
        )
        self.writer.save_step(ended, running, attempt, on_login=str(step.member) in self._on_login)
        return ended

    def _note(self, step_id: str, activity: str) -> None:
        self._activity[step_id] = activity

    def _verdict(self, record: StepRecord, result: AttemptResult, retries: Retries) -> str:
        """The step's status after this result."""
        if (failure := result.failure) is None:
            self.outages.succeeded(record)
            return "ok"
        # The budget ran out, the disk filled up, or the connection to the executor was lost.
        if failure.kind == "interrupted":
            if self._budget.exhausted:
                self.limits.pause_for_budget()
            self.limits.pause(failure.message)
            return "pending"
        if failure.kind in REFUSALS:
            self.limits.refused(record.agent or "", failure)
            return "waiting"
        retries.billed += result.cost_usd != 0
        if (status := self._count(failure, retries)) == "pending":
            self._set_aside[record.id] = retries
        return status

    def _count(self, failure: Failure, retries: Retries) -> str:
        """Count one more failure, and return the step's new status."""
        if (outcome := retries.count(failure)) == "retry":
            return "waiting"
        # An outage fails the step, unless the run can wait for it to end. An experiment must, to keep its scores fair.
        patient = self.writer.run.workflow.experiment or (self.writer.record.options.wait and not retries.capped)
        return "pending" if outcome == "outage" and patient else "failed"


def step_folder(record: StepRecord) -> str:
    """The step's folder in the run. Its name is for people who browse the run, and agents never see it."""
    return f"steps/{slug(record.row)}/{slug(record.arm or 'shared')}/{record.phase}-{record.round}-{record.id}"


def _changed(record: StepRecord, **changes: Any) -> StepRecord:
    return record.model_copy(update=changes)


def _ended(before: StepRecord, running: StepRecord, step: Step, result: AttemptResult, status: str) -> StepRecord:
    edited = result.version and step.works_on and result.version.fingerprint != step.works_on.version.fingerprint
    # The attempt's own cost replaces what was booked while it ran. If that cost is unknown, the bookings stand.
    booked = running if result.cost_usd is None else before
    return _changed(
        running,
        failure=result.failure,
        files=result.files,
        fields=result.fields,
        version=result.version,
        served_model=result.served_model,
        status=status,
        model=result.model or before.model,
        changed=edited,
        tokens=(before.tokens or Tokens()) + result.tokens if result.tokens else running.tokens,
        known_cost_usd=booked.known_cost_usd + (result.cost_usd or 0),
        open_calls=before.open_calls + (result.cost_usd is None),
        seconds=before.seconds + result.seconds,
        refused_hosts=tuple(dict.fromkeys(before.refused_hosts + result.refused_hosts)),
        searched=before.searched or result.searched,
        scratch="",
        activity="",
    )
