"""An agent's finished work that a full disk kept from being stored. It is paid for, so `resume` collects it."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from agentteam import inputs
from agentteam.core.errors import Rejected
from agentteam.core.model import AttemptResult, Failure, Step
from agentteam.execution import workdir
from agentteam.inputs.files import trees

_WORK, _REPLY = "uncollected", "uncollected-reply.md"


def keep(work: Path, folder: Path, reply: str, secrets: Sequence[str]) -> None:
    """Moving takes no space. Masking would, so work that holds a secret is not kept."""
    with contextlib.suppress(OSError, Rejected):
        files = trees.walk(work, lambda *_: False, trusted=True)
        if all(inputs.mask(file.data, secrets) == file.data for file in files):
            work.rename(folder / _WORK)
            inputs.place(reply, folder / _REPLY)


def exists(folder: Path) -> bool:
    return (folder / _WORK).is_dir()


def collect(step: Step, root: Path, stored: str) -> AttemptResult:
    """If the disk is still full, this raises, and the work stays."""
    folder = root / stored
    reply = (folder / _REPLY).read_text("utf-8", "replace") if (folder / _REPLY).exists() else ""
    for name in ("files", "version"):
        inputs.remove(folder / name)
    try:
        files, fields, version = workdir.collect(step, folder / _WORK, root, stored, (), reply)
    except Rejected as error:
        result = AttemptResult(failure=Failure(kind="contract", message=str(error)), reply=reply, cost_usd=0)
    else:
        result = AttemptResult(files=files, fields=fields, version=version, reply=reply, cost_usd=0)
    for name in (_WORK, _REPLY):
        inputs.remove(folder / name)
    return result
