"""Freezing a run's tasks: the user's inputs, and a dataset's rows."""

import base64
import binascii
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentteam import inputs, paths
from agentteam.errors import UsageError
from agentteam.experiment import matching
from agentteam.model import Version
from agentteam.store.records import Row
from agentteam.text import one_line
from agentteam.workflow import lookup
from agentteam.workflow.recipe import Recipe
from agentteam.workflow.schema import Match

if TYPE_CHECKING:
    from agentteam.experiment import datasets

MAX_TEXT = 1_000_000  # characters in one text input


@dataclass(frozen=True)
class Source:
    location: str  # a path or an hf:// address
    trusted: bool  # the user chose this file, so its rows may name any of the user's files
    sample: int | None


def missing_inputs(recipe: Recipe, values: Mapping[str, Any]) -> list[str]:
    needed = [name for name, kind in recipe.inputs.items() if not kind.optional and name not in recipe.generated]
    return [name for name in needed if _is_blank(values.get(name))]


def given_inputs(recipe: Recipe, values: Mapping[str, Any], root: Path) -> dict[str, Version]:
    """The inputs that the user supplies directly. With a dataset, every row gets them."""
    given = {}
    for name, kind in recipe.inputs.items():
        if _is_blank(value := values.get(name)):
            continue
        if kind.kind != "text" and not isinstance(value, bytes):
            value = _data_uri(str(value)) or paths.expand(str(value))
        given[name] = _freeze(recipe, name, value, root, f"inputs/given/{name}", values.get(f"{name}.base"))
    return given


def open_dataset(recipe: Recipe, source: Source, given: Mapping[str, Any], seed: int) -> Iterator["datasets.Row"]:
    """The call itself checks the whole file."""
    from agentteam.experiment import datasets

    required = [*(name for name in missing_inputs(recipe, given)), *recipe.columns]
    optional = [name for name in recipe.inputs if name not in (*required, *given, *recipe.generated)]
    return datasets.read(
        source.location,
        columns=recipe.dataset.columns,
        required=required,
        optional=optional,
        sample=source.sample,
        seed=seed,
    )


def read(recipe: Recipe, source: Source, given: Mapping[str, Version], seed: int, root: Path) -> Iterator[Row]:
    for number, row in enumerate(open_dataset(recipe, source, given, seed), 1):
        try:
            own = {
                name: _freeze(recipe, name, _cell(recipe, name, value, source), root, f"inputs/{number}/{name}")
                for name, value in row.values.items()
                if name in recipe.inputs and name not in given
            }
            columns = {name: _text(name, row.values[name]) for name in recipe.columns}
            match = recipe.score
            if isinstance(match, Match) and not matching.usable(columns[match.equals], match.mode):
                value = one_line(columns[match.equals], 60)
                raise UsageError(
                    f"'{value}' in '{match.equals}' can't be read as a {match.mode}. Mend it, or change 'as'."
                )
        except UsageError as error:
            raise UsageError(f"{row.where}: {error}") from None
        yield Row(id=row.id, inputs={**given, **own}, columns=columns)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _text(name: str, value: Any) -> str:
    if isinstance(value, bytes):
        raise UsageError(f"'{name}' holds binary data where text is needed. Map another column to it.")
    return str(value)


def _cell(recipe: Recipe, name: str, value: str | bytes, source: Source) -> str | bytes | Path:
    if recipe.inputs[name].kind == "text" or isinstance(value, bytes):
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


def _freeze(recipe: Recipe, name: str, value: Any, root: Path, folder: str, base: str | None = None) -> Version:
    kind = recipe.inputs[name].kind
    if kind != "text":
        # An edited repository's patch must fit the working tree; one that is only read shows what is uncommitted.
        edited = any(phase.edits == name for phase in recipe.active_phases())
        return inputs.freeze(name, kind, value, root, folder, base=base or (None if edited else "HEAD"))
    if len(text := _text(name, value)) > MAX_TEXT:
        raise UsageError(f"'{name}' is longer than the limit of {MAX_TEXT:,} characters. Pass it as a file input.")
    return inputs.text(name, text)
