"""Who convinces whom: the mean quadratic vote that each member gave each other member's proposals."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import fmean

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from agentteam.core.text import one_line
from agentteam.language.phases.tally import TallyPhase, voting
from agentteam.language.resolved import Pipeline
from agentteam.language.schema import flatten
from agentteam.store.reader import RunReader
from agentteam.store.records import StepRecord

_CELL = 7  # columns of the terminal


@dataclass
class Influence:
    seats: dict[str, None] = field(default_factory=dict)  # in order of appearance
    votes: defaultdict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))
    wins: Counter[str] = field(default_factory=Counter)

    def add(self, tally: StepRecord, phase: TallyPhase, steps: list[StepRecord]) -> None:
        candidates = {step.id: step for step in steps if step.id in tally.fields["scores"]}
        counted = {each.phase for each in phase.tally}
        cast = [step for step in steps[: steps.index(tally)] if step.phase in counted]
        voters = [step for step in cast if step.round == cast[-1].round and step.status == "ok"]
        self.seats |= dict.fromkeys(step.seat for step in (*candidates.values(), *voters))
        self.wins[candidates[tally.fields["winner"]].seat] += 1
        for ballot in voting.ballots(voters, phase.field, list(candidates.values())):
            for candidate, vote in voting.quadratic(ballot.credits).items():
                self.votes[ballot.voter.seat, candidates[candidate].seat].append(vote)

    def mean(self, voter: str | None = None, author: str | None = None) -> float | None:
        """Of one cell or, with one side left out, of the cells in a row or column."""
        cells = [self.votes.get((giver, taker)) for giver in self._or_all(voter) for taker in self._or_all(author)]
        return fmean(map(fmean, filled)) if (filled := list(filter(None, cells))) else None

    def _or_all(self, seat: str | None) -> list[str]:
        return list(self.seats) if seat is None else [seat]


def matrices(run: RunReader) -> dict[tuple[str, str], Influence]:
    """By arm and tally phase, over all rows and rounds. Only tallies of ballots have one."""
    tallies = {name: _ballot_tallies(arm.method) for name, arm in run.workflow.arms.items()}
    found: defaultdict[tuple[str, str], Influence] = defaultdict(Influence)
    for trial in run.trials() if any(tallies.values()) else ():
        phases = tallies[trial.arm]
        steps = run.steps(trial) if phases else []
        for step in steps:
            if step.phase in phases and step.status == "ok":
                found[trial.arm, step.phase].add(step, phases[step.phase], steps)
    return {key: influence for key, influence in found.items() if influence.votes}


def _ballot_tallies(pipeline: Pipeline) -> dict[str, TallyPhase]:
    phases = [phase for phase, _ in flatten(pipeline.phases)]
    return {it.name: it for it in phases if isinstance(it, TallyPhase) and it.counts_ballots(pipeline)}


def show(run: RunReader, console: Console) -> None:
    """Prints nothing for a run without ballots."""
    for (arm, phase), influence in matrices(run).items():
        where = f"{arm}, {phase}" if len(run.workflow.arms) > 1 else phase
        label = ": meaningless in a rehearsal" if run.record().rehearsal else ""
        console.print(Text(f"\nInfluence ({one_line(where)}){label}", style="bold"))
        console.print(_table(influence, console.width))
        note = "Mean votes, from -1 to 1. A row is what a member gave, a numbered column what that member got."
        console.print(Text(note, style="dim"), end="\n\n")


def _table(influence: Influence, width: int) -> Table:
    seats = list(influence.seats)
    authors = seats if (len(seats) + 3) * _CELL + 20 <= width else []  # too wide: only the means
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column("Member", overflow="fold")
    for header in (*(str(number) for number, _ in enumerate(authors, 1)), "Gave", "Got", "Wins"):
        table.add_column(header, justify="right", no_wrap=True)
    for number, seat in enumerate(seats, 1):
        means = [*(influence.mean(seat, author) for author in authors), influence.mean(seat)]
        cells = ["-" if mean is None else f"{mean:.2f}" for mean in (*means, influence.mean(author=seat))]
        table.add_row(Text(f"{number} {one_line(seat, 60)}"), *cells, str(influence.wins[seat]))
    return table
