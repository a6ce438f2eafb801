"""The workflow language, once its settings are filled in."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from agentteam.model import Effort, Frozen, Member, Tool
from agentteam.workflow.values import Duration, FieldName, InputType, Many, Members, Name, Output, Returned, Until

MAX_ROUNDS = 1000
Verb = Literal["ask", "run", "tally"]
ArmName = Annotated[str, Field(coerce_numbers_to_str=True)]

_SANDBOXED = {
    "reads",
    "hide_own",
    "edits",
    "in",
    "must_change",
    "writes",
    "returns",
    "timeout",
    "silence",
    "retries",
}
_KEYS: dict[Verb, set[str]] = {
    "ask": _SANDBOXED | {"prompt", "system", "personas", "take_turns", "tools", "effort", "need"},
    "run": _SANDBOXED - {"hide_own"},
    "tally": {"rule", "same", "forget"},
}


def _empty_if_null(empty: Any) -> BeforeValidator:
    return BeforeValidator(lambda written: empty if written is None else written)


class TeamRequest(Frozen):
    """Asks the broker for a team."""

    choose_from: Members = Field(min_length=1)
    budget: float | None = Field(None, ge=0)  # US dollars per trial
    time: Duration | None = None  # per trial
    at_least: int = Field(1, ge=1)
    at_most: int | None = Field(None, ge=1)

    def key(self) -> dict[str, Any]:
        """What a stored team is found by. With another key, a resumed run would be given a new team."""
        return self.model_dump(include={"choose_from", "budget", "time", "at_least", "at_most"})


Team = Annotated[
    Annotated[Members, Tag("(Members)")] | Annotated[TeamRequest, Tag("(TeamRequest)")],
    Discriminator(lambda team: "(TeamRequest)" if isinstance(team, dict | TeamRequest) else "(Members)"),
]


class Phase(Frozen):
    name: Name
    ask: Team = ()
    run: Annotated[str, BeforeValidator(lambda text: "" if text is None else text)] = ""
    tally: FieldName | None = None
    prompt: str = ""
    system: Annotated[str, _empty_if_null("")] = ""
    personas: Annotated[tuple[str, ...], Many] = ()
    take_turns: bool = False
    rule: Literal["quadratic", "rank", "majority"] | None = None
    same: FieldName | None = None
    forget: float = Field(0.8, ge=0, lt=1)
    reads: Annotated[tuple[str, ...], Many] = ()
    hide_own: bool = False
    edits: str | None = None
    works_in: str | None = Field(None, alias="in")
    must_change: bool = False
    writes: Annotated[tuple[Output, ...], Many] = ()
    returns: Annotated[dict[Name, Returned], _empty_if_null({})] = {}
    tools: Annotated[tuple[Tool, ...], Many] = ()
    effort: Effort | None = None
    need: int | None = Field(None, ge=1)
    timeout: Duration = 3600
    silence: Duration = 1200
    retries: int | None = Field(None, ge=0, le=100)

    @property
    def verb(self) -> Verb:
        return next(verb for verb in _KEYS if verb in self.model_fields_set)

    @property
    def members(self) -> tuple[Member, ...]:
        """Everyone who may be asked."""
        return self.ask.choose_from if isinstance(self.ask, TeamRequest) else self.ask

    @model_validator(mode="before")
    @classmethod
    def _true_is_a_command(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(data.get("run"), bool):
            return data | {"run": str(data["run"]).lower()}
        return data

    @model_validator(mode="after")
    def _one_verb(self) -> Self:
        given = {"in" if key == "works_in" else key for key in self.model_fields_set} - {"name"}
        if len(given & set(_KEYS)) != 1:
            raise ValueError(f"phase '{self.name}' needs exactly one of ask, run and tally.")
        if stray := sorted(given - _KEYS[self.verb] - {self.verb}):
            raise ValueError(f"'{stray[0]}' has no meaning beside '{self.verb}' in '{self.name}'. Remove it.")
        if self.verb == "ask" and not (self.prompt.strip() or self.system.strip() or self.personas or self.reads):
            raise ValueError(f"phase '{self.name}' asks nothing. Add a prompt.")
        if self.verb == "run" and "output.txt" in self.writes:
            raise ValueError(f"output.txt holds what '{self.name}' prints. Write a file of another name.")
        if self.verb == "tally" and not (self.tally and self.rule):
            raise ValueError(f"phase '{self.name}' needs 'tally: phase.field' and a rule: quadratic, rank or majority.")
        return self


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
    until: Annotated[tuple[Until, ...], Many] = ()
    phases: tuple[Phase, ...] = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _not_nested(cls, data: Any) -> Any:
        inner = data.get("phases") if isinstance(data, dict) else None
        if isinstance(inner, list) and any(_is_repeat(block) for block in inner):
            raise ValueError("a repeat can't be nested in another. Put one after the other.")
        return data


def _is_repeat(block: Any) -> bool:
    return isinstance(block, Repeat) or (isinstance(block, dict) and ("repeat" in block or "phases" in block))


Block = Annotated[
    Annotated[Phase, Tag("(Phase)")] | Annotated[Repeat, Tag("(Repeat)")],
    Discriminator(lambda block: "(Repeat)" if _is_repeat(block) else "(Phase)"),
]
Blocks = Annotated[tuple[Block, ...], _empty_if_null(())]


def flatten(blocks: tuple[Block, ...]) -> Iterator[tuple[Phase, int]]:
    """Each phase, with the most rounds in which it can run."""
    for block in blocks:
        if isinstance(block, Repeat):
            yield from ((phase, block.repeat.max) for phase in block.phases)
        else:
            yield block, 1


class Dataset(Frozen):
    source: str | None = None
    sample: int | None = Field(None, ge=1)
    example: str | None = None
    columns: dict[str, str] = {}


class Match(Frozen):
    """A score without a judge: does the field equal the column?"""

    field: FieldName
    equals: str
    mode: Literal["text", "number", "choice"] = Field("text", alias="as")


def _score_form(score: Any) -> str:
    return "(Match)" if isinstance(score, dict | Match) else "(Rank)" if score == "rank" else "(Reference)"


Score = Annotated[
    Annotated[Match, Tag("(Match)")]
    | Annotated[Literal["rank"], Tag("(Rank)")]
    | Annotated[FieldName, Tag("(Reference)")],
    Discriminator(_score_form),
]


class Experiment(Frozen):
    dataset: Annotated[Dataset, BeforeValidator(lambda it: {"source": it} if isinstance(it, str) else it)] = Dataset()
    arms: dict[str, Annotated[dict[str, Any], _empty_if_null({})]] = {}
    prepare: Blocks = ()
    judge: Blocks = ()
    score: Score | None = None
    also_score: Annotated[tuple[FieldName, ...], Many] = ()
    ranker: Members = Field((), max_length=1)
    compare: tuple[tuple[ArmName, ArmName], ...] | None = None


class Workflow(Frozen):
    description: Annotated[str, _empty_if_null("")] = ""
    inputs: Annotated[dict[Name, InputType], _empty_if_null({})] = {}
    settings: Annotated[dict[Name, Any], _empty_if_null({})] = {}
    phases: Blocks = ()
    result: str | None = None
    experiment: Experiment | None = None
