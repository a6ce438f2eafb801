"""`agentteam doctor`."""

from typing import Annotated

import typer


def doctor(
    sandbox: Annotated[str, typer.Option(metavar="NAME", help="The back end to check.")] = "auto",
) -> None:
    """Check the sandbox and the agents, and name each fix. Spends nothing.

    $ agentteam doctor
    """
    from agentteam import config, paths
    from agentteam.executors import doctor
    from agentteam.text import plural, printable

    configuration = config.load()
    faults = 0
    print(printable(f"Configuration: {paths.config_file()}{'' if paths.config_file().exists() else ' (none)'}"))
    print(printable(f"Data: {paths.data_folder()}"))
    for finding in doctor.examine(configuration, sandbox):
        if finding.heading:
            print(printable(f"\n{finding.heading}"))
        faults += finding.verdict == "fault"
        print(printable(f"  {finding.verdict:<6} {finding.text}").replace("\n", "\n" + " " * 9), flush=True)
    print(f"\n{plural(faults, 'fault') if faults else 'No faults'}. Nothing was spent.")
    if faults:
        raise typer.Exit(2)
