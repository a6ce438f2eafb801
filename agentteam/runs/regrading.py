"""Grading a stored run anew. Its solving steps are replayed, so only judges are paid."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agentteam.config import Config
from agentteam.core.errors import UsageError
from agentteam.engine import matching
from agentteam.language.loading import Loader
from agentteam.language.resolved import Pipeline, ResolvedWorkflow
from agentteam.language.schema import Match
from agentteam.language.values import Reference
from agentteam.runs.request import freeze_files
from agentteam.store import RunReader


@dataclass(frozen=True)
class RegradeRequest:
    workflow: str | None  # where the scoring keys are read from; by default the run's own workflow, as it is now
    values: Mapping[str, Any]


def revise(run: RunReader, request: RegradeRequest, config: Config) -> ResolvedWorkflow:
    """The run's resolved workflow with other judges and scores."""
    old = run.workflow
    if not old.experiment:
        raise UsageError(f"Run {run.id} is no experiment, so there is nothing to grade.")
    if any(trial.status in ("pending", "running") for trial in run.trials()):
        raise UsageError(f"Run {run.id} isn't finished. Finish it first with `agentteam resume {run.id}`.")
    workflow = request.workflow or old.source
    unchanged, new = (
        Loader(workflow, old.overrides | dict(more), config).resolve(list(old.arms)) for more in ({}, request.values)
    )
    if new.score is None or (new.score == "rank" and not new.ranker):
        raise UsageError(f"{workflow} has no score to work out. Add one, or rank by hand with `agentteam rank`.")
    if any(new.arms[name].method.phases != arm.method.phases for name, arm in unchanged.arms.items()):
        raise UsageError("That --set changes how the rows are solved, which regrading never repeats. Start a new run.")
    if lacking := set(new.columns) - set(old.columns):
        raise UsageError(f"Run {run.id} didn't keep the column '{min(lacking)}'. Start a new run.")
    if isinstance(new.score, Match):
        for row in run.rows():
            matching.references(new.score, old, row)
    new = freeze_files(new, run.folder)
    arms = {name: arm.model_copy(update={"judge": new.arms[name].judge}) for name, arm in old.arms.items()}
    scored = new.score.field if isinstance(new.score, Match) else new.score
    if isinstance(scored, Reference) and any(arm.field_type(scored) is None for arm in arms.values()):
        raise UsageError(f"Run {run.id} has no '{scored}' to score. Start a new run.")
    scoring = {"score": new.score, "also_score": new.also_score, "ranker": new.ranker, "compare": new.compare}
    return old.model_copy(update={"arms": arms, "overrides": new.overrides, "source": new.source, **scoring})


def judges_only(workflow: ResolvedWorkflow) -> ResolvedWorkflow:
    """For the plan: who is called, and so must be ready."""
    arms = {name: arm.model_copy(update={"method": Pipeline()}) for name, arm in workflow.arms.items()}
    return workflow.model_copy(update={"arms": arms, "prepare": Pipeline()})
