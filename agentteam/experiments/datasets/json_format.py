"""JSON Lines and JSON lists alike, one row in memory at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from agentteam.experiments.datasets.encodings import open_text
from agentteam.experiments.datasets.records import MAX_ROW_CHARACTERS, Bare, DatasetFile, FileRecord
from agentteam.experiments.datasets.shapes import unwrap
from agentteam.text import one_line

_CHUNK = 1 << 20
_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff]+|(?://|#|```)[^\n]*)*")


def records(file: DatasetFile) -> Iterator[FileRecord]:
    with open_text(file) as stream:
        cursor = _Cursor(file, stream)
        list_line, is_first = 0, True
        while mark := cursor.peek():
            if mark == ("]" if list_line else "["):
                list_line, is_first = 0 if list_line else cursor.line, False
                cursor.move_to(cursor.position + 1)
                continue
            record = FileRecord(f"{file.name}:{cursor.line}", cursor.row())
            yield from unwrap(file, record) if is_first and not cursor.peek() else [record]
            is_first = False
        if list_line:
            raise file.error(list_line, "the list that opens here is never closed. Is the file cut short?")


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
    def __init__(self, file: DatasetFile, stream: TextIO) -> None:
        self.file, self.stream = file, stream
        self.text, self.position, self.line = "", 0, 1

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def peek(self) -> str:
        """The next character that matters, or nothing at the end of the file."""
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
            cause, fix = error.msg.removesuffix(" at").lower(), "Mend or remove the row."
        return f"this row is not valid JSON: {cause}, on line {line} after '{one_line(before)}'. {fix}"
