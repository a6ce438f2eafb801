"""What `review` and `build` share on the command line."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from agentteam.cli.flags import RunFlags

Include = Annotated[
    list[str] | None, typer.Option(metavar="GLOB", help="Ignored files that the copy needs. May be repeated.")
]
Exclude = Annotated[
    list[str] | None, typer.Option(metavar="GLOB", help="Leave these out of the copy and the change. May be repeated.")
]
OwnWorkflow = Annotated[str | None, typer.Option(metavar="FILE", help="Your changed copy of the built-in workflow.")]


def common(flags: RunFlags, include: Include, exclude: Exclude, workflow: OwnWorkflow) -> dict[str, Any]:
    """The fields of `RepositoryOptions`."""
    return {
        "folder": Path.cwd(),
        "include": tuple(include or ()),
        "exclude": tuple(exclude or ()),
        "workflow": workflow,
        "rehearsal": flags.rehearse,
        "on_cluster": bool(flags.scheduler),
    }


def confirmation(flags: RunFlags) -> Callable[[str], bool] | None:
    """A way to ask a person, if there is one. `--yes` is a script's word, and answers nothing here."""
    from agentteam.views.terminal import say

    def confirm(question: str) -> bool:
        say(f"{question} [y/N]", "yellow")
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    return confirm if not flags.yes and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty() else None
