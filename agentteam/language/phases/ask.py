"""`ask`: each member of a team gets the prompt."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from agentteam.core.errors import UsageError
from agentteam.core.model import Address, Effort, Frozen, Member, Tool
from agentteam.core.seeds import shuffled
from agentteam.language import lookup
from agentteam.language import values as template
from agentteam.language.lookup import PLAIN
from agentteam.language.phases.base import PhaseContext, Problem, Task
from agentteam.language.phases.sandboxed import SandboxedPhase
from agentteam.language.values import Duration, Many, Members, empty_if_null

# MERGED: `ask`: each member of a team gets the prompt.


if TYPE_CHECKING:
    from agentteam.language.check import Scope
    from agentteam.language.resolved import Pipeline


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


class AskPhase(SandboxedPhase):
    verb = "ask"
    usual_retries = 2

    ask: Team
    prompt: str = ""
    system: Annotated[str, empty_if_null("")] = ""
    personas: Annotated[tuple[str, ...], Many] = ()
    take_turns: bool | Literal["in_order"] = False
    hide_own: bool = False
    tools: Annotated[tuple[Tool, ...], Many] = ()
    effort: Effort | None = None

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if not (self.prompt.strip() or self.system.strip() or self.personas or self.reads):
            raise ValueError(f"phase '{self.name}' asks nothing. Add a prompt.")
        return self

    @property
    def members(self) -> tuple[Member, ...]:
        return self.ask.choose_from if isinstance(self.ask, TeamRequest) else self.ask

    @property
    def team_size(self) -> tuple[int, int]:
        size = min(1, len(self.members)) if self.take_turns else len(self.members)
        if isinstance(self.ask, TeamRequest):
            return min(size, self.ask.at_least), min(size, self.ask.at_most or size)
        return size, size

    @property
    def uses(self) -> list[str]:
        return [*template.names(self.prompt), *template.names(self.system), *super().uses]

    @property
    def hides_own(self) -> bool:
        return self.hide_own

    @property
    def summary(self) -> str:
        if isinstance(self.ask, TeamRequest):
            return f"the broker's choice from {', '.join(map(str, self.members))}"
        team = (f"{member}:{count}" if count > 1 else str(member) for member, count in Counter(self.ask).items())
        return ", ".join(team) + (" in turn" if self.take_turns else "")

    def is_off(self, pipeline: "Pipeline", values: Mapping[str, Any]) -> bool:
        return not self.members

    def check(self, scope: "Scope") -> Iterator[Problem]:
        yield from self._check_team(scope)
        for key, text in (("prompt", self.prompt), ("system", self.system)):
            yield from ((key, problem) for problem in scope.check_template(text))
        yield from super().check(scope)
        for index, name in enumerate(self.personas):
            try:
                scope.personas[name] = lookup.persona(name, scope.folder)
            except UsageError as error:
                yield ("personas", index), str(error)

    def _check_team(self, scope: "Scope") -> Iterator[Problem]:
        edited = scope.pipeline.inputs.get(self.edits or "")
        draws = any(name.lower().endswith((".png", ".jpg", ".jpeg", ".webp", ".gif", ".pdf")) for name in self.writes)
        needs_tools = bool(draws or self.tools or (edited and edited.kind not in ("text", "file")))
        for member in dict.fromkeys(self.members):
            try:
                if not scope.config.agent(member).capabilities.tools and needs_tools:
                    yield (
                        "ask",
                        f"'{member}' is an api agent, which can edit only text and has no tools. Ask a CLI agent.",
                    )
            except UsageError as error:
                yield "ask", str(error)

    async def plan(self, context: PhaseContext) -> Sequence[Task]:
        team, personas = context.broker(self) if isinstance(self.ask, TeamRequest) else (self.ask, ())
        prompt, system = template.render(self.prompt, context.values), template.render(self.system, context.values)
        return [
            Task(
                prompt,
                each.index,
                each.member,
                each.seat,
                each.persona,
                system="\n\n".join(filter(None, (context.pipeline.personas.get(each.persona), system.strip()))),
                tools=self.tools,
                effort=self.effort,
            )
            for each in assign(self, team, context.seed, context.at, personas)
        ]


# MERGED: Who takes part in a phase, as whom. The arm is left out of every draw, so arms meet the same conditions.


if TYPE_CHECKING:
    pass


@dataclass(frozen=True)
class Assignment:
    index: int  # in the team
    member: Member
    seat: str
    persona: str


def assign(
    phase: "AskPhase", team: Sequence[Member], seed: int, at: Address, bound: Sequence[str] = ()
) -> list[Assignment]:
    """`bound` are personas that the broker has already given out, one per member."""
    names = phase.personas or (PLAIN,)
    if phase.take_turns:
        order = shuffled(range(len(team)), seed, "turns", at.row, at.repetition, at.phase)
        order = sorted(order) if phase.take_turns == "in_order" else order
        turn = at.round - 1
        personas = {order[turn % len(team)]: names[turn % len(names)]}
    else:
        personas = dict(enumerate(bound or _shuffled_personas(names, len(team), seed, at)))
    seats = _seats(team)
    return [Assignment(index, team[index], seats[index], persona) for index, persona in personas.items()]


def _shuffled_personas(names: Sequence[str], count: int, seed: int, at: Address) -> list[str]:
    """Whole sets first, so that no persona comes twice while another is missing."""
    where = (at.row, at.repetition, at.phase, at.round)
    whole, rest = divmod(count, len(names))
    return shuffled([*names] * whole + shuffled(names, seed, "deck", *where)[:rest], seed, "personas", *where)


def _seats(team: Sequence[Member]) -> list[str]:
    seen: Counter[Member] = Counter()
    seats = []
    for member in team:
        seen[member] += 1
        seats.append(f"{member}#{seen[member]}")
    return seats
