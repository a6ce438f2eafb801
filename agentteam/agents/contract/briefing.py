"""The inbox listing and the output contract that end every prompt, and the way to read them back."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agentteam.agents.contract.fields import RESULT_FILE, result_schema
from agentteam.core.model import Step

BALLOT_RULE = (
    "On a ballot you have 100 credits to share among the candidates. Negative credits count against a "
    "candidate, and use up the budget too. Say in each comment what is right or wrong with that candidate."
)
_INBOX = "## Your inbox"
_CONTRACT = "## What to hand back"
_IMAGE_TOOL = '`edit-image [--from FILE] --to FILE "instruction"`'


def brief(step: Step, inbox: Sequence[str]) -> str:
    """The whole prompt for an agent with a working directory. `inbox` lists paths; a folder's ends in a slash."""
    listing = [f"- `{path}`" for path in inbox] or ["It is empty."]
    if any("/B/" in item.path for item in step.items):
        listing.append("\nThe letters are assigned at random, and say nothing about author or quality.")
    sections = [
        step.prompt.rstrip("\n"),
        "\n".join([_INBOX, *listing]),
        "\n".join([_CONTRACT, *_duties(step)]),
    ]
    if step.retry_feedback:
        sections.append(f"An earlier attempt at this task was discarded, for this reason: {step.retry_feedback}")
    return "\n\n".join(sections) + "\n"


def _duties(step: Step) -> list[str]:
    lines = ["Paths are relative to your working directory. Only what is listed here is kept."]
    if copy := step.works_on:
        entry = copy.version.entry + ("/" if copy.version.is_tree else "")
        if copy.keep:
            freedom = "It must change." if copy.must_change else "You may also leave it as it is."
            lines.append(f"- Edit `{entry}` in place. {freedom}")
        else:
            lines.append(f"- Use `{entry}` freely: it is your own copy, and is thrown away.")
    lines += [f"- Write `{name}`. It must not be empty." for name in step.contract.writes]
    if step.contract.returns:
        schema = json.dumps(result_schema(step.contract), ensure_ascii=False)
        lines.append(f"- Write `{RESULT_FILE}`, one JSON object that fits this schema: {schema}")
    if len(lines) == 1 + bool(copy and not copy.keep):
        lines.append("- Give your answer as your last message.")
    if step.contract.labels:
        lines.append(BALLOT_RULE)
    if "image" in step.tools:
        lines.append(
            f"The shell command {_IMAGE_TOOL} has an image model edit a picture, or without --from draw a new "
            "one. It can take a minute or two. Calls are few, so make each instruction complete."
        )
    return lines


@dataclass(frozen=True)
class Briefing:
    """What a prompt asks for, as a reader with nothing but the prompt can tell."""

    inbox: tuple[str, ...]
    edits: str | None
    works_in: str | None
    writes: tuple[str, ...]
    schema: dict[str, Any] | None
    image_tool: bool


def recognise(prompt: str) -> Briefing | None:
    """The inverse of `brief`. The last headings count, so a task that quotes them does no harm."""
    before, found, duties = prompt.rpartition(f"\n{_CONTRACT}\n")
    if not found:
        return None

    def first(pattern: str) -> str | None:
        match = re.search(pattern, duties, re.MULTILINE)
        return match[1] if match else None

    schema = first(r"^- Write `[^`]+`, one JSON object that fits this schema: (.*)$")
    return Briefing(
        inbox=tuple(re.findall(r"^- `(.+)`$", before.rpartition(f"\n{_INBOX}\n")[2], re.MULTILINE)),
        edits=first(r"^- Edit `(.+)` in place\."),
        works_in=first(r"^- Use `(.+)` freely"),
        writes=tuple(re.findall(r"^- Write `(.+)`\. It must", duties, re.MULTILINE)),
        schema=json.loads(schema) if schema else None,
        image_tool=_IMAGE_TOOL in duties,
    )
