"""What reading a CLI's stream of JSON events has in common."""

import contextlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from agentteam.agents import failures
from agentteam.agents.vendors import Cli
from agentteam.config import AgentConfig
from agentteam.model import AgentResult, Failure, FailureKind, Tokens
from agentteam.text import one_line, well_formed

Event = dict[str, Any]
# Another version may shape an event otherwise. If that event mattered, the report shows a failure or no cost.
_MISSHAPEN = (LookupError, TypeError, AttributeError, ValueError)
_SUBJECTS = ("command", "file_path", "pattern", "dir_path", "query", "url", "prompt")


class EventReader(ABC):
    cli: ClassVar[Cli]

    def __init__(self, agent: AgentConfig) -> None:
        self.finished = False
        self.model = agent.model or self.cli.model
        self.served_model: str | None = None
        self.failure: Failure | None = None
        self.reply = ""
        self.searched = False
        self._key_variable = agent.key_env or self.cli.key_variables[-1]
        self._started = False
        self._prose = ""

    @abstractmethod
    def take(self, event: Event) -> str | None:
        """Note one event, and say what the agent is doing."""

    @abstractmethod
    def usage(self) -> tuple[Tokens | None, float | None]:
        """Tokens and dollars so far, as far as the events tell."""

    def feed(self, line: str) -> str | None:
        try:
            event = json.loads(line)
        except (ValueError, RecursionError):
            event = None
        if not isinstance(event, dict) or "type" not in event:
            self._prose = f"{self._prose} {line[:1000].strip()}"[-1000:].strip()
            return None
        self._started = True
        with contextlib.suppress(*_MISSHAPEN):
            return one_line(self.take(event) or "") or None
        return None

    def report(self, exit_code: int | None, stderr: str) -> AgentResult:
        failure = self.failure
        if not failure and not (self.finished and exit_code in (0, None)):
            failure = self.bad_end(exit_code, stderr)
        tokens, cost = self._spent(failed=failure is not None)
        return AgentResult(
            failure=failure,
            reply=well_formed(self.reply),
            model=self.model,
            served_model=self.served_model,
            tokens=tokens,
            cost_usd=cost,
            searched=self.searched,
        )

    def _spent(self, failed: bool) -> tuple[Tokens | None, float | None]:
        if not self._started:  # each CLI sends an event before its first request, if it sends events at all
            return (None, None) if self._prose else (Tokens(), 0.0)
        with contextlib.suppress(*_MISSHAPEN):
            tokens, cost = self.usage()
            if failed or (tokens and tokens.input):  # an answer from no tokens means that nobody counted
                return tokens, None if cost is None else float(cost)
        return None, None

    def bad_end(self, exit_code: int | None, stderr: str) -> Failure:
        """The process ended without a closing event that explains it."""
        if exit_code is None and not self._prose:
            return self.explain("crash", "it was ended before it finished")
        last_words = failures.last_words(stderr)
        if self._prose and not self._started:
            if failures.kind_of(self._prose) == "quota" and exit_code:
                return self.explain("quota", self._prose)
            return self.explain(
                "crash",
                f'it printed text where JSON events were due: "{one_line(self._prose, 200)}"',
                f"The transcript has all of it. The tested version is {self.cli.tested}.",
            )
        ending = f"it exited with status {exit_code} " + ("before it finished" if self._started else "at its start")
        kind = failures.kind_of(last_words) or ("crash" if self._started else "startup")
        return self.explain(kind, f"{ending}: {last_words}" if last_words else ending)

    def explain(self, kind: FailureKind, message: str, fix: str = "") -> Failure:
        fixes = {
            "auth": f"Log in again with `{self.cli.log_in}`, or, if it uses a key, check {self._key_variable}.",
            "model": f"Check that your account has '{self.model}', or name another as {self.cli.name}/MODEL.",
            "quota": "Wait until the allowance resets, or add credit.",
        }
        return failures.explain(kind, self.cli.title, message, fix or fixes.get(kind, ""))

    def answered_by(self, model: str) -> None:
        if _plain(model) != _plain(self.model):
            self.served_model = model


def is_alias(model: str) -> bool:
    """Such as `opus`, `sonnet[1m]` or `flash`, which the CLI turns into a model of its choice."""
    return not re.search(r"\d", _plain(model)) or model.startswith("auto")


def describe(tool: str, arguments: Mapping[str, Any]) -> str:
    subject = next((arguments[name] for name in _SUBJECTS if arguments.get(name)), "")
    return f"{tool} {subject}"


def _plain(model: str) -> str:
    """A model's name without its provider, date or variant."""
    name = model.lower().rpartition("/")[2]
    return re.sub(r"(-0)?(\[\w+\]|[-@]\d{8}|-\d{4}-\d\d-\d\d|-\d\d-\d{4}|-00\d|-latest|-customtools)*$", "", name)
