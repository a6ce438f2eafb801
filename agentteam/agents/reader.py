"""Following a CLI's output through one attempt, to its reply, its cost and its outcome."""

import contextlib
import re
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from agentteam.agents import failures
from agentteam.agents.base import Environ, ProcessEnd
from agentteam.agents.events import Event, Record, json_record
from agentteam.agents.prices import plain_name
from agentteam.core.model import AgentResult, Failure, FailureKind, Tokens
from agentteam.core.text import one_line, well_formed

if TYPE_CHECKING:
    from agentteam.agents.cli import Cli

# Another version may shape a record otherwise. If that record mattered, the result shows a failure or no cost.
MISSHAPEN = (LookupError, TypeError, AttributeError, ValueError, RecursionError, OverflowError)
_LONGEST_REPLY = 1_000_000  # characters, of one that comes in pieces


class Reader(ABC):
    def __init__(self, cli: "Cli", environ: Environ) -> None:
        self.finished = False  # the final record has come, so there is no need to wait for the exit
        self.model = cli.model
        self.served_model: str | None = None
        self.failure: Failure | None = None
        self.reply = ""
        self.searched = False
        self.started = False
        self.answered = False  # the model has said or done something
        self.conversation = ""  # its id
        self.counted = False  # the latest record has brought `usage` up to date
        self.asking = False  # the latest record announces another request
        self._cli, self._environ = cli, environ
        self._prose = ""

    @abstractmethod
    def take(self, record: Record) -> None:
        """Note what a record says about usage, the model and how the attempt ends."""

    @abstractmethod
    def usage(self) -> tuple[Tokens | None, float | None]:
        """Tokens and dollars so far, as far as the records tell."""

    def feed(self, line: str) -> list[Event]:
        record = json_record(line)
        if record is None:
            self._prose = f"{self._prose} {line[:1000].strip()}"[-1000:].strip()
            return []
        self.started, self.counted, self.asking = True, False, False
        events = self._cli.parse(record) or []
        for event in events:
            self.searched |= event.tool in self._cli.web_tools
            self.answered |= event.kind in ("message", "reasoning", "tool_call")
            if event.kind == "message":
                self.reply = (self.reply + event.text)[-_LONGEST_REPLY:] if event.partial else event.text
        with contextlib.suppress(*MISSHAPEN):
            self.take(record)
        return events

    def result(self, end: ProcessEnd) -> AgentResult:
        failure = self.failure
        if not failure and not (self.finished and end.code in (0, None)):
            failure = self.bad_end(end)
        tokens, cost = self._spent(failed=failure is not None)
        return AgentResult(
            failure=failure,
            reply=well_formed(self.reply),
            model=one_line(self.model),
            served_model=self.served_model and one_line(self.served_model),
            tokens=tokens,
            cost_usd=cost,
            searched=self.searched,
        )

    def _spent(self, failed: bool) -> tuple[Tokens | None, float | None]:
        if not self.started:  # each CLI prints a record before its first request, if it prints records at all
            return (None, None) if self._prose else (Tokens(), 0.0)
        with contextlib.suppress(*MISSHAPEN):
            tokens, cost = self.usage()
            if failed or (tokens and tokens.input):  # an answer from no tokens means that nobody counted
                return tokens, None if cost is None else float(cost)
        return None, None

    def bad_end(self, end: ProcessEnd) -> Failure:
        """The process ended without a closing record that explains it."""
        if end.code is None and not self._prose:
            return self.explain("crash", "it was ended before it finished")
        if self._prose and not self.started:
            notice = self.classify(self._prose)
            if notice.kind == "quota" and end.code:
                return notice
            return self.explain(
                "crash",
                f'it printed text where JSON events were due: "{one_line(self._prose, 200)}"',
                f"The transcript has all of it. The tested version is {self._cli.tested}.",
            )
        ending = f"it exited with status {end.code} " + ("before it finished" if self.started else "at its start")
        last_words = failures.last_words(end.stderr)
        cause = failures.classify(last_words) or failures.Cause("crash" if self.started else "startup")
        return self.explain(cause.kind, f"{ending}: {last_words}" if last_words else ending, cause.fix)

    def classify(self, message: str, status: int | None = None, otherwise: FailureKind = "crash") -> Failure:
        cause = failures.classify(message, status) or failures.Cause(otherwise)
        return self.explain(cause.kind, message, cause.fix)

    def explain(self, kind: FailureKind, message: str, fix: str = "") -> Failure:
        return failures.explain(kind, self._cli.title, message, fix or self._cli.fix(kind, self._environ))

    def answered_by(self, model: str) -> None:
        if plain_name(model) != plain_name(self.model):
            self.served_model = model


def is_alias(model: str) -> bool:
    """Such as `opus`, `sonnet[1m]` or `flash`, which the CLI turns into a model of its choice."""
    return not re.search(r"\d", plain_name(model)) or model.startswith("auto")
