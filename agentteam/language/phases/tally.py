"""`tally`: counts answers or ballots, and passes on the winner's work.

The voting rules come first, then the text of `standings.md`, the counting of one round, and the phase itself.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from agentteam.agents.contract import RESULT_FILE
from agentteam.core.answers import equality, mathematics
from agentteam.core.answers.equality import ModeOrAuto
from agentteam.core.errors import Rejected
from agentteam.core.model import FieldType, StepOutput, is_image
from agentteam.core.text import one_line, plural
from agentteam.language.phases.sandboxed import SandboxedPhase, sandboxed_before
from agentteam.language.pipeline import Phase, PhaseContext, Pipeline, Problem, Scope
from agentteam.language.state import Decision, Decisions
from agentteam.language.values import FieldName, ForEach, Many, Reference, options_in

BUDGET = 100  # the credits on one ballot
TIE = 1e-9  # Scores this close are equal, so that rounding alone never picks a winner.

Credits = Mapping[str, float]  # the credits that one ballot gives each candidate


@dataclass(frozen=True)
class Ballot:
    voter: StepOutput
    credits: dict[str, float]  # by step id, for each candidate that the voter was shown, except its own
    comments: dict[str, str]


def read_ballots(voters: Sequence[StepOutput], field: str, candidates: Sequence[StepOutput]) -> list[Ballot]:
    """Turn each voter's letters back into step ids. Votes for a voter's own work don't count."""
    by_id = {candidate.id: candidate for candidate in candidates}
    cast = []
    for voter in voters:
        entries = voter.fields.get(field, {})
        marks = {
            step_id: entries.get(place.rpartition("/")[2], {})
            for place, step_id in voter.inbox.items()
            if step_id in by_id and not (voter.seat and by_id[step_id].seat == voter.seat)
        }
        if any(marks.values()):
            credits = {step_id: float(mark.get("credits", 0)) for step_id, mark in marks.items()}
            comments = {step_id: mark.get("comment", "") for step_id, mark in marks.items()}
            cast.append(Ballot(voter, credits, comments))
    return cast


def quadratic(credits: Credits) -> dict[str, float]:
    """A vote is the square root of the share of the credits spent on it. A ballot that overspends is scaled down."""
    unit = max([BUDGET, *map(abs, credits.values())])  # keeps the sum finite, however large the credits
    spent = max(BUDGET / unit, math.fsum(abs(each) / unit for each in credits.values()))
    return {name: math.copysign(math.sqrt(abs(each) / unit / spent), each) for name, each in credits.items()}


def rank(credits: Credits) -> dict[str, float]:
    """Borda: a point for each candidate with fewer credits, and half for each other with as many."""
    given = list(credits.values())
    return {name: sum(other < each for other in given) + (given.count(each) - 1) / 2 for name, each in credits.items()}


def majority(credits: Credits) -> dict[str, float]:
    """One vote, shared among the favourites. A ballot that backs nobody gives none."""
    most = max(credits.values(), default=0)
    favourites = [name for name, each in credits.items() if each == most > 0]
    return {name: 1 / len(favourites) if name in favourites else 0.0 for name in credits}


RULES: dict[str, Callable[[Credits], dict[str, float]]] = {
    "quadratic": quadratic,
    "rank": rank,
    "majority": majority,
}


def vote_totals(rule: str, cast: Sequence[Credits], candidates: Sequence[str]) -> dict[str, float]:
    votes = [RULES[rule](credits) for credits in cast]
    return {name: math.fsum(each.get(name, 0) for each in votes) for name in candidates}


def leaders(totals: Mapping[str, float], cast: Sequence[Credits]) -> list[str]:
    """The candidates with the top score. Ties go to those whose lowest quadratic vote is highest."""
    votes = [quadratic(credits) for credits in cast]
    worst = {name: min((each[name] for each in votes if name in each), default=0) for name in _best(totals)}
    return _best(worst)


def _best(values: Mapping[str, float]) -> list[str]:
    top = max(values.values())
    return [name for name, value in values.items() if value >= top - TIE]


STANDINGS_FILE = "standings.md"
MAX_CHARACTERS = 60_000
MAX_PROPOSAL = 4_000
MAX_EARLIER = 1_000  # the most characters that are quoted of an earlier winner
MAX_CRITIQUE = 1_000
MAX_CRITIQUES = 8  # per proposal, the harshest first
REMEMBERED = 0.5  # An earlier winner is listed for as long as `forget ** age` is at least this.


@dataclass(frozen=True)
class Standing:
    proposal: StepOutput
    score: float
    critiques: tuple[tuple[float, str], ...] = ()  # credits and comment


def _standings(
    entries: Sequence[Standing], earlier: Sequence[StepOutput], forget: float, read: Callable[[str], str]
) -> str:
    """The text of `standings.md`, cut to a limit. `entries` starts with the winner, and `earlier` with the oldest."""
    text = (
        "# Standings\n\nProposals are in order of score, and name no author. A letter in a critique means "
        "nothing here, because every critic saw other letters.\n"
    )
    for section in _sections(entries, earlier, forget, read):
        if len(text) + len(section) > MAX_CHARACTERS - 100:
            return text + "\nThe rest is left out for length.\n"
        text += section
    return text


def _sections(
    entries: Sequence[Standing], earlier: Sequence[StepOutput], forget: float, read: Callable[[str], str]
) -> Iterator[str]:
    for place, entry in enumerate(entries, 1):
        title = f"Proposal {place}{' (the winner)' if place == 1 else ''}: score {entry.score:.2f}"
        critiques = [
            f"- {credits:g} credits: {one_line(comment, MAX_CRITIQUE) or '(no comment)'}\n"
            for credits, comment in sorted(entry.critiques)[:MAX_CRITIQUES]
        ]
        judged = "".join(["\nCritiques:\n", *critiques]) if critiques else ""
        yield f"\n## {title}\n\n{_quoted(entry.proposal, MAX_PROPOSAL, read)}{judged}"
    # The next round reads this, so the current round has age 1 and the one before it age 2.
    for age, winner in enumerate(reversed(earlier), 2):
        if forget**age < REMEMBERED:
            return
        yield f"\n## The winner of round {winner.round}\n\n{_quoted(winner, MAX_EARLIER, read)}"


def _quoted(proposal: StepOutput, limit: int, read: Callable[[str], str]) -> str:
    """The proposal as a Markdown quotation, so that it can't forge a heading or a score."""
    texts = [
        f"({name} is an image)" if is_image(name) else read(path).strip()
        for name, path in proposal.files.items()
        if name != RESULT_FILE
    ]
    texts += [f"{name}: {one_line(str(value), 300)}" for name, value in proposal.fields.items()]
    text = "\n\n".join(texts)
    if len(text) > limit:  # Cut the middle, because the conclusion is usually at the end.
        text = f"{text[: limit // 2]}\n[...]\n{text[-limit // 2 :]}"
    return "".join(f"> {line}".rstrip() + "\n" for line in text.splitlines())


Pool = Callable[[Sequence[Any]], list[int | None]]


@dataclass(frozen=True)
class VotingRound:
    """The votes of one round. If plain answers are counted, the candidates and the voters are the same steps."""

    candidates: tuple[StepOutput, ...]  # in the order of the team
    voters: tuple[StepOutput, ...]
    absent: int  # the number of voters that failed
    winner: StepOutput | None = None  # set once the round is counted
    item: Hashable = None  # under `for_each`, what the votes are about
    number: int | None = None  # None outside a `repeat`

    @property
    def by_ballot(self) -> bool:
        return not self.voters or self.voters[0].phase != self.candidates[0].phase


@dataclass(frozen=True)
class TallyResult:
    winner: StepOutput
    fields: dict[str, Any]
    standings: str
    note: str  # why it is settled, or isn't


@dataclass(frozen=True)
class _Vote:
    scores: dict[str, float]
    leaders: list[str]  # the winner, then those that only the last tie-break put behind it
    total: float
    ballots: Sequence[Ballot] = ()
    abstentions: int = 0


def count(
    phase: "TallyPhase",
    rounds: Sequence[VotingRound],
    read: Callable[[str], str],
    tiebreak: Sequence[str],
    options: Sequence[str] = (),
) -> TallyResult:
    """Count the last of `rounds`. `tiebreak` has its candidates in a random order. Raises Rejected if nobody wins."""
    current, field = rounds[-1], phase.field
    pool = partial(equality.pool, mode=phase.mode or "auto", options=options)
    by_id = {candidate.id: candidate for candidate in current.candidates}
    if current.by_ballot:
        vote = _by_ballot(current, field, phase.rule or "majority")
    else:
        vote = _by_answer(current, field, list(by_id) if phase.ties == "first" else tiebreak, pool)
    winner = by_id[vote.leaders[0]]
    # Equal scores are listed in a random order. The team's order would tell the next round who wrote what.
    order = sorted(tiebreak, key=lambda name: (name != winner.id, -round(vote.scores[name], 9)))
    entries = [Standing(by_id[name], vote.scores[name], _critiques(vote, name)) for name in order]
    earlier = [each.winner for each in rounds[:-1] if each.winner]
    same = phase.same.field if phase.same else None if current.by_ballot else field
    settled, reason = _settled(current, vote, rounds[-2].winner if len(rounds) > 1 else None, same, pool)
    support = max(0.0, vote.scores[winner.id]) / vote.total if vote.total else float(len(by_id) == 1)
    abstained = f" {plural(vote.abstentions, 'member')} cast no vote." if vote.abstentions else ""
    when = f" in round {current.number}" if current.number else ""
    return TallyResult(
        winner,
        {
            "winner": winner.id,
            "scores": {name: round(vote.scores[name], 9) + 0.0 for name in order},  # adding 0.0 turns -0.0 into 0.0
            "support": round(support, 9),
            "settled": settled,
        },
        _standings(entries, earlier, phase.forget, read),
        f"{'Settled' if settled else 'Not settled'}{when}: {reason}.{abstained}",
    )


def _by_ballot(current: VotingRound, field: str, rule: str) -> _Vote:
    ballots = read_ballots(current.voters, field, current.candidates)
    if not ballots and len(current.candidates) > 1:
        raise Rejected("No ballot rates another member's proposal, so there is no winner.")
    cast = [ballot.credits for ballot in ballots]
    scores = vote_totals(rule, cast, [candidate.id for candidate in current.candidates])
    empty = len(current.voters) - len(ballots) if len(current.candidates) > 1 else 0
    total = math.fsum(map(abs, scores.values()))
    return _Vote(scores, leaders(scores, cast), total, ballots, current.absent + empty)


def _by_answer(current: VotingRound, field: str, tiebreak: Sequence[str], pool: Pool) -> _Vote:
    answers = _groups(current.candidates, field, pool)
    votes = Counter(answer for answer in answers.values() if answer is not None)
    if not votes:
        raise Rejected(f"Every member left '{field}' blank, so there is no winner.")
    scores = {name: 0.0 if answer is None else float(votes[answer]) for name, answer in answers.items()}
    leaders = [name for name in tiebreak if scores[name] == max(votes.values())]
    return _Vote(scores, leaders, votes.total(), (), current.absent + len(answers) - votes.total())


def _groups(steps: Sequence[StepOutput], field: str, pool: Pool) -> dict[str, int | None]:
    """A group number for each step id. Equal answers share a number, and a blank answer has none."""
    return dict(zip((step.id for step in steps), pool([step.fields.get(field) for step in steps]), strict=True))


def _critiques(vote: _Vote, candidate: str) -> tuple[tuple[float, str], ...]:
    rated = [ballot for ballot in vote.ballots if candidate in ballot.credits]
    return tuple((ballot.credits[candidate], ballot.comments[candidate]) for ballot in rated)


def _settled(
    current: VotingRound, vote: _Vote, before: StepOutput | None, same: str | None, pool: Pool
) -> tuple[bool, str]:
    """Say whether further rounds are needless, and why. `before` is the winner of the vote before this one."""
    groups = _groups([*current.candidates, *filter(None, [before])], same, pool) if same else {}

    def position(step: StepOutput) -> Hashable:
        """With no field to compare, a member's proposals count as one position."""
        if same is None:
            return step.seat
        return step.id if groups[step.id] is None else groups[step.id]

    positions = {candidate.id: position(candidate) for candidate in current.candidates}
    winning, size = positions[vote.leaders[0]], len(positions)
    agreeing = list(positions.values()).count(winning)
    if agreeing == size > 1:
        return True, f"all {size} proposals agree"
    if len({positions[name] for name in vote.leaders}) > 1:
        return False, "different proposals are tied"
    if against := sum(ballot.credits.get(vote.leaders[0], 0) < 0 for ballot in vote.ballots):
        return False, f"{plural(against, 'member')} voted against the winner"
    if not current.number:
        return (
            False,
            "there is only one proposal" if size == 1 else f"{agreeing} of {size} proposals give the winning answer",
        )
    standing = "it is the only proposal" if size == 1 else f"{agreeing} of {size} proposals give it"
    if before and position(before) == winning:
        return True, f"the same answer won twice running, and {standing}"
    return False, f"the winning answer {'has changed' if before else 'has won once'}, and {standing}"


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
        """The voters' `for_each`, if each item gets its own count. Ballots that compare edits are counted together."""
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
        elif kind != "ballot" and self.rule not in (None, "majority"):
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
        is_in_a_repeat = self not in context.pipeline.phases
        number = context.at.round if is_in_a_repeat else None
        if not (source := self._items_from(context.pipeline)):
            absent = sum(state.failures.get(name, 0) for name in counted)
            return await self._decide(context, VotingRound(candidates, voters, absent, number=number))
        asked = sum((Counter(state.items.get(name, {})) for name in counted), Counter[str]())
        # A list that is rewritten in each round has new items, even though their numbers stay the same.
        origin = tuple(output.id for output in state.outputs.get(source.phase, ()))
        decisions: list[Decision] = []
        for item, steps in asked.items():
            own_voters = tuple(each for each in voters if item in each.inbox)
            own = tuple(each for each in candidates if among[0].for_each != source or item in each.inbox)
            current = VotingRound(own, own_voters, steps - len(own_voters), item=(item, *origin), number=number)
            decision = await self._decide(context, current, len(decisions))
            label = f"Item {item.rpartition('/')[2]} of {source}: "
            note, error = (text and label + text for text in (decision.note, decision.error))
            decisions.append(replace(decision, note=note, error=error))
        return Decisions(decisions)

    async def _decide(self, context: PhaseContext, current: VotingRound, index: int = 0) -> Decision:
        rounds = [*(each for each in context.memory if each.item == current.item), current]
        context.memory.append(current)
        basis = [[step.id for step in (*each.candidates, *each.voters)] for each in rounds]
        if not current.candidates:
            among = self.chooses_from(context.pipeline)
            return Decision(basis, error=f"'{among[0].name}' has yielded nothing to choose from.")
        ties = context.shuffled([it.id for it in current.candidates], "ties")
        options = options_in(context.pipeline.inputs, context.state.inputs)
        try:
            result = await mathematics.in_background(partial(count, self, rounds, context.read, ties, options))
        except Rejected as error:
            return Decision(basis, error=str(error))
        if (stored := context.recorded(basis, index)) and any(stored.fields[k] != v for k, v in result.fields.items()):
            # The release that stored this run counted differently. Later steps were paid for on its count.
            result = TallyResult(
                next(it for it in current.candidates if it.id == stored.fields["winner"]),
                stored.fields,
                context.read(stored.files[STANDINGS_FILE]),
                "This vote stays as an earlier version of agentteam counted it.",
            )
        context.memory[-1] = replace(current, winner=result.winner)
        fields = result.winner.fields | result.fields
        return Decision(basis, fields, result.winner.files, {STANDINGS_FILE: result.standings}, result.note)
