"""What a step gets to read. Nothing in it tells an author."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from agentteam import inputs
from agentteam.contract.fields import RESULT_FILE
from agentteam.draws import shuffled
from agentteam.model import Address, InboxFile, InputVersion
from agentteam.store.records import StepRecord
from agentteam.workflow.resolved import Pipeline
from agentteam.workflow.schema import Phase


@dataclass
class TrialState:
    """The latest value of every name in a trial."""

    inputs: dict[str, InputVersion]
    outputs: dict[str, Sequence[StepRecord]] = field(default_factory=dict)  # a phase's good steps
    columns: Mapping[str, str] = field(default_factory=dict)  # empty but for judges
    notes: tuple[str, ...] = ()  # those of the walk that left it to others


@dataclass
class Inbox:
    inputs: list[InputVersion] = field(default_factory=list)
    items: list[InboxFile] = field(default_factory=list)
    authors: dict[str, str] = field(default_factory=dict)  # `phase/LABEL` -> step id
    candidates: tuple[str, ...] | None = None  # the labels of the first phase that is read


def fill(phase: Phase, pipeline: Pipeline, state: TrialState, seed: int, at: Address, seat: str) -> Inbox:
    inbox = Inbox()
    for name in dict.fromkeys(phase.reads):
        if name in pipeline.files:
            inbox.items.append(InboxFile(path=PurePosixPath(name).name, source=pipeline.files[name]))
        elif name in state.inputs:
            inbox.inputs.append(state.inputs[name])
        elif name in state.outputs or pipeline.phase(name):
            outputs = [output for output in state.outputs.get(name, ()) if not (phase.hide_own and output.seat == seat)]
            dealt = shuffled(outputs, seed, "labels", at.row, at.repetition, at.phase, at.round, at.member, name)
            labelled = {label(index): output for index, output in enumerate(dealt)}
            inbox.candidates = tuple(labelled) if inbox.candidates is None else inbox.candidates
            for letter, output in labelled.items():
                inbox.authors[f"{name}/{letter}"] = output.id
                inbox.items += _items(f"{name}/{letter}", output)
        elif name in state.columns:
            inbox.inputs.append(inputs.text(name, state.columns[name]))
    return inbox


def label(index: int) -> str:
    """A to Z, then AA."""
    return (label(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def _items(folder: str, output: StepRecord) -> list[InboxFile]:
    result = InboxFile(
        path=f"{folder}/{RESULT_FILE}", text=json.dumps(output.fields, ensure_ascii=False, indent=2) + "\n"
    )
    files = [InboxFile(path=f"{folder}/{name}", source=path) for name, path in output.files.items()]
    return [*files, result] if output.fields or not files else files


def stand_in(step_id: str, files: Mapping[str, str], fields: Mapping[str, Any]) -> StepRecord:
    """Files and fields that no single step made, such as a trial's result, in the form that an inbox takes."""
    nowhere = dict(Address(row="", arm=""))
    return StepRecord(
        id=step_id, **nowhere, stage="solve", sequence=0, verb="ask", files=dict(files), fields=dict(fields)
    )
