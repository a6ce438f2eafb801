"""A `run` phase: a shell command that stands where an agent would."""

import os
import shlex

from agentteam.model import AgentResult, Command, Step, StepDirs

OUTPUT_FILE = "output.txt"
OUTPUT_BYTES = 800_000  # of its start; agents read it, and the transcript adds the end


def command(step: Step, sandbox_dirs: StepDirs) -> Command:
    """The command travels in a file, since an argument's length is limited."""
    in_tree = step.works_on and step.works_on.version.is_tree
    enter = f"cd {shlex.quote(step.works_on.version.entry)} || exit; " if step.works_on and in_tree else ""
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    script = f"exec 2>&1\n{enter}{step.prompt}\n"  # apart, or a syntax error would miss the output
    return Command(argv=(shell, str(sandbox_dirs.home / "command.sh")), home_files={"command.sh": script.encode()})


class ShellReader:
    finished = False

    def feed(self, line: str) -> str | None:
        return line.strip() or None

    def report(self, exit_code: int | None, stderr: str) -> AgentResult:
        return AgentResult(cost_usd=0)
