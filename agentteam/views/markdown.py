"""Markdown that an agent wrote, laid out for a terminal or as HTML.

Its HTML, links and images are not parsed, so they show as they were written and do nothing. Formulas become MathML in
a page, which browsers draw without a script, and stay LaTeX in a terminal.
"""

import html
import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any
from xml.etree.ElementTree import Element

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import escapedSplit
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from pygments import highlight
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound
from rich import markdown as rich_markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.theme import Theme

from agentteam.core.text import printable

MAX_CHARACTERS = 200_000  # a longer text is shown as it is, since laying it out would take many seconds
MAX_WIDTH = 120  # columns; longer lines are hard to read
_MOST_FORMULA_LINES = 40

# A single dollar sign opens a formula only where it can't be a price or a shell's variable.
_FORMULA = re.compile(
    r"\$\$(?P<display>[^$`]{1,4000})\$\$"
    r"|\\\[(?P<bracketed>(?:\\[^][`]|[^\\`]){1,4000})\\\]"
    r"|\\\((?P<inline>(?:\\[^()`]|[^\\`]){1,2000})\\\)"
    r"|(?<![\w\\$])\$(?![\s{])(?P<dollars>(?:\\.|[^$`\\\n]){1,2000})(?<![\s/:\"])\$(?![\w{$])",
    re.ASCII,
)
# Markdown would read these as emphasis, and turn 2*3*4 into 234 and __init__ into init.
_NO_EMPHASIS = re.compile(r"(?<=[\w)])\*{1,2}(?=[\w(])|__\w{1,80}__", re.ASCII)


@cache
def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"html": False, "highlight": highlighted}).enable(["table", "strikethrough"])
    parser.disable(["link", "image", "autolink", "reference"])
    parser.block.ruler.before("table", "formula", _formula_block, {"alt": ["paragraph", "blockquote", "list"]})
    parser.inline.ruler.before("escape", "formula", _formula_inline)
    parser.inline.ruler.before("emphasis", "no_emphasis", _no_emphasis)
    parser.core.ruler.push("lose_nothing", _lose_nothing)
    parser.add_render_rule("formula", lambda _, tokens, index, *rest: with_formulas(tokens[index].content))
    return parser


def _formula_block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Take a displayed formula as one paragraph, so that none of its lines is read as a list item or a heading."""
    if state.is_code_block(start) or not state.src.startswith(("$$", "\\["), state.bMarks[start] + state.tShift[start]):
        return False
    text = state.getLines(start, min(end, start + _MOST_FORMULA_LINES), state.blkIndent, False).lstrip()
    if not (found := _FORMULA.match(text)) or text[found.end() :].partition("\n")[0].strip():
        return False
    if not silent:
        state.line = start + found[0].count("\n") + 1
        state.push("paragraph_open", "p", 1)
        inline = state.push("inline", "", 0)
        inline.content, inline.children = found[0], []
        state.push("paragraph_close", "p", -1)
    return True


def _formula_inline(state: StateInline, silent: bool) -> bool:
    if not (found := _FORMULA.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("formula", "code", 0).content = found[0]  # Rich shows any token with this tag as inline code
    state.pos = found.end()
    return True


def _no_emphasis(state: StateInline, silent: bool) -> bool:
    if not (found := _NO_EMPHASIS.match(state.src, state.pos, state.posMax)):
        return False
    state.pending += "" if silent else found[0]
    state.pos = found.end()
    return True


def _lose_nothing(state: StateCore) -> None:
    """Keep line breaks, show a table as it was written if a row has cells too many, and spell out control codes."""
    lines, kept, skipping = state.src.split("\n"), [], False
    for token in state.tokens:
        if token.type == "table_open" and token.map and _has_extra_cells(rows := lines[slice(*token.map)]):
            kept.append(Token("code_block", "code", 0, content="\n".join(rows) + "\n", block=True))
            skipping = True
        kept += [] if skipping else [token]
        skipping &= token.type != "table_close"
        for child in token.children or ():
            child.type = "hardbreak" if child.type == "softbreak" else child.type
            child.content = printable(child.content)  # an entity such as &#x202e; has only now become a character
    state.tokens[:] = kept


def _has_extra_cells(rows: Sequence[str]) -> bool:
    counts = [len(escapedSplit(row.strip(" >").removeprefix("|").removesuffix("|"))) for row in rows]
    return max(counts) > counts[0]


# In a terminal


class _Heading(rich_markdown.Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text


class _Code(rich_markdown.CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme=self.theme, word_wrap=True, padding=(0, 0, 0, 2))


class _Table(rich_markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            table.show_edge = False
            for column in table.columns:
                column.overflow = "fold"  # Rich would cut a long word short
            yield table


class _Document(rich_markdown.Markdown):
    elements = rich_markdown.Markdown.elements | {
        "heading_open": _Heading,
        "fence": _Code,
        "code_block": _Code,
        "table_open": _Table,
    }


# These use only the terminal's own colours and no background, so they suit a light theme as well as a dark one.
_STYLES = {"code": "cyan", "code_block": "none", "block_quote": "italic", "h1": "bold underline"}
_STYLES |= {f"h{level}": "bold" for level in range(2, 7)} | {"table.header": "bold", "table.border": "dim"}
_STYLES |= {"item.number": "none", "item.bullet": "none"}


def to_lines(text: str, width: int) -> list[list[Segment]]:
    """Lay the text out for a terminal of this width."""
    document = _Document("", code_theme="ansi_light")
    document.parsed = _parser().parse(printable(text))
    theme = Theme({f"markdown.{name}": style for name, style in _STYLES.items()})
    console = Console(width=max(min(width, MAX_WIDTH), 20), theme=theme, markup=False, emoji=False, highlight=False)
    lines = list(map(_trimmed, console.render_lines(document, pad=False)))
    return lines[1:] if lines[:1] == [[]] else lines


def _trimmed(line: list[Segment]) -> list[Segment]:
    """Remove the spaces with which Rich pads a line, since they would be copied along with it."""
    while line and not line[-1].text.strip():
        line.pop()
    return [*line[:-1], Segment(line[-1].text.rstrip(), line[-1].style)] if line else []


# In a page


@lru_cache(maxsize=16)  # a row shows each result again among its steps
def to_html(text: str) -> str:
    return str(_parser().render(printable(text)))


def with_formulas(text: str) -> str:
    """Return plain text as HTML, with nothing but its formulas typeset."""
    pieces, end, text = [], 0, printable(text)
    for found in _FORMULA.finditer(text):
        pieces += [html.escape(text[end : found.start()]), _mathml(found[0], found[found.lastgroup or 0])]
        end = found.end()
    return "".join([*pieces, html.escape(text[end:])])


def highlighted(code: str, language: str, _: Any = None) -> str:
    from pygments.formatters.html import HtmlFormatter

    try:
        lexer = get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return ""  # markdown-it then escapes the code itself
    return highlight(code, lexer, HtmlFormatter(nowrap=True, classprefix="code-"))


_MACRO = re.compile(r"\\(?:def|let|(?:re|provide|new)+(?:command|environment)|DeclareMathOperator)\b")
# The converter knows `align*` but not its relatives, and would print the space that follows a line break.
_ALIGNED = re.compile(r"(\\(?:begin|end))\{(?:aligned|gathered|gather|eqnarray)\*?\}")
_LAYOUT_ONLY = re.compile(r"(?<=\\\\)\[[-\d.]+[a-z]{2}\]|\\(?:begin|end)\{equation\*?\}|\\label\{[^{}]*\}|\\nonumber")
_MATH_TAGS = frozenset(
    {"math", "menclose", "mfrac", "mi", "mn", "mo", "mover", "mroot", "mrow", "mspace", "msqrt", "mstyle", "msub"}
    | {"msubsup", "msup", "mtable", "mtd", "mtext", "mtr", "munder", "munderover"}
)
_MATH_ATTRIBUTES = frozenset(
    {"accent", "columnalign", "display", "displaystyle", "fence", "form", "largeop", "linethickness", "lspace"}
    | {"mathvariant", "maxsize", "minsize", "movablelimits", "notation", "rspace", "scriptlevel", "stretchy", "width"}
)


@lru_cache(maxsize=4096)
def _mathml(written: str, latex: str) -> str:
    """Typeset a formula. One that can't be read, or that defines macros, which may expand without end, stays LaTeX."""
    from latex2mathml.converter import convert_to_element

    source = f"<code>{html.escape(written)}</code>"
    if _MACRO.search(latex):
        return source
    latex = _ALIGNED.sub(r"\1{align*}", _LAYOUT_ONLY.sub("", latex))
    display = "block" if written.startswith(("$$", "\\[")) else "inline"
    try:
        return "".join(_elements(convert_to_element(latex, display=display)))
    except Exception:  # the converter's errors have no common base class
        return source


def _elements(element: Element) -> Iterator[str]:
    """Write MathML with known tags and attributes only. The converter's own output can hold HTML and links."""
    tag = element.tag if element.tag in _MATH_TAGS else "mrow"
    attributes = (f' {name}="{html.escape(value)}"' for name, value in element.items() if name in _MATH_ATTRIBUTES)
    yield f"<{tag}{''.join(attributes)}>{html.escape(printable(html.unescape(element.text or '')))}"
    for child in element:
        yield from _elements(child)
    yield f"</{tag}>"
