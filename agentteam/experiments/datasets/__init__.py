"""Reading a dataset in any format: check the whole file, choose the sample, and yield one row at a time."""

import difflib
import heapq
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from agentteam.core import seeds
from agentteam.core.errors import UsageError
from agentteam.core.text import one_line
from agentteam.experiments.datasets import documents, tables
from agentteam.experiments.datasets.files import UNREAD, DatasetFile, FileRecord, Shown, is_empty, key, locate, value_of

MAX_ID_CHARACTERS = 200
MAX_PROBLEMS = 10
MAX_OTHER_CHARACTERS = 30_000  # the most that is kept of a cell which no step uses


@dataclass(frozen=True)
class _Format:
    records: Callable[[DatasetFile], Iterator[FileRecord]]
    quick_count: Callable[[DatasetFile], int] = lambda _: 0  # a lower bound on the number of rows
    is_text: bool = True


_JSON = _Format(documents.json_records, documents.count_json_lines)
_CSV = _Format(tables.csv_records, tables.count_csv_rows)
_YAML = _Format(documents.yaml_records)
_FORMATS = {
    ".jsonl": _JSON,
    ".ndjson": _JSON,
    ".json": _JSON,
    ".csv": _CSV,
    ".tsv": _CSV,
    ".yaml": _YAML,
    ".yml": _YAML,
    ".xlsx": _Format(tables.workbook_records, is_text=False),
    ".parquet": _Format(tables.parquet_records, is_text=False),
}


@dataclass(frozen=True)
class DatasetRow:
    id: str
    values: dict[str, str | bytes]  # bytes only from a binary column of Parquet
    where: str  # "file:line"
    stored: dict[str, str] = field(default_factory=dict)  # where a workbook holds another value than it shows
    others: dict[str, str] = field(default_factory=dict)  # the text in the columns that weren't asked for


def read(
    source: str,
    *,
    columns: Mapping[str, str],
    required: Collection[str],
    optional: Collection[str],
    sample: int | None,
    seed: int,
    named: Collection[str] = (),
    warn: Callable[[str], None] = lambda _: None,
) -> Iterator[DatasetRow]:
    """Return the rows in file order. This call checks the whole file, and raises UsageError for its mistakes.

    `warn` may be called more than once with the same message.
    The `named` columns must exist under the name that `columns` gives them.
    """
    if sample is not None and sample < 1:
        raise UsageError(f"A sample of {sample} rows is empty. Ask for 1 or more.")
    names = _Names(columns, ["id", *required, *optional], named)
    file = DatasetFile(locate(source), source, names.keys | names.nested, warn)
    reader = _FORMATS.get(file.suffix)
    if reader is None:
        raise UsageError(
            f"{source} is in no format that a dataset can have. "
            "Save it as .jsonl, .json, .csv, .tsv, .xlsx, .yaml or .parquet."
        )
    note = None
    try:
        file.limit_rows(reader.quick_count(file))
        note = file.encoding_note() if reader.is_text else None
        ids = _check(names.with_parts(reader.records(file)), names, [name for name in required if name != "id"], file)
    except UsageError as error:
        raise UsageError(f"{error}\n{note}") if note else error from None
    except MemoryError:
        raise UsageError(f"{source} has a row that doesn't fit in the memory that is free. Shorten it.") from None
    if note:
        warn(note)
    chosen = set(ids)
    if sample is not None:
        chosen = set(heapq.nsmallest(sample, ids, key=lambda id: seeds.digest(seed, "sample", id)))

    def rows() -> Iterator[DatasetRow]:
        for id, record in zip(ids, _filled(names.with_parts(reader.records(file))), strict=False):
            if id in chosen:
                cells = names.pick(record) | {"id": id}
                used = (name for name in (*required, *optional) if not is_empty(cells.get(name)))
                stored = {name: it.stored for name, it in cells.items() if isinstance(it, Shown) and it != it.stored}
                values = {name: value_of(cells[name]) for name in used}
                yield DatasetRow(id, values, record.where, stored, dict(names.others(record)))

    return rows()


class _Names:
    """Maps each name that the workflow uses to a column of the file. The first row that has such a column decides."""

    def __init__(self, columns: Mapping[str, str], names: list[str], named: Collection[str]) -> None:
        self.columns, self.named = columns, [name for name in named if name in names]
        self.options = {name: [key(columns.get(name, name))] + [key(name)] * (name not in named) for name in names}
        self.keys = frozenset(each for options in self.options.values() for each in options)
        self.nested = frozenset(each.partition(".")[0] for each in self.keys if "." in each)  # as in `question.stem`
        self.settled: dict[str, str] = {}

    def with_parts(self, records: Iterator[FileRecord]) -> Iterator[FileRecord]:
        """Add a column for each part of the cells that a name with a dot points into."""
        for record in records:
            holders = {column: cell for column, cell in record.cells.items() if key(column) in self.nested}
            yield replace(record, cells=dict(_parts(holders)) | dict(record.cells)) if holders else record

    def pick(self, record: FileRecord) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        for column, cell in record.cells.items():
            if (found := key(column)) in self.keys:
                if found in cells:
                    where = record.header or record.where
                    raise UsageError(f"{where}: two columns are called '{one_line(column)}'. Rename one.")
                cells[found] = cell
        for name, options in self.options.items():
            if present := [each for each in options if each in cells]:
                self.settled.setdefault(name, present[0])
        return {name: cells[found] for name, found in self.settled.items() if found in cells}

    def others(self, record: FileRecord) -> Iterator[tuple[str, str]]:
        """Yield the unused columns that hold text, so that reports can show them."""
        for column, cell in record.cells.items():
            if key(column) not in self.settled.values() and cell is not UNREAD and not isinstance(cell, bytes):
                text = "" if is_empty(cell) else str(value_of(cell))
                if not re.match(r"data:[\w/+.-]*;base64,", text):
                    yield one_line(column), text[:MAX_OTHER_CHARACTERS]

    def written(self, name: str) -> str:
        return self.settled.get(name) or self.columns.get(name, name)


def _parts(cells: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield what the objects among these cells hold, at any depth, under names such as `question.stem`."""
    for column, cell in cells.items():
        if isinstance(cell, dict):
            inside = {f"{column}.{name}": part for name, part in cell.items()}
            yield from inside.items()
            yield from _parts(inside)


def _filled(records: Iterator[FileRecord]) -> Iterator[FileRecord]:
    return (record for record in records if not all(map(is_empty, record.cells.values())))


def _check(records: Iterator[FileRecord], names: _Names, required: list[str], file: DatasetFile) -> list[str]:
    """Check every row, and return their ids."""
    problems: list[str] = []
    seen: dict[str, str] = {}
    first: FileRecord | None = None
    without_id, count = "", 0
    try:
        for count, record in enumerate(_filled(records), 1):
            first = first or record
            cells = names.pick(record)
            empty = [name for name in required if is_empty(cells.get(name))]
            problems += [
                f"{record.where}: '{names.written(name)}' has no value. Fill it in, or remove the row."
                for name in empty
            ]
            if is_empty(cells.get("id")):
                without_id = without_id or record.where
            else:
                problems += _note_id(value_of(cells["id"]), record.where, seen)
            file.limit_rows(count)
            if len(problems) > MAX_PROBLEMS:
                problems[MAX_PROBLEMS:] = ["There are more mistakes further on."]
                break
    except UsageError as error:
        problems.append(str(error))
    if first and (missing := [name for name in dict.fromkeys([*required, *names.named]) if name not in names.settled]):
        problems = _missing_columns(missing, names, first)
    if seen and without_id:
        problems.append(f"{without_id}: this row has no id, though others do. Give every row one, or none.")
    if problems or not count:
        raise UsageError("\n".join(problems) or f"{file.name} has no rows. Add some, or choose another file.")
    return list(seen) or [str(number) for number in range(1, count + 1)]


def _note_id(id: str | bytes, where: str, seen: dict[str, str]) -> list[str]:
    if isinstance(id, bytes) or len(id) > MAX_ID_CHARACTERS or not id.isprintable():
        return [f"{where}: an id must be one line of text, of up to {MAX_ID_CHARACTERS} characters."]
    if id in seen:
        return [f"{where}: duplicate id '{id}', first used at {seen[id]}. Give each row its own."]
    seen[id] = where
    return []


def _missing_columns(missing: list[str], names: _Names, first: FileRecord) -> list[str]:
    where = first.header or first.where
    present = [one_line(column, 40) for column in list({**first.cells, **dict(_parts(first.cells))})[:30]]
    lines = []
    for written in map(names.written, missing):
        close = difflib.get_close_matches(written, present, n=1, cutoff=0.7)
        lines.append(f"{where}: there is no column '{written}'." + (f" Did you mean '{close[0]}'?" if close else ""))
    lines.append(f"Its columns are: {', '.join(present)}.")
    if first.header and not names.settled:
        lines.append("If those are values, the table has no header. Add a first line that names its columns.")
    flags = " ".join(f"--column {name}=NAME" for name in missing)
    return [*lines, f"Say which to use with `{flags}`, or with 'columns' under the workflow's 'dataset'."]
