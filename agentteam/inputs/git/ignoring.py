"""Which of an agent's new files stay out of a patch. Git decides, without ever looking into the agent's folder."""

import os
import re
import select
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import translate
from pathlib import Path
from tempfile import TemporaryDirectory

from agentteam.core.errors import Rejected
from agentteam.inputs.files import limits, trees, writing
from agentteam.inputs.files.collection import fetch
from agentteam.inputs.git import commands

# What tests and tools leave behind, left out even where the project has no rule for it.
LITTER = (
    "__pycache__",
    "*.pyc",
    "*.egg-info",
    ".coverage",
    ".DS_Store",
    ".eslintcache",
    ".hypothesis",
    ".mypy_cache",
    ".nox",
    ".nyc_output",
    ".pytest_cache",
    ".ruff_cache",
    ".tox",
    ".venv",
    "node_modules",
    writing.DRAFTS,
)
_POLL_SECONDS = 0.1
_IS_LITTER = re.compile("|".join(map(translate, LITTER)))


def is_litter(path: str) -> bool:
    return any(map(_IS_LITTER.match, path.split("/")))


def exactly(path: str) -> str:
    """A rule for this one path."""
    return "/" + re.sub(r"[\\*?\[ ]", r"\\\g<0>", path).replace("\n", "?")


@contextmanager
def ignored(edited: Path, repository: Path, tracked: set[str]) -> Iterator[trees.Skip]:
    """A filter for a walk of `edited`. Git is shown a mirror of it, with only folders and `.gitignore` files."""
    with TemporaryDirectory() as scratch:
        mirror = Path(scratch)
        command = ("check-ignore", "--no-index", "--stdin", "-z", "--verbose", "--non-matching")
        process = commands.in_own(repository, mirror).start(*command, output=subprocess.PIPE, errors=subprocess.DEVNULL)
        oracle = _Oracle(process)

        def enter(folder: str) -> None:
            rules = os.path.join(folder, ".gitignore")
            with suppress(Rejected):
                (mirror / rules).write_bytes(fetch(edited, rules, limits.TEXT_BYTES))

        def skip(path: str, is_folder: bool) -> bool:
            if trees.is_clutter(path) or (path not in tracked and _IS_LITTER.match(os.path.basename(path))):
                return True
            if is_folder:
                trees.check_depth(path)
                (mirror / path).mkdir()
            is_venv = is_folder and os.path.lexists(edited / path / "pyvenv.cfg")
            if path not in tracked and (is_venv or oracle.ignores(path)):
                return True
            if is_folder:
                enter(path)
            return False

        with suppress(BrokenPipeError), process:
            try:
                enter("")
                yield skip
            finally:
                process.kill()


class _Oracle:
    """Asks a running `git check-ignore`, against a clock: some patterns take it for ever."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin is not None and process.stdout is not None
        self._questions, self._answers = process.stdin.fileno(), process.stdout.fileno()
        self._seconds = limits.IGNORE_SECONDS

    def ignores(self, path: str) -> bool:
        with suppress(BrokenPipeError):
            os.write(self._questions, b"./%b\0" % os.fsencode(path))
        answers = select.poll()
        answers.register(self._answers, select.POLLIN)
        answer = b""
        while answer.count(b"\0") < 4:
            started = time.monotonic()
            more = os.read(self._answers, 65536) if answers.poll(_POLL_SECONDS * 1000) else None
            self._seconds -= min(time.monotonic() - started, _POLL_SECONDS)  # any more, and this process was stopped
            if more == b"" or self._seconds <= 0:
                raise Rejected("git can't work through the rules in `.gitignore`. Make them simpler.")
            answer += more or b""
        rule = answer.split(b"\0")[2]
        return bool(rule) and not rule.startswith(b"!")
