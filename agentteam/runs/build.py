"""From the options of `build` to a request for a run."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any

from agentteam.core.errors import UsageError
from agentteam.core.model import InputVersion
from agentteam.inputs import Selection
from agentteam.inputs.git import applying, repositories, repository_settings
from agentteam.inputs.git.repository_settings import Confirm
from agentteam.inputs.git.snapshots import listed
from agentteam.language.values import parse_team
from agentteam.runs.delivery import latest_patch, quoted
from agentteam.runs.repository import (
    REPO,
    CommandWorkflow,
    Origin,
    RepositoryOptions,
    checkout_around,
    given,
    with_defaults,
)
from agentteam.runs.request import RunRequest, attached
from agentteam.store import RunReader, Store
from agentteam.store.records import RunRecord, StepRecord

# MERGED: What a stored build came to, and finding it again.


OUTPUT_LINES = 15


@dataclass(frozen=True)
class CheckResult:
    passed: bool
    last_lines: str
    restored: Sequence[str] = ()  # the tests, settings and scripts that were put back for this run


@dataclass(frozen=True)
class VerifierResult:
    agent: str
    approved: bool  # of the best edit, if it saw several
    reasons: str
    letter: str | None  # under which it saw this edit among several


@dataclass(frozen=True)
class EditResult:
    """The latest change that one executor made, and how it was judged."""

    agent: str
    round: int
    patch: Path | None  # never an empty one
    checks: list[CheckResult]
    unseen: Sequence[str]  # the changed files, if the check passed even when they were made unusable
    verdicts: list[VerifierResult]
    no_change: str | None  # its notes, if its last turn changed nothing or left an empty patch

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


@dataclass(frozen=True)
class BuildResult:
    record: RunRecord
    patch: Path | None  # the result, accepted or not; of several edits, only one that was picked
    started_from: Path | None  # the patch of the build that this one continued
    edits: list[EditResult]  # one for each executor who finished a turn
    warnings: list[str]  # what a person should know before applying the patch

    @classmethod
    def of(cls, run: RunReader) -> "BuildResult":
        steps = [step for step in run.steps(run.trials()[0]) if step.status == "ok" and not step.is_decision]
        seats = dict.fromkeys(step.seat for step in steps if _edits(step))
        patch, given = latest_patch(run), next(run.rows()).inputs[REPO]
        check = str(next(iter(run.workflow.arms.values())).method.settings.get("check") or "")
        edits = [_edit_result(run, steps, seat) for seat in seats]
        outdated = next((step.fields["outdated"] for step in reversed(steps) if "outdated" in step.fields), "")
        unseen = [path for edit in edits if edit.patch == patch for path in edit.unseen]
        return cls(
            record=run.record(),
            patch=patch,
            started_from=_patch(run, given),
            edits=edits,
            warnings=_warnings(patch.with_name(given.entry), check, outdated, unseen) if patch else [],
        )

    @property
    def furthest_patch(self) -> Path | None:
        """What to go on from, also if the run was cut short or picked no edit."""
        made = [edit for edit in self.edits if edit.patch]
        best = max(made, key=lambda edit: (edit.round, edit.passed), default=None)
        return self.patch or (best.patch if best else self.started_from)

    def is_in(self, top: Path, patch: Path) -> bool:
        """Whether the working tree holds the patch, by `apply` or by the user's own `git apply`."""
        return applying.is_in(patch, top) or ("applied" in self.record.delivery and not applying.fits(patch, top))


def _warnings(version: Path, check: str, outdated: str, unseen: Sequence[str]) -> list[str]:
    files = repositories.sort_changes(version, check, outdated)
    new = {change.path for change in repositories.changes(version) if change.status == "added"}
    lists = {
        "The check proved nothing. It doesn't cover the change, or it runs a built or installed copy, "
        "because it exits with 0 even when these files are made unusable": unseen,
        "The plan listed these tests and check files as outdated, and the patch changes them": files.exempt,
        "The patch also edits these tests and check files": [it for it in files.judges if it not in new],
    }
    return [f"{what}: {listed(paths, 20)}" for what, paths in lists.items() if paths]


def _edits(step: StepRecord) -> bool:
    return step.version is not None and step.version.name == REPO


def _edit_result(run: RunReader, steps: Sequence[StepRecord], seat: str) -> EditResult:
    turns = [step for step in steps if _edits(step) and step.seat == seat]
    edit = next((turn for turn in reversed(turns) if turn.changed), turns[-1])
    patch = _patch(run, edit.version) if edit.changed and edit.version else None
    judging = _judging(edit, steps) if edit.changed else []
    twins = any(step.member_name == edit.member_name and step.seat != seat for step in steps if _edits(step))
    notes = "\n".join(_text(run, path).strip() for path in turns[-1].files.values())
    return EditResult(
        agent=(seat if twins else edit.member_name) or edit.phase,
        round=edit.round,
        patch=patch,
        checks=[_check_result(run, step) for step in judging if step.verb == "run" and "spoiled" not in step.fields],
        unseen=[path for step in judging if step.fields.get("passed") for path in _paths(step, "spoiled")],
        verdicts=[_verifier_result(step, edit) for step in judging if "approved" in step.fields and step.agent],
        no_change=None if turns[-1].changed and patch else notes,
    )


def _judging(edit: StepRecord, steps: Sequence[StepRecord]) -> list[StepRecord]:
    """The steps from this edit to the next, but for those that saw only its rivals."""
    rivals = {step.id for step in steps if (step.phase, step.round) == (edit.phase, edit.round)} - {edit.id}
    later = dropwhile(lambda step: step.id == edit.id or step.id in rivals, steps[steps.index(edit) :])
    judging = takewhile(lambda step: not _edits(step), later)
    return [step for step in judging if edit.id in step.inbox.values() or rivals.isdisjoint(step.inbox.values())]


def _check_result(run: RunReader, step: StepRecord) -> CheckResult:
    output = _text(run, step.files["output.txt"]).splitlines()
    last_lines = "\n".join(line[:300] for line in output[-OUTPUT_LINES:])
    return CheckResult(step.fields["passed"], last_lines, _paths(step, "restored"))


def _paths(step: StepRecord, field: str) -> list[str]:
    return str(step.fields.get(field, "")).splitlines()


def _verifier_result(step: StepRecord, edit: StepRecord) -> VerifierResult:
    shown = {seen: place.rpartition("/")[2] for place, seen in step.inbox.items() if place.startswith(f"{edit.phase}/")}
    letter = shown.get(edit.id) if len(shown) > 1 else None
    reasons = str(step.fields.get("reasons", "")).strip()
    return VerifierResult(step.member_name, bool(step.fields["approved"]), reasons, letter)


def _patch(run: RunReader, version: InputVersion) -> Path | None:
    patch = (run.folder / version.path).with_name(repositories.PATCH)
    return patch if patch.stat().st_size else None


def _text(run: RunReader, path: str) -> str:
    return (run.folder / path).read_text("utf-8", "replace")


def latest_build(store: Store, top: Path, *, rehearsal: bool) -> RunReader | None:
    for run in store.runs():
        record = run.record()
        origin = Origin.of(record)
        if record.command == "build" and record.rehearsal == rehearsal and origin and origin.top == top:
            return run
    return None


def to_apply(store: Store, top: Path, prefix: str | None) -> tuple[RunReader, Path]:
    """The run named, or else the repository's latest build, and its patch, if that may be applied."""
    if prefix:
        run: RunReader | None = store.find(prefix)
    else:
        run = latest_build(store, top, rehearsal=False) or latest_build(store, top, rehearsal=True)
    if run is None:
        raise UsageError("This repository has no build to apply. Start one with `agentteam build`, or name a run.")
    record, patch = run.record(), latest_patch(run)
    if record.command != "build":
        raise UsageError(f"Run {run.id} is no build. `agentteam runs` lists the runs.")
    if record.rehearsal:
        raise UsageError(f"Run {run.id} is a rehearsal, whose patch is never applied. Build without --rehearse.")
    if record.status != "done":
        raise UsageError(f"The work of run {run.id} was not accepted: it is {record.status}. {_way_on(record)}")
    if patch is None:
        raise UsageError(f"Run {run.id} has no patch. See `agentteam show {run.id}`.")
    if (origin := Origin.of(record)) and origin.top != top:
        raise UsageError(f"Run {run.id} was made in {origin.top}. Go there, or use `git apply` on {patch}")
    return run, patch


def _way_on(record: RunRecord) -> str:
    if record.status == "running":
        return "Wait for it."
    command = "build --continue FEEDBACK" if record.status == "unmet" else f"resume {record.id}"
    return f"Go on with `agentteam {command}{' --retry-failed' * (record.status == 'failed')}`."


# MERGED: From the options of `build` to a request for a run.


_INHERITED = ("check", "plan", "execute", "verify", "rounds", "in_turn", "include", "exclude", "workflow")
_PLAN_QUESTION = "Carry out this plan?"
_FEEDBACK = """\
{task}

This task was worked on before, and the repository already holds whatever came of that. Keep what is right in it, and \
act on this feedback, which takes precedence over the words above:
{feedback}"""


@dataclass(frozen=True, kw_only=True)
class BuildOptions(RepositoryOptions):
    task: str
    files: tuple[Path, ...] = ()
    check: str | None = None
    plan: str | None = None
    execute: str | None = None
    verify: str | None = None
    rounds: int | None = None
    in_turn: bool = False  # one executor a round, in place of all at once
    approve_plan: bool | None = None
    precheck: bool = True
    follow_up: bool = False  # the task is feedback on the repository's last build
    apply: bool = False


@contextmanager
def request(options: BuildOptions, confirm: Confirm | None = None) -> Iterator[RunRequest]:
    """The attachments are in place while the block lasts. `confirm` asks a person, and is None without one."""
    if not options.task.strip():
        raise UsageError('The task is empty. Say what to change, as in: agentteam build "Fix the failing test"')
    title, workflow = options.task, CommandWorkflow("build", options)
    checkout = checkout_around(options.folder)
    selection, remarks = Selection(checkout.top), []
    if options.follow_up:
        options, patch, remark = _continued(options, checkout.top)
        selection, remarks, workflow = replace(selection, patch=patch), [remark], CommandWorkflow("build", options)
    notes = Origin(checkout.top, checkout.branch()).as_notes() | {"flags": _to_inherit(options, workflow)}
    if options.apply:
        notes["apply_in"] = quoted(checkout.top)
    settings = repository_settings.load(checkout.top)
    options, defaults = with_defaults(options, settings.build)
    selection = replace(selection, include=tuple(options.include), exclude=tuple(options.exclude))
    selection, patterns = repository_settings.with_patterns(selection, settings, confirm)
    roles = {
        "planner": ("--plan", options.plan),
        "executor": ("--execute", options.execute),
        "verifier": ("--verify", options.verify),
    }
    teams, substitutes = workflow.teams(roles)
    method = _method(options, teams, workflow)
    with attached(options.files) as folder:
        values = given(task=options.task, attachments=folder, check=options.check, rounds=options.rounds)
        wanted = RunRequest(
            workflow.path,
            {**values, REPO: selection, **teams, **method},
            command="build",
            delivery=notes,
            title=title,
            remarks=[*remarks, *defaults, *patterns, *substitutes],
        )
        pipeline = workflow.pipeline(wanted)
        if pipeline.result != (REPO,):
            raise workflow.unfit(f"'result: {REPO}', which makes the patch its result")
        check = str(pipeline.settings.get("check") or "").strip()
        yield replace(wanted, precheck=check if options.precheck else "")


def _method(options: BuildOptions, teams: Mapping[str, list[str]], workflow: CommandWorkflow) -> dict[str, Any]:
    """The settings for how the executors share the work, and for who reads the plan."""
    settings: dict[str, Any] = {"plan_question": _PLAN_QUESTION} if options.approve_plan else {}
    executors, verifiers = (
        len(parse_team(teams.get(role)) or workflow.usual_team(role)) for role in ("executor", "verifier")
    )
    if not options.in_turn:
        if executors > 1 and verifiers > 1:
            raise UsageError(f"Several executors take one verifier, not {verifiers}. Name one with --verify.")
        return settings
    if options.rounds is None and isinstance(usual := workflow.settings.get("rounds"), int):
        settings["rounds"] = max(usual, executors)
    elif options.rounds and options.rounds < executors:
        raise UsageError(
            f"{executors} executors in turn need as many rounds. Give --rounds {executors}, or name fewer."
        )
    # Where one finds nothing to change, the next may.
    return settings | {"take_turns": "in_order"} | ({"stop_if": []} if executors > 1 else {})


def _to_inherit(options: BuildOptions, workflow: CommandWorkflow) -> str:
    """The flags that a later `--continue` starts from."""
    flags = {name: getattr(options, name) for name in _INHERITED} | {"workflow": options.workflow and workflow.path}
    return json.dumps(flags)  # escaped, since an argument needn't be valid text


def _continued(options: BuildOptions, top: Path) -> tuple[BuildOptions, Path | None, str]:
    """The last build's options under the new ones, the patch to start from, and a line for the plan."""
    with Store() as store:
        run = latest_build(store, top, rehearsal=options.rehearsal)
        if run is None:
            kind = "rehearsed build" if options.rehearsal else "build"
            raise UsageError(f"This repository has no earlier {kind} to continue. Leave out --continue.")
        earlier, inputs = BuildResult.of(run), next(run.rows()).inputs
        asked_for_approval = bool(run.workflow.overrides.get("plan_question"))
    if earlier.record.status == "running":
        raise UsageError(f"The last build, run {run.id}, is still running. Wait for it, or leave out --continue.")
    flags, attached = json.loads(earlier.record.delivery["flags"]), inputs.get("attachments")
    options = replace(
        options,
        **{name: value for name, value in flags.items() if getattr(options, name) in (None, ())},
        approve_plan=asked_for_approval if options.approve_plan is None else options.approve_plan,
        in_turn=options.in_turn or (options.execute is None and flags["in_turn"]),
        task=_FEEDBACK.format(task=inputs["task"].text, feedback=options.task),
        files=(*(sorted((run.folder / attached.path).iterdir()) if attached else ()), *options.files),
    )
    patch = earlier.furthest_patch
    if patch is None:
        return options, None, f"continues run {run.id}, which left no patch"
    if earlier.is_in(top, patch):
        return options, None, f"continues run {run.id}, whose patch is in your working tree: the new one goes on top"
    if not applying.fits(patch, top):
        raise UsageError(
            f"The patch of run {run.id} no longer fits your working tree. Undo your changes to the same lines, "
            f"or leave out --continue. The patch: {patch}"
        )
    author = next((f" by {edit.agent}" for edit in earlier.edits if edit.patch == patch), "")
    return options, patch, f"continues run {run.id}, from the patch{author}"
