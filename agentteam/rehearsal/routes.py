"""The mock server's replies, in the format of each API that it imitates."""

import base64
import hashlib
import json
import re
import textwrap
import uuid
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from agentteam.inputs.files import images
from agentteam.rehearsal.script import NOTICE, REASONING, USAGE, Action, Request, Response, Script, actions, example

if TYPE_CHECKING:
    from PIL.Image import Image

Item = dict[str, Any]
_IMAGE_TOKENS = 1120
_PATIENCE_MS = 30_000
_RUN = """async function run(cmd) {
  let state = await tools.exec_command({cmd});
  text(state.output);
  while (state.session_id != null) {
    state = await tools.write_stdin({session_id: state.session_id, chars: ""});
    text(state.output);
  }
}"""


def messages(request: Request, script: Script) -> Response:
    """Answer as Anthropic's Messages API, which Claude Code uses."""
    heard = [_blocks(message) for message in request.body["messages"] if message["role"] == "user"]
    said = [block["text"] for blocks in heard for block in blocks if block["type"] == "text"]
    turn = sum(any(block["type"] == "tool_result" for block in blocks) for blocks in heard)
    calls = [_tool_use(action) for action in actions(request, script, said, turn)]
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


def _tool_use(action: Action) -> dict[str, Any]:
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


def responses(request: Request, script: Script) -> Response:
    """Answer as OpenAI's Responses API, which Codex CLI uses."""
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
    """Newer models get one tool, `exec`, and call the others from JavaScript. Older models call them directly."""
    history = request.body["input"]
    outputs = [item for item in history if item.get("type", "").endswith("_call_output")]
    # Each call's id holds the number of its turn, because calls that only wait don't count as turns.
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
    """Codex returns from a slow command before it has finished, so the model has to wait for it."""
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


def generate_content(request: Request, script: Script) -> Response:
    """Answer as Google's streamGenerateContent, which Gemini CLI uses."""
    heard = [content["parts"] for content in request.body["contents"] if content.get("role") != "model"]
    said = [part["text"] for parts in heard for part in parts if "text" in part]
    turn = sum(any("functionResponse" in part for part in parts) for parts in heard)
    calls = [_function_call(action) for action in actions(request, script, said, turn)]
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


def _function_call(action: Action) -> dict[str, Any]:
    name, arguments = {
        "read": ("read_file", {"file_path": action.subject}),
        "look": ("read_file", {"file_path": action.subject}),
        "write": ("write_file", {"file_path": action.subject, "content": action.content}),
        "shell": ("run_shell_command", {"command": action.subject}),
    }[action.verb]
    return {"functionCall": {"name": name, "args": arguments}}


def chat_completions(request: Request, script: Script) -> Response:
    """Answer as the Chat Completions API, which `api` agents and agents such as OpenCode use."""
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
    """Combine this turn's actions into one call of the agent's shell tool."""
    tools, history = (each["function"] for each in request.body.get("tools") or ()), request.body["messages"]
    shell = next((tool for tool in tools if re.search("bash|shell", tool["name"]) and _takes_a_command(tool)), None)
    contents = (message["content"] for message in history if message["role"] == "user")
    said = (it if isinstance(it, str) else "\n".join(part.get("text", "") for part in it) for it in contents)
    turn = sum(message["role"] == "tool" for message in history)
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
    # A name with a dot in it is a file's, because a field's name can't have one.
    return json.dumps({name: NOTICE if "." in name else value for name, value in example(schema).items()})


def source_image(request: Mapping[str, Any]) -> bytes | None:
    """Return the image that a request asks to have edited."""
    sent = [part["inlineData"]["data"] for part in request["contents"][-1]["parts"] if "inlineData" in part]
    return base64.urlsafe_b64decode(sent[-1] + "==") if sent else None


def image_reply(request: Mapping[str, Any]) -> dict[str, Any]:
    """Answer as the image model, with a stamp on the image so that each edit shows. Real replies are JPEG too."""
    instruction = " ".join(part.get("text", "") for part in request["contents"][-1]["parts"])
    before = source_image(request)
    picture = images.flatten(images.decode(before)) if before else _blank(instruction)
    _stamp(picture, hashlib.sha256((before or b"") + instruction.encode()).digest())
    data = base64.b64encode(images.encode(picture, ".jpg")).decode()
    parts = [{"inlineData": {"mimeType": "image/jpeg", "data": data}}]
    read = len(instruction) // 4 + (560 if before else 0)
    return {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}],
        "usageMetadata": {
            "promptTokenCount": read,
            "candidatesTokenCount": _IMAGE_TOKENS,
            "candidatesTokensDetails": [{"modality": "IMAGE", "tokenCount": _IMAGE_TOKENS}],
            "totalTokenCount": read + _IMAGE_TOKENS,
        },
    }


def _blank(instruction: str) -> "Image":
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (768, 1024), "#f4f1ea")
    words = textwrap.fill(f"A rehearsal draws nothing. It was asked: {instruction[:600]}", 44)
    ImageDraw.Draw(picture).multiline_text((48, 48), words, "#333333", font_size=30, spacing=12)
    return picture


def _stamp(picture: "Image", chance: bytes) -> None:
    """Stamp the image near its middle. `chance` varies the place and colour, so that earlier stamps stay visible."""
    from PIL import ImageDraw

    size = max(6, min(picture.size) // 16)
    centre = (picture.width * (0.4 + chance[0] / 1275), picture.height * (0.3 + chance[1] / 638))
    label = f"REHEARSAL {chance[5:7].hex()}"
    pen = ImageDraw.Draw(picture)
    left, top, right, bottom = pen.textbbox(centre, label, anchor="mm", font_size=size)
    colour = tuple(value * 2 // 3 for value in chance[2:5])
    pen.rectangle((left - size / 3, top - size / 3, right + size / 3, bottom + size / 3), colour)
    pen.text(centre, label, "white", anchor="mm", font_size=size)
