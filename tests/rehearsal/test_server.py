"""The mock server meets any contract through each CLI, and fails when told to."""

import http.client
import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from collections import Counter

import jsonschema
import pytest
from PIL import Image

from agentteam.agents import contract
from agentteam.agents.contract import brief
from agentteam.config import AgentConfig, Config, Grants
from agentteam.core.model import Contract, InputVersion, Step, WorkingCopy
from agentteam.rehearsal import Request, Script, StandIn, example, faults, redirect
from agentteam.rehearsal.script import actions, picture
from tests.support.clis import attempt, pointed_at

CONTRACT = Contract(
    writes=("it's here.md", "deep/er/notes.txt", "deep/chart.jpg"),
    returns={
        "right": "boolean",
        "confidence": "fraction",
        "answer": "text",
        "findings": [{"line": "number", "severity": "low | high"}],
        "votes": "ballot",
    },
    labels=("A", "B", "C"),
)
HELLO = {"model": "any", "stream": True, "messages": [{"role": "user", "content": "Hello."}]}


def editing(entry, kind, **keys):
    copy = WorkingCopy(version=InputVersion(name="input", kind=kind, entry=entry), keep=True)
    return Step(member=None, prompt="Improve it.", works_on=copy, **keys)


def post(url, body=HELLO, timeout=30):
    try:
        with urllib.request.urlopen(url, json.dumps(body).encode(), timeout) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


@pytest.mark.parametrize(
    ("kind", "model"), [("claude", None), ("codex", None), ("codex", "gpt-5.5"), ("codex", "gpt-5.4"), ("gemini", None)]
)
def test_each_cli_reads_its_inbox_and_meets_its_contract(kind, model, tmp_path):
    original = picture("image.png", "first")
    files = {"image.png": original, "inbox/a b.txt": "inbox-words", "inbox/tree/leaf.txt": "x"}
    prompt = brief(editing("image.png", "image", contract=CONTRACT), ["inbox/a b.txt", "inbox/tree/"])
    with StandIn(record=True) as stand_in:
        done = attempt(tmp_path, pointed_at(stand_in, kind, model=model), prompt, files=files)
    assert done.report.failure is None
    assert "rehearsal" in done.report.reply
    _, after_reading, _ = stand_in.requests
    assert all(words in after_reading.text for words in ("inbox-words", "leaf.txt", "iVBORw0KGgo"))
    assert all("rehearsal" in (done.work / name).read_text() for name in CONTRACT.writes[:2])
    assert Image.open(done.work / "deep/chart.jpg").format == "JPEG"
    assert Image.open(done.work / "image.png").format == "PNG"
    assert (done.work / "image.png").read_bytes() != original
    assert contract.parse((done.work / "result.json").read_text(), CONTRACT)["right"] is True


@pytest.mark.parametrize(
    "output",
    [
        "Chunk ID: 1\nWall time: 10 seconds\nProcess running with session ID 7\nOutput:\n",
        [{"type": "input_text", "text": "Script running with cell ID 7\nWall time 30 seconds\nOutput:\n"}],
    ],
)
def test_a_slow_command_of_codex_is_waited_for(output):
    body = {"model": "any", "input": [{"type": "function_call_output", "call_id": "call_0_a", "output": output}]}
    with StandIn() as stand_in:
        _, stream = post(stand_in.url + "/v1/responses", body)
    assert ('"write_stdin"' if isinstance(output, str) else '"wait"') in stream


@pytest.mark.parametrize(
    ("entry", "kind", "changed"), [("draft.txt", "text", "draft.txt"), ("repo", "git", "repo/REHEARSAL.md")]
)
def test_an_edited_input_changes_in_every_round(entry, kind, changed, tmp_path):
    (tmp_path / "repo").mkdir()
    (write,) = actions(Request("", {}, {}), Script(), [brief(editing(entry, kind), [])], 1)
    for rounds in (1, 2):
        subprocess.run(write.subject, shell=True, cwd=tmp_path, check=True)
        assert (tmp_path / changed).read_text().count("rehearsal") == rounds


def test_the_image_tool_is_used_when_there_is_one():
    prompt = brief(editing("image.png", "image", tools=("image",)), [])
    (look,), (edit,), done = (actions(Request("", {}, {}), Script(), [prompt], turn) for turn in range(3))
    assert (look.verb, look.subject, done) == ("look", "image.png", [])
    assert edit.subject.startswith("edit-image --from image.png --to image.png ")
    drawing = Step(member=None, prompt="Draw.", contract=Contract(writes=("new.png",)), tools=("image",))
    (draw,) = actions(Request("", {}, {}), Script(), [brief(drawing, [])], 0)
    assert draw.subject.startswith("edit-image --to new.png ")


def test_an_example_fits_its_schema():
    schema = contract.json_schema(CONTRACT.returns, CONTRACT.labels)
    record = example(schema)
    jsonschema.validate(record, schema)
    assert [vote["credits"] for vote in record["votes"].values()] == [50, 33, 16]
    assert (record["confidence"], record["answer"], len(record["findings"])) == (0.9, "rehearsal", 1)


def test_faults_come_as_scripted():
    with StandIn(faults=faults.in_order("overload", "cut", "stall")) as stand_in:
        url = stand_in.url + "/v1/messages"
        assert post(url)[0] == 529
        with pytest.raises(http.client.IncompleteRead):
            post(url)
        with pytest.raises(TimeoutError):
            post(url, timeout=0.3)
        assert "message_stop" in post(url)[1]
        assert [post(url, [1])[0], post(url, {})[0], post(stand_in.url + "/other")[0]] == [400, 400, 404]
    assert stand_in.requests == []


def test_a_seed_repeats_its_share_of_faults():
    first, again, other = ([pick(None) for _ in range(1000)] for pick in (faults.transient(0.2, n) for n in (1, 1, 2)))
    assert first == again != other
    assert set(first) == {None, *faults.TRANSIENT}
    assert 760 < Counter(first)[None] < 840


def test_alone_it_explains_a_port_that_is_taken():
    with StandIn() as stand_in:
        command = [sys.executable, "-m", "agentteam.rehearsal", "--port", stand_in.url.rpartition(":")[2]]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "Check --port" in done.stderr) == (2, True)


def test_a_rehearsal_has_no_way_to_an_account(monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN", "CODEX_HOME", "HTTPS_PROXY", "MINE"):
        monkeypatch.setenv(name, "the-users")
    grants = {"env": ["MINE"], "hosts": ["example.com"], "profile": "open"}
    agents = {
        "claude": AgentConfig(kind="claude", auth="login", **grants),
        "router": AgentConfig(kind="api", base_url="https://example.com/v1", key_env="MINE"),
        "mine": AgentConfig(kind="command", command=["true"], mounts=["/opt"], **grants),
    }
    config, environ = redirect(Config(agents=agents, sandbox=Grants(**grants)), "http://127.0.0.1:1")
    assert not any(word in config.model_dump_json() for word in ("MINE", "example.com", "open", "login"))
    assert config.agents["mine"].mounts == ("/opt",)
    assert config.image_tool.base_url == "http://127.0.0.1:1"
    assert environ.keys() == {"PATH", "LANG", config.agents["router"].key_env}
    assert environ["PATH"] == os.environ["PATH"]
