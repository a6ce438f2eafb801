"""YAML, with every value as it is written: `no`, `007` and `2.50` are not reinterpreted."""

import re
from collections.abc import Iterator
from itertools import count
from typing import Any

import yaml

from agentteam.experiments.datasets.encodings import open_text
from agentteam.experiments.datasets.records import Bare, DatasetFile, FileRecord
from agentteam.experiments.datasets.shapes import unwrap
from agentteam.text import one_line

MAX_BYTES = 5_000_000  # the whole file is parsed at once, and slowly
MAX_VALUES = 1_000_000  # aliases can blow a small file up
_JSON_WORD = re.compile(r"true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?")


def records(file: DatasetFile) -> Iterator[FileRecord]:
    documents = _compose(file)
    values = count()
    for document in documents:
        is_list = isinstance(document, yaml.SequenceNode)
        for node in document.value if is_list else [document]:
            line = node.start_mark.line + 1
            cells = _build(node, file, values, depth=0)
            if not isinstance(cells, dict | None):
                raise file.error(line, "expected a row such as '- question: ...', with a space after the colon.")
            record = FileRecord(f"{file.name}:{line}", cells or {})
            yield from [record] if is_list or len(documents) > 1 else unwrap(file, record)


def _compose(file: DatasetFile) -> list[yaml.Node]:
    if file.path.stat().st_size > MAX_BYTES:
        raise file.error(1, f"a YAML dataset can have up to {MAX_BYTES:,} bytes. Save it as JSON Lines.")
    with open_text(file) as stream:
        text = re.sub(r"(?m)^```\w*$", "", stream.read().replace("\xa0", " "))
    try:
        return [node for node in yaml.compose_all(text, yaml.BaseLoader) if node.value]
    except yaml.MarkedYAMLError as error:
        raise file.error(
            error.problem_mark.line + 1 if error.problem_mark else 1,
            f"{error.problem}. Check the indentation (spaces, not tabs), and quote text that holds ': '.",
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise file.error(line, "YAML allows no control characters. Remove the one in this line.") from None
    except RecursionError:
        raise file.error(1, "the file nests too deeply. Simplify it.") from None


def _build(node: yaml.Node, file: DatasetFile, values: Iterator[int], depth: int) -> Any:
    line = node.start_mark.line + 1
    if next(values) > MAX_VALUES or depth > 50:
        raise file.error(line, f"the file nests too deeply or holds over {MAX_VALUES:,} values. Simplify it.")
    if isinstance(node, yaml.ScalarNode):
        if not node.style and node.value in ("", "~", "null"):
            return None
        return Bare(node.value) if not node.style and _JSON_WORD.fullmatch(node.value) else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_build(child, file, values, depth + 1) for child in node.value]
    cells: dict[str, Any] = {}
    for name, child in node.value:
        if not isinstance(name.value, str):
            raise file.error(line, "a key must be plain text. Quote text that holds braces.")
        if name.value in cells:
            problem = f"duplicate key '{one_line(name.value, 40)}'. Remove one, or start a new row with '- '."
            raise file.error(name.start_mark.line + 1, problem)
        cells[name.value] = _build(child, file, values, depth + 1)
    merged = cells.pop("<<", [])
    for defaults in merged if isinstance(merged, list) else [merged]:
        if not isinstance(defaults, dict):
            raise file.error(line, "'<<' merges mappings only.")
        cells = defaults | cells
    return cells
