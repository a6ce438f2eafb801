"""`build`: fills in build.yaml, and hands over the patch."""

import os
import re
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer

from agentteam.cli.flags import RunFlags, team_settings, with_flags
from agentteam.cli.help import OUTPUT, TEAM
from agentteam.errors import UsageError

if TYPE_CHECKING:
    from agentteam.runs.delivery import Delivery
    from agentteam.store import RunReader

OUTPUT_LINES = 15


@with_flags
def build(
    flags: RunFlags,
    task: Annotated[str, typer.Argument(metavar="TASK", help="What to change, in your own words.")],
    plan: Annotated[
        str | None, typer.Option(metavar="AGENT", help="Who plans; by default claude.", rich_help_panel=TEAM)
    ] = None,
    execute: Annotated[
        str | None, typer.Option(metavar="AGENT", help="Who edits; by default codex.", rich_help_panel=TEAM)
    ] = None,
    verify: Annotated[
        str | None, typer.Option(metavar="AGENT", help="Who verifies; by default gemini.", rich_help_panel=TEAM)
    ] = None,
    check: Annotated[
        str, typer.Option(metavar="COMMAND", help="Must succeed at the top of the edited copy.", show_default=False)
    ] = "",
    rounds: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="The most rounds of editing.")] = 3,
    apply: Annotated[
        bool, typer.Option("--apply", help="Apply the patch, if it passed and was approved.", rich_help_panel=OUTPUT)
    ] = False,
) -> None:
    """Plan, make and verify a change, and print it as a patch.

    $ agentteam build "Fix the failing test" --check "pytest -q" --apply
    """
    from agentteam.cli import run_command
    from agentteam.runs.request import RunRequest
    from agentteam.workflow import lookup

    if not task.strip():
        raise UsageError('The task is empty. Say what to change, as in: agentteam build "Fix the failing test"')
    roles = {"planner": ("--plan", plan), "executor": ("--execute", execute), "verifier": ("--verify", verify)}
    teams = team_settings(roles, single="executor")
    values = {"task": task, "repo": Path.cwd(), "check": check, "rounds": rounds, **teams}
    delivery = {"apply_in": quote(os.getcwdb())} if apply else {}  # quoted, since a path needn't be valid text
    workflow = str(lookup.built_in_workflows()["build"])
    run_command.start(RunRequest(workflow, values, command="build", delivery=delivery, program=_program(check)), flags)


def _program(check: str) -> str | None:
    """What the check can't pass without, and no edit can supply. A path may name a script that is yet to be written."""
    plain = re.fullmatch(r"\s*(\w[\w.+-]*)(\s[^|;(\n]*)?", check)
    return plain[1] if plain else None


def present(run: "RunReader", delivery: "Delivery", quiet: bool) -> int | None:
    """However the run ended, the user gets the latest patch."""
    from agentteam.runs.delivery import latest_patch
    from agentteam.views.terminal import say

    record, patch = run.record(), latest_patch(run)
    if patch is None:
        say("There is no patch.", "red")
        return 1 if record.status == "done" else None
    if not quiet:
        _print(patch, record.rehearsal)
    _account(run)
    say(f"{'The patch' if record.status == 'done' else 'The patch so far, which was not accepted'}: {patch}")
    return None


def _print(patch: Path, rehearsal: bool) -> None:
    """To a file or a pipe it goes byte for byte. `git apply` skips text before the first diff."""
    from agentteam.views.terminal import REHEARSAL, emit

    if rehearsal:
        emit(REHEARSAL)
    if sys.stdout.isatty():
        emit(patch.read_bytes().decode(errors="replace"))
    else:
        sys.stdout.buffer.write(patch.read_bytes())
        sys.stdout.buffer.flush()


def _account(run: "RunReader") -> None:
    """What the check and the verifier made of the latest edit."""
    from agentteam.views.terminal import say

    steps = [step for step in run.steps(run.trials()[0]) if step.status == "ok"]
    latest = max(step.round for step in steps if step.version)
    for step in (step for step in steps if step.round == latest):
        if step.fields.get("passed"):
            say(f"The check passed in round {latest}.")
        elif step.phase == "check":
            output = (run.folder / step.files["output.txt"]).read_text("utf-8", "replace").splitlines()
            ending = "".join(f"\n    {line[:300]}" for line in output[-OUTPUT_LINES:])
            say(f"The check failed in round {latest}.{ending}", "yellow")
        elif step.phase == "verify":
            verdict = "approved" if step.fields["approved"] else "did not approve"
            say(f"{step.agent} {verdict}:\n{textwrap.indent(step.fields['reasons'].strip(), '    ')}")
