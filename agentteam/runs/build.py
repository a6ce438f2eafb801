"""From the options of `build` to a request for a run."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agentteam.core.errors import UsageError
from agentteam.inputs import Selection
from agentteam.inputs.git import merging, repository_settings
from agentteam.inputs.git.repository_settings import Confirm
from agentteam.language.values import parse_team
from agentteam.runs.ask import attachments
from agentteam.runs.build_result import BuildResult, latest_build
from agentteam.runs.delivery import quoted
from agentteam.runs.origin import Origin
from agentteam.runs.repository import REPO, CommandWorkflow, RepositoryOptions, checkout_around, given, with_defaults
from agentteam.runs.request import RunRequest
from agentteam.store import Store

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
    with attachments.gathered(options.files) as folder:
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
    if not merging.fits(patch, top):
        raise UsageError(
            f"The patch of run {run.id} no longer fits your working tree. Undo your changes to the same lines, "
            f"or leave out --continue. The patch: {patch}"
        )
    author = next((f" by {edit.agent}" for edit in earlier.edits if edit.patch == patch), "")
    return options, patch, f"continues run {run.id}, from the patch{author}"
