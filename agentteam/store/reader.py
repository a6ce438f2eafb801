"""Reading one run, whether it is live, dead or finished."""

import json
import os
import sqlite3
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from agentteam.core.errors import UsageError
from agentteam.core.model import Failure, FailureKind
from agentteam.core.text import well_formed
from agentteam.language.resolved import ResolvedWorkflow
from agentteam.store import locking
from agentteam.store.records import AttemptRecord, RequestRecord, Row, RunRecord, StepRecord, TrialKey, TrialRecord

# MERGED: Reading one run, whether it is live, dead or finished.


ROWS_FILE = "rows.jsonl"
SCRATCH = "scratch"
STOP_REQUESTS = "stop"
WAITING_FOR_STORE = f"{SCRATCH}/waiting"  # a file, since the store itself can't be told
_TRIAL_ORDER = "CASE stage WHEN 'prepare' THEN 0 WHEN 'solve' THEN 1 ELSE 2 END, arm = '', subject, sequence, member"


@dataclass(frozen=True)
class ArmProgress:
    trials: int
    finished: int
    failed: int
    graded: int
    total_score: float


class RunReader:
    def __init__(self, database: sqlite3.Connection, run_id: str, folder: Path) -> None:
        self.database = database
        self.id = run_id
        self.folder = folder

    def record(self) -> RunRecord:
        """Read afresh. A run whose coordinator died is `interrupted`, and its requests in flight are estimated."""
        live = locking.is_held(self.folder)  # asked first, so that a run that ends just now doesn't look dead
        row = self.database.execute("SELECT * FROM runs WHERE id = ?", (self.id,)).fetchone()
        if row is None:
            raise UsageError(f"Run {self.id} has been deleted.")
        record = RunRecord.load(row)
        if record.status == "running" and not live and not locking.is_held(self.folder):
            lost = sum(request.charge.cost_usd or 0 for request in self.open_requests())
            costs = {
                "known_cost_usd": record.known_cost_usd + lost,
                "estimated_cost_usd": record.estimated_cost_usd + lost,
            }
            return record.model_copy(update={"status": "interrupted", **costs})
        if record.status == "running" and (self.folder / WAITING_FOR_STORE).exists():
            return record.model_copy(update={"reason": locking.NOTICE})
        return record

    @cached_property
    def workflow(self) -> ResolvedWorkflow:
        row = self.database.execute("SELECT recipe FROM recipes WHERE run = ?", (self.id,)).fetchone()
        try:
            return ResolvedWorkflow.model_validate_json(row["recipe"] if row else "")
        except ValueError:
            raise self.damaged("its workflow can't be read from the store") from None

    def rows(self) -> Iterator[Row]:
        path = self.folder / ROWS_FILE
        try:
            with path.open("rb") as lines:
                yield Row.model_validate_json(lines.readline())  # there is always one
                yield from map(Row.model_validate_json, lines)
        except FileNotFoundError:
            raise self.damaged(f"{path} is missing") from None
        except ValueError:
            raise self.damaged(f"{path} is cut short or overwritten") from None

    def damaged(self, cause: str) -> UsageError:
        return UsageError(f"Run {self.id} is damaged: {cause}. Restore that from a backup, or start a new run.")

    def trials(self, row: str | None = None) -> list[TrialRecord]:
        """All of them, or one row's. They are in the order of row, repetition and arm."""
        query = "SELECT * FROM trials WHERE run = ?" + ("" if row is None else ' AND "row" = ?')
        found = self.database.execute(query, (self.id,) if row is None else (self.id, well_formed(row)))
        return sorted(map(TrialRecord.load, found), key=lambda trial: trial.position)

    def steps(self, trial: TrialRecord) -> list[StepRecord]:
        """In the order of the trial, with the steps that its row shares, and without those that a rerun replaced."""
        found = self.database.execute(
            f"""SELECT * FROM steps INDEXED BY steps_by_row WHERE run = ? AND "row" = ? AND NOT superseded
                AND (stage = 'prepare' OR (arm IN (?, '') AND repetition = ?)) ORDER BY {_TRIAL_ORDER}""",
            (self.id, trial.row, trial.arm, trial.repetition),
        )
        steps = {step.id: step for step in map(StepRecord.load, found)}
        if any(step.status == "running" for step in steps.values()) and not locking.is_held(self.folder):
            for request in self.open_requests():
                if request.step in steps:
                    steps[request.step] = steps[request.step].charged(request.charge)
        return list(steps.values())

    def open_requests(self) -> list[RequestRecord]:
        """In flight, and so in no stored sum. In a dead run, those that were."""
        query = "SELECT * FROM requests INDEXED BY open_requests WHERE run = ? AND ended_at IS NULL"
        return list(map(RequestRecord.load, self.database.execute(query, (self.id,))))

    def step(self, step_id: str) -> StepRecord | None:
        row = self.database.execute("SELECT * FROM steps WHERE run = ? AND id = ?", (self.id, step_id)).fetchone()
        return StepRecord.load(row) if row else None

    def failures(self, step_id: str) -> list[Failure]:
        """Of a step's attempts, in order."""
        query = "SELECT failure FROM attempts WHERE run = ? AND step = ? AND failure IS NOT NULL ORDER BY serial"
        return [Failure.model_validate_json(row["failure"]) for row in self.database.execute(query, (self.id, step_id))]

    def live_steps(self) -> list[StepRecord]:
        """Running, or waiting for a retry. In a dead run, those that were."""
        query = "SELECT * FROM steps INDEXED BY live_steps WHERE run = ? AND status IN ('running', 'waiting')"
        return list(map(StepRecord.load, self.database.execute(query, (self.id,))))

    def pending_steps(self, verb: str) -> list[StepRecord]:
        query = """SELECT * FROM steps WHERE run = ? AND verb = ? AND status = 'pending' AND NOT superseded
                   ORDER BY "row", arm, repetition, subject"""
        return list(map(StepRecord.load, self.database.execute(query, (self.id, verb))))

    def finished_steps(self, *, every_row: bool) -> Iterator[StepRecord]:
        """Those that succeeded: in every row, or in the rows that have trials to go."""
        query = """SELECT * FROM steps WHERE run = ?1 AND status = 'ok' AND NOT superseded AND (?2 OR "row" IN (
                       SELECT "row" FROM trials WHERE run = ?1 AND status IN ('pending', 'running')))"""
        return map(StepRecord.load, self.database.execute(query, (self.id, every_row)))

    def scratch_folders(self) -> list[Path]:
        """Of the steps that are still to do."""
        query = "SELECT scratch FROM steps WHERE run = ? AND scratch != '' AND NOT superseded"
        return [self.folder / row["scratch"] for row in self.database.execute(query, (self.id,))]

    def started_over(self, since: float) -> int:
        """How many attempts could not go on from one that was cut short."""
        query = "SELECT count(*) FROM attempts WHERE run = ? AND continued = 0 AND ended_at > ?"
        return int(self.database.execute(query, (self.id, since)).fetchone()[0])

    def attempts_after(self, serial: int) -> Iterator[tuple[int, AttemptRecord]]:
        """The attempts that ended after the one with this serial number, each with its own."""
        query = "SELECT * FROM attempts NOT INDEXED WHERE serial > ? AND run = ? ORDER BY serial LIMIT 200"
        while batch := self.database.execute(query, (serial, self.id)).fetchall():
            yield from ((row["serial"], AttemptRecord.load(row)) for row in batch)
            serial = batch[-1]["serial"]

    def latest_serial(self) -> int:
        return int(self.database.execute("SELECT coalesce(max(serial), 0) FROM attempts").fetchone()[0])

    def progress(self) -> dict[str, ArmProgress]:
        found = self.database.execute(
            """SELECT arm, count(*), sum(status IN ('done', 'unmet', 'failed')), sum(status = 'failed'), count(score),
                      total(CASE score WHEN 'true' THEN 1 ELSE CAST(score AS REAL) END)
               FROM trials WHERE run = ? GROUP BY arm ORDER BY min(position)""",
            (self.id,),
        )
        return {arm: ArmProgress(*counts) for arm, *counts in found}

    def request_stop(self, step_id: str) -> None:
        """Ask the coordinator, in whichever process, to stop one step. It goes by a file, as readers don't write."""
        (self.folder / STOP_REQUESTS).mkdir(exist_ok=True)
        (self.folder / STOP_REQUESTS / step_id).touch()


# MERGED: A run's steps in brief, for a reader that must keep up with tens of thousands of them.


class StepSummary(NamedTuple):
    position: int  # grows with every save, in whichever run
    id: str
    row: str
    arm: str
    phase: str
    round: int
    agent: str
    persona: str
    status: str
    open_calls: int
    started_at: float


_COLUMNS = """rowid, id, "row", arm, phase, round, coalesce(agent, ''), coalesce(persona, ''), status, open_calls,
    coalesce(started_at, 0)"""


def latest(run: RunReader) -> int:
    return int(run.database.execute("SELECT coalesce(max(rowid), 0) FROM steps").fetchone()[0])


def saved_after(run: RunReader, position: int) -> list[StepSummary]:
    """In the order of saving. Saving a step replaces its row, which gives it the highest rowid."""
    source = "steps NOT INDEXED" if position else "steps"
    query = f"SELECT {_COLUMNS} FROM {source} WHERE run = ? AND rowid > ? AND NOT superseded"
    found = run.database.execute(query, (run.id, position))
    return sorted(StepSummary._make(sys.intern(it) if isinstance(it, str) else it for it in row) for row in found)


# MERGED: The few columns of many steps that the table of teams needs. Whole records would take several times as
# MERGED: long.


class BriefStep(NamedTuple):
    id: str
    seat: str
    fields: dict[str, Any]
    failure_kind: FailureKind | None  # if the step failed
    calls: int
    cost_usd: float | None


def steps(run: RunReader, arm: str, phase: str) -> dict[TrialKey, list[BriefStep]]:
    """Each trial's steps in the first round of a phase, in the order of the team."""
    found = run.database.execute(
        """SELECT "row", repetition, id, seat, fields,
                  CASE status WHEN 'failed' THEN json_extract(failure, '$.kind') END,
                  attempts, CASE open_calls WHEN 0 THEN known_cost_usd END
           FROM steps WHERE run = ? AND arm = ? AND phase = ? AND stage = 'solve' AND round = 1 AND NOT superseded
           ORDER BY member""",
        (run.id, arm, phase),
    )
    by_trial: dict[TrialKey, list[BriefStep]] = {}
    for row, repetition, id, seat, fields, *rest in found:
        by_trial.setdefault((row, arm, repetition), []).append(BriefStep(id, seat, json.loads(fields), *rest))
    return by_trial


# MERGED: Finding out that files of a run have been deleted or cut short since it stored them.


def check(run: RunReader, *, finished_rows: bool) -> None:
    """Raises UsageError. Unless `finished_rows`, only the rows that have trials to go are looked at."""
    trials, seen = run.trials(), 0
    wanted = {trial.row for trial in trials if finished_rows or trial.status in ("pending", "running")}
    for row in run.rows():
        seen += 1
        for version in row.inputs.values() if row.id in wanted else ():
            _need(run, version.folder and version.path)
    if seen < len({trial.row for trial in trials}):
        raise run.damaged(f"{run.folder / ROWS_FILE} is cut short")
    for step in run.finished_steps(every_row=finished_rows):
        if not step.is_decision:  # whose files are written anew
            for path in (*step.files.values(), step.version.folder if step.version else None):
                _need(run, path)


def notice(run: RunReader) -> str:
    """Empty for a sound run. An experiment's figures need no files, so those of its finished rows may go."""
    try:
        check(run, finished_rows=not run.workflow.experiment or not (run.folder / "steps").exists())
    except UsageError as error:
        return str(error)
    return ""


def _need(run: RunReader, path: str | None) -> None:
    if path and not os.path.lexists(run.folder / path):
        raise run.damaged(f"{run.folder / path} is missing")
