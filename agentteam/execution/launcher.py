"""Run a command in a sandbox, with its files, variables and network. Every process of every step starts here."""

import asyncio
import errno
import os
import socket
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from agentteam import inputs
from agentteam.agents.settings import StepLimits
from agentteam.core.model import Access, Command, StepDirs
from agentteam.execution import view
from agentteam.execution.backends import Endpoint, Job, Sandbox
from agentteam.execution.limits import LazyDefaults, ResourceUse, original_limit, wait_for_room, with_backstops
from agentteam.execution.network import hosts
from agentteam.execution.network.hosts import Service
from agentteam.execution.process import Ended, OnOutput, Process
from agentteam.execution.view import Profile
from agentteam.inputs.installation import python_access

if TYPE_CHECKING:
    from agentteam.execution.network.proxy import EgressProxy

SERVICE_FILE = ".agentteam-service"
NO_LIMITS = StepLimits()
AFTER_REFUSAL_SECONDS = 1.0
PRIVATE_PORTS = range(61_080, 65_536)  # Linux doesn't hand these out, and servers rarely use them.
FIRST_UNPRIVILEGED = 1024

T = TypeVar("T")


@dataclass(frozen=True)
class Exit:
    code: int | None  # None if the launcher ended it; 128 + N after signal N
    ended: Ended
    refused_hosts: tuple[str, ...] = ()
    excess: str | None = None  # describes the limit that it passed, if any


class Network:
    """A process's network. It reaches loopback hosts directly, as programs expect, and all others by proxy."""

    def __init__(
        self,
        sandbox: Sandbox,
        closed: bool,
        allowed: Iterable[str],
        environ: Mapping[str, str],
        service: Service | None,
        watched: Collection[int] | None,
    ) -> None:
        closed = closed and sandbox.confines
        granted = hosts.endpoints(allowed) if closed else ()
        self.endpoints: tuple[Endpoint, ...] | None = () if closed else None
        self.access = Access() if closed else Access(hosts.own_proxies(environ)) | hosts.certificates(environ)
        self.service_url: str | None = None
        self.proxy: EgressProxy | None = None
        if not (granted or service or watched is not None):
            return
        from agentteam.execution.network import proxy  # This loads h11, which most steps don't need.

        self.proxy = proxy.EgressProxy(granted, environ, service)
        private = closed and sandbox.namespaces
        local = {(address, port): (host, port) for host, port in granted if (address := hosts.local_address(host))}
        # In a private network the step can't listen on a low port, so that goes by proxy too.
        self._direct = {key: to for key, to in local.items() if not private or key[1] >= FIRST_UNPRIVILEGED}
        if private:
            port = next(port for port in PRIVATE_PORTS if ("127.0.0.1", port) not in local)
            decoys = {("127.0.0.1", it) for it in watched or () if FIRST_UNPRIVILEGED <= it != port}
            self._direct = {it: it for it in decoys} | self._direct  # The proxy refuses these, and notes that.
            self.access |= python_access()
        else:
            listener = socket.create_server(("127.0.0.1", 0), backlog=128)
            port = listener.getsockname()[1]
            self.proxy.serve(listener)
            self._direct |= {("::1", to[1]): to for to in local.values() if to[0] == "localhost"}
        url = f"http://127.0.0.1:{port}"
        if service:
            self.service_url = url + self.proxy.service_path
        if closed:
            self.endpoints = (("127.0.0.1", port), *self._direct)
            proxies = {"http_proxy": url, "https_proxy": url}
            if local.keys() <= self._direct.keys():
                proxies["no_proxy"] = ",".join([hosts.LOOPBACK_NAMES, *(host for host, _ in local.values())])
            self.access |= Access(hosts.both_cases(proxies)) | hosts.certificates(environ)

    def adopt(self, listener: socket.socket) -> None:
        """Serve a socket that listens on one of `endpoints` inside a private network."""
        assert self.proxy
        self.proxy.serve(listener, self._direct.get(listener.getsockname()[:2]))


async def launch(
    sandbox: Sandbox,
    profile: Profile,
    dirs: StepDirs,
    command: Command,
    *,
    timeout: float,
    silence: float,
    excused: Callable[[], float] = lambda: 0.0,
    on_output: OnOutput,
    service: Service | None = None,
    environ: Mapping[str, str],
    hidden: Iterable[Path] = (),
    limits: StepLimits = NO_LIMITS,
    default_limits: LazyDefaults | None = None,
    watched: Collection[int] | None = None,
) -> Exit:
    """Run the command. However this returns or raises, no process of the step is left.

    `excused` gives the seconds so far that count towards neither time limit.
    `on_output` gets each line, and returns True at the final event. `environ` supplies the user's proxy and
    certificate settings only. No mount shows what is `hidden`. A mount that is refused is a UsageError.
    With `watched`, refused hosts are noted even if none is allowed, and so are attempts to reach those local ports.
    The command is ended soon after such an attempt, because a database's client may retry for minutes.
    """
    if any("\0" in word for word in (*command.argv, *command.access.env.values())):
        return _unstartable(on_output, "it holds a zero byte")
    await wait_for_room(0.125, more=6)  # A back end may open six files to copy them into the sandbox.
    network = Network(sandbox, profile.network == "closed", command.access.hosts, environ, service, watched)
    try:
        job = _prepare(sandbox, profile, dirs, command, network, hidden)
        job = replace(job, argv=with_backstops(job.argv, limits, sandbox.namespaces))
        process = Process(sandbox, job, on_output, network.adopt)

        def refused() -> list[str]:
            ports = (f"localhost:{port}" for port in process.refused_ports() if port in (watched or ()))
            return [*(network.proxy.refused if network.proxy else ()), *ports]

        folders = (dirs.work, dirs.home, dirs.layers, job.temporary)
        usage = ResourceUse(limits, process.pid, sandbox.namespaces, folders)
        watchers: list[asyncio.Task[str | None]] = list(map(asyncio.create_task, usage.watchers(default_limits)))
        if watched:
            watchers.append(asyncio.create_task(_local_refusal(refused)))
        try:
            ended = await process.wait(timeout, silence, excused, watchers)
            excess = next(filter(None, (watcher.result() for watcher in watchers if watcher.done())), None)
        finally:
            for watcher in watchers:
                watcher.cancel()
            code = await _uncancellable(process.end())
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
    if limits.disk and not excess:  # A quick step can fill its folder between two measurements.
        excess = await asyncio.to_thread(usage.disk, running=False)
    ended = "limit" if excess else ended
    return Exit(code if ended == "exit" else None, ended, tuple(refused()), excess)


async def _local_refusal(refused: Callable[[], list[str]]) -> None:
    """Return a moment after a connection to this machine was refused."""
    while not any(map(hosts.is_local, refused())):
        await asyncio.sleep(0.1)
    await asyncio.sleep(AFTER_REFUSAL_SECONDS)


def _unstartable(on_output: OnOutput, reason: str) -> Exit:
    on_output("stderr", f"The command can't start, because {reason}.\n".encode())
    return Exit(126, "exit")


def _prepare(
    sandbox: Sandbox, profile: Profile, dirs: StepDirs, command: Command, network: Network, hidden: Iterable[Path]
) -> Job:
    access, files, sandbox_dirs = network.access | command.access, dict(command.home_files), sandbox.sandbox_dirs(dirs)
    home = access.own_paths.home if access.own_paths else str(sandbox_dirs.home)
    env = {"HOME": home, "LANG": "C.UTF-8", "TERM": "xterm-256color" if command.tty else "dumb"}
    env |= access.env
    # A proxy variable from the configuration would point to an address that the step can't reach.
    env |= {name: value for name, value in network.access.env.items() if name.lower().endswith("_proxy")}
    folders = [*map(str, access.path), *filter(None, env.get("PATH", "").split(":")), *profile.path]
    folders += map(str, access.later_path)
    env["PATH"] = ":".join(dict.fromkeys(folders))
    if network.service_url:
        env["AGENTTEAM_SERVICE"] = network.service_url
        files[SERVICE_FILE] = network.service_url.encode()
    for name, content in files.items():
        _write(view.clear_way(dirs.home, name), content, 0o700 if name.startswith("bin/") else 0o600)
    shown, limit = view.View((), ()), original_limit()
    if sandbox.confines:
        shown = view.build(profile.read, access.mounts, hidden, access.withheld, access.own_paths)
    return Job(
        command.argv, env, command.stdin, command.tty, dirs, shown, network.endpoints, limit, command.on_terminal
    )


def _write(path: Path, content: bytes, mode: int) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    inputs.remove(path)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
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
