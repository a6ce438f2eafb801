"""A step's files: filling its working directory, recording its output, and collecting its results."""

import asyncio
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from agentteam import inputs
from agentteam.agents import contract
from agentteam.core.errors import Rejected
from agentteam.core.model import AttemptResult, Failure, InputVersion, Step, StepDirs
from agentteam.inputs.files import trees

INBOX = "inbox"
REPLY_FILE = "reply.md"
_WORK, _REPLY = "uncollected", "uncollected-reply.md"  # what `keep` leaves in an attempt's folder
HEAD_BYTES = 20_000_000  # of a transcript
TAIL_BYTES = 200_000
FLUSH_SECONDS = 0.25


def stage(step: Step, root: Path, dirs: StepDirs) -> None:
    """Make the step's folders and fill them."""
    inbox = dirs.work / INBOX
    inbox.mkdir(parents=True)
    dirs.home.mkdir(mode=0o700)
    for version in step.inputs:
        inputs.stage(version, root, inbox / version.entry, inbox)
    for item in step.items:
        if item.source and (root / item.source).is_dir():  # an edited folder
            trees.copy(root / item.source, inbox / item.path)
        else:
            inputs.place(root / item.source if item.source else item.text, inbox / item.path)
    if copy := step.works_on:
        inputs.stage(copy, root, dirs.work / copy.version.entry, inbox)
    inputs.settle(inbox)


def listing(step: Step) -> list[str]:
    """The paths in the step's inbox, for its prompt."""
    entries = map(inputs.listed_name, step.inputs)
    patches = [name for each in step.versions if inputs.type_of(each).is_repository for name in inputs.delivered(each)]
    return [f"{INBOX}/{path}" for path in dict.fromkeys([*entries, *patches, *(item.path for item in step.items)])]


def collect(
    step: Step, work: Path, root: Path, folder: str, secrets: Sequence[str], reply: str
) -> tuple[dict[str, str], dict[str, Any], InputVersion | None]:
    """Collect the promised files, fields and edit. Rejected lists every problem, so that one retry can fix all."""
    files = {name: f"{folder}/files/{name}" for name in step.contract.writes}
    returned: dict[str, Any] = {}
    version = None
    problems = []
    for name, path in files.items():
        try:
            inputs.collect(work, name, root / path, secrets)
        except Rejected as error:
            problems.append(str(error))
    try:
        is_required = any(kind != contract.OPTIONAL_TEXT for kind in step.contract.returns.values())
        if is_required or (step.contract.returns and os.path.lexists(work / contract.RESULT_FILE)):
            returned = contract.parse(inputs.read(work, contract.RESULT_FILE, secrets), step.contract)
    except Rejected as error:
        problems.append(str(error))
    try:
        if step.works_on and step.works_on.keep:
            version = inputs.keep(step.works_on, work, root, f"{folder}/version", secrets)
    except Rejected as error:
        problems.append(str(error))
    if problems:
        raise Rejected(" ".join(problems))
    if step.member and not (files or returned or version):
        files = _keep_reply(reply, root, folder)
    return files, returned, version


def _keep_reply(reply: str, root: Path, folder: str) -> dict[str, str]:
    """Store the agent's last message as its result, for a step that asked for no file or field."""
    if not reply.strip():
        raise Rejected("The agent said nothing.")
    inputs.place(reply, root / folder / "files" / REPLY_FILE)
    return {REPLY_FILE: f"{folder}/files/{REPLY_FILE}"}


class Transcript:
    """A process's output on disk, with secrets masked. Of long output, it keeps the start and the end.

    The file can be read while it grows. It isn't held open, because hundreds of steps may be running.
    """

    def __init__(self, path: Path, secrets: Sequence[str], head: int = HEAD_BYTES) -> None:
        self._path, self._room = path, head
        # Output comes line by line, so a secret of several lines, such as a private key, is masked in the same way.
        self._secrets = [line for secret in secrets for line in secret.splitlines()]
        self._pending, self._tail = bytearray(), bytearray()
        self._past_head = 0
        self.has_gaps = False
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        kept = min(self._past_head, TAIL_BYTES)
        if left_out := self._past_head - kept:
            self._pending += f"\n[agentteam: the transcript is capped; {left_out:,} bytes are left out here]\n".encode()
        self._pending += self._tail[len(self._tail) - kept :]
        self._flush()

    def write(self, line: bytes) -> None:
        line = inputs.mask(line, self._secrets)
        self._tail += line[-TAIL_BYTES:]
        if len(self._tail) > 2 * TAIL_BYTES:
            del self._tail[:-TAIL_BYTES]
        fits = line[: self._room]
        self._room -= len(fits)
        self._past_head += len(line) - len(fits)
        self._pending += fits
        if len(self._pending) > TAIL_BYTES:
            self._flush()
        elif fits and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(FLUSH_SECONDS, self._flush_for_watchers)

    def tail(self, size: int = 8000) -> str:
        return self._tail[-size:].decode(errors="replace")

    def _flush_for_watchers(self) -> None:
        self._timer = None
        self._flush()

    def _flush(self) -> None:
        try:
            if self._pending:
                with self._path.open("ab") as file:
                    file.write(self._pending)
        except OSError:  # a full disk is no reason to end an agent that is being paid for
            self.has_gaps = True
        self._pending.clear()


def keep(work: Path, folder: Path, reply: str, secrets: Sequence[str]) -> None:
    """Keep finished work that a full disk prevented from being stored, so that `resume` can collect it.

    Moving it takes no space. Masking it would, so work that holds a secret is not kept.
    """
    with contextlib.suppress(OSError, Rejected):
        files = trees.walk(work, lambda *_: False, trusted=True)
        if all(inputs.mask(file.data, secrets) == file.data for file in files):
            work.rename(folder / _WORK)
            inputs.place(reply, folder / _REPLY)


def exists(folder: Path) -> bool:
    """Whether `keep` has left work in this attempt's folder."""
    return (folder / _WORK).is_dir()


def collect_uncollected(step: Step, root: Path, stored: str) -> AttemptResult:
    """Collect work that was kept because of a full disk. If the disk is still full, raise and keep the work."""
    folder = root / stored
    reply = (folder / _REPLY).read_text("utf-8", "replace") if (folder / _REPLY).exists() else ""
    for name in ("files", "version"):
        inputs.remove(folder / name)
    try:
        files, fields, version = collect(step, folder / _WORK, root, stored, (), reply)
    except Rejected as error:
        result = AttemptResult(failure=Failure(kind="contract", message=str(error)), reply=reply, cost_usd=0)
    else:
        result = AttemptResult(files=files, fields=fields, version=version, reply=reply, cost_usd=0)
    for name in (_WORK, _REPLY):
        inputs.remove(folder / name)
    return result
