"""`--reuse`: takes over the finished steps of an earlier run that this run would repeat exactly.

Every step is stored with a signature, which is a hash of all that could change its result. When a run starts, the
earlier run's steps are linked into its folder by signature, so it no longer depends on that run.
"""

import hashlib
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentteam import inputs
from agentteam.agents.base import Readiness
from agentteam.agents.prices import is_alias
from agentteam.config import Config
from agentteam.core.errors import UsageError
from agentteam.core.model import Frozen, InboxFile, Step, Tokens
from agentteam.core.seeds import digest
from agentteam.inputs.files import trees
from agentteam.store.reader import RunReader
from agentteam.store.records import AttemptRecord, StepRecord
from agentteam.store.writer import RunWriter

FOLDER = "reusable"
_OFFER = "step.json"
# The settings of an agent that say where it is reached and what it costs, and don't change its answers.
_INCIDENTAL = {"auth", "key_env", "gateway", "cost_per_call", "max_parallel", "limits"}
# The parts of a record that say where the step stands in its run, and not how it went.
_PLACE = ("id", "row", "arm", "repetition", "phase", "round", "member", "subject", "stage", "sequence", "inbox")


class _Offer(Frozen):
    """The records of an earlier step, which are kept beside its files until the new run takes it."""

    step: StepRecord
    attempt: AttemptRecord | None


def signature(record: StepRecord, step: Step, writer: RunWriter, config: Config, ready: Readiness | None) -> str:
    """A hash of all that could change the step's result, or "" if the step must never be reused.

    Unlike a step's id, it leaves out the member's position in the team, and covers the model and the effort.
    """
    agent, options = config.agent(step.member) if step.member else None, writer.record.options
    if agent is None and record.stage != "solve":
        return ""  # A command that prepares or grades is free, and the machine may have changed since it ran.
    versions = [(each.name, each.entry, each.fingerprint) for each in step.versions]
    inbox = [(item.path, _content(item, writer.run.folder)) for item in step.items]
    asked = step.model_dump(
        mode="json", exclude={"inputs": True, "items": True, "works_on": {"version", "restore_from"}}
    )
    # An agent that is given no model, or only an alias, may choose another one in its next version.
    model = ready and (ready.model if ready.model and not is_alias(ready.model) else [ready.model, ready.version])
    image_model = config.image_tool.model if "image" in step.tools else None
    granted = [it.model_dump(include={"profile", "env", "mounts", "hosts"}) for it in (config.sandbox, options)]
    who = agent and agent.model_dump(mode="json", exclude=_INCIDENTAL, exclude_defaults=True)
    place = [record.row, record.arm, record.repetition, record.phase, record.round, record.seat]
    return digest(place, versions, inbox, asked, who, model, image_model, granted)[:32]


def _content(item: InboxFile, root: Path) -> object:
    if item.source is None:
        return item.text
    if (root / item.source).is_dir():
        entries = trees.walk(root / item.source, lambda *_: False, trusted=True)
        return sorted((each.path, each.mode, hashlib.sha256(each.data).hexdigest()) for each in entries)
    with (root / item.source).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check(earlier: RunReader, *, rehearsal: bool, seed: int | None) -> int:
    """Returns the seed for the new run. Raises UsageError if nothing of the earlier run could be used."""
    record = earlier.record()
    earlier.refuse_if_pruned()
    if record.rehearsal != rehearsal:
        kinds = "a rehearsal, and this run is live" if record.rehearsal else "live, and this run is a rehearsal"
        raise UsageError(f"Run {earlier.id} is {kinds}. Name another run, or leave out --reuse.")
    if seed not in (None, record.seed):
        raise UsageError(f"--reuse needs the seed of run {earlier.id}, which is {record.seed}. Leave out --seed.")
    if next(_finished(earlier), None) is None:
        raise UsageError(
            f"Run {earlier.id} has no step to reuse. Either none finished, or it was stored by agentteam 0.2.0 or "
            "earlier, which didn't record all that a step depends on. Leave out --reuse."
        )
    return record.seed


def gather(earlier: RunReader, rows: set[str], root: Path) -> Counter[str]:
    """Link the earlier run's steps for these rows into `root`. Returns how many of them each member made."""
    calls: Counter[str] = Counter()
    for step in _finished(earlier):
        source, target = earlier.folder / step.folder, root / FOLDER / step.signature
        is_whole = source.is_dir() and all((earlier.folder / path).exists() for path in step.files.values())
        if step.row in rows and is_whole and not target.exists():
            shutil.copytree(source, target / "files", symlinks=True, copy_function=trees.share_or_copy)
            offered = step.model_copy(update={"reused_from": earlier.id})
            offer = _Offer(step=offered, attempt=earlier.last_attempt(step.id))
            (target / _OFFER).write_text(offer.model_dump_json(), "utf-8")
            if step.agent:
                calls[step.member_name] += 1
    return calls


def _finished(run: RunReader) -> Iterator[StepRecord]:
    query = "SELECT * FROM steps WHERE run = ? AND status = 'ok' AND signature != '' ORDER BY superseded"
    return map(StepRecord.load, run.database.execute(query, (run.id,)))


def take(planned: StepRecord, folder: str, writer: RunWriter) -> StepRecord | None:
    """Store the earlier step of the same signature, if there is one, as the planned step with its files in `folder`.

    The step keeps its cost, so that reports compare true costs. The run's own spending doesn't grow.
    """
    root = writer.run.folder
    source = root / FOLDER / planned.signature
    if not (planned.signature and (source / _OFFER).exists()):
        return None
    offer = _Offer.model_validate_json((source / _OFFER).read_bytes())
    inputs.remove(root / folder)
    shutil.copytree(source / "files", root / folder, symlinks=True, copy_function=trees.share_or_copy)

    def moved(path: str) -> str:
        return folder + path.removeprefix(offer.step.folder)

    version = offer.step.version
    changes: dict[str, Any] = {name: getattr(planned, name) for name in _PLACE} | {
        "folder": folder,
        "files": {name: moved(path) for name, path in offer.step.files.items()},
        "version": version and version.model_copy(update={"folder": moved(version.folder or "")}),
    }
    record = offer.step.model_copy(update=changes)
    free = {"step": record.id, "tokens": Tokens(), "cost_usd": 0, "estimated_cost_usd": 0, "continued": None}
    writer.save_step(record, record, offer.attempt and offer.attempt.model_copy(update=free))
    return record
