"""An input of the type `options`, from a list in one cell or from several columns."""

import json
import re
from collections.abc import Mapping
from typing import Any

from agentteam.core.answers import choices, lists
from agentteam.core.errors import UsageError
from agentteam.core.seeds import shuffled
from agentteam.core.text import one_line
from agentteam.experiments.datasets.records import key
from agentteam.language.resolved import ResolvedWorkflow


def lettered(name: str, value: Any) -> str:
    """`value` is a list, the text of one, or one option a line."""
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    listed = lists.read(text)
    if listed is None:
        listed = [line.strip() for line in text.splitlines() if line.strip()]
    if not 2 <= len(listed) <= len(choices.LETTERS):
        raise UsageError(
            f"'{name}' must list 2 to {len(choices.LETTERS)} options, but is '{one_line(text, 60)}'. "
            'Write it like ["Paris", "Rome"], or one option a line.'
        )
    # AQuA's options come with their letters.
    own = [re.match(rf"\(?{choices.LETTERS[index]}(?:\)|[.:] )\s*", it, re.I) for index, it in enumerate(listed)]
    return choices.lettered([found.string[found.end() :] for found in own if found] if all(own) else listed)


def columns(workflow: ResolvedWorkflow) -> dict[str, tuple[str, ...]]:
    """The inputs that are made of several columns."""
    return {name: each for name, each in workflow.dataset.columns.items() if isinstance(each, tuple)}


def gather(workflow: ResolvedWorkflow, values: Mapping[str, Any], row_id: str, seed: int) -> dict[str, Any]:
    """A row's values, with those inputs as lists.

    If one of the columns is the reference, as in GPQA, its place would give it away. Then the options are shuffled,
    and the reference becomes its letter.
    """
    gathered = dict(values)
    references = {key(str(workflow.dataset.columns.get(name, name))): name for name in workflow.columns}
    for name, order in columns(workflow).items():
        if any(key(column) in references for column in order):
            order = tuple(shuffled(order, seed, "options", row_id))
        gathered[name] = [values[column] for column in order]
        for letter, column in zip(choices.LETTERS, order, strict=False):
            if key(column) in references:
                gathered[references[key(column)]] = letter
    return gathered
