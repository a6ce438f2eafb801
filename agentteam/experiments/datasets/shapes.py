"""The rows inside a JSON or YAML file that is one object, not a list."""

from collections.abc import Iterator
from typing import Any

from agentteam.experiments.datasets.records import DatasetFile, FileRecord, key


def unwrap(file: DatasetFile, whole: FileRecord) -> Iterator[FileRecord]:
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
