"""The records in the store. Each is one row of its table, and its paths are relative to the run's folder."""

import json
import sqlite3
import time
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, Literal, Self

from pydantic import Field

from agentteam.core.model import Charge, Failure, Frozen, InputVersion, Member, StepOutput, Tokens
from agentteam.core.text import dollars
from agentteam.language.lookup import PLAIN
from agentteam.language.phases import KINDS
from agentteam.language.phases.sandboxed import SandboxedPhase

RunStatus = Literal["running", "done", "failed", "unmet", "paused", "interrupted"]
Stage = Literal["prepare", "solve", "judge"]
ScoreValue = bool | float | None
NO_BUDGET = "none"
LEFT_OUT = "The row was left out: "
# Two groups of a step's failures.
TRANSIENT = ("startup", "overload", "dropped")  # These are not the agent's fault.
REFUSALS = ("auth", "model", "quota")  # No retry can fix these.

_ENCODER = json.JSONEncoder(ensure_ascii=False)


def _encode(value: object) -> str:
    """Encode as JSON. A path that isn't UTF-8 holds lone surrogates, which SQLite accepts only as JSON escapes."""
    return _ENCODER.encode(value).encode(errors="backslashreplace").decode()


class Record(Frozen):
    table: ClassVar[str]
    json_columns: ClassVar[tuple[str, ...]] = ()

    def save(self, database: sqlite3.Connection, **more: Any) -> None:
        values = self.model_dump(mode="json") | more
        for column in self.json_columns:
            values[column] = None if values[column] is None else _encode(values[column])
        database.execute(_upsert(self.table, tuple(values)), tuple(values.values()))

    @classmethod
    def load(cls, row: sqlite3.Row) -> Self:
        values = {name: row[name] for name in cls.model_fields}
        try:
            for column in cls.json_columns:
                values[column] = None if values[column] is None else json.loads(values[column])
            return cls.model_validate(values)
        except ValueError as error:  # SQLite itself doesn't notice damage inside a long value
            raise sqlite3.DatabaseError(f"a record among its {cls.table} is malformed") from error


@cache
def _upsert(table: str, columns: tuple[str, ...]) -> str:
    names = ", ".join(f'"{column}"' for column in columns)
    return f"INSERT OR REPLACE INTO {table} ({names}) VALUES ({', '.join('?' * len(columns))})"


class Options(Frozen):
    """How a run is carried out. None of it changes what a step sees, so `resume` may change any of it."""

    jobs: int = Field(8, ge=1)
    budget: float | None = Field(None, ge=0, allow_inf_nan=False)
    budget_is_default: bool = False  # if so, it counts only known costs that no login covers
    max_calls: int | None = Field(None, ge=0)
    sandbox: str = "auto"
    profile: str | None = None
    env: tuple[str, ...] = ()  # These three add to what the configuration grants to every step.
    mounts: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    wait: bool = False
    scheduler: str | None = None
    copy_to: str | None = None

    def changed(self, flags: Mapping[str, Any]) -> Self:
        """Apply the user's flags. A budget of None leaves the budget as it is, and "none" lifts it."""
        changes = {name: value for name, value in flags.items() if name != "budget"}
        if (budget := flags.get("budget")) is not None:
            changes |= {"budget": None if budget == NO_BUDGET else budget, "budget_is_default": False}
        return self.model_validate(dict(self) | changes)


class Costs(Frozen):
    known_cost_usd: float = 0
    estimated_cost_usd: float = 0  # the part of the known cost that rests on estimated token counts
    open_calls: int = 0  # the number of calls whose cost is unknown or not yet known

    @property
    def cost_usd(self) -> float | None:
        return None if self.open_calls else self.known_cost_usd

    @property
    def counted_usd(self) -> float:
        return self.known_cost_usd - self.estimated_cost_usd

    @property
    def cost_text(self) -> str:
        return dollars(self.known_cost_usd, complete=not self.open_calls, estimated=self.estimated_cost_usd)


class RunRecord(Record, Costs):
    table = "runs"
    json_columns = ("options", "delivery", "versions", "logins", "tokens")

    id: str
    workflow: str
    title: str  # the user's own words, or the name of the image or dataset
    seed: int
    rehearsal: bool
    command: str = "run"  # the command that started it, which also presents its result
    delivery: dict[str, Any] = {}  # that command's own notes, such as where the result goes
    options: Options = Options()
    sandbox: str = ""  # the back end in use; stays `none` once any step had none
    versions: dict[str, str] = {}  # agent -> version of its CLI
    logins: tuple[str, ...] = ()  # the agents that began on a subscription
    status: RunStatus = "running"
    reason: str = ""  # why it is paused or waiting, and how to go on
    gradings: int = 1  # `regrade` adds one
    created_at: float
    resumed_at: float  # when the run was last started or resumed
    ended_at: float | None = None
    calls: int = 0  # the number of attempts by agents
    tokens: Tokens = Tokens()
    login_cost_usd: float = 0  # the part of the known cost that subscriptions cover

    @property
    def budgeted_usd(self) -> float:
        """The spending so far that counts against the budget."""
        return self.known_cost_usd - (self.login_cost_usd if self.options.budget_is_default else 0)

    @property
    def guessed_usd(self) -> float:
        """A guess at the cost of the calls that are in flight or were cut short: each counts as an average call."""
        return self.open_calls * self.known_cost_usd / max(self.calls - self.open_calls, 1)


class Row(Frozen):
    """One task. Rows are kept in the run's `rows.jsonl`."""

    id: str
    inputs: dict[str, InputVersion]
    columns: dict[str, str] = {}  # what only judges and scores may see, such as the reference
    other_columns: dict[str, str] = {}  # the rest of the dataset's row, which only reports use


class TrialRecord(Record):
    table = "trials"
    json_columns = ("score", "files", "fields", "also_scores", "notes")

    row: str
    arm: str
    repetition: int = 1
    position: int  # its place in the run
    status: Literal["pending", "running", "done", "unmet", "failed"] = "pending"
    error: str | None = None  # why it failed or, if it didn't, why it is ungraded
    score: ScoreValue = None
    files: dict[str, str] = {}  # this and `fields` are the trial's result
    fields: dict[str, Any] = {}
    also_scores: dict[str, ScoreValue] = {}  # by step id
    notes: tuple[str, ...] = ()  # such as a lost member, the broker's choice, or why the rounds ended
    ended_at: float | None = None

    @property
    def left_out(self) -> str | None:
        """Why the experiment's `only_if` left this trial's row out, if it did."""
        return next((note.removeprefix(LEFT_OUT) for note in self.notes if note.startswith(LEFT_OUT)), None)


class StepRecord(Record, StepOutput, Costs):
    table = "steps"
    json_columns = ("failure", "inbox", "files", "fields", "version", "tokens", "refused_hosts")

    row: str
    arm: str
    repetition: int
    member: int
    subject: str
    stage: Stage
    sequence: int  # its place among the steps of its trial
    verb: str  # the kind of its phase
    agent: str | None = None  # None unless its phase is an `ask`
    persona: str | None = None
    model: str | None = None
    served_model: str | None = None
    status: Literal["pending", "running", "waiting", "ok", "failed"] = "pending"  # `waiting` means for a retry
    failure: Failure | None = None  # of the latest attempt
    attempts: int = 0
    tokens: Tokens | None = None  # this, its cost and its seconds are sums over all attempts
    seconds: float = 0
    refused_hosts: tuple[str, ...] = ()
    searched: bool = False
    folder: str = ""  # of the latest attempt: prompt.md, system.md, transcript.txt, stderr.txt, files/
    scratch: str = ""  # while it runs, its working directory is `work` in here
    started_at: float | None = None  # of the latest attempt
    activity: str = ""
    signature: str = ""  # a hash of all that could change its result, by which a later run can reuse it
    reused_from: str = ""  # the run that it was taken from, which paid for it

    def charged(self, charge: Charge) -> Self:
        """Return the step with one more request added to its totals."""
        cost = charge.cost_usd or 0
        sums = {
            "tokens": (self.tokens or Tokens()) + charge.tokens if charge.tokens != Tokens() else self.tokens,
            "known_cost_usd": round(self.known_cost_usd + cost, 10),
            "estimated_cost_usd": round(self.estimated_cost_usd + cost * charge.estimated, 10),
            "open_calls": min(self.open_calls + (charge.cost_usd is None), self.attempts),
        }
        return self.model_copy(update=sums)

    @property
    def has_ended(self) -> bool:
        return self.status in ("ok", "failed")

    @property
    def outcome(self) -> tuple[bool, str]:
        """Whether the step ended well, and a word or two about that, such as "passed", if its kind of phase has any."""
        return KINDS[self.verb].outcome(self.fields) if self.status == "ok" else (False, "")

    @property
    def is_decision(self) -> bool:
        """Whether the step started no process, like a tally, which takes its fields and most files from other steps."""
        return not issubclass(KINDS[self.verb], SandboxedPhase)

    @property
    def who(self) -> str:
        name = self.member_name or self.verb
        return name if self.persona in (None, PLAIN) else f"{name} as {self.persona}"


class AttemptRecord(Record):
    """One attempt's prompt and reply. An attempt that was cut short by the end of the run has no record."""

    table = "attempts"
    json_columns = ("failure", "tokens")

    step: str
    number: int
    prompt: str
    reply: str
    failure: Failure | None
    tokens: Tokens | None
    cost_usd: float | None
    seconds: float
    ended_at: float
    estimated_cost_usd: float = 0
    continued: bool | None = None  # whether it continued an interrupted attempt; None if there was none


class RequestRecord(Record):
    """One request to a model. Until it has ended, its charge is an estimate that is not yet in any sum."""

    table = "requests"
    json_columns = ("charge",)

    step: str
    attempt: int
    number: int
    charge: Charge
    ended_at: float | None = None

    def ended(self, charge: Charge) -> Self:
        return self.model_copy(update={"charge": charge, "ended_at": time.time()})


class ChosenTeam(Frozen):
    """The team that the broker chose for a request."""

    members: tuple[Member, ...]
    personas: tuple[str, ...] = ()  # one per member, or none
    explanation: str


TrialKey = tuple[str, str, int]  # row, arm, repetition
