"""Where things are: agentteam's folders, whether a path is inside another, and whether a host is this machine."""

import ipaddress
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import platformdirs


def expand(written: str | Path) -> Path:
    """Expand `~`. Unlike `Path.expanduser`, this treats `~draft.txt` as the name of a file."""
    return Path(os.path.expanduser(written))


def within(path: str | Path, *folders: str | Path) -> bool:
    """Whether `path` is one of the folders or lies inside one. Only the spelling counts, so no link is followed."""
    return "." in folders or f"{path}/".startswith(tuple(f"{folder}".rstrip("/") + "/" for folder in folders))


def is_loopback(host: str | None) -> bool:
    """True for `localhost`, 127.0.0.0/8 and ::1. No name is looked up."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def numbered(wanted: Path) -> Iterator[Path]:
    """Names to try until one is free: `a.png`, `a-2.png`, `a-3.png`."""
    yield wanted
    yield from (wanted.with_stem(f"{wanted.stem}-{n}") for n in itertools.count(2))


def data_folder() -> Path:
    """The folder for the database, the runs and the CLIs that `agentteam setup` installs."""
    chosen = os.environ.get("AGENTTEAM_HOME")
    return Path(os.path.realpath(expand(chosen))) if chosen else platformdirs.user_data_path("agentteam")


def config_file() -> Path:
    chosen = os.environ.get("AGENTTEAM_CONFIG")
    if chosen:
        return expand(chosen).absolute()
    return platformdirs.user_config_path("agentteam") / "config.yaml"


def shipped(folder: str) -> Path:
    """Find `personas`, `workflows` or `sandbox`, which are inside the wheel or beside the package in a checkout."""
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "shipped" / folder
    return in_wheel if in_wheel.is_dir() else package.parent / folder
