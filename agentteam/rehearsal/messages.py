"""Anthropic's Messages API, as Claude Code uses it."""

import json
import uuid
from typing import Any

from agentteam.rehearsal.exchange import USAGE, Request, Response, Script
from agentteam.rehearsal.turns import Action, actions


def respond(request: Request, script: Script) -> Response:
    heard = [_blocks(message) for message in request.body["messages"] if message["role"] == "user"]
    said = [block["text"] for blocks in heard for block in blocks if block["type"] == "text"]
    turn = sum(any(block["type"] == "tool_result" for block in blocks) for blocks in heard)
    calls = [_call(action) for action in actions(request, script, said, turn)]
    message = {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": script.served_model or request.model,
        "content": calls or [{"type": "text", "text": script.reply}],
        "stop_reason": "tool_use" if calls else "end_turn",
        "stop_sequence": None,
        "usage": {
            "input_tokens": USAGE.input - USAGE.cached,
            "cache_read_input_tokens": USAGE.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": USAGE.output,
        },
    }
    # After a broken stream the CLI asks again without streaming.
    return Response(events=_stream(message)) if request.body.get("stream") else Response(message)


def _blocks(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _call(action: Action) -> dict[str, Any]:
    name, arguments = {
        "read": ("Read", {"file_path": action.subject}),
        "look": ("Read", {"file_path": action.subject}),
        "write": ("Write", {"file_path": action.subject, "content": action.content}),
        "shell": ("Bash", {"command": action.subject}),
    }[action.verb]
    return {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": name, "input": arguments}


def _stream(message: dict[str, Any]) -> list[dict[str, Any]]:
    opening = {"content": [], "stop_reason": None, "usage": message["usage"] | {"output_tokens": 1}}
    events: list[dict[str, Any]] = [{"type": "message_start", "message": message | opening}]
    for index, block in enumerate(message["content"]):
        if block["type"] == "text":
            empty, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            empty = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        events += [
            {"type": "content_block_start", "index": index, "content_block": empty},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    closing = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    return [
        *events,
        {"type": "message_delta", "delta": closing, "usage": {"output_tokens": USAGE.output}},
        {"type": "message_stop"},
    ]
