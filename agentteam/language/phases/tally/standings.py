"""`standings.md`: all that one round hands to the next. Its size is bounded, however many rounds run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from agentteam.agents.contract.fields import RESULT_FILE
from agentteam.core.model import StepOutput
from agentteam.core.text import one_line
from agentteam.inputs.files import images

STANDINGS_FILE = "standings.md"
MAX_CHARACTERS = 60_000
MAX_PROPOSAL = 4_000
MAX_EARLIER = 1_000  # of an earlier winner's text
MAX_CRITIQUE = 1_000
MAX_CRITIQUES = 8  # per proposal, the harshest first
REMEMBERED = 0.5  # an earlier winner stays while forget ** age is at least this


@dataclass(frozen=True)
class Standing:
    proposal: StepOutput
    score: float
    critiques: tuple[tuple[float, str], ...] = ()  # credits and comment


def write(entries: Sequence[Standing], earlier: Sequence[StepOutput], forget: float, read: Callable[[str], str]) -> str:
    """`entries` has the winner first; `earlier` has one winner per round, the oldest first."""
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
    for age, winner in enumerate(reversed(earlier), 2):  # to its readers, this round has age 1
        if forget**age < REMEMBERED:
            return
        yield f"\n## The winner of round {winner.round}\n\n{_quoted(winner, MAX_EARLIER, read)}"


def _quoted(proposal: StepOutput, limit: int, read: Callable[[str], str]) -> str:
    """As a quotation, so that a proposal can't forge a heading or a score."""
    texts = [
        f"({name} is an image)" if name.lower().endswith(tuple(images.SUFFIXES)) else read(path).strip()
        for name, path in proposal.files.items()
        if name != RESULT_FILE
    ]
    texts += [f"{name}: {one_line(str(value), 300)}" for name, value in proposal.fields.items()]
    text = "\n\n".join(texts)
    if len(text) > limit:  # the conclusion is at the end
        text = f"{text[: limit // 2]}\n[...]\n{text[-limit // 2 :]}"
    return "".join(f"> {line}".rstrip() + "\n" for line in text.splitlines())
