import re

import pytest

from agentteam.views import markdown
from tests.support.panel import panel
from tests.support.project import AGENTTEAM
from tests.support.terminal import Terminal

pytestmark = pytest.mark.quick


def shown(text, width=80):
    return "\n".join("".join(segment.text for segment in line) for line in markdown.to_lines(text, width))


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 and 2**10 + 3**2",
        "__init__ and snake_case_name",
        "List<String> and <!-- a comment -->",
        "[text](https://example.com/a_b_c) ![alt](x.png)",
        "[note]: https://example.com",
        r"$a_1 * b_2 * \{c\}$ and \(x_1\) and \[y_2\]",
        "$$\nx\n=\n- y\n$$",
        "one line\nand the next",
    ],
)
def test_a_terminal_loses_no_character_that_carries_meaning(text):
    assert shown(text) == text


def test_a_table_loses_no_cell_and_cuts_no_word():
    assert "0.3" in shown("| a | b |\n|---|---|\n| P(A|B) | 0.3 |")
    assert shown(f"| a | b |\n|---|---|\n| 1 | {'x' * 100} |", 30).count("x") == 100


@pytest.mark.parametrize("text", ["$5 or $10", "$5-$10", "$HOME/$USER", "`$a$`", r"\$a\$", r"$\def\a{\a\a}\a$", "$x^$"])
def test_prices_variables_and_unusable_formulas_stay_as_written(text):
    page = markdown.to_html(text)
    assert "<math" not in page and page.count("$") == 2


def test_aligned_equations_become_rows():
    page = markdown.to_html(r"\[\begin{aligned} a &= 1 \\[2pt] b &= 2 \end{aligned}\]")
    assert page.count("<mtr>") == 2 and "2pt" not in page and "&amp;" not in page


def test_an_answer_is_laid_out_at_a_terminal_and_raw_in_a_pipe(project):
    text = f"## Title\n\n**Bold** {'wordy ' * 30}\n\n```python\nreturn 1\n```\n\n"
    text += "[a](https://example.com) \x1b]0;x\x07 &#x202e;"
    with panel(project, lambda call: call.reply(**{"answer.md": text})):
        piped = project.cli("ask", "x?", "-m", "m/ann", "--method", "solo").stdout
    assert piped.startswith(text.partition("\x1b")[0])
    with Terminal([*AGENTTEAM, "show"], project.folder, (80, 40)) as terminal:
        assert terminal.exit_code() == 0
    assert re.search(r"\nTitle +\n +\nBold wordy", terminal.text) and terminal.text.count("wordy") == 30
    assert re.search(rb"\x1b\[\d+mreturn", terminal.raw)
    assert b"\x1b]" not in terminal.raw and "\u202e".encode() not in terminal.raw
