"""A `run` phase's shell command, which stands where an agent would."""

import os
import shlex

from agentteam.agents.base import Agent, Capabilities, Context, Environ, Readiness
from agentteam.agents.events import Event
from agentteam.agents.settings import AgentSettings
from agentteam.model import AgentResult, Command, Step


class Shell(Agent):
    """Runs the step's prompt. A bad exit status is the phase's result, and no failure."""

    name = "shell"
    capabilities = Capabilities(tools=True, redirectable=False)

    def __init__(self) -> None:
        super().__init__(AgentSettings(kind=self.name))

    def preflight(self, environ: Environ) -> Readiness:
        return Readiness(model=None, pays="nobody", free=True)

    async def run(self, step: Step, context: Context) -> AgentResult:
        def on_line(line: str) -> bool:
            context.emit(Event("text", line))
            return False

        context.record_prompt(step.prompt)
        in_tree = step.works_on and step.works_on.version.is_tree
        enter = f"cd {shlex.quote(step.works_on.version.entry)} || exit; " if step.works_on and in_tree else ""
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        script = f"exec 2>&1\n{enter}{step.prompt}\n"  # apart, or a syntax error would miss the output
        # The command travels in a file, since an argument's length is limited.
        argv = (shell, str(context.sandbox_dirs.home / "command.sh"))
        await context.spawn(Command(argv, home_files={"command.sh": script.encode()}), on_line)
        return AgentResult(cost_usd=0)
