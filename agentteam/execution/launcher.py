"""Run a command in a sandbox, with its files, variables and network. Every process of every step starts here."""

import asyncio
import errno
import os
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from agentteam.agents.settings import StepLimits
from agentteam.core.model import Command, StepDirs
from agentteam.execution import view
from agentteam.execution.backends import Sandbox
from agentteam.execution.backends.base import Job
from agentteam.execution.limits import DefaultLimits, ResourceUse, original_limit, wait_for_room, with_backstops
from agentteam.execution.network.network import Network, Service
from agentteam.execution.process import Ended, OnOutput, Process
from agentteam.execution.view import Profile

__all__ = ["Exit", "Service", "launch"]

SERVICE_FILE = ".agentteam-service"
NO_LIMITS = StepLimits()

T = TypeVar("T")


@dataclass(frozen=True)
class Exit:
    code: int | None  # None if the launcher ended it; 128 + N after signal N
    ended: Ended
    refused_hosts: tuple[str, ...] = ()
    excess: str | None = None  # words for the limit that it passed


async def launch(
    sandbox: Sandbox,
    profile: Profile,
    dirs: StepDirs,
    command: Command,
    *,
    timeout: float,
    silence: float,
    excused: Callable[[], float] = float,
    on_output: OnOutput,
    service: Service | None = None,
    environ: Mapping[str, str],
    hidden: Iterable[Path] = (),
    limits: StepLimits = NO_LIMITS,
    default_limits: DefaultLimits | None = None,
) -> Exit:
    """Run the command. However this returns or raises, no process of the step is left.

    `excused` gives the seconds so far that count towards neither time limit.
    `on_output` gets each line, and returns True at the final event. `environ` supplies the user's proxy and
    certificate settings only. No mount shows what is `hidden`. A mount that is refused is a UsageError.
    """
    if any("\0" in word for word in (*command.argv, *command.access.env.values())):
        return _unstartable(on_output, "it holds a zero byte")
    await wait_for_room(0.125)
    network = Network(sandbox, profile.network == "closed", command.access.hosts, environ, service)
    try:
        job = _prepare(sandbox, profile, dirs, command, network, hidden)
        ended, code, excess = await _run(
            sandbox,
            job,
            limits,
            default_limits,
            on_output,
            lambda it: it.wait(timeout, silence, network.adopt, excused),
        )
    except OSError as error:
        if error.errno != errno.E2BIG:
            raise
        return _unstartable(on_output, "it is too long")
    finally:
        if network.proxy:
            await _uncancellable(network.proxy.close())
    proxy = network.proxy
    if proxy and proxy.failure:
        raise proxy.failure
    if proxy and proxy.last_error and code:
        on_output("stderr", proxy.last_error)  # clients don't show the body of a failed CONNECT
    return Exit(code if ended == "exit" else None, ended, tuple(proxy.refused if proxy else ()), excess)


async def _run(
    sandbox: Sandbox,
    job: Job,
    limits: StepLimits,
    default_limits: DefaultLimits | None,
    on_output: OnOutput,
    wait: Callable[[Process], Coroutine[Any, Any, Ended]],
) -> tuple[Ended, int, str | None]:
    process = Process(sandbox, replace(job, argv=with_backstops(job.argv, limits, sandbox.namespaces)), on_output)
    usage = ResourceUse(limits, process.pid, sandbox.namespaces, (job.dirs.work, job.dirs.home, Path(job.temporary)))
    try:
        ended, excess = await usage.watch(wait(process), default_limits)
    finally:
        code = await _uncancellable(process.end())
    if limits.disk and not excess:  # a quick step can fill its folder between two measurements
        excess = await asyncio.to_thread(usage.disk, running=False)
    return "limit" if excess or not ended else ended, code, excess


def _unstartable(on_output: OnOutput, reason: str) -> Exit:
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
    folders += map(str, access.later_path)
    env["PATH"] = ":".join(dict.fromkeys(folders))
    if network.service_url:
        env["AGENTTEAM_SERVICE"] = network.service_url
        files[SERVICE_FILE] = network.service_url.encode()
    for name, content in files.items():
        _write(dirs.home / name, content, 0o700 if name.startswith("bin/") else 0o600)
    shown = view.build(profile.read, access.mounts, hidden, access.withheld) if sandbox.confines else view.View((), ())
    shown, limit = view.with_binds(shown, access.binds), original_limit()
    return Job(
        command.argv, env, command.stdin, command.tty, dirs, shown, network.endpoints, limit, command.on_terminal
    )


def _write(path: Path, content: bytes, mode: int) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(content)


async def _uncancellable(work: Coroutine[Any, Any, T]) -> T:
    """Finish `work` before passing a cancellation on, so that a second Ctrl-C can't cut the clearing up short."""
    task, cancelled = asyncio.create_task(work), None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled
    return task.result()
