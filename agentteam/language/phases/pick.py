"""`pick`: makes one of a phase's edits the next version of its input."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agentteam.core.model import FieldType, StepOutput
from agentteam.language.phases.sandboxed import SandboxedPhase
from agentteam.language.pipeline import Phase, PhaseContext, Pipeline, Problem, Scope
from agentteam.language.state import Decision
from agentteam.language.values import Conditions, FieldName, Name


class PickPhase(Phase):
    verb = "pick"
    own_fields = {"picked": "boolean", "winner": "text"}

    pick: Name
    where: Conditions = ()
    by: FieldName | None = None

    @property
    def picks_from(self) -> str:
        return self.pick

    def has_result(self, fields: Mapping[str, Any]) -> bool:
        return bool(fields["picked"])

    def chooses_from(self, pipeline: Pipeline) -> Sequence[SandboxedPhase]:
        editing = pipeline.phase(self.pick)
        return [editing] if isinstance(editing, SandboxedPhase) and editing.edits else []

    def fields(self, pipeline: Pipeline) -> dict[str, FieldType]:
        among = self.chooses_from(pipeline)
        return {**(among[0].returns if among else {}), **self.own_fields}

    def is_off(self, pipeline: Pipeline, values: Mapping[str, Any]) -> bool:
        return any(editing.is_off(pipeline, values) for editing in self.chooses_from(pipeline))

    @classmethod
    def outcome(cls, fields: Mapping[str, Any]) -> tuple[bool, str]:
        return (True, "picked one") if fields.get("picked") else (False, "picked none")

    def check(self, scope: Scope) -> Iterator[Problem]:
        if problem := scope.check_editing(self.pick):
            yield "pick", problem
            return
        yield from scope.check_where(self.where, self.pick)
        if self.by and (problem := self._check_by(scope)):
            yield "by", problem

    def _check_by(self, scope: Scope) -> str | None:
        assert self.by
        kind, problem = scope.field(self.by, scope.before, "earlier phase")
        if kind is None:
            return problem
        judge, pipeline = scope.before[self.by.phase], scope.pipeline
        if self.by.field == "winner" and [each.name for each in judge.chooses_from(pipeline)] == [self.pick]:
            is_single = judge.most_steps(pipeline) <= 1
            return None if is_single else f"'{judge.name}' has a winner for each record. Vote without 'for_each'."
        if kind != "letter" or not isinstance(judge, SandboxedPhase) or scope.first_read(judge) != self.pick:
            fix = f"Give a tally's winner, or a letter from a phase that reads '{self.pick}' first."
            return f"'{self.by}' names no edit. {fix}"
        if judge.most_steps(pipeline) > 1 and scope.before[self.pick].most_steps(pipeline) > 1:
            return f"several edits take one judge, and '{judge.name}' has more. Ask one member there, or tally ballots."
        return None

    async def plan(self, context: PhaseContext) -> Decision | None:
        state, editing = context.state, self.chooses_from(context.pipeline)[0]
        edits = state.edits(self.pick)
        if not edits and self.pick in state.skipped:
            return None
        fit = [edit for edit in edits if not state.unmet(self.where, edit)]
        judges = state.current(self.by.phase) if self.by else ()
        basis = [[step.id for step in steps] for steps in (edits, fit, judges)]
        conditions = " and ".join(str(each) for each in self.where if each.phase not in state.off)
        if not fit:
            why = f"{conditions} held for no edit" if edits else "there is no edit"
            note = f"Nothing was picked from '{self.pick}': {why}."
            return Decision(basis, {"picked": False}, note=note, refuses=editing.edits)
        named = next((edit for judge in judges for edit in fit if edit.id == self._named_by(judge)), None)
        winner, note = named or fit[0], ""
        if editing.most_steps(context.pipeline) > 1:
            held = f"{conditions} held for {len(fit)} of {len(edits)}. " if conditions else ""
            how = "It was the only one left" if len(fit) == 1 else f"{self.by} named it" if named else "It stands first"
            note = f"The edit by {_author(winner, edits)} was picked. {held}{how}."
        fields = winner.fields | {"picked": True, "winner": winner.id}
        return Decision(basis, fields, winner.files, note=note, version=winner.version)

    def _named_by(self, judge: StepOutput) -> str:
        """The id of the step that this judge chose. A tally gives the id itself, and a letter is found in the inbox."""
        value = str(judge.fields.get(self.by.field if self.by else ""))
        return judge.inbox.get(f"{self.pick}/{value}", value)


def _author(edit: StepOutput, among: Sequence[StepOutput]) -> str:
    twins = sum(each.member_name == edit.member_name for each in among)
    return (edit.seat if twins > 1 else edit.member_name) or "a command"
