"""An experiment's results beside its data: each row's columns, each member's answer, and scores by a column's value."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from agentteam.core.errors import UsageError, did_you_mean
from agentteam.core.text import one_line
from agentteam.engine.scoring import STORED
from agentteam.experiments.analysis import first_score, key_of, score_of
from agentteam.experiments.datasets.files import key
from agentteam.store.reader import RunReader
from agentteam.store.records import Row, TrialKey


def references(row: Row) -> dict[str, str]:
    """The columns that only the grading sees."""
    return {name: text for name, text in row.columns.items() if not name.endswith(STORED)}


def dataset_cells(run: RunReader, row: Row) -> dict[str, str]:
    """The row as the dataset had it, under the workflow's names. A file is given by the path of the run's copy."""
    cells = {name: str(run.folder / it.path) if it.folder else it.text or "" for name, it in row.inputs.items()}
    cells |= references(row)
    return cells | {f"dataset.{name}" if name in cells else name: text for name, text in row.other_columns.items()}


class MemberAnswer(NamedTuple):
    member: str
    answer: Any  # None if its step failed
    score: float | None


def member_answers(run: RunReader) -> dict[TrialKey, dict[str, MemberAnswer]]:
    """What each member answered before it saw any other's work, by trial and seat, such as `codex` or `codex#2`."""
    workflow, trials = run.workflow, {key_of(trial): trial for trial in run.trials()}
    scored = {reference.phase: reference.field for reference in workflow.also_score}
    found: dict[TrialKey, dict[str, MemberAnswer]] = defaultdict(dict)
    for name, arm in workflow.arms.items():
        first = next((phase for phase in arm.method.active_phases() if phase.members), None)
        if not first or not (first.name in scored or (len(first.members) > 1 and "answer" in first.fields(arm.method))):
            continue
        kind = workflow.score_kind if first.name in scored else None
        for trial_key, steps in run.first_round(name, first.name).items():
            for step in steps:
                member, answer = step.seat.rpartition("#")[0], step.fields.get(scored.get(first.name, "answer"))
                score = first_score(step, trials[trial_key], kind)
                found[trial_key][step.seat.removesuffix("#1")] = MemberAnswer(member, answer, score)
    return dict(found)


@dataclass
class Group:
    """The rows that have one value in a column. Each list holds a score for each row that has one."""

    value: str
    rows: int = 0
    arms: dict[str, list[float]] = field(default_factory=dict)
    members: dict[str, list[float]] = field(default_factory=dict)  # their first answers, in any arm


def by_column(run: RunReader, column: str) -> list[Group]:
    """Group the scores by a column of the dataset. A row's repetitions, and a member's tries, are averaged first."""
    kind = run.workflow.score_kind
    if not (run.workflow.experiment and kind):
        raise UsageError(f"Run {run.id} is no experiment with a score, so there is nothing to group. Leave out --by.")
    values, answers = dict(_values(run, column)), member_answers(run)
    arms: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    members: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for trial in run.trials():
        if (score := score_of(trial, kind)) is not None:
            arms[trial.row][trial.arm].append(score)
        for each in answers.get(key_of(trial), {}).values():
            if each.score is not None:
                members[trial.row][each.member].append(each.score)
    groups = {value: Group(value) for value in sorted(set(values.values()), key=_natural_order)}
    for row, value in values.items():
        group = groups[value]
        group.rows += 1
        for into, scores in ((group.arms, arms[row]), (group.members, members[row])):
            for name, each_try in scores.items():
                into.setdefault(name, []).append(fmean(each_try))
    return list(groups.values())


def _values(run: RunReader, column: str) -> Iterator[tuple[str, str]]:
    """Yield each row's id with its value. The column may go by the dataset's name for it or by the workflow's."""
    ours = {key(theirs): name for name, theirs in run.workflow.dataset.columns.items() if isinstance(theirs, str)}
    wanted, known = {key(column), key(ours.get(key(column), column))}, set[str]()
    for row in run.rows():
        cells = dataset_cells(run, row)
        known |= cells.keys()
        yield row.id, next((one_line(text, 200) for name, text in cells.items() if key(name) in wanted), "")
    if wanted.isdisjoint(map(key, known)):
        raise UsageError(
            f"The dataset of run {run.id} has no column '{one_line(column, 60)}'. {did_you_mean(column, known)}"
        )


def _natural_order(value: str) -> tuple[int, float, str]:
    """Numbers come first and by size, then text, and the empty value last."""
    try:
        return 0, float(value), value
    except ValueError:
        return 1 if value else 2, 0, value.casefold() + value
