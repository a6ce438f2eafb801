"""The Python API. It prints nothing and asks nothing, so set `budget` or `max_calls`."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, TypedDict, TypeVar, Unpack

from pydantic import ValidationError

from agentteam.errors import UsageError
from agentteam.runs import document, session
from agentteam.runs.document import Run
from agentteam.runs.request import RunRequest
from agentteam.store import Store
from agentteam.store.records import Options

T = TypeVar("T")


class Flags(TypedDict, total=False):
    """Each means what the command line's flag of that name means."""

    dataset: str | os.PathLike[str] | None
    sample: int | None
    arms: Sequence[str]
    repeats: int
    seed: int | None
    rehearse: bool
    jobs: int
    budget: float | None
    max_calls: int | None
    sandbox: str
    profile: str | None


async def arun(
    workflow: str | os.PathLike[str], values: Mapping[str, Any] | None = None, **flags: Unpack[Flags]
) -> Run:
    """Run a workflow on `values`, its inputs and settings. A failure is a status; bad usage raises UsageError."""
    return await carry_out(request(workflow, values or {}, flags))


def run(workflow: str | os.PathLike[str], values: Mapping[str, Any] | None = None, **flags: Unpack[Flags]) -> Run:
    """Like `arun`, but blocks. It works where an event loop is running already, as in a notebook."""
    return block_on(arun(workflow, values, **flags))


def load(run_id: str | None = None) -> Run:
    """A stored run, by its id or the start of it; by default the latest."""
    with Store() as store:
        return document.build(store.find(run_id))


def request(workflow: str | os.PathLike[str], values: Mapping[str, Any], flags: Flags) -> RunRequest:
    if unknown := flags.keys() - Flags.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument '{min(unknown)}'")
    given: dict[str, Any] = {key: os.fspath(it) if isinstance(it, os.PathLike) else it for key, it in flags.items()}
    for name, least in (("sample", 1), ("repeats", 1), ("seed", 0)):
        if (number := given.get(name)) is not None and not (isinstance(number, int) and least <= number <= 2**53):
            raise UsageError(f"{name} can't be {number!r}. Give a whole number from {least}.")
    try:
        options = Options(**{key: given.pop(key) for key in Options.model_fields if key in given})
    except ValidationError as error:
        raise UsageError("\n".join(f"{each['loc'][0]}: {each['msg']}." for each in error.errors())) from None
    return RunRequest(os.fspath(workflow), values, options=options, **given)


async def carry_out(wanted: RunRequest) -> Run:
    async with session.start(wanted) as begun:
        begun.begin()
        await begun.carry_out()
        return document.build(begun.writer.run)


def block_on(job: Coroutine[Any, Any, T]) -> T:
    """Run `job` on a loop of its own. An interrupt cancels it, and waits until its agents are gone."""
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
