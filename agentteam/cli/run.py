"""The commands that start any workflow or continue a stored run: `run`, `resume`, `approve` and `regrade`."""

from typing import Annotated

import typer

from agentteam.cli.flags import EXPERIMENT, Assignments, ResumeFlags, RunFlags, RunId, assignments, with_flags

Workflow = Annotated[str, typer.Argument(metavar="WORKFLOW", help="A workflow file, or a built-in's name.")]


@with_flags
def run(
    flags: RunFlags,
    workflow: Workflow,
    values: Assignments = None,
    dataset: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The rows: a file, or an hf:// address.", rich_help_panel=EXPERIMENT),
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(
            "--column",
            metavar="OURS=THEIRS",
            help="The dataset's name for a column, as in question=Prompt. May be repeated.",
            rich_help_panel=EXPERIMENT,
        ),
    ] = None,
    sample: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Use this many rows, chosen by the seed.", rich_help_panel=EXPERIMENT),
    ] = None,
    arms: Annotated[
        list[str] | None,
        typer.Option("--arm", metavar="NAME", help="Only this arm. May be repeated.", rich_help_panel=EXPERIMENT),
    ] = None,
    repeats: Annotated[
        int, typer.Option(min=1, metavar="N", help="Run each row this many times.", rich_help_panel=EXPERIMENT)
    ] = 1,
    reuse: Annotated[
        str | None,
        typer.Option(
            metavar="RUN",
            help="Take over this run's seed and steps, and pay only for new ones.",
            rich_help_panel=EXPERIMENT,
        ),
    ] = None,
) -> None:
    """Run a workflow, on one task or as an experiment.

    $ agentteam run hle.yaml --rehearse
    $ agentteam run hle.yaml --dataset questions.jsonl --sample 20 --budget 10
    """
    from agentteam.cli import run_command
    from agentteam.runs.request import RunRequest

    request = RunRequest(workflow, assignments(values), dataset, sample, arms or (), repeats)
    run_command.start(request.with_flags(reuse=reuse, columns=assignments(columns, "--column", "OURS=THEIRS")), flags)


@with_flags
def resume(
    flags: ResumeFlags,
    run_id: RunId = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Also rerun failures and what depends on them.")
    ] = False,
) -> None:
    """Go on with a run. Finished steps are not paid for again.

    $ agentteam resume --budget 20
    $ agentteam resume --retry-failed
    """
    from agentteam.cli import run_command
    from agentteam.runs import delivery, startup
    from agentteam.store import Store

    with Store() as store:
        stored = store.find(run_id)
        if stored.record().status in ("done", "unmet", "failed") and not retry_failed:
            stored.check_files(finished_rows=not stored.workflow.experiment)
            run_command.finish(stored, delivery.deliver(stored, flags.given().get("copy_to")), flags)
    run_command.start(startup.resumed(stored.id, flags.given(), retry_failed=retry_failed), flags)


@with_flags
def approve(
    flags: ResumeFlags,
    run_id: RunId = None,
    reject: Annotated[bool, typer.Option("--reject", help="Say no instead.")] = False,
    comment: Annotated[str, typer.Option(metavar="TEXT", help="For the agents to read.", show_default=False)] = "",
) -> None:
    """Answer the question that a paused run shows, and go on with the run.

    $ agentteam approve
    $ agentteam approve --reject --comment "Leave the schema as it is."
    """
    from agentteam.cli import run_command
    from agentteam.runs import approvals, startup
    from agentteam.store import Store
    from agentteam.views.terminal import say

    changes = flags.given()
    with Store() as store:
        run = store.find(run_id)
        step = approvals.answer(run, approved=not reject, comment=comment)
    say(f"{'Rejected' if reject else 'Approved'} '{step.phase}' in run {run.id}.")
    run_command.start(startup.resumed(run.id, changes, retry_failed=False), flags)


@with_flags
def regrade(
    flags: ResumeFlags,
    run_id: RunId = None,
    values: Assignments = None,
    workflow: Annotated[
        str | None, typer.Option(metavar="FILE", help="Take the judge and score from this file.")
    ] = None,
) -> None:
    """Grade a finished experiment anew, without solving again.

    $ agentteam regrade --workflow stricter.yaml
    """
    from agentteam.cli import run_command
    from agentteam.runs import startup

    request = startup.RegradeRequest(workflow, assignments(values))
    run_command.start(startup.regraded(run_id, flags.given(), request), flags)
