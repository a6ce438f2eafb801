"""The keys of a workflow file, as models that validate it once its settings are filled in."""

import operator
from functools import reduce
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from agentteam.core.answers.equality import ModeOrAuto
from agentteam.core.errors import did_you_mean
from agentteam.core.model import Frozen
from agentteam.language.phases import KINDS
from agentteam.language.pipeline import Phase, Repeat
from agentteam.language.values import Conditions, DeclaredInput, FieldName, Many, Members, Name, empty_if_null

ArmName = Annotated[str, Field(coerce_numbers_to_str=True)]


def _keys(kind: type[Phase]) -> set[str]:
    return {info.alias or name for name, info in kind.model_fields.items()}


def _one_verb(written: Any) -> Any:
    """Raise a helpful error for a phase that has no verb, several verbs, or keys of another kind of phase."""
    if not isinstance(written, dict) or _is_repeat(written):
        return written
    name, every = written.get("name", ""), set().union(*map(_keys, KINDS.values()))
    verbs = [verb for verb in KINDS if verb in written]
    if not verbs and (unknown := sorted(written.keys() - every)):
        raise ValueError(f"unknown key '{unknown[0]}'. {did_you_mean(unknown[0], every)}")
    if len(verbs) != 1:
        *others, last = KINDS
        raise ValueError(f"phase '{name}' needs exactly one of {', '.join(others)} and {last}.")
    if stray := sorted(written.keys() & every - _keys(KINDS[verbs[0]])):
        raise ValueError(f"'{stray[0]}' has no meaning beside '{verbs[0]}' in '{name}'. Remove it.")
    return written


def _class_of(block: Any) -> type[Frozen]:
    if isinstance(block, Frozen):
        return type(block)
    if _is_repeat(block):
        return RepeatBlock
    return next((kind for verb, kind in KINDS.items() if isinstance(block, dict) and verb in block), KINDS["ask"])


def _one_of(*classes: type[Frozen]) -> Any:
    """A tagged union of the classes. The tags are in brackets, so that error messages can tell them from keys."""
    union = reduce(operator.or_, (Annotated[each, Tag(f"({each.__name__})")] for each in classes))
    return Annotated[union, Discriminator(lambda block: f"({_class_of(block).__name__})"), BeforeValidator(_one_verb)]


if TYPE_CHECKING:  # A type checker can't follow a union that is built at run time.
    AnyPhase = Phase
else:
    AnyPhase = _one_of(*KINDS.values())


class RepeatBlock(Repeat):
    """A `Repeat` that can be read from a file, because it knows the kinds of phase."""

    phases: tuple[AnyPhase, ...] = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _not_nested(cls, data: Any) -> Any:
        inner = data.get("phases") if isinstance(data, dict) else None
        if isinstance(inner, list) and any(_is_repeat(block) for block in inner):
            raise ValueError("a repeat can't be nested in another. Put one after the other.")
        return data


def _is_repeat(block: Any) -> bool:
    return isinstance(block, Repeat) or (isinstance(block, dict) and ("repeat" in block or "phases" in block))


if TYPE_CHECKING:
    Block = Phase | Repeat
else:
    Block = _one_of(*KINDS.values(), RepeatBlock)
Blocks = Annotated[tuple[Block, ...], empty_if_null(())]


class Dataset(Frozen):
    source: str | None = None
    sample: int | None = Field(None, ge=1)
    example: str | None = None
    columns: dict[str, str | tuple[str, ...]] = {}  # Several columns together make an input of the type `options`.


class Match(Frozen):
    """A score without a judge: does the field equal the column?"""

    field: FieldName
    equals: str | None = None
    any_of: str | None = None
    mode: ModeOrAuto = Field("auto", alias="as")
    numbered_from: Literal[0, 1] | None = None
    tolerance: float | None = Field(None, ge=0, lt=1)  # Numbers match within this share of the reference.

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if (self.equals is None) == (self.any_of is None):
            raise ValueError("name the reference's column with 'equals', or with 'any_of' if it lists several.")
        if self.numbered_from is not None and self.mode not in ("auto", "choice"):
            raise ValueError("'numbered_from' counts options. Add 'as: choice'.")
        if self.tolerance and self.mode in ("text", "choice"):
            raise ValueError(f"'tolerance' compares numbers, and has no meaning with 'as: {self.mode}'. Remove one.")
        return self

    @property
    def column(self) -> str:
        return self.equals or self.any_of or ""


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
    arms: dict[str, Annotated[dict[str, Any], empty_if_null({})]] = {}
    prepare: Blocks = ()
    only_if: Conditions = ()  # A row is left out unless these hold after `prepare`.
    judge: Blocks = ()
    scores: Annotated[tuple[Score, ...], Many] = Field((), alias="score")  # alternatives, of which the first is used
    also_score: Annotated[tuple[FieldName, ...], Many] = ()
    ranker: Members = Field((), max_length=1)
    compare: tuple[tuple[ArmName, ArmName], ...] | None = None

    @property
    def score(self) -> Score | None:
        return self.scores[0] if self.scores else None


class Workflow(Frozen):
    description: Annotated[str, empty_if_null("")] = ""
    inputs: Annotated[dict[Name, DeclaredInput], empty_if_null({})] = {}
    settings: Annotated[dict[Name, Any], empty_if_null({})] = {}
    phases: Blocks = ()
    result: Annotated[tuple[str, ...], Many] = ()
    experiment: Experiment | None = None
