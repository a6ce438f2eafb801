"""Rows from an Excel workbook, as Excel shows them."""

import datetime
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import islice
from typing import IO, Any
from xml.parsers import expat

from agentteam.core.errors import UsageError
from agentteam.core.text import one_line, plural
from agentteam.experiments.datasets import cell_formats, tables
from agentteam.experiments.datasets.files import DatasetFile
from agentteam.experiments.datasets.records import FileRecord, Shown

MAX_BYTES = 200_000_000  # unpacked; all of a workbook's text is held at once
MAX_SHEET_ROWS, MAX_SHEET_COLUMNS = 1_048_576, 16_384  # Excel's own


def records(file: DatasetFile) -> Iterator[FileRecord]:
    """From the visible sheet that has the most wanted columns. A row's number stands for its line."""
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it would not save
    try:
        with file.open_bytes() as stream:
            hidden = _survey(file, stream)
            with closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as workbook:
                yield from _best_sheet(file, workbook, hidden)
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # openpyxl lets through whatever its ZIP and XML parsers raise
        raise UsageError(
            f"{file.name} can't be read as an Excel workbook: {one_line(str(error)) or type(error).__name__}. "
            "Save it again as .xlsx, with no password."
        ) from None


def _best_sheet(file: DatasetFile, workbook: Any, hidden: dict[str, set[int]]) -> Iterator[FileRecord]:
    headers = [
        (tables.header_merit(file, cells), sheet, line, len(cells))
        for sheet in workbook.worksheets
        if sheet.sheet_state == "visible"
        for line, cells in islice(_lines(sheet), tables.HEADER_WITHIN)
    ]
    if not headers:
        return
    merit, sheet, header_line, width = max(headers, key=lambda header: header[0])
    others = dict.fromkeys(each.title for it, each, *_ in headers if each is not sheet and it[0] == merit[0])
    if others:
        names = one_line(", ".join(others), 100)
        file.warn(f"Only the sheet '{one_line(sheet.title)}' is read, though these have its columns too: {names}.")
    lines = _without_hidden(file, _lines(sheet, width), hidden.get(sheet._worksheet_path, set()) - {header_line})
    yield from tables.records(file, lines, header_line, None)


def _without_hidden(file: DatasetFile, lines: tables.Lines, hidden: Collection[int]) -> tables.Lines:
    count = 0
    for line, cells in lines:
        if line in hidden:
            count += 1
        else:
            yield line, cells
    if count:
        file.warn(f"Left out: {plural(count, 'hidden row')}. Unhide rows, or clear the filter, to have them asked.")


def _survey(file: DatasetFile, stream: IO[bytes]) -> dict[str, set[int]]:
    """The hidden rows of each sheet. It also enforces the limits, which openpyxl would meet only after a long time."""
    archive = zipfile.ZipFile(stream)
    if sum(part.file_size for part in archive.infolist()) > MAX_BYTES:
        raise UsageError(f"{file.name} unpacks to more than the limit of {MAX_BYTES:,} bytes. Save it as CSV.")
    sheets = [name for name in archive.namelist() if "sheet" in name.lower() and name.endswith(".xml")]
    return {name: _hidden_rows(file, archive.open(name)) for name in sheets}


def _hidden_rows(file: DatasetFile, sheet: IO[bytes]) -> set[int]:
    hidden: set[int] = set()
    row = cells = 0

    def opened(tag: str, attributes: dict[str, str]) -> None:
        nonlocal row, cells
        name = tag.rpartition(":")[2]
        if name == "row":
            row, cells = int(float(attributes.get("r", row + 1))), 0
            if attributes.get("hidden") in ("1", "true"):
                hidden.add(row)
            if row > MAX_SHEET_ROWS:
                raise file.error(row, f"this row is past Excel's limit of {MAX_SHEET_ROWS:,} rows. Save it again.")
        elif name == "c" and (cells := cells + 1) > MAX_SHEET_COLUMNS:
            raise file.error(row, f"this row is over Excel's limit of {MAX_SHEET_COLUMNS:,} cells. Save it again.")

    parser = expat.ParserCreate()
    parser.StartElementHandler = opened
    with sheet:
        parser.ParseFile(sheet)
    return hidden


def _lines(sheet: Any, width: int | None = None) -> tables.Lines:
    sheet.reset_dimensions()  # some writers state a wrong size
    for line, row in enumerate(sheet.iter_rows(max_col=width), 1):
        cells = [_text(cell) for cell in row]
        if any(map(str.strip, cells)):
            yield line, cells


def _text(cell: Any) -> str:
    """A cell whose formula ended in an error such as #N/A is empty."""
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.datetime | datetime.time | datetime.timedelta):
        return Shown(cell_formats.moment(value, cell.number_format), cell_formats.moment(value, "General"))
    if isinstance(value, int | float):
        return Shown(cell_formats.number(value, cell.number_format), cell_formats.number(value, "General"))
    from openpyxl.utils.escape import unescape

    return unescape(str(value)).replace("\r\n", "\n")
