"""One attempt of a real agent in a real sandbox, without the engine around it."""

import asyncio
import functools
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from agentteam.agents import adapter_for
from agentteam.agents.adapter import Request
from agentteam.config import Agent
from agentteam.model import Access, Places, Report
from agentteam.sandboxes import profiles
from agentteam.steps.canary import choose
from agentteam.steps.launch import launch
from tests.support.tools import require

KINDS = ("claude", "codex", "gemini")
KEY = "made-up-key-5f1c9a"
KEYS = dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"), KEY)

sandbox = functools.cache(choose)


@dataclass
class Attempt:
    report: Report
    work: Path
    activity: list[str]
    output: str
    refused_hosts: tuple[str, ...]


def pointed_at(stand_in, kind, **keys):
    require(kind)
    return Agent(kind=kind, base_url=stand_in.url + ("/v1" if kind == "codex" else ""), **keys)


def attempt(folder, agent, prompt="Say hello.", *, files=None, environ=None, **options):
    """`files` are put in the working directory first."""
    root = Path(tempfile.mkdtemp(dir=folder))
    places = Places(root / "work", root / "home")
    places.work.mkdir()
    places.home.mkdir()
    for name, content in (files or {}).items():
        (places.work / name).parent.mkdir(parents=True, exist_ok=True)
        (places.work / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    environ = {"PATH": os.environ["PATH"]} | (KEYS if environ is None else environ)
    return asyncio.run(_launch(places, agent, prompt, environ, **options))


async def _launch(
    places, agent, prompt, environ, system="", effort="medium", web=False, back_end="auto", until=None, extra=None
):
    box, adapter = sandbox(back_end), adapter_for(agent)
    command = adapter.command(agent, Request(prompt, system, effort, web, box.seen(places)), environ)
    command = replace(command, access=command.access | (extra or Access()))
    reader, activity, output = adapter.reader(agent), [], {"stdout": "", "stderr": ""}

    def on_output(stream, data):
        line = data.decode(errors="replace")
        output[stream] += line
        if stream == "stdout" and (doing := reader.feed(line)):
            activity.append(doing)
        return reader.finished or bool(until and until in line)

    limits = {"timeout": 200, "silence": 200}
    end = await launch(box, profiles.load("default"), places, command, on_output=on_output, environ=environ, **limits)
    report = reader.report(end.code, output["stderr"][-4000:])
    return Attempt(report, places.work, activity, "".join(output.values()), end.refused_hosts)
