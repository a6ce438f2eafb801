"""What the page shows of each row: its files, its line in the grid, and its trials. Unlike the agents, the reader sees
who wrote what, who read it under which label, and who voted how.
"""

import base64
import io
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path, PurePosixPath
from statistics import fmean
from typing import Any

from markupsafe import Markup

from agentteam import inputs
from agentteam.core.model import InputVersion
from agentteam.core.text import dollars, duration, one_line, plural, printable
from agentteam.engine.scoring import blinded, result_id
from agentteam.experiments.analysis import FINISHED, MemberAnswer, ScoreKind, score_of
from agentteam.inputs.files import images
from agentteam.language.lookup import PLAIN
from agentteam.language.resolved import ResolvedWorkflow
from agentteam.language.schema import Match
from agentteam.runs import document
from agentteam.store.reader import RunReader
from agentteam.store.records import Row, StepRecord, TrialRecord
from agentteam.views import markdown, outcome, sections
from agentteam.views.terminal import is_markdown

_TEXT_BUDGET = 100_000_000  # characters in the whole page, before compression
_PIXEL_BUDGET = 250_000_000


@dataclass(frozen=True)
class Shown:
    name: str
    text: str | None = None
    image: str | None = None  # a data URI
    note: str = ""

    @property
    def as_markdown(self) -> Markup | None:
        """The text laid out, if it is Markdown."""
        return Markup(markdown.to_html(self.text)) if self.text and is_markdown(self.name) else None

    @property
    def as_patch(self) -> Markup | None:
        """The text with its changes coloured, if it is a patch."""
        is_patch = self.text and self.name.endswith((".patch", ".diff"))
        return Markup(markdown.highlighted(printable(self.text or ""), "diff")) if is_patch else None

    @property
    def with_formulas(self) -> Markup:
        return Markup(markdown.with_formulas(self.text or ""))


class Files:
    """Reads a run's files for the page. The larger the run, the less of each is kept, so the page stays light."""

    def __init__(self, root: Path, texts: int, pictures: int) -> None:
        self._root = root
        self._characters = min(200_000, max(1000, _TEXT_BUDGET // max(1, texts)))
        self._side = min(1400, max(200, math.isqrt(_PIXEL_BUDGET // max(1, pictures))))
        self._thumbnail = lru_cache(maxsize=32)(self._shrink)  # a row shows each image in several places

    def text(self, name: str, text: str, kept: str = "in the run's folder") -> Shown:
        if len(text) <= self._characters:
            return Shown(name, text)
        return Shown(name, text[: self._characters], note=f"Cut short here. All of it is {kept}.")

    def version(self, version: InputVersion) -> Shown:
        if version.folder is None:
            return self.text(version.name, version.text or "")
        return self.file(version.name, version.path)

    def patch(self, version: InputVersion) -> Shown | None:
        """The change that a git input holds, if it holds one."""
        ((name, path),) = inputs.delivered(version).items()
        shown = self.file(f"{version.name}: {name}", path)
        return shown if shown.text else None

    def file(self, name: str, path: str) -> Shown:
        source, kept = self._root / path, f"in the run's folder, at {path}"
        try:
            if source.is_symlink() or not source.is_file():
                return Shown(name, note=f"It is {kept}." if source.exists() else "It is no longer in the run's folder.")
            if is_image(path):
                return Shown(name, image=self._thumbnail(source))
            with source.open("rb") as stream:
                data = stream.read(4 * self._characters + 4)
        except (OSError, images.Unusable):
            return Shown(name, note=f"It can't be shown. It is {kept}.")
        if not data and path.endswith(".patch"):
            return Shown(name, note="No change.")
        if b"\0" in data[:1000]:
            return Shown(name, note=f"It is not text. It is {kept}.")
        return self.text(name, data.decode("utf-8", "replace"), kept)

    def _shrink(self, source: Path) -> str:
        image = images.decode(source.read_bytes())
        image.thumbnail((self._side, self._side))
        buffer = io.BytesIO()
        images.flatten(image).save(buffer, "JPEG", quality=82)
        return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def is_image(path: str) -> bool:
    return PurePosixPath(path).suffix.lower() in images.SUFFIXES


@dataclass(frozen=True)
class GridCell:
    style: str
    text: str


@dataclass(frozen=True)
class GridRow:
    id: str
    task: str
    reference: str
    cells: Sequence[tuple[Sequence[GridCell], str]]  # for each member and arm: a mark per repetition, and the answer
    disagrees: bool
    troubled: bool


def score_mark(score: float | None, kind: ScoreKind | None) -> GridCell:
    if score is None:
        return GridCell("open", "ungraded")
    if kind == "boolean":
        return GridCell("right", "✓") if score else GridCell("wrong", "✗")
    return GridCell("plain", f"{'rank ' if kind == 'rank' else ''}{sections.score(score, kind)}")


def mark(trial: TrialRecord, kind: ScoreKind | None) -> GridCell:
    if trial.status == "failed":
        return GridCell("failed", "failed")
    if trial.status not in FINISHED:
        return GridCell("open", "unfinished")
    return score_mark(trial.score, kind) if kind else GridCell("plain", trial.status)


def grid_row(
    row: Row,
    trials: Sequence[TrialRecord],
    workflow: ResolvedWorkflow,
    members: Sequence[Sequence[MemberAnswer]],
    *,
    members_differ: bool,
) -> GridRow:
    """`members` holds, for each member that has a column, its answer in each repetition."""
    arms, kind = list(workflow.arms), workflow.score_kind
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
        one_line(row.columns.get(workflow.score.column if isinstance(workflow.score, Match) else "answer", ""), 60),
        [_member_cell(each, kind) for each in members]
        + [([mark(trial, kind) for trial in each], answer) for each, answer in zip(by_arm, answers, strict=True)],
        disagrees=members_differ or len(outcomes) > 1,
        troubled=any(trial.status == "failed" or trial.error for trial in trials),
    )


def _member_cell(answers: Sequence[MemberAnswer], kind: ScoreKind | None) -> tuple[list[GridCell], str]:
    marks = [score_mark(each.score, kind) for each in answers if each.score is not None]
    if len(answers) != 1:
        return marks, ""
    return marks, "(no answer)" if answers[0].answer is None else one_line(str(answers[0].answer), 60)


@dataclass(frozen=True)
class StepCard:
    place: str
    author: str
    mark: GridCell | None
    gist: str
    spent: str
    model: str
    remarks: Sequence[str]
    read: Sequence[tuple[str, str]]  # each label in its inbox, and whose work that was
    fields: Sequence[Shown]
    files: Sequence[Shown]
    folder: str  # where its prompt and transcript are


@dataclass(frozen=True)
class Cell:
    text: str = ""
    mark: GridCell | None = None
    share: float | None = None  # drawn as a bar
    comment: str = ""


@dataclass(frozen=True)
class Matrix:
    title: str
    headers: Sequence[str]
    rows: Sequence[tuple[str, Sequence[Cell]]]


@dataclass(frozen=True)
class Picture:
    shown: Shown
    title: str
    caption: str = ""
    notes: str = ""


class TrialView:
    def __init__(
        self, run: RunReader, row: Row, trial: TrialRecord, rivals: Sequence[TrialRecord], files: Files
    ) -> None:
        steps, kind = run.steps(trial), run.workflow.score_kind
        self.record, self.mark = trial, mark(trial, kind)
        self._row, self._steps, self._files, self._kind = row, steps, files, kind
        self._by_record = outcome.by_record(run, trial, steps)
        self._items = {step.id: document.item_of(run, step, steps) for step in steps}
        self._by_id = {step.id: step for step in steps}
        self._arms = {result_id(blinded(it, run.workflow)): it.arm for it in rivals if kind == "rank"}
        self._repeated = {step.phase for step in steps if step.round > 1}
        self._with_personas = {step.phase for step in steps if step.persona not in (None, PLAIN)}

    def task(self, prepared: Mapping[str, str]) -> Iterator[Shown]:
        """Yield the inputs as the arms got them, except repositories. `prepared` names the file that may fill each."""
        writers = {name: step for step in self._steps if step.stage == "prepare" for name in step.files}
        for name, version in self._row.inputs.items():
            if version.folder is None and (step := writers.get(prepared.get(name, ""))):
                shown = self._files.file(name, step.files[prepared[name]])
                yield replace(shown, note=f"As {step.who} wrote it in the phase {step.phase}. {shown.note}".strip())
            elif not inputs.type_of(version).is_repository:
                yield self._files.version(version)

    def given_changes(self) -> list[Shown]:
        """Return the change that each repository came with, such as a task's real solution."""
        repositories = (it for it in self._row.inputs.values() if inputs.type_of(it).is_repository)
        return list(filter(None, map(self._files.patch, repositories)))

    def result(self) -> list[Shown]:
        if self._by_record:
            return list(self._result_by_record())
        files = self.record.files.items()
        return [self._files.file(name, path) for name, path in files if not self._is_by_decision(path)]

    def _result_by_record(self) -> Iterator[Shown]:
        for part in self._by_record:
            text = "\n".join(f"{name}: {_spell(value)}" for name, value in part.fields.items())
            yield self._files.text(part.record, text) if text else Shown(part.record)
            yield from (self._files.file(name, path) for name, path in part.files.items())

    def result_fields(self) -> list[Shown]:
        """Return the result's fields without a tally's counts, which the tally's own step shows."""
        if self._by_record:
            return []
        decided = any(step.is_decision and step.fields == self.record.fields for step in self._steps)
        fields = self._fields(self.record.fields, decided)
        return [each for each in fields if not (decided and each.name in ("scores", "support", "settled"))]

    def steps(self) -> Iterator[StepCard]:
        for step in self._steps:
            own = {
                name: path for name, path in step.files.items() if not step.is_decision or self._is_by_decision(path)
            }
            own |= inputs.delivered(step.version) if step.version and step.changed else {}
            files = [self._files.file(name, path) for name, path in own.items() if not is_image(path)]
            spent = [dollars(step.cost_usd)] if step.agent and step.cost_usd is not None else []
            yield StepCard(
                self._place(step),
                self._author(step),
                GridCell("failed", "failed") if step.status == "failed" else self._mark(step),
                one_line(self._gist(step), 80),
                " · ".join([*spent, duration(step.seconds)]) if step.attempts else "",
                step.model or "",
                list(self._remarks(step)),
                [(label, self._name(id)) for label, id in step.inbox.items()],
                self._fields(step.fields, step.is_decision),
                files,
                step.folder if step.attempts else "",
            )

    def pictures(self) -> list[Picture]:
        """Return the original image, and then every image that a step made."""
        edited = dict.fromkeys(step.version.name for step in self._steps if step.version)
        starts = [self._row.inputs[name] for name in edited if name in self._row.inputs]
        found = [Picture(self._files.version(each), "Original") for each in starts if each.kind == "image"]
        for step in (step for step in self._steps if not step.is_decision):
            for name, path in step.files.items():
                if is_image(path):
                    found.append(Picture(self._files.file(name, path), self._place(step), *self._caption(step)))
            if step.version and step.version.kind == "image":
                title = f"{self._place(step)}: {'edited' if step.changed else 'unchanged'}"
                found.append(Picture(self._files.version(step.version), title, *self._caption(step)))
        return found

    def _caption(self, step: StepRecord) -> tuple[str, str]:
        notes = (self._files.file(name, path).text for name, path in step.files.items() if not is_image(path))
        return self._author(step), one_line(next(notes, None) or "", 300)

    def matrices(self) -> list[Matrix]:
        polls: dict[tuple[str, int], list[StepRecord]] = defaultdict(list)
        for step in self._steps:
            if not step.is_decision and any(map(_is_ballot, step.fields.values())):
                polls[step.phase, step.round].append(step)
        return [*self._rounds(), *map(self._ballots, polls.values())]

    def _rounds(self) -> Iterator[Matrix]:
        """Yield a table of each member's answer and confidence by round, if there were several rounds."""
        lines: dict[str, dict[int, Cell]] = defaultdict(dict)
        for step in (step for step in self._steps if step.stage == "solve"):
            key = "support" if step.is_decision else "confidence"
            share = step.fields.get(key) if type(step.fields.get(key)) in (int, float) else None
            share = share if share is not None and 0 <= share <= 1 else None
            if share is not None or "answer" in step.fields:
                name = f"{step.phase}: {_seat(step)}" if step.agent else step.phase
                answer = one_line(str(step.fields.get("answer", "")), 80)
                lines[name][step.round] = Cell(answer, self._mark(step), share, key if share is not None else "")
        rounds = sorted({round for cells in lines.values() for round in cells})
        if len(rounds) > 1:
            rows = [(name, [cells.get(round, Cell()) for round in rounds]) for name, cells in lines.items()]
            yield Matrix("Answers and confidence by round", ["", *(f"Round {round}" for round in rounds)], rows)

    def _ballots(self, voters: Sequence[StepRecord]) -> Matrix:
        voters = sorted(voters, key=_seat)
        votes: dict[str, dict[str, Cell]] = defaultdict(dict)
        for voter in voters:
            ballot = next(filter(_is_ballot, voter.fields.values()))
            voted_on = next(iter(voter.inbox), "").partition("/")[0]
            for label, vote in ballot.items():
                cell = Cell(f"{vote['credits']:+g}", comment=f"As {label}. {one_line(vote['comment'], 400)}")
                votes[voter.inbox.get(f"{voted_on}/{label}", label)][voter.id] = cell
        winners = {step.fields.get("winner") for step in self._steps if step.is_decision}
        rows = [
            (self._name(id) + ", the winner" * (id in winners), [votes[id].get(voter.id, Cell()) for voter in voters])
            for id in sorted(votes, key=self._name)
        ]
        headers = ["Work of", *(f"Credits from {_seat(voter)}" for voter in voters)]
        return Matrix(f"Ballots: {self._place(voters[0])}", headers, rows)

    def _author(self, step: StepRecord) -> str:
        if step.agent is None:
            return step.verb if step.is_decision else "command"
        return _seat(step) + (f" as {step.persona or PLAIN}" if step.phase in self._with_personas else "")

    def _place(self, step: StepRecord) -> str:
        return f"{step.phase}, round {step.round}" if step.phase in self._repeated else step.phase

    def _name(self, step_id: str) -> str:
        if step := self._by_id.get(step_id):
            return self._author(step) if step.agent else self._place(step)
        return f"the result of {self._arms.get(step_id, 'a trial')}"

    def _mark(self, step: StepRecord) -> GridCell | None:
        scores = self.record.also_scores
        return score_mark(scores[step.id], self._kind) if step.id in scores else None

    def _gist(self, step: StepRecord) -> str:
        if step.status != "ok":
            return step.failure.message if step.failure else step.status
        if step.subject:
            subject = self._by_id.get(step.subject)
            return f"grades {self._place(subject)}, {self._author(subject)}" if subject else ""
        if (item := self._items[step.id]) is not None:
            return f"for {outcome.describe_record(item)}"
        if "answer" in step.fields:
            confidence = step.fields.get("confidence")
            return one_line(str(step.fields["answer"]), 50) + (f" (confidence {confidence})" if confidence else "")
        brief = {name: value for name, value in step.fields.items() if isinstance(value, int | float)}
        flags = [f"{name}: {_spell(value)}" for name, value in brief.items()]
        return ", ".join(flags) if step.changed is None else "edited" if step.changed else "unchanged"

    def _remarks(self, step: StepRecord) -> Iterator[str]:
        if step.failure:
            yield one_line(step.failure.message, 1000)
        if step.attempts > 1:
            yield f"It took {plural(step.attempts, 'attempt')}."
        if step.served_model:
            yield f"{step.served_model} answered in place of {step.model or step.agent}."
        if step.searched:
            yield "It used the web."
        if step.refused_hosts:
            yield f"It was kept from reaching {one_line(', '.join(step.refused_hosts))}."

    def _fields(self, fields: Mapping[str, Any], decided: bool) -> list[Shown]:
        shown = {name: value for name, value in fields.items() if not _is_ballot(value)}
        if decided and "winner" in shown:
            shown["winner"] = self._name(str(shown["winner"]))
        if decided and isinstance(scores := shown.get("scores"), dict):
            shown["scores"] = "\n".join(f"{self._name(id)}: {score:.3g}" for id, score in scores.items())
        return [self._files.text(name, _spell(value), "in `agentteam show --json`") for name, value in shown.items()]

    def _is_by_decision(self, path: str) -> bool:
        """Say whether a decision wrote this file itself, like a tally's standings, rather than passing it on."""
        return any(step.is_decision and step.folder and path.startswith(f"{step.folder}/") for step in self._steps)


def _seat(step: StepRecord) -> str:
    return step.seat.removesuffix("#1") or step.agent or ""


def _is_ballot(value: Any) -> bool:
    votes = value.values() if isinstance(value, dict) else ()
    return bool(votes) and all(isinstance(vote, dict) and set(vote) == {"credits", "comment"} for vote in votes)


def _spell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if 0 < value < 1 else str(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2)
