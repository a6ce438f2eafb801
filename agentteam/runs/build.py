"""`build`: reads what a stored build came to, and turns the command's options into a request for a run."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any

from agentteam.core.errors import UsageError
from agentteam.core.model import InputVersion
from agentteam.core.text import one_line, well_formed
from agentteam.inputs import Selection
from agentteam.inputs.files import trees
from agentteam.inputs.git import applying, repositories, repository_settings, snapshots
from agentteam.inputs.git.checkouts import Checkout
from agentteam.inputs.git.patches import FileChange
from agentteam.inputs.git.repository_settings import Confirm
from agentteam.inputs.git.snapshots import listed
from agentteam.language.values import parse_team
from agentteam.runs.delivery import latest_patch, quoted, unseen_files
from agentteam.runs.repository import (
    REPO,
    CommandWorkflow,
    Origin,
    RepositoryOptions,
    check_again,
    checkout_around,
    given,
    granting,
    is_note,
    join_notes,
    with_defaults,
)
from agentteam.runs.request import RunRequest, attached
from agentteam.store import RunReader, Store
from agentteam.store.records import RunRecord, StepRecord

OUTPUT_LINES = 15
PLAN = "plan.md"


@dataclass(frozen=True)
class CheckResult:
    passed: bool
    last_lines: str
    restored: Sequence[str] = ()  # the tests, settings and scripts that were put back for this run


@dataclass(frozen=True)
class VerifierResult:
    agent: str
    approved: bool  # If it saw several edits, this says whether it approved the one that it chose.
    reasons: str
    letter: str | None  # the letter of this edit, if the verifier saw several


@dataclass(frozen=True)
class EditResult:
    """The latest change that one executor made, and how it was judged."""

    agent: str
    round: int
    patch: Path | None  # An empty patch counts as none.
    checks: list[CheckResult]
    unseen: Sequence[str]  # the changed files, if the check can't see them: it passed even when they were made unusable
    verdicts: list[VerifierResult]
    last_step: str  # the id of its last turn
    notes: str  # what it wrote about that turn
    undone: str  # what it says is left to do
    changed_nothing: bool  # Its last turn changed nothing, or left an empty patch.

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


@dataclass(frozen=True)
class BuildResult:
    record: RunRecord
    plan: str
    patch: Path | None  # The result, accepted or not. With several executors, it is set only if one was picked.
    started_from: Path | None  # the patch of the build that this one continued
    edits: list[EditResult]  # one for each executor who finished a turn
    warnings: list[str]  # what a person should know before applying the patch

    @classmethod
    def of(cls, run: RunReader) -> "BuildResult":
        steps = [step for step in run.steps(run.trials()[0]) if step.status == "ok" and not step.is_decision]
        seats = dict.fromkeys(step.seat for step in steps if _is_edit(step))
        patch, given = latest_patch(run), next(run.rows()).inputs[REPO]
        check = str(next(iter(run.workflow.arms.values())).method.settings.get("check") or "")
        edits = [_edit_result(run, steps, seat) for seat in seats]
        outdated = next((step.fields["outdated"] for step in reversed(steps) if "outdated" in step.fields), "")
        return cls(
            record=run.record(),
            plan=next((_text(run, step.files[PLAN]) for step in reversed(steps) if PLAN in step.files), ""),
            patch=patch,
            started_from=_patch(run, given),
            edits=edits,
            warnings=_warnings(patch.with_name(given.entry), check, outdated, unseen_files(run, patch))
            if patch
            else [],
        )

    @property
    def changes(self) -> list[FileChange]:
        return repositories.changes(self.patch.with_name(REPO)) if self.patch else []

    @property
    def furthest_patch(self) -> Path | None:
        """The patch that a follow-up starts from, even if the run was cut short or picked no edit."""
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
        "The patch adds these dependencies": repositories.new_dependencies(version),
        "The plan listed these tests and check files as outdated, and the patch changes them": files.exempt,
        "The patch also edits these tests and check files": [it for it in files.judges if it not in new],
    }
    return [f"{what}: {listed(paths, 20)}" for what, paths in lists.items() if paths]


def _is_edit(step: StepRecord) -> bool:
    return step.version is not None and step.version.name == REPO


def _edit_result(run: RunReader, steps: Sequence[StepRecord], seat: str) -> EditResult:
    turns = [step for step in steps if _is_edit(step) and step.seat == seat]
    edit = next((turn for turn in reversed(turns) if turn.changed), turns[-1])
    patch = _patch(run, edit.version) if edit.changed and edit.version else None
    judging = _judging(edit, steps) if edit.changed else []
    twins = any(step.member_name == edit.member_name and step.seat != seat for step in steps if _is_edit(step))
    notes = "\n".join(_text(run, path).strip() for path in turns[-1].files.values())
    return EditResult(
        agent=(seat if twins else edit.member_name) or edit.phase,
        round=edit.round,
        patch=patch,
        checks=[_check_result(run, step) for step in judging if step.verb == "run" and "spoiled" not in step.fields],
        unseen=unseen_files(run, patch) if patch else [],
        verdicts=[_verifier_result(step, edit) for step in judging if "approved" in step.fields and step.agent],
        last_step=turns[-1].id,
        notes=notes,
        undone=str(turns[-1].fields.get("undone", "")).strip(),
        changed_nothing=not (turns[-1].changed and patch),
    )


def _judging(edit: StepRecord, steps: Sequence[StepRecord]) -> list[StepRecord]:
    """The steps between this edit and the next, except those that examined only other executors' edits."""
    rivals = {step.id for step in steps if (step.phase, step.round) == (edit.phase, edit.round)} - {edit.id}
    later = dropwhile(lambda step: step.id == edit.id or step.id in rivals, steps[steps.index(edit) :])
    judging = takewhile(lambda step: not _is_edit(step), later)
    return [step for step in judging if edit.id in step.inbox.values() or rivals.isdisjoint(step.inbox.values())]


def _check_result(run: RunReader, step: StepRecord) -> CheckResult:
    output = _text(run, step.files["output.txt"]).splitlines()
    last_lines = "\n".join(line[:300] for line in output[-OUTPUT_LINES:])
    return CheckResult(step.fields["passed"], last_lines, str(step.fields.get("restored", "")).splitlines())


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
    """Find the named run, or else the repository's latest build. Raises UsageError unless its patch may be applied."""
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
    command = f"build --from {record.id} FEEDBACK" if record.status == "unmet" else f"resume {record.id}"
    return f"Go on with `agentteam {command}{' --retry-failed' * (record.status == 'failed')}`."


_INHERITED = (
    *("check", "plan", "execute", "verify", "rounds", "in_turn", "effort"),
    *("include", "exclude", "no_history", "workflow", "install", "grants"),
)
_WIDEN_QUESTION = (
    "Run `{check}` again with your whole home and environment, to see what it lacks? "
    "It gets no network and can't change a file."
)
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
    install: str | None = None
    plan: str | None = None
    execute: str | None = None
    verify: str | None = None
    rounds: int | None = None
    in_turn: bool | None = None  # One executor works in each round, instead of all at once.
    approve_plan: bool | None = None
    precheck: bool = True
    typed: bool = False  # The user typed the options. An agent's check, given over MCP, is trusted less.
    follow_up: bool = False  # The task is feedback on the repository's last build.
    from_run: str | None = None  # The task is feedback on this run.
    apply: bool = False


@dataclass(frozen=True)
class _Earlier:
    """What a follow-up takes over from the build before it."""

    patch: Path | None = None
    work: str = ""  # that build's plan, notes and verdict, for the agents
    remarks: Sequence[str] = ()  # lines for the plan


@contextmanager
def request(flags: BuildOptions, confirm: Confirm | None = None) -> Iterator[RunRequest]:
    """Yield the request for a build. Its attachments exist only inside the `with` block.

    `confirm` asks the user a question, and is None if nobody is there to answer.
    """
    if not flags.task.strip():
        raise UsageError('The task is empty. Say what to change, as in: agentteam build "Fix the failing test"')
    checkout = checkout_around(flags.folder)
    is_feedback = flags.follow_up or flags.from_run is not None
    options, earlier = _continued(flags, checkout) if is_feedback else (flags, _Earlier())
    workflow = CommandWorkflow("build", options)
    notes = Origin(checkout.top, checkout.branch()).as_notes() | {"flags": _to_inherit(options, workflow)}
    if options.apply:
        notes["apply_in"] = quoted(checkout.top)
    settings = repository_settings.load(checkout.top)
    usual, unconfirmed = settings.build, list[str]()
    if options.install is None:
        usual, unconfirmed = repository_settings.with_confirmed_install(checkout.top, settings, confirm)
    # The file's `in_turn` is about its own executors, so it doesn't apply to those that a flag names.
    usual = usual if options.execute is None else usual.model_copy(update={"in_turn": None})
    options, defaults = with_defaults(options, usual)
    selection = options.selection(checkout.top, patch=earlier.patch, install=(options.install or "").strip())
    selection, patterns = repository_settings.with_patterns(selection, settings, confirm)
    roles = {
        "planner": ("--plan", options.plan),
        "executor": ("--execute", options.execute),
        "verifier": ("--verify", options.verify),
    }
    teams, substitutes = workflow.teams(roles)
    method = _method(options, teams, workflow)
    values = given(task=options.task, check=options.check, rounds=options.rounds, effort=options.effort)
    values |= workflow.optional_texts(notes=_project_notes(selection), earlier=earlier.work)
    with attached(options.files) as folder:
        wanted = RunRequest(
            workflow.path,
            {**values, **given(attachments=folder), REPO: selection, **teams, **method},
            command="build",
            delivery=notes,
            title=flags.task,
            remarks=[*earlier.remarks, *defaults, *unconfirmed, *patterns, *substitutes],
        )
        pipeline = workflow.pipeline(wanted)
        if pipeline.result != (REPO,):
            raise workflow.unfit(f"'result: {REPO}', which makes the patch its result")
        check = str(pipeline.settings.get("check") or "").strip()
        question = _WIDEN_QUESTION.format(check=one_line(check, 10_000))
        yield replace(
            # The user isn't asked again whether to remember the grants that a follow-up inherits.
            granting(wanted, options.grants, checkout.top, confirm if flags.grants else None),
            precheck=check if options.precheck else "",
            may_widen=lambda: bool(flags.typed and flags.check) or bool(confirm and confirm(question)),
        )


def _project_notes(selection: Selection) -> str:
    """The notes as they are in the working tree, which is where the user's own CLI would read them."""
    files = snapshots.take(selection).files(is_note())
    return join_notes((file.path, file.data) for file in files if file.mode != trees.LINK)


def _method(options: BuildOptions, teams: Mapping[str, list[str]], workflow: CommandWorkflow) -> dict[str, Any]:
    """Return the settings for how the executors share the work, and for who reads the plan."""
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
    # If one executor changes nothing, go on, because the next one may find something to change.
    return settings | {"take_turns": "in_order"} | ({"stop_if": []} if executors > 1 else {})


def _to_inherit(options: BuildOptions, workflow: CommandWorkflow) -> str:
    """The flags that a later `--continue` starts from."""
    flags = {name: getattr(options, name) for name in _INHERITED} | {"workflow": options.workflow and workflow.path}
    return json.dumps(flags)  # JSON escapes arguments that aren't valid Unicode.


def _continued(options: BuildOptions, checkout: Checkout) -> tuple[BuildOptions, _Earlier]:
    """Fill in the options that no flag gave from the earlier build, and find the work to start from."""
    with Store() as store:
        run = _to_continue(store, options, checkout.top)
        earlier, inputs = BuildResult.of(run), next(run.rows()).inputs
        asked_for_approval = bool(run.workflow.overrides.get("plan_question"))
    flags, attached = json.loads(earlier.record.delivery["flags"]), inputs.get("attachments")
    options = replace(
        options,
        **{name: it for name, it in flags.items() if name != "in_turn" and getattr(options, name) in (None, ())},
        approve_plan=asked_for_approval if options.approve_plan is None else options.approve_plan,
        in_turn=options.in_turn or (flags["in_turn"] if options.execute is None else None),
        task=_FEEDBACK.format(task=inputs["task"].text, feedback=options.task),
        files=(*(sorted((run.folder / attached.path).iterdir()) if attached else ()), *options.files),
    )
    try:
        check_again(options.grants)
    except UsageError as error:
        raise UsageError(
            f"{error}\nThat flag comes from run {run.id}. Any --env, --mount or --host replaces those that it had."
        ) from None
    patch, how = _starting_patch(earlier, checkout.top)
    remarks = [f"continues run {run.id}, {how}"]
    if (origin := Origin.of(earlier.record)) and origin.branch != (branch := well_formed(checkout.branch())):
        remarks.append(f"the branch has changed: that run was made on {origin.branch}, and you are on {branch}")
    return options, _Earlier(patch, _account(earlier), remarks)


def _to_continue(store: Store, options: BuildOptions, top: Path) -> RunReader:
    kind = "rehearsed build" if options.rehearsal else "build"
    if options.from_run is not None and not options.from_run.strip():
        raise UsageError("--from is empty. Give a run's id, or leave it out.")
    run = store.find(options.from_run) if options.from_run else latest_build(store, top, rehearsal=options.rehearsal)
    if run is None:
        raise UsageError(f"This repository has no earlier {kind} to continue. Leave out --continue.")
    run.refuse_if_pruned()
    record = run.record()
    if record.command != "build":
        raise UsageError(f"Run {run.id} is no build. `agentteam runs` lists the runs.")
    if record.rehearsal != options.rehearsal:
        fix = "Add --rehearse" if record.rehearsal else "Leave out --rehearse"
        raise UsageError(f"Run {run.id} is {'a' if record.rehearsal else 'no'} rehearsal. {fix}, or name another run.")
    if (origin := Origin.of(record)) and origin.top != top:
        raise UsageError(f"Run {run.id} was made in {origin.top}. Go there to continue it.")
    if record.status == "running":
        raise UsageError(f"The build to continue, run {run.id}, is still running. Wait for it, or start a new build.")
    return run


def _starting_patch(earlier: BuildResult, top: Path) -> tuple[Path | None, str]:
    """The patch to apply to the follow-up's copy, if any, and the words for that in the plan."""
    patch = earlier.furthest_patch
    if patch is None:
        return None, "which left no patch"
    if earlier.is_in(top, patch):
        return None, "whose patch is in your working tree: the new one goes on top"
    if not applying.fits(patch, top):
        raise UsageError(
            f"The patch of run {earlier.record.id} no longer fits your working tree. Undo your changes to the same "
            f"lines, or start a new build. The patch: {patch}"
        )
    return patch, "from the patch" + next((f" by {edit.agent}" for edit in earlier.edits if edit.patch == patch), "")


def _account(earlier: BuildResult) -> str:
    """What the earlier build's agents wrote about the patch that is continued. It names none of them."""
    edit = next((it for it in earlier.edits if it.patch == earlier.furthest_patch), None)
    sections = {
        "The plan": earlier.plan,
        "The executor's notes": edit.notes if edit else "",
        "What the executor left undone": edit.undone if edit else "",
        "The verifier's reasons": "\n".join(verdict.reasons for verdict in edit.verdicts) if edit else "",
    }
    return "\n".join(f"===== {title} =====\n{text.strip()}\n" for title, text in sections.items() if text.strip())
