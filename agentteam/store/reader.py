"""Reading one run, whether it is live, dead or finished."""

import json
import os
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import suppress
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

ROWS_FILE = "rows.jsonl"
SCRATCH = "scratch"
STOP_REQUESTS = "stop"
WAITING_FOR_STORE = f"{SCRATCH}/waiting"  # exists while the run waits for the locked database
_TRIAL_ORDER = "CASE stage WHEN 'prepare' THEN 0 WHEN 'solve' THEN 1 ELSE 2 END, arm = '', subject, sequence, member"


@dataclass(frozen=True)
class ArmProgress:
    trials: int
    finished: int
    failed: int
    graded: int
    total_score: float


class StepSummary(NamedTuple):
    """A step in brief, for the screen, which must keep up with tens of thousands of them."""

    position: int  # grows whenever a step of any run is saved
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


_SUMMARY = """rowid, id, "row", arm, phase, round, coalesce(agent, ''), coalesce(persona, ''), status, open_calls,
    coalesce(started_at, 0)"""


class BriefStep(NamedTuple):
    """The few columns that the table of teams needs. Loading whole records would take several times as long."""

    id: str
    seat: str
    fields: dict[str, Any]
    failure_kind: FailureKind | None  # set if the step failed
    calls: int
    cost_usd: float | None


class RunReader:
    def __init__(self, database: sqlite3.Connection, run_id: str, folder: Path) -> None:
        self.database = database
        self.id = run_id
        self.folder = folder

    def record(self) -> RunRecord:
        """Read the run's record. A run whose process died is `interrupted`, with an estimate for its open requests."""
        live = locking.is_held(self.folder)  # checked first, so that a run that ends right now doesn't look dead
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
                yield Row.model_validate_json(lines.readline())  # an empty file is damaged, and fails here
                yield from map(Row.model_validate_json, lines)
        except FileNotFoundError:
            if not self.is_pruned:
                raise self.damaged(f"{path} is missing") from None
            yield from map(Row.model_validate_json, self._kept("rows").split("\n"))
        except ValueError:
            raise self.damaged(f"{path} is cut short or overwritten") from None

    @property
    def is_pruned(self) -> bool:
        """Whether `runs --prune` has deleted its folder. Its records, its rows and its answer are kept."""
        return self.database.execute("SELECT 1 FROM pruned_runs WHERE run = ?", (self.id,)).fetchone() is not None

    @property
    def kept_answer(self) -> str:
        """The text of a pruned run's result. It is empty for an experiment, and for a run that isn't pruned."""
        return self._kept("answer")

    def _kept(self, column: str) -> str:
        found = self.database.execute(f"SELECT {column} FROM pruned_runs WHERE run = ?", (self.id,)).fetchone()
        return found[0] if found else ""

    def text(self, path: str, most_bytes: int) -> str | None:
        """Return the start of one of the run's files, or None if that is missing or is not text."""
        if not os.path.isfile(file := self.folder / path) or file.is_symlink():
            return None
        with suppress(OSError), file.open("rb") as stream:
            data = stream.read(most_bytes)
            return None if b"\0" in data else data.decode("utf-8", "replace")
        return None

    def refuse_if_pruned(self) -> None:
        if self.is_pruned:
            raise UsageError(f"Run {self.id} was pruned, so its files are gone. `agentteam show` has what is left.")

    def damaged(self, cause: str) -> UsageError:
        return UsageError(f"Run {self.id} is damaged: {cause}. Restore that from a backup, or start a new run.")

    def trials(self, row: str | None = None) -> list[TrialRecord]:
        """Return all trials, or one row's, in the order of row, repetition and arm."""
        query = "SELECT * FROM trials WHERE run = ?" + ("" if row is None else ' AND "row" = ?')
        found = self.database.execute(query, (self.id,) if row is None else (self.id, well_formed(row)))
        return sorted(map(TrialRecord.load, found), key=lambda trial: trial.position)

    def steps(self, trial: TrialRecord) -> list[StepRecord]:
        """Return a trial's steps in order, including those shared by its row, but not those that a rerun replaced."""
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
        """Return the requests that have not ended, and so are in no stored total yet."""
        query = "SELECT * FROM requests INDEXED BY open_requests WHERE run = ? AND ended_at IS NULL"
        return list(map(RequestRecord.load, self.database.execute(query, (self.id,))))

    def step(self, step_id: str) -> StepRecord | None:
        row = self.database.execute("SELECT * FROM steps WHERE run = ? AND id = ?", (self.id, step_id)).fetchone()
        return StepRecord.load(row) if row else None

    def steps_starting_with(self, prefix: str) -> list[StepRecord]:
        """Return a few of the steps whose id starts with `prefix`."""
        query = "SELECT * FROM steps WHERE run = ?1 AND id >= ?2 AND id < ?2 || char(1114111) LIMIT 5"
        return list(map(StepRecord.load, self.database.execute(query, (self.id, well_formed(prefix)))))

    def last_attempt(self, step_id: str) -> AttemptRecord | None:
        query = "SELECT * FROM attempts WHERE run = ? AND step = ? ORDER BY serial DESC LIMIT 1"
        row = self.database.execute(query, (self.id, step_id)).fetchone()
        return AttemptRecord.load(row) if row else None

    def failures(self, step_id: str) -> list[Failure]:
        """Return the failures of a step's attempts, in order."""
        query = "SELECT failure FROM attempts WHERE run = ? AND step = ? AND failure IS NOT NULL ORDER BY serial"
        return [Failure.model_validate_json(row["failure"]) for row in self.database.execute(query, (self.id, step_id))]

    def live_steps(self) -> list[StepRecord]:
        """Return the steps that are running or waiting for a retry, or that were when the run's process died."""
        query = "SELECT * FROM steps INDEXED BY live_steps WHERE run = ? AND status IN ('running', 'waiting')"
        return list(map(StepRecord.load, self.database.execute(query, (self.id,))))

    def pending_steps(self, verb: str) -> list[StepRecord]:
        query = """SELECT * FROM steps WHERE run = ? AND verb = ? AND status = 'pending' AND NOT superseded
                   ORDER BY "row", arm, repetition, subject"""
        return list(map(StepRecord.load, self.database.execute(query, (self.id, verb))))

    def finished_steps(self, *, every_row: bool) -> Iterator[StepRecord]:
        """Return the steps that succeeded, either in every row or only in the rows that have unfinished trials."""
        query = """SELECT * FROM steps WHERE run = ?1 AND status = 'ok' AND NOT superseded AND (?2 OR "row" IN (
                       SELECT "row" FROM trials WHERE run = ?1 AND status IN ('pending', 'running')))"""
        return map(StepRecord.load, self.database.execute(query, (self.id, every_row)))

    def scratch_folders(self) -> list[Path]:
        """Return the scratch folders of the unfinished steps."""
        query = "SELECT scratch FROM steps WHERE run = ? AND scratch != '' AND NOT superseded"
        return [self.folder / row["scratch"] for row in self.database.execute(query, (self.id,))]

    def started_over(self, since: float) -> int:
        """Count the attempts since that time which could not continue an interrupted attempt, and began again."""
        query = "SELECT count(*) FROM attempts WHERE run = ? AND continued = 0 AND ended_at > ?"
        return int(self.database.execute(query, (self.id, since)).fetchone()[0])

    def attempts_after(self, serial: int) -> Iterator[tuple[int, AttemptRecord]]:
        """Yield the attempts that ended after the one with this serial number, each with its own serial number."""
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
        """Ask the process that carries out the run to stop one step. Readers write no records, so this is a file."""
        (self.folder / STOP_REQUESTS).mkdir(exist_ok=True)
        (self.folder / STOP_REQUESTS / step_id).touch()

    def latest_position(self) -> int:
        return int(self.database.execute("SELECT coalesce(max(rowid), 0) FROM steps").fetchone()[0])

    def saved_after(self, position: int) -> list[StepSummary]:
        """Return the steps saved after `position`, in order. Each save gives the step a new, higher rowid."""
        source = "steps NOT INDEXED" if position else "steps"
        query = f"SELECT {_SUMMARY} FROM {source} WHERE run = ? AND rowid > ? AND NOT superseded"
        found = self.database.execute(query, (self.id, position))
        return sorted(StepSummary._make(sys.intern(it) if isinstance(it, str) else it for it in row) for row in found)

    def first_round(self, arm: str, phase: str) -> dict[TrialKey, list[BriefStep]]:
        """Return each trial's steps in the first round of a phase, in the order of the team."""
        found = self.database.execute(
            """SELECT "row", repetition, id, seat, fields,
                      CASE status WHEN 'failed' THEN json_extract(failure, '$.kind') END,
                      attempts, CASE open_calls WHEN 0 THEN known_cost_usd END
               FROM steps WHERE run = ? AND arm = ? AND phase = ? AND stage = 'solve' AND round = 1 AND NOT superseded
               ORDER BY member""",
            (self.id, arm, phase),
        )
        by_trial: dict[TrialKey, list[BriefStep]] = {}
        for row, repetition, id, seat, fields, *rest in found:
            by_trial.setdefault((row, arm, repetition), []).append(BriefStep(id, seat, json.loads(fields), *rest))
        return by_trial

    def check_files(self, *, finished_rows: bool) -> None:
        """Raise UsageError if a stored file is gone. Finished rows are checked only if `finished_rows` is true."""
        self.refuse_if_pruned()
        trials, seen = self.trials(), 0
        wanted = {trial.row for trial in trials if finished_rows or trial.status in ("pending", "running")}
        for row in self.rows():
            seen += 1
            for version in row.inputs.values() if row.id in wanted else ():
                self._need(version.folder and version.path)
        if seen < len({trial.row for trial in trials}):
            raise self.damaged(f"{self.folder / ROWS_FILE} is cut short")
        for step in self.finished_steps(every_row=finished_rows):
            if not step.is_decision:  # a replay writes a decision's files again
                for path in (*step.files.values(), step.version.folder if step.version else None):
                    self._need(path)

    def damage_notice(self) -> str:
        """Return a message if files are missing. An experiment's finished rows may lack theirs, as scores need none."""
        try:
            self.check_files(finished_rows=not self.workflow.experiment or not (self.folder / "steps").exists())
        except UsageError as error:
            return str(error)
        return ""

    def _need(self, path: str | None) -> None:
        if path and not os.path.lexists(self.folder / path):
            raise self.damaged(f"{self.folder / path} is missing")
