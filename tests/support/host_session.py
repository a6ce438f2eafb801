"""One session of a real CLI as the host, whose mock model calls `review` and then waits for as long as it must.

Run it with the host's name, in a network of its own. It prints the requests that the model got, as JSON.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from agentteam.agents import CLIS
from agentteam.rehearsal import StandIn, script

ARGUMENTS = {"team": "ann", "verify": "judge"}


def next_call(request):
    """From the last status that the model has seen."""
    seen = re.findall(r"run\W+([0-9a-f]{8})\W+status\W+(\w+)", json.dumps(request.body))
    if not seen:
        return None if "Review my change." not in request.text or CALLS else ("review", ARGUMENTS)
    return ("wait", {"run": seen[-1][0]}) if seen[-1][1] == "running" else None


def as_claude(tool, arguments):
    return {"type": "tool_use", "id": f"toolu_{len(CALLS)}", "name": f"mcp__agentteam__{tool}", "input": arguments}


def as_codex(tool, arguments):
    code = f"text(await tools.mcp__agentteam__{tool}({json.dumps(arguments)}));"
    return {"type": "custom_tool_call", "name": "exec", "call_id": f"call_{len(CALLS)}", "input": code}


def patiently(next_calls):
    """Codex hands a slow script back unfinished."""

    def calls(request, behaviour):
        outputs = [item["output"] for item in request.body["input"] if item.get("type", "").endswith("_call_output")]
        waiting = outputs and script._wait(len(outputs), outputs[-1])
        return [waiting] if waiting else next_calls(request, behaviour)

    return calls


def as_gemini(tool, arguments):
    return {"functionCall": {"name": f"mcp_agentteam_{tool}", "args": arguments}}


CALLS = []


def replace_turns(module, spell):
    """The mock server's usual turns give way to the one call that is due."""

    def actions(request, *_):
        call = next_call(request) if "agentteam" in request.text else None
        CALLS.extend([call] if call else [])
        return [call] if call else []

    module.actions = actions
    module._tool_use = module._function_call = lambda call: spell(*call)
    return lambda request, _: [spell(*call) for call in actions(request)]


def command(host, url):
    if host == "claude":
        replace_turns(script, as_claude)
        env = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "made-up"}
        return ["claude", "--allowedTools", "mcp__agentteam", "-p"], env
    if host == "codex":
        script._next_calls = patiently(replace_turns(script, as_codex))
        provider = f'model_providers.api={{name="api", base_url="{url}/v1", env_key="HOST_KEY"}}'
        settings = ['model_provider="api"', provider, "analytics.enabled=false", "features.plugins=false"]
        settings.append('mcp_servers.agentteam.default_tools_approval_mode="approve"')
        words = [word for each in settings for word in ("-c", each)]
        return ["codex", "exec", "-m", CLIS["codex"].default_model, *words, "-"], {"HOST_KEY": "made-up"}
    replace_turns(script, as_gemini)
    file = Path.home() / ".gemini/settings.json"
    settings = json.loads(file.read_text()) | {"security": {"auth": {"selectedType": "gemini-api-key"}}}
    file.write_text(json.dumps(settings | {"privacy": {"usageStatisticsEnabled": False}}))
    env = {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": "made-up", "GEMINI_CLI_TRUST_WORKSPACE": "true"}
    return ["gemini", "--yolo", "-m", "gemini-2.5-pro"], env | {"GEMINI_CLI_NO_RELAUNCH": "true"}


if __name__ == "__main__":
    with StandIn(record=True) as stand_in:
        argv, env = command(sys.argv[1], stand_in.url)
        subprocess.run(argv, input=b"Review my change.", env=os.environ | env, stdout=sys.stderr, check=True)
    print(json.dumps({"calls": CALLS, "requests": [request.text for request in stand_in.requests]}))
