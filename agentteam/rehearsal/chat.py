"""The Chat Completions API, as `api` agents use it, and agents with a shell tool, such as OpenCode."""

import json
import re
from typing import Any

from agentteam.rehearsal.examples import NOTICE, example
from agentteam.rehearsal.exchange import USAGE, Request, Response, Script
from agentteam.rehearsal.turns import actions


def respond(request: Request, script: Script) -> Response:
    call = _shell_call(request, script)
    said = {"role": "assistant"} | ({"tool_calls": [call]} if call else {"content": _content(request, script)})
    finish = "tool_calls" if call else "stop"
    head = {"id": "chatcmpl-rehearsal", "created": 0, "model": script.served_model or request.model}
    usage = {
        "prompt_tokens": USAGE.input,
        "prompt_tokens_details": {"cached_tokens": USAGE.cached},
        "completion_tokens": USAGE.output,
        "total_tokens": USAGE.input + USAGE.output,
    }
    if not request.body.get("stream"):
        choice = {"index": 0, "message": said, "finish_reason": finish}
        return Response(head | {"object": "chat.completion", "choices": [choice], "usage": usage})
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": said, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
        {"choices": [], "usage": usage},
    ]
    return Response(events=[*(head | {"object": "chat.completion.chunk"} | each for each in chunks), "[DONE]"])


def _shell_call(request: Request, script: Script) -> dict[str, Any] | None:
    """This turn's actions, as one call of the tool that runs a `command`."""
    tools, messages = (each["function"] for each in request.body.get("tools") or ()), request.body["messages"]
    shell = next((tool for tool in tools if re.search("bash|shell", tool["name"]) and _takes_a_command(tool)), None)
    contents = (message["content"] for message in messages if message["role"] == "user")
    said = (it if isinstance(it, str) else "\n".join(part.get("text", "") for part in it) for it in contents)
    turn = sum(message["role"] == "tool" for message in messages)
    if not (shell and (todo := actions(request, script, said, turn))):
        return None
    parameters = shell["parameters"]
    arguments = {name: example(parameters["properties"][name]) for name in parameters.get("required", ())}
    arguments["command"] = "\n".join(action.as_shell() for action in todo)
    function = {"name": shell["name"], "arguments": json.dumps(arguments)}
    return {"index": 0, "id": f"call_{turn}", "type": "function", "function": function}


def _takes_a_command(tool: dict[str, Any]) -> bool:
    return "command" in tool.get("parameters", {}).get("properties", {})


def _content(request: Request, script: Script) -> str:
    schema = request.body.get("response_format", {}).get("json_schema", {}).get("schema")
    if not (schema and script.meet_contract):
        return script.reply
    # No field's name has a dot in it, so those that have are files.
    return json.dumps({name: NOTICE if "." in name else value for name, value in example(schema).items()})
