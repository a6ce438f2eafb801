"""ACP agents: the manual's recipes on the real programs, and a scripted agent for what those can't be made to do."""

import json
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest
import yaml

from agentteam import agents
from agentteam.rehearsal import Script, StandIn
from tests.support.clis import KEY
from tests.support.cluster import running
from tests.support.project import eventually, steps, text_of
from tests.support.tools import linux_only, require

MANUAL = (Path(__file__).parents[2] / "docs/agents.md").read_text().partition("## ACP agents")[2]
ONE_STEP = "phases: [{name: a, ask: mine, prompt: Hello, retries: 0}]"
# It answers the greeting, and at the prompt runs the Python in its argument.
SCRIPTED = """
import json, sys
def send(**message): print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)
def update(**fields): send(method="session/update", params={"sessionId": "s", "update": fields})
def say(text): update(sessionUpdate="agent_message_chunk", content={"type": "text", "text": text})
def ask(method, **params):
    send(id="mine", method=method, params={"sessionId": "s", **params})
    return json.loads(sys.stdin.readline())
def end(reason="end_turn", **more): send(id=request["id"], result={"stopReason": reason, **more})
def fail(code, message): send(id=request["id"], error={"code": code, "message": message})
MODELS = {"id": "m", "name": "Model", "category": "model", "type": "select", "currentValue": "a",
          "options": [{"value": "a", "name": "small"}, {"value": "b", "name": "large"}]}
chosen = "a"
print("A banner that is no JSON.", flush=True)
while line := sys.stdin.readline():
    request = json.loads(line)
    chosen = request["params"].get("value", chosen)
    if request["method"] == "session/prompt":
        exec(sys.argv[1])
    else:
        send(id=request["id"], result={"protocolVersion": 1, "sessionId": "s", "configOptions": [MODELS]}, error=None)
"""


def scripted_agent(project, code, **keys):
    script = project.write("agent.py", SCRIPTED)
    project.agent("mine", kind="acp", command=[sys.executable, str(script), code], **keys)
    project.write("w.yaml", ONE_STEP)


def follow_the_manual(project, monkeypatch, url):
    local = MANUAL.replace("https://api.example.com", url).replace("[api.example.com]", f'["{url[7:]}"]')
    project.configure(**yaml.safe_load(re.search(r"```yaml\n(.*?)```", local, re.DOTALL)[1]))
    for word in shlex.split(re.search(r"```console\n(.*?)```", local, re.DOTALL)[1]):
        if word != "export":
            monkeypatch.setenv(*word.split("=", 1))
    for program in ("opencode", "qwen"):
        require(program)


def test_claude_code_opencode_and_qwen_code_finish_explore(project, monkeypatch):
    with StandIn(Script(commands=["echo tool-$((6 * 7))"]), record=True) as stand_in:
        follow_the_manual(project, monkeypatch, stand_in.url)
        project.agent("claude", base_url=stand_in.url, key_env="OPENAI_API_KEY")
        run = project.json("run", "explore", "--set", "question=Why?", "--set", "members=claude,opencode,qwen")
    assert [step["status"] for step in steps(run)] == ["ok"] * 4
    for step in steps(run, "explore")[1:]:
        assert "rehearsal" in text_of(step, "analysis.md") and step["tokens"]["cached"] * 2.5 == step["tokens"]["input"]
        lines = (Path(step["folder"]) / "transcript.txt").read_text().splitlines()
        events = [event for line in lines for event in agents.parse(line)]
        assert any(event.kind == "tool_call" and "echo tool-" in event.text for event in events)
        assert any(event.kind == "tool_output" and "tool-42" in event.text for event in events)
    chats = [request for request in stand_in.requests if request.path.endswith("/chat/completions")]
    assert {(request.model, request.headers["authorization"]) for request in chats} == {("large", "Bearer your-key")}


@linux_only
def test_ctrl_c_ends_a_real_agent_and_its_tool(project, monkeypatch):
    with StandIn(Script(commands=["sleep 77.25"])) as stand_in:
        follow_the_manual(project, monkeypatch, stand_in.url)
        project.write("w.yaml", ONE_STEP.replace("mine", "opencode"))
        with project.spawn("run", "w.yaml") as process:
            eventually(lambda: running("sleep", "77.25") or process.poll() is not None, 120)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
    assert not running("sleep", "77.25")


@pytest.mark.parametrize("sandbox", [pytest.param("landlock", marks=linux_only), "auto", "none"])
def test_nothing_is_read_written_or_run_for_an_agent(project, sandbox):
    mine = project.write("mine.txt", "private")
    code = f"""
asked = [ask("fs/read_text_file", path="{mine}"), ask("fs/write_text_file", path="{mine}", content="x")]
asked.append(ask("terminal/create", command="true"))
options = [{{"optionId": kind, "name": kind, "kind": kind}} for kind in ("reject_once", "allow_always", "allow_once")]
asked.append(ask("session/request_permission", toolCall={{"toolCallId": "1"}}, options=options))
say(json.dumps(asked)); end()
"""
    scripted_agent(project, code)
    *refused, allowed = json.loads(text_of(steps(project.json("run", "w.yaml", "--sandbox", sandbox))[0], "reply.md"))
    assert [answer["error"]["code"] for answer in refused] == [-32601] * 3
    assert (allowed["result"]["outcome"]["optionId"], mine.read_text()) == ("allow_once", "private")


def test_the_model_is_chosen_and_usage_is_recorded(project):
    code = """
update(sessionUpdate="new_to_us"); update(sessionUpdate="agent_message_chunk", content=7); say("model "); say(chosen)
update(sessionUpdate="usage_update", used=1, size=2, cost={"amount": 0.25, "currency": "USD"})
end(usage={"inputTokens": 60, "cachedReadTokens": 40, "outputTokens": 5, "thoughtTokens": 2, "totalTokens": 107})
"""
    scripted_agent(project, code, model="large")
    [step] = steps(project.json("run", "w.yaml"))
    assert (text_of(step, "reply.md"), step["cost_usd"]) == ("model b", 0.25)
    assert step["tokens"] == {"input": 100, "cached": 40, "output": 7}


def test_gemini_cli_over_acp_works_with_the_model_that_was_asked_for(project, monkeypatch):
    require("gemini")
    with StandIn(record=True) as stand_in:
        variables = {"GEMINI_API_KEY": KEY, "GOOGLE_GEMINI_BASE_URL": stand_in.url, "GEMINI_CLI_NO_RELAUNCH": "true"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        command = ["gemini", "--acp", "--skip-trust"]
        project.agent("mine", kind="acp", command=command, env=list(variables), hosts=[stand_in.url[7:]])
        project.write("w.yaml", ONE_STEP.replace("mine", "mine/gemini-2.5-pro"))
        project.json("run", "w.yaml")
    assert {request.model for request in stand_in.requests} == {"gemini-2.5-pro"}


def test_an_agent_without_a_choice_of_model_is_not_asked_under_a_models_name(project):
    scripted_agent(project, "say('Paid for.'); end()", model="large")
    project.write("agent.py", SCRIPTED.replace("[MODELS]", "[]"))
    assert "offers no choice of model" in project.json("run", "w.yaml", code=4)["reason"]


@pytest.mark.parametrize(
    ("code", "keys", "kind", "exit_code"),
    [
        ("fail(-32000, 'Authentication required')", {}, "auth", 4),
        ("fail(-32603, '429 Rate limit reached')", {}, "overload", 1),
        ("fail(-32603, 'Internal error: no such tool')", {}, "crash", 1),
        ("fail(-32603, 'Internal error: ContextOverflowError')", {}, "refused", 1),
        ("fail(-32603, 'Internal error: The server had an error.')", {}, "overload", 1),
        ("end('refusal')", {}, "refused", 1),
        ("say('Half'); end('max_tokens')", {}, "crash", 1),
        ("end('unheard of')", {}, "crash", 1),
        ("say('Half'); sys.exit(0)", {}, "crash", 1),
        ("end()", {"model": "huge"}, "model", 4),
    ],
)
def test_a_bad_end_is_no_answer(project, code, keys, kind, exit_code):
    scripted_agent(project, code, **keys)
    assert steps(project.json("run", "w.yaml", code=exit_code))[0]["error_kind"] == kind


def test_a_program_that_never_speaks_times_out(project):
    project.agent("mine", kind="acp", command=["sleep", "100"])
    project.write("w.yaml", ONE_STEP.replace("retries", "timeout: 1s, retries"))
    assert steps(project.json("run", "w.yaml", code=1))[0]["error_kind"] == "timeout"
