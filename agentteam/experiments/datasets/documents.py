"""Reading rows from JSON Lines and JSON, one at a time, and from YAML."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from agentteam.core import yamlfile
from agentteam.core.text import one_line
from agentteam.experiments.datasets.files import MAX_ROW_CHARACTERS, Bare, DatasetFile, FileRecord, key

MAX_YAML_CHARACTERS = 5_000_000  # the whole file is parsed at once, and slowly
MAX_YAML_VALUES = 1_000_000  # aliases can blow a small file up
_JSON_WORD = re.compile(r"true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_CHUNK = 1 << 20
_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff]+|(?://|#|```)[^\n]*)*")


def json_records(file: DatasetFile) -> Iterator[FileRecord]:
    """Read one row after another, whether they stand on lines of their own or in a list."""
    with file.open_text() as stream:
        cursor = _Cursor(file, stream)
        list_line, is_first = 0, True
        while mark := cursor.peek():
            if mark == ("]" if list_line else "["):
                list_line, is_first = 0 if list_line else cursor.line, False
                cursor.move_to(cursor.position + 1)
                continue
            record = FileRecord(f"{file.name}:{cursor.line}", cursor.row())
            yield from _unwrap(file, record) if is_first and not cursor.peek() else [record]
            is_first = False
        if list_line:
            raise file.error(list_line, "the list that opens here is never closed. Is the file cut short?")


def count_json_lines(file: DatasetFile) -> int:
    """Count the lines that look like one whole row each, without parsing them."""
    with file.open_text() as stream:
        pieces = iter(lambda: stream.readline(_CHUNK), "")
        return sum(piece.startswith('{"') and piece.endswith("}\n") for piece in pieces)


def yaml_records(file: DatasetFile) -> Iterator[FileRecord]:
    with file.open_text() as stream:
        text = stream.read(MAX_YAML_CHARACTERS + 1)
    if len(text) > MAX_YAML_CHARACTERS:
        raise file.error(1, f"a YAML dataset can have up to {MAX_YAML_CHARACTERS:,} characters. Save it as JSON Lines.")
    text = re.sub(r"(?m)^```\w*$", "", text.replace("\xa0", " "))
    trees = yamlfile.trees(text, file.name, _as_written, MAX_YAML_VALUES)
    for tree in trees:
        is_list = isinstance(tree.data, list)
        for index, cells in enumerate(tree.data if is_list else [tree.data]):
            line = tree.lines[(index,) if is_list else ()]
            if not isinstance(cells, dict | None):
                raise file.error(line, "expected a row such as '- question: ...', with a space after the colon.")
            record = FileRecord(f"{file.name}:{line}", cells or {})
            yield from [record] if is_list or len(trees) > 1 else _unwrap(file, record)


def _as_written(scalar: str) -> str:
    """Keep a scalar as it is written, so that `no`, `007` and `2.50` don't become False, 7 and 2.5."""
    return Bare(scalar) if _JSON_WORD.fullmatch(scalar) else scalar


def _unwrap(file: DatasetFile, whole: FileRecord) -> Iterator[FileRecord]:
    """Find the rows in a file that holds one object instead of a list."""
    cells = whole.cells
    lists = [cell for cell in cells.values() if isinstance(cell, list) and cell and _all(cell, dict)]
    has_columns = any(key(name) in file.wanted - {"id"} for name in cells)
    rows: list[dict[str, Any]]
    if not has_columns and len(lists) == 1:  # {"questions": [{...}, {...}]}
        rows = lists[0]
    elif not has_columns and cells and _all(cells.values(), dict):  # {"q1": {...}, "q2": {...}}
        rows = [row if "id" in map(key, row) else {"id": id, **row} for id, row in cells.items()]
    elif has_columns and _all(cells.values(), dict):  # by column, as pandas saves by default
        indexes = dict.fromkeys(index for column in cells.values() for index in column)
        rows = [{name: column.get(index) for name, column in cells.items()} for index in indexes]
    elif has_columns and _all(cells.values(), list):  # {"question": [...], "answer": [...]}
        if len({len(column) for column in cells.values()}) > 1:
            raise file.error(1, "the columns differ in length. Give each one a value for every row.")
        rows = [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]
    else:
        yield whole
        return
    for number, row in enumerate(rows, 1):
        yield FileRecord(f"{file.name}, row {number}", row)


def _all(cells: Any, kind: type) -> bool:
    return all(isinstance(cell, kind) for cell in cells)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for name, cell in pairs:
        if name in cells:
            raise ValueError(f"the key '{one_line(name, 40)}' stands twice in one object. Remove one.")
        cells[name] = cell
    return cells


_DECODER = json.JSONDecoder(
    parse_int=Bare,
    parse_float=Bare,
    parse_constant=lambda word: None if word == "NaN" else Bare(word),  # pandas' empty cell
    object_pairs_hook=_object,
    strict=False,
)


class _Cursor:
    """A place in a file of JSON, of which only a piece is held in memory."""

    def __init__(self, file: DatasetFile, stream: TextIO) -> None:
        self.file, self.stream = file, stream
        self.text, self.position, self.line = "", 0, 1

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        """Skip spaces, commas and comments, and return the next character. It is empty at the end of the file."""
        while True:
            gap = _BETWEEN_ROWS.match(self.text, self.position)
            end = gap.end() if gap else self.position
            if end < len(self.text) - 3 or not self._read_more():
                self.move_to(end)
                return self.text[end : end + 1]

    def row(self) -> dict[str, Any]:
        if self.text[self.position] != "{":
            found = one_line(self.text[self.position : self.position + 40].partition("\n")[0])
            raise self.file.error(self.line, f'expected a row such as {{"question": "..."}}, but found {found}')
        while True:
            try:
                cells, end = _DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not (cut_short and self._read_more()):
                    raise self.file.error(self.line, self._explain(error)) from None
            except ValueError as error:
                raise self.file.error(self.line, str(error)) from None
            except RecursionError:
                raise self.file.error(self.line, "this row nests too deeply. Simplify it.") from None
            else:
                self.move_to(end)
                return dict(cells)

    def _read_more(self) -> bool:
        held = len(self.text) - self.position
        if held > MAX_ROW_CHARACTERS:
            raise self.file.error(self.line, f"this row is over the limit of {MAX_ROW_CHARACTERS:,} characters.")
        more = self.stream.read(max(_CHUNK, held // 2))
        if more:
            self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)

    def _explain(self, error: json.JSONDecodeError) -> str:
        line = self.line + self.text.count("\n", self.position, error.pos)
        before = self.text[max(self.position, error.pos - 30) : error.pos]
        if before.rstrip().endswith(",") and self.text[error.pos : error.pos + 1] in ("}", "]"):
            cause, fix = "a comma after the last item", "Remove the comma."
        elif "escape" in error.msg:
            cause, fix = "a single backslash", "Write each backslash twice."
        else:
            cause, fix = error.msg.removesuffix(" at").lower(), "Fix or remove the row."
        return f"this row is not valid JSON: {cause}, on line {line} after '{one_line(before)}'. {fix}"
