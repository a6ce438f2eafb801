"""The kinds of phase, one module each. A phase's kind is the key that it has from `KINDS`: its verb."""

from agentteam.workflow.phases.approve import ApprovePhase
from agentteam.workflow.phases.ask import AskPhase, TeamRequest
from agentteam.workflow.phases.base import Phase, PhaseKind
from agentteam.workflow.phases.pick import PickPhase
from agentteam.workflow.phases.run import RunPhase
from agentteam.workflow.phases.sandboxed import SandboxedPhase
from agentteam.workflow.phases.tally import TallyPhase

__all__ = ["KINDS", "AskPhase", "Phase", "PhaseKind", "SandboxedPhase", "TallyPhase", "TeamRequest"]

KINDS: dict[str, PhaseKind] = {
    kind.verb: kind
    for kind in (
        AskPhase,
        RunPhase,
        TallyPhase,
        PickPhase,
        ApprovePhase,
    )
}
