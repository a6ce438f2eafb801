import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentteam.agents.api_messages import unpack
from agentteam.core.errors import Rejected
from agentteam.core.model import Contract

pytestmark = pytest.mark.quick

FILES = ("answer.md",)
CONTRACT = Contract(writes=FILES, returns={"answer": "text", "confidence": "fraction"})
GOOD = '{"answer.md": "Why.", "answer": "2.50", "confidence": 0.85}'


@pytest.mark.parametrize(
    "reply",
    [
        GOOD,
        f"Sure!\n```json\n{GOOD}\n```\nAnything else?",
        f'<think>{{"answer": "1"}}</think>{GOOD}',
        f"A draft: {GOOD.replace('2.50', '1')}\n</think>\n\nWhy.\nAnswer: 2.50\nConfidence: 85%",
        f'Like {{"answer": "..."}}, so: {GOOD}',
        '{"Answer_md": "Why.", "ANSWER": 2.50, "confidence": "85%",}',
        '{"answer.md": "Why.", "result.json": {"answer": "2.50", "confidence": 85}}',
        'Why.\n```json\n{"answer": "2.50", "confidence": 0.85}\n```',
        "Why.\n\n**Final answer:** 2.50\n- Confidence: 85%",
        "Why.\n<answer>2.50</answer> <confidence> 0.85 </confidence>",
    ],
)
def test_the_form_is_forgiven(reply):
    written = unpack(reply, FILES, CONTRACT)
    assert written["answer.md"].startswith("Why.\n")
    assert json.loads(written["result.json"]) == {"answer": "2.50", "confidence": 0.85}


@pytest.mark.parametrize(
    "reply",
    [
        GOOD[:-2],
        GOOD.replace("Why.", " "),
        GOOD.replace("0.85", "150"),
        '{"answer": "2.50", "confidence": 0.85}',
        f'{{"type": "object", "properties": {GOOD}}}',
        f"<think>Perhaps {GOOD}",
        "It is 2.50, and I am sure.",
        '{"a":' * 50_000,
    ],
    ids=range(8),
)
def test_nothing_is_invented(reply):
    with pytest.raises(Rejected, match=r"[Yy]our reply"):
        unpack(reply, FILES, CONTRACT)


def test_an_empty_file_is_not_blamed_on_the_json():
    with pytest.raises(Rejected, match="in your reply is empty"):
        unpack(GOOD.replace("Why.", ""), FILES, CONTRACT)


def test_latex_survives_unescaped():
    latex = r"\(\frac{1}{2} \times \boxed{3}\), }"
    written = unpack(GOOD.replace("Why.", latex + r"\n\\beta"), FILES, CONTRACT)
    assert written["answer.md"] == latex + "\n\\beta\n"


def test_a_ballot_may_lack_its_field_name():
    contract = Contract(returns={"votes": "ballot"}, labels=("A", "B"))
    written = unpack('{"A": {"credits": 64, "comment": "Sound."}, "B": -9}', (), contract)
    assert json.loads(written["result.json"])["votes"]["B"] == {"credits": -9, "comment": ""}


def test_a_fence_round_code_is_removed_but_not_round_an_answer():
    reply = "```python\nprint(1)\n```"
    assert unpack(reply, ["a.py"], Contract()) == {"a.py": "print(1)\n"}
    assert unpack(reply, ["a.md"], Contract()) == {"a.md": reply + "\n"}


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.text('{}[]",:\\ \nanswer.md0<>/é'), st.text('{}[]",\\ \nrightu0é'))
def test_valid_json_is_read_exactly_and_noise_never_crashes(noise, answer):
    reply = json.dumps({"answer.md": "Why.", "answer": answer, "confidence": 1})
    assert json.loads(unpack(reply, FILES, CONTRACT)["result.json"])["answer"] == answer
    with suppress(Rejected):
        unpack(noise, FILES, CONTRACT)


def test_an_answer_about_reasoning_tags_is_kept_whole():
    reply = "Strip all from <think> to </think> first."
    assert unpack(reply, FILES, Contract(writes=FILES)) == {"answer.md": f"{reply}\n"}


@pytest.mark.parametrize("latex", [r"\tfrac{1}{2}", r"x \neq 1", r"n \to \infty"])
def test_commands_that_begin_like_a_tab_or_a_line_break_are_read_as_meant(latex):
    written = unpack(f'{{"a.md": "{latex}", "x": "{latex}"}}', ["a.md"], Contract(returns={"x": "text"}))
    assert (written["a.md"], json.loads(written["result.json"])["x"]) == (latex + "\n", latex)
