"""Running git: with the user's settings in their checkout, and with nobody's in our own repositories."""

import os
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO

from agentteam.core import full_disk
from agentteam.core.errors import Rejected
from agentteam.core.text import one_line

# Our own repository, which is stored beside each version of a `git` input, and its two commits.
OWN_FOLDER = ".repository"  # an input's name can't start with a dot
BASE, FOUND = "refs/heads/main", "refs/found"
# Set inside a hook, where they would point every call at one repository.
_INHERITED = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")


@dataclass(frozen=True)
class Git:
    cwd: Path
    env: Mapping[str, str]
    options: tuple[str, ...] = ()

    def __call__(self, *args: str, feed: Iterable[bytes] = ()) -> bytes:
        """Output goes to files, so that `feed` can be of any length and still be streamed."""
        with TemporaryFile() as output, TemporaryFile() as errors:
            with self.start(*args, output=output, errors=errors) as process:
                assert process.stdin is not None
                with suppress(BrokenPipeError):
                    for chunk in feed:
                        process.stdin.write(chunk)
                with suppress(BrokenPipeError):
                    process.stdin.close()
            stream = errors if process.returncode else output
            stream.seek(0)
            if not process.returncode:
                return stream.read()
            full_disk.check_errors(said := stream.read().decode(errors="replace"))
            if full_disk.is_full(Path(gettempdir())):  # git had no room to say so
                raise full_disk.error()
            raise Rejected(f"git {args[0]} says: {one_line(said, 500)}")

    def start(self, *args: str, output: IO[bytes] | int, errors: IO[bytes] | int) -> "subprocess.Popen[bytes]":
        argv = ["git", *self.options, *args]
        try:
            return subprocess.Popen(
                argv, cwd=self.cwd, env=self.env, stdin=subprocess.PIPE, stdout=output, stderr=errors
            )
        except FileNotFoundError:
            raise Rejected("git is not on PATH. Install it.") from None

    def contents(self, object_ids: Iterable[str]) -> Iterator[bytes]:
        """One at a time, so that a whole tree never sits in memory."""
        with self.start("cat-file", "--batch", output=subprocess.PIPE, errors=subprocess.DEVNULL) as process:
            assert process.stdin is not None and process.stdout is not None
            for object_id in object_ids:
                process.stdin.write(f"{object_id}\n".encode())
                process.stdin.flush()
                size = process.stdout.readline().strip().rpartition(b" ")[2]
                data = process.stdout.read(int(size) + 1) if size.isdigit() else b""
                if not data or len(data) <= int(size):
                    raise Rejected(f"git can't read the object {object_id}. Run `git fsck`.")
                yield data[:-1]

    def with_env(self, **variables: str) -> "Git":
        return replace(self, env={**self.env, **variables})

    def line(self, *args: str) -> str:
        return os.fsdecode(self(*args).removesuffix(b"\n"))

    def maybe(self, *args: str) -> str | None:
        try:
            return self.line(*args)
        except Rejected:
            return None

    def fields(self, command: str, *args: str) -> list[str]:
        return os.fsdecode(self(command, "-z", *args)).split("\0")[:-1]


def in_checkout(folder: Path, *, filters: bool = False) -> Git:
    """Nothing that could write by the way runs: no file monitor, no fetch, no index refresh, by default no filter."""
    env = {name: value for name, value in os.environ.items() if name not in _INHERITED}
    env |= {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "LC_ALL": "C"}
    settings = ["core.fsmonitor=", "core.safecrlf=false"]
    if not filters:
        keys = Git(folder, env).maybe("config", "--name-only", "--get-regexp", r"^filter\.") or ""
        settings += [f"{key}=" for key in keys.splitlines()]
    return Git(folder, env, _options(settings))


def in_own(repository: Path, work_tree: Path | None = None) -> Git:
    """No setting of the user's or the system's applies, so no file's attributes can name a program to run."""
    env = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_NOSYSTEM": "1", "LC_ALL": "C"}
    env |= {"GIT_DIR": str(repository.absolute()), "GIT_WORK_TREE": "."}
    settings = ["core.protectHFS=true", "core.quotePath=false", "fastimport.unpackLimit=0", "pack.compression=0"]
    return Git(work_tree or repository, env, _options(settings))


def _options(settings: Iterable[str]) -> tuple[str, ...]:
    return tuple(word for setting in settings for word in ("-c", setting))


def quote(path: str) -> bytes:
    """A path as git reads it on a line of input."""
    return b'"%b"' % re.sub(rb'[\0-\x1f"\\]', lambda match: b"\\%03o" % match[0][0], os.fsencode(path))
