"""Delivers a run's result to the user's own files: applies a patch, saves an image or an answer, or copies results."""

import contextlib
import filecmp
import hashlib
import json
import math
import os
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from agentteam import inputs
from agentteam.agents.contract import RESULT_FILE
from agentteam.core import paths
from agentteam.core.errors import Rejected, UsageError
from agentteam.core.text import plural, slug
from agentteam.inputs.files.writing import copy_whole, replacing, write_whole
from agentteam.runs.ask import Answer, may_replace
from agentteam.store import RunReader
from agentteam.store.records import StepRecord, TrialRecord
from agentteam.store.writer import RunWriter


@dataclass
class Delivery:
    """What became of a result, in sentences for the user."""

    done: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    image: Path | None = None  # where `refine` put its result


def deliver(run: RunReader, copy_to: str | None = None) -> Delivery:
    """Put the result where the user asked for it. The run is paid for by now, so an error is only reported."""
    record, delivery = run.record(), Delivery()
    try:
        if own := _BY_COMMAND.get(record.command):
            own(run, delivery)
    except UsageError as error:
        delivery.errors.append(str(error))
    try:
        if target := copy_to or record.options.copy_to:
            delivery.done.append(_copy_results(run, Path(target)))
    except UsageError as error:
        delivery.errors.append(str(error))
    return delivery


def latest_patch(run: RunReader) -> Path | None:
    """A build's latest patch, whether or not it was accepted."""
    run.refuse_if_pruned()
    patch = next((run.folder / path for path in run.trials()[0].files.values()), None)
    return patch if patch and patch.stat().st_size else None


def _apply_patch(run: RunReader, delivery: Delivery) -> None:
    """Only a patch that was accepted is ever applied."""
    record, patch = run.record(), latest_patch(run)
    if patch is None or "apply_in" not in record.delivery:
        return
    if record.rehearsal or record.status != "done":
        why = "this is a rehearsal" if record.rehearsal else "the work was not accepted"
        delivery.skipped.append(f"The patch was not applied, because {why}.")
        return
    if unseen_files(run, patch):
        raise UsageError(
            "The patch was not applied, because the check cannot see the change and so proved nothing. "
            f"Read it, then run `agentteam apply {run.id}`."
        )
    delivery.done.append(apply_patch(run, patch, unquoted(record.delivery["apply_in"])))


def unseen_files(run: RunReader, patch: Path) -> list[str]:
    """The files of this patch that the check can't see, because it passed even when they were made unusable."""
    edits: dict[str, Path] = {}  # the folder of each edit's patch, by the id of its step
    unseen = []
    for step in run.steps(run.trials()[0]):
        if step.version:
            edits[step.id] = (run.folder / step.version.path).parent
        elif step.fields.get("passed"):
            # A check examines the edit in its inbox, or else the latest one.
            examined = [edits[it] for it in step.inbox.values() if it in edits] or list(edits.values())[-1:]
            if patch.parent in examined:
                unseen += str(step.fields.get("spoiled", "")).splitlines()
    return list(dict.fromkeys(unseen))


def apply_patch(run: RunReader, patch: Path, folder: Path) -> str:
    """Apply the patch and note that in the run. Returns a sentence that says what was done."""
    with RunWriter(run) as writer:
        changed = inputs.apply(patch, folder)
        notes = writer.record.delivery | {"applied": True}
        notes.pop("apply_in", None)  # Otherwise `resume` would apply it again.
        with contextlib.suppress(sqlite3.OperationalError):  # The patch is applied, even if this can't be stored.
            writer.update(delivery=notes)
    if not changed:
        return "Your working tree holds the patch already."
    return "Applied to your working tree. Nothing is staged or committed."


def finished_edits(run: RunReader) -> list[StepRecord]:
    return [step for step in run.steps(run.trials()[0]) if step.version and step.status == "ok"]


def latest_image(run: RunReader) -> Path:
    """The image after the last edit that succeeded, or else the original."""
    versions = [next(run.rows()).inputs["image"], *(step.version for step in finished_edits(run) if step.version)]
    return run.folder / versions[-1].path


def _place_image(run: RunReader, delivery: Delivery) -> None:
    """Replace a file only if this run wrote it or was told to replace it. Otherwise use the next free name."""
    from agentteam.inputs.files import images

    record, result = run.record(), latest_image(run)
    if record.status not in ("done", "failed") and not finished_edits(run):
        return
    wanted = unquoted(record.delivery["output"].removeprefix("file://"))
    ours = {record.delivery["replaces"]} - {None}
    try:
        data = images.conform(result.read_bytes(), wanted.suffix)
        digest = hashlib.sha256(data).hexdigest()
        names = paths.numbered(wanted)
        target = next(it for it in names if not os.path.lexists(it) or (it == wanted and file_digest(it) in ours))
        if file_digest(target) != digest:
            write_whole(target, data)
    except (UsageError, Rejected) as error:
        raise UsageError(f"{error} The result is kept as {result}.") from None
    with RunWriter(run) as writer:
        writer.update(delivery={"output": target.as_uri(), "replaces": digest})
    delivery.image = target


def _save_answer(run: RunReader, delivery: Delivery) -> None:
    """Write the answer to the file that `ask --output` named."""
    answer = Answer(run)
    if not answer.record.delivery.get("output") or answer.text is None:
        return
    target = Path(answer.record.delivery["output"])
    try:
        changed_at = target.stat().st_mtime if target.is_file() and not target.is_relative_to("/dev") else 0
        if changed_at > (answer.record.ended_at or math.inf):
            return  # The run is being delivered again, and another run may have written the file since.
        if changed_at > answer.record.created_at and not may_replace(target):
            raise UsageError(
                f"{target} has changed since the run began, so it was not replaced. "
                f"`agentteam show {run.id}` prints the answer."
            )
        with replacing(target) as file:
            file.write(answer.as_file())
    except OSError as error:
        raise UsageError(f"Can't write {target}: {error.strerror}. See `agentteam show {run.id}`.") from None


_BY_COMMAND: dict[str, Callable[[RunReader, Delivery], None]] = {
    "ask": _save_answer,
    "build": _apply_patch,
    "refine": _place_image,
}


def quoted(path: Path | str) -> str:
    """Percent-encode a path for the store, because a path needn't be valid Unicode."""
    return quote(os.fsencode(path))


def unquoted(path: str) -> Path:
    return Path(os.fsdecode(unquote_to_bytes(path)))


def file_digest(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
    except OSError:
        return None


def check_target(folder: Path) -> None:
    """Refuse a folder for `--copy-to` that can't be written to, before anything is spent."""
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UsageError(f"Can't copy to {folder}: {existing} is no folder that you can write to. Choose another.")


def _copy_results(run: RunReader, folder: Path) -> str:
    """Copy without replacing any file. Returns a sentence that says what was done."""
    workflow, copied, renamed = run.workflow, 0, []
    try:
        for trial in run.trials():
            parts = [trial.row] * workflow.experiment + [trial.arm] * (workflow.experiment or len(workflow.arms) > 1)
            place = folder.joinpath(*map(slug, parts + [str(trial.repetition)] * (workflow.repeats > 1)))
            for name, path in (trial.files or _fields_as_file(run, trial)).items():
                copied += 1
                if (made := _copy(run.folder / path, place / name)) != place / name:
                    renamed.append(made)
    except OSError as error:
        raise UsageError(f"Can't copy to {folder}: {error.strerror}. The results are in {run.folder}.") from None
    taken = f" {plural(len(renamed), 'name')} existed already, so see {renamed[0]} instead." if renamed else ""
    return f"Copied {plural(copied, 'result')} to {folder}.{taken}"


def _fields_as_file(run: RunReader, trial: TrialRecord) -> dict[str, str]:
    """Write a file for a result that has only fields, such as a review's findings."""
    if not trial.fields:
        return {}
    path = f"results/{trial.position}/{RESULT_FILE}"
    (run.folder / path).parent.mkdir(parents=True, exist_ok=True)
    write_whole(run.folder / path, (json.dumps(trial.fields, ensure_ascii=False, indent=2) + "\n").encode())
    return {RESULT_FILE: path}


def _copy(source: Path, wanted: Path) -> Path:
    wanted.parent.mkdir(parents=True, exist_ok=True)
    names = paths.numbered(wanted)
    target = next(path for path in names if not os.path.lexists(path) or _is_same_file(source, path))
    if not os.path.lexists(target):
        copy_whole(source, target)
    return target


def _is_same_file(source: Path, path: Path) -> bool:
    try:
        return filecmp.cmp(source, path, shallow=False)
    except OSError:  # such as a link that leads nowhere
        return False
