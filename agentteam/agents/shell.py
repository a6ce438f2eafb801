"""A `run` phase's shell command, which stands where an agent would."""

import os
import shlex
from collections.abc import Callable

from agentteam.agents.base import Agent, Capabilities, Context, Environ, Readiness
from agentteam.agents.events import Event
from agentteam.agents.settings import AgentSettings
from agentteam.core.model import AgentResult, Command, Step

PROGRAM = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"


class Shell(Agent):
    """Runs the step's prompt. A bad exit status is the phase's result, and no failure."""

    name = "shell"
    capabilities = Capabilities(tools=True, redirectable=False)

    def __init__(
        self, echo: Callable[[str], None] = lambda _: None, on_terminal: Callable[[int], None] | None = None
    ) -> None:
        """For a person who looks on: `echo` gets each line, or `on_terminal` a terminal in which the command runs."""
        super().__init__(AgentSettings(kind=self.name))
        self._echo, self._on_terminal = echo, on_terminal

    def preflight(self, environ: Environ) -> Readiness:
        return Readiness(model=None, pays="nobody", free=True)

    async def run(self, step: Step, context: Context) -> AgentResult:
        def on_line(line: str) -> bool:
            context.emit(Event("text", line))
            self._echo(line)
            return False

        context.record_prompt(step.prompt)
        in_tree = step.works_on and step.works_on.version.is_tree
        enter = f"cd {shlex.quote(step.works_on.version.entry)} || exit; " if step.works_on and in_tree else ""
        script = f"exec 2>&1\n{enter}{step.prompt}\n"  # apart, or a syntax error would miss the output
        # The command travels in a file, since an argument's length is limited.
        argv = (PROGRAM, str(context.sandbox_dirs.home / "command.sh"))
        files, terminal = {"command.sh": os.fsencode(script)}, self._on_terminal
        await context.spawn(Command(argv, home_files=files, tty=bool(terminal), on_terminal=terminal), on_line)
        return AgentResult(cost_usd=0)
