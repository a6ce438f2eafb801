"""Run a shell script in a real sandbox, through the launcher."""

import asyncio
import atexit
import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from agentteam.core.errors import UsageError
from agentteam.core.model import Access, Command, StepDirs
from agentteam.execution import view
from agentteam.execution.launcher import Exit, launch
from agentteam.execution.selftest import choose
from tests.support.tools import IN_CI, LINUX

CONFINING = ["bubblewrap", "landlock"] if LINUX else ["seatbelt"]
ALL = [*CONFINING, "none"]
REFUSED = {"bubblewrap-0.8": "--overlay-src", "bubblewrap-unnested": "--dev-bind"}
SETSID = "setsid" if LINUX else "perl -MPOSIX -e 'setsid; exec @ARGV' --"


@functools.cache
def sandbox(name):
    """`landlock-1` is Landlock held to its first version. The variants of bubblewrap each refuse one option."""
    if not LINUX and name not in ALL:
        pytest.skip(f"{name} needs Linux")
    if name == "landlock-1":
        return replace(sandbox("landlock"), abi=1)
    if name in REFUSED:
        real, program = sandbox("bubblewrap"), Path(tempfile.mkdtemp(), "bwrap")
        atexit.register(shutil.rmtree, program.parent)
        program.write_text(f'#!/bin/sh\ncase "$*" in *{REFUSED[name]}*) exit 1; esac\nexec {real.program} "$@"\n')
        for path in (program, program.parent):
            path.chmod(0o755)
        return replace(real, program=str(program))
    try:
        return choose(name)
    except UsageError as error:
        if IN_CI or "in its check" in str(error):
            raise
        pytest.skip(str(error))


@dataclass
class Ran:
    exit: Exit
    stdout: str
    stderr: str
    dirs: StepDirs


def new_dirs():
    runs = Path(os.environ["AGENTTEAM_HOME"], "runs")
    runs.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=runs))
    (folder / "work").mkdir()
    (folder / "home").mkdir()
    return StepDirs(folder / "work", folder / "home")


async def start(name, script, *, dirs=None, profile="default", stdin=b"", tty=False, access=None, **options):
    """A line that starts with FINAL is the final event."""
    output, dirs = {"stdout": [], "stderr": []}, dirs or new_dirs()

    def keep(stream, line):
        output[stream].append(line)
        return line.startswith(b"FINAL")

    command = Command(("sh", "-c", script), stdin, options.pop("home_files", {}), access or Access(), tty)
    options = {"timeout": 60, "silence": 60, "environ": {}, "on_output": keep} | options
    ended = await launch(sandbox(name), view.load(profile), dirs, command, **options)
    return Ran(ended, *(b"".join(lines).decode() for lines in output.values()), dirs)


def run(name, script, **options):
    return asyncio.run(start(name, script, **options))


def marked(marker):
    """The live processes whose command line holds a test's own marker."""
    if not LINUX:
        table = subprocess.check_output(["/bin/ps", "-xww", "-o", "pid=,command="], text=True, errors="replace")
        return [int(line.split()[0]) for line in table.splitlines() if marker in line]
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if marker.encode() in (entry / "cmdline").read_bytes():
                found.append(int(entry.name))
    return found


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (found := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return found
