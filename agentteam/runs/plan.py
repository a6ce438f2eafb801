"""What a run is about to do and who pays, worked out before anything is spent."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from agentteam.config import Config
from agentteam.core import paths
from agentteam.core.errors import Rejected, UsageError
from agentteam.engine import broker
from agentteam.execution.executor import Executor
from agentteam.execution.local import Preflight
from agentteam.language.calls import Calls
from agentteam.language.pipeline import flatten
from agentteam.language.resolved import ResolvedWorkflow
from agentteam.store import Store
from agentteam.store.records import RunRecord
from agentteam.store.totals import Remaining

FREE_CALLS = 25  # more paid calls than this need the user's yes


@dataclass(frozen=True)
class Plan:
    record: RunRecord
    workflow: ResolvedWorkflow  # the part that may make calls
    row_ids: Sequence[str]
    preflight: Preflight
    config: Config
    calls: Calls | None = None  # None for a run that merely goes on
    paid_calls: int = 0  # if no attempt fails
    new_workflow: ResolvedWorkflow | None = None  # to be stored, with every trial still to do
    retry_failed: bool = False
    remaining: Remaining | None = None  # for a run that merely goes on
    remarks: Sequence[str] = ()  # on what the command chose, and on what the copy of a repository holds
    dataset_warnings: Sequence[str] = ()

    @property
    def rows(self) -> int:
        return len(self.row_ids)

    @property
    def needs_consent(self) -> bool:
        limit, paid = self.record.options.max_calls, self.remaining.paid_calls if self.remaining else self.paid_calls
        return (
            not self.record.rehearsal
            and paid > FREE_CALLS
            and (limit is None or limit > self.record.calls + FREE_CALLS)
        )

    @property
    def warnings(self) -> list[str]:
        found = [warning for ready in self.preflight.ready.values() for warning in ready.warnings]
        found += self.dataset_warnings
        if os.environ.get("AGENTTEAM_CONFIG") and not paths.config_file().exists():
            found.append(f"AGENTTEAM_CONFIG names {paths.config_file()}, which doesn't exist. The defaults apply.")
        for name, version in self.record.versions.items():
            if (now := self.preflight.ready.get(name)) and now.version and now.version != version:
                found.append(f"{name} began this run at version {version}, and is now at {now.version}.")
        return list(dict.fromkeys(found))


async def preflight(executor: Executor, workflow: ResolvedWorkflow) -> Preflight:
    """Raises UsageError with everything that is missing."""
    images = any(tool == "image" for tool, _ in workflow.tools())
    found = await executor.preflight(workflow.members(), images=images)
    if found.missing:
        raise UsageError("\n".join(f"{name}: {problem}" for name, problem in found.missing.items()))
    return found


def check_requests(store: Store, config: Config, workflow: ResolvedWorkflow) -> None:
    """A team that the broker can't supply today is the user's to mend."""
    for pipeline in workflow.pipelines():
        for phase, _ in flatten(pipeline.phases):
            if request := phase.team_request:
                calls, personas = pipeline.calls_and_personas(request)
                try:
                    broker.choose(store.database, config, request, calls=calls, personas=personas)
                except Rejected as error:
                    raise UsageError(f"No team for the phase '{phase.name}': {error}") from None
