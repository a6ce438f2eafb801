"""Reading rows from tables: CSV and TSV as spreadsheets save them, Parquet, and Excel workbooks as Excel shows them."""

import csv
import datetime
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from itertools import islice
from typing import IO, Any, Literal
from xml.parsers import expat

from agentteam.core.errors import UsageError
from agentteam.core.text import one_line, plural
from agentteam.experiments.datasets.files import MAX_ROWS, UNREAD, Bare, DatasetFile, FileRecord, Shown, key

MAX_CSV_ROW_CHARACTERS = 50_000_000  # the csv module takes four bytes for each, and more while it reads
HEADER_WITHIN = 30  # rows
_BATCH = 8  # rows of Parquet, each of which may hold an image
_SMALL_CELL = 5000  # bytes, on average
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
MAX_WORKBOOK_BYTES = 200_000_000  # unpacked; all of a workbook's text is held at once
MAX_SHEET_ROWS, MAX_SHEET_COLUMNS = 1_048_576, 16_384  # Excel's own
# Excel's format codes are in ECMA-376, part 1, 18.8.31. A literal in one is quoted text, an escaped character,
# a space or a filling, or a currency, colour or condition in brackets.
_LITERAL = r'"[^"]*"|\\.|[_*].|\[[^\]]*\]'
_SECTION = re.compile(rf"(?:{_LITERAL}|[^;])*")
_NUMBER_TOKEN = re.compile(rf"{_LITERAL}|\.?[0#?][0#?,.]*|.")
_DATE_TOKEN = re.compile(rf"{_LITERAL}|am/pm|a/p|y+|m+|d+|h+|s+|\.0+|.", re.IGNORECASE)
_BY_LOCALE = re.compile(r"mm-dd-yy|m/d/yy h:mm|\[\$-(?:F[48]00|x-sys\w+)\].*")  # differs from machine to machine
_DAY_ZERO = datetime.datetime(1899, 12, 30)
_ROUNDING = Context(prec=1000, rounding=ROUND_HALF_UP)

Lines = Iterator[tuple[int, list[str]]]


def csv_records(file: DatasetFile) -> Iterator[FileRecord]:
    lines, separator, header_line = _csv_table(file)
    yield from _records(file, lines, header_line, separator)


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


def _header_merit(file: DatasetFile, cells: list[str]) -> tuple[int, int]:
    """Rate a line as a header: first by the number of wanted columns in it, and then by the number of columns."""
    names = {key(cell) for cell in cells if 0 < len(cell) < 100}
    return len(names & file.wanted), len(names)


def _records(file: DatasetFile, lines: Lines, header_line: int, separator: str | None) -> Iterator[FileRecord]:
    """Pair each line's cells with the header's names. A workbook has no `separator`."""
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
    """Return the separator and the line that give the best header. A title may stand above it."""
    separators = "\t,;|" if file.suffix == ".tsv" else ",;\t|"
    best, found = (0, 0), (separators[0], 1)
    with file.open_text() as stream:
        head = stream.read(1 << 16).split("\n")
    for separator in separators:
        with suppress(csv.Error):
            reader, line = csv.reader(head, delimiter=separator, skipinitialspace=True), 1
            for cells in islice(reader, HEADER_WITHIN):
                if (merit := _header_merit(file, cells)) > best:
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


def workbook_records(file: DatasetFile) -> Iterator[FileRecord]:
    """Read the visible sheet that has the most of the wanted columns. Errors give a row's number as the line."""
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
        (_header_merit(file, cells), sheet, line, len(cells))
        for sheet in workbook.worksheets
        if sheet.sheet_state == "visible"
        for line, cells in islice(_sheet_lines(sheet), HEADER_WITHIN)
    ]
    if not headers:
        return
    merit, sheet, header_line, width = max(headers, key=lambda header: header[0])
    others = dict.fromkeys(each.title for it, each, *_ in headers if each is not sheet and it[0] == merit[0])
    if others:
        names = one_line(", ".join(others), 100)
        file.warn(f"Only the sheet '{one_line(sheet.title)}' is read, though these have its columns too: {names}.")
    lines = _without_hidden(file, _sheet_lines(sheet, width), hidden.get(sheet._worksheet_path, set()) - {header_line})
    yield from _records(file, lines, header_line, None)


def _without_hidden(file: DatasetFile, lines: Lines, hidden: Collection[int]) -> Lines:
    count = 0
    for line, cells in lines:
        if line in hidden:
            count += 1
        else:
            yield line, cells
    if count:
        file.warn(f"Left out: {plural(count, 'hidden row')}. Unhide rows, or clear the filter, to have them asked.")


def _survey(file: DatasetFile, stream: IO[bytes]) -> dict[str, set[int]]:
    """Find each sheet's hidden rows, and check the size limits before openpyxl spends a long time on the file."""
    archive = zipfile.ZipFile(stream)
    if sum(part.file_size for part in archive.infolist()) > MAX_WORKBOOK_BYTES:
        raise UsageError(f"{file.name} unpacks to more than the limit of {MAX_WORKBOOK_BYTES:,} bytes. Save it as CSV.")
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


def _sheet_lines(sheet: Any, width: int | None = None) -> Lines:
    sheet.reset_dimensions()  # some writers state a wrong size
    for line, row in enumerate(sheet.iter_rows(max_col=width), 1):
        cells = [_cell_text(cell) for cell in row]
        if any(map(str.strip, cells)):
            yield line, cells


def _cell_text(cell: Any) -> str:
    """A cell whose formula ended in an error such as #N/A is empty."""
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.datetime | datetime.time | datetime.timedelta):
        return Shown(_format_moment(value, cell.number_format), _format_moment(value, "General"))
    if isinstance(value, int | float):
        return Shown(_format_number(value, cell.number_format), _format_number(value, "General"))
    from openpyxl.utils.escape import unescape

    return unescape(str(value)).replace("\r\n", "\n")


def _format_number(value: float, code: str) -> str:
    """Apply a format code to a number. A negative one gets a minus sign, even if Excel uses parentheses or colour."""
    exact = str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel keeps 15 digits
    tokens = _NUMBER_TOKEN.findall(_first_section(code))
    patterns = [token for token in tokens if token.lstrip(".")[:1] in ("0", "#", "?")]
    if not patterns or "E" in tokens or "e" in tokens:  # Excel chooses the scientific format itself, and drops digits
        return exact
    size, sign = abs(Decimal(exact)) * 100 ** tokens.count("%"), "-" * (value < 0)
    if "/" in tokens and "?" in code:
        return sign + _fraction(size, code)
    if len(patterns) > 1:  # such as 000-0000, which is filled with digits from the right
        digits = list(_digits(size, "".join(patterns)))
        first = tokens.index(patterns[0])
        for index in reversed(range(len(tokens))):
            taken = len(digits) if index == first else len(tokens[index]) if tokens[index] in patterns else 0
            tokens[index] = "".join(digits[-taken:]) if taken else _literal(tokens[index])
            digits = digits[: max(0, len(digits) - taken)]
        return sign + "".join(tokens).strip()
    return sign + "".join(_digits(size, it) if it in patterns else _literal(it) for it in tokens).strip()


def _format_moment(value: datetime.datetime | datetime.time | datetime.timedelta, code: str) -> str:
    """Apply a format code to a date or time, with English names. A code that depends on the locale gives ISO 8601."""
    if isinstance(value, datetime.time):
        when = datetime.datetime.combine(_DAY_ZERO, value)
    else:
        when = _DAY_ZERO + value if isinstance(value, datetime.timedelta) else value
    if _BY_LOCALE.fullmatch(code) or code.lower() in ("general", "yyyy-mm-dd h:mm:ss"):
        return str(value).removesuffix(" 00:00:00")
    tokens = _DATE_TOKEN.findall(_first_section(code))
    hour = (when.hour - 1) % 12 + 1 if re.search("(?i)am/pm|a/p", code) else when.hour
    seconds = int((when - _DAY_ZERO).total_seconds())
    amounts = {"d": when.day, "h": hour, "s": when.second, "[h": seconds // 3600, "[m": seconds // 60, "[s": seconds}
    names = {"ddd": "%a", "dddd": "%A", "mmm": "%b", "mmmm": "%B", "y": "%y", "yy": "%y", "yyy": "%Y", "yyyy": "%Y"}
    units = [(index, it.lstrip("[")[0].lower()) for index, it in enumerate(tokens) if re.match(r"(?i)\[?[ymdhs]", it)]

    def shown(index: int, token: str) -> str:
        if token in names or token == "am/pm":
            return when.strftime(names.get(token, "%p"))
        if token in ("a/p", "mmmmm"):
            return when.strftime("%p" if token == "a/p" else "%b")[0]
        if token in ("m", "mm"):  # minutes, if hours come before or seconds after
            before, after = [it for at, it in units if at < index], [it for at, it in units if at > index]
            return f"{when.minute if before[-1:] == ['h'] or after[:1] == ['s'] else when.month:0{len(token)}}"
        if unit := re.fullmatch(r"(\[?[dhs]|\[m)[dhms]?\]?", token):
            return f"{amounts.get(unit[1], 0):0{len(token.strip('[]'))}}"
        return f".{when.microsecond:06}"[: len(token)] if token.startswith(".0") else _literal(tokens[index])

    return "".join(shown(index, token.lower()) for index, token in enumerate(tokens)).strip()


def _first_section(code: str) -> str:
    """Drop a format code's later sections, which are for negative numbers, zero and text."""
    return str(_SECTION.findall(code)[0])


def _literal(token: str) -> str:
    """The text that Excel shows for a part of a format code that holds no digits."""
    if token.startswith("["):
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    return token.strip('"') if token[0] == '"' else "" if token[0] in "_*" else token[-1]


def _digits(size: Decimal, pattern: str) -> str:
    """Write a number by a pattern such as `#,##0.00`."""
    places = pattern.rstrip(",")
    size /= 1000 ** (len(pattern) - len(places))  # each comma at the end stands for thousands
    whole_places, _, decimal_places = places.partition(".")
    rounded = _ROUNDING.quantize(size, Decimal(10) ** -len(decimal_places))
    whole, _, decimals = format(rounded, ",f" if "," in whole_places else "f").partition(".")
    decimals = decimals.rstrip("0").ljust(decimal_places.count("0"), "0")
    return whole.zfill(whole_places.count("0")) + "." * bool(decimals) + decimals


def _fraction(size: Decimal, code: str) -> str:
    """Write a number by a code such as `# ?/?` or `?/8`."""
    above, _, below = _first_section(code).partition("/")
    if fixed := re.match(r"[1-9]\d*", below):
        denominator = int(fixed[0])
    else:
        denominator = Fraction(size).limit_denominator(10 ** max(1, below.count("?")) - 1).denominator
    numerator = round(size * denominator)
    whole, rest = divmod(numerator, denominator) if " " in above else (0, numerator)
    return f"{whole or ''} {rest}/{denominator}".strip() if rest else str(whole)
