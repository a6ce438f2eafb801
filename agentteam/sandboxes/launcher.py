"""The one launcher. It starts, times and ends every process of every step."""

import asyncio
import errno
import os
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from agentteam.model import Command, StepDirs
from agentteam.sandboxes import Sandbox, descriptors, view
from agentteam.sandboxes.backend import Job
from agentteam.sandboxes.network import Network
from agentteam.sandboxes.process import Process, Stream
from agentteam.sandboxes.profiles import Profile
from agentteam.sandboxes.proxy import Service

__all__ = ["Exit", "Service", "launch"]

GRACE = 1.0  # seconds for a natural exit after the final event
SERVICE_FILE = ".agentteam-service"

Ended = Literal["exit", "finished", "timeout", "silence"]
T = TypeVar("T")


@dataclass(frozen=True)
class Exit:
    code: int | None  # None if the launcher ended it; 128 + N after signal N
    ended: Ended
    refused_hosts: tuple[str, ...] = ()


async def launch(
    sandbox: Sandbox,
    profile: Profile,
    dirs: StepDirs,
    command: Command,
    *,
    timeout: float,
    silence: float,
    on_output: Callable[[Stream, bytes], bool],
    service: Service | None = None,
    environ: Mapping[str, str],
    hidden: Iterable[Path] = (),
) -> Exit:
    """Run the command. However this returns or raises, no process of the step is left.

    `on_output` gets each line, and returns True at the final event. `environ` supplies the user's proxy and
    certificate settings only. No mount shows what is `hidden`. A mount that is refused is a UsageError.
    """
    if any("\0" in word for word in (*command.argv, *command.access.env.values())):
        return _unstartable(on_output, "it holds a zero byte")
    await descriptors.wait_for_room(0.125)
    network = Network(sandbox, profile.network == "closed", command.access.hosts, environ, service)
    try:
        job = _prepare(sandbox, profile, dirs, command, network, hidden)
        code, ended = await _run(sandbox, job, network, _Watch(on_output, timeout, silence))
    except OSError as error:
        if error.errno != errno.E2BIG:
            raise
        return _unstartable(on_output, "it is too long")
    finally:
        if network.egress_proxy:
            await _to_the_end(network.egress_proxy.close())
    if network.egress_proxy and network.egress_proxy.failure:
        raise network.egress_proxy.failure
    if network.egress_proxy and network.egress_proxy.last_error and code:
        on_output("stderr", network.egress_proxy.last_error)  # clients don't show the body of a failed CONNECT
    return Exit(
        code if ended == "exit" else None, ended, tuple(network.egress_proxy.refused if network.egress_proxy else ())
    )


def _unstartable(on_output: Callable[[Stream, bytes], bool], reason: str) -> Exit:
    on_output("stderr", f"The command can't start, because {reason}.\n".encode())
    return Exit(126, "exit")


def _prepare(
    sandbox: Sandbox, profile: Profile, dirs: StepDirs, command: Command, network: Network, hidden: Iterable[Path]
) -> Job:
    access, files, sandbox_dirs = network.access | command.access, dict(command.home_files), sandbox.sandbox_dirs(dirs)
    env = {"HOME": str(sandbox_dirs.home), "LANG": "C.UTF-8", "TERM": "xterm-256color" if command.tty else "dumb"}
    env |= access.env
    # A proxy variable from the configuration would lead past the proxy, and so nowhere.
    env |= {name: value for name, value in network.access.env.items() if name.lower().endswith("_proxy")}
    folders = [*map(str, access.path), *filter(None, env.get("PATH", "").split(":")), *profile.path]
    env["PATH"] = ":".join(dict.fromkeys(folders))
    if network.service_url:
        env["AGENTTEAM_SERVICE"] = network.service_url
        files[SERVICE_FILE] = network.service_url.encode()
    for name, content in files.items():
        _write(dirs.home / name, content, 0o700 if name.startswith("bin/") else 0o600)
    shown = view.build(profile.read, access.mounts, hidden) if sandbox.confines else view.View((), ())
    limit = descriptors.original_limit()
    return Job(command.argv, env, command.stdin, command.tty, dirs, shown, network.endpoints, limit)


def _write(path: Path, content: bytes, mode: int) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(content)


class _Watch:
    """Passes lines on, and decides when a step is over."""

    def __init__(self, on_output: Callable[[Stream, bytes], bool], timeout: float, silence: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_output, self._deadline, self._silence = on_output, self._loop.time() + timeout, silence
        self._over = self._loop.create_future()  # the final event has come, or `on_output` has raised
        self.error: Exception | None = None

    def line(self, stream: Stream, line: bytes) -> None:
        try:
            over = self.error is None and self._on_output(stream, line)
        except Exception as error:
            self.error, over = error, True
        if over and not self._over.done():
            self._over.set_result(None)

    async def wait(self, process: Process, network: Network) -> Ended:
        try:
            async with asyncio.timeout_at(self._deadline):
                await process.release(network.adopt)
        except TimeoutError:
            return "timeout"
        while not process.closed.done():
            if self._over.done():
                await asyncio.wait([process.closed], timeout=0 if self.error else GRACE)
                return "exit" if process.closed.done() else "finished"
            limit = min(self._deadline, process.last_output + self._silence)
            if (left := limit - self._loop.time()) <= 0:
                return "timeout" if limit == self._deadline else "silence"
            await asyncio.wait([process.closed, self._over], timeout=left, return_when="FIRST_COMPLETED")
        return "exit"


async def _run(sandbox: Sandbox, job: Job, network: Network, watch: _Watch) -> tuple[int, Ended]:
    process = Process(sandbox, job, watch.line)
    try:
        ended = await watch.wait(process, network)
    finally:
        code = await _to_the_end(process.end())
    if watch.error:
        raise watch.error
    return code, ended


async def _to_the_end(work: Coroutine[Any, Any, T]) -> T:
    """Clearing up outlasts any cancellation, a second Ctrl-C included."""
    task, cancelled = asyncio.create_task(work), None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
    return task.result()
