"""A score without a judge: a row's references, and whether an answer matches one."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from agentteam.answers import choices, equality, lists, mathematics
from agentteam.errors import UsageError
from agentteam.store.records import Row
from agentteam.text import one_line
from agentteam.workflow.resolved import ResolvedWorkflow
from agentteam.workflow.schema import Match
from agentteam.workflow.values import options_in

_NOTE = re.compile(r"Unreadable answer(?: of (\S+))?: (.*)")


async def grade(answer: Any, match: Match, workflow: ResolvedWorkflow, row: Row) -> equality.Grade:
    """Raises Undecided."""
    options = options_in(workflow.inputs, row.inputs)
    try:
        work = partial(equality.grade, answer, references(match, workflow, row), match.mode, options)
    except UsageError as error:  # an earlier version let this reference through
        raise mathematics.Undecided(str(error)) from None
    return await mathematics.in_background(work) if match.mode == "math" else work()


def references(match: Match, workflow: ResolvedWorkflow, row: Row) -> list[str]:
    """The accepted answers. Raises UsageError for one that no answer could match."""
    cell, options = row.columns[match.column], options_in(workflow.inputs, row.inputs)
    listed = lists.read(cell) if match.any_of else None
    accepted = [cell] if listed is None else list(filter(None, listed))
    try:
        if not accepted:
            raise ValueError("lists no answer. Add one, or remove the row.")
        if match.mode == "choice":
            return [_letters(each, options, match.numbered_from) for each in accepted]
        # Beside 4, a list may hold a spelling such as IV, which has no use here.
        if not (readable := [each for each in accepted if equality.read(each, match.mode)]):
            other = (
                "'any_of' for a list of answers" if lists.read(cell) and match.equals else "'as: math' or 'as: text'"
            )
            raise ValueError(f"can't be read as a {match.mode}. Mend it, or use {other}.")
        return readable
    except ValueError as error:
        raise UsageError(f"'{one_line(cell, 60)}' in '{match.column}' {error}") from None


def _letters(reference: str, options: Sequence[str], numbered_from: int | None) -> str:
    count = len(options) or len(choices.LETTERS)
    is_numbers = re.fullmatch(r"[\[(]?\d{1,9}(?:\.0)?(?:[,; ]+\d{1,9})*[\])]?", reference)
    numbers = [int(each) for each in re.findall(r"(?<![.\d])\d+", reference)] if is_numbers else []
    if numbers and numbered_from is not None:
        if not all(0 <= number - numbered_from < count for number in numbers):
            raise ValueError(
                f"is no option from {numbered_from} to {numbered_from + count - 1}. Check 'numbered_from'."
            )
        return ", ".join(choices.LETTERS[number - numbered_from] for number in numbers)
    if numbers and max(numbers) <= count:  # it may also be some option's text, by chance
        raise ValueError("is no letter. If it is an option's number, add 'numbered_from: 0' or 1 to the score.")
    found = equality.read(reference, "choice", options)
    if not found or not isinstance(found.value, frozenset):
        raise ValueError("can't be read as a choice. Give the right option's letter, or change 'as'.")
    if max(found.value) not in choices.LETTERS[:count]:
        raise ValueError(f"names no option: the last is {choices.LETTERS[count - 1]}. Mend the row.")
    return ", ".join(sorted(found.value))


def note(answer: Any, member: str = "") -> str:
    """What a trial keeps of an answer that the mode couldn't read."""
    return f"Unreadable answer{member and ' of ' + member}: {one_line(equality.as_text(answer))}"


def unreadable(notes: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The member and answer of each such note. The trial's own result has no member."""
    return ((found[1] or "", found[2]) for found in map(_NOTE.fullmatch, notes) if found)
