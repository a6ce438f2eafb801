"""Does every name in a list of phases refer to something? Personas and files are gathered on the way."""

from collections.abc import Iterable, Iterator, Mapping

from agentteam.config import Config
from agentteam.core.errors import did_you_mean
from agentteam.core.model import EMPTY, UNCHANGED, FieldType
from agentteam.core.yamlfile import Document, Place
from agentteam.language import values
from agentteam.language.phases import Phase, SandboxedPhase
from agentteam.language.phases.base import Problem
from agentteam.language.resolved import RESULT, Pipeline
from agentteam.language.schema import Repeat, flatten
from agentteam.language.values import Condition, Reference


class Scope:
    """The names that a pipeline's phases may use. Each kind of phase checks its own keys against it.

    `earlier` are the phases that ran before the pipeline. In a judge, any other unknown name is a column.
    """

    def __init__(
        self, document: Document, pipeline: Pipeline, config: Config, earlier: Mapping[str, Phase], *, judging: bool
    ) -> None:
        self.pipeline, self.config, self.judging, self.folder = pipeline, config, judging, document.path.parent
        self.phase_names = {*(phase.name for phase, _ in flatten(pipeline.phases)), *earlier, *[RESULT] * judging}
        self.problems: list[str] = []
        self.columns: list[str] = []
        self.personas: dict[str, str] = {}
        self.files: dict[str, str] = {}
        self._document, self._earlier = document, earlier
        self.before: dict[str, Phase] = {}  # the pipeline's own, up to the one being checked

    def check(self, at: Place) -> Pipeline:
        """Fills `problems`, and gives the pipeline with its personas and files."""
        for index, block in enumerate(self.pipeline.phases):
            if isinstance(block, Repeat):
                own = {phase.name: phase for phase in block.phases}
                self._report((*at, index), self._check_when(block.when, {}))
                for inner, phase in enumerate(block.phases):
                    self._check_phase(phase, (*at, index, "phases", inner), own)
                for key, conditions in (("until", block.until), ("stop_if", block.stop_if)):
                    self._report((*at, index), self.check_conditions(key, conditions, own, "phase of this repeat"))
            else:
                self._check_phase(block, (*at, index), {})
        return self.pipeline.model_copy(update={"personas": self.personas, "files": self.files})

    def _check_phase(self, phase: Phase, at: Place, same_repeat: Mapping[str, Phase]) -> None:
        if phase.name in (*self._earlier, *self.before, *self.pipeline.inputs, RESULT):
            self._report(at, [("name", f"the name '{phase.name}' is taken. Give the phase another.")])
        self._report(at, (*self._check_when(phase.when, same_repeat), *phase.check(self)))
        self.before[phase.name] = phase

    def _check_when(self, conditions: Iterable[Condition], same_repeat: Mapping[str, Phase]) -> Iterator[Problem]:
        phases = {**self._earlier, **self.before, **same_repeat}
        return self.check_conditions("when", conditions, phases, "phase that runs before this")

    def _report(self, at: Place, problems: Iterable[Problem]) -> None:
        for key, message in problems:
            self.problems.append(self._document.point((*at, key) if isinstance(key, str) else at + key, message))

    def sandboxed_before(self) -> dict[str, SandboxedPhase]:
        """The pipeline's `ask` and `run` phases that stand before the one being checked."""
        return {name: phase for name, phase in self.before.items() if isinstance(phase, SandboxedPhase)}

    def first_read(self, phase: SandboxedPhase) -> str | None:
        """The first phase among its `reads`, whose work its ballots and letters are on."""
        return next((name for name in phase.reads if name in self.phase_names), None)

    def check_editing(self, name: str) -> str | None:
        editing = [each.name for each in self.sandboxed_before().values() if each.edits]
        return None if name in editing else f"'{name}' is no earlier phase that edits. {did_you_mean(name, editing)}"

    def check_where(self, conditions: Iterable[Condition], editing: str) -> Iterator[Problem]:
        """Each must say something of a single edit: it names the editing phase, or one that goes through its edits."""
        about = {
            name: phase
            for name, phase in self.sandboxed_before().items()
            if name == editing or (str(phase.for_each) == editing and not phase.edits)
        }
        return self.check_conditions("where", conditions, about, f"phase with 'for_each: {editing}'")

    def field(self, reference: Reference, phases: Mapping[str, Phase], what: str) -> tuple[FieldType | None, str]:
        """The field's type, or else None and what is wrong. `what` describes the `phases` that may be named."""
        if reference.phase not in phases:
            return None, f"'{reference.phase}' is no {what}. {did_you_mean(reference.phase, phases)}"
        phase = phases[reference.phase]
        fields = phase.fields(self.pipeline)
        if isinstance(reference, Condition) and isinstance(phase, SandboxedPhase) and phase.edits:
            fields = {UNCHANGED: "boolean", EMPTY: "boolean", **fields}
        hint = did_you_mean(reference.field, fields)
        return fields.get(reference.field), f"'{reference.phase}' returns no field '{reference.field}'. {hint}"

    def check_template(self, text: str) -> Iterator[str]:
        inputs, settings = self.pipeline.inputs, self.pipeline.settings
        for name in values.names(text):
            if name in inputs and inputs[name].kind != "text":
                yield f"'${name}' is no text. List {name} under 'reads' instead."
            elif name not in inputs and name not in settings:
                if self.judging:
                    self.columns.append(name)
                else:
                    hint = did_you_mean(name, [*inputs, *settings])
                    yield f"'${name}' is no input or setting. {hint} A dollar sign is written $$."
        for name in values.braced_names(text):
            if name in inputs or name in settings or self.judging:
                yield f"'${{{name}}}' is never filled in. Write ${name}, or $${{{name}}} for this very text."

    def check_conditions(
        self, key: str, conditions: Iterable[Condition], phases: Mapping[str, Phase], what: str
    ) -> Iterator[Problem]:
        for index, condition in enumerate(conditions):
            kind, problem = self.field(condition, phases, what)
            if kind is None:
                yield (key, index), problem
            elif kind not in (("boolean",) if condition.at_least is None else ("number", "fraction")):
                yield (key, index), f"'{condition}' can't hold. Name a boolean, or compare a number with '>='."
            elif kind == "fraction" and (condition.at_least or 0) > 1:
                yield (key, index), f"'{condition}' can never hold. Write a fraction from 0 to 1, like 0.8."
