"""What `review` and `build` share: the repository, its defaults and notes, the workflow, and who fills its roles."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

from pydantic import ValidationError

from agentteam import config as configuration
from agentteam import inputs
from agentteam.agents.settings import Grants
from agentteam.core import errors, yamlfile
from agentteam.core.errors import Rejected, UsageError, did_you_mean
from agentteam.core.model import Effort, Frozen, Member
from agentteam.core.paths import within
from agentteam.core.text import decode, one_line, printable, well_formed
from agentteam.inputs.files.selection import matcher
from agentteam.inputs.git import history, repository_settings
from agentteam.inputs.git.checkouts import Checkout
from agentteam.inputs.git.repository_settings import Confirm
from agentteam.language import lookup
from agentteam.language.loading import section
from agentteam.language.pipeline import Pipeline
from agentteam.language.values import parse_team
from agentteam.runs import teams
from agentteam.runs.ask import ready_clis
from agentteam.runs.delivery import quoted, unquoted
from agentteam.runs.request import RunRequest, interpret
from agentteam.store import Store
from agentteam.store.records import Options, RunRecord

REPO = "repo"  # the name of the `git` input in both workflows
LONGEST = 60_000  # the most characters of commit messages or of notes that agents are given
_FLAGS = {"env": "--env", "mounts": "--mount", "hosts": "--host"}
# Files of notes for agents and contributors. The first kind applies to its own folder, and the second to all.
_FOLDER_NOTES = ("agents.md", "claude.md", "gemini.md", "review.md", "contributing", "contributing.*")
_PROJECT_NOTES = (
    "/.claude/claude.md",
    "/.gemini/styleguide.md",
    "/.github/contributing.*",
    "/.github/copilot-instructions.md",
    "/docs/contributing.*",
)


class Origin(NamedTuple):
    """The repository and the branch that a run was started in. The run stores them in its `delivery`."""

    top: Path
    branch: str

    @classmethod
    def of(cls, record: RunRecord) -> "Origin | None":
        notes = record.delivery
        return cls(unquoted(notes["repository"]), notes["branch"]) if "repository" in notes else None

    def as_notes(self) -> dict[str, str]:
        return {"repository": quoted(self.top), "branch": well_formed(self.branch)}


@dataclass(frozen=True, kw_only=True)
class RepositoryOptions:
    """The flags. One that is None or empty is taken from `.agentteam.yaml`, or else from the workflow."""

    folder: Path
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    grants: tuple[str, ...] = ()  # each --env, --mount and --host with its value, as `checked_grants` writes them
    no_history: bool | None = None
    effort: str | None = None
    workflow: str | None = None  # the user's changed copy of the built-in workflow
    rehearsal: bool = False
    on_cluster: bool = False  # The workers have their own CLIs, so it doesn't matter which are ready here.

    def __post_init__(self) -> None:
        if self.effort not in (None, *get_args(Effort)):
            hint = did_you_mean(str(self.effort), get_args(Effort))
            raise UsageError(f"--effort: '{one_line(str(self.effort), 40)}' is no level of effort. {hint}")

    def selection(self, top: Path, **more: Any) -> inputs.Selection:
        """Say which of the repository's files the steps get a copy of."""
        kept, _ = repository_settings.remembered(top, (), None)
        return inputs.Selection(
            top,
            include=tuple(self.include),
            exclude=tuple(self.exclude),
            history=not self.no_history,
            mounts=tuple(_by_kind([*kept, *self.grants])["mounts"]),
            **more,
        )


AnyOptions = TypeVar("AnyOptions", bound=RepositoryOptions)


def checkout_around(folder: Path) -> Checkout:
    try:
        return Checkout.around(folder)
    except Rejected as error:
        raise UsageError(f"Can't use {printable(str(folder))}: {error}") from None


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for steps that belong to no run. It is in the store, where a run's steps work too."""
    with Store() as store, errors.explained(store.folder):
        folder = store.reserve().folder
    try:
        yield folder
    finally:
        inputs.remove(folder)
        history.forget_unused_packs()


def checked_grants(env: Iterable[str], mounts: Iterable[str], hosts: Iterable[str]) -> tuple[str, ...]:
    """Check the values of --env, --mount and --host, and write each as the flag, a space and the value."""
    given = {
        "env": env,
        "mounts": [os.path.abspath(os.path.expanduser(it)) if it else it for it in mounts],
        "hosts": hosts,
    }
    try:
        grants = Grants.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{_FLAGS[str(first['loc'][0])]}: {first['msg'].removeprefix('Value error, ')}") from None
    if unset := [name for name in grants.env if name not in os.environ]:
        raise UsageError(f"--env {unset[0]}: that variable is not set. Export it, or check its name.")
    if absent := [mount for mount in grants.mounts if not os.path.exists(mount)]:
        raise UsageError(f"--mount {printable(absent[0])}: there is no such file or folder. Check the path.")
    return tuple(f"{flag} {value}" for key, flag in _FLAGS.items() for value in getattr(grants, key))


def check_again(grants: Sequence[str]) -> None:
    """Check grants that `checked_grants` wrote earlier. A variable may have been unset since, or a folder deleted."""
    checked_grants(**_by_kind(grants))


def _by_kind(grants: Iterable[str]) -> dict[str, list[str]]:
    every = [it.partition(" ") for it in dict.fromkeys(grants)]
    return {key: [value for name, _, value in every if name == flag] for key, flag in _FLAGS.items()}


def with_grants(
    options: Options, grants: Sequence[str], top: Path | None, confirm: Confirm | None
) -> tuple[Options, list[str]]:
    """Add these grants to a run's options, and those remembered for the repository. Also returns lines for the plan."""
    kept, file = repository_settings.remembered(top, grants, confirm) if top else ([], None)
    remarks = [f"every step also gets: {' '.join(grants)}"] * bool(grants)
    remarks += [f"remembered for this repository: {' '.join(kept)} (to forget, delete {file})"] * bool(kept)
    return options.changed(_by_kind([*kept, *grants])), list(map(printable, remarks))


def granting(request: RunRequest, grants: Sequence[str], top: Path | None, confirm: Confirm | None) -> RunRequest:
    """Return the request with the options and the lines for its plan that `with_grants` gives."""
    options, remarks = with_grants(request.options, grants, top, confirm)
    return replace(request, options=options, remarks=[*request.remarks, *remarks])


def with_defaults(options: AnyOptions, defaults: Frozen) -> tuple[AnyOptions, list[str]]:
    """Fill in the options that no flag gave from a section of `.agentteam.yaml`. Also returns lines for the plan."""
    taken = {key: value for key, value in defaults if value is not None and getattr(options, key) is None}
    return replace(options, **taken), [repository_settings.sets(key, value) for key, value in taken.items()]


class CommandWorkflow:
    """The workflow file that a command runs: the built-in one, or the user's copy of it."""

    def __init__(self, command: str, options: RepositoryOptions) -> None:
        self._command, self._options, self._config = command, options, configuration.load()
        found = lookup.built_in_workflows()[command] if options.workflow is None else lookup.workflow(options.workflow)
        self.path = os.path.abspath(found)
        document = yamlfile.load(found)
        self.inputs, self.settings = section(document, "inputs"), section(document, "settings")
        if self.inputs.get(REPO) != "git":
            raise self.unfit(f"the input '{REPO}: git'")

    def optional_texts(self, **texts: str) -> dict[str, str]:
        """Keep the texts that aren't empty and that the workflow has an input for. A user's copy may lack some."""
        return {name: text for name, text in texts.items() if text and name in self.inputs}

    def unfit(self, lack: str) -> UsageError:
        return UsageError(f"{self.path} lacks {lack}. Start from a copy: agentteam init {self._command}")

    def pipeline(self, request: RunRequest) -> Pipeline:
        """The workflow's phases, checked and with the request's settings filled in."""
        resolved, _ = interpret(request, self._config)
        return next(iter(resolved.arms.values())).method

    def teams(
        self, roles: Mapping[str, tuple[str, str | None]], *, single: str | None = None
    ) -> tuple[dict[str, list[str]], list[str]]:
        """Returns the settings for the roles, and lines for the plan.

        `roles` has each role's flag and that flag's value. The role named by `single` takes only one agent.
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
        except ValueError:  # It is a request to the broker, or a mistake that loading the workflow will report.
            return ()

    def _replace_unready(
        self, usual: dict[str, tuple[Member, ...]], chosen: dict[str, tuple[Member, ...]]
    ) -> tuple[dict[str, tuple[Member, ...]], list[str]]:
        """Drop the CLIs that aren't ready from the default teams. An emptied team gets the least busy ready CLI."""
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
    """Keep the values that aren't None, so that the workflow's defaults apply to the others."""
    return {name: value for name, value in values.items() if value is not None}


def is_note(about: Collection[str] | None = None) -> Callable[[str], bool]:
    """Returns a test for files of notes for agents and contributors. With `about`, they must apply to those paths."""
    is_for_folder, is_for_project = matcher(_FOLDER_NOTES), matcher(_PROJECT_NOTES)

    def test(path: str) -> bool:
        folder, name = os.path.split(path)
        if not is_for_folder(name.lower()):
            return is_for_project(path.lower())
        return about is None or is_for_project(path.lower()) or any(within(it, folder or ".") for it in about)

    return test


def join_notes(files: Iterable[tuple[str, bytes]]) -> str:
    """Join the files into one text, with those nearest the top of the repository first."""
    sections = []
    for path, data in sorted(files, key=lambda file: file[0].count("/")):
        with suppress(UnicodeDecodeError):  # The file is encrypted.
            if "\0" not in (text := decode(data)):
                sections.append(f"===== {one_line(path, 700)} =====\n{text.strip()}\n")
    return shortened("\n".join(sections), "more notes, which repo/ holds")


def shortened(text: str, rest: str) -> str:
    return text if len(text) <= LONGEST else f"{text[:LONGEST]}\n[Cut here. There are {rest}.]\n"
