"""A person's answer to an `approve` phase. It is stored as that step's result, which the next replay finds."""

from agentteam.core.errors import UsageError
from agentteam.language.phases.approve import ApprovePhase
from agentteam.store import RunReader
from agentteam.store.records import StepRecord
from agentteam.store.writer import RunWriter


def waiting(run: RunReader) -> list[StepRecord]:
    """The steps that wait for a person, always in the same order."""
    return run.pending_steps(ApprovePhase.verb)


def answer(run: RunReader, step: StepRecord | None = None, *, approved: bool, comment: str) -> StepRecord:
    """Store the answer. By default it is for the first step that waits, which is the one that a paused run shows."""
    with RunWriter(run) as writer:  # This fails if another process is running the run.
        open_steps = [each for each in waiting(run) if step is None or each.id == step.id]
        if not open_steps:
            raise UsageError(f"Run {run.id} waits for no approval. `agentteam runs` lists the paused runs.")
        fields = ApprovePhase.answer(approved=approved, comment=comment)
        writer.save_step(open_steps[0].model_copy(update={"status": "ok", "fields": fields}), open_steps[0])
    return open_steps[0]
