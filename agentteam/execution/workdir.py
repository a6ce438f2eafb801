"""A step's working directory: what is put there before, and what is taken from it afterwards."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agentteam import inputs
from agentteam.agents.contract import fields
from agentteam.core.errors import Rejected
from agentteam.core.model import Access, InputVersion, Step, StepDirs
from agentteam.inputs.files import trees

INBOX = "inbox"
REPLY_FILE = "reply.md"


def stage(step: Step, root: Path, dirs: StepDirs, sandbox_dirs: StepDirs) -> Access:
    """Make the step's folders and fill them. Gives what its inputs need from the sandbox."""
    inbox = dirs.work / INBOX
    inbox.mkdir(parents=True)
    dirs.home.mkdir(mode=0o700)
    access = Access()
    for version in step.inputs:
        access |= inputs.stage(version, root, inbox / version.entry, inbox, sandbox_dirs.work / INBOX / version.entry)
    for item in step.items:
        if item.source and (root / item.source).is_dir():  # an edited folder
            trees.copy(root / item.source, inbox / item.path)
        else:
            inputs.place(root / item.source if item.source else item.text, inbox / item.path)
    if copy := step.works_on:
        target, seen_as = dirs.work / copy.version.entry, sandbox_dirs.work / copy.version.entry
        access |= inputs.stage(copy.version, root, target, inbox, seen_as, copy.restore, copy.spoil)
    inputs.settle(inbox)
    return access


def listing(step: Step) -> list[str]:
    entries = [version.entry + ("/" if version.is_tree else "") for version in step.inputs]
    patches = [name for version in step.versions if version.kind == "git" for name in inputs.delivered(version)]
    return [f"{INBOX}/{path}" for path in dict.fromkeys([*entries, *patches, *(item.path for item in step.items)])]


def collect(
    step: Step, work: Path, root: Path, folder: str, secrets: Sequence[str], reply: str
) -> tuple[dict[str, str], dict[str, Any], InputVersion | None]:
    """The promised files, fields and edit. Raises Rejected with all that is wrong, so that one retry can mend it."""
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
        is_required = any(kind != fields.OPTIONAL_TEXT for kind in step.contract.returns.values())
        if is_required or (step.contract.returns and os.path.lexists(work / fields.RESULT_FILE)):
            returned = fields.parse(inputs.read(work, fields.RESULT_FILE, secrets), step.contract)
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
    """An agent that was asked for nothing in particular hands back its last words."""
    if not reply.strip():
        raise Rejected("The agent said nothing.")
    inputs.place(reply, root / folder / "files" / REPLY_FILE)
    return {REPLY_FILE: f"{folder}/files/{REPLY_FILE}"}
