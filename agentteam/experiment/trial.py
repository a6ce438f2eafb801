"""One trial: walk the arm, deliver its result, and score it."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from agentteam import inputs
from agentteam.draws import digest
from agentteam.engine import inbox
from agentteam.engine.dispatch import Dispatcher
from agentteam.engine.inbox import Desk
from agentteam.engine.walk import Failed, Walk, together
from agentteam.experiment import matching
from agentteam.model import Address, Version
from agentteam.store.records import Row, ScoreValue, StepRecord, TrialRecord
from agentteam.workflow.recipe import RESULT
from agentteam.workflow.schema import Match
from agentteam.workflow.values import Reference


class Trial:
    """`shared` is the desk that the row's `prepare` left, or why it failed."""

    def __init__(self, dispatcher: Dispatcher, row: Row, record: TrialRecord, shared: Desk | Failed) -> None:
        self._dispatcher, self._row, self._record, self._shared = dispatcher, row, record, shared
        self._ledger = dispatcher.ledger
        self._recipe = self._ledger.run.recipe
        self._arm = self._recipe.arms[record.arm]
        self._at = Address(row=record.row, arm=record.arm, repetition=record.repetition)
        self._walks: list[Walk] = []

    async def run(self) -> TrialRecord:
        """The finished record, which the caller saves. Raises Paused."""
        self._ledger.save_trial(self._record.model_copy(update={"status": "running"}))
        if isinstance(self._shared, Failed):
            return self._ended(status="failed", error=str(self._shared), score=self._score_of_failure())
        desk = Desk(dict(self._shared.inputs), dict(self._shared.works), notes=self._shared.notes)
        walk = Walk(self._dispatcher, self._arm.method, desk, self._at, "solve")
        self._walks.append(walk)
        try:
            await walk.follow()
            if not self._result(desk):
                raise Failed(f"'{self._arm.method.result}' never ran, so there is no result.")
        except Failed as error:
            return self._ended(desk, status="failed", error=str(error), score=self._score_of_failure())
        score, why_not = await self._grade(desk, self._result(desk), self._at)
        also_scores = await self._also_score(walk, score)
        return self._ended(
            desk, status="unmet" if walk.unmet else "done", score=score, error=why_not, also_scores=also_scores
        )

    def _score_of_failure(self) -> ScoreValue:
        return False if self._recipe.score_kind == "boolean" else None

    def _ended(self, desk: Desk | None = None, **outcome: Any) -> TrialRecord:
        walked = {step.id for walk in self._walks for step in walk.steps}
        self._ledger.supersede(self._at, ("solve", "judge"), walked)
        files, fields = _merged(self._result(desk) if desk else [])
        notes = tuple(note for walk in self._walks for note in (*walk.desk.notes, *walk.notes.values()) if note)
        blank = {"also_scores": {}, "files": files, "fields": fields, "notes": notes, "ended_at": time.time()}
        return self._record.model_copy(update=blank | outcome)

    def _result(self, desk: Desk) -> Sequence[StepRecord]:
        name = self._arm.method.result or ""
        if version := desk.inputs.get(name):
            return [inbox.stand_in(digest(version.fingerprint)[:16], self._files(version), {})]
        return [
            work.model_copy(update={"files": work.files | self._files(work.version)}) if work.version else work
            for work in desk.works.get(name, ())
        ]

    def _files(self, version: Version) -> dict[str, str]:
        if version.folder is not None:
            return inputs.delivered(version)
        path = f"inputs/text/{self._record.position}/{version.entry}"
        inputs.remove(self._ledger.run.folder / path)
        inputs.place(version.text or "", self._ledger.run.folder / path)
        return {version.entry: path}

    async def _grade(self, desk: Desk, result: Sequence[StepRecord], at: Address) -> tuple[ScoreValue, str | None]:
        """The score, or else why there is none. Only here do the other columns come into play."""
        score = self._recipe.score
        if score is None or score == "rank":
            return None, None
        graded = {self._arm.method.result or "": result} if at.subject else {}
        blinded = [work.model_copy(update=self._arm.blind(work.files, work.fields)) for work in result]
        judging = Desk(dict(desk.inputs), {**desk.works, **graded, RESULT: blinded}, self._row.columns)
        self._walks.append(Walk(self._dispatcher, self._arm.judge, judging, at, "judge"))
        try:
            await self._walks[-1].follow()
        except Failed as error:
            return None, f"Ungraded. {error}"
        reference = score.field if isinstance(score, Match) else score
        if (value := _field(judging.works | {RESULT: result}, reference)) is None:
            return None, f"Ungraded. Nothing returned {reference}."
        return self._match(score, value) if isinstance(score, Match) else value, None

    def _match(self, match: Match, value: object) -> bool | None:
        return matching.matches(value, self._row.columns[match.equals], match.mode)

    async def _also_score(self, walk: Walk, own_score: ScoreValue) -> dict[str, ScoreValue]:
        score, delivered = self._recipe.score, {work.id for work in self._result(walk.desk)}

        async def grade(step: StepRecord, field: str) -> tuple[str, ScoreValue]:
            if not self._arm.judge.phases:
                value = step.fields.get(field)
                return step.id, self._match(score, value) if isinstance(score, Match) else value
            if step.id in delivered and len(delivered) == 1:
                return step.id, own_score
            return step.id, (await self._grade(walk.desk, [step], self._at.model_copy(update={"subject": step.id})))[0]

        fields = {reference.phase: reference.field for reference in self._recipe.also_score}
        steps = [step for step in walk.steps if step.phase in fields and step.status == "ok"]
        return dict(await together(grade(step, fields[step.phase]) for step in steps))


def _field(works: Mapping[str, Sequence[StepRecord]], reference: Reference) -> Any:
    return next((work.fields.get(reference.field) for work in works.get(reference.phase, ())), None)


def _merged(works: Sequence[StepRecord]) -> tuple[dict[str, str], dict[str, Any]]:
    """The work of several members is delivered under a letter each."""
    if len(works) == 1:
        return works[0].files, works[0].fields
    labelled = {inbox.label(index): work for index, work in enumerate(works)}
    files = {f"{label}/{name}": path for label, work in labelled.items() for name, path in work.files.items()}
    return files, {label: work.fields for label, work in labelled.items() if work.fields}
