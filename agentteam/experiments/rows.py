"""Freezing a run's tasks: the user's inputs, and a dataset's rows."""

import base64
import binascii
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentteam import inputs
from agentteam.core import paths
from agentteam.core.errors import UsageError
from agentteam.core.model import InputVersion
from agentteam.core.text import one_line
from agentteam.engine import matching
from agentteam.experiments import options, references
from agentteam.language import lookup
from agentteam.language.phases import SandboxedPhase
from agentteam.language.resolved import ResolvedWorkflow
from agentteam.language.schema import Match
from agentteam.store.records import Row

if TYPE_CHECKING:
    from agentteam.experiments import datasets

MAX_TEXT = 1_000_000  # characters in one text input


@dataclass(frozen=True)
class RowSource:
    location: str  # a path or an hf:// address
    trusted: bool  # the user chose this file, so its rows may name any of the user's files
    sample: int | None


def missing_inputs(workflow: ResolvedWorkflow, values: Mapping[str, Any]) -> list[str]:
    needed = [name for name, kind in workflow.inputs.items() if not kind.optional and name not in workflow.generated]
    return [name for name in needed if _is_blank(values.get(name))]


def given_inputs(workflow: ResolvedWorkflow, values: Mapping[str, Any], root: Path) -> dict[str, InputVersion]:
    """The inputs that the user supplies directly. With a dataset, every row gets them."""
    given = {}
    for name, kind in workflow.inputs.items():
        if _is_blank(value := values.get(name)):
            continue
        if kind.kind != "text" and not isinstance(value, bytes | inputs.Selection):
            value = _data_uri(str(value)) or paths.expand(str(value))
        given[name] = _freeze(workflow, name, value, root, f"inputs/given/{name}", values.get(f"{name}.base"))
    return given


def open_dataset(
    workflow: ResolvedWorkflow,
    source: RowSource,
    given: Mapping[str, Any],
    seed: int,
    warn: Callable[[str], None] = lambda _: None,
) -> Iterator["datasets.DatasetRow"]:
    """The call itself checks the whole file."""
    from agentteam.experiments import datasets

    joined = options.columns(workflow)
    required = [name for name in missing_inputs(workflow, given) if name not in joined]
    required = list(dict.fromkeys([*required, *workflow.columns, *chain(*joined.values())]))
    optional = [name for name in workflow.inputs if name not in (*required, *given, *joined, *workflow.generated)]
    return datasets.read(
        source.location,
        columns={name: each for name, each in workflow.dataset.columns.items() if isinstance(each, str)},
        required=required,
        optional=optional,
        sample=source.sample,
        seed=seed,
        warn=warn,
    )


def read(
    workflow: ResolvedWorkflow,
    source: RowSource,
    given: Mapping[str, InputVersion],
    seed: int,
    root: Path,
    warn: Callable[[str], None],
) -> Iterator[Row]:
    for number, row in enumerate(open_dataset(workflow, source, given, seed, warn), 1):
        values = options.gather(workflow, row.values, row.id, seed)
        try:
            own = {
                name: _freeze(workflow, name, _cell(workflow, name, value, source), root, f"inputs/{number}/{name}")
                for name, value in values.items()
                if name in workflow.inputs and name not in given
            }
            columns = {name: _text(name, values[name]) for name in workflow.columns}
            columns |= {name + matching.STORED: value for name, value in row.stored.items() if name in columns}
            frozen = Row(id=row.id, inputs={**given, **own}, columns=columns)
            if isinstance(match := workflow.score, Match):
                references.check(match, workflow, frozen)
                for warning in references.warnings(match, workflow, frozen):
                    warn(warning)
        except UsageError as error:
            raise UsageError(f"{row.where}: {error}") from None
        yield frozen


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _text(name: str, value: Any) -> str:
    if isinstance(value, bytes):
        raise UsageError(f"'{name}' holds binary data where text is needed. Map another column to it.")
    return str(value)


def _cell(workflow: ResolvedWorkflow, name: str, value: str | bytes, source: RowSource) -> str | bytes | Path:
    if workflow.inputs[name].kind == "text" or isinstance(value, bytes):
        return value
    if (data := _data_uri(value)) is not None:
        return data
    if "://" in source.location or "://" in value[:10]:
        raise UsageError(
            f"'{name}' is '{one_line(value, 60)}', which can't be fetched. Use a data URI, or local files."
        )
    folder, path = Path(source.location).parent, value.strip().replace("\\", "/")
    return folder / paths.expand(path) if source.trusted else lookup.own_file(folder, path)


def _data_uri(value: str) -> bytes | None:
    if not value.lstrip().startswith("data:"):
        return None
    try:
        return base64.b64decode(value.partition(";base64,")[2] + "==")
    except (binascii.Error, ValueError):
        raise UsageError("A data URI is broken. It must read data:TYPE;base64,DATA.") from None


def _freeze(
    workflow: ResolvedWorkflow, name: str, value: Any, root: Path, folder: str, base: str | None = None
) -> InputVersion:
    kind = workflow.inputs[name].kind
    if kind != "text":
        # An edited repository's patch must fit the working tree; one that is only read shows what is uncommitted.
        edited = any(isinstance(phase, SandboxedPhase) and phase.edits == name for phase in workflow.active_phases())
        return inputs.freeze(name, kind, value, root, folder, base=base or (None if edited else "HEAD"))
    text = options.lettered(name, value) if workflow.inputs[name].is_options else _text(name, value)
    if len(text) > MAX_TEXT:
        raise UsageError(f"'{name}' is longer than the limit of {MAX_TEXT:,} characters. Pass it as a file input.")
    return inputs.text(name, text)
