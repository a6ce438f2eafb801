"""The grid of rows by arms."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from agentteam.core.text import one_line
from agentteam.experiments.analysis import FINISHED, score_of
from agentteam.experiments.comparison import ScoreKind
from agentteam.store.records import Row, TrialRecord
from agentteam.views import figures


@dataclass(frozen=True)
class GridCell:
    style: str
    text: str


@dataclass(frozen=True)
class GridRow:
    id: str
    task: str
    cells: Sequence[tuple[Sequence[GridCell], str]]  # per arm: a mark per repetition, and the answer
    disagrees: bool
    troubled: bool


def score_mark(score: float | None, kind: ScoreKind | None) -> GridCell:
    if score is None:
        return GridCell("open", "ungraded")
    if kind == "boolean":
        return GridCell("right", "✓") if score else GridCell("wrong", "✗")
    return GridCell("plain", f"{'rank ' if kind == 'rank' else ''}{figures.score(score, kind)}")


def mark(trial: TrialRecord, kind: ScoreKind | None) -> GridCell:
    if trial.status == "failed":
        return GridCell("failed", "failed")
    if trial.status not in FINISHED:
        return GridCell("open", "unfinished")
    return score_mark(trial.score, kind) if kind else GridCell("plain", trial.status)


def line(
    row: Row, trials: Sequence[TrialRecord], arms: Sequence[str], kind: ScoreKind | None, *, members_differ: bool
) -> GridRow:
    by_arm = [[trial for trial in trials if trial.arm == arm] for arm in arms]
    scores = [[score for trial in each if (score := score_of(trial, kind)) is not None] for each in by_arm]
    answers = [one_line(str(each[0].fields.get("answer", "")), 60) if len(each) == 1 else "" for each in by_arm]
    if kind:
        outcomes: set[object] = {round(fmean(each), 9) for each in scores if each}
    else:
        outcomes = {answer.casefold() for answer in answers if answer}
    return GridRow(
        row.id,
        one_line(next((each.text for each in row.inputs.values() if each.text), ""), 160),
        [([mark(trial, kind) for trial in each], answer) for each, answer in zip(by_arm, answers, strict=True)],
        disagrees=members_differ or len(outcomes) > 1,
        troubled=any(trial.status == "failed" or trial.error for trial in trials),
    )
