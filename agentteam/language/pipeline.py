"""The interface that every kind of phase implements, and the three objects that a phase is handed.

`Pipeline` is the list that the phase stands in, `Scope` checks the names that it uses, and `PhaseContext` holds what
it needs to plan one round. The kinds of phase are in `phases/`.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from agentteam.agents import contract
from agentteam.config import Config
from agentteam.core.errors import did_you_mean
from agentteam.core.model import EMPTY, UNCHANGED, Address, FieldType, Frozen, Member, StepOutput, Tool
from agentteam.core.seeds import shuffled
from agentteam.core.yamlfile import Document, Place
from agentteam.language import values
from agentteam.language.state import Decision, Decisions, Task, TrialState
from agentteam.language.values import (
    Condition,
    Conditions,
    DeclaredInput,
    Duration,
    ForEach,
    Many,
    Members,
    Name,
    Reference,
)

MAX_ROUNDS = 1000
RESULT = "result"  # the name under which a judge reads whatever the arm delivers
Problem = tuple[str | Place, str]  # the key at fault, and the cause with its fix


class TeamRequest(Frozen):
    """Asks the broker for a team."""

    choose_from: Members = Field(min_length=1)
    budget: float | None = Field(None, ge=0)  # US dollars per trial
    time: Duration | None = None  # per trial
    at_least: int = Field(1, ge=1)
    at_most: int | None = Field(None, ge=1)

    def key(self) -> dict[str, Any]:
        """The key under which the chosen team is stored. If it changed, a resumed run would get a new team."""
        return self.model_dump(include={"choose_from", "budget", "time", "at_least", "at_most"})


class Phase(Frozen):
    """A subclass is a kind of phase, and its pydantic fields are the keys that the kind takes."""

    verb: ClassVar[str]
    own_fields: ClassVar[Mapping[str, FieldType]] = {}  # the fields that the phase always yields
    own_files: ClassVar[tuple[str, ...]] = ()

    name: Name
    when: Conditions = ()

    @abstractmethod
    def check(self, scope: "Scope") -> Iterator[Problem]:
        """Yield a problem for each name that the phase uses and the scope doesn't have."""

    @abstractmethod
    async def plan(self, context: "PhaseContext") -> Sequence[Task] | Decision | Decisions | None:
        """Return tasks to run in sandboxes, a decision that needs no process, or None to skip the phase.

        It is called again on every resume, and must give the same plan.
        """

    def fields(self, pipeline: "Pipeline") -> dict[str, FieldType]:
        """The fields that its steps yield."""
        return dict(self.own_fields)

    def is_off(self, pipeline: "Pipeline", values: Mapping[str, Any]) -> bool:
        """Whether it has nothing to do, as with an empty team. `values` are the settings and inputs known so far."""
        return False

    def most_steps(self, pipeline: "Pipeline") -> int:
        """How many steps it can have in one round."""
        return 1

    def fewest_steps(self, pipeline: "Pipeline") -> int:
        """The fewest steps that it has in a round in which it runs and nothing fails."""
        return self.most_steps(pipeline)

    def most_calls(self, pipeline: "Pipeline", free: Collection[str]) -> tuple[int, int]:
        """The most calls to agents in one round, without and with retries. The `free` members are not counted."""
        return 0, 0

    def fewest_calls(self, pipeline: "Pipeline") -> int:
        return 0

    def needed(self, steps: int) -> int:
        """How many of its steps must succeed."""
        return steps

    def chooses_from(self, pipeline: "Pipeline") -> Sequence["Phase"]:
        """The phases whose work it chooses a winner from, if it is that kind of phase."""
        return ()

    def counted_ballots(self, pipeline: "Pipeline") -> Sequence[Reference]:
        """The fields that hold the ballots which it counts, if it counts any."""
        return ()

    @property
    def members(self) -> tuple[Member, ...]:
        """Everyone who may be asked."""
        return ()

    @property
    def team_request(self) -> TeamRequest | None:
        """What it asks of the broker, if its team is chosen during the run."""
        return None

    @property
    def persona_names(self) -> tuple[str, ...]:
        return ()

    @property
    def tool_names(self) -> tuple[Tool, ...]:
        return ()

    @property
    def read_names(self) -> tuple[str, ...]:
        """The inputs, phases and files that go into its inbox."""
        return ()

    @property
    def uses(self) -> list[str]:
        """The names of all inputs, settings and phases that it takes anything from."""
        return list(self.read_names)

    @property
    def written_files(self) -> tuple[str, ...]:
        return ()

    @property
    def edited_input(self) -> str | None:
        return None

    @property
    def picks_from(self) -> str | None:
        """The phase whose edits it chooses among."""
        return None

    @property
    def goes_through(self) -> tuple[ForEach, int | None] | None:
        """The list or the edits for each of which it has a step, and the most records that the list may hold."""
        return None

    def has_result(self, fields: Mapping[str, Any]) -> bool:
        """Whether a step that succeeded with these fields has any work to deliver."""
        return True

    @property
    def summary(self) -> str:
        """A few words for the outline that `agentteam check` prints."""
        return self.verb

    @classmethod
    def outcome(cls, fields: Mapping[str, Any]) -> tuple[bool, str]:
        """For the screen: whether a finished step's fields are good news, and a word or two that describes them."""
        return True, ""


class Rounds(Frozen):
    min: int = Field(1, ge=0)
    max: int = Field(ge=0, le=MAX_ROUNDS)

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, data: Any) -> Any:
        return data if isinstance(data, dict | Rounds) else {"max": data}

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if "min" in self.model_fields_set and self.min > self.max:
            raise ValueError(f"at least {self.min} rounds can't fit in at most {self.max}. Change one of them.")
        return self


class Repeat(Frozen):
    repeat: Rounds
    when: Conditions = ()
    until: Conditions = ()
    stop_if: Conditions = ()  # ends the loop early, without success
    phases: tuple[Phase, ...]


def flatten(blocks: Iterable[Phase | Repeat]) -> Iterator[tuple[Phase, int]]:
    """Each phase, with the most rounds in which it can run."""
    for block in blocks:
        if isinstance(block, Repeat):
            yield from ((phase, block.repeat.max) for phase in block.phases)
        else:
            yield block, 1


class Pipeline(Frozen):
    """A list of phases, with the settings, personas and files that they use."""

    phases: tuple[Phase | Repeat, ...] = ()
    result: Annotated[tuple[str, ...], Many] = ()  # The first of these that ran is the result.
    inputs: dict[str, DeclaredInput] = {}
    settings: dict[str, Any] = {}
    personas: dict[str, str] = {}  # name -> text
    # For each `./name` under `reads`, the file's path. In a stored run, that is its frozen copy.
    files: dict[str, str] = {}
    # This is False in runs stored by 0.2.0 or earlier, which counted all items of a `for_each` together.
    tallies_each_item: bool = False

    def phase(self, name: str) -> Phase | None:
        return next((phase for phase, _ in flatten(self.phases) if phase.name == name), None)

    def before(self, phase: Phase, name: str) -> Phase | None:
        """The phase of that name, if it comes before `phase`. Following such links can never lead in a circle."""
        earlier = takewhile(lambda each: each.name != phase.name, (each for each, _ in flatten(self.phases)))
        return next((each for each in earlier if each.name == name), None)

    def can_fail(self, conditions: Iterable[Condition]) -> bool:
        """Whether any of the conditions can be false. One on a phase that is switched off is ignored."""
        return any(not (phase := self.phase(each.phase)) or not self.is_off(phase) for each in conditions)

    def rounds(self, block: Repeat) -> tuple[int, int]:
        """The fewest and the most rounds that the loop can run."""
        most = block.repeat.max
        least = min(max(block.repeat.min, 1), most) if block.until else most
        most = most if self.can_fail(block.until) else least
        return min(least, 1) if self.can_fail(block.stop_if) else least, most

    def phase_rounds(self) -> Iterator[tuple[Phase, int, int]]:
        """Each phase, with the fewest and the most rounds in which it runs."""
        for block in self.phases:
            least, most = self.rounds(block) if isinstance(block, Repeat) else (1, 1)
            for phase, _ in flatten((block,)):
                yield phase, 0 if self.can_fail((*block.when, *phase.when)) else least, most

    def fewest_outputs(self, reader: Phase, name: str) -> int:
        """How many outputs of the phase `name` the phase `reader` is certain to find, if nothing fails."""
        source = self.before(reader, name)
        sure = any(phase is source and least for phase, least, _ in self.phase_rounds())
        return source.fewest_steps(self) if source and sure and not self.is_off(source) else 0

    def most_items(self, phase: Phase) -> int:
        """How many records or edits the phase's `for_each` can go through. Without one, the phase runs once."""
        if not phase.goes_through:
            return 1
        items, most = phase.goes_through
        source = self.before(phase, items.phase)
        return source.most_steps(self) * (most or 1) if source else 1

    def longest_lists(self, phase: Phase) -> dict[str, int]:
        """The most records that each of the phase's lists may hold, because a later `for_each` goes through it."""
        limits: dict[str, int] = {}
        for each, _ in flatten(self.phases):
            if not each.goes_through or self.is_off(each):
                continue
            source, most = each.goes_through
            if source.phase == phase.name and source.field and most:
                limits[source.field] = min(most, limits.get(source.field, most))
        return limits

    def uses_candidates_of(self, phase: Phase) -> bool:
        """Whether a later phase picks one of this phase's edits, or all of them are delivered as the result."""
        return phase.name in self.result or any(each.picks_from == phase.name for each, _ in flatten(self.phases))

    def is_off(self, phase: Phase) -> bool:
        """Whether the settings leave the phase nothing to do, such as by an empty team or command."""
        return phase.is_off(self, self.settings)

    def active_phases(self) -> list[Phase]:
        return [phase for phase, rounds in flatten(self.phases) if rounds and not self.is_off(phase)]

    def first_to_ask(self) -> Phase | None:
        """The first phase with a team. Its members can't have seen each other's work yet."""
        return next((phase for phase in self.active_phases() if phase.members), None)

    def calls_and_personas(self, request: TeamRequest) -> tuple[int, tuple[str, ...]]:
        """The most calls that one member of the requested team makes, and the personas to bind to the team."""
        asking = [(it, rounds) for it, rounds in flatten(self.phases) if it.team_request == request]
        calls = sum(rounds * self.most_items(it) for it, rounds in asking)
        return calls, next((it.persona_names for it, _ in asking if it.persona_names), ())


class Scope:
    """The names that a pipeline's phases may use. Each kind of phase checks its own keys against it.

    `earlier` are the phases that ran before the pipeline. In a judge, any other unknown name is a column.
    """

    def __init__(
        self, document: Document, pipeline: Pipeline, config: Config, earlier: Mapping[str, Phase], *, judging: bool
    ) -> None:
        self.pipeline, self.config, self.judging, self.folder = pipeline, config, judging, document.path.parent
        self.phase_names = {*(phase.name for phase, _ in flatten(pipeline.phases)), *earlier, *[RESULT] * judging}
        self.problems: list[str] = []
        self.columns: list[str] = []
        self.personas: dict[str, str] = {}
        self.files: dict[str, str] = {}
        self._document, self._earlier = document, earlier
        self.before: dict[str, Phase] = {}  # the pipeline's own, up to the one being checked

    def check(self, at: Place) -> None:
        """Fills `problems`, and gathers the `columns`, `personas` and `files` that the phases name."""
        for index, block in enumerate(self.pipeline.phases):
            if isinstance(block, Repeat):
                own = {phase.name: phase for phase in block.phases}
                self._report((*at, index), self._check_when(block.when, {}))
                for inner, phase in enumerate(block.phases):
                    self._check_phase(phase, (*at, index, "phases", inner), own)
                for key, conditions in (("until", block.until), ("stop_if", block.stop_if)):
                    self._report((*at, index), self.check_conditions(key, conditions, own, "phase of this repeat"))
            else:
                self._check_phase(block, (*at, index), {})

    def _check_phase(self, phase: Phase, at: Place, same_repeat: Mapping[str, Phase]) -> None:
        if phase.name in (*self._earlier, *self.before, *self.pipeline.inputs, RESULT):
            self._report(at, [("name", f"the name '{phase.name}' is taken. Give the phase another.")])
        self._report(at, (*self._check_when(phase.when, same_repeat), *phase.check(self)))
        self.before[phase.name] = phase

    def _check_when(self, conditions: Iterable[Condition], same_repeat: Mapping[str, Phase]) -> Iterator[Problem]:
        phases = {**self._earlier, **self.before, **same_repeat}
        return self.check_conditions("when", conditions, phases, "phase that runs before this")

    def _report(self, at: Place, problems: Iterable[Problem]) -> None:
        for key, message in problems:
            self.problems.append(self._document.point((*at, key) if isinstance(key, str) else at + key, message))

    def first_read(self, phase: Phase) -> str | None:
        """The first phase that this one reads. Its ballots and letters refer to that phase's work."""
        return next((name for name in phase.read_names if name in self.phase_names), None)

    def check_editing(self, name: str) -> str | None:
        editing = [each.name for each in self.before.values() if each.edited_input]
        return None if name in editing else f"'{name}' is no earlier phase that edits. {did_you_mean(name, editing)}"

    def check_where(self, conditions: Iterable[Condition], editing: str) -> Iterator[Problem]:
        """Check that each condition is about one edit: it names the editing phase, or one with a step for each edit."""
        about = {
            name: phase
            for name, phase in self.before.items()
            if name == editing
            or (phase.goes_through and str(phase.goes_through[0]) == editing and not phase.edited_input)
        }
        return self.check_conditions("where", conditions, about, f"phase with 'for_each: {editing}'")

    def field(self, reference: Reference, phases: Mapping[str, Phase], what: str) -> tuple[FieldType | None, str]:
        """The field's type, or else None and what is wrong. `what` describes the `phases` that may be named."""
        if reference.phase not in phases:
            return None, f"'{reference.phase}' is no {what}. {did_you_mean(reference.phase, phases)}"
        phase = phases[reference.phase]
        fields = phase.fields(self.pipeline)
        if isinstance(reference, Condition) and phase.edited_input:
            fields = {UNCHANGED: "boolean", EMPTY: "boolean", **fields}
        hint = did_you_mean(reference.field, fields)
        return fields.get(reference.field), f"'{reference.phase}' returns no field '{reference.field}'. {hint}"

    def check_template(self, text: str, listed: FieldType | None = None) -> Iterator[str]:
        """Check the `$names` in a prompt. `listed` is the type of the list that the phase goes through, if any."""
        inputs, settings = self.pipeline.inputs, self.pipeline.settings
        for name in values.names(text):
            if name == values.ITEM and isinstance(listed, list) and name not in (*inputs, *settings):
                fields = listed[0] if isinstance(listed[0], dict) else {}
                for field in (each for each in values.item_fields(text) if each not in fields):
                    yield f"the list's entries have no field '{field}'. {did_you_mean(field, fields)}"
            elif name in inputs and not inputs[name].type.is_text:
                yield f"'${name}' is no text. List {name} under 'reads' instead."
            elif name not in inputs and name not in settings:
                if self.judging:
                    self.columns.append(name)
                else:
                    hint = did_you_mean(name, [*inputs, *settings])
                    yield f"'${name}' is no input or setting. {hint} A dollar sign is written $$."
        for name in values.braced_names(text):
            if name in inputs or name in settings or self.judging:
                yield f"'${{{name}}}' is never filled in. Write ${name}, or $${{{name}}} for this very text."

    def check_conditions(
        self, key: str, conditions: Iterable[Condition], phases: Mapping[str, Phase], what: str
    ) -> Iterator[Problem]:
        for index, condition in enumerate(conditions):
            kind, problem = self.field(condition, phases, what)
            if kind is None:
                yield (key, index), problem
            elif condition.equals is not None:
                yield from (((key, index), problem) for problem in _check_word(condition, kind))
            elif kind not in (("boolean",) if condition.at_least is None else ("number", "fraction")):
                yield (key, index), f"'{condition}' can't hold. Name a boolean, or compare with '>=' or '=='."
            elif kind == "fraction" and (condition.at_least or 0) > 1:
                yield (key, index), f"'{condition}' can never hold. Write a fraction from 0 to 1, like 0.8."


def _check_word(condition: Condition, kind: FieldType) -> Iterator[str]:
    word, choices = str(condition.equals), contract.choices_of(kind) if isinstance(kind, str) else []
    if len(choices) > 1 and word.casefold() not in map(str.casefold, choices):
        yield f"'{condition}' can never hold, as '{word}' is none of the choices. {did_you_mean(word, choices)}"
    elif len(choices) < 2 and kind not in ("text", contract.OPTIONAL_TEXT):
        yield f"'{condition}' can't hold. '==' compares a choice or a text. Name a boolean alone, or use '>='."


@dataclass(frozen=True)
class PhaseContext:
    """One phase in one round of a trial."""

    pipeline: Pipeline
    state: TrialState
    at: Address
    seed: int
    values: Mapping[str, Any]  # what each `$name` stands for
    memory: list[Any]  # The phase may keep anything here from one round to the next.
    root: Path  # the run's folder, to which the paths of files and versions are relative
    recorded: Callable[[object, int], StepOutput | None]  # Looks up a stored decision by its basis and index.
    # Gives the team for a request, and a persona for each member if the broker has already assigned these personas.
    broker: Callable[[TeamRequest, tuple[str, ...]], tuple[Sequence[Member], Sequence[str]]]

    def read(self, path: str) -> str:
        return (self.root / path).read_text("utf-8", "replace")

    def shuffled(self, items: Sequence[str], purpose: str) -> list[str]:
        at = self.at
        return shuffled(items, self.seed, purpose, at.row, at.repetition, at.phase, at.round)
