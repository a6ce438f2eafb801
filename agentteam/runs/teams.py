"""A team and the way it is asked. Each saved one is a small YAML file in the data folder."""

import re
import shlex
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import AfterValidator, Field, ValidationError, field_serializer, model_validator

from agentteam.config import Config
from agentteam.core import paths, yamlfile
from agentteam.core.errors import UsageError, did_you_mean
from agentteam.core.model import Effort, Frozen, Member
from agentteam.core.text import one_line, well_formed
from agentteam.inputs.files import writing
from agentteam.language.pipeline import MAX_ROUNDS
from agentteam.language.values import Members

AskMethod = Literal["explore", "consortium", "deliberate", "cascade", "solo"]
_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
_ROUNDS = ("min_iterations", "max_iterations")
# The fields of a team that only some methods use. A consortium uses them all.
_USES: dict[AskMethod, tuple[str, ...]] = {
    "explore": ("arbiter",),
    "consortium": ("arbiter", "confidence_threshold", *_ROUNDS),
    "deliberate": _ROUNDS,
    "cascade": (),
    "solo": (),
}


def _threshold(value: float) -> float:
    if not 0 <= value <= 100 or 1 < value < 2:
        raise ValueError(f"{value:g} is no confidence. Give a fraction like 0.85, or a percentage like 85.")
    return value / 100 if value > 1 else value


def _one(team: tuple[Member, ...]) -> tuple[Member, ...]:
    if len(team) > 1:
        raise ValueError("there is one arbiter. Name a single agent, without a count.")
    return team


class Team(Frozen):
    """A team and its method. Whatever is left out has the default of the method's workflow."""

    members: Members = ()
    method: AskMethod | None = None
    arbiter: Annotated[Members, AfterValidator(_one)] = ()  # for `explore`, the solver
    confidence_threshold: Annotated[float, AfterValidator(_threshold)] | None = None
    min_iterations: int | None = Field(None, ge=1, le=MAX_ROUNDS)
    max_iterations: int | None = Field(None, ge=1, le=MAX_ROUNDS)
    system: Annotated[str, AfterValidator(well_formed)] | None = None
    web: bool | None = None  # whether its agents may search the web
    effort: Effort | None = None

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.min_iterations and self.max_iterations and self.min_iterations > self.max_iterations:
            raise ValueError(
                f"At least {self.min_iterations} iterations can't fit in at most {self.max_iterations}. "
                "Change --min-iterations or --max-iterations."
            )
        return self

    @field_serializer("members", "arbiter")
    def _spelled(self, team: tuple[Member, ...]) -> list[str]:
        return spell(team)

    def __str__(self) -> str:
        """Describe the team as the flags that would make it."""
        words = [word for member in spell(self.members) for word in ("-m", member)]
        for name, value in ({"method": self.effective_method} | self.given()).items():
            if name == "web":
                words += ["--web"] if value else []
            elif name != "members":
                words += [_flag(name), one_line(str(value[0] if name == "arbiter" else value), 80)]
        return shlex.join(words)

    @property
    def effective_method(self) -> AskMethod:
        return self.method or ("consortium" if self.arbiter else "explore")

    @property
    def unused(self) -> list[str]:
        """The flags that are set, but that the method doesn't use."""
        optional, used = _USES["consortium"], _USES[self.effective_method]
        return [_flag(name) for name in optional if name in self.given() and name not in used]

    def with_members_from(self, available: list[str]) -> "Team":
        """Fill the team from the available agents. If the method votes and there is only one, it is repeated."""
        times = {"deliberate": 2, "cascade": 3}.get(self.effective_method, 1) if len(available) == 1 else 1
        return self.but(members=available[:1] if self.effective_method == "solo" else available * times)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self.model_dump().items() if value not in (None, [])}

    def but(self, **changes: Any) -> "Team":
        """Return the team with the changes that aren't empty. A mistake raises UsageError, which names the flag."""
        changes = {name: value for name, value in changes.items() if value not in (None, [], ())}
        try:
            team = Team.model_validate(self.given() | changes)
        except ValidationError as error:
            problem = error.errors()[0]
            flag = f"{_flag(str(problem['loc'][0]))}: " if problem["loc"] else ""
            plain = f"{one_line(repr(problem['input']), 60)} won't do. {problem['msg'].replace('Input', 'It')}."
            raise UsageError(flag + str(problem.get("ctx", {}).get("error", plain))) from None
        for name in ("members", "arbiter"):
            if name in changes and not getattr(team, name):
                raise UsageError(f"{_flag(name)} is empty. Name an agent, such as claude or ollama/qwen3:8b.")
        if team.effective_method == "deliberate" and len(team.members) == 1:
            raise UsageError(f"One member can't deliberate. Add another, or write {team.members[0]}:3.")
        if team.effective_method == "cascade" and len(team.members) == 1:
            raise UsageError(f"A cascade starts with two members. Add some, or write {team.members[0]}:3.")
        if team.effective_method == "solo" and len(team.members) > 1:
            raise UsageError(f"The method solo takes one member, not {len(team.members)}. Name one with -m.")
        if "arbiter" in changes and team.effective_method == "deliberate":
            raise UsageError("In a deliberation the members vote, and there is no arbiter. Remove --arbiter.")
        if team.unused and not team.method:
            raise UsageError(f"{team.unused[0]} is for a method with rounds. Add --arbiter or --method.")
        return team


def _flag(name: str) -> str:
    return "--model" if name == "members" else f"--{name.replace('_', '-')}"


def spell(team: tuple[Member, ...]) -> list[str]:
    """Write the members as a user would. A model whose name ends like a count gets an explicit `:1`."""
    runs = [(member, len(list(seats))) for member, seats in groupby(team)]
    return [f"{each}:{n}" if n > 1 or re.search(r":\d+$", str(each)) else str(each) for each, n in runs]


def names() -> list[str]:
    return sorted(path.stem for path in _folder().glob("*.yaml") if re.fullmatch(_NAME, path.stem))


def load(name: str) -> Team:
    document = yamlfile.load(_saved(name))
    return document.validate(Team, document.data)


def resolve(written: str, config: Config) -> Team:
    """Read the value of `--team`: a saved team's name, or members separated by commas."""
    if written in config.agents or not re.fullmatch(_NAME, written):
        return Team().but(members=written)
    if written in names():
        return load(written)
    hint = did_you_mean(written, [*names(), *config.agents])
    raise UsageError(f"'{written}' is neither a saved team nor an agent. {hint}")


def save(name: str, team: Team, config: Config) -> None:
    if not re.fullmatch(_NAME, name):
        raise UsageError(f"'{one_line(name, 70)}' can't name a team. Use up to 64 letters, digits and - _ .")
    if name in config.agents:
        raise UsageError(f"'{name}' is the name of an agent. Give the team another.")
    if not team.members:
        raise UsageError("A team needs members. Give each with -m, as in -m claude -m codex:2.")
    for member in (*team.members, *team.arbiter):
        config.agent(member)
    text = yaml.safe_dump(team.given(), sort_keys=False)
    try:
        _folder().mkdir(0o700, parents=True, exist_ok=True)
        with writing.replacing(_folder() / f"{name}.yaml", 0o600) as file:
            file.write(text.encode())
    except OSError as error:
        raise UsageError(f"Can't save the team in {_folder()}: {error.strerror}. Check that folder.") from None


def remove(name: str) -> None:
    try:
        _saved(name).unlink()
    except OSError as error:
        raise UsageError(f"Can't remove the team from {_folder()}: {error.strerror}. Check that folder.") from None


def _folder() -> Path:
    return paths.data_folder() / "teams"


def _saved(name: str) -> Path:
    if name not in names():
        raise UsageError(f"There is no saved team '{one_line(name, 70)}'. {did_you_mean(name, names())}")
    return _folder() / f"{name}.yaml"
