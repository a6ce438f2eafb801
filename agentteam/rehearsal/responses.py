"""OpenAI's Responses API, as Codex CLI uses it.

Newer models get one tool, `exec`, and call the others from JavaScript. Older ones call them directly. Either
way a slow command is handed back unfinished, and has to be waited for.
"""

import json
import re
import uuid
from typing import Any

from agentteam.rehearsal.exchange import REASONING, USAGE, Request, Response, Script
from agentteam.rehearsal.turns import actions

Item = dict[str, Any]
_PATIENCE_MS = 30_000
_RUN = """async function run(cmd) {
  let state = await tools.exec_command({cmd});
  text(state.output);
  while (state.session_id != null) {
    state = await tools.write_stdin({session_id: state.session_id, chars: ""});
    text(state.output);
  }
}"""


def respond(request: Request, script: Script) -> Response:
    items = _next_calls(request, script) or [
        {
            "type": "message",
            "role": "assistant",
            "phase": "final_answer",
            "content": [{"type": "output_text", "text": script.reply}],
        }
    ]
    response = {"id": f"resp_{uuid.uuid4().hex}", "model": script.served_model or request.model}
    usage = {
        "input_tokens": USAGE.input,
        "input_tokens_details": {"cached_tokens": USAGE.cached},
        "output_tokens": USAGE.output,
        "output_tokens_details": {"reasoning_tokens": REASONING},
        "total_tokens": USAGE.input + USAGE.output,
    }
    return Response(
        events=[
            {"type": "response.created", "response": response},
            *({"type": "response.output_item.done", "item": item} for item in items),
            {"type": "response.completed", "response": response | {"usage": usage}},
        ],
        headers={"openai-model": response["model"]},
    )


def _next_calls(request: Request, script: Script) -> list[Item]:
    history = request.body["input"]
    outputs = [item for item in history if item.get("type", "").endswith("_call_output")]
    # Each call's id holds its turn, since waiting adds calls that are no turns.
    turn = int(outputs[-1]["call_id"].split("_")[1]) if outputs else -1
    if outputs and (waiting := _wait(turn, outputs[-1]["output"])):
        return [waiting]
    said = [part.get("text", "") for item in history if item.get("role") == "user" for part in item["content"]]
    todo = actions(request, script, said, turn + 1)
    images = [action.subject for action in todo if action.verb == "look"]
    command = "\n".join(action.as_shell() for action in todo if action.verb != "look")
    if not todo:
        return []
    if any(tool.get("name") == "exec_command" for tool in request.body.get("tools") or []):
        calls = [_function(turn + 1, "view_image", path=path) for path in images]
        return [*calls, _function(turn + 1, "exec_command", cmd=command)] if command else calls
    lines = [f"image(await tools.view_image({json.dumps({'path': path})}));" for path in images]
    if command:
        lines += [_RUN, f"await run({json.dumps(command)});"]
    return [{"type": "custom_tool_call", "name": "exec", "call_id": _id(turn + 1), "input": "\n".join(lines)}]


def _wait(turn: int, output: str | list[Item]) -> Item | None:
    text = output if isinstance(output, str) else "".join(part.get("text", "") for part in output)
    status = text.partition("Output:")[0]
    if cell := re.search(r"running with cell ID (\S+)", status):
        return _function(turn, "wait", cell_id=cell[1], yield_time_ms=_PATIENCE_MS)
    if session := re.search(r"running with session ID (\d+)", status):
        return _function(turn, "write_stdin", session_id=int(session[1]), chars="", yield_time_ms=_PATIENCE_MS)
    return None


def _function(turn: int, name: str, **arguments: Any) -> Item:
    return {"type": "function_call", "name": name, "call_id": _id(turn), "arguments": json.dumps(arguments)}


def _id(turn: int) -> str:
    return f"call_{turn}_{uuid.uuid4().hex[:12]}"
