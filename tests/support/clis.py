"""One attempt of a real agent in a real sandbox, without the engine around it."""

import asyncio
import functools
import json
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from agentteam.agents import adapter_for
from agentteam.agents.adapter import AgentRequest
from agentteam.config import AgentConfig
from agentteam.model import AgentResult, StepDirs
from agentteam.sandboxes import profiles
from agentteam.sandboxes.launcher import launch
from agentteam.sandboxes.selftest import choose
from tests.support.tools import require

KINDS = ("claude", "codex", "gemini")
KEY = "made-up-key-5f1c9a"
KEYS = dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"), KEY)

sandbox = functools.cache(choose)


@dataclass
class Attempt:
    report: AgentResult
    work: Path
    activity: list[str]
    output: str
    refused_hosts: tuple[str, ...]


def pointed_at(stand_in, kind, **keys):
    require(kind)
    return AgentConfig(kind=kind, base_url=stand_in.url + ("/v1" if kind == "codex" else ""), **keys)


def effort_of(request):
    body = request.body
    if thinking := body.get("generationConfig", {}).get("thinkingConfig"):
        return str(thinking.get("thinkingLevel") or thinking["thinkingBudget"]).lower()
    return (body.get("output_config") or body["reasoning"])["effort"]


def has_web_tool(request):
    """Codex declares tools among the input for newer models, and nests some in another's description."""
    nested = [item for item in request.body.get("input", []) if item.get("type") == "additional_tools"]
    tools = json.dumps([request.body.get("tools"), nested])
    return bool(re.search("WebSearch|WebFetch|web_search|web_fetch|web__run|googleSearch", tools))


def attempt(folder, agent, prompt="Say hello.", *, files=None, environ=None, **options):
    """`files` are put in the working directory first."""
    root = Path(tempfile.mkdtemp(dir=folder))
    dirs = StepDirs(root / "work", root / "home")
    dirs.work.mkdir()
    dirs.home.mkdir()
    for name, content in (files or {}).items():
        (dirs.work / name).parent.mkdir(parents=True, exist_ok=True)
        (dirs.work / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    environ = {"PATH": os.environ["PATH"]} | (KEYS if environ is None else environ)
    return asyncio.run(_launch(dirs, agent, prompt, environ, **options))


async def _launch(dirs, agent, prompt, environ, system="", effort="medium", web=False):
    box, adapter = sandbox("auto"), adapter_for(agent)
    command = adapter.command(agent, AgentRequest(prompt, system, effort, web, box.sandbox_dirs(dirs)), environ)
    reader, activity, output = adapter.reader(agent), [], {"stdout": "", "stderr": ""}

    def on_output(stream, data):
        line = data.decode(errors="replace")
        output[stream] += line
        if stream == "stdout" and (doing := reader.feed(line)):
            activity.append(doing)
        return reader.finished

    limits = {"timeout": 200, "silence": 200}
    end = await launch(box, profiles.load("default"), dirs, command, on_output=on_output, environ=environ, **limits)
    report = reader.report(end.code, output["stderr"][-4000:])
    return Attempt(report, dirs.work, activity, "".join(output.values()), end.refused_hosts)
