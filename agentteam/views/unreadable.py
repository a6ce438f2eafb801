"""The answers that a score's mode couldn't read. They count as wrong, and the fault may be the mode's."""

from agentteam.core.text import one_line, plural
from agentteam.engine import matching
from agentteam.language.schema import Match
from agentteam.store.reader import RunReader
from agentteam.views.sections import Table, titled

MAX_LISTED = 10


def find(run: RunReader) -> list[dict[str, str | int | None]]:
    """An entry without a member is the trial's own result."""
    return [
        {"row": trial.row, "arm": trial.arm, "repetition": trial.repetition, "member": member or None, "answer": answer}
        for trial in run.trials()
        for member, answer in matching.unreadable(trial.notes)
    ]


def tables(run: RunReader) -> list[Table]:
    score = run.workflow.score
    if not isinstance(score, Match) or not (found := find(run)):
        return []
    found.sort(key=lambda each: each["member"] is not None)
    rows = [
        [str(each["row"]), f"{each['arm']}: {each['member'] or 'result'}", one_line(str(each["answer"]), 60)]
        for each in found[:MAX_LISTED]
    ]
    results = sum(each["member"] is None for each in found)
    counts = {"result": results, "answer": len(found) - results}
    by_members = " by members" * (len(found) > results)
    note = (
        f"`as: {score.mode}` couldn't read {' and '.join(plural(n, noun) for noun, n in counts.items() if n)}"
        f"{by_members}, counted as wrong. If any is right, change `as` and run `agentteam regrade`."
    )
    more = " `agentteam report --json` lists them all." * (len(found) > MAX_LISTED)
    title = titled("Unreadable answers", run.record().rehearsal)
    return [Table(title, ["Row", "From", "Answer"], rows, note + more, text_columns=3)]
