"""Keeping the work and the conversation of an interrupted attempt, so that the next attempt can carry on.

The step's home is never kept, because it may hold a login, or links that the agent made. The conversation's plain files
are copied out of it, and become the next attempt's home.
"""

import contextlib
import fcntl
import json
import os
import stat
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from agentteam import inputs
from agentteam.agents.base import Conversation
from agentteam.core.errors import Rejected
from agentteam.core.model import FailureKind, Frozen
from agentteam.inputs.files import trees

# After these failures the work so far is still good. After any other, the next attempt starts over.
KINDS: tuple[FailureKind, ...] = ("interrupted", "quota", "auth", "model", "startup", "overload", "dropped")
ARCHIVE = "unfinished.tar"  # the unfinished work of a cluster's worker, packed for the next worker
_STATE, _LOCK, _CONVERSATION = "unfinished.json", "lock", "conversation"
# This script waits for its input to close, which happens however agentteam ends, and then for the sandbox to end. It
# runs `keep` on the folder, and deletes the folder if that fails.
_JANITOR = """read -r secrets; read -r _; sleep 1
printf %s "$secrets" | "$1" -P -m agentteam.execution.unfinished "$2" || { chmod -R u+rwx "$2"; rm -rf "$2"; }"""


class UnfinishedWork(Frozen, extra="ignore"):  # Earlier releases stored more.
    conversation: Conversation
    work: Path  # the working directory's path inside the sandbox, which the conversation refers to


def exists(scratch: Path) -> bool:
    """Whether the folder holds unfinished work, from this machine or from a worker."""
    return (scratch / _STATE).exists() or (scratch / ARCHIVE).exists()


def record(scratch: Path, state: UnfinishedWork) -> None:
    """Note that the attempt now has a conversation, which makes it worth keeping."""
    with contextlib.suppress(OSError):  # a full disk is no reason to end an agent that is being paid for
        (scratch / _STATE).write_text(state.model_dump_json())


def keep(scratch: Path, secrets: Sequence[str] = ()) -> UnfinishedWork | None:
    """Leave only what a later attempt needs, without the secrets. If that can't be done, leave nothing."""
    try:
        state = UnfinishedWork.model_validate_json((scratch / _STATE).read_bytes())
        if not (scratch / _CONVERSATION).exists():
            _copy_conversation(scratch, state.conversation.files, secrets)
        if secrets:
            _mask_new_files(scratch / "work", (scratch / _LOCK).stat().st_mtime, secrets)
        for name in ("home", "layers"):
            inputs.remove(scratch / name)
        return state
    except (OSError, ValueError, Rejected):
        inputs.remove(scratch)
        return None


def restore(scratch: Path, work: Path, kind: str | None) -> UnfinishedWork | None:
    """Prepare the kept folders for another attempt. Remove them if the kind of agent or the path `work` differs."""
    state = keep(scratch)  # a run that was killed had no time to do this
    if not (state and (state.work, state.conversation.kind) == (work, kind) and (scratch / "work").is_dir()):
        inputs.remove(scratch)
        return None
    (scratch / _CONVERSATION).rename(scratch / "home")
    (scratch / _LOCK).unlink(missing_ok=True)  # What is older than the new attempt has been masked already.
    return state


def sweep(folder: Path, wanted: Sequence[Path]) -> None:
    """Remove all of a run's scratch folders but the `wanted` ones that hold unfinished work."""
    for scratch in list(folder.glob("*")):
        with contextlib.suppress(OSError), (scratch / _LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # a janitor may be at work
        if scratch not in wanted or not exists(scratch):
            inputs.remove(scratch)
    with contextlib.suppress(OSError):
        folder.rmdir()


@contextlib.contextmanager
def janitor(scratch: Path, secrets: Sequence[str]) -> Iterator[None]:
    """If this process is killed inside the block, another one clears the secrets out of `scratch`."""
    # The lock's time must stay that of the attempt's first process, because `keep` masks only the files that are newer.
    with (scratch / _LOCK).open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, "janitor", sys.executable, scratch.absolute()],
            env={"PATH": os.defpath, "PYTHONPATH": str(Path(__file__).parents[2])},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[lock.fileno()],
            cwd="/",
            start_new_session=True,
        )
    with process:
        try:
            assert process.stdin
            process.stdin.write(json.dumps(secrets).encode() + b"\n")
            process.stdin.flush()
            yield
        finally:
            process.kill()


def _copy_conversation(scratch: Path, wanted: Sequence[str], secrets: Sequence[str]) -> None:
    def skip(path: str, is_folder: bool) -> bool:
        inside = any(f"{path}/".startswith(f"{each}/") or each.startswith(f"{path}/") for each in wanted)
        return not inside or not (is_folder or _is_plain(scratch / "home" / path))

    copy = scratch / f"{_CONVERSATION}.part"
    inputs.remove(copy)
    copy.mkdir(0o700)
    for entry in trees.walk(scratch / "home", skip, trusted=True):
        if entry.mode != trees.FOLDER:
            inputs.place(inputs.mask(entry.data, secrets), copy / entry.path)
    copy.rename(scratch / _CONVERSATION)


def _mask_new_files(work: Path, since: float, secrets: Sequence[str]) -> None:
    def skip(path: str, is_folder: bool) -> bool:
        return not (is_folder or _is_plain(work / path, since))

    for entry in trees.walk(work, skip, trusted=True):
        if entry.mode != trees.FOLDER and (masked := inputs.mask(entry.data, secrets)) != entry.data:
            mode = (work / entry.path).lstat().st_mode
            (work / entry.path).unlink()
            inputs.place(masked, work / entry.path)
            (work / entry.path).chmod(mode & 0o755)


def _is_plain(path: Path, changed_since: float = 0) -> bool:
    status = path.lstat()
    return stat.S_ISREG(status.st_mode) and status.st_ctime >= changed_since


if __name__ == "__main__":
    keep(Path(sys.argv[1]), json.load(sys.stdin))
