"""A build's result at the terminal: its patch, and the lines that say how it went."""

import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from agentteam.core.text import one_line, plural
from agentteam.inputs.git.snapshots import listed
from agentteam.runs.build import BuildResult, EditResult
from agentteam.runs.delivery import Delivery
from agentteam.store import RunReader
from agentteam.views.terminal import emit, label_rehearsal, say

NOT_ACCEPTED = 3  # the exit code
MOST_FILES = MOST_LINES = 20  # in the diffstat, and of an executor's notes
Line = tuple[str, str]  # its text and its style


def present(run: RunReader, delivery: Delivery, quiet: bool) -> int | None:
    """Print the latest patch, however the run ended, and say how the build went."""
    result = BuildResult.of(run)
    if result.patch and not quiet:
        _print(result.patch, result.record.rehearsal)
    for line, style in account(result):
        say(line, style)
    return NOT_ACCEPTED if result.record.status == "done" and not result.patch else None


def _print(patch: Path, rehearsal: bool) -> None:
    """Write the patch byte for byte, unless to a terminal. `git apply` skips a rehearsal's notice before it."""
    if rehearsal:
        label_rehearsal(sys.stdout)
    if sys.stdout.isatty():
        emit(patch.read_bytes().decode(errors="replace"))
    else:
        sys.stdout.buffer.write(patch.read_bytes())
        sys.stdout.buffer.flush()


def account(result: BuildResult) -> Iterator[Line]:
    """Say what the patch changes, how it was judged, what its executor noted, and where it is."""
    yield from _diffstat(result)
    yield from _of_several(result) if len(result.edits) > 1 else (it for edit in result.edits for it in _of_one(edit))
    yield from (line for edit in result.edits if edit.patch == result.patch for line in _notes(edit, result.record.id))
    yield from ((warning, "yellow") for warning in result.warnings)
    if result.patch:
        accepted = result.record.status == "done"
        yield f"The patch{'' if accepted else ' so far, which was not accepted'}: {result.patch}", ""
    elif result.record.status in ("paused", "interrupted"):
        yield "There is no patch yet.", ""
    else:
        yield "No patch was accepted." if any(edit.patch for edit in result.edits) else "There is no patch.", "red"


def _diffstat(result: BuildResult) -> Iterator[Line]:
    changes = result.changes
    counts = [(len(change.lines(b"+")), len(change.lines(b"-"))) for change in changes]
    names = [one_line(change.path, 100) for change in changes[:MOST_FILES]]
    for name, change, (added, removed) in zip(names, changes, counts, strict=False):
        lines = "binary" if change.unreadable == "binary" else f"+{added} -{removed}"
        status = "" if change.status == "changed" else f" ({change.status})"
        yield f"  {name.ljust(max(map(len, names)))} | {lines}{status}", ""
    if len(changes) > MOST_FILES:
        yield f"  ... and {len(changes) - MOST_FILES:,} more", ""
    if changes:
        added, removed = map(sum, zip(*counts, strict=True))
        yield f"  {plural(len(changes), 'file')} changed, +{added:,} -{removed:,} lines", ""


def _notes(edit: EditResult, run_id: str) -> Iterator[Line]:
    lines = edit.notes.splitlines()
    if lines and not edit.changed_nothing:
        rest = [f"... In full: agentteam show {run_id} --step {edit.last_step[:6]}"] * (len(lines) > MOST_LINES)
        yield f"{edit.agent}'s notes:" + _quoted("\n".join([*lines[:MOST_LINES], *rest])), ""
    if edit.undone:
        yield f"{edit.agent} left this undone:{_quoted(edit.undone)}", "yellow"


def _of_one(edit: EditResult) -> Iterator[Line]:
    for check in (check for check in edit.checks if not check.passed):
        how = f", with these files put back as they were: {listed(check.restored, 20)}" if check.restored else "."
        yield f"The check failed in round {edit.round}{how}{_quoted(check.last_lines)}", "yellow"
    if edit.checks and edit.passed and not edit.unseen:
        also = ", also with the original tests" if any(check.restored for check in edit.checks) else ""
        yield f"The check passed in round {edit.round}{also}.", ""
    yield from _verdicts(edit)
    yield from _no_change(edit)


def _of_several(result: BuildResult) -> Iterator[Line]:
    accepted = result.patch if result.record.status == "done" else None
    for edit in result.edits:
        letters = "".join(f" ({verdict.letter} to {verdict.agent})" for verdict in edit.verdicts if verdict.letter)
        whose = f"The patch by {edit.agent}{letters}"
        if edit.patch and edit.patch == accepted:
            yield f"{whose} won in round {edit.round}: {_why_it_won(edit)}.", "green"
        elif edit.patch:
            output = "" if accepted else "".join(_quoted(it.last_lines) for it in edit.checks if not it.passed)
            yield f"{whose} {_why_it_lost(edit)} in round {edit.round}. It is kept: {edit.patch}{output}", ""
        yield from _no_change(edit)
    yield from dict.fromkeys(line for edit in result.edits for line in _verdicts(edit))


def _why_it_won(edit: EditResult) -> str:
    judged = [f"{it.agent} {'chose' if it.letter else 'approved'} it" for it in edit.verdicts]
    return " and ".join(["it passed the check"] * bool(edit.checks and not edit.unseen) + judged) or "it came first"


def _why_it_lost(edit: EditResult) -> str:
    if not edit.passed:
        restored = [path for check in edit.checks if not check.passed for path in check.restored]
        return f"failed the check{f' with the original {listed(restored, 20)}' if restored else ''}"
    if not edit.verdicts:
        return "was not verified"
    return "was not chosen" if all(verdict.approved for verdict in edit.verdicts) else "was refused"


def _verdicts(edit: EditResult) -> Iterator[Line]:
    for verdict in edit.verdicts:
        yield f"{verdict.agent} {'approved' if verdict.approved else 'did not approve'}:{_quoted(verdict.reasons)}", ""


def _no_change(edit: EditResult) -> Iterator[Line]:
    if edit.changed_nothing:
        yield f"{edit.agent} changed nothing{' more' * bool(edit.patch)}:{_quoted(edit.notes)}", "yellow"


def _quoted(text: str) -> str:
    return f"\n{textwrap.indent(text, '    ')}" if text else ""
