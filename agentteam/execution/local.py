"""The machine that steps run on: its sandbox, its agents and its credentials."""

import asyncio
import fcntl
import os
import re
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from agentteam import inputs
from agentteam.agents import image_model
from agentteam.agents.base import Environ, NotReady, Readiness
from agentteam.agents.settings import Grants, StepLimits
from agentteam.config import AgentConfig, Config
from agentteam.core import paths
from agentteam.core.model import Access, AttemptResult, Failure, Member
from agentteam.core.text import printable
from agentteam.execution import selftest, view
from agentteam.execution.attempt import Assignment, Attempt, Setup, off_loop
from agentteam.execution.backends import Sandbox
from agentteam.execution.limits import raise_limit
from agentteam.execution.network import hosts
from agentteam.execution.view import Profile
from agentteam.store.records import Options

IMAGE_TOOL = "image tool"
SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:[^/\s]+@")
# A value such as `postgres` or `localhost`. To mask it would damage every file in which an agent uses that word.
_ORDINARY_WORD = re.compile(r"[a-z]{1,10}")


@dataclass(frozen=True)
class Preflight:
    """What an executor finds out before a run, without spending anything."""

    sandbox: str
    lacks: tuple[str, ...]  # warnings for the plan, such as what the sandbox doesn't protect
    ready: dict[str, Readiness]  # by member, and under IMAGE_TOOL
    missing: dict[str, str]  # for those that aren't ready: what is missing, and how to get it

    @property
    def free(self) -> set[str]:
        return {name for name, ready in self.ready.items() if ready.free}

    @property
    def metered(self) -> set[str]:
        return {name for name, ready in self.ready.items() if ready.metered}

    @property
    def on_login(self) -> set[str]:
        return {name for name, ready in self.ready.items() if ready.login}


@dataclass
class LocalExecutor:
    """Carries out attempts on this machine. A cluster's worker has one too."""

    config: Config
    environ: Environ
    sandbox: Sandbox
    chosen_profile: str | None
    hidden: Sequence[Path] = ()  # kept out of every sandbox, even where a mount holds them
    flags: Access = field(default_factory=Access)  # from --env, --mount and --host
    rehearsal: bool = False
    warnings: Sequence[str] = ()  # for the plan
    lock_folder: Path | None = None  # what checks lock to take turns, if their attempts have no run's folder in common
    _profiles: dict[str, Profile] = field(default_factory=dict)

    def profile(self, agent: AgentConfig | None) -> Profile:
        name = self.chosen_profile or (agent and agent.profile) or self.config.sandbox.profile or "default"
        if name not in self._profiles:
            self._profiles[name] = view.load(name)
        return self._profiles[name]

    def grants(self, agent: AgentConfig | None) -> tuple[Access, Access]:
        """What the user adds to every step, and to this agent's. A `run` phase gets a secret only by `--env`."""
        common = _access(self.config.sandbox, self.environ, secrets=agent is not None)
        if not (agent and self.rehearsal):  # A rehearsal's agents must not get a real key or host.
            common |= self.flags
        return common, _access(agent, self.environ, secrets=True) if agent else Access()

    def limits(self, agent: AgentConfig | None) -> StepLimits:
        """The limits for every step, with any that this agent sets in their place."""
        own = agent.limits.model_dump(exclude_unset=True) if agent else {}
        return self.config.sandbox.limits.model_copy(update=own)

    def setup(self, member: Member | None) -> Setup:
        agent = self.config.agent(member) if member else None
        profile, limits = self.profile(agent), self.limits(agent)
        return Setup(self.config, self.environ, agent, self.sandbox, profile, *self.grants(agent), limits, self.hidden)

    async def attempt(self, assignment: Assignment) -> AttemptResult:
        setup = self.setup(assignment.step.member)
        async with in_turn(setup, assignment, self.lock_folder):
            return await Attempt(setup, assignment).run()

    async def preflight(self, members: Iterable[Member], *, images: bool) -> Preflight:
        return await off_loop(self._preflight, members, images)

    def _preflight(self, members: Iterable[Member], images: bool) -> Preflight:
        ready, missing = {}, {}
        self._check(None)
        for member in members:
            agent = self.config.agent(member)
            self._check(agent)
            try:
                ready[str(member)] = self._readiness(agent)
            except NotReady as error:
                missing[str(member)] = str(error)
        try:
            if images:
                ready[IMAGE_TOOL] = image_model.ready(self.config.image_tool, self.environ)
        except NotReady as error:
            missing[IMAGE_TOOL] = str(error)
        return Preflight(self.sandbox.name, (*self.sandbox.lacks, *self.warnings), ready, missing)

    def _readiness(self, agent: AgentConfig) -> Readiness:
        ready = agent.create(self.config.price_list).preflight(self.environ)
        if ready.needs_sandbox and not self.sandbox.confines:
            raise NotReady(Failure(kind="startup", message=f"{ready.needs_sandbox} Leave out --sandbox none."))
        if ready.metered and any(ready.key_source in it.env for it in self.grants(agent)):
            how = f"your configuration lists {ready.key_source} under `env`"
            if ready.key_source in self.flags.env:
                how = f"--env passes {ready.key_source} on"
            return replace(ready, guarantee=f"{how}, for the sandbox to read")
        return ready

    def _check(self, agent: AgentConfig | None) -> None:
        """Report an unknown profile or a forbidden mount before the run starts."""
        self.profile(agent)
        view.build((), [mount for it in self.grants(agent) for mount in it.mounts], self.hidden)


def _access(grants: Grants | Options, environ: Environ, *, secrets: bool) -> Access:
    """Look up what is granted. Without `secrets`, leave out the variables whose names suggest one."""
    given = {name: environ[name] for name in grants.env if name in environ}
    return Access(
        env={name: value for name, value in given.items() if secrets or not SECRET_NAME.search(name)},
        mounts=tuple(map(Path, grants.mounts)),
        hosts=grants.hosts,
        secrets=tuple(value for name, value in given.items() if _is_secret(name, value)),
    )


def _is_secret(name: str, value: str) -> bool:
    return bool(SECRET_NAME.search(name) or _PASSWORD_IN_URL.search(value)) and not _ORDINARY_WORD.fullmatch(value)


def absent_grants(options: Options) -> list[str]:
    """Describe each --env and --mount that this machine lacks. It may have been given in another shell or elsewhere."""
    unset = (name for name in options.env if name not in os.environ)
    absent = (mount for mount in options.mounts if not os.path.exists(mount))
    return [
        *(f"--env {name}: that variable is not set, so steps don't get it." for name in unset),
        *(f"--mount {printable(mount)}: there is no such file or folder, so steps don't get it." for mount in absent),
    ]


@asynccontextmanager
async def in_turn(setup: Setup, assignment: Assignment, lock_folder: Path | None = None) -> AsyncIterator[None]:
    """Run checks one at a time if they may share a local service, since two could change each other's data.

    The user's own services are shared with other runs too. Without a private network, checks also share their ports.
    """
    copy = assignment.step.works_on
    is_check = not setup.agent and copy is not None and inputs.type_of(copy.version).is_repository
    has_service = is_check and (setup.profile.network == "open" or any(map(hosts.is_local, setup.common.hosts)))
    if not (has_service or (is_check and not setup.sandbox.namespaces)):
        yield
        return
    lock = os.open(paths.data_folder() if has_service else lock_folder or assignment.root, os.O_RDONLY)
    try:
        while not _take(lock):
            assignment.on_activity("waiting for another check to end")
            await asyncio.sleep(0.05)
        yield
    finally:
        os.close(lock)


def _take(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Some network file systems can't lock a folder at all.
        return not isinstance(error, BlockingIOError)
    return True


@contextmanager
def open_local(
    config: Config, options: Options, *, rehearsal: bool, hidden: Sequence[Path] = ()
) -> Iterator[LocalExecutor]:
    """Choose the sandbox and yield the executor. In a rehearsal it has a mock server, and none of the user's keys."""
    raise_limit()
    sandbox = selftest.choose(options.sandbox)
    flags, warnings = _access(options, dict(os.environ), secrets=True), absent_grants(options)
    if not rehearsal:
        yield LocalExecutor(config, dict(os.environ), sandbox, options.profile, hidden, flags, rehearsal, warnings)
        return
    from agentteam.rehearsal import StandIn, redirect

    with StandIn() as stand_in:
        yield LocalExecutor(*redirect(config, stand_in.url), sandbox, None, hidden, flags, rehearsal, warnings)
