"""The kinds of phase, one module each. A phase's kind is the key that it has from `KINDS`: its verb."""

from agentteam.language.phases.approve import ApprovePhase
from agentteam.language.phases.ask import AskPhase, TeamRequest
from agentteam.language.phases.base import Phase, PhaseKind
from agentteam.language.phases.pick import PickPhase
from agentteam.language.phases.run import RunPhase
from agentteam.language.phases.sandboxed import SandboxedPhase
from agentteam.language.phases.tally import TallyPhase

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
