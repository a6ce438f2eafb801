"""`run`: runs a shell command in the sandbox, in place of an agent."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from agentteam.core.model import WorkingCopy
from agentteam.inputs.git import check_files, repositories
from agentteam.language.phases.sandboxed import SandboxedPhase
from agentteam.language.pipeline import PhaseContext, Pipeline, Problem, Scope
from agentteam.language.state import Task
from agentteam.language.values import FieldName, is_blank, names, render, whole_name


def _as_command(written: Any) -> Any:
    """YAML reads the commands `true` and `false` as booleans."""
    return "" if written is None else str(written).lower() if isinstance(written, bool) else written


class RunPhase(SandboxedPhase):
    verb = "run"
    own_fields = {"passed": "boolean"}
    usual_retries = 0

    run: Annotated[str, BeforeValidator(_as_command)]
    restore: Literal["tests"] | None = None
    keep: FieldName | None = Field(None, alias="except")
    source: str | None = Field(None, alias="from")  # another git input, whose tests are restored instead of the base's
    spoil: Literal["code"] | None = None

    @model_validator(mode="after")
    def _keeps_its_output(self) -> Self:
        if "output.txt" in self.writes:
            raise ValueError(f"output.txt holds what '{self.name}' prints. Write a file of another name.")
        return self

    @property
    def uses(self) -> list[str]:
        return [*filter(None, [whole_name(self.run), self.source]), *super().uses]

    @property
    def alters_copy(self) -> bool:
        return bool(self.restore or self.spoil)

    def altered(self, copy: WorkingCopy, task: Task, context: PhaseContext) -> WorkingCopy | None:
        if not self.alters_copy:
            return copy
        stored = context.root / copy.version.path
        if source := context.state.inputs.get(self.source or ""):
            hidden = repositories.judges(context.root / source.path, task.prompt, stored)
            # Tests inside a source file would never run if the edit has moved that file, so the edit must not pass.
            lost = set(filter(check_files.has_inline_tests, hidden)) - repositories.paths(stored)
            spoil = repositories.sort_changes(stored, task.prompt).code if lost else ()
            return copy.model_copy(update={"restore": tuple(hidden), "restore_from": source, "spoil": tuple(spoil)})
        listing = context.state.outputs.get(self.keep.phase, ()) if self.keep else ()
        allowed = "\n".join(str(output.fields.get(self.keep.field, "")) for output in listing if self.keep)
        files = repositories.sort_changes(stored, task.prompt, allowed)
        key, paths = ("restore", files.judges) if self.restore else ("spoil", files.code)
        return copy.model_copy(update={key: tuple(paths)}) if paths else None

    def is_off(self, pipeline: Pipeline, values: Mapping[str, Any]) -> bool:
        return is_blank(self.run, values)

    @classmethod
    def outcome(cls, fields: Mapping[str, Any]) -> tuple[bool, str]:
        if fields.get("spoiled"):
            return (False, "can't see the change") if fields.get("passed") else (True, "sees the change")
        return (True, "passed") if fields.get("passed") else (False, "did not pass")

    def check(self, scope: Scope) -> Iterator[Problem]:
        if whole_name(self.run):
            yield from (("run", problem) for problem in scope.check_template(self.run))
        else:
            yield from (("run", problem) for problem in self._spliced_names(scope))
        yield from super().check(scope)
        yield from self._check_alterations(scope)

    def _check_alterations(self, scope: Scope) -> Iterator[Problem]:
        copied = scope.pipeline.inputs.get(self.works_in or "")
        if self.restore and self.spoil:
            yield "spoil", "a phase either restores or spoils files. Use one phase for each."
        elif self.alters_copy and not (copied and copied.type.is_repository):
            yield "restore" if self.restore else "spoil", "this needs a repository. Add 'in' with a git input."
        source = scope.pipeline.inputs.get(self.source or "")
        if self.source and not (self.restore and source and source.type.is_repository and not source.optional):
            yield (
                "from",
                "'from' names the git input whose tests are restored. It needs 'restore: tests' and that input.",
            )
        if self.keep:
            kind, problem = scope.field(self.keep, scope.before, "earlier phase")
            if not self.restore or self.source:
                yield "except", "'except' lists files that 'restore' leaves alone. It needs 'restore', without 'from'."
            elif kind not in ("text", "optional text"):
                yield "except", f"'{self.keep}' is no text. Name a field that lists paths." if kind else problem

    def _spliced_names(self, scope: Scope) -> Iterator[str]:
        known = {*scope.pipeline.inputs, *scope.pipeline.settings}
        for name in names(self.run):
            if name in known or (scope.judging and _looks_like_a_column(name, self.run)):
                yield (
                    f"'${name}' is never spliced into a command. Make the whole command one $name, or read an "
                    f"input or column from inbox/. A shell variable of that name is written ${{{name}}}."
                )

    async def plan(self, context: PhaseContext) -> Sequence[Task]:
        return [Task(render(self.run, context.values) if whole_name(self.run) else self.run)]


def _looks_like_a_column(name: str, command: str) -> bool:
    """Whether this is a lowercase name that the command never sets. The shell would replace it with nothing."""
    return name.islower() and not re.search(rf"\b{name}\s*=|(?<![$\w/.]){name}(?![\w.])", command)
