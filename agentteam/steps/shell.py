"""A `run` phase: a shell command that stands where an agent would."""

import os
import shlex

from agentteam.model import Command, Places, Report, Step

OUTPUT_FILE = "output.txt"
OUTPUT_BYTES = 800_000  # of its start; agents read it, and the transcript adds the end


def command(step: Step, seen: Places) -> Command:
    """The command travels in a file, since an argument's length is limited."""
    in_tree = step.works_on and step.works_on.version.is_tree
    enter = f"cd {shlex.quote(step.works_on.version.entry)} || exit; " if step.works_on and in_tree else ""
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    script = f"exec 2>&1\n{enter}{step.prompt}\n"  # apart, or a syntax error would miss the output
    return Command(argv=(shell, str(seen.home / "command.sh")), home_files={"command.sh": script.encode()})


class Reader:
    finished = False

    def feed(self, line: str) -> str | None:
        return line.strip() or None

    def report(self, exit_code: int | None, stderr: str) -> Report:
        return Report(cost_usd=0)
