"""`tally`: counts answers or ballots, and passes on the winner's work."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from agentteam.core.answers import mathematics
from agentteam.core.answers.equality import ModeOrAuto
from agentteam.core.errors import Rejected
from agentteam.core.model import FieldType
from agentteam.language.phases import voting
from agentteam.language.phases.sandboxed import SandboxedPhase, sandboxed_before
from agentteam.language.phases.voting import STANDINGS_FILE
from agentteam.language.pipeline import Phase, PhaseContext, Pipeline, Problem, Scope
from agentteam.language.state import Decision, Decisions
from agentteam.language.values import FieldName, ForEach, Many, Reference, options_in


class TallyPhase(Phase):
    verb = "tally"
    own_fields = {"winner": "text", "scores": "scores", "support": "fraction", "settled": "boolean"}
    own_files = (STANDINGS_FILE,)

    tally: Annotated[tuple[FieldName, ...], Many] = Field(min_length=1)
    rule: Literal["quadratic", "rank", "majority"] | None = None  # Only ballots need one.
    same: FieldName | None = None
    mode: ModeOrAuto | None = Field(None, alias="as")
    forget: float = Field(0.8, ge=0, lt=1)
    ties: Literal["first"] | None = None
    need: int | None = Field(None, ge=0, le=1)

    @property
    def field(self) -> str:
        return self.tally[0].field

    @property
    def rules(self) -> voting.Rules:
        same, first_wins = self.same.field if self.same else None, self.ties == "first"
        return voting.Rules(self.field, self.rule or "majority", same, self.mode or "auto", self.forget, first_wins)

    def voters(self, pipeline: Pipeline) -> list[SandboxedPhase]:
        """The phases whose field is counted."""
        counted = (pipeline.phase(each.phase) for each in self.tally)
        return [phase for phase in counted if isinstance(phase, SandboxedPhase)]

    def counted_ballots(self, pipeline: Pipeline) -> Sequence[Reference]:
        return self.tally if any(phase.returns.get(self.field) == "ballot" for phase in self.voters(pipeline)) else ()

    def chooses_from(self, pipeline: Pipeline) -> Sequence[SandboxedPhase]:
        if not self.counted_ballots(pipeline):
            return self.voters(pipeline)
        among = next(filter(None, map(pipeline.phase, self.voters(pipeline)[0].reads)), None)
        return [among] if isinstance(among, SandboxedPhase) else []

    def fields(self, pipeline: Pipeline) -> dict[str, FieldType]:
        first, *others = [phase.returns for phase in self.chooses_from(pipeline)] or [{}]
        shared = {name: kind for name, kind in first.items() if all(each.get(name) == kind for each in others)}
        return {**shared, **self.own_fields}

    def is_off(self, pipeline: Pipeline, values: Mapping[str, Any]) -> bool:
        voters = self.voters(pipeline)
        return bool(voters) and all(pipeline.is_off(phase) for phase in voters)

    def _items_from(self, pipeline: Pipeline) -> ForEach | None:
        """The voters' `for_each`, if each of its items gets its own count. Ballots that compare edits are counted
        together.
        """
        source = next((phase.for_each for phase in self.voters(pipeline)), None)
        is_apart = source and pipeline.tallies_each_item and (source.field or not self.counted_ballots(pipeline))
        return source if is_apart else None

    def most_steps(self, pipeline: Pipeline) -> int:
        if not self._items_from(pipeline):
            return 1
        return max(phase.most_steps(pipeline) // max(1, phase.team_size[1]) for phase in self.voters(pipeline))

    def fewest_steps(self, pipeline: Pipeline) -> int:
        return 0 if self._items_from(pipeline) else 1

    def needed(self, steps: int) -> int:
        return steps if self.need is None else min(self.need, steps)

    def check(self, scope: Scope) -> Iterator[Problem]:
        countable, among = sandboxed_before(scope), self.chooses_from(scope.pipeline)
        kinds = [scope.field(each, countable, "earlier ask or run phase") for each in self.tally]
        kind, phases = kinds[0][0], [each.phase for each in self.tally]
        if problems := [problem for found, problem in kinds if found is None]:
            yield "tally", problems[0]
        elif any(each.field != self.field for each in self.tally) or any(found != kind for found, _ in kinds):
            yield "tally", "phases are counted together by one field. Give it the same name and type in each."
        elif len(set(phases)) < len(phases):
            yield "tally", "a phase would be counted twice. List each once."
        elif len({str(countable[name].for_each) for name in phases}) > 1:
            yield "tally", "each item of a 'for_each' is counted apart. Give all these phases the same 'for_each'."
        elif kind == "letter":
            yield "tally", "every member sees other letters, so they can't be counted. Return a ballot."
        elif kind == "ballot" and not self.rule:
            yield "tally", "ballots can be counted in several ways. Add a 'rule': quadratic, rank or majority."
        elif kind != "ballot" and self.rules.rule != "majority":
            yield "rule", f"the rule '{self.rule}' counts ballots, and {self.tally[0]} is none. Use 'majority'."
        elif self.mode and kind == "ballot" and not self.same:
            yield "as", "ballots aren't compared. Name the answers that are with 'same', or remove 'as'."
        elif not among:
            yield "tally", f"'{phases[0]}' must read an ask or run phase of this list, to vote on."
        elif kind == "ballot" and (first := {scope.first_read(countable[it]) for it in phases} - {among[0].name}):
            yield "tally", f"the ballots would be on '{first.pop()}'. List '{among[0].name}' first under their 'reads'."
        elif self.same:
            kind, problem = scope.field(self.same, {it.name: it for it in among}, "phase that is voted on here")
            if kind is None:
                yield "same", problem

    async def plan(self, context: PhaseContext) -> Decision | Decisions | None:
        state, among = context.state, self.chooses_from(context.pipeline)
        if not (counted := [each.phase for each in self.tally if each.phase not in state.skipped | state.off]):
            return None
        voters = tuple(output for name in counted for output in state.current(name))
        by_ballot = self.counted_ballots(context.pipeline)
        candidates = tuple(state.outputs.get(among[0].name, ())) if by_ballot else voters
        if not (source := self._items_from(context.pipeline)):
            absent = sum(state.failures.get(name, 0) for name in counted)
            return await self._decide(context, voting.VotingRound(candidates, voters, absent))
        asked = sum((Counter(state.items.get(name, {})) for name in counted), Counter[str]())
        # A list that is rewritten in each round has new items, even though their numbers stay the same.
        origin = tuple(output.id for output in state.outputs.get(source.phase, ()))
        decisions: list[Decision] = []
        for item, steps in asked.items():
            own_voters = tuple(each for each in voters if item in each.inbox)
            own = tuple(each for each in candidates if among[0].for_each != source or item in each.inbox)
            current = voting.VotingRound(own, own_voters, steps - len(own_voters), item=(item, *origin))
            decision = await self._decide(context, current, len(decisions))
            label = f"Item {item.rpartition('/')[2]} of {source}: "
            note, error = (text and label + text for text in (decision.note, decision.error))
            decisions.append(replace(decision, note=note, error=error))
        return Decisions(decisions)

    async def _decide(self, context: PhaseContext, current: voting.VotingRound, index: int = 0) -> Decision:
        rounds = [*(each for each in context.memory if each.item == current.item), current]
        context.memory.append(current)
        basis = [[step.id for step in (*each.candidates, *each.voters)] for each in rounds]
        if not current.candidates:
            among = self.chooses_from(context.pipeline)
            return Decision(basis, error=f"'{among[0].name}' has yielded nothing to choose from.")
        ties = context.shuffled([it.id for it in current.candidates], "ties")
        options = options_in(context.pipeline.inputs, context.state.inputs)
        try:
            count = partial(voting.count, self.rules, rounds, context.read, ties, options)
            result = await mathematics.in_background(count)
        except Rejected as error:
            return Decision(basis, error=str(error))
        if (stored := context.recorded(basis, index)) and any(stored.fields[k] != v for k, v in result.fields.items()):
            # The release that stored this run counted differently. Later steps were paid for on its count.
            result = voting.TallyResult(
                next(it for it in current.candidates if it.id == stored.fields["winner"]),
                stored.fields,
                context.read(stored.files[STANDINGS_FILE]),
                f"Round {len(rounds)} stays as an earlier version of agentteam counted it.",
            )
        context.memory[-1] = replace(current, winner=result.winner)
        fields = result.winner.fields | result.fields
        return Decision(basis, fields, result.winner.files, {STANDINGS_FILE: result.standings}, result.note)
