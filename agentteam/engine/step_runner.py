"""Seeing a step through: replay it if it is recorded, else attempt it until it succeeds or must give up."""

import asyncio
import contextlib
import secrets
import time
from collections import Counter
from functools import partial
from typing import Any

from agentteam.config import Config
from agentteam.draws import digest
from agentteam.engine.limits import RunLimits
from agentteam.executors.executor import Executor
from agentteam.model import AttemptResult, Failure, Step, Tokens
from agentteam.store.reader import SCRATCH
from agentteam.store.records import AttemptRecord, StepRecord
from agentteam.store.writer import RunWriter
from agentteam.text import one_line, slug
from agentteam.workflow.phases import SandboxedPhase

TRANSIENT = ("startup", "overload", "dropped")
REFUSALS = ("auth", "model", "quota")
FINAL = ("refused", "stopped")
TICK_SECONDS = 0.5
FIRST_BACKOFF, LONGEST_BACKOFF = 1.0, 300  # seconds


class StepRunner:
    def __init__(self, writer: RunWriter, executor: Executor, config: Config) -> None:
        self.writer, self.config, self.limits = writer, config, RunLimits(writer)
        self._executor = executor
        self._jobs = asyncio.Semaphore(writer.record.options.jobs)
        limited = {name: agent.max_parallel for name, agent in config.agents.items() if agent.max_parallel}
        self._agent_slots = {name: asyncio.Semaphore(limit) for name, limit in limited.items()}
        self._activity: dict[str, str] = {}
        self._stoppers: dict[str, asyncio.Timeout] = {}

    async def poll(self) -> None:
        """Runs beside the steps: stores what they are doing, and stops those that the user wants stopped."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if self._activity:
                self.writer.save_activity({step: one_line(text) for step, text in self._activity.items()})
                self._activity.clear()
            for step_id in self.writer.stop_requests():
                if (stopper := self._stoppers.get(step_id)) and not stopper.expired():
                    stopper.reschedule(0)

    async def run(self, planned: StepRecord, step: Step, phase: SandboxedPhase) -> StepRecord:
        """The step's final record, good or failed. Raises Paused if it can't be had yet."""
        record = self.writer.run.step(planned.id) or planned
        failures = self._failures_so_far(record, phase)
        while record.status not in ("ok", "failed"):
            if record.failure and record.failure.kind in ("contract", "timeout", "silence"):
                step = step.model_copy(update={"retry_feedback": record.failure.message})
            await self.limits.wait_for_quota(record.agent or "")
            async with self._agent_slots.get(record.agent or "", contextlib.nullcontext()), self._jobs:
                if self.limits.out_of_quota(record.agent or "") and not self.limits.reason:
                    continue
                record = await self._attempt(record, step, phase, failures)
            if record.status == "waiting" and record.failure and record.failure.kind in TRANSIENT:
                await self.limits.sleep(_backoff(record, record.failure, failures[True]))
        return record

    def _failures_so_far(self, record: StepRecord, phase: SandboxedPhase) -> Counter[bool]:
        """Retries that were used before a resume stay used."""
        failures: Counter[bool] = Counter()
        for failure in self.writer.run.failures(record.id) if record.failure else ():
            if failure.kind not in (*REFUSALS, "interrupted") and _is_the_last(failure, phase, failures):
                failures.clear()  # only --retry-failed leads past it, and starts afresh
        return failures

    async def _attempt(
        self, before: StepRecord, step: Step, phase: SandboxedPhase, failures: Counter[bool]
    ) -> StepRecord:
        agent = self.config.agent(step.member) if step.member else None
        price = agent.cost_per_call if agent else 0
        self.limits.check(price, call=agent is not None)
        # Booked before it starts, so that a call that a kill cuts short still counts.
        running = _changed(
            before,
            status="running",
            attempts=before.attempts + 1,
            known_cost_usd=before.known_cost_usd + (price or 0),
            open_calls=before.open_calls + (price is None),
            folder=f"{step_folder(before)}/attempt-{before.attempts + 1}",
            scratch=f"{SCRATCH}/{secrets.token_hex(8)}",
            started_at=time.time(),
            activity="",
        )
        self.writer.save_step(running, before)
        stopper = self._stoppers[running.id] = asyncio.timeout(None)
        try:
            async with stopper:
                result = await self._executor.attempt(
                    step, self.writer.run.folder, running.folder, running.scratch, partial(self._note, running.id)
                )
        except TimeoutError:
            if not stopper.expired():
                raise
            stopped = Failure(kind="stopped", message="It was stopped from the screen.")
            result = AttemptResult(failure=stopped, seconds=time.time() - (running.started_at or 0))
        finally:
            del self._stoppers[running.id]
        if result.cost_usd is None and price is not None and "image" not in step.tools:
            result = result.model_copy(update={"cost_usd": price})
        self.limits.note(before.agent or "", result)
        ended = _ended(before, running, step, result, self._verdict(before, result.failure, phase, failures))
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
        )
        self.writer.save_step(ended, running, attempt)
        return ended

    def _note(self, step_id: str, activity: str) -> None:
        self._activity[step_id] = activity

    def _verdict(
        self, record: StepRecord, failure: Failure | None, phase: SandboxedPhase, failures: Counter[bool]
    ) -> str:
        if failure is None:
            return "ok"
        if self.limits.check_disk():
            return "pending"  # not the agent's fault
        if failure.kind == "interrupted":  # the executor is out of reach
            self.limits.pause(failure.message)
            return "pending"
        if failure.kind in REFUSALS:
            self.limits.refused(record.agent or "", failure)
            return "waiting"
        return "failed" if _is_the_last(failure, phase, failures) else "waiting"


def _is_the_last(failure: Failure, phase: SandboxedPhase, failures: Counter[bool]) -> bool:
    """Adds it to `failures`, which are counted by whether they are transient."""
    failures[failure.kind in TRANSIENT] += 1
    own, every = phase.most_retries(transient=False), phase.most_retries(transient=True)
    return failures[False] > own or failures.total() > every or failure.kind in FINAL


def step_folder(record: StepRecord) -> str:
    """For people to browse. No agent ever sees it."""
    return f"steps/{slug(record.row)}/{slug(record.arm or 'shared')}/{record.phase}-{record.round}-{record.id}"


def _changed(record: StepRecord, **changes: Any) -> StepRecord:
    return record.model_copy(update=changes)


def _ended(before: StepRecord, running: StepRecord, step: Step, result: AttemptResult, status: str) -> StepRecord:
    edited = result.version and step.works_on and result.version.fingerprint != step.works_on.version.fingerprint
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
        tokens=(before.tokens or Tokens()) + result.tokens if result.tokens else before.tokens,
        known_cost_usd=booked.known_cost_usd + (result.cost_usd or 0),
        open_calls=before.open_calls + (result.cost_usd is None),
        seconds=before.seconds + result.seconds,
        refused_hosts=tuple(dict.fromkeys(before.refused_hosts + result.refused_hosts)),
        searched=before.searched or result.searched,
        scratch="",
        activity="",
    )


def _backoff(record: StepRecord, failure: Failure, count: int) -> float:
    """Doubles each time, spread out so that steps that failed together don't return together."""
    spread = 0.75 + int(digest(record.id, count)[:2], 16) / 512
    return min(
        max(FIRST_BACKOFF * 2 ** min(count - 1, 30) * spread, (failure.resets_at or 0) - time.time()), LONGEST_BACKOFF
    )
