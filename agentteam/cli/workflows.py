"""The commands for writing a workflow: `check`, `workflows` and `init`."""

from pathlib import Path
from typing import Annotated

import typer

from agentteam.cli.flags import Assignments, assignments
from agentteam.cli.run import Workflow
from agentteam.cli.streams import print_json


def check(workflow: Workflow, values: Assignments = None) -> None:
    """Find the mistakes in a workflow, and count its calls. Spends nothing.

    $ agentteam check my-workflow.yaml
    """
    from agentteam import config
    from agentteam.runs import request
    from agentteam.views import plan
    from agentteam.views.terminal import emit

    resolved = request.check(workflow, assignments(values), config.load())
    emit(f"{workflow} is valid.")
    for line in plan.outline(resolved):
        emit(line)
    if resolved.columns:
        emit(f"Columns that only the grading sees: {', '.join(resolved.columns)}")


def workflows(
    schema: Annotated[bool, typer.Option("--schema", help="Print the language's JSON Schema, for editors.")] = False,
) -> None:
    """List the built-in workflows.

    $ agentteam workflows
    """
    from agentteam.core import yamlfile
    from agentteam.language import lookup, starter
    from agentteam.views import listing

    if schema:
        print_json(starter.editor_schema())
        return
    found = lookup.built_in_workflows().items()
    listing.table(
        ["workflow", "description"], ([name, yamlfile.load(path).data["description"]] for name, path in found)
    )


def init(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A built-in workflow.")],
    folder: Annotated[
        Path, typer.Argument(metavar="[DIR]", help="Where to; by default here.", show_default=False)
    ] = Path(),
) -> None:
    """Copy a built-in workflow and its files, to edit them.

    $ agentteam init hle my-experiment
    """
    from agentteam.language import starter
    from agentteam.views.terminal import emit, say

    written = starter.write(name, folder)
    for path in written:
        emit(str(path))
    say(f"Edit it, then try: agentteam check {written[0]}")
