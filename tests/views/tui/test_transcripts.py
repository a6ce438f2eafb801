import json
import re

import pytest

from agentteam.rehearsal import Script, StandIn
from agentteam.views.tui import step_view
from agentteam.views.tui.step_view import Output
from tests.support.clis import attempt, pointed_at
from tests.support.project import eventually


def page(source, width=60, height=40):
    source.update()
    return ["".join(segment.text for segment in line) for line in source.tail(width, height)]


def append(path, text):
    with path.open("ab") as file:
        file.write(text if isinstance(text, bytes) else text.encode())


def test_a_character_may_arrive_in_halves(tmp_path):
    output = Output(path := tmp_path / "transcript.txt", narrated=True)
    assert page(output) == []
    append(path, b"8\n9\n" + "é".encode()[:1])
    assert page(output)[:2] == ["8", "9"]
    append(path, "é\n".encode()[1:])
    eventually(lambda: page(output) == ["8", "9", "é"])


def test_only_the_end_of_a_huge_transcript_is_held(tmp_path):
    append(path := tmp_path / "transcript.txt", "y\n" * 5_000_000 + "the end\n")
    output = Output(path, narrated=True)
    assert page(output)[-1] == "the end"
    assert output.cut and len(output.paragraphs) == step_view.MAX_PARAGRAPHS


def test_geminis_pieces_are_joined_and_odd_lines_kept(tmp_path):
    events = [{"type": "message", "role": "assistant", "content": text} for text in ("Hel", "lo\nwor", "ld")]
    events.append({"type": "tool_use", "tool_name": "read_file", "parameters": {"file_path": "a.md"}})
    events.append({"type": "tool_result", "status": "error", "error": {"message": "No such file"}})
    odd = ['{"type": "assistant", "message": {"content": [{"type": "text", "text": 5}]}}', '{"a": 1}', "{oops"]
    append(path := tmp_path / "transcript.txt", "\n".join([*map(json.dumps, events), *odd, '{"type":"mess']))
    assert page(Output(path, narrated=True), width=100) == [
        "● Hello",
        "  world",
        "",
        "→ read_file a.md",
        "  │ No such file",
        *odd,
    ]


@pytest.mark.parametrize("cli", ["claude", "codex"])
def test_a_real_cli_reads_as_prose(cli, tmp_path):
    with StandIn(Script(commands=["seq 30"], meet_contract=False, reply="Counted.\nAll thirty.")) as stand_in:
        output = attempt(tmp_path, pointed_at(stand_in, cli)).output
    events = [line for line in output.splitlines() if line.startswith('{"')]
    append(path := tmp_path / "transcript.txt", "\n".join(events) + "\n")
    lines = page(Output(path, narrated=True))
    assert re.fullmatch(r"→ \w+ seq 30", lines[0])
    assert {"  │ 1", "  │ … 18 more lines", "  │ 30"} <= set(lines)
    assert lines[-2:] == ["● Counted.", "  All thirty."] and not any("{" in line for line in lines)
