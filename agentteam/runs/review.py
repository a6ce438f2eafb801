"""From the options of `review` to a request for a run."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from agentteam.core.errors import UsageError, did_you_mean
from agentteam.core.text import one_line
from agentteam.inputs import Selection
from agentteam.inputs.git import repository_settings, snapshots
from agentteam.inputs.git.repository_settings import FILE, Confirm, RepositorySettings
from agentteam.inputs.git.selection import is_under
from agentteam.language.resolved import Pipeline
from agentteam.runs import review_material
from agentteam.runs.findings import FINDING_FIELDS, SEVERITIES
from agentteam.runs.origin import Origin
from agentteam.runs.repository import REPO, CommandWorkflow, RepositoryOptions, checkout_around, given, with_defaults
from agentteam.runs.request import RunRequest


class NothingToReview(UsageError):
    """The selected change is empty."""


@dataclass(frozen=True, kw_only=True)
class ReviewOptions(RepositoryOptions):
    revision: str | None = None
    base: str | None = None
    staged: bool = False
    paths: tuple[str, ...] = ()  # from `folder`
    focus: str | None = None
    team: str | None = None
    verify: str | None = None
    fail_on: str | None = None
    format: str = "text"  # kept for whoever presents the result


def request(options: ReviewOptions, confirm: Confirm | None = None) -> RunRequest:
    """`confirm` asks a person, and is None without one."""
    if options.fail_on is not None and options.fail_on.lower() not in SEVERITIES:
        hint = did_you_mean(options.fail_on, SEVERITIES)
        raise UsageError(f"--fail-on: '{one_line(options.fail_on, 40)}' is no severity. {hint}")
    workflow, selection = CommandWorkflow("review", options), _selection(options)
    settings, remarks = _settings(selection)
    options, defaults = with_defaults(options, settings.review)
    selection, patterns = repository_settings.with_patterns(selection, settings, confirm)
    snapshot = snapshots.take(selection)
    _check_not_empty(snapshot)
    roles = {"reviewers": ("--team", options.team), "verifier": ("--verify", options.verify)}
    teams, substitutes = workflow.teams(roles, single="verifier")
    material = {"commits": review_material.commit_messages(snapshot), "notes": review_material.notes(snapshot)}
    material = {name: text for name, text in material.items() if text and name in workflow.inputs}
    notes = {"fail_on": options.fail_on and options.fail_on.lower(), "format": options.format}
    wanted = RunRequest(
        workflow.path,
        {REPO: selection, **material, **teams, **given(focus=options.focus or None)},
        command="review",
        delivery=Origin(selection.folder, snapshot.checkout.branch()).as_notes() | notes,
        title=_subject(selection),
        remarks=[f"reviews: {_subject(selection)}", *remarks, *defaults, *patterns, *substitutes],
    )
    pipeline = workflow.pipeline(wanted)
    if not all(_returns_findings(name, pipeline) for name in pipeline.result):
        raise workflow.unfit(f"a result from one agent that returns 'findings', with {', '.join(FINDING_FIELDS)}")
    return wanted


def _selection(options: ReviewOptions) -> Selection:
    ways = {"REV": options.revision is not None, "--base": options.base is not None, "--staged": options.staged}
    if len(named := [way for way, used in ways.items() if used]) > 1:
        raise UsageError(f"{named[0]} and {named[1]} each say what to review. Give one of them.")
    if "" in (options.revision, options.base, *options.paths):  # a variable that a script forgot to set
        raise UsageError("A revision, --base or --path is empty. Give it a value, or leave it out.")
    top = checkout_around(options.folder).top
    return Selection(
        top,
        base=options.base or (None if named else "HEAD"),
        revision=options.revision,
        staged=options.staged,
        paths=tuple(_from_top(path, options.folder, top) for path in options.paths),
        include=options.include,
        exclude=options.exclude,
    )


def _from_top(written: str, folder: Path, top: Path) -> str:
    path = Path(os.path.normpath(folder.resolve() / written))
    path = path if path.is_relative_to(top) else path.resolve()
    if not path.is_relative_to(top):
        raise UsageError(f"--path {one_line(written)} lies outside the repository {top}. Name a path inside it.")
    return str(path.relative_to(top))


def _settings(selection: Selection) -> tuple[RepositorySettings, list[str]]:
    """A change must not set the terms of its own review."""
    touched = snapshots.take(replace(selection, paths=(FILE,), include=(), exclude=()))
    if not touched.changed:
        return repository_settings.load(selection.folder), []
    was = touched.before.get(FILE)
    settings = repository_settings.parse(was.data if was else b"", f"the base's {FILE}")
    return settings, [f"the change touches {FILE}, so the base's version applies{'' if was else ', and it has none'}"]


def _check_not_empty(snapshot: snapshots.Snapshot) -> None:
    selection, known = snapshot.selection, [*snapshot.paths, *snapshot.changed, *snapshot.excluded]
    for path in selection.paths:
        if not os.path.lexists(selection.folder / path) and not any(is_under(each, [path]) for each in known):
            raise UsageError(f"--path: the repository has no {one_line(path)}. Name a file or a folder.")
    if snapshot.changed:
        return
    apart = ", apart from those excluded" if snapshot.excluded else ""
    hint = " To review commits, name where they start, as in --base main." if selection.base == "HEAD" else ""
    nothing = f"There is nothing to review: no file differs in {_subject(selection)}{apart}.{hint}"
    raise NothingToReview("\n  ".join([nothing, *snapshot.withheld()]))


def _subject(selection: Selection) -> str:
    if selection.revision:
        subject = f"{'the range' if '..' in selection.revision else 'the commit'} {selection.revision}"
    elif selection.staged:
        subject = "the staged changes"
    else:
        subject = "the uncommitted changes" if selection.base == "HEAD" else f"the changes since {selection.base}"
    return one_line(subject + (f", under {snapshots.listed(selection.paths)}" if selection.paths else ""))


def _returns_findings(name: str, pipeline: Pipeline) -> bool:
    phase = pipeline.phase(name)
    records = phase.fields(pipeline).get("findings") if phase and phase.most_steps(pipeline) == 1 else None
    if not isinstance(records, list) or not records[0].keys() >= FINDING_FIELDS.keys():
        return False
    severities = {choice.strip() for choice in str(records[0]["severity"]).split("|")}
    others = all(records[0][key] == kind for key, kind in FINDING_FIELDS.items() if key != "severity")
    return others and severities <= set(SEVERITIES)
