"""Google's streamed generateContent, as Gemini CLI uses it with an API key."""

from typing import Any

from agentteam.rehearsal.exchange import REASONING, USAGE, Request, Response, Script
from agentteam.rehearsal.turns import Action, actions


def respond(request: Request, script: Script) -> Response:
    heard = [content["parts"] for content in request.body["contents"] if content.get("role") != "model"]
    said = [part["text"] for parts in heard for part in parts if "text" in part]
    turn = sum(any("functionResponse" in part for part in parts) for parts in heard)
    calls = [_call(action) for action in actions(request, script, said, turn)]
    model = script.served_model or request.model
    thought = {"text": "**Rehearsing** The stand-in follows its script.", "thought": True}
    answer = {"role": "model", "parts": calls or [{"text": script.reply}]}
    usage = {
        "promptTokenCount": USAGE.input,
        "cachedContentTokenCount": USAGE.cached,
        "candidatesTokenCount": USAGE.output - REASONING,
        "thoughtsTokenCount": REASONING,
        "totalTokenCount": USAGE.input + USAGE.output,
    }
    return Response(
        events=[
            {"candidates": [{"content": {"role": "model", "parts": [thought]}}], "modelVersion": model},
            {
                "candidates": [{"content": answer, "finishReason": "STOP"}],
                "modelVersion": model,
                "usageMetadata": usage,
            },
        ]
    )


def _call(action: Action) -> dict[str, Any]:
    name, arguments = {
        "read": ("read_file", {"file_path": action.subject}),
        "look": ("read_file", {"file_path": action.subject}),
        "write": ("write_file", {"file_path": action.subject, "content": action.content}),
        "shell": ("run_shell_command", {"command": action.subject}),
    }[action.verb]
    return {"functionCall": {"name": name, "args": arguments}}
