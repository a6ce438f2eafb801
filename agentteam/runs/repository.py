"""What `review` and `build` share: the repository, its defaults, the workflow and who fills its roles."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from agentteam import config as configuration
from agentteam.core import yamlfile
from agentteam.core.errors import Rejected, UsageError
from agentteam.core.model import Frozen, Member
from agentteam.core.text import printable, well_formed
from agentteam.inputs.git import repository_settings
from agentteam.inputs.git.checkouts import Checkout
from agentteam.language import lookup
from agentteam.language.loading import section
from agentteam.language.pipeline import Pipeline
from agentteam.language.values import parse_team
from agentteam.runs.ask import teams
from agentteam.runs.ask.question import ready_clis
from agentteam.runs.delivery import quoted, unquoted
from agentteam.runs.request import RunRequest, interpret
from agentteam.store.records import RunRecord

# MERGED: The repository and branch that a run was started in, which it keeps among its delivery notes.


class Origin(NamedTuple):
    top: Path
    branch: str

    @classmethod
    def of(cls, record: RunRecord) -> "Origin | None":
        notes = record.delivery
        return cls(unquoted(notes["repository"]), notes["branch"]) if "repository" in notes else None

    def as_notes(self) -> dict[str, str]:
        return {"repository": quoted(self.top), "branch": well_formed(self.branch)}


# MERGED: What `review` and `build` share: the repository, its defaults, the workflow and who fills its roles.


REPO = "repo"  # the name of both workflows' `git` input


@dataclass(frozen=True, kw_only=True)
class RepositoryOptions:
    """Named like the flags. What is None or empty comes from `.agentteam.yaml`, and else from the workflow."""

    folder: Path
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    workflow: str | None = None  # the user's copy of the built-in
    rehearsal: bool = False
    on_cluster: bool = False  # its workers have their own CLIs, so it doesn't matter which are ready here


AnyOptions = TypeVar("AnyOptions", bound=RepositoryOptions)


def checkout_around(folder: Path) -> Checkout:
    try:
        return Checkout.around(folder)
    except Rejected as error:
        raise UsageError(f"Can't use {printable(str(folder))}: {error}") from None


def with_defaults(options: AnyOptions, defaults: Frozen) -> tuple[AnyOptions, list[str]]:
    """Fill in what no flag gave from a section of `.agentteam.yaml`. Also gives lines for the plan."""
    taken = {key: value for key, value in defaults if value is not None and getattr(options, key) is None}
    return replace(options, **taken), [repository_settings.sets(key, value) for key, value in taken.items()]


class CommandWorkflow:
    """The workflow file that a command fills in: its built-in, or the user's copy."""

    def __init__(self, command: str, options: RepositoryOptions) -> None:
        self._command, self._options, self._config = command, options, configuration.load()
        found = lookup.built_in_workflows()[command] if options.workflow is None else lookup.workflow(options.workflow)
        self.path = os.path.abspath(found)
        document = yamlfile.load(found)
        self.inputs, self.settings = section(document, "inputs"), section(document, "settings")
        if self.inputs.get(REPO) != "git":
            raise self.unfit(f"the input '{REPO}: git'")

    def unfit(self, lack: str) -> UsageError:
        return UsageError(f"{self.path} lacks {lack}. Start from a copy: agentteam init {self._command}")

    def pipeline(self, request: RunRequest) -> Pipeline:
        """Checked, and with its settings filled in."""
        resolved, _ = interpret(request, self._config)
        return next(iter(resolved.arms.values())).method

    def teams(
        self, roles: Mapping[str, tuple[str, str | None]], *, single: str | None = None
    ) -> tuple[dict[str, list[str]], list[str]]:
        """Settings for the roles, each given as its flag and what that said. Also gives lines for the plan.

        The role `single` takes just one agent.
        """
        chosen = {}
        for role, (flag, written) in roles.items():
            if written is None:
                continue
            if not written.strip():
                raise UsageError(f"{flag} is empty. Name an agent, such as claude.")
            chosen[role] = teams.resolve(written, self._config).members
            if role == single and len(chosen[role]) > 1:
                raise UsageError(f"{flag} takes one agent, not {len(chosen[role])}.")
        usual = {role: self.usual_team(role) for role in roles if role not in chosen}
        replaced, remarks = self._replace_unready(usual, chosen)
        return {role: teams.spell(team) for role, team in (chosen | replaced).items()}, remarks

    def usual_team(self, role: str) -> tuple[Member, ...]:
        try:
            return parse_team(self.settings.get(role))
        except ValueError:  # a request to the broker, or a mistake that loading the workflow will point at
            return ()

    def _replace_unready(
        self, usual: dict[str, tuple[Member, ...]], chosen: dict[str, tuple[Member, ...]]
    ) -> tuple[dict[str, tuple[Member, ...]], list[str]]:
        """A default team loses the CLIs that aren't ready. If that empties it, the least busy of the rest steps in."""
        wanted = dict.fromkeys(member.agent for team in usual.values() for member in team)
        if self._options.on_cluster or not wanted:
            return {}, []
        ready, missing = ready_clis(self._config, rehearsal=self._options.rehearsal)
        absent = [name for name in wanted if name in missing]
        if not (ready and absent):
            return {}, []
        left = {role: tuple(it for it in team if it.agent not in missing) for role, team in usual.items()}
        busy = Counter(member.agent for team in (chosen | left).values() for member in team)
        replaced = {}
        for role in (role for role in usual if left[role] != usual[role]):
            replaced[role] = left[role] or (Member(agent=min(ready, key=lambda name: busy[name])),)
            busy.update(member.agent for member in replaced[role] if not left[role])
        using = "; ".join(f"{role}: {', '.join(teams.spell(team))}" for role, team in replaced.items())
        return replaced, [f"not ready: {', '.join(absent)} (`agentteam doctor` says why). Instead, {using}"]


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
