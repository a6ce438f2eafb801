"""CSV and TSV as spreadsheets save them: any usual separator, and perhaps a title above the header."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Literal

from agentteam.errors import UsageError
from agentteam.experiments.datasets.encodings import open_text
from agentteam.experiments.datasets.records import MAX_ROW_CHARACTERS, DatasetFile, FileRecord, key
from agentteam.text import one_line

_HEADER_WITHIN = 30  # rows
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
Lines = Iterator[tuple[int, list[str]]]


def records(file: DatasetFile) -> Iterator[FileRecord]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    separator, header_line = _find_header(file)
    lines = _lines(file, separator, quoted=separator != "\t" or _quotes_cells(file))
    header = next((cells for line, cells in lines if line >= header_line), [])
    used = [key(name) for name in header if key(name) in file.wanted]
    if twice := [name for name in used if used.count(name) > 1]:
        raise file.error(header_line, f"two columns are called '{one_line(twice[0])}'. Rename one.")
    usual_width, last = 0, (0, "")
    for line, cells in lines:
        if cells in (header, ["```"]):  # files joined end to end; a table copied from a chat
            continue
        usual_width = usual_width or len(cells)
        # One separator too many shifts the cells after it, even if only an empty one falls off the end.
        if len(cells) > len(header) and (len(cells) > usual_width or any(cells[len(header) :])):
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


def _find_header(file: DatasetFile) -> tuple[str, int]:
    """The separator and the line that give the most wanted columns, and after that the most columns."""
    separators = "\t,;|" if file.name.lower().endswith(".tsv") else ",;\t|"
    best, found = (0, 0), (separators[0], 1)
    with open_text(file) as stream:
        head = stream.read(1 << 16).split("\n")
    for separator in separators:
        with suppress(csv.Error):
            reader, line = csv.reader(head, delimiter=separator, skipinitialspace=True), 1
            for cells in islice(reader, _HEADER_WITHIN):
                names = {key(cell) for cell in cells if 0 < len(cell) < 100}
                if (merit := (len(names & file.wanted), len(names))) > best:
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
    with open_text(file) as stream:
        reader = csv.reader(stream, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
        line = 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise file.error(
                line,
                f"the quotes in this row don't pair up ({one_line(str(error))}). "
                'Put the whole cell in double quotes, and write each " inside it twice.',
            ) from None
