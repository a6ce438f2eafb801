"""`approve`: a person says yes or no. Until then the trial waits."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from agentteam.core.text import one_line, well_formed
from agentteam.language.phases.sandboxed import check_reads, fill_inbox
from agentteam.language.pipeline import Phase, PhaseContext, Pipeline, Problem, Scope
from agentteam.language.state import Decision
from agentteam.language.values import Many, empty_if_null, is_blank, render

QUESTION_FILE = "question.md"


class ApprovePhase(Phase):
    verb = "approve"
    own_fields = {"approved": "boolean", "comment": "text", "revise": "boolean"}

    approve: Annotated[str, empty_if_null("")]
    reads: Annotated[tuple[str, ...], Many] = ()

    @staticmethod
    def answer(*, approved: bool, comment: str) -> dict[str, Any]:
        """The fields for a person's answer. A rejection that says why asks for the work to be revised."""
        comment = well_formed(comment).strip()
        return {"approved": approved, "comment": comment, "revise": not approved and bool(comment)}

    @property
    def read_names(self) -> tuple[str, ...]:
        return self.reads

    def is_off(self, pipeline: Pipeline, values: Mapping[str, Any]) -> bool:
        return is_blank(self.approve, values)

    @property
    def summary(self) -> str:
        return "a person"

    @classmethod
    def outcome(cls, fields: Mapping[str, Any]) -> tuple[bool, str]:
        return (True, "approved") if fields.get("approved") else (False, "rejected")

    def check(self, scope: Scope) -> Iterator[Problem]:
        yield from (("approve", problem) for problem in scope.check_template(self.approve))
        yield from check_reads(self.reads, scope)

    async def plan(self, context: PhaseContext) -> Decision:
        question = render(self.approve, context.values)
        shown = fill_inbox(self.reads, context.pipeline, context.state, context.seed, context.at)
        basis = [question, [version.fingerprint for version in shown.inputs], shown.authors]
        if answered := context.recorded(basis, 0):
            note = f"'{self.name}' was rejected. {one_line(answered.fields['comment'], 300)}".strip()
            return Decision(basis, answered.fields, note="" if answered.fields["approved"] else note)
        files, texts = shown.as_files()
        return Decision(basis, files=files, texts=texts | {QUESTION_FILE: question}, waiting=True)
