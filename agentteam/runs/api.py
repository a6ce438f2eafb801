"""The Python API. It prints nothing, and never asks before it spends."""

import asyncio
import base64
import io
import json
import math
import numbers
import os
import re
import tempfile
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar, Unpack

from agentteam import config
from agentteam.core import paths
from agentteam.core.errors import UsageError
from agentteam.core.text import one_line
from agentteam.language.loading import Loader
from agentteam.language.values import DeclaredInput
from agentteam.runs import document, startup
from agentteam.runs.document import Run
from agentteam.runs.request import RunRequest, attached
from agentteam.store import Store

T = TypeVar("T")


class Flags(TypedDict, total=False):
    """The keyword arguments of `run`, which mean what the command line's flags of the same names do."""

    dataset: str | os.PathLike[str] | Iterable[Any] | None  # a file, rows as dictionaries, or a data frame
    columns: Mapping[str, str | Sequence[str]]  # An input of the type `options` may be made of several.
    sample: int | None
    arms: Sequence[str]
    repeats: int
    seed: int | None
    reuse: str | None
    rehearse: bool
    jobs: int
    budget: float | Literal["none"] | None
    max_calls: int | None
    sandbox: str
    profile: str | None


async def arun(
    workflow: str | os.PathLike[str], values: Mapping[str, Any] | None = None, **flags: Unpack[Flags]
) -> Run:
    """Run a workflow on `values`, its inputs and settings. A failure is a status; bad usage raises UsageError."""
    require(_is_path(workflow), "workflow", workflow, "a built-in workflow's name, or a path")
    require(values is None or _has_text_keys(values), "values", values, 'a dictionary, such as {"question": "Why?"}')
    request = with_flags(RunRequest(os.fspath(workflow), values or {}), flags)
    with _with_attachments(request) as request, _with_rows(request) as request:
        async with startup.new(request) as handle:
            await handle.start()
            await handle.wait()
            return document.build(handle.reader)


def run(workflow: str | os.PathLike[str], values: Mapping[str, Any] | None = None, **flags: Unpack[Flags]) -> Run:
    """Like `arun`, but blocks. It works where an event loop is running already, as in a notebook."""
    return block_on(arun(workflow, values, **flags))


def load(run_id: str | None = None) -> Run:
    """Return a stored run, by its id or the start of it; by default the latest."""
    require(isinstance(run_id, str | None), "run_id", run_id, "a run's id as text")
    with Store(only_reading=True) as store:
        return document.build(store.find(run_id))


def require(holds: bool, name: str, value: object, wanted: str) -> None:
    """Unless `holds` is true, raise a UsageError that says what the argument `name` should have been."""
    if not holds:
        raise UsageError(f"{name} can't be {one_line(repr(value), 60)} ({type(value).__name__}). Give {wanted}.")


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _has_text_keys(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(name, str) for name in value)


def _are_all(value: object, test: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(test, value))


def _are_names(value: object) -> bool:
    return isinstance(value, str) or _are_all(value, lambda it: isinstance(it, str))


def _is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_plain(value: object) -> bool:
    """Whether YAML could hold it."""
    if isinstance(value, Mapping):
        return _has_text_keys(value) and all(map(_is_plain, value.values()))
    return isinstance(value, str | int | float | None) or _are_all(value, _is_plain)


_WHOLE = (_is_whole, "a whole number")
_TEXT = (lambda it: isinstance(it, str), "a name")
_FLAG_TYPES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "dataset": (lambda it: not isinstance(it, bytes | Mapping | numbers.Number), "a path, rows, or a data frame"),
    "columns": (lambda it: _has_text_keys(it) and all(map(_are_names, it.values())), "a dictionary of names"),
    "arms": (_are_names, "a list of names"),
    "reuse": (_TEXT[0], "a run's id, such as `run.run`"),
    "rehearse": (lambda it: it in (True, False), "True or False"),
    "budget": (lambda it: not isinstance(it, bool), 'an amount in dollars, or "none"'),
    **dict.fromkeys(("sample", "repeats", "seed", "jobs", "max_calls"), _WHOLE),
    **dict.fromkeys(("sandbox", "profile"), _TEXT),
}


def with_flags(request: RunRequest, flags: Flags) -> RunRequest:
    if unknown := flags.keys() - Flags.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument '{min(unknown)}'")
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    for name, value in given.items():
        test, wanted = _FLAG_TYPES[name]
        require(test(value), name, value, wanted)
        if _is_whole(value):
            given[name] = int(value)  # It may be a NumPy integer.
        elif name == "arms" and isinstance(value, str):
            given[name] = [value]
        elif name == "columns":
            given[name] = {ours: it if isinstance(it, str) else ",".join(it) for ours, it in value.items()}
    return request.with_flags(**given)


def as_paths(name: str, files: Any) -> list[Path]:
    """Read one path, or a list of them."""
    require(_is_path(files) or _are_all(files, _is_path), name, files, "a path, or a list of paths")
    return [Path(files)] if _is_path(files) else list(map(Path, files))


@contextmanager
def _with_attachments(request: RunRequest) -> Iterator[RunRequest]:
    """Check the type of each value. A `folder` input that is given a file, or a list, gets a folder of them."""
    plain = {name: value for name, value in request.values.items() if _is_plain(value)}
    declared, values = Loader(request.workflow, plain, config.load()).workflow.inputs, dict(request.values)
    with ExitStack() as stack:
        for name, value in request.values.items():
            if name not in declared:
                values[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
                require(_is_plain(values[name]), name, value, "text, a number, or a list or dictionary of those")
            elif value is not None and declared[name].kind == "folder":
                if not (_is_path(value) and (not value or os.path.isdir(paths.expand(Path(value))))):
                    values[name] = stack.enter_context(attached(as_paths(name, value)))
            elif value is not None:
                values[name] = _encoded(value) if declared[name].kind == "image" else value
                _check_input(name, declared[name], values[name])
        yield replace(request, values=values)


def _check_input(name: str, declared: DeclaredInput, value: object) -> None:
    if declared.is_options:
        require(isinstance(value, str | list | tuple), name, value, "a list of options")
    elif declared.type.is_text:
        require(isinstance(value, str | numbers.Number), name, value, "text")
    else:
        require(_is_path(value) or (isinstance(value, bytes) and declared.kind != "git"), name, value, "a path")


@contextmanager
def _with_rows(request: RunRequest) -> Iterator[RunRequest]:
    """Write rows that are in memory to a temporary file, so that they are checked and read like any dataset."""
    if request.dataset is None or isinstance(request.dataset, str):
        yield request
        return
    with tempfile.TemporaryDirectory(prefix="agentteam-") as folder:
        path = Path(folder, "rows.json")
        with path.open("w", encoding="ascii") as file:
            file.write("[")
            file.writelines(f"{json.dumps(_as_json(row))},\n" for row in _rows(request.dataset))
            file.write("]")
        try:
            yield replace(request, dataset=str(path), dataset_folder=Path.cwd(), title="rows from Python")
        except UsageError as error:  # each row is one line of the file
            message = re.sub(re.escape(str(path)) + r":(\d+)", r"dataset, row \1", str(error))
            raise UsageError(message.replace(str(path), "The dataset")) from None


def _rows(dataset: Any) -> Iterator[Mapping[Any, Any]]:
    if hasattr(dataset, "reset_index") and hasattr(dataset, "columns"):  # pandas, whose named index is a column too
        is_column = all(dataset.index.names) and set(dataset.index.names).isdisjoint(dataset.columns)
        dataset = dataset.reset_index(drop=not is_column).to_dict("records")
    elif convert := getattr(dataset, "to_dicts", None) or getattr(dataset, "to_pylist", None):  # Polars, or Arrow
        dataset = convert()
    require(isinstance(dataset, Iterable), "dataset", dataset, _FLAG_TYPES["dataset"][1])
    for number, row in enumerate(dataset, 1):
        require(isinstance(row, Mapping), f"Row {number} of the dataset", row, "a dictionary of its columns")
        yield row


def _as_json(cell: Any) -> Any:
    if isinstance(cell, Mapping):
        if set(cell) == {"bytes", "path"}:  # how Hugging Face stores an image
            return _as_json(cell["bytes"] or cell["path"])
        return {str(name): _as_json(each) for name, each in cell.items()}
    if isinstance(cell, list | tuple):
        return list(map(_as_json, cell))
    if hasattr(cell, "tolist"):  # a NumPy array or number
        return _as_json(cell.tolist())
    cell = _encoded(cell)
    if isinstance(cell, bytes):
        return f"data:application/octet-stream;base64,{base64.b64encode(cell).decode()}"
    if isinstance(cell, float):  # pandas has NaN for an empty cell, and then turns the column's integers into floats
        return None if math.isnan(cell) else int(cell) if cell.is_integer() and abs(cell) < 2**53 else cell
    if isinstance(cell, str | int | None):
        return cell
    return None if type(cell).__name__ in ("NAType", "NaTType") else str(cell)


def _encoded(value: Any) -> Any:
    """Return a Pillow image as the bytes of a file, and any other value as it is."""
    if not hasattr(value, "getbands"):
        return value
    value.save(file := io.BytesIO(), value.format or "PNG")
    return file.getvalue()


def block_on(job: Coroutine[Any, Any, T]) -> T:
    """Run `job` on an event loop in another thread. On an interrupt, cancel it and wait until its agents are gone."""
    loop = asyncio.new_event_loop()
    task, ended = loop.create_task(job), threading.Event()

    def drive() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(asyncio.wait([task]))
        finally:
            ended.set()

    threading.Thread(target=drive).start()
    try:
        ended.wait()
    except BaseException:
        if not loop.is_closed():
            loop.call_soon_threadsafe(task.cancel)
        ended.wait()
        raise
    return task.result()
