"""Whether a score's keys suit the dataset's references, and what the plan says about them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from agentteam.core.answers import lists, regional
from agentteam.core.errors import UsageError
from agentteam.core.text import one_line, plural
from agentteam.engine import matching
from agentteam.language.resolved import ResolvedWorkflow
from agentteam.language.schema import Match
from agentteam.language.values import options_in
from agentteam.store.records import Row

_SPREADSHEET_ERROR = re.compile(r"#(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!)")
_NAMES = {"number": "numbers", "choice": "choices", "math": "mathematics", "text": "text"}


def check(match: Match, workflow: ResolvedWorkflow, row: Row) -> None:
    """Raises UsageError if right answers to this row would be scored as wrong."""
    if match.mode == "auto" and _SPREADSHEET_ERROR.fullmatch(cell := row.columns[match.column]):
        raise UsageError(
            f"'{match.column}' holds the error {cell}. Fix its formula, or choose 'as: text' if it is meant."
        )
    options = options_in(workflow.inputs, row.inputs)
    modes = {matching.mode_for(each, match, options) for each in matching.references(match, workflow, row)}
    if options or modes != {"choice"} or len(row.inputs) < 2:
        return
    for name, version in row.inputs.items():
        listed = lists.read(version.text or "") or []
        if len(listed) > 1 and not re.match(r"\(?[Aa][).:]", listed[0]) and not (version.text or "").startswith("{"):
            raise UsageError(
                f"the reference is a letter, but the list in '{name}' would reach the agents without letters. "
                f"Write '{name}: options' under 'inputs'."
            )


def warnings(match: Match, workflow: ResolvedWorkflow, row: Row) -> Iterator[str]:
    """About what may well be meant. Each is worded the same for every row."""
    reference, column = row.columns[match.column], match.column
    if match.mode == "text" and re.search(r"\\(?!boxed|text)[A-Za-z]{2}|\^[{\d]", reference):
        yield f"References in '{column}' look like LaTeX, which 'as: text' matches letter for letter. Try 'as: math'."
    if match.equals and match.mode in ("auto", "text", "math") and _is_list_of_text(reference):
        yield f"'{column}' holds lists. If they are accepted answers, write 'any_of: {column}' in place of 'equals'."
    if match.mode not in ("auto", "choice") and options_in(workflow.inputs, row.inputs):
        yield f"The rows have lettered options, but are scored with 'as: {match.mode}'. Try 'as: choice'."


def choose_modes(workflow: ResolvedWorkflow, rows: Iterable[Row]) -> list[str]:
    """The plan's line on what `as: auto` makes of the rows. Raises UsageError if it can't tell."""
    match = workflow.score
    if not isinstance(match, Match) or match.mode != "auto":
        return []
    modes: Counter[str] = Counter()
    listed, unclear, decimal_commas = [], [], 0
    for row in rows:
        reference = matching.references(match, workflow, row)[0]
        modes[matching.mode_for(reference, match, options_in(workflow.inputs, row.inputs))] += 1
        if match.equals and _is_list_of_text(reference):
            listed.append(reference)
        if regional.depends_on_region(reference):
            unclear.append(f"'{reference}' in row {row.id}")
        decimal_commas += regional.has_decimal_comma(reference)
    if unclear and 10 * decimal_commas > modes.total():  # a rare one is more likely a pair, such as 3,4
        raise UsageError(
            f"'{match.column}' has numbers with a decimal comma, so {unclear[0]} can be read in two ways. "
            "Save the numbers with a decimal point and no thousands separator."
        )
    # A few lists as Python prints them are the outputs of programs. Any other may be a list of accepted answers.
    if listed and (2 * len(listed) > modes.total() or not any("'" in each[:2] for each in listed)):
        raise UsageError(
            f"'{match.column}' holds lists, such as {one_line(listed[0], 60)}. If any one item is a right answer, "
            f"write 'any_of: {match.column}' in place of 'equals' in the workflow's score (`agentteam init` copies a "
            "built-in one). If the answer is the whole list, choose 'as: text'."
        )
    counts = ", ".join(f"{plural(count, 'row')} as {_NAMES[mode]}" for mode, count in modes.most_common())
    return [f"answers are matched by their references (as: auto): {counts}"]


def _is_list_of_text(reference: str) -> bool:
    return bool(re.search("['\"]", reference) and lists.read(reference))
