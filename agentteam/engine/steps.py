"""Turns a phase's tasks into steps, by adding each one's inbox, working copy and contract."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from agentteam.core.model import Address, Contract, FieldType, InboxFile, Step, StepOutput, WorkingCopy
from agentteam.language.phases.sandboxed import ITEM_FILE, SandboxedPhase, fill_inbox
from agentteam.language.pipeline import PhaseContext
from agentteam.language.state import Task, TrialState


@dataclass(frozen=True)
class Focus:
    """What one step is about, where that is less than all the work so far."""

    edits: Sequence[StepOutput] = ()  # the candidate edits that the step sees
    hidden: frozenset[str] = frozenset()  # the ids of the candidate edits that it must not see
    item: str = ""  # a record of a list, as JSON
    source: tuple[str, str] | None = None  # under `for_each`: `phase/NUMBER`, and the id of the step it comes from


@dataclass(frozen=True)
class PlannedStep:
    step: Step
    task: Task
    focus: Focus
    at: Address
    authors: dict[str, str]  # `phase/LABEL` -> the id of the step whose work is in that folder of the inbox
    # This is hashed into the step's id. Changing its form would make stored runs pay for their steps again.
    basis: object


def focuses(phase: SandboxedPhase, context: PhaseContext) -> list[Focus] | None:
    """One focus for each step that a member takes. Returns None if `where` leaves no edit to work on."""
    state = context.state
    if phase.for_each and phase.for_each.field:
        return list(_items(phase.for_each.phase, phase.for_each.field, state))
    if not (editing := phase.examines(context.pipeline)):
        return [Focus()]
    edits = state.edits(editing)
    fit = [edit for edit in edits if not state.unmet(phase.where, edit)]
    if not phase.for_each:
        return [_on(fit, edits)] if fit else None
    each = [replace(_on([edit], edits), source=(f"{editing}/{edits.index(edit) + 1}", edit.id)) for edit in fit]
    return each or None


def _items(phase: str, field: str, state: TrialState) -> Iterator[Focus]:
    listed = [(output.id, record) for output in state.current(phase) for record in output.fields.get(field, ())]
    for number, (step_id, record) in enumerate(listed, 1):
        yield Focus(item=json.dumps(record, ensure_ascii=False, indent=2) + "\n", source=(f"{phase}/{number}", step_id))


def _on(shown: Sequence[StepOutput], edits: Sequence[StepOutput]) -> Focus:
    return Focus(shown, frozenset({edit.id for edit in edits} - {edit.id for edit in shown}))


def build(
    phase: SandboxedPhase, context: PhaseContext, tasks: Sequence[Task], about: Sequence[Focus]
) -> Iterator[PlannedStep]:
    open_edits = context.state.candidates.get(phase.edits or "", ())
    for number, focus in enumerate(about):
        for task in tasks:
            own = focus
            # No edit was picked in the last round, so each editor continues its own.
            if focus == Focus() and open_edits:
                own = _on([edit for edit in open_edits if edit.seat == task.seat], open_edits)
            at = context.at.model_copy(update={"member": number * max(1, len(phase.members)) + task.index})
            worded = phase.worded(task, context, json.loads(focus.item) if focus.item else None)
            if planned := _build(phase, context, worded, own, at):
                yield planned


def _build(phase: SandboxedPhase, context: PhaseContext, task: Task, focus: Focus, at: Address) -> PlannedStep | None:
    """Returns None if the step isn't needed: a ballot that could decide nothing, or a copy with nothing to alter."""
    state, seat = context.state, task.seat if phase.hides_own else None
    reading = fill_inbox(phase.reads, context.pipeline, state, context.seed, at, seat, focus.hidden)
    votes = "ballot" in phase.returns.values()
    unopposed = phase.hides_own and next((len(state.outputs[it]) for it in phase.reads if it in state.outputs), 0) == 1
    if votes and (unopposed or not reading.labels):
        return None  # There is no other member's work to vote on, or only one proposal, which wins anyway.
    versions = dict(state.inputs)
    if len(focus.edits) == 1 and (edited := focus.edits[0].version):
        versions[edited.name] = edited
    version = versions.get(phase.edits or phase.works_in or "")
    copy = None
    if version:
        earlier = state.earlier.get(phase.edits or "", ())
        copy = WorkingCopy(version=version, keep=bool(phase.edits), must_change=phase.must_change, earlier=earlier)
        if not (copy := phase.altered(copy, task, context)):
            return None
    item_file = [InboxFile(path=ITEM_FILE, text=focus.item)] if focus.item else []
    step = Step(
        member=task.member,
        prompt=task.prompt,
        system=task.system,
        inputs=tuple(versions.get(each.name, each) for each in reading.inputs),
        items=(*reading.items, *item_file),
        works_on=copy,
        contract=Contract(
            writes=phase.writes,
            returns=_with_letters(phase.returns, reading.labels or ()),
            labels=(votes and reading.labels) or (),
            longest=context.pipeline.longest_lists(phase),
        ),
        tools=task.tools,
        effort=task.effort,
        timeout=phase.timeout,
        silence=phase.silence,
    )
    authors = reading.authors | dict([focus.source] if focus.source else [])
    basis = [task.seat, step.prompt, step.system, [each.fingerprint for each in step.versions], authors]
    altered = [*copy.restore, *copy.spoil] if copy else []
    return PlannedStep(step, task, focus, at, authors, basis + [edit.id for edit in focus.edits] + altered)


def spared(about: Sequence[Focus], planned: Sequence[PlannedStep]) -> set[str]:
    """The ids of the edits that needed no step. The empty string stands for the unedited input."""
    left_out = [focus for focus in about if not any(each.focus == focus for each in planned)]
    return {edit_id for focus in left_out for edit_id in [edit.id for edit in focus.edits] or [""]}


def _with_letters(returns: dict[str, FieldType], labels: Sequence[str]) -> dict[str, FieldType]:
    """Turn each `letter` field into a choice among the labels. With fewer than two labels the field is dropped."""
    return {
        name: " | ".join(labels) if kind == "letter" else kind
        for name, kind in returns.items()
        if kind != "letter" or len(labels) > 1
    }
