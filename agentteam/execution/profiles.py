"""Profiles: what every step may reach. Each one adds to the shipped default."""

import glob
import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator

from agentteam.core import paths, yamlfile
from agentteam.core.errors import UsageError, did_you_mean
from agentteam.core.model import Frozen
from agentteam.execution import view


def _absolute(value: str) -> str:
    path = os.path.expanduser(value)
    if not os.path.isabs(path):
        raise ValueError(f"'{value}' must be an absolute path, or start with ~/.")
    return path


Paths = tuple[Annotated[str, AfterValidator(_absolute)], ...]


class Profile(Frozen):
    network: Literal["closed", "open"] = "closed"
    path: Paths = ()  # the PATH variable
    read: Paths = ()


def load(name: str, *, own: bool = True) -> Profile:
    """The user's profile of that name, from `sandbox/` beside the configuration, else the shipped one."""
    shipped = paths.shipped("sandbox")
    folders = (shipped, paths.config_file().parent / "sandbox") if own else (shipped,)
    known = {file.stem: file for folder in folders for file in sorted(folder.glob("*.yaml"))}
    if name not in known:
        raise UsageError(f"There is no sandbox profile '{name}'. {did_you_mean(name, known)}")
    layers = [_read(file) for file in dict.fromkeys([shipped / "default.yaml", known[name]])]
    read = [match for layer in layers for pattern in layer.read for match in sorted(glob.glob(pattern))]
    path = [folder for layer in reversed(layers) for folder in layer.path if os.path.isdir(folder)]
    try:
        view.build((), (Path(each) for each in read if os.path.exists(each)))
    except UsageError as error:
        raise UsageError(f"{known[name]}: {error}") from None
    return Profile(network=layers[-1].network, path=tuple(path), read=tuple(filter(os.path.exists, read)))


def _read(file: Path) -> Profile:
    document = yamlfile.load(file)
    return document.validate(Profile, document.data or {})
