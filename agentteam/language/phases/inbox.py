"""Fills a step's inbox. Earlier work appears under shuffled letters, so that nothing reveals its author."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from agentteam import inputs
from agentteam.agents.contract import RESULT_FILE
from agentteam.core.model import Address, InboxFile, InputVersion, StepOutput
from agentteam.core.seeds import shuffled
from agentteam.language.pipeline import Pipeline
from agentteam.language.state import TrialState


@dataclass
class Inbox:
    inputs: list[InputVersion] = field(default_factory=list)
    items: list[InboxFile] = field(default_factory=list)
    authors: dict[str, str] = field(default_factory=dict)  # `phase/LABEL` -> step id
    labels: tuple[str, ...] | None = None  # the letters under which the first phase in `reads` appears

    def as_files(self) -> tuple[dict[str, str], dict[str, str]]:
        """The inbox as a person is shown it: the paths of the stored files by name, and the text of
        the others by name.
        """
        files = {name: path for version in self.inputs for name, path in inputs.delivered(version).items()}
        texts = {version.entry: version.text or "" for version in self.inputs if version.folder is None}
        files |= {item.path: item.source for item in self.items if item.source}
        return files, texts | {item.path: item.text for item in self.items if not item.source}


def fill(
    reads: Sequence[str],
    pipeline: Pipeline,
    state: TrialState,
    seed: int,
    at: Address,
    hidden_seat: str | None = None,
    hidden_edits: Iterable[str] = (),
) -> Inbox:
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
