"""All the trials of a run. Only as many rows are in memory as can keep the steps busy."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

from agentteam import inputs
from agentteam.engine.brake import Paused
from agentteam.engine.dispatch import Dispatcher
from agentteam.engine.inbox import Desk
from agentteam.engine.walk import Failed, Walk, together
from agentteam.errors import UsageError
from agentteam.experiment import ranking
from agentteam.experiment.trial import Trial
from agentteam.model import Address, Version
from agentteam.store.records import Row, StepRecord, TrialRecord
from agentteam.text import decode
from agentteam.workflow.recipe import Method


class Runner:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._ledger = dispatcher, dispatcher.ledger
        self._recipe = self._ledger.run.recipe
        self._rows = asyncio.Semaphore(self._ledger.record.options.jobs)
        self._trials = asyncio.Semaphore(self._ledger.record.options.jobs)

    async def run(self) -> None:
        """Returns when every trial has ended, or the brake is pulled and the attempts in flight are in."""
        async with asyncio.TaskGroup() as background:
            attending = background.create_task(self._dispatcher.attend())
            async with asyncio.TaskGroup() as group:
                for row in self._ledger.run.rows():
                    await self._rows.acquire()
                    if self._dispatcher.brake.reason:
                        break
                    group.create_task(self._row(row)).add_done_callback(lambda _: self._rows.release())
            attending.cancel()

    async def _row(self, row: Row) -> None:
        trials = self._ledger.run.trials(row.id)
        if not (pending := [trial for trial in trials if trial.status == "pending"]):
            return
        with contextlib.suppress(Paused):
            shared = await self._prepare(row)
            # A ranking needs the whole row, and replaying its finished trials costs nothing.
            ended = await together(
                self._trial(row, trial, shared) for trial in (trials if self._recipe.ranker else pending)
            )
            for repetition in range(1, self._recipe.repeats + 1) if self._recipe.ranker else ():
                await self._rank(row, [trial for trial in ended if trial.repetition == repetition])

    async def _trial(self, row: Row, record: TrialRecord, shared: Desk | Failed) -> TrialRecord:
        async with self._trials:
            ended = await Trial(self._dispatcher, row, record, shared).run()
        if not self._recipe.ranker:
            self._ledger.save_trial(ended)
        return ended

    async def _prepare(self, row: Row) -> Desk | Failed:
        desk, prepared = Desk(dict(row.inputs)), self._recipe.prepared
        given = self._recipe.generated & row.inputs.keys()  # the user's own stand in for what would be made
        fills = {name: file for name, file in prepared.items() if name not in given}
        if not self._recipe.prepare.phases or (prepared and not fills):
            return desk
        walk = Walk(self._dispatcher, self._recipe.prepare, desk, Address(row=row.id, arm=""), "prepare")
        try:
            await walk.follow()
            for step in walk.steps:
                wanted = {name: file for name, file in fills.items() if file in step.files}
                desk.inputs |= {name: self._fill(name, step, file) for name, file in wanted.items()}
            if absent := fills.keys() - desk.inputs.keys():
                raise Failed(f"prepare wrote nothing for the input '{min(absent)}'.")
        except (Failed, UsageError) as error:
            return Failed(str(error))
        self._ledger.supersede(Address(row=row.id, arm=""), ("prepare",), {step.id for step in walk.steps})
        desk.notes = tuple(walk.notes.values())
        return desk

    def _fill(self, name: str, step: StepRecord, file: str) -> Version:
        root, folder, kind = self._ledger.run.folder, f"{step.folder}/inputs/{name}", self._recipe.inputs[name].kind
        if kind == "text":
            try:
                return inputs.text(name, decode((root / step.files[file]).read_bytes()))
            except UnicodeDecodeError:
                raise Failed(f"prepare wrote {file}, which is no text.") from None
        inputs.remove(root / folder)  # left by an earlier walk
        return inputs.freeze(name, kind, root / step.files[file], root, folder)

    async def _rank(self, row: Row, trials: Sequence[TrialRecord]) -> None:
        at = Address(row=row.id, arm="", repetition=trials[0].repetition)

        async def ask(method: Method, works: Mapping[str, Sequence[StepRecord]]) -> StepRecord | None:
            walk = Walk(self._dispatcher, method, Desk(dict(row.inputs), dict(works), row.columns), at, "judge")
            with contextlib.suppress(Failed):
                await walk.follow()
            self._ledger.supersede(at, ("judge",), {step.id for step in walk.steps})
            return next((step for step in walk.steps if step.status == "ok"), None)

        rivals = [ranking.blinded(trial, self._recipe) for trial in trials if trial.status != "failed"]
        ranks = await ranking.rank(row, rivals, ask, self._recipe.ranker[0], self._recipe) if len(rivals) > 1 else None
        for trial in trials:
            score = ranks.get(trial.position) if ranks else None
            error = trial.error or ("Ungraded. The row could not be ranked." if score is None else None)
            self._ledger.save_trial(trial.model_copy(update={"score": score, "error": error}))
