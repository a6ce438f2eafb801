"""Running any program as an agent, with its prompt on stdin, and running a `run` phase's shell command."""

import functools
import os
import shlex
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ClassVar

from agentteam.agents import failures
from agentteam.agents.base import Agent, Capabilities, Context, Environ, NotReady, ProcessEnd, Readiness
from agentteam.agents.events import Event
from agentteam.agents.settings import AgentSettings
from agentteam.core import paths
from agentteam.core.model import Access, AgentResult, Command, Failure, Step
from agentteam.inputs import installation, type_of

PROGRAM = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
_KEPT = 1_000_000  # bytes at the end of its output, which are kept as its reply


class CommandAgent(Agent):
    name = "command"
    capabilities = Capabilities(tools=True, redirectable=False)
    own_keys: ClassVar[tuple[str, ...]] = ("cost_per_call", "tty")
    required_keys: ClassVar[Mapping[str, str]] = {"command": "[my-agent, --headless]"}

    def preflight(self, environ: Environ) -> Readiness:
        settings = self.settings
        _resolve(settings, environ)
        price = "cost unknown" if settings.cost_per_call is None else f"${settings.cost_per_call:g} a call"
        pays = f"whoever pays for `{Path(settings.command[0]).name}` ({price})"
        return Readiness(settings.model, pays, free=settings.cost_per_call == 0)

    async def run(self, step: Step, context: Context) -> AgentResult:
        settings, kept = self.settings, bytearray()

        def on_line(line: str) -> bool:
            kept.extend(line[-_KEPT:].rstrip("\r\n").encode(errors="replace") + b"\n")
            del kept[:-_KEPT]
            context.emit(Event("text", line))
            return False  # the attempt ends only when the program exits

        end = await context.spawn(self._command(step, context), on_line)
        output = kept.decode(errors="replace")
        return AgentResult(
            failure=None if end.code == 0 else self._failure(end, output),
            reply=output.strip(),
            model=settings.model,
            cost_usd=settings.cost_per_call,
        )

    def _command(self, step: Step, context: Context) -> Command:
        """Build the command, with the persona and the prompt as its stdin."""
        settings, prompt = self.settings, context.briefing()
        context.record_prompt(prompt)
        argv, access = _resolve(settings, context.environ)
        if settings.model:
            access |= Access(env={"AGENTTEAM_MODEL": settings.model})
        stdin = f"{step.system.rstrip()}\n\n{prompt}" if step.system.strip() else prompt
        return Command(argv, stdin.encode(errors="replace"), {}, access, settings.tty)

    def _failure(self, end: ProcessEnd, output: str) -> Failure:
        program = Path(self.settings.command[0]).name
        if end.code is None:
            return failures.explain("crash", program, "it was ended before it finished")
        last_words = failures.last_words(end.stderr) or failures.last_words(output)
        # A traceback can mention anything, so only a vendor's notices of a quota or an overload are recognised.
        cause = failures.classify(last_words)
        kind = cause.kind if cause and cause.kind in ("quota", "overload") else "crash"
        message = f"it exited with status {end.code}" + (f": {last_words}" if last_words else "")
        return failures.explain(kind, program, message, failures.WAIT_OR_PAY if kind == "quota" else "")


def _resolve(settings: AgentSettings, environ: Environ) -> tuple[tuple[str, ...], Access]:
    """Find the agent's program. The steps that start within one second share the search."""
    return _search(settings.command, environ.get("PATH", ""), (paths.config_file(), int(time.monotonic())))


@functools.lru_cache(16)
def _search(command: tuple[str, ...], search_path: str, _key: object) -> tuple[tuple[str, ...], Access]:
    """Return the command with full paths, and what its sandbox must show. `_key` only keeps the cache fresh."""
    name = command[0]
    found = installation.which(str(_file(name) or name) if "/" in name else name, search_path)
    if not found:
        cause = "is not executable. Run `chmod +x` on it" if _file(name) else "was not found. Install it"
        message = f"The program '{name}' {cause}, or correct `command` in {paths.config_file()}."
        raise NotReady(Failure(kind="startup", message=message))
    try:
        program = installation.program(found, search_path)
    except installation.Missing as error:
        message = f"The program '{name}' needs `{error}`, which was not found. Install it, and try again."
        raise NotReady(Failure(kind="startup", message=message)) from None
    argv, access = list(program.argv), program.access
    for word in command[1:]:
        flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
        file = _file(value)
        argv.append(f"{flag}{equals}{file}" if file else word)
        access |= Access(mounts=installation.script_files(file) if file else ())
    return tuple(argv), access


def _file(word: str) -> Path | None:
    """Return the existing file that a word names. A relative path starts from the configuration's folder."""
    path = os.path.join(paths.config_file().parent, os.path.expanduser(word))
    if not word or path.startswith(("/dev/", "/proc/", "/sys/")) or not os.path.isfile(path):
        return None
    return Path(path).resolve()


class Shell(Agent):
    """Runs the step's prompt. Its exit status is the phase's result, so a non-zero one is not a failure."""

    name = "shell"
    capabilities = Capabilities(tools=True, redirectable=False)

    def __init__(
        self, echo: Callable[[str], None] = lambda _: None, on_terminal: Callable[[int], None] | None = None
    ) -> None:
        """To show the command to the user, `echo` gets each line, or `on_terminal` gets its terminal."""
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
        in_tree = step.works_on and type_of(step.works_on.version).is_tree
        folder = context.sandbox_dirs.start or (step.works_on.version.entry if step.works_on and in_tree else None)
        enter = f"cd {shlex.quote(str(folder))} || exit; " if folder else ""
        script = f"exec 2>&1\n{enter}{step.prompt}\n"  # its own line, so that syntax errors are redirected too
        # The command travels in a file, since an argument's length is limited.
        argv = (PROGRAM, str(context.sandbox_dirs.home / "command.sh"))
        files, terminal = {"command.sh": os.fsencode(script)}, self._on_terminal
        await context.spawn(Command(argv, home_files=files, tty=bool(terminal), on_terminal=terminal), on_line)
        return AgentResult(cost_usd=0)
