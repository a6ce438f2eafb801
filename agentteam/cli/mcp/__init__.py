"""The command `mcp`, which serves agentteam to other agents by the Model Context Protocol, or registers that server.

The caller is a model that may have read hostile text, so no argument can change a limit, a sandbox or the user's files.
"""

import math
import shutil
from typing import TYPE_CHECKING, Annotated

import typer

from agentteam.cli.flags import CommandGroup, Subcommand
from agentteam.core.errors import UsageError, did_you_mean

if TYPE_CHECKING:
    from agentteam.cli.mcp.hosts import Host

BUDGET, MAX_CALLS = 20.0, 100
WAIT_SECONDS = 45  # hosts built on the TypeScript SDK cancel a call after 60, which would stop its run
INSTALLED_WAIT_SECONDS = 240  # the three CLIs allow longer calls, and each `wait` costs their user a turn


def _finite(amount: float) -> float:
    if not math.isfinite(amount):
        raise UsageError("--budget needs an amount in US dollars, such as 2.50.")
    return amount


Budget = Annotated[float, typer.Option(min=0, metavar="USD", callback=_finite, help="For all of a server's runs.")]
MaxCalls = Annotated[int, typer.Option(min=0, metavar="N", help="For all of a server's runs.")]
Wait = Annotated[int, typer.Option(min=0, metavar="SECONDS", help="Until a call returns the status `running`.")]
Hosts = Annotated[
    list[str] | None,
    typer.Argument(metavar="[claude] [codex] [gemini]", help="By default those on PATH.", show_default=False),
]

mcp = typer.Typer(cls=CommandGroup, rich_markup_mode=None, invoke_without_command=True)


@mcp.callback()
def _serve_by_default(
    context: typer.Context, budget: Budget = BUDGET, max_calls: MaxCalls = MAX_CALLS, wait: Wait = WAIT_SECONDS
) -> None:
    """Serve ask, review and build to a coding agent, by MCP on stdio.

    $ agentteam mcp install
    $ agentteam mcp --budget 5
    """
    if context.invoked_subcommand:
        if wait != WAIT_SECONDS:
            raise UsageError(
                f"--wait is only for a server that you start yourself. `install` sets {INSTALLED_WAIT_SECONDS} "
                "seconds, which the three CLIs allow. Leave it out."
            )
        if (budget, max_calls) != (BUDGET, MAX_CALLS):
            raise UsageError("Give the limits after the command, as in: agentteam mcp install --budget 5")
        return
    import asyncio

    from agentteam.cli.mcp import server

    asyncio.run(server.serve(budget, max_calls, wait))


@mcp.command(cls=Subcommand)
def install(hosts: Hosts = None, budget: Budget = BUDGET, max_calls: MaxCalls = MAX_CALLS) -> None:
    """Register the server and its skill in your CLIs.

    $ agentteam mcp install claude --budget 5
    """
    from agentteam import config
    from agentteam.core.text import dollars, plural
    from agentteam.views.terminal import say

    configuration = config.load()
    flags = ["--wait", str(INSTALLED_WAIT_SECONDS), "--budget", str(budget), "--max-calls", str(max_calls)]
    for host in _hosts(hosts):
        for line in host.install(flags, configuration):
            say(line)
    say(f"Each new session can spend up to {dollars(budget)} and {plural(max_calls, 'call')} through it.")
    say("To undo this: agentteam mcp uninstall")


@mcp.command(cls=Subcommand)
def uninstall(hosts: Hosts = None) -> None:
    """Remove the server and its skill from your CLIs.

    $ agentteam mcp uninstall
    """
    from agentteam.views.terminal import say

    for host in _hosts(hosts):
        for line in host.uninstall():
            say(line)


def _hosts(names: list[str] | None) -> "list[Host]":
    from agentteam.cli.mcp.hosts import HOSTS

    if unknown := next((name for name in names or () if name not in HOSTS), None):
        raise UsageError(f"'{unknown[:40]}' is no host. {did_you_mean(unknown, HOSTS)}")
    if not (chosen := names or [name for name in HOSTS if shutil.which(name)]):
        raise UsageError(f"None of {', '.join(HOSTS)} is on PATH. Install one, or name it.")
    return [HOSTS[name]() for name in dict.fromkeys(chosen)]
