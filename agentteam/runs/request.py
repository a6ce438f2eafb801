"""What the user asks for, and how it becomes a resolved workflow and a source of rows."""

import os
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from agentteam import inputs
from agentteam.config import Config
from agentteam.core import paths
from agentteam.core.errors import Rejected, UsageError, did_you_mean
from agentteam.experiments import rows
from agentteam.inputs.files import images, trees
from agentteam.inputs.git import repository_settings
from agentteam.inputs.git.checkouts import Checkout
from agentteam.inputs.git.snapshots import Snapshot, announce_credentials
from agentteam.language import lookup
from agentteam.language.loading import Loader
from agentteam.language.pipeline import Pipeline
from agentteam.language.resolved import ResolvedWorkflow
from agentteam.store.records import Options, Row


@dataclass(frozen=True)
class RunRequest:
    workflow: str
    values: Mapping[str, Any] = field(default_factory=dict)  # inputs and settings
    dataset: str | None = None
    sample: int | None = None
    arms: Sequence[str] = ()
    repeats: int = 1
    seed: int | None = None
    reuse: str | None = None  # an earlier run, whose seed and finished steps this one takes over
    columns: Mapping[str, str] = field(default_factory=dict)  # the dataset's name for each of these columns
    dataset_folder: Path | None = None  # where the paths in the dataset start, if not in the dataset's own folder
    rehearse: bool = False
    options: Options = field(default_factory=lambda: Options(budget_is_default=True))
    command: str = "run"  # The command decides how the result is delivered and shown, also after a resume.
    delivery: Mapping[str, Any] = field(default_factory=dict)
    precheck: str = ""  # a command to run first in the untouched `git` input; the input `precheck` gets the outcome
    may_widen: Callable[[], bool] = lambda: False  # whether that command may be tried with all of the user's files
    title: str = ""  # for the list of runs; by default the start of a text input
    remarks: Sequence[str] = ()  # lines for the plan

    def with_flags(self, **flags: Any) -> Self:
        """Check a front end's flags, and put each into its field here or into the run's options."""
        given = {name: os.fspath(it) if isinstance(it, os.PathLike) else it for name, it in flags.items()}
        for name, least in (("sample", 1), ("repeats", 1), ("seed", 0)):
            if (number := given.get(name)) is not None and not (isinstance(number, int) and least <= number <= 2**53):
                raise UsageError(f"{name} can't be {number!r}. Give a whole number from {least}.")
        for name, wanted in (("reuse", "a run's id"), ("dataset", "a file")):
            if isinstance(value := given.get(name), str) and not value:  # A script probably forgot to set a variable.
                raise UsageError(f"--{name} is empty. Give {wanted}, or leave it out.")
        try:
            options = self.options.changed({name: given.pop(name) for name in Options.model_fields if name in given})
        except ValidationError as error:
            raise UsageError("\n".join(f"{each['loc'][0]}: {each['msg']}." for each in error.errors())) from None
        return replace(self, options=options, **given)


def interpret(request: RunRequest, config: Config) -> tuple[ResolvedWorkflow, rows.RowSource | None]:
    """Return the resolved workflow, and where its rows come from.

    An experiment runs on its dataset. If the user supplies all the inputs instead, it is one trial with no such source.
    """
    loader = Loader(request.workflow, request.values, config)
    resolved = loader.resolve(request.arms)
    missing = rows.missing_inputs(resolved, request.values)
    supplied = bool(resolved.inputs.keys() & request.values.keys()) and not missing
    single = not request.dataset and (supplied or not resolved.experiment)
    # An empty input is probably a mistake in a script, so it must not start a run on the whole dataset.
    if lacking := next((name for name in missing if single or name in request.values), None):
        example = "TEXT" if resolved.inputs[lacking].type.is_text else "PATH"
        raise UsageError(f"The input '{lacking}' is missing or empty. Give it with --set {lacking}={example}.")
    if single:
        if request.sample or request.repeats > 1 or request.columns:
            raise UsageError("--sample, --repeats and --column need a dataset. Add --dataset FILE, or leave them out.")
        return loader.resolve(request.arms, experiment=False), None
    named = _named_columns(request, resolved)
    source = replace(_source(request, resolved), named=tuple(named), folder=request.dataset_folder)
    columns = resolved.dataset.columns | named
    dataset = resolved.dataset.model_copy(
        update={"source": source.location, "sample": source.sample, "columns": columns}
    )
    return resolved.model_copy(update={"experiment": True, "dataset": dataset, "repeats": request.repeats}), source


def _named_columns(request: RunRequest, resolved: ResolvedWorkflow) -> dict[str, str | tuple[str, ...]]:
    """Check `--column`. An input of the type `options` may be made of several columns, with commas between them."""
    known, named = ["id", *resolved.inputs, *resolved.columns], dict[str, str | tuple[str, ...]]()
    for ours, theirs in request.columns.items():
        if ours not in known:
            swapped = f"The workflow's name comes first: --column '{theirs}={ours}'." if theirs in known else ""
            raise UsageError(
                f"{resolved.name} has no use for a column '{ours}'. {swapped or did_you_mean(ours, known)}"
            )
        several = ours in resolved.inputs and resolved.inputs[ours].is_options and "," in theirs
        named[ours] = tuple(map(str.strip, theirs.split(","))) if several else theirs
    return named


def _source(request: RunRequest, resolved: ResolvedWorkflow) -> rows.RowSource:
    if request.dataset:
        remote = "://" in request.dataset
        location = request.dataset if remote else str(paths.expand(request.dataset).absolute())
        return rows.RowSource(location, trusted=not remote, sample=request.sample or resolved.dataset.sample)
    named = (request.rehearse and resolved.dataset.example) or resolved.dataset.source
    if not named:
        wanted = "".join(f" --set {name}=..." for name in rows.missing_inputs(resolved, request.values))
        raise UsageError(
            f"{request.workflow} names no dataset. Give --dataset FILE{wanted and ', or one task with' + wanted}."
        )
    location = named if "://" in named else str(lookup.own_file(lookup.workflow(request.workflow).parent, named))
    return rows.RowSource(location, trusted=False, sample=request.sample or resolved.dataset.sample)


def check(workflow: str, values: Mapping[str, Any], config: Config) -> ResolvedWorkflow:
    """Check a workflow, and also any dataset beside it, because only that shows whether a column exists."""
    resolved, folder = Loader(workflow, values, config).resolve(), lookup.workflow(workflow).parent
    for named in filter(None, (resolved.dataset.source, resolved.dataset.example)):
        if os.path.exists(folder / named):
            source = rows.RowSource(str(lookup.own_file(folder, named)), trusted=False, sample=None)
            rows.open_dataset(resolved, source, values, seed=0)
    return resolved


def frozen_rows(
    request: RunRequest,
    resolved: ResolvedWorkflow,
    source: rows.RowSource | None,
    seed: int,
    root: Path,
    warn: Callable[[str], None],
) -> Iterator[Row]:
    given = rows.given_inputs(resolved, request.values, root)
    return rows.read(resolved, source, given, seed, root, warn) if source else iter([Row(id="1", inputs=given)])


def freeze_files(resolved: ResolvedWorkflow, root: Path) -> ResolvedWorkflow:
    """Copy the files that the workflow reads into the run, so that later changes to them don't affect it."""

    @cache
    def copy(source: str) -> str:
        return inputs.freeze("file", "file", Path(source), root, f"workflow/{secrets.token_hex(4)}").path

    def frozen(pipeline: Pipeline) -> Pipeline:
        return pipeline.model_copy(update={"files": {name: copy(source) for name, source in pipeline.files.items()}})

    arms = {
        name: arm.model_copy(update={"method": frozen(arm.method), "judge": frozen(arm.judge)})
        for name, arm in resolved.arms.items()
    }
    return resolved.model_copy(update={"arms": arms, "prepare": frozen(resolved.prepare)})


@contextmanager
def attached(sources: Sequence[Path]) -> Iterator[inputs.Selection | None]:
    """Copy files and folders into one temporary folder. Each keeps its name, with a number added if that is taken."""
    if not sources:
        yield None
        return
    for source in sources:
        # Path has reduced the two slashes of an address to one.
        if re.match(r"[a-z][a-z0-9+]+:/|www\.", str(source), re.IGNORECASE) and not os.path.lexists(source):
            raise UsageError(
                f"Can't attach {str(source).replace(':/', '://', 1)}: that is a URL, and only files and folders can be "
                "attached. Download it first. With `ask`, you can also put the URL in the question and add --web."
            )
    with tempfile.TemporaryDirectory(prefix="agentteam-") as scratch:
        folder = Path(scratch, "attachments")
        folder.mkdir()
        for number, source in enumerate(dict.fromkeys(Path(os.path.abspath(paths.expand(it))) for it in sources)):
            try:
                copy, wanted = _copy_attachment(source, Path(scratch), str(number)), folder / (source.name or "root")
            except (Rejected, OSError) as error:
                raise UsageError(f"Can't attach {source}: {error}") from None
            if copy.suffix in images.SUFFIXES and copy.suffix != source.suffix.lower().replace(".jpeg", ".jpg"):
                wanted = wanted.with_suffix(copy.suffix)  # the image's real format
            copy.rename(next(name for name in paths.numbered(wanted) if not name.exists()))
        yield inputs.Selection(folder, include=("*",))  # Any credential that is left was named, or is tracked.


def _copy_attachment(source: Path, scratch: Path, slot: str) -> Path:
    if not source.exists():
        raise Rejected("There is no such file or folder. Check the path.")
    if source.is_dir() and (entries := _unignored(source.resolve())) is not None:
        trees.store(trees.without_outward_links(entries, source.resolve()), scratch / slot)
        return scratch / slot
    kind = "folder" if source.is_dir() else "image" if source.suffix.lower() in images.SUFFIXES else "file"
    return scratch / slot / inputs.freeze("attachment", kind, source, scratch, slot).entry


def _unignored(folder: Path) -> Iterator[trees.Entry] | None:
    """Return the files that `review` would copy from this folder, or None if it is outside git or ignored."""
    try:
        top = Checkout.around(folder).top
    except Rejected:
        return None
    selection, _ = repository_settings.with_patterns(inputs.Selection(top), repository_settings.load(top), None)
    snapshot = Snapshot(selection)
    prefix = "" if folder == top else f"{os.path.relpath(folder, top)}/"
    if not any(path.startswith(prefix) for path in (*snapshot.paths, *snapshot.excluded, *snapshot.credentials)):
        return None  # git ignores the whole folder, but the user has asked for it
    announce_credentials((it.removeprefix(prefix) for it in snapshot.credentials if it.startswith(prefix)), folder)
    inside = snapshot.files(lambda path: path.startswith(prefix))
    return (entry._replace(path=entry.path.removeprefix(prefix)) for entry in inside)
