"""Searching and fetching, by the real CLIs through the gateway."""

import json
from dataclasses import replace

import pytest

from agentteam.rehearsal import Response, Script, script
from tests.support import vendor_proxy
from tests.support.clis import KEYS, KINDS
from tests.support.project import steps
from tests.support.tools import require

FOUND, PAGE = "What the search found.", "What the page says."
SITE = "platform.claude.com"  # any name that the proxy has a certificate for
ONE_CALL = Script(["replaced"], meet_contract=False)


def calling(reply, old, new):
    """The mock server's call of a shell, turned into a call of another tool."""
    text = json.dumps(reply.events)
    for before, after in zip(old, new, strict=True):
        text = text.replace(json.dumps(before)[1:-1], json.dumps(after)[1:-1])
    return replace(reply, events=json.loads(text))


def claude(request):
    tools = [tool.get("type") or tool["name"] for tool in request.body.get("tools", ())]
    if "Bash" not in tools:  # the search itself, or the summary of a page
        reply = script.messages(request, Script(reply=FOUND if tools else PAGE * (PAGE in request.text)))
        reply.events[-2]["usage"]["server_tool_use"] = {"web_search_requests": len(tools)}
        return reply
    reply = script.messages(request, Script(["replaced"] * 2, meet_contract=False))
    fetch = ("WebFetch", json.dumps({"url": f"https://{SITE}/page", "prompt": "Read it."}))
    call = fetch if FOUND in request.text else ("WebSearch", json.dumps({"query": "anything"}))
    return calling(reply, ("Bash", json.dumps({"command": "replaced"})), call)


def codex(request):
    if request.path.endswith("/alpha/search"):
        return Response({"output": FOUND})
    reply = script.responses(request, ONE_CALL)
    search = 'text(await tools.web__run({search_query: [{q: "anything"}]}));'
    return calling(reply, ['await run("replaced");'], [search])


def gemini(request):
    if request.path.endswith(":generateContent"):
        last = script.generate_content(request, Script(reply=FOUND)).events[-1]
        last["candidates"][0]["groundingMetadata"] = {"webSearchQueries": ["anything"]}
        return Response(last)
    return calling(
        script.generate_content(request, ONE_CALL), ("run_shell_command", "command"), ("google_web_search", "query")
    )


def answer(request):
    if request.headers["host"] == SITE:
        return Response(PAGE)
    return {"anthropic": claude, "openai": codex, "google": gemini}[request.vendor](request)


def test_each_cli_searches_and_claude_fetches_and_the_searches_are_paid_for(project, monkeypatch):
    for kind in KINDS:
        require(kind)
    project.write("w.yaml", "phases: [{name: a, ask: [claude, codex, gemini], tools: [web], prompt: Look it up.}]")
    project.agent("claude", hosts=[SITE])
    with vendor_proxy.serve(project.folder) as proxy:
        for name, value in (KEYS | proxy.environ).items():
            monkeypatch.setenv(name, value)
        proxy.stand_in.answer = answer
        run = project.json("run", "w.yaml")
    last = {request.vendor: request.text for request in proxy.seen if request.headers["host"] != SITE}
    assert [FOUND in text for text in last.values()] == [True] * 3
    assert PAGE in last["anthropic"]
    assert [(step["searched"], step["refused_hosts"]) for step in steps(run)] == [(True, [])] * 3
    # Tokens and searches. Gemini searches with a smaller model, and Codex's search has no tokens.
    costs = {"claude": 5 * 0.00348 + 0.01, "codex": 2 * 0.00696 + 0.01, "gemini": 2 * 0.00188 + 0.00047 + 0.014}
    assert {step["agent"]: step["cost_usd"] for step in steps(run)} == pytest.approx(costs)
