"""An `approve` phase's question, with what there is to read, on stderr."""

import textwrap

from agentteam.core.text import one_line, plural
from agentteam.language.phases.approve import QUESTION_FILE
from agentteam.store import RunReader
from agentteam.store.records import StepRecord
from agentteam.views.terminal import say, text_of

MAX_LINES = 300  # of each file


def show(run: RunReader, step: StepRecord) -> None:
    blind = step.stage == "judge"  # a grader isn't told the arm, which stands in every path
    for name, path in step.files.items():
        if name == QUESTION_FILE:
            continue
        lines = (text_of(run.folder / path) or "").splitlines()
        say(f"\n{name}" if blind and 0 < len(lines) <= MAX_LINES else f"\n{name} ({run.folder / path})", "bold")
        say(textwrap.indent("\n".join(lines[:MAX_LINES]), "  ") or "  It can't be shown here. Open it.")
        if len(lines) > MAX_LINES:
            say(f"  ... and {plural(len(lines) - MAX_LINES, 'more line')}, in that file.", "yellow")
    arm = "" if blind else f", {step.arm or 'all arms'}"
    trial = f"Row {one_line(step.row, 40)}{arm}: " if run.workflow.experiment else ""
    say(f"\n{trial}{(text_of(run.folder / step.files[QUESTION_FILE]) or '').strip()}", "bold")
