"""The check's first run, on the untouched code. It is free, and tells a failing test from a check that can't work.

It goes by exit statuses and refused connections, and never by what the check prints. A failing check is run again with
all of the user's files and variables. If it then ends differently, those are narrowed down to the ones that it needs.
"""

import os
import re
import shlex
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import psutil

from agentteam import inputs
from agentteam.agents.command import PROGRAM
from agentteam.core import paths
from agentteam.core.errors import UsageError
from agentteam.core.model import Access, InputVersion, Step, WorkingCopy
from agentteam.core.text import printable, slug
from agentteam.execution import view
from agentteam.execution.attempt import TRANSCRIPT_FILE, Assignment, Attempt, Probe
from agentteam.execution.local import LocalExecutor, in_turn
from agentteam.execution.network import hosts
from agentteam.inputs import toolchains
from agentteam.inputs.git import checkouts, repositories
from agentteam.inputs.toolchains import project
from agentteam.store.reader import SCRATCH
from agentteam.store.records import Row

INPUT = "precheck"
SHOWN_LINES, PLANNER_LINES, ERROR_LINES = 10, 200, 5
NARROWING_SECONDS = 300
MANY_FLAGS = 20
_COLOURS = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_ERROR = re.compile(r"error|exception|fatal|fail|not found|no such|can(no|')t|could not|denied", re.IGNORECASE)
_SCRIPT = re.compile(r"(?:^|[;&|(]|\b(?:ba|z|da)?sh )\s*([\w.-]+/[\w./-]+|[\w-]+\.sh)\b", re.MULTILINE)
_SET_BY_SANDBOX = re.compile(r"(HOME|PATH|PWD|OLDPWD|TMPDIR|TERM|SHLVL|_|VIRTUAL_ENV|XDG_\w+|(?i:\w+_proxy))$")


class _Extra(NamedTuple):
    """Something of the user's that a step lacks, as the flag that would give it."""

    flag: str
    value: str
    files: tuple[str, ...] = ()  # what the value stands for, if it is a pattern


@dataclass(frozen=True)
class _Ending:
    code: int | None  # None if it ran out of time, or was refused a local port
    refused: frozenset[str] = frozenset()
    output: str = field(default="", compare=False)
    attempt: Attempt | None = field(default=None, compare=False)


async def run(
    check: str, executor: LocalExecutor, root: Path, row: Row, may_widen: Callable[[], bool], say: Callable[[str], None]
) -> tuple[str, Row]:
    """Returns words for the plan, and the row with the outcome as an input.

    Raises UsageError if no edit could make the check pass, or if its passing would prove nothing.
    """
    repository = next(version for version in row.inputs.values() if inputs.type_of(version).is_repository)
    trial = _Trial(check, executor, root, repository)
    own = trial.found.own
    if not executor.sandbox.confines and own.installed and not own.roots:
        raise UsageError(
            f"The check might not run the edited code. The project is installed at {own.installed[0]}, which only a "
            "sandbox can hide. Uninstall it there, or leave out --sandbox none."
        )
    first = await trial.run()
    verdict = f"{'passes' if first.code == 0 else 'fails'} on the untouched code"
    shown, told = "", f"The check {verdict}.\n"
    if first.code != 0:
        shown = "".join(f"\n    {line}" for line in _excerpt(first.output, SHOWN_LINES))
        shown += f"\n    The whole output is in {_save(first.output, trial.found.top)}"
        told += "\n".join(["", *_excerpt(first.output, PLANNER_LINES)])
    if first.code and (cause := await trial.cause(first, may_widen, say)):
        raise UsageError(
            f"The check can't work in the sandbox.{shown}\n{cause}\n"
            "Nothing was spent. `agentteam shell` shows what a check sees, and --no-precheck goes ahead regardless."
        )
    return f"check: {verdict}{shown}", row.model_copy(
        update={"inputs": {**row.inputs, INPUT: inputs.text(INPUT, told)}}
    )


class _Trial:
    """Runs the check in one new copy after another."""

    def __init__(self, check: str, executor: LocalExecutor, root: Path, repository: InputVersion) -> None:
        self._check, self._setup, self._root = check, executor.setup(None), root
        self._copy, self._stored = WorkingCopy(version=repository, keep=False), root / repository.path
        self.found = repositories.environments_of(self._stored)
        self._ports: list[int] = []
        self._deadline, self._timeout = 0.0, Step.model_fields["timeout"].default

    async def run(self, extras: Iterable[_Extra] | None = None, *, in_checkout: bool = False) -> _Ending:
        """With `extras` it is an experiment, whose output nobody sees. The checkout is read-only to it."""
        step = Step(member=None, prompt=self._check, works_on=self._copy, timeout=self._timeout)
        if in_checkout:
            values = {"HOME": self.found.home, "PATH": os.environ.get("PATH", "")}
            start = f"cd {shlex.quote(self.found.top)} && export {shlex.join(map('='.join, values.items()))} || exit"
            step = Step(member=None, prompt=f"{start}\n{self._check}")
        probe = None if extras is None else Probe(self._access(list(extras)), self._ports)
        setup = replace(self._setup, probe=probe)
        assignment = Assignment(step, self._root, f"{SCRATCH}/output", f"{SCRATCH}/{INPUT}")
        try:
            async with in_turn(setup, assignment):
                result = await (attempt := Attempt(setup, assignment)).run()
            if result.failure and result.failure.kind in ("timeout", "silence"):  # A hang may be the task.
                return _Ending(None, output=result.failure.message)
            if result.failure and not probe:
                raise UsageError(f"The check can't finish. {result.failure.message} Nothing was spent.")
            transcript = self._root / assignment.stored / TRANSCRIPT_FILE
            output = transcript.read_text("utf-8", "replace") if transcript.exists() else ""
            code = None if probe and any(map(hosts.is_local, result.refused_hosts)) else result.exit_code
            return _Ending(code, frozenset(result.refused_hosts), _COLOURS.sub("", output), attempt)
        finally:
            inputs.remove(self._root / SCRATCH)

    def _access(self, extras: Sequence[_Extra]) -> Access:
        env = {it.value: os.environ[it.value] for it in extras if it.flag == "--env"}
        mounts = (path for it in extras if it.flag != "--env" for path in it.files or [it.value])
        # Through a socket, a check could change something.
        sockets = [Path(it) for it in _sockets() if not paths.within(it, *self._setup.common.mounts)]
        return Access(env, mounts=tuple(Path(self.found.top, path) for path in mounts), withheld=tuple(sockets))

    async def cause(self, first: _Ending, may_widen: Callable[[], bool], say: Callable[[str], None]) -> str | None:
        """Why the check, which has failed, can't work. None if its failure is the task."""
        assert first.attempt and first.attempt.environment
        overlays = first.attempt.environment.overlays
        if first.attempt.install_failure is not None:
            hint = first.attempt.environment.password_hint(self._setup.common)
            return f"The install command fails. Correct it, or try it with `agentteam shell --install`.{hint}"
        if subprocess.run([PROGRAM, "-n"], input=os.fsencode(self._check), capture_output=True, env={}).returncode:
            return "The shell can't read the command. Fix its quotes and brackets."
        cause = None
        if self._setup.sandbox.confines:
            say("It fails, so it is run again to see whether the sandbox is the cause.")
            self._ports = _listening_ports()
            extras = self._extras(overlays, first.attempt.environment.rebuilt) if may_widen() else []
            cause = await self._compare(first, extras, overlays)
            if not (cause or overlays):
                cause = await self._needs_overlays(first, extras)
        if not cause and first.code in (126, 127) and not self._awaits_script():
            cause = "A command in it can't be started. Check the spelling, and install it or activate its environment."
        return cause

    async def _needs_overlays(self, first: _Ending, extras: list[_Extra]) -> str | None:
        """Without overlays the wider run is read-only and at another path, so it may have failed for those reasons."""
        no_caches = [it for it in extras if not paths.within(it.value, f"{self.found.home}/.cache")]
        if no_caches != extras and (cause := await self._compare(first, no_caches, overlays=False)):
            return cause
        if self.found.install:
            return None
        fix = "Use bubblewrap 0.11 or later, or give the command that sets the project up from nothing with --install."
        if any(re.search(command, self._check) for command in toolchains.lists().write_to_home):
            return f"It must write to your own caches, which this sandbox can't allow. {fix}"
        if extras and await self._works_in_checkout():
            return f"It works only at your checkout's own path, where this sandbox can't show the copy. {fix}"
        return None

    def _awaits_script(self) -> bool:
        """Whether the check runs a script that doesn't exist yet, and that a patch could add."""
        top, check = Path(self.found.top), self._check
        cd = re.match(r"cd +([\w./-]+) *(&&|;) *", check)
        folder, commands = (top / cd[1], check[cd.end() :]) if cd else (top, check)
        for script in _SCRIPT.finditer(commands):
            path = os.path.relpath(folder / script[1], top)
            if os.path.lexists(top / path) or paths.within(path, "..") or checkouts.is_litter(path):
                continue
            # No patch holds an ignored file, but an earlier command may build it.
            if script.start() or self.found.install or not checkouts.in_checkout(top).maybe("check-ignore", "--", path):
                return True
        return False

    async def _compare(self, first: _Ending, extras: list[_Extra], overlays: bool) -> str | None:
        started, needed = time.monotonic(), []
        wide = await self.run(extras)
        if wide.code == first.code and not wide.refused:
            return None
        # A run that takes much longer is not going to end in the same way.
        self._timeout, self._deadline = 3 * (time.monotonic() - started) + 3, time.monotonic() + NARROWING_SECONDS
        # The experiments have no network, so the one to compare with is another experiment, and not the first run.
        if extras and await self._differs(extras, wide):
            needed = await self._needed([], extras, wide)
            if len(needed) > MANY_FLAGS and time.monotonic() > self._deadline:
                return (
                    "It ends differently with some of your files or variables, and there was no time to find out "
                    "which. Add them with --env, --mount or --include, or try a quicker part of the check."
                )
            needed = await self._deepest(needed, wide)
            needed = needed if await self._differs(needed, wide) else []
        refused = self._not_allowed(wide.refused)
        return self._advice(needed, refused, overlays) if needed or refused else None

    async def _differs(self, extras: list[_Extra], goal: _Ending) -> bool:
        """Whether the check ends like `goal` with the extras and not without. It is asked twice, as it may be flaky."""
        return await self.run([]) != goal and await self.run(extras) == goal and await self.run([]) != goal

    def _not_allowed(self, refused: Iterable[str]) -> list[str]:
        if self._setup.profile.network == "open":
            return []
        allowed = hosts.endpoints([*self._setup.common.hosts, *self.found.registries])
        return [it for it in sorted(refused) if not hosts.allows(allowed, *hosts.endpoints([it])[0])]

    def _extras(self, overlays: bool, rebuilt: Sequence[str]) -> list[_Extra]:
        """All that the user's shell has and a step lacks."""
        found, top = self.found, Path(self.found.top)
        given = {*found.env, *self._setup.common.env, *toolchains.lists().defaults}
        names = [name for name in sorted(os.environ) if name not in given and not _SET_BY_SANDBOX.match(name)]
        # Without overlays the user's caches and build output would be read-only, and worse than the step's own.
        shown = [top, *(Path(it.path) for it in found.shown), *self._setup.common.mounts]
        around = [found.home, *(it for it in (top.parent, "/opt", "/etc") if not paths.within(it, found.home))]
        parts = [it for folder in around if str(folder) != "/" for it in view.parts_of(Path(folder), shown)]
        secret = [it for it in found.credentials if it.startswith("/") and not paths.within(it, top)]
        had = (*found.dependencies, *found.files, *(found.built if overlays else rebuilt))
        had += tuple(repositories.included(self._stored))
        ignored = [it for it in checkouts.Checkout(top).ignored() if not paths.within(it, *had)]
        links = [str(top / it) for it in ignored if os.path.islink(top / it)][: view.MOST_PARTS]
        lacking = [it for it in ignored if not (checkouts.is_litter(it) or os.path.islink(top / it))]
        lacking = [it for it in lacking if not paths.within(paths.data_folder(), top / it)]
        lacking += [os.path.relpath(it, top) for it in found.credentials if paths.within(it, top)]
        # `_sockets` misses the socket of a container, and all on macOS.
        mounts = [it for it in (*parts, *filter(_may_follow, links)) if not view.has_socket(it)]
        return [
            *(_Extra("--env", name) for name in names),
            *_includes(dict.fromkeys(lacking)),
            *(_Extra("--mount", it) for it in dict.fromkeys([*mounts, *secret, *found.own.installed])),
        ]

    async def _needed(self, kept: list[_Extra], extras: list[_Extra], goal: _Ending) -> list[_Extra]:
        """The fewest of the `extras` with which, beside the `kept` ones, the check ends as it does with all."""
        if len(extras) < 2 or time.monotonic() > self._deadline:
            return extras
        one, other = extras[: len(extras) // 2], extras[len(extras) // 2 :]
        for half in (one, other):
            if await self.run(kept + half) == goal:
                return await self._needed(kept, half, goal)
        one = await self._needed(kept + other, one, goal)
        return one + await self._needed(kept + one, other, goal)

    async def _deepest(self, needed: list[_Extra], goal: _Ending) -> list[_Extra]:
        """Replace each folder or pattern with the one thing in it that is enough, for as long as there is one."""
        for at in range(len(needed)):
            while inner := self._parts(needed[at]):
                others = needed[:at] + needed[at + 1 :]
                while inner[1:] and time.monotonic() < self._deadline:
                    half = inner[: len(inner) // 2]
                    inner = half if await self.run(others + half) == goal else inner[len(half) :]
                if len(inner) != 1 or await self.run(others + inner) != goal:
                    break
                needed[at] = inner[0]
        return needed

    def _parts(self, extra: _Extra) -> list[_Extra]:
        if extra.flag == "--mount" and os.path.isdir(extra.value) and extra.value not in self.found.withheld:
            return [_Extra("--mount", it) for it in view.parts_of(Path(extra.value), ())]
        return [_Extra("--include", it) for it in extra.files]

    async def _works_in_checkout(self) -> bool:
        extras = [it for it in self._extras(False, ()) if it.flag != "--include"]
        extras += [_Extra("--mount", it) for it in (self.found.top, *(it.path for it in self.found.shown))]
        return (await self.run(extras, in_checkout=True)).code == 0 and (await self.run()).code != 0

    def _advice(self, needed: Sequence[_Extra], refused: list[str], overlays: bool) -> str:
        if hidden := [it.value for it in needed if paths.within(it.value, *self.found.own.installed)]:
            return (
                f"It runs the project as installed in {hidden[0]}, which is hidden because no edit would reach it. "
                "Have the check keep $PYTHONPATH, and build whatever the project compiles."
            )
        if not overlays and (built := [it.value for it in needed if it.value.rstrip("/") in self.found.built]):
            return (
                f"It needs your build output in {', '.join(built)}, which this sandbox can't show. Have the check "
                "build that from nothing, or give the command that does with --install."
            )
        if not all(map(hosts.is_local, refused)):  # A registry's other hosts would be refused next.
            registries = toolchains.registries(self.found, repositories.paths(self._stored))
            refused = refused + self._not_allowed(registries) if set(refused) & set(registries) else refused
        flags = [*needed, *(_Extra("--host", host) for host in dict.fromkeys(refused))]
        reasons = ["ends differently with some of your files or variables"] * bool(needed)
        reasons += ["was refused a connection"] * bool(refused)
        links = [it.value for it in flags if it.flag == "--mount" and os.path.islink(it.value)]
        lines = [f"It {' and '.join(reasons)}. If agents may have the same, add:"]
        lines.append(f"    {shlex.join(word for it in flags for word in (it.flag, it.value))}")
        lines += [f"{it} is a link to {os.path.realpath(it)}." for it in links]
        return "\n".join(map(printable, lines))


def _includes(ignored: Iterable[str]) -> Iterable[_Extra]:
    """A flag for each path. Many files of one kind in one folder, such as generated code, share a pattern."""
    alike = defaultdict(list)
    for path in ignored:
        folder, ending = os.path.dirname(path), os.path.splitext(path)[1]
        alike[os.path.join(checkouts.exactly(folder), f"*{ending}") if ending else path].append(path)
    for pattern, files in alike.items():
        if len(files) > MANY_FLAGS:
            yield _Extra("--include", pattern, tuple(files))
        else:
            yield from (_Extra("--include", it) for it in files)


def _may_follow(link: str) -> bool:
    """Whether it leads to a file or folder that a sandbox may show."""
    with suppress(UsageError):
        view.build((), [Path(link)])
        return os.path.isfile(link) or os.path.isdir(link)
    return False


def _sockets() -> set[str]:
    """The paths of the Unix sockets that are in use, on Linux."""
    return {path for line in project.lines("/proc/net/unix") for path in re.findall(r" (/.*)", line)}


def _listening_ports() -> list[int]:
    with suppress(psutil.AccessDenied):  # macOS tells only root.
        return sorted({it.laddr.port for it in psutil.net_connections("tcp") if it.status == "LISTEN" and it.laddr})
    return []


def _excerpt(output: str, count: int) -> list[str]:
    """The last lines, after the first few that look like errors, since a long trace often follows the cause."""
    lines = [printable(line[:300]) for line in output.rstrip().splitlines()]
    errors = list(dict.fromkeys(filter(_ERROR.search, lines[:-count])))[:ERROR_LINES]
    return [*errors, *["…"] * bool(errors), *lines[-count:]]


def _save(output: str, top: str) -> Path:
    """Keep it outside the run's folder, which is deleted if the run never starts."""
    file = paths.data_folder() / "checks" / f"{slug(top)}.txt"
    file.parent.mkdir(0o700, exist_ok=True)
    file.write_text(output, "utf-8")
    return file
