"""`run`: a shell command stands where an agent would."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from agentteam.workflow import template
from agentteam.workflow.phases.base import Problem
from agentteam.workflow.phases.context import PhaseContext, Task
from agentteam.workflow.phases.sandboxed import SandboxedPhase

if TYPE_CHECKING:
    from agentteam.workflow.check import Scope
    from agentteam.workflow.resolved import Pipeline


def _as_command(written: Any) -> Any:
    """YAML reads the commands `true` and `false` as booleans."""
    return "" if written is None else str(written).lower() if isinstance(written, bool) else written


class RunPhase(SandboxedPhase):
    verb = "run"
    own_fields = {"passed": "boolean"}
    usual_retries = 0

    run: Annotated[str, BeforeValidator(_as_command)]

    @model_validator(mode="after")
    def _keeps_its_output(self) -> Self:
        if "output.txt" in self.writes:
            raise ValueError(f"output.txt holds what '{self.name}' prints. Write a file of another name.")
        return self

    @property
    def uses(self) -> list[str]:
        return [*filter(None, [template.whole_name(self.run)]), *super().uses]

    def is_off(self, pipeline: "Pipeline", values: Mapping[str, Any]) -> bool:
        return template.is_blank(self.run, values)

    @classmethod
    def outcome(cls, fields: Mapping[str, Any]) -> tuple[bool, str]:
        return (True, "passed") if fields.get("passed") else (False, "did not pass")

    def check(self, scope: "Scope") -> Iterator[Problem]:
        if template.whole_name(self.run):
            yield from (("run", problem) for problem in scope.check_template(self.run))
        else:
            yield from (("run", problem) for problem in self._spliced_names(scope))
        yield from super().check(scope)

    def _spliced_names(self, scope: "Scope") -> Iterator[str]:
        known = {*scope.pipeline.inputs, *scope.pipeline.settings}
        for name in template.names(self.run):
            if name in known or (scope.judging and _looks_like_a_column(name, self.run)):
                yield (
                    f"'${name}' is never spliced into a command. Make the whole command one $name, or read an "
                    f"input or column from inbox/. A shell variable of that name is written ${{{name}}}."
                )

    async def plan(self, context: PhaseContext) -> Sequence[Task]:
        return [Task(template.render(self.run, context.values) if template.whole_name(self.run) else self.run)]


def _looks_like_a_column(name: str, command: str) -> bool:
    """A name in small letters that the command itself never sets. The shell would make it empty."""
    return name.islower() and not re.search(rf"\b{name}\s*=|(?<![$\w/.]){name}(?![\w.])", command)
