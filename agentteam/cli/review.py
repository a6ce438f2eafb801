"""`review`: fills in review.yaml, and prints the findings worst first."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from agentteam.cli.flags import RunFlags, team_settings, with_flags
from agentteam.cli.help import OUTPUT, TEAM
from agentteam.errors import UsageError, did_you_mean

if TYPE_CHECKING:
    from agentteam.runs.delivery import Delivery
    from agentteam.store import RunReader

SEVERITIES = ("critical", "high", "medium", "low")
FOUND_SOMETHING = 5


@with_flags
def review(
    flags: RunFlags,
    base: Annotated[
        str, typer.Option(metavar="REF", help="Review all that has changed since the checkout left REF.")
    ] = "HEAD",
    team: Annotated[
        str | None,
        typer.Option(
            "--team", metavar="TEAM", help="The reviewers; by default claude,codex,gemini.", rich_help_panel=TEAM
        ),
    ] = None,
    verify: Annotated[
        str | None,
        typer.Option(metavar="AGENT", help="Who checks their findings; by default claude.", rich_help_panel=TEAM),
    ] = None,
    fail_on: Annotated[
        str | None,
        typer.Option(
            metavar="SEVERITY", help="Exit 5 at this or worse: low, medium, high or critical.", rich_help_panel=OUTPUT
        ),
    ] = None,
) -> None:
    """Review the change in this git repository.

    $ agentteam review
    $ agentteam review --base main --fail-on high --budget 2
    """
    from agentteam import inputs
    from agentteam.cli import run_command
    from agentteam.runs.request import RunRequest
    from agentteam.workflow import lookup

    if fail_on is not None and fail_on.lower() not in SEVERITIES:
        raise UsageError(f"--fail-on: '{fail_on[:40]}' is no severity. {did_you_mean(fail_on, SEVERITIES)}")
    teams = team_settings({"reviewers": ("--team", team), "verifier": ("--verify", verify)}, single="verifier")
    if not inputs.differs(Path.cwd(), base):
        hint = " To review commits, name where they start, as in --base main." if base == "HEAD" else ""
        raise UsageError(f"There is nothing to review: no file differs from {base}.{hint}")
    values = {"repo": Path.cwd(), "repo.base": base, **teams}
    delivery = {"fail_on": fail_on and fail_on.lower()}
    run_command.start(
        RunRequest(str(lookup.built_in_workflows()["review"]), values, command="review", delivery=delivery), flags
    )


def present(run: "RunReader", delivery: "Delivery", quiet: bool) -> int | None:
    from agentteam.text import plural
    from agentteam.views.terminal import REHEARSAL, emit, say

    record, trial = run.record(), run.trials()[0]
    if record.status != "done":
        say("There is no verdict: the review was not finished.", "red")
        return None
    findings = sorted(
        trial.fields["findings"], key=lambda it: (SEVERITIES.index(it["severity"]), it["file"], it["line"])
    )
    if not quiet:
        heard = [step.status == "ok" for step in run.steps(trial) if step.phase == "review"]
        count = plural(len(findings), "finding") if findings else "No findings"
        verdict = f"{count}, from {sum(heard)} of {plural(len(heard), 'reviewer')}."
        parts = [REHEARSAL * record.rehearsal, verdict, *map(_finding, findings), trial.fields["summary"].strip()]
        emit("\n\n".join(filter(None, parts)))
    fail_on = record.delivery["fail_on"]
    if fail_on and findings and SEVERITIES.index(findings[0]["severity"]) <= SEVERITIES.index(fail_on):
        return FOUND_SOMETHING
    return None


def _finding(finding: dict[str, Any]) -> str:
    from agentteam.text import one_line

    place = one_line(finding["file"], 700) + (f":{finding['line']:.0f}" if finding["line"] >= 1 else "")
    heading = f"{place}: {finding['severity']}: {one_line(finding['title'], 500)}"
    return f"{heading}\n{textwrap.indent(finding['detail'].strip(), '    ')}".rstrip()
