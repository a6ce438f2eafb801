"""Rows from CSV, TSV and Excel as spreadsheets save them, perhaps with a title above the header, and from Parquet."""

import csv
import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import IO, Any, Literal

from agentteam.errors import UsageError
from agentteam.experiments.datasets.files import MAX_ROW_CHARACTERS, MAX_ROWS, DatasetFile
from agentteam.experiments.datasets.records import Bare, FileRecord, key
from agentteam.text import one_line

MAX_WORKBOOK_BYTES = 200_000_000  # unpacked; all of a workbook's text is held at once
_HEADER_WITHIN = 30  # rows
_BATCH = 8  # rows of Parquet, each of which may hold an image
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
Lines = Iterator[tuple[int, list[str]]]


def csv_records(file: DatasetFile) -> Iterator[FileRecord]:
    lines, separator, header_line = _csv_table(file)
    yield from _records(file, lines, header_line, separator)


def count_csv_rows(file: DatasetFile) -> int:
    """As far as the limit, and without looking into them."""
    lines, _, header_line = _csv_table(file)
    header, count = _header(lines, header_line), 0
    with suppress(UsageError):  # reading the rows names it, among the file's other mistakes
        for _, cells in islice(lines, MAX_ROWS + 1):
            count += cells != header
    return count


def _header(lines: Lines, header_line: int) -> list[str]:
    return next((cells for line, cells in lines if line >= header_line), [])


def _header_merit(file: DatasetFile, cells: list[str]) -> tuple[int, int]:
    """The header is the line with the most wanted columns, and after that the most columns."""
    names = {key(cell) for cell in cells if 0 < len(cell) < 100}
    return len(names & file.wanted), len(names)


def _records(file: DatasetFile, lines: Lines, header_line: int, separator: str | None) -> Iterator[FileRecord]:
    header = _header(lines, header_line)
    used = [key(name) for name in header if key(name) in file.wanted]
    if twice := [name for name in used if used.count(name) > 1]:
        raise file.error(header_line, f"two columns are called '{one_line(twice[0])}'. Rename one.")
    usual_width, last = 0, (0, "")
    for line, cells in lines:
        if cells in (header, ["```"]):  # files joined end to end; a table copied from a chat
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
    if _TOTAL.fullmatch(last[1]):  # it would be put to the agents, and paid for
        raise file.error(
            last[0], f"the last row, '{last[1]}', looks like a sum. Remove it, or move it up if it is a task."
        )


def _csv_table(file: DatasetFile) -> tuple[Lines, str, int]:
    """The file's lines, its separator, and the number of the header's line."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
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
            for cells in islice(reader, _HEADER_WITHIN):
                if (merit := _header_merit(file, cells)) > best:
                    best, found = merit, (separator, line)
                line = reader.line_num + 1
    return found


def _quotes_cells(file: DatasetFile) -> bool:
    """Scripts write TSV without quoting, so a quotation mark may be part of the text."""
    try:
        for _ in _lines(file, "\t", quoted=True):
            pass
    except UsageError:
        return len({len(cells) for _, cells in _lines(file, "\t", quoted=False)}) > 1
    return True


def _lines(file: DatasetFile, separator: str, quoted: bool) -> Lines:
    """Each row that isn't blank, with the line that it starts on."""
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    with file.open_text() as stream:
        reader = csv.reader(stream, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
        line = 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise file.error(
                line,
                f"the quotes in this row don't pair up ({one_line(str(error))}). "
                'Put the whole cell in double quotes, and write each " inside it twice.',
            ) from None


def excel_records(file: DatasetFile) -> Iterator[FileRecord]:
    """From the visible sheet that has the most wanted columns. A row's number stands for its line."""
    try:
        with file.open_bytes() as stream, closing(_workbook(file, stream)) as workbook:
            headers = [
                (_header_merit(file, cells), sheet, line)
                for sheet in workbook.worksheets
                if sheet.sheet_state == "visible"
                for line, cells in islice(_sheet_lines(sheet), _HEADER_WITHIN)
            ]
            if headers:
                _, sheet, header_line = max(headers, key=lambda header: header[0])
                yield from _records(file, _sheet_lines(sheet), header_line, None)
    except UsageError:
        raise
    except Exception as error:  # openpyxl lets through whatever its ZIP and XML parsers raise
        raise UsageError(
            f"{file.name} can't be read as an Excel workbook: {one_line(str(error))}. "
            "Save it again as .xlsx, with no password."
        ) from None


def _workbook(file: DatasetFile, stream: IO[bytes]) -> Any:
    import openpyxl

    if sum(part.file_size for part in zipfile.ZipFile(stream).infolist()) > MAX_WORKBOOK_BYTES:
        raise UsageError(f"{file.name} unpacks to more than the limit of {MAX_WORKBOOK_BYTES:,} bytes. Save it as CSV.")
    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it would not save
    return openpyxl.load_workbook(stream, read_only=True, data_only=True)


def _sheet_lines(sheet: Any) -> Lines:
    sheet.reset_dimensions()  # some writers state a wrong size
    for line, row in enumerate(sheet.iter_rows(), 1):
        cells = [_sheet_text(cell) for cell in row]
        if any(map(str.strip, cells)):
            yield line, cells


def _sheet_text(cell: Any) -> str:
    """A cell as it was typed. One whose formula ended in an error such as #N/A is empty."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return unescape(str(value)).replace("\r\n", "\n")
    if cell.number_format.endswith("%"):
        return f"{value * 100:.15g}%"
    digits = str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel keeps 15 digits
    return digits.zfill(len(cell.number_format)) if set(cell.number_format) == {"0"} else digits


def parquet_records(file: DatasetFile) -> Iterator[FileRecord]:
    """A few rows at a time, and only the columns that are used."""
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with file.open_bytes() as stream, ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False) as table:
            file.limit_rows(table.metadata.num_rows)
            names = table.schema_arrow.names
            used = [name for name in names if key(name) in file.wanted]
            # The other columns aren't read, so a row can't be known to be blank.
            unread = {name: "unread" for name in names if name not in used}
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


def _arrow_cells(column: Any) -> list[Any]:
    from pyarrow import types

    if types.is_floating(column.type):  # Arrow's own spelling: 0.1 in 32 bits stays 0.1, and 18.0 is 18
        return [None if text in (None, "nan") else Bare(text) for text in column.cast("string").to_pylist()]
    return [_arrow_cell(cell) for cell in column.to_pylist()]


def _arrow_cell(cell: Any) -> Any:
    if isinstance(cell, dict) and set(cell) == {"bytes", "path"}:  # how Hugging Face stores an image
        return cell["bytes"] or cell["path"]
    return cell if isinstance(cell, str | bytes | int | list | dict | None) else str(cell)
