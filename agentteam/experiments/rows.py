"""Turning the user's inputs and a dataset's rows into a run's stored tasks, and checking their reference answers."""

import base64
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from agentteam import inputs
from agentteam.core import paths
from agentteam.core.answers import choices, equality
from agentteam.core.errors import UsageError
from agentteam.core.model import InputVersion
from agentteam.core.seeds import shuffled
from agentteam.core.text import one_line, plural
from agentteam.engine import scoring
from agentteam.experiments import datasets
from agentteam.experiments.datasets.files import key
from agentteam.inputs.git import revisions
from agentteam.language import lookup
from agentteam.language.resolved import ResolvedWorkflow
from agentteam.language.schema import Match
from agentteam.language.values import options_in
from agentteam.store.records import Row

MAX_TEXT = 1_000_000  # characters in one text input
_SPREADSHEET_ERROR = re.compile(r"#(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!)")
_SENTENCE = 5  # words; an answer hardly ever repeats a reference of this length exactly
_NAMES = {"number": "numbers", "choice": "choices", "math": "mathematics", "text": "text"}


def _lettered(name: str, value: Any) -> str:
    """Put a letter before each option. `value` is a list, the text of a list, or text with one option a line."""
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    listed = choices.read_lists(text)
    if listed is None:
        listed = [line.strip() for line in text.splitlines() if line.strip()]
    listed = list(map(_option_text, listed))
    if not 2 <= len(listed) <= len(choices.LETTERS):
        raise UsageError(
            f"'{name}' must list 2 to {len(choices.LETTERS)} options, but is '{one_line(text, 60)}'. "
            'Write it like ["Paris", "Rome"], or one option a line.'
        )
    # Some datasets, such as AQuA, letter their options already.
    own = [re.match(rf"\(?{choices.LETTERS[index]}(?:\)|[.:] )\s*", it, re.I) for index, it in enumerate(listed)]
    return choices.lettered([found.string[found.end() :] for found in own if found] if all(own) else listed)


def _option_text(option: str) -> str:
    """Some datasets, such as OpenBookQA, write each option as an object with a `label` and a `text`."""
    with suppress(ValueError, RecursionError):
        if isinstance(parts := json.loads(option), dict) and parts.keys() == {"label", "text"}:
            return f"{parts['label']}) {parts['text']}"
    return option


def _joined_columns(workflow: ResolvedWorkflow) -> dict[str, tuple[str, ...]]:
    """Return the inputs that are made of several columns."""
    return {name: each for name, each in workflow.dataset.columns.items() if isinstance(each, tuple)}


def _with_options(workflow: ResolvedWorkflow, values: Mapping[str, Any], row_id: str, seed: int) -> dict[str, Any]:
    """Return a row's values, with a list of options for each input that is made of several columns.

    If one of the columns is the reference, as in GPQA, its place would give it away. Then the options are shuffled,
    and the reference becomes its letter.
    """
    gathered = dict(values)
    references = {key(str(workflow.dataset.columns.get(name, name))): name for name in workflow.columns}
    for name, order in _joined_columns(workflow).items():
        if any(key(column) in references for column in order):
            order = tuple(shuffled(order, seed, "options", row_id))
        gathered[name] = [values[column] for column in order]
        for letter, column in zip(choices.LETTERS, order, strict=False):
            if key(column) in references:
                gathered[references[key(column)]] = letter
    return gathered


def _check_reference(match: Match, workflow: ResolvedWorkflow, row: Row) -> None:
    """Raises UsageError if right answers to this row would be scored as wrong."""
    if match.mode == "auto" and _SPREADSHEET_ERROR.fullmatch(cell := row.columns[match.column]):
        raise UsageError(
            f"'{match.column}' holds the error {cell}. Fix its formula, or choose 'as: text' if it is meant."
        )
    options = options_in(workflow.inputs, row.inputs)
    modes = {scoring.mode_for(each, match, options) for each in scoring.references(match, workflow, row)}
    if options or modes != {"choice"} or len(row.inputs) < 2:
        return
    for name, version in row.inputs.items():
        listed = choices.read_lists(version.text or "") or []
        if len(listed) > 1 and not re.match(r"\(?[Aa][).:]", listed[0]) and not (version.text or "").startswith("{"):
            raise UsageError(
                f"the reference is a letter, but the list in '{name}' would reach the agents without letters. "
                f"Write '{name}: options' under 'inputs'."
            )


def _reference_warnings(match: Match, workflow: ResolvedWorkflow, row: Row) -> Iterator[str]:
    """Warn of a score's settings that look mistaken. No warning names its row, so that repeats can be dropped."""
    reference, column = row.columns[match.column], match.column
    if match.mode == "text" and re.search(r"\\(?!boxed|text)[A-Za-z]{2}|\^[{\d]", reference):
        yield f"References in '{column}' look like LaTeX, which 'as: text' matches letter for letter. Try 'as: math'."
    if match.equals and match.mode in ("auto", "text", "math") and _is_list_of_text(reference):
        yield f"'{column}' holds lists. If they are accepted answers, write 'any_of: {column}' in place of 'equals'."
    if match.mode not in ("auto", "choice") and options_in(workflow.inputs, row.inputs):
        yield f"The rows have lettered options, but are scored with 'as: {match.mode}'. Try 'as: choice'."
    if re.fullmatch("[A-D]", reference) and _lacks_options(workflow, row):
        yield (
            f"'{column}' holds letters, but the agents get no options to choose from. "
            "Name the columns that hold them, as in `--column options=A,B,C,D`."
        )


def _lacks_options(workflow: ResolvedWorkflow, row: Row) -> bool:
    """Whether the workflow takes options, and the row has none, not even in its question or in a file."""
    has_letters = (version.text is None or re.search(r"\b[Bb]\b", version.text) for version in row.inputs.values())
    return any(kind.is_options for kind in workflow.inputs.values()) and not any(has_letters)


def choose_modes(workflow: ResolvedWorkflow, rows: Iterable[Row]) -> list[str]:
    """Say for the plan how `as: auto` will match the rows. Raises UsageError if the references are ambiguous."""
    match = workflow.score
    if not isinstance(match, Match) or match.mode != "auto":
        return []
    modes: Counter[str] = Counter()
    listed, unclear, decimal_commas, sentences = [], [], 0, 0
    for row in rows:
        reference = scoring.references(match, workflow, row)[0]
        mode = scoring.mode_for(reference, match, options_in(workflow.inputs, row.inputs))
        modes[mode] += 1
        sentences += mode == "text" and len(reference.split()) >= _SENTENCE
        if match.equals and _is_list_of_text(reference):
            listed.append(reference)
        if equality.depends_on_region(reference):
            unclear.append(f"'{reference}' in row {row.id}")
        decimal_commas += equality.has_decimal_comma(reference)
    if unclear and 10 * decimal_commas > modes.total():  # a rare one is more likely a pair, such as 3,4
        raise UsageError(
            f"'{match.column}' has numbers with a decimal comma, so {unclear[0]} can be read in two ways. "
            "Save the numbers with a decimal point and no thousands separator."
        )
    # A few lists as Python prints them are the outputs of programs. Any other may be a list of accepted answers.
    if listed and (2 * len(listed) > modes.total() or not any("'" in each[:2] for each in listed)):
        raise UsageError(
            f"'{match.column}' holds lists, such as {one_line(listed[0], 60)}. If any one item is a right answer, "
            f"write 'any_of: {match.column}' in place of 'equals' in the workflow's score (`agentteam init` copies a "
            "built-in one). If the answer is the whole list, choose 'as: text'."
        )
    counts = ", ".join(f"{plural(count, 'row')} as {_NAMES[mode]}" for mode, count in modes.most_common())
    lines = [f"answers are matched by their references (as: auto): {counts}"]
    if 2 * sentences > modes.total():
        lines.append(
            "Most references are sentences, so a right answer in other words will count as wrong. "
            "Let an agent grade them, as `compare` does with `--set judge=AGENT`."
        )
    return lines


def _is_list_of_text(reference: str) -> bool:
    return bool(re.search("['\"]", reference) and choices.read_lists(reference))


@dataclass(frozen=True)
class RowSource:
    location: str  # a path or an hf:// address
    trusted: bool  # the user chose this file, so its rows may name any of the user's files
    sample: int | None
    named: tuple[str, ...] = ()  # our names for the columns that the user has mapped, which must then exist
    folder: Path | None = None  # where its paths start, if not in its own folder


class _Revision(NamedTuple):
    path: Path
    revision: str


def missing_inputs(workflow: ResolvedWorkflow, values: Mapping[str, Any]) -> list[str]:
    needed = [name for name, kind in workflow.inputs.items() if not kind.optional and name not in workflow.generated]
    return [name for name in needed if _is_blank(values.get(name))]


def given_inputs(workflow: ResolvedWorkflow, values: Mapping[str, Any], root: Path) -> dict[str, InputVersion]:
    """Store the inputs that the user supplies directly. With a dataset, every row gets them."""
    given = {}
    for name, kind in workflow.inputs.items():
        if _is_blank(value := values.get(name)):
            continue
        if not kind.type.is_text and not isinstance(value, bytes | inputs.Selection):
            path, revision = revisions.split(str(value), Path()) if kind.type.is_repository else (str(value), None)
            value = _data_uri(path) or _at(paths.expand(path), revision)
        given[name] = _freeze(workflow, name, value, root, f"inputs/given/{name}", values.get(f"{name}.base"))
    return given


def open_dataset(
    workflow: ResolvedWorkflow,
    source: RowSource,
    given: Mapping[str, Any],
    seed: int,
    warn: Callable[[str], None] = lambda _: None,
) -> Iterator[datasets.DatasetRow]:
    """Check the whole dataset at once, and return an iterator over its rows."""
    joined = _joined_columns(workflow)
    required = [name for name in missing_inputs(workflow, given) if name not in joined]
    required = list(dict.fromkeys([*required, *workflow.columns, *chain(*joined.values())]))
    optional = [name for name in workflow.inputs if name not in (*required, *given, *joined, *workflow.generated)]
    return datasets.read(
        source.location,
        columns={name: each for name, each in workflow.dataset.columns.items() if isinstance(each, str)},
        required=required,
        optional=optional,
        named=[name for name in source.named if name not in joined],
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
    """Yield the dataset's rows, and copy the files that they name into the run's folder `root`."""
    for number, row in enumerate(open_dataset(workflow, source, given, seed, warn), 1):
        values = _with_options(workflow, row.values, row.id, seed)
        try:
            own = {
                name: _freeze(workflow, name, _cell(workflow, name, value, source), root, f"inputs/{number}/{name}")
                for name, value in values.items()
                if name in workflow.inputs and name not in given
            }
            columns = {name: _text(name, values[name]) for name in workflow.columns}
            columns |= {name + scoring.STORED: value for name, value in row.stored.items() if name in columns}
            frozen = Row(id=row.id, inputs={**given, **own}, columns=columns, other_columns=row.others)
            if isinstance(match := workflow.score, Match):
                _check_reference(match, workflow, frozen)
                for warning in _reference_warnings(match, workflow, frozen):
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


def _cell(
    workflow: ResolvedWorkflow, name: str, value: str | bytes, source: RowSource
) -> str | bytes | Path | _Revision:
    """Interpret a dataset's cell by its input's type: as text, as a file's content, or as a path."""
    if workflow.inputs[name].type.is_text or isinstance(value, bytes):
        return value
    if (data := _data_uri(value)) is not None:
        return data
    if "://" in source.location or "://" in value[:10]:
        raise UsageError(
            f"'{name}' is '{one_line(value, 60)}', which can't be fetched. Use a data URI, or local files."
        )
    folder, path = source.folder or Path(source.location).parent, value.strip().replace("\\", "/")
    path, revision = revisions.split(path, folder) if workflow.inputs[name].type.is_repository else (path, None)
    return _at(folder / paths.expand(path) if source.trusted else lookup.own_file(folder, path), revision)


def _at(path: Path, revision: str | None) -> Path | _Revision:
    return path if revision is None else _Revision(path, revision)


def _data_uri(value: str) -> bytes | None:
    """Return the content of a data URI, or None for any other text."""
    if not (header := re.match(r"\s*data:[^,]*,", value)):
        return None
    if header[0].lower().endswith(";base64,"):
        with suppress(ValueError):
            return base64.urlsafe_b64decode(value[header.end() :] + "==")  # this reads both of base64's alphabets
    raise UsageError("A data URI is broken. It must read data:TYPE;base64,DATA.")


def _freeze(
    workflow: ResolvedWorkflow, name: str, value: Any, root: Path, folder: str, base: str | None = None
) -> InputVersion:
    """Store one input under `folder`, so that the run no longer depends on the user's own copy."""
    declared = workflow.inputs[name]
    if isinstance(value, _Revision):
        with revisions.selected(*value) as selection:
            return inputs.freeze(name, declared.kind, selection, root, folder)
    if declared.type.is_repository and isinstance(value, Path):
        # An edited repository's patch must fit the working tree. One that is only read shows what is uncommitted.
        edited = any(phase.edited_input == name for phase in workflow.active_phases())
        value = inputs.Selection(value.resolve(), base or (None if edited else "HEAD"))
    if not declared.type.is_text:
        return inputs.freeze(name, declared.kind, value, root, folder)
    text = _lettered(name, value) if declared.is_options else _text(name, value)
    if len(text) > MAX_TEXT:
        raise UsageError(f"'{name}' is longer than the limit of {MAX_TEXT:,} characters. Pass it as a file input.")
    return inputs.text(name, text)
