"""The Chat Completions API, as `api` agents use it."""

import json
from typing import Any

from agentteam.rehearsal.examples import NOTICE, example
from agentteam.rehearsal.exchange import USAGE, Request, Response, Script


def respond(request: Request, script: Script) -> Response:
    said = {"role": "assistant", "content": _content(request, script)}
    head = {"id": "chatcmpl-rehearsal", "created": 0, "model": script.served_model or request.model}
    usage = {
        "prompt_tokens": USAGE.input,
        "prompt_tokens_details": {"cached_tokens": USAGE.cached},
        "completion_tokens": USAGE.output,
        "total_tokens": USAGE.input + USAGE.output,
    }
    if not request.body.get("stream"):
        choice = {"index": 0, "message": said, "finish_reason": "stop"}
        return Response(head | {"object": "chat.completion", "choices": [choice], "usage": usage})
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": said, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
        {"choices": [], "usage": usage},
    ]
    return Response(events=[*(head | {"object": "chat.completion.chunk"} | each for each in chunks), "[DONE]"])


def _content(request: Request, script: Script) -> str:
    schema = request.body.get("response_format", {}).get("json_schema", {}).get("schema")
    if not (schema and script.meet_contract):
        return script.reply
    # No field's name has a dot in it, so those that have are files.
    return json.dumps({name: NOTICE if "." in name else value for name, value in example(schema).items()})
