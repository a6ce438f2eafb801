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
from agentteam.inputs.git import snapshots
from agentteam.inputs.git.selection import Selection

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
        if _is_confirmed(replace(selection, include=settings.include), confirm):
            selection = replace(selection, include=settings.include)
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


def _is_confirmed(selection: Selection, confirm: Confirm | None) -> bool:
    key = json.dumps([str(selection.folder), selection.include])
    record = paths.data_folder() / "confirmed-includes" / hashlib.sha256(key.encode()).hexdigest()
    if os.path.exists(record):
        return True
    if confirm is None or not confirm(_question(selection.include, snapshots.take(selection).included)):
        return False
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(key + "\n")
    except OSError as error:
        raise UsageError(f"Can't write to {record.parent}: {error.strerror}. Check that folder.") from None
    return True


def _question(patterns: Sequence[str], files: Sequence[str]) -> str:
    lines = [f"{FILE} asks to send files that git ignores to the agents' vendors:"]
    lines += [f"    {pattern}" for pattern in patterns]
    lines.append(f"Today that is: {snapshots.listed(files, 20) or 'no file'}")
    return "\n".join([*lines, "Allow this list for this repository?"])
