"""Any other program: persona and prompt on stdin, the step's folder as its working directory."""

import os
from pathlib import Path

from agentteam import paths
from agentteam.agents import failures, installation
from agentteam.agents.adapter import AgentRequest, Environ, NotReady, Readiness
from agentteam.config import AgentConfig
from agentteam.model import Access, AgentResult, Command, Failure
from agentteam.text import one_line

_KEPT = 1_000_000  # bytes of its output, as its last words


class AnyCommand:
    def ready(self, agent: AgentConfig, environ: Environ) -> Readiness:
        _resolve(agent, environ)
        price = "cost unknown" if agent.cost_per_call is None else f"${agent.cost_per_call:g} a call"
        pays = f"whoever pays for `{Path(agent.command[0]).name}` ({price})"
        return Readiness(agent.model, pays, free=agent.cost_per_call == 0)

    def command(self, agent: AgentConfig, request: AgentRequest, environ: Environ) -> Command:
        argv, access = _resolve(agent, environ)
        if agent.model:
            access |= Access(env={"AGENTTEAM_MODEL": agent.model})
        text = f"{request.system.rstrip()}\n\n{request.prompt}" if request.system.strip() else request.prompt
        return Command(argv, text.encode(errors="replace"), access=access, tty=agent.tty)

    def reader(self, agent: AgentConfig) -> "CommandReader":
        return CommandReader(agent)


def _resolve(agent: AgentConfig, environ: Environ) -> tuple[tuple[str, ...], Access]:
    name, search_path = agent.command[0], environ.get("PATH", "")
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
    for word in agent.command[1:]:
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


class CommandReader:
    finished = False  # only its exit tells

    def __init__(self, agent: AgentConfig) -> None:
        self._agent = agent
        self._kept = bytearray()

    def feed(self, line: str) -> str | None:
        self._kept += line[-_KEPT:].rstrip("\r\n").encode(errors="replace") + b"\n"
        del self._kept[:-_KEPT]
        return one_line(line) or None

    @property
    def _output(self) -> str:
        return self._kept.decode(errors="replace")

    def report(self, exit_code: int | None, stderr: str) -> AgentResult:
        return AgentResult(
            failure=None if exit_code == 0 else self._failure(exit_code, stderr),
            reply=self._output.strip(),
            model=self._agent.model,
            cost_usd=self._agent.cost_per_call,
        )

    def _failure(self, exit_code: int | None, stderr: str) -> Failure:
        name = Path(self._agent.command[0]).name
        if exit_code is None:
            return failures.explain("crash", name, "it was ended before it finished")
        last_words = failures.last_words(stderr) or failures.last_words(self._output)
        # A traceback mentions all sorts of things, so only plain notices from a vendor are told apart.
        kind = failures.kind_of(last_words)
        fix = "Wait until the allowance resets, or add credit." if kind == "quota" else ""
        message = f"it exited with status {exit_code}" + (f": {last_words}" if last_words else "")
        return failures.explain(kind if kind in ("quota", "overload") else "crash", name, message, fix)
