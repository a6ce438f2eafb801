"""A review's findings in each of its formats. In all of them, what an agent wrote stays text."""

import json
import re
import sys
import textwrap
from collections.abc import Callable
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from agentteam.core.text import printable
from agentteam.runs.delivery import Delivery
from agentteam.runs.review import SEVERITIES, ReviewFinding, ReviewResult
from agentteam.store import RunReader
from agentteam.views.terminal import REHEARSAL, console, emit, emit_markdown, label_rehearsal, say, without_commands

FOUND_SOMETHING = 5  # the exit code under --fail-on
_SARIF_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_SARIF_LEVELS = {"critical": "error", "high": "error", "medium": "warning", "low": "note"}
_GITHUB_LEVELS = {"critical": "error", "high": "error", "medium": "warning", "low": "notice"}
_MEANINGS = {
    "critical": "Lost data, a security hole, or a product that no longer works",
    "high": "Wrong behaviour in ordinary use",
    "medium": "Wrong behaviour in rarer cases",
    "low": "A lesser fault",
}
# GitHub and GitLab turn words like these into mentions, references and links even if they are escaped with backslashes.
# Only code spans are left alone.
_WORDS = re.compile(r"`[^`]+`|[^\s`]+|.")
_LINKED = re.compile(r"@|[#!]\d|://|www\.|gh-\d|mailto:|xmpp:", re.IGNORECASE)
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~$#]")
_FENCED = re.compile(r"^ *```[\w+-]*\n((?:.*\n)*?) *``` *$", re.MULTILINE)
_BLOCK_MARKER = re.compile(r"^(\d+(?=[.)])|(?=[-+=:/]))")  # GitLab runs a line that starts with a slash


def text(result: ReviewResult) -> str:
    def shown(finding: ReviewFinding) -> str:
        heading = f"{finding.place}: {finding.severity}: {finding.title}"
        return f"{heading}\n{textwrap.indent(finding.detail, '    ')}".rstrip()

    parts = [result.headline, *map(shown, result.findings), result.summary]
    return without_commands(printable("\n\n".join(filter(None, parts))))


def markdown(result: ReviewResult) -> str:
    parts = ["## Review", f"> {REHEARSAL}" * result.rehearsal, f"**{result.headline}**", _literal(result.summary)]
    for finding in result.findings:
        heading = f"### {finding.severity.capitalize()}: {_literal(finding.title)}"
        parts += [heading, _code(finding.place), _literal(finding.detail)]
    return without_commands("\n\n".join(filter(None, parts)))


def _literal(words: str) -> str:
    """Return Markdown that shows `words` as written. Only code spans and fenced blocks keep their meaning."""
    parts = _FENCED.split(printable(words).expandtabs(4))
    written = (_code_block(part) if index % 2 else _prose(part.strip("\n")) for index, part in enumerate(parts))
    return "\n\n".join(filter(None, written))


def _prose(words: str) -> str:
    def escaped(match: re.Match[str]) -> str:
        word = match[0]
        if len(word) > 2 and word.startswith("`"):
            return word
        return f"`{word}`" if _LINKED.search(word) else _MARKUP.sub(r"\\\g<0>", word)

    def line(written: str) -> str:
        indent = "&nbsp;" * (len(written) - len(written.lstrip()))
        return indent + _BLOCK_MARKER.sub(r"\1\\", _WORDS.sub(escaped, written.strip()))

    paragraphs = re.split(r"\n\s*\n", words)
    return "\n\n".join("  \n".join(map(line, paragraph.splitlines())) for paragraph in paragraphs)


def _code(words: str) -> str:
    fence = _fence(words, 1)
    return f"{fence} {words} {fence}" if "`" in words else f"`{words}`"


def _code_block(words: str) -> str:
    """Fence the text without a language, since GitHub acts on some, such as `mermaid` and `suggestion`."""
    fence = _fence(words, 3)
    return f"{fence}\n{words}{fence}"


def _fence(words: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", words))])


def sarif(result: ReviewResult) -> str:
    texts = ("shortDescription", "fullDescription", "help")  # GitHub asks for all three
    rules = [
        {"id": name, "defaultConfiguration": {"level": level}} | {key: {"text": _MEANINGS[name]} for key in texts}
        for name, level in _SARIF_LEVELS.items()
    ]
    remarks = filter(None, [REHEARSAL * result.rehearsal, result.headline, result.summary])
    notifications = [{"level": "note", "message": _sarif_message(remark)} for remark in remarks]
    run = {
        "tool": {"driver": {"name": "agentteam", "version": version("agentteam"), "rules": rules}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notifications}],
        "results": [_sarif_result(finding, result.rehearsal) for finding in result.findings],
    }
    document = json.dumps({"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}, indent=1)
    return document.replace("##[", r"##\u005b")  # GitHub's runner obeys `##[`, even inside JSON


def _sarif_result(finding: ReviewFinding, rehearsal: bool) -> dict[str, Any]:
    location = {
        "artifactLocation": {"uri": quote(finding.file), "uriBaseId": "%SRCROOT%"},
        "region": {"startLine": finding.line or 1},
    }
    return {
        "ruleId": finding.severity,
        "ruleIndex": SEVERITIES.index(finding.severity),
        "level": _SARIF_LEVELS[finding.severity],
        "message": _sarif_message(f"{_title(finding, rehearsal)}\n\n{finding.detail}".strip() or finding.severity),
        "locations": [{"physicalLocation": location}],
    }


def _sarif_message(words: str) -> dict[str, str]:
    """Even in SARIF's plain text, `[a](b)` is a link and `{0}` a placeholder."""
    plain = re.sub(r"\](?=\()", "] ", printable(words))
    forms = {"text": plain, "markdown": _literal(words)}
    return {form: re.sub("[{}]", r"\g<0>\g<0>", written) for form, written in forms.items()}


def github(result: ReviewResult) -> str:
    """Return the findings as workflow commands, which GitHub Actions shows beside the diff."""
    lines = []
    for finding in result.findings:
        title = f"{finding.severity}: {_title(finding, result.rehearsal)}"
        where = {"file": finding.file} if finding.file != "." else {}
        where |= {"line": str(finding.line)} if where and finding.line else {}
        lines.append(_command(_GITHUB_LEVELS[finding.severity], finding.detail or finding.title, **where, title=title))
    verdict = "\n".join(filter(None, [REHEARSAL * result.rehearsal, result.headline, result.summary]))
    return "\n".join([*lines, _command("notice", verdict, title="Review")])


def _command(name: str, message: str, **properties: str) -> str:
    def escaped(value: str, special: str = "") -> str:
        plain = re.sub("[\u2028\u2029]", "\n", printable(value)).replace("##[", r"##\[")
        return re.sub(f"[%\n{special}]", lambda match: quote(match[0]), plain)

    listed = ",".join(f"{key}={escaped(value, ':,')}" for key, value in properties.items())
    return f"::{name} {listed}::{escaped(message)}"


def _title(finding: ReviewFinding, rehearsal: bool) -> str:
    return "Rehearsal: " * rehearsal + finding.title


FORMATS: dict[str, Callable[[ReviewResult], str]] = {
    "text": text,
    "markdown": markdown,
    "sarif": sarif,
    "github": github,
}


def print_findings(review: ReviewResult) -> None:
    """Print a review on stdout: as Markdown at a terminal, and otherwise as plain text."""
    if not sys.stdout.isatty():
        emit(text(review))
        return
    out = console()
    out.print(printable(review.headline), style="bold")
    for finding in review.findings:
        out.print(f"\n{printable(finding.place)}: {finding.severity}", style="cyan", soft_wrap=True)
        out.print(printable(finding.title), style="bold")
        emit_markdown(finding.detail)
    if review.summary:
        emit("")
        emit_markdown(review.summary)


def present(run: RunReader, delivery: Delivery, quiet: bool) -> int | None:
    if (result := ReviewResult.of(run)) is None:
        say("There is no verdict: the review was not finished.", "red")
        return None
    if not quiet:
        if (name := run.record().delivery.get("format", "text")) == "text" and result.rehearsal:
            label_rehearsal(sys.stdout)  # the other formats include the notice themselves
        if name == "text":
            print_findings(result)
        else:
            emit(FORMATS[name](result))
    return FOUND_SOMETHING if result.fails else None
