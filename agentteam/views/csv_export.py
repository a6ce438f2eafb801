"""One line per trial, for a spreadsheet or a data frame."""

import csv
import json
import re
from typing import Any, TextIO

from agentteam.core.text import printable
from agentteam.experiments.analysis import key_of, score_of
from agentteam.store import totals
from agentteam.store.reader import RunReader
from agentteam.store.totals import Usage

_COLUMNS = (
    *("run", "rehearsal", "row", "arm", "repetition", "status", "score", "error"),
    *("calls", "cost_usd", "input_tokens", "output_tokens", "agent_seconds", "judge_cost_usd"),
)
SIGNATURE = ",".join(_COLUMNS[:8])
_MAX_CELL = 30_000  # Excel holds 32,767 characters
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?(e[-+]?\d+)?")
# Where the comma is the decimal mark, a spreadsheet also starts a cell after each semicolon and line break.
_FORMULA = re.compile(r"""(^|[;\t\n])(?=[ "]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")


def write(run: RunReader, stream: TextIO) -> None:
    trials, kind, rehearsal = run.trials(), run.workflow.score_kind, run.record().rehearsal
    spent = {(purpose, key): usage for purpose, key, usage in totals.usage(run)}
    fields = list(dict.fromkeys(name for trial in trials for name in trial.fields))
    writer = csv.writer(stream)
    writer.writerow([*_COLUMNS, *(_cell(f"result.{name}") for name in fields)])
    for trial in trials:
        usage, judging = (spent.get((purpose, key_of(trial)), Usage()) for purpose in ("solve", "judge"))
        score = score_of(trial, kind)
        tokens = (None, None) if usage.tokens is None else (usage.input_tokens, usage.output_tokens)
        cells = [run.id, rehearsal, trial.row, trial.arm, trial.repetition, trial.status]
        cells += [int(score) if score is not None and score.is_integer() else score, trial.error]
        cells += [usage.calls, usage.cost_usd, *tokens, round(usage.seconds, 3), judging.cost_usd]
        writer.writerow(map(_cell, [*cells, *map(trial.fields.get, fields)]))


def _cell(value: Any) -> str:
    """An unknown value is empty. An apostrophe keeps a spreadsheet from running text as a formula."""
    if value is None:
        return ""
    text = printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    if not _NUMBER.fullmatch(text):
        text = _FORMULA.sub(r"\1'", text)
    return text if len(text) <= _MAX_CELL else f"{text[:_MAX_CELL]}…"
