"""`.agentteam.yaml`: a repository's defaults, which may come from a stranger."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from agentteam.core import paths, yamlfile
from agentteam.core.errors import UsageError
from agentteam.core.model import Frozen
from agentteam.core.text import decode, one_line
from agentteam.inputs.files.selection import Selection
from agentteam.inputs.git import snapshots

FILE = ".agentteam.yaml"
Severity = Literal["critical", "high", "medium", "low"]
Confirm = Callable[[str], bool]  # puts a question to a person at a terminal


def _one_pattern(written: str) -> str:
    if not written.strip() or not written.isprintable():
        raise ValueError(f"'{one_line(written, 60)}' is no pattern. Write one line, as in .gitignore.")
    return written


def _as_list(written: Any) -> Any:
    return [written] if isinstance(written, str) else written or []


def _as_text(written: Any) -> Any:
    """Accept `check: true` as the command `true`, and a list of agents as a team."""
    if isinstance(written, list) and all(isinstance(each, str) for each in written):
        return ",".join(written)
    return str(written).lower() if isinstance(written, bool) else written


_Patterns = Annotated[tuple[Annotated[str, AfterValidator(_one_pattern)], ...], BeforeValidator(_as_list)]
_Team = Annotated[str | None, BeforeValidator(_as_text)]
_Section = BeforeValidator(lambda written: {} if written is None else written)


class BuildDefaults(Frozen):
    check: Annotated[str | None, BeforeValidator(lambda it: _as_text(it) if isinstance(it, bool) else it)] = None
    install: str | None = None
    plan: _Team = None
    execute: _Team = None
    in_turn: bool | None = None
    verify: _Team = None
    rounds: int | None = Field(None, ge=1, le=1000)


class ReviewDefaults(Frozen):
    focus: str | None = None
    fail_on: Annotated[Severity | None, BeforeValidator(lambda it: it.lower() if isinstance(it, str) else it)] = None
    team: _Team = None
    verify: _Team = None


class RepositorySettings(Frozen):
    include: _Patterns = ()
    exclude: _Patterns = ()
    build: Annotated[BuildDefaults, _Section] = BuildDefaults()
    review: Annotated[ReviewDefaults, _Section] = ReviewDefaults()


def load(top: Path) -> RepositorySettings:
    """Read the file in the working tree. If there is none, nothing is set."""
    path = top / FILE
    if path.is_symlink():
        raise UsageError(f"{path} is a link, which could lead to any of your files. Put the file itself there.")
    return _validated(yamlfile.load(path)) if path.is_file() else RepositorySettings()


def parse(data: bytes, shown_as: str) -> RepositorySettings:
    try:
        return _validated(yamlfile.parse(decode(data[: yamlfile.MAX_BYTES]), Path(shown_as)))
    except UnicodeDecodeError:
        raise UsageError(f"{shown_as} is not a text file. Save it as UTF-8.") from None


def _validated(document: yamlfile.Document) -> RepositorySettings:
    return document.validate(RepositorySettings, {} if document.data is None else document.data)


def with_patterns(
    selection: Selection, settings: RepositorySettings, confirm: Confirm | None
) -> tuple[Selection, list[str]]:
    """Fill in the patterns that no flag gave. Also gives lines for the plan.

    `selection.folder` is the top of the repository. Without `confirm`, only a list confirmed earlier is included.
    """
    remarks = []
    if settings.exclude and not selection.exclude:
        selection = replace(selection, exclude=settings.exclude)
        remarks.append(sets("exclude", ", ".join(settings.exclude)))
    if settings.include and not selection.include:
        wanted = replace(selection, include=settings.include)
        if _is_confirmed("includes", [str(wanted.folder), wanted.include], confirm, lambda: _question(wanted)):
            selection = wanted
            remarks.append(sets("include", ", ".join(settings.include)))
        else:
            remarks.append(
                f"{FILE} would include {snapshots.listed(settings.include)}, which is NOT done: "
                "confirm the list once at a terminal, without --yes, or give --include."
            )
    return selection, remarks


def sets(key: str, value: object) -> str:
    """A line for the plan. It is never cut short, or a command could hide its end."""
    return f"{FILE} sets {key}: {one_line(str(value), yamlfile.MAX_BYTES)}"


def with_confirmed_install(
    top: Path, settings: RepositorySettings, confirm: Confirm | None
) -> tuple[BuildDefaults, list[str]]:
    """The defaults for `build`, without any install command that is unconfirmed. Also returns lines for the plan."""
    command = settings.build.install
    question = (
        f"{sets('install', command)}\nEvery step would run it, and could reach your package registries. Allow it?"
    )
    if not command or _is_confirmed("installs", [str(top), command], confirm, lambda: question):
        return settings.build, []
    remark = f"{sets('install', command)}, which is NOT run: confirm it once at a terminal, or give --install."
    return settings.build.model_copy(update={"install": None}), [remark]


def remembered(top: Path, flags: Sequence[str], confirm: Confirm | None) -> tuple[list[str], Path]:
    """The flags that are remembered for this repository, and their file. The user is asked whether to add `flags`."""
    file = _record("remembered", str(top))
    lines = file.read_text("utf-8", "replace").splitlines() if file.exists() else []
    kept = [line for line in lines if line.startswith("--")]
    new = [flag for flag in flags if flag not in kept and flag.isprintable()]
    if new and confirm and confirm(f"Remember {' '.join(new)} for this repository?"):
        _write(file, "\n".join([f"# {one_line(str(top), 4096)}", *kept, *new]))
    return kept, file


def _is_confirmed(kind: str, key: object, confirm: Confirm | None, question: Callable[[], str]) -> bool:
    record = _record(f"confirmed-{kind}", key)
    if not os.path.exists(record) and confirm and confirm(question()):
        _write(record, json.dumps(key))
    return os.path.exists(record)


def _record(folder: str, key: object) -> Path:
    return paths.data_folder() / folder / hashlib.sha256(json.dumps(key).encode()).hexdigest()


def _write(record: Path, text: str) -> None:
    try:
        record.parent.mkdir(0o700, parents=True, exist_ok=True)
        record.write_text(f"{text}\n", "utf-8")
    except OSError as error:
        raise UsageError(f"Can't write to {record.parent}: {error.strerror}. Check that folder.") from None


def _question(selection: Selection) -> str:
    patterns, files = selection.include, snapshots.take(selection).included
    lines = [f"{FILE} asks to send files that git ignores to the agents' vendors:"]
    lines += [f"    {pattern}" for pattern in patterns]
    lines.append(f"Today that is: {snapshots.listed(files, 20) or 'no file'}")
    return "\n".join([*lines, "Allow this list for this repository?"])
