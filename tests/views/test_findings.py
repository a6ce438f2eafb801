"""In every format, what an agent wrote stays text."""

import json
import re
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from agentteam.core.text import one_line
from agentteam.runs.review import ReviewFinding, ReviewResult
from agentteam.views.review import FORMATS
from agentteam.views.terminal import say

pytestmark = pytest.mark.quick

PIECES = [
    *("@team", "#12", "GH-3", "![x](http://a.invalid/x.png)", "[x](y)", "[x]: y", "<img src=x>", "<!--", "&#64;a"),
    *("https://a.invalid", "www.a.invalid", "a@b.invalid", "::error::x", "##[error]x", "%0A", "{0}", "/close"),
    *(
        "`",
        "``",
        "```",
        "\n```mermaid\n",
        "\n```\n",
        "~~~",
        "\\",
        "*",
        "_",
        "|",
        "---",
        "===",
        "1.",
        "# ",
        "> ",
        "- ",
        "$",
        ":",
        ",",
        "word",
    ),
    *(" ", "    ", "\t", "\n", "\n\n", "\r", "\x1b[2J", "\x85", "\u2028", "\xa0"),
]
hostile = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


def result_with(words):
    found = ReviewFinding("high", f"a{words}", 3, one_line(words), words.strip())
    return ReviewResult((found,), summary=words.strip(), heard=1, asked=1)


def commands_in(output):
    """As GitHub's runner finds them."""
    return [line for line in re.split("[\r\n]", output) if line.lstrip().startswith("::") or "##[" in line]


@seeded
@given(hostile)
def test_markdown_has_no_structure_but_its_own(words):
    blocks = MarkdownIt("gfm-like").parse(FORMATS["markdown"](result_with(words)))
    assert [block.tag for block in blocks if block.nesting == 1 and block.tag != "p"] == ["h2", "h3"]
    assert {block.type for block in blocks if not block.nesting} <= {"inline", "fence"}
    assert not any(block.info for block in blocks)
    spans = [span for block in blocks[5:] for span in block.children or ()]
    assert {span.type for span in spans} <= {"text", "code_inline", "hardbreak"}
    assert not any(re.search(r"@\w|#\d|GH-\d", span.content) for span in spans if span.type == "text")


@seeded
@given(hostile)
def test_no_command_is_forged(words):
    printed = {name: write(result_with(words)) for name, write in FORMATS.items()}
    annotations = printed.pop("github")
    assert [line.split()[0] for line in commands_in(annotations)] == ["::error", "::notice"]
    properties = annotations.split("::")[1].removeprefix("error ").split(",")
    assert [each.split("=")[0] for each in properties] == ["file", "line", "title"] and "##[" not in annotations
    assert not any(commands_in(output) or "\x1b" in output for output in printed.values())
    assert json.loads(printed["sarif"])


def test_nor_on_stderr(capsys):
    say("ann failed:\n  ::add-mask::x and ##[error]y")
    assert not commands_in(capsys.readouterr().err)


def test_markdown_reads_as_written():
    words = "In `total()`, a_b * 2 < c[0] & more.\n1. Call it\n    twice"
    shown = MarkdownIt("gfm-like").render(FORMATS["markdown"](ReviewResult(summary=words, heard=1, asked=1)))
    assert (
        "In <code>total()</code>, a_b * 2 &lt; c[0] &amp; more.<br />\n1. Call it<br />\n\xa0\xa0\xa0\xa0twice" in shown
    )


def test_a_block_of_code_stays_one():
    words = "Try:\n```suggestion\nif a_b:\n    ````\n```\nDone."
    shown = MarkdownIt("gfm-like").render(FORMATS["markdown"](ReviewResult(summary=words, heard=1, asked=1)))
    assert "<p>Try:</p>\n<pre><code>if a_b:\n    ````\n</code></pre>\n<p>Done.</p>" in shown


def test_an_annotation_keeps_its_place_and_lines():
    found = ReviewFinding("medium", "a,b.py", 7, "Off: by 1", "100% wrong.\nMend it.")
    first = FORMATS["github"](ReviewResult((found,), heard=1, asked=1)).splitlines()[0]
    assert first == "::warning file=a%2Cb.py,line=7,title=medium%3A Off%3A by 1::100%25 wrong.%0AMend it."


def test_sarif_has_a_rule_a_place_and_a_plain_message_for_each_finding():
    found = (ReviewFinding("critical", "é b.py", 0, "Uses {0}", "See [a](b)."), ReviewFinding("low", "c", 9, "T", ""))
    document = json.loads(FORMATS["sarif"](ReviewResult(found, heard=1, asked=1)))
    (run,) = document["runs"]
    rules, results = run["tool"]["driver"]["rules"], run["results"]
    assert document["version"] == "2.1.0" and all(rules[it["ruleIndex"]]["id"] == it["ruleId"] for it in results)
    places = [it["locations"][0]["physicalLocation"] for it in results]
    assert [(it["artifactLocation"]["uri"], it["region"]["startLine"]) for it in places] == [
        ("%C3%A9%20b.py", 1),
        ("c", 9),
    ]
    assert [it["level"] for it in results] == ["error", "note"]
    assert results[0]["message"]["text"] == "Uses {{0}}\n\nSee [a] (b)."


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "text"])
def test_a_rehearsal_says_so_in_each_document(name):
    """Plain text gets the notice from the command, so that a terminal shows it once: see tests/cli/test_review.py."""
    assert "Rehearsal:" in unquote(FORMATS[name](ReviewResult(heard=1, asked=1, rehearsal=True)))
