"""The commands `run` and `refine`, which start a workflow, and `resume`, `approve` and `regrade`, which go on."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from agentteam.cli.flags import (
    EXPERIMENT,
    OUTPUT,
    TEAM,
    Assignments,
    GrantFlags,
    Host,
    ResumeFlags,
    RunFlags,
    RunId,
    assignments,
    with_flags,
)
from agentteam.core.errors import UsageError

_EXAMPLE_IMAGE = "infographic.png"
_CONVERTED_SUFFIXES = (".gif", ".bmp", ".tif", ".tiff")
Workflow = Annotated[str, typer.Argument(metavar="WORKFLOW", help="A workflow file, or a built-in's name.")]


@with_flags
def run(
    granted: GrantFlags,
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
    from agentteam.runs.repository import granting
    from agentteam.runs.request import RunRequest

    request = RunRequest(workflow, assignments(values), arms=arms or ()).with_flags(
        dataset=dataset,
        columns=assignments(columns, "--column", "OURS=THEIRS"),
        sample=sample,
        repeats=repeats,
        reuse=reuse,
    )
    run_command.start(granting(request, granted.grants(), None, None), flags)


@with_flags
def refine(
    flags: RunFlags,
    image: Annotated[Path, typer.Argument(metavar="IMAGE", help="A PNG, JPEG or WebP file. It is never changed.")],
    rounds: Annotated[int, typer.Option(min=0, max=1000, metavar="N", help="How many rounds.")] = 3,
    brief: Annotated[str | None, typer.Option(metavar="TEXT", help="What the image is for, or what to fix.")] = None,
    team: Annotated[
        str | None,
        typer.Option(
            "--team", metavar="TEAM", help="The editors; by default claude,codex,gemini.", rich_help_panel=TEAM
        ),
    ] = None,
    panel: Annotated[
        bool,
        typer.Option(
            "--panel", help="Each round, all editors make a candidate and a refiner chooses.", rich_help_panel=TEAM
        ),
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="By default NAME.refined.EXT beside IMAGE.", rich_help_panel=OUTPUT
        ),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the output file if it exists.", rich_help_panel=OUTPUT)
    ] = False,
) -> None:
    """Improve an image over rounds, each through another lens.

    $ agentteam refine infographic.png --rounds 3 --rehearse
    $ agentteam refine poster.jpg --brief "Readable from 3 m" -o final.jpg
    """
    from agentteam import config
    from agentteam.cli import run_command
    from agentteam.core import paths
    from agentteam.language import lookup
    from agentteam.runs import teams
    from agentteam.runs.request import RunRequest
    from agentteam.views.terminal import say

    original = source = paths.expand(image).absolute()
    if flags.rehearse and str(image) == _EXAMPLE_IMAGE and not os.path.lexists(original):
        source = paths.shipped("workflows") / _EXAMPLE_IMAGE
        say(f"There is no {_EXAMPLE_IMAGE} here, so the rehearsal uses the example that ships with agentteam.")
    if not os.path.isfile(source):
        raise UsageError(f"There is no file {source}. Give the path of a PNG, JPEG or WebP image.")
    values: dict[str, Any] = {"image": source, "rounds": rounds, **({"brief": brief} if brief else {})}
    if team is not None:
        chosen = teams.resolve(team, config.load())
        values["editors"] = teams.spell(chosen.members)
        values |= {"refiner": teams.spell(chosen.arbiter or chosen.members[:1])} if panel else {}
    workflow = lookup.built_in_workflows()["refine-panel" if panel else "refine"]
    delivery = _destination(original, output, force)
    title = f"{original.name}: {brief}" if brief else original.name
    run_command.start(RunRequest(str(workflow), values, command="refine", delivery=delivery, title=title), flags)


def _destination(original: Path, output: Path | None, force: bool) -> dict[str, str | None]:
    """Return the path for the result, and the digest of the file that it may replace there, if any."""
    import tempfile

    from agentteam.core import paths
    from agentteam.inputs.files.images import SUFFIXES
    from agentteam.runs.delivery import file_digest

    suffix = original.suffix if original.suffix.lower() in SUFFIXES else ".png"
    name = original.stem if original.suffix.lower() in (*SUFFIXES, *_CONVERTED_SUFFIXES) else original.name
    target = paths.expand(output).absolute() if output else original.with_name(f"{name}.refined{suffix}")
    if target.suffix.lower() not in SUFFIXES or os.path.isdir(target):
        raise UsageError(f"-o needs the name of a file that ends in one of {', '.join(SUFFIXES)}, not {target}.")
    try:
        if target.exists() and original.exists() and target.samefile(original):
            raise UsageError(f"{target} is the original, which is never changed. Give -o another name.")
        if output and not force and os.path.lexists(target):
            raise UsageError(f"{target} exists already. Give -o another name, or add --force to replace it.")
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise UsageError(f"Can't write {target}: {error.strerror}. Choose another place with -o.") from None
    # The path is stored as a URI, because a file's name need not be valid UTF-8.
    return {"output": target.as_uri(), "replaces": file_digest(target) if force else None}


@with_flags
def resume(
    flags: ResumeFlags,
    run_id: RunId = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Also rerun failures and what depends on them.")
    ] = False,
    host: Host = None,
) -> None:
    """Go on with a run. Finished steps are not paid for again.

    $ agentteam resume --budget 20
    $ agentteam resume --retry-failed
    """
    from agentteam.cli import run_command
    from agentteam.runs import delivery, startup
    from agentteam.runs.repository import checked_grants
    from agentteam.store import Store

    with Store() as store:
        stored = store.find(run_id)
        if stored.record().status in ("done", "unmet", "failed") and not retry_failed:
            stored.check_files(finished_rows=not stored.workflow.experiment)
            run_command.finish(stored, delivery.deliver(stored, flags.given().get("copy_to")), flags)
        added = [it.removeprefix("--host ") for it in checked_grants((), (), host or ())]
        changes = flags.given() | {"hosts": (*stored.record().options.hosts, *added)}
    run_command.start(startup.resumed(stored.id, changes, retry_failed=retry_failed), flags)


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
    from agentteam.runs import startup
    from agentteam.runs.handle import answer_approval
    from agentteam.store import Store
    from agentteam.views.terminal import say

    changes = flags.given()
    with Store() as store:
        run = store.find(run_id)
        step = answer_approval(run, approved=not reject, comment=comment)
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

    run_command.start(startup.regraded(run_id, flags.given(), workflow, assignments(values)), flags)
