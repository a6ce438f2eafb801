"""What the engine gives a phase to plan with, and what it takes back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentteam.core.model import Address, Effort, InputVersion, Member, StepOutput, Tool
from agentteam.core.seeds import shuffled
from agentteam.language.phases.state import TrialState

if TYPE_CHECKING:
    from agentteam.language.phases.ask import AskPhase
    from agentteam.language.resolved import Pipeline


@dataclass(frozen=True)
class PhaseContext:
    """One phase in one round of a trial."""

    pipeline: "Pipeline"
    state: TrialState
    at: Address
    seed: int
    values: Mapping[str, Any]  # what each `$name` stands for
    memory: list[Any]  # the phase's own, kept from round to round
    root: Path  # the run's folder, to which the paths of files and versions are relative
    recorded: Callable[[object, int], StepOutput | None]  # the stored decision with this basis and index, if any
    broker: Callable[["AskPhase"], tuple[Sequence[Member], Sequence[str]]]  # a team, and perhaps a persona for each

    def read(self, path: str) -> str:
        return (self.root / path).read_text("utf-8", "replace")

    def shuffled(self, items: Sequence[str], purpose: str) -> list[str]:
        at = self.at
        return shuffled(items, self.seed, purpose, at.row, at.repetition, at.phase, at.round)


@dataclass(frozen=True)
class Task:
    """Who does what in a sandbox. The engine adds the inbox, the working copy and the contract."""

    prompt: str  # without a member, a shell command
    index: int = 0  # in the team
    member: Member | None = None
    seat: str = ""
    persona: str | None = None
    system: str = ""
    tools: tuple[Tool, ...] = ()
    effort: Effort | None = None


@dataclass(frozen=True)
class Decision:
    """A step that starts no process."""

    basis: object  # all that it depends on, as JSON; hashed into the step's id
    fields: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)  # of other steps, which it passes on
    texts: Mapping[str, str] = field(default_factory=dict)  # files of its own, by name
    note: str = ""  # for the user
    error: str = ""  # why the step failed
    version: InputVersion | None = None  # the next one of its input
    refuses: str | None = None  # an input whose edits won't do: without a new version, the trial isn't done
    waiting: bool = False  # for a person, who is shown its files


@dataclass(frozen=True)
class Decisions:
    """A step for each item that a `for_each` went through."""

    each: Sequence[Decision]
