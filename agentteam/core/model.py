"""The types that all packages share.

A run holds trials, and a trial goes through phases, some of them in rounds. A phase has a step for each member, and a
step has attempts. `Step` and `AttemptResult` are plain data whose paths are relative to the run's folder, so a step can
run on any machine.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

# Image formats, under Pillow's names. Every model reads the standard ones, so steps get them unconverted.
STANDARD = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
# The others are converted on the way in. No more are accepted, because Pillow would pass some to outside programs.
READABLE = STANDARD | {".gif": "GIF", ".bmp": "BMP", ".tif": "TIFF", ".tiff": "TIFF"}


def is_image(name: str) -> bool:
    """Whether a file's name promises a format that can be read."""
    return name.lower().endswith(tuple(READABLE))


Effort = Literal["low", "medium", "high", "xhigh", "max"]
Tool = Literal["image", "web"]
FieldType = str | list[str | dict[str, Any]]  # as written under `returns`
FailureKind = Literal[
    "startup",  # the program fell over before its first request
    "overload",  # rate limit or server error
    "dropped",  # the connection or the stream broke
    "auth",  # a key or login was refused, is missing or has expired
    "model",  # the vendor doesn't know the model
    "quota",  # no credit or allowance is left
    "refused",  # the vendor won't take this request, however often it is sent
    "timeout",
    "silence",
    "limit",  # it took more memory, processes or disk than the user allows
    "crash",  # any other bad end, unreadable events included
    "contract",  # the agent ended normally, but didn't hand back what it had to
    "stopped",  # by the user, from the screen
    "interrupted",  # the run ended while the attempt was in flight
]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Member(Frozen):
    """One seat in a team: a configured agent, and perhaps a model other than its usual one."""

    agent: str
    model: str | None = None

    def __str__(self) -> str:
        return f"{self.agent}/{self.model}" if self.model else self.agent


class Address(Frozen):
    """The position of a step in its run. Rounds and repetitions count from 1, and members from 0."""

    row: str
    arm: str  # empty in `prepare` and for a ranker, whose steps all arms share
    repetition: int = 1
    phase: str = ""
    round: int = 1
    member: int = 0
    subject: str = ""  # for a judge that serves `also_score`: the step it grades

    def key(self) -> dict[str, str | int]:
        """The fields that a step's id is a hash of. Changing them or their order makes every stored run pay again."""
        return {
            name: getattr(self, name) for name in ("row", "arm", "repetition", "phase", "round", "member", "subject")
        }


class Contract(Frozen):
    """What a step must hand back."""

    writes: tuple[str, ...] = ()
    returns: dict[str, FieldType] = {}
    labels: tuple[str, ...] = ()  # the candidates on a ballot
    longest: dict[str, int] = {}  # the most records that each of these lists may hold


class InputVersion(Frozen):
    """One state of an input."""

    name: str
    kind: str  # a key of `inputs.TYPES`
    entry: str  # what an agent sees it as: `question.txt`, `image.png`, `repo`
    folder: str | None = None  # the folder that holds `entry`; None for text that no step has edited
    text: str | None = None
    fingerprint: str = ""  # equal for equal content; for an image, equal pixels
    empty: bool = False  # whether the edit leaves no difference from the original input, or from a repository's base

    @property
    def path(self) -> str:
        """The path of its file or tree, relative to the run's folder."""
        assert self.folder is not None, "unedited text has no file"
        return f"{self.folder}/{self.entry}"


class WorkingCopy(Frozen):
    """The input that a step edits (`keep`) or merely works in."""

    version: InputVersion
    keep: bool
    must_change: bool = False
    earlier: tuple[str, ...] = ()  # fingerprints that it must not go back to
    restore: tuple[str, ...] = ()  # files of a repository to put back as they are in its base
    restore_from: InputVersion | None = None  # another repository, whose files are restored instead of the base's
    spoil: tuple[str, ...] = ()  # files of a repository to make unusable


class InboxFile(Frozen):
    """A file for the inbox: a copy of `source`, or else `text`."""

    path: str  # inside the inbox
    source: str | None = None
    text: str = ""


class Step(Frozen):
    """A prompt and files, for one agent or one shell command."""

    member: Member | None  # None for a `run` phase, whose prompt is the command
    prompt: str
    system: str = ""  # the persona, then the phase's `system`
    inputs: tuple[InputVersion, ...] = ()
    items: tuple[InboxFile, ...] = ()
    works_on: WorkingCopy | None = None
    contract: Contract = Contract()
    tools: tuple[Tool, ...] = ()
    effort: Effort | None = None
    timeout: float = 3600
    silence: float = 1200
    retry_feedback: str = ""  # what was wrong with the attempt before

    @property
    def versions(self) -> list[InputVersion]:
        """The versions of the inputs that the step reads, and of those that its working copy is made from."""
        copied = (self.works_on.restore_from, self.works_on.version) if self.works_on else ()
        return [*self.inputs, *filter(None, copied)]


UNCHANGED, EMPTY = "unchanged", "empty"  # the fields that a condition can test on any step that edits


class StepOutput(Frozen):
    """What later phases can know of a step that succeeded. Paths are relative to the run's folder."""

    id: str
    phase: str = ""
    round: int = 1
    seat: str = ""  # such as `codex#2`: the same member in every phase and round of a trial
    inbox: dict[str, str] = {}  # `phase/LABEL` -> step id
    files: dict[str, str] = {}
    fields: dict[str, Any] = {}
    version: InputVersion | None = None  # of the input it edits
    changed: bool | None = None  # whether `version` differs from the version before

    def field(self, name: str) -> Any:
        """The value of a field, as a condition sees it."""
        of_edit = {UNCHANGED: not self.changed, EMPTY: self.version.empty} if self.version else {}
        return (of_edit | self.fields).get(name)

    @property
    def member_name(self) -> str:
        """The member's name as it is written in a team, which is the seat without its number."""
        return self.seat.rpartition("#")[0]


class Tokens(Frozen):
    """`input` includes `cached`; `output` includes reasoning."""

    input: int = 0
    cached: int = 0
    output: int = 0

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(
            input=self.input + other.input,
            cached=self.cached + other.cached,
            output=self.output + other.output,
        )

    def __sub__(self, other: "Tokens") -> "Tokens":
        return self + Tokens(input=-other.input, cached=-other.cached, output=-other.output)


class Charge(Frozen):
    """What one request to a model cost."""

    model: str = ""
    tokens: Tokens = Tokens()
    cost_usd: float | None = 0.0  # None if the model's price is unknown
    estimated: bool = False  # the vendor gave no final count, as when a stream is cut


class Failure(Frozen):
    kind: FailureKind
    message: str  # the cause, and for `auth`, `model` and `quota` the fix too
    resets_at: float | None = None  # Unix time at which a quota or rate limit is said to lift


class AgentResult(Frozen):
    """An agent's own account of an attempt."""

    failure: Failure | None = None
    reply: str = ""  # its last words
    model: str | None = None  # the one asked for
    served_model: str | None = None  # set only if another model answered; an alias or a dated name isn't another
    tokens: Tokens | None = None
    cost_usd: float | None = None  # None is unknown, which is not 0
    searched: bool = False  # it used a web search or fetch
    unmetered: bool = False  # its requests didn't go through the gateway, so its own count is the only one


class AttemptResult(AgentResult):
    """One attempt at a step: the agent's report, and what was collected from its folder."""

    prompt: str = ""  # as sent, with the inbox listing and the contract
    files: dict[str, str] = {}
    fields: dict[str, Any] = {}
    version: InputVersion | None = None  # the edited input
    refused_hosts: tuple[str, ...] = ()
    exit_code: int | None = None  # of its last process, if that ended by itself
    continued: bool = False  # it carried on from an attempt that was interrupted
    seconds: float = 0


@dataclass(frozen=True)
class OwnPaths:
    """Asks a sandbox with overlays to show a step's home and its copy of a repository at the user's own paths."""

    home: str
    top: str  # the user's checkout
    entry: str  # the copy's name in the working directory
    in_work: bool  # whether the mounts inside the copy must also appear under that name
    inside: frozenset[str]  # the mounts inside the checkout that are shown; the copy hides any others
    layered: frozenset[str]  # the mounts that get a writable layer, which is thrown away
    on_disk: frozenset[str]  # those whose layer is in the step's folder, and not in memory


@dataclass(frozen=True)
class Access:
    """What a process needs beyond its folder, its home and the system's tools."""

    env: Mapping[str, str] = field(default_factory=dict)
    path: tuple[Path, ...] = ()  # put in front of PATH
    mounts: tuple[Path, ...] = ()  # shown read-only, at the same path
    hosts: tuple[str, ...] = ()  # `host` (ports 443 and 80), `host:port` or `*.domain`
    secrets: tuple[str, ...] = ()  # values to mask in whatever is stored
    later_path: tuple[Path, ...] = ()  # put at the end of PATH
    withheld: tuple[Path, ...] = ()  # left out of the mounts around them
    own_paths: OwnPaths | None = None

    def __or__(self, other: "Access") -> "Access":
        return Access(
            {**self.env, **other.env},
            self.path + other.path,
            self.mounts + other.mounts,
            self.hosts + other.hosts,
            self.secrets + other.secrets,
            self.later_path + other.later_path,
            self.withheld + other.withheld,
            other.own_paths or self.own_paths,
        )


@dataclass(frozen=True)
class Command:
    """A process to start. Adapters build it; only the launcher starts it."""

    argv: tuple[str, ...]
    stdin: bytes = b""
    home_files: Mapping[str, bytes] = field(default_factory=dict)  # relative to the private home
    access: Access = Access()
    tty: bool = False
    on_terminal: Callable[[int], None] | None = None  # with `tty`: takes over the terminal's other end, and closes it


@dataclass(frozen=True)
class StepDirs:
    """A step's writable folders."""

    work: Path
    home: Path
    start: Path | None = None  # where a `run` phase starts, if not in the working directory or its copy there

    @property
    def layers(self) -> Path:
        return self.home.with_name("layers")
