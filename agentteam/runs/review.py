"""`review`: turns its options into a request for a run, and reads the findings of a finished one."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from agentteam.core.errors import Rejected, UsageError, did_you_mean
from agentteam.core.paths import within
from agentteam.core.text import one_line, plural
from agentteam.inputs import Selection
from agentteam.inputs.files import trees
from agentteam.inputs.files.selection import matcher
from agentteam.inputs.git import repositories, repository_settings, snapshots
from agentteam.inputs.git.checkouts import INDEX
from agentteam.inputs.git.repository_settings import FILE, Confirm, RepositorySettings, Severity
from agentteam.inputs.git.snapshots import Snapshot
from agentteam.language.pipeline import Pipeline
from agentteam.runs.repository import (
    REPO,
    CommandWorkflow,
    Origin,
    RepositoryOptions,
    checkout_around,
    given,
    granting,
    is_note,
    join_notes,
    shortened,
    with_defaults,
)
from agentteam.runs.request import RunRequest
from agentteam.store import RunReader

SEVERITIES: tuple[str, ...] = get_args(Severity)  # the worst first
FINDING_FIELDS = {"severity": "choice", "file": "text", "line": "number", "title": "text", "detail": "text"}
_LAST_LINE = 2**31 - 1  # the largest line number that readers of SARIF accept


@dataclass(frozen=True)
class ReviewFinding:
    """One finding. All of its text was written by an agent, and can't be trusted."""

    severity: str
    file: str  # relative to the top of the repository, and never outside it; "." for no particular file
    line: int  # 0 for the file as a whole
    title: str  # one line
    detail: str

    @property
    def place(self) -> str:
        return one_line(self.file, 700) + (f":{self.line}" if self.line else "")


@dataclass(frozen=True)
class ReviewResult:
    findings: tuple[ReviewFinding, ...] = ()  # the worst first
    summary: str = ""
    heard: int = 0  # how many reviewers answered
    asked: int = 0
    rehearsal: bool = False
    fail_on: str | None = None

    @classmethod
    def of(cls, run: RunReader) -> "ReviewResult | None":
        """Returns None for an unfinished review, because its empty list of findings would look like approval."""
        record, trial = run.record(), run.trials()[0]
        if record.status != "done":
            return None
        files = repositories.paths(run.folder / next(run.rows()).inputs[REPO].path)
        findings = [_finding(fields, files) for fields in trial.fields["findings"]]
        findings.sort(key=lambda it: (SEVERITIES.index(it.severity), it.file, it.line))
        steps = run.steps(trial)
        first = next(step for step in steps if "findings" in step.fields)
        reviews = [step for step in steps if (step.phase, step.round) == (first.phase, first.round)]
        return cls(
            findings=tuple(findings),
            summary=str(trial.fields.get("summary", "")).strip(),
            heard=sum(step.status == "ok" for step in reviews),
            asked=len(reviews),
            rehearsal=record.rehearsal,
            fail_on=record.delivery["fail_on"],
        )

    @property
    def headline(self) -> str:
        if not self.asked:
            return "There was nothing to review."
        count = plural(len(self.findings), "finding") if self.findings else "No findings"
        return f"{count}, from {self.heard} of {plural(self.asked, 'reviewer')}."

    @property
    def fails(self) -> bool:
        """Whether a finding is as severe as `--fail-on`."""
        failing = SEVERITIES[: SEVERITIES.index(self.fail_on) + 1] if self.fail_on else ()
        return any(finding.severity in failing for finding in self.findings)


def _finding(fields: dict[str, Any], files: Collection[str]) -> ReviewFinding:
    line = int(fields["line"]) if 1 <= fields["line"] <= _LAST_LINE else 0
    title, detail = one_line(fields["title"], 500), fields["detail"].strip()
    return ReviewFinding(fields["severity"], _path_in_repository(fields["file"], files), line, title, detail)


def _path_in_repository(written: str, files: Collection[str]) -> str:
    """Agents also write `repo/a.py`, `./a.py`, `b/a.py` as in a patch, or the whole path in their sandbox."""
    parts = [part for part in os.path.normpath(written.strip()).split("/") if part not in ("", ".", "..")]
    spellings = [parts]
    if REPO in parts:
        spellings.append(parts[parts.index(REPO) + 1 :])
    if parts[:1] in (["a"], ["b"]):
        spellings.append(parts[1:])
    paths = ["/".join(each) or "." for each in spellings]
    return next((path for path in paths if any(within(file, path) for file in files)), paths[0])


MOST_COMMITS = 100


def commit_messages(snapshot: Snapshot) -> str:
    """The messages of the change's commits, the latest first. They don't name the authors."""
    end = snapshot.checkout.commit("HEAD") if snapshot.end in (None, INDEX) else snapshot.end
    if end in (None, snapshot.start):
        return ""
    options = ("--no-show-signature", "--no-color", "--encoding=UTF-8", f"--max-count={MOST_COMMITS}")
    log = snapshot.checkout.git("log", *options, "--format=commit %h%n%n%w(0,4,4)%B", f"{snapshot.start}..{end}", "--")
    return shortened(log.decode(errors="replace"), "older commits")


def notes_at_base(snapshot: Snapshot) -> Iterator[tuple[str, bytes]]:
    """The project's notes are read at the base, so that a change can't rewrite the rules that it is judged by."""
    checkout, is_excluded, applies = snapshot.checkout, matcher(snapshot.selection.exclude), is_note(snapshot.changed)
    for path, file in checkout.tree(snapshot.start or checkout.empty_tree()).items():
        if file.mode in (trees.PLAIN, trees.PROGRAM) and applies(path) and not is_excluded(path):
            with suppress(Rejected):  # A partial clone hasn't fetched the file.
                (data,) = checkout.contents([file])
                yield path, data


class NothingToReview(UsageError):
    """The selected change is empty."""


@dataclass(frozen=True, kw_only=True)
class ReviewOptions(RepositoryOptions):
    revision: str | None = None
    base: str | None = None
    staged: bool = False
    paths: tuple[str, ...] = ()  # relative to `folder`
    focus: str | None = None
    team: str | None = None
    verify: str | None = None
    fail_on: str | None = None
    format: str = "text"  # It is stored with the run, so that `resume` prints the same format.


def request(options: ReviewOptions, confirm: Confirm | None = None) -> RunRequest:
    """`confirm` asks the user a question, and is None if nobody is there to answer."""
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
    material = workflow.optional_texts(commits=commit_messages(snapshot), notes=join_notes(notes_at_base(snapshot)))
    notes = {"fail_on": options.fail_on and options.fail_on.lower(), "format": options.format}
    wanted = RunRequest(
        workflow.path,
        {REPO: selection, **material, **teams, **given(focus=options.focus or None, effort=options.effort)},
        command="review",
        delivery=Origin(selection.folder, snapshot.checkout.branch()).as_notes() | notes,
        title=_subject(selection),
        remarks=[f"reviews: {_subject(selection)}", *remarks, *defaults, *patterns, *substitutes],
    )
    pipeline = workflow.pipeline(wanted)
    if not all(_returns_findings(name, pipeline) for name in pipeline.result):
        raise workflow.unfit(f"a result from one agent that returns 'findings', with {', '.join(FINDING_FIELDS)}")
    return granting(wanted, options.grants, selection.folder, confirm)


def _selection(options: ReviewOptions) -> Selection:
    ways = {"REV": options.revision is not None, "--base": options.base is not None, "--staged": options.staged}
    if len(named := [way for way, used in ways.items() if used]) > 1:
        raise UsageError(f"{named[0]} and {named[1]} each say what to review. Give one of them.")
    if "" in (options.revision, options.base, *options.paths):  # A script probably forgot to set a variable.
        raise UsageError("A revision, --base or --path is empty. Give it a value, or leave it out.")
    top = checkout_around(options.folder).top
    return options.selection(
        top,
        base=options.base or (None if named else "HEAD"),
        revision=options.revision,
        staged=options.staged,
        paths=tuple(_from_top(path, options.folder, top) for path in options.paths),
    )


def _from_top(written: str, folder: Path, top: Path) -> str:
    path = Path(os.path.normpath(folder.resolve() / written))
    path = path if path.is_relative_to(top) else path.resolve()
    if not path.is_relative_to(top):
        raise UsageError(f"--path {one_line(written)} lies outside the repository {top}. Name a path inside it.")
    return str(path.relative_to(top))


def _settings(selection: Selection) -> tuple[RepositorySettings, list[str]]:
    """If the change edits `.agentteam.yaml`, use the base's version, so that it can't weaken its own review."""
    touched = snapshots.take(replace(selection, paths=(FILE,), include=(), exclude=()))
    if not touched.changed:
        return repository_settings.load(selection.folder), []
    was = touched.before.get(FILE)
    settings = repository_settings.parse(was.data if was else b"", f"the base's {FILE}")
    return settings, [f"the change touches {FILE}, so the base's version applies{'' if was else ', and it has none'}"]


def _check_not_empty(snapshot: snapshots.Snapshot) -> None:
    selection, known = snapshot.selection, [*snapshot.paths, *snapshot.changed, *snapshot.excluded]
    for path in selection.paths:
        if not os.path.lexists(selection.folder / path) and not any(within(each, path) for each in known):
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
    """Whether this phase is one step that returns findings in the form that `ReviewResult` reads."""
    phase = pipeline.phase(name)
    records = phase.fields(pipeline).get("findings") if phase and phase.most_steps(pipeline) == 1 else None
    if not (isinstance(records, list) and isinstance(records[0], dict)):
        return False
    severities = {choice.strip() for choice in str(records[0].get("severity")).split("|")}
    others = all(records[0].get(key) == kind for key, kind in FINDING_FIELDS.items() if key != "severity")
    return others and severities <= set(SEVERITIES)
