"""Any other program: persona and prompt on stdin, the step's folder as its working directory."""

import asyncio
import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from agentteam.agents import acp_session, failures
from agentteam.agents.base import Agent, Capabilities, Context, Environ, NotReady, ProcessEnd, Readiness
from agentteam.agents.events import Event, Record, json_record
from agentteam.agents.settings import AgentSettings
from agentteam.core import paths
from agentteam.core.model import Access, AgentResult, Command, Failure, Step
from agentteam.inputs import installation, type_of

# MERGED: Any other program: persona and prompt on stdin, the step's folder as its working directory.


_KEPT = 1_000_000  # bytes of its output, as its last words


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
            return False  # only its exit tells

        end = await context.spawn(self._command(step, context), on_line)
        output = kept.decode(errors="replace")
        return AgentResult(
            failure=None if end.code == 0 else self._failure(end, output),
            reply=output.strip(),
            model=settings.model,
            cost_usd=settings.cost_per_call,
        )

    def _command(self, step: Step, context: Context) -> Command:
        """With the persona and the prompt as its stdin."""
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
        # A traceback mentions all sorts of things, so only plain notices from a vendor are told apart.
        cause = failures.classify(last_words)
        kind = cause.kind if cause and cause.kind in ("quota", "overload") else "crash"
        message = f"it exited with status {end.code}" + (f": {last_words}" if last_words else "")
        return failures.explain(kind, program, message, failures.WAIT_OR_PAY if kind == "quota" else "")


def _resolve(settings: AgentSettings, environ: Environ) -> tuple[tuple[str, ...], Access]:
    name, search_path = settings.command[0], environ.get("PATH", "")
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
    for word in settings.command[1:]:
        flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
        file = _file(value)
        argv.append(f"{flag}{equals}{file}" if file else word)
        access |= Access(mounts=installation.script_files(file) if file else ())
    return tuple(argv), access


def _file(word: str) -> Path | None:
    """The existing file that a word names. A relative path starts from the configuration's folder."""
    path = os.path.join(paths.config_file().parent, os.path.expanduser(word))
    if not word or path.startswith(("/dev/", "/proc/", "/sys/")) or not os.path.isfile(path):
        return None
    return Path(path).resolve()


# MERGED: `kind: acp`. It is found and sandboxed like a command agent, and works in its folder with its own tools.


_STDIN = ".agentteam-acp"  # a named pipe in the step's home, which every sandbox shows


class AcpAgent(CommandAgent):
    name = "acp"
    own_keys = ("cost_per_call",)
    required_keys: ClassVar[Mapping[str, str]] = {"command": "[opencode, acp]"}

    @classmethod
    def parse(cls, record: Record) -> list[Event] | None:
        return acp_session.events(record)

    async def run(self, step: Step, context: Context) -> AgentResult:
        from agentteam.agents.acp_session import Session  # the library is slow to import

        settings, command, turn = self.settings, self._command(step, context), acp_session.Turn()
        program = Path(settings.command[0]).name
        script = f'exec "$@" < {shlex.quote(str(context.sandbox_dirs.home / _STDIN))}'

        def on_line(line: str) -> bool:
            record = json_record(line) or {}
            for event in turn.take(record):
                context.emit(event)
            return session.receive(record)

        async with Session(program, context.dirs.home / _STDIN) as session:
            prompt, folder = command.stdin.decode(), context.sandbox_dirs.work
            talk = asyncio.create_task(session.prompt(prompt, folder, settings.model))
            try:
                piped = replace(command, argv=("/bin/sh", "-c", script, "sh", *command.argv), stdin=b"")
                end = await context.spawn(piped, on_line)
                session.end_of_output()
                failure = await talk
            except ConnectionError:
                failure = self._failure(end, "It gave no answer in the Agent Client Protocol")
            finally:
                talk.cancel()
        return AgentResult(
            failure=failure,
            reply=turn.reply.strip(),
            model=settings.model,
            tokens=turn.tokens,
            cost_usd=turn.cost_usd if settings.cost_per_call is None else settings.cost_per_call,
        )


# MERGED: A `run` phase's shell command, which stands where an agent would.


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
        in_tree = step.works_on and type_of(step.works_on.version).is_tree
        enter = f"cd {shlex.quote(step.works_on.version.entry)} || exit; " if step.works_on and in_tree else ""
        script = f"exec 2>&1\n{enter}{step.prompt}\n"  # apart, or a syntax error would miss the output
        # The command travels in a file, since an argument's length is limited.
        argv = (PROGRAM, str(context.sandbox_dirs.home / "command.sh"))
        files, terminal = {"command.sh": os.fsencode(script)}, self._on_terminal
        await context.spawn(Command(argv, home_files=files, tty=bool(terminal), on_terminal=terminal), on_line)
        return AgentResult(cost_usd=0)
