"""Writing one run. A writer holds the run's lock. Files are always written before the record that names them."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import product
from typing import Any, Self

from agentteam.core.errors import UsageError
from agentteam.core.model import Address, Tokens
from agentteam.language.resolved import ResolvedWorkflow
from agentteam.store import catalog, locking
from agentteam.store.reader import SCRATCH, STOP_REQUESTS, WAITING_FOR_STORE, RunReader
from agentteam.store.records import (
    ChosenTeam,
    Record,
    RequestRecord,
    Row,
    RunRecord,
    RunStatus,
    StepRecord,
    TrialRecord,
)

_SAVE_TOTALS = """UPDATE runs SET calls = :calls, open_calls = :open_calls, known_cost_usd = :known_cost_usd,
                  estimated_cost_usd = :estimated_cost_usd, login_cost_usd = :login_cost_usd, tokens = :tokens
                  WHERE id = :id"""
_START_TRIAL = """UPDATE trials INDEXED BY trials_by_row SET status = 'running'
                  WHERE run = ? AND "row" = ? AND arm = ? AND repetition = ? AND status = 'pending'"""
_TABLES = ("recipes", "trials", "steps", "attempts", "requests", "lineups", "pruned_runs")
_KEPT_CHARACTERS = 30_000  # of each reference of a pruned run, since one may hold megabytes of tests
_RESERVE_FILE, _RESERVE_BYTES = f"{SCRATCH}/reserve", 1_000_000


class RunWriter:
    record: RunRecord

    def __init__(self, run: RunReader) -> None:
        self.run = run
        self._database = run.database
        if not run.folder.exists():
            run.refuse_if_pruned()
        self._lock = locking.acquire(run.folder)
        self._followed = False  # whether the screen or the progress lines show why the run waits
        self._gave_up = False  # whether the user has interrupted a wait for the database
        self._database.execute(f"PRAGMA busy_timeout = {locking.PATIENCE_MILLISECONDS}")
        if row := self._database.execute("SELECT * FROM runs WHERE id = ?", (run.id,)).fetchone():
            self.record = RunRecord.load(row)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        if not self._gave_up and not locking.try_begin(self._database):
            self._wait_for_store()
        with self._database:
            yield

    def _wait_for_store(self) -> None:
        """Wait for another process to release the database. If the user interrupts, this and all later writes fail."""
        sign = self.run.folder / WAITING_FOR_STORE
        try:
            if self._followed:
                sign.touch()
            else:
                logging.getLogger("agentteam").warning(locking.NOTICE)
            self._gave_up = not locking.wait_to_begin(self._database)
        finally:
            sign.unlink(missing_ok=True)
        if self._gave_up:
            self._database.execute("PRAGMA busy_timeout = 0")

    @property
    def registered(self) -> bool:
        return hasattr(self, "record")

    def register(self, record: RunRecord, workflow: ResolvedWorkflow, row_ids: Iterable[str]) -> None:
        """Store a new run with its workflow and trials. For a run that is graded again, replace those."""
        with self._transaction():
            record.save(self._database)
            frozen = workflow.model_dump_json(by_alias=True, exclude_unset=True)
            self._database.execute("INSERT OR REPLACE INTO recipes VALUES (?, ?)", (self.run.id, frozen))
            trials = product(row_ids, range(1, workflow.repeats + 1), workflow.arms)
            for position, (row, repetition, arm) in enumerate(trials):
                trial = TrialRecord(row=row, arm=arm, repetition=repetition, position=position)
                trial.save(self._database, run=self.run.id)
        self.record, self.run.workflow = record, workflow

    def update(self, **changes: Any) -> None:
        self.record = self.record.model_copy(update=changes)
        with self._transaction():
            self.record.save(self._database)

    def save_step(
        self, step: StepRecord, before: StepRecord, cause: Record | None = None, *, on_login: bool = False
    ) -> None:
        """Store a step's new state, and add to the run's totals what it has spent since `before`.

        `cause` is the attempt or the request that has ended. `on_login` says that a subscription covers the cost.
        """
        run, estimated = self.record, step.estimated_cost_usd - before.estimated_cost_usd
        cost = step.known_cost_usd - before.known_cost_usd
        totals: dict[str, Any] = {
            "calls": run.calls + (step.attempts - before.attempts if step.agent else 0),
            "open_calls": run.open_calls + step.open_calls - before.open_calls,
            "known_cost_usd": round(run.known_cost_usd + cost, 10),
            "login_cost_usd": round(run.login_cost_usd + (cost if on_login else 0), 10),
            "estimated_cost_usd": round(run.estimated_cost_usd + estimated, 10),
        }
        tokens = run.tokens + (step.tokens or Tokens()) - (before.tokens or Tokens())
        with self._transaction():
            step.save(self._database, run=self.run.id)
            self._database.execute(_SAVE_TOTALS, totals | {"tokens": tokens.model_dump_json(), "id": run.id})
            if cause:
                cause.save(self._database, run=self.run.id)
            if step.attempts > before.attempts:
                self._database.execute(_START_TRIAL, (run.id, step.row, step.arm, step.repetition))
        self.record = run.model_copy(update=totals | {"tokens": tokens})

    def open_request(self, request: RequestRecord) -> None:
        with self._transaction():
            request.save(self._database, run=self.run.id)

    def save_activity(self, activity: Mapping[str, str]) -> None:
        with self._transaction():
            self._database.executemany(
                "UPDATE steps SET activity = ? WHERE run = ? AND id = ? AND status = 'running'",
                [(text, self.run.id, step_id) for step_id, text in activity.items()],
            )

    def save_trial(self, trial: TrialRecord) -> None:
        with self._transaction():
            trial.save(self._database, run=self.run.id)

    def supersede(self, where: Address, stages: Collection[str], visited: Collection[str]) -> None:
        """Hide the trial's steps that its latest replay didn't visit. Their cost stays in the run's total."""
        query = 'SELECT id, stage, superseded FROM steps WHERE run = ? AND "row" = ? AND arm = ? AND repetition = ?'
        found = self._database.execute(query, (self.run.id, where.row, where.arm, where.repetition)).fetchall()
        changes = [
            (step_id not in visited, self.run.id, step_id)
            for step_id, stage, superseded in found
            if stage in stages and bool(superseded) == (step_id in visited)
        ]
        if changes:
            with self._transaction():
                self._database.executemany("UPDATE steps SET superseded = ? WHERE run = ? AND id = ?", changes)

    def chosen_team(self, request: str, choose: Callable[[], ChosenTeam]) -> ChosenTeam:
        """Return the stored team for this request, or choose and store one. A resumed run thus keeps its team."""
        query = "SELECT lineup FROM lineups WHERE run = ? AND request = ?"
        if row := self._database.execute(query, (self.run.id, request)).fetchone():
            return ChosenTeam.model_validate_json(row["lineup"])
        chosen = choose()
        with self._transaction():
            self._database.execute(
                "INSERT INTO lineups VALUES (?, ?, ?)", (self.run.id, request, chosen.model_dump_json())
            )
        return chosen

    def release_unfinished(self) -> None:
        """Mark the steps and trials that were under way as pending, and charge their open requests as estimated."""
        for request in self.run.open_requests():
            if step := self.run.step(request.step):
                self.save_step(step.charged(request.charge), step, request.ended(request.charge))
        with self._transaction():
            for table in ("steps", "trials"):
                query = f"UPDATE {table} SET status = 'pending' WHERE run = ? AND status IN ('running', 'waiting')"
                self._database.execute(query, (self.run.id,))

    def release_failures(self) -> None:
        """Mark failed steps as pending. Their trials are replayed, which also reruns any step whose inputs change."""
        with self._transaction():
            self._database.execute(
                """UPDATE trials SET status = 'pending', score = NULL, error = NULL WHERE run = ?1
                   AND (error IS NOT NULL OR EXISTS (
                       SELECT 1 FROM steps INDEXED BY steps_by_row WHERE run = ?1 AND "row" = trials."row"
                       AND (stage = 'prepare' OR (arm IN (trials.arm, '') AND repetition = trials.repetition))
                       AND status = 'failed' AND NOT superseded))""",
                (self.run.id,),
            )
            query = "UPDATE steps SET status = 'pending' WHERE run = ? AND status = 'failed' AND NOT superseded"
            self._database.execute(query, (self.run.id,))

    def stop_requests(self) -> list[str]:
        """Return the ids of the steps that the user has asked to stop since the last call."""
        requests = list((self.run.folder / STOP_REQUESTS).glob("*"))
        for request in requests:
            request.unlink()
        return [request.name for request in requests]

    def begin(self, **changes: Any) -> None:
        """Record that the run starts or resumes. This also writes the spare file that `free_reserve` deletes."""
        self.release_unfinished()
        self.stop_requests()
        with contextlib.suppress(OSError):
            (self.run.folder / _RESERVE_FILE).write_bytes(os.urandom(_RESERVE_BYTES))
        self.update(status="running", reason="", resumed_at=time.time(), ended_at=None, **changes)
        self._enter_in_catalog(None)
        self._followed = True

    def end(self, status: RunStatus, reason: str) -> None:
        """Record how the run ended. The catalog comes second, since a full disk may have no room for the entry."""
        self.update(status=status, reason=reason, ended_at=time.time())
        self._enter_in_catalog(catalog.own_size(self.run.folder))

    def _enter_in_catalog(self, size_bytes: int | None) -> None:
        with self._transaction():
            catalog.enter(self.run, size_bytes)

    def free_reserve(self) -> None:
        """Delete the spare file, so that a full disk has room for the records of the attempts under way."""
        (self.run.folder / _RESERVE_FILE).unlink(missing_ok=True)

    def prune(self) -> None:
        """Move the rows and the answer into the database, and mark the run as pruned. The caller removes its folder."""
        rows, answer = [], ""
        try:
            for row in self.run.rows():
                columns = {name: text[:_KEPT_CHARACTERS] for name, text in row.columns.items()}
                rows.append(row.model_copy(update={"columns": columns}))
        except UsageError:  # the folder was damaged, or deleted by hand
            rows = [Row(id=row, inputs={}) for row in dict.fromkeys(trial.row for trial in self.run.trials())]
        if len(trials := self.run.trials()) == 1:
            answer = self.run.text(next(iter(trials[0].files.values()), ""), catalog.MAX_INDEXED) or ""
        with self._transaction():
            lines = "\n".join(row.model_dump_json(exclude_defaults=True) for row in rows)
            self._database.execute("INSERT OR IGNORE INTO pruned_runs VALUES (?, ?, ?)", (self.run.id, lines, answer))
            self._database.execute("UPDATE catalog SET size_bytes = 0 WHERE run = ?", (self.run.id,))

    def erase(self) -> None:
        """Delete the run's records, except for what it cost. The caller removes its folder."""
        self.release_unfinished()  # this charges the requests that were open when it was killed
        with self._transaction():
            self._database.execute(
                """INSERT INTO deleted_runs
                   SELECT created_at, known_cost_usd, estimated_cost_usd, open_calls, login_cost_usd
                   FROM runs WHERE id = ? AND NOT rehearsal""",
                (self.run.id,),
            )
            catalog.remove(self.run)
            self._database.execute("DELETE FROM runs WHERE id = ?", (self.run.id,))
            for table in _TABLES:
                self._database.execute(f"DELETE FROM {table} WHERE run = ?", (self.run.id,))
