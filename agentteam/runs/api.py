"""The Python API. It prints nothing, and never asks before it spends."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar, Unpack

from agentteam.runs import document, startup
from agentteam.runs.document import Run
from agentteam.runs.request import RunRequest
from agentteam.store import Store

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
    budget: float | Literal["none"] | None
    max_calls: int | None
    sandbox: str
    profile: str | None


async def arun(
    workflow: str | os.PathLike[str], values: Mapping[str, Any] | None = None, **flags: Unpack[Flags]
) -> Run:
    """Run a workflow on `values`, its inputs and settings. A failure is a status; bad usage raises UsageError."""
    async with startup.new(with_flags(RunRequest(os.fspath(workflow), values or {}), flags)) as handle:
        await handle.start()
        await handle.wait()
        return document.build(handle.reader)


def run(workflow: str | os.PathLike[str], values: Mapping[str, Any] | None = None, **flags: Unpack[Flags]) -> Run:
    """Like `arun`, but blocks. It works where an event loop is running already, as in a notebook."""
    return block_on(arun(workflow, values, **flags))


def load(run_id: str | None = None) -> Run:
    """A stored run, by its id or the start of it; by default the latest."""
    with Store() as store:
        return document.build(store.find(run_id))


def with_flags(request: RunRequest, flags: Flags) -> RunRequest:
    if unknown := flags.keys() - Flags.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument '{min(unknown)}'")
    return request.with_flags(**flags)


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
