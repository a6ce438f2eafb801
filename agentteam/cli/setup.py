"""The commands that set up and inspect this machine: `setup`, `agents` and `doctor`."""

import os
from typing import Annotated

import typer

from agentteam.cli.flags import Json


def setup() -> None:
    """Install the tested versions of the three CLIs. Prints their folder.

    $ agentteam setup
    """
    from agentteam.agents import CLIS, npm
    from agentteam.agents.cli import bin_folder, version
    from agentteam.inputs import installation
    from agentteam.views.terminal import say

    npm.install(say)
    for cli in CLIS.values():
        own = installation.which(cli.name, os.environ.get("PATH", ""))
        if own and (found := version(own.resolve())) != cli.package.tested:
            say(
                f"Your own {cli.title} ({own}, version {found or 'unknown'}) comes first. "
                "To use the tested one, put the folder below ahead of it on PATH."
            )
    print(bin_folder())


def agents(as_json: Json = False) -> None:
    """List the agents, with their past scores and costs.

    $ agentteam agents
    """
    from agentteam import config
    from agentteam.store import Store
    from agentteam.views import listing
    from agentteam.views.terminal import emit_json

    with Store(only_reading=True) as store:
        found = listing.agent_records(store, config.load())
    if as_json:
        emit_json(found)
    else:
        listing.agents(found)


def doctor(
    sandbox: Annotated[str, typer.Option(metavar="NAME", help="The back end to check.")] = "auto",
    live: Annotated[bool, typer.Option("--live", help="Also make one tiny paid call to each ready agent.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a bug report, with no secret in it.")] = False,
) -> None:
    """Check the sandbox and the agents, and name each fix. Free without --live.

    $ agentteam doctor
    $ agentteam doctor --live --json
    """
    from agentteam.cli import diagnostics

    raise typer.Exit(diagnostics.doctor(sandbox, live=live, as_json=as_json))
