"""The command `refine`, which runs the workflow `refine` or `refine-panel` on an image."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from agentteam.cli.flags import OUTPUT, TEAM, RunFlags, with_flags
from agentteam.core.errors import UsageError

EXAMPLE = "infographic.png"
_OTHER_SUFFIXES = (".gif", ".bmp", ".tif", ".tiff")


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
    from agentteam.runs.ask import teams
    from agentteam.runs.request import RunRequest
    from agentteam.views.terminal import say

    original = source = paths.expand(image).absolute()
    if flags.rehearse and str(image) == EXAMPLE and not os.path.lexists(original):
        source = paths.shipped("workflows") / EXAMPLE
        say(f"There is no {EXAMPLE} here, so the rehearsal uses the example that ships with agentteam.")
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
    name = original.stem if original.suffix.lower() in (*SUFFIXES, *_OTHER_SUFFIXES) else original.name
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
