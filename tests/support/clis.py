"""One attempt of a real agent in a real sandbox, without the engine around it."""

import asyncio
import functools
import json
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from agentteam.agents import KINDS as REGISTERED
from agentteam.agents.base import ProcessEnd
from agentteam.agents.events import Activity
from agentteam.agents.prices import PriceList
from agentteam.agents.spending import Spending
from agentteam.config import AgentConfig
from agentteam.core.model import AgentResult, Member, Step, StepDirs
from agentteam.execution import view
from agentteam.execution.launcher import launch
from agentteam.execution.network.gateway import post_form, serve
from agentteam.execution.selftest import choose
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
    return AgentConfig(kind=kind, base_url=stand_in.url + REGISTERED[kind].base_path, **keys)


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


def attempt(folder, agent, prompt="Say hello.", *, files=None, environ=None, system="", effort=None, web=False):
    """`files` are put in the working directory first."""
    root = Path(tempfile.mkdtemp(dir=folder))
    dirs = StepDirs(root / "work", root / "home")
    dirs.work.mkdir()
    dirs.home.mkdir()
    for name, content in (files or {}).items():
        (dirs.work / name).parent.mkdir(parents=True, exist_ok=True)
        (dirs.work / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    environ = {"PATH": os.environ["PATH"]} | (KEYS if environ is None else environ)
    step = Step(member=Member(agent="x"), prompt=prompt, system=system, effort=effort, tools=("web",) if web else ())
    context = BareContext(step, dirs, environ)
    report = asyncio.run(agent.create().run(step, context))
    return Attempt(report, dirs.work, context.activity, "".join(context.output.values()), context.refused_hosts)


def api_call(agent, step, work, environ=None):
    """The prompt as sent, and the result."""
    context = BareContext(step, StepDirs(work, work), environ or {})
    report = asyncio.run(agent.create().run(step, context))
    return context.prompt, report


class BareContext:
    """Gives an agent the prompt as written, and stores nothing."""

    def __init__(self, step, dirs, environ):
        self.prompt, self.dirs, self.environ = step.prompt, dirs, environ
        self.activity, self.output, self.refused_hosts = [], {"stdout": "", "stderr": ""}, ()
        self._activity, self.spending, self.conversation = Activity(), Spending(), None

    @property
    def sandbox_dirs(self):
        return sandbox("auto").sandbox_dirs(self.dirs)

    def briefing(self):
        return self.prompt

    def record_prompt(self, prompt):
        self.prompt = prompt

    def record_reply(self, reply, secret):
        self.output["stdout"] = reply

    def record_conversation(self, conversation):
        pass

    def gateway(self, route):
        return serve(route, self.environ, PriceList(), self.spending)

    def post_form(self, url, form):
        return post_form(url, form, self.environ)

    def emit(self, event):
        self.activity += filter(None, [self._activity.after(event)])

    async def spawn(self, command, on_line):
        def on_output(stream, data):
            line = data.decode(errors="replace")
            self.output[stream] += line
            return stream == "stdout" and on_line(line)

        options = {"timeout": 200, "silence": 200, "on_output": on_output, "environ": self.environ}
        end = await launch(sandbox("auto"), view.load("default"), self.dirs, command, **options)
        self.refused_hosts = end.refused_hosts
        return ProcessEnd(end.code, self.output["stderr"][-4000:])
