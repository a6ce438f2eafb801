"""Parquet, a few rows at a time, and only the columns that are used."""

from collections.abc import Iterator
from typing import Any

from agentteam.errors import UsageError
from agentteam.experiments.datasets.records import Bare, DatasetFile, FileRecord, key
from agentteam.text import one_line

_BATCH = 8  # rows, each of which may hold an image


def records(file: DatasetFile) -> Iterator[FileRecord]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(file.path, buffer_size=1 << 20, pre_buffer=False) as table:
            names = table.schema_arrow.names
            used = [name for name in names if key(name) in file.wanted]
            # The other columns aren't read, so a row can't be known to be blank.
            unread = {name: "unread" for name in names if name not in used}
            number = 0
            for batch in table.iter_batches(_BATCH, columns=used or names[:1], use_threads=False):
                for cells in zip(*map(_cells, batch.columns), strict=True):
                    number += 1
                    row = dict(zip(batch.schema.names, cells, strict=True))
                    yield FileRecord(f"{file.name}, row {number}", unread | row, file.name)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UsageError(
            f"{file.name} can't be read as Parquet: {one_line(str(error))} Download or export it again."
        ) from None


def _cells(column: Any) -> list[Any]:
    from pyarrow import types

    if types.is_floating(column.type):  # Arrow's own spelling: 0.1 in 32 bits stays 0.1, and 18.0 is 18
        return [None if text in (None, "nan") else Bare(text) for text in column.cast("string").to_pylist()]
    return [_cell(cell) for cell in column.to_pylist()]


def _cell(cell: Any) -> Any:
    if isinstance(cell, dict) and set(cell) == {"bytes", "path"}:  # how Hugging Face stores an image
        return cell["bytes"] or cell["path"]
    return cell if isinstance(cell, str | bytes | int | list | dict | None) else str(cell)
