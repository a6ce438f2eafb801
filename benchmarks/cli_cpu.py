"""CPU time of one rehearsed step on each CLI: with agentteam's settings, against the CLI's defaults.

Both sides run in the same sandbox against the mock server, and do the same work.
Usage: python benchmarks/cli_cpu.py [REPEATS]
"""

import asyncio
import json
import re
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from agentteam.agents import CLIS
from agentteam.agents.accounts import host
from agentteam.agents.base import Environ
from agentteam.agents.cli import CliRequest
from agentteam.agents.contract import brief
from agentteam.config import AgentConfig, Config
from agentteam.core.model import Access, Command, Contract, Step, StepDirs
from agentteam.execution import view
from agentteam.execution.backends import Sandbox
from agentteam.execution.launcher import launch
from agentteam.execution.selftest import choose
from agentteam.rehearsal import StandIn, redirect

STEP = Step(member=None, prompt="Analyse the question.", contract=Contract(writes=("analysis.md",)))
PROMPT = brief(STEP, ["inbox/question.txt"])
TIMED = ("/bin/bash", "-c", '"$@"; times >&2', "bash")  # from inside, as a sandbox hides its children's time


def at_defaults(agent: AgentConfig, environ: Environ) -> Command:
    """The command on PATH, with only what it needs to reach the mock server and to work unattended."""
    cli, url, files = CLIS[agent.kind], agent.base_url or "", {}
    if agent.kind == "claude":
        flags = "-p --output-format stream-json --verbose --allowedTools Bash,Read,Write,Edit"
        env = {"ANTHROPIC_API_KEY": "made-up", "ANTHROPIC_BASE_URL": url}
    elif agent.kind == "codex":
        flags = "exec --json --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox"
        env = {"CODEX_API_KEY": "made-up"}
        provider = f'{{ name = "api", base_url = "{url}", env_key = "CODEX_API_KEY" }}'
        files[".codex/config.toml"] = f'model_provider = "api"\nmodel_providers.api = {provider}\n'.encode()
    else:
        flags = "--output-format stream-json --approval-mode yolo --skip-trust"
        env = {"GEMINI_API_KEY": "made-up", "GOOGLE_GEMINI_BASE_URL": url}
        settings = {"security": {"auth": {"selectedType": "gemini-api-key"}}}
        files[".gemini/settings.json"] = json.dumps(settings).encode()
    program = cli.program(environ)
    access = program.access | Access(env=env, hosts=(host(url),))
    return Command((*program.argv, *flags.split(), "--model", cli.default_model), PROMPT.encode(), files, access)


def cpu_seconds(sandbox: Sandbox, agent: AgentConfig, environ: Environ, ours: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        dirs = StepDirs(Path(folder, "work"), Path(folder, "home"))
        dirs.home.mkdir()
        (dirs.work / "inbox").mkdir(parents=True)
        (dirs.work / "inbox/question.txt").write_text("What is six times seven?")
        request = CliRequest(PROMPT, "", "medium", False, sandbox.sandbox_dirs(dirs))
        cli = CLIS[agent.kind](agent)
        command = cli.command(request, cli.account(environ), environ) if ours else at_defaults(agent, environ)
        timed, lines = replace(command, argv=TIMED + command.argv), []

        def keep(stream: str, line: bytes) -> bool:
            if stream == "stderr":
                lines.append(line.decode(errors="replace"))
            return False

        profile = view.load("default")
        asyncio.run(launch(sandbox, profile, dirs, timed, timeout=120, silence=120, on_output=keep, environ={}))
        if not (dirs.work / "analysis.md").exists():
            sys.exit(f"{agent.kind} did not do the step:\n{''.join(lines)}")
    return sum(60 * int(minutes) + float(seconds) for minutes, seconds in re.findall(r"(\d+)m([\d.]+)s", lines[-1]))


def main(repeats: int) -> None:
    sandbox, rows = choose("auto"), {}
    with StandIn() as stand_in:
        config, environ = redirect(Config(agents={kind: AgentConfig(kind=kind) for kind in CLIS}), stand_in.url)
        for kind, agent in config.agents.items():
            pairs = [[cpu_seconds(sandbox, agent, environ, ours) for ours in (False, True)] for _ in range(repeats)]
            rows[kind] = [statistics.median(side) for side in zip(*pairs, strict=True)]
    rows["sum"] = [sum(side) for side in zip(*rows.values(), strict=True)]
    print(f"{'':8}{'defaults':>10}{'agentteam':>11}{'ratio':>7}   (CPU seconds, median of {repeats})")
    for name, (usual, ours) in rows.items():
        print(f"{name:8}{usual:10.2f}{ours:11.2f}{ours / usual:7.2f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 7)
