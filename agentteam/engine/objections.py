"""Why a loop's `until` didn't hold: who stood in its way, and what they gave as their reasons."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from agentteam.core.model import StepOutput
from agentteam.core.text import one_line
from agentteam.language.phases.state import TrialState, meets
from agentteam.language.values import Condition

_MOST_NAMED = 5
_WIDTH = 400  # characters, of one step's reasons
_READ_BYTES = 20_000


def explain(unmet: Sequence[Condition], state: TrialState, root: Path) -> Iterator[str]:
    """A line for each step that stood in the way."""
    for condition in unmet:
        if not (outputs := state.current(condition.phase)):
            yield f"{condition.phase} {'was skipped' if condition.phase in state.skipped else 'gave no result'}."
        against = [output for output in outputs if meets(output, condition) == condition.negated]
        for output in against[:_MOST_NAMED]:
            who = f"{output.member_name} in {condition.phase}" if output.member_name else condition.phase
            said = f"{who} gave {condition.field}: {json.dumps(output.field(condition.field))}."
            yield f"{said} {_reasons(output, root)}".strip()
        if len(against) > _MOST_NAMED:
            yield f"So did {len(against) - _MOST_NAMED:,} more."


def _reasons(output: StepOutput, root: Path) -> str:
    """Its fields of text and lists, else its first text file: of a command's, the end."""
    told = {name: value for name, value in output.fields.items() if value and isinstance(value, str | list)}
    if told:
        texts = (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in told.values())
        return one_line("; ".join(f"{name}: {text}" for name, text in zip(told, texts, strict=True)), _WIDTH)
    for name, path in output.files.items():
        if name.endswith((".md", ".txt")):
            with (root / path).open("rb") as file:
                file.seek(0 if output.member_name else max(0, (root / path).stat().st_size - _WIDTH + 1))
                if text := one_line(file.read(_READ_BYTES).decode(errors="replace"), _WIDTH):
                    return f"{name}: {text}"
    return ""
