"""A score without a judge: a row's references, and whether an answer matches one."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from agentteam.core.answers import choices, equality, lists, markup, mathematics, numbers
from agentteam.core.answers.kinds import Mode
from agentteam.core.errors import UsageError
from agentteam.core.text import one_line
from agentteam.language.resolved import ResolvedWorkflow
from agentteam.language.schema import Match
from agentteam.language.values import options_in
from agentteam.store.records import Row

STORED = " (stored value)"  # after a column's name: what a workbook holds, where it shows something else
_NOTE = re.compile(r"Unreadable answer(?: of (\S+))?: (.*)")


async def grade(answer: Any, match: Match, workflow: ResolvedWorkflow, row: Row) -> equality.Grade:
    """Raises Undecided."""
    options = options_in(workflow.inputs, row.inputs)
    try:
        accepted = references(match, workflow, row)
    except UsageError as error:  # an earlier version let this reference through
        raise mathematics.Undecided(str(error)) from None
    mode = "choice" if match.numbered_from is not None else match.mode
    work = partial(equality.grade, answer, accepted, mode, options)
    return await mathematics.in_background(work) if mode in ("auto", "math") else work()


def mode_for(reference: str, match: Match, options: Sequence[str]) -> Mode:
    return "choice" if match.numbered_from is not None else equality.mode_for(reference, match.mode, options)


def references(match: Match, workflow: ResolvedWorkflow, row: Row) -> list[str]:
    """The accepted answers. Raises UsageError for one that no answer could match."""
    cell, options = row.columns[match.column], options_in(workflow.inputs, row.inputs)
    listed = lists.read(cell) if match.any_of else None
    accepted = [cell] if listed is None else list(filter(None, listed))
    try:
        if not accepted:
            raise ValueError("lists no answer. Add one, or remove the row.")
        if match.mode == "choice" or (match.mode == "auto" and options) or match.numbered_from is not None:
            return [_letters(each, options, match.numbered_from) for each in accepted]
        accepted += filter(None, [row.columns.get(match.column + STORED)])
        modes = {each: mode_for(each, match, options) for each in accepted}
        if any(modes[each] == "number" and numbers.has_unclear_sign(markup.bare(each)) for each in accepted):
            raise ValueError("may be negative, as in accounts. Write it with a minus sign, or without the parentheses.")
        # Beside 4, a list may hold a spelling such as IV, which has no use here.
        if not (readable := [each for each in accepted if equality.read(each, modes[each])]):
            other = (
                "'any_of' for a list of answers" if lists.read(cell) and match.equals else "'as: math' or 'as: text'"
            )
            raise ValueError(f"can't be read as a {modes[accepted[0]]}. Mend it, or use {other}.")
        return readable
    except ValueError as error:
        raise UsageError(f"'{one_line(cell, 60)}' in '{match.column}' {error}") from None


def _letters(reference: str, options: Sequence[str], numbered_from: int | None) -> str:
    count = len(options) or len(choices.LETTERS)
    is_numbers = re.fullmatch(r"[\[(]?\d{1,9}(?:\.0)?(?:[,; ]+\d{1,9})*[\])]?", reference)
    places = [int(each) for each in re.findall(r"(?<![.\d])\d+", reference)] if is_numbers else []
    if places and numbered_from is not None:
        if not all(0 <= place - numbered_from < count for place in places):
            raise ValueError(
                f"is no option from {numbered_from} to {numbered_from + count - 1}. Check 'numbered_from'."
            )
        return ", ".join(choices.LETTERS[place - numbered_from] for place in places)
    if places and max(places) <= count:  # it may also be some option's text, by chance
        raise ValueError(
            "is no letter. If it is an option's number, add 'numbered_from: 0' or 1 to the score, which for "
            "`compare` is --set numbered_from=0. Otherwise give the option's letter."
        )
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
