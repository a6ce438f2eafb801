"""`ask`: each member of a team gets the prompt."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Tag, model_validator

from agentteam.agents.api_messages import is_media
from agentteam.core.errors import UsageError
from agentteam.core.model import Address, Effort, Member, Tool
from agentteam.core.seeds import shuffled
from agentteam.language import lookup
from agentteam.language.lookup import PLAIN
from agentteam.language.phases.sandboxed import SandboxedPhase
from agentteam.language.pipeline import PhaseContext, Pipeline, Problem, Scope, TeamRequest
from agentteam.language.state import Task
from agentteam.language.values import ITEM, Many, Members, empty_if_null, names, of_item, render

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
    def team_request(self) -> TeamRequest | None:
        return self.ask if isinstance(self.ask, TeamRequest) else None

    @property
    def persona_names(self) -> tuple[str, ...]:
        return self.personas

    @property
    def tool_names(self) -> tuple[Tool, ...]:
        return self.tools

    @property
    def team_size(self) -> tuple[int, int]:
        size = min(1, len(self.members)) if self.take_turns else len(self.members)
        if isinstance(self.ask, TeamRequest):
            return min(size, self.ask.at_least), min(size, self.ask.at_most or size)
        return size, size

    @property
    def uses(self) -> list[str]:
        return [*names(self.prompt), *names(self.system), *super().uses]

    @property
    def hides_own(self) -> bool:
        return self.hide_own

    @property
    def summary(self) -> str:
        if isinstance(self.ask, TeamRequest):
            return f"the broker's choice from {', '.join(map(str, self.members))}"
        team = (f"{member}:{count}" if count > 1 else str(member) for member, count in Counter(self.ask).items())
        return ", ".join(team) + (" in turn" if self.take_turns else "")

    def most_calls(self, pipeline: Pipeline, free: Collection[str]) -> tuple[int, int]:
        paid = sum("image" in self.tools or str(member) not in free for member in self.members)
        steps = min(self.team_size[1], paid) * pipeline.most_items(self)
        return steps, steps * (1 + self.most_retries(transient=True))

    def fewest_calls(self, pipeline: Pipeline) -> int:
        return self.fewest_steps(pipeline)

    def is_off(self, pipeline: Pipeline, values: Mapping[str, Any]) -> bool:
        return not self.members

    def check(self, scope: Scope) -> Iterator[Problem]:
        yield from self._check_team(scope)
        source = self.for_each and scope.before.get(self.for_each.phase)
        listed = source.fields(scope.pipeline).get(self.for_each.field or "") if source and self.for_each else None
        for key, text in (("prompt", self.prompt), ("system", self.system)):
            yield from ((key, problem) for problem in scope.check_template(text, listed))
        yield from super().check(scope)
        for index, name in enumerate(self.personas):
            try:
                scope.personas[name] = lookup.persona(name, scope.folder)
            except UsageError as error:
                yield ("personas", index), str(error)

    def _check_team(self, scope: Scope) -> Iterator[Problem]:
        edited = scope.pipeline.inputs.get(self.edits or "")
        edits_more_than_text = edited and not edited.type.editable_without_tools
        needs_tools = self.tools or edits_more_than_text or any(map(is_media, self.writes))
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
        team, personas = (
            context.broker(self.ask, self.personas) if isinstance(self.ask, TeamRequest) else (self.ask, ())
        )
        seated = assign(self, team, context.seed, context.at, personas)
        return [
            Task("", it.index, it.member, it.seat, it.persona, tools=self.tools, effort=self.effort) for it in seated
        ]

    def worded(self, task: Task, context: PhaseContext, item: object) -> Task:
        values = context.values if ITEM in context.values else {**of_item(item), **context.values}
        system = (context.pipeline.personas.get(task.persona or ""), render(self.system, values).strip())
        return replace(task, prompt=render(self.prompt, values), system="\n\n".join(filter(None, system)))


@dataclass(frozen=True)
class Assignment:
    index: int  # the member's position in the team
    member: Member
    seat: str
    persona: str


def assign(
    phase: AskPhase, team: Sequence[Member], seed: int, at: Address, bound: Sequence[str] = ()
) -> list[Assignment]:
    """Decide who takes part in this round, and with which persona.

    The choices depend on the seed and not on the arm, so all arms meet the same conditions. `bound` holds any personas
    that the broker has assigned.
    """
    available = phase.personas or (PLAIN,)
    if phase.take_turns:
        order = shuffled(range(len(team)), seed, "turns", at.row, at.repetition, at.phase)
        order = sorted(order) if phase.take_turns == "in_order" else order
        turn = at.round - 1
        personas = {order[turn % len(team)]: available[turn % len(available)]}
    else:
        personas = dict(enumerate(bound or _shuffled_personas(available, len(team), seed, at)))
    seats = _seats(team)
    return [Assignment(index, team[index], seats[index], persona) for index, persona in personas.items()]


def _shuffled_personas(names: Sequence[str], count: int, seed: int, at: Address) -> list[str]:
    """Deal out whole sets of personas first, so that none is used twice while another is unused."""
    where = (at.row, at.repetition, at.phase, at.round)
    whole, rest = divmod(count, len(names))
    return shuffled([*names] * whole + shuffled(names, seed, "deck", *where)[:rest], seed, "personas", *where)


def _seats(team: Sequence[Member]) -> list[str]:
    """Number the members of one name, as in `ann#1` and `ann#2`."""
    seen: Counter[Member] = Counter()
    seats = []
    for member in team:
        seen[member] += 1
        seats.append(f"{member}#{seen[member]}")
    return seats
