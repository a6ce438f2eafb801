"""The commands that set up and inspect this machine: `setup`, `agents` and `doctor`."""

import os
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from agentteam.cli.flags import Json
from agentteam.core.errors import UsageError

if TYPE_CHECKING:
    from agentteam.cli.diagnostics import Finding
    from agentteam.config import Config
    from agentteam.execution.backends import Sandbox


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
    from agentteam.views.terminal import console, emit_json

    with Store(only_reading=True) as store:
        found = listing.agent_records(store, config.load())
    if as_json:
        emit_json(found)
    else:
        listing.agents(found, console())


def doctor(
    sandbox: Annotated[str, typer.Option(metavar="NAME", help="The back end to check.")] = "auto",
    live: Annotated[bool, typer.Option("--live", help="Also make one tiny paid call to each ready agent.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a bug report, with no secret in it.")] = False,
) -> None:
    """Check the sandbox and the agents, and name each fix. Free without --live.

    $ agentteam doctor
    $ agentteam doctor --live --json
    """
    from agentteam import config
    from agentteam.cli import diagnostics
    from agentteam.cli.diagnostics import Finding
    from agentteam.core import paths

    report = _Report(as_json)
    report.say(f"Configuration: {paths.config_file()}{'' if paths.config_file().exists() else ' (none)'}")
    report.say(f"Data: {paths.data_folder()}")
    report.add(diagnostics.store_size())
    try:
        report.config = config.load()
    except UsageError as error:
        if not as_json:
            raise
        report.add(Finding("fault", str(error), "Configuration"))
    else:
        examination = diagnostics.Examination(report.config, sandbox)
        for finding in examination.findings():
            report.add(finding)
        if live:
            _call(report, report.config, examination.ready, examination.sandbox)
    raise typer.Exit(report.finish())


def _call(report: "_Report", config: "Config", ready: list[str], sandbox: "Sandbox | None") -> None:
    from agentteam.cli import diagnostics

    if not (ready and sandbox):
        report.say("\nNo agent is ready for a live call.", always=True)
        return
    report.say("\n  ".join(("\nMaking one call to each of these:", *diagnostics.costs(config, ready))), always=True)
    for name in ready:
        finding, cost = diagnostics.call(config, name, sandbox)
        report.add(finding)
        report.costs.append(cost)


class _Report:
    """Prints findings as they come, or all at the end as JSON."""

    def __init__(self, as_json: bool) -> None:
        self.config: Config | None = None
        self.costs: list[float | None] = []  # one for each live call
        self._as_json = as_json
        self._findings: list[Finding] = []

    def say(self, text: str, *, always: bool = False) -> None:
        from agentteam.core.text import printable
        from agentteam.views.terminal import wrapped

        if always or not self._as_json:
            stream = sys.stderr if self._as_json else sys.stdout
            print(wrapped(printable(text), stream, hang=7), file=stream, flush=True)

    def add(self, finding: "Finding") -> None:
        if not self._findings or self._findings[-1].subject != finding.subject:
            self.say(f"\n{finding.subject}")
        self._findings.append(finding)
        self.say(f"  {finding.verdict:<6} {finding.text}".replace("\n", "\n" + " " * 9))

    def finish(self) -> int:
        """Print the totals, or the whole JSON document, and return the exit code."""
        import platform
        from importlib.metadata import version

        from agentteam.cli.diagnostics import redact
        from agentteam.core.text import dollars, plural
        from agentteam.views.terminal import emit_json

        faults = sum(finding.verdict == "fault" for finding in self._findings)
        known, complete = sum(filter(None, self.costs), 0.0), None not in self.costs
        calls = f"{plural(len(self.costs), 'call')}, cost {dollars(known, complete=complete)}."
        spent = calls if self.costs else "Nothing was spent."
        self.say(f"\n{plural(faults, 'fault') if faults else 'No faults'}. {spent}")
        if self._as_json:
            document = {
                "version": version("agentteam"),
                "python": platform.python_version(),
                "platform": platform.platform(),
                "faults": faults,
                "calls": len(self.costs),
                "cost_usd": known if complete else None,
                "findings": [asdict(each) | {"text": redact(each.text, self.config)} for each in self._findings],
            }
            emit_json(document)
        return 2 if faults else 0
