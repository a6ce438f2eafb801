"""`agentteam setup`."""

import os
import sys


def setup() -> None:
    """Install the tested versions of the three CLIs. Prints their folder.

    $ agentteam setup
    """
    from agentteam.agents import CLIS, npm
    from agentteam.agents.cli import bin_folder, version
    from agentteam.core.text import printable
    from agentteam.inputs import installation

    def say(text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)

    npm.install(say)
    for cli in CLIS.values():
        own = installation.which(cli.name, os.environ.get("PATH", ""))
        if own and (found := version(own.resolve())) != cli.tested:
            say(
                f"Your own {cli.title} ({own}, version {found or 'unknown'}) comes first. "
                "To use the tested one, put the folder below ahead of it on PATH."
            )
    print(bin_folder())
