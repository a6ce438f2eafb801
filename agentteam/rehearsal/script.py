"""The mock model: the tool calls and content that it makes up for each turn, and its replies in each API's format."""

import base64
import hashlib
import io
import json
import re
import textwrap
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from shlex import quote
from typing import TYPE_CHECKING, Any, Literal

from agentteam.agents.contract import RESULT_FILE, Briefing, recognise
from agentteam.core.model import READABLE, Tokens, is_image
from agentteam.inputs.files import images

if TYPE_CHECKING:
    from PIL.Image import Image

USAGE = Tokens(input=1000, cached=400, output=50)  # what every reply claims to have used
REASONING = 20  # the share of that output which is reported as reasoning
NOTICE = "This is a rehearsal: no model wrote this, and it says nothing about the task."
_MOST_READS = 40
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

Item = dict[str, Any]


@dataclass(frozen=True)
class Request:
    path: str  # without the query
    headers: Mapping[str, str]  # names in lower case
    body: dict[str, Any]

    @property
    def vendor(self) -> str:
        """The vendor whose API format the request has: anthropic, google or openai."""
        if self.path.endswith("/messages"):
            return "anthropic"
        return "google" if ":" in self.path else "openai"

    @property
    def model(self) -> str:
        return str(self.body.get("model") or self.path.rpartition("/")[2].partition(":")[0])

    @property
    def text(self) -> str:
        """Every string in the body, for a test to search."""
        return "\n".join(_strings(self.body))


@dataclass(frozen=True)
class Response:
    """One JSON `body`, or else a stream of server-sent `events`."""

    body: Any = None
    events: Sequence[Mapping[str, Any] | str] = ()  # a string is sent as it is
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)

    def chunks(self) -> list[bytes]:
        return [_event(event) for event in self.events] or [json.dumps(self.body).encode()]


@dataclass(frozen=True)
class Script:
    """How the mock model behaves."""

    commands: Sequence[str] = ()  # shell commands to run first, one to a turn
    meet_contract: bool = True
    reply: str = "This was a rehearsal. No model was asked, and nothing was solved."
    served_model: str | None = None  # the name to answer under, if not the one asked for


Route = Callable[[Request, Script], Response]


def _event(event: Mapping[str, Any] | str) -> bytes:
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def _strings(value: Any) -> Iterable[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


def example(schema: Mapping[str, Any]) -> Any:
    """Make up a value that fits a JSON schema from `contract.json_schema`."""
    match schema.get("type"):
        case "object":
            return _record(schema.get("properties", {}))
        case "array":
            return [example(schema["items"])]
        case "boolean":
            return True
        case "number" | "integer":
            return 0.9 if schema.get("maximum") == 1 else 1
    return schema["enum"][0] if "enum" in schema else "rehearsal"


def _record(properties: Mapping[str, Any]) -> dict[str, Any]:
    record = {name: example(inner) for name, inner in properties.items()}
    if all(isinstance(vote, dict) and "credits" in vote for vote in record.values()):
        # A ballot. Its credits differ, so that a tally has a winner, and stay within the 100 allowed.
        for place, vote in enumerate(record.values()):
            vote["credits"] = 200 * (len(record) - place) // (len(record) * (len(record) + 1))
    return record


def picture(name: str, seed: str) -> bytes:
    """Draw a small labelled image, in the format of `name`'s suffix and in a colour that the seed picks."""
    from PIL import Image, ImageDraw

    red, green, blue = (128 + byte // 2 for byte in hashlib.sha256(seed.encode(errors="replace")).digest()[:3])
    image = Image.new("RGB", (96, 64), (red, green, blue))
    ImageDraw.Draw(image).text((24, 26), "rehearsal", fill="black")
    data = io.BytesIO()
    image.save(data, READABLE[PurePosixPath(name).suffix.lower()])
    return data.getvalue()


@dataclass(frozen=True)
class Action:
    verb: Literal["read", "look", "write", "shell"]
    subject: str  # a path, or a shell command
    content: str = ""

    def as_tool(self, *, read: str, write: str, shell: str) -> tuple[str, dict[str, str]]:
        """Return a tool's name and arguments. Claude Code and Gemini CLI differ only in the names."""
        if self.verb == "write":
            return write, {"file_path": self.subject, "content": self.content}
        return (shell, {"command": self.subject}) if self.verb == "shell" else (read, {"file_path": self.subject})

    def as_shell(self) -> str:
        """Express the action as a shell command, for an agent whose file tools we don't know."""
        path = quote(f"./{self.subject}")
        folder = f"mkdir -p {quote('./' + self.subject.rpartition('/')[0])}; " if "/" in self.subject else ""
        return {
            "read": f"head -c 20000 {path}",
            "look": f"ls {path}",
            "write": f"{folder}printf %s {quote(self.content)} > {path}",
            "shell": self.subject,
        }[self.verb]


def actions(request: Request, script: Script, said: Iterable[str], turn: int) -> list[Action]:
    """Return the tool calls of a turn, counted from 0, or none when all is done. `said` is the user's messages."""
    turns = [[Action("shell", command)] for command in script.commands]
    briefing = next(filter(None, map(recognise, said)), None)
    if briefing and script.meet_contract:
        turns += filter(None, [_reading(briefing), _writing(briefing, request)])
    return turns[turn] if turn < len(turns) else []


def _reading(briefing: Briefing) -> list[Action]:
    paths = [*filter(None, [briefing.edits, briefing.works_in]), *briefing.inbox][:_MOST_READS]
    return [
        Action("shell", f"ls {quote('./' + path)}")
        if path.endswith("/")
        else Action("look" if is_image(path) else "read", path)
        for path in paths
    ]


def _writing(briefing: Briefing, request: Request) -> list[Action]:
    steps = [Action("write", name, NOTICE + "\n") for name in briefing.writes if not is_image(name)]
    if briefing.schema:
        steps.append(Action("write", RESULT_FILE, json.dumps(example(briefing.schema)) + "\n"))
    commands = [_draw(name, briefing, request) for name in briefing.writes if is_image(name)]
    if edited := briefing.edits:
        target = edited + "REHEARSAL.md" if edited.endswith("/") else edited
        append = f"printf '\\n%s\\n' {quote(NOTICE)} >> {quote(target)}"
        commands.append(_draw(edited, briefing, request) if is_image(edited) else append)
    # One command line, because some CLIs run a turn's calls at the same time.
    return [*steps, Action("shell", " && ".join(commands))] if commands else steps


def _draw(name: str, briefing: Briefing, request: Request) -> str:
    folder = f"mkdir -p {quote('./' + name.rpartition('/')[0])} && " if "/" in name else ""
    if briefing.image_tool:
        own = briefing.edits or briefing.works_in or ""
        source = f"--from {quote(own)} " if is_image(own) else ""
        # Each vendor words it differently, so that a panel's candidates differ.
        instruction = f"This is a rehearsal for {request.vendor}. Make any visible change."
        return f"{folder}edit-image {source}--to {quote(name)} {quote(instruction)}"
    # The request holds the image that the agent just looked at, so each round gets another colour.
    data = base64.b64encode(picture(name, name + request.text)).decode()
    return f"{folder}echo {data} | base64 --decode > {quote(name)}"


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
    name, arguments = action.as_tool(read="Read", write="Write", shell="Bash")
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
    pictures = [action.subject for action in todo if action.verb == "look"]
    command = "\n".join(action.as_shell() for action in todo if action.verb != "look")
    if not todo:
        return []
    if any(tool.get("name") == "exec_command" for tool in request.body.get("tools") or []):
        calls = [_function(turn + 1, "view_image", path=path) for path in pictures]
        return [*calls, _function(turn + 1, "exec_command", cmd=command)] if command else calls
    lines = [f"image(await tools.view_image({json.dumps({'path': path})}));" for path in pictures]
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
    thought = {"text": "**Rehearsing** The mock server follows its script.", "thought": True}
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
    name, arguments = action.as_tool(read="read_file", write="write_file", shell="run_shell_command")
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
