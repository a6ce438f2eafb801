"""What goes into a step's sandbox and what must come out: the keys that `ask` and `run` share, and the inbox."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Annotated, ClassVar

from pydantic import Field

from agentteam import inputs
from agentteam.agents.contract import RESULT_FILE
from agentteam.core.errors import UsageError, did_you_mean
from agentteam.core.model import Address, FieldType, InboxFile, InputVersion, StepOutput, WorkingCopy
from agentteam.core.seeds import shuffled
from agentteam.language import lookup
from agentteam.language.pipeline import Phase, PhaseContext, Pipeline, Problem, Scope
from agentteam.language.state import Task, TrialState
from agentteam.language.values import (
    Conditions,
    Duration,
    ForEach,
    Many,
    Name,
    Output,
    Reference,
    Returned,
    empty_if_null,
)

ITEM_FILE = "item.json"
MAX_ITEMS = 1000
TRANSIENT_RETRIES = 5  # the retries after a failure that is the vendor's fault


class SandboxedPhase(Phase):
    usual_retries: ClassVar[int]

    reads: Annotated[tuple[str, ...], Many] = ()
    edits: str | None = None
    works_in: str | None = Field(None, alias="in")
    must_change: bool = False
    writes: Annotated[tuple[Output, ...], Many] = ()
    returns: Annotated[dict[Name, Returned], empty_if_null({})] = {}
    timeout: Duration = 3600
    silence: Duration = 1200
    retries: int | None = Field(None, ge=0, le=100)
    need: int | None = Field(None, ge=0)
    for_each: ForEach | None = None
    max: int | None = Field(None, ge=1, le=MAX_ITEMS)
    where: Conditions = ()

    @property
    def team_size(self) -> tuple[int, int]:
        """The fewest and the most tasks that the phase plans."""
        return 1, 1

    @property
    def read_names(self) -> tuple[str, ...]:
        return self.reads

    @property
    def written_files(self) -> tuple[str, ...]:
        return self.writes

    @property
    def edited_input(self) -> str | None:
        return self.edits

    @property
    def goes_through(self) -> tuple[ForEach, int | None] | None:
        return (self.for_each, self.max) if self.for_each else None

    @property
    def uses(self) -> list[str]:
        return [name for name in (*self.reads, self.edits, self.works_in) if name]

    @property
    def hides_own(self) -> bool:
        """Whether a member's own work is left out of what it reads."""
        return False

    @property
    def alters_copy(self) -> bool:
        """Whether it restores or spoils files of its working copy before it starts."""
        return False

    def worded(self, task: Task, context: PhaseContext, item: object) -> Task:
        """The task with its prompt filled in. `item` is the step's entry of the list under `for_each`, if any."""
        return task

    def altered(self, copy: WorkingCopy, task: Task, context: PhaseContext) -> WorkingCopy | None:
        """The working copy with the files to restore or spoil. None if there are none, and so no step is needed."""
        return copy

    def fields(self, pipeline: Pipeline) -> dict[str, FieldType]:
        return {**self.returns, **self.own_fields}

    def examines(self, pipeline: Pipeline) -> str | None:
        """The phase whose edits `for_each` goes through, or `where` chooses among."""
        if self.for_each:
            return None if self.for_each.field else self.for_each.phase
        tested = pipeline.phase(self.where[0].phase) if self.where else None
        if isinstance(tested, SandboxedPhase) and tested.for_each and not tested.edits:
            return tested.for_each.phase
        return tested.name if tested else None

    def most_steps(self, pipeline: Pipeline) -> int:
        return self.team_size[1] * pipeline.most_items(self)

    def fewest_steps(self, pipeline: Pipeline) -> int:
        if pipeline.can_fail(self.where) or (self.for_each and self.for_each.field):
            return 0
        # A member casts no ballot unless there is another member's work to vote on.
        if "ballot" in self.returns.values():
            among = next((name for name in self.reads if name not in pipeline.inputs and "/" not in name), "")
            if pipeline.fewest_outputs(self, among) < 1 + self.hides_own:
                return 0
        edits = pipeline.fewest_outputs(self, editing) if (editing := self.examines(pipeline)) else 1
        return self.team_size[0] * (edits if self.for_each else min(edits, 1))

    def needed(self, steps: int) -> int:
        return steps if self.need is None else min(self.need, steps)

    def most_retries(self, *, transient: bool) -> int:
        if self.retries is not None:
            return self.retries
        return TRANSIENT_RETRIES if transient else self.usual_retries

    def check(self, scope: Scope) -> Iterator[Problem]:
        yield from self._check_copy(scope)
        yield from check_reads(self.reads, scope)
        yield from self._check_for_each(scope)
        for kind in ("ballot", "letter"):
            if kind in self.returns.values() and not scope.phase_names & set(self.reads):
                yield "returns", f"a {kind} needs candidates. List their phase first under 'reads'."
        if self.need and self.need > (most := self.most_steps(scope.pipeline)) > 0:
            yield "need", f"{self.need} members can't succeed where {most} are asked. Lower 'need'."

    def _check_for_each(self, scope: Scope) -> Iterator[Problem]:
        source = self.for_each
        if source and source.field:
            listed = Reference(phase=source.phase, field=source.field)
            kind, problem = scope.field(listed, sandboxed_before(scope), "earlier ask or run phase")
            if not isinstance(kind, list):
                yield "for_each", f"'{source}' is no list, like [text] or [{{name: text}}]." if kind else problem
            if not self.max:
                yield "for_each", "the list needs a limit, so that the most calls are known. Add 'max: N'."
            if self.where:
                yield "where", "'where' chooses among edits, not among the records of a list. Remove it."
            if ITEM_FILE in (*self.writes, *(PurePosixPath(name).name for name in self.reads)):
                yield "for_each", f"{ITEM_FILE} holds the record. Give your file another name."
            return
        if self.max:
            yield "max", "'max' limits a list. Add 'for_each: phase.field', or remove it."
        if source or self.where:
            editing = self.examines(scope.pipeline) or self.where[0].phase
            if wrong := scope.check_editing(editing):
                yield "for_each" if source else "where", wrong
            else:
                yield from scope.check_where(self.where, editing)

    def _check_copy(self, scope: Scope) -> Iterator[Problem]:
        inputs = scope.pipeline.inputs
        for key, name in (("edits", self.edits), ("in", self.works_in)):
            if name and name not in inputs:
                yield key, f"'{name}' is no input. {did_you_mean(name, inputs)}"
            elif name == "inbox":
                yield key, "a copy of 'inbox' would stand where the step's inbox is. Rename the input."
            elif name and key == "edits" and inputs[name].optional:
                yield key, f"'{name}' may be absent, so it can't be edited. Remove 'optional' from it."
        used = {name for name in (*self.reads, self.edits, self.works_in) if name and name in inputs}
        if sum(inputs[name].type.is_repository for name in used) > 1:
            yield "reads", "a step can be given only one git input. Make the others 'folder', or use another phase."
        if self.edits and self.works_in:
            yield "in", "a phase works on one copy. Keep either 'edits' or 'in'."
        if self.must_change and not self.edits:
            yield "must_change", "'must_change' needs 'edits'."
        if self.edits and self.most_steps(scope.pipeline) > 1 and not scope.pipeline.uses_candidates_of(self):
            fix = f"Add a phase with 'pick: {self.name}', ask one member, add 'take_turns: true', or use 'in'."
            yield "edits", f"an input has one writer at a time. {fix}"


def sandboxed_before(scope: Scope) -> dict[str, SandboxedPhase]:
    """The `ask` and `run` phases that come before the phase being checked."""
    return {name: phase for name, phase in scope.before.items() if isinstance(phase, SandboxedPhase)}


def check_reads(reads: tuple[str, ...], scope: Scope) -> Iterator[Problem]:
    """Check each name under `reads`, and add the files and dataset columns among them to the scope."""
    known = scope.phase_names | set(scope.pipeline.inputs)
    for index, name in enumerate(reads):
        if "/" in name:
            yield from ((("reads", index), problem) for problem in _check_file(name, reads, scope))
        elif name not in known and scope.judging:
            scope.columns.append(name)
        elif name not in known:
            hint = did_you_mean(name, known)
            yield ("reads", index), f"'{name}' is no input or phase. {hint} A file is written ./{name}."


def _check_file(name: str, reads: tuple[str, ...], scope: Scope) -> Iterator[str]:
    try:
        path = lookup.own_file(scope.folder, name)
    except UsageError as error:
        yield str(error)
        return
    if not path.is_file():
        yield f"'{name}' is no file. List a folder's files one by one, or make it an input."
    if other := next((it for it in reads if it != name and _would_meet(name, it, scope)), None):
        yield f"'{name}' and '{other}' could have one name in the inbox. Rename one."
    scope.files[name] = str(path)


def _would_meet(file: str, other: str, scope: Scope) -> bool:
    """Whether the file could get the same name in the inbox as this other entry of `reads`."""
    path, kind = PurePosixPath(file), scope.pipeline.inputs.get(other)
    if kind and kind.type.keeps_suffix:
        return path.stem == other
    is_text = kind.type.is_text if kind else "/" not in other and other not in scope.phase_names
    return path.name == (f"{other}.txt" if is_text else PurePosixPath(other).name)


@dataclass
class Inbox:
    inputs: list[InputVersion] = field(default_factory=list)
    items: list[InboxFile] = field(default_factory=list)
    authors: dict[str, str] = field(default_factory=dict)  # `phase/LABEL` -> step id
    labels: tuple[str, ...] | None = None  # the letters under which the first phase in `reads` appears

    def as_files(self) -> tuple[dict[str, str], dict[str, str]]:
        """The inbox for a person to look at: the paths of its stored files, and the texts of the others, by name."""
        files = {name: path for version in self.inputs for name, path in inputs.delivered(version).items()}
        texts = {version.entry: version.text or "" for version in self.inputs if version.folder is None}
        files |= {item.path: item.source for item in self.items if item.source}
        return files, texts | {item.path: item.text for item in self.items if not item.source}


def fill_inbox(
    reads: Sequence[str],
    pipeline: Pipeline,
    state: TrialState,
    seed: int,
    at: Address,
    hidden_seat: str | None = None,
    hidden_edits: Iterable[str] = (),
) -> Inbox:
    """Gather what `reads` names. Earlier work appears under shuffled letters, so that nothing reveals its author."""

    def labelled(phase: str) -> dict[str, StepOutput]:
        outputs = [each for each in state.without(set(hidden_edits), phase) if each.seat != hidden_seat]
        ordered = shuffled(outputs, seed, "labels", at.row, at.repetition, at.phase, at.round, at.member, phase)
        subjects = [state.subjects[each.id] for each in ordered if each.id in state.subjects]
        letters = {edit.id: letter for letter, edit in labelled(subjects[0].phase).items()} if subjects else {}
        # A step that examined an edit appears under that edit's letter.
        if subjects and all(edit.id in letters for edit in subjects):
            return dict(sorted(zip(_numbered([letters[edit.id] for edit in subjects]), ordered, strict=True)))
        return {label(index): output for index, output in enumerate(ordered)}

    inbox, candidates = Inbox(), {edit.id for edits in state.candidates.values() for edit in edits}
    for name in dict.fromkeys(reads):
        if name in pipeline.files:
            inbox.items.append(InboxFile(path=PurePosixPath(name).name, source=pipeline.files[name]))
        elif name in state.inputs:
            inbox.inputs.append(state.inputs[name])
        elif name in state.outputs or pipeline.phase(name):
            outputs = labelled(name)
            inbox.labels = tuple(outputs) if inbox.labels is None else inbox.labels
            for letter, output in outputs.items():
                inbox.authors[f"{name}/{letter}"] = output.id
                inbox.items += _items(f"{name}/{letter}", output, with_edit=output.id in candidates)
        elif name in state.columns:
            inbox.inputs.append(inputs.text(name, state.columns[name]))
    return inbox


def label(index: int) -> str:
    """The letter for a position: A to Z, then AA, AB and so on."""
    return (label(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def _numbered(letters: Sequence[str]) -> list[str]:
    """Add numbers to letters that repeat, as in A1 and A2 when two steps examined the edit A."""
    if len(set(letters)) == len(letters):
        return list(letters)
    return [f"{letter}{letters[: index + 1].count(letter)}" for index, letter in enumerate(letters)]


def _items(folder: str, output: StepOutput, *, with_edit: bool) -> list[InboxFile]:
    fields = json.dumps(output.fields, ensure_ascii=False, indent=2) + "\n"
    stored = output.files | (inputs.delivered(output.version) if with_edit and output.version else {})
    files = [InboxFile(path=f"{folder}/{name}", source=path) for name, path in stored.items()]
    return [*files, InboxFile(path=f"{folder}/{RESULT_FILE}", text=fields)] if output.fields or not files else files
