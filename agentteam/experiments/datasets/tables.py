"""Rows from CSV and TSV as spreadsheets save them, perhaps with a title above the header, and from Parquet."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Literal

from agentteam.core.errors import UsageError
from agentteam.core.text import one_line
from agentteam.experiments.datasets.files import MAX_ROWS, UNREAD, Bare, DatasetFile, FileRecord, key

MAX_CSV_ROW_CHARACTERS = 50_000_000  # the csv module takes four bytes for each, and more while it reads
HEADER_WITHIN = 30  # rows
_BATCH = 8  # rows of Parquet, each of which may hold an image
_SMALL_CELL = 5000  # bytes, on average
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
Lines = Iterator[tuple[int, list[str]]]


def csv_records(file: DatasetFile) -> Iterator[FileRecord]:
    lines, separator, header_line = _csv_table(file)
    yield from records(file, lines, header_line, separator)


def count_csv_rows(file: DatasetFile) -> int:
    """Count the rows without checking them, and stop just past the limit."""
    lines, _, header_line = _csv_table(file)
    header, count = _header(lines, header_line), 0
    with suppress(UsageError):  # the full check reports it later, with the file's other mistakes
        for _, cells in islice(lines, MAX_ROWS + 1):
            count += cells != header
    return count


def _header(lines: Lines, header_line: int) -> list[str]:
    return next((cells for line, cells in lines if line >= header_line), [])


def header_merit(file: DatasetFile, cells: list[str]) -> tuple[int, int]:
    """Rate a line as a header: first by the number of wanted columns in it, and then by the number of columns."""
    names = {key(cell) for cell in cells if 0 < len(cell) < 100}
    return len(names & file.wanted), len(names)


def records(file: DatasetFile, lines: Lines, header_line: int, separator: str | None) -> Iterator[FileRecord]:
    header = _header(lines, header_line)
    used = [key(name) for name in header if key(name) in file.wanted]
    if twice := [name for name in used if used.count(name) > 1]:
        raise file.error(header_line, f"two columns are called '{one_line(twice[0])}'. Rename one.")
    usual_width, last = 0, (0, "")
    for line, cells in lines:
        if cells in (header, ["```"]):  # left by joining files, or by copying a table from a chat
            continue
        usual_width = usual_width or len(cells)
        # One separator too many shifts the cells after it, even if only an empty one falls off the end.
        if separator and len(cells) > len(header) and (len(cells) > usual_width or any(cells[len(header) :])):
            raise file.error(
                line,
                f"this row has {len(cells)} cells, but the header on line {header_line} has {len(header)}. "
                f"Put double quotes around text that holds {separator!r}.",
            )
        cells += [""] * (len(header) - len(cells))
        named = {name.strip(): cell for name, cell in zip(header, cells, strict=False) if name.strip()}
        yield FileRecord(f"{file.name}:{line}", named, f"{file.name}:{header_line}")
        last = line, cells[0].strip()
    if _TOTAL.fullmatch(last[1]):  # it would be sent to the agents as a task, and paid for
        raise file.error(
            last[0], f"the last row, '{last[1]}', looks like a sum. Remove it, or move it up if it is a task."
        )


def _csv_table(file: DatasetFile) -> tuple[Lines, str, int]:
    """Return the file's lines, its separator, and the number of the header's line."""
    csv.field_size_limit(MAX_CSV_ROW_CHARACTERS)
    separator, header_line = _find_header(file)
    return _lines(file, separator, quoted=separator != "\t" or _quotes_cells(file)), separator, header_line


def _find_header(file: DatasetFile) -> tuple[str, int]:
    separators = "\t,;|" if file.suffix == ".tsv" else ",;\t|"
    best, found = (0, 0), (separators[0], 1)
    with file.open_text() as stream:
        head = stream.read(1 << 16).split("\n")
    for separator in separators:
        with suppress(csv.Error):
            reader, line = csv.reader(head, delimiter=separator, skipinitialspace=True), 1
            for cells in islice(reader, HEADER_WITHIN):
                if (merit := header_merit(file, cells)) > best:
                    best, found = merit, (separator, line)
                line = reader.line_num + 1
    return found


def _quotes_cells(file: DatasetFile) -> bool:
    """Say whether a TSV file quotes its cells. Scripts often don't, and then a quotation mark is part of the text."""
    try:
        for _ in _lines(file, "\t", quoted=True):
            pass
    except UsageError:
        return len({len(cells) for _, cells in _lines(file, "\t", quoted=False)}) > 1
    return True


def _lines(file: DatasetFile, separator: str, quoted: bool) -> Lines:
    """Yield each row that isn't blank, with the line that it starts on."""
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    line, length = 1, 0

    def within_the_limit() -> Iterator[str]:
        nonlocal length
        while text := stream.readline(MAX_CSV_ROW_CHARACTERS + 1):
            if (length := length + len(text)) > MAX_CSV_ROW_CHARACTERS:
                limit = f"the limit of {MAX_CSV_ROW_CHARACTERS:,} characters"
                raise file.error(line, f"this row is over {limit}. Shorten it, or close a quote that is left open.")
            yield text

    with file.open_text() as stream:
        reader = csv.reader(
            within_the_limit(), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True
        )
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line, length = reader.line_num + 1, 0
        except csv.Error as error:
            raise file.error(
                line,
                f"the quotes in this row don't pair up ({one_line(str(error))}). "
                'Put the whole cell in double quotes, and write each " inside it twice.',
            ) from None


def parquet_records(file: DatasetFile) -> Iterator[FileRecord]:
    """Read the used and the small columns a page at a time. Lighter libraries than pyarrow hold many whole rows."""
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with file.open_bytes() as stream, ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False) as table:
            file.limit_rows(table.metadata.num_rows)
            names = table.schema_arrow.names
            small = _small_columns(table.metadata)
            used = [name for name in names if key(name) in file.wanted or name in small]
            unread = {name: UNREAD for name in names if name not in used}
            number = 0
            for batch in table.iter_batches(_BATCH, columns=used or names[:1], use_threads=False):
                for cells in zip(*map(_arrow_cells, batch.columns), strict=True):
                    number += 1
                    row = dict(zip(batch.schema.names, cells, strict=True))
                    yield FileRecord(f"{file.name}, row {number}", unread | row, file.name)
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise UsageError(
            f"{file.name} can't be read as Parquet: {one_line(str(error))} Download or export it again."
        ) from None


def _small_columns(metadata: Any) -> set[str]:
    sizes: Counter[str] = Counter()
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            sizes[chunk.path_in_schema] += chunk.total_uncompressed_size
    # A nested column, such as an image, is listed by the paths of its parts, so its own name is never among these.
    return {name for name, size in sizes.items() if size <= _SMALL_CELL * metadata.num_rows}


def _arrow_cells(column: Any) -> list[Any]:
    from pyarrow import types

    if types.is_floating(column.type):  # Arrow's own spelling: 0.1 in 32 bits stays 0.1, and 18.0 is 18
        return [None if text in (None, "nan") else Bare(text) for text in column.cast("string").to_pylist()]
    return [_arrow_cell(cell) for cell in column.to_pylist()]


def _arrow_cell(cell: Any) -> Any:
    if isinstance(cell, dict) and set(cell) == {"bytes", "path"}:  # how Hugging Face stores an image
        return cell["bytes"] or cell["path"]
    return cell if isinstance(cell, str | bytes | int | list | dict | None) else str(cell)
