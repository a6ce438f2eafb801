"""A team's answer at the terminal, with how it came about, who dissented, and why."""

import json
import re
import sys
from collections.abc import Iterator

from agentteam.core.text import one_line, plural
from agentteam.language.lookup import PLAIN
from agentteam.runs.ask import Answer, Round
from agentteam.runs.delivery import Delivery
from agentteam.store import RunReader
from agentteam.views.terminal import emit, emit_markdown, label_rehearsal, say

MAX_LISTED = 20
# Code blocks, tables, and the marks of headings, quotations and bold text are noise in an excerpt of one line.
_NOT_PROSE = re.compile(r"^ *```.*\n(?:.*\n)*? *```|^ *\|.*|^#+ |^> |(?<![\w)])\*\*|\*\*(?![\w(])", re.MULTILINE)


def present(run: RunReader, delivery: Delivery, quiet: bool) -> None:
    answer = Answer(run)
    if answer.text is None or quiet:
        return
    if answer.record.rehearsal:
        label_rehearsal(sys.stdout)
    if answer.record.delivery.get("raw"):
        emit(_raw(answer))
    else:
        emit_markdown(answer.text)
    say("\n" + "\n".join(dissent(answer)))
    if caution := warning(answer):
        say(caution, "yellow")


def dissent(answer: Answer, *, with_commands: bool = True) -> list[str]:
    """Return the lines that describe the agreement and the dissent. The answer must have at least one round."""
    last = answer.rounds[-1]
    lines = [*_dissenters(answer, last, with_commands), *_objections(last)]
    for field in ("dissent", *(["gaps"] if answer.trial.status != "done" else [])):
        if remark := last.remark(field):
            lines.append(f"{field.capitalize()}, according to {last.name(last.decision)}: {one_line(remark, 2000)}")
    return [*_verdict(answer, last), *(lines or ["Nobody dissented."] * (last.decision not in last.responses))]


def warning(answer: Answer) -> str | None:
    last = answer.rounds[-1]
    if len(last.responses) > 1 and last.heard - len(last.dissenters) < 2:
        return "Warning: no two members agreed on this short answer. Check it before you rely on it."
    return None


def _raw(answer: Answer) -> str:
    """The last round in full: the answer, the fields of the decision, and each member's response."""
    last = answer.rounds[-1]
    sections = [answer.text or "", f"--- fields\n{json.dumps(last.decision.fields, ensure_ascii=False, indent=2)}"]
    for step in last.responses:
        said = f"Failed: {step.failure.message}" if step.status != "ok" and step.failure else answer.read(step)
        sections.append(f"--- {last.name(step)}\n{said}")
    return "\n\n".join(sections)


def _verdict(answer: Answer, last: Round) -> Iterator[str]:
    fields, rounds = last.decision.fields, plural(last.decision.round, "round")
    heads = {"done": "Answer", "unmet": f"No consensus after {rounds}. Last answer"}
    head = heads.get(answer.trial.status, f"The run did not finish. Answer after {rounds}")
    yield f"{head}: {one_line(str(fields.get('answer', '')), 300)}"
    how = "Proposed" if last.decision.is_decision else "Written"
    confidence = f", with confidence {fields['confidence']:g}" if "confidence" in fields else ""
    asked, heard = len(last.responses), last.heard
    lost = f" Only {heard} of {asked} members answered." if heard < asked else ""
    same = f"{heard - len(last.dissenters)} of {plural(heard, 'member')} gave the same short answer."
    alone = last.responses == (last.decision,)
    yield f"{how} by {last.name(last.author)}{confidence}" + (", alone." if alone else f".{lost} {same}")


def _dissenters(answer: Answer, last: Round, with_commands: bool) -> Iterator[str]:
    dissenters = last.dissenters
    for step in dissenters[:MAX_LISTED]:
        persona = f" ({step.persona})" if step.persona not in (None, PLAIN) else ""
        yield f"{last.name(step)}{persona} answered otherwise: {one_line(str(step.fields.get('answer', '')), 300)}"
        if reasons := answer.read(step):
            yield f"  Why: {_ending(reasons)}"
        if with_commands:
            yield f"  In full: agentteam show {answer.run.id} --step {step.id[:6]}"
    if len(dissenters) > MAX_LISTED:
        yield f"{len(dissenters) - MAX_LISTED:,} more answered otherwise. --raw shows them all."


def _objections(last: Round) -> Iterator[str]:
    """Yield what dissenters, and members who voted against the winner, said about it."""
    differing = {step.seat for step in last.dissenters[:MAX_LISTED]}
    for ballot in last.ballots:
        credits = ballot.credits.get(last.author.id)
        if credits is not None and (credits < 0 or ballot.voter.seat in differing):
            comment = one_line(ballot.comments[last.author.id], 1000) or "(no comment)"
            yield f"{last.name(ballot.voter)} gave the winner {credits:g} credits: {comment}"


def _ending(text: str, width: int = 400) -> str:
    """Return the last paragraphs of prose that fit, since an argument ends with its conclusion."""
    prose = _NOT_PROSE.sub("", text[-width * 50 :]).strip() or text[-width * 20 :]
    *earlier, ending = (" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", prose))
    while earlier and len(earlier[-1]) + len(ending) < width:
        ending = f"{earlier.pop()} {ending}"
    if len(ending) > width:
        return one_line("…" + ending[-width:].split(" ", 1)[-1], width * 4)
    return one_line("… " * bool(earlier) + ending, width * 4)
