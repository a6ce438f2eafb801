"""Signs in a row that a score's keys don't suit the dataset, for the plan to warn of."""

import re
from collections.abc import Iterator

from agentteam.answers import lists
from agentteam.store.records import Row
from agentteam.workflow.resolved import ResolvedWorkflow
from agentteam.workflow.schema import Match
from agentteam.workflow.values import options_in


def warnings(match: Match, workflow: ResolvedWorkflow, row: Row) -> Iterator[str]:
    """Each is worded the same for every row."""
    reference, column = row.columns[match.column], match.column
    if match.mode == "text" and re.search(r"\\(?!boxed|text)[A-Za-z]{2}|\^[{\d]", reference):
        yield f"References in '{column}' look like LaTeX, which 'as: text' matches letter for letter. Try 'as: math'."
    if match.equals and match.mode in ("text", "math") and re.search("['\"]", reference) and lists.read(reference):
        yield f"'{column}' holds lists. If they are accepted answers, write 'any_of: {column}' in place of 'equals'."
    if match.mode != "choice" and options_in(workflow.inputs, row.inputs):
        yield f"The rows have lettered options, but are scored with 'as: {match.mode}'. Try 'as: choice'."
    for name, version in row.inputs.items() if match.mode == "choice" else ():
        if lists.read(version.text or ""):
            yield f"'{name}' holds lists, which reach agents without letters. Write '{name}: options' under 'inputs'."
