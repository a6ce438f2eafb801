"""Finding workflows, personas and the files that a workflow names."""

import os
import re
from pathlib import Path

from agentteam.core import paths
from agentteam.core.errors import UsageError, did_you_mean
from agentteam.core.text import read_text

PLAIN = "plain"  # the persona that adds nothing to a prompt
MAX_PERSONA_BYTES = 200_000


def built_in_workflows() -> dict[str, Path]:
    return {path.stem: path for path in sorted(paths.shipped("workflows").glob("*.yaml"))}


def workflow(name: str, beside: Path | None = None) -> Path:
    """Find a workflow by its path, or else among the built-in ones. A path starts from `beside`, if that is given."""
    for written in (name, f"{name}.yaml"):
        path = beside / written if beside else paths.expand(written)
        if os.path.isfile(path):
            return own_file(beside, written) if beside else path
    built_in = built_in_workflows()
    if found := built_in.get(name.removesuffix(".yaml")):
        return found
    raise UsageError(f"'{name}' is neither a file nor a built-in workflow. {did_you_mean(Path(name).stem, built_in)}")


def own_file(folder: Path, name: str) -> Path:
    """Find a file that a workflow names.

    It must be in the workflow's folder, so that a downloaded workflow can't send the user's other files to a model.
    """
    if "\0" in name:
        raise UsageError(f"'{name}' can't be a file's name. Remove its control characters.")
    path = Path(os.path.realpath(folder / name))  # `resolve` would raise an error at a loop of links
    if not path.is_relative_to(folder.resolve()):
        raise UsageError(f"'{name}' lies outside {folder.resolve()}. Move it into that folder.")
    if not os.path.exists(path):
        raise UsageError(f"'{name}' doesn't exist in {folder.resolve()}. Check its name.")
    return path


def persona_file(name: str, beside: Path) -> Path:
    folders = [beside / "personas", beside, paths.config_file().parent / "personas", paths.shipped("personas")]
    for folder in folders if re.fullmatch(r"\w[\w.-]*", name) else ():
        if os.path.isfile(path := folder / f"{name}.md"):
            return own_file(beside, str(path.relative_to(beside))) if folder in folders[:2] else path
    known = [PLAIN, *(path.stem for folder in folders if folder != beside for path in folder.glob("*.md"))]
    raise UsageError(
        f"there is no persona '{name}'. {did_you_mean(name, known)} "
        f"Your own goes in personas/{name}.md beside the workflow."
    )


def persona(name: str, beside: Path) -> str:
    return "" if name == PLAIN else read_text(persona_file(name, beside), MAX_PERSONA_BYTES).strip()
