"""The commands for writing a workflow, `check`, `workflows` and `init`, and for making a dataset, `mine`."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from agentteam.cli.flags import Assignments, GrantFlags, assignments, with_flags
from agentteam.cli.run import Workflow

if TYPE_CHECKING:
    from agentteam.runs.mining import Progress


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
    from agentteam.views.terminal import emit_json

    if schema:
        emit_json(starter.editor_schema())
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


@with_flags
def mine(
    granted: GrantFlags,
    check: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Runs the tests. {tests} stands for a commit's own test files."),
    ] = None,
    tasks: Annotated[int, typer.Option(min=1, metavar="N", help="How many tasks to find.")] = 20,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The dataset. An earlier one is added to.")
    ] = Path("tasks.jsonl"),
    jobs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Commits to test at once; by default half the cores.")
    ] = None,
    sandbox: Annotated[str, typer.Option(metavar="NAME", help="auto, bubblewrap, landlock or seatbelt.")] = "auto",
) -> None:
    """Find tasks in this repository's commits, for `run bench`. Spends nothing.

    $ agentteam mine --check "pytest -q {tests}"
    $ agentteam mine --check "go test ./..." --tasks 50 --output ../tasks.jsonl
    """
    from rich import progress as bars

    from agentteam.cli import run_command
    from agentteam.core import paths
    from agentteam.core.text import one_line
    from agentteam.runs import mining
    from agentteam.runs.repository import checkout_around, with_grants
    from agentteam.store.records import Options
    from agentteam.views.terminal import console, say

    progress, output, terminal = mining.Progress(tasks), paths.expand(output), console(stderr=True)
    options = Options(sandbox=sandbox, jobs=jobs or max(1, min(8, (os.cpu_count() or 1) // 2)))
    options, _ = with_grants(options, granted.grants(), checkout_around(Path.cwd()).top, None)
    columns = (bars.BarColumn(20), bars.TimeElapsedColumn(), bars.TextColumn("{task.description}", markup=False))
    bar = bars.Progress(*columns, console=terminal, transient=True, disable=not terminal.is_terminal)
    line = bar.add_task("Testing the newest commits", total=tasks)

    def tell() -> None:
        state = f"{progress.found} of {tasks} tasks, after {progress.examined:,} commits: {progress.current}"
        bar.update(line, completed=progress.found, description=one_line(state, max(20, terminal.width - 32)))
        if bar.disable:
            say(one_line(state))

    try:
        with bar:
            run_command.run_until_signal(mining.mine(Path.cwd(), check, output, options, progress, tell))
    finally:
        if progress.examined or progress.found:
            _summarise(progress, output)
    if progress.stopped:
        say(progress.stopped, "yellow")
    if not progress.found:
        raise typer.Exit(1)
    words = ["--dataset", str(output)]
    for flag, values in {"--env": options.env, "--mount": options.mounts, "--host": options.hosts}.items():
        words += (word for value in values for word in (flag, value))
    say(f"Read them, and then: agentteam run bench {shlex.join(words)} --set describer=claude")


def _summarise(progress: "Progress", output: Path) -> None:
    from agentteam.core.text import plural
    from agentteam.views.terminal import say

    found = f"{output} has {plural(progress.found, 'task')}." if progress.found else "No task was found."
    lost = f" Of {plural(progress.examined, 'commit')}, these were left out:" if progress.lost else ""
    say(found + lost, "bold")
    for reason, count in progress.lost.most_common():
        say(f"{count:6,}  {reason}")
